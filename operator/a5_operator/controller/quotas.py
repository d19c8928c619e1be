"""Keeps each namespace's queue for its ResourceQuotas. `lifecycle.quota_queue` decides, and `jobs` asks for each gang.

A quota's `status.used` rises before a pod exists and falls some time after it is gone, so it cannot say whose pods hold
what. All pods of a namespace are therefore watched, but only while it has both a quota and an unfinished gang.
"""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from a5_operator.api.meta import Json
from a5_operator.api.quota import QuotaDemand
from a5_operator.api.ranktable import Phase
from a5_operator.controller.cache import Cache
from a5_operator.controller.quota_obstacles import Obstacles
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Client, Query
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.workqueue import WorkQueue
from a5_operator.lifecycle import quota_queue, quota_requests
from a5_operator.lifecycle.quota_queue import Answer, Wait
from a5_operator.lifecycle.quota_requests import CountedPod, QuotaRequest
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.workloads import quota
from a5_operator.workloads.gang import Gang
from a5_operator.workloads.quota import HardLimit

_FOLD_SECONDS = 0.1
_TICK_SECONDS = 5
"""Turns and reservations expire, so a namespace that has any is decided again this often. That costs no request."""
_IDLE_SECONDS = 600


class ResourceQuotas:
    """Every replica has these, because the webhook reads them too. One watch serves the whole cluster."""

    def __init__(self) -> None:
        self.informer = Informer(Query(kinds.RESOURCE_QUOTA), _parse_quota, self._on_quota)
        self.on_change: Callable[[str], None] = lambda _namespace: None
        self._limits: dict[str, dict[str, tuple[HardLimit, ...]]] = {}

    async def wait_for_list(self) -> None:
        """Where quotas cannot be read, the informer logs that, and gangs go on as if there were none."""
        with contextlib.suppress(ApiError):
            await self.informer.wait_for_list()

    def limits(self, namespace: str) -> list[HardLimit]:
        return [limit for _, limits in sorted(self._limits.get(namespace, {}).items()) for limit in limits]

    def _on_quota(
        self, old: tuple[Key, tuple[HardLimit, ...]] | None, new: tuple[Key, tuple[HardLimit, ...]] | None
    ) -> None:
        found = new or old
        assert found is not None
        namespace, name = found[0].namespace or "", found[0].name
        self._limits.setdefault(namespace, {})[name] = new[1] if new else ()
        if new is None:
            del self._limits[namespace][name]
        if not self._limits[namespace]:
            del self._limits[namespace]
        self.on_change(namespace)


def _parse_quota(body: Json) -> tuple[Key, tuple[HardLimit, ...]]:
    return Key.of(body), quota.limits_of(body)


@dataclass
class _Namespace:
    pods: Informer[CountedPod]
    watch: asyncio.Task[None]
    holders: dict[str, Counter[CountedPod]]
    requests: dict[str, QuotaRequest]
    answer: Answer = field(default_factory=lambda: Answer({}, {}))
    is_stale: bool = True
    used_at: float = 0


class QuotaQueues:
    """The leader's."""

    def __init__(
        self, client: Client, cache: Cache, quotas: ResourceQuotas, obstacles: Obstacles, reservation_seconds: int
    ) -> None:
        self._client = client
        self._cache = cache
        self._quotas = quotas
        self._obstacles = obstacles
        self._reservation_seconds = reservation_seconds
        self._namespaces: dict[str, _Namespace] = {}
        self._queue = WorkQueue[str]()
        quotas.on_change = self._on_quota

    async def run(self) -> None:
        await self._queue.run(self._review, 1)

    def stop(self) -> None:
        self._quotas.on_change = lambda _namespace: None
        for name in list(self._namespaces):
            self._namespaces.pop(name).watch.cancel()

    async def demand(self, key: Key, gang: Gang, table: RankTableInfo | None) -> QuotaDemand | None:
        """What the gang's RankTable is to store. None in a namespace without a quota."""
        await self._quotas.wait_for_list()
        if gang.info.outcome or not self._quotas.limits(key.namespace or ""):
            return None
        namespace = await self._watched(key.namespace or "")
        holders, known = list(namespace.holders.get(key.name, ())), table.spec.quota if table and table.spec else None
        demand = quota_requests.demand_of(gang, holders, known)
        has_nodes = (table and table.status.plan) or any(holder.runs for holder in holders)
        if demand is None or demand.obstacle or has_nodes:
            return demand
        return demand.model_copy(update={"obstacle": await self._obstacles.of(gang)})

    async def wait_of(self, key: Key) -> Wait | None:
        """Why the gang may not have its pods now, by its RankTable as it is now stored."""
        name, table = key.namespace or "", self._cache.tables.get(key)
        request = table and quota_requests.request_of(table)
        await self._quotas.wait_for_list()
        if not self._quotas.limits(name) or (request is None and name not in self._namespaces):
            return None
        namespace = await self._watched(name)
        self.note_table(key)
        if namespace.is_stale:
            self._decide(name, namespace)
        return namespace.answer.waits.get(key.name)

    def missing_pods(self, key: Key) -> int:
        """How many pods the quota is being kept for, because it is the gang's turn."""
        namespace = self._namespaces.get(key.namespace or "")
        turn = namespace.answer.turns.get(key.name) if namespace else None
        return turn.missing if turn else 0

    def note_table(self, key: Key) -> None:
        """Takes in that the RankTable may have changed or gone."""
        if (namespace := self._namespaces.get(key.namespace or "")) is None:
            return
        table = self._cache.tables.get(key)
        request = quota_requests.request_of(table) if table else None
        if request != (old := namespace.requests.get(key.name)):
            if request is None or old is None or request.table_uid != old.table_uid:
                namespace.answer.turns.pop(key.name, None)
            namespace.requests.pop(key.name, None)
            namespace.requests |= {key.name: request} if request else {}
            self._mark_stale(key.namespace or "")

    async def _watched(self, name: str) -> _Namespace:
        if name not in self._namespaces:
            pods = Informer(Query(kinds.POD, name), quota_requests.parse_pod, functools.partial(self._on_pod, name))
            tables = (table for key, table in self._cache.tables.items() if key.namespace == name)
            requests = {request.key.name: request for request in map(quota_requests.request_of, tables) if request}
            self._namespaces[name] = _Namespace(pods, asyncio.create_task(pods.run(self._client)), {}, requests)
            self._queue.add(name, _IDLE_SECONDS)
        namespace = self._namespaces[name]
        namespace.used_at = time.monotonic()
        await namespace.pods.wait_for_list()
        return namespace

    async def _review(self, name: str) -> None:
        if (namespace := self._namespaces.get(name)) is None:
            return
        is_needed = namespace.requests and self._quotas.limits(name)
        if not is_needed and time.monotonic() - namespace.used_at >= _IDLE_SECONDS:
            self._namespaces.pop(name).watch.cancel()
            return
        if namespace.pods.has_synced.is_set():
            self._decide(name, namespace)
        self._queue.add(name, _TICK_SECONDS if any(namespace.answer) else _IDLE_SECONDS)

    def _decide(self, name: str, namespace: _Namespace) -> None:
        old, limits = namespace.answer, self._quotas.limits(name)
        requests = namespace.requests.values() if limits else ()
        new = quota_queue.decide(
            limits, requests, namespace.holders, old.turns, int(time.time()), self._reservation_seconds
        )
        namespace.answer, namespace.is_stale = new, False
        for table in old.waits.keys() | new.waits.keys():
            if old.waits.get(table) != new.waits.get(table):
                self._cache.enqueue(Key(name, table))

    def _mark_stale(self, name: str) -> None:
        if name in self._namespaces:
            self._namespaces[name].is_stale = True
            self._queue.add(name, _FOLD_SECONDS)

    def _on_pod(self, name: str, old: CountedPod | None, new: CountedPod | None) -> None:
        namespace = self._namespaces[name]
        for holder, change in ((old, -1), (new, 1)):
            if holder is not None:
                alike = namespace.holders.setdefault(holder.table, Counter())
                alike[holder] += change
                if not alike[holder]:
                    del alike[holder]
                if not alike:
                    del namespace.holders[holder.table]
                if holder.table in namespace.requests:
                    self._cache.enqueue(Key(name, holder.table))
        self._mark_stale(name)

    def _on_quota(self, name: str) -> None:
        self._mark_stale(name)
        for key, table in self._cache.tables.items():
            if key.namespace == name and table.status.phase is not Phase.FINISHED:
                self._cache.enqueue(key)
