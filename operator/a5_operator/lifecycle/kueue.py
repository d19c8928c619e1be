"""Decides what follows from Kueue's admission of a gang, and when Kueue must place it again.

Kueue keeps a Workload's nodes for as long as it is admitted, and replaces a node only if it is lost or tainted. So the
pods of a repair are sent back to the faulty node. Those waiting pods are the whole record that the Workload must be
evicted, and the eviction is one write, so the operator may die at any point.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from a5_operator.api import keys, meta
from a5_operator.api.ranktable import Phase, RankTableStatus, StoredPlan
from a5_operator.api.reasons import Reason
from a5_operator.api.restarts import Cause
from a5_operator.errors import counted
from a5_operator.lifecycle import interruptions, restarts
from a5_operator.lifecycle.state import Decision, Requeue, State, not_ready, with_warning
from a5_operator.placement.fit import CORDON
from a5_operator.ranktable.build import Refused
from a5_operator.workloads import kueue
from a5_operator.workloads.pods import Pod

_READMISSION_SECONDS = 30
"""Kueue lets the new pods of an admitted Workload through at once. If they wait this long, it has lost its quota."""


def step(state: State, pods: Sequence[Pod]) -> Decision | None:
    """Returns None, or raises Refused, unless the gang's Workload must be evicted."""
    if (problem := _admitted_one_by_one(state, pods)) and any(kueue.ADMISSION_GATE in p.other_gates for p in pods):
        raise Refused(Reason.INVALID_WORKLOAD, f"{state.gang.kind} {state.gang.name}: {problem}")
    if (requeue := _sent_to_unfit_node(state, pods) or _stuck_after_repair(state, pods)) is None:
        return None
    # An eviction deletes every pod of the Workload.
    if any(pod.owner is None for pod in pods):
        fix = "Pods without a controller are not deleted for you: delete the group's pods, and create them again."
        raise Refused(Reason.PODS_STALE, f"{requeue.message} {fix}")
    if any(pod.phase != "Pending" for pod in pods) and (obstacle := restarts.obstacle(state)):
        raise Refused(Reason.PODS_STALE, f"{requeue.message} The job's pods are not deleted for you. {obstacle}")
    old, last = state.status, interruptions.current(state.status)
    if old.attempt is not None and old.attempt.state.is_ending:
        # The ranks may still be saving a checkpoint.
        return Decision(not_ready(old, Reason.RESTARTING, f"{requeue.message} The job's ranks stop first."))
    # A fault was counted when its pods were deleted.
    is_new_drain = last is not None and last.cause is Cause.EVICTION and not old.has_reason(Reason.REPAIRING)
    message = f"{requeue.message} Kueue is asked to place Workload {requeue.workload} again."
    return Decision(not_ready(old, Reason.REPAIRING, message, repairs=old.repairs + is_new_drain), requeue=requeue)


def add_to(decided: Decision, state: State, pods: Sequence[Pod]) -> Decision:
    """Marks the pods that Kueue places as they are released, and warns a gang that runs by luck."""
    placed = {pod.uid for pod in pods if pod.kueue and pod.kueue.places}
    if placed and decided.release:
        mark = {keys.PLACED_BY: kueue.PLACER}
        release = [r._replace(annotations=r.annotations | mark) if r.pod.uid in placed else r for r in decided.release]
        return dataclasses.replace(decided, release=release)
    if decided.status.phase is Phase.READY and (problem := _admitted_one_by_one(state, pods)):
        return dataclasses.replace(decided, status=with_warning(decided.status, Reason.TABLE_WARNING, problem))
    return decided


def while_unadmitted(state: State, plan: StoredPlan) -> StoredPlan | None:
    """Pods behind Kueue's admission gate hold no nodes, but those that a repair has made again must pass it too."""
    since = plan.deserted_at or state.now
    is_kept = plan.state.is_repair and state.now - since < _READMISSION_SECONDS
    return plan.model_copy(update={"deserted_at": since}) if is_kept else None


def deadlines(state: State, status: RankTableStatus) -> Iterator[int]:
    if status.plan and status.plan.deserted_at and any(pod.kueue for pod in state.pods):
        yield status.plan.deserted_at + _READMISSION_SECONDS
    yield from (_overdue_at(state, pod) for pod, _ in _unbound(state.pods) if pod.unschedulable)


def _admitted_one_by_one(state: State, pods: Sequence[Pod]) -> str | None:
    if state.gang.size < 2 or not any(pod.kueue and pod.kueue.is_admitted_alone for pod in pods):
        return None
    return kueue.DEPLOYMENT_GANG if state.gang.kind == "Deployment" else kueue.UNGROUPED_PODS


def _unbound(pods: Sequence[Pod]) -> Iterator[tuple[Pod, kueue.PodInfo]]:
    for pod in pods:
        if pod.kueue and pod.kueue.places and pod.kueue.workload and pod.node is None and not pod.deleting:
            yield pod, pod.kueue


def _sent_to_unfit_node(state: State, pods: Sequence[Pod]) -> Requeue | None:
    """Only what Kueue sees too is a reason, or it would choose the same node again."""
    asked = Counter[str | None]()
    for pod, info in _unbound(pods):
        asked[info.node] += pod.npus
    for pod, info in _unbound(pods):
        node, npu_node = state.nodes.get(info.node or ""), state.npu_nodes.get(info.node or "")
        if node is None or node.lost_since is not None:
            continue  # Kueue replaces such a node itself.
        sent, npus = f"Kueue has assigned pod {pod.name} to node {node.name}", asked[node.name]
        if node.unfit and not _tolerates_cordon(pod):
            return Requeue(info.workload, pod, f"{sent}, which is {node.unfit.reason}.")
        if (usable := node.allocatable.get(keys.RESOURCE, 0)) < npus:
            message = f"{sent}, which has {counted(usable, 'healthy NPU')} of the {npus} that the job needs there."
            return Requeue(info.workload, pod, message)
        if pod.gated and npu_node and not npu_node.problem and npu_node.hardware.usable_npus < npus:
            raise Refused(Reason.NODE_NOT_READY, f"{sent}, whose kubelet has yet to report its unhealthy NPUs.")
    return None


def _tolerates_cordon(pod: Pod) -> bool:
    return any(each.covers(CORDON) for each in pod.needs.tolerations)


def _stuck_after_repair(state: State, pods: Sequence[Pod]) -> Requeue | None:
    """The node may be shared with other jobs, or Kueue may have chosen only a rack. This is tried once in a repair."""
    last = interruptions.current(state.status)
    if last is None or last.cause not in (Cause.HARDWARE_FAULT, Cause.QUARANTINE, Cause.EVICTION):
        return None
    for pod, info in _unbound(pods):
        if pod.unschedulable and state.now >= _overdue_at(state, pod):
            message = f"Pod {pod.name} cannot go where Kueue has assigned it ({pod.unschedulable.rstrip('.')})."
            return Requeue(info.workload, pod, message, admitted_by=last.at)
    return None


def _overdue_at(state: State, pod: Pod) -> int:
    return meta.unix_time(pod.created) + state.limits.bind_seconds
