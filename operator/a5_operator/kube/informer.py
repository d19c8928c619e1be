"""A local copy of a set of objects, kept current by a list and a watch. Each object is parsed once, as it arrives."""

import asyncio
import logging
from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from typing import Generic, NamedTuple, TypeVar

from a5_operator.api.meta import Json
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import ApiError, Client, Query, WatchSilent

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Key(NamedTuple):
    namespace: str | None
    name: str

    @classmethod
    def of(cls, body: Json) -> "Key":
        return cls(body["metadata"].get("namespace"), body["metadata"]["name"])

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Informer(Mapping[Key, T], Generic[T]):
    def __init__(
        self,
        query: Query,
        parse: Callable[[Json], T],
        on_change: Callable[[T | None, T | None], None] = lambda _old, _new: None,
    ) -> None:
        """`on_change` gets the old and the new value. Neither it nor `parse` may raise."""
        self.query = query
        self.has_synced = asyncio.Event()
        self.error: ApiError | None = None
        """Why the last list or watch failed, until one succeeds."""
        self._attempted = asyncio.Event()
        self._parse = parse
        self._on_change = on_change
        self._values: dict[Key, T] = {}
        self._seen = 0
        """The resourceVersion up to which the list and the watch have brought every change."""
        self._ahead: dict[Key, int] = {}
        """The resourceVersion of each object that `put` has stored before the watch brought it."""

    def __getitem__(self, key: Key) -> T:
        return self._values[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def values(self) -> ValuesView[T]:
        return self._values.values()

    def items(self) -> ItemsView[Key, T]:
        return self._values.items()

    def put(self, body: Json) -> None:
        """Stores the answer to a request of our own, so that the next step does not have to wait for the watch."""
        # A DELETE may be answered with no version. The watch then brings the news.
        if "resourceVersion" in body["metadata"]:
            key, version = Key.of(body), _version(body)
            if version > max(self._seen, self._ahead.get(key, 0)):
                self._ahead[key] = version
                self._store(key, body)

    def remove(self, key: Key) -> None:
        """Forgets an object that we have deleted."""
        self._drop(key)

    async def wait_for_list(self) -> None:
        """Like waiting for `has_synced`, but raises ApiError for as long as the first list fails."""
        await self._attempted.wait()
        if self.error is not None and not self.has_synced.is_set():
            raise ApiError(self.error.status, str(self.error))

    async def run(self, client: Client) -> None:
        """Keeps the copy current until it is cancelled."""
        backoff, must_list, was_cut_off = Backoff(0.2, 10), True, False
        while True:
            try:
                if must_list or (was_cut_off and await self._has_gone_back(client)):
                    await self.relist(client)
                must_list = was_cut_off = False
                async for event in client.watch(self.query, str(self._seen)):
                    self.apply(event["type"], event["object"])
                    backoff.reset()
                self.error = None
                backoff.reset()
            except WatchSilent:
                was_cut_off = True
            except ApiError as error:
                is_still_absent = error.status == 404 and self.error is not None and self.error.status == 404
                _log.log(logging.DEBUG if error.status == 410 or is_still_absent else logging.WARNING, "%s", error)
                self.error = error
                self._attempted.set()
                # A watch that was only cut off goes on where it was. Thousands of lists would not help the server.
                must_list, was_cut_off = must_list or error.status not in (0, 429), True
            await backoff.wait()

    def apply(self, event_type: str, body: Json) -> None:
        """Takes the next event of the watch."""
        self._seen = version = _version(body)
        if event_type == "BOOKMARK":
            return
        key = Key.of(body)
        ahead = self._ahead.get(key, 0)
        if version < ahead:
            return
        self._ahead.pop(key, None)
        if event_type == "DELETED":
            self._drop(key)
        elif version > ahead:
            self._store(key, body)

    async def relist(self, client: Client) -> None:
        """Replaces the copy with the server's list, even where that has older versions, as after an etcd restore."""
        self._ahead.clear()
        present: set[Key] = set()
        version = 0
        async for page in client.pages(self.query):
            version = _version(page)
            self._seen = min(self._seen, version)
            for body in page["items"]:
                present.add(key := Key.of(body))
                # Only what is put while the list is on its way can be newer than the list.
                if self._ahead.get(key, 0) <= version:
                    self._ahead[key] = version
                    self._store(key, body)
        self._seen = version
        self._ahead = {key: newer for key, newer in self._ahead.items() if newer > version}
        for key in self._values.keys() - present - self._ahead.keys():
            self._drop(key)
        self.error = None
        self.has_synced.set()
        self._attempted.set()

    async def _has_gone_back(self, client: Client) -> bool:
        """The server takes a watch from a resourceVersion that it has not reached, and then sends nothing."""
        newest = max((self._seen, *self._ahead.values()))
        return int(await client.current_version(self.query)) < newest

    def _store(self, key: Key, body: Json) -> None:
        old, new = self._values.get(key), self._parse(body)
        if new != old or key not in self._values:
            self._values[key] = new
            self._on_change(old, new)

    def _drop(self, key: Key) -> None:
        if key in self._values:
            self._on_change(self._values.pop(key), None)


def _version(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


def raw(body: Json) -> Json:
    """The parser for an informer that keeps objects as they are, less the bulk that nobody reads."""
    body["metadata"].pop("managedFields", None)
    return body
