"""Plans all pending gangs, by priority and then by age.

A job may start before an earlier job that does not fit, but not on the nodes that `reservations` keeps for that job,
unless its deadline ends it before they are needed.
"""

import contextlib
import functools
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from a5_operator.placement import planner, repair, reservations, services
from a5_operator.placement.nodeinfo import PodUsage, Unfit
from a5_operator.placement.request import Plan, Refusal, Request, ReservedNodes, timestamp
from a5_operator.placement.reservations import RESERVED
from a5_operator.placement.reservations import QueueKey as QueueKey
from a5_operator.placement.snapshot import Shard, Snapshot

_NO_SERVERS = Unfit("in a super pod without servers")


class PlanningError(Exception):
    """The planner has failed on one gang. The round can be repeated without it."""

    def __init__(self, key: QueueKey) -> None:
        super().__init__(f"Planning {key.namespace}/{key.name} failed.")
        self.key = key


@contextlib.contextmanager
def planning_of(key: QueueKey) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise PlanningError(key) from error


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
    waiting_since: int = 0
    """The Unix time at which it was submitted, resumed or interrupted."""

    def plan(self, snapshot: Snapshot, spares: int) -> Plan | Refusal:
        with planning_of(self.key):
            if self.previous:
                return repair.plan(snapshot, self.request, self.previous)
            return planner.plan(snapshot, self.request, spares)

    def end_if_started(self, now: int) -> int | None:
        """Returns the Unix time by which it will have ended if it starts now, or None if it has no deadline."""
        ends = (self.ends_at, None if self.run_seconds is None else now + self.run_seconds)
        return min((end for end in ends if end is not None), default=None)


def schedule(
    snapshot: Snapshot,
    pending: Iterable[PendingGang],
    spares: int = 0,
    now: int = 0,
    reservation_seconds: int = reservations.DEFAULT_SECONDS,
) -> dict[QueueKey, Plan | Refusal]:
    """The pods of managed jobs must have their job's QueueKey as `job`. `spares` is a count of nodes for each rack.

    The refused gangs need another round at `next_expiry` of the answers, even if nothing changes.
    """
    with_plans = set[Hashable]().union(*[shard.cached(_jobs_with_plans) for shard in snapshot.shards])
    answers: dict[QueueKey, Plan | Refusal] = {}
    refusals: dict[Request, Refusal] = {}
    reserved: dict[QueueKey, ReservedNodes] = {}
    # A repair that holds nodes goes first. Otherwise it and a job that wants those nodes would wait for each other.
    ordered = sorted(pending, key=lambda gang: (not (gang.previous and gang.previous.reserved), gang.key))
    service_of = [services.of(gang.request) for gang in ordered]
    unplanned: dict[services.Service | None, deque[Request]] = defaultdict(deque)
    for gang, service in zip(ordered, service_of, strict=True):
        unplanned[service].append(gang.request)
    for gang, service in zip(ordered, service_of, strict=True):
        unplanned[service].popleft()
        # A job that is planned again has kept its old plan until now, so that no other job took its nodes.
        available = snapshot
        if gang.key in with_plans or (gang.previous and gang.previous.has_pods):
            available = _without_plan(snapshot, gang)
            refusals.clear()
        plan = functools.partial(gang.plan, spares=spares)
        known = None if gang.previous else refusals.get(gang.request)
        unreserved = available if known else _without_nodes(available, reserved.values())
        answer = known or plan(unreserved)
        if isinstance(answer, Refusal):
            answer = _backfill(available, plan, gang.end_if_started(now), reserved) or answer
        elif service:
            siblings = list(itertools.islice(unplanned[service], services.MAX_SIBLINGS))
            previous = gang.previous.nodes if gang.previous else ()
            instance = services.Instance(unreserved, service, gang.request, plan, answer, siblings, spares, previous)
            with planning_of(gang.key):
                answer = instance.best_plan()
        elif gang.endless and not gang.previous and not any(each.needs.preferences for each in gang.request.sets):
            answer = _beside_servers(unreserved, plan, answer)
        if isinstance(answer, Plan):
            answers[gang.key], snapshot = answer, _with_plan(available, gang, answer, now)
            continue
        if not gang.previous:
            snapshot = available
            if not answer.depends_on_labels:
                refusals[gang.request] = answer
        answer = _with_holder(answer, gang.key.namespace, reserved)
        # Not only the first waiting job gets nodes reserved: it may wait long, for nodes that the others cannot use.
        if reservation_seconds and not known:
            nodes = reservations.reserve(
                unreserved, plan, gang.key, gang.request.npus, gang.waiting_since, now, reservation_seconds
            )
            if nodes:
                reserved[gang.key], answer = nodes, replace(answer, reserved=nodes)
        answers[gang.key] = answer
    return answers


def next_expiry(answers: Mapping[QueueKey, Plan | Refusal]) -> int | None:
    """Returns the Unix time at which the first reservation expires."""
    refusals = (answer for answer in answers.values() if isinstance(answer, Refusal))
    return min((refusal.reserved.expires_at for refusal in refusals if refusal.reserved), default=None)


def still_fit(snapshot: Snapshot, pending: Iterable[PendingGang], answers: Mapping[QueueKey, Plan | Refusal]) -> bool:
    """Checks that all the plans still fit on their nodes in a newer snapshot. It needs only the planned nodes."""
    for gang in pending:
        if isinstance(plan := answers.get(gang.key), Plan):
            if not planner.still_fits(snapshot, gang.request, plan):
                return False
            snapshot = _with_plan(snapshot, gang, plan, now=0)
    return True


def _backfill(
    snapshot: Snapshot, plan: reservations.Planner, ends_at: int | None, reserved: Mapping[QueueKey, ReservedNodes]
) -> Plan | None:
    """Plans a gang also on the reserved nodes that are not needed before it has ended."""
    if ends_at is None:
        return None
    needed = [each for each in reserved.values() if each.needed_at is None or each.needed_at < ends_at]
    answer = plan(_without_nodes(snapshot, needed)) if len(needed) < len(reserved) else None
    return answer if isinstance(answer, Plan) else None


def _beside_servers(snapshot: Snapshot, plan: reservations.Planner, anywhere: Plan) -> Plan:
    """Keeps servers together where that costs them nothing. One server keeps a super pod from ever being free."""
    # A shard stands for a super pod here. Only in the largest clusters does it have several.
    without = {shard for shard in snapshot.shards if not shard.cached(_has_servers)}
    if len(without) in (0, len(list(snapshot.shards))):
        return anywhere

    def close(shard: Shard) -> Shard:
        return shard.cached(_excluding, frozenset(shard.nodes), _NO_SERVERS) if shard in without else shard

    def costs(found: Plan) -> tuple[int, ...]:
        nodes = {each.node for each in found.assignments}
        tainted = sum(bool(snapshot[name].node.soft_taints) for name in nodes)
        return len(found.relaxed), found.super_pods, found.racks, len(nodes), tainted

    beside = plan(snapshot.map_shards(close))
    return beside if isinstance(beside, Plan) and all(map(operator.le, costs(beside), costs(anywhere))) else anywhere


def _with_holder(refusal: Refusal, namespace: str, reserved: Mapping[QueueKey, ReservedNodes]) -> Refusal:
    """Says for whom the refusal's example of a reserved node is kept. It names no job of another namespace."""
    if (excluded := refusal.excluded.get(RESERVED.reason)) is None:
        return refusal
    node = excluded.example.rpartition(" ")[2]
    key, nodes = max(reserved.items(), key=lambda item: node in item[1].names)
    holder = key.name if key.namespace == namespace else "a job of another namespace"
    example = f"{excluded.example}: for {holder} until {timestamp(nodes.expires_at)}"
    if nodes.needed_at:
        example += f", but open to jobs whose deadline is before {timestamp(nodes.needed_at)}"
    return replace(refusal, excluded={**refusal.excluded, RESERVED.reason: excluded._replace(example=example)})


def _with_plan(snapshot: Snapshot, gang: PendingGang, plan: Plan, now: int) -> Snapshot:
    usages, ends_at = gang.request.usages(gang.key), gang.end_if_started(now)
    distinct = {id(pod): pod for pod in usages}  # There may be thousands of pods, of a few kinds.
    timed = {key: replace(pod, endless=gang.endless, started_at=now, ends_at=ends_at) for key, pod in distinct.items()}
    return snapshot.with_pods(plan.by_node(timed[id(pod)] for pod in usages))


def _without_plan(snapshot: Snapshot, gang: PendingGang) -> Snapshot:
    def is_released(pod: PodUsage) -> bool:
        # A repair must not see its own nodes as full while their NPUNodes still list pods that have ended.
        is_own = pod.job == gang.key and (pod.reserved or (gang.previous is not None and gang.previous.has_pods))
        return is_own or (pod.terminated and gang.previous is not None)

    def release(shard: Shard) -> Shard:
        affected = gang.previous or gang.key in shard.cached(_jobs_with_plans)
        return reservations.without_pods(shard, is_released) if affected else shard

    return snapshot.map_shards(release)


def _without_nodes(snapshot: Snapshot, reserved: Iterable[ReservedNodes]) -> Snapshot:
    names = frozenset[str]().union(*(each.names for each in reserved))

    def close(shard: Shard) -> Shard:
        own = names.intersection(shard.nodes)
        return shard.cached(_excluding, own, RESERVED) if own else shard

    return snapshot.map_shards(close) if names else snapshot


def _excluding(shard: Shard, names: frozenset[str], unfit: Unfit) -> Shard:
    return shard.updated({name: shard.nodes[name].excluded(unfit) for name in names})


def _jobs_with_plans(shard: Shard) -> set[Hashable]:
    return {pod.job for info in shard.nodes.values() for pod in info.pods if pod.reserved}


def _has_servers(shard: Shard) -> bool:
    return any(pod.endless and pod.needs.npus for info in shard.nodes.values() for pod in info.pods)
