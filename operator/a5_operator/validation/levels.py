"""The levels of the hardware that are measured, and which nodes can be paired on each."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from a5_operator.fabric.levels import Network


class Level(StrEnum):
    MEMORY = "memory"
    NODE = "node"
    STACK = "stack"
    RACK = "rack"
    SUPER_POD = "super_pod"
    SCALE_OUT = "scale_out"

    @property
    def words(self) -> str:
        return _WORDS[self]


_WORDS = {
    Level.MEMORY: "device memory",
    Level.NODE: "all-reduce within a node",
    Level.STACK: "all-reduce within a stack",
    Level.RACK: "all-reduce within a rack",
    Level.SUPER_POD: "all-reduce across a super pod",
    Level.SCALE_OUT: "all-reduce over scale-out",
}
WITHIN_NODE = (Level.MEMORY, Level.NODE)
"""A gang of one pod measures both."""
BETWEEN_NODES = (Level.STACK, Level.RACK, Level.SUPER_POD, Level.SCALE_OUT)


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    product: str
    npus: int
    super_pod: int | None = None
    rack: int | None = None
    stack: str | None = None
    has_ub: bool = False
    """UB joins it to the other nodes of its super pod."""
    scale_out: Network | None = None
    chip: str = ""
    software: tuple[str, ...] = ()
    """The topology file and the driver version, in which the nodes of one gang must agree."""
    ids: tuple[int, ...] = ()
    """The NPUs' physical ids, where they are known. They need not start at 0, and a removed card leaves a gap."""
    uses_claims: bool = False
    """The pods of a Job all ask for NPUs in one way, so the nodes of one gang must agree in this too."""

    @property
    def physical_ids(self) -> Sequence[int]:
        return self.ids or range(self.npus)

    @property
    def rack_name(self) -> str:
        return f"rack {self.rack}" + ("" if self.super_pod is None else f" of super pod {self.super_pod}")

    @property
    def inner_levels(self) -> tuple[Level, ...]:
        """The levels that are measured on the node alone. One NPU has no other to add with."""
        return WITHIN_NODE if self.npus > 1 else (Level.MEMORY,)

    def domain(self, level: Level) -> Hashable:
        """What the two nodes of a pair share on this level. It is None if the node is not on the level."""
        match level:
            case Level.STACK:
                return self.stack
            case Level.RACK:
                return None if self.rack is None else (self.super_pod, self.rack)
            case Level.SUPER_POD:
                return self.super_pod if self.has_ub else None
            case Level.SCALE_OUT:
                return level
        return self.name

    def unit(self, level: Level) -> Hashable:
        """What the two nodes of a pair must not share, since their traffic would then stay on a lower level."""
        for lower in reversed(BETWEEN_NODES[: BETWEEN_NODES.index(level)]):
            if (domain := self.domain(lower)) is not None:
                return lower, domain
        return self.name

    def network(self, level: Level) -> Network | None:
        if level in (*WITHIN_NODE, Level.STACK):
            return Network.MESH
        return Network.UB if self.has_ub and level is not Level.SCALE_OUT else self.scale_out

    def peers(self, level: Level) -> Hashable:
        """Nodes that agree in this should be equally fast on the level."""
        return self.product, self.npus, self.chip, self.network(level)

    def pool(self, level: Level) -> Hashable:
        """Nodes that agree in this can be paired on the level. It is None if the node cannot be."""
        if self.domain(level) is None or self.network(level) is None:
            return None
        return self.domain(level), self.peers(level), self.software, self.uses_claims
