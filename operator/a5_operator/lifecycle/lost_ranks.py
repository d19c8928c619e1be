"""Decides what follows when a job that restarts by making its pods again loses one rank.

The other ranks would wait for it until HCCL times out, which takes half an hour by default.
"""

import dataclasses

from a5_operator.api import keys, meta, ranktable
from a5_operator.api.ranktable import Phase
from a5_operator.api.reasons import Reason
from a5_operator.api.restarts import Cause
from a5_operator.errors import counted
from a5_operator.lifecycle import interruptions, restarts
from a5_operator.lifecycle.state import Decision, Event, State, not_ready
from a5_operator.workloads.pods import Pod

_LOOP_CRASHES = 3
_LOOP_SECONDS = 3600


def notice(state: State) -> tuple[State, list[Event]]:
    """Records a rank that has just been lost. With the job's consent, the status then says that it restarts."""
    old, members = state.status, _members(state)
    failed_at = max((pod.failure.ended_at for pod in members if pod.failure and not pod.deleting), default=0)
    status = old.model_copy(update={"failed_at": failed_at}) if failed_at > (old.failed_at or 0) else old
    # A status without the job's time is from an earlier release, which did not record the failures that it had seen.
    was_running = old.phase is Phase.READY and old.npu_seconds is not None and len(old.pods) == state.gang.size
    is_exempt = state.gang.suspended or state.gang.info.is_loose
    if not was_running or is_exempt or has_begun_to_finish(state) or not (loss := _loss(state, members)):
        return dataclasses.replace(state, status=status), []
    cause, pod, message = loss
    status, events = interruptions.begun(status, state.now, cause, message, pod), []
    if others := _others(state, pod):
        if advice := _why_not_restarted(state, others):
            waiting = f"{counted(len(others), 'other pod')} may wait for it until HCCL times out."
            events.append(Event(Reason.RANK_LOST, f"{message} {waiting} {advice}"))
        else:
            status = not_ready(status, Reason.RESTARTING, f"{message} The other pods restart with it.")
            events.append(Event(Reason.RANK_LOST, f"{message} The gang restarts."))
    return dataclasses.replace(state, status=status), events


def step(state: State) -> Decision | None:
    """The pod that failed is left to its controller, which counts that one failure."""
    status, last = state.status, interruptions.current(state.status)
    if state.in_place or last is None or last.generation != status.generation:
        return None
    if last.cause not in (Cause.CRASH, Cause.EVICTION):
        return None
    others = _others(state, last.pod)
    if not others or not status.has_reason(Reason.RESTARTING) or _why_not_restarted(state, others):
        return None
    return Decision(status, restart=others, read_logs=last.cause is Cause.CRASH)


def has_begun_to_finish(state: State) -> bool:
    if state.gang.info.is_loose:
        return False
    return bool(state.gang.info.done) or any(pod.phase == "Succeeded" and not pod.deleting for pod in _members(state))


def _members(state: State) -> list[Pod]:
    in_table = state.status.pod_uids
    return [pod for pod in state.pods if pod.uid in in_table]


def _others(state: State, lost: str | None) -> list[Pod]:
    return [pod for pod in _members(state) if pod.name != lost and not pod.deleting and not pod.finished]


def _loss(state: State, members: list[Pod]) -> tuple[Cause, str | None, str] | None:
    # A pod that kubelet rejected never ran, so the others are only waiting for its replacement to join them.
    started = [pod for pod in members if not pod.rejected]
    if left := next((pod for pod in started if pod.deleting or (pod.disrupted and pod.finished)), None):
        return Cause.EVICTION, left.name, f"Pod {left.name} was evicted from node {left.node}, or deleted."
    seen = state.status.failed_at or 0
    if crashed := [pod for pod in started if pod.phase == "Failed" or (pod.failure and pod.failure.ended_at > seen)]:
        pod = min(crashed, key=lambda pod: (pod.failure.ended_at if pod.failure else state.now, pod.name))
        how = f" with {pod.failure.exit}" if pod.failure else ""
        return Cause.CRASH, pod.name, f"Pod {pod.name} on node {pod.node} failed{how}."
    present = {pod.uid for pod in members}
    for rank, allocation in enumerate(state.status.pods):
        if allocation.uid not in present:
            return Cause.EVICTION, None, f"The pod with pod rank {rank} is gone from node {allocation.node}."
    return None


def _why_not_restarted(state: State, others: list[Pod]) -> str | None:
    if not state.gang.settings.repair:
        return f'To have the whole gang restart at once, give the job the annotation {keys.REPAIR}: "true".'
    degraded = meta.find(state.status.conditions, ranktable.DEGRADED)
    if degraded and degraded.reason == Reason.REPAIR_PAUSED:
        return "Repairs are paused, so nothing is evicted."
    if _is_crash_loop(state):
        return "Its containers keep failing, so it is left to kubelet's backoff and to the workload's own limit."
    if any(pod.owner is None for pod in others):
        return "Pods without a controller are not deleted for you."
    return restarts.obstacle(state)


def _is_crash_loop(state: State) -> bool:
    """Making a pod again erases its containers' restarts, which are what its workload and kubelet count."""
    earlier = [each for each in state.status.interruptions if each.cause is Cause.CRASH and each.seconds is not None]
    is_frequent = len(earlier) >= _LOOP_CRASHES and state.now - earlier[-_LOOP_CRASHES].at < _LOOP_SECONDS
    return is_frequent and any(pod.failure and not pod.finished for pod in state.pods)
