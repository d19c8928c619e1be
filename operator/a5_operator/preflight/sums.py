"""The numbers that are added and copied, and the results that they must give."""

from __future__ import annotations

from collections.abc import Sequence

ELEMENTS = 4096
UNWRITTEN = -1  # No correct sum is negative.
PERIOD = 4099  # Large buffers repeat this many numbers. It is prime, so a block that lands in the wrong place shows.
_GOLDEN_RATIO = 0x9E3779B1


def inputs(rank: int, ranks: int) -> list[int]:
    # Centred on the middle rank, so that no partial sum of 65,536 ranks leaves int32, in any order.
    return [rank - ranks // 2 + element + 1 for element in range(ELEMENTS)]


def expected(ranks: int) -> list[int]:
    return [ranks * (ranks - 1) // 2 + ranks * value for value in inputs(0, ranks)]


def noise(seed: int) -> list[int]:
    """Returns one period of numbers that use all 32 bits, and that differ from those of other seeds."""
    return [(seed * PERIOD + element + 1) * _GOLDEN_RATIO % 2**32 - 2**31 for element in range(PERIOD)]


def measured(seed: int, group: Sequence[int], rank: int) -> tuple[list[int], list[int]]:
    """Returns one period of a rank's inputs to a measured all-reduce, and of the sums that its group must get."""
    count, middle = len(group), group[len(group) // 2]
    # The shared part takes half of int32's range, and the ranks, centred as above, take at most a quarter.
    shared = [value // (2 * count) for value in noise(seed)]
    offsets = sum(group) - count * middle
    return [value + rank - middle for value in shared], [count * value + offsets for value in shared]
