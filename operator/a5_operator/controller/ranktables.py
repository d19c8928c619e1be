"""The leader's writes to RankTables. Each carries its epoch, so that an earlier leader's late write fails."""

import asyncio
import logging
import time
from dataclasses import dataclass

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import Phase, RankTableSpec, RankTableStatus
from a5_operator.kube import kinds, parallel
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import ApiError, Client, now
from a5_operator.kube.election import Term
from a5_operator.kube.informer import Informer, Key
from a5_operator.lifecycle import summary
from a5_operator.placement import occupancy
from a5_operator.placement.occupancy import RankTableInfo

_log = logging.getLogger(__name__)
PASSING_FAILURES = (0, 404, 409, 429)
"""A write that fails with one of these statuses is tried again, and is not worth an Event."""
_TAKEOVER_ATTEMPTS = 6
_TAKEOVER_SECONDS = 10
"""How long a new leader waits for an API server that fails or hangs on some RankTable."""


@dataclass(frozen=True)
class RankTableClient:
    client: Client
    informer: Informer[RankTableInfo]
    term: Term

    async def take_over(self) -> None:
        """Puts our epoch on every unfinished RankTable. After that, no plan of an earlier leader can be stored.

        One that cannot be updated is left to its own job, which is not served until an update succeeds.
        """
        deadline = time.monotonic() + _TAKEOVER_SECONDS
        await parallel.run(self._take_over(key, deadline) for key in list(self.informer))

    async def create(self, key: Key, spec: RankTableSpec, owners: list[Json]) -> RankTableInfo:
        return self._cached(await self.client.create(kinds.RANK_TABLE, self._with_epoch(new_body(key, spec, owners))))

    async def update(self, table: RankTableInfo, spec: RankTableSpec, owners: list[Json]) -> RankTableInfo:
        """Writes only if something differs."""
        if spec == table.spec and table.owner_uids == [owner["uid"] for owner in owners] and self._is_ours(table):
            return table
        metadata = table.body["metadata"] | {"ownerReferences": owners}
        return await self._update(table, table.body | {"metadata": metadata, "spec": spec.json_object()})

    async def update_status(self, table: RankTableInfo, status: RankTableStatus) -> RankTableInfo:
        """Writes only if something differs."""
        status = as_stored(table, status)
        if status == table.status:
            return table
        self.term.meet(table.epoch)
        body = table.body | {"status": status.json_object()}
        return self._cached(await self.client.update(kinds.RANK_TABLE, body, "status"))

    async def delete(self, table: RankTableInfo) -> None:
        await self.client.delete(kinds.RANK_TABLE.path(*Key.of(table.body)), table.uid)

    async def _take_over(self, key: Key, deadline: float) -> None:
        backoff = Backoff(0.1, 2)
        for attempts_left in reversed(range(_TAKEOVER_ATTEMPTS)):
            if (table := self.informer.get(key)) is None or self._is_ours(table):
                return None
            try:
                async with asyncio.timeout(_TAKEOVER_SECONDS):
                    await self._update(table, table.body)
                return None
            except (ApiError, TimeoutError) as error:
                failure = error if isinstance(error, ApiError) else ApiError(0, "the update timed out")
            # After a conflict, the watch brings the newer version.
            may_pass = failure.status in (404, 409) or (failure.is_transient and time.monotonic() < deadline)
            if not (attempts_left and may_pass):
                return _log.warning("RankTable %s is not served until it can be updated: %s", key, failure)
            await backoff.wait()

    async def _update(self, table: RankTableInfo, body: Json) -> RankTableInfo:
        self.term.meet(table.epoch)
        return self._cached(await self.client.update(kinds.RANK_TABLE, self._with_epoch(body)))

    def _is_ours(self, table: RankTableInfo) -> bool:
        return table.epoch == self.term.epoch or table.status.phase is Phase.FINISHED

    def _with_epoch(self, body: Json) -> Json:
        annotations = (body["metadata"].get("annotations") or {}) | {keys.EPOCH: str(self.term.epoch)}
        return body | {"metadata": body["metadata"] | {"annotations": annotations}}

    def _cached(self, body: Json) -> RankTableInfo:
        self.informer.put(body)
        return self.informer.get(Key.of(body)) or occupancy.parse_table(body)


def new_body(key: Key, spec: RankTableSpec, owners: list[Json]) -> Json:
    metadata = {"namespace": key.namespace, "name": key.name, "ownerReferences": owners}
    return {"apiVersion": keys.API_VERSION, "kind": "RankTable", "metadata": metadata, "spec": spec.json_object()}


def as_stored(table: RankTableInfo, status: RankTableStatus) -> RankTableStatus:
    """Adds what follows from the rest: each condition's generation and time of transition, and the summary."""
    conditions = meta.with_transition_times(
        status.conditions, table.status.conditions, now(), table.body["metadata"]["generation"]
    )
    derived = {"conditions": conditions, "reason": status.ready and status.ready.reason, "summary": summary.of(status)}
    return status.model_copy(update=derived)
