"""RayClusters, under a small version of KubeRay."""

import pytest

from a5_operator.api import keys
from a5_operator.kube import kinds, tables
from a5_operator.workloads.adapters import ray as adapter
from tests.controller.harness.client import MemoryClient, Traffic
from tests.controller.harness.cluster import NAMESPACE, Cluster, are_gated, nodes_of, uids
from tests.controller.harness.kuberay import RAY_JOB, KubeRay
from tests.support import kuberay
from tests.support.kuberay import group

REPAIR = {keys.REPAIR: "true"}
TOGETHER = {keys.RAY_GANG: " Cluster"} | REPAIR
WHOLE = "ray.raycluster"


def start(cluster, nodes, *groups, **fields):
    cluster.add_nodes(nodes, rack_nodes=4)
    return KubeRay(cluster, kuberay.cluster(*groups, **fields))


def noted(pods, key):
    return [pod["metadata"]["annotations"].get(key) for pod in pods]


def settled(cluster):
    """Each table's reason, once nothing more happens."""
    cluster.run(5)
    return {name.removeprefix(WHOLE): cluster.condition(name)["reason"] for name in cluster.table_names()}


def under_volcano(loop, nodes, indexed=True):
    """KubeRay's Volcano plugin names the scheduler and the PodGroup on each pod."""
    cluster = Cluster(loop)
    cluster.options = {"mindcluster": True, "replace_volcano": True}
    cluster.start_operator()
    cluster.add_nodes(nodes, rack_nodes=4)
    create = cluster.create_pod

    def for_volcano(pod):
        if "ray.io/cluster" in pod["metadata"]["labels"]:
            pod["spec"]["schedulerName"] = "volcano"
            pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] = "ray-ray-pg"
            if not indexed:
                pod["metadata"]["labels"].pop(kuberay.INDEX, None)
        return create(pod)

    cluster.create_pod = for_volcano
    return cluster


def variables(pod):
    return {variable["name"]: variable for variable in pod["spec"]["containers"][0]["env"]}


def has_own_address(pod):
    return variables(pod)["A5_LEADER_ADDR"]["valueFrom"]["fieldRef"]["fieldPath"] == "status.podIP"


def test_each_replica_is_a_gang_in_the_order_of_its_hosts(cluster):
    ray = start(cluster, 8, group(replicas=2, hosts=3), group("Small.One", npus=2), head_npus=4)
    pods = ray.until_running(6)
    assert noted(pods, keys.POD_RANK) == ["0", "1", "2"] * 2
    assert noted(pods, keys.TABLE) == [f"{WHOLE}-npu-0"] * 3 + [f"{WHOLE}-npu-1"] * 3
    parts = ("-head", "-npu-0", "-npu-1", f"-{adapter.Replica('Small.One', 0).part}")
    assert settled(cluster) == dict.fromkeys(parts, "Published")


def test_a_removed_replica_frees_its_nodes_at_once_and_disturbs_no_other(cluster):
    ray = start(cluster, 6, group(replicas=3, hosts=2), annotations=REPAIR)
    pods = ray.until_running(6)
    ray.scale(2, remove=pods[:1])
    assert settled(cluster) == {"-npu-1": "Published", "-npu-2": "Published"}
    cluster.submit()
    assert set(nodes_of(cluster.until_running())) == set(nodes_of(pods[:2]))
    assert uids(ray.pods()) == uids(pods[2:])


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_repaired_replica_keeps_its_table_and_its_healthy_nodes(cluster, hosts):
    ray = start(cluster, 6, group(replicas=2, hosts=hosts), annotations=REPAIR)
    old = ray.until_running(2 * hosts)
    cluster.set_fault(nodes_of(old)[-1])
    new = ray.until_running(hosts, besides=old)
    assert nodes_of(new)[:-1] == nodes_of(old)[hosts:-1]
    assert nodes_of(new)[-1] not in nodes_of(old)
    assert (cluster.status(f"{WHOLE}-npu-1")["repairs"], uids(ray.pods(0))) == (1, uids(old[:hosts]))


def test_a_replica_on_a_lost_node_comes_back_under_a_lower_index(cluster):
    ray = start(cluster, 12, group(replicas=2), annotations=REPAIR)
    old = ray.until_running(2)
    ray.scale(1, remove=old[:1])
    cluster.run(5)
    cluster.set_ready(nodes_of(old)[1], False)
    cluster.run(60)
    ray.until_running(1, besides=old)
    assert settled(cluster) == {"-npu-0": "Published"}


def test_a_pod_that_exits_with_0_finishes_nothing(cluster):
    ray = start(cluster, 2, group(hosts=2))
    old = ray.until_running(2)
    for pod in old:
        cluster.api.change(pod, {"status": {"phase": "Succeeded"}}, "status")
    assert nodes_of(ray.until_running(2, besides=old)) == nodes_of(old)
    assert "Finished" not in [status["phase"] for status in cluster.statuses(f"{WHOLE}-npu-0")]


def test_edits_of_the_group_leave_running_replicas_alone(cluster):
    ray = start(cluster, 4, group(hosts=2))
    old = ray.until_running(2)
    for edit in ({"numOfHosts": 1}, {"template": kuberay.template(4)}, {"groupName": "other", "replicas": 0}):
        ray.edit_workers(**edit)
        assert (settled(cluster), uids(ray.pods())) == ({"-npu-0": "Published"}, uids(old))


def test_the_minimum_size_starts_together_and_before_the_rest(cluster):
    groups = group(replicas=3, minimum=2), group("rollout", minimum=1, hosts=2)
    ray = start(cluster, 4, *groups, head_npus=8, annotations=TOGETHER)
    assert settled(cluster) == {"": "WaitingForCapacity"}
    assert are_gated(cluster.pods())
    cluster.add_nodes(1, rack_nodes=4)
    assert settled(cluster) == {"": "Published", "-npu-2": "WaitingForCapacity"}
    first = [*ray.pods(group="headgroup"), *ray.pods()[:2], *ray.pods(group="rollout")]
    assert [pod["uid"] for pod in cluster.status(WHOLE)["pods"]] == uids(first)


def test_the_autoscaler_can_remove_one_of_the_first_replicas(cluster):
    ray = start(cluster, 6, group(replicas=3, minimum=2, hosts=2), annotations=TOGETHER | {keys.RACK_BLOCK: "32"})
    old = ray.until_running(6)
    ray.scale(2, remove=old[:1])
    assert settled(cluster) == {"": "Published", "-npu-2": "Published"}
    cluster.restart_operator()
    ray.scale(3)
    new = ray.until_running(2, besides=old)
    assert (set(nodes_of(new)), noted(new, keys.TABLE)) == (set(nodes_of(old[:2])), [f"{WHOLE}-npu-0"] * 2)
    assert (uids(ray.pods()[2:]), cluster.status(WHOLE)["generation"]) == (uids(old[2:]), 1)

    ray.scale(2, remove=old[2:3])
    assert settled(cluster) == {"-npu-0": "Published", "-npu-2": "Published"}
    assert uids(ray.pods()) == uids([*new, *old[4:]])


def test_neither_a_drain_nor_an_edit_restarts_the_first_replicas(cluster):
    ray = start(cluster, 4, group(replicas=3, minimum=3), annotations=TOGETHER)
    old = ray.until_running(3)
    cluster.cordon(nodes_of(old)[0])
    cluster.evict(old[0])
    ray.until_running(1, besides=old)
    ray.edit_workers(minReplicas=1)
    for value in ("cluster", "everything", None):
        ray.patch({"metadata": {"annotations": {keys.RAY_GANG: value}}})
        assert (settled(cluster), uids(ray.pods()[1:])) == ({"": "Published", "-npu-0": "Published"}, uids(old[1:]))


@pytest.mark.parametrize(("removed", "restarted"), [(0, 2), (1, 1)])
def test_a_fault_restarts_what_is_left_of_the_first_replicas(cluster, removed, restarted):
    ray = start(cluster, 6, group(replicas=3, minimum=2), annotations=TOGETHER)
    old = ray.until_running(3)
    ray.scale(3 - removed, remove=old[:removed])
    cluster.run(5)
    cluster.set_fault(nodes_of(old)[1])
    assert nodes_of(old)[1] not in nodes_of(ray.until_running(restarted, besides=old))
    assert settled(cluster) == {"": "Published", "-npu-2": "Published"}
    assert (cluster.status(WHOLE)["repairs"], uids(ray.pods(2))) == (1, uids(old[2:]))


def test_first_replicas_that_go_one_after_another_start_together_again(cluster):
    ray = start(cluster, 2, group(replicas=2, minimum=2), annotations=TOGETHER)
    old = ray.until_running(2)
    for pod in old:
        cluster.api.delete(pod)
        cluster.run(0.5)
    assert noted(ray.until_running(2, besides=old), keys.TABLE) == [WHOLE] * 2


@pytest.mark.parametrize("annotations", [REPAIR, TOGETHER], ids=["replica", "cluster"])
def test_a_suspended_cluster_holds_no_nodes(cluster, annotations):
    ray = start(cluster, 3, group(replicas=3, minimum=2), annotations=annotations)
    old = ray.until_running(3)
    before = settled(cluster)
    ray.patch({"spec": {"suspend": True}})
    assert set(settled(cluster).values()) == {"Suspended"}
    cluster.submit(pods=3)
    cluster.until_running(count=3)
    cluster.finish()
    ray.patch({"spec": {"suspend": False}})
    ray.until_running(3, besides=old)
    assert settled(cluster) == before | {"train": "Finished"}


def test_pods_that_another_webhook_has_annotated_start_together(cluster, monkeypatch):
    create = cluster.create_pod

    def annotated(pod):
        pod["metadata"]["annotations"][keys.RAY_GANG] = "cluster"
        return create(pod)

    monkeypatch.setattr(cluster, "create_pod", annotated)
    ray = start(cluster, 3, group(replicas=2), group("other"))
    assert noted([*ray.until_running(2), *ray.pods(group="other")], keys.TABLE) == [WHOLE] * 3


def test_a_cluster_gang_needs_a_minimum(cluster):
    ray = start(cluster, 2, group(replicas=2), annotations=TOGETHER)
    cluster.until_reason("InvalidWorkload", WHOLE)
    assert "Set minReplicas" in cluster.condition(WHOLE)["message"]
    ray.patch({"metadata": {"annotations": {keys.RAY_GANG: "replica"}}})
    assert settled(cluster) == {"-npu-0": "Published", "-npu-1": "Published"}


@pytest.mark.parametrize(
    ("hosts", "pods", "expected"), [(2, "2", [f"{WHOLE}-npu-0", f"{WHOLE}-npu-1"]), (1, "2", ["ray.podgroup"])]
)
def test_a_stated_size_is_a_replicas_or_else_a_plain_groups(cluster, hosts, pods, expected):
    start(cluster, 4, group(replicas=2, hosts=hosts, annotations={keys.PODS: pods})).until_running(2 * hosts)
    assert sorted(cluster.table_names()) == expected


def test_pods_from_before_an_upgrade_keep_their_gang(cluster, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(adapter, "is_cluster", lambda _owner: False)
        ray = start(cluster, 4, group(hosts=2, annotations={keys.PODS: "2"}))
        old = ray.until_running(2)
        cluster.operator.kill()
    cluster.start_operator()
    ray.scale(2)
    assert settled(cluster) == {"ray.podgroup": "Published", "-npu-1": "Published"}
    assert (uids(ray.pods(0)), cluster.status("ray.podgroup")["generation"]) == (uids(old), 1)


def test_the_minimum_size_takes_its_turn_under_a_quota(cluster):
    cluster.set_quota({f"requests.{keys.RESOURCE}": "24"})
    cluster.submit()
    ray = start(cluster, 4, group(replicas=3, minimum=2), annotations=TOGETHER)
    cluster.until_running()
    assert (settled(cluster)[""], ray.pods()) == ("WaitingForQuota", [])
    cluster.finish()
    ray.until_running(3)


def test_a_ray_job_names_its_cluster_and_keeps_its_head(cluster):
    cluster.add_nodes(2)
    body = kuberay.cluster(name="grpo-x7k2p", head_npus=8, annotations=REPAIR)
    owner = {"apiVersion": "ray.io/v1", "kind": "RayJob", "name": "grpo", "controller": True}
    cluster.api.create(RAY_JOB, {"metadata": {"name": "grpo", "namespace": NAMESPACE}})
    owner["uid"] = cluster.get(RAY_JOB, "grpo")["metadata"]["uid"]
    body["metadata"]["ownerReferences"] = [owner]
    ray = KubeRay(cluster, body)
    old = ray.until_running(1, group="headgroup")

    def find(name):
        found = tables.find(MemoryClient(cluster.api, Traffic()), tables.JobName.parse(name), NAMESPACE)
        return (table := cluster.loop.run_until_complete(found)) and table.metadata.name

    name = "grpo-x7k2p.raycluster-head"
    assert list(map(find, ("grpo", "RayJob/grpo", "raycluster/grpo-x7k2p", "rayservice/grpo"))) == [name] * 3 + [None]
    cluster.set_fault(nodes_of(old)[0])
    cluster.run(5)
    assert "Nothing is evicted. The RayJob's driver runs on the head" in cluster.condition(name, "Degraded")["message"]
    assert uids(cluster.items(kinds.POD)) == uids(old)


def test_under_volcano_a_cluster_waits_quietly_for_a_quota(loop):
    cluster = under_volcano(loop, 4)
    cluster.set_quota({f"requests.{keys.RESOURCE}": "24"})
    cluster.submit()
    cluster.until_running()
    ray = KubeRay(cluster, kuberay.cluster(group(replicas=2)))
    assert settled(cluster)[""] == "WaitingForQuota"
    seen = len(cluster.api.history)
    cluster.run(20)
    assert [change.kind for change in cluster.api.history[seen:] if change.old is None] == []
    cluster.finish()
    assert noted(ray.until_running(2), keys.TABLE) == [WHOLE] * 2


@pytest.mark.parametrize("head_npus", [0, 8])
def test_under_volcano_workers_without_an_index_are_plain_pods(loop, head_npus):
    cluster = under_volcano(loop, 3, indexed=False)
    ray = KubeRay(cluster, kuberay.cluster(group(replicas=2), head_npus=head_npus))
    assert all(name.startswith("ray.pod-") for name in noted(ray.until_running(2), keys.TABLE))
    ray.until_running(1, group="headgroup")


def test_under_volcano_an_empty_replica_gives_its_node_back_to_the_cluster(loop):
    cluster = under_volcano(loop, 3)
    ray = KubeRay(cluster, kuberay.cluster(group(replicas=3)))
    first = ray.until_running(3)
    assert list(map(has_own_address, first)) == [True, False, False]
    cluster.api.delete(first[0])
    ray.until_running(1, besides=first)
    old = ray.pods()
    for pod in old:
        cluster.api.delete(pod)
    ray.until_running(3, besides=old)
    assert settled(cluster) == {"": "Published"}


def test_a_plain_group_has_one_value_of_the_table_variable(cluster, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(adapter, "is_cluster", lambda _owner: False)
        ray = start(cluster, 3, group(replicas=2, annotations={keys.PODS: "2"}))
        old = ray.until_running(2)
        cluster.operator.kill()
    cluster.start_operator()
    cluster.api.delete(old[1])
    ray.until_running(1, besides=old)
    assert uids(ray.pods(0)) == uids(old[:1])
    assert all(keys.TABLE_VARIABLE in variables(pod) for pod in ray.pods())

    old = ray.pods()
    ray.patch({"metadata": {"annotations": {keys.RANK_TABLE: "file"}}})
    cluster.run(2)
    cluster.api.delete(old[1])
    assert not any(keys.TABLE_VARIABLE in variables(pod) for pod in ray.until_running(2, besides=old))


@pytest.mark.parametrize(("head_npus", "expected"), [(0, ["npu", "spare"]), (8, ["headgroup", "spare"])])
def test_only_a_certain_pod_rank_0_gets_its_own_address(cluster, head_npus, expected):
    groups = group(replicas=3, minimum=2, hosts=2), group("rollout", replicas=2, minimum=1), group("spare")
    start(cluster, 10, *groups, head_npus=head_npus, annotations=TOGETHER)
    assert set(settled(cluster).values()) == {"Published"}
    leaders = [pod for pod in cluster.pods() if keys.MANAGED in pod["metadata"]["labels"] and has_own_address(pod)]
    assert sorted(pod["metadata"]["labels"][kuberay.GROUP] for pod in leaders) == expected
    assert noted(leaders, keys.POD_RANK) == ["0", "0"]


def test_a_head_without_npus_gets_the_variables_of_the_minimum_size(cluster):
    cluster.add_nodes(3)
    body = kuberay.cluster(group(replicas=3, minimum=2), annotations=TOGETHER)
    metadata = {"labels": {keys.MANAGED: "true"}, "annotations": {keys.VARIABLES: "true"}}
    body["spec"]["headGroupSpec"]["template"]["metadata"] = metadata
    ray = KubeRay(cluster, body)
    head, workers = ray.until_running(1, group="headgroup"), ray.until_running(3)
    assert noted(head, keys.RANK_COUNT) == ["16"]
    assert noted(head, keys.LEADER_ADDRESS) == noted(workers[:1], keys.LEADER_ADDRESS)
    assert settled(cluster) == {"": "Published", "-npu-2": "Published"}

    # A new head starts even when none of the first replicas is left.
    for worker in workers[:2]:
        ray.scale(3)
        ray.until_running(3)
        ray.scale(2, remove=[worker])
        cluster.run(5)
        cluster.api.delete(head[0])
        head = ray.until_running(1, besides=head, group="headgroup")
        assert noted(head, keys.RANK_COUNT) == ["16"]
    assert settled(cluster) == {"-npu-0": "Published", "-npu-2": "Published"}


@pytest.mark.parametrize("annotations", [{}, TOGETHER, {keys.PODS: "2"}], ids=["replica", "cluster", "plain"])
def test_a_wrong_edit_does_not_keep_a_worker_from_being_replaced(cluster, annotations):
    ray = start(cluster, 3, group(replicas=2, minimum=2), annotations=annotations)
    old = ray.until_running(2)
    ray.patch({"metadata": {"annotations": {keys.REPAIR: "maybe"}}})
    cluster.run(2)
    cluster.api.delete(old[0])
    ray.until_running(1, besides=old)
    assert (set(settled(cluster).values()), uids(ray.pods(1))) == ({"Published"}, uids(old[1:]))


@pytest.mark.parametrize(("hosts", "prefix"), [(1, "ray.pod-"), (2, "ray.podgroup")])
def test_workers_that_restart_in_place_are_plain(cluster, hosts, prefix):
    ray = start(cluster, 2, group(hosts=hosts, annotations={keys.RESTART: "in-place", keys.PODS: str(hosts)}))
    assert all(name.startswith(prefix) for name in noted(ray.until_running(hosts), keys.TABLE))


def test_a_replica_that_comes_back_as_a_plain_pod_frees_its_node(cluster):
    ray = start(cluster, 1, group())
    old = ray.until_running(1)
    ray.patch({"metadata": {"annotations": {keys.RESTART: "in-place"}}})
    cluster.run(2)
    cluster.api.delete(old[0])
    assert nodes_of(ray.until_running(1, besides=old)) == nodes_of(old)
