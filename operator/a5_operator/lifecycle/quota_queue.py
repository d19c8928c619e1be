"""Decides which of a namespace's gangs may have their pods, so that its ResourceQuotas never hold parts of several.

A gated pod counts against a quota, so the quota is handed out anew each time, as if no gated pod existed. Gangs that
have started come first, those that cannot start come last, and the others go by priority and age. One that does not fit
reserves what it needs for as long as it would reserve nodes behind the same jobs.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from a5_operator.api.reasons import Reason
from a5_operator.errors import counted, listed
from a5_operator.lifecycle.quota_requests import CountedPod, QuotaRequest
from a5_operator.placement import reservations
from a5_operator.placement.queue import QueueKey
from a5_operator.workloads import quota
from a5_operator.workloads.quota import HardLimit, Usage

REASONS = (Reason.WAITING_FOR_QUOTA, Reason.EXCEEDS_QUOTA)
TURN_SECONDS = 120
"""A gang's quota is kept this long for its next pod. A Job's controller tries at least once a minute."""
_RESTART_SECONDS = 660
"""A Job waits for up to ten minutes before it replaces a pod that has failed."""
_SLOW_TURN_SECONDS = 1020
"""Other controllers back off for up to 1,000 s, and neither mpi-operator nor Volcano can be woken."""
_VOLCANO = "batch.volcano.sh/v1alpha1"
_SLOW_VERSIONS = ("kubeflow.org/v2beta1", _VOLCANO)
_NODES_SECONDS = 1800
"""A whole gang keeps its quota this long while it finds no nodes."""
_LAST_SECONDS = 300
"""A gang that has not used its turn goes last for this long."""
_STUCK_SECONDS = 1800
"""It does so for this long if its pods showed that it cannot start, since each new try holds up the others."""
_REPLAN_SECONDS = 10
"""A job that restarts may be refused for a moment, while the nodes still list its old pods."""

Amounts = Counter[HardLimit]


class Wait(NamedTuple):
    reason: Reason
    message: str


class Turn(NamedTuple):
    """A gang that may have its pods, and does not run yet."""

    since: int
    """The Unix time of its last progress."""
    missing: int
    last_until: int = 0


class Answer(NamedTuple):
    """By the name of the RankTable. A gang that runs with all its pods is in neither."""

    waits: dict[str, Wait]
    turns: dict[str, Turn]


@dataclass
class _Gang:
    request: QuotaRequest
    runs: bool
    missing: int
    is_draining: bool
    """Its own pods are terminating."""
    movable: Amounts
    """What its gated pods hold, if they can be removed."""
    kept: Amounts
    """What its other pods hold."""
    need: Amounts
    """What it must get besides that."""

    @property
    def name(self) -> str:
        return self.request.key.name


class _Start(NamedTuple):
    """When pods that will end began to hold their quota."""

    at: int
    takes_turns: bool = True


@dataclass
class _Balance:
    free: Amounts
    """It is negative where more is reserved than there is."""
    ever: Amounts
    """What would be free once all pods that end had ended."""
    users: dict[str, Amounts] = field(default_factory=dict)
    """By RankTable, and under the empty name for all other pods."""
    wanted: set[HardLimit] = field(default_factory=set)
    """The limits of which an earlier gang still needs some."""
    queued: set[HardLimit] = field(default_factory=set)
    """The limits for which an earlier gang waits."""
    ending: dict[HardLimit, Counter[_Start]] = field(default_factory=lambda: defaultdict(Counter))

    def take(self, name: str, amounts: Amounts, start: _Start | None) -> None:
        """`start` is None for pods that never end."""
        self.free.subtract(amounts)
        self.users.setdefault(name, Counter()).update(amounts)
        if start is None:
            return self.ever.subtract(amounts)
        for limit, amount in amounts.items():
            self.ending[limit][start] += amount

    def may_reserve(self, gang: _Gang, now: int, seconds: int) -> bool:
        """Whether the gang would fit without the pods that it still waits for."""
        since = gang.request.since
        # A later start is awaited for longer, so one search serves all of them.
        oldest = bisect.bisect_right(range(now), now, key=lambda at: reservations.awaited_until(at, since, seconds))

        def overdue(limit: HardLimit) -> int:
            # No reservation holds back pods that take no turn, so new ones must not prolong it.
            starts = self.ending[limit].items()
            return sum(
                amount for (at, takes_turns), amount in starts if (at if takes_turns else min(at, since)) < oldest
            )

        return seconds > 0 and all(amount <= self.ever[limit] - overdue(limit) for limit, amount in gang.need.items())


def decide(
    limits: Sequence[HardLimit],
    requests: Iterable[QuotaRequest],
    holders: Mapping[str, Mapping[CountedPod, int]],
    turns: Mapping[str, Turn],
    now: int,
    reservation_seconds: int = reservations.DEFAULT_SECONDS,
) -> Answer:
    """`holders` counts all pods of the namespace, by their `table`. `turns` are those of the last answer."""
    hard = {limit: limit.hard for limit in limits}
    balance, by_name = _Balance(Counter(hard), Counter(hard)), {request.key.name: request for request in requests}
    gangs = [_gang(limits, request, holders.get(name, {}), now) for name, request in by_name.items()]
    running = {gang.name for gang in gangs if gang.runs}
    for name, found in holders.items():
        for holder, count in found.items():
            if name in running or name not in by_name or not _is_movable(holder):
                start = _start(holder, by_name.get(name), name in running)
                balance.take(name, _held(limits, holder, count, now), start)

    # A gang with an obstacle uses up no turn, so it has its place back as soon as the obstacle is gone.
    turns = {name: turn for name, turn in turns.items() if name in by_name and not by_name[name].obstacle}
    last = {name: turn for name, turn in turns.items() if now < turn.last_until}
    answer = Answer({}, {})
    for gang in _in_order(gangs, last, now):
        if gang.runs and not gang.missing:
            continue
        request = gang.request
        # A gang that has all its pods gives them up only for another gang's sake. Its pods may still lack their claims.
        contested = (
            limit
            for limit in gang.need
            if gang.missing or limit in balance.wanted or limit.resource == quota.CLAIMED_NPUS
        )
        if short := [limit for limit in contested if gang.need[limit] > balance.free[limit]]:
            could_fit = not request.obstacle and all(gang.need[limit] <= balance.ever[limit] for limit in gang.need)
            reserves = could_fit and balance.may_reserve(gang, now, reservation_seconds)
            answer.waits[gang.name] = _with_warning(_wait(gang, short, balance, reserves), request)
            balance.queued.update(gang.need if could_fit else ())
            if reserves:
                balance.free.subtract(gang.need)
                balance.wanted.update(gang.need)
        else:
            turn = answer.turns[gang.name] = _timed(gang, turns.get(gang.name), now)
            balance.take(gang.name, gang.need, None if request.endless else _Start(request.planned_at or turn.since))
            balance.wanted.update(gang.need if gang.missing else ())
        if gang.name in last:
            answer.turns[gang.name] = last[gang.name]._replace(missing=gang.missing)
    return answer


def _in_order(gangs: list[_Gang], last: Container[str], now: int) -> list[_Gang]:
    # A job that has started only lends its quota, so it lets no server go first.
    is_lent = any(gang.request.started and gang.name in last for gang in gangs)

    def position(gang: _Gang) -> tuple[bool | int | QueueKey, ...]:
        request = gang.request
        has_started = gang.runs or request.started
        goes_last = gang.name in last or (is_lent and request.endless and not has_started)
        # A job that has stopped gives way to a higher priority, as it does with its nodes.
        has_stopped = request.no_nodes_since is not None and now - request.no_nodes_since >= _REPLAN_SECONDS
        goes_on = gang.runs or (request.started and not has_stopped)
        standing = bool(request.obstacle), goes_last, not gang.runs, not goes_on
        return *standing, request.key.minus_priority, not has_started, request.key

    return sorted(gangs, key=position)


def _gang(limits: Sequence[HardLimit], request: QuotaRequest, holders: Mapping[CountedPod, int], now: int) -> _Gang:
    live = {holder: count for holder, count in holders.items() if holder.is_live}
    # Once a pod has succeeded, no other is replaced.
    is_ending = any(
        holder.ended == "Succeeded" and holder.gone_at is None and holder.table_uid == request.table_uid
        for holder in holders
    )
    runs = is_ending or any(not holder.gated for holder in live)
    missing = 0 if is_ending else max(sum(count for _, count in request.pods) - sum(live.values()), 0)
    movable, kept, leaving = Amounts(), Amounts(), Amounts()
    for holder, count in holders.items():
        if holder.is_live:
            (movable if _is_movable(holder) and not runs else kept).update(_charges(limits, holder.usage, count))
        elif holder.gone_at is not None:
            leaving += _held(limits, holder, count, now)
    whole = sum((_charges(limits, usage, count) for usage, count in request.pods), Amounts())
    is_draining = any((holder.gone_at or 0) > now for holder in holders)
    # Its terminating pods leave their quota to those that replace them.
    return _Gang(request, runs, missing, is_draining, movable, kept, whole - kept - leaving if missing else movable)


def _is_movable(holder: CountedPod) -> bool:
    return holder.is_live and holder.gated and holder.removable


def _start(holder: CountedPod, request: QuotaRequest | None, runs: bool) -> _Start | None:
    """None for a pod that never ends."""
    if holder.gone_at is not None:
        return _Start(holder.gone_at)
    if holder.ended or (holder.gated and not runs):
        return None
    if request is None:
        return None if holder.always_restarts else _Start(holder.created, takes_turns=False)
    return None if request.endless else _Start(request.planned_at or holder.created)


def _held(limits: Sequence[HardLimit], holder: CountedPod, count: int, now: int) -> Amounts:
    if holder.gone_at == 0:
        return Counter()
    has_ended = holder.ended or (holder.gone_at is not None and now >= holder.gone_at)
    return _charges(limits, holder.usage.once_ended if has_ended else holder.usage, count)


def _charges(limits: Sequence[HardLimit], usage: Usage, count: int) -> Amounts:
    return Counter({limit: each * count for limit in limits if (each := quota.charge(limit, usage))})


def _timed(gang: _Gang, old: Turn | None, now: int) -> Turn:
    if (
        old is None
        or old.last_until
        or gang.is_draining
        or gang.missing < old.missing
        or gang.missing > old.missing == 0
    ):
        return Turn(now, gang.missing)
    pause = _LAST_SECONDS
    if gang.request.is_stuck and not gang.runs:
        seconds, pause = TURN_SECONDS, _STUCK_SECONDS
    elif not gang.missing:
        seconds = _NODES_SECONDS
    elif gang.request.ref.api_version in _SLOW_VERSIONS:
        seconds = _SLOW_TURN_SECONDS
    else:
        seconds = _RESTART_SECONDS if gang.request.started else TURN_SECONDS
    return old._replace(last_until=now + pause) if now - old.since >= seconds else old


def _wait(gang: _Gang, short: list[HardLimit], balance: _Balance, reserves: bool) -> Wait:
    whole, pods = gang.need + gang.kept, counted(sum(count for _, count in gang.request.pods), "pod")
    if limit := next((limit for limit in short if whole[limit] > limit.hard), None):
        return Wait(
            Reason.EXCEEDS_QUOTA,
            f"The gang of {pods} needs {limit.text(whole[limit])} of {limit.resource}, and ResourceQuota {limit.quota} "
            f"allows {limit.text(limit.hard)} in all. Raise the quota, or make the gang smaller.",
        )
    never = [limit for limit in short if gang.need[limit] > balance.ever[limit]]
    limit = (never or short)[0]
    text = (
        f"The gang of {pods} needs {limit.text(gang.need[limit])}{' more' if gang.kept[limit] else ''} of "
        f"{limit.resource}, and ResourceQuota {limit.quota} has {limit.text(max(balance.free[limit], 0))} of "
        f"{limit.text(limit.hard)} free for it."
    )
    if obstacle := gang.request.obstacle:
        return Wait(Reason.WAITING_FOR_QUOTA, f"The gang cannot start, so other gangs go first. {obstacle} {text}")
    # These words stay the same while the queue moves, so a long queue costs no writes.
    if not never and limit in balance.queued:
        return Wait(Reason.WAITING_FOR_QUOTA, f"{text} Earlier gangs wait for it too. Wait, or raise the quota.")
    users = sorted(((used[limit], name) for name, used in balance.users.items() if name != gang.name), reverse=True)
    named = [f"{name or 'other pods'} ({limit.text(amount)})" for amount, name in users if amount]
    text += f" It is taken by {listed(named, 3)}." if named else ""
    if not never:
        place = (
            "This gang is next" if reserves else "This gang is next, but reserves nothing, so smaller ones may go first"
        )
        return Wait(Reason.WAITING_FOR_QUOTA, f"{text} {place}. Wait, or raise the quota.")
    lasting = limit.text(limit.hard - balance.ever[limit])
    cause = f"Pods that do not end by themselves hold {lasting}, so smaller gangs may go first. Remove some"
    if limit.resource == quota.OBJECT_COUNT:
        cause = f"{limit.resource} also counts pods that have ended. Delete finished jobs"
    return Wait(Reason.WAITING_FOR_QUOTA, f"{text} {cause}, or raise the quota.")


def _with_warning(wait: Wait, request: QuotaRequest) -> Wait:
    warning = "Volcano terminates a Job whose pods are refused for long, unless it runs with --max-requeue-num=-1."
    return wait._replace(message=f"{wait.message} {warning}") if request.ref.api_version == _VOLCANO else wait
