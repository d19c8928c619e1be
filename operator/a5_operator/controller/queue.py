"""A work queue: one run at a time for each key, bursts folded into one, and failures tried again later."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from a5_operator.controller import metrics
from a5_operator.kube.client import ApiError

K = TypeVar("K", bound=Hashable)
_log = logging.getLogger(__name__)
FOLD_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 30.0


class Queue(Generic[K]):
    def __init__(self) -> None:
        self._due: asyncio.Queue[tuple[K, float]] = asyncio.Queue()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._wanted: set[K] = set()
        self._running: set[K] = set()
        self._backoff: dict[K, float] = {}

    def add(self, key: K, after: float = FOLD_SECONDS) -> None:
        loop = asyncio.get_running_loop()
        if (timer := self._timers.get(key)) is not None:
            if timer.when() <= loop.time() + after:
                return
            timer.cancel()
        self._timers[key] = loop.call_later(after, self._wake, key)

    async def run(self, handle: Callable[[K], Awaitable[None]], workers: int) -> None:
        metrics.QUEUES.append(self._due.qsize)
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(workers):
                    tasks.create_task(self._work(handle))
        finally:
            metrics.QUEUES.remove(self._due.qsize)

    def _wake(self, key: K) -> None:
        del self._timers[key]
        if key not in self._wanted and key not in self._running:
            self._due.put_nowait((key, time.monotonic()))
        self._wanted.add(key)

    async def _work(self, handle: Callable[[K], Awaitable[None]]) -> None:
        while True:
            key, due_at = await self._due.get()
            began, result = time.monotonic(), "done"
            metrics.QUEUE_WAIT.observe(began - due_at)
            self._wanted.discard(key)
            self._running.add(key)
            try:
                await handle(key)
                self._backoff.pop(key, None)
            except Exception as error:
                result = "conflict" if isinstance(error, ApiError) and error.status == 409 else "failed"
                # One job's trouble must not stop the others.
                if isinstance(error, ApiError):
                    _log.log(logging.DEBUG if result == "conflict" else logging.WARNING, "%s: %s", key, error)
                else:
                    _log.exception("%s: reconciling failed", key)
                self._backoff[key] = min(self._backoff.get(key, FOLD_SECONDS) * 2, _MAX_BACKOFF_SECONDS)
                self.add(key, self._backoff[key])
            metrics.RECONCILE.labels(result).observe(time.monotonic() - began)
            self._running.discard(key)
            if key in self._wanted:
                self._due.put_nowait((key, time.monotonic()))
