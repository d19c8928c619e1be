"""Leads a job that restarts in place from one attempt to the next.

Running ─▶ (Saving or Freezing) ─▶ Stopping ─▶ Stopped ─▶ Running, with the next number
   └─▶ Succeeded                                  └─▶ Failed

There is one barrier for the gang: the table changes, and the next attempt starts, only after Stopped.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from a5_operator.api import keys, meta
from a5_operator.api.ranktable import JobFault, Phase, PodAllocation, RankTableStatus
from a5_operator.api.reasons import Reason
from a5_operator.api.restarts import MAX_MESSAGE, MAX_SUSPECTS, Attempt, AttemptState, Cause
from a5_operator.api.supervisors import PodReport, SupervisorState
from a5_operator.errors import counted
from a5_operator.lifecycle import faults, hangs, interruptions, planning, restarts, terminating
from a5_operator.lifecycle.state import Decision, Event, State, degraded, not_ready
from a5_operator.ranktable.build import Refused
from a5_operator.workloads import failure
from a5_operator.workloads.pods import Pod

_FREEZE_SECONDS = 30
_REPORT_SECONDS = 5
"""A fault may be reported this long after the crash that it has caused."""
_SUPERVISOR_SECONDS = 60
_STOP_SECONDS = 120
"""A pod that has not confirmed its stop this long after the grace period is made again."""
_LEFT_OUT_SECONDS = 7 * 24 * 3600
_RESTARTS_WITHOUT_PAUSE = 3
_MAX_PAUSE_SECONDS = 60
_KILLED = 137
_IDLE = (SupervisorState.WAITING, SupervisorState.STOPPED)


class _Member(NamedTuple):
    """A pod of the table."""

    rank: int
    allocation: PodAllocation
    pod: Pod | None
    report: PodReport | None

    @property
    def name(self) -> str:
        return self.pod.name if self.pod else f"with pod rank {self.rank}"

    def said(self, attempt: int, *states: SupervisorState) -> bool:
        return self.report is not None and self.report.attempt >= attempt and self.report.state in states

    def exit_code(self, attempt: int) -> int | None:
        return self.report.exit_code if self.report and self.report.attempt == attempt else None


class _Trouble(NamedTuple):
    cause: Cause
    message: str
    pod: str | None = None
    exit_code: int = 1


def advance(state: State, found: list[JobFault]) -> tuple[State, list[Event]]:
    """Takes the attempt as far as the supervisors' reports allow. `start` begins the next one."""
    if state.status.attempt is None:
        return _before_the_first(state)
    members, events = _members(state), list[Event]()
    while (attempt := state.status.attempt) is not None:
        status = _next_status(state, attempt, members, found, events)
        state = dataclasses.replace(state, status=status)
        if status.attempt is None or status.attempt.state is attempt.state:
            break
    return state, events


def interrupt(state: State, why: str, cause: Cause = Cause.OTHER) -> Decision:
    """Ends the running attempt for a change that we know of in advance."""
    assert state.status.attempt is not None
    return Decision(_interrupted(state, state.status.attempt, _Trouble(cause, f"{why}.")))


def runs(status: RankTableStatus) -> bool:
    return status.attempt is not None and status.attempt.state is AttemptState.RUNNING


def check_barrier(state: State) -> None:
    """Raises Refused while a process of the last attempt may still run."""
    if (attempt := state.status.attempt) is None or not attempt.state.is_ending:
        return
    waiting = [member for member in _members(state) if not _has_stopped(state, attempt, member)]
    doing = {AttemptState.SAVING: "save a checkpoint", AttemptState.FREEZING: "pause"}.get(attempt.state, "stop")
    # It names no count, or the status would be written again for each node that answers.
    slow = f" Pod {waiting[0].name} on node {waiting[0].allocation.node} has not confirmed that." if waiting else ""
    is_late = attempt.state is AttemptState.STOPPING and state.now >= attempt.since + state.grace_seconds
    reason = Reason.REPAIRING if state.status.has_reason(Reason.REPAIRING) else Reason.RESTARTING
    raise Refused(reason, f"{attempt.message} The ranks of attempt {attempt.number} {doing}.{slow * is_late}")


def step(state: State) -> Decision | None:
    """Makes those pods again that a restart in place cannot use."""
    status, running = state.status, state.running
    if (attempt := status.attempt) is None:
        return None
    if attempt.state is AttemptState.STOPPING and state.now >= _stop_deadline(state, attempt):
        late = {member.allocation.uid for member in _members(state) if not _has_stopped(state, attempt, member)}
        if pods := [pod for pod in running if pod.uid in late]:
            message = f"Pod {pods[0].name} has not confirmed the end of attempt {attempt.number}, and is made again."
            return Decision(not_ready(status, Reason.RESTARTING, message), restart=pods)
    left_out = {node for node in attempt.suspects if status.avoided.get(node, 0) > state.now}
    if attempt.state is AttemptState.STOPPED and (pods := [pod for pod in running if pod.node in left_out]):
        message = f"Node {pods[0].node} was the suspect in two hangs in a row, so the job leaves it."
        return Decision(faults.repairing(status, message), restart=pods)
    return None


def with_one_mode(state: State, pods: list[Pod]) -> Decision | None:
    """Supervised pods would wait for ever for the reports of the others. Raises Refused if new pods differ."""
    new = {pod.supervised: pod for pod in pods if pod.gated}
    if len(new) > 1:
        raise Refused(
            Reason.INVALID_WORKLOAD,
            f"Pod {new[True].name} restarts in place, and pod {new[False].name} does not. Give every pod template of "
            f"the gang the same {keys.RESTART}, or put it on the workload.",
        )
    if odd := [pod for pod in pods if new and pod.supervised not in new]:
        message = f"The annotation {keys.RESTART} has changed, so {counted(len(odd), 'pod')} must be made again."
        return Decision(not_ready(state.status, Reason.RESTARTING, message), restart=odd)
    return None


def start(state: State, decided: Decision) -> Decision:
    """Starts the next attempt once the table is Ready and every pod's supervisor waits for it."""
    status, last = decided.status, decided.status.attempt
    if status.phase is Phase.FINISHED:
        return dataclasses.replace(decided, status=_released(state, status))
    if not state.in_place or status.phase is not Phase.READY or decided.restart:
        return decided
    if last and (last.state is AttemptState.RUNNING or state.now < _start_time(status, last)):
        return decided
    # After the end, the containers exit. If their workload starts them again, they are new supervisors.
    ready = _IDLE if last is None or last.state is AttemptState.STOPPED else (SupervisorState.WAITING,)
    members = _members(dataclasses.replace(state, status=status))
    heard = last.number if last else -1
    if late := [member for member in members if not member.said(heard, *ready) or _is_leaving(member)]:
        return dataclasses.replace(decided, status=_with_late_supervisors(state, status, late))
    number = max(member.report.attempt for member in members if member.report) + 1
    kept = {"restarts": last.restarts, "suspects": last.suspects} if last else {}
    attempt = Attempt.model_validate({"number": number, "state": AttemptState.RUNNING, "since": state.now} | kept)
    events = list(decided.events)
    if last:
        used = f"The job has used {attempt.restarts} of {counted(state.gang.settings.max_restarts, 'restart')}"
        message = f"Attempt {number} runs with generation {status.generation} of the table. {used}."
        events.append(Event(Reason.ATTEMPT_STARTED, message, warning=False))
    return dataclasses.replace(decided, status=status.model_copy(update={"attempt": attempt}), events=events)


def deadlines(state: State, status: RankTableStatus) -> Iterator[int]:
    if state.in_place and status.phase is Phase.READY and not runs(status):
        yield _ready_since(state) + _SUPERVISOR_SECONDS
    if (attempt := status.attempt) is None:
        return
    if attempt.state.is_ending:
        waits = (state.gang.settings.checkpoint_seconds, _FREEZE_SECONDS, _REPORT_SECONDS, state.grace_seconds)
        yield from (_stop_deadline(state, attempt), *(attempt.since + seconds + 1 for seconds in waits))
    yield _start_time(status, attempt)


def _with_late_supervisors(state: State, status: RankTableStatus, late: list[_Member]) -> RankTableStatus:
    """The table must stay Ready, or the containers that the gang waits for could not start."""
    if state.now < _ready_since(state) + _SUPERVISOR_SECONDS:
        return status
    message = (
        f"No command runs, because a5-run has not reported from pod {late[0].name} on node {late[0].allocation.node}. "
        "See that pod's events and log, and check that the node's agent runs and is of this release."
    )
    return degraded(status, Reason.WAITING_FOR_SUPERVISOR, message)


def _ready_since(state: State) -> int:
    ready, attempt = state.status.ready, state.status.attempt
    since = meta.unix_time(ready.last_transition_time) if ready and ready.holds else state.now
    return max(since, attempt.since if attempt else 0)


def _before_the_first(state: State) -> tuple[State, list[Event]]:
    """No command has run yet, so a container that fails could not start its supervisor."""
    for pod in state.pods:
        ended = None if pod.deleting or pod.disrupted else pod.failure
        if ended and ended.container == pod.container and ended.ended_at > (state.status.failed_at or 0):
            message = (
                f"Pod {pod.name} failed with {ended.exit} before its command was started. {keys.RESTART}: in-place "
                "needs python3, 3.8 or later, on the image's PATH. Add it to the image, or remove the annotation."
            )
            status = state.status.model_copy(update={"failed_at": ended.ended_at})
            return dataclasses.replace(state, status=status), [Event(Reason.NO_SUPERVISOR, message)]
    return state, []


def _members(state: State) -> list[_Member]:
    pods = {pod.uid: pod for pod in state.pods}
    return [
        _Member(rank, allocation, pods.get(allocation.uid), state.reports.get(allocation.uid))
        for rank, allocation in enumerate(state.status.pods)
    ]


def _next_status(
    state: State, attempt: Attempt, members: list[_Member], found: list[JobFault], events: list[Event]
) -> RankTableStatus:
    status, waited = state.status, state.now - attempt.since
    if attempt.state is AttemptState.RUNNING:
        return _watch(state, attempt, members, found, events)
    if attempt.state is AttemptState.STOPPED:
        return _fail_if_final(state, attempt, events)
    if not attempt.state.is_ending:
        return status
    active = [member for member in members if not _has_stopped(state, attempt, member)]
    if attempt.state is AttemptState.SAVING:
        is_done = not active or waited > state.gang.settings.checkpoint_seconds
        return _in_state(state, status, AttemptState.STOPPING) if is_done else status
    if attempt.state is AttemptState.FREEZING:
        is_done = all(member.said(attempt.number, SupervisorState.FROZEN) for member in active)
        return _in_state(state, status, AttemptState.STOPPING) if is_done or waited > _FREEZE_SECONDS else status

    last = interruptions.current(status)
    if last and last.cause.is_own_failure:
        # A rank may crash of a fault, or of a peer's eviction, before we hear of that.
        evicted = [member for member in members if member.pod and member.pod.disrupted]
        if state.now < _stop_deadline(state, attempt) and (trouble := _outside_trouble(state, evicted, found)):
            message = f"{trouble.message} Before that was known: {last.message}"[:MAX_MESSAGE]
            status = interruptions.amended(status, cause=trouble.cause, message=message, pod=trouble.pod)
        elif attempt.restarts >= state.gang.settings.max_restarts and waited <= _REPORT_SECONDS:
            return status
    return status if active else _conclude(dataclasses.replace(state, status=status), attempt, members, events)


def _watch(
    state: State, attempt: Attempt, members: list[_Member], found: list[JobFault], events: list[Event]
) -> RankTableStatus:
    deciding = members[:1] if state.gang.info.ends_with_leader else members
    if all(member.exit_code(attempt.number) == 0 for member in deciding) and not any(map(_is_leaving, members)):
        return _in_state(state, state.status, AttemptState.SUCCEEDED, message="The gang has succeeded.")
    trouble = _outside_trouble(state, members, found) or _crash(attempt, members)
    seconds = state.gang.settings.hang_seconds
    if trouble is None and seconds and hangs.hangs([member.report for member in members], attempt.number):
        trouble = _Trouble(Cause.HANG, f"No rank has made progress for {seconds:,} s.")
    if trouble is None:
        return state.status
    if trouble.cause in (Cause.CRASH, Cause.EVICTION) and not state.gang.suspended:
        events.append(Event(Reason.RANK_LOST, trouble.message))
    if trouble.cause is Cause.HARDWARE_FAULT:
        state = _with_refund(state, attempt, min(fault.since for fault in found if fault.disrupts))
    return _interrupted(state, attempt, trouble)


def _with_refund(state: State, attempt: Attempt, since: int) -> State:
    """Gives back the restarts for crashes that came with a fault, but were over before it was reported."""
    old = state.status.interruptions
    caused = [each for each in old if each.cause is Cause.CRASH and each.at >= since - _REPORT_SECONDS]
    new = tuple(each.model_copy(update={"cause": Cause.HARDWARE_FAULT}) if each in caused else each for each in old)
    refunded = attempt.model_copy(update={"restarts": max(attempt.restarts - len(caused), 0)})
    return dataclasses.replace(
        state, status=state.status.model_copy(update={"interruptions": new, "attempt": refunded})
    )


def _outside_trouble(state: State, members: list[_Member], found: list[JobFault]) -> _Trouble | None:
    if evicting := faults.that_evict(state, found):
        cause = Cause.HARDWARE_FAULT if evicting[0].disrupts else Cause.QUARANTINE
        return _Trouble(cause, faults.describe(evicting), evicting[0].pod)
    if left := next(filter(_is_leaving, members), None):
        message = f"Pod {left.name} was evicted from node {left.allocation.node}, or deleted."
        return _Trouble(Cause.EVICTION, message, left.pod.name if left.pod else None)
    return None


def _is_leaving(member: _Member) -> bool:
    """When kubelet itself evicts a pod, its supervisor knows before its status does."""
    pod, is_told = member.pod, member.report is not None and member.report.terminating
    return pod is None or is_told or pod.deleting or (pod.disrupted and pod.finished)


def _crash(attempt: Attempt, members: list[_Member]) -> _Trouble | None:
    """A container that has died comes first, since it left no time of its end and the others' errors follow it."""
    for member in members:
        ended = member.pod is not None and member.pod.finished
        is_absent = member.report is not None and member.report.state is SupervisorState.ABSENT
        is_new = member.said(attempt.number, SupervisorState.WAITING) or member.said(attempt.number + 1, *_IDLE)
        if ended or is_absent or is_new:
            how = f" with {member.pod.failure.exit}" if member.pod and member.pod.failure else ""
            message = f"The container of pod {member.name} on node {member.allocation.node} ended{how}."
            return _Trouble(Cause.CRASH, message, member.name, _KILLED)
    failed = [member for member in members if member.exit_code(attempt.number)]
    if not failed:
        return None
    first = min(failed, key=lambda member: (member.report and member.report.ended_at_millis) or 0)
    code = first.exit_code(attempt.number) or 1
    message = f"The command in pod {first.name} on node {first.allocation.node} failed with exit code {code}."
    return _Trouble(Cause.CRASH, message, first.name, code)


def _interrupted(state: State, attempt: Attempt, trouble: _Trouble) -> RankTableStatus:
    is_planned = trouble.cause in (Cause.EVICTION, Cause.QUARANTINE, Cause.OTHER)
    new = AttemptState.FREEZING if trouble.cause is Cause.HANG else AttemptState.STOPPING
    if is_planned and state.gang.settings.checkpoint_signal:
        new = AttemptState.SAVING
    status = interruptions.begun(state.status, state.now, trouble.cause, trouble.message, trouble.pod)
    status = not_ready(status, Reason.RESTARTING, f"{trouble.message} Attempt {attempt.number} ends.")
    return _in_state(state, status, new, message=trouble.message[:MAX_MESSAGE], exit_code=trouble.exit_code)


def _has_stopped(state: State, attempt: Attempt, member: _Member) -> bool:
    pod, report = member.pod, member.report
    if member.said(attempt.number, *_IDLE) or (report is not None and report.state is SupervisorState.ABSENT):
        return True
    if state.is_lost(member.allocation.node) or member.allocation.node not in state.nodes:
        return True
    if pod is not None:
        return pod.finished or terminating.is_stuck(state, pod)
    # After a forced deletion the processes run on for a moment, and the agent reports the pod for as long as they do.
    return report is None or (attempt.state is AttemptState.STOPPING and state.now >= _stop_deadline(state, attempt))


def _conclude(state: State, attempt: Attempt, members: list[_Member], events: list[Event]) -> RankTableStatus:
    """Counts the failure, now that every process has ended and its cause is as well known as it will be."""
    status, last = state.status, interruptions.current(state.status)
    changes: dict[str, object] = {"suspects": ()}
    if last and last.cause is Cause.HANG:
        stacks = [hangs.PodStacks(m.name, m.allocation, m.report.stacks if m.report else ()) for m in members]
        verdict = hangs.verdict(stacks)
        message = f"{last.message} {verdict.message}"[:MAX_MESSAGE]
        events.append(Event(Reason.HUNG, message))
        status = interruptions.amended(status, message=message, **verdict.first.model_dump(exclude={"rack"}))
        changes = {"suspects": verdict.nodes[:MAX_SUSPECTS], "message": message}
        if status.plan and state.gang.settings.repair and not restarts.obstacle(state):
            again = sorted(set(verdict.nodes) & set(attempt.suspects))
            avoided = planning.still_avoided(state) | dict.fromkeys(again, state.now + _LEFT_OUT_SECONDS)
            status = status.model_copy(update={"avoided": avoided})
    if last is None or not last.cause.is_own_failure:
        return _in_state(state, status, AttemptState.STOPPED, **changes)
    if attempt.restarts < (allowed := state.gang.settings.max_restarts):
        return _in_state(state, status, AttemptState.STOPPED, restarts=attempt.restarts + 1, **changes)
    return _failed(state, status, f"The job has no restart left: {keys.MAX_RESTARTS} is {allowed}.", events)


def _fail_if_final(state: State, attempt: Attempt, events: list[Event]) -> RankTableStatus:
    found, last = state.status.diagnosis, interruptions.current(state.status)
    is_about_this = found and (found.generation, found.restarts) == (state.status.generation, attempt.number)
    if found and found.final and is_about_this and last and last.cause is Cause.CRASH:
        return _failed(state, state.status, failure.why_final(found), events)
    return state.status


def _failed(state: State, status: RankTableStatus, why: str, events: list[Event]) -> RankTableStatus:
    last = interruptions.current(status)
    message = f"{why} Every container exits with the failure. {last.message if last else ''}".strip()[:MAX_MESSAGE]
    events.append(Event(Reason.RETRIES_STOPPED, message))
    return _in_state(state, status, AttemptState.FAILED, message=message)


def _released(state: State, status: RankTableStatus) -> RankTableStatus:
    """A workload that has ended may leave its pods, and their supervisors must not wait for ever."""
    if status.attempt is None or status.attempt.state in (AttemptState.SUCCEEDED, AttemptState.FAILED):
        return status
    message = status.ready.message[:MAX_MESSAGE] if status.ready else ""
    if state.gang.info.outcome == "succeeded":
        return _in_state(state, status, AttemptState.SUCCEEDED, message=message)
    return _in_state(state, status, AttemptState.FAILED, message=message, exit_code=status.attempt.exit_code or 1)


def _in_state(state: State, status: RankTableStatus, new: AttemptState, **changes: object) -> RankTableStatus:
    assert status.attempt is not None
    attempt = status.attempt.model_copy(update={"state": new, "since": state.now, **changes})
    return status.model_copy(update={"attempt": attempt})


def _stop_deadline(state: State, attempt: Attempt) -> int:
    return max(attempt.since + state.grace_seconds, state.leading_since) + _STOP_SECONDS


def _start_time(status: RankTableStatus, attempt: Attempt) -> int:
    """A job with a large budget must not keep the API server busy with a command that fails at once."""
    last, excess = interruptions.current(status), attempt.restarts - _RESTARTS_WITHOUT_PAUSE
    if attempt.state is not AttemptState.STOPPED or excess <= 0 or last is None or not last.cause.is_own_failure:
        return 0
    return attempt.since + min(2 ** min(excess, 8), _MAX_PAUSE_SECONDS)
