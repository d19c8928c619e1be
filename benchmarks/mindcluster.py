"""MindCluster's two super pod policies for pods of 8 NPUs with hard affinity, as baselines.

They are written from a description of its scheduler, and are not its code. There, ties follow Go's map order;
here, a seeded generator. Sizes are in pods, and an answer is one node for each pod rank, or None.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

RACK_NODES = 8
RESERVE_NODES = 2
"""The scheduler's default for `reserve-nodes`."""

T = TypeVar("T")


class Node(NamedTuple):
    super_pod: int
    rack: int
    name: str


class Shape(NamedTuple):
    pods: int
    super_pod_block: int
    rack_block: int


Racks = list[list[Node]]
"""The free nodes of one super pod."""


def ra64_sp(free: Iterable[Node], shape: Shape, super_pod_size: int, rng: random.Random) -> list[Node] | None:
    """`chip8-node8-ra64-sp`: one rack, or else one super pod, or else several."""
    super_pods = _ascending(_tree(free, rng), _count, rng)
    if not _may_fit([_count(racks) for racks in super_pods], shape, super_pod_size):
        return None
    if shape.pods <= RACK_NODES:
        for racks in super_pods:
            if roomy := [rack for rack in racks if len(rack) >= shape.pods]:
                return _ascending(roomy, len, rng)[0][: shape.pods]
        if shape.pods == shape.rack_block:
            return None
    if shape.pods <= super_pod_size:
        for racks in super_pods:
            if _in_groups(racks, shape) >= shape.pods:
                return _fill([racks], shape, rng)
    return _fill(reversed(super_pods), shape, rng)


def _fill(super_pods: Iterable[Racks], shape: Shape, rng: random.Random) -> list[Node] | None:
    """From the last block to the first, and each from the racks with the fewest free nodes."""
    ranks: list[Node] = []
    for racks in super_pods:
        while len(ranks) < shape.pods and _in_groups(racks, shape) >= shape.super_pod_block:
            block: list[Node] = []
            for rack in _ascending(racks, len, rng):
                taken = min(_in_groups([rack], shape), shape.super_pod_block - len(block))
                block += [rack.pop() for _ in range(taken)]
            ranks = block + ranks
    return ranks if len(ranks) == shape.pods else None


def sp(free: Iterable[Node], shape: Shape, super_pod_size: int, rng: random.Random) -> list[Node] | None:
    """`chip8-node8-sp`: the super pods that blocks fill best, with the spare nodes last. Racks play no part."""
    size, wanted = shape.super_pod_block, shape.pods // shape.super_pod_block
    super_pods = [_shuffled((node for rack in racks for node in rack), rng) for racks in _tree(free, rng)]
    if not _may_fit([len(nodes) for nodes in super_pods], shape, super_pod_size):
        return None
    classes = [_classify(nodes, size) for nodes in _shuffled(super_pods, rng) if len(nodes) >= size]
    blocks: list[list[Node]] = []

    def take(nodes: list[Node], most: int, reserve: int) -> None:
        for _ in range(min(most, wanted - len(blocks), (len(nodes) - reserve) // size)):
            blocks.append([nodes.pop() for _ in range(size)])

    for found in sorted(classes, key=lambda found: (found.left_over, found.blocks)):
        if 1 <= found.blocks <= wanted - len(blocks):
            take(found.nodes, wanted, RESERVE_NODES)
    larger = [found for found in classes if found.blocks > wanted - len(blocks)]
    for found in sorted(larger, key=lambda found: (found.blocks, found.left_over)):
        take(found.nodes, wanted, RESERVE_NODES)
    for found in sorted(classes, key=lambda found: (-found.left_over, found.blocks, -len(found.nodes))):
        take(found.nodes, 1, 0)
    return [node for block in _shuffled(blocks, rng) for node in block] if len(blocks) == wanted else None


class _Class(NamedTuple):
    blocks: int
    left_over: int
    nodes: list[Node]


def _classify(nodes: list[Node], size: int) -> _Class:
    if len(nodes) < RESERVE_NODES:
        return _Class(0, len(nodes) % size, nodes)
    return _Class(*divmod(len(nodes) - RESERVE_NODES, size), nodes)


def _may_fit(counts: list[int], shape: Shape, super_pod_size: int) -> bool:
    in_blocks = sum(count - count % shape.super_pod_block for count in counts)
    return in_blocks >= shape.pods and max(counts) <= super_pod_size


def _tree(free: Iterable[Node], rng: random.Random) -> list[Racks]:
    tree: dict[int, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in _shuffled(free, rng):
        tree[node.super_pod][node.rack].append(node)
    return [list(racks.values()) for racks in tree.values()]


def _count(racks: Racks) -> int:
    return sum(map(len, racks))


def _in_groups(racks: Racks, shape: Shape) -> int:
    return sum(len(rack) - len(rack) % shape.rack_block for rack in racks)


def _shuffled(items: Iterable[T], rng: random.Random) -> list[T]:
    return sorted(items, key=lambda _: rng.random())


def _ascending(items: Iterable[T], size: Callable[[T], int], rng: random.Random) -> list[T]:
    return sorted(_shuffled(items, rng), key=size)
