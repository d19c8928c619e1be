"""Where the instances of an inference service go."""

from dataclasses import replace

import pytest

from a5_operator.api import keys
from a5_operator.placement import queue, rehearsal
from a5_operator.placement.nodeinfo import PodUsage
from a5_operator.placement.repair import PreviousPlacement
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads import admission, needs
from a5_operator.workloads.needs import Needs
from tests.controller.test_groups import GROUP_NAME, bare_pod, deployment, for_volcano
from tests.support import manifests
from tests.support.node_infos import cluster, request

CHAT = {keys.SERVICE: "chat"}


def instance(pods=1, npus=8, **settings):
    return replace(request(pods, npus, **settings), namespace="team", labels=CHAT)


def racks(nodes, *requests, previous=None):
    pending = [
        queue.PendingGang(queue.QueueKey(0, "", "", str(n)), each, "", previous) for n, each in enumerate(requests)
    ]
    answers = queue.schedule(Snapshot(nodes), pending)
    return [" ".join(sorted({each.node[:5] for each in answers[gang.key].assignments})) for gang in pending]


def with_sibling(nodes, name, namespace="team", **fields):
    sibling = PodUsage(Needs(8), "sibling", (), namespace, CHAT, **fields)
    return [info.with_pods([sibling]) if info.node.name == name else info for info in nodes]


@pytest.mark.parametrize(
    ("layout", "requests", "wanted"),
    [
        pytest.param([[1, 2]], [request(1)], ["s0-r0"], id="no service"),
        pytest.param([[1, 2]], [instance()], ["s0-r1"], id="alone so far"),
        pytest.param([[2, 1], [4]], [instance(2), instance(), instance()], ["s1-r0"] * 3, id="one rack"),
        pytest.param([[3], [2, 2]], [instance(2)] * 2, ["s1-r0", "s1-r1"], id="one super pod"),
        pytest.param([[1], [1]], [instance()] * 2, ["s0-r0", "s1-r0"], id="no room together"),
        pytest.param([[1, 4]], [instance(), instance(4, rack_block=32)], ["s0-r0", "s0-r1"], id="blocks in the rack"),
        pytest.param([[4], [1]], [instance(), instance(4, rack_block=32)], ["s1-r0", "s0-r0"], id="blocks elsewhere"),
    ],
)
def test_a_new_service(layout, requests, wanted):
    assert racks(cluster(*layout), *requests) == wanted


@pytest.mark.parametrize(
    ("asked", "sibling", "wanted"),
    [
        (instance(), {}, "s1-r0"),
        (instance(2), {}, "s1-r1"),
        (instance(3), {}, "s1-r0 s1-r1"),
        (instance(3, rack_block=24), {}, "s0-r1"),
        (instance(), {"namespace": "other"}, "s0-r1"),
        (instance(), {"deleting": True}, "s0-r1"),
        (instance(), {"reserved": True}, "s1-r0"),
    ],
)
def test_an_instance_joins_its_siblings(asked, sibling, wanted):
    assert racks(with_sibling(cluster([1, 4], [2, 2]), "s1-r0-n0", **sibling), asked) == [wanted]


def test_required_anti_affinity_wins():
    term = {"topologyKey": keys.RACK_LABEL, "labelSelector": {"matchLabels": CHAT}}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    apart = replace(instance(), needs=needs.of({"containers": [manifests.container()], "affinity": affinity}, "team"))
    assert racks(with_sibling(cluster([1], [4, 2]), "s1-r0-n0"), apart) == ["s1-r1"]


@pytest.mark.parametrize(("had", "wanted"), [("gone", "s1-r0"), ("s0-r0-n0", "s0-r0")])
def test_a_repair_goes_to_the_service_but_moves_no_more_for_it(had, wanted):
    nodes = with_sibling(cluster([1], [4]), "s1-r0-n0")
    assert racks(nodes, instance(), previous=PreviousPlacement((had,))) == [wanted]


def test_plan_reads_the_label_of_the_workload():
    workload = deployment("prefill", 2, 8, {keys.MANAGED: "true"})
    workload["metadata"]["labels"] = {keys.MINDCLUSTER_SERVICE: "chat"}
    found = manifests.to_plan([workload])
    assert rehearsal.place_first(Snapshot(cluster([1, 2])), found.request, found.gangs, 0).assignments[0].rack == 1


@pytest.mark.parametrize(
    ("items", "pods"),
    [
        ([for_volcano("a", 2)], 2),
        ([for_volcano("a", 2), for_volcano("b", 3), for_volcano("router", 1, 0)], 5),
        ([bare_pod("a"), bare_pod("b")], 2),
        ([for_volcano("a", 2, **{keys.PODS: "1"})], 1),
    ],
)
def test_plan_makes_one_gang_of_a_pod_group(items, pods):
    assert manifests.to_plan(items).request.pods == pods


def test_volcano_keeps_its_pod_groups_unless_it_is_replaced():
    pod = bare_pod("a")
    pod["metadata"]["labels"][keys.MINDCLUSTER_OPT_IN] = "ascend-npu"
    assert admission.adopt(pod, None, False)["metadata"]["annotations"] == {GROUP_NAME: "pd"}


@pytest.mark.parametrize(("stated", "wanted"), [({}, "cluster"), ({keys.RAY_GANG: "replica"}, "replica")])
def test_a_ray_pod_that_names_a_pod_group_starts_with_its_cluster(stated, wanted):
    pod = bare_pod("a")
    owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": "ray", "uid": "uid", "controller": True}
    pod["metadata"] |= {"ownerReferences": [owner], "annotations": {GROUP_NAME: "pd"} | stated}
    pod["metadata"]["labels"] = {"ray.io/group": "npu", "ray.io/worker-group-replica-index": "0"}
    assert admission.adopt(pod, None, True)["metadata"]["annotations"] == {GROUP_NAME: "pd", keys.RAY_GANG: wanted}
