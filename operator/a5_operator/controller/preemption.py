"""Gathers what `placement.preemption` needs, and passes its choices to the jobs, whose own runs carry them out.

What it remembers is rebuilt from the RankTables and from each job's next run.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from a5_operator.api.preemption import MAX_VICTIMS, Holding, Preempting, Victim
from a5_operator.controller import metrics
from a5_operator.controller.cache import Cache
from a5_operator.controller.jobs import Job
from a5_operator.controller.ranktables import RankTableClient
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from a5_operator.kube.informer import Informer, Key
from a5_operator.lifecycle import preemption as lifecycle
from a5_operator.lifecycle.standing import Order, Outlook, PreemptionState, Standing
from a5_operator.lifecycle.terminating import STUCK_SECONDS
from a5_operator.placement import budgets
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.placement.preemption import Facts, Holder, Nomination, Obstacle, Outcome
from a5_operator.placement.queue import PendingGang, QueueKey
from a5_operator.placement.request import Refusal
from a5_operator.workloads import kueue
from a5_operator.workloads.pods import Pod

_WARM_UP_SECONDS = 30
"""A new leader waits up to this long to hear from every job with a plan, or it would choose among the first few."""
_OBEY_SECONDS = 60
_PAUSE_SECONDS = 60
_MAX_PAUSE_SECONDS = 1800


class _Stored(NamedTuple):
    """An entry in a preemptor's status."""

    victim: Victim
    since: float


class _Pause(NamedTuple):
    seconds: int
    until: float


class Preemption:
    def __init__(self, cache: Cache, tables: RankTableClient, enabled: bool) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Asks for another round, although neither the nodes nor the queue have changed."""
        self._cache, self._tables, self._enabled = cache, tables, enabled
        self._budgets = Informer(Query(kinds.DISRUPTION_BUDGET), budgets.parse, lambda _old, _new: self._on_budget())
        self.informers: list[Informer[Any]] = [self._budgets] if enabled else []
        self._keys: dict[str, Key] = {}
        self._stored: dict[str, dict[Key, _Stored]] = defaultdict(dict)
        """By the UID of the victim's RankTable, and then by preemptor."""
        self._standings: dict[Key, Standing] = {}
        self._priorities = Counter[int]()
        self._outlooks: dict[Key, Outlook] = {}
        self._explained: frozenset[QueueKey] = frozenset()
        self._nominations: Mapping[QueueKey, Nomination] = {}
        self._unheard: set[Key] = set()
        self._warm_at: float | None = None
        self._unresponsive: set[str] = set()
        self._pauses: dict[Key, _Pause] = {}
        self._going_since: dict[str, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    # What the jobs' runs call

    def state_of(self, job: Job) -> PreemptionState:
        labels = [job.workload["metadata"].get("labels") or {}, *(pod.labels for pod in job.pods[:1])]
        is_kueues = any(map(kueue.manages, labels))
        return PreemptionState(self._orders(job.key, job.table), self._outlooks.get(job.key, Outlook()), is_kueues)

    def report(self, key: Key, standing: Standing | None, is_pending: bool = False) -> None:
        if not is_pending:
            self._outlooks.pop(key, None)
        if standing is None or standing.holding is Holding.RUNNING:
            self._pauses.pop(key, None)
        old, was_last = self._standings.pop(key, None), self._unheard == {key}
        self._unheard.discard(key)
        if standing:
            self._standings[key] = standing
        if old != standing:
            self._priorities += Counter([standing.priority] if standing else [])
            self._priorities -= Counter([old.priority] if old else [])
        if (old != standing or was_last) and self._has_work():
            self.on_change()

    async def without_workload(self, key: Key) -> None:
        """A group keeps its plan for a while after its pods have gone, and has no run that could give it up."""
        table, pods = self._cache.tables.get(key), self._cache.pods_of(key)
        if table is None or table.reservation is None or any(not pod.finished and not pod.deadline for pod in pods):
            return self.report(key, None)
        status = lifecycle.without_pods(table.status, self._orders(key, table), int(time.time()))
        if status is not table.status:
            await self._tables.update_status(table, status)
            metrics.PREEMPTIONS.inc(status.preemptions - table.status.preemptions)
        self.report(key, Standing(status.plan.priority, Holding.RESERVED) if status.plan else None)

    def on_table(self, old: RankTableInfo | None, new: RankTableInfo | None) -> None:
        table = new or old
        assert table is not None
        key = Key.of(table.body)
        was, now = (each.status.preempting if each else None for each in (old, new))
        if old:
            del self._keys[old.uid]
            self._unresponsive.discard(old.uid)
        if new:
            self._keys[new.uid] = key
        if new and not old and self._warm_at is None:
            self._unheard.update([key] if new.reservation else [])
            self._outlooks |= {key: Outlook(now.victims, now)} if now else {}
            # The NPUNodes may still list a victim's pods that ended before this leader began.
            self._cache.departed |= dict.fromkeys(new.status.pod_uids if new.status.preempted else (), int(time.time()))
        if was == now:
            return
        before, after = (set(each.victims if each else ()) for each in (was, now))
        for victim in before - after:
            self._stored[victim.uid].pop(key, None)
            if not self._stored[victim.uid]:
                del self._stored[victim.uid]
        for victim in after - before:
            self._stored[victim.uid][key] = _Stored(victim, time.time())
            if victim.uid in self._keys:
                self._cache.enqueue(self._keys[victim.uid])
        self.on_change()

    # What the scheduler calls

    def facts(self, pending: list[PendingGang]) -> Facts | None:
        """Call it when the snapshot is taken, or a victim could be missing from both. None if there is no work."""
        self._warm_at = self._warm_at or time.time() + _WARM_UP_SECONDS
        return self._facts(pending) if self._has_work() else None

    def accept(self, gangs: Iterable[PendingGang], outcome: Outcome) -> None:
        """Takes the outcome of a round for the gangs that are still in the queue."""
        if outcome.postponed or outcome.unexplained - self._explained:
            self.on_change()
        self._explained = (self._explained & outcome.unexplained) | outcome.explained
        self._nominations = outcome.nominations
        if not (self._outlooks or outcome.nominations or outcome.obstacles):
            return
        for gang in gangs:
            key = _key_of(gang.key)
            old = self._outlooks.get(key, Outlook())
            if gang.key in outcome.postponed:
                continue
            new = Outlook(obstacle=old.obstacle if gang.key in outcome.unexplained else outcome.obstacles.get(gang.key))
            if nomination := outcome.nominations.get(gang.key):
                new = self._outlook(gang.key, old, nomination.victims)
            elif isinstance(outcome.answers.get(gang.key), Refusal):
                self._pause_if_in_vain(key, old)
            self._outlooks.pop(key, None)
            self._outlooks |= {key: new} if new != Outlook() else {}
            if new != old:
                self._cache.enqueue(key)

    def _has_work(self) -> bool:
        return len(self._priorities) > 1 or bool(self._outlooks or self._nominations)

    def _on_budget(self) -> None:
        if any(outlook.obstacle is Obstacle.BUDGET for outlook in self._outlooks.values()):
            self.on_change()

    def _orders(self, key: Key, table: RankTableInfo) -> tuple[Order, ...]:
        orders = []
        for other, (victim, _) in self._stored.get(table.uid, {}).items():
            preemptor = self._cache.tables[other]
            if preemptor.status.preempting and victim.preemptions == table.status.preemptions:
                name = other.name if other.namespace == key.namespace else None
                orders.append(Order(preemptor.uid, name, preemptor.status.preempting.priority, self._permitted(victim)))
        return tuple(orders)

    def _permitted(self, victim: Victim) -> Holding:
        """Preemption may have been turned off since the victim was chosen."""
        return Holding.STOPPED if victim.holding is Holding.RUNNING and not self._enabled else victim.holding

    def _table_of(self, uid: str | None) -> RankTableInfo | None:
        return self._cache.tables.get(self._keys[uid]) if uid in self._keys else None

    def _awaited(self, victim: Victim) -> QueueKey | None:
        """The victim's key, if it has yet to give way and can be expected to."""
        table = self._table_of(victim.uid)
        if not (table and table.reservation) or table.status.preemptions != victim.preemptions:
            return None
        standing = self._standings.get(key := self._keys[victim.uid])
        obeys = standing.gives_way(self._permitted(victim)) if standing else key in self._unheard
        return table.reservation.queue_key if obeys and victim.uid not in self._unresponsive else None

    def _facts(self, pending: list[PendingGang]) -> Facts:
        now, times = time.time(), [self._warm_at or 0] if self._unheard else []
        for uid, entries in self._stored.items():
            for victim, since in entries.values():
                if self._awaited(victim):
                    times.append(since + _OBEY_SECONDS)
                    self._unresponsive.update([uid] if now >= since + _OBEY_SECONDS else [])
        preemptors, barred = {}, {}
        for gang in pending:
            key = _key_of(gang.key)
            if victims := self._outlooks.get(key, Outlook()).victims:
                preemptors[gang.key] = frozenset(filter(None, map(self._awaited, victims)))
            if key in self._standings and (obstacle := self._standings[key].barred):
                barred[gang.key] = obstacle
            elif key in self._pauses and now < self._pauses[key].until:
                barred[gang.key] = Obstacle.PAUSED
                times.append(self._pauses[key].until)

        tables = self._cache.tables.values()
        leaving = frozenset(each.reservation.queue_key for each in tables if each.reservation and each.status.preempted)
        stuck = {pod.node for table in tables for pod in table.status.stuck_pods}
        going = self._going(now)
        stuck |= {pod.node for pod, overdue_at in going if pod.node and now >= overdue_at}
        self._wake_at([*times, *(overdue_at for _, overdue_at in going)], now)

        by_namespace: dict[str, list[budgets.Budget]] = defaultdict(list)
        for budget in self._budgets.values():
            by_namespace[budget.namespace].append(budget)
        allowed = Counter({budget.id: budget.allowed for budget in self._budgets.values()})
        # A budget's status may not show these yet. To count one twice only delays a preemption until it has gone.
        allowed.subtract(budgets.charges(by_namespace, (pod for pod, overdue_at in going if now < overdue_at)))
        is_warm = not self._unheard or now >= (self._warm_at or 0)
        holders = self._holders(by_namespace) if is_warm else {}
        return Facts(
            self._enabled,
            holders,
            preemptors,
            leaving,
            frozenset(stuck),
            barred,
            allowed,
            self._explained,
            self._nominations,
        )

    def _holders(self, by_namespace: Mapping[str, list[budgets.Budget]]) -> dict[QueueKey, Holder]:
        holders = {}
        for key, standing in self._standings.items():
            table = self._cache.tables.get(key)
            if not (standing.holding and table and table.reservation) or table.status.preempted:
                continue
            if table.uid not in self._unresponsive:
                is_counted = standing.holding is Holding.RUNNING and key.namespace in by_namespace
                pods = [pod for pod in self._cache.pods_of(key) if not pod.deleting] if is_counted else []
                charges = budgets.charges(by_namespace, pods) if pods else {}
                holders[table.reservation.queue_key] = Holder(standing.holding, standing.protected, charges)
        return holders

    def _going(self, now: float) -> list[tuple[Pod, float]]:
        """Returns the pods that the snapshot shows as leaving, each with the time at which it is overdue."""
        found, since = list[tuple[Pod, float]](), {}
        staying = {each.uid for each in self._cache.tables.values() if each.reservation and not each.status.preempted}
        for pod in self._cache.pods.values():
            if not pod.node or pod.finished or not (pod.deleting or (pod.pin and pod.table_uid not in staying)):
                continue
            table = self._table_of(pod.table_uid)
            if pod.deadline is not None:
                found.append((pod, pod.deadline + STUCK_SECONDS))
            elif pod.deleting or (table and table.status.preempted):
                since[pod.uid] = self._going_since.get(pod.uid, now)
                saving = table.spec.checkpoint_seconds if table and table.spec and table.spec.checkpoint_signal else 0
                found.append((pod, since[pod.uid] + saving + STUCK_SECONDS))
            else:
                found.append((pod, now))  # It has no plan, and nothing says that it will end.
        self._going_since = since
        return found

    def _wake_at(self, times: Iterable[float], now: float) -> None:
        if self._timer:
            self._timer.cancel()
        due = min((each for each in times if each > now), default=None)
        self._timer = None if due is None else asyncio.get_running_loop().call_later(due - now, self.on_change)

    def _outlook(self, preemptor: QueueKey, old: Outlook, added: Mapping[QueueKey, tuple[int, Holding]]) -> Outlook:
        new = [victim for key in sorted(added) if (victim := self._victim(preemptor, key, *added[key]))]
        victims = (*filter(self._awaited, old.victims), *new) if new else old.victims
        if not victims:
            return Outlook()
        to_list = victims if len(victims) <= MAX_VICTIMS else tuple(filter(self._awaited, victims)) or victims
        return Outlook(victims, Preempting(priority=-preemptor.minus_priority, victims=to_list[:MAX_VICTIMS]))

    def _victim(self, preemptor: QueueKey, key: QueueKey, npus: int, holding: Holding) -> Victim | None:
        """None if the job has changed during the round. That change has asked for another."""
        table, standing = self._cache.tables.get(_key_of(key)), self._standings.get(_key_of(key))
        if table is None or standing is None or standing.holding is None:
            return None
        name = key.name if key.namespace == preemptor.namespace else None
        return Victim(uid=table.uid, name=name, npus=npus, holding=holding, preemptions=table.status.preemptions)

    def _pause_if_in_vain(self, key: Key, old: Outlook) -> None:
        """Unlabelled pods can take freed nodes again and again, and each time would cost running jobs their work."""
        if any(victim.holding is Holding.RUNNING and not self._awaited(victim) for victim in old.victims):
            seconds = min(2 * self._pauses[key].seconds, _MAX_PAUSE_SECONDS) if key in self._pauses else _PAUSE_SECONDS
            self._pauses[key] = _Pause(seconds, time.time() + seconds)
            self.on_change()


def _key_of(key: QueueKey) -> Key:
    return Key(key.namespace, key.name)
