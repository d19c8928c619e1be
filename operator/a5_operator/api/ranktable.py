"""RankTable and RankTableChunk: a job's table and the state of its gang."""

import base64
import dataclasses
import functools
from enum import StrEnum
from typing import Any

from pydantic import Field, model_validator

from a5_operator.api import meta
from a5_operator.api.meta import Condition, Digest, Metadata, Model, Name, Uid
from a5_operator.api.needs import PodNeeds
from a5_operator.api.preemption import Preempted, Preempting
from a5_operator.api.quota import QuotaDemand
from a5_operator.api.restarts import (
    MAX_INTERRUPTIONS,
    MAX_STUCK_PODS,
    Activity,
    Attempt,
    Interruption,
    NPUSeconds,
    StuckPod,
)
from a5_operator.api.settings import CHECKPOINT_SECONDS, MAX_RESTARTS, Placement, Restart, ScaleOut, Settings
from a5_operator.errors import counted
from a5_operator.fabric.ids import MAX_RANKS, PhysicalId
from a5_operator.fabric.levels import Network

READY = "Ready"
DEGRADED = "Degraded"

MAX_PODS = 8192
"""The list of pods must fit in one object."""
MAX_POD_SETS = 64
MAX_FAULTS = 32
MAX_TABLE_BYTES = 2**30
CHUNK_BYTES = 512 * 1024
_MAX_RANK_BYTES = MAX_TABLE_BYTES // MAX_RANKS
_MAX_CHUNK_TEXT = 699052


class Phase(StrEnum):
    WAITING = "Waiting"
    BLOCKED = "Blocked"
    READY = "Ready"
    FINISHED = "Finished"


class Workload(Model):
    """The workload that owns the table."""

    api_version: str = "batch/v1"
    """Its group and version."""
    kind: str
    """Such as Job or StatefulSet."""
    name: Name
    """In the RankTable's namespace."""
    part: str | None = None
    """Which replica or group, for a workload that has several gangs."""
    parent: str | None = None
    """The kind and name of the RayJob or RayService that has made the workload, such as RayJob/train."""


class PodSetSpec(Model):
    """Pods of one role that need the same of a node."""

    name: str
    """The role, or main for a workload that has none."""
    count: int = Field(ge=0)
    """How many pods."""
    needs: PodNeeds
    super_pod_block: int | None = None
    """The role's own block size, where the roles differ in theirs."""
    rack_block: int | None = None
    """The same for racks."""


class RankTableSpec(Model):
    """What the workload asks for. The operator copies it here; change the workload instead."""

    workload: Workload
    pods: int = Field(ge=0)
    """The size of the gang."""
    pod_sets: tuple[PodSetSpec, ...] = Field((), max_length=MAX_POD_SETS)
    """The gang's pods. Their needs are those of the admitted pods, or of the template until a role has a pod."""
    members: tuple[Workload, ...] | None = Field(None, max_length=MAX_POD_SETS)
    """The Deployments and StatefulSets whose replicas make up a group of pods."""
    submitted: str | None = None
    """When the workload, or a group's first pod, was created. Among equal priorities, the oldest job goes first."""
    priority: int | None = None
    """The highest priority among the gang's pods. Absent if that is 0."""
    quota: QuotaDemand | None = None
    """Absent unless the namespace has a ResourceQuota, and the workload wants pods."""
    scale_out: ScaleOut = ScaleOut.AUTO
    """The scale-out level to add. auto takes the first that links every pair."""
    placement: Placement = Placement.REQUIRED
    """Whether the job waits for its blocks, may give them up, or is not planned."""
    super_pod_block: int | None = None
    """So many NPUs with consecutive ranks share a super pod."""
    rack_block: int | None = None
    """So many NPUs with consecutive ranks share a rack."""
    one_memory_domain: bool = False
    """The job stays in one UB memory domain."""
    rank_table: bool = True
    """False for placement alone."""
    table_variable: bool = True
    """False if the table is delivered without the variable RANK_TABLE_FILE."""
    preflight: bool = False
    """An all-reduce must pass before the command starts."""
    hccl_logs: bool = False
    """HCCL writes its log to the container's output."""
    retry_user_errors: bool = False
    """Retries go on after an error that would only repeat."""
    repair: bool = False
    """The job consents to being evicted from faulty hardware, and to a restart of all pods when it loses a rank."""
    restart: Restart = Restart.RECREATE
    """Whether a restart makes all pods again, or restarts the command in the healthy ones."""
    max_restarts: int = MAX_RESTARTS
    """How often a crash or a hang leads to a restart in place."""
    hang_seconds: int | None = None
    """The gang hangs when no rank has made progress for this long."""
    checkpoint_signal: str | None = None
    """The signal that the workers get before a planned move."""
    checkpoint_seconds: int = CHECKPOINT_SECONDS
    """How long they then have to save."""

    @property
    def settings(self) -> Settings:
        return Settings(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)})

    def json_object(self) -> meta.Json:
        """Every agent of the job reads the RankTable, so the needs that a pod does not have are left out."""
        sets = [each.model_dump(mode="json", by_alias=True, exclude_defaults=True) for each in self.pod_sets]
        return super().json_object() | {"podSets": sets}


class PlanState(StrEnum):
    ACTIVE = "Active"
    ABANDONED = "Abandoned"
    REPAIRING = "Repairing"
    LAPSED = "Lapsed"

    @property
    def is_repair(self) -> bool:
        return self in (PlanState.REPAIRING, PlanState.LAPSED)


class PlannedPods(Model):
    """Consecutive pod ranks for which a plan reserves the same."""

    count: int = Field(ge=0, le=MAX_PODS)
    """How many pods."""
    needs: PodNeeds
    labels: dict[str, str] = Field(default_factory=dict)
    """The labels of the first of them, for other jobs' affinity and spread."""


class StoredPlan(Model):
    """The node of each pod. Unless the plan has lapsed, no other job is planned onto what it reserves."""

    state: PlanState = PlanState.ACTIVE
    """Active: pods are pinned to these nodes. Abandoned: they are being removed, and the job is then planned afresh.
    Repairing: the same, but the next plan keeps as many of these nodes as it can. Lapsed: the repair has waited so
    long for a node that other jobs may have these."""
    nodes: tuple[Name, ...] = Field(max_length=MAX_PODS)
    """By pod rank. Empty for a rank that will need no new pod, since the job has begun to finish."""
    racks: int | None = None
    """How many racks it uses."""
    super_pods: int | None = None
    """How many super pods it uses."""
    summary: str
    """The plan in words."""
    revision: str | None = None
    """The revision of the pods that it is for, where the workload has revisions."""
    abandoned: bool = False
    """True in every state but Active."""
    repair: bool = False
    """True in the states Repairing and Lapsed."""
    refused_at: int | None = None
    """The Unix time at which the repair first found no node."""
    lapsed: bool = False
    """True in the state Lapsed."""
    deserted_at: int | None = None
    """The Unix time since which none of the job's pods has been on its nodes, while some are missing."""
    planned_at: int | None = None
    """The Unix time at which the job got its nodes. Reservations behind the job count from then."""
    ends_at: int | None = None
    """The Unix time by which activeDeadlineSeconds will have ended the pods, with their grace period."""
    endless: bool | None = None
    """True if the pods are servers, behind which no nodes are reserved."""
    priority: int
    """The pods' priority."""
    submitted: str
    """When the workload was created. With the priority, this is its place in the queue."""
    npus_per_pod: int = Field(ge=0)
    """The NPUs that it reserves for each pod."""
    resources: dict[str, int] = Field(default_factory=dict)
    """Each pod's other requests, with cpu in millicores."""
    host_ports: tuple[str, ...] = ()
    """Each pod's host ports, written port/protocol."""
    labels: dict[str, str] = Field(default_factory=dict)
    """The labels of one pod, for other jobs' affinity and spread."""
    pod_sets: tuple[PlannedPods, ...] | None = Field(None, max_length=MAX_POD_SETS)
    """What it reserves in rank order, where the four fields above do not say all. Those then cover the largest pod."""

    @model_validator(mode="before")
    @classmethod
    def _derive_state(cls, data: Any) -> Any:
        """Earlier releases stored only the three flags."""
        if not isinstance(data, dict) or "state" in data or not data.get("abandoned"):
            return data
        state = PlanState.REPAIRING if data.get("repair") else PlanState.ABANDONED
        return data | {"state": PlanState.LAPSED if data.get("lapsed") else state}

    def in_state(self, state: PlanState) -> "StoredPlan":
        flags = {"abandoned": state is not PlanState.ACTIVE, "repair": state.is_repair}
        return self.model_copy(update=flags | {"state": state, "lapsed": state is PlanState.LAPSED})


class PodAllocation(Model):
    """One pod of the table. Its position in the list is its pod rank."""

    uid: Uid
    """The pod's UID."""
    node: Name
    """The node's name."""
    npus: str = Field(pattern=r"^[0-9]{1,2}(,[0-9]{1,2})*$")
    """Physical ids, ascending and joined by commas."""

    @classmethod
    def of(cls, uid: str, node: str, npus: tuple[PhysicalId, ...]) -> "PodAllocation":
        return cls(uid=uid, node=node, npus=",".join(map(str, sorted(npus))))

    @property
    def physical_ids(self) -> tuple[PhysicalId, ...]:
        return _physical_ids(self.npus)


@functools.lru_cache(maxsize=1024)
def _physical_ids(text: str) -> tuple[PhysicalId, ...]:
    return tuple(PhysicalId(int(number)) for number in text.split(","))


class AddressSummary(Model):
    """A table's addresses on one network, and nothing else of it."""

    count: int
    """How many there are."""
    digest: str
    """The digest of the addresses, in rank order."""


class JobFault(Model):
    """A fault of one of the job's NPUs, or of a whole node."""

    pod: Name
    """The name of the pod on it."""
    pod_rank: int
    """That pod's place in the gang."""
    rank: int | None = None
    """The NPU's rank id."""
    node: Name
    """The node's name."""
    npu: int | None = None
    """The physical id."""
    code: str
    """As on the NPUNode, or a word for the node's state."""
    message: str = ""
    """The fault in words."""
    disrupts: bool
    """The job does not survive it."""
    since: int
    """Unix seconds."""

    def __str__(self) -> str:
        who = f"Pod {self.pod}" if self.rank is None else f"Rank {self.rank}, in pod {self.pod},"
        where = f"node {self.node}" if self.npu is None else f"node {self.node}, npu-{self.npu}"
        return f"{who} has fault {self.code} on {where}{self.message and ': '}{self.message.rstrip('.')}."


class Place(Model):
    """An NPU. A field is absent where the logs do not tell."""

    pod: Name | None = None
    """The pod's name."""
    node: Name | None = None
    """The node's name."""
    rack: int | None = None
    """The rack's id."""
    npu: int | None = None
    """The physical id."""
    rank: int | None = None
    """The rank id."""


class Diagnosis(Place):
    """The first cause of the job's latest failure. It rests on text that the job wrote."""

    code: str | None = Field(None, max_length=64)
    """CANN's error code."""
    category: str = Field(alias="class", max_length=16)
    """user, transient, network, hardware, unknown, or none when there is no CANN error."""
    remote_rank: int | None = None
    """The other end's rank in that communicator, as printed."""
    peer_device: str | None = Field(None, max_length=meta.MAX_MESSAGE)
    """The other end's layer 0 net_instance_id/local_id, as printed."""
    peer: Place | None = None
    """The other end."""
    advice: str = Field(max_length=meta.MAX_MESSAGE)
    """What to do."""
    message: str = Field(max_length=meta.MAX_MESSAGE)
    """All of it in words."""
    generation: int
    """The generation of the table that the pods had."""
    restarts: int = 0
    """The restarts of the container that had restarted most."""
    failed_at: int
    """The Unix time of the last failure that it covers."""
    repeats: int = 1
    """How many attempts in a row ended with this code."""
    final: bool = False
    """True if a retry would fail in the same way, so that none is spent."""


class Summary(Model):
    """What `kubectl get` shows."""

    phase: str = Field(max_length=16)
    """The phase, or Degraded if it is Ready but the job has a fault that it does not survive, or lacks a supervisor."""
    reason: str | None = Field(None, max_length=64)
    """The reason of the Ready condition, or in that case of the Degraded one."""
    failure: str | None = Field(None, max_length=16)
    """hardware for such a fault, hang after a hang, or else the class of the diagnosis. crash if it has none."""


class RankTableStatus(Model):
    """Generation and the fields after it describe the table that was last published."""

    phase: Phase = Phase.WAITING
    """Containers start only while it is Ready. Blocked needs someone to act."""
    reason: str | None = Field(None, max_length=64)
    """The reason of the Ready condition."""
    summary: Summary | None = None
    conditions: tuple[Condition, ...] = ()
    plan: StoredPlan | None = None
    replans: int = 0
    """How often a plan had to be given up."""
    bind_timeouts: int = 0
    """How many plans in a row ended because a pod did not bind."""
    paused_until: int | None = None
    """After several such plans, the Unix time before which there is no next one."""
    avoided: dict[str, int] = Field(default_factory=dict)
    """Nodes on which a pod did not bind in time, and the Unix time until which plans leave them out."""
    exceeds_cluster: bool | None = None
    """True while the job waits for nodes, and would not fit even on the idle cluster."""
    no_nodes_since: int | None = None
    """The Unix time since which a job that had started has found no nodes to go on with."""
    faults: tuple[JobFault, ...] = Field((), max_length=MAX_FAULTS)
    """The faults of the job's hardware now, or those that it is being repaired for."""
    repairs: int = 0
    """How often its pods were restarted to leave a faulty or drained node."""
    preemptions: int = 0
    """How often it gave up its nodes to a job of higher priority."""
    preempted: Preempted | None = None
    preempting: Preempting | None = None
    stuck_pods: tuple[StuckPod, ...] = Field((), max_length=MAX_STUCK_PODS)
    diagnosis: Diagnosis | None = None
    failed_at: int | None = None
    """The Unix time of the last failure of a container that the operator has acted on."""
    attempt: Attempt | None = None
    interruptions: tuple[Interruption, ...] = Field((), max_length=MAX_INTERRUPTIONS)
    """The last few, oldest first."""
    npu_seconds: NPUSeconds | None = None
    generation: int = 0
    """Rises whenever the pods or the bytes change. 0 until the first table."""
    pods: tuple[PodAllocation, ...] = Field((), max_length=MAX_PODS)
    ranks: int | None = None
    """How many NPUs the table lists."""
    networks: tuple[Network, ...] = ()
    """The levels that the table has."""
    scale_out: Network | None = None
    """The scale-out level that was chosen, if any."""
    digest: Digest | None = None
    """The digest of the table's bytes."""
    size: int = Field(0, ge=0, le=MAX_TABLE_BYTES)
    """The table's length in bytes."""
    chunks: tuple[Name, ...] = Field((), max_length=256)
    """The RankTableChunks that, joined in this order, are the table packed with zstd."""
    addresses: dict[str, AddressSummary] = Field(default_factory=dict)
    """By network. A running job restarts if a digest changes while its count stays."""

    @property
    def overstatement(self) -> str | None:
        """Why this cannot describe a table, so that its chunks are not worth fetching."""
        ranks = sum(pod.npus.count(",") + 1 for pod in self.pods)
        if self.size > ranks * _MAX_RANK_BYTES:
            return f"status.size is {self.size:,} bytes, and {counted(ranks, 'rank')} may have 16 KiB each"
        # zstd adds a few bytes to what it cannot pack.
        if len(self.chunks) > self.size // CHUNK_BYTES + 2:
            return f"status.chunks lists {len(self.chunks)} chunks for {self.size:,} bytes"
        return "status.chunks lists a chunk twice" if len(set(self.chunks)) < len(self.chunks) else None

    @property
    def ready(self) -> Condition | None:
        return meta.find(self.conditions, READY)

    @property
    def waiting_since(self) -> int | None:
        """The Unix time at which the job was submitted, resumed or interrupted, unless it has started since."""
        spent = self.npu_seconds
        return spent.since if spent and spent.activity in (Activity.QUEUED, Activity.RECOVERING) else None

    @property
    def pod_uids(self) -> set[str]:
        return {allocation.uid for allocation in self.pods}

    def has_reason(self, *reasons: str) -> bool:
        """Reads the Ready condition, because earlier releases did not store `reason`."""
        return self.ready is not None and self.ready.reason in reasons

    @property
    def ready_message(self) -> str:
        return f"{self.ready.reason}: {self.ready.message}" if self.ready else "the operator has not looked at it yet"


class RankTable(Model):
    """The HCCL rank table of one gang, and how far that gang has come."""

    metadata: Metadata
    spec: RankTableSpec
    status: RankTableStatus = RankTableStatus()


class RankTableChunkSpec(Model):
    """Cannot be changed."""

    data: str = Field(
        max_length=_MAX_CHUNK_TEXT,
        json_schema_extra={
            "x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "a chunk cannot be changed"}]
        },
    )
    """At most 512 KiB of the packed table, in base64."""

    @property
    def packed(self) -> bytes:
        return base64.b64decode(self.data)


class RankTableChunk(Model):
    """A part of a RankTable's packed bytes. Read the whole with a5ctl ranktable get."""

    metadata: Metadata
    spec: RankTableChunkSpec
