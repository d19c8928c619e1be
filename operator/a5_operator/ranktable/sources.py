"""The files that `a5ctl ranktable build` reads: snapshots, root-info files and MindCluster's Nodes."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import pydantic

from a5_operator import documents
from a5_operator.api import keys, npunode
from a5_operator.errors import UserError, listed
from a5_operator.fabric import rootinfo
from a5_operator.fabric.ids import LocalId, device_name, physical_ids
from a5_operator.fabric.levels import NodeFabric, Npus
from a5_operator.fabric.products import Family, Product
from a5_operator.fabric.topology import Topology

_DEVICES_ANNOTATION = "baseDeviceInfos"


class _Metadata(documents.Lenient):
    name: str = pydantic.Field(pattern=r"^[[:graph:]]{1,253}$")
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class _Object(documents.Lenient):
    metadata: _Metadata


class _LevelInfo(documents.Lenient):
    info: dict[str, rootinfo.LevelEntry]


class _DeviceInfo(documents.Lenient):
    levels: tuple[_LevelInfo, ...] | None = pydantic.Field(None, alias="levelList")


class _Devices(pydantic.RootModel[dict[str, _DeviceInfo]]):
    pass


@dataclass
class Nodes:
    """Collects nodes in input order. An NPUNode outranks MindCluster's annotations on the same node."""

    _found: dict[str, NodeFabric | None] = field(default_factory=dict)
    _surveyed: set[str] = field(default_factory=set)
    _topology_names: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    def add(self, data: bytes, name: str) -> None:
        """`name` is the node's, should the file be a root-info file, which has none."""
        for item in documents.objects(data):
            kind = documents.kind_of(item)
            if kind in ("node", "npunode") or (not kind and "metadata" in item):
                self._add_object(item, surveyed=kind == "npunode")
            elif "rank_list" in item or "server_list" in item or (not kind and "version" in item):
                self._add_root_info(rootinfo.parse(item, name), name)
            elif not kind:
                raise UserError("is not a snapshot, a root-info file or `kubectl get nodes` output")

    def fabrics(self, topology: Topology | None) -> list[NodeFabric]:
        nodes = [node for node in self._found.values() if node is not None]
        return nodes if topology is None else [_resolved(node, topology) for node in nodes]

    @property
    def skipped(self) -> list[str]:
        return [name for name, node in self._found.items() if node is None]

    def _add_root_info(self, own: rootinfo.RootInfo, name: str) -> None:
        self._topology_names |= {own.topology_name} & {family.value for family in Family}
        if len(self._topology_names) > 1:
            files = " and ".join(sorted(self._topology_names))
            raise UserError(f"topo_file_path: the input has both {files}, and a job must be on one product (TP-002)")
        self._put(NodeFabric(name, own.npus, own.position.super_pod_id))

    def _add_object(self, item: dict[str, Any], surveyed: bool) -> None:
        metadata = documents.validate(_Object, item).metadata
        self._found.setdefault(metadata.name, None)
        try:
            if surveyed:
                model = documents.validate(npunode.NPUNode, item)
                node = model.fabric()
                if node.npus and (problem := model.status.problem or _unhealthy(model.status)):
                    self.warnings.append(f"NPUNode {node.name} {problem}")
                if metadata.name not in self._surveyed:
                    self._found[metadata.name] = None
                    self._surveyed.add(metadata.name)
                if node.npus:
                    self._put(node)
            elif _DEVICES_ANNOTATION in (metadata.annotations or {}) and metadata.name not in self._surveyed:
                self._put(_from_mindcluster(metadata))
        except UserError as error:
            raise UserError(f"{'NPUNode' if surveyed else 'Node'} {metadata.name}: {error}") from None

    def _put(self, node: NodeFabric) -> None:
        if self._found.get(node.name) is not None:
            raise UserError("is in the input twice")
        self._found[node.name] = node


def _unhealthy(status: npunode.NPUNodeStatus) -> str | None:
    names = [device_name(npu.physical_id) for npu in status.npus if npu.health is not npunode.Health.HEALTHY]
    return f"has unhealthy NPUs: {listed(names)}" if names else None


def _from_mindcluster(metadata: _Metadata) -> NodeFabric:
    annotations = metadata.annotations or {}
    super_pod, server, rack = (
        keys.place_number(annotations, key) for key in (keys.SUPER_POD_ID, keys.SERVER_INDEX, keys.RACK_ID)
    )
    product = (metadata.labels or {}).get(keys.PRODUCT, "").casefold()
    is_950 = product == Product.POD_950.casefold() if product else rack is not None
    try:
        npus = []
        for name, device in documents.load_one(_Devices, annotations[_DEVICES_ANNOTATION]).root.items():
            (physical_id,) = physical_ids([name.strip().lower()])
            local_id = LocalId(physical_id % 8 + 8 * ((server or 0) % 8) if is_950 else physical_id)
            entries = [entry for level in device.levels or () for entry in level.info.values()]
            npus.append(rootinfo.npu_of(metadata.name, physical_id, local_id, entries))
    except (UserError, ValueError) as error:
        raise UserError(f"annotation {_DEVICES_ANNOTATION}: {error}") from None
    return NodeFabric(metadata.name, tuple(sorted(npus, key=lambda npu: npu.physical_id)), super_pod, rack)


def _resolved(node: NodeFabric, topology: Topology) -> NodeFabric:
    npus = tuple(rootinfo.with_wired_uboe(npu, topology).resolved(topology) for npu in node.npus)
    return dataclasses.replace(node, npus=Npus.of(npus), topology_digest=topology.digest)
