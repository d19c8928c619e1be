"""Works out what each node has left, from pods, NPUNodes and stored plans. All of it survives a restart."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from a5_operator import documents
from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import (
    MAX_POD_SETS,
    PlannedPods,
    PlanState,
    RankTable,
    RankTableSpec,
    RankTableStatus,
    StoredPlan,
)
from a5_operator.errors import UserError
from a5_operator.fabric.ids import PhysicalId
from a5_operator.placement import nodeinfo
from a5_operator.placement.nodeinfo import Node, NodeInfo, PodUsage
from a5_operator.placement.nodes import NO_HARDWARE, NPUNodeInfo
from a5_operator.placement.queue import PendingGang, QueueKey
from a5_operator.placement.request import Plan, Request
from a5_operator.placement.resource_claims import ResourceClaim
from a5_operator.workloads import needs, podsets
from a5_operator.workloads.info import Ref, number
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.pods import Pod

_MAX_EPOCH = 2**30
LEAVING = QueueKey(2**63, "", "", "")
"""This key is behind every job, so the nodes of a job that is winding down are reserved for one that waits."""


class Timing(NamedTuple):
    """The fields of a PodUsage that tell the queue whether to wait for the pod."""

    endless: bool = False
    ends_at: int | None = None
    started_at: int | None = None

    def applied_to(self, usage: PodUsage) -> PodUsage:
        return replace(usage, endless=self.endless, ends_at=self.ends_at, started_at=self.started_at)


_UNTIMED = Timing()


@dataclass(frozen=True)
class Reservation:
    """What a plan reserves on its nodes. It counts for each pod until that pod is there itself."""

    table_uid: str
    queue_key: QueueKey
    nodes: tuple[str, ...]
    pods: tuple[PodUsage, ...]
    """One for each of the nodes, by pod rank."""
    revision: str
    timing: Timing = _UNTIMED

    @classmethod
    def of(cls, plan: StoredPlan, namespace: str, name: str, table_uid: str) -> "Reservation":
        queue_key = QueueKey(-plan.priority, plan.submitted, namespace, name)
        each = Needs(plan.npus_per_pod, tuple(sorted(plan.resources.items())), frozenset(plan.host_ports))
        timing = Timing(bool(plan.endless), plan.ends_at, plan.planned_at)
        usage = timing.applied_to(PodUsage(each, queue_key, (), namespace, plan.labels, reserved=True))
        pods: list[PodUsage] = []
        for pod_set in plan.pod_sets or ():
            pods += [replace(usage, needs=podsets.needs_of(pod_set.needs), labels=pod_set.labels)] * pod_set.count
        if len(pods) != len(plan.nodes):
            pods = [usage] * len(plan.nodes)
        return cls(table_uid, queue_key, plan.nodes, tuple(pods), plan.revision or "", timing)

    @functools.cached_property
    def ranks_by_node(self) -> Mapping[str, list[int]]:
        found = defaultdict(list)
        for rank, name in enumerate(self.nodes):
            found[name].append(rank)
        return found

    def awaited_on(self, node: str, pods: Iterable[Pod]) -> list[PodUsage]:
        """`pods` are those on the node. Any that is not ours may carry what annotations it likes."""
        run, ranks = (self.table_uid, self.revision), list(self.ranks_by_node[node])
        for pod in pods:
            if ranks and pod.managed and pod.npus and (pod.table_uid, pod.member.revision) == run:
                rank = number(pod.rank_annotations.get(keys.POD_RANK, ""))
                ranks.remove(rank if rank is not None and rank in ranks else ranks[-1])
        return [self.pods[rank] for rank in ranks]


@dataclass(frozen=True)
class RankTableInfo:
    """A parsed RankTable."""

    body: Json
    spec: RankTableSpec | None
    """None if the RankTable is malformed."""
    status: RankTableStatus
    reservation: Reservation | None

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def ref(self) -> Ref | None:
        if self.spec is None:
            return None
        workload = self.spec.workload
        return Ref(workload.api_version, workload.kind, workload.name, workload.part or "")

    @property
    def owner_uids(self) -> list[str]:
        return [owner["uid"] for owner in self.body["metadata"].get("ownerReferences") or ()]

    @property
    def epoch(self) -> int:
        """The last leader's epoch. Values that do not fit a Lease's int32 counter are ignored."""
        return epoch_of(self.body)


def epoch_of(table: Json) -> int:
    found = number((table["metadata"].get("annotations") or {}).get(keys.EPOCH, "")) or 0
    return found if found < _MAX_EPOCH else 0


def parse_table(body: Json) -> RankTableInfo:
    metadata, spec, status = body["metadata"], None, RankTableStatus()
    metadata.pop("managedFields", None)
    with contextlib.suppress(UserError):
        table = documents.validate(RankTable, body)
        spec, status = table.spec, table.status
    info, plan = RankTableInfo(body, spec, status, None), status.plan
    is_orphan = not metadata.get("ownerReferences") and not (info.ref and info.ref.is_pods)
    if is_orphan or metadata.get("deletionTimestamp"):
        return info
    namespace, name = metadata.get("namespace", ""), metadata["name"]
    uid, reservation = metadata.get("uid", name), None
    if plan is not None and plan.state is not PlanState.LAPSED:
        reservation = Reservation.of(plan, namespace, name, uid)
    # A pod that was deleted by force may still use its NPUs, and no other object says so.
    if stuck := [pod for pod in status.stuck_pods if pod.npus]:
        reservation = reservation or Reservation(uid, LEAVING, (), (), "")
        usages = (PodUsage(Needs(pod.npus), reservation.queue_key, reserved=True) for pod in stuck)
        nodes = (*reservation.nodes, *(pod.node for pod in stuck))
        reservation = replace(reservation, nodes=nodes, pods=(*reservation.pods, *usages))
    return replace(info, reservation=reservation)


def to_store(pending: PendingGang, plan: Plan, now: int) -> StoredPlan:
    each = pending.request.needs
    return StoredPlan(
        nodes=tuple(assigned.node for assigned in plan.assignments),
        racks=plan.racks or None,
        super_pods=plan.super_pods or None,
        summary=str(plan),
        revision=pending.revision or None,
        planned_at=now,
        ends_at=pending.end_if_started(now),
        endless=pending.endless or None,
        priority=-pending.key.minus_priority,
        submitted=pending.key.created,
        npus_per_pod=each.npus,
        resources=dict(each.resources),
        host_ports=tuple(sorted(each.host_ports)),
        labels=dict(pending.request.labels),
        pod_sets=_planned_pods(pending.request),
    )


def _planned_pods(request: Request) -> tuple[PlannedPods, ...] | None:
    """Returns None where the plan's other fields say all."""
    read = needs.labels_read(each.needs for each in request.sets)
    runs = itertools.groupby(request.sets, lambda each: (each.needs.as_seen_by_others(), [*map(each.labels.get, read)]))
    found = [(each, list(alike)) for (each, _), alike in runs]
    if len(found) > MAX_POD_SETS:
        found = [(needs.covering(each for each, _ in found).as_seen_by_others(), list(request.sets))]
    if len(found) == 1 and not (found[0][0].anti_affinity or found[0][0].job_ports or found[0][0].claim):
        return None
    return tuple(
        PlannedPods(count=sum(one.pods for one in alike), needs=podsets.to_stored(each), labels=dict(alike[0].labels))
        for each, alike in found
    )


def reserves_enough(plan: StoredPlan, request: Request) -> bool:
    """Whether the plan was made for pods that ask for these resources."""
    if (request.needs.npus, dict(request.needs.resources)) != (plan.npus_per_pod, plan.resources):
        return False
    sets = [(podsets.needs_of(each.needs), each.count) for each in plan.pod_sets or ()]
    if len(sets) <= 1:
        if request.pod_sets:
            return True  # The plan reserves the needs of the largest pod for each of them.
        planned_claim = next((each.claim for each, _ in sets), ())
        return request.needs.claim == planned_claim
    planned = [(each.npus, each.resources, each.claim) for each, count in sets for _ in range(count)]
    return planned == [(e.needs.npus, e.needs.resources, e.needs.claim) for e in request.sets for _ in range(e.pods)]


class UnlabelledPod(NamedTuple):
    """The little that planning needs of a pod that is not ours. There may be tens of thousands."""

    uid: str
    usage: PodUsage | None
    """None once it has finished."""

    @classmethod
    def parse(cls, body: Json) -> "UnlabelledPod":
        metadata = body["metadata"]
        if (body.get("status") or {}).get("phase") in ("Succeeded", "Failed"):
            return cls(metadata["uid"], None)
        namespace, job = metadata["namespace"], LEAVING if metadata.get("deletionTimestamp") else None
        labels = metadata.get("labels") or {}
        usage = PodUsage(
            needs.of(body["spec"], namespace, None, labels),
            job,
            (),
            namespace,
            labels,
            deleting=bool(job),
            endless=not job and body["spec"].get("restartPolicy", "Always") == "Always",
            ends_at=meta.unix_time(metadata["deletionTimestamp"]) if job else None,
        )
        return cls(metadata["uid"], usage)


def node_info(
    node: Node,
    npu_node: NPUNodeInfo | None,
    pods: Collection[Pod],
    reserved: Collection[Reservation],
    queue_keys: Mapping[str, QueueKey],
    unlabelled: Collection[UnlabelledPod] = (),
    departed: Mapping[str, int] = {},
    claims: Collection[ResourceClaim] = (),
) -> NodeInfo:
    """The pods need not be all on the node: the NPUNode gives the NPUs of the others, though not their CPU or memory.

    `reserved` has the reservations that name the node, and `queue_keys` each job's key by its table's UID.
    `departed` has, by UID, when each pod went that the NPUNode may list for a moment longer.
    `claims` are those with NPUs of the node. The NPUNode lists one only while it is prepared.
    """
    held = npu_node.allocations if npu_node else {}
    if claimed := _npus_by_holder(claims) if claims else {}:
        held = {**held, **claimed}
        # The scheduler gives a finished pod's NPUs away only once its claim is deallocated.
        pods = [pod for pod in pods if not (pod.finished and pod.uid in claimed)]
        unlabelled = [pod for pod in unlabelled if pod.usage or pod.uid not in claimed]
    # A pod that is being deleted keeps its NPUs until it is gone or has finished.
    live = [pod for pod in pods if not pod.finished]
    usages = [
        PodUsage(
            pod.needs,
            _queue_key(pod, queue_keys),
            held.get(pod.uid, ()),
            pod.namespace,
            pod.labels,
            deleting=pod.deleting,
        )
        for pod in live
    ]
    timings = {reservation.table_uid: reservation.timing for reservation in reserved}
    usages = [_timing(pod, timings).applied_to(usage) for pod, usage in zip(live, usages, strict=True)]
    usages += (replace(usage, held=held[uid]) if uid in held else usage for uid, usage in unlabelled if usage)
    for uid in sorted(held.keys() - {pod.uid for pod in pods} - {pod.uid for pod in unlabelled}):
        terminated = uid in departed
        usage = PodUsage(Needs(len(held[uid])), LEAVING if terminated else None, held[uid], terminated=terminated)
        usages.append(replace(usage, ends_at=departed[uid]) if terminated else usage)
    usages += (usage for reservation in reserved for usage in reservation.awaited_on(node.name, live))
    hardware = npu_node.hardware if npu_node else NO_HARDWARE
    if hardware.suspects and node.under_validation:
        hardware = replace(hardware, suspects={})  # Only validation gangs can run here, and they are to test the links.
    return nodeinfo.of(node, hardware, usages)


def _npus_by_holder(claims: Iterable[ResourceClaim]) -> dict[str, tuple[PhysicalId, ...]]:
    found: dict[str, tuple[PhysicalId, ...]] = defaultdict(tuple)
    for claim in sorted(claims, key=lambda claim: claim.npus):
        for uid in claim.holders:
            found[uid] += claim.npus
    return found


def _timing(pod: Pod, timings: Mapping[str, Timing]) -> Timing:
    if pod.deadline is not None:
        return Timing(ends_at=pod.deadline or None)
    planned = timings.get(pod.table_uid or "")
    if planned is not None and planned.started_at:
        return planned
    # The plans of earlier releases have no times. A pinned pod without a plan is about to be deleted.
    is_server = pod.always_restarts and (planned is not None or pod.pin is None)
    return Timing(is_server, None, pod.pin.since if pod.pin else None)


def _queue_key(pod: Pod, queue_keys: Mapping[str, QueueKey]) -> QueueKey | None:
    if pod.deleting:
        return LEAVING
    # A pinned pod without a plan belongs to a job that has been deleted, suspended or failed.
    return queue_keys.get(pod.table_uid or "", LEAVING if pod.pin else None)
