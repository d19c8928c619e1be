"""Finds the hardware faults of a running job, and decides whether they evict it."""

import dataclasses
import itertools
from collections.abc import Iterator

from a5_operator.api import keys, ranktable
from a5_operator.api.ranktable import JobFault, Phase, PlanState, RankTableStatus
from a5_operator.api.reasons import Reason
from a5_operator.api.restarts import AttemptState, Cause
from a5_operator.errors import counted
from a5_operator.fabric.faults import AgentFaultCode
from a5_operator.lifecycle import interruptions, lost_ranks, outages, planning, restarts
from a5_operator.lifecycle.state import Decision, State, degraded, not_ready
from a5_operator.workloads.info import number
from a5_operator.workloads.pods import Pod

_REASONS = (Reason.HARDWARE_FAULT, Reason.REPAIR_PAUSED)


def of_job(state: State) -> list[JobFault]:
    """The faults that disrupt the job come first."""
    allocations = state.status.pods
    firsts = itertools.accumulate((len(allocation.physical_ids) for allocation in allocations), initial=0)
    by_uid = {allocation.uid: (allocation, first) for allocation, first in zip(allocations, firsts, strict=False)}
    still_runs = any(pod.uid in by_uid for pod in state.running)
    found: list[JobFault] = []
    for pod in state.pods:
        # The fault may have ended a pod before it was reported.
        crashed = pod.phase == "Failed" and pod.uid in by_uid and still_runs
        if pod.node and not pod.deleting and (crashed or not pod.finished):
            allocation, first = by_uid.get(pod.uid, (None, 0))
            found += _of_pod(
                state, pod, dict(zip(allocation.physical_ids if allocation else (), itertools.count(first)))
            )
    return sorted(found, key=lambda fault: (not fault.disrupts, fault.pod_rank, fault.npu or 0, fault.code))


def _of_pod(state: State, pod: Pod, ranks: dict[int, int]) -> Iterator[JobFault]:
    node = pod.node or ""
    place = {"pod": pod.name, "pod_rank": number(pod.rank_annotations.get(keys.POD_RANK, "")) or 0, "node": node}
    if node in state.nodes and (since := state.nodes[node].lost_since) is not None:
        lost = {"code": "NodeNotReady", "disrupts": state.is_lost(node), "since": since}
        yield JobFault.model_validate(place | lost | {"rank": min(ranks.values(), default=None)})
    for fault in state.npu_nodes[node].faults if node in state.npu_nodes else ():
        if fault.npu in ranks or (fault.npu is None and ranks):
            own = {"rank": None if fault.npu is None else ranks[fault.npu], "npu": fault.npu}
            yield JobFault.model_validate(
                place | own | fault.model_dump(include={"code", "message", "disrupts", "since"})
            )


def that_evict(state: State, found: list[JobFault]) -> list[JobFault]:
    """The faults for which pods are evicted now. A restart in place is cheap enough to obey a quarantine too."""
    disruptive = [fault for fault in found if fault.disrupts]
    if not state.gang.settings.repair or restarts.obstacle(state) or _paused(state, disruptive):
        return []
    quarantines = (fault for fault in found if fault.code == AgentFaultCode.QUARANTINED and state.in_place)
    return [*disruptive, *quarantines]


def step(state: State, found: list[JobFault]) -> Decision | None:
    """Unless it can restart in place, the job loses every pod at once: those that ran on would only time out."""
    old, running = state.status, state.running
    has_succeeded = old.attempt is not None and old.attempt.state is AttemptState.SUCCEEDED
    if not running or state.gang.suspended or has_succeeded or lost_ranks.has_begun_to_finish(state):
        return None
    in_table = old.pod_uids
    if evicting := that_evict(state, found):
        cause, pod, words = Cause.HARDWARE_FAULT, evicting[0].pod, describe(evicting)
    elif (
        any(pod.uid in in_table for pod in running)
        and (drained := planning.displaced(state))
        and not outages.includes(state, drained)
        and not restarts.obstacle(state)
    ):
        cause, pod = Cause.EVICTION, drained.name
        words = f"Pod {drained.name} was evicted from {drained.node}, and cannot go back."
    else:
        return None
    status = interruptions.begun(old, state.now, cause, words, pod)
    if not state.in_place:
        # Without a plan, someone else chooses the new nodes.
        moves = ", and only those that must will move" if old.plan else ""
        message = f"{words} {counted(len(running), 'pod')} restart{moves}."
        return Decision(repairing(status, message), restart=running, read_logs=True)
    names = {fault.pod for fault in evicting}
    faulty = [pod for pod in running if pod.name in names]
    if evicting and not faulty:
        return None  # The fault has ended the pod already.
    message = f"{words} Only the pods that must move are made again, and the others restart in place."
    return Decision(repairing(status, message), restart=faulty, read_logs=bool(faulty))


def repairing(old: RankTableStatus, message: str) -> RankTableStatus:
    is_new = not old.has_reason(Reason.REPAIRING) and (old.plan is None or old.plan.state is PlanState.ACTIVE)
    plan = old.plan and planning.to_repair(old.plan)
    return not_ready(old, Reason.REPAIRING, message, plan=plan, repairs=old.repairs + is_new)


def add_to(decided: Decision, state: State, found: list[JobFault]) -> Decision:
    """Adds the faults to a decision's status."""
    status = decided.status
    conditions = tuple(condition for condition in status.conditions if condition.reason not in _REASONS)
    status = status.model_copy(update={"conditions": conditions})
    faults = tuple(found[: ranktable.MAX_FAULTS])
    if status.phase is Phase.FINISHED:
        faults = status.faults
    elif found:
        reason, advice = _advice(state, found)
        status = degraded(status, reason, f"{describe(found)} {advice}".strip())
    elif status.phase is not Phase.READY:
        faults = status.faults  # They say why the job waits.
    return dataclasses.replace(decided, status=status.model_copy(update={"faults": faults}))


def _paused(state: State, disruptive: list[JobFault]) -> int:
    return max((outages.failed_with(state, fault.since) for fault in disruptive), default=0)


def _advice(state: State, found: list[JobFault]) -> tuple[Reason, str]:
    disruptive = [fault for fault in found if fault.disrupts]
    if not disruptive:
        return Reason.HARDWARE_FAULT, "" if that_evict(state, found) else "The job keeps running."
    if not state.gang.settings.repair:
        return Reason.HARDWARE_FAULT, f'To have the job moved, give it the annotation {keys.REPAIR}: "true".'
    if obstacle := restarts.obstacle(state):
        return Reason.HARDWARE_FAULT, f"Nothing is evicted. {obstacle}"
    if count := _paused(state, disruptive):
        return Reason.REPAIR_PAUSED, (
            f"{count:,} of {state.outage.nodes:,} nodes failed together, so nothing is evicted. A node counts until "
            "it has been well for five minutes. Repair or delete them, raise the chart's "
            "operator.maxFailedPercent, or delete the job's pods."
        )
    return Reason.HARDWARE_FAULT, ""


def describe(found: list[JobFault]) -> str:
    more = f" And {len(found) - 3:,} more." if len(found) > 3 else ""
    return " ".join(map(str, found[:3])) + more
