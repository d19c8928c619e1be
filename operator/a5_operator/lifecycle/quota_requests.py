"""Reads who holds a namespace's quota, and what each gang wants of it."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.api.quota import MAX_QUOTA_POD_SETS, QuotaDemand, QuotaPodSet
from a5_operator.api.ranktable import MAX_PODS, Phase
from a5_operator.api.reasons import Reason
from a5_operator.api.restarts import Activity
from a5_operator.api.settings import Placement
from a5_operator.errors import UserError
from a5_operator.placement import request
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.placement.queue import QueueKey
from a5_operator.placement.request import PodSetRequest, Request
from a5_operator.workloads import (
    adapters,
    blocks,
    kueue,
    lifetime,
    needs,
    pod_claims,
    pods,
    podsets,
    quota,
)
from a5_operator.workloads.adapters.group import POD_GROUP
from a5_operator.workloads.blocks import BlockSizes
from a5_operator.workloads.gang import Gang
from a5_operator.workloads.info import Owner, Ref
from a5_operator.workloads.quota import Usage


class CountedPod(NamedTuple):
    """Any pod of the namespace. It has no name, so that equal pods are counted together."""

    usage: Usage
    table: str = ""
    """The name of its gang's RankTable. Empty for a pod that is in no gang."""
    table_uid: str = ""
    role: str = ""
    priority: int = 0
    gated: bool = False
    removable: bool = False
    always_restarts: bool = False
    created: int = 0
    ended: str = ""
    """Succeeded or Failed, once it is."""
    gone_at: int | None = None
    """For a pod that is being deleted, the Unix time from which the quota no longer counts it."""

    @property
    def is_live(self) -> bool:
        return not self.ended and self.gone_at is None

    @property
    def runs(self) -> bool:
        return self.is_live and not self.gated


class QuotaRequest(NamedTuple):
    """What one gang wants."""

    key: QueueKey
    table_uid: str
    ref: Ref
    pods: tuple[tuple[Usage, int], ...]
    started: bool = False
    """It has been given nodes, so it keeps its quota through a restart."""
    since: int = 0
    """The Unix time since which it has waited."""
    planned_at: int | None = None
    no_nodes_since: int | None = None
    """The Unix time since which it has found no nodes to go on with. 0 if it was preempted."""
    endless: bool = False
    obstacle: str | None = None
    """Why it could not start even with its quota. This is known with or without pods."""
    is_stuck: bool = False
    """Its pods show that it cannot start. Once they are gone, nothing shows whether it still cannot."""


def is_removable(owner: Owner | None, labels: Mapping[str, str]) -> bool:
    """Whether a gated pod would be made again. Kueue keeps the pods that it manages with a finalizer."""
    return owner is not None and kueue.MANAGED not in labels


def parse_pod(body: Json) -> CountedPod:
    metadata, spec = body["metadata"], pod_claims.as_recorded(body)["spec"]
    phase = (body.get("status") or {}).get("phase", "")
    own, gone_at = pods.metadata_of(metadata), None
    if deadline := metadata.get("deletionTimestamp"):
        # The quota controller adds the grace period, although the deadline already has it.
        gone_at = meta.unix_time(deadline) + metadata.get("deletionGracePeriodSeconds", 0)
    if (deadline or pods.Mark.of(own)) and not spec.get("nodeName"):
        gone_at = 0
    holder = CountedPod(
        quota.usage_of(spec),
        always_restarts=lifetime.always_restarts(spec),
        created=meta.unix_time(metadata.get("creationTimestamp")),
        ended=phase if phase in ("Succeeded", "Failed") else "",
        gone_at=gone_at,
    )
    if own.labels.get(keys.MANAGED) != "true" or not needs.lasting_npus(spec):
        return holder
    member = adapters.membership(own)
    return holder._replace(
        table=own.annotations.get(keys.TABLE) or adapters.table_name(member.ref),
        table_uid=own.annotations.get(keys.TABLE_UID, ""),
        role=member.role,
        priority=spec.get("priority") or 0,
        gated=any(gate.get("name") == keys.GATE for gate in spec.get("schedulingGates") or ()),
        removable=is_removable(own.owner, own.labels),
    )


def demand_of(gang: Gang, holders: Iterable[CountedPod], known: QuotaDemand | None) -> QuotaDemand | None:
    """None for a gang that makes no pods now, and for one that ends with its only pod, as a Deployment's replica does.

    An admitted pod counts for its role, since a LimitRange or a webhook adds to the template. Its figures are kept
    while the role has no pod, until the template changes.
    """
    can_wait = gang.info.lasting or gang.kind == POD_GROUP.kind
    if not can_wait or gang.suspended or gang.info.outcome or gang.size > MAX_PODS:
        return None
    live = sorted((holder for holder in holders if holder.is_live), key=lambda each: (each.gated, each.usage))
    # A wrong workload stays in the queue only so that its gated pods give way.
    if gang.problem and (not (live or known) or any(holder.runs for holder in live)):
        return None
    names = {role.name: role.set_name or role.name or "main" for role in gang.roles}
    samples = {names[holder.role]: holder for holder in live if holder.role in names}
    stored = {each.name: each for each in known.pod_sets} if known else {}
    counts, templates = Counter[str](), {}
    for role in gang.roles:
        counts[names[role.name]] += role.pods
        templates[names[role.name]] = role.template["spec"]
    if len(counts) > MAX_QUOTA_POD_SETS:
        return None
    endless = bool(known and known.endless)
    if live or known is None:
        restarts = [holder.always_restarts for holder in live] or map(lifetime.always_restarts, templates.values())
        endless = lifetime.is_server(gang.info, all(restarts))
    return QuotaDemand(
        endless=endless or None,
        obstacle=gang.problem and f"{gang.kind} {gang.name}: {gang.problem}"[: meta.MAX_MESSAGE],
        priority=max((holder.priority for holder in live), default=known.priority if known else 0),
        pod_sets=tuple(
            _pod_set(name, count, quota.usage_of(templates[name]), samples.get(name), stored.get(name))
            for name, count in counts.items()
        ),
    )


def _pod_set(
    name: str, count: int, written: Usage, sample: CountedPod | None, known: QuotaPodSet | None
) -> QuotaPodSet:
    digest = hashlib.sha256(repr(tuple(written)).encode()).hexdigest()[:16]
    # A pod that runs may be from an earlier template.
    if sample and (sample.gated or known is None):
        usage = sample.usage
    elif known and known.template == digest:
        return known.model_copy(update={"count": count})
    else:
        usage = written
    return QuotaPodSet(name=name, count=count, usage=dict(usage.amounts), scopes=dict(usage.scopes), template=digest)


def nodes_needed(gang: Gang) -> Request | None:
    """What the gang asks of the nodes, as far as its pod sets say. None if no plan would be made for it."""
    if not gang.pod_sets or gang.settings.placement is Placement.OFF:
        return None
    common = BlockSizes.of(gang.settings)
    parts = [
        PodSetRequest(
            each.count,
            podsets.needs_of(each.needs),
            common if any(common) else BlockSizes(each.super_pod_block, each.rack_block),
            each.name,
        )
        for each in gang.pod_sets
    ]
    try:
        blocks.check([part.role for part in parts], gang.settings)
    except UserError:
        return None
    return request.of(parts, gang.namespace, gang.settings)


def request_of(table: RankTableInfo) -> QuotaRequest | None:
    """The RankTable alone gives the request, so a new leader has the whole queue before it decides anything."""
    spec, status, ref, metadata = table.spec, table.status, table.ref, table.body["metadata"]
    if spec is None or spec.quota is None or ref is None or status.phase is Phase.FINISHED:
        return None
    if "deletionTimestamp" in metadata or not (table.owner_uids or ref.is_pods):
        return None
    activity = status.npu_seconds and status.npu_seconds.activity
    is_blocked = status.phase is Phase.BLOCKED and not status.has_reason(Reason.EXCEEDS_QUOTA)
    return QuotaRequest(
        QueueKey(-spec.quota.priority, spec.submitted or "", metadata["namespace"], metadata["name"]),
        table.uid,
        ref,
        tuple(
            (Usage(tuple(sorted(each.usage.items())), tuple(sorted(each.scopes.items()))), each.count)
            for each in spec.quota.pod_sets
        ),
        started=status.plan is not None or activity in (Activity.RUNNING, Activity.RECOVERING),
        since=status.waiting_since or meta.unix_time(metadata["creationTimestamp"]),
        planned_at=status.plan.planned_at if status.plan else None,
        no_nodes_since=0 if status.preempted else status.no_nodes_since,
        endless=bool(spec.quota.endless),
        obstacle=spec.quota.obstacle,
        is_stuck=is_blocked or bool(status.exceeds_cluster) or status.has_reason(Reason.WAITING_FOR_VOLUMES),
    )
