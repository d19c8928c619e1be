"""Reschedules a job, and reuses its previous nodes where it can.

A pod that cannot keep its node goes to another node of its rack. If there is none, its rack block moves within its
super pod, then its super pod block moves, and as a last resort the whole job is planned from scratch.

If the previous nodes can no longer form one job, as in the middle of a driver upgrade, the job keeps the compatible
subset of them that leads to the fewest moves.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.npunode import Interface
from a5_operator.placement import filtering, fit, grouping, interpod, nodeinfo, parts, planner, search
from a5_operator.placement.constraints import Blocks, Constraints, allowed
from a5_operator.placement.nodeinfo import NodeInfo
from a5_operator.placement.packing import FeasibleNode, Packer
from a5_operator.placement.parts import Domain
from a5_operator.placement.request import Assignment, Plan, Refusal, Request
from a5_operator.placement.snapshot import Snapshot

NodesByRank = dict[int, NodeInfo]
"""Nodes by pod rank."""


class PreviousPlacement(NamedTuple):
    """The job's previous placement."""

    nodes: tuple[str, ...]
    """The node of each pod rank."""
    faulty: frozenset[int] = frozenset()
    """The pod ranks that leave first when their node no longer holds all of its pods."""
    reserved: bool = True
    """Whether the nodes are still reserved for the job."""
    has_pods: bool = False
    """The job restarts in place, so its healthy pods are still on their nodes."""


def plan(nodes: Snapshot | Iterable[NodeInfo], request: Request, previous: PreviousPlacement) -> Plan | Refusal:
    """The nodes must not include the job's own pods."""
    cluster = Snapshot.of(nodes)
    snapshot = _open_to_staying_pods(cluster, request, previous) if previous.has_pods else cluster
    old_nodes = [snapshot.get(name) for name in previous.nodes]
    best: Plan | None = None
    fitting = fit.fitting_ranks(old_nodes, request, allowed(request)[-1].whole_meshes, previous.faulty)
    complete = _search if search.is_needed(snapshot, request) else _complete
    for kept in _compatible_subsets(fitting, request):
        if best and _moves(best, previous) <= request.pods - len(kept):
            break
        found = complete(snapshot, request, previous, kept)
        if found and (best is None or _moves(found, previous) < _moves(best, previous)):
            best = found
    return best or planner.plan(cluster, request)


def _open_to_staying_pods(snapshot: Snapshot, request: Request, previous: PreviousPlacement) -> Snapshot:
    """A pod that restarts in place keeps its NPUs, although its node might not give them to a new pod.

    The node may be changing its interface, the NPUs may be about to be shared, or the scheduler's first fit may now be
    another. Such a node gets room for the pods that stay, and for no others.
    """
    sets, set_of_rank, staying = request.sets, request.set_of_rank, defaultdict(list)
    for rank, name in enumerate(previous.nodes):
        if rank not in previous.faulty and name in snapshot:
            staying[name].append(rank)
    fitting = fit.fitting_ranks([snapshot.get(name) for name in previous.nodes], request, True, previous.faulty)
    changes = {}
    for name, ranks in staying.items():
        node, hardware, others = snapshot[name].node, snapshot[name].hardware, snapshot[name].pods
        if (hardware.shared or hardware.interface is not Interface.DEVICE_PLUGIN) and not fitting.keys() >= set(ranks):
            interface = Interface.DRA if sets[set_of_rank[ranks[0]]].needs.claim else Interface.DEVICE_PLUGIN
            room = {"pods": len(others) + len(ranks), keys.RESOURCE: hardware.npus}
            as_one_mesh = replace(hardware, meshes=(hardware.healthy,), shared=frozenset(), interface=interface)
            changes[name] = nodeinfo.of(replace(node, allocatable={**node.allocatable, **room}), as_one_mesh, others)
    return snapshot.updated(changes) if changes else snapshot


def _compatible_subsets(kept: NodesByRank, request: Request) -> list[NodesByRank]:
    """Returns the subsets of these pods whose nodes can form one job, the largest first."""
    nodes = {info.node.name: FeasibleNode(1, 0, info.node.name, _without_suspects(info)) for info in kept.values()}
    if len(nodes) <= 1:
        return [kept]
    subsets = []
    for group in _groups(nodes.values(), request, allowed(request)[-1]):
        names = {node.name for node in group}
        if len(names) == len(nodes):
            return [kept]
        subsets.append({rank: info for rank, info in kept.items() if info.node.name in names})
    return sorted(subsets, key=lambda subset: (-len(subset), min(subset)))


def _complete(snapshot: Snapshot, request: Request, previous: PreviousPlacement, kept: NodesByRank) -> Plan | None:
    """Finds nodes for the other pods, among those that can form a job with the kept ones."""
    if len(kept) == request.pods:
        return _plan(kept, ())
    old_nodes = [snapshot.get(name) for name in previous.nodes]
    staying = {info.node.name for info in kept.values()}
    snapshot = snapshot.updated({name: _without_suspects(snapshot[name]) for name in staying})
    for constraints in allowed(request):
        results = filtering.filter_shards(snapshot, request, constraints, spares=0)
        plans = [
            _plan(by_rank, constraints.relaxed)
            for group in _groups((node for result in results for node in result.feasible.nodes), request, constraints)
            if staying <= {node.name for node in group}
            and (by_rank := _Rescheduler(group, constraints.blocks, old_nodes, kept).run())
        ]
        if plans:
            return min(plans, key=lambda found: _moves(found, previous))
    return None


def _search(snapshot: Snapshot, request: Request, _previous: PreviousPlacement, kept: NodesByRank) -> Plan | None:
    """Like `_complete`, for any job. If blocks do not make room, the pod sets that have lost a pod move whole."""
    kept = {rank: _without_suspects(info) for rank, info in kept.items()}
    snapshot = snapshot.updated({info.node.name: info for info in kept.values()})
    if len(kept) == request.pods and interpod.hold(snapshot, request, [kept[rank].node for rank in sorted(kept)]):
        return _plan(kept, ())
    kept = interpod.still_allowed(snapshot, request, kept)
    for constraints in allowed(request):
        super_pods, racks = parts.block_numbers(request, constraints)
        tried = []
        for units in (range(request.pods), racks, super_pods, request.set_of_rank):
            broken = {units[rank] for rank in range(request.pods) if rank not in kept}
            staying = {rank: info for rank, info in kept.items() if units[rank] not in broken}
            if broken and staying and staying.keys() not in tried:
                tried.append(staying.keys())
                answer = search.Search(snapshot, request, constraints, staying=staying).run()
                nodes = [snapshot[each.node].node for each in answer.assignments] if isinstance(answer, Plan) else ()
                if isinstance(answer, Plan) and interpod.hold(snapshot, request, nodes):
                    return answer
    return None


def _without_suspects(info: NodeInfo) -> NodeInfo:
    """A suspect link keeps new pods away from a node, but it moves no pod that is already there."""
    return replace(info, hardware=replace(info.hardware, suspects={})) if info.hardware.suspects else info


def _groups(nodes: Iterable[FeasibleNode], request: Request, constraints: Constraints) -> Iterator[list[FeasibleNode]]:
    # The first of several equally good groups wins, so their order must not depend on that of the nodes.
    node_set = grouping.NodeSet(sorted(nodes, key=lambda node: node.name), request, constraints.blocks)
    return (group.nodes() for group in grouping.groups([node_set], request, constraints.one_memory_domain))


def _plan(by_rank: NodesByRank, relaxed: tuple[str, ...]) -> Plan:
    return Plan(tuple(Assignment.of(by_rank[rank]) for rank in sorted(by_rank)), relaxed)


def _moves(found: Plan, previous: PreviousPlacement) -> int:
    return sum(assigned.node != previous.nodes[rank] for rank, assigned in enumerate(found.assignments))


class _Rescheduler:
    """Assigns the pods that have lost their nodes to other nodes of one group."""

    def __init__(
        self, group: list[FeasibleNode], blocks: Blocks, old_nodes: list[NodeInfo | None], kept: NodesByRank
    ) -> None:
        self._group, self._blocks, self._old_nodes = group, blocks, old_nodes
        self._placed = dict(kept)

    def run(self) -> NodesByRank | None:
        rack, super_pod = self._blocks.rack, self._blocks.super_pod
        # Each step finishes for all pods before the next begins, so that a moving block takes no other pod's spare.
        self._move(1, within=self._rack, outer_size=rack, near=self._rack)
        self._move(rack, within=self._super_pod, outer_size=super_pod, near=self._rack)
        self._move(super_pod, within=lambda _: (), outer_size=0, near=self._super_pod)
        return self._placed if len(self._placed) == len(self._old_nodes) else None

    def _rack(self, info: NodeInfo) -> Hashable:
        """A node in no known rack can hold a block only by itself."""
        hardware = info.hardware
        alone = info.node.name if self._blocks.rack > 1 else hardware.stack
        return self._super_pod(info), alone if hardware.rack is None else hardware.rack

    def _super_pod(self, info: NodeInfo) -> Hashable:
        alone = info.hardware.super_pod is None and self._blocks.super_pod > self._blocks.rack
        return info.node.name if alone else info.hardware.super_pod

    def _move(self, size: int, within: Domain, outer_size: int, near: Domain) -> None:
        """Moves each incomplete block of `size` pods, within the domain of the enclosing block of `outer_size` pods."""
        incomplete: dict[Hashable, list[int]] = defaultdict(list)
        for first in sorted({rank - rank % size for rank in range(len(self._old_nodes)) if rank not in self._placed}):
            if not outer_size:
                incomplete[()].append(first)
            elif neighbour := self._node_of_block(first, outer_size):
                incomplete[within(neighbour)].append(first)
            for rank in range(first, first + size):
                self._placed.pop(rank, None)
        by_domain = defaultdict(list)
        for node in self._group if incomplete else ():
            by_domain[within(node.info)].append(node)
        occupied = {near(info) for info in self._placed.values()}
        used = Counter(info.node.name for info in self._placed.values())
        for domain, firsts in incomplete.items():
            # The domains that the job already occupies go first, so that it spreads no further than it must.
            for nodes in ([node for node in by_domain[domain] if near(node.info) in occupied], by_domain[domain]):
                left = [
                    node._replace(slots=node.slots - used[node.name]) for node in nodes if node.slots > used[node.name]
                ]
                packer = Packer.of(left, Blocks(size, min(size, self._blocks.rack)))
                ranks = [first + offset for first in firsts[: packer.capacity // size] for offset in range(size)]
                chosen = packer.pack(len(ranks)) if ranks else []
                self._placed.update(zip(ranks, chosen, strict=True))
                used.update(info.node.name for info in chosen)
                del firsts[: len(ranks) // size]

    def _node_of_block(self, rank: int, size: int) -> NodeInfo | None:
        """Returns a node that shows where the rank's block is. The rank's own node and NPUNode may be gone."""
        block = range(rank - rank % size, rank - rank % size + size)
        placed = (self._placed[member] for member in block if member in self._placed)
        known = (info for member in block if (info := self._old_nodes[member]) and info.hardware.npus)
        return next(placed, None) or next(known, None)
