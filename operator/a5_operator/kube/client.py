"""Requests to the API server. Objects stay raw JSON: the typed models cost 100 MB and seconds to import."""

import contextlib
import copy
import datetime
import os
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import NamedTuple

import aiohttp
import orjson

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.kube.kinds import Kind
from a5_operator.kube.login import Login
from a5_operator.kube.transport import LoginError, Transport, retry_after

_JSON = "application/json"
_METADATA_ONLY = f"{_JSON};g=meta.k8s.io;v=v1;as=PartialObjectMetadata"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
_REQUEST_SECONDS = 30
_TIMEOUT = aiohttp.ClientTimeout(_REQUEST_SECONDS)
_WATCH_SECONDS = 300
SILENCE_SECONDS = float(os.environ.get("A5_WATCH_SILENCE_SECONDS", 75))
"""Most watches get a bookmark each minute. One that is silent for longer may be dead, and is opened again."""
_MAX_EVENT_BYTES = 2**25
"""An event is one line with a whole object, of up to 3 MiB before the server writes each < as six bytes."""


class ApiError(UserError):
    """`status` is the HTTP status, or 0 when there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        return self.status in (0, 429) or self.status >= 500


class WatchSilent(Exception):
    """Not even a bookmark has come for so long that the connection may be dead."""


class Query(NamedTuple):
    """A set of objects, filtered on the server."""

    kind: Kind
    namespace: str | None = None
    labels: str = ""
    fields: str = ""
    cached: bool = False
    """List from the API server's cache. It may lag a moment, but has an index of pods by node, and etcd has none."""
    page: int = 500
    metadata_only: bool = False

    @property
    def path(self) -> str:
        return self.kind.path(self.namespace)

    @property
    def parameters(self) -> dict[str, str]:
        return {"labelSelector": self.labels, "fieldSelector": self.fields}


def named(kind: Kind, name: str, namespace: str | None = None) -> Query:
    escaped = name.translate({ord(character): f"\\{character}" for character in "\\,="})
    return Query(kind, namespace, fields=f"metadata.name={escaped}")


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time()))


def micro_time() -> str:
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Client:
    def __init__(self, login: Login) -> None:
        self.login = login
        self._before_write: Callable[[], None] = lambda: None
        self._transport = Transport(login)

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._transport.session.close()

    def fenced(self, check: Callable[[], None]) -> "Client":
        """This client, calling `check` before each write."""
        fenced = copy.copy(self)
        fenced._before_write = check
        return fenced

    async def get(self, kind: Kind, name: str, namespace: str | None = None) -> Json | None:
        with ignoring(404):
            return await self.request("GET", kind.path(namespace, name))
        return None

    async def pages(self, query: Query) -> AsyncGenerator[Json, None]:
        parameters = query.parameters | ({"resourceVersion": "0"} if query.cached else {"limit": str(query.page)})
        accept = f"{_METADATA_ONLY}List" if query.metadata_only else _JSON
        while True:
            page = await self.request("GET", query.path, parameters=parameters, accept=accept)
            page["items"] = page["items"] or []  # An empty list of metadata has null here.
            yield page
            if not page["metadata"].get("continue"):
                return
            parameters["continue"] = page["metadata"]["continue"]

    async def items(self, query: Query) -> list[Json]:
        return [item async for page in self.pages(query) for item in page["items"]]

    async def current_version(self, query: Query) -> str:
        """The resourceVersion that a list would have now, for the price of one object's metadata."""
        # A Role may allow only the named object. Any other selector would make the server search for a match.
        fields = query.fields if query.fields.startswith("metadata.name=") else ""
        first = Query(query.kind, query.namespace, fields=fields, page=1, metadata_only=True)
        async with contextlib.aclosing(self.pages(first)) as pages:
            return str((await anext(pages))["metadata"]["resourceVersion"])

    async def watch(self, query: Query, since: str) -> AsyncIterator[Json]:
        """Events until the server ends the stream. Raises WatchSilent, or ApiError 410 when `since` is too old."""
        parameters = query.parameters | {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": since}
        # At random, so that the agents do not all come back at once.
        seconds = random.randrange(_WATCH_SECONDS, 2 * _WATCH_SECONDS)
        parameters["timeoutSeconds"] = str(seconds)
        timeout = aiohttp.ClientTimeout(seconds + _REQUEST_SECONDS, _REQUEST_SECONDS, sock_read=SILENCE_SECONDS)
        accept = _METADATA_ONLY if query.metadata_only else _JSON
        async with self._open("GET", query.path, parameters, accept=accept, timeout=timeout) as response:
            while line := await _next_line(response):
                event = documents.from_server(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                yield event

    async def create(self, kind: Kind, body: Json) -> Json:
        return await self.request("POST", kind.path(body["metadata"].get("namespace")), body)

    async def update(self, kind: Kind, body: Json, subresource: str | None = None) -> Json:
        """Raises ApiError 409 if the object has changed since `body`'s resourceVersion."""
        metadata = body["metadata"]
        return await self.request("PUT", kind.path(metadata.get("namespace"), metadata["name"], subresource), body)

    async def patch(self, path: str, body: Json, content_type: str = MERGE_PATCH) -> Json:
        return await self.request("PATCH", path, body, content_type=content_type)

    async def delete(self, path: str, uid: str, **options: object) -> Json | None:
        """None if the object is gone, or another has taken its name."""
        with ignoring(404, 409):
            return await self.request("DELETE", path, {"preconditions": {"uid": uid}, **options})
        return None

    async def text(self, path: str) -> str:
        async with self._open("GET", path) as response:
            return await response.text(errors="replace")

    async def stream(self, path: str, parameters: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
        async with self._open("GET", path, parameters) as response:
            async for data in response.content.iter_any():
                yield data

    async def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        parameters: Mapping[str, str] | None = None,
        content_type: str = _JSON,
        accept: str = "*/*",
    ) -> Json:
        async with self._open(method, path, parameters, body, content_type, accept) as response:
            answer: Json = documents.from_server(await response.read())
            return answer

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        parameters: Mapping[str, str] | None = None,
        body: Json | None = None,
        content_type: str = _JSON,
        accept: str = "*/*",
        timeout: aiohttp.ClientTimeout = _TIMEOUT,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with await self._transport.send(
                method,
                self.login.configuration.host + path,
                {"Content-Type": content_type, "Accept": accept},
                # Before each attempt, since the Lease can be lost while a retry waits.
                (lambda: None) if method == "GET" else self._before_write,
                params=parameters,
                data=None if body is None else orjson.dumps(body),
                timeout=timeout,
            ) as response:
                if response.status >= 400:
                    raise ApiError(response.status, f"{method} {path}: {await _refusal(response)}")
                yield response
        except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError, LoginError) as error:
            raise ApiError(0, self._transport.describe(error)) from None


async def _next_line(response: aiohttp.ClientResponse) -> bytes:
    """Empty at the end of a watch."""
    try:
        return await response.content.readline(max_line_length=_MAX_EVENT_BYTES)
    except aiohttp.SocketTimeoutError:
        raise WatchSilent from None


async def _refusal(response: aiohttp.ClientResponse) -> str:
    message = f"{response.status} {response.reason}"
    # A gateway in front of the API server may answer with other JSON than a Status.
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if response.content_type == "application/json":
            message = str((await response.json())["message"])
    seconds = retry_after(response.headers)
    return f"{message} (the server asks to try again in {seconds} s)" if seconds else message


class ignoring(contextlib.AbstractContextManager[None]):
    """Like `contextlib.suppress`, for answers with one of these statuses."""

    def __init__(self, *statuses: int) -> None:
        self._statuses = statuses

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return isinstance(error, ApiError) and error.status in self._statuses
