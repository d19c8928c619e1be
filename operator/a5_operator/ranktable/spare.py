"""The spare NPU of a 64+1 rack takes over the direct links of the NPU that it replaces (RT-116)."""

from collections.abc import Iterator

from a5_operator.fabric.hccl_json import Finding
from a5_operator.fabric.ids import LocalId
from a5_operator.fabric.topology import Topology
from a5_operator.ranktable.links import Station
from a5_operator.ranktable.parser import ParsedRank

_PLANES = 4
_FIRST_EDGE = 1 << 32
"""Above every edge of a topology file."""


def connect(ranks: list[ParsedRank], stations: list[Station], topology: Topology | None) -> Iterator[Finding]:
    """Add the spare's links to `stations`, and yield what HCCL would fail on."""
    spare = next((position for position, rank in enumerate(ranks) if rank.replaced is not None), None)
    replaced = None if spare is None else ranks[spare].replaced
    if spare is None or replaced is None:
        return
    for position, rank in enumerate(ranks):
        route = _route(rank.local_id, replaced)
        if position == spare or route is None or stations[position].mesh.instance != stations[spare].mesh.instance:
            continue
        if topology is not None:
            if all(wire.peer != replaced for wire in topology.wires(rank.local_id)):
                continue
            plane, lane = route
            for end, width, index in ((position, 1, 0), (spare, 4, lane)):
                if problem := _problem(ranks[end], topology, plane, width, index):
                    yield Finding("RT-116", f"rank_list[{end}]", problem)
        for end in (position, spare):
            mesh = stations[end].mesh
            reach = mesh.reach._replace(edges=mesh.reach.edges | {_FIRST_EDGE + position})
            stations[end] = stations[end]._replace(mesh=mesh._replace(reach=reach))


def _route(local_id: LocalId, replaced: LocalId) -> tuple[int, int] | None:
    """The spare plane, and the spare's port in it. Rows use planes 0 and 1, columns 2 and 3."""
    row, column = divmod(local_id, 8)
    if row == replaced // 8:
        return divmod(column, 4)
    if column == replaced % 8:
        return divmod(8 + row, 4)
    return None


def _problem(rank: ParsedRank, topology: Topology, plane: int, width: int, index: int) -> str | None:
    uplinks = [uplink for uplink in topology.uplinks(rank.local_id) if len(uplink.ports) == width]
    if not {uplink.instance for uplink in uplinks}.issuperset(range(_PLANES)):
        return (
            f"to reach the spare, local_id {rank.local_id} needs four {width}-port PEER2NET edges with "
            "topo_instance_id 0 to 3 in the topology file"
        )
    addressed = {port for endpoint in rank.levels[0].endpoints for port in endpoint.ports}
    ports = [sorted(uplink.ports)[index] for uplink in uplinks if uplink.instance == plane]
    if addressed.isdisjoint(ports):
        return f"needs a layer 0 address on port {ports[0]!r}, its end of spare plane {plane}"
    return None
