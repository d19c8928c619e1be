"""The instances of an inference service stay close, and each lives by itself."""

import pytest

from a5_operator.api import keys
from tests.controller.harness.cluster import nodes_of, uids
from tests.controller.test_groups import deployment, edit


def instances(name, replicas, key=keys.SERVICE, **labels):
    workload = deployment(name, replicas, 8, {keys.MANAGED: "true"} | labels, {keys.REPAIR: "true"})
    return workload | {"metadata": {"name": name, "labels": {key: "chat"}}}


def racks(pods, rack_nodes):
    return {int(node[-4:]) // rack_nodes for node in nodes_of(pods)}


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize("key", [keys.SERVICE, keys.MINDCLUSTER_SERVICE])
def test_the_first_instance_leaves_room_for_a_sibling_that_comes_under_the_next_leader(cluster, key, in_group):
    cluster.cordon(cluster.add_nodes(4, rack_nodes=2)[0])
    for count, name in enumerate(("prefill", "decode"), 1):
        workload = instances(name, 1, key, **{keys.POD_GROUP: name} if in_group else {})
        workload["spec"]["template"]["metadata"]["annotations"][keys.PODS] = "1"
        cluster.apply(workload)
        assert racks(cluster.until_running(None, count), 2) == {1}
        cluster.restart_operator()


def test_a_service_rolls_and_scales_under_a_fault_and_no_other_instance_restarts(cluster):
    for node in cluster.add_nodes(16)[:4]:
        cluster.cordon(node)

    def of(name):
        return [pod for pod in cluster.pods() if pod["metadata"]["labels"]["app"] == name]

    for name in ("prefill", "decode"):
        cluster.apply(instances(name, 2))
    cluster.until_running(None, 4)
    prefill, (faulty, healthy) = of("prefill"), of("decode")
    edit(cluster, "prefill", new="1")
    cluster.set_fault(faulty["spec"]["nodeName"])
    cluster.until_running(None, 3, 30, besides=[*prefill, faulty, healthy])
    cluster.until(lambda: len(cluster.pods()) == 4)
    before = cluster.pods()
    assert uids([healthy])[0] in uids(before)
    edit(cluster, "decode", 3)
    after = cluster.until_running(None, 5)
    assert set(uids(before)) < set(uids(after))
    assert racks(after, 8) == {1}
    assert faulty["spec"]["nodeName"] not in nodes_of(after)
