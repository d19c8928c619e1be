"""Chooses the pairs of ranks whose all-reduce is measured. Every rank works out the same pairs from the same links."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, Tuple

Pair = Tuple[int, int]

PARTNERS = 3  # With three partners, a slow NPU can be told from a slow partner and from one slow link.
MAX_PAIRINGS = 5
_PROTOCOLS = {1: "ROCE", 2: "PCIE", 4: "UB_CTP", 5: "UB_TP", 6: "UB_MEM", 7: "UBOE", 9: "UB_RTP"}


class Link(NamedTuple):
    """How HCCL reaches one rank from another. The nearer link sorts first."""

    layer: int
    hops: int
    protocol: int

    def describe(self) -> str:
        name = _PROTOCOLS.get(self.protocol, f"protocol {self.protocol}")
        return name if self.hops <= 1 else f"{name}, {self.hops} hops"


UNKNOWN = Link(-1, -1, -1)  # CANN cannot list links, so the pair is taken to have one.


def candidates(ranks: int, pods: int, second_pod: int) -> list[Pair]:
    """Returns the pairs worth measuring. `second_pod` is the first rank of the second pod, in a gang of two."""
    if pods == 1:
        return list(itertools.combinations(range(ranks), 2))
    # Only pairs that cross between the nodes: the faster links inside a node would hide a slow link between them.
    return list(zip(range(second_pod), range(second_pod, ranks))) if pods == 2 else []


def pairings(links: Mapping[Pair, Link], ranks: int) -> list[list[Pair]]:
    """Returns lists of pairs that can run at the same time. No pair occurs twice, and nearer links come first."""
    degrees = Counter(rank for pair in links for rank in pair)
    missing = {rank: min(PARTNERS, degree) for rank, degree in degrees.items()}
    unused = set(links)
    result: list[list[Pair]] = []
    while len(result) < MAX_PAIRINGS and any(count > 0 for count in missing.values()):
        chosen: list[Pair] = []
        busy: set[int] = set()
        for pair in sorted(unused, key=lambda pair: _priority(pair, links[pair], missing, ranks)):
            if busy.isdisjoint(pair):
                chosen.append(pair)
                busy.update(pair)
        for rank in busy:
            missing[rank] -= 1
        unused.difference_update(chosen)
        result.append(sorted(chosen))
    return result


def _priority(pair: Pair, link: Link, missing: Mapping[int, int], ranks: int) -> tuple[object, ...]:
    low, high = pair
    # This is the pair's round in a round-robin tournament, in which each round leaves out at most one rank.
    rounds = ranks - 1 + ranks % 2
    tournament_round = (2 * low if high == rounds else low + high) % rounds
    return max(missing[low], missing[high]) <= 0, link, tournament_round, pair
