"""What kubelet and Prometheus ask of a process: /healthz, /readyz and /metrics."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics
from prometheus_client.aiohttp import make_aiohttp_handler

from a5_operator.errors import UserError

Check = Callable[[], str | None]
"""What is wrong, if anything."""


@contextlib.asynccontextmanager
async def serve(
    address: str,
    port: int,
    metrics: CollectorRegistry,
    alive: Check,
    ready: Check,
    before_scrape: Callable[[], Awaitable[None]] | None = None,
) -> AsyncIterator[None]:
    async def scrape(request: web.Request) -> web.StreamResponse:
        if before_scrape is not None:
            await before_scrape()
        return await make_aiohttp_handler(metrics)(request)

    disable_created_metrics()  # type: ignore[no-untyped-call]
    application = web.Application()
    application.router.add_get("/healthz", _answering(alive))
    application.router.add_get("/readyz", _answering(ready))
    application.router.add_get("/metrics", scrape)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address, port).start()
        except OSError as error:
            raise UserError(f"port {port} of {address} cannot be served: {error.strerror}") from None
        ProcessCollector(registry=metrics)
        yield
    finally:
        await runner.cleanup()


def _answering(check: Check) -> Handler:
    async def answer(_: web.Request) -> web.Response:
        problem = check()
        return web.json_response({"problem": problem} if problem else {}, status=503 if problem else 200)

    return answer
