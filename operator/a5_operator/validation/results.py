"""Turns what the pods of one gang have printed into samples."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

import pydantic

from a5_operator.validation.levels import Level
from a5_operator.validation.samples import Outcome, Part, Problem, Sample

_WRONG_DATA = ("sums", "memory")
"""These steps fail on wrong data, and the program goes on. A failure at any other step ends it."""
_BEFORE_THE_HARDWARE = ("starting", "loading", "rank table", "topology file")
_MAX_MESSAGE = 300


class _Measurement(pydantic.BaseModel, frozen=True):
    kind: Literal["memory", "all-reduce"]
    ranks: tuple[int, ...]
    npu: Annotated[int, pydantic.Field(ge=0, le=63)]
    bytes_per_second: Annotated[int, pydantic.Field(ge=0, lt=2**63)]
    correct: bool
    layer: int | None = None
    link: str | None = None


class _Failure(pydantic.BaseModel, frozen=True):
    step: str
    message: str


class PodReport(pydantic.BaseModel, frozen=True):
    """The output of `a5-preflight --measure`."""

    measurements: tuple[_Measurement, ...]
    failures: tuple[_Failure, ...]
    code: str | None = None

    @property
    def fatal(self) -> _Failure | None:
        return next((failure for failure in self.failures if failure.step not in _WRONG_DATA), None)


def parse(log: str) -> PodReport | None:
    """The report is one line, and CANN may print others around it."""
    for line in reversed(log.split("\n")):
        if line.startswith("{"):
            with contextlib.suppress(pydantic.ValidationError):
                return PodReport.model_validate_json(line)
    return None


def sentence(text: str) -> str:
    words = " ".join(text.split()).rstrip(".")
    return f"{words[:_MAX_MESSAGE]}..." if len(words) > _MAX_MESSAGE else f"{words}."


def not_run(why: str) -> Outcome:
    return Outcome(not_run=sentence(why))


def failed(level: Level, nodes: list[str], why: str) -> Outcome:
    return Outcome((Sample(level, tuple(map(Part, nodes)), error=Problem.FAILED, message=sentence(why)),))


def outcome(level: Level, nodes: list[str], reports: Mapping[str, PodReport]) -> Outcome:
    """`reports` are by node. One may be missing if the other has a fatal failure."""
    samples = tuple(_samples(level, nodes, reports)) if len(reports) == len(nodes) else ()
    for node, report in reports.items():
        if failure := report.fatal:
            why = f"On {node}, {failure.step} failed{f' with {report.code}' if report.code else ''}: {failure.message}"
            if failure.step.startswith(_BEFORE_THE_HARDWARE):
                return not_run(why)
            return Outcome(samples + failed(level, nodes, why).samples)
    # The program checks sums before it measures too, and an error there must not go unnoticed.
    if any(report.failures for report in reports.values()) and not any(sample.error for sample in samples):
        samples += (Sample(level, tuple(map(Part, nodes)), error=Problem.WRONG),)
    return Outcome(samples) if samples else not_run("The pods have reported no measurement")


def _samples(level: Level, nodes: list[str], reports: Mapping[str, PodReport]) -> Iterator[Sample]:
    """Every rank of a group reports it. The group has the lowest of their bandwidths, and any one's wrong sums."""
    groups: dict[tuple[str, tuple[int, ...]], list[tuple[str, _Measurement]]] = defaultdict(list)
    for node, report in reports.items():
        for each in report.measurements:
            groups[each.kind, each.ranks].append((node, each))
    all_ranks = {rank for _, ranks in groups for rank in ranks}
    for (kind, ranks), members in groups.items():
        if len(members) != len(ranks):
            continue
        first = members[0][1]
        ends = [Part(node, (each.npu,)) for node, each in members] if len(ranks) <= 2 else map(Part, nodes)
        sample = Sample(
            Level.MEMORY if kind == "memory" else level,
            tuple(sorted(ends)),
            min(each.bytes_per_second for _, each in members),
            "" if first.layer is None else f"layer {first.layer} {first.link or ''}".strip(),
            None if all(each.correct for _, each in members) else Problem.WRONG,
        )
        yield sample
        if len(ranks) == len(all_ranks) == 2:  # This pair is the whole gang.
            yield sample._replace(ends=tuple(sorted(map(Part, nodes))))
        elif len(ranks) == 2 and len(nodes) == 1 and not sample.error:
            # Within a node two NPUs have a link of their own, which may be slow while both are sound.
            yield sample._replace(ends=(Part(nodes[0], tuple(sorted(each.npu for _, each in members))),))
