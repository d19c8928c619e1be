"""Reads the queue back from the RankTables, for `a5ctl queue`."""

from collections.abc import Iterable
from dataclasses import dataclass

from a5_operator.api import meta
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import Phase, PlanState, RankTable
from a5_operator.api.reasons import Reason
from a5_operator.placement.queue import QueueKey

_PAST_THE_QUEUE = (Reason.WAITING_FOR_SCHEDULER, Reason.WAITING_FOR_NPUS, Reason.NODE_NOT_READY, Reason.RESTARTING)


@dataclass(frozen=True)
class WaitingJob:
    position: int | None
    """Counts from 1. None for a job that is not in the queue yet."""
    table: RankTable
    seconds: int | None
    """How long it has not been ready. None until the operator has looked at it."""

    @property
    def npus(self) -> int | None:
        """None where the spec has no pod sets, as under an earlier release."""
        pod_sets = self.table.spec.pod_sets
        return sum(each.count * each.needs.npus for each in pod_sets) if pod_sets else None

    def json_object(self) -> Json:
        table, ready = self.table, self.table.status.ready
        return {
            "position": self.position,
            "namespace": table.metadata.namespace,
            "job": table.metadata.name,
            "kind": table.spec.workload.kind,
            "workload": table.spec.workload.name,
            "priority": table.spec.priority or 0,
            "submitted": table.spec.submitted,
            "holds_nodes": _holds_nodes(table),
            "pods": table.spec.pods,
            "npus": self.npus,
            "waited_seconds": self.seconds,
            "reason": ready and ready.reason,
            "message": ready and ready.message,
        }


def waiting_jobs(tables: Iterable[RankTable], now: int) -> list[WaitingJob]:
    """The queue in the order of `queue.schedule`, and then the jobs that are not in it yet."""
    waiting = sorted(
        filter(_waits, tables), key=lambda table: (not _is_queued(table), not _holds_nodes(table), _key(table))
    )
    return [
        WaitingJob(position if _is_queued(table) else None, table, _waited(table, now))
        for position, table in enumerate(waiting, 1)
    ]


def _waits(table: RankTable) -> bool:
    return table.status.phase is Phase.WAITING and not table.status.has_reason(*_PAST_THE_QUEUE)


def _is_queued(table: RankTable) -> bool:
    return table.status.has_reason(Reason.WAITING_FOR_CAPACITY)


def _holds_nodes(table: RankTable) -> bool:
    """Whether it is a repair whose other nodes are still reserved."""
    plan = table.status.plan
    return plan is not None and plan.state is PlanState.REPAIRING and len(plan.nodes) == table.spec.pods


def _key(table: RankTable) -> QueueKey:
    spec, metadata = table.spec, table.metadata
    return QueueKey(-(spec.priority or 0), spec.submitted or "", metadata.namespace or "", metadata.name)


def _waited(table: RankTable, now: int) -> int | None:
    ready = table.status.ready
    since = meta.unix_time(ready.last_transition_time if ready else None)
    return max(now - since, 0) if since else None  # The operator's clock may be ahead of ours.
