"""`a5ctl plan -f` answers for every NPU workload in a file."""

import gc
import json
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from a5_operator.api import keys
from a5_operator.cli import plan
from a5_operator.cli.common import Format
from a5_operator.cli.main import app
from a5_operator.errors import UserError
from a5_operator.placement import manifests as plan_manifests
from tests.support import examples, manifests
from tests.support.manifests import container, job
from tests.support.snapshots import Snapshot

OLDER = container(0) | {"resources": {"limits": {"huawei.com/ascend-1980": 8}}}


def named(kind, name, api_version="v1", **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def cron_job(name, **options):
    spec = {"schedule": "0 2 * * *", "jobTemplate": {"spec": job(**options)["spec"]}}
    return named("CronJob", name, "batch/v1", spec=spec)


def deployment(name, replicas, labels=None, **options):
    template = job(**options)["spec"]["template"]
    template["metadata"]["labels"] |= labels or {}
    return named("Deployment", name, "apps/v1", spec={"replicas": replicas, "template": template})


def owned(item, owner):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"name": owner["metadata"]["name"]}
    return item | {"metadata": item["metadata"] | {"ownerReferences": [reference | {"uid": "u", "controller": True}]}}


TRAIN_JOB = named("TrainJob", "tune", "trainer.kubeflow.org/v1alpha1")
TRAIN_JOB["spec"] = {"trainer": {"numNodes": 2, "resourcesPerNode": {"limits": {keys.RESOURCE: 8}}}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "cluster.json"
    path.write_bytes(Snapshot(4).encoded())
    return str(path)


@pytest.fixture
def ask(cluster, tmp_path, capfd):
    """On four nodes of 8 NPUs. It gives the exit status, the answer and the messages."""

    def ask(*items, output=Format.JSON, **flags):
        (path := tmp_path / "jobs.yaml").write_text(yaml.dump_all(items, Dumper=yaml.CSafeDumper))
        status, error = 0, ""
        try:
            plan.plan(files=[str(path)], cluster=[cluster], output=output, **flags)
        except typer.Exit as end:
            status = end.exit_code
        except UserError as refusal:
            status, error = 2, str(refusal)
        finally:
            gc.enable()
        out, err = capfd.readouterr()
        return status, json.loads(out) if out and output is Format.JSON else out, err + error

    return ask


def summary(answer):
    return [(each["kind"], each["name"], each["fits"], len(each["pods"])) for each in answer["workloads"]]


@pytest.mark.parametrize("as_list", [False, True])
def test_each_workload_gets_nodes_of_its_own(ask, as_list):
    items = [deployment("serve", 1), named("Service", "serve"), job("train", 2), cron_job("nightly", pods=1)]
    nested = named("List", "", items=[items[0], named("List", "", items=items[1:])])
    status, answer, messages = ask(*([nested] if as_list else items))
    assert (status, answer["fits"], messages) == (0, True, "")
    assert summary(answer) == [
        ("Deployment", "serve", True, 1),
        ("Job", "train", True, 2),
        ("CronJob", "nightly", True, 1),
    ]
    assert answer["pods"] == [pod for each in answer["workloads"] for pod in each["pods"]]
    assert len({pod["node"] for pod in answer["pods"]}) == 4


def test_workloads_that_fit_only_alone_do_not_fit_together(ask):
    items = job("first", 3), job("second", 3), job("small", 1)
    status, answer, _ = ask(*items)
    assert (status, answer["fits"], answer["pods"], answer["best_fit"]) == (1, False, [], 1)
    assert summary(answer) == [("Job", "first", True, 3), ("Job", "second", False, 0), ("Job", "small", True, 1)]
    lines = ask(*items, output=Format.TEXT)[1].splitlines()
    assert any(line.startswith("Job 'second' does not fit. Needs 3 pods of 8 NPUs") for line in lines)
    assert any("[ooo#]" in line for line in lines)
    assert lines[-1] == answer["reason"]
    assert answer["reason"].startswith("There is room for 2 of 3 workloads") and "Job 'second'" in answer["reason"]


def test_only_the_workload_that_could_never_fit_says_so(ask):
    _, answer, _ = ask(job("first", 3), job("later", 3), job("never", 5))
    _, later, never = answer["workloads"]
    assert "best_fit_when_idle" not in later and "idle cluster" not in later["reason"]
    assert never["best_fit_when_idle"] == 4 and "even on the idle cluster" in never["reason"]


def test_what_the_answer_leaves_out_is_named(ask):
    stateful_set = deployment("serve", 1) | {"kind": "StatefulSet"}
    stateful_set["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}}]
    assert "volumeClaimTemplates are not read" in ask(stateful_set)[2]
    assert "leaves out the ResourceQuota of namespace default" in ask(job(), named("ResourceQuota", "team"))[2]


WORKLOAD_EXAMPLES = [
    path
    for path in sorted(examples.DIRECTORY.rglob("*.yaml"))
    if path.name not in ("queues.yaml", "runtime.yaml") and path.parent.name != "claims"
]
WORKLOAD_EXAMPLES.remove(examples.DIRECTORY / "sharing/embed.yaml")


@pytest.mark.parametrize("path", WORKLOAD_EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_example_fits_on_one_rack(ask, path):
    runtime = examples.load_all(examples.DIRECTORY / "trainjob/runtime.yaml")
    status, _, messages = ask(*examples.load_all(path), *runtime)
    assert status == 0
    assert all("the answer is for one of them" in line for line in messages.splitlines())


def test_shares_are_answered_for_beside_a_gang(ask):
    (embed,) = examples.load_all(examples.DIRECTORY / "sharing/embed.yaml")
    status, answer, _ = ask(embed, job())
    assert (status, answer["fits"]) == (1, False)
    assert summary(answer) == [("Job", "train", True, 2), ("Deployment", "embed", False, 0)]
    status, text, _ = ask(embed, output=Format.TEXT, pods=5)
    assert status == 1 and text.startswith("Deployment 'embed' does not fit. No node offers shares for its 5 pods.")


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("count:", "cuont:", "'cuont' should be spelt count"),
        ("constraints:", "constraint:", "'constraint' should be spelt constraints"),
        ("matchAttribute:", "matchAtribute:", "should be spelt matchAttribute"),
        ("requests:", "request:", "should be spelt requests"),
        ("devices:", "device:", "should be spelt devices"),
        ("npu.huawei.com", "npu.huawei.con", "none of its claims asks for NPUs"),
        ("resourceClaims:", "resourceClaim:", "none of its claims asks for NPUs"),
        ("resourceClaimTemplateName:", "resourceClaimTemplate:", "none of its claims asks for NPUs"),
    ],
)
@pytest.mark.parametrize("others", [(), (job("other"),)], ids=["alone", "beside a gang"])
def test_a_misspelt_claim_is_named(ask, right, wrong, words, others):
    text = (examples.DIRECTORY / "claims/job.yaml").read_text().replace(right, wrong)
    assert words in ask(*yaml.safe_load_all(text), *others)[2]


@pytest.mark.parametrize("others", [(), (job(),)], ids=["alone", "beside a gang"])
@pytest.mark.parametrize(
    ("containers", "words"),
    [([manifests.with_share(2)], "only one share"), ([manifests.with_share(), container()], "cannot have both")],
)
def test_shares_that_no_node_could_give_are_refused_without_the_label_too(ask, containers, words, others):
    status, _, messages = ask(job("small", containers=containers, managed=False), *others)
    assert status == 2 and "Job 'small': " in messages and words in messages


def test_volcanos_pods_are_placed_where_it_is_replaced_unless_they_start_in_order():
    spec = {"schedulerName": "volcano"}
    body = deployment("serve", 2, pod_spec=spec, annotations={"scheduling.k8s.io/group-name": "serve"})
    (found,) = plan_manifests.read([body], "default").workloads
    assert "another scheduler" in found.unplaced and found.unplaced_without_volcano is None
    (found,) = plan_manifests.read([body | {"kind": "StatefulSet"}], "default").workloads
    assert "OrderedReady" in found.unplaced_without_volcano


def test_beside_other_workloads_every_replica_counts(ask):
    status, answer, _ = ask(job("train", 2), deployment("serve", 6, containers=[container(4)]))
    serve = answer["workloads"][1]
    assert (status, serve["fits"], serve["gangs"], serve["gangs_that_fit"]) == (1, False, 6, 4)
    assert serve["reason"].startswith("There is room for 4 of its 6 replicas")
    assert summary(ask(deployment("serve", 3), job("train", 2))[1])[1] == ("Job", "train", False, 0)
    assert "at most 1,024 are placed together" in ask(job(), deployment("serve", 10**9))[2]


def test_one_workload_is_answered_for_one_replica_with_a_warning(ask):
    status, answer, messages = ask(deployment("serve", 6))
    assert (status, len(answer["pods"]), list(answer)) == (0, 1, ["fits", "reason", "pods", "broken"])
    assert "Deployment 'serve' has 6 replicas, and the answer is for one of them" in messages


def test_a_cron_job_is_answered_as_its_job(ask):
    options = {"pods": 4, "annotations": {keys.RACK_BLOCK: "16"}}
    assert ask(cron_job("nightly", **options)) == ask(job(**options))
    assert ask(cron_job("nightly", pods=5))[0] == 1
    broken = cron_job("nightly", parallelism="many")
    assert "CronJob 'nightly': spec.jobTemplate.spec.parallelism: should be a valid integer" in ask(broken)[2]


def test_what_is_no_npu_workload_changes_nothing(ask):
    helper = {"nodeSelector": {keys.RESOURCE: "true"}, "tolerations": [{"key": keys.RESOURCE, "operator": "Exists"}]}
    others = [
        deployment("exporter", 9, containers=[container(0)], pod_spec=helper),
        cron_job("clean-up", containers=[container("0")]),
        named("ResourceQuota", "quota", spec={"hard": {f"requests.{keys.RESOURCE}": 8, keys.RESOURCE: 8}}),
        named("LimitRange", "range", spec={"limits": [{"max": {keys.RESOURCE: 8}}]}),
        named("PodGroup", "group", "scheduling.volcano.sh/v1beta1", spec={"minResources": {keys.RESOURCE: 8}}),
        named("Node", "node", status={"allocatable": {keys.RESOURCE: 8}}),
    ]
    assert ask(*others, job())[:2] == ask(job())[:2]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (TRAIN_JOB, "TrainJob 'tune': spec.runtimeRef is missing"),
        (deployment("agent", 1) | {"kind": "DaemonSet"}, "DaemonSet 'agent': it asks for NPUs"),
        (job("other") | {"apiVersion": "example.com/v1"}, "Job 'other': it asks for NPUs"),
        (job("bare") | {"kind": None}, "Object 'bare': it asks for NPUs, but its kind is missing"),
        (job("old", containers=[OLDER]), "Job 'old': it asks for an older chip ('huawei.com/ascend-1980')"),
        (
            job("typo", containers=[container(0) | {"resources": {"limits": {"huawei.com/NPU": 8}}}]),
            "Job 'typo': the resource 'huawei.com/NPU' should be spelt huawei.com/npu",
        ),
        (job("blocks", annotations={keys.RACK_BLOCK: "24"}), "Job 'blocks': rack-block is 24"),
    ],
)
def test_a_workload_that_cannot_be_planned_is_named_and_the_rest_answered(ask, other, words):
    status, answer, messages = ask(other, job())
    assert (status, answer["fits"], words in messages) == (2, False, True)
    assert [each["fits"] for each in answer["workloads"]] == [True, None]
    status, answer, messages = ask(other)
    assert (status, answer, words in messages) == (2, "", True)


def test_what_kubectl_get_all_prints_counts_each_workload_once(ask):
    nightly, serve = cron_job("nightly"), deployment("serve", 1)
    run = owned(job("nightly-1"), nightly)
    replica_set = owned(serve | named("ReplicaSet", "serve-5d", "apps/v1"), serve)
    replica = owned(manifests.pod_of(job("serve-5d")), replica_set)
    replica["metadata"]["labels"]["pod-template-hash"] = "5d"
    parts = [manifests.pod_of(run, 0), manifests.pod_of(run, 1), replica, run]
    expected = [("Deployment", "serve", True, 1), ("CronJob", "nightly", True, 2)]
    assert summary(ask(*parts, replica_set, serve, nightly)[1]) == summary(ask(*parts, serve, nightly)[1]) == expected


def test_a_kind_that_we_cannot_read_is_answered_by_the_workload_that_it_made(ask):
    assert ask(TRAIN_JOB, owned(job(), TRAIN_JOB)) == ask(job())


def test_workloads_of_one_group_are_one_gang(ask):
    group = {"labels": {keys.POD_GROUP: "chat"}, "annotations": {keys.PODS: "3"}}
    items = deployment("prefill", 1, **group), job("train", 1), deployment("decode", 2, **group)
    assert summary(ask(*items)[1]) == [("Group", "chat", True, 3), ("Job", "train", True, 1)]
    pods = examples.load_all(examples.DIRECTORY / "pods.yaml")
    assert len(ask(*pods)[1]["pods"]) == 2


def test_names_decide_what_is_one_workload_as_they_do_for_kubectl(ask):
    _, answer, messages = ask(job("train", 4), job("train", 1))
    assert (len(answer["pods"]), "Job 'train' is in the file more than once" in messages) == (1, True)
    elsewhere = job(pods=1) | {"metadata": {"name": "train", "namespace": "other"}}
    generated = job(pods=1) | {"metadata": {"generateName": "run-"}}
    found = ask(job(pods=1), elsewhere, generated, generated, namespace="team")[1]["workloads"]
    assert [f"{each['namespace']}/{each['name']}" for each in found] == [
        "team/train",
        "other/train",
        *["team/run-"] * 2,
    ]


def test_a_workload_that_is_scaled_to_zero_takes_no_room(ask):
    status, answer, messages = ask(deployment("idle", 0), job(pods=4))
    assert (status, len(answer["pods"]), "Deployment 'idle' has no replicas" in messages) == (0, 4, True)


def test_flags_override_every_workload(ask):
    assert summary(ask(job("a", 4), job("b", 4), pods=2)[1]) == [("Job", "a", True, 2), ("Job", "b", True, 2)]


def test_repeated_flags_read_every_file(cluster, tmp_path, capfd):
    items = json.loads(Path(cluster).read_bytes())["items"]
    halves = {"one": items[::2], "two": items[1::2], "a": [job("first", 3)], "b": [job("second", 2)]}
    for name, objects in halves.items():
        (tmp_path / name).write_text(yaml.dump_all(objects, Dumper=yaml.CSafeDumper))
    flags = {"a": "-f", "b": "-f", "one": "--cluster", "two": "--cluster"}
    arguments = [word for name, flag in flags.items() for word in (flag, str(tmp_path / name))]
    try:
        result = CliRunner().invoke(app, ["plan", "-o", "json", *arguments])
    finally:
        gc.enable()
    answer = json.loads(result.stdout or capfd.readouterr().out)
    assert (result.exit_code, summary(answer)) == (1, [("Job", "first", True, 3), ("Job", "second", False, 0)])


def test_of_several_files_the_bad_one_is_named(cluster, tmp_path):
    (good := tmp_path / "good.yaml").write_text(yaml.safe_dump(job()))
    try:
        with pytest.raises(UserError, match=r"^[^,]*absent\.yaml: "):
            plan.plan(files=[str(tmp_path / "absent.yaml"), str(good)], cluster=[cluster])
        with pytest.raises(UserError, match="standard input"):
            plan.plan(files=["-", "-"], cluster=[cluster])
    finally:
        gc.enable()


def test_a_malformed_npunode_is_named_although_the_job_fits(tmp_path):
    snapshot = Snapshot(3)
    for npu_node in snapshot.npu_nodes[1:]:
        npu_node["status"]["npus"] = "eight"
    (path := tmp_path / "cluster.json").write_bytes(snapshot.encoded())
    result = CliRunner().invoke(app, ["plan", "--pods", "1", "--cluster", str(path)])
    gc.enable()
    assert result.exit_code == 0
    assert "with a malformed NPUNode. In node-0001: status.npus" in result.stderr and "node-0002" in result.stderr
