"""Stands between our processes and the API server, on loopback, and spoils what it is told to."""

import asyncio
import contextlib
import json
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

_FORWARDED = ("Authorization", "Content-Type", "Accept", "User-Agent")


@dataclass
class Trap:
    """Waits for a request, or a watch's event, that `wants(process, request)`."""

    kind: str
    wants: Callable
    times: int = 1
    sprung: asyncio.Event = field(default_factory=asyncio.Event)


def _status(code, reason):
    message = f"the soak's proxy says {reason}"
    return {
        "kind": "Status",
        "apiVersion": "v1",
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": message,
    }


def _refusal(code, reason, **headers):
    return web.json_response(_status(code, reason), status=code, headers=headers)


class Proxy:
    def __init__(self, on_write):
        self.traps = []
        self.owners = {}
        """Each valid token's process. Any other gets a 401."""
        self.used = set()
        self._on_write = on_write

    @contextlib.asynccontextmanager
    async def serving(self, listener, upstream, ca):
        """It borrows the API server's certificate, and passes tokens on, so RBAC is still the server's."""
        self._upstream = upstream
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(ca.with_name("server.crt"), ca.with_name("server.key"))
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ca), limit=0)
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        async with aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=2**21
        ) as self._session:
            await runner.setup()
            try:
                await web.SockSite(runner, listener, ssl_context=tls).start()
                yield
            finally:
                await runner.cleanup()

    def _springs(self, kinds, process, request):
        for trap in self.traps:
            if trap.kind in kinds and trap.times and trap.wants(process, request):
                trap.times -= 1
                trap.sprung.set()
                return trap.kind
        return None

    async def _handle(self, request):
        token = request.headers.get("Authorization", "").partition(" ")[2]
        self.used.add(token)
        if (process := self.owners.get(token)) is None:
            return _refusal(401, "Unauthorized")
        match self._springs(("429", "500"), process, request):
            case "429":
                return _refusal(429, "TooManyRequests", **{"Retry-After": "1"})
            case "500":
                return _refusal(500, "InternalError")
        try:
            if request.query.get("watch") == "true":
                return await self._watch(process, request)
            # A write goes on when its sender dies, and the checker must hear of it.
            return await asyncio.shield(self._exchange(process, request, await request.read()))
        except (aiohttp.ClientError, ConnectionError):
            return _hang_up(request)

    def _forward(self, request, body=None):
        headers = {name: request.headers[name] for name in _FORWARDED if name in request.headers}
        url = self._upstream + request.path
        return self._session.request(request.method, url, params=request.query, data=body, headers=headers)

    async def _exchange(self, process, request, body):
        try:
            async with self._forward(request, body or None) as answer:
                data = await answer.read()
        except aiohttp.ClientError:
            return _hang_up(request)
        if request.method != "GET" and answer.ok:
            self._on_write(process, request.method, json.loads(data))
            match self._springs(("500 after the write", "no answer to a write"), process, request):
                case "500 after the write":
                    return _refusal(500, "InternalError")
                case "no answer to a write":
                    return _hang_up(request)
        return web.Response(body=data, status=answer.status, content_type=answer.content_type)

    async def _watch(self, process, request):
        async with self._forward(request) as answer:
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for line in answer.content:
                is_news = answer.ok and not line.startswith(b'{"type":"BOOKMARK"')
                match is_news and self._springs(("silent watch", "expired watch"), process, request):
                    case "silent watch":
                        await asyncio.Future()  # Until the client gives up.
                    case "expired watch":
                        await response.write(
                            json.dumps({"type": "ERROR", "object": _status(410, "Expired")}).encode() + b"\n"
                        )
                        break
                await response.write(line)
            return response


def _hang_up(request):
    if request.transport is not None:
        request.transport.abort()
    return web.Response(status=502)
