"""Divides a gang into the parts that `search` places one after another."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from a5_operator.placement.constraints import Blocks, Constraints, in_pods
from a5_operator.placement.interpod import PodSets
from a5_operator.placement.nodeinfo import NodeInfo
from a5_operator.placement.request import Request
from a5_operator.workloads import blocks

Domain = Callable[[NodeInfo], Hashable]
"""Identifies the rack, the super pod or another topology domain of a node."""


class Alike(NamedTuple):
    """Pods of one pod set, in whole blocks."""

    pod_set: int
    ranks: list[int]
    blocks: Blocks


class Together(NamedTuple):
    """Parts that must all be in one domain."""

    domain: Domain
    parts: "list[Part]"
    anchor: NodeInfo | None = None
    """The node of a pod that belongs with them, and stays where it is."""


Part = Alike | Together


def super_pod_of(info: NodeInfo) -> Hashable:
    """A node in no known super pod or rack can hold a block only by itself."""
    return info.node.name if info.hardware.super_pod is None else info.hardware.super_pod


def rack_of(info: NodeInfo) -> Hashable:
    return info.node.name if info.hardware.rack is None else (info.hardware.super_pod, info.hardware.rack)


@functools.lru_cache(maxsize=64)
def by_labels(keys: tuple[str, ...]) -> Domain:
    return lambda info: tuple(map(info.node.labels.get, keys))


def leaves(parts: Iterable[Part]) -> list[Alike]:
    return [leaf for part in parts for leaf in ([part] if isinstance(part, Alike) else leaves(part.parts))]


def block_numbers(request: Request, constraints: Constraints) -> tuple[list[int], list[int]]:
    """Returns the super pod block and the rack block of each pod rank. The first has whole blocks of the second."""
    roles = [each.role._replace(blocks=constraints.kept_of(each.blocks)) for each in request.sets]
    racks = blocks.numbers(roles, 1)
    return list(map(min, blocks.numbers(roles, 0), racks)), racks


def divide(
    request: Request,
    pod_sets: PodSets,
    constraints: Constraints,
    staying: Mapping[int, NodeInfo],
    together: Sequence[tuple[Hashable, tuple[str, ...]]],
) -> list[Part]:
    """Returns the parts for the pod ranks that are not in `staying`.

    `together` has each pod set's affinity or claim, and the labels of which all sets that have it share a domain.
    """
    (sets, set_of_rank), numbers = pod_sets, block_numbers(request, constraints)

    def split(ranks: Iterable[int], level: int) -> list[Part]:
        by_block = defaultdict(list)
        for rank in ranks:
            by_block[numbers[level][rank] if level < len(numbers) else rank].append(rank)
        alike: dict[int, list[int]] = defaultdict(list)
        mixed: list[Part] = []
        for members in by_block.values():
            anchors = [staying[rank] for rank in members if rank in staying]
            if not anchors and len({set_of_rank[rank] for rank in members}) == 1:
                alike[set_of_rank[members[0]]] += members
            elif len(anchors) < len(members):
                is_one_rack = numbers[1][members[0]] == numbers[1][members[-1]]
                domain, inner = (rack_of, len(numbers)) if is_one_rack else (super_pod_of, level + 1)
                mixed.append(Together(domain, split(members, inner), next(iter(anchors), None)))
        whole: list[Part] = []
        for index, members in alike.items():
            sizes = constraints.kept_of(sets[index].blocks)._replace(**dict.fromkeys(("super_pod", "rack")[:level]))
            whole.append(Alike(index, members, in_pods(sizes, sets[index].needs.npus, len(members))))
        return _with_affinity([*mixed, *whole], together)

    return split(range(request.pods), 0)


def _with_affinity(parts: list[Part], together: Sequence[tuple[Hashable, tuple[str, ...]]]) -> list[Part]:
    found, by_affinity = [], defaultdict(list)
    for part in parts:
        (affinity, keys), *others = {together[leaf.pod_set] for leaf in leaves([part])}
        if keys and not others:
            by_affinity[affinity, keys].append(part)
        else:
            found.append(part)
    return found + [Together(by_labels(keys), members) for (_, keys), members in by_affinity.items()]
