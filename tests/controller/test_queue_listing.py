"""What `a5ctl queue` reads from the RankTables is the order in which the operator then serves the jobs."""

import time

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.ranktable import RankTable
from a5_operator.kube import kinds
from a5_operator.placement import listing


def listed(cluster):
    tables = [documents.validate(RankTable, body) for body in cluster.items(kinds.RANK_TABLE)]
    return {job.table.metadata.name: job.json_object() for job in listing.waiting_jobs(tables, int(time.time()))}


def positions(cluster):
    return [(job["position"], name) for name, job in listed(cluster).items()]


def enqueue(cluster, name, pods=1, reason="WaitingForCapacity", **fields):
    cluster.submit(name, pods, **fields)
    cluster.until_reason(reason, name)
    cluster.run(10)


def test_jobs_start_in_the_order_of_the_list(cluster):
    cluster.add_nodes(1)
    enqueue(cluster, "last", reason="Published")
    for name, priority in (("low", -3), ("older", 0), ("newer", 0), ("urgent", 9), ("later-urgent", 9)):
        enqueue(cluster, name, pod_spec={"priority": priority})
    jobs = listed(cluster)
    assert [job["priority"] for job in jobs.values()] == [9, 9, 0, 0, -3]
    assert 50 <= jobs["low"]["waited_seconds"] <= 52
    running = "last"
    for waiting in range(5, 0, -1):
        assert [position for position, _ in positions(cluster)] == list(range(1, waiting + 1))
        first = positions(cluster)[0][1]
        cluster.finish(running)
        cluster.until_running(running := first, 1)
    assert listed(cluster) == {}


def test_a_repair_is_first_only_while_it_holds_nodes(cluster):
    _, faulty = cluster.add_nodes(2)
    enqueue(cluster, "train", 2, "Published", annotations={keys.REPAIR: "true"})
    cluster.run(3600)
    enqueue(cluster, "urgent", 2, pod_spec={"priority": 9})
    cluster.set_fault(faulty)
    cluster.until_reason("WaitingForCapacity", seconds=20)
    assert positions(cluster) == [(1, "train"), (2, "urgent")]
    assert listed(cluster)["train"]["waited_seconds"] <= 20
    cluster.run(620)
    assert positions(cluster) == [(1, "urgent"), (2, "train")]
    cluster.set_fault(faulty, False)
    cluster.until_running("urgent", 2)


def test_jobs_that_are_not_in_the_queue_yet_come_last_and_keep_their_priority(cluster):
    gates = [{"name": "example.com/approval"}]
    enqueue(cluster, "gated", reason="WaitingForGates", pod_spec={"schedulingGates": gates, "priority": 5})
    enqueue(cluster, "paused", pod_spec={"priority": 7})
    cluster.api.change(cluster.get(kinds.JOB, "paused"), {"spec": {"suspend": True}})
    cluster.until(lambda: not cluster.pods("paused"))
    enqueue(cluster, "queued", 3, npus=4)
    assert [(job["position"], job["priority"], job["npus"], job["reason"]) for job in listed(cluster).values()] == [
        (1, 0, 12, "WaitingForCapacity"),
        (None, 7, 8, "Suspended"),
        (None, 5, 8, "WaitingForGates"),
    ]
