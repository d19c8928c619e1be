"""What the webhook does to Ray's pods, and what `a5ctl plan -f` reads of KubeRay's kinds."""

import pytest

from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.placement import manifests
from a5_operator.workloads import admission, pods
from tests.support import examples, kuberay
from tests.support.kuberay import group

RESOURCES = "RAY_OVERRIDE_RESOURCES"


def admitted(workers=None, annotations=None, **container):
    workers = workers or group(npus=4)
    cluster = kuberay.cluster(workers, annotations=annotations)
    cluster["metadata"]["uid"] = "uid"
    pod = kuberay.replica(cluster, workers, 0)[0]
    pod["spec"]["containers"][0] |= container
    pod["spec"]["initContainers"] = [{"name": "wait-gcs-ready", "env": container.get("env", [])}]
    once = admission.admit(pod, cluster).pod
    assert admission.admit(once, cluster).pod == once
    assert once["spec"]["initContainers"] == pod["spec"]["initContainers"]
    return once


def variables(pod):
    return {variable["name"]: variable.get("value") for variable in pod["spec"]["containers"][0]["env"]}


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        ({}, '{"NPU": 4}'),
        ({"args": ["""ray start --resources='{"my-NPU":1,"NPUS":1}'"""]}, '{"NPU": 4}'),
        ({"args": ["""ray start --resources='{"NPU":2}'"""]}, None),
        ({"command": ["sh", "-c", r'ray start --resources="{\"NPU\": 2}"']}, None),
        ({"env": [{"name": "KUBERAY_GEN_RAY_START_CMD", "value": """--resources='{"NPU":2}'"""}]}, None),
        ({"env": [{"name": "ASCEND_RT_VISIBLE_DEVICES", "value": "0,1"}]}, None),
        ({"env": [{"name": RESOURCES, "value": "{}"}]}, "{}"),
    ],
)
def test_ray_is_told_of_the_npus_unless_the_user_has_chosen(container, expected):
    assert variables(admitted(**container)).get(RESOURCES) == expected


def test_the_table_has_no_variable_unless_it_is_asked_for():
    on = {keys.RANK_TABLE: "on"}
    assert keys.TABLE_VARIABLE not in variables(admitted())
    assert keys.TABLE_VARIABLE in variables(admitted(annotations=on))
    assert keys.TABLE_VARIABLE in variables(admitted(group(annotations=on)))


def test_a_template_cannot_choose_its_stamp():
    pod = admitted(group(hosts=2, annotations={keys.RAY_MEMBER: "cluster/9"}))
    assert (pods.parse(pod).member.ref.part, pods.parse(pod).member.size) == ("npu-0", 2)


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({keys.RAY_GANG: "all"}, "must be replica or cluster, found 'all'"),
        ({keys.RAY_GANG: "cluster", keys.PODS: "3"}, "both give the gang's size"),
    ],
)
def test_wrong_settings_are_refused(annotations, words):
    with pytest.raises(UserError, match=words):
        admitted(annotations=annotations)


def test_pods_without_a_replica_index_are_plain_pods():
    def outcome(**fields):
        workers = group(**fields)
        cluster = kuberay.cluster(workers)
        cluster["metadata"]["uid"] = "uid"
        pod = kuberay.replica(cluster, workers, 0)[0]
        del pod["metadata"]["labels"][kuberay.INDEX]
        pod, warnings = admission.admit(pod, cluster)
        return pods.parse(pod).member.ref.kind, "RayMultiHostIndexing" in "".join(warnings)

    assert (outcome(), outcome(hosts=2)) == (("Pod", False), ("Pod", True))
    assert outcome(hosts=2, annotations={keys.PODS: "2"}) == ("PodGroup", True)
    with pytest.raises(UserError, match="RayMultiHostIndexing"):
        outcome(annotations={keys.RAY_GANG: "cluster"})


def test_a_head_without_npus_has_no_replica_to_follow():
    cluster = kuberay.cluster(group(), annotations={keys.VARIABLES: "true"})
    cluster["metadata"]["uid"] = "uid"
    head = kuberay.head(cluster)
    assert admission.admit(head, cluster).pod == head
    head["metadata"]["annotations"] = {keys.VARIABLES: "true"}
    with pytest.raises(UserError, match=f"Set {keys.RAY_GANG}: cluster"):
        admission.admit(head, cluster)


def test_only_plain_pods_restart_in_place():
    workers = group(replicas=2, hosts=2, annotations={keys.RESTART: " In-Place"})
    cluster = kuberay.cluster(workers)
    cluster["metadata"]["uid"] = "uid"
    admission.check_workload(cluster)
    pod, warnings = admission.admit(kuberay.replica(cluster, workers, 0)[0], cluster)
    assert (pods.parse(pod).member.ref.kind, pods.parse(pod).supervised) == ("Pod", True)
    assert "each host of a replica is a gang of its own" in "".join(warnings)
    with pytest.raises(UserError, match="cannot restart in place"):
        admission.check_workload(kuberay.cluster(workers, annotations={keys.RAY_GANG: "replica"}))


def planned(body):
    found = manifests.read([body], "default")
    assert not found.warnings
    return [(each.name.name, each.gangs, each.request.pods, each.unplaced) for each in found.workloads]


@pytest.mark.parametrize(
    ("kind", "field"), [("RayCluster", None), ("RayJob", "rayClusterSpec"), ("rayservice", "rayClusterConfig")]
)
def test_plan_reads_every_gang_of_each_kind(kind, field):
    groups = group(replicas="3", minimum=2, hosts=2), group("cpu", npus=0), group("idle", replicas=0)
    body = kuberay.cluster(*groups, head_npus=8)
    body |= {"kind": kind, "spec": {field: body["spec"]} if field else body["spec"]}
    assert planned(body) == [("ray/headgroup", 1, 1, None), ("ray/npu", 3, 2, None)]
    body["metadata"]["annotations"] = {keys.RAY_GANG: "cluster", keys.SUPER_POD_BLOCK: "40"}
    assert planned(body) == [("ray", 1, 5, None), ("ray/npu", 1, 2, None)]


def test_plan_refuses_a_huge_minimum_at_once():
    body = kuberay.cluster(group(minimum=2**31 - 1), head_npus=8, annotations={keys.RAY_GANG: "cluster"})
    assert "at most 8,192 pods" in manifests.read([body], "default").workloads[0].reason


def test_plan_names_a_malformed_field():
    (found,) = manifests.read([kuberay.cluster(group(hosts="two"))], "default").workloads
    assert "spec.workerGroupSpecs[0].numOfHosts" in found.reason


@pytest.mark.parametrize(("name", "expected"), [("verl", ("grpo", 1, 4, None)), ("raycluster", ("pool", 1, 2, None))])
def test_the_examples(name, expected):
    assert planned(examples.load(f"ray/{name}")) == [expected]
