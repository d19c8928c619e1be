"""The whole cluster at one moment, as `a5ctl plan` sees it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.api.network import NetworkFaultSpec
from a5_operator.api.reasons import Reason
from a5_operator.placement.nodeinfo import Node, NodeInfo
from a5_operator.placement.nodes import NPUNodeInfo, parse_namespace, with_suspects
from a5_operator.placement.occupancy import RankTableInfo, Reservation, node_info
from a5_operator.placement.resource_claims import ResourceClaim
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads import volumes
from a5_operator.workloads.pods import Pod
from a5_operator.workloads.terms import Namespaces
from a5_operator.workloads.volumes import Storage


class Cluster(NamedTuple):
    """The cluster as `a5ctl plan` sees it."""

    node_infos: list[NodeInfo]
    queued_jobs: int
    namespaces: Namespaces = MappingProxyType({})
    storage: Storage = Storage()
    with_quota: frozenset[str] = frozenset()
    """The namespaces that have a ResourceQuota."""
    shares_in_use: Mapping[str, int] = MappingProxyType({})
    """By node, as its NPUNode lists them."""

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.node_infos, self.namespaces)

    def with_objects(self, items: Iterable[Json]) -> "Cluster":
        """Adds the Namespaces, claims, volumes, storage classes and ResourceQuotas among these objects."""
        namespaces, with_quota = dict(self.namespaces), set(self.with_quota)
        claims, found_volumes, classes = (
            dict(self.storage.claims),
            dict(self.storage.volumes),
            dict(self.storage.classes),
        )
        for item in items:
            metadata = item["metadata"]
            match documents.kind_of(item):
                case "namespace":
                    namespaces[metadata["name"]] = parse_namespace(item)
                case "persistentvolumeclaim":
                    claims[metadata["namespace"], metadata["name"]] = volumes.parse_claim(item)
                case "persistentvolume":
                    found_volumes[None, metadata["name"]] = volumes.parse_volume(item)
                case "storageclass":
                    classes[None, metadata["name"]] = volumes.parse_class(item)
                case "resourcequota":
                    with_quota.add(metadata["namespace"])
        storage = Storage(claims, found_volumes, classes)
        return self._replace(namespaces=namespaces, storage=storage, with_quota=frozenset(with_quota))


def of(
    nodes: Iterable[Node],
    npu_nodes: Iterable[NPUNodeInfo],
    pods: Iterable[Pod],
    tables: list[RankTableInfo],
    faults: Iterable[NetworkFaultSpec | None],
    claims: Iterable[ResourceClaim] = (),
) -> Cluster:
    by_name = with_suspects({npu_node.fabric.name: npu_node for npu_node in npu_nodes}, faults)
    found = node_infos(nodes, by_name, pods, [table.reservation for table in tables if table.reservation], claims)
    queued = sum(table.status.has_reason(Reason.WAITING_FOR_CAPACITY) for table in tables)
    return Cluster(found, queued, shares_in_use={name: each.shares_in_use for name, each in by_name.items()})


def node_infos(
    nodes: Iterable[Node],
    npu_nodes: Mapping[str, NPUNodeInfo],
    pods: Iterable[Pod],
    reservations: Collection[Reservation],
    claims: Iterable[ResourceClaim] = (),
) -> list[NodeInfo]:
    """All nodes at once. The operator's scheduler calls `node_info` only for those that have changed."""
    bound: dict[str | None, dict[str, Pod]] = defaultdict(dict)
    for pod in pods:
        bound[pod.node][pod.uid] = pod
    reserved: dict[str, list[Reservation]] = defaultdict(list)
    for reservation in reservations:
        for name in reservation.ranks_by_node:
            reserved[name].append(reservation)
    allocated: dict[str | None, list[ResourceClaim]] = defaultdict(list)
    for claim in claims:
        allocated[claim.node].append(claim)
    queue_keys = {reservation.table_uid: reservation.queue_key for reservation in reservations}
    return [
        node_info(
            node,
            npu_nodes.get(node.name),
            bound[node.name].values(),
            reserved[node.name],
            queue_keys,
            claims=allocated[node.name],
        )
        for node in nodes
    ]
