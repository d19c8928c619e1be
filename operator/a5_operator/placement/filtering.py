"""Finds the nodes of a snapshot that can take some of a job's pods. The result is cached for each shard."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from a5_operator.api.npunode import Interface
from a5_operator.api.settings import ScaleOut
from a5_operator.fabric.levels import Network
from a5_operator.placement import fit, grouping
from a5_operator.placement.constraints import Constraints
from a5_operator.placement.nodeinfo import Hardware, NodeInfo, Unfit
from a5_operator.placement.packing import FeasibleNode
from a5_operator.placement.request import Excluded, Request
from a5_operator.placement.snapshot import Shard, Snapshot, store

_SPARE = Unfit("kept as spares")


class SingleNode(NamedTuple):
    """A node that holds the whole job. The fullest node sorts first, then that in the fullest super pod and rack."""

    free: int
    free_in_super_pod: int
    free_in_rack: int
    name: str
    info: NodeInfo


class Exclusion(NamedTuple):
    """The nodes that are excluded for one reason."""

    first_node: str
    detail: str
    """The detail of the first node by name."""
    nodes: int


class FilterResult:
    """What the nodes of one shard offer to one request."""

    def __init__(
        self,
        nodes: Mapping[str, NodeInfo],
        request: Request,
        constraints: Constraints,
        previous: "FilterResult | None",
    ) -> None:
        self.nodes = nodes
        old_nodes, old_outcomes = (previous.nodes, previous._outcomes) if previous else ({}, {})
        self._outcomes: dict[str, FeasibleNode | Unfit] = {
            name: old_outcomes[name] if old_nodes.get(name) is info else _filter(info, request, constraints)
            for name, info in nodes.items()
        }
        feasible = [outcome for outcome in self._outcomes.values() if type(outcome) is FeasibleNode]
        slots = [node.slots for node in feasible]
        self.total_slots, self.most_slots = sum(slots), max(slots, default=0)
        self.feasible = grouping.NodeSet(feasible, request, constraints.blocks)
        self._pods = request.pods

    @functools.cached_property
    def single_node(self) -> SingleNode | None:
        return fullest(self.feasible.nodes, self._pods) if self.most_slots >= self._pods else None

    @functools.cached_property
    def exclusions(self) -> dict[str, Exclusion]:
        """The excluded nodes by reason. Nodes without NPUs are of no interest to anyone who waits for some."""
        unfit = ((name, outcome) for name, outcome in self._outcomes.items() if isinstance(outcome, Unfit))
        return by_reason((name, outcome) for name, outcome in unfit if self.nodes[name].has_npus)


def by_reason(unfit: Iterable[tuple[str, Unfit]]) -> dict[str, Exclusion]:
    found: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, outcome in unfit:
        found[outcome.reason].append((name, outcome.detail))
    return {reason: Exclusion(*min(nodes), len(nodes)) for reason, nodes in found.items()}


def excluded(parts: Iterable[Mapping[str, Exclusion]]) -> dict[str, Excluded]:
    """Adds up the exclusions of several sets of nodes."""
    together: dict[str, list[Exclusion]] = defaultdict(list)
    for part in parts:
        for reason, exclusion in part.items():
            together[reason].append(exclusion)
    result = {}
    for reason, found in together.items():
        first, count = min(found), sum([exclusion.nodes for exclusion in found])
        example = ": ".join(filter(None, (first.first_node, first.detail)))
        result[reason] = Excluded(count, f"such as {example}" if count > 1 else example)
    return result


def filter_shards(snapshot: Snapshot, request: Request, constraints: Constraints, spares: int) -> list[FilterResult]:
    """Returns one result for each shard. The last `spares` idle nodes of each rack are excluded."""
    key = _cache_key(request, constraints, spares)
    results = []
    for shard in snapshot.shards:
        nodes = shard.cached(_with_spares_excluded, spares) if spares else shard.nodes
        result = shard.filter_results.get(key)
        if result is None or result.nodes is not nodes:
            result = FilterResult(nodes, request, constraints, result)
            store(shard.filter_results, key, result)
        results.append(result)
    return results


@functools.lru_cache(maxsize=1024)
def _cache_key(_request: Request, _constraints: Constraints, _spares: int) -> Hashable:
    """Returns one object for equal arguments. A Request is too slow to hash and compare once for every shard."""
    return object()


def _with_spares_excluded(shard: Shard, spares: int) -> dict[str, NodeInfo]:
    """The spares are the last idle, healthy nodes of each rack by name, so they stay the same while they are idle.

    A node can stand in only for one with the same interface, so a rack that has both has spares of each.
    """
    idle: dict[Hashable, list[str]] = defaultdict(list)
    for name, info in shard.nodes.items():
        hardware = info.hardware
        healthy = not (info.node.unfit or hardware.unfit or hardware.suspects or info.node.under_validation)
        is_open = hardware.rack is not None and hardware.interface is not Interface.NONE
        if healthy and is_open and sum(info.free) == hardware.npus:
            idle[hardware.super_pod, hardware.rack, hardware.interface].append(name)
    chosen = [name for names in idle.values() for name in sorted(names)[-spares:]]
    return shard.nodes | {name: shard.nodes[name].excluded(_SPARE) for name in chosen}


def _filter(info: NodeInfo, request: Request, constraints: Constraints) -> FeasibleNode | Unfit:
    slots = fit.slots(info, request, constraints.whole_meshes)
    if isinstance(slots, Unfit):
        return slots
    hardware = info.hardware
    if hardware.suspects and (unfit := _suspect_link(hardware, slots, request)):
        return unfit
    # A node whose rack or super pod is not known can still hold a block by itself.
    if slots < request.pods:
        blocks, one_memory_domain = constraints.blocks, constraints.one_memory_domain
        if hardware.rack is None and (slots < blocks.rack or one_memory_domain):
            return Unfit("in no known rack")
        if hardware.super_pod is None and (blocks.super_pod > max(slots, blocks.rack) or one_memory_domain):
            return Unfit("in no super pod")
    return FeasibleNode(slots, sum(info.free), info.node.name, info)


def _suspect_link(hardware: Hardware, slots: int, request: Request) -> Unfit | None:
    """Checks the networks that the job is sure to use. Only grouping shows whether it needs a scale-out level."""
    needed = [Network.MESH] if request.pods > 1 or request.needs.npus > 1 else []
    if slots < request.pods:
        needed.append(Network.UB)
        chosen = request.settings.scale_out is not ScaleOut.AUTO
        if chosen or hardware.super_pod is None or Network.UB not in hardware.networks:
            needed += grouping.scale_out_level(hardware, request)
    network = next((network for network in needed if network in hardware.suspects), None)
    return Unfit(f"with a suspect {network} link", hardware.suspects[network]) if network else None


def fullest(feasible: list[FeasibleNode], pods: int) -> SingleNode:
    in_rack: dict[tuple[int | None, int | None], int] = defaultdict(int)
    for _, free, _, info in feasible:
        in_rack[info.hardware.super_pod, info.hardware.rack] += free
    in_super_pod: dict[int | None, int] = defaultdict(int)
    for (super_pod, _), free in in_rack.items():
        in_super_pod[super_pod] += free

    def ranking(node: FeasibleNode) -> tuple[int, int, int, str, NodeInfo]:
        super_pod, rack = node.info.hardware.super_pod, node.info.hardware.rack
        return node.free, in_super_pod[super_pod], in_rack[super_pod, rack], node.name, node.info

    least_free = min([node.free for node in feasible if node.slots >= pods])
    return SingleNode(*min([ranking(node) for node in feasible if node.free == least_free and node.slots >= pods]))
