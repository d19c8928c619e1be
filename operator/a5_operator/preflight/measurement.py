"""What one rank has measured, and the arithmetic that turns times into a bandwidth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

MEMORY, ALL_REDUCE = "memory", "all-reduce"


class Measurement(NamedTuple):
    """`ranks` took part, and `rank` reports. `npu` is its physical id. Only a pair has a `layer` and a `link`."""

    kind: str
    ranks: list[int]
    rank: int
    npu: int | None
    bytes_per_second: int
    correct: bool
    layer: int | None = None
    link: str | None = None


def bytes_moved(kind: str, size: int, ranks: int) -> float:
    """Returns the bytes that one operation on a buffer of `size` bytes moves for each rank.

    A copy reads and writes every byte. An all-reduce sends all but the rank's own share twice, first to add it and then
    to spread the sums, which gives the bus bandwidth.
    """
    return 2 * size if kind == MEMORY else 2 * size * (ranks - 1) / ranks


def bandwidth(moved: float, seconds: Sequence[float]) -> int:
    """Returns bytes per second from the median time. The first sample is warm-up, and does not count."""
    ordered = sorted(seconds[1:])
    return round(moved / max(ordered[len(ordered) // 2], 1e-9))
