"""Decides which nodes are reserved for a gang that does not fit, until when, and who may use them meanwhile.

A gang waits for the running jobs that are behind it in the queue, but never for servers, and for each job only until
`awaited_until`. That time follows from when the job started and when the gang began to wait. So nothing is remembered
between rounds or leaders, and gangs cannot take turns at holding nodes behind a job that never ends.

It waits for a job that is ahead of it only if that job's deadline is near.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from a5_operator.placement.nodeinfo import PodUsage, Unfit
from a5_operator.placement.request import Plan, Refusal, ReservedNodes
from a5_operator.placement.snapshot import Shard, Snapshot

RESERVED = Unfit("reserved for a job that is ahead in the queue")
DEFAULT_SECONDS = 600
_EARLY_DIVISOR = 8
_LONG_WAIT_SECONDS = 12 * 3600

Planner = Callable[[Snapshot], Plan | Refusal]


class QueueKey(NamedTuple):
    """A job's position in the queue, where the lowest goes first. It also identifies the job."""

    minus_priority: int
    created: str
    namespace: str
    name: str


class _Run(NamedTuple):
    """The pods of one job that are expected to end together."""

    job: QueueKey
    started_at: int | None
    ends_at: int | None

    @property
    def order(self) -> int:
        """Terminating pods go first, and jobs go by their deadline or else by their start.

        Both are late for a new job, so new jobs cannot keep moving a reservation to other nodes.
        """
        return 0 if self.started_at is None else self.ends_at or self.started_at


def awaited_until(started_at: int, waiting_since: int, seconds: int) -> int:
    """Returns the time at which a gang stops reserving nodes behind a running job.

    The longer the gang had waited when the job started, the longer it waits for that job. So it comes to outlast jobs
    of any length. Idle nodes are costly and most gangs soon fit without them, so the time grows slowly at first.
    """
    waited = max(started_at - waiting_since, 0)
    return started_at + seconds + max(waited // _EARLY_DIVISOR, waited - _LONG_WAIT_SECONDS)


def reserve(
    snapshot: Snapshot, plan: Planner, key: QueueKey, npus: int, waiting_since: int, now: int, seconds: int
) -> ReservedNodes | None:
    """Returns the nodes that a refused gang gets once enough of the jobs that it waits for have ended."""

    def expiry(run: _Run) -> int:
        if run.started_at is None:
            return (run.ends_at or waiting_since) + seconds if run.job >= key else 0
        if run.job >= key:
            return awaited_until(run.started_at, waiting_since, seconds)
        # Later jobs of a higher priority do not count, since a stream of them would keep nodes idle without end.
        ends_soon = run.ends_at is not None and run.ends_at <= now + seconds and run.started_at <= waiting_since
        return (run.ends_at or 0) if ends_soon else 0

    runs = [run for shard in snapshot.shards for run in shard.cached(_runs)]
    awaited = {run: run.order for run in runs if now < expiry(run)}
    if (found := _first_fit(snapshot, plan, npus, awaited)) is None:
        return None
    last, planned = found
    nodes = frozenset(assigned.node for assigned in planned.assignments)
    drained = {run for run, order in awaited.items() if order <= last}
    # Through anti-affinity, the pods in the way may all be on other nodes.
    in_the_way = drained.intersection(_run_of(pod) for name in nodes for pod in snapshot[name].pods) or drained
    needed_at = None
    if any(run.ends_at and run.ends_at > now for run in in_the_way):
        # A job without a deadline may end at any moment, and the gang may then fit on other nodes than these.
        soonest = _first_fit(snapshot, plan, npus, {run: run.ends_at or 0 for run in runs})
        needed_at = soonest[0] if soonest and soonest[0] > now else None
    return ReservedNodes(nodes, min(map(expiry, in_the_way)), needed_at)


def without_pods(shard: Shard, leaves: Callable[[PodUsage], bool]) -> Shard:
    changes = {
        name: info.with_pods(pod for pod in info.pods if not leaves(pod))
        for name, info in shard.nodes.items()
        if any(map(leaves, info.pods))
    }
    return shard.updated(changes) if changes else shard


def _first_fit(snapshot: Snapshot, plan: Planner, npus: int, ends: Mapping[_Run, int]) -> tuple[int, Plan] | None:
    """Lets the runs end in the order of their numbers. Returns the first number at which the gang fits, and how."""
    steps = _steps_with_enough_npus(snapshot, npus, ends)
    plans: dict[int, Plan] = {}

    def fits(step: int) -> bool:
        def drain(shard: Shard) -> Shard:
            ended = frozenset(run for run in shard.cached(_runs) if ends.get(run, math.inf) <= step)
            return shard.cached(_without_runs, ended) if ended else shard

        if isinstance(answer := plan(snapshot.map_shards(drain)), Plan):
            plans[step] = answer
        return step in plans

    if not steps or not fits(steps[-1]):
        return None
    # Most gangs fit as soon as there are enough NPUs.
    first = 0 if len(steps) == 1 or fits(steps[0]) else bisect.bisect_left(steps, True, 1, len(steps) - 1, key=fits)
    return steps[first], plans[steps[first]]


def _steps_with_enough_npus(snapshot: Snapshot, npus: int, ends: Mapping[_Run, int]) -> list[int]:
    """Counting NPUs is much cheaper than planning."""
    freed = Counter[int]()
    for shard in snapshot.shards if ends else ():
        npus -= shard.cached(_free_npus)
        for run, held in shard.cached(_runs).items():
            if run in ends:
                freed[ends[run]] += held
    steps = sorted(freed)
    return steps[bisect.bisect_left(list(itertools.accumulate(freed[step] for step in steps)), npus) :]


def _free_npus(shard: Shard) -> int:
    return sum([sum(info.free) for info in shard.nodes.values() if info.node.unfit is not RESERVED])


def _run_of(pod: PodUsage) -> _Run | None:
    """Nothing says when a server will end, or a pod that has no place in the queue."""
    return _Run(pod.job, pod.started_at, pod.ends_at) if isinstance(pod.job, QueueKey) and not pod.endless else None


def _runs(shard: Shard) -> Mapping[_Run, int]:
    """Returns each run with the NPUs that its end would give to the gang at most."""
    found: dict[_Run, int] = defaultdict(int)
    for info in shard.nodes.values():
        for pod in info.pods:
            if run := _run_of(pod):
                found[run] += 0 if info.node.unfit is RESERVED else max(pod.needs.npus, len(pod.held))
    return found


def _without_runs(shard: Shard, ended: frozenset[_Run]) -> Shard:
    return without_pods(shard, lambda pod: (pod.job, pod.started_at, pod.ends_at) in ended and not pod.endless)
