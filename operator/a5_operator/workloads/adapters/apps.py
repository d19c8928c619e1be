"""StatefulSets and Deployments. Each replica is a job of its own, unless the user says that they are a gang."""

from typing import Annotated

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.workloads.info import Adapter, Membership, OwnerKind, PodMetadata, PodSet, Ref, WorkloadInfo, number
from a5_operator.workloads.manifest import Count, Metadata, Part, Pod, one_of

NEXT_REPLICA = "next"
"""A Deployment's replicas have random names, so under a ResourceQuota this part waits for those that it lacks."""
_POD_INDEX = "apps.kubernetes.io/pod-index"
REPLICA_SET = OwnerKind("apps/v1", "ReplicaSet", "replicasets")


class _Ordinals(Part):
    start: Count = 0


class _Spec(Part):
    template: Pod
    replicas: Count = 1
    ordinals: _Ordinals = _Ordinals()
    pod_management_policy: Annotated[str, one_of("OrderedReady", "Parallel")] = "OrderedReady"


class _Status(Part):
    replicas: Count = 0


class _Workload(Part):
    metadata: Metadata = Metadata()
    spec: _Spec
    status: _Status = _Status()

    def is_gang(self, part: str | None) -> bool:
        if part is not None:
            return not part
        own = self.spec.template.metadata
        annotations = (self.metadata.annotations or {}) | (own.annotations or {})
        return _in_gang(PodMetadata("", "", None, own.labels or {}, annotations))


def _in_gang(pod: PodMetadata) -> bool:
    """The webhook copies the workload's count to its pods."""
    count = pod.annotations.get(keys.PODS, "").strip()
    return number(count) != 1 if count else keys.MINDCLUSTER_GANG in pod.labels


def _claim_for_stateful_set(pod: PodMetadata) -> Membership | None:
    if (owner := pod.owner_of_kind("apps", "StatefulSet")) is None:
        return None
    ref, index = Ref("apps/v1", "StatefulSet", owner.name), pod.number(_POD_INDEX)
    revision = pod.text("controller-revision-hash")
    if index is not None and not _in_gang(pod):
        return Membership(ref._replace(part=str(index)), revision=revision)
    return Membership(ref, index=index, revision=revision)


def _stateful_set(body: Json, part: str | None) -> WorkloadInfo:
    workload = documents.validate(_Workload, body)
    spec, template = workload.spec, workload.spec.template.json_object()
    if not workload.is_gang(part):
        lasting = 0 <= (number(part or "") or 0) - spec.ordinals.start < spec.replicas
        return WorkloadInfo((PodSet("", 1, template),), lasting=lasting, gangs=spec.replicas)
    problem = None
    if spec.pod_management_policy != "Parallel" and spec.replicas > 1:
        problem = (
            "spec.podManagementPolicy is OrderedReady, so the second pod waits for the first, which waits for its "
            "gang. Create the StatefulSet with podManagementPolicy: Parallel."
        )
    # Under RollingUpdate with no partition, Kubernetes may make a deleted pod again with its old revision.
    advice = (
        "Delete the old pods. If they come back unchanged, set spec.updateStrategy.type: OnDelete first. "
        "With that, a gang also runs on until you delete its pods."
    )
    role = PodSet("", spec.replicas, template, _POD_INDEX, spec.ordinals.start)
    return WorkloadInfo((role,), problem=problem, rollout_advice=advice)


def _claim_for_deployment(pod: PodMetadata) -> Membership | None:
    owner, revision = pod.owner_of_kind("apps", "ReplicaSet"), pod.text("pod-template-hash")
    if owner is None or not revision or not owner.name.endswith(f"-{revision}"):
        return None
    ref = Ref("apps/v1", "Deployment", owner.name.removesuffix(f"-{revision}"))
    if _in_gang(pod):
        return Membership(ref, revision=revision)
    # A ReplicaSet's pods differ in the last five characters of their names.
    return Membership(ref._replace(part=f"{revision}-{pod.name[-5:]}"))


def _deployment(body: Json, part: str | None) -> WorkloadInfo:
    workload = documents.validate(_Workload, body)
    template = workload.spec.template.json_object()
    if not workload.is_gang(part):
        lasting = part == NEXT_REPLICA and workload.status.replicas < workload.spec.replicas
        return WorkloadInfo((PodSet("", 1, template),), lasting=lasting, gangs=workload.spec.replicas)
    advice = "Set spec.strategy to {type: Recreate}, or undo the rollout."
    return WorkloadInfo((PodSet("", workload.spec.replicas, template),), rollout_advice=advice)


STATEFUL_SET = Adapter("apps", "StatefulSet", "statefulsets", "statefulset", _claim_for_stateful_set, _stateful_set)
DEPLOYMENT = Adapter(
    "apps", "Deployment", "deployments", "deployment", _claim_for_deployment, _deployment, (REPLICA_SET,)
)
