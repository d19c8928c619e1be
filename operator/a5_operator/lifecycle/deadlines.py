"""Says when a job must be looked at again although none of its objects has changed."""

from collections.abc import Iterator

from a5_operator.api.ranktable import Phase, RankTableStatus
from a5_operator.lifecycle import attempts, claims, kueue, planning, restarts, terminating
from a5_operator.lifecycle.state import State

_OUTAGE_SECONDS = 5
"""An outage ends when other jobs' nodes recover, and this job hears nothing of those. Looking costs no request."""


def earliest(state: State, status: RankTableStatus) -> int | None:
    """`status` is the one that has just been decided."""
    times = [stuck.until for stuck in status.stuck_pods]
    if status.phase is not Phase.FINISHED:
        times += [*_deadlines(state, status), *attempts.deadlines(state, status), *kueue.deadlines(state, status)]
    return min((time for time in times if time > state.now), default=None)


def _deadlines(state: State, status: RankTableStatus) -> Iterator[int]:
    yield status.paused_until or 0
    yield from claims.slice_deadlines(state).values()
    yield restarts.launcher_deadline(state, status) or 0
    if status.phase is not Phase.READY:
        yield from (*status.avoided.values(), *state.avoided_by_siblings.values())
    if plan := status.plan:
        yield from (since + planning.DESERTED_SECONDS for since in (plan.deserted_at, plan.refused_at) if since)
    if any(fault.disrupts for fault in status.faults):
        yield state.now + _OUTAGE_SECONDS
    for pod in state.pods:
        if pod.deadline is not None:
            yield terminating.stuck_at(state, pod.deadline)
        if pod.pin and pod.node is None:
            yield pod.pin.since + planning.seconds_to_bind(state, pod) + 1
        if (node := state.nodes.get(pod.node or "")) and node.lost_since is not None:
            yield from (node.lost_since + state.limits.node_lost_seconds, state.now + _OUTAGE_SECONDS)
