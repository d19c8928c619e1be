"""What the webhooks give to launchers and sidecars."""

import pytest

from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.workloads import admission, launchers, pods
from tests.support import examples, manifests
from tests.support.examples import load
from tests.support.manifests import container

OWN_IP, SERVICE = "status.podIP", f"metadata.annotations['{keys.LEADER_ADDRESS}']"
MSRUN = ["sh", "-c", "exec /usr/bin/msrun --master_addr=$PET_MASTER_ADDR train.py"]
ASKS = {keys.VARIABLES: "true"}


def values(found):
    names = [each["name"] for each in found.get("env", ())]
    assert len(set(names)) == len(names)
    return {
        each["name"]: each.get("value") or each["valueFrom"]["fieldRef"]["fieldPath"] for each in found.get("env", ())
    }


def admitted(pod, workload=None):
    """A second call, as after another webhook, must change nothing."""
    once = admission.admit(pod, workload).pod
    assert admission.admit(once, workload).pod == once
    return once


def of_job(index=0, **options):
    job = manifests.job(**options)
    return admitted(manifests.pod_of(job, index), job)


def addresses(pod):
    env = values(pod["spec"]["containers"][0])
    return env["PET_MASTER_ADDR"], env.get("A5_LEADER_ADDR")


@pytest.mark.parametrize(
    ("index", "fields", "expected"),
    [
        (0, {"command": MSRUN}, (OWN_IP, OWN_IP)),
        (1, {"command": MSRUN}, (SERVICE, SERVICE)),
        (0, {"command": ["env"], "args": ["msrun", "train.py"]}, (OWN_IP, OWN_IP)),
        (0, {"command": ["./start.sh"], "ports": [{"containerPort": 8118}]}, (OWN_IP, OWN_IP)),
        (0, {"command": ["torchrun", "/data/msrun/port_msrun.py"]}, (SERVICE, OWN_IP)),
        (0, {"command": MSRUN, "env": [{"name": "PET_MASTER_ADDR", "value": "mine"}]}, ("mine", None)),
    ],
)
def test_pod_rank_0_gets_its_own_ip_where_a_program_listens_on_it(index, fields, expected):
    pod = of_job(index, containers=[container(**fields)])
    assert addresses(pod) == expected
    assert pods.parse(pod).rendezvous_port == (expected[1] and 29500)


def test_a_copy_of_pod_rank_0_with_another_index_gets_the_service():
    job = manifests.job(containers=[container(command=MSRUN)])
    copy = manifests.pod_of(job, 1) | {"spec": admitted(manifests.pod_of(job), job)["spec"]}
    assert addresses(admitted(copy, job)) == (SERVICE, SERVICE)


@pytest.mark.parametrize(
    ("example", "spec", "children", "leader"),
    [
        ("pytorchjob", {}, examples.pytorch_pods, "train-master-0"),
        ("volcano-job", {}, examples.volcano_pods, "train-master-0"),
        ("mpijob", {}, examples.mpi_children, "train-worker-0"),
        ("mpijob", {"runLauncherAsWorker": True}, examples.mpi_children, "train-worker-0"),
    ],
)
def test_only_one_pod_of_a_workload_with_roles_leads(example, spec, children, leader):
    workload = load(example, **spec)
    made = [admitted(pod, workload) for pod in children(workload) if pod["kind"] == "Pod"]
    assert [pod["metadata"]["name"] for pod in made if addresses(pod)[1] == OWN_IP] == [leader]


@pytest.mark.parametrize(
    ("flags", "port"),
    [("", 8118), ("--master_port=9001", 9001), ("--master_port '77'", 77), ("--master_port=99999", 8118)],
)
def test_the_port_of_msrun_needs_no_declaration(flags, port):
    pod = of_job(containers=[container(command=["sh", "-c", f"msrun {flags} train.py"])])
    assert pods.parse(pod).ports == ((port, "TCP"),)


@pytest.mark.parametrize(("value", "named"), [("on", 2), (" File", 1), ("off", 0)])
def test_our_variable_names_the_table_whenever_there_is_one(value, named):
    env = values(of_job(annotations={keys.RANK_TABLE: value})["spec"]["containers"][0])
    names = [name for name, text in env.items() if text == keys.TABLE_PATH]
    assert sorted(names) == ["A5_RANK_TABLE_FILE", "RANK_TABLE_FILE"][:named]


def test_the_other_containers_get_the_values_of_the_one_with_npus_and_keep_their_own():
    main = container(4, env=[{"name": "PET_MASTER_PORT", "value": "1234"}])
    logs = container(0, "logs", env=[{"name": "PET_MASTER_PORT", "value": "1"}])
    spec = {"initContainers": [container(0, "proxy", restartPolicy="Always")]}
    pod = of_job(containers=[logs, main], pod_spec=spec, annotations={keys.VARIABLES: " True"})
    logs, main, proxy = map(values, (*pod["spec"]["containers"], *pod["spec"]["initContainers"]))
    assert proxy == {name: value for name, value in main.items() if value != keys.TABLE_PATH}
    assert (proxy["PET_NPROC_PER_NODE"], logs) == ("4", proxy | {"PET_MASTER_PORT": "1"})
    assert pods.parse(pod).rendezvous_port == 1234


def test_a_value_that_would_be_wrong_in_a_sidecar_is_left_out_with_a_warning():
    main = container(env=[{"name": "HEAD", "value": "a"}, {"name": "PET_MASTER_ADDR", "value": "$(HEAD)"}])
    job = manifests.job(containers=[main, container(0, "logs")], annotations=ASKS)
    pod, (warning,) = admission.admit(manifests.pod_of(job), job)
    assert "PET_MASTER_ADDR" in warning and "PET_MASTER_ADDR" not in values(pod["spec"]["containers"][1])


def launcher_pod(annotations):
    workload = load("mpijob")
    template = next(examples.mpi_children(workload))["spec"]["template"]
    template["metadata"]["annotations"] = annotations
    return manifests.pod_of({"metadata": {"name": "train-launcher"}, "spec": {"template": template}}), workload


def test_a_pod_without_npus_is_gated_only_if_it_asks():
    for annotations in ({}, {keys.VARIABLES: "false"}):
        pod, workload = launcher_pod(annotations)
        assert admitted(pod, workload) == pod
    pod = admitted(*launcher_pod(ASKS | {keys.RANK_COUNT: "forged"}))
    facts, env = pods.parse(pod), values(pod["spec"]["containers"][0])
    assert (facts.gated, facts.managed, facts.follower_annotations) == (True, True, {})
    assert "PET_NNODES" in env and not {"A5_POD_RANK", "PET_NODE_RANK", "RANK_TABLE_FILE"} & env.keys()


def test_a_wrong_value_or_a_workload_without_a_gang_is_refused():
    with pytest.raises(UserError, match="variables must be on, true, off or false, found"):
        admission.admit(*launcher_pod({keys.VARIABLES: "yes"}))
    with pytest.raises(UserError, match="variables must be"):
        admission.check_workload(manifests.job(annotations={keys.VARIABLES: "sidecar"}))
    with pytest.raises(UserError, match="nothing in this Job asks for huawei"):
        of_job(containers=[container(0)], annotations=ASKS)


@pytest.mark.parametrize(
    ("role", "change", "is_held"),
    [
        ("Worker", {}, True),
        ("Worker", {"metadata": {}}, False),
        ("Worker", {"metadata": {"labels": {keys.MANAGED: "true", keys.POD_GROUP: "other"}}}, False),
        ("Worker", {"spec": {"containers": [container(0)]}}, False),
        ("Launcher", {"spec": {"containers": [container(8)]}}, False),
    ],
)
def test_a_launcher_is_held_only_where_the_operator_will_start_it(role, change, is_held):
    workload = load("mpijob")
    workload["spec"]["mpiReplicaSpecs"][role]["template"] |= change
    job = next(examples.mpi_children(workload))
    held = launchers.held(job, workload)
    assert (held != job, held["spec"].get("parallelism") == 0) == (is_held, is_held)
    assert launchers.held(job, workload | {"metadata": workload["metadata"] | {"uid": "a namesake"}}) == job
