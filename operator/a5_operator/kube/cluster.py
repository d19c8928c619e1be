"""Everything that a plan depends on, read once from a live cluster."""

from a5_operator.api.meta import Json
from a5_operator.api.npunode import Interface
from a5_operator.kube import kinds
from a5_operator.kube.client import Client, Query, ignoring
from a5_operator.placement import cluster, nodes, occupancy, resource_claims
from a5_operator.workloads import pods

_OTHERS = {
    "Namespace": kinds.NAMESPACE,
    "PersistentVolumeClaim": kinds.CLAIM,
    "PersistentVolume": kinds.VOLUME,
    "StorageClass": kinds.STORAGE_CLASS,
    "ResourceQuota": kinds.RESOURCE_QUOTA,
}


async def read(client: Client) -> cluster.Cluster:
    bound = client.pages(Query(kinds.POD, fields="spec.nodeName!="))
    faults: list[Json] = []
    with ignoring(403, 404):  # An older install lacks them, and so may the rights that were given for it.
        faults = await client.items(Query(kinds.NETWORK_FAULT))
    others: list[Json] = []
    for name, kind in _OTHERS.items():
        with ignoring(403):  # The rights that were given for an older release lack these.
            others += [item | {"kind": name} for item in await client.items(Query(kind))]
    npu_nodes = list(map(nodes.parse_npu_node, await client.items(Query(kinds.NPU_NODE))))
    claims: list[Json] = []
    if any(each.hardware.interface is Interface.DRA for each in npu_nodes):
        with ignoring(403):  # The NPUNodes still list the claims that kubelet has seen.
            claims = await client.items(Query(kinds.RESOURCE_CLAIM))
    return cluster.of(
        map(nodes.parse_node, await client.items(Query(kinds.NODE))),
        npu_nodes,
        [pods.parse(body) async for page in bound for body in page["items"]],
        [occupancy.parse_table(body) for body in await client.items(Query(kinds.RANK_TABLE))],
        map(nodes.parse_network_fault, faults),
        map(resource_claims.parse, claims),
    ).with_objects(others)
