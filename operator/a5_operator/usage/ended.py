"""Keeps jobs or pods that have ended until Prometheus has had time to scrape their final figures."""

import heapq
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
KEEP_SECONDS = 600


class _Times(NamedTuple):
    ended_at: float
    added_at: float


class RecentlyEnded(Generic[T]):
    """Of more than `most`, those that ended last are kept."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._entries: dict[str, tuple[_Times, T]] = {}

    def add(self, uid: str, value: T, ended_at: float, now: float) -> None:
        self._entries[uid] = _Times(ended_at, now), value
        if len(self._entries) > 2 * self._most:
            self._prune(now)

    def by_uid(self, now: float) -> dict[str, T]:
        self._prune(now)
        return {uid: value for uid, (_, value) in self._entries.items()}

    def _prune(self, now: float) -> None:
        recent = (item for item in self._entries.items() if now - item[1][0].added_at < KEEP_SECONDS)
        self._entries = dict(heapq.nlargest(self._most, recent, key=lambda item: item[1][0]))
