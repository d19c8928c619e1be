"""What a preflight finds."""

from __future__ import annotations

from dataclasses import dataclass, field

from a5_operator.preflight.measurement import Measurement


@dataclass
class Failure(Exception):
    """`message` is our text. `log` is CANN's own error, in a format that the diagnosis can read."""

    step: str
    message: str
    log: str = ""
    device: int | None = None
    rank: int | None = None
    pid: int | None = None
    pair: list[int] | None = None
    """The two ranks whose all-reduce was being measured. CANN's error calls them ranks 0 and 1."""


class BadUsage(Exception):
    pass


@dataclass
class Outcome:
    source: str
    soc: str | None = None
    ranks: list[int] = field(default_factory=list)
    rank_count: int | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    measurements: list[Measurement] | None = None
    """None unless --measure was given."""
