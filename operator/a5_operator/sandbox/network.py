"""The two things that the API server dials: a Service, and a kubelet for logs. Both are on loopback."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Callable, Iterable

from aiohttp import web

from a5_operator.api.meta import Json
from a5_operator.sandbox.pki import LOOPBACK, Authority
from a5_operator.sandbox.pod_worker import PodWorker, Runtime

Workers = Callable[[], Iterable[PodWorker]]


@contextlib.asynccontextmanager
async def serve_logs(authority: Authority, runtime: Runtime, workers: Workers) -> AsyncIterator[int]:
    """Yields the port. It gives a container's output so far, and does not follow."""

    async def logs(request: web.Request) -> web.Response:
        wanted = request.match_info
        for worker in workers():
            log = runtime.log_of(worker.uid, wanted["container"])
            is_pod = all(worker.pod["metadata"][key] == wanted[key] for key in ("namespace", "name"))
            if is_pod and wanted["container"] in worker.children:
                return web.Response(body=log.read_bytes())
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


@contextlib.asynccontextmanager
async def forward(service: Json, workers: Workers) -> AsyncIterator[None]:
    """What kube-proxy does for a Service with one port."""
    spec = service["spec"]
    (port,) = spec["ports"]
    connections: set[asyncio.Task[None]] = set()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            for worker in workers():
                if worker.ready and spec["selector"].items() <= worker.pod["metadata"].get("labels", {}).items():
                    pod_reader, pod_writer = await asyncio.open_connection(worker.ip, port["targetPort"])
                    await asyncio.gather(_copy(reader, pod_writer), _copy(pod_reader, writer))
                    return

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(relay(reader, writer))
        connections.add(task)
        task.add_done_callback(connections.discard)

    server = await asyncio.start_server(accept, spec["clusterIP"], port["port"])
    try:
        yield
    finally:
        server.close()
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
