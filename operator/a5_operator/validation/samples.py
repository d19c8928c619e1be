"""What the gangs have measured."""

from enum import StrEnum
from typing import NamedTuple

from a5_operator.validation.levels import Level


class Problem(StrEnum):
    """The most severe comes first."""

    WRONG = "wrong"
    FAILED = "failed"
    SLOW = "slow"


class Part(NamedTuple):
    node: str
    npus: tuple[int, ...] = ()
    """One physical id for an NPU, two for the link between them, and none for the whole node."""


class Sample(NamedTuple):
    """One measurement of one part, or of a pair of parts."""

    level: Level
    ends: tuple[Part, ...]
    bytes_per_second: float = 0
    link: str = ""
    """Pairs with different links are not compared: on one node some may use UB and others PCIe."""
    error: Problem | None = None
    message: str = ""


class Outcome(NamedTuple):
    """The end of one gang."""

    samples: tuple[Sample, ...] = ()
    not_run: str = ""
    """Why the gang did not get as far as the hardware. That says nothing against its nodes."""
