"""An immutable picture of the cluster's nodes, which the planner works on.

The nodes are divided into shards of whole super pods. An update replaces only the shards that it touches, and each
shard caches what has been computed from it. So planning on an updated snapshot examines only the changed shards again.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from a5_operator.placement.nodeinfo import NodeInfo, PodUsage
from a5_operator.workloads.terms import Namespaces, PodAffinityTerm

_SHARDS = 127  # A prime spreads super pod ids evenly, whatever step they are numbered in.
MAX_CACHED_RESULTS = 32
"""The size of each of a shard's two caches. An entry takes up to about 200 bytes for each node."""

Result = TypeVar("Result")


class Shard:
    """Some whole super pods, or all the nodes that are in no super pod."""

    def __init__(self, nodes: dict[str, NodeInfo]) -> None:
        self.nodes = nodes
        self._cache: dict[Hashable, Any] = {}
        self.filter_results: dict[Hashable, Any] = {}
        """The cache of `filtering`. An updated shard inherits it, so that only its changed nodes are filtered again."""

    def updated(self, changes: Mapping[str, NodeInfo | None]) -> "Shard":
        nodes = self.nodes.copy()
        for name, info in changes.items():
            if info is None:
                del nodes[name]
            else:
                nodes[name] = info
        shard = Shard(nodes)
        shard.filter_results = self.filter_results.copy()
        return shard

    def cached(self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """Returns `function(self, *arguments)`. The function must be pure."""
        key = function, arguments
        if key not in self._cache:
            store(self._cache, key, function(self, *arguments))
        return cast(Result, self._cache[key])

    @functools.cached_property
    def anti_affinity(self) -> Mapping[PodAffinityTerm, set[str]]:
        """The terms with which the pods on these nodes keep other pods away, and the domains in which they do."""
        found = defaultdict(set)
        for info in self.nodes.values():
            for pod in info.pods:
                for term in pod.needs.anti_affinity:
                    if term.topology_key in info.node.labels:
                        found[term].add(info.node.labels[term.topology_key])
        return found


def store(cache: dict[Hashable, Any], key: Hashable, value: object) -> None:
    """Adds an entry to one of a shard's caches, and evicts the oldest entry if the cache is full."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > MAX_CACHED_RESULTS:
        del cache[next(iter(cache))]


def _shard_id(info: NodeInfo) -> int | None:
    super_pod = info.hardware.super_pod
    return None if super_pod is None else super_pod % _SHARDS


class Snapshot(Mapping[str, NodeInfo]):
    """The nodes by name.

    Any thread may read a snapshot or call `updated`. Planning fills caches that related snapshots share, so only one
    thread at a time may plan.
    """

    def __init__(self, node_infos: Iterable[NodeInfo] = (), namespaces: Namespaces | None = None) -> None:
        self.namespaces = namespaces or {}
        self._shard_ids: dict[str, int | None] = {}
        nodes: dict[int | None, dict[str, NodeInfo]] = defaultdict(dict)
        for info in node_infos:
            name = info.node.name
            self._shard_ids[name] = shard_id = _shard_id(info)
            nodes[shard_id][name] = info
        self._shards = {shard_id: Shard(members) for shard_id, members in nodes.items()}

    @classmethod
    def of(cls, nodes: "Snapshot | Iterable[NodeInfo]") -> "Snapshot":
        return nodes if isinstance(nodes, Snapshot) else cls(nodes)

    def with_namespaces(self, namespaces: Namespaces) -> "Snapshot":
        snapshot = self._of_shards(self._shards, self._shard_ids)
        snapshot.namespaces = namespaces
        return snapshot

    def _of_shards(self, shards: dict[int | None, Shard], shard_ids: dict[str, int | None]) -> "Snapshot":
        snapshot = Snapshot((), self.namespaces)
        snapshot._shards, snapshot._shard_ids = shards, shard_ids
        return snapshot

    @property
    def shards(self) -> Iterable[Shard]:
        return self._shards.values()

    def shard_of(self, super_pod: int | None) -> Shard:
        return self._shards[None if super_pod is None else super_pod % _SHARDS]

    def updated(self, changes: Mapping[str, NodeInfo | None]) -> "Snapshot":
        """Returns a snapshot with these nodes added or replaced. None removes a node."""
        by_shard: dict[int | None, dict[str, NodeInfo | None]] = defaultdict(dict)
        removed, added = [], {}
        for name, info in changes.items():
            stays = info is not None and name in self._shard_ids and self._shard_ids[name] == _shard_id(info)
            if name in self._shard_ids and not stays:
                by_shard[self._shard_ids[name]][name] = None
                removed.append(name)
            if info is not None:
                by_shard[_shard_id(info)][name] = info
                if not stays:
                    added[name] = _shard_id(info)
        # Most updates move no node to another shard, and then the index of all nodes needs no copy.
        shard_ids = self._shard_ids
        if removed or added:
            shard_ids = shard_ids.copy()
            for name in removed:
                del shard_ids[name]
            shard_ids |= added
        shards = self._shards.copy()
        for shard_id, shard_changes in by_shard.items():
            shards[shard_id] = shards.get(shard_id, Shard({})).updated(shard_changes)
        return self._of_shards(shards, shard_ids)

    def with_pods(self, added: Mapping[str, Iterable[PodUsage]]) -> "Snapshot":
        """Returns a snapshot in which each of these nodes also has these pods."""
        return self.updated({name: self[name].with_pods((*self[name].pods, *pods)) for name, pods in added.items()})

    def map_shards(self, function: Callable[[Shard], Shard]) -> "Snapshot":
        """Returns a snapshot with each shard replaced. The function must not add or remove nodes."""
        return self._of_shards({key: function(shard) for key, shard in self._shards.items()}, self._shard_ids)

    def __getitem__(self, name: str) -> NodeInfo:
        return self._shards[self._shard_ids[name]].nodes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_ids)

    def __len__(self) -> int:
        return len(self._shard_ids)
