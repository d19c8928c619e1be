"""Jobs that do not fit wait in a queue, by priority and then by age."""

import time

import pytest

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.placement.request import timestamp
from tests.controller.harness.cluster import are_gated
from tests.support import manifests

URGENT = {"pod_spec": {"priority": 9}}


def start(cluster, name, pods, **fields):
    cluster.submit(name, pods, **fields)
    cluster.until_running(name, pods)
    cluster.run(1)  # A creation time has whole seconds.


def enqueue(cluster, name, pods, **fields):
    """Returns why the job waits."""
    cluster.submit(name, pods, **fields)
    cluster.until_reason("WaitingForCapacity", name)
    cluster.run(1)
    return cluster.condition(name)["message"]


@pytest.mark.parametrize("restarts", [False, True], ids=["one leader", "a new leader for each"])
def test_priority_comes_before_age_and_age_before_the_name(cluster, restarts):
    cluster.add_nodes(1)
    start(cluster, "running", 1)
    for name, priority in (("older", 0), ("newer", 0), ("urgent", 9)):
        enqueue(cluster, name, 1, pod_spec={"priority": priority})
    order = ["running", "urgent", "older", "newer"]
    while len(order) > 1:
        if restarts:
            cluster.operator.kill()
        cluster.finish(order.pop(0))
        if restarts:
            cluster.start_operator()
        cluster.until_running(order[0], 1)
        assert all(are_gated(cluster.pods(name)) for name in order[1:])


def test_a_small_job_passes_a_big_one_once_but_cannot_starve_it(cluster):
    cluster.add_nodes(4)
    start(cluster, "old", 2)
    enqueue(cluster, "big", 4)
    start(cluster, "small", 1)

    cluster.finish("old")
    cluster.until_reason("Finished", "old")
    assert "reserved for a job that is ahead in the queue" in enqueue(cluster, "last", 1)
    cluster.finish("small")
    cluster.until_running("big", 4)
    cluster.finish("big")
    cluster.until_running("last", 1)


def test_nothing_is_reserved_behind_a_deployment(cluster):
    cluster.add_nodes(3)
    labels = {"app": "serve", keys.MANAGED: "true"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [manifests.container(1)]}}
    spec = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}
    cluster.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "serve"}, "spec": spec})
    cluster.until_running(None, 1)
    assert "reserved" not in enqueue(cluster, "big", 3, **URGENT)
    start(cluster, "small", 2)


@pytest.mark.parametrize("restarts", [False, True], ids=["one leader", "a new leader"])
def test_a_reservation_says_when_it_expires_costs_no_request_and_then_expires(cluster, restarts):
    cluster.add_nodes(3)
    start(cluster, "sleeper", 1)
    planned_at = cluster.status("sleeper")["plan"]["plannedAt"]
    until = f"until {timestamp(planned_at + 600)}"
    assert f"It has 3 nodes reserved {until}" in enqueue(cluster, "big", 3, **URGENT)
    cluster.run(200)
    enqueue(cluster, "bigger", 3, **URGENT)
    assert f"for big {until}" in enqueue(cluster, "small", 1)
    if restarts:
        cluster.restart_operator()
    cluster.run(10)
    with cluster.requests() as made:
        cluster.run(planned_at + 599 - time.time())
    assert [sent for sent in made if sent.verb != "watch"] == []
    assert are_gated(cluster.pods("small"))
    cluster.until_running("small", 1, seconds=3)
    assert "reserved" not in cluster.condition("big")["message"]


@pytest.mark.parametrize(
    "deadline",
    [{"activeDeadlineSeconds": 200}, {"backoffLimit": 0, "pod_spec": {"activeDeadlineSeconds": 200}}],
    ids=["of the Job", "of its pods"],
)
def test_a_job_whose_deadline_ends_it_in_time_uses_reserved_nodes(cluster, deadline):
    cluster.add_nodes(3)
    start(cluster, "running", 1, activeDeadlineSeconds=300)
    cluster.restart_operator()
    enqueue(cluster, "big", 3, **URGENT)
    assert "open to jobs whose deadline is before" in enqueue(cluster, "long", 1, activeDeadlineSeconds=400)
    enqueue(cluster, "slow-to-stop", 1, activeDeadlineSeconds=200, pod_spec={"terminationGracePeriodSeconds": 200})
    start(cluster, "short", 1, **deadline)
    cluster.finish("short")
    cluster.finish("running")
    cluster.until_running("big", 3)


def test_a_deadline_counts_from_the_jobs_start_time_and_follows_an_edit(cluster):
    cluster.add_nodes(1)
    start(cluster, "train", 1, activeDeadlineSeconds=300)
    started = int(time.time()) - 100
    cluster.api.change(cluster.get(kinds.JOB), {"status": {"startTime": timestamp(started)}}, "status")
    cluster.until(lambda: cluster.status()["plan"]["endsAt"] == started + 330)
    cluster.api.change(cluster.get(kinds.JOB), {"spec": {"activeDeadlineSeconds": None}})
    cluster.until(lambda: "endsAt" not in cluster.status()["plan"])


def test_nodes_are_reserved_while_an_old_job_terminates_but_not_for_ever(cluster):
    cluster.add_nodes(2)
    start(cluster, "old", 2)
    enqueue(cluster, "big", 2)
    enqueue(cluster, "small", 1)
    cluster.run(3600)
    cluster.nodes.slow_to_stop.add(cluster.pods("old")[0]["spec"]["nodeName"])
    cluster.api.delete(cluster.get(kinds.JOB, "old"))
    cluster.run(600)
    assert are_gated(cluster.pods("small"))
    cluster.until_running("small", 1, seconds=60)


def test_a_terminating_pod_keeps_its_node(cluster):
    (node,) = cluster.add_nodes(1)
    start(cluster, "first", 1)
    (pod,) = cluster.pods("first")
    cluster.nodes.slow_to_stop.add(node)
    cluster.api.delete(cluster.get(kinds.JOB, "first"))
    cluster.until(lambda: not cluster.get(kinds.RANK_TABLE, "first"))
    assert "1 with too few free NPUs" in enqueue(cluster, "train", 1)
    cluster.run(20)
    assert are_gated(cluster.pods())
    cluster.api.delete(pod, gracePeriodSeconds=0)
    cluster.until_running(count=1)


def test_a_waiting_job_starts_when_an_unlabelled_pod_ends(cluster):
    cluster.add_nodes(1)
    cluster.submit("plain", 1, managed=False)
    cluster.until_running("plain", 1)
    enqueue(cluster, "train", 1)
    cluster.run(60)
    cluster.finish("plain")
    cluster.until_running(count=1, seconds=20)


def test_a_waiting_job_starts_when_a_node_is_uncordoned_or_added(cluster):
    (node,) = cluster.add_nodes(1)
    cluster.cordon(node)
    enqueue(cluster, "first", 1)
    enqueue(cluster, "second", 1)
    cluster.cordon(node, False)
    cluster.until_running("first", 1)
    cluster.add_nodes(1)
    cluster.until_running("second", 1)


def test_a_job_whose_plan_cannot_be_stored_says_so_and_holds_up_no_other(cluster):
    cluster.add_nodes(2)
    start(cluster, "first", 2)
    enqueue(cluster, "refused", 2)
    enqueue(cluster, "behind", 2)
    cluster.traffic.refuse(403, lambda sent: sent.verb == "update" and sent.name == "refused")
    cluster.finish("first")
    cluster.until_running("behind", seconds=30)
    cluster.finish("behind")
    with cluster.requests() as made:
        cluster.run(300)
    assert sum(sent.verb == "update" and sent.name == "refused" for sent in made) <= 80
    assert "FailedUpdate" in [event["reason"] for event in cluster.events("refused")]
    cluster.traffic.refusals.clear()
    cluster.until_running("refused", seconds=60)
