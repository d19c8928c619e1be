"""One watch on each RankTable for all of the node's claims. Reading a large one eight times would take 25 MiB more."""

import asyncio
import collections
import contextlib
import functools
from collections.abc import Iterator

from a5_operator.agent.prepare import delivery
from a5_operator.api.meta import Json
from a5_operator.kube import kinds
from a5_operator.kube.client import Client, named
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.notifier import Notifier

_LINGER_SECONDS = 1
"""A watch outlasts its last user by so long, so that it passes from a claim's hold to its follower."""


class TableWatches:
    def __init__(self, node: str, client: Client, changed: Notifier) -> None:
        self._trim = functools.partial(delivery.trim, "node", node)
        self._client = client
        self._changed = changed
        self._watches: dict[Key, tuple[Informer[Json], asyncio.Task[None]]] = {}
        self._users = collections.Counter[Key]()

    @contextlib.contextmanager
    def watching(self, key: Key) -> Iterator[Informer[Json]]:
        if key not in self._watches:
            watched = Informer(named(kinds.RANK_TABLE, key.name, key.namespace), self._trim, self._changed.notify)
            self._watches[key] = watched, asyncio.create_task(watched.run(self._client))
        self._users[key] += 1
        try:
            yield self._watches[key][0]
        finally:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._release, key)

    def _release(self, key: Key) -> None:
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
            self._watches.pop(key)[1].cancel()
