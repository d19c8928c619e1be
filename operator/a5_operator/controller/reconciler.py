"""Brings one job a step further. Every step is safe to repeat, so the process may die between any two."""

import asyncio
import dataclasses
import logging
import time
from dataclasses import dataclass, field

from a5_operator.api import keys, meta, ranktable
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import Phase, RankTableSpec, RankTableStatus, Workload
from a5_operator.api.reasons import Reason
from a5_operator.api.settings import ScaleOut
from a5_operator.controller import chunks, decision, parallel
from a5_operator.controller.books import Books
from a5_operator.controller.placer import Placer
from a5_operator.controller.queue import Queue
from a5_operator.controller.situation import Release, Situation
from a5_operator.kube import events, kinds
from a5_operator.kube.book import Key
from a5_operator.kube.client import STRATEGIC_PATCH, Client, ignoring, now
from a5_operator.placement import occupancy
from a5_operator.placement.occupancy import TableView
from a5_operator.ranktable import build
from a5_operator.workloads import affinity, job
from a5_operator.workloads.gang import Gang
from a5_operator.workloads.pods import Pod

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 2.0
"""Every agent of a job watches its RankTable, so news of a wait is written no more often than this."""
_RECHECK_SECONDS = 5.0
"""Workloads are not watched, since they need not carry the label. One that has no table is read this often."""


@dataclass
class _Memory:
    """What saves work between two runs for a job. Losing it changes no result."""

    written_at: float = float("-inf")
    built: tuple[object, build.Table | build.Refused] | None = None

    def build(self, shares: tuple[build.Share, ...], scale_out: ScaleOut) -> build.Table:
        if self.built is None or self.built[0] != (shares, scale_out):
            try:
                self.built = (shares, scale_out), build.build(shares, scale_out)
            except build.Refused as refused:
                self.built = (shares, scale_out), refused
        if isinstance(self.built[1], build.Refused):
            raise self.built[1].with_traceback(None)
        return self.built[1]


@dataclass
class Reconciler:
    client: Client
    books: Books
    queue: Queue[Key]
    placer: Placer
    bind_seconds: int
    _memories: dict[Key, _Memory] = field(default_factory=dict)

    async def reconcile(self, key: Key) -> None:
        memory = self._memories.pop(key, None) or _Memory()
        workload = await self.client.get(kinds.JOB, key.name, key.namespace)
        if workload is None or workload["metadata"].get("deletionTimestamp"):
            return self.placer.leave(key)  # The garbage collector takes the table, with its plan and chunks.
        gang = job.gang_of(workload)
        pods = self.books.pods_of(key, gang.uid)
        stored = await self._table_object(key, workload, gang, create=bool(pods))
        if stored is None:
            return self.placer.leave(key)
        published = stored.status
        # A large table takes long enough to build that the webhook would feel it.
        decided = await asyncio.to_thread(decision.decide, self._situation(key, gang, pods, stored), memory.build)
        if decided.status.phase is not Phase.FINISHED:
            self._memories[key] = memory

        status = decided.status
        if decided.table is not None:
            status = status.model_copy(update={"chunks": await chunks.store(self.client, stored.body, decided.table)})
        # Status first: no hold may pass a container that is about to be restarted, and a bad node is on
        # record before the pod that shows it is deleted.
        await self._write_status(key, memory, workload, stored, status)
        if decided.waiter is None:
            self.placer.leave(key)
        else:
            self.placer.join(key, gang.uid, decided.waiter)
        if decided.table is not None and published.digest not in (None, status.digest):
            await chunks.delete_others(self.client, stored.body, decided.table)
        await parallel.run(map(self._release, decided.release))
        await parallel.run(map(self._restart, decided.restart))
        if status.phase in (Phase.WAITING, Phase.BLOCKED) and not gang.suspended:
            self.queue.add(key, min(_RECHECK_SECONDS, self.bind_seconds / 2))

    def _situation(self, key: Key, gang: Gang, pods: list[Pod], stored: TableView) -> Situation:
        status = stored.status
        names = {pod.node or "" for pod in pods} | {seat.node for seat in status.pods}
        names |= set(status.plan.nodes if status.plan else ())
        return Situation(
            gang,
            pods,
            self.books.nodes_named(names),
            self.books.machines_named(names),
            status,
            stored.body["metadata"]["uid"],
            self.placer.verdict(key, gang.uid),
            int(time.time()),
            self.bind_seconds,
        )

    async def _table_object(self, key: Key, workload: Json, gang: Gang, create: bool) -> TableView | None:
        owner = meta.owner_reference(workload)
        described = Workload(kind=gang.kind, name=gang.name)
        spec = RankTableSpec(workload=described, pods=gang.size, **dataclasses.asdict(gang.settings)).json_object()
        known = self.books.tables.get(key)
        stored = known.body if known else None
        if stored is not None and owner not in stored["metadata"].get("ownerReferences", ()):
            # It is left from an earlier workload of this name.
            await self.client.delete(kinds.RANK_TABLE.path(*key), stored["metadata"]["uid"])
            stored = None
        if stored is None:
            if not create:
                return None
            metadata = {"namespace": key.namespace, "name": key.name, "ownerReferences": [owner]}
            body = {"apiVersion": keys.API_VERSION, "kind": "RankTable", "metadata": metadata, "spec": spec}
            stored = await self.client.create(kinds.RANK_TABLE, body)
        elif stored["spec"] != spec:
            stored = await self.client.update(kinds.RANK_TABLE, stored | {"spec": spec})
        else:
            return known
        self.books.tables.put(stored)
        return occupancy.parse_table(stored)

    async def _write_status(
        self, key: Key, memory: _Memory, workload: Json, table: TableView, status: RankTableStatus
    ) -> None:
        stored, old = table.body, table.status
        conditions = meta.stamped(status.conditions, old.conditions, now(), stored["metadata"]["generation"])
        status = status.model_copy(update={"conditions": conditions})
        if status == old:
            return
        news = [new for new in conditions if not any(_same_news(new, known) for known in old.conditions)]
        quiet_for = memory.written_at + _QUIET_SECONDS - time.monotonic()
        only_words = status.phase is Phase.WAITING and status.model_copy(update={"conditions": old.conditions}) == old
        if quiet_for > 0 and only_words and not any(new.reason == Reason.RESTARTING for new in news):
            self.queue.add(key, quiet_for)
            return
        updated = await self.client.update(kinds.RANK_TABLE, stored | {"status": status.json_object()}, "status")
        self.books.tables.put(updated)
        memory.written_at = time.monotonic()
        for new in news:
            _log.info("%s/%s: %s: %s", *key, new.reason, new.message)
            warning = status.phase is Phase.BLOCKED or new.type == ranktable.DEGRADED or new.reason == Reason.REPLANNING
            await events.record(self.client, workload, new.reason, new.message, warning)

    async def _release(self, release: Release) -> None:
        pod = release.pod
        patch: Json = {"metadata": {"annotations": release.annotations}}
        if pod.gated:
            patch["spec"] = {"schedulingGates": [{"$patch": "delete", "name": keys.GATE}]}
        if release.node is not None:
            patch["spec"]["affinity"] = {"nodeAffinity": affinity.pinned(pod.node_affinity, release.node)}
        await self._patch(pod, patch)

    async def _restart(self, pod: Pod) -> None:
        await self._patch(pod, {"metadata": {"$deleteFromPrimitiveList/finalizers": [job.TRACKING_FINALIZER]}})
        if deleted := await self.client.delete(kinds.POD.path(pod.namespace, pod.name), pod.uid):
            self.books.pods.put(deleted)

    async def _patch(self, pod: Pod, patch: Json) -> None:
        # With the UID in it, the patch cannot land on a later pod of the same name.
        patch["metadata"]["uid"] = pod.uid
        with ignoring(404):
            self.books.pods.put(
                await self.client.patch(kinds.POD.path(pod.namespace, pod.name), patch, STRATEGIC_PATCH)
            )


def _same_news(new: meta.Condition, known: meta.Condition) -> bool:
    """A wait whose counts move on is not worth another Event. A new generation is."""
    return new.reason == known.reason and (new.reason != Reason.PUBLISHED or new.message == known.message)
