"""Writes a job's status, and tells its workload of each change by an Event."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from a5_operator.api import meta, ranktable
from a5_operator.api.ranktable import Phase, RankTableStatus
from a5_operator.api.reasons import Reason
from a5_operator.controller import metrics, ranktables
from a5_operator.controller.jobs import Job
from a5_operator.kube.client import ApiError
from a5_operator.kube.events import Recorder
from a5_operator.kube.informer import Key
from a5_operator.lifecycle import quota_queue
from a5_operator.placement.occupancy import RankTableInfo

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 2.0
"""Every agent of a job watches its RankTable, so news of a wait is written no more often than this."""
_URGENT = (Reason.RESTARTING, Reason.REPAIRING, Reason.HARDWARE_FAULT)
_SETBACKS = (Reason.REPLANNING, Reason.REPAIRING, Reason.PREEMPTED)
_EVENT_DELAYS: dict[str, float] = {
    Reason.WAITING_FOR_PODS: 0,
    Reason.WAITING_FOR_QUOTA: 0,
    Reason.WAITING_FOR_GATES: 0,
    Reason.WAITING_FOR_VOLUMES: 0,
    Reason.WAITING_FOR_CAPACITY: 0,
    Reason.NODE_NOT_READY: 0,
    # Jobs pass through these as they start, so they are worth an Event only if they last.
    Reason.WAITING_FOR_CLAIMS: 10,
    Reason.WAITING_FOR_SCHEDULER: 10,
    Reason.WAITING_FOR_NPUS: 10,
}


@dataclass
class StatusWriter:
    """The writer for one job."""

    tables: ranktables.RankTableClient
    events: Recorder
    enqueue: Callable[[Key, float], None]
    _quiet_until: float = float("-inf")
    _is_holding_back: bool = False
    _stopwatch: metrics.Stopwatch = field(default_factory=metrics.Stopwatch)

    async def write(self, job: Job, status: RankTableStatus) -> RankTableInfo:
        """Returns the table as it is now stored. A change of words alone may be put off."""
        table, old = job.table, job.table.status
        status = ranktables.as_stored(table, status)
        if seconds := self._seconds_to_hold_back(old, status):
            self.enqueue(job.key, seconds)
            return table
        if status == old:
            return table
        try:
            written = await self.tables.update_status(table, status)
        except ApiError as error:
            if error.status not in ranktables.PASSING_FAILURES:
                message = f"The RankTable's status cannot be stored: {error}"
                self.events.record(job.workload, Reason.FAILED_UPDATE, message, warning=True)
            raise
        self._quiet_until = time.monotonic() + _QUIET_SECONDS
        self._stopwatch.written(table, status)
        for condition in status.conditions:
            self._announce(job, status, condition, meta.find(old.conditions, condition.type))
        return written

    def _seconds_to_hold_back(self, old: RankTableStatus, new: RankTableStatus) -> float:
        is_urgent = any(each.reason in _URGENT for each in new.conditions if each not in old.conditions)
        # The webhook refuses pods by these reasons.
        is_urgent |= old.has_reason(*quota_queue.REASONS) != new.has_reason(*quota_queue.REASONS)
        words = {"conditions": old.conditions, "reason": old.reason, "summary": old.summary}
        # A new job's time starts with its first status, and is no reason to write one.
        only_words = new != old and new.model_copy(update=words | ({} if old.ready else {"npu_seconds": None})) == old
        was_holding_back, self._is_holding_back = self._is_holding_back, False
        if not only_words or new.phase is not Phase.WAITING or is_urgent:
            return 0
        # Pods and claims are missing for a moment when a job starts or ends. That must not replace why it was waiting.
        if new.has_reason(Reason.WAITING_FOR_PODS, Reason.WAITING_FOR_CLAIMS) and not was_holding_back:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
        seconds = max(self._quiet_until - time.monotonic(), 0)
        self._is_holding_back = seconds > 0
        return seconds

    def _announce(self, job: Job, status: RankTableStatus, new: meta.Condition, old: meta.Condition | None) -> None:
        if old and (old.reason, old.message) == (new.reason, new.message):
            return None
        message = job.event_message(new.message)
        # Each new generation, fault or refusal has an Event of its own.
        is_occasion = new.reason in (Reason.PUBLISHED, Reason.HARDWARE_FAULT) or status.phase is Phase.BLOCKED
        is_news = is_occasion or old is None or old.reason != new.reason
        if is_news:
            fields = {"namespace": job.key.namespace, "ranktable": job.key.name, "reason": new.reason}
            _log.info("%s: %s: %s", job.key, new.reason, new.message, extra=fields)
        if new.reason in _EVENT_DELAYS:
            return self.events.record_progress(
                job.workload, job.key.name, new.reason, message, _EVENT_DELAYS[new.reason]
            )
        if new.type == ranktable.READY:
            self.events.end_progress(job.workload, job.key.name)
        if new.holds and new.type == ranktable.READY and status.plan:
            message += f" The plan: {status.plan.summary}"
        if is_news:
            warning = status.phase is Phase.BLOCKED or new.type == ranktable.DEGRADED or new.reason in _SETBACKS
            self.events.record(job.workload, new.reason, message, warning)
