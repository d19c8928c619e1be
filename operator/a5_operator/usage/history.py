"""The queries for a period's usage, and what their answers come to.

Nothing here uses `increase`, which guesses at a series' first and last interval and so misses short jobs. A pod's
series give the times at which it took and returned its NPUs, and a job's give its totals since it was created. Both
come from stored objects, so they are the same after a restart and on either replica. No recording rule is needed.

A query's time grows with the samples that it reads, so each reads one day, and `merge` joins the answers.
"""

import bisect
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from a5_operator.api.restarts import Activity
from a5_operator.errors import UserError, quoted
from a5_operator.usage.period import Period
from a5_operator.usage.records import HeldTime, JobTime

_EDGE_SECONDS = 300
"""How far from a period's edge its neighbouring samples are looked for."""
_WINDOW_SECONDS = 86400
_COVERAGE_STEPS = 10_000
"""Prometheus allows 11,000."""
_JOB = "namespace, exported_namespace, job_name"
"""Prometheus renames our `namespace` if the scrape configuration has one too, and does not honor labels."""
_LABEL = re.compile(r"""\s*([a-zA-Z_][a-zA-Z0-9_]*)\s*=\s*(["']?)([^=~].*?)\2\s*""")


class Point(NamedTuple):
    time: float
    value: float


class Series(NamedTuple):
    labels: Mapping[str, str]
    points: Sequence[Point]

    @property
    def value(self) -> float:
        return self.points[-1].value

    @property
    def job(self) -> tuple[str, str]:
        namespace = self.labels.get("exported_namespace") or self.labels.get("namespace", "")
        return namespace, self.labels.get("job_name", "")

    @property
    def uid(self) -> str:
        return self.labels.get("uid", "")


class Query(NamedTuple):
    expression: str
    time: int


Answers = Mapping[str, Sequence[Series]]
"""The result of each query, under the query's name."""


def selector(labels: Sequence[str]) -> str:
    """Turns the values of --label into a PromQL selector."""
    matchers = []
    for text in labels:
        if not (found := _LABEL.fullmatch(text)) or not text.isprintable():
            raise UserError(f"--label must be NAME=VALUE, such as cluster=east, found {quoted(text)}")
        matchers.append(f"{found[1]}={json.dumps(found[3], ensure_ascii=False)}")
    return "{" + ",".join(matchers) + "}" if matchers else ""


def queries(period: Period, match: str) -> Iterator[dict[str, Query]]:
    """Yields the queries for the period's edges, and then those for each of its days."""
    around = f"a5_ranktable_npu_seconds{match}[{2 * _EDGE_SECONDS}s]"
    yield {
        "around_start": Query(around, period.start + _EDGE_SECONDS),
        "around_end": Query(around, period.end + _EDGE_SECONDS),
    }
    for window in _windows(period):
        yield _time_queries(period, window, match) | _utilization_queries(window, match)


def utilization_queries(period: Period, match: str) -> Iterator[dict[str, Query]]:
    return (_utilization_queries(window, match) for window in _windows(period))


def _windows(period: Period) -> Iterator[Period]:
    for start in range(period.start, period.end, _WINDOW_SECONDS):
        yield Period(start, min(start + _WINDOW_SECONDS, period.end))


def _time_queries(period: Period, window: Period, match: str) -> dict[str, Query]:
    # The first sample after the period still tells of its last seconds.
    after = window.end + _EDGE_SECONDS
    within, and_after = f"{match}[{window.seconds}s]", f"{match}[{window.seconds + _EDGE_SECONDS}s]"

    def latest(metric: str) -> str:
        return f"max by ({_JOB}, uid) (last_over_time({metric}{and_after}))"

    since = f"clamp_min({latest('a5_pod_held_since_timestamp_seconds')}, {period.start})"
    until = f"clamp_max({latest('a5_pod_held_until_timestamp_seconds')}, {period.end})"
    return {
        "held": Query(f"{latest('a5_pod_npus')} * ({until} - {since} > 0)", after),
        "created": Query(latest("a5_ranktable_created_timestamp_seconds"), after),
        "lowest": Query(f"min by (uid, activity) (min_over_time(a5_ranktable_npu_seconds{within}))", window.end),
        "last": Query(f"max by (uid, activity) (last_over_time(a5_ranktable_npu_seconds{within}))", window.end),
    }


def _utilization_queries(window: Period, match: str) -> dict[str, Query]:
    readings = f"a5_pod_npu_utilization_ratio{match}[{window.seconds}s]"
    return {
        "utilization_sum": Query(f"sum by (uid) (sum_over_time({readings}))", window.end),
        "utilization_count": Query(f"sum by (uid) (count_over_time({readings}))", window.end),
    }


def merge(name: str, days: Iterable[Sequence[Series]]) -> list[Series]:
    """Joins the answers to the query `name`, oldest first, into the answer for the whole period."""
    merged: dict[frozenset[tuple[str, str]], Series] = {}
    for series in itertools.chain.from_iterable(days):
        known = merged.get(key := frozenset(series.labels.items()))
        if known and name.startswith("utilization"):
            merged[key] = Series(series.labels, [Point(series.points[-1].time, known.value + series.value)])
        elif known is None or name != "lowest":
            merged[key] = series
    return list(merged.values())


def mean_utilization(answers: Answers) -> dict[str, float]:
    """Returns it for each pod that has a reading, by the pod's uid."""
    counts = {series.uid: series.value for series in answers["utilization_count"]}
    return {each.uid: each.value / counts[each.uid] for each in answers["utilization_sum"] if each.uid in counts}


def held_times(answers: Answers) -> Iterator[HeldTime]:
    utilization = mean_utilization(answers)
    # A pod that loses its owner may change its job's name, and must still count once.
    for series in {each.uid: each for each in sorted(answers["held"], key=lambda each: each.value)}.values():
        measured = series.value if series.uid in utilization else 0
        yield HeldTime(*series.job, series.value, measured, measured * utilization.get(series.uid, 0))


def job_times(period: Period, answers: Answers) -> Iterator[JobTime]:
    lowest, last, around_start, around_end = (
        _by_activity(answers[name]) for name in ("lowest", "last", "around_start", "around_end")
    )
    for job in {series.uid: series for series in answers["created"]}.values():
        seconds = {}
        for activity in Activity:
            key = job.uid, activity.lower()
            before = _total_at(period.start, job.value, around_start[key], lowest[key])
            after = _total_at(period.end, job.value, around_end[key], last[key])
            seconds[activity] = 0 if before is None or after is None else max(after - before, 0)
        yield JobTime(*job.job, seconds)


def _by_activity(found: Sequence[Series]) -> Mapping[tuple[str, str], list[Point]]:
    """Merges the points of both replicas."""
    points: dict[tuple[str, str], list[Point]] = defaultdict(list)
    for series in found:
        points[series.uid, series.labels.get("activity", "")] += series.points
    return points


def _total_at(edge: float, created: float, near: Sequence[Point], fallback: Sequence[Point]) -> float | None:
    """Interpolates a job's total between the samples on both sides of the edge."""
    if created >= edge:
        return 0
    points = sorted([*near, Point(created, 0)] if created >= edge - _EDGE_SECONDS else near)
    place = bisect.bisect_right(points, edge, key=lambda point: point.time)
    if 0 < place < len(points):
        left, right = points[place - 1], points[place]
        return left.value + (right.value - left.value) * (edge - left.time) / (right.time - left.time)
    if place:
        return points[-1].value
    return fallback[0].value if fallback else None


@dataclass(frozen=True)
class Coverage:
    """Asks in which steps of a period Prometheus has samples from a leading operator."""

    period: Period

    @property
    def step(self) -> int:
        return max(self.period.seconds // _COVERAGE_STEPS, _EDGE_SECONDS)

    @property
    def times(self) -> range:
        """The end of each step. The first step may begin before the period."""
        return range(self.period.end, self.period.start, -self.step)[::-1]

    def expression(self, match: str) -> str:
        return f"count(count_over_time(a5_ranktables_reported{match}[{self.step}s]))"

    def gaps(self, answer: Sequence[Series]) -> list[Period]:
        covered = {round(point.time) for series in answer for point in series.points}
        found: list[Period] = []
        for end in (time for time in self.times if time not in covered):
            start = found.pop().start if found and found[-1].end == end - self.step else end - self.step
            found.append(Period(max(start, self.period.start), end))
        return found
