"""Decides when a job asks the scheduler for a plan, and when it gives one up."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

from a5_operator.api import meta
from a5_operator.api.ranktable import PlanState, RankTableStatus, StoredPlan
from a5_operator.api.reasons import Reason
from a5_operator.api.restarts import Activity
from a5_operator.api.settings import Placement
from a5_operator.errors import UserError, counted, listed
from a5_operator.lifecycle import claims, kueue, terminating
from a5_operator.lifecycle.state import Decision, State, not_ready
from a5_operator.placement import fit, occupancy, request
from a5_operator.placement.nodeinfo import Unfit
from a5_operator.placement.nodes import NO_HARDWARE
from a5_operator.placement.queue import PendingGang, QueueKey
from a5_operator.placement.repair import PreviousPlacement
from a5_operator.placement.request import PodSetRequest, Refusal, Request
from a5_operator.ranktable.build import Refused
from a5_operator.workloads import blocks, lifetime, podsets, volumes
from a5_operator.workloads.kueue import ADMISSION_GATE, TOPOLOGY_GATE
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.pods import Pod
from a5_operator.workloads.selectors import matches

AVOID_SECONDS = 300
DESERTED_SECONDS = 600
_UNTRIED_FACTOR = 10
"""A pod that the scheduler has not refused is only waiting its turn, and gets this many times as long."""
_TIMEOUTS_BEFORE_PAUSE = 3
_REJECTIONS = 3
"""Any restart of kubelet or the agent may reject one pod. So many mean that something is wrong with the node."""
_MAX_PAUSE_SECONDS = 1800


def step(state: State, ranked: Mapping[int, Pod]) -> Decision | None:
    """`ranked` has the pods that have not succeeded. Returns None once nothing keeps them from kube-scheduler."""
    old, plan, pods = state.status, state.status.plan, list(ranked.values())
    if superseded := [pod for pod in state.pods if pod.member.superseded]:
        message = f"A workload of the group has rolled or shrunk, so {listed([p.name for p in superseded])} must go."
        return Decision(not_ready(old, Reason.RESTARTING, message), restart=superseded)
    if plan is None and all(pod.node for pod in pods):
        return None
    is_active = plan is not None and plan.state is PlanState.ACTIVE
    if not is_active and (pinned := _to_make_again(state, plan, pods)):
        message = f"A pin cannot be undone, so {counted(len(pinned), 'pod')} must be made again."
        reason = Reason.REPAIRING if plan and plan.state.is_repair else Reason.REPLANNING
        return Decision(not_ready(old, reason, message), restart=pinned)
    # Whoever holds another gate may still change where the pod can go, as Kueue does.
    if held := next((pod for pod in pods if pod.other_gates - {TOPOLOGY_GATE}), None):
        message = (
            f"Pod {held.name} also has the scheduling gate {min(held.other_gates)}. "
            "a5-operator removes its gate only after all other gates are removed."
        )
        return Decision(not_ready(old, Reason.WAITING_FOR_GATES, message, plan=unless_deserted(state)))
    if plan is not None and is_active:
        return _check_plan(state, plan, ranked)
    if not _is_ours_to_place(state, pods):
        return _await_claims(state, pods) if plan is None else Decision(old.model_copy(update={"plan": None}))
    if state.now < (old.paused_until or 0):
        message = (
            f"{old.bind_timeouts} plans in a row had a pod that did not bind, so the next waits. The "
            f"{state.gang.kind}'s events have the scheduler's reasons."
        )
        return Decision(not_ready(old, Reason.REPLANNING, message, plan=None))
    return (
        _await_terminating_pods(state) or _await_claims(state, pods) or _await_volumes(state, pods) or _ask(state, pods)
    )


def not_yet_released(pods: list[Pod]) -> set[str]:
    """Returns the UIDs of the pods that must stay gated until the pods that their affinity names are bound.

    The scheduler would refuse them first. If the term has a namespace selector, it then does not try them again when
    those pods bind, but only minutes later.
    """
    late = [pod for pod in pods if pod.gated and any(term.namespace_selector for term in pod.needs.affinity)]
    awaited = [pod for pod in pods if pod.node is None and not pod.needs.affinity] if late else []
    waits = {
        terms: any(all(matches(term.selector, other.labels) for term in terms) for other in awaited)
        for terms in {pod.needs.affinity for pod in late}
    }
    return {pod.uid for pod in late if waits[pod.needs.affinity]}


def still_needed(state: State, running: Mapping[int, Pod]) -> StoredPlan | None:
    """The plan of a whole gang, less the nodes that no new pod will need."""
    plan = state.status.plan
    if plan is None or any(pod.other_gates for pod in running.values()):
        return plan
    if all(pod.node and pod.member.revision != (plan.revision or "") for pod in running.values()):
        return None  # It was for a rollout that has been undone.
    if state.gang.info.is_loose and len(running) == state.gang.size and not all(plan.nodes):
        return None  # Some pods had left, and now the gang starts again.
    nodes = plan.nodes
    if len(running) < state.gang.size:
        # With a table, no pod is replaced once one has succeeded.
        needed = {} if state.gang.settings.rank_table and not state.gang.info.is_loose else running
        nodes = tuple(node if rank in needed else "" for rank, node in enumerate(nodes))
    # A Job's activeDeadlineSeconds can be edited while it runs.
    lasts = lifetime.of(state.gang.info, list(running.values()))
    ends_at = plan.ends_at if lasts.run_seconds else lasts.ends_at
    # Pods that cannot be released are as good as none, so their plan must still expire.
    gated = [pod for pod in running.values() if pod.gated]
    is_stuck = claims.obstacle(state, gated) or volumes.problem(gated, state.volumes)
    deserted_at = plan.deserted_at if is_stuck else None
    return plan.model_copy(update={"nodes": nodes, "deserted_at": deserted_at, "ends_at": ends_at})


def unless_deserted(state: State) -> StoredPlan | None:
    """A plan whose pods do not come back, as under a quota, must not hold its nodes for ever."""
    plan = state.status.plan
    if plan is None or any(pod.pin and not pod.finished for pod in state.pods):
        return plan
    if any(ADMISSION_GATE in pod.other_gates for pod in state.pods):
        return kueue.while_unadmitted(state, plan)
    since = plan.deserted_at or state.now
    return plan.model_copy(update={"deserted_at": since}) if state.now - since < DESERTED_SECONDS else None


def displaced(state: State) -> Pod | None:
    """A pod that has been evicted from a node of the plan to which its replacement could not go, as in a drain."""
    plan = state.status.plan
    evicted = [pod for pod in state.pods if pod.disrupted and (pod.deleting or pod.finished)]
    if plan is None or plan.state is not PlanState.ACTIVE or not evicted or state.gang.info.is_loose:
        return None
    # A pod that lingers must not start another repair once the plan has moved its rank.
    planned = dict(zip((allocation.uid for allocation in state.status.pods), plan.nodes, strict=False))
    base = _without_pods(state)
    return next(
        (pod for pod in evicted if planned.get(pod.uid) == pod.node and _unfit(state, pod.node or "", pod, base)), None
    )


def to_repair(plan: StoredPlan) -> StoredPlan:
    return plan if plan.state.is_repair else plan.in_state(PlanState.REPAIRING)


def _keeps_pods(state: State, plan: StoredPlan | None) -> bool:
    """A repair in place leaves bound pods where they are, until it has waited so long that it gives up their nodes."""
    return state.in_place and plan is not None and plan.state is PlanState.REPAIRING


def _to_make_again(state: State, plan: StoredPlan | None, pods: list[Pod]) -> list[Pod]:
    keeps = plan is not None and _keeps_pods(state, plan) and _is_for(plan, pods)
    return [pod for pod in pods if pod.pin and not (keeps and pod.node)]


def _is_ours_to_place(state: State, pods: list[Pod]) -> bool:
    keeps = _keeps_pods(state, state.status.plan)
    free = (not pod.placed_by_another and (pod.gated or (keeps and pod.node)) for pod in pods)
    whole = len(pods) == state.gang.size and all(free)
    return whole and state.gang.settings.placement is not Placement.OFF


def still_avoided(state: State) -> dict[str, int]:
    return {node: until for node, until in state.status.avoided.items() if until > state.now}


def _without_pods(state: State) -> Request:
    """Returns the part of the job's request that holds for any of its pods."""
    shared = (node for node, until in state.avoided_by_siblings.items() if until > state.now)
    avoid = frozenset((*still_avoided(state), *shared, *terminating.nodes_to_avoid(state)))
    return Request(1, Needs(), state.gang.settings, avoid, state.gang.namespace)


def _request(state: State, pods: list[Pod]) -> Request:
    """`pods` are the whole gang, by pod rank. Raises Refused for block sizes that these pods cannot have."""
    gang = state.gang
    try:
        parts = [
            PodSetRequest(1, volumes.needs_of(pod, state.volumes), role.blocks, role.name, pod.labels)
            for pod, role in zip(pods, podsets.roles_by_rank(gang, pods), strict=True)
        ]
        asked = request.of(parts, gang.namespace, gang.settings, _without_pods(state).avoid)
        # The gang's sizes were checked against its templates, and a webhook may have changed some pods.
        blocks.check([each.role for each in asked.sets], gang.settings)
    except UserError as error:
        raise Refused(Reason.INVALID_WORKLOAD, f"{gang.kind} {gang.name}: {error}.") from None
    return asked


def _await_volumes(state: State, pods: list[Pod]) -> Decision | None:
    problem = volumes.problem((pod for pod in pods if pod.gated), state.volumes)
    return _cannot_bind(state, pods, Reason.WAITING_FOR_VOLUMES, problem) if problem else None


def _await_claims(state: State, pods: list[Pod]) -> Decision | None:
    refused = claims.obstacle(state, pods)
    return _cannot_bind(state, pods, refused.reason, str(refused)) if refused else None


def _cannot_bind(state: State, pods: list[Pod], reason: Reason, problem: str) -> Decision:
    """The scheduler would not bind one of the pods, so a job that has not started takes no nodes."""
    plan = unless_deserted(state) if state.status.pods or any(pod.pin for pod in pods) else None
    return Decision(not_ready(state.status, reason, problem, plan=plan))


def _await_slices(state: State, plan: StoredPlan, pods: list[Pod], nodes: set[str]) -> Decision | None:
    """`nodes` are those to which pods on claims are about to be released."""
    deadlines = {node: at for node, at in claims.slice_deadlines(state).items() if node in nodes}
    if overdue := {node for node, at in deadlines.items() if state.now >= at}:
        problem = f"Node {min(overdue)} has had no ResourceSlice for {state.limits.bind_seconds} s"
        return _abandon(state, plan, pods, problem, avoid=overdue)
    if not deadlines:
        return None
    message = f"Node {min(deadlines)} has no ResourceSlice, as after a restart of kubelet. Its agent makes a new one."
    return Decision(not_ready(state.status, Reason.WAITING_FOR_SCHEDULER, message))


def _ask(state: State, pods: list[Pod]) -> Decision:
    gang, old, created = state.gang, state.status, lifetime.created_at(pods)
    pending = PendingGang(
        QueueKey(-max(pod.priority for pod in pods), gang.created, gang.namespace, gang.table),
        _request(state, pods),
        pods[0].member.revision,
        _before(state, pods),
        *lifetime.of(gang.info, pods),
        # The status outlasts pods that are made again, but a new job has none yet.
        min(created, old.waiting_since or created),
    )
    if state.scheduling is None or state.scheduling.pending != pending:
        return Decision(old, pending=pending)
    answer = state.scheduling.answer
    if isinstance(answer, Refusal) and pending.previous and old.plan:
        # Two jobs that each wait for a node must not keep the other's from it for ever.
        since = old.plan.refused_at or state.now
        kept = old.plan.model_copy(update={"refused_at": since})
        others = f"stay reserved for up to {DESERTED_SECONDS // 60} minutes"
        if state.now - since >= DESERTED_SECONDS:
            kept, others = kept.in_state(PlanState.LAPSED), "are no longer reserved"
            # A node that is only suspected of hangs is better than none.
            soon = state.now + AVOID_SECONDS
            old = old.model_copy(update={"avoided": {node: at for node, at in old.avoided.items() if at <= soon}})
        cause = f"No replacement node is free. The job's other nodes {others}. {answer}"
        message = " ".join([*map(str, old.faults[:3]), cause])
        return Decision(not_ready(old, Reason.WAITING_FOR_CAPACITY, message, plan=kept), pending=pending)
    if isinstance(answer, Refusal):
        return Decision(not_ready(old, Reason.WAITING_FOR_CAPACITY, str(answer), plan=None), pending=pending)
    # The pods go in the next step, from the stored plan, which is also what a restarted operator would do.
    plan = occupancy.to_store(pending, answer, state.now)
    if pending.previous:
        pairs = enumerate(zip(pending.previous.nodes, plan.nodes, strict=True))
        moves = [f"pod rank {rank} from {was} to {new}" for rank, (was, new) in pairs if was != new]
        summary = f"{plan.summary} The repair moves {listed(moves) or 'no pod'}."
        # The job is no younger for a repair, so the jobs ahead of it do not wait for it afresh.
        plan = plan.model_copy(update={"summary": summary, "planned_at": old.plan and old.plan.planned_at})
    return Decision(not_ready(old, Reason.WAITING_FOR_SCHEDULER, f"Planned {plan.summary}", plan=plan))


def with_lack_of_nodes(state: State, status: RankTableStatus) -> RankTableStatus:
    """Records what the queue for a quota must know of the scheduler's answer. `status` has just been decided."""
    is_refused, exceeds, since = status.has_reason(Reason.WAITING_FOR_CAPACITY), None, None
    if is_refused:
        answer = state.scheduling.answer if state.scheduling else None
        exceeds = (bool(answer.on_idle_cluster) or None) if isinstance(answer, Refusal) else status.exceeds_cluster
    is_recovering = status.npu_seconds is not None and status.npu_seconds.activity is Activity.RECOVERING
    has_nodes = status.plan is not None and status.plan.state is PlanState.ACTIVE
    if (is_recovering or status.plan) and not has_nodes:
        since = status.no_nodes_since or (state.now if is_refused else None)
    if (exceeds, since) == (status.exceeds_cluster, status.no_nodes_since):
        return status
    return status.model_copy(update={"exceeds_cluster": exceeds, "no_nodes_since": since})


def _before(state: State, pods: list[Pod]) -> PreviousPlacement | None:
    plan = state.status.plan
    if plan is None or not plan.state.is_repair:
        return None
    is_same_gang = _is_for(plan, pods)
    faulty = frozenset(fault.pod_rank for fault in state.status.faults if fault.disrupts)
    if keeps := _keeps_pods(state, plan):
        faulty = frozenset(rank for rank, pod in enumerate(pods) if pod.node is None)
    return PreviousPlacement(plan.nodes, faulty, plan.state is not PlanState.LAPSED, keeps) if is_same_gang else None


def _is_for(plan: StoredPlan, pods: list[Pod]) -> bool:
    return len(plan.nodes) == len(pods) and (plan.revision or "") == pods[0].member.revision


def _check_plan(state: State, plan: StoredPlan, ranked: Mapping[int, Pod]) -> Decision | None:
    pods = list(ranked.values())
    if len(plan.nodes) != state.gang.size:
        return _abandon(state, plan, pods, f"The {state.gang.kind} now has {counted(state.gang.size, 'pod')}")
    # An earlier leader's release may land after its plan has been replaced.
    if strays := [pod for rank, pod in ranked.items() if pod.pin and plan.nodes[rank] not in ("", pod.pin.node)]:
        message = f"Pod {strays[0].name} is pinned by an earlier plan, and must be made again."
        return Decision(not_ready(state.status, Reason.REPLANNING, message), restart=strays)
    unbound = [(pod, plan.nodes[rank]) for rank, pod in ranked.items() if pod.node is None]
    if pods[0].member.revision != (plan.revision or ""):
        return _abandon(state, plan, pods, "The pods are of a new revision")
    is_new = all(pod.gated for pod in pods) and len(pods) == state.gang.size
    # A group's workloads roll by themselves, so a new template may bring only some of its pods.
    has_newcomer = state.gang.members and len(pods) == state.gang.size and any(pod.gated for pod in pods)
    is_anothers = is_new and not _is_ours_to_place(state, pods)
    if is_anothers or ((is_new or has_newcomer) and not occupancy.reserves_enough(plan, _request(state, pods))):
        return _abandon(state, plan, pods, "The new pods ask for something else")
    # A job that has not yet run is better off with a fresh plan, which has the fewest racks.
    repairable = to_repair(plan) if state.status.pods else plan
    base, npus = _without_pods(state), Counter[str]()
    for rank, pod in ranked.items():
        npus[plan.nodes[rank]] += pod.npus
    recent = (pod for pod in state.pods if pod.rejected and state.now - meta.unix_time(pod.created) < AVOID_SECONDS)
    rejections = Counter(pod.node for pod in recent)
    for pod, node in unbound:
        if rejections[node] >= _REJECTIONS:
            return _abandon(state, repairable, pods, f"Kubelet on {node} has rejected {_REJECTIONS} pods", avoid={node})
        if unfit := _unfit(state, node, pod, base, npus[node]):
            detail = f": {unfit.detail}" if unfit.detail else ""
            return _abandon(
                state, repairable, pods, f"Pod {pod.name} was to go to {node}, now a node {unfit.reason}{detail}"
            )
    if unbound and (mixed := _mixed_nodes(state, plan)):
        problem = f"Nodes {mixed[0]} and {mixed[1]} now differ in driver version, topology file or chip variant"
        return _abandon(state, repairable, pods, problem)
    late = [(pod, node) for pod, node in unbound if pod.pin and state.now - pod.pin.since > seconds_to_bind(state, pod)]
    if late:
        pod, node = late[0]
        cause = f" ({pod.unschedulable.rstrip('.')})" if pod.unschedulable else ""
        problem = f"Pod {pod.name} did not bind to {node} within {seconds_to_bind(state, pod)} s{cause}"
        return _abandon(state, repairable, pods, problem, avoid={node for _, node in late})
    return (
        _leave_nodes_without_agent(state, repairable, pods)
        # A replacement would only use up its time to bind while the pod before it holds the node.
        or _await_terminating_pods(state, {node for pod, node in unbound if pod.gated})
        or _await_claims(state, pods)
        or _await_volumes(state, pods)
        or _await_slices(state, repairable, pods, {node for pod, node in unbound if pod.gated and pod.needs.claim})
    )


def _leave_nodes_without_agent(state: State, plan: StoredPlan, pods: list[Pod]) -> Decision | None:
    """Gives the plan up if a bound pod cannot start, because the agent of its node is down.

    A job that does its work without that pod is left alone, and a node that is not Ready has rules of its own.
    """
    ready = (name for name, node in state.nodes.items() if node.lost_since is None and name in state.npu_nodes)
    marks = {name: mark for name in ready if (mark := state.npu_nodes[name].agent_down)}
    held = [pod for pod in pods if pod.node in marks and pod.phase == "Pending"]
    is_working = state.gang.info.is_loose and any(pod.phase == "Running" for pod in pods)
    if not held or is_working or len(pods) < state.gang.size:
        return None
    node = held[0].node or ""
    problem = f"Pod {held[0].name} cannot start on {node}, whose NPUNode says {marks[node].reason}"
    decided = _abandon(state, plan, pods, problem)
    # A repair in place would leave these pods where they are.
    return dataclasses.replace(decided, restart=list({pod.uid: pod for pod in (*decided.restart, *held)}.values()))


def _mixed_nodes(state: State, plan: StoredPlan) -> list[str]:
    """One node of each kind, if the plan's nodes can no longer form one job, as after a driver upgrade."""
    hardware = {name: state.npu_nodes[name].hardware for name in plan.nodes if name in state.npu_nodes}
    by_kind = {found.kind: name for name, found in hardware.items() if found.unfit is None}
    return sorted(by_kind.values()) if len(by_kind) > 1 else []


def seconds_to_bind(state: State, pod: Pod) -> int:
    return state.limits.bind_seconds * (1 if pod.unschedulable else _UNTRIED_FACTOR)


def _unfit(state: State, node: str, pod: Pod, base: Request, npus: int = 0) -> Unfit | None:
    """`npus` is what all the job's pods on the node ask for."""
    if node not in state.nodes:
        return Unfit("that is gone")
    hardware = state.npu_nodes[node].hardware if node in state.npu_nodes else NO_HARDWARE
    too_few_healthy = hardware.usable_npus < max(npus, pod.npus)
    asked = base.alike(volumes.needs_of(pod, state.volumes))
    return fit.filter_node(state.nodes[node], hardware, asked) or (
        Unfit("with unhealthy NPUs") if too_few_healthy else None
    )


def _abandon(state: State, plan: StoredPlan, pods: list[Pod], problem: str, avoid: set[str] | None = None) -> Decision:
    """The plan keeps its nodes until there is a new answer, so the job does not lose them to one behind it."""
    old = state.status
    timeouts = old.bind_timeouts + bool(avoid)
    pause = min(state.limits.bind_seconds << min(max(timeouts - _TIMEOUTS_BEFORE_PAUSE, 0), 16), _MAX_PAUSE_SECONDS)
    status = not_ready(
        old,
        Reason.REPLANNING,
        f"{problem}. The job is planned again.",
        plan=plan if plan.state.is_repair else plan.in_state(PlanState.ABANDONED),
        avoided=still_avoided(state) | dict.fromkeys(sorted(avoid or ()), state.now + AVOID_SECONDS),
        replans=old.replans + 1,
        bind_timeouts=timeouts,
        paused_until=state.now + pause if avoid and timeouts >= _TIMEOUTS_BEFORE_PAUSE else None,
    )
    return Decision(status, restart=_to_make_again(state, status.plan, pods), read_logs=plan.state.is_repair)


def _await_terminating_pods(state: State, nodes: set[str] | None = None) -> Decision | None:
    """Wait for the job's own terminating pods, on `nodes` or anywhere. One on a dead node may never end."""
    base = _without_pods(state)
    for pod in state.pods:
        leaving = pod.deleting and pod.node and not pod.finished and (nodes is None or pod.node in nodes)
        if leaving and not _unfit(state, pod.node or "", pod, base):
            message = f"Pod {pod.name} is terminating, and holds its NPUs on node {pod.node} until it is gone."
            return Decision(not_ready(state.status, Reason.WAITING_FOR_PODS, message))
    return None
