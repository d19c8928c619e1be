"""Parses the cluster file of `a5ctl plan`. The API server has not validated it, so the models here do."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import pydantic

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.api.network import NetworkFault
from a5_operator.api.ranktable import RankTable
from a5_operator.errors import UserError, quoted
from a5_operator.placement import cluster as clusters
from a5_operator.placement import nodes, occupancy, resource_claims
from a5_operator.workloads import pods
from a5_operator.workloads.manifest import EFFECTS, Metadata, NodeTerms, Part, Pod, Quantity, Selector, one_of


class _Taint(Part):
    key: str
    value: str = ""
    effect: Annotated[str, one_of(*EFFECTS)]


class _NodeSpec(Part):
    unschedulable: bool = False
    taints: tuple[_Taint, ...] = ()


class _Condition(Part):
    type: Annotated[str, pydantic.AfterValidator(str.capitalize)]
    status: Annotated[str, one_of("True", "False", "Unknown")]


class _NodeStatus(Part):
    allocatable: dict[str, Quantity] | None = None
    conditions: tuple[_Condition, ...] = ()


class _Node(Part):
    metadata: Metadata
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


class _Named(Part):
    metadata: Metadata


class _Sizes(Part):
    requests: dict[str, Quantity] | None = None


class _VolumeSpec(Part):
    """The fields of a claim's spec and of a volume's."""

    storage_class_name: str = ""
    access_modes: tuple[str, ...] = ()
    volume_mode: Annotated[str, one_of("Filesystem", "Block")] | None = None
    volume_name: str = ""
    resources: _Sizes | None = None
    selector: Selector | None = None
    capacity: dict[str, Quantity] | None = None
    claim_ref: Metadata | None = None
    node_affinity: dict[Literal["required"], NodeTerms] | None = None


class _Volume(_Named):
    spec: _VolumeSpec = _VolumeSpec()
    status: dict[str, Any] | None = None


class _TopologyLabel(Part):
    key: str
    values: tuple[str, ...]


class _Topology(Part):
    match_label_expressions: tuple[_TopologyLabel, ...] = ()


class _StorageClass(_Named):
    provisioner: str = ""
    volume_binding_mode: Annotated[str, one_of("Immediate", "WaitForFirstConsumer")] = "Immediate"
    allowed_topologies: tuple[_Topology, ...] = ()


class _AllocatedDevice(Part):
    driver: str
    pool: str
    device: str
    admin_access: bool = False


class _AllocatedDevices(Part):
    results: tuple[_AllocatedDevice, ...] = ()


class _Allocation(Part):
    devices: _AllocatedDevices = _AllocatedDevices()


class _Consumer(Part):
    uid: str


class _ClaimStatus(Part):
    allocation: _Allocation | None = None
    reserved_for: tuple[_Consumer, ...] = ()


class _ResourceClaim(_Named):
    status: _ClaimStatus | None = None


_OTHERS: dict[str, type[Part]] = {
    "namespace": _Named,
    "persistentvolumeclaim": _Volume,
    "persistentvolume": _Volume,
    "storageclass": _StorageClass,
    "resourcequota": _Named,
}


def others(items: Iterable[Json], namespace: str) -> Iterator[Json]:
    """Yields the Namespaces, claims, volumes, storage classes and quotas, which a snapshot or a manifest may have."""
    for item in items:
        if model := _OTHERS.get(documents.kind_of(item)):
            found = _checked(model, item)
            yield found | {"kind": item["kind"], "metadata": {"namespace": namespace} | found["metadata"]}


def _checked(model: type[pydantic.BaseModel], item: Json) -> Json:
    try:
        return documents.validate(model, item).model_dump(mode="json", by_alias=True, exclude_none=True)
    except UserError as error:
        name = item["metadata"].get("name") if isinstance(item.get("metadata"), dict) else None
        raise UserError(f"{documents.kind_of(item)} {quoted(name or '')}: {error}") from None


def cluster(items: Iterable[Json]) -> clusters.Cluster:
    """The items must include Nodes and NPUNodes. The other kinds are optional."""
    items = list(items)
    found_nodes, npu_nodes, found_pods, tables, faults, claims = {}, [], [], [], [], []
    for number, item in enumerate(items):
        match documents.kind_of(item):
            case "node":
                node = nodes.parse_node(_checked(_Node, item))
                if not node.name or node.name in found_nodes:
                    raise UserError(f"each Node needs a metadata.name of its own, found {quoted(node.name)}")
                found_nodes[node.name] = node
            case "npunode":
                npu_nodes.append(nodes.parse_npu_node(item | _checked(_Named, item)))
            case "pod":
                pod = _checked(Pod, item)
                pod["metadata"] = {"namespace": "default", "uid": str(number)} | pod["metadata"]
                found_pods.append(pods.parse(pod))
            case "ranktable":
                tables.append(occupancy.parse_table(_checked(RankTable, item) | _checked(_Named, item)))
            case "networkfault":
                faults.append(nodes.parse_network_fault(_checked(NetworkFault, item)))
            case "resourceclaim":
                claim = _checked(_ResourceClaim, item)
                claim["metadata"] = {"namespace": "default", "name": "", "uid": str(number)} | claim["metadata"]
                claims.append(resource_claims.parse(claim))
            case kind if not kind or kind.endswith("list"):
                raise UserError(f"item {number} must be one object with a kind, found kind {quoted(item.get('kind'))}")
    if not found_nodes or not npu_nodes:
        raise UserError("needs Nodes and NPUNodes, as `a5ctl simulate` or `kubectl get nodes,npunodes -o json` gives")
    return clusters.of(found_nodes.values(), npu_nodes, found_pods, tables, faults, claims).with_objects(
        others(items, "default")
    )
