"""One small adapter for each kind of workload."""

import hashlib
import re

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.workloads.adapters import apps, group, job, jobset, kubeflow, leaderworkerset, ray, volcano
from a5_operator.workloads.info import Adapter, Membership, Owner, PodMetadata, Ref, Shield, group_of

# A kind that makes Jobs or StatefulSets comes before those.
ALL = (
    jobset.JOB_SET,
    leaderworkerset.LEADER_WORKER_SET,
    kubeflow.MPI_JOB,
    kubeflow.PYTORCH_JOB,
    kubeflow.ASCEND_JOB,
    ray.RAY_CLUSTER,
    ray.RAY_JOB,
    ray.RAY_SERVICE,
    volcano.JOB,
    job.JOB,
    apps.STATEFUL_SET,
    apps.DEPLOYMENT,
    group.POD_GROUP,
    group.POD,
)
_BY_KIND = {(adapter.group, adapter.kind): adapter for adapter in ALL}
_OBJECT_NAME = re.compile(r"(?!.{181})[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


def membership(pod: PodMetadata) -> Membership:
    candidates = (group.POD_GROUP,) if pod.text(keys.POD_GROUP) else ALL
    return next(filter(None, (adapter.claim(pod) for adapter in candidates)))


def former_gang(pod: PodMetadata, kind: str, name: str) -> Ref | None:
    """The gang of a pod that has lost its controller, which had this kind and name. None if the pod ran alone."""
    for adapter in ALL:
        if adapter.group and (not adapter.pod_label or pod.text(adapter.pod_label)):
            versions = {owner.kind: owner.api_version for owner in adapter.owners}
            controller = Owner(versions.get(kind, f"{adapter.group}/v1"), kind, name, "")
            if member := adapter.claim(pod._replace(owner=controller)):
                # A replica of a Deployment or a StatefulSet is a part with no roles.
                return member.ref if member.role or not member.ref.part else None
    return None


def of(ref: Ref) -> Adapter | None:
    return _BY_KIND.get((group_of(ref.api_version), ref.kind))


def shield_of(controller: Owner | None) -> Shield:
    """It goes by the pod's controller, since a group may have pods of several workloads."""
    adapter = controller and _BY_KIND.get((group_of(controller.api_version), controller.kind))
    return adapter.shield if adapter else Shield()


def of_manifest(item: Json) -> Adapter | None:
    """A file may lack an apiVersion, or have the kind in another case. A Job is then a batch Job."""
    alike = [adapter for adapter in reversed(ALL) if adapter.kind.casefold() == documents.kind_of(item)]
    written = group_of(str(item.get("apiVersion", "")).strip().casefold())
    return next((adapter for adapter in alike if written in ("", adapter.group)), None)


def table_name(ref: Ref) -> str:
    """A Job's table has the Job's name. Any other has a dot and its kind, so no two workloads can share one."""
    adapter, name = _BY_KIND[group_of(ref.api_version), ref.kind], ref.name
    if adapter is job.JOB and "." not in name:
        return name
    if not _OBJECT_NAME.fullmatch(name):
        words = re.findall("[a-z0-9]+", name[:100].lower())
        name = "-".join([*words, hashlib.sha256(name.encode()).hexdigest()[:8]])
    return f"{name}.{adapter.noun}" + (f"-{ref.part}" if ref.part else "")
