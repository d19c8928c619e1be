"""The order of the queue, which jobs may start out of order, and which nodes are reserved."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from a5_operator.placement.nodeinfo import PodUsage
from a5_operator.placement.queue import PendingGang, QueueKey, next_expiry, schedule, still_fit
from a5_operator.placement.request import Plan
from a5_operator.placement.reservations import DEFAULT_SECONDS, RESERVED
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads import needs
from a5_operator.workloads.needs import Needs, Taint
from a5_operator.workloads.selectors import Requirement
from tests.support.manifests import container
from tests.support.node_infos import cluster, node, request

MINUTE, HOUR, DAY = 60, 3600, 86_400


def gang(name, created, pods, npus=8, priority=0, namespace="default", **lifetime):
    key = QueueKey(-priority, f"{created:09}", namespace, name)
    return PendingGang(key, request(pods, npus), waiting_since=created, **lifetime)


def scheduled(nodes, pending, **options):
    answers = schedule(Snapshot(nodes), pending, **options)
    return {key.name for key, answer in answers.items() if isinstance(answer, Plan)}


def occupied(info, job, **fields):
    return info.with_pods([PodUsage(Needs(8), job.key, **fields)])


def in_pool(job, pool):
    selecting = replace(job.request.needs, node_selector=(Requirement("pool", "In", (pool,)),))
    return replace(job, request=replace(job.request, needs=selecting))


def pool_of(name, size):
    nodes = [node(f"{name}{index}") for index in range(size)]
    return [replace(info, node=replace(info.node, labels={"pool": name})) for info in nodes]


def test_priority_and_then_age():
    pending = [gang("young", 2, 2), gang("old", 1, 2), gang("urgent", 3, 2, priority=1)]
    assert scheduled(cluster([2]), pending) == {"urgent"}
    assert scheduled(cluster([4]), pending) == {"urgent", "old"}


def test_a_small_job_passes_one_that_waits_for_an_older_job():
    assert scheduled(cluster([5]), [gang("first", 0, 3), gang("big", 1, 3), gang("small", 2, 2)]) == {
        "first",
        "small",
    }


@pytest.mark.parametrize(
    ("started_at", "ends_at", "starts"),
    [(0, 300, {"short"}), (0, None, {"short", "long"}), (0, HOUR, {"short", "long"}), (15, 300, {"short", "long"})],
    ids=["a near deadline", "no deadline", "a far deadline", "started while it waited"],
)
def test_nodes_are_reserved_behind_an_earlier_job_only_if_it_is_about_to_end(started_at, ends_at, starts):
    first, *others = cluster([3])
    nodes = [occupied(first, gang("older", 0, 1), started_at=started_at, ends_at=ends_at), *others]
    pending = [gang("big", 10, 3), gang("long", 11, 1), gang("short", 12, 1, run_seconds=60)]
    assert scheduled(nodes, pending, now=20) == starts


def test_only_the_nodes_that_the_big_job_needs_are_kept():
    nodes = cluster([4], [1])
    nodes[0] = occupied(nodes[0], gang("passed", 2, 1))
    big, small, smaller = gang("big", 1, 4), gang("small", 3, 1), gang("smaller", 4, 1, 4)
    big = replace(big, request=request(4, super_pod_block=32))
    answers = schedule(Snapshot(nodes), [big, small, smaller])
    assert answers[small.key].assignments[0].node == "s1-r0-n0"
    assert answers[smaller.key].excluded[RESERVED.reason].nodes == 4


@pytest.mark.parametrize("pods", [4, 5], ids=["a stranger is in the way", "too large"])
def test_a_job_that_cannot_fit_blocks_nobody(pods):
    nodes = [*cluster([3]), node("foreign", 0, 0, busy=[0] if pods == 4 else [])]
    nodes[0] = occupied(nodes[0], gang("passed", 1, 1))
    assert scheduled(nodes, [gang("huge", 0, pods, priority=9), gang("small", 2, 2)]) == {"small"}


def test_a_job_that_plans_again_gets_its_own_nodes_and_nobody_slips_in():
    again = gang("again", 1, 2)
    nodes = [occupied(info, again, reserved=True) for info in cluster([2])]
    assert scheduled(nodes, [again, gang("later", 2, 1)]) == {"again"}


@pytest.mark.parametrize("seed", range(40))
def test_no_npu_is_promised_twice(seed):
    rng = random.Random(seed)
    busy = {f"n{index}": rng.sample(range(8), rng.choice([0, 0, 1, 4])) for index in range(12)}
    mesh_size = rng.choice([4, 8])
    nodes = [node(name, rng.randrange(2), rng.randrange(2), busy=busy[name], mesh_size=mesh_size) for name in busy]
    pending = [
        gang(f"job-{index}", rng.randrange(5), rng.randint(1, 5), rng.choice([1, 2, 3, 4, 8]), rng.randrange(2))
        for index in range(25)
    ]
    answers = schedule(Snapshot(nodes), pending)
    assert answers == schedule(Snapshot(nodes[::-1]), pending[::-1])
    claimed = Counter({name: len(held) for name, held in busy.items()})
    for job in pending:
        if isinstance(answers[job.key], Plan):
            for assigned in answers[job.key].assignments:
                claimed[assigned.node] += job.request.needs.npus
    assert max(claimed.values()) == 8


def test_plans_still_fit_only_if_all_do_together():
    nodes, pending = [node("a")], [gang("one", 1, 1, npus=4), gang("two", 2, 1, npus=4)]
    answers = schedule(Snapshot(nodes), pending)
    assert still_fit(Snapshot([nodes[0].with_pods([PodUsage(Needs())])]), pending, answers)
    crowded = [nodes[0].with_pods([PodUsage(Needs(1))])]
    assert still_fit(Snapshot(crowded), pending[:1], answers)
    assert not still_fit(Snapshot(crowded), pending, answers)
    assert not still_fit(Snapshot([]), pending, answers)


def behind(*pods, idle):
    """Idle nodes, and for each of `pods` a node with a job that has passed those in the queue."""
    nodes = cluster([len(pods) + idle])
    busy = [occupied(nodes[at], gang(f"passed-{at}", 50 + at, 1), **fields) for at, fields in enumerate(pods)]
    return [*busy, *nodes[len(pods) :]]


BIG, SMALL = gang("big", 10, 3), gang("small", 90, 1)


@pytest.mark.parametrize(
    ("pod", "expiry"),
    [
        ({"started_at": 10}, 610),
        ({"started_at": 5}, 605),
        ({"started_at": 90}, 700),
        ({"started_at": 10 + 2 * DAY}, 610 + 2 * DAY + 36 * HOUR),
        ({"started_at": 10, "ends_at": DAY}, 610),
        ({"ends_at": 5000}, 5600),
        ({}, 610),
    ],
    ids=["at once", "before it waited", "a short wait", "a long wait", "a far deadline", "terminating", "no times"],
)
def test_a_reservation_expires(pod, expiry):
    nodes = behind(pod, idle=2)
    assert next_expiry(schedule(Snapshot(nodes), [BIG, SMALL], now=expiry - 1)) == expiry
    assert scheduled(nodes, [BIG, SMALL], now=expiry - 1) == set()
    assert scheduled(nodes, [BIG, SMALL], now=expiry) == {"small"}


def test_nothing_is_reserved_behind_a_server_or_when_reservations_are_off():
    assert scheduled(behind({"started_at": 60, "endless": True}, idle=2), [BIG, SMALL], now=99) == {"small"}
    assert scheduled(behind({"started_at": 60}, idle=2), [BIG, SMALL], now=60, reservation_seconds=0) == {"small"}


def test_a_reservation_goes_around_a_server_and_waits_for_the_oldest_jobs_that_are_enough():
    pods = [{"started_at": 10, "endless": True}, {"started_at": 70}, {"started_at": 60}, {"started_at": 80}]
    answers = schedule(Snapshot(behind(*pods, idle=2)), [BIG], now=99)
    assert answers[BIG.key].reserved.names == {"s0-r0-n2", "s0-r0-n4", "s0-r0-n5"}


@pytest.mark.parametrize(
    ("lifetime", "starts"),
    [({"ends_at": 500}, True), ({"ends_at": 501}, False), ({"run_seconds": 400}, True), ({"run_seconds": 401}, False)],
)
def test_a_job_that_ends_in_time_uses_reserved_nodes(lifetime, starts):
    nodes = behind({"started_at": 60, "ends_at": 500}, idle=2)
    pending = [BIG, replace(SMALL, **lifetime), gang("alike", 91, 1), gang("earlier", 89, 1)]
    assert scheduled(nodes, pending, now=100) == ({"small"} if starts else set())


@pytest.mark.parametrize(
    "pods",
    [[{"started_at": 60}], [{"started_at": 60, "ends_at": 500}, {"started_at": 70}]],
    ids=["in its way", "on another node that would do"],
)
def test_no_job_is_in_time_if_one_without_a_deadline_may_make_room_at_any_moment(pods):
    assert scheduled(behind(*pods, idle=2), [BIG, replace(SMALL, run_seconds=1)], now=100) == set()


def test_refusals_say_for_whom_and_until_when_but_name_no_job_of_another_namespace():
    stranger = gang("stranger", 91, 1, namespace="other")
    answers = schedule(Snapshot(behind({"started_at": 10, "ends_at": 300}, idle=2)), [BIG, SMALL, stranger], now=100)
    assert "It has 3 nodes reserved until 1970-01-01T00:10:10Z" in str(answers[BIG.key])
    until = "until 1970-01-01T00:10:10Z, but open to jobs whose deadline is before 1970-01-01T00:05:00Z"
    assert f"for big {until}" in str(answers[SMALL.key])
    assert f"for a job of another namespace {until}" in str(answers[stranger.key])
    assert "big" not in repr(answers[stranger.key])


def test_a_refusal_names_the_job_whose_nodes_it_could_use():
    nodes = [*pool_of("a", 2), *pool_of("b", 2)]
    nodes[::2] = [occupied(info, gang(f"on-{info.node.name}", 50, 1)) for info in nodes[::2]]
    pending = [in_pool(gang("first", 1, 2), "a"), in_pool(gang("second", 2, 2), "b"), in_pool(SMALL, "b")]
    assert "for second until" in str(schedule(Snapshot(nodes), pending)[SMALL.key])


@pytest.mark.parametrize(("pods", "endless", "super_pod"), [(2, True, 0), (2, False, 1), (4, True, 1)])
def test_a_server_joins_other_servers_unless_that_takes_more_racks(pods, endless, super_pod):
    nodes = cluster([3, 3, 3], [4])
    nodes[0] = occupied(nodes[0], gang("serving", 0, 1), endless=True)
    [plan] = schedule(Snapshot(nodes), [gang("new", 1, pods, endless=endless)]).values()
    assert {assigned.super_pod for assigned in plan.assignments} == {super_pod}


def starts_of(nodes, jobs, **options):
    """Returns when each job starts, if it ever does. `jobs` has each gang with the seconds that it runs."""
    empty, arrivals = Snapshot(nodes), sorted(jobs, key=lambda job: -job[0].waiting_since)
    now, waiting, running, starts = 0, {}, [], {}
    while now < math.inf:
        while arrivals and arrivals[-1][0].waiting_since <= now:
            job, seconds = arrivals.pop()
            waiting[job.key] = job, seconds
        running = [(end, name, pod) for end, name, pod in running if end > now]
        pods = {name: [pod for _, on, pod in running if on == name] for name in empty}
        snapshot = empty.updated({name: empty[name].with_pods(pods[name]) for name in empty})
        answers = schedule(snapshot, [job for job, _ in waiting.values()], now=now, **options)
        for job, seconds in [waiting.pop(key) for key, answer in answers.items() if isinstance(answer, Plan)]:
            starts[job.key.name], end = now, now + seconds
            times = {"endless": job.endless, "started_at": now, "ends_at": job.end_if_started(now)}
            for assigned, pod in zip(answers[job.key].assignments, job.request.usages(job.key), strict=True):
                running.append((end, assigned.node, replace(pod, reserved=False, **times)))
        later = [end for end, _, _ in running] + [job.waiting_since for job, _ in arrivals[-1:]]
        now = min([*later, next_expiry(answers) or math.inf])
    return starts


def stream(rng, seconds, pods=1, npus=8):
    """More jobs than four nodes can run, for 20 times as long as the longest of them takes."""
    arrivals = range(0, 20 * seconds, seconds * pods * npus // 48)
    return [(gang(f"small-{at}", at, pods, npus), rng.randint(seconds * 3 // 4, seconds)) for at in arrivals]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("seconds", "shape", "most"),
    [(5 * MINUTE, (1, 8), 3), (5 * MINUTE, (3, 3), 3), (HOUR, (1, 8), 10), (DAY, (1, 8), 3.5), (7 * DAY, (1, 8), 3.1)],
)
def test_a_stream_of_jobs_of_any_length_cannot_starve_a_big_one(seed, seconds, shape, most):
    jobs = [*stream(random.Random(seed), seconds, *shape), (gang("big", seconds + 1, 4), 1)]
    assert 0 < starts_of(cluster([2, 2]), jobs)["big"] - (seconds + 1) <= most * seconds


def test_without_reservations_the_same_stream_does_starve_it():
    jobs = [*stream(random.Random(0), HOUR), (gang("big", HOUR + 1, 4), 1)]
    assert starts_of(cluster([2, 2]), jobs, reservation_seconds=0)["big"] > 20 * HOUR


def test_nor_when_another_big_job_is_stuck_elsewhere():
    jobs = [(in_pool(job, "b"), seconds) for job, seconds in stream(random.Random(0), 5 * MINUTE)]
    jobs += [(in_pool(gang("sleeper", 0, 1), "a"), math.inf), (in_pool(gang("stuck", 1, 2, priority=1), "a"), 1)]
    jobs += [(in_pool(gang("big", 301, 4), "b"), 1)]
    assert starts_of([*pool_of("a", 2), *pool_of("b", 4)], jobs)["big"] <= 301 + 15 * MINUTE


@pytest.mark.parametrize("seed", range(20))
def test_big_jobs_cannot_take_turns_at_holding_nodes_behind_a_job_that_never_ends(seed):
    rng = random.Random(seed)
    size = rng.randint(3, 6)
    jobs = [(gang("sleeper", 0, 1, rng.choice([1, 8])), math.inf), (gang("small", 100, 1), 1)]
    for at in range(50, 5 * HOUR, rng.randint(300, 590)):
        jobs.append((gang(f"big-{at}", at, size, priority=rng.randint(1, 3)), 1))
    assert starts_of(cluster([size]), jobs) == {"sleeper": 0, "small": DEFAULT_SECONDS}


@pytest.mark.parametrize("seed", range(30))
def test_only_jobs_that_do_not_fit_beside_those_that_never_end_wait_for_ever(seed):
    rng = random.Random(seed)
    jobs = []
    for index in range(20):
        seconds = rng.choice([MINUTE, HOUR, DAY] * 3 + [math.inf])
        pods = rng.randint(1, 2 if seconds == math.inf else 8)
        lifetime = {"endless": seconds == math.inf and rng.random() < 0.5}
        if seconds < math.inf and rng.random() < 0.5:
            lifetime["run_seconds"] = 2 * seconds
        jobs.append((gang(f"job-{index}", rng.randrange(DAY), pods, priority=rng.randrange(2), **lifetime), seconds))
    starts = starts_of(cluster([4, 4]), jobs)
    idle = 8 - sum(job.request.pods for job, seconds in jobs if seconds == math.inf and job.key.name in starts)
    assert [job.key.name for job, _ in jobs if job.key.name not in starts and job.request.pods <= idle] == []


@pytest.mark.parametrize("seed", range(30))
def test_backfill_does_not_delay_the_job_that_has_the_reservation(seed):
    rng = random.Random(seed)
    jobs = [(gang("big", 10, rng.randint(6, 8), priority=1), 1)]
    for index, seconds in enumerate(rng.sample(range(100, 500), 4)):
        jobs.append((gang(f"running-{index}", index, 1, run_seconds=seconds), seconds))
    short = [
        (gang(f"short-{index}", rng.randint(11, 90), rng.randint(1, 2), run_seconds=seconds), seconds)
        for index, seconds in enumerate([5, *rng.sample(range(5, 600), 11)])
    ]
    starts = starts_of(cluster([4, 4]), [*jobs, *short])
    assert starts["big"] == starts_of(cluster([4, 4]), jobs)["big"]
    assert min(starts[job.key.name] for job, _ in short) < starts["big"]


@pytest.mark.parametrize("wish", ["an affinity", "a taint"])
def test_a_server_does_not_join_others_against_a_preference(wish):
    nodes, server = cluster([3], [2]), gang("new", 1, 1, endless=True)
    nodes[0] = occupied(nodes[0], gang("serving", 0, 1), endless=True)
    if wish == "a taint":
        taints = (Taint("worn", "", "PreferNoSchedule"),)
        nodes[:3] = [replace(info, node=replace(info.node, soft_taints=taints)) for info in nodes[:3]]
    else:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["s1-r0-n0"]}]}
        affinity = {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]}
        }
        asked = needs.of({"containers": [container()], "affinity": affinity}, "default")
        server = replace(server, request=replace(server.request, needs=asked))
    assert schedule(Snapshot(nodes), [server])[server.key].assignments[0].super_pod == 1
