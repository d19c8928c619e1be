"""Puts a new pod that names a Volcano PodGroup into the right gang, and gives a group's pod its workload's service."""

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.controller.workloads import Workloads
from a5_operator.kube import kinds
from a5_operator.kube.client import Client
from a5_operator.kube.kinds import Kind
from a5_operator.workloads import adapters, admission, podgroups, pods

_SERVICE_LABELS = (keys.SERVICE, keys.MINDCLUSTER_SERVICE)


async def shares_pod_group(client: Client, pod: Json, workload: Json | None) -> bool:
    """Whether a workload that is a gang by itself is only a part of its PodGroup."""
    if workload is None or not (size := admission.size_if_it_could_share(pod, workload)):
        return False
    namespace, kind = workload["metadata"]["namespace"], podgroups.POD_GROUP
    pod_group = await client.get(Kind(kind.api_version, kind.plural), podgroups.names(pod["metadata"]).group, namespace)
    if (podgroups.min_member(pod_group) or 0) <= size:
        return False
    # One that has begun as a gang of its own stays one.
    table = await client.get(kinds.RANK_TABLE, adapters.table_name(pods.parse(pod).member.ref), namespace)
    owners = table["metadata"].get("ownerReferences") or () if table else ()
    return all(owner["uid"] != workload["metadata"]["uid"] for owner in owners)


async def with_service(workloads: Workloads, pod: Json) -> Json:
    """Other pods get the label with the rest of their workload's settings."""
    metadata = pod["metadata"]
    own = pods.metadata_of(metadata)
    if not own.owner or not own.text(keys.POD_GROUP) or any(map(own.labels.get, _SERVICE_LABELS)):
        return pod
    ungrouped = podgroups.with_settings(metadata, {}, {keys.POD_GROUP: ""})
    ungrouped["labels"][keys.POD_GROUP] = ""
    workload = await workloads.of_new_pod(pod | {"metadata": ungrouped})
    above = (workload["metadata"].get("labels") or {}) if workload else {}
    inherited = {key: above[key] for key in _SERVICE_LABELS if above.get(key)}
    return pod | {"metadata": podgroups.with_settings(metadata, {"labels": inherited})} if inherited else pod
