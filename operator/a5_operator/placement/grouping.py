"""Sorts feasible nodes into groups. Any nodes of one group can be in one job together.

The nodes of a job must have the same topology file, driver version and chip variant. They must also share a scale-out
network, or the UB fabric of one super pod.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from a5_operator.fabric.levels import Network
from a5_operator.placement import packing
from a5_operator.placement.constraints import Blocks
from a5_operator.placement.nodeinfo import Hardware, NodeInfo
from a5_operator.placement.packing import FeasibleNode, Packer, SuperPod
from a5_operator.placement.request import Request

RACKS_IN_MEMORY_DOMAIN = 16

Item = TypeVar("Item")


class NodeClass(NamedTuple):
    """All that decides which groups across super pods a node is in. A cluster has few classes, and often only one."""

    kind: tuple[str, ...]
    networks: frozenset[Network]
    in_super_pod: bool
    in_rack_or_stack: bool


class NodeSet:
    """The feasible nodes of some whole super pods. It caches its part of each group."""

    def __init__(self, nodes: list[FeasibleNode], request: Request, blocks: Blocks) -> None:
        self.nodes, self._request, self._blocks = nodes, request, blocks
        self._super_pods: dict[frozenset[NodeClass], list[SuperPod]] = {}
        self._fabric_groups: dict[tuple[str, ...], list[Group]] = {}

    @functools.cached_property
    def by_class(self) -> dict[NodeClass, list[FeasibleNode]]:
        found = defaultdict(list)
        for node in self.nodes:
            hardware = node.info.hardware
            networks = _trusted_networks(hardware, self._request) if hardware.suspects else hardware.networks
            in_rack_or_stack = hardware.rack is not None or hardware.stack is not None
            found[hardware.kind, networks, hardware.super_pod is not None, in_rack_or_stack].append(node)
        return {NodeClass(*key): nodes for key, nodes in found.items()}

    def members(self, classes: frozenset[NodeClass]) -> list[FeasibleNode]:
        return [node for node_class, nodes in self.by_class.items() if node_class in classes for node in nodes]

    def super_pods(self, classes: frozenset[NodeClass]) -> list[SuperPod]:
        found = self._super_pods.get(classes)
        if found is None:
            has_racks = any(node_class.in_rack_or_stack for node_class in classes)
            found = self._super_pods[classes] = packing.super_pods(self.members(classes), self._blocks, has_racks)
        return found

    def fabric_groups(self, kind: tuple[str, ...]) -> "list[Group]":
        """Returns a group for the UB fabric of each super pod. UB is not known to join nodes outside a super pod."""
        if kind not in self._fabric_groups:
            on_fabric = [
                node
                for node in self.nodes
                if (hardware := node.info.hardware).kind == kind
                and hardware.super_pod is not None
                and Network.UB in hardware.networks
            ]
            parts = self._subsets(on_fabric, lambda node: node.info.hardware.super_pod)
            self._fabric_groups[kind] = [Group([part], part.by_class, self._request.pods) for part in parts]
        return self._fabric_groups[kind]

    @functools.cached_property
    def memory_domain_groups(self) -> "list[Group]":
        domains = self._subsets(self.nodes, _memory_domain)
        return [group for domain in domains for group in groups([domain], self._request, one_memory_domain=False)]

    def _subsets(self, nodes: list[FeasibleNode], key: Callable[[FeasibleNode], Hashable]) -> "list[NodeSet]":
        return [NodeSet(part, self._request, self._blocks) for part in _split(nodes, key)]


class Group:
    """The nodes of some classes, in some node sets."""

    def __init__(self, node_sets: Sequence[NodeSet], classes: Iterable[NodeClass], pods: int) -> None:
        self._node_sets, self._classes, self._pods = node_sets, frozenset(classes), pods

    def nodes(self) -> list[FeasibleNode]:
        return [node for node_set in self._node_sets for node in node_set.members(self._classes)]

    @functools.cached_property
    def _packer(self) -> Packer:
        return Packer([found for node_set in self._node_sets for found in node_set.super_pods(self._classes)])

    @functools.cached_property
    def capacity(self) -> int:
        """The pods that the group holds in whole blocks."""
        return self._packer.capacity

    @functools.cached_property
    def assignment(self) -> list[NodeInfo]:
        """A node for each pod rank. The job must not be larger than the capacity."""
        return self._packer.pack(self._pods)


def groups(node_sets: Sequence[NodeSet], request: Request, one_memory_domain: bool) -> Iterator[Group]:
    """Groups may overlap. No super pod may be in more than one of the node sets."""
    if one_memory_domain:
        for node_set in node_sets:
            yield from node_set.memory_domain_groups
        return
    all_classes: dict[NodeClass, object] = {}
    for node_set in node_sets:
        all_classes.update(node_set.by_class)
    for same_kind in _split(all_classes, lambda node_class: node_class.kind):
        for network in request.settings.scale_out.candidates:
            connected = [node_class for node_class in same_kind if network in node_class.networks]
            if connected:
                yield Group(node_sets, connected, request.pods)
            # Nodes outside any super pod are packed as if they formed one, which makes them look closer than they
            # are. So the nodes inside and outside super pods are also tried apart, and the spread decides.
            if len(parts := _split(connected, lambda node_class: node_class.in_super_pod)) > 1:
                yield from (Group(node_sets, part, request.pods) for part in parts)
            if len(connected) == len(same_kind):
                break
        else:
            for node_set in node_sets:
                yield from node_set.fabric_groups(same_kind[0].kind)


def scale_out_level(hardware: Hardware, request: Request) -> list[Network]:
    """Returns the level, if any, that a rank table on such nodes gets. That choice ignores suspect links."""
    return [network for network in request.settings.scale_out.candidates if network in hardware.networks][:1]


def _trusted_networks(hardware: Hardware, request: Request) -> frozenset[Network]:
    """If the level that the rank table would get is suspect, no other scale-out network can replace it."""
    if hardware.suspects.keys().isdisjoint(scale_out_level(hardware, request)):
        return hardware.networks.difference(hardware.suspects)
    return frozenset()


def _memory_domain(node: FeasibleNode) -> Hashable:
    hardware = node.info.hardware
    return hardware.kind, hardware.super_pod, (hardware.rack or 0) // RACKS_IN_MEMORY_DOMAIN


def _split(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())
