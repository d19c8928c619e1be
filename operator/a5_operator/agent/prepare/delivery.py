"""Waits until a pod's rank table is ready, fetches it once for the node, and puts it in the pod's directory."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from a5_operator import documents
from a5_operator.agent import metrics
from a5_operator.agent.prepare.store import Npus, PodRef, Store
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import CHUNK_BYTES, Phase, RankTable
from a5_operator.errors import UserError
from a5_operator.kube import informer, kinds, tables
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import Client, named
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.notifier import Notifier
from a5_operator.ranktable import pack
from a5_operator.workloads import pods
from a5_operator.workloads.pods import Pod

T = TypeVar("T")
Watch = Callable[[Key], contextlib.AbstractContextManager[Informer[Json]]]
_RETRY_SECONDS = (0.1, 2.0)


class Held(Exception):
    """The container may not start yet. Kubelet shows the message and asks again."""


def obstacle(table: RankTable | None, name: str, uid: str, npus: Npus) -> str | None:
    """Returns why the pod with this UID and these NPUs may not start with this table, or None if it may."""
    if table is None:
        return f"RankTable {name} does not exist yet; is the operator running?"
    status = table.status
    if status.phase is not Phase.READY:
        return f"RankTable {name} is {status.phase}. {status.ready_message}"
    entry = next((entry for entry in status.pods if entry.uid == uid), None)
    if entry is None:
        return f"generation {status.generation} of RankTable {name} is from before this pod; waiting for the next"
    if entry.physical_ids != npus:
        return f"RankTable {name} gives this pod NPUs {entry.npus}, and kubelet gave it {','.join(map(str, npus))}"
    return None


def trim(field: str, value: str, body: Json) -> Json:
    """Keeps the pods of a RankTable that have this value, and drops its plan.

    All other pods are merged into one entry, whose ranks still bound the table's size.
    The entries of 8,192 pods take 4 MiB, and up to eight containers of a node may wait at once.
    """
    status = informer.raw(body).get("status") or {}
    entries = status.get("pods") or ()
    kept = [entry for entry in entries if entry.get(field) == value]
    if others := ",".join(entry.get("npus", "") for entry in entries if entry.get(field) != value):
        kept.append({"uid": "", "node": "", "npus": others})
    return body | {"status": status | {"pods": kept, "plan": None}}


@dataclass
class Wait:
    """One container's wait to start."""

    npus: Npus
    reason: str
    """What the container is waiting for now. The caller reports this when its deadline passes."""


async def keep_trying(attempt: Callable[[], Awaitable[T]], wait: Wait, seconds: float) -> T:
    """Repeats `attempt` after each UserError or OSError. Raises Held with the last reason when the time is up."""
    backoff = Backoff(*_RETRY_SECONDS)
    try:
        async with asyncio.timeout(seconds):
            while True:
                try:
                    return await attempt()
                except (UserError, OSError) as error:
                    wait.reason = str(error)
                await backoff.wait()
    except TimeoutError:
        raise Held(wait.reason) from None


@dataclass
class TableDelivery:
    store: Store
    client: Client
    local_pods: Informer[Pod]
    changed: Notifier
    """Fires when a pod of this node changes, or a RankTable that a container waits for."""
    _fetching: dict[str, asyncio.Task[None]] = field(default_factory=dict)

    async def fetch_when_ready(
        self, owner: PodRef, npus: Npus, wait: Wait, watch: Watch | None = None
    ) -> RankTable | None:
        """Returns the RankTable once it gives the pod these NPUs and its table is on the node's disk.

        Returns None if the job has turned the table off. Raises Held if the pod is being deleted, and UserError or
        OSError for a failure that is worth retrying. Without `watch`, the call reads the RankTable afresh.
        """
        pod = await self._live_pod(owner)
        name = pod.rank_annotations.get(keys.TABLE)
        if name is None:
            raise UserError(f"the pod has the label {keys.MANAGED}, but the operator has not given it a rank")
        if not name:
            return None
        wait.reason = f"RankTable {name} cannot be read from the API server"
        key = Key(pod.namespace, name)
        with watch(key) if watch else self._own_watch(key, pod.uid) as watched:
            await watched.has_synced.wait()
            seen = self.local_pods.get(Key(pod.namespace, pod.name))
            async for _ in self.changed.changes():
                if seen != (seen := self.local_pods.get(Key(pod.namespace, pod.name))):
                    await self._live_pod(owner)
                body = watched.get(key)
                table = None if body is None else documents.validate(RankTable, body)
                if reason := obstacle(table, name, pod.uid, npus):
                    wait.reason = reason
                elif table is not None:
                    wait.reason = f"RankTable {name} is still being fetched"
                    await self.fetch_once(table)
                    return table
        raise AssertionError("the stream of changes never ends")

    @contextlib.contextmanager
    def _own_watch(self, key: Key, uid: str) -> Iterator[Informer[Json]]:
        query = named(kinds.RANK_TABLE, key.name, key.namespace)
        watched = Informer(query, functools.partial(trim, "uid", uid), self.changed.notify)
        task = asyncio.create_task(watched.run(self.client))
        try:
            yield watched
        finally:
            task.cancel()

    def deliver(self, npus: Npus, table: RankTable) -> None:
        """Puts a fetched table in the directory of the allocation with these NPUs."""
        self.store.deliver(npus, table.status.digest or "", table.status.generation)
        metrics.DELIVERIES.inc()

    async def _live_pod(self, owner: PodRef) -> Pod:
        body = await self.client.get(kinds.POD, owner.name, owner.namespace)
        pod = None if body is None else pods.parse(body)
        if pod is None or pod.uid != owner.uid or pod.deleting:
            # Kubelet cannot finish deleting a pod while a call for it is open.
            raise Held("the pod is being deleted")
        return pod

    async def fetch_once(self, table: RankTable) -> None:
        digest = table.status.digest or ""
        if not self.store.has_table(digest):
            if digest not in self._fetching:
                self._fetching[digest] = asyncio.create_task(self._fetch(table, digest))
            # The fetch serves every pod of the node, and a large one may outlast this call.
            await asyncio.shield(self._fetching[digest])

    async def _fetch(self, table: RankTable, digest: str) -> None:
        try:
            # The packed table goes through a file, so that memory use does not grow with the table's size.
            with metrics.FETCH.time(), self.store.scratch_file() as packed:
                async for chunk in tables.each_chunk(self.client, table):
                    packed.write(chunk)
                packed.seek(0)
                chunks = iter(lambda: packed.read(CHUNK_BYTES), b"")
                await asyncio.to_thread(self.store.add_table, digest, pack.unpack(chunks, table.status.size, digest))
        except UserError as error:
            raise UserError(f"RankTable {table.metadata.name}: {error}") from None
        finally:
            del self._fetching[digest]
