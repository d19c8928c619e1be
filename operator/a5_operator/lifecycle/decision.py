"""Decides the next step for one job, as a pure function of what is known. `controller.gang` carries it out."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

from a5_operator.api import keys, meta, ranktable
from a5_operator.api.ranktable import JobFault, Phase, PodAllocation, RankTableStatus
from a5_operator.api.reasons import Reason
from a5_operator.api.settings import Restart, ScaleOut
from a5_operator.errors import counted
from a5_operator.fabric.ids import MAX_RANKS, PhysicalId
from a5_operator.lifecycle import (
    attempts,
    claims,
    deadlines,
    faults,
    interruptions,
    kueue,
    lost_ranks,
    membership,
    notices,
    planning,
    preemption,
    quota_wait,
    restarts,
    size_limit,
    table_variable,
    terminating,
    unplanned,
)
from a5_operator.lifecycle.membership import Member
from a5_operator.lifecycle.state import Decision, Event, Release, Rendezvous, State, finished, not_ready
from a5_operator.placement.nodes import NPUNodeInfo
from a5_operator.ranktable.build import Refused, Share, Table
from a5_operator.workloads.pods import RANK_ANNOTATIONS, Pod

Builder = Callable[[tuple[Share, ...], ScaleOut], Table]

_KEPT = "The job keeps its current rank table."


def decide(state: State, build: Builder) -> Decision:
    found = faults.of_job(state)
    state, events = _notice(state, found)
    decided = attempts.start(state, restarts.made_safe(state, _next_step(state, found, build)))
    decided = terminating.add_to(faults.add_to(preemption.add_to(decided, state), state, found), state)
    decided = notices.add_to(decided, state)
    status = interruptions.with_time(state, _with_ignored_edit(state, decided.status))
    status = planning.with_lack_of_nodes(state, status)
    return dataclasses.replace(
        decided,
        status=status,
        # The stored status counts, so that the agent finds the table when kubelet calls.
        wake=tuple(claims.given_up_on(state)) if status.phase is Phase.READY else (),
        events=(*events, *decided.events),
        requeue_at=deadlines.earliest(state, status),
    )


def _notice(state: State, found: list[JobFault]) -> tuple[State, list[Event]]:
    """Brings the status up to date with what has happened to the job's processes."""
    if state.in_place:
        return attempts.advance(state, found)
    if state.status.attempt is not None and not any(pod.supervised and not pod.finished for pod in state.pods):
        state = dataclasses.replace(state, status=state.status.model_copy(update={"attempt": None}))
    # A repair restarts the pods itself, and its fault is the first cause.
    return (state, []) if faults.that_evict(state, found) else lost_ranks.notice(state)


def _next_step(state: State, found: list[JobFault], build: Builder) -> Decision:
    gang, old = state.gang, state.status
    if gang.info.outcome is not None:
        return Decision(finished(old, f"The {gang.kind} has {gang.info.outcome}."))
    if not gang.info.lasting and all(pod.finished for pod in state.pods):
        return Decision(finished(old, "The pods have ended."))
    if (
        restarting := preemption.step(state)
        or faults.step(state, found)
        or attempts.step(state)
        or lost_ranks.step(state)
    ):
        return restarting
    if waiting := quota_wait.step(state):
        return waiting
    try:
        members = membership.whole_gang(gang, state.pods, old.pods)
        ranked = {rank: member for rank, member in enumerate(members) if isinstance(member, Pod)}
        if not ranked:
            return Decision(finished(old, f"The {gang.kind} has succeeded."))
        state = dataclasses.replace(state, status=old.model_copy(update={"plan": planning.still_needed(state, ranked)}))
        pods = list(ranked.values())
        decided = _remove_strays(state, pods) or attempts.with_one_mode(state, pods) or table_variable.step(state, pods)
        decided = decided or kueue.step(state, pods) or planning.step(state, ranked)
        if decided is None:
            unplanned.check(state, pods)
            decided = _release(state, members) or _table(state, members, build)
            decided = unplanned.add_to(kueue.add_to(decided, state, pods), state, pods)
            decided = dataclasses.replace(decided, rendezvous=_rendezvous(members, decided))
        size_limit.check(state.status, decided.status, gang.pod_sets)
        return decided
    except Refused as refused:
        plan = None if _ends_the_plan(state, refused.reason) else planning.unless_deserted(state)
        return Decision(not_ready(old, refused.reason, str(refused), plan=plan))


def _ends_the_plan(state: State, reason: Reason) -> bool:
    # A wrong edit of the workload can be undone, and must not cost a running job its nodes.
    is_running = any(pod.pin and not pod.finished and not pod.deleting for pod in state.pods)
    is_wrong_edit = state.gang.problem is not None and is_running
    return reason is Reason.SUSPENDED or (reason is Reason.INVALID_WORKLOAD and not is_wrong_edit)


def _with_ignored_edit(state: State, status: RankTableStatus) -> RankTableStatus:
    """There is one Degraded condition. A hardware fault keeps it, and this wins over a warning about the table."""
    degraded = meta.find(status.conditions, ranktable.DEGRADED)
    conditions = [condition for condition in status.conditions if condition is not degraded]
    message, settings = state.gang.ignored_edit, state.gang.settings
    if message:
        message += " The job goes on with its earlier settings until you correct that."
    elif state.in_place != (settings.restart is Restart.IN_PLACE):
        message = f"The new value of {keys.RESTART} takes effect when the job's pods are next made."
    elif settings.checkpoint_signal and any(pod.grace_seconds < settings.checkpoint_seconds for pod in state.running):
        message = (
            f"{keys.CHECKPOINT_TIMEOUT} is now longer than the grace period that the pods were made with. One that is "
            "evicted may be killed while it saves."
        )
    if message and status.phase is not Phase.FINISHED and not (degraded and status.faults):
        conditions.append(meta.condition(ranktable.DEGRADED, True, Reason.INVALID_WORKLOAD, message))
    elif degraded is None or degraded.reason != Reason.INVALID_WORKLOAD:
        return status
    return status.model_copy(update={"conditions": tuple(conditions)})


def _remove_strays(state: State, pods: list[Pod]) -> Decision | None:
    strays = [pod for pod in pods if pod.table_uid not in (None, state.table_uid)]
    message = f"The RankTable was deleted, so {counted(len(strays), 'pod')} that may have its table must restart."
    return Decision(not_ready(state.status, Reason.RESTARTING, message), restart=strays) if strays else None


def _table(state: State, members: list[Member], build: Builder) -> Decision:
    if state.in_place:
        attempts.check_barrier(state)
    allocations, old = (
        _allocations(state, members),
        state.status.model_copy(update={"bind_timeouts": 0, "paused_until": None}),
    )
    state = dataclasses.replace(state, status=old)
    if not _wants_table(members):
        placed = meta.condition(ranktable.READY, True, Reason.PLACED, "Every pod has its NPUs. No table was asked for.")
        return Decision(old.model_copy(update={"phase": Phase.READY, "conditions": (placed,), "pods": allocations}))
    is_same = allocations == old.pods and bool(old.digest)
    decided = _keep(state, members, build) if is_same else None
    if not state.in_place or (decided and not decided.restart):
        return decided or _publish(state, members, allocations, build)
    if attempts.runs(old):
        return attempts.interrupt(state, "The job's pods or the addresses of its NPUs have changed")
    return _publish(state, members, allocations, build)


def _wants_table(members: list[Member]) -> bool:
    return any(isinstance(member, Pod) and member.rank_annotations.get(keys.TABLE) for member in members)


def _release(state: State, members: list[Member]) -> Decision | None:
    old = state.status
    annotated = [
        (rank, m, rank_annotations)
        for rank, (m, rank_annotations) in enumerate(_rank_annotations(state, members))
        if isinstance(m, Pod)
    ]
    # A container's variables are fixed when it starts.
    if stale := [
        pod for _, pod, new in annotated if any(pod.rank_annotations.get(k, new[k]) != new[k] for k in RANK_ANNOTATIONS)
    ]:
        message = f"The gang now has {counted(len(members), 'pod')}, so {len(stale):,} with old ranks must restart."
        return Decision(not_ready(old, Reason.RESTARTING, message), restart=stale)
    release, later = [], planning.not_yet_released([pod for _, pod, _ in annotated]) if old.plan else set()
    for rank, pod, rank_annotations in annotated:
        if (pod.gated or pod.rank_annotations != rank_annotations) and pod.uid not in later:
            rank_annotations |= {keys.POD_COUNT: str(len(members)), keys.MINDCLUSTER_POD_RANK: str(rank)}
            node = old.plan.nodes[rank] if pod.gated and old.plan else None
            pin = {keys.PINNED_TO: node, keys.PINNED_AT: str(state.now)} if node else {}
            release.append(Release(pod, rank_annotations | pin, node))
    if not any(found.pod.gated for found in release):
        return Decision(old, release) if release else None
    message = f"Planned {old.plan.summary}" if old.plan else "The scheduler alone chooses the nodes."
    return Decision(not_ready(old, Reason.WAITING_FOR_SCHEDULER, message), release, events=_msrun_warnings(members))


def _msrun_warnings(members: list[Member]) -> list[Event]:
    leader = members[0]
    if len(members) == 1 or not isinstance(leader, Pod) or not leader.gated or not leader.msrun_lacks_address:
        return []
    message = (
        f"msrun starts its scheduler only where --master_addr is a local address, but pod {leader.name} got rank 0 by "
        "its age, and so has the Service's address. Use a workload whose pods have an index, such as a Job with "
        "completionMode: Indexed, or pass status.podIP where A5_POD_RANK is 0."
    )
    return [Event(Reason.NO_LEADER_ADDRESS, message)]


def _rendezvous(members: list[Member], decided: Decision) -> Rendezvous | None:
    """The Service is needed for pods that are about to be released, and for those that have its address."""
    pods = [member for member in members if isinstance(member, Pod)]
    port = next((pod.rendezvous_port for pod in pods if pod.rendezvous_port), None)
    address = next((pod.leader_address for pod in pods if not pod.gated), "")
    address = "" if address == keys.NO_SERVICE_ADDRESS else address
    is_needed = address or any(release.pod.gated for release in decided.release)
    if port and len(members) > 1 and is_needed and not decided.restart:
        return Rendezvous(members[0].uid, port, address, pods[0].ports)
    return None


def _rank_annotations(state: State, members: list[Member]) -> Iterator[tuple[Member, dict[str, str]]]:
    counts = [member.npus if isinstance(member, Pod) else len(member.physical_ids) for member in members]
    total, first = sum(counts), 0
    if total > MAX_RANKS:
        raise Refused(Reason.INVALID_WORKLOAD, f"The pods ask for {total:,} NPUs, and HCCL takes {MAX_RANKS:,} ranks.")
    table = {keys.TABLE: state.gang.table if state.gang.settings.rank_table else "", keys.TABLE_UID: state.table_uid}
    for rank, (member, count) in enumerate(zip(members, counts, strict=True)):
        yield member, table | {keys.POD_RANK: str(rank), keys.FIRST_RANK: str(first), keys.RANK_COUNT: str(total)}
        first += count


def _allocations(state: State, members: list[Member]) -> tuple[PodAllocation, ...]:
    unbound = [member for member in members if isinstance(member, Pod) and member.node is None]
    if unbound:
        stuck = next((pod for pod in unbound if pod.unschedulable), None)
        cause = f"For pod {stuck.name} the scheduler says: {stuck.unschedulable}" if stuck else ""
        bound = f"{len(members) - len(unbound)} of {counted(len(members), 'pod')} have a node."
        raise Refused(Reason.WAITING_FOR_SCHEDULER, f"{bound} {cause}".strip())
    earlier = {allocation.uid: allocation for allocation in state.status.pods}
    return tuple(m if isinstance(m, PodAllocation) else _allocation(state, m, earlier.get(m.uid)) for m in members)


def _allocation(state: State, pod: Pod, earlier: PodAllocation | None) -> PodAllocation:
    name, nodes = pod.node or "", state.npu_nodes
    reported: tuple[PhysicalId, ...] = claims.npus_of(state, pod) or ()
    if not reported and not pod.needs.claim and name in nodes:
        reported = nodes[name].allocations.get(pod.uid, ())
    if earlier is not None and len(reported) != pod.npus:
        return earlier
    if len(reported) == pod.npus:
        return PodAllocation.of(pod.uid, name, reported)
    node = _ready_node(nodes, name)
    if pod.npus == len(node.fabric.npus) == node.hardware.npus:
        # There is no choice to make, so there is no need to wait for kubelet or for the claim.
        return PodAllocation.of(pod.uid, name, node.fabric.npus.layout.physical_ids)
    if pod.needs.claim:
        raise claims.without_npus(state, pod)
    raise Refused(
        Reason.WAITING_FOR_NPUS,
        f"The agent on node {name} has not yet reported which NPUs kubelet gave pod {pod.name}. "
        "If this lasts, see that agent's log.",
    )


def _ready_node(nodes: Mapping[str, NPUNodeInfo], name: str) -> NPUNodeInfo:
    if name not in nodes:
        raise Refused(Reason.NODE_NOT_READY, f"Node {name} has no NPUNode. Check that the agent runs there.")
    if nodes[name].problem is not None:
        raise Refused(Reason.NODE_NOT_READY, f"NPUNode {name} {nodes[name].problem}")
    return nodes[name]


def shares_of(nodes: Mapping[str, NPUNodeInfo], allocations: Sequence[PodAllocation]) -> tuple[Share, ...]:
    return tuple(
        Share(_ready_node(nodes, allocation.node).fabric, allocation.physical_ids) for allocation in allocations
    )


def _last_reported_share(nodes: Mapping[str, NPUNodeInfo], allocation: PodAllocation) -> Share:
    """A running job does not need its agents, so the last report of one that is down still counts."""
    node = nodes.get(allocation.node)
    if not (node and node.agent_down and set(allocation.physical_ids) <= set(node.fabric.npus.layout.physical_ids)):
        node = _ready_node(nodes, allocation.node)
    return Share(node.fabric, allocation.physical_ids)


def _keep(state: State, members: list[Member], build: Builder) -> Decision:
    """The same pods keep their table, unless an address in it has been replaced.

    A NIC that blinks, a silent agent or a new rack annotation is no reason to restart a week of training.
    """
    old = state.status
    try:
        shares = tuple(_last_reported_share(state.npu_nodes, allocation) for allocation in old.pods)
        table = build(shares, ScaleOut((old.scale_out or ScaleOut.AUTO).lower()))
    except Refused as refused:
        message = f"{_KEPT} Rebuilding it from current node data failed: {refused}"
        return Decision(_ready(old, Reason.ADDRESS_LOST, message))
    for network, was in old.addresses.items():
        found = table.addresses.get(network)
        if found is None or found.count < was.count:
            return Decision(_ready(old, Reason.ADDRESS_LOST, f"{_KEPT} Some of its {network} addresses are gone."))
        # The address may be that of a node which a loose gang has left.
        if found.count == was.count and found != was and not (state.gang.info.is_loose and state.gang.info.done):
            return _restart(old, members, f"The {network} addresses of the job's NPUs have changed")
    if state.lacks_chunks and table.digest != old.digest:
        message = (
            "A RankTableChunk was deleted, and current node data gives other bytes, so it cannot be stored again. "
            "Containers that have the table run on. If one still waits for it, delete the RankTable to restart the job."
        )
        return Decision(_ready(old, Reason.CHUNK_LOST, message))
    status = _ready(old, Reason.TABLE_WARNING, " ".join(table.warnings))
    return Decision(status, table=table if state.lacks_chunks else None)


def _publish(state: State, members: list[Member], allocations: tuple[PodAllocation, ...], build: Builder) -> Decision:
    old = state.status
    shares = shares_of(state.npu_nodes, allocations)
    for member, share in zip(members, shares, strict=True):
        if isinstance(member, Pod) and member.needs.privileged and len(share.npus) < len(share.node.npus):
            raise Refused(
                Reason.INVALID_WORKLOAD,
                f"Pod {member.name} is privileged, so it sees all {len(share.node.npus)} NPUs of node {member.node} "
                f"but holds {len(share.npus)}. Ask for the whole node, or drop securityContext.privileged.",
            )
    table = build(shares, state.gang.settings.scale_out)
    # A new pod's preflight needs all the others to take part.
    if not state.in_place and (table.digest != old.digest or state.gang.settings.preflight):
        decision = _restart(old, members, "The gang's pods or NPUs have changed")
        if decision.restart:
            return decision
    status = old.model_copy(
        update={
            "generation": old.generation + 1,
            "pods": allocations,
            "ranks": table.ranks,
            "networks": table.networks,
            "scale_out": table.scale_out,
            "digest": table.digest,
            "size": len(table.data),
            "addresses": table.addresses,
        }
    )
    return Decision(_ready(status, Reason.TABLE_WARNING, " ".join(table.warnings)), table=table)


def _restart(old: RankTableStatus, members: list[Member], cause: str) -> Decision:
    """HCCL reads a table once and compares checksums (RT-203, RT-204), so every pod with the old one must go."""
    in_table = old.pod_uids
    stale = [member for member in members if isinstance(member, Pod) and member.uid in in_table]
    message = f"{cause}, so {counted(len(stale), 'pod')} of generation {old.generation} must restart."
    return Decision(not_ready(old, Reason.RESTARTING, message), restart=stale)


def _ready(status: RankTableStatus, reason: Reason, warning: str) -> RankTableStatus:
    nodes = counted(len({allocation.node for allocation in status.pods}), "node")
    message = (
        f"Generation {status.generation}: {counted(status.ranks or 0, 'rank')} on {nodes}, "
        f"with {', '.join(status.networks)}."
    )
    conditions = [meta.condition(ranktable.READY, True, Reason.PUBLISHED, message)]
    if warning:
        conditions.append(meta.condition(ranktable.DEGRADED, True, reason, warning))
    return status.model_copy(update={"phase": Phase.READY, "conditions": tuple(conditions)})
