"""Kueue decides when a job runs. Who decides where depends on the flavor."""

import pytest

from a5_operator.api import keys
from a5_operator.controller.kueue import WORKLOAD
from a5_operator.kube import kinds
from a5_operator.workloads import kueue
from tests.controller.harness.cluster import NAMESPACE, are_gated, nodes_of, uids
from tests.controller.harness.kueue import TopologyQueue, admit, group_pod, held
from tests.controller.test_workloads import deployment
from tests.support import manifests

CONSENT = {keys.REPAIR: "true"}
IN_PLACE = {keys.RESTART: "in-place"}
ONE_RACK = {keys.RACK_BLOCK: "16"}


def annotation(pods, key):
    return [pod["metadata"]["annotations"].get(key) for pod in pods]


def gang(annotations=None, **kueues):
    body = deployment("train", 2, {keys.PODS: "2"} | (annotations or {}), npus=8)
    held(body["spec"]["template"], **kueues)
    return body


def until_pods(cluster, besides=()):
    cluster.until(lambda: len(set(uids(cluster.pods())) - set(uids(besides))) == 2)
    return cluster.pods()


@pytest.mark.parametrize("earlier", [{}, {keys.PLACED_BY: "kueue"}], ids=["new", "annotated_by_an_earlier_release"])
def test_pods_with_both_gates_are_planned_if_their_flavor_has_no_topology(cluster, earlier):
    node = cluster.add_nodes(4, rack_nodes=2)
    cluster.cordon(node[0])
    pods = [cluster.apply(group_pod(name, 2, ONE_RACK | earlier)) for name in "ab"]
    assert "plan" not in cluster.until_reason("WaitingForGates", "ring.podgroup")
    admit(cluster, pods)
    running = cluster.until_running(None)
    assert annotation(running, keys.PINNED_TO) == nodes_of(running) == node[2:]


def test_pods_with_both_gates_are_left_to_kueue_if_their_flavor_has_a_topology(cluster):
    node = cluster.add_nodes(3)
    admit(cluster, [cluster.apply(group_pod(name, 2)) for name in "ab"], [node[2], node[0]])
    running = cluster.until_running(None)
    assert nodes_of(running) == [node[2], node[0]]
    assert (annotation(running, keys.PINNED_TO), annotation(running, keys.PLACED_BY)) == ([None] * 2, ["kueue"] * 2)


def test_a_groups_pods_without_npus_are_not_awaited(cluster):
    cluster.add_nodes(2)
    pods = [cluster.apply(group_pod(name, 3)) for name in "ab"]
    cluster.run(5)
    assert "2 of 3 pods" in cluster.condition("ring.podgroup")["message"]
    sets = [
        {"count": n, "template": {"spec": {"containers": [manifests.container(npus)]}}} for n, npus in ((1, 0), (2, 8))
    ]
    cluster.api.create(WORKLOAD, {"metadata": {"name": "ring", "namespace": NAMESPACE}, "spec": {"podSets": sets}})
    admit(cluster, pods)
    assert annotation(cluster.until_running(None), keys.RANK_COUNT) == ["16", "16"]
    with cluster.requests() as made:
        cluster.api.change(pods[1], {"metadata": {"labels": {"touched": "yes"}}})
        cluster.run(5)
    assert made == []


@pytest.mark.parametrize(("seconds", "is_kept"), [(5, True), (40, False)])
def test_a_repair_keeps_its_nodes_while_kueue_lets_its_new_pods_through(cluster, seconds, is_kept):
    cluster.add_nodes(3)
    cluster.apply(gang(CONSENT, **{kueue.GROUP: "ring"}))
    admit(cluster, until_pods(cluster))
    old = cluster.until_running(None)
    cluster.set_fault(nodes_of(old)[0])
    until_pods(cluster, besides=old)
    cluster.run(seconds)
    assert ("plan" in cluster.status("train.deployment")) == is_kept


def test_a_deployment_gang_that_is_admitted_in_part_says_what_to_use(cluster):
    cluster.add_nodes(2)
    cluster.apply(gang(**{kueue.PARENT: "deployment"}))
    first, second = until_pods(cluster)
    admit(cluster, [first])
    assert cluster.until_reason("InvalidWorkload", "train.deployment")["phase"] == "Blocked"
    assert "LeaderWorkerSet" in cluster.condition("train.deployment")["message"]
    admit(cluster, [second])
    cluster.until_running(None)
    assert "LeaderWorkerSet" in cluster.condition("train.deployment", "Degraded")["message"]


@pytest.mark.parametrize("settings", [CONSENT, IN_PLACE], ids=["recreate", "in_place"])
@pytest.mark.parametrize("cause", ["fault", "drain"])
def test_a_job_that_kueue_has_placed_leaves_a_bad_node_for_free(cluster, settings, cause):
    first, bad, spare = cluster.add_nodes(3)
    queue = TopologyQueue(cluster, settings)
    old = cluster.until_running()
    cluster.run(5)
    if cause == "fault":
        cluster.set_fault(bad)
    else:
        cluster.cordon(bad)
        cluster.evict(old[1])
    new = cluster.until_running(besides=old, seconds=20)
    cluster.run(200)
    assert (uids(cluster.pods()), nodes_of(new)) == (uids(new), [first, spare])
    assert (queue.evictions, cluster.failures(), cluster.status()["repairs"]) == (1, 0, 1)
    if settings is IN_PLACE:
        assert cluster.status()["attempt"]["state"] == "Running"


def test_the_workload_is_evicted_only_after_the_ranks_have_stopped(cluster):
    _, bad, _ = cluster.add_nodes(3)
    TopologyQueue(cluster, IN_PLACE)
    old = cluster.until_running()
    cluster.run(5)
    cluster.api.watch_delays[kinds.SUPERVISOR_REPORT] = 15
    cluster.cordon(bad)
    cluster.evict(old[1])
    cluster.until(lambda: "The job's ranks stop first" in cluster.condition()["message"])
    assert uids(cluster.pods())[0] == uids(old)[0]
    cluster.until_running(besides=old, seconds=60)


@pytest.mark.parametrize("writes", range(1, 13))
def test_the_operator_may_die_at_any_write_of_the_repair(cluster, writes):
    first, bad, spare = cluster.add_nodes(3)
    queue = TopologyQueue(cluster, CONSENT)
    old = cluster.until_running()
    cluster.run(5)
    before = cluster.traffic.requests[:]

    def written():
        new = cluster.traffic.requests[len(before) :]
        return sum(each.is_write and each.resource not in ("leases", "events") for each in new)

    cluster.set_fault(bad)
    cluster.until(lambda: written() >= writes, 20)
    cluster.operator.kill()
    cluster.run(10)
    cluster.start_operator()
    assert nodes_of(cluster.until_running(besides=old, seconds=30)) == [first, spare]
    assert (queue.evictions, cluster.failures()) == (1, 0)


def test_late_news_of_the_old_pods_does_not_evict_the_next_admission(cluster):
    _, bad, _ = cluster.add_nodes(3)
    queue = TopologyQueue(cluster, CONSENT)
    old = cluster.until_running()
    cluster.set_fault(bad)
    cluster.until(lambda: "Kueue is asked" in cluster.condition()["message"])
    cluster.api.watch_delays[kinds.POD] = 70
    cluster.run(65)
    assert queue.evictions == 1
    del cluster.api.watch_delays[kinds.POD]
    cluster.until_running(besides=old, seconds=200)


def test_a_workload_that_is_sent_to_the_same_node_again_is_evicted_at_a_slow_pace(cluster):
    first, bad, _ = cluster.add_nodes(3)
    queue = TopologyQueue(cluster, CONSENT)
    cluster.until_running()
    queue.insists_on = [first, bad]
    cluster.set_fault(bad)
    cluster.run(150)
    assert 2 <= queue.evictions <= 5


def test_a_pod_waits_for_kubelet_to_report_the_fault_before_kueue_is_asked(cluster):
    first, bad, spare = cluster.add_nodes(3)
    queue = TopologyQueue(cluster, CONSENT | ONE_RACK)
    old = cluster.until_running()
    cluster.set_fault(bad)
    cluster.api.patch(kinds.NODE, bad, None, {"status": {"allocatable": {keys.RESOURCE: "8"}}}, "status")
    cluster.until_reason("NodeNotReady")
    assert (are_gated(cluster.pods()), queue.evictions) == (True, 0)
    cluster.set_fault(bad)
    assert nodes_of(cluster.until_running(besides=old)) == [first, spare]


@pytest.mark.parametrize("is_readmitted", [False, True])
def test_a_pod_that_stays_unschedulable_has_its_workload_evicted_once(cluster, is_readmitted):
    first, bad, spare = cluster.add_nodes(3)
    queue = TopologyQueue(cluster, CONSENT, names_nodes=False)
    assert nodes_of(cluster.until_running()) == [first, bad]
    cluster.run(5)
    cluster.nodes.unbindable.add(spare)
    cluster.set_fault(bad)
    cluster.run(50)
    assert queue.evictions == 0
    if is_readmitted:  # The kinds that Kueue holds by gates are never seen suspended.
        queue.set_admitted("True")
    cluster.run(600)
    assert queue.evictions == (0 if is_readmitted else 1)


def test_a_workload_of_another_job_is_not_evicted(cluster):
    _, bad, _ = cluster.add_nodes(3)
    queue = TopologyQueue(cluster, CONSENT)
    cluster.until_running()
    cluster.api.change(queue.workload, {"metadata": {"ownerReferences": None}})
    cluster.set_fault(bad)
    cluster.run(100)
    assert queue.evictions == 0
    assert "belongs to another job" in cluster.events(reason="FailedUpdate")[0]["message"]


def test_bare_pods_are_not_handed_to_kueue_to_delete(cluster):
    node = cluster.add_nodes(2)
    cluster.cordon(node[1])
    admit(cluster, [cluster.apply(group_pod(name, 2)) for name in "ab"], node)
    cluster.until_reason("PodsStale", "ring.podgroup")
    assert not any(request.resource == "workloads/status" for request in cluster.traffic.requests)


@pytest.mark.parametrize("more", [{}, {keys.RANK_TABLE: "off"}], ids=["table", "no_table"])
def test_a_job_whose_required_blocks_kueue_has_broken_does_not_start(cluster, more):
    cluster.cordon(cluster.add_nodes(4, rack_nodes=2)[0])
    TopologyQueue(cluster, ONE_RACK | more)
    assert cluster.until_reason("BlocksBroken")["phase"] == "Blocked"
    cluster.run(30)
    assert are_gated(cluster.pods())
    assert f'{kueue.SLICE_TOPOLOGY}: {keys.RACK_LABEL} and {kueue.SLICE_SIZE}: "2"' in cluster.condition()["message"]


@pytest.mark.parametrize(("order", "reason"), [((0, 2, 3), "Published"), ((0, 1, 2), "BlocksBroken")])
def test_a_block_that_only_some_pods_ask_for_is_checked_for_those(cluster, order, reason):
    node = cluster.add_nodes(4, rack_nodes=2)
    pods = [group_pod(f"p{index}", 3, {keys.INDEX: str(index)}) for index in range(3)]
    made = [cluster.apply(pod) for pod in pods]
    for pod in made[1:]:
        cluster.api.change(pod, {"metadata": {"annotations": ONE_RACK}})
    admit(cluster, made, [node[index] for index in order])
    cluster.until_reason(reason, "ring.podgroup")


def test_blocks_that_kueue_has_kept_start_and_warn_only_if_it_was_luck(cluster):
    cluster.add_nodes(2)
    TopologyQueue(cluster, ONE_RACK)
    cluster.until_running()
    assert (len(cluster.events(reason="BlocksNotPlanned")), cluster.condition(kind="Degraded")) == (1, {})


@pytest.mark.parametrize(
    ("settings", "words"),
    [({keys.PLACEMENT: "preferred"}, "Kueue places this job"), ({keys.PLACEMENT: "off"}, "placement: off")],
)
def test_a_job_that_may_run_with_broken_blocks_says_so(cluster, settings, words):
    cluster.cordon(cluster.add_nodes(4, rack_nodes=2)[0])
    if "Kueue" in words:
        TopologyQueue(cluster, ONE_RACK | settings)
    else:
        cluster.submit(annotations=ONE_RACK | settings)
    cluster.until_running()
    degraded = cluster.condition(kind="Degraded")
    assert (degraded["reason"], words in degraded["message"]) == ("BlocksBroken", True)


def test_an_evicted_group_frees_its_nodes_although_kueue_keeps_the_ended_pods(cluster):
    cluster.add_nodes(2)
    bodies = [group_pod(name, 2) for name in "ab"]
    for body in bodies:
        body["metadata"]["finalizers"] = [kueue.MANAGED]
    admit(cluster, [cluster.apply(body) for body in bodies])
    for pod in cluster.until_running(None):
        cluster.api.delete(pod)
        cluster.run(2)
    assert [pod["status"]["phase"] for pod in cluster.items(kinds.POD)] == ["Failed"] * 2
    assert "The group's pods were deleted" in cluster.condition("ring.podgroup")["message"]
    cluster.submit("other")
    cluster.until_running("other", seconds=35)
