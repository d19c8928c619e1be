"""Each usual mistake gets one warning with its fix, and a right manifest gets none."""

import re
from pathlib import Path

import pytest
import yaml

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.doctor import workloads
from a5_operator.kube import evidence
from a5_operator.kube.client import ApiError
from a5_operator.workloads import adapters, admission, mistakes, outline, schedulers, spelling
from a5_operator.workloads.mistakes import Evidence
from a5_operator.workloads.schedulers import Presence
from tests.support import examples, manifests, reference
from tests.support.installs import NOW, ago
from tests.support.kinds import LABEL, controlled, template, workload

ROOT = Path(__file__).parents[2]
BARE = Evidence(mindcluster=False, replace_volcano=False)
REPAIR, ALONE = {keys.REPAIR: "on"}, {keys.PODS: "1"}
SECONDS = int(NOW.timestamp())


def asking(*resources, labels=LABEL):
    return template(labels, containers=[{"name": "a", "resources": {"limits": dict.fromkeys(resources, 1)}}])


def with_metadata(body, *path, **metadata):
    place = body
    for key in path:
        place = place[key]
    place["metadata"] = metadata
    return body


def mpi_job(launcher, worker=None, **options):
    body = workload("MPIJob", worker, **options)
    body["spec"]["mpiReplicaSpecs"]["Launcher"] = {"template": launcher}
    return body


def job(*arguments, **options):
    return workload("Job", template(*arguments, **options))


def train_job(**options):
    return workload("TrainJob", **options) | {"spec": {"runtimeRef": {"name": "torch"}}}


WRONG = {
    "a wrong value on a custom kind": (
        workload("RayCluster", annotations={keys.RAY_GANG: "all"}),
        "replica or cluster",
    ),
    "one role without the label": (mpi_job(template({})), "so the gang waits for its pods in vain"),
    "on the workload": (workload("Job", template({}), LABEL, REPAIR), '"true" in spec.template.metadata.labels.'),
    "on the workload and a head": (
        mpi_job(template(npus=0), template({}), labels=LABEL),
        "in spec.mpiReplicaSpecs.Worker.template.metadata.labels.",
    ),
    "on a job template": (
        with_metadata(workload("CronJob", template({})), "spec", "jobTemplate", labels=LABEL),
        "managed in spec.jobTemplate.metadata.labels has no effect",
    ),
    "on a TrainJob": (train_job(labels=LABEL), "its runtime's pod template"),
    "as an annotation": (job({}, LABEL), "it must be a label"),
    "as the workload's annotation": (workload("Job", template({}), annotations=LABEL), "only a pod's own label"),
    **{f"value {value!r}": (job({keys.MANAGED: value}), f"is {value!r}") for value in ("True", "yes", "1", "", True)},
    "copied to the Job": (workload("Job", template({keys.MANAGED: "on"}), {keys.MANAGED: "on"}), "is 'on'"),
    "setting as a label": (job(LABEL | REPAIR), "an annotation. Move it to spec.template.metadata.annotations."),
    "setting as the workload's label": (workload("Job", labels=REPAIR), "Move it to metadata.annotations."),
    "MindCluster's as a label": (job(LABEL | {"ra-block": "8"}), "ra-block in spec.template.metadata.labels"),
    "service as an annotation": (job(LABEL, {keys.SERVICE: "chat"}), "it must be a label"),
    "group on the workload": (
        workload("Job", labels={keys.POD_GROUP: "g"}),
        "Move it to spec.template.metadata.labels",
    ),
    "on a CronJob": (workload("CronJob", annotations=REPAIR), "not read there. Move it to spec.jobTemplate.spec.templ"),
    "on a JobSet's Job": (
        with_metadata(workload("JobSet"), "spec", "replicatedJobs", 0, "template", annotations=REPAIR),
        "in spec.replicatedJobs[0].template.metadata.annotations is not read",
    ),
    "on a runtime": (workload("TrainingRuntime", annotations=REPAIR), "is not read there"),
    "on a DaemonSet": (workload("DaemonSet", template(LABEL, ALONE), annotations=REPAIR), "is not read there"),
    "on a launcher": (mpi_job(template(LABEL, REPAIR, npus=0)), "no NPUs. Move it to spec.mpiReplicaSpecs.Worker"),
    "on an unlabelled role": (mpi_job(template({}, REPAIR)), "lacks a5-operator's label"),
    "Ray's on a Job": (job(LABEL, {keys.RAY_GANG: "cluster"}), "counts only on a RayCluster"),
    "unlabelled": (job({}, REPAIR), f"No pod template has a5-operator's label, so it ignores {keys.REPAIR}"),
    "unlabelled, with a sign that is off": (job({keys.MINDCLUSTER_OPT_IN: "x"}, REPAIR), "No pod template has"),
    "no template": (workload("RayJob", annotations={f"{keys.REPAIR}s": "on"}) | {"spec": {}}, "Did you mean"),
    "no key": (job(LABEL, {"a5-operator.io/zzz": "1"}), "is ignored. Remove it"),
    "misspelt label": (job({"a5-operator.io/manged": "true"}, REPAIR), f"the label {keys.MANAGED}?"),
    **{
        name: (workload("Job", asking(name)), f"asks for {name!r}")
        for name in ("huawei.com/Ascend910", "huawei.com/NPU", "hauwei.com/npu", "huawei.com/npus", "huawei.com/gpu")
    },
    "an older chip too": (workload("Pod", asking(keys.RESOURCE, "huawei.com/ascend-1980")), "spec asks for"),
    "unknown kind": (workload("Fleet"), "does not know the kind 'Fleet'"),
    "DaemonSet": (workload("DaemonSet"), f"Set {keys.PODS} in spec.template.metadata.annotations"),
    "unknown controller": (controlled(workload("Pod"), "example.com/v1", "Job"), "is a job of its own"),
    "pod of a pod": (controlled(workload("Pod"), "v1", "Pod"), "is a job of its own"),
}
RIGHT = {
    "false": job({keys.MANAGED: "false"}, REPAIR),
    "false on the workload": workload("Job", template({}), {keys.MANAGED: "false"}),
    "false below true": workload("Job", template({keys.MANAGED: "false"}), LABEL),
    "label in both places": workload("Job", labels=LABEL),
    "setting in both places": workload("CronJob", template(LABEL | REPAIR, REPAIR), annotations=REPAIR),
    "on a CronJob's Job": with_metadata(workload("CronJob"), "spec", "jobTemplate", annotations=REPAIR),
    "on a runtime's JobSet": with_metadata(workload("TrainingRuntime"), "spec", "template", annotations=REPAIR),
    "group as an annotation": job(LABEL, {keys.POD_GROUP: "g", keys.PODS: "2"}),
    "service on the workload": workload("Deployment", labels={keys.SERVICE: "chat"}),
    "variables": mpi_job(template(LABEL, {keys.VARIABLES: "on"}, npus=0)),
    "variables without the label": mpi_job(template({}, {keys.VARIABLES: "on"}, npus=0)),
    "a router": workload("Deployment", template({keys.SERVICE: "chat"}, npus=0)),
    "a lone launcher": workload("Pod", template({keys.POD_GROUP: "g"}, {keys.VARIABLES: "on"}, npus=0)),
    "on the workload and a launcher": mpi_job(template({}, REPAIR, npus=0), annotations=REPAIR),
    "a Job's copy of its template's labels": workload(
        "Job", template(LABEL | {keys.POD_GROUP: "g"}), {keys.POD_GROUP: "g"}
    ),
    "on a TrainJob": train_job(annotations=REPAIR),
    "on a RayService": workload("RayService", annotations=REPAIR | {keys.RAY_GANG: "cluster"}),
    "AscendJob": workload("AscendJob", template({}), annotations=REPAIR),
    "a NIC": workload("Job", asking(keys.RESOURCE, "huawei.com/rdma")),
    "another's older chip": workload("Pod", asking("huawei.com/Ascend910", labels={})),
    "others' keys": job(LABEL, dict.fromkeys(("db-operator.io/group", "a5.example.com/service", "repair"), "x")),
    "unknown kind with a size": workload("Fleet", template(LABEL, {keys.PODS: "4"})),
    "unknown kind without NPUs": workload("Fleet", template(npus=0)),
    "a copy": controlled(workload("Pod", template({keys.MANAGED: "yes"})), "ray.io/v1", "RayCluster"),
}


@pytest.mark.parametrize(("body", "words"), WRONG.values(), ids=WRONG)
def test_a_mistake_gets_one_warning(body, words):
    (warning,) = mistakes.warnings(body, BARE)
    assert warning.startswith(f"{body['kind']} 'w': ")
    assert words in warning


@pytest.mark.parametrize("body", RIGHT.values(), ids=RIGHT)
def test_what_is_right_gets_none(body):
    assert mistakes.warnings(body, BARE) == []


@pytest.mark.parametrize("kind", outline.KINDS, ids=lambda kind: f"{kind.api_version}/{kind.kind}")
def test_the_template_of_every_kind_is_found(kind):
    assert mistakes.find(workload(kind, template(LABEL, ALONE)), BARE) == []
    (found,) = mistakes.find(workload(kind, template({keys.MANAGED: "True"})), BARE)
    assert "metadata.labels is 'True'" in found.problem


def test_a_ray_groups_labels_are_its_pods():
    body = workload("RayCluster", template({}), annotations=REPAIR)
    assert mistakes.find(body, BARE)
    body["spec"]["workerGroupSpecs"][0]["labels"] = LABEL
    assert mistakes.find(body, BARE) == []


def test_mindclusters_signs_stand_for_the_label():
    for body in (job({keys.MINDCLUSTER_OPT_IN: "x"}, REPAIR), job({}, REPAIR, schedulerName="volcano")):
        assert (mistakes.find(body, Evidence()), mistakes.depends_on_cluster(body)) == ([], True)


def test_a_ray_cluster_for_volcano_needs_no_label_where_we_replace_it():
    body = workload("RayCluster", template({}, REPAIR))
    assert mistakes.find(body, Evidence()) != []
    body["metadata"]["labels"] = {"ray.io/scheduler-name": "volcano"}
    assert mistakes.find(body, Evidence()) == []


def test_a_train_job_has_the_label_of_its_runtime():
    def find(body, labels):
        runtime = workload("ClusterTrainingRuntime", template(labels, npus=0), name="torch")
        return [each.problem for each in mistakes.find(body, Evidence(runtimes=mistakes.runtimes_among([runtime])))]

    body = train_job(annotations=REPAIR)
    assert find(body, LABEL) == find(train_job(labels=LABEL), LABEL) == find(train_job(), {}) == []
    assert "No pod template of its runtime 'torch' has" in find(body, {})[0]
    body["spec"]["trainer"] = {"resourcesPerNode": {"limits": {"huawei.com/Ascend910": 8}}}
    assert "resourcesPerNode asks for" in find(body, LABEL)[0]


@pytest.mark.parametrize(
    ("written", "key"),
    [
        *(
            (f"a5-operator.io/{name}", keys.RACK_BLOCK)
            for name in ("rack-blocks", "rackBlock", "rack_block", "ra-block")
        ),
        *((f"{prefix}/repair", keys.REPAIR) for prefix in ("a5operator.io", "a5-operator", "a5-opertor.com", "a5.io")),
        *((f"{prefix}/repair", keys.REPAIR) for prefix in ("A5-Operator.io", "5a-operator.io", "a6-operator.io")),
        ("a5-operator.io.repair", keys.REPAIR),
        ("a5-operator.io/pod", keys.PODS),
    ],
)
def test_the_nearest_key(written, key):
    assert spelling.meant(written) == key


def test_every_key_for_users_is_offered_and_every_key_in_the_source_is_known():
    assert {keys.MANAGED, keys.VARIABLES} <= keys.FOR_USERS
    assert keys.FOR_USERS.isdisjoint({keys.API_VERSION, keys.MANAGED_SELECTOR, keys.TABLE})
    assert [key for key in keys.FOR_USERS if spelling.meant(f"{key}x") != key] == []
    # These go on Nodes, NPUNodes and NetworkFaults, and the last is in Trainer's group.
    elsewhere = {"quarantine-npu-", "release-npu-", "found-by", "role", "trainjob-ancestor-step"}
    paths = [*(ROOT / "operator").rglob("*.py"), *(ROOT / "charts/a5-operator/templates").glob("*.yaml")]
    pattern = r"(?:GROUP}|[\s'\"{]a5-operator\.io)/([a-z-]+)(?![A-Za-z0-9-])"
    used = {f"{keys.GROUP}/{name}" for path in paths for name in set(re.findall(pattern, path.read_text())) - elsewhere}
    assert [key for key in used if spelling.meant(key) != key] == []


def test_what_the_operator_writes_gets_no_warning():
    made = manifests.job(annotations=REPAIR)
    pod = admission.admit(manifests.pod_of(made), made).pod
    del pod["metadata"]["ownerReferences"]
    ours = {key: "1" for key in vars(keys).values() if str(key).startswith("a5-operator.io/")}
    ours = {key: "1" for key in ours if key not in keys.FOR_USERS}
    pod["metadata"]["annotations"] |= ours
    for body in (pod, workload("Job", labels=ours, annotations=ours), job(ours, ours)):
        assert mistakes.find(body, BARE) == []


def warnings_in(path, **known):
    bodies = list(documents.objects(path.read_bytes()))
    found = Evidence(**known, runtimes=mistakes.runtimes_among(bodies))
    return [warning for body in bodies for warning in mistakes.warnings(body, found)]


def test_no_example_and_no_part_of_the_install_gets_a_warning():
    for path in (*examples.DIRECTORY.rglob("*.yaml"), ROOT / "deploy/install.yaml"):
        assert warnings_in(path, replace_volcano=False, schedulers={"volcano": Presence.UNSEEN}) == [], path


@reference.needed
def test_of_the_reference_manifests_only_the_wrong_ones_get_warnings():
    paths = [path for name in ("samples/jobs", "cases/*") for path in reference.DIRECTORY.glob(f"{name}/*.yaml")]
    found = {path.stem: len(each) for path in paths if path.parent.name != "files" and (each := warnings_in(path))}
    assert found == {"label-on-workload": 1, "typo-annotation": 3, "pytorch_acjob_infer_950_softsharedev": 2}


def test_warnings_are_bounded_and_have_no_control_characters():
    body = workload("PyTorchJob", template(LABEL, {f"a5-operator.io/\x1b[2J\n{n}{'x' * 300}": "" for n in range(5000)}))
    roles = body["spec"]["pytorchReplicaSpecs"]
    roles["a\nb"], body["metadata"]["name"] = roles.pop("Worker"), "\x07" * 999
    warnings = mistakes.warnings(body, BARE)
    assert all(map(str.isprintable, warnings))
    assert sum(map(len, warnings)) <= mistakes.MAX_CHARACTERS
    assert "more mistakes" in warnings[-1]


def test_no_malformed_object_raises():
    def variants(value):
        yield from (None, 7, "x", [None], {1: []})
        if isinstance(value, dict):
            yield from (value | {key: other} for key, item in value.items() for other in variants(item))
        elif isinstance(value, list) and value:
            yield from ([other] for other in variants(value[0]))

    pod = template(LABEL, REPAIR, schedulerName="x", volumes=[{"name": "v"}])
    for kind in ("TrainJob", "RayJob", "Pod", "Fleet"):
        for body in variants(controlled(workload(kind, pod, LABEL, {"sp-block": "8"}), "a/v1", "B")):
            if isinstance(body, dict):
                mistakes.warnings(body, Evidence())
                mistakes.depends_on_cluster(body)


def test_the_chart_calls_the_webhook_for_the_same_keys_and_kinds():
    rendered = yaml.load_all((ROOT / "deploy/install.yaml").read_text(), yaml.CSafeLoader)
    (hooks,) = (body["webhooks"] for body in rendered if body and body["kind"] == "ValidatingWebhookConfiguration")
    (hook,) = (each for each in hooks if each["name"].startswith("mistakes."))
    assert set(re.findall(r"k\.matches\('(.*?)'\)", hook["matchConditions"][0]["expression"])) == {spelling.TRACE}
    updates = [rule for rule in hook["rules"] if rule["operations"] == ["UPDATE"]]
    listed = {(kind.api_version.rpartition("/")[0], kind.plural) for kind in outline.KINDS}
    assert {(rule["apiGroups"][0], plural) for rule in updates for plural in rule["resources"]} == listed
    assert {(adapter.group, adapter.plural) for adapter in adapters.ALL if adapter.group} <= listed
    assert hook["failurePolicy"] == "Ignore"


class Server:
    """Serves lists by their plural. A list that is None is forbidden outside the namespace team."""

    def __init__(self, groups=(), **lists):
        self.groups, self.lists, self.queries = groups, lists, []

    async def request(self, _method, path):
        if path not in self.groups:
            raise ApiError(404, "not found")
        return {"resources": [{"name": "rayclusters"}]}

    async def items(self, query):
        self.queries.append(query)
        found = self.lists.get(query.kind.plural, [])
        if found is None and query.namespace != "team":
            raise ApiError(403, "forbidden")
        found = self.lists.get(f"team_{query.kind.plural}", []) if found is None else found
        return [{"metadata": body["metadata"]} if query.metadata_only else body for body in found]

    async def pages(self, query):
        yield {"metadata": {}, "items": await self.items(query)}

    async def get(self, kind, name, _namespace):
        return next(body for body in self.lists[kind.plural] if body["metadata"]["name"] == name)


def waiting(minutes, node=None, reason=None, gates=(), **metadata):
    conditions = [{"type": "PodScheduled", "reason": reason}] if reason else []
    spec = {"nodeName": node, "schedulingGates": gates}
    metadata["creationTimestamp"] = ago(minutes=minutes)
    return {"metadata": metadata, "spec": spec, "status": {"conditions": conditions}}


def lease(name, minutes=0, holder="host_1"):
    return {"metadata": {"name": name}, "spec": {"renewTime": ago(minutes=minutes), "holderIdentity": holder}}


def deployment(name, ready):
    return {"metadata": {"name": name, "namespace": "x"}, "status": {"readyReplicas": ready}}


@pytest.mark.parametrize(
    ("lists", "presence"),
    [
        ({}, Presence.UNSEEN),
        ({"pods": [waiting(1), waiting(9, gates=[{}])]}, Presence.UNSEEN),
        ({"pods": [waiting(9, reason="SchedulingGated", managedFields=[{"time": ago(seconds=1)}])]}, Presence.UNSEEN),
        ({"pods": [waiting(9, reason="SchedulingGated")]}, Presence.STALLED),
        ({"pods": [waiting(9), waiting(99, "node")]}, Presence.STALLED),
        ({"pods": [waiting(9), waiting(5, "node")]}, Presence.RUNS),
        ({"pods": [waiting(9, reason="Unschedulable")]}, Presence.RUNS),
        ({"pods": [waiting(9)], "leases": [lease("batch")]}, Presence.RUNS),
        ({"leases": [lease("vc", holder="batch-scheduler-5d-x_1")]}, Presence.RUNS),
        ({"leases": [lease("batch", 60), lease("batch-controller"), lease("batches-scheduler")]}, Presence.UNSEEN),
        ({"deployments": [deployment("my-batch-scheduler", 1)]}, Presence.RUNS),
        ({"deployments": [deployment("batch-scheduler", 0)]}, Presence.UNSEEN),
    ],
)
async def test_the_evidence_of_a_scheduler(lists, presence):
    assert await evidence.scheduler(Server(**lists), "batch", SECONDS) is presence


def test_a_scheduler_is_doubted_only_on_evidence():
    def find(name, presence, labels=LABEL, replace_volcano=False):
        known = Evidence(True, replace_volcano, {name: presence} if presence else {})
        return " ".join(mistakes.warnings(job(labels, schedulerName=name), known))

    assert "'batch', which may not exist" in find("batch", Presence.UNSEEN)
    assert "mindcluster.replaceVolcano" in find("volcano", Presence.STALLED)
    assert find("batch", Presence.RUNS) == find("batch", None) == find("batch", Presence.STALLED, {}) == ""
    assert find("volcano", Presence.STALLED, replace_volcano=True) == find("default-scheduler", Presence.UNSEEN) == ""
    assert not schedulers.holds_lease("kube-scheduler", [lease("kube-scheduler")], SECONDS)


async def test_doctor_reads_only_the_metadata_of_controllers_pods_and_names_what_it_may_not_list():
    copies = [controlled(workload("Pod", template({keys.MANAGED: "yes"})), "batch/v1", "Job")]
    wrong = job({keys.MANAGED: "yes"})
    server = Server(
        ["/apis/ray.io/v1"], pods=copies, jobs=None, team_jobs=[wrong, job()], rayclusters=None, jobsets=None
    )
    assert await workloads.read(server, "team") == (
        [wrong],
        "needs the right to list jobs, rayclusters.ray.io cluster-wide",
    )
    assert [query.metadata_only for query in server.queries if query.kind.plural == "pods"] == [True]

    stray = controlled(workload("Pod"), "example.com/v1", "Fleet")
    stray["metadata"]["namespace"] = "team"
    assert await workloads.read(Server(pods=[*copies, stray]), "team") == ([stray], "")


def test_the_charts_own_objects_get_no_warning():
    found = examples.load_all(ROOT / "deploy/install.yaml")
    assert [warning for body in found for warning in mistakes.warnings(body, BARE)] == []
