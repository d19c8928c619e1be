"""Finds nodes for the jobs in the queue. One task makes all plans, so that no two can claim the same NPUs."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

from a5_operator.controller import metrics, neighbours
from a5_operator.controller.cache import Cache
from a5_operator.controller.nodes import NodeCache
from a5_operator.controller.preemption import Preemption
from a5_operator.controller.resource_claims import ResourceClaims
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import ApiError, Client
from a5_operator.kube.informer import Key
from a5_operator.lifecycle.state import SchedulingResult
from a5_operator.placement import occupancy, preemption, queue
from a5_operator.placement.capacity import IdleCluster
from a5_operator.placement.occupancy import Reservation
from a5_operator.placement.preemption import Outcome
from a5_operator.placement.queue import PendingGang, QueueKey
from a5_operator.placement.request import Plan, Refusal
from a5_operator.placement.snapshot import Snapshot

_log = logging.getLogger(__name__)
_PAUSE_SECONDS = 0.05
_LISTS_BY_NODE = 3
"""If so many plans in a row meet nodes that unlabelled pods have filled, one list of all those pods is cheaper."""
_EXACT_REFUSALS = 10
"""So many jobs at the head of the queue hear of every change in why they wait. Others hear when their best fit does."""


@dataclass
class _Entry:
    table_uid: str
    pending: PendingGang
    since: float
    answer: Plan | Refusal | None = None


class Scheduler:
    """A plan counts from the moment it is made. The job leaves the queue once its RankTable has stored the plan."""

    def __init__(
        self,
        client: Client,
        cache: Cache,
        claims: ResourceClaims,
        spares: int,
        reservation_seconds: int,
        preemption: Preemption,
    ) -> None:
        self._cache = cache
        self._spares = spares
        self._reservation_seconds = reservation_seconds
        self._expiry: int | None = None
        """The Unix time at which the first reservation of the last round expires."""
        self._preemption, preemption.on_change = preemption, self._plan_again
        self._changed = asyncio.Event()
        self._nodes = NodeCache(client, cache, claims, self._changed.set)
        self._queue: dict[Key, _Entry] = {}
        self._refused_on: Snapshot | None = None
        """The snapshot on which no job of the present queue fits. They all sleep until there is another."""

    def result(self, key: Key, table_uid: str) -> SchedulingResult | None:
        entry = self._queue.get(key)
        if entry is None or entry.answer is None or entry.table_uid != table_uid:
            return None
        return SchedulingResult(entry.pending, entry.answer)

    def add(self, key: Key, table_uid: str, pending: PendingGang) -> None:
        entry = self._queue.get(key)
        if entry is None or (entry.table_uid, entry.pending) != (table_uid, pending):
            stays = entry is not None and entry.table_uid == table_uid and not isinstance(entry.answer, Plan)
            self._queue[key] = _Entry(table_uid, pending, entry.since if entry and stays else time.monotonic())
            self._on_queue_change(key)

    def remove(self, key: Key) -> None:
        if self._queue.pop(key, None) is not None:
            self._on_queue_change(key)

    async def run(self) -> None:
        backoff = Backoff(0.2, 10)
        while True:
            self._changed.clear()
            started = time.monotonic()
            try:
                await self._schedule(started)
                backoff.reset()
            except Exception as error:  # Running jobs still need the operator.
                _log.warning("Planning failed: %s", error, exc_info=not isinstance(error, ApiError))
                await backoff.wait()
                continue
            # On a busy cluster there is always a change. Planning gets half of the time at most.
            await asyncio.sleep(max(_PAUSE_SECONDS, time.monotonic() - started))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._seconds_to_sleep()):
                    await self._changed.wait()

    def _on_queue_change(self, key: Key) -> None:
        self._nodes.assume(key, None)
        self._plan_again()

    def _plan_again(self) -> None:
        self._refused_on = None
        self._changed.set()

    def _seconds_to_sleep(self) -> float | None:
        """Only unlabelled pods and reservations that expire can free a node without an event."""
        waits = (self._nodes.seconds_to_expiry(), self._expiry and self._expiry - time.time())
        return min((wait for wait in waits if wait is not None), default=None) if self._queue else None

    async def _schedule(self, started: float) -> None:
        self._nodes.expire_unlabelled_pods()
        if self._expiry and self._expiry <= time.time():
            self._expiry = self._refused_on = None
        waiting = {key: entry for key, entry in self._queue.items() if not isinstance(entry.answer, Plan)}
        await self._nodes.neighbours.update(neighbours.queries(entry.pending.request for entry in waiting.values()))
        if not waiting or self._nodes.snapshot() is self._refused_on:
            return
        self._refused_on = self._nodes.snapshot()  # A change of the queue meanwhile takes this back.
        try:
            outcome = await self._plan_despite_errors([entry.pending for entry in waiting.values()], started)
        except BaseException:
            self._refused_on = None
            raise
        self._expiry = queue.next_expiry(outcome.answers)
        unchanged = (entry.pending for key, entry in waiting.items() if self._queue.get(key) is entry)
        self._preemption.accept(unchanged, outcome)
        for position, (key, entry) in enumerate(sorted(waiting.items(), key=lambda item: item[1].pending.key)):
            if self._queue.get(key) is entry and (answer := outcome.answers.get(entry.pending.key)):
                self._answer(key, entry, answer, position)

    async def _plan_despite_errors(self, pending: list[PendingGang], started: float) -> Outcome:
        """A gang on which the planner fails is refused, and holds up no other."""
        failed: set[QueueKey] = set()
        while True:
            try:
                outcome = await self._plan([gang for gang in pending if gang.key not in failed], started)
            except queue.PlanningError as error:
                _log.exception("%s", error)
                failed.add(error.key)
                continue
            for gang in pending:
                if gang.key in failed:
                    outcome.answers[gang.key] = Refusal(gang.request, 0, 0, {}, has_failed=True)
            return outcome

    async def _plan(self, pending: list[PendingGang], started: float) -> Outcome:
        """Plans, lists the unlabelled pods on the chosen nodes, and plans again if those leave too little there."""
        for attempt in itertools.count():
            snapshot, facts = self._nodes.snapshot(), self._preemption.facts(pending)
            with metrics.PLAN.time():
                answers = await asyncio.to_thread(_answers, snapshot, pending, self._spares, self._reservation_seconds)
            outcome = Outcome(dict(answers))
            if facts:
                with metrics.PREEMPTION.time():
                    outcome = await asyncio.to_thread(preemption.amend, snapshot, pending, answers, facts, self._spares)
            answers = outcome.answers
            planned = outcome.nodes_to_clear | {
                assigned.node
                for answer in answers.values()
                if isinstance(answer, Plan)
                for assigned in answer.assignments
            }
            placed = (gang.request for gang in pending if outcome.takes_nodes(gang.key))
            has_news = await self._nodes.neighbours.update(neighbours.queries(placed), since=started)
            if unseen := self._nodes.not_listed_since(planned, started):
                await self._nodes.list_unlabelled_pods(unseen if attempt < _LISTS_BY_NODE else None)
            elif not has_news:
                break
            if outcome.nodes_to_clear and self._nodes.snapshot() is not snapshot:
                continue  # Victims are chosen only with those pods in view.
            if await asyncio.to_thread(queue.still_fit, self._nodes.snapshot(), pending, answers):
                break
        return outcome

    def _answer(self, key: Key, entry: _Entry, answer: Plan | Refusal, position: int) -> None:
        if isinstance(answer, Plan):
            plan = occupancy.to_store(entry.pending, answer, int(time.time()))
            self._nodes.assume(key, Reservation.of(plan, key.namespace or "", key.name, entry.table_uid))
            metrics.QUEUE_TIME.observe(time.monotonic() - entry.since)
        elif isinstance(entry.answer, Refusal):
            is_news = answer != entry.answer if position < _EXACT_REFUSALS else _gist(answer) != _gist(entry.answer)
            if not is_news:
                return
        entry.answer = answer
        self._cache.enqueue(key)


def _answers(
    snapshot: Snapshot, pending: list[PendingGang], spares: int, reservation_seconds: int
) -> Mapping[QueueKey, Plan | Refusal]:
    answers = queue.schedule(snapshot, pending, spares, int(time.time()), reservation_seconds)
    idle = IdleCluster(snapshot, spares)
    for key, answer in answers.items():
        with queue.planning_of(key):
            answers[key] = idle.explained(answer)
    return answers


def _gist(refusal: Refusal) -> object:
    return refusal.best_fit, refusal.on_idle_cluster is None, refusal.reserved, refusal.has_failed
