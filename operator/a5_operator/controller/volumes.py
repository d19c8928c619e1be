"""Watches claims, volumes and storage classes, from the moment that a labelled pod first names a claim."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, cast

from a5_operator.kube import kinds
from a5_operator.kube.client import Client, Query
from a5_operator.kube.informer import Informer, Key
from a5_operator.workloads import volumes
from a5_operator.workloads.pods import Pod


class Volumes:
    def __init__(self, enqueue: Callable[[Key], None]) -> None:
        self._informers: list[Informer[Any]] = [
            Informer(Query(kinds.CLAIM), volumes.parse_claim, self._on_change),
            Informer(Query(kinds.VOLUME), volumes.parse_volume, self._on_change),
            Informer(Query(kinds.STORAGE_CLASS), volumes.parse_class, self._on_change),
        ]
        self._storage = volumes.Storage(*cast(list[Any], self._informers))
        self._is_needed = asyncio.Event()
        self._enqueue = enqueue
        self._waiting: set[Key] = set()
        """The jobs that have a pod with a claim and no node."""

    async def run(self, client: Client) -> None:
        await self._is_needed.wait()
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers:
                tasks.create_task(informer.run(client))

    async def of(self, key: Key, pods: Sequence[Pod]) -> volumes.Resolved:
        """Raises ApiError while the objects cannot be listed."""
        self.forget(key)
        if not any(pod.volume_claims for pod in pods):
            return {}
        await self._wait_for_lists()
        if any(pod.volume_claims and pod.node is None for pod in pods):
            self._waiting.add(key)
        return volumes.resolve(pods, self._storage)

    async def problem_of_claims(self, namespace: str, names: Sequence[str]) -> str | None:
        """Raises ApiError while the objects cannot be listed."""
        if names:
            await self._wait_for_lists()
        return volumes.problem_of_claims(names, namespace, self._storage)

    def forget(self, key: Key) -> None:
        self._waiting.discard(key)

    async def _wait_for_lists(self) -> None:
        self._is_needed.set()
        for informer in self._informers:
            await informer.wait_for_list()

    def _on_change(self, _old: object, _new: object) -> None:
        for key in self._waiting:
            self._enqueue(key)
