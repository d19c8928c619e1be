"""Places the workloads of one file after each other, as the operator would after `kubectl apply -f`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from a5_operator.errors import UserError, counted
from a5_operator.placement import queue, services
from a5_operator.placement.capacity import IdleCluster
from a5_operator.placement.manifests import Workload
from a5_operator.placement.nodeinfo import NodeInfo
from a5_operator.placement.request import Plan, Refusal, Request
from a5_operator.placement.snapshot import Snapshot

MAX_GANGS = 1024
_AFTER_EVERY_JOB = "9999"  # The queue sorts by creation time, as text.


class Outcome(NamedTuple):
    workload: Workload
    plans: list[Plan]
    """A plan for each gang that fits."""
    refusal: Refusal | None
    """The refusal of the first gang that does not fit."""
    node_infos: list[NodeInfo]
    """The nodes with the earlier workloads on them."""

    def __str__(self) -> str:
        answer, gangs = self.refusal or joined(self.plans), self.workload.gangs
        if gangs == 1:
            return str(answer)
        if self.refusal is None:
            return f"{counted(gangs, 'replica')}, with {answer}"
        return f"There is room for {len(self.plans):,} of its {gangs:,} replicas, and not for the next. {answer}"


def joined(plans: Sequence[Plan]) -> Plan:
    assignments = tuple(assigned for plan in plans for assigned in plan.assignments)
    return Plan(assignments, tuple(dict.fromkeys(constraint for plan in plans for constraint in plan.relaxed)))


def place_first(snapshot: Snapshot, request: Request, gangs: int, spares: int) -> Plan | Refusal:
    """Answers for one of a workload's gangs. An instance of a service goes where the others fit too."""
    count = min(gangs, services.MAX_SIBLINGS + 1) if services.of(request) else 1
    pending = _pending([request] * max(count, 1))
    answer = queue.schedule(snapshot, pending, spares, reservation_seconds=0)[pending[0].key]
    return IdleCluster(snapshot, spares).explained(answer)


def _pending(requests: Iterable[Request]) -> list[queue.PendingGang]:
    return [
        queue.PendingGang(queue.QueueKey(0, _AFTER_EVERY_JOB, "", f"{position:09}"), request)
        for position, request in enumerate(requests)
    ]


def place(snapshot: Snapshot, workloads: Sequence[Workload], spares: int) -> Iterator[Outcome]:
    """A workload that does not fit takes no nodes, and later ones may still be placed."""
    if (total := sum(workload.gangs for workload in workloads)) > MAX_GANGS:
        raise UserError(
            f"the workloads have {total:,} gangs, counting each replica, and at most {MAX_GANGS:,} are placed "
            "together; ask for fewer workloads at a time"
        )
    pending = _pending(each.request for each in workloads for _ in range(each.gangs))
    scheduled = queue.schedule(snapshot, pending, spares, reservation_seconds=0)
    answers = (scheduled[gang.key] for gang in pending)
    cluster, idle = snapshot, IdleCluster(snapshot, spares)
    for workload in workloads:
        own = list(itertools.islice(answers, workload.gangs))
        plans = [answer for answer in own if isinstance(answer, Plan)]
        refusal = next((idle.explained(answer) for answer in own if isinstance(answer, Refusal)), None)
        yield Outcome(workload, plans, refusal, list(cluster.values()))
        for plan in plans:
            cluster = cluster.with_pods(plan.by_node(workload.request.usages(None)))
