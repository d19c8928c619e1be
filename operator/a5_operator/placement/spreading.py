"""Chooses nodes for pods that count against their own topology spread or anti-affinity.

It works in rounds, as the scheduler would: each round fills the domains up to the skew above the emptiest one. Large
super pods and racks go first, so that the pods use few of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from a5_operator.placement import packing
from a5_operator.placement.constraints import Blocks
from a5_operator.placement.interpod import Limit
from a5_operator.placement.packing import FeasibleNode

Racks = list[list[FeasibleNode]]


def choose(nodes: Sequence[FeasibleNode], pods: int, blocks: Blocks, limits: Sequence[Limit]) -> list[FeasibleNode]:
    """Returns nodes with their count of pods as slots. They are whole blocks, and fewer than `pods` if no more fit."""
    rounds = _Rounds(nodes, blocks, [limit for limit in limits if limit.counts_self])
    counts = Counter(node.name for node in rounds.run(pods))
    return [node._replace(slots=counts[node.name]) for node in nodes if node.name in counts]


class _Rounds:
    def __init__(self, nodes: Sequence[FeasibleNode], blocks: Blocks, limits: Sequence[Limit]) -> None:
        # The limit with the fewest domains goes first. It is the one that whole blocks can even out.
        self._limits = sorted(limits, key=lambda limit: len(limit.counts) if limit.follows_minimum else len(nodes) + 1)
        self._counts = [Counter(limit.counts) for limit in self._limits]
        self._most: list[int] = []
        self._blocks = blocks
        self._used = Counter[str]()
        self._cells = self._divide(nodes)

    def run(self, pods: int) -> list[FeasibleNode]:
        chosen: list[FeasibleNode] = []
        valid = overshoot = 0
        touched = [set[str]() for _ in self._limits]
        while len(chosen) < pods and overshoot < self._blocks.super_pod:
            self._most = self._allowed_counts()
            self._most[0] += overshoot * self._limits[0].follows_minimum
            before = len(chosen)
            for block in self._round():
                chosen += block
                if len(chosen) >= pods:
                    break
            # A block may be larger than the skew. It then overshoots, and the next ones must even that out.
            overshoot = overshoot + 1 if len(chosen) == before else 0
            for limit, domains in zip(self._limits, touched, strict=True):
                domains.update(
                    domain for node in chosen[before:] if (domain := limit.domain(node.info.node)) is not None
                )
            if self._blocks.super_pod == 1 or self._is_even(touched):
                valid = len(chosen)
        return chosen[:valid]

    def _allowed_counts(self) -> list[int]:
        return [limit.floor(counts) + limit.max_skew for limit, counts in zip(self._limits, self._counts, strict=True)]

    def _is_even(self, touched: list[set[str]]) -> bool:
        rows = zip(self._allowed_counts(), self._counts, touched, strict=True)
        return all(counts[domain] <= most for most, counts, domains in rows for domain in domains)

    def _divide(self, nodes: Sequence[FeasibleNode]) -> list[tuple[str | None, Racks]]:
        """Returns sets of racks to take blocks from, each with its domain of the first limit, if it is in one."""
        has_racks = any(node.info.hardware.rack is not None or node.info.hardware.stack is not None for node in nodes)
        super_pods = sorted(packing.super_pods(nodes, self._blocks, has_racks), key=lambda each: each.largest_first)
        domain_of = self._limits[0].domain
        cells: list[tuple[str | None, Racks]] = []
        for super_pod in super_pods:
            racks = [sorted(rack, key=lambda node: (-node.slots, node.name)) for rack in reversed(super_pod.racks)]
            if self._blocks.super_pod > 1:
                domains = {domain_of(node.info.node) for rack in racks for node in rack}
                cells.append((domains.pop() if len(domains) == 1 else None, racks))
                continue
            by_domain = defaultdict(list)
            for rack in racks:
                for node in rack:
                    by_domain[domain_of(node.info.node)].append(node)
            cells += [(domain, [members]) for domain, members in by_domain.items()]
        return cells

    def _round(self) -> Iterator[list[FeasibleNode]]:
        most = self._most[0] - self._blocks.super_pod
        for domain, racks in self._cells:
            blocks = self._whole_blocks(racks)
            while (domain is None or self._counts[0][domain] <= most) and (block := next(blocks, None)):
                yield block

    def _whole_blocks(self, racks: Racks) -> Iterator[list[FeasibleNode]]:
        """Nothing but the yielded blocks is counted, whenever this is suspended or ends."""
        taken: list[FeasibleNode] = []
        for rack in racks:
            for node in rack:
                while self._has_room(node):
                    self._count(node, 1)
                    taken.append(node)
                    if len(taken) == self._blocks.super_pod:
                        yield taken
                        taken = []
            while len(taken) % self._blocks.rack:
                self._count(taken.pop(), -1)
        for node in taken:
            self._count(node, -1)

    def _has_room(self, node: FeasibleNode) -> bool:
        return self._used[node.name] < node.slots and all(
            (domain := limit.domain(node.info.node)) is None or counts[domain] < most
            for limit, counts, most in zip(self._limits, self._counts, self._most, strict=True)
        )

    def _count(self, node: FeasibleNode, change: int) -> None:
        self._used[node.name] += change
        for limit, counts in zip(self._limits, self._counts, strict=True):
            if (domain := limit.domain(node.info.node)) is not None:
                counts[domain] += change
