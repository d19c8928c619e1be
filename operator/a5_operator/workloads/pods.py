"""What we need to know of a pod, read once from its JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.workloads import (
    adapters,
    claims,
    commands,
    environment,
    failure,
    kueue,
    needs,
    podgroups,
    processes,
    retries,
    settings,
    shares,
)
from a5_operator.workloads.adapters import job, ray
from a5_operator.workloads.claims import Record
from a5_operator.workloads.failure import Failure
from a5_operator.workloads.info import Membership, Owner, PodMetadata, Ref, number
from a5_operator.workloads.kueue import PodInfo
from a5_operator.workloads.needs import Needs

STOCK_SCHEDULER = "default-scheduler"
RANK_ANNOTATIONS = (keys.POD_RANK, keys.FIRST_RANK, keys.RANK_COUNT)
FOLLOWER_ANNOTATIONS = (keys.RANK_COUNT, keys.POD_COUNT, keys.LEADER_ADDRESS, keys.LEADER_PORT, keys.LEADER_NPUS)
_DEFAULT_GRACE_SECONDS = 30
_STOPPED = {("PodReadyToStartContainers", "False"), ("DisruptionTarget", "True")}
_FINISHED = ("Succeeded", "Failed")
_TABLE_ANNOTATIONS = (keys.TABLE, keys.TABLE_UID, *RANK_ANNOTATIONS)


class Pin(NamedTuple):
    node: str
    since: int
    """Unix seconds."""


class Mark(NamedTuple):
    """The operator has decided to delete the pod. A leader that takes over finishes what this says."""

    whole_gang: bool
    """All other pods of its table are to go too."""

    def text(self, uid: str) -> str:
        return f"{'gang' if self.whole_gang else 'pod'}/{uid}"

    @classmethod
    def of(cls, pod: PodMetadata) -> "Mark | None":
        scope, _, uid = pod.annotations.get(keys.RESTARTING, "").partition("/")
        return cls(scope == "gang") if uid and uid == pod.uid else None


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    uid: str
    created: str
    owner: Owner | None
    member: Membership
    orphan_of: Ref | None
    """The gang that it was made for, if it has lost its controller. It must not start as a job of its own."""
    npus: int
    managed: bool
    needs: Needs
    labels: Mapping[str, str]
    settings: Json
    """The annotations and labels that are job settings, as they are written."""
    priority: int
    placed_by_another: bool
    """Another scheduler, or Kueue, chooses its node."""
    gated: bool
    other_gates: frozenset[str]
    node_affinity: Json
    pin: Pin | None
    rank_annotations: Mapping[str, str]
    rendezvous_port: int | None
    leader_address: str
    node: str | None
    phase: str
    container: str
    """The one with the NPUs."""
    failure: Failure | None
    deleting: bool
    """It is terminating, or has our mark and soon will be."""
    always_restarts: bool
    grace_seconds: int
    deadline: int | None
    """The Unix time at which the grace period of a terminating pod ends."""
    supervised: bool
    """Its command runs under a5-run."""
    disrupted: bool
    """Kubernetes has ended it, or is about to, through no fault of its own."""
    rejected: bool
    tracked: bool
    """Its Job has yet to count it."""
    unschedulable: str
    """What the scheduler says, while it cannot bind the pod."""
    mark: Mark | None = None
    preempts: bool = True
    """False under preemptionPolicy: Never, and for the pods of `a5ctl validate`, which have no PriorityClass."""
    interrupted: bool = False
    """Our webhook has stored its end as an interruption."""
    unready: bool = False
    """Kubelet says that it is not ready."""
    attempt: int | None = None
    """In a job that restarts in place, the attempt whose output is of interest. None stands for the latest."""
    claims: tuple[str, ...] = ()
    """The names of its PersistentVolumeClaims."""
    resource_claim: str | None = None
    """The name of the ResourceClaim that has its NPUs, once Kubernetes has made that from the template."""
    resource_claims: tuple[str, ...] = ()
    """The names of all its ResourceClaims, whichever driver they are for."""
    has_extended_claim: bool = False
    """The scheduler has made a claim for its huawei.com/npu, so the device plugin gives it nothing."""
    claim_record: Record | None = None
    """What that template asked for when the pod was admitted."""
    kueue: PodInfo | None = None
    process_warning: str | None = None
    active_seconds: int | None = None
    """Its own activeDeadlineSeconds."""
    master_port: int = 0
    ports: tuple[tuple[int, str], ...] = ()
    """Those that the Service forwards while it is pod rank 0."""
    msrun_lacks_address: bool = False
    follower_annotations: Mapping[str, str] = field(default_factory=dict)
    """What the operator has written on a pod without NPUs that asked for the gang's variables."""
    volcano: podgroups.Names = podgroups.Names()  # noqa: RUF009 - It is a tuple.
    started_at: int | None = None
    """The Unix time at which kubelet admitted it."""
    finished_at: int | None = None
    """The Unix time at which its last container ended, or else the pod was stopped, once it is finished."""
    shares: int = 0
    """How many shares of NPUs it keeps. They are not among `npus`."""
    init_npus: int = 0
    init_shares: int = 0
    """The most NPUs, and the most shares, that one of its init containers asks for."""
    manifest: bytes = b""
    """The pod itself in packed form, where it stands for its workload and the operator has kept it."""

    @property
    def index(self) -> int | None:
        return self.member.index

    @property
    def table_uid(self) -> str | None:
        return self.rank_annotations.get(keys.TABLE_UID)

    @property
    def belongs_to_job(self) -> bool:
        """Whether its controller is one of Kubernetes' own Jobs."""
        return self.owner is not None and self.owner.api_version == "batch/v1"

    @property
    def awaits_deletion(self) -> bool:
        return self.mark is not None and self.deadline is None

    @property
    def is_live(self) -> bool:
        return not self.deleting and not self.finished

    @property
    def finished(self) -> bool:
        return self.phase in _FINISHED


def with_made_by(body: Json) -> Json:
    """Notes the controller of a pod that is being created, in place of any that its annotation claims."""
    metadata = body["metadata"]
    annotations = (metadata.get("annotations") or {}) | {keys.MADE_BY: _maker(metadata)} | ray.first_stamp(metadata)
    return body | {"metadata": metadata | {"annotations": annotations}}


def _maker(metadata: Json) -> str:
    return f"{owner.kind}/{owner.name}" if (owner := Owner.of(metadata)) else ""


def _controller(metadata: Json) -> Owner | None:
    """A controller adopts any orphan with the right labels. Only one with its creator's name takes it into a gang."""
    made_by = (metadata.get("annotations") or {}).get(keys.MADE_BY)
    return Owner.of(metadata) if made_by is None or made_by == _maker(metadata) else None


def _former_gang(pod: PodMetadata) -> Ref | None:
    if pod.owner is not None or pod.text(keys.POD_GROUP):
        return None
    kind, _, name = pod.annotations.get(keys.MADE_BY, "").partition("/")
    return adapters.former_gang(pod, kind, name) if name else None


def metadata_of(metadata: Json) -> PodMetadata:
    labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
    return PodMetadata(metadata.get("name", ""), metadata.get("uid", ""), _controller(metadata), labels, annotations)


def _claims(spec: Json, pod: str) -> tuple[str, ...]:
    """A template has no name yet, and so neither have the claims of its ephemeral volumes."""
    volumes = spec.get("volumes") or ()
    named = [
        each["persistentVolumeClaim"].get("claimName", "") for each in volumes if each.get("persistentVolumeClaim")
    ]
    return (*named, *(f"{pod}-{each.get('name')}" for each in volumes if pod and each.get("ephemeral") is not None))


def _resource_claims(spec: Json, status: Json) -> tuple[str, ...]:
    entries = (*(spec.get("resourceClaims") or ()), *(status.get("resourceClaimStatuses") or ()), _extended(status))
    return tuple(name for each in entries if each and (name := each.get("resourceClaimName")))


def _extended(status: Json) -> Json | None:
    """Returns the status of the claim that the scheduler made for the pod's huawei.com/npu, if it made one."""
    claim = status.get("extendedResourceClaimStatus") or {}
    is_ours = any(each.get("resourceName") == keys.RESOURCE for each in claim.get("requestMappings") or ())
    return claim if is_ours else None


def _finished_at(status: Json) -> int | None:
    if status.get("phase") not in _FINISHED:
        return None
    containers = (*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ()))
    ends = [((each.get("state") or {}).get("terminated") or {}).get("finishedAt") for each in containers]
    if not (ends and all(ends)):
        # A container that never started has no time, however long it was held.
        conditions = status.get("conditions") or ()
        ends += [each.get("lastTransitionTime") for each in conditions if (each["type"], each["status"]) in _STOPPED]
    return max((0, *map(meta.unix_time, ends))) or None


def parse(body: Json) -> Pod:
    metadata, spec, status = body["metadata"], claims.as_recorded(body)["spec"], body.get("status") or {}
    own, use = metadata_of(metadata), claims.use_of(spec)
    labels, annotations = own.labels, own.annotations
    refusals = [
        condition.get("message", "")
        for condition in status.get("conditions") or ()
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable"
    ]
    gates = frozenset(gate.get("name", "") for gate in spec.get("schedulingGates") or ())
    pinned_to = annotations.get(keys.PINNED_TO)
    scheduler = spec.get("schedulerName") or STOCK_SCHEDULER
    container = next((found.get("name", "") for found in spec.get("containers") or () if needs.npus_of(found)), "")
    mark, queued = Mark.of(own), kueue.of_pod(own, spec, gates)
    return Pod(
        namespace=metadata.get("namespace", ""),
        name=own.name,
        uid=own.uid,
        created=metadata.get("creationTimestamp") or "",
        owner=own.owner,
        member=adapters.membership(own),
        orphan_of=_former_gang(own),
        npus=needs.lasting_npus(spec),
        managed=labels.get(keys.MANAGED) == "true",
        needs=needs.of(spec, metadata.get("namespace", ""), pinned_to, labels),
        labels=labels,
        settings=settings.written(metadata),
        priority=spec.get("priority") or 0,
        placed_by_another=scheduler != STOCK_SCHEDULER or kueue.leaves_placing_to_another(annotations, queued),
        gated=keys.GATE in gates,
        other_gates=gates - {keys.GATE},
        node_affinity=(spec.get("affinity") or {}).get("nodeAffinity") or {},
        pin=Pin(pinned_to, number(annotations.get(keys.PINNED_AT, "")) or 0) if pinned_to else None,
        rank_annotations={key: annotations[key] for key in _TABLE_ANNOTATIONS if key in annotations},
        rendezvous_port=environment.rendezvous_port(spec),
        leader_address=annotations.get(keys.LEADER_ADDRESS, ""),
        node=spec.get("nodeName") or None,
        phase=status.get("phase", "Pending"),
        container=container,
        failure=failure.latest(status, container),
        deleting=bool(metadata.get("deletionTimestamp") or mark),
        always_restarts=spec.get("restartPolicy", "Always") == "Always",
        grace_seconds=spec.get("terminationGracePeriodSeconds", _DEFAULT_GRACE_SECONDS),
        deadline=meta.unix_time(metadata["deletionTimestamp"]) if metadata.get("deletionTimestamp") else None,
        supervised=commands.is_supervised(spec),
        disrupted=retries.is_disrupted(status) and mark is None,
        rejected=retries.is_rejected(status),
        resource_claims=_resource_claims(spec, status),
        has_extended_claim=_extended(status) is not None,
        tracked=job.TRACKING_FINALIZER in (metadata.get("finalizers") or ()),
        unschedulable="".join(refusals),
        mark=mark,
        active_seconds=spec.get("activeDeadlineSeconds"),
        preempts=spec.get("preemptionPolicy") != "Never" and keys.VALIDATION not in labels,
        claims=_claims(spec, own.name),
        resource_claim=claims.generated_name(status, use) if use else None,
        claim_record=claims.record_of(body),
        kueue=queued,
        process_warning=processes.warning(spec, labels),
        master_port=environment.master_port(spec),
        ports=environment.served_ports(spec),
        msrun_lacks_address=environment.runs_msrun_without_own_ip(spec),
        follower_annotations={
            key: annotations[key] for key in FOLLOWER_ANNOTATIONS if not container and key in annotations
        },
        volcano=podgroups.names(metadata),
        started_at=meta.unix_time(status["startTime"]) if status.get("startTime") else None,
        finished_at=_finished_at(status),
        shares=shares.lasting(spec),
        init_npus=max(map(needs.npus_of, spec.get("initContainers") or ()), default=0),
        init_shares=max(map(shares.of_container, spec.get("initContainers") or ()), default=0),
        interrupted=retries.is_interrupted(status),
        unready=any(each["type"] == "Ready" and each["status"] == "False" for each in status.get("conditions") or ()),
    )
