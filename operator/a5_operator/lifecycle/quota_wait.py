"""Decides what a gang does while it is not its turn under a ResourceQuota."""

from a5_operator.api.reasons import Reason
from a5_operator.errors import listed
from a5_operator.lifecycle import membership, planning, quota_requests
from a5_operator.lifecycle.state import Decision, State, not_ready
from a5_operator.ranktable.build import Refused


def step(state: State) -> Decision | None:
    """The gang gives up its gated pods. While its status has this reason, the webhook refuses new ones."""
    if state.quota_wait is None or (_has_released_pods(state) and not _lacks_pods(state)):
        return None
    reason, message = state.quota_wait
    gated = [] if state.running else [pod for pod in state.pods if pod.gated and not pod.deleting and not pod.finished]
    removable = [pod for pod in gated if quota_requests.is_removable(pod.owner, pod.labels)]
    if bare := sorted(pod.name for pod in gated if pod.owner is None):
        message += (
            f" Pods without a controller hold their quota, and are not deleted for you: delete {listed(bare)}, and "
            "create the whole group again when it fits."
        )
    return Decision(not_ready(state.status, reason, message, plan=planning.unless_deserted(state)), restart=removable)


def _has_released_pods(state: State) -> bool:
    return bool(state.running or state.gang.info.done) or any(pod.phase == "Succeeded" for pod in state.pods)


def _lacks_pods(state: State) -> bool:
    """The quota's pods come by another watch, which must not make a running gang look incomplete."""
    try:
        membership.whole_gang(state.gang, state.pods, state.status.pods)
    except Refused as refused:
        return refused.reason is Reason.WAITING_FOR_PODS
    return False
