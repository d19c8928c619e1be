"""Which NPUs of one node a request should get."""

from collections.abc import Collection, Iterable, Mapping

from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.levels import Network, NodeFabric

Group = frozenset[PhysicalId]


def groups(node: NodeFabric, numa_nodes: Mapping[PhysicalId, int | None]) -> set[Group]:
    """The node's meshes. NPUs without a direct link are grouped by NUMA node."""
    physical = {npu.local_id: npu.physical_id for npu in node.npus}
    meshes: set[Group] = set()
    loose: dict[int | None, set[PhysicalId]] = {}
    for npu in node.npus:
        reach = npu.on[Network.MESH].reach
        wired = {physical[peer] for peer in (reach.peers if reach else ()) if peer in physical}
        if not wired:
            loose.setdefault(numa_nodes.get(npu.physical_id), set()).add(npu.physical_id)
            continue
        touched = {mesh for mesh in meshes if mesh & (wired | {npu.physical_id})}
        meshes = meshes - touched | {frozenset({npu.physical_id}).union(wired, *touched)}
    meshed = frozenset[PhysicalId]().union(*meshes)
    return meshes | {frozenset(npus - meshed) for npus in loose.values() if npus - meshed}


def choose(
    size: int, available: Collection[PhysicalId], required: Collection[PhysicalId], meshes: Iterable[Group]
) -> list[PhysicalId]:
    """As few meshes as can be, and the fullest one that fits, so that whole meshes stay free."""
    chosen = set(required)
    free = {mesh: sorted(mesh.intersection(available) - chosen) for mesh in meshes}
    for npu in set(available).difference(chosen, *free):
        free[frozenset({npu})] = [npu]
    free = {mesh: npus for mesh, npus in free.items() if npus}
    while len(chosen) < size and free:
        needed = size - len(chosen)
        mesh = min(
            free,
            key=lambda m: (m.isdisjoint(required), len(free[m]) < needed, abs(len(free[m]) - needed), free[m]),
        )
        chosen.update(free.pop(mesh)[:needed])
    return sorted(chosen)
