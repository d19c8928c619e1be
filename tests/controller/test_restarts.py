"""No controller counts a pod that the operator restarts, however the pod exits and whenever the operator dies."""

import itertools

import pytest

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.workloads import retries
from tests.controller.harness import neighbours
from tests.controller.harness.cluster import nodes_of, uids
from tests.controller.harness.controllers import is_deleting
from tests.support import verdicts

CONSENT = {keys.REPAIR: "true"}
FAIL = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [42]}}
STRICT = {"annotations": CONSENT, "backoffLimit": 0, "podFailurePolicy": {"rules": [FAIL]}}
ENDS = pytest.mark.parametrize("phase", ["Succeeded", "Failed"])


def repair(cluster, phase="Failed", count=2):
    """Returns the writes to the old pods."""
    cluster.nodes.phase_after_stop = phase
    cluster.add_nodes(count + 1)
    old = cluster.until_running(None, count)
    with cluster.requests() as made:
        cluster.set_fault(nodes_of(old)[0])
        cluster.until(lambda: all(is_deleting(cluster.get(kinds.POD, pod["metadata"]["name"])) for pod in old))
    assert nodes_of(old)[0] not in nodes_of(cluster.until_running(None, count, 30, besides=old))
    return [f"{sent.verb} {sent.resource}" for sent in made if sent.is_write and sent.resource.startswith("pods")]


def is_write(verb, resource, number=1):
    seen = itertools.count(1)
    return lambda sent: (sent.verb, sent.resource) == (verb, resource) and next(seen) == number


@ENDS
@pytest.mark.parametrize("spec", [{}, {"restart_policy": "Never"}, {"runPolicy": {"backoffLimit": 0}}], ids=str)
def test_a_repair_does_not_end_a_pytorch_job(cluster, phase, spec):
    job = neighbours.pytorch(cluster, **spec)
    repair(cluster, phase)
    assert job.verdicts(verdicts.pytorch) == set()


@ENDS
def test_a_repair_sets_off_no_policy_of_a_volcano_job(cluster, phase):
    job = neighbours.volcano(cluster)
    writes = repair(cluster, phase)
    assert job.verdicts(verdicts.volcano) == set()
    assert writes == 2 * ["patch pods/status"] + 2 * ["patch pods"] + 2 * ["delete pods"]


@pytest.mark.parametrize(
    ("start", "judge", "expected"),
    [
        (neighbours.pytorch, verdicts.pytorch, {"Succeeded"}),
        (neighbours.volcano, verdicts.volcano, {"CompleteJob", "RestartJob"}),
    ],
)
def test_the_imitations_do_count_pods_that_are_only_deleted(cluster, start, judge, expected):
    job = start(cluster)
    cluster.nodes.phase_after_stop = "Succeeded"
    cluster.add_nodes(2)
    old = cluster.until_running(None)
    for pod in old:
        cluster.api.delete(pod)
    cluster.until_running(None, besides=old)
    assert job.verdicts(judge) == expected


def test_a_drained_pod_is_hidden_from_a_pytorch_job_before_it_exits(cluster):
    job = neighbours.pytorch(cluster, runPolicy={"backoffLimit": 0})
    cluster.add_nodes(2)
    old = cluster.until_running(None)
    cluster.evict(old[0])
    cluster.until_running(None, besides=old)
    assert job.verdicts(verdicts.pytorch) == set()


@ENDS
def test_all_of_a_jobs_pods_are_shielded_by_one_write_each_before_the_first_is_deleted(cluster, phase):
    cluster.submit(pods=20, annotations=CONSENT, backoffLimit=0)
    assert repair(cluster, phase, 20) == 20 * ["patch pods/status"] + 20 * ["delete pods"]
    leaving = [change.new for change in cluster.api.history if change.new and is_deleting(change.new)]
    assert all(retries.is_disrupted(pod["status"]) for pod in leaving if pod["kind"] == "Pod")
    assert (cluster.failures(), cluster.get(kinds.JOB)["status"]["completedIndexes"]) == (0, "")


def test_a_pod_that_has_left_its_job_is_still_awaited_on_its_node(cluster):
    kept, faulty, spare = cluster.add_nodes(3)
    cluster.submit(**STRICT)
    old = cluster.until_running()
    cluster.nodes.slow_to_stop.add(kept)
    cluster.set_fault(faulty)
    cluster.until(lambda: "holds its NPUs" in cluster.condition()["message"])
    assert "ownerReferences" not in cluster.get(kinds.POD, old[0]["metadata"]["name"])["metadata"]
    cluster.nodes.slow_to_stop.clear()
    assert nodes_of(cluster.until_running(besides=old)) == [kept, spare]


@pytest.mark.parametrize("write", [("patch", "pods/status", 2), ("delete", "pods", 1), ("delete", "pods", 2)], ids=str)
def test_the_next_operator_finishes_a_restart_and_still_shields_first(cluster, write):
    job = neighbours.pytorch(cluster, "Never")
    cluster.add_nodes(3)
    old = cluster.until_running(None)
    cluster.operator.kill_before(is_write(*write))
    cluster.set_fault(nodes_of(old)[0])
    cluster.run(5)
    assert not cluster.operator.is_alive
    first = len(cluster.api.history)
    cluster.start_operator()
    cluster.until_running(None, besides=old, seconds=30)
    later = [change.new for change in cluster.api.history[first:] if change.kind == kinds.POD and change.new]
    states = [is_deleting(pod) for pod in later if pod["metadata"]["uid"] in uids(old)]
    assert (states, job.verdicts(verdicts.pytorch)) == (sorted(states), set())


def test_a_pod_that_has_left_its_job_is_deleted_even_if_the_job_has_gone_meanwhile(cluster):
    cluster.add_nodes(3)
    job = cluster.submit(**STRICT)
    old = cluster.until_running()
    cluster.operator.kill_before(is_write("delete", "pods"))
    cluster.set_fault(nodes_of(old)[0])
    cluster.run(5)
    cluster.api.delete(job)
    cluster.run(5)
    assert sorted(uids(cluster.items(kinds.POD))) == sorted(uids(old))
    cluster.start_operator()
    cluster.until(lambda: not cluster.items(kinds.POD))


def test_a_mark_that_was_copied_from_another_pod_means_nothing(cluster):
    cluster.add_nodes(2)
    cluster.submit(annotations={keys.RESTARTING: "gang/another-uid"})
    pods = cluster.until_running()
    cluster.run(60)
    assert cluster.pods() == pods


def test_an_mpi_launcher_is_stopped_before_its_workers_and_started_after_them(cluster):
    def launcher():
        return cluster.get(kinds.JOB, "train-launcher")

    neighbours.mpi(cluster)
    cluster.add_nodes(2)
    old = cluster.until_running(None)
    cluster.until(lambda: launcher()["spec"]["parallelism"] == 1)
    cluster.set_fault(nodes_of(old)[0])
    cluster.until(lambda: launcher()["spec"]["parallelism"] == 0)
    cluster.restart_operator()
    cluster.run(30)
    assert uids(cluster.pods()) == uids(old), "its pod is still active"

    cluster.api.change(launcher(), {"status": {"active": 0}}, "status")
    cluster.until_reason("WaitingForCapacity", "train.mpijob")
    cluster.restart_operator()
    cluster.run(30)
    assert launcher()["spec"]["parallelism"] == 0

    cluster.add_nodes(1)
    cluster.until(lambda: launcher()["spec"]["parallelism"] == 1)
    assert [pod["status"]["phase"] for pod in cluster.pods()] == ["Running", "Running"]
    assert "annotations" not in launcher()["metadata"]


def test_where_no_way_is_safe_nothing_is_evicted_and_the_status_has_the_fix(cluster):
    neighbours.volcano(cluster, [{"event": "PodPending", "action": "AbortJob", "timeout": "10m"}])
    cluster.add_nodes(3)
    old = cluster.until_running(None)
    cluster.set_fault(nodes_of(old)[0])
    cluster.run(30)
    assert "Create it again without that policy" in cluster.condition("train.vcjob", "Degraded")["message"]

    # The table changes when this pod comes back on another node, and the other would have to restart.
    cluster.api.delete(old[0])
    cluster.until_reason("PodsStale", "train.vcjob")
    cluster.run(30)
    assert f"Or accept that, and delete {old[1]['metadata']['name']}." in cluster.condition("train.vcjob")["message"]
    assert old[1] in cluster.pods()
