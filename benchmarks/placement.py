"""Our queue and planner beside MindCluster's two policies, in a simulation that gives each the same traces.

- 1,024 nodes: 8 super pods of 16 racks of 8. Every pod takes a whole node.
- A job has 1, 2, 3, 4, 6, 8, 12... or 512 pods, with a chance that falls as the square root of its size. Run times
  are exponential with a mean of an hour, and do not depend on the placement. Arrivals are Poisson.
- 3% of the jobs are servers of 1, 2 or 4 pods, which never end. They come to hold about 7% of the nodes.
- About 1% of the nodes are down at any time. A job that loses a node goes back to its place in the queue with the
  work it has left.
- The super pod block is the whole job, as by MindCluster's default, up to 64 pods. Beyond that it is the job's
  largest divisor up to 64, since a whole super pod is seldom healthy and free. The rack block is one node, also
  the default.
- Both queues go by age. Under MindCluster any job that fits starts. Ours is `queue.schedule` with its defaults.
- No job has a deadline, except in the row that says so. There each has one of one to three times its run time.
"""

import argparse
import gc
import heapq
import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple, Protocol

import mindcluster
from mindcluster import RACK_NODES, Node, Shape

from a5_operator.api import keys
from a5_operator.api.settings import Settings
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.levels import Network
from a5_operator.placement import nodeinfo, queue
from a5_operator.placement.nodeinfo import PodUsage, Unfit
from a5_operator.placement.queue import PendingGang, QueueKey
from a5_operator.placement.request import Plan, Request
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads.needs import Needs

SUPER_PODS, RACKS, NPUS = 8, 16, 8
NODES = [
    Node(super_pod, rack, f"node-{super_pod}-{rack:02}-{slot}")
    for super_pod, rack, slot in itertools.product(range(SUPER_PODS), range(RACKS), range(RACK_NODES))
]
SIZES = sorted([2**power for power in range(10)] + [3 * 2**power for power in range(8)])
LOADS = (0.70, 0.80, 0.90, 0.95)
JOBS = 1000
LARGEST_BLOCK = 64
HOUR = 3600
WARM_UP = 3 * HOUR
SHARE_DOWN, REPAIR_SECONDS = 0.01, 8 * HOUR
SERVER_SIZES = (1, 2, 4)

Place = Callable[[list[Node], Shape, int, random.Random], list[Node] | None]


class Job(NamedTuple):
    arrival: int
    seconds: int | None
    """None for a server."""
    shape: Shape
    deadline: int | None = None
    """In seconds from each start."""


class Outage(NamedTuple):
    start: int
    end: int
    node: Node


class Trace(NamedTuple):
    jobs: list[Job]
    outages: list[Outage]


class Figures(NamedTuple):
    extra_racks: float
    super_pods: float
    mean_wait: float
    p99_wait: float
    longest_wait: float
    utilisation: float


HEADINGS = ("extra racks/job", "super pods/job", "mean wait, min", "p99 wait, min", "max wait, min", "NPUs in use, %")


def make_trace(seed: int, load: float, rack_block: int, server_share: float) -> Trace:
    rng = random.Random(f"{seed} {load}")
    servers = rng.choices(SERVER_SIZES, k=round(JOBS * server_share))
    sizes = rng.choices(SIZES, [size**-0.5 for size in SIZES], k=JOBS - len(servers))
    ending = [(size, math.ceil(rng.expovariate(1 / HOUR))) for size in sizes]
    # A few large jobs are much of the work, so the span is set by the work that was drawn. Servers run for half of it.
    span = sum(size * seconds for size, seconds in ending) / (load * len(NODES) - sum(servers) / 2)
    jobs = []
    for size, seconds in [*ending, *((size, None) for size in servers)]:
        block = max(divisor for divisor in range(1, LARGEST_BLOCK + 1) if size % divisor == 0)
        jobs.append(Job(int(rng.uniform(0, span)), seconds, Shape(size, block, math.gcd(block, rack_block))))
    jobs.sort(key=lambda job: job.arrival)
    return Trace(jobs, [outage for node in NODES for outage in outages(node, 2 * span, rng)])


def outages(node: Node, until: float, rng: random.Random) -> Iterator[Outage]:
    rate = SHARE_DOWN / (1 - SHARE_DOWN) / REPAIR_SECONDS
    start = 0 if rng.random() < SHARE_DOWN else int(rng.expovariate(rate))
    while start < until:
        end = start + math.ceil(rng.expovariate(1 / REPAIR_SECONDS))
        yield Outage(start, end, node)
        start = end + math.ceil(rng.expovariate(rate))


def unannotated(trace: Trace) -> Trace:
    return trace._replace(jobs=[job._replace(shape=Shape(job.shape.pods, 1, 1)) for job in trace.jobs])


def with_deadlines(trace: Trace) -> Trace:
    rng = random.Random(trace.jobs[-1].arrival)
    jobs = [job._replace(deadline=job.seconds and math.ceil(job.seconds * rng.uniform(1, 3))) for job in trace.jobs]
    return trace._replace(jobs=jobs)


def empty_host(node: Node) -> nodeinfo.NodeInfo:
    mesh = frozenset(map(PhysicalId, range(NPUS)))
    networks = frozenset({Network.MESH, Network.UB, Network.ROCE})
    hardware = nodeinfo.Hardware(NPUS, (mesh,), NPUS, node.super_pod, node.rack, networks=networks)
    return nodeinfo.of(nodeinfo.Node(node.name, {"pods": 110, keys.RESOURCE: NPUS}), hardware)


NODE_INFOS = {node: empty_host(node) for node in NODES}
BY_NAME = {node.name: node for node in NODES}


class Scheduler(Protocol):
    wake_at: int | None
    """When it wants another round even if nothing happens."""

    def add(self, index: int, job: Job, now: int) -> None: ...

    def release(self, nodes: Iterable[Node]) -> None: ...

    def fail(self, node: Node) -> None: ...

    def start(self, now: int) -> dict[int, list[Node]]:
        """Takes the jobs that start now out of the queue, and returns their nodes."""


class MindCluster:
    wake_at: int | None = None

    def __init__(self, place: Place, seed: int) -> None:
        self.place, self.rng = place, random.Random(seed)
        self.free = dict.fromkeys(NODES)  # Not a set, whose order would differ from one process to the next.
        self.free_in = [RACKS * RACK_NODES] * SUPER_PODS
        self.waiting: dict[int, Shape] = {}
        self.refused: set[Shape] = set()

    def add(self, index: int, job: Job, _now: int) -> None:
        self.waiting[index] = job.shape

    def release(self, nodes: Iterable[Node]) -> None:
        self.refused.clear()
        for node in nodes:
            self.free[node] = None
            self.free_in[node.super_pod] += 1

    def take(self, node: Node) -> None:
        del self.free[node]
        self.free_in[node.super_pod] -= 1

    fail = take

    def start(self, _now: int) -> dict[int, list[Node]]:
        started = {}
        for index, shape in sorted(self.waiting.items()):
            # Only to save time: no algorithm could place what is skipped.
            if shape in self.refused or sum(n - n % shape.super_pod_block for n in self.free_in) < shape.pods:
                continue
            nodes = self.place(list(self.free), shape, RACKS * RACK_NODES, self.rng)
            if nodes is None:
                self.refused.add(shape)
                continue
            for node in nodes:
                self.take(node)
            del self.waiting[index]
            started[index] = nodes
        return started


class Ours:
    """Does what the operator's scheduler does around `queue.schedule`."""

    def __init__(self) -> None:
        self.snapshot = Snapshot(NODE_INFOS.values())
        self.waiting: dict[int, PendingGang] = {}
        self.wake_at: int | None = None

    def add(self, index: int, job: Job, now: int) -> None:
        pods, super_pod_block, rack_block = job.shape
        settings = Settings(super_pod_block=super_pod_block * NPUS, rack_block=rack_block * NPUS)
        key, request = QueueKey(0, f"{index:09}", "", ""), Request(pods, Needs(NPUS), settings)
        self.waiting[index] = PendingGang(
            key, request, endless=job.seconds is None, run_seconds=job.deadline, waiting_since=now
        )

    def release(self, nodes: Iterable[Node]) -> None:
        self.snapshot = self.snapshot.updated({node.name: NODE_INFOS[node] for node in nodes})

    def fail(self, node: Node) -> None:
        self.snapshot = self.snapshot.updated({node.name: NODE_INFOS[node].excluded(Unfit("down"))})

    def start(self, now: int) -> dict[int, list[Node]]:
        answers = queue.schedule(self.snapshot, self.waiting.values(), now=now)
        self.wake_at, started = queue.next_expiry(answers), {}
        for index, gang in list(self.waiting.items()):
            if isinstance(plan := answers[gang.key], Plan):
                del self.waiting[index]
                nodes = started[index] = [BY_NAME[assigned.node] for assigned in plan.assignments]
                ends_at = gang.end_if_started(now)
                pod = PodUsage(Needs(NPUS), gang.key, endless=gang.endless, ends_at=ends_at, started_at=now)
                self.snapshot = self.snapshot.updated({node.name: NODE_INFOS[node].with_pods([pod]) for node in nodes})
        return started


class Event(IntEnum):
    FINISH = 0
    REPAIR = 1
    FAIL = 2
    ARRIVE = 3


class Run(NamedTuple):
    start: int
    end: float
    nodes: list[Node]


class Simulation:
    def __init__(self, trace: Trace, scheduler: Scheduler) -> None:
        self.trace, self.scheduler = trace, scheduler
        self.free = set(NODES)
        self.waiting_since: dict[int, int] = {}
        self.waited = [0] * len(trace.jobs)
        self.running: dict[int, Run] = {}
        self.left = [job.seconds or math.inf for job in trace.jobs]
        self.ended: list[tuple[int, Run]] = []
        self.events = [(job.arrival, Event.ARRIVE, index) for index, job in enumerate(trace.jobs)]
        for index, outage in enumerate(trace.outages):
            self.events += [(outage.start, Event.FAIL, index), (outage.end, Event.REPAIR, index)]
        heapq.heapify(self.events)

    def run(self) -> Figures:
        while self.events or self.scheduler.wake_at:
            now = min([time for time, _, _ in self.events[:1]] + list(filter(None, [self.scheduler.wake_at])))
            while self.events and self.events[0][0] == now:
                self.handle(*heapq.heappop(self.events))
            for index, nodes in self.scheduler.start(now).items():
                self.start(index, nodes, now)
        assert not self.waiting_since
        return self.figures()

    def handle(self, now: int, event: Event, index: int) -> None:
        if event is Event.ARRIVE:
            self.enqueue(index, now)
        elif event is Event.FAIL:
            self.fail(self.trace.outages[index].node, now)
        elif event is Event.REPAIR:
            self.release([self.trace.outages[index].node])
        elif index in self.running and self.running[index].end == now:
            self.stop(index, now)

    def enqueue(self, index: int, now: int) -> None:
        self.waiting_since[index] = now
        self.scheduler.add(index, self.trace.jobs[index], now)

    def release(self, nodes: list[Node]) -> None:
        self.free.update(nodes)
        self.scheduler.release(nodes)

    def start(self, index: int, nodes: list[Node], now: int) -> None:
        pods, block, _ = self.trace.jobs[index].shape
        assert len(self.free.intersection(nodes)) == len(nodes) == pods
        assert all(node.super_pod == nodes[rank - rank % block].super_pod for rank, node in enumerate(nodes))
        self.free.difference_update(nodes)
        self.waited[index] += now - self.waiting_since.pop(index)
        run = self.running[index] = Run(now, now + self.left[index], nodes)
        if run.end < math.inf:
            heapq.heappush(self.events, (int(run.end), Event.FINISH, index))

    def stop(self, index: int, now: int) -> None:
        run = self.running.pop(index)
        self.left[index] = run.end - now
        self.ended.append((index, run._replace(end=now)))
        self.release(run.nodes)

    def fail(self, node: Node, now: int) -> None:
        for index in [index for index, run in self.running.items() if node in run.nodes]:
            self.stop(index, now)
            self.enqueue(index, now)
        self.free.remove(node)
        self.scheduler.fail(node)

    def figures(self) -> Figures:
        """Of the jobs that arrive after the warm-up, each by its last placement, and of the time until the last."""
        jobs, runs = self.trace.jobs, [*self.ended, *self.running.items()]
        last = {index: run.nodes for index, run in runs if jobs[index].arrival >= WARM_UP}
        waits = [self.waited[index] / 60 for index in last]
        until = jobs[-1].arrival
        busy = sum(len(run.nodes) * max(min(run.end, until) - max(run.start, WARM_UP), 0) for _, run in runs)
        return Figures(
            statistics.fmean(len({n[:2] for n in used}) - math.ceil(len(used) / RACK_NODES) for used in last.values()),
            statistics.fmean(len({node.super_pod for node in used}) for used in last.values()),
            statistics.fmean(waits),
            statistics.quantiles(waits, n=100)[-1],
            max(waits),
            100 * busy / len(NODES) / (until - WARM_UP),
        )


BASELINE, OURS = "chip8-node8-ra64-sp", "ours"
CONTENDERS: dict[str, Callable[[Trace, int], Simulation]] = {
    BASELINE: lambda trace, seed: Simulation(trace, MindCluster(mindcluster.ra64_sp, seed)),
    "chip8-node8-sp": lambda trace, seed: Simulation(trace, MindCluster(mindcluster.sp, seed)),
    OURS: lambda trace, _: Simulation(trace, Ours()),
    "ours-with-deadlines": lambda trace, _: Simulation(with_deadlines(trace), Ours()),
    "ours-unannotated": lambda trace, _: Simulation(unannotated(trace), Ours()),
}


def mean(runs: list[Figures]) -> Figures:
    return Figures(*map(statistics.fmean, zip(*runs, strict=True)))


def row(load: str, name: str, cells: Iterable[str]) -> None:
    print(f"{load:<6}{name:<22}" + "".join(f"{cell:>18}" for cell in cells), flush=True)


def differences(own: list[Figures], theirs: list[Figures]) -> Iterator[str]:
    """Paired by trace, with the standard error."""
    for column in range(len(Figures._fields)):
        gaps = [a[column] - b[column] for a, b in zip(own, theirs, strict=True)]
        yield f"{statistics.fmean(gaps):+.3f} ±{statistics.stdev(gaps) / math.sqrt(len(gaps)):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rack-block", type=int, default=1, choices=(1, 2, 4, 8), help="in pods, where it divides")
    parser.add_argument("--servers", type=float, default=0.03, help="the share of the jobs that never end")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help=f"beside {BASELINE}")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # The simulation counts no processor time, and is faster so.
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    results: dict[str, list[Figures]] = {name: [] for name in (BASELINE, *options.only)}
    row("load", "algorithm", HEADINGS)
    for load in LOADS:
        traces = {seed: make_trace(seed, load, options.rack_block, options.servers) for seed in seeds}
        for name, runs in results.items():
            runs += [CONTENDERS[name](trace, seed).run() for seed, trace in traces.items()]
            row(f"{load:.0%}", name, [f"{figure:.3f}" for figure in mean(runs[-len(seeds) :])])
    for name, runs in results.items():
        row("all", name, [f"{figure:.3f}" for figure in mean(runs)])
    baseline = results.pop(BASELINE)
    print(f"\nEach minus {BASELINE}, on the same traces, with the standard error:")
    for name, runs in results.items():
        row("all", name, differences(runs, baseline))
    if OURS in results:
        ours, theirs = mean(results[OURS]), mean(baseline)
        saved = 1 - ours.extra_racks / theirs.extra_racks
        for target, is_met in (
            (f"At least 90% fewer racks beyond the minimum ({saved:.1%})", saved >= 0.9),
            ("Utilisation no lower", ours.utilisation >= theirs.utilisation),
            ("A lower 99th percentile of waiting", ours.p99_wait < theirs.p99_wait),
        ):
            print(f"{target}: {'met' if is_met else 'missed'}")


if __name__ == "__main__":
    main()
