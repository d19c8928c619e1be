"""Serves Services and kubelet's log endpoint for the API server and the pods. Everything listens on loopback."""

import asyncio
import contextlib
import functools
import random
import ssl
from collections.abc import AsyncIterator, Callable, Iterable

from aiohttp import web

from a5_operator.api.meta import Json
from a5_operator.kube import informer, kinds
from a5_operator.kube.client import Client, Query
from a5_operator.kube.informer import Informer
from a5_operator.sandbox.pki import LOOPBACK, Authority
from a5_operator.sandbox.pod_worker import PodWorker, Runtime

Workers = Callable[[], Iterable[PodWorker]]


@contextlib.asynccontextmanager
async def serve_logs(authority: Authority, runtime: Runtime, workers: Workers) -> AsyncIterator[int]:
    """Serves container logs, and yields the port. A log has the output of all starts so far, and cannot be followed."""

    async def logs(request: web.Request) -> web.Response:
        wanted = request.match_info
        for worker in workers():
            log = runtime.log_of(worker.uid, wanted["container"])
            is_pod = all(worker.pod["metadata"][key] == wanted[key] for key in ("namespace", "name"))
            if is_pod and wanted["container"] in worker.children:
                lines = log.read_bytes().splitlines(keepends=True)
                return web.Response(body=b"".join(lines[-int(request.query.get("tailLines", 0)) :]))
        raise web.HTTPBadRequest(text="the container has not started")

    application = web.Application()
    application.router.add_get("/containerLogs/{namespace}/{name}/{container}", logs)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.certificate)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(*authority.issue("kubelet"))
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, 0, ssl_context=tls).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


class Proxy:
    """A stand-in for kube-proxy, for the TCP ports of Services that have a cluster IP and a selector."""

    def __init__(self, workers: Workers) -> None:
        self.services = Informer(Query(kinds.SERVICE), informer.raw, self._on_service)
        self._workers = workers
        self._listeners: dict[str, asyncio.Task[None]] = {}
        self._connections: set[asyncio.Task[None]] = set()

    async def run(self, client: Client) -> None:
        try:
            await self.services.run(client)
        finally:
            tasks = [*self._listeners.values(), *self._connections]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _on_service(self, old: Json | None, new: Json | None) -> None:
        before = self._listeners.pop(old["metadata"]["uid"], None) if old else None
        if before is not None:
            before.cancel()
        if new and new["spec"].get("selector") and new["spec"].get("clusterIP", "").startswith("127."):
            self._listeners[new["metadata"]["uid"]] = asyncio.create_task(self._listen(new, before))

    async def _listen(self, service: Json, before: asyncio.Task[None] | None) -> None:
        if before is not None:
            await asyncio.wait([before])
        with contextlib.ExitStack() as servers:
            for port in (each for each in service["spec"]["ports"] if each["protocol"] == "TCP"):
                accept = functools.partial(self._accept, service, port["targetPort"])
                # Ports below 1024 cannot be opened without root, and are skipped.
                with contextlib.suppress(OSError):
                    servers.callback(
                        (await asyncio.start_server(accept, service["spec"]["clusterIP"], port["port"])).close
                    )
            await asyncio.Future()

    def _accept(self, service: Json, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._relay(service, port, reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    async def _relay(
        self, service: Json, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if serving := [worker for worker in self._workers() if _serves(worker, service)]:
                pod_reader, pod_writer = await asyncio.open_connection(random.choice(serving).ip, port)
                await asyncio.gather(_copy(reader, pod_writer), _copy(pod_reader, writer))


def _serves(worker: PodWorker, service: Json) -> bool:
    metadata, spec = worker.pod["metadata"], service["spec"]
    selected = spec["selector"].items() <= metadata.get("labels", {}).items()
    beside = metadata["namespace"] == service["metadata"]["namespace"]
    ready = worker.ready and not metadata.get("deletionTimestamp")
    return selected and beside and (ready or spec.get("publishNotReadyAddresses", False))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
