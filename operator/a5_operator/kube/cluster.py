"""Everything that a plan depends on, read once from a live cluster."""

from a5_operator.kube import kinds
from a5_operator.kube.client import Client, Query
from a5_operator.placement import nodes, occupancy
from a5_operator.workloads import pods


async def read(client: Client) -> occupancy.Cluster:
    bound = client.pages(Query(kinds.POD, fields="spec.nodeName!="))
    return occupancy.cluster(
        map(nodes.parse_node, await client.items(Query(kinds.NODE))),
        map(nodes.parse_npu_node, await client.items(Query(kinds.NPU_NODE))),
        [pods.parse(body) async for page in bound for body in page["items"]],
        [occupancy.parse_table(body) for body in await client.items(Query(kinds.RANK_TABLE))],
    )
