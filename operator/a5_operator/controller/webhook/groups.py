"""Finds the gang of a new pod that names a Volcano PodGroup, and gives a group's pod its workload's settings."""

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.controller.workloads import Workloads
from a5_operator.kube import kinds
from a5_operator.kube.client import Client
from a5_operator.kube.kinds import Kind
from a5_operator.workloads import adapters, admission, mindcluster, podgroups, pods, settings
from a5_operator.workloads.podgroups import Sharing


async def sharing(client: Client, pod: Json, workload: Json | None) -> Sharing:
    name, kind = podgroups.names(pod["metadata"]).group, podgroups.POD_GROUP
    if not name or pod["spec"].get("schedulerName") != mindcluster.VOLCANO:
        return Sharing.REPLICAS
    namespace = pod["metadata"].get("namespace", "")
    minimum = podgroups.min_member(await client.get(Kind(kind.api_version, kind.plural), name, namespace))
    if minimum in (0, 1):
        return Sharing.NONE
    if workload is None or not (size := admission.size_if_it_could_share(pod, workload)) or (minimum or 0) <= size:
        return Sharing.REPLICAS
    # One that has begun as a gang of its own stays one.
    table = await client.get(kinds.RANK_TABLE, adapters.table_name(pods.parse(pod).member.ref), namespace)
    owners = table["metadata"].get("ownerReferences") or () if table else ()
    return Sharing.GANGS if all(owner["uid"] != workload["metadata"]["uid"] for owner in owners) else Sharing.REPLICAS


async def with_workloads_settings(workloads: Workloads, pod: Json) -> Json:
    """For a pod that names a group. `admission.admit` does this for the others."""
    metadata = pod["metadata"]
    own = pods.metadata_of(metadata)
    if not own.owner or not own.text(keys.POD_GROUP):
        return pod
    ungrouped = podgroups.with_settings(metadata, {}, {keys.POD_GROUP: ""})
    ungrouped["labels"][keys.POD_GROUP] = ""
    if (workload := await workloads.of_new_pod(pod | {"metadata": ungrouped})) is None:
        return pod
    return pod | {"metadata": podgroups.with_settings(metadata, settings.written(workload["metadata"]))}
