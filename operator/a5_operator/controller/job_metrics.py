"""Exports each job's NPU-seconds, which `a5ctl usage` reads back for a period.

The figures are those of the RankTable's status, so a new leader goes on from them, with the time without a leader.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from a5_operator.api import meta
from a5_operator.api.ranktable import Phase
from a5_operator.api.restarts import Cause, NPUSeconds
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.usage import records
from a5_operator.usage.ended import RecentlyEnded

MAX_ENDED_JOBS = 2000
_LABELS = ["namespace", "job_name", "uid"]


class _Job(NamedTuple):
    labels: tuple[str, str, str]
    created: int
    spent: NPUSeconds
    hung_at: int | None
    deleted_at: float | None = None

    @classmethod
    def of(cls, table: RankTableInfo | None) -> "_Job | None":
        if table is None or table.status.npu_seconds is None:
            return None
        metadata = table.body["metadata"]
        hangs = (each.at for each in table.status.interruptions if each.cause is Cause.HANG)
        labels = metadata["namespace"], metadata["name"], table.uid
        created = meta.unix_time(metadata["creationTimestamp"])
        return cls(labels, created, table.status.npu_seconds, max(hangs, default=None))


class JobMetrics(Collector):
    def __init__(self) -> None:
        self._unfinished: dict[str, _Job] = {}
        self._ended = RecentlyEnded[_Job](MAX_ENDED_JOBS)
        self._is_leading: Callable[[], bool] = lambda: False

    def start(self, is_leading: Callable[[], bool]) -> None:
        """A leader that was frozen must not go on counting for jobs that have ended meanwhile."""
        self._is_leading = is_leading

    def stop(self) -> None:
        """Keeps the jobs that have ended, because the next leader cannot know of those that were deleted."""
        self._unfinished.clear()
        self._is_leading = lambda: False

    def on_table(self, old: RankTableInfo | None, new: RankTableInfo | None) -> None:
        now = time.time()
        before = old and self._unfinished.pop(old.uid, None)
        if old and before and (new is None or new.uid != old.uid):
            self._ended.add(old.uid, before._replace(deleted_at=now), now, now)
        if new and (job := _Job.of(new)):
            if new.status.phase is not Phase.FINISHED:
                self._unfinished[new.uid] = job
            elif _Job.of(old) != job:
                self._ended.add(new.uid, job, job.spent.since, now)

    def collect(self) -> Iterator[Metric]:
        now, is_leading = time.time(), self._is_leading()
        jobs = self._ended.by_uid(now) | (self._unfinished if is_leading else {})
        # This is a gauge, because the time of a job's end may turn out to be a moment earlier.
        text = "Seconds that the job has spent on an activity since it was created, times its NPUs."
        seconds = GaugeMetricFamily("a5_ranktable_npu_seconds", text, labels=[*_LABELS, "activity"])
        text = "When the job's RankTable was created."
        created = GaugeMetricFamily("a5_ranktable_created_timestamp_seconds", text, labels=_LABELS)
        text = "When the job was last found to hang."
        hung = GaugeMetricFamily("a5_ranktable_last_hang_timestamp_seconds", text, labels=_LABELS)
        for job in jobs.values():
            for activity, value in records.seconds_until(job.spent, job.deleted_at or now).items():
                seconds.add_metric([*job.labels, activity.lower()], value)
            created.add_metric(job.labels, job.created)
            if job.hung_at is not None:
                hung.add_metric(job.labels, job.hung_at)
        yield from (seconds, created, hung)
        if is_leading:
            yield GaugeMetricFamily("a5_ranktables_reported", "Jobs that have series of their own.", len(jobs))
