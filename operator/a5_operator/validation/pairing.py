"""Chooses the pairs of one round."""

import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

from a5_operator.validation.levels import Level, Node

_CANDIDATES = 32
"""A node's partner is the best of this many, so that the cost stays linear in the cluster."""


def pairs(
    level: Level,
    nodes: Sequence[Node],
    unsettled: Collection[str],
    doubted: Collection[str],
    met: Mapping[str, Sequence[Node]],
    chance: random.Random,
) -> list[tuple[Node, Node]]:
    """Gives as many unsettled nodes as it can a partner: a new one, that is not doubted, and from a new unit."""
    pools: dict[Hashable, list[Node]] = defaultdict(list)
    for node in chance.sample(nodes, len(nodes)):
        if (pool := node.pool(level)) is not None:
            pools[pool].append(node)
    units = {node.name: node.unit(level) for node in nodes}

    def cost(node: Node, other: Node) -> tuple[bool, ...]:
        earlier = met[node.name]
        unit_is_known = any(each.unit(level) == units[other.name] for each in earlier)
        return other in earlier, other.name in doubted, other.name not in unsettled, unit_is_known

    found = []
    for members in pools.values():
        members.sort(key=lambda node: (node.name not in unsettled, len(met[node.name])))
        free = {node.name: node for node in members}
        for node in members:
            if node.name in unsettled and node.name in free:
                others = (other for other in free.values() if units[other.name] != units[node.name])
                if ranked := [(cost(node, other), other) for other in itertools.islice(others, _CANDIDATES)]:
                    partner = min(ranked, key=lambda item: item[0])[1]
                    found.append((free.pop(node.name), free.pop(partner.name)))
    return found
