"""Keeps a job's record of interruptions, and of the time that it has spent on each activity."""

from a5_operator.api.ranktable import Phase, PlanState, RankTableStatus
from a5_operator.api.reasons import Reason
from a5_operator.api.restarts import (
    MAX_INTERRUPTIONS,
    MAX_MESSAGE,
    Activity,
    AttemptState,
    Cause,
    Interruption,
    NPUSeconds,
)
from a5_operator.lifecycle.state import State


def current(status: RankTableStatus) -> Interruption | None:
    """The one that the job has not yet recovered from."""
    return status.interruptions[-1] if status.interruptions and status.interruptions[-1].seconds is None else None


def begun(status: RankTableStatus, now: int, cause: Cause, message: str, pod: str | None = None) -> RankTableStatus:
    """While one interruption lasts, what follows is part of it, so the first cause stays on record."""
    if current(status) or not status.pods:
        return status
    new = Interruption(at=now, cause=cause, message=message[:MAX_MESSAGE], pod=pod, generation=status.generation)
    return status.model_copy(update={"interruptions": (*status.interruptions, new)[-MAX_INTERRUPTIONS:]})


def amended(status: RankTableStatus, **changes: object) -> RankTableStatus:
    if (last := current(status)) is None:
        return status
    return status.model_copy(update={"interruptions": (*status.interruptions[:-1], last.model_copy(update=changes))})


def with_time(state: State, status: RankTableStatus) -> RankTableStatus:
    """The sums change only with the activity, when the status is written anyway."""
    if status.ready is None:
        return status
    npus = sum(pod_set.count * pod_set.needs.npus for pod_set in state.gang.pod_sets)
    old = status.npu_seconds or NPUSeconds(since=state.now, npus=npus)
    activity = _activity(state, status, old.activity)
    if activity is Activity.RECOVERING and old.activity is Activity.RUNNING:
        status = begun(status, state.now, Cause.OTHER, status.ready_message)
    if activity is not Activity.RECOVERING and (last := current(status)):
        status = amended(status, seconds=max(state.now - last.at, 0))
    if activity is old.activity and (activity is None or npus == old.npus):
        return status
    at = _ended_at(state, old.since) if status.phase is Phase.FINISHED else state.now
    changes: dict[str, object] = {"activity": activity, "since": at, "npus": npus}
    if old.activity is not None:
        field = old.activity.lower()
        changes[field] = getattr(old, field) + max(at - old.since, 0) * old.npus
    return status.model_copy(update={"npu_seconds": old.model_copy(update=changes)})


def _ended_at(state: State, since: int) -> int:
    """A job that ended while no operator led must not be charged for the time until one noticed.

    It ended with its last pod. That time is unknown if a pod of the table is gone.
    """
    ends = dict.fromkeys(state.status.pod_uids, state.now) | {
        pod.uid: pod.finished_at or state.now for pod in state.pods
    }
    return min(max(since, *ends.values()), state.now) if ends else state.now


def _activity(state: State, status: RankTableStatus, before: Activity | None) -> Activity | None:
    if status.phase is Phase.FINISHED or status.has_reason(Reason.SUSPENDED):
        return None
    if state.in_place:
        runs = status.attempt is not None and status.attempt.state in (AttemptState.RUNNING, AttemptState.SUCCEEDED)
    else:
        runs = status.phase is Phase.READY
    if runs:
        return Activity.RUNNING
    if before in (Activity.RUNNING, Activity.RECOVERING):
        return Activity.RECOVERING
    has_nodes = (status.plan is not None and status.plan.state is PlanState.ACTIVE) or state.running
    return Activity.STARTING if has_nodes else Activity.QUEUED
