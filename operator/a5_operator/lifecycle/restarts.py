"""Lets a decision restart pods only in a way that neither ends their workload nor costs it a retry."""

import dataclasses
import math

from a5_operator.api import meta
from a5_operator.api.ranktable import Phase, RankTableStatus
from a5_operator.api.reasons import Reason
from a5_operator.errors import listed
from a5_operator.lifecycle.state import Decision, State, not_ready

_READINESS_SECONDS = 600


def obstacle(state: State) -> str | None:
    """Why the job's running pods cannot be restarted safely, and the fix."""
    # Ending the attempt first would leave such a job stopped, since the deletion is then refused.
    if state.in_place and any(pod.owner is None for pod in state.running):
        return "Pods without a controller are not deleted for you."
    return state.gang.info.restart.problem


def made_safe(state: State, decided: Decision) -> Decision:
    if (refusal := _why_not(state, decided)) is None:
        decided = _with_rest_of_gang(state, decided)
        return dataclasses.replace(decided, stop_launcher=_stops_launcher(state, decided))
    if state.status.has_reason(Reason.PODS_STALE):
        return Decision(state.status)
    cause = decided.status.ready.message if decided.status.ready else ""
    return Decision(not_ready(decided.status, Reason.PODS_STALE, f"{cause} {refusal}", plan=None))


def _why_not(state: State, decided: Decision) -> str | None:
    # No controller would make such pods again, so deleting them would lose the user's job.
    if bare := [pod.name for pod in decided.restart if pod.owner is None]:
        return f"Pods without a controller are not deleted for you: delete {listed(bare)}, and create them again."
    started = [pod.name for pod in decided.restart if pod.phase != "Pending"]
    if started and (problem := obstacle(state)):
        return f"They are not deleted for you. {problem} Or accept that, and delete {listed(started)}."
    return None


def _with_rest_of_gang(state: State, decided: Decision) -> Decision:
    """Finishes a restart that was cut short between two pods. Its cause may have been one that is now marked."""
    in_table = state.status.pod_uids
    begun = (pod for pod in state.pods if pod.awaits_deletion and pod.uid in in_table)
    if decided.status.phase is Phase.FINISHED or not any(pod.mark and pod.mark.whole_gang for pod in begun):
        return decided
    rest = [pod for pod in state.pods if pod.uid in in_table and pod.owner and not pod.deleting and not pod.finished]
    return dataclasses.replace(decided, restart=list({pod.uid: pod for pod in (*decided.restart, *rest)}.values()))


def launcher_deadline(state: State, status: RankTableStatus) -> int | None:
    """The Unix time from which a stopped launcher no longer waits for readiness, which may depend on the launcher."""
    launcher, stored = state.gang.info.restart.launcher, state.status
    if launcher is None or not launcher.stopped or status.phase is not Phase.READY:
        return None
    # A condition gets its time only when it is stored.
    since = meta.unix_time(stored.ready.last_transition_time) if stored.ready and stored.phase is Phase.READY else 0
    return (since or state.now) + _READINESS_SECONDS


def _stops_launcher(state: State, decided: Decision) -> bool | None:
    """True while the workers wait, and from before one goes. False once the launcher can run, or must end the job."""
    launcher, status = state.gang.info.restart.launcher, decided.status
    if launcher is None or status.phase is Phase.FINISHED:
        return None
    in_table = status.pod_uids
    if decided.restart or any(pod.awaits_deletion or (pod.deleting and pod.uid in in_table) for pod in state.pods):
        return True
    live = [pod for pod in state.pods if not pod.deleting]
    is_overdue = state.now >= (launcher_deadline(state, status) or math.inf)
    all_run = status.phase is Phase.READY and all(
        pod.phase == "Running" and (is_overdue or not pod.unready) for pod in live
    )
    # mpi-operator does not replace a worker that has ended.
    if all_run or any(pod.finished for pod in live):
        return False if launcher.stopped else None
    # A gang that has grown may wait for nodes while the pods of its table run on.
    started = {pod.uid for pod in live if pod.phase != "Pending"}
    return None if in_table and started.issuperset(in_table) else True
