"""Shared NPUs are never counted as whole, and never make their node look faulty."""

import pytest

from a5_operator.api import keys
from a5_operator.lifecycle import liveness
from a5_operator.placement import manifests as plan_manifests
from a5_operator.placement import nodes, planner, shares, sources
from a5_operator.placement.capacity import IdleCluster
from a5_operator.validation import selection
from tests.support import manifests
from tests.support.manifests import container
from tests.support.situations import objects


def sharing(*npus, offered=None):
    node, npu_node = objects(0)
    npu_node["status"]["sharing"] = {"npus": list(npus), "sharesPerNpu": 4, "level": "Counted"}
    node["status"]["allocatable"] |= {
        keys.RESOURCE: str(8 - len(npus)),
        keys.SHARED_RESOURCE: str(4 * len(npus) if offered is None else offered),
    }
    return node, npu_node


def answer(items, npus, pods=16, **options):
    snapshot = sources.cluster(items).snapshot
    request = manifests.to_plan([manifests.job(pods=pods, containers=[container(npus, **options)])]).request
    return IdleCluster(snapshot, 0).explained(planner.plan(snapshot, request))


@pytest.mark.parametrize(("npus", "pods"), [(1, 6), (2, 3), (4, 1), (6, 1), (7, 0), (8, 0)])
def test_only_the_other_npus_are_planned(npus, pods):
    node, npu_node = sharing(0, 1)
    node["status"]["allocatable"][keys.RESOURCE] = "8"  # Kubelet reports the change seconds after the agent.
    refusal = answer([node, npu_node], npus)
    assert (refusal.best_fit, refusal.on_idle_cluster.best_fit) == (pods, pods)


def test_a_whole_node_pod_hears_of_the_shares_and_of_no_fault():
    message = str(answer(sharing(0, 1), 8, pods=1))
    assert "1 with too few NPUs that are not shared (node-0000: shares 2 of 8)" in message
    assert "It divides 2 of them into shares." in message
    assert "healthy" not in message


@pytest.mark.parametrize("npus", [6, 8])
def test_a_privileged_pod_cannot_take_the_node(npus):
    assert answer(sharing(0, 1), npus, pods=1, securityContext={"privileged": True}).best_fit == 0


@pytest.mark.parametrize(("offered", "is_suspected"), [(32, False), (0, True)])
def test_the_shares_show_that_the_agent_of_a_fully_shared_node_lives(offered, is_suspected):
    node, npu_node = sharing(*range(8), offered=offered)
    silence = liveness.observe(None, 0, nodes.parse_node(node), nodes.parse_npu_node(npu_node), None)
    assert (silence is not None) is is_suspected


def test_validation_says_why_it_leaves_the_node_out():
    [info] = sources.cluster(sharing(7)).node_infos
    assert selection.is_healthy(info)
    assert selection.obstacle(info) == "Some of its NPUs are shared, and validation needs all of them whole."


def rooms(items, *jobs):
    cluster = sources.cluster(items)
    return list(shares.place(cluster.node_infos, cluster.shares_in_use, plan_manifests.read(jobs, "default").sharing))


def on_shares(name, pods, **options):
    return manifests.job(name, pods, [manifests.with_share()], managed=False, **options)


def test_workloads_take_the_shares_that_nobody_holds_in_the_files_order():
    node, npu_node = sharing(0, 1)
    holder = {"npu": 0, "slot": 0, "podUid": "u", "namespace": "default", "pod": "old"}
    npu_node["status"]["sharing"]["holders"] = [holder]
    found = rooms([node, npu_node], on_shares("a", 5), on_shares("b", 3))
    assert [(each.fits, each.pods, each.free_shares) for each in found] == [(True, 5, 7), (False, 2, 2)]


def test_each_workload_with_a_generated_name_takes_shares_and_one_that_is_named_twice_counts_once():
    generated = on_shares("", 5) | {"metadata": {"generateName": "embed-"}}
    assert [each.pods for each in rooms(sharing(0, 1), generated, generated)] == [5, 3]
    found = plan_manifests.read([on_shares("a", 5), on_shares("a", 2)], "default")
    assert [each.pods for each in found.sharing] == [2]
    assert "more than once. The last one counts" in found.warnings[0]


@pytest.mark.parametrize(
    ("spec", "pods"), [({"nodeSelector": {"pool": "other"}}, 0), ({"overhead": {"example.com/nic": "1"}}, 2)]
)
def test_a_free_share_is_of_no_use_on_a_node_that_cannot_take_the_pod(spec, pods):
    node, npu_node = sharing(0, 1)
    node["status"]["allocatable"]["example.com/nic"] = "2"
    (room,) = rooms([node, npu_node], on_shares("a", 3, pod_spec=spec))
    assert room.pods == pods and "8 free shares, but their nodes are closed" in str(room)


@pytest.mark.parametrize(("shared", "is_told"), [((), True), ((0,), False)])
def test_a_cluster_without_any_share_is_told_from_a_full_one(shared, is_told):
    _, room = rooms(sharing(*shared), on_shares("a", 4), on_shares("b", 1))
    assert (room.fits, room.free_shares) == (False, 0)
    assert ("No node offers shares" in str(room), keys.SHARED_NPUS in str(room)) == (is_told, is_told)


@pytest.mark.parametrize("name", ["huawei.com/npu-shared", "huawei.com/npu.share", "Huawei.com/NPU.shared"])
def test_a_misspelt_share_is_named_without_the_label_too(name):
    job = manifests.job(containers=[container(0) | {"resources": {"limits": {name: 1}}}], managed=False)
    (found,) = plan_manifests.read([job, on_shares("other", 1)], "default").workloads
    assert found.reason == f"the resource '{name}' should be spelt {keys.SHARED_RESOURCE}"
