"""Adds up jobs' and pods' NPU-seconds by job and by namespace."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from a5_operator.api.meta import Json
from a5_operator.api.restarts import Activity
from a5_operator.usage.records import HeldTime, JobTime

Record = JobTime | HeldTime


@dataclass(frozen=True)
class Usage:
    """The figures are in NPU-hours. One that is None is unknown, which is not the same as zero."""

    queued: float | None
    starting: float | None
    running: float | None
    recovering: float | None
    held: float | None
    measured: float
    busy_share: float | None

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Usage":
        jobs = [record for record in records if isinstance(record, JobTime)]
        pods = [record for record in records if isinstance(record, HeldTime)]

        def hours(activity: Activity) -> float | None:
            return sum(job.seconds.get(activity, 0) for job in jobs) / 3600 if jobs else None

        measured = sum(each.measured for each in pods)
        # A job that has only queued has held nothing. One that has run has, even if no pod of it is on record.
        is_held_known = pods or not (hours(Activity.RUNNING) or hours(Activity.RECOVERING))
        return cls(
            queued=hours(Activity.QUEUED),
            starting=hours(Activity.STARTING),
            running=hours(Activity.RUNNING),
            recovering=hours(Activity.RECOVERING),
            held=sum(each.held for each in pods) / 3600 if is_held_known else None,
            measured=measured / 3600,
            busy_share=sum(each.busy for each in pods) / measured if measured else None,
        )

    @property
    def lost(self) -> float | None:
        return None if self.starting is None or self.recovering is None else self.starting + self.recovering

    def json_object(self) -> Json:
        names = ("queued", "running", "lost", "starting", "recovering", "held", "measured")
        hours = {name: _rounded(getattr(self, name)) for name in names}
        return {"npu_hours": hours, "busy_share": _rounded(self.busy_share)}


@dataclass(frozen=True)
class Report:
    """Jobs and namespaces are in the order of their names. Jobs of one name share a row."""

    jobs: dict[tuple[str, str], Usage]
    namespaces: dict[str, Usage]
    total: Usage

    @classmethod
    def of(cls, records: Iterable[Record]) -> "Report":
        used = sorted(filter(_is_used, records), key=lambda record: (record.namespace, record.job))
        by_job, by_namespace = defaultdict(list), defaultdict(list)
        for record in used:
            by_job[record.namespace, record.job].append(record)
            by_namespace[record.namespace].append(record)
        return cls(
            {key: Usage.of(each) for key, each in by_job.items()},
            {key: Usage.of(each) for key, each in by_namespace.items()},
            Usage.of(used),
        )

    def json_object(self) -> Json:
        return {
            "jobs": [{"namespace": key[0], "job": key[1], **usage.json_object()} for key, usage in self.jobs.items()],
            "namespaces": [{"namespace": key, **usage.json_object()} for key, usage in self.namespaces.items()],
            "total": self.total.json_object(),
        }


def _is_used(record: Record) -> bool:
    return any(record.seconds.values()) if isinstance(record, JobTime) else record.held > 0


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
