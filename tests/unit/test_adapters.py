"""From each kind's manifest and pods to one order of ranks."""

import dataclasses
import random

import pytest

from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.kube.tables import JobName
from a5_operator.workloads import adapters, admission, gang, pods, ranks
from a5_operator.workloads.info import Ref
from tests.support import examples, manifests
from tests.support.examples import LWS, load


def gang_of(workload, made=()):
    return gang.of(adapters.of_manifest(workload), workload, made[0].member.ref if made else None, pods=made)


def of_job(job):
    job["metadata"]["uid"] = job["metadata"]["name"]
    return [manifests.pod_of(job, index) for index in range(job["spec"].get("parallelism", 1))]


def call(workload, bodies):
    """As they are after admission, and in any order."""
    found = [dataclasses.replace(pods.parse(body), gated=True) for body in bodies]
    found = [pod for pod in found if pod.npus]
    random.Random(1).shuffle(found)
    return ranks.assign_ranks(gang_of(workload), found)


def order(workload, bodies):
    ranked, _, fault = call(workload, bodies)
    assert (fault, sorted(ranked)) == (None, list(range(gang_of(workload).size)))
    return [ranked[rank].name.removeprefix("train-") for rank in sorted(ranked)]


def mpi_pods(job):
    launcher, *workers = examples.mpi_children(job)
    return [*of_job(launcher), *workers]


def job_set_pods(job_set, attempt=0):
    return [pod for job in examples.job_set_jobs(job_set, attempt) for pod in of_job(job)]


def with_second_job(**fields):
    job_set = load("jobset")
    (first,) = job_set["spec"]["replicatedJobs"]
    second = load("jobset")["spec"]["replicatedJobs"][0] | {"name": "boss", "replicas": 1, **fields}
    job_set["spec"]["replicatedJobs"] = [first, second]
    return job_set


def mpi_with_launcher(**spec):
    job = load("mpijob", runLauncherAsWorker=True, **spec)
    roles = job["spec"]["mpiReplicaSpecs"]
    roles["Launcher"]["template"] = load("mpijob")["spec"]["mpiReplicaSpecs"]["Worker"]["template"]
    return job


def test_the_leaders_role_comes_first_and_then_the_order_of_the_spec():
    job = load("pytorchjob")
    job["spec"]["pytorchReplicaSpecs"] = dict(reversed(job["spec"]["pytorchReplicaSpecs"].items()))
    assert order(job, examples.pytorch_pods(job)) == ["master-0", "worker-0", "worker-1"]
    job = load("volcano-job")
    assert order(job, examples.volcano_pods(job)) == ["master-0", "worker-0", "worker-1"]
    job_set = with_second_job()
    workers = ["workers-0-0", "workers-0-1", "workers-1-0", "workers-1-1"]
    assert order(job_set, job_set_pods(job_set)) == [*workers, "boss-0-0", "boss-0-1"]
    job_set["spec"]["coordinator"] = {"replicatedJob": "boss"}
    assert order(job_set, job_set_pods(job_set)) == ["boss-0-0", "boss-0-1", *workers]


def test_an_mpi_launcher_takes_a_rank_only_with_npus():
    job = load("mpijob", launcherCreationPolicy="WaitForWorkersReady")
    assert (order(job, mpi_pods(job)), gang_of(job).problem) == (["worker-0", "worker-1"], None)
    job = mpi_with_launcher()
    assert order(job, mpi_pods(job)) == ["launcher-0", "worker-0", "worker-1"]


def test_an_unlabelled_step_of_a_job_set_stays_out_of_the_gang():
    job_set = with_second_job(dependsOn=[{"name": "workers", "status": "Complete"}])
    next(examples.templates(job_set["spec"]["replicatedJobs"][1]))["metadata"] = {}
    assert (gang_of(job_set).size, gang_of(job_set).problem) == (4, None)


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ("0", "train-worker-0 and train-worker-1 both have index 0"),
        ("7", "train-worker-1 has role 'worker' and index 7, which the gang does not have"),
        ("one", "train-worker-1 has no index: training.kubeflow.org/replica-index must be a number"),
    ],
)
def test_a_repeated_or_missing_index_is_a_fault(index, words):
    job = load("pytorchjob")
    *others, last = examples.pytorch_pods(job)
    last["metadata"]["labels"][f"{examples.KUBEFLOW}replica-index"] = index
    assert words in call(job, [*others, last]).fault


def test_a_pod_that_a_scale_down_will_remove_is_no_fault():
    job = load("pytorchjob")
    bodies = list(examples.pytorch_pods(job))
    job["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] = 1
    assert order(job, bodies) == ["master-0", "worker-0"]


def test_a_new_attempt_never_borrows_a_pod_of_the_last():
    job_set = load("jobset")
    ranked, outdated, fault = call(job_set, [*job_set_pods(job_set, 9)[1:], job_set_pods(job_set, 10)[0]])
    assert (list(ranked), len(outdated), fault) == ([0], 3, None)
    job = load("volcano-job")
    assert len(call(job, [*examples.volcano_pods(job, 0), next(examples.volcano_pods(job, 1))]).ranked) == 1


@pytest.mark.parametrize("seed", range(40))
def test_handed_out_ranks_stay_put_through_any_churn(seed):
    chance, job = random.Random(seed), load("job", completions=6, parallelism=6)
    blank, present = pods.parse(manifests.pod_of(job)), {}
    for step in range(30):
        for name in chance.sample(sorted(present), min(len(present), chance.randrange(3))):
            del present[name]
        while len(present) < chance.randrange(4, 8):
            name = f"{chance.random()}"
            present[name] = dataclasses.replace(blank, name=name, uid=name, gated=True, created=f"{step:02}")
        ranked = ranks.assign_ranks(gang_of(job), chance.sample(list(present.values()), len(present))).ranked
        assert len({pod.name for pod in ranked.values()}) == len(ranked) == min(6, len(present))
        assert all(
            ranked[int(pod.rank_annotations[keys.POD_RANK])] is pod for pod in present.values() if pod.rank_annotations
        )
        for rank, pod in ranked.items():
            if len(ranked) == 6 and chance.random() < 0.7:  # The operator may die in the middle of a release.
                present[pod.name] = dataclasses.replace(pod, gated=False, rank_annotations={keys.POD_RANK: str(rank)})


def test_a_role_without_the_label_is_named():
    job = load("pytorchjob")
    job["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["metadata"] = {}
    assert "none for master 0. The template of master asks for NPUs, so it needs" in ranks.describe_missing(
        gang_of(job), {0}
    )


def annotated(workload, key, value="x"):
    workload["metadata"]["annotations"] = {key: value}
    return workload


def depending(job):
    job["spec"]["tasks"][0]["dependsOn"] = {"name": ["between"]}
    idle = {"spec": {"containers": [manifests.container(0)]}}
    job["spec"]["tasks"].append({"name": "between", "template": idle, "dependsOn": {"name": ["master"]}})
    return job


@pytest.mark.parametrize(
    ("workload", "words"),
    [
        (load("job", completions=4), "Set spec.parallelism to 4"),
        (load("statefulset", podManagementPolicy="OrderedReady"), "with podManagementPolicy: Parallel"),
        (load("statefulset", replicas=4), "pods is 2, but the StatefulSet has 4 pods"),
        (load("leaderworkerset", startupPolicy="LeaderReady"), "Use LeaderCreated"),
        (annotated(load("leaderworkerset"), f"{LWS}exclusive-topology"), "workers wait for the leader"),
        (annotated(load("jobset"), "alpha.jobset.sigs.k8s.io/exclusive-topology"), "wait for its first"),
        (with_second_job(dependsOn=[{"name": "workers"}]), "Job boss has dependsOn workers"),
        (with_second_job(replicas=2**31 - 1), "more than 8,192 Jobs"),
        (load("jobset", **with_second_job()["spec"], startupPolicy={"startupPolicyOrder": "InOrder"}), "Use AnyOrder"),
        (mpi_with_launcher(launcherCreationPolicy="WaitForWorkersReady"), "launcherCreationPolicy to AtStartup"),
        (depending(load("volcano-job")), "Task worker has dependsOn between"),
        (load("volcano-job", tasks=[{"replicas": "many"}]), r"spec.tasks\[0\].replicas"),
        (annotated(load("pytorchjob"), "sp-block", "16"), "divide the job's 24 NPUs"),
    ],
)
def test_a_workload_that_cannot_form_a_gang_is_told_the_fix(workload, words):
    with pytest.raises(UserError, match=words):
        admission.check_workload(workload)


@pytest.mark.parametrize(
    ("name", "changes", "suspended", "outcome"),
    [
        ("jobset", {"spec": {"suspend": True}}, True, None),
        ("jobset", {"status": {"conditions": [{"type": "Completed", "status": "True"}]}}, False, "succeeded"),
        ("pytorchjob", {"spec": {"runPolicy": {"suspend": True}}}, True, None),
        ("mpijob", {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}, False, "failed"),
        ("mpijob", {"status": {"conditions": [{"type": "Failed", "status": "False"}]}}, False, None),
        ("volcano-job", {"status": {"state": {"phase": "Aborted"}}}, True, None),
        ("volcano-job", {"status": {"state": {"phase": "Completed"}}}, False, "succeeded"),
        ("statefulset", {"spec": {"replicas": 0}}, True, None),
    ],
)
def test_suspension_and_outcome(name, changes, suspended, outcome):
    found = gang_of(load(name, **changes.get("spec", {})) | {"status": changes.get("status")})
    assert (found.suspended, found.info.outcome) == (suspended, outcome)


@pytest.mark.parametrize(
    ("labels", "annotations", "table"),
    [
        ({}, {}, "train.statefulset-3"),
        ({}, {keys.PODS: " 4"}, "train.statefulset"),
        ({"deploy-name": "train"}, {}, "train.statefulset"),
        ({"deploy-name": "train"}, {keys.PODS: "1"}, "train.statefulset-3"),
        ({f"{LWS}name": "serve", f"{LWS}group-index": "1"}, {}, "serve.leaderworkerset-1"),
        ({keys.POD_GROUP: "both"}, {keys.PODS: "4"}, "both.podgroup"),
    ],
)
def test_which_gang_a_stateful_sets_pod_is_in(labels, annotations, table):
    workload = load("statefulset")
    template = workload["spec"]["template"] | {"metadata": {}}
    pod = examples.pod(workload, template, "train-3", labels | {"apps.kubernetes.io/pod-index": "3"}, annotations)
    assert adapters.table_name(pods.parse(pod).member.ref) == table


def test_no_two_gangs_share_a_table_name():
    names = ["a", "a-1", "a.job", "a.statefulset", "A_b", "a_b", "x" * 253, "x" * 252]
    refs = [Ref(f"{a.group}/v1".lstrip("/"), a.kind, name) for a in adapters.ALL for name in names]
    refs += [Ref("apps/v1", "StatefulSet", name, "1") for name in names]
    refs = [ref for ref in refs if ref.kind != "Job" or ref.name in names[:4]]  # A Job's name is a label value.
    tables = {adapters.table_name(ref) for ref in refs}
    assert len(tables) == len(refs)
    assert all(JobName.parse(name).name == name and len(name) < 230 and "_" not in name for name in tables)


SIZES = {"ascendjob": 4, "indexed-job": 4, "jobset": 4, "pytorchjob": 3, "volcano-job": 3, "deployment": 1}
SIZES["prefill-decode"] = 1


@pytest.mark.parametrize("path", sorted(examples.DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_example_is_accepted_and_can_be_planned(path):
    workloads = examples.load_all(path)
    admission.check_workload(workloads[0])
    board = load("deployment", template={"spec": {"containers": [manifests.container(0)]}})
    for found in manifests.manifests.read([board, *workloads], "default").workloads:
        assert (found.unplaced, found.request.pods) == (None, SIZES.get(path.stem, 2))


def test_a_plan_has_room_for_the_largest_of_each_resource():
    job = load("pytorchjob")
    master, worker = (template["spec"]["containers"][0] for template in examples.templates(job))
    master["resources"] = {"limits": {keys.RESOURCE: 2, "cpu": 9, "memory": 1}}
    worker["resources"]["limits"] |= {"cpu": 1, "memory": 7}
    needs = manifests.to_plan([job]).request.needs
    assert (needs.npus, needs.resources) == (8, (("cpu", 9000), ("memory", 7)))
    next(examples.templates(job))["spec"]["nodeSelector"] = {"pool": "masters"}
    assert [(each.name, each.needs.npus) for each in manifests.to_plan([job]).request.sets] == [
        ("master", 2),
        ("worker", 8),
    ]
    with pytest.raises(UserError, match="rack-block is 8, so a block would end inside a pod of worker"):
        admission.check_workload(annotated(job, "ra-block", "8"))


def test_a_rollout_changes_nothing_for_the_replicas_that_it_has_not_reached():
    lws = annotated(load("leaderworkerset"), keys.SCALE_OUT, "ubg")
    leaders = examples.lws_stateful_set(lws)
    leaders["metadata"]["uid"] = "uid"
    body = examples.pod(
        leaders, leaders["spec"]["template"], "serve-0", {f"{LWS}group-index": "0"}, {f"{LWS}size": "2"}
    )
    running = pods.parse(admission.admit(body, lws).pod)
    lws["spec"]["leaderWorkerTemplate"]["size"] = 4
    found = gang_of(annotated(lws, keys.SCALE_OUT, "rocee"), [running])
    assert (found.size, found.settings.scale_out, found.problem) == (2, "ubg", None)
