"""The scheduler's cache: what each node has left. An event marks its nodes, and only those are worked out again."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from a5_operator.controller.cache import Cache
from a5_operator.controller.neighbours import UNLABELLED, Neighbours
from a5_operator.controller.resource_claims import ResourceClaims
from a5_operator.kube import parallel
from a5_operator.kube.client import Client
from a5_operator.kube.informer import Key
from a5_operator.placement import occupancy
from a5_operator.placement.nodes import with_suspects
from a5_operator.placement.occupancy import Reservation, UnlabelledPod
from a5_operator.placement.queue import QueueKey
from a5_operator.placement.snapshot import Snapshot

UNLABELLED_SECONDS = 10.0
"""Unlabelled pods are not watched. What a list has shown of them is believed this long."""
_PAGE = 500


class NodeCache:
    def __init__(self, client: Client, cache: Cache, claims: ResourceClaims, on_change: Callable[[], None]) -> None:
        self._client = client
        self._cache = cache
        self._claims = claims
        self._on_change = on_change
        self._snapshot = Snapshot(())
        self._dirty: set[str] = set()
        self._assumed: dict[Key, Reservation] = {}
        self._reservations: dict[Key, Reservation] = {}
        self._reserved_on: dict[str, dict[Key, Reservation]] = defaultdict(dict)
        self._queue_keys: dict[str, QueueKey] = {}
        self._unlabelled: dict[str, list[UnlabelledPod]] = {}
        self._listed_at: dict[str, float] = {}
        """When each node's unlabelled pods were listed, oldest first."""
        self._has_few_unlabelled = True
        self._namespaces_changed = True
        self.neighbours = Neighbours(client, UNLABELLED_SECONDS, self._dirty_nodes)
        cache.on_nodes, cache.on_reservation = self._mark, self._update_reservation
        cache.on_namespaces = self._mark_namespaces

    def snapshot(self) -> Snapshot:
        """The same object as last time, unless some node has changed in a way that matters to a plan."""
        names = self._dirty
        nodes = self._cache.nodes_named(names)
        npu_nodes = with_suspects(self._cache.npu_nodes_named(names), self._cache.network_faults.values())
        changes = {}
        for name in names:
            reserved, claims = self._reserved_on.get(name, {}).values(), self._claims.allocated_on(name)
            pods = self._cache.pods_on(name) + self._claims.pods_about_to_bind(name)
            unlabelled = {pod.uid: pod for pod in (*self.neighbours.on(name), *self._unlabelled.get(name, ()))}.values()
            info = None
            if name in nodes:
                info = occupancy.node_info(
                    nodes[name],
                    npu_nodes.get(name),
                    pods,
                    reserved,
                    self._queue_keys,
                    unlabelled,
                    self._cache.departed,
                    claims,
                )
            if info != self._snapshot.get(name):
                changes[name] = info
        if changes:
            self._snapshot = self._snapshot.updated(changes)
        if self._namespaces_changed:
            namespaces = {key.name: labels for key, labels in self._cache.namespaces.items()}
            self._snapshot = self._snapshot.with_namespaces(namespaces)
        self._dirty, self._namespaces_changed = set(), False
        return self._snapshot

    def assume(self, key: Key, reservation: Reservation | None) -> None:
        """Counts a plan that is not stored yet, in place of the job's stored one. None ends that."""
        if reservation is None:
            self._assumed.pop(key, None)
        else:
            self._assumed[key] = reservation
        self._update_reservation(key)

    def not_listed_since(self, names: Iterable[str], since: float) -> set[str]:
        return {name for name in names if self._listed_at.get(name, since - 1) < since}

    def seconds_to_expiry(self) -> float | None:
        oldest = next((listed_at for name, listed_at in self._listed_at.items() if name in self._unlabelled), None)
        own = oldest and oldest + UNLABELLED_SECONDS - time.monotonic()
        return min((each for each in (own, self.neighbours.seconds_to_expiry()) if each is not None), default=None)

    def expire_unlabelled_pods(self) -> None:
        cutoff = time.monotonic() - UNLABELLED_SECONDS
        for name in [name for name, listed_at in self._listed_at.items() if listed_at <= cutoff]:
            del self._listed_at[name]
            if self._unlabelled.pop(name, None):
                self._dirty.add(name)

    async def list_unlabelled_pods(self, names: Collection[str] | None) -> None:
        """Learns what other pods take of these nodes, or of all nodes, by the cheapest way."""
        query = UNLABELLED._replace(page=_PAGE)

        async def list_node(name: str) -> None:
            bodies = await self._client.items(query._replace(fields=f"spec.nodeName={name}", cached=True))
            self._store_unlabelled(name, list(map(UnlabelledPod.parse, bodies)))

        everywhere = names is None or len(names) > len(self._cache.nodes) // 2
        if everywhere or self._has_few_unlabelled:
            found: dict[str, list[UnlabelledPod]] = defaultdict(list)
            async for page in self._client.pages(query):
                for body in page["items"]:
                    found[body["spec"]["nodeName"]].append(UnlabelledPod.parse(body))
                self._has_few_unlabelled = sum(map(len, found.values())) < _PAGE
                if not (everywhere or self._has_few_unlabelled):
                    break
            else:
                for name in [key.name for key in self._cache.nodes]:
                    self._store_unlabelled(name, found.get(name, []))
                return
        await parallel.run(map(list_node, names or ()))

    def _store_unlabelled(self, name: str, pods: list[UnlabelledPod]) -> None:
        self._listed_at.pop(name, None)
        self._listed_at[name] = time.monotonic()
        if pods != self._unlabelled.pop(name, []):
            self._dirty.add(name)
        if pods:
            self._unlabelled[name] = pods

    def _dirty_nodes(self, names: Iterable[str]) -> None:
        self._dirty.update(names)

    def _mark_namespaces(self) -> None:
        self._namespaces_changed = True
        self._on_change()

    def _mark(self, names: Iterable[str]) -> None:
        self._dirty.update(names)
        if self._dirty:
            self._on_change()

    def _update_reservation(self, key: Key) -> None:
        table = self._cache.tables.get(key)
        old, new = self._reservations.get(key), self._assumed.get(key) or (table and table.reservation)
        if old == new:
            return
        if old:
            del self._reservations[key], self._queue_keys[old.table_uid]
            for name in set(old.nodes):
                del self._reserved_on[name][key]
        if new:
            self._reservations[key], self._queue_keys[new.table_uid] = new, new.queue_key
            for name in new.ranks_by_node:
                self._reserved_on[name][key] = new
        # The job's pods count under its queue key, also on nodes that its plan no longer names.
        self._mark(pod.node for pod in self._cache.pods_of(key) if pod.node)
        self._mark(name for each in (old, new) if each for name in each.nodes)
