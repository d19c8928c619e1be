"""Decides what the spec of a RankTable says, and whether a stored RankTable belongs to a gang."""

import dataclasses
from collections.abc import Sequence

from a5_operator.api.meta import Json
from a5_operator.api.quota import QuotaDemand
from a5_operator.api.ranktable import Phase, RankTableSpec, Workload
from a5_operator.api.reasons import Reason
from a5_operator.api.settings import Settings
from a5_operator.lifecycle import planning, quota_queue
from a5_operator.lifecycle.state import Limits
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.workloads import adapters, gang, podsets, ranks
from a5_operator.workloads.adapters.group import POD_GROUP
from a5_operator.workloads.gang import Gang
from a5_operator.workloads.info import Adapter, Ref
from a5_operator.workloads.pods import Pod


def claimed_ref(table_name: str, pods: Sequence[Pod], table: RankTableInfo | None) -> Ref | None:
    """The gang that a RankTable of this name is for."""
    claims = (pod.member.ref for pod in pods if adapters.table_name(pod.member.ref) == table_name)
    return next(claims, None) or (table and table.ref) or next((pod.orphan_of for pod in pods), None)


def gang_of(
    adapter: Adapter, workload: Json, ref: Ref, table_name: str, pods: Sequence[Pod], table: RankTableInfo | None
) -> Gang:
    """What the workload asks for, completed from its stored RankTable."""
    stored = table.spec if table else None
    found = gang.of(adapter, workload, ref, table_name, pods, last_good_settings(table) if table else None)
    # A group's oldest pod stands for its workload, and may be replaced.
    created = stored.submitted if stored and stored.submitted and ref.is_pods else found.created
    pod_sets = podsets.of(found, pods, stored.pod_sets if stored else ())
    return dataclasses.replace(found, created=created, pod_sets=pod_sets, priority=_priority(found, pods, stored))


def _priority(found: Gang, pods: Sequence[Pod], stored: RankTableSpec | None) -> int:
    """Only pods have the number, since admission looks it up. The stored one stays while there are none."""
    priorities = {pod.priority for pod in pods}
    if len(priorities) > 1:  # Those of an earlier revision do not count.
        priorities = {pod.priority for pod in ranks.assign_ranks(found, pods).ranked.values()}
    return max(priorities, default=(stored and stored.priority) or 0)


def last_good_settings(table: RankTableInfo) -> Settings | None:
    """A job that has not started can wait for a wrong setting to be corrected. One that has must not be disturbed."""
    return table.spec.settings if table.spec and (table.status.plan or table.status.pods) else None


def of(found: Gang, ref: Ref, table: RankTableInfo | None = None, quota: QuotaDemand | None = None) -> RankTableSpec:
    """The stored spec stays while the workload cannot be read, and once it has ended."""
    if table and table.spec and (not found.info.roles or (found.info.outcome and table.status.phase is Phase.FINISHED)):
        return table.spec.model_copy(update={"quota": quota})
    return RankTableSpec(
        workload=Workload(
            api_version=ref.api_version, kind=ref.kind, name=ref.name, part=ref.part or None, parent=found.info.parent
        ),
        pods=found.size,
        pod_sets=found.pod_sets,
        members=found.members or None,
        submitted=found.created or None,
        priority=found.priority or None,
        quota=quota,
        **dataclasses.asdict(found.settings),
    )


def is_left_over(table: RankTableInfo, ref: Ref, workload: Json, pods: Sequence[Pod]) -> bool:
    """Whether the table is from an earlier workload or group of this name.

    A workload that has adopted the table's pods takes over the table too.
    """
    live = [pod for pod in pods if not pod.deleting]
    if not ref.is_pods:
        is_owned = workload["metadata"]["uid"] in table.owner_uids
        return not is_owned and all(pod.table_uid != table.uid for pod in live)
    unfinished = [pod for pod in live if not pod.finished]
    if not unfinished or any(pod.table_uid == table.uid for pod in unfinished):
        return False
    has_ended = table.status.phase is Phase.FINISHED or any(
        pod.phase == "Succeeded" for pod in live if pod.table_uid == table.uid
    )
    return has_ended or (ref.kind != POD_GROUP.kind and bool(table.status.pods))


def seconds_to_await_pods(table: RankTableInfo, limits: Limits) -> float:
    """How long a RankTable without pods is kept for new ones. Only a group has no workload that could say."""
    if table.ref is None or table.ref.kind != POD_GROUP.kind or table.status.phase is Phase.FINISHED:
        return 0
    # Where the operator has deleted the pods itself, their controller may back off before it makes new ones.
    was_restarted = table.status.has_reason(Reason.RESTARTING, Reason.REPLANNING, Reason.REPAIRING, Reason.PREEMPTED)
    if was_restarted or table.status.has_reason(*quota_queue.REASONS):
        return planning.DESERTED_SECONDS
    return max(limits.bind_seconds / 2, quota_queue.TURN_SECONDS if table.spec and table.spec.quota else 0)
