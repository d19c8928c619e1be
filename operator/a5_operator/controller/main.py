"""Puts the operator together. kopf watches and serves the webhook; our own queue does the work."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kopf

from a5_operator.api import keys
from a5_operator.api.ranktable import Phase
from a5_operator.controller import ascendjobs, handlers, network, parallel
from a5_operator.controller.books import Books
from a5_operator.controller.examiner import Examiner
from a5_operator.controller.owners import Owners
from a5_operator.controller.placer import Placer
from a5_operator.controller.queue import Queue
from a5_operator.controller.reconciler import Reconciler
from a5_operator.controller.situation import Limits
from a5_operator.kube import kinds
from a5_operator.kube.book import Book, Key
from a5_operator.kube.client import ApiError, Client

_log = logging.getLogger(__name__)
_WORKERS = 8
_RELIST_SECONDS = 300.0
_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Listener:
    address: str
    webhook_port: int
    health_port: int
    certificates: Path


@dataclass(frozen=True)
class Options:
    limits: Limits
    spare_nodes: int
    probe_seconds: float
    mindcluster: bool
    replace_volcano: bool
    ascend_job: bool


async def run(client: Client, listener: Listener, options: Options) -> None:
    queue = Queue[Key]()
    books = Books(queue)
    followed: list[Book[Any]] = [books.machines, books.npu_nodes, books.network_faults, books.tables, books.pods]
    registry, settings = kopf.OperatorRegistry(), _settings(listener)
    handlers.register_login(registry, client.login)
    owners = Owners(client)
    handlers.register_webhooks(registry, owners, options.replace_volcano)

    await _await_definitions(client)
    async with asyncio.TaskGroup() as tasks:
        ours = []
        for book in followed:
            relisted = asyncio.Event()
            handlers.register_book(registry, settings, book, relisted)
            ours.append(tasks.create_task(_relist(client, book, relisted)))
        # kopf does not say when its first lists are complete, and half a picture makes wrong decisions.
        for book in followed:
            await book.listed.wait()
        placer = Placer(client, books, queue.add, options.spare_nodes)
        examiner = Examiner(client, queue.add)
        fills_config_maps = options.mindcluster or options.ascend_job
        reconciler = Reconciler(client, books, queue, placer, owners, examiner, options.limits, fills_config_maps)
        ours.append(tasks.create_task(_work(reconciler)))
        if options.ascend_job:
            ours.append(tasks.create_task(ascendjobs.run(client, books.tables)))
        if options.probe_seconds:
            ours.append(tasks.create_task(network.run(client, books.npu_nodes, books.machines, options.probe_seconds)))
        _log.info("Found %d Nodes, %d NPUNodes, %d NetworkFaults, %d RankTables and %d pods.", *map(len, followed))
        host = f"[{listener.address}]" if ":" in listener.address else listener.address
        await kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=True,
            liveness_endpoint=f"http://{host}:{listener.health_port}/healthz",
        )
        for task in ours:
            task.cancel()


def _settings(listener: Listener) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.watching.chunk_size = 500
    settings.admission.server = kopf.WebhookServer(
        addr=listener.address,
        port=listener.webhook_port,
        certfile=listener.certificates / "tls.crt",
        pkeyfile=listener.certificates / "tls.key",
    )
    return settings


async def _work(reconciler: Reconciler) -> None:
    async def rejoin(key: Key) -> None:
        with contextlib.suppress(Exception):  # The queue tries again, and logs it.
            await reconciler.reconcile(key)

    # Plans wait until every job is back in line, or the first one back would jump it.
    tables = reconciler.books.tables.items()
    await parallel.run(map(rejoin, [key for key, table in tables if table.status.phase is Phase.WAITING]))
    await asyncio.gather(reconciler.placer.run(), reconciler.queue.run(reconciler.reconcile, _WORKERS))


async def _await_definitions(client: Client) -> None:
    """kopf looks for resources once, and Helm starts us in the same moment as it creates ours."""
    wanted = {kinds.NPU_NODE.plural, kinds.RANK_TABLE.plural, kinds.CHUNK.plural, kinds.NETWORK_FAULT.plural}
    while True:
        try:
            groups = {group["name"] for group in (await client.request("GET", "/apis"))["groups"]}
            served = {found["name"] for found in (await client.request("GET", kinds.NPU_NODE.group_path))["resources"]}
            if keys.GROUP in groups and wanted <= served:
                return
        except ApiError as error:
            _log.warning("Waiting for the CustomResourceDefinitions of %s: %s", keys.GROUP, error)
        await asyncio.sleep(_RETRY_SECONDS)


async def _relist(client: Client, book: Book[Any], relisted: asyncio.Event) -> None:
    while True:
        relisted.clear()
        try:
            await book.refresh(client)
        except ApiError as error:
            _log.warning("%s", error)
            relisted.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(relisted.wait(), _RELIST_SECONDS)
        # kopf reports a list object by object. One list of ours covers them all.
        await asyncio.sleep(_RETRY_SECONDS)
