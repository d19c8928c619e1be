"""Everything that a plan depends on, read once from a live cluster."""

from a5_operator.kube import kinds
from a5_operator.kube.client import Client, Query
from a5_operator.placement import nodes, occupancy
from a5_operator.placement.hosts import Host
from a5_operator.workloads import pods


async def read_hosts(client: Client) -> list[Host]:
    views = map(nodes.parse_npu_node, await client.items(Query(kinds.NPU_NODE)))
    tables = map(occupancy.parse_table, await client.items(Query(kinds.RANK_TABLE)))
    bound = client.pages(Query(kinds.POD, fields="spec.nodeName!="))
    return occupancy.survey(
        map(nodes.parse_node, await client.items(Query(kinds.NODE))),
        {view.fabric.name: view for view in views},
        [pods.parse(body) async for page in bound for body in page["items"]],
        [table.promise for table in tables if table.promise],
    )
