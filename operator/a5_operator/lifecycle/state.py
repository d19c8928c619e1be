"""What a decision is made from, and what it can be."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from a5_operator.api import meta, ranktable
from a5_operator.api.ranktable import Phase, RankTableStatus
from a5_operator.api.reasons import Reason
from a5_operator.api.settings import Restart
from a5_operator.api.supervisors import PodReport
from a5_operator.lifecycle.quota_queue import Wait
from a5_operator.lifecycle.standing import PreemptionState
from a5_operator.placement import reservations
from a5_operator.placement.nodeinfo import Node
from a5_operator.placement.nodes import NPUNodeInfo
from a5_operator.placement.queue import PendingGang
from a5_operator.placement.request import Plan, Refusal
from a5_operator.placement.resource_claims import ResourceClaim
from a5_operator.ranktable.build import Table
from a5_operator.workloads.claims import Devices
from a5_operator.workloads.gang import Gang
from a5_operator.workloads.pods import Pod
from a5_operator.workloads.volumes import Resolved

_WAITS = (
    Reason.WAITING_FOR_PODS,
    Reason.WAITING_FOR_QUOTA,
    Reason.WAITING_FOR_GATES,
    Reason.WAITING_FOR_VOLUMES,
    Reason.WAITING_FOR_CLAIMS,
    Reason.WAITING_FOR_CAPACITY,
    Reason.WAITING_FOR_SCHEDULER,
    Reason.WAITING_FOR_NPUS,
    Reason.NODE_NOT_READY,
    Reason.REPLANNING,
    Reason.REPAIRING,
    Reason.RESTARTING,
    Reason.PREEMPTED,
    Reason.SUSPENDED,
)


class Limits(NamedTuple):
    """The administrator's settings."""

    bind_seconds: int = 60
    node_lost_seconds: int = 30
    max_failed_percent: int = 10
    reservation_seconds: int = reservations.DEFAULT_SECONDS


class Outage(NamedTuple):
    """The failed nodes of the whole cluster."""

    times: Sequence[int] = ()
    """When each node failed that is lost or has a disruptive fault, or had until a moment ago. Ascending."""
    nodes: int = 0
    """How many nodes have NPUs."""


class SchedulingResult(NamedTuple):
    pending: PendingGang
    """The question that the scheduler has answered."""
    answer: Plan | Refusal


@dataclass(frozen=True)
class Claims:
    """What is known of the ResourceClaims of a job's pods."""

    by_pod: Mapping[str, ResourceClaim] = field(default_factory=dict)
    """By pod UID, the claim that the pod names."""
    nodes_without_slice: Mapping[str, int] = field(default_factory=dict)
    """While pods on claims are gated, the planned nodes that have no ResourceSlice, and when each lost it, or 0."""
    problem: str | None = None
    """Why claims cannot be read."""
    devices: Mapping[str, Devices] = field(default_factory=dict)
    """By the UID of a gated pod, all that its claim asks for."""


@dataclass(frozen=True)
class State:
    """All that is known of one job."""

    gang: Gang
    pods: Sequence[Pod]
    npu_nodes: Mapping[str, NPUNodeInfo]
    nodes: Mapping[str, Node]
    """These two have the nodes of the job's pods, plan and table."""
    status: RankTableStatus
    table_uid: str
    scheduling: SchedulingResult | None
    now: int
    """Unix seconds."""
    limits: Limits
    avoided_by_siblings: Mapping[str, int] = field(default_factory=dict)
    """Like `RankTableStatus.avoided`, from the workload's other gangs. A Deployment's new replica is one."""
    outage: Outage = field(default_factory=Outage)
    lacks_chunks: bool = False
    """A chunk that the status names has been deleted."""
    reports: Mapping[str, PodReport] = field(default_factory=dict)
    """By pod UID, what the supervisors of the table's pods have said."""
    volumes: Resolved = field(default_factory=dict)
    claims: Claims = field(default_factory=Claims)
    preemption: PreemptionState = field(default_factory=PreemptionState)
    quota_wait: Wait | None = None
    """Why a ResourceQuota has no room for the gang now."""
    leading_since: int = 0
    """While no operator answered, kubelets and agents may have gone unheard too, so no deadline counts that time."""

    @functools.cached_property
    def in_place(self) -> bool:
        """A pod keeps the command that it was made with, so the pods decide, and first of all those that run."""
        newest = max(
            self.pods, key=lambda pod: (not pod.deleting and not pod.finished, not pod.gated, pod.created), default=None
        )
        return newest.supervised if newest else self.gang.settings.restart is Restart.IN_PLACE

    @functools.cached_property
    def grace_seconds(self) -> int:
        return max((pod.grace_seconds for pod in self.pods), default=0)

    @property
    def running(self) -> list[Pod]:
        return [pod for pod in self.pods if not pod.gated and not pod.deleting and not pod.finished]

    def is_lost(self, node: str | None) -> bool:
        since = self.nodes[node].lost_since if node and node in self.nodes else None
        return since is not None and self.now - since >= self.limits.node_lost_seconds


class Event(NamedTuple):
    reason: Reason
    message: str
    warning: bool = True


class Release(NamedTuple):
    """One patch gives a pod its rank, pins it and removes its gate."""

    pod: Pod
    annotations: dict[str, str]
    node: str | None = None


class Rendezvous(NamedTuple):
    """Where the job's Service must lead."""

    leader_uid: str
    port: int
    address: str = ""
    """The address that released pods already have."""
    others: tuple[tuple[int, str], ...] = ()
    """The number and protocol of each port that pod rank 0 declares."""


class Requeue(NamedTuple):
    """Kueue's Workload is to be evicted, because of a pod that cannot go where Kueue has sent it."""

    workload: str
    pod: Pod
    message: str
    admitted_by: int | None = None
    """A Workload that was admitted after this Unix time is left alone."""


@dataclass(frozen=True)
class Decision:
    status: RankTableStatus
    release: Sequence[Release] = ()
    rendezvous: Rendezvous | None = None
    restart: Sequence[Pod] = ()
    read_logs: bool = False
    """The logs are to be read before they go with the pods."""
    excuse: Sequence[Pod] = ()
    """Pods whose end must not count against their Job."""
    force: Sequence[Pod] = ()
    """Terminating pods to delete by force: those on lost nodes, and stuck ones that cannot be disowned."""
    disown: Sequence[Pod] = ()
    """Pods that stay terminating, and that their controller is to replace although they still exist."""
    wake: Sequence[Pod] = ()
    """Pods to annotate, so that kubelet prepares their claims again at once."""
    stop_launcher: bool | None = None
    """True stops an MPIJob's launcher while the workers wait or restart, and False starts it again."""
    requeue: Requeue | None = None
    table: Table | None = None
    """Bytes that must be stored before the status that names them."""
    pending: PendingGang | None = None
    """The job's entry in the queue, while it wants a plan."""
    events: Sequence[Event] = ()
    """They are recorded once the status is stored."""
    requeue_at: int | None = None
    """The Unix time at which the decision may change even if no object does."""


def not_ready(status: RankTableStatus, reason: Reason, message: str, **changes: object) -> RankTableStatus:
    phase = Phase.FINISHED if reason is Reason.FINISHED else Phase.WAITING if reason in _WAITS else Phase.BLOCKED
    conditions = (meta.condition(ranktable.READY, False, reason, message),)
    return status.model_copy(update={"phase": phase, "conditions": conditions, **changes})


def degraded(status: RankTableStatus, reason: Reason, message: str) -> RankTableStatus:
    """Replaces the Degraded condition, and leaves the phase as it is."""
    others = (condition for condition in status.conditions if condition.type != ranktable.DEGRADED)
    conditions = (*others, meta.condition(ranktable.DEGRADED, True, reason, message))
    return status.model_copy(update={"conditions": conditions})


def with_warning(status: RankTableStatus, reason: Reason, message: str) -> RankTableStatus:
    """Adds to the Degraded condition, which keeps its reason if it has one."""
    if (old := meta.find(status.conditions, ranktable.DEGRADED)) is None:
        return degraded(status, reason, message)
    return status if message in old.message else degraded(status, Reason(old.reason), f"{old.message} {message}")


def finished(status: RankTableStatus, message: str) -> RankTableStatus:
    """If the job was waiting, the message keeps what for, since that is often why it ended."""
    if status.phase is Phase.FINISHED:
        return status
    # Pods go missing whenever a job that has run ends, which explains nothing.
    is_noise = bool(status.pods) and status.has_reason(Reason.WAITING_FOR_PODS)
    if status.ready and not status.ready.holds and not is_noise:
        message += f" Until then its state was {status.ready_message}"
    return not_ready(status, Reason.FINISHED, message, plan=None)
