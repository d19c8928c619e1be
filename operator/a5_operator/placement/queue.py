"""Plans all pending gangs, by priority and then by age.

A job may start before an earlier job that does not fit. But once a waiting job would fit without the jobs that are
behind it in the queue, the nodes that it would then get are reserved for it. That choice does not depend on the jobs
behind it, so it stays the same while they finish, and no stream of small jobs can starve a large one.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from a5_operator.placement import planner, repair
from a5_operator.placement.nodeinfo import PodUsage, Unfit
from a5_operator.placement.request import Plan, Refusal, Request
from a5_operator.placement.snapshot import Shard, Snapshot

_RESERVED = Unfit("reserved for a job that is ahead in the queue")


class QueueKey(NamedTuple):
    """A job's position in the queue, where the lowest goes first. It also identifies the job."""

    minus_priority: int
    created: str
    namespace: str
    name: str


@dataclass(frozen=True)
class PendingGang:
    key: QueueKey
    request: Request
    revision: str = ""
    previous: repair.PreviousPlacement | None = None
    """The previous placement of a job that is being repaired."""
    endless: bool = False
    """Its pods are servers, which run until someone removes them."""
    ends_at: int | None = None
    """The Unix time by which it will have ended, if its deadline counts from a time that has passed."""
    run_seconds: int | None = None
    """The longest that it can run, if its deadline counts from its start."""


def schedule(snapshot: Snapshot, pending: Iterable[PendingGang], spares: int = 0) -> dict[QueueKey, Plan | Refusal]:
    """The pods of managed jobs must have their job's QueueKey as `job`. `spares` is a count of nodes for each rack."""
    with_reservations = set[Hashable]().union(*[shard.cached(_jobs_with_reservations) for shard in snapshot.shards])
    answers: dict[QueueKey, Plan | Refusal] = {}
    refusals: dict[Request, Refusal] = {}
    # A repair that holds nodes goes first. Otherwise it and a job that wants those nodes would wait for each other.
    for gang in sorted(pending, key=lambda gang: (not (gang.previous and gang.previous.reserved), gang.key)):
        # A job that is planned again has kept its old reservation until now, so that no other job took its nodes.
        available = snapshot
        if gang.key in with_reservations or (gang.previous and gang.previous.has_pods):
            available = _without_reservation(snapshot, gang)
            refusals.clear()
        if not gang.previous and (refusal := refusals.get(gang.request)):
            answers[gang.key] = refusal
            continue
        answer = answers[gang.key] = _plan(available, gang, spares)
        if isinstance(answer, Plan):
            snapshot = _with_reservation(available, gang, answer)
            continue
        if not gang.previous:
            snapshot = available
            if not answer.depends_on_labels:
                refusals[gang.request] = answer
        # Not only the first waiting job gets nodes reserved: it may wait long, for nodes that the others cannot use.
        snapshot = _with_nodes_reserved(snapshot, gang, spares)
    return answers


def still_fit(snapshot: Snapshot, pending: Iterable[PendingGang], answers: Mapping[QueueKey, Plan | Refusal]) -> bool:
    """Checks that all the plans still fit on their nodes in a newer snapshot. It needs only the planned nodes."""
    for gang in pending:
        if isinstance(plan := answers[gang.key], Plan):
            if not planner.still_fits(snapshot, gang.request, plan):
                return False
            snapshot = _with_reservation(snapshot, gang, plan)
    return True


def _plan(snapshot: Snapshot, gang: PendingGang, spares: int) -> Plan | Refusal:
    if gang.previous:
        return repair.plan(snapshot, gang.request, gang.previous)
    return planner.plan(snapshot, gang.request, spares)


def _with_reservation(snapshot: Snapshot, gang: PendingGang, plan: Plan) -> Snapshot:
    added: dict[str, list[PodUsage]] = defaultdict(list)
    for assigned, pod in zip(plan.assignments, gang.request.usages(gang.key), strict=True):
        added[assigned.node].append(pod)
    return snapshot.updated(
        {name: snapshot[name].with_pods((*snapshot[name].pods, *pods)) for name, pods in added.items()}
    )


def _without_reservation(snapshot: Snapshot, gang: PendingGang) -> Snapshot:
    def is_released(pod: PodUsage) -> bool:
        # A repair must not see its own nodes as full while their NPUNodes still list pods that have ended.
        is_own = pod.job == gang.key and (pod.reserved or (gang.previous is not None and gang.previous.has_pods))
        return is_own or (pod.terminated and gang.previous is not None)

    def release(shard: Shard) -> Shard:
        affected = gang.previous or gang.key in shard.cached(_jobs_with_reservations)
        return _without_pods(shard, is_released) if affected else shard

    return snapshot.map_shards(release)


def _with_nodes_reserved(snapshot: Snapshot, gang: PendingGang, spares: int) -> Snapshot:
    """Reserves the nodes that the gang would get once the jobs behind it in the queue have finished."""

    def drain(shard: Shard) -> Shard:
        jobs = shard.cached(_sorted_jobs)
        first = bisect.bisect_left(jobs, gang.key)
        return shard.cached(_without_jobs_from, jobs[first]) if first < len(jobs) else shard

    drained = snapshot.map_shards(drain)
    if list(drained.shards) == list(snapshot.shards) or isinstance(answer := _plan(drained, gang, spares), Refusal):
        return snapshot
    return snapshot.updated(
        {assigned.node: snapshot[assigned.node].excluded(_RESERVED) for assigned in answer.assignments}
    )


def _jobs_with_reservations(shard: Shard) -> set[Hashable]:
    return {pod.job for info in shard.nodes.values() for pod in info.pods if pod.reserved}


def _sorted_jobs(shard: Shard) -> list[QueueKey]:
    return sorted({pod.job for info in shard.nodes.values() for pod in info.pods if isinstance(pod.job, QueueKey)})


def _without_jobs_from(shard: Shard, first: QueueKey) -> Shard:
    return _without_pods(shard, lambda pod: isinstance(pod.job, QueueKey) and pod.job >= first)


def _without_pods(shard: Shard, leaves: Callable[[PodUsage], bool]) -> Shard:
    changes = {
        name: info.with_pods(pod for pod in info.pods if not leaves(pod))
        for name, info in shard.nodes.items()
        if any(map(leaves, info.pods))
    }
    return shard.updated(changes) if changes else shard
