"""Tells a job that waits for busy nodes from one that the cluster is too small for."""

import functools
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import TypeVar

from a5_operator.api import keys
from a5_operator.errors import counted
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.products import Product
from a5_operator.placement import nodeinfo, planner
from a5_operator.placement.nodeinfo import NodeInfo
from a5_operator.placement.request import Plan, Refusal, Request
from a5_operator.placement.snapshot import Shard, Snapshot
from a5_operator.workloads.needs import Needs, labels_read

_CONDITION_TAINTS = "node.kubernetes.io/"
_LARGEST_NODE = max(product.npus for product in Product)

Answer = TypeVar("Answer", bound=Plan | Refusal)


class IdleCluster:
    """The cluster as it would be if no pod ran, and every node and NPU were in service."""

    def __init__(self, snapshot: Snapshot, spares: int) -> None:
        self._busy, self._spares = snapshot, spares
        self._refusals: dict[Hashable, Refusal | None] = {}

    def explained(self, refusal: Answer) -> Answer:
        """Adds the idle cluster's answer to a refusal, if that is a refusal too."""
        if not isinstance(refusal, Refusal):
            return refusal
        request = refusal.request
        key = request.with_labels(labels_read(each.needs for each in request.sets))
        if key not in self._refusals:
            answer = planner.plan(self._snapshot, replace(_alone(request), avoid=frozenset()), self._spares)
            self._refusals[key] = answer if isinstance(answer, Refusal) else None
        idle = self._refusals[key]
        if idle is None or self._may_fit_on_unknown_nodes(request):
            return refusal
        return replace(refusal, on_idle_cluster=idle, cluster_size=self._size)

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return self._busy.map_shards(lambda shard: shard.cached(_idle))

    def _may_fit_on_unknown_nodes(self, request: Request) -> bool:
        """A node whose agent has not reported may be of any product, and stand in any rack."""
        sizes = self._node_sizes
        return 0 in sizes and request.npus <= sum((npus or _LARGEST_NODE) * count for npus, count in sizes.items())

    @functools.cached_property
    def _node_sizes(self) -> Counter[int]:
        return Counter(info.hardware.npus for info in self._snapshot.values() if info.has_npus)

    @functools.cached_property
    def _size(self) -> str:
        nodes = [info.hardware for info in self._snapshot.values() if info.hardware.npus]
        if not nodes:
            return "No node has NPUs. If one should, check that the agent runs there."
        racks, super_pods = Counter[object](), Counter[object]()
        for each in nodes:
            racks[each.super_pod, each.rack] += each.npus * (each.rack is not None)
            super_pods[each.super_pod] += each.npus * (each.super_pod is not None)
        largest = {
            "node": max(each.npus for each in nodes),
            "rack": max(racks.values()),
            "super pod": max(super_pods.values()),
        }
        sizes = ", ".join(f"{npus:,} in a {level}" for level, npus in largest.items() if npus)
        total = sum(each.npus for each in nodes)
        shared = sum(len(each.shared) for each in nodes)
        text = f"It has {counted(total, 'NPU')} on {counted(len(nodes), 'node')}: up to {sizes}."
        return f"{text} It divides {shared:,} of them into shares." if shared else text


def _alone(request: Request) -> Request:
    """Affinity to pods of other jobs is left out, since those may yet come."""

    def alone(needs: Needs) -> Needs:
        is_own = any(
            all(term.applies(request.namespace, each.labels, {}) for term in needs.affinity) for each in request.sets
        )
        return replace(needs, affinity=needs.affinity if is_own else (), preferences=())

    return request.with_needs(alone)


def _idle(shard: Shard) -> Shard:
    return Shard({name: _in_service(info) for name, info in shard.nodes.items()})


def _in_service(info: NodeInfo) -> NodeInfo:
    node, hardware = info.node, info.hardware
    if (
        node.unfit
        or node.taints
        or node.soft_taints
        or node.allocatable.get(keys.RESOURCE, hardware.whole_npus) != hardware.whole_npus
    ):
        taints = tuple(taint for taint in node.taints if not taint.key.startswith((_CONDITION_TAINTS, keys.VALIDATION)))
        allocatable = {**node.allocatable, keys.RESOURCE: hardware.whole_npus} if hardware.npus else node.allocatable
        node = replace(node, unfit=None, taints=taints, soft_taints=(), allocatable=allocatable)
    if hardware.npus and (hardware.unfit or hardware.suspects or hardware.usable_npus < hardware.whole_npus):
        size = hardware.mesh_size or hardware.npus
        meshes = tuple(
            frozenset(map(PhysicalId, range(first, first + size))) - hardware.shared
            for first in range(0, hardware.npus, size)
        )
        hardware = replace(hardware, meshes=meshes, mesh_size=size, suspects={}, unfit=None)
    return nodeinfo.of(node, hardware)
