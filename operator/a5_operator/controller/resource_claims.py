"""Watches ResourceClaims and the agents' ResourceSlices. The operator writes neither.

One watch serves both the planner, which must know every allocation, and the jobs, whose tables are built from theirs.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.controller.cache import Cache
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Client, Query
from a5_operator.kube.informer import Informer, Key
from a5_operator.lifecycle.state import Claims
from a5_operator.placement import resource_claims
from a5_operator.placement.resource_claims import ResourceClaim
from a5_operator.workloads.claims import Devices, parse_stored_claim
from a5_operator.workloads.pods import Pod

_OUR_SLICES = Query(kinds.RESOURCE_SLICE, fields=f"spec.driver={keys.DRA_DRIVER}")
_DISABLED = "DRA is off. Set the chart value dra.enabled."


class _Watched(NamedTuple):
    claim: ResourceClaim
    devices: Devices


class ResourceClaims:
    def __init__(self, cache: Cache, is_enabled: bool) -> None:
        self._cache = cache
        self._is_enabled = is_enabled
        self._claims = Informer(Query(kinds.RESOURCE_CLAIM), _parse, self._on_claim)
        self._slices = Informer(_OUR_SLICES, _node_of_slice, self._on_slice)
        self._allocated_on: dict[str, dict[str, ResourceClaim]] = defaultdict(dict)
        self._slice_counts: dict[str, int] = defaultdict(int)
        self._slice_deleted_at: dict[str, int] = {}
        self._pods_of: dict[Key, list[str]] = {}
        self._job_of: dict[str, Key] = {}
        """By pod UID, the jobs that hear of a change of their pods' claims."""
        self._gated: set[Key] = set()
        """The jobs that hear of a change of any slice."""

    async def run(self, client: Client) -> None:
        async def announce(has_synced: asyncio.Event) -> None:
            await has_synced.wait()
            self._enqueue(self._pods_of)

        async with asyncio.TaskGroup() as tasks:
            for informer in (self._claims, self._slices) if self._is_enabled else ():
                tasks.create_task(informer.run(client))
                tasks.create_task(announce(informer.has_synced))

    async def wait_for_first_lists(self) -> None:
        """If they fail, only the jobs on claims wait."""
        for informer in (self._claims, self._slices) if self._is_enabled else ():
            with contextlib.suppress(ApiError):
                await informer.wait_for_list()

    def allocated_on(self, node: str) -> Collection[ResourceClaim]:
        return self._allocated_on.get(node, {}).values()

    def pods_about_to_bind(self, node: str) -> list[Pod]:
        """Returns the labelled pods whose claims have NPUs of the node. The scheduler allocates before it binds."""
        found = []
        for claim in self.allocated_on(node):
            pod = claim.owner and self._cache.pods.get(Key(claim.namespace, claim.owner.name))
            if pod and pod.node is None and claim.belongs_to(pod.uid):
                found.append(pod)
        return found

    def of(self, key: Key, pods: Sequence[Pod], planned_nodes: Iterable[str]) -> Claims:
        """Returns what one job must know, and has the job run again when that changes."""
        self.forget(key)
        if not self._is_enabled:
            return Claims(problem=_DISABLED)
        self._pods_of[key] = [pod.uid for pod in pods]
        self._job_of |= dict.fromkeys(self._pods_of[key], key)
        for informer in (self._claims, self._slices):
            if not informer.has_synced.is_set():
                return Claims(problem=str(informer.error or "they have not been listed yet"))
        without_slice = {}
        if any(pod.gated and pod.needs.claim for pod in pods):
            self._gated.add(key)
            names = (name for name in planned_nodes if name not in self._slice_counts)
            without_slice = {name: self._slice_deleted_at.get(name, 0) for name in names}
        by_pod = {pod.uid: claim for pod in pods if (claim := self._claim_of(pod))}
        devices = {pod.uid: found.devices for pod in pods if pod.gated and (found := self._named_by(pod))}
        return Claims(by_pod, without_slice, devices=devices)

    def forget(self, key: Key) -> None:
        self._gated.discard(key)
        for uid in self._pods_of.pop(key, ()):
            if self._job_of.get(uid) == key:
                del self._job_of[uid]

    def _named_by(self, pod: Pod) -> _Watched | None:
        return self._claims.get(Key(pod.namespace, pod.resource_claim)) if pod.resource_claim else None

    def _claim_of(self, pod: Pod) -> ResourceClaim | None:
        if pod.resource_claim:
            return found.claim if (found := self._named_by(pod)) else None
        # The scheduler itself makes a claim for huawei.com/npu, if someone else sends such a pod to a DRA node.
        return next((claim for claim in self.allocated_on(pod.node or "") if claim.belongs_to(pod.uid)), None)

    def _on_claim(self, before: _Watched | None, after: _Watched | None) -> None:
        old, new = (each.claim if each else None for each in (before, after))
        if old and old.node:
            del self._allocated_on[old.node][old.uid]
            if not self._allocated_on[old.node]:
                del self._allocated_on[old.node]
        if new and new.node:
            self._allocated_on[new.node][new.uid] = new
        claims = [claim for claim in (old, new) if claim]
        self._cache.on_nodes(claim.node for claim in claims if claim.node)
        self._enqueue({key for claim in claims if claim.owner and (key := self._job_of.get(claim.owner.uid))})

    def _on_slice(self, old: str | None, new: str | None) -> None:
        if old is not None:
            self._slice_counts[old] -= 1
            if not self._slice_counts[old]:
                del self._slice_counts[old]
                self._slice_deleted_at[old] = int(time.time())
        if new is not None:
            self._slice_counts[new] += 1
            self._slice_deleted_at.pop(new, None)
        self._enqueue(self._gated)

    def _enqueue(self, jobs: Iterable[Key]) -> None:
        for key in jobs:
            self._cache.enqueue(key)


def _parse(body: Json) -> _Watched:
    return _Watched(resource_claims.parse(body), parse_stored_claim(body))


def _node_of_slice(body: Json) -> str:
    return str(body["spec"].get("nodeName", ""))
