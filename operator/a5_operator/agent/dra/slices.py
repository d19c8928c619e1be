"""The node's one ResourceSlice, from which the scheduler allocates NPUs to claims."""

from collections.abc import Callable, Container

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.api.npunode import Health, NPUNodeStatus, NpuStatus
from a5_operator.fabric.ids import PhysicalId, device_name
from a5_operator.kube import informer, kinds
from a5_operator.kube.client import ApiError, Client, Query
from a5_operator.kube.informer import Informer, Key
from a5_operator.placement import within_node

_DEVICE_TYPE = "Ascend910A5"
"""MindCluster's value for every A5 chip."""
_NUMA_NODE = "resource.kubernetes.io/numaNode"
_NONE = -1
_MAX_STRING = 64


def name_of(node: str) -> str:
    return f"{node[:240].rstrip('.-')}-a5-operator"


def spec(node: str, status: NPUNodeStatus, shared: Container[PhysicalId] = ()) -> Json:
    """Lists the healthy NPUs that are not shared. The scheduler takes the first that fit, so they go by mesh."""
    numa_nodes = {npu.physical_id: npu.numa_node for npu in status.npus}
    meshes = within_node.groups_of([npu.npu() for npu in status.npus], numa_nodes)
    mesh_of = {npu: min(mesh) for mesh in meshes for npu in mesh}
    offered = [npu for npu in status.npus if npu.health is Health.HEALTHY and npu.physical_id not in shared]
    offered.sort(key=lambda npu: (mesh_of[npu.physical_id], npu.physical_id))
    devices = [_device(npu, mesh_of[npu.physical_id], status) for npu in offered]
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    # The API server leaves out an empty list, and what it stores must compare equal to this.
    return {"driver": keys.DRA_DRIVER, "nodeName": node, "pool": pool} | ({"devices": devices} if devices else {})


def _device(npu: NpuStatus, mesh: PhysicalId, status: NPUNodeStatus) -> Json:
    # A selector that names a missing attribute stops its pod's scheduling, so ours are present on every device.
    values: dict[str, int | str] = {
        "deviceType": _DEVICE_TYPE,
        "physicId": npu.physical_id,
        keys.MESH_ATTRIBUTE: mesh,
        keys.LOCAL_ID_ATTRIBUTE: npu.local_id,
        keys.PRODUCT_ATTRIBUTE: status.product or "",
        keys.CHIP_ATTRIBUTE: (status.chip.soc or status.chip.name) if status.chip else "",
        keys.SUPER_POD_ATTRIBUTE: _NONE if status.super_pod_id is None else status.super_pod_id,
        keys.RACK_ATTRIBUTE: _NONE if status.rack_id is None else status.rack_id,
    }
    if npu.numa_node is not None:
        values[_NUMA_NODE] = npu.numa_node
    attributes = {
        name: {"string": value[:_MAX_STRING]} if isinstance(value, str) else {"int": value}
        for name, value in values.items()
    }
    device: Json = {"name": device_name(npu.physical_id), "attributes": attributes}
    if mib := status.chip and status.chip.memory_mib:
        device["capacity"] = {"memory": {"value": f"{mib}Mi" if mib % 1024 else f"{mib // 1024}Gi"}}
    return device


class SlicePublisher:
    def __init__(self, node: str, client: Client, on_change: Callable[[], None]) -> None:
        query = Query(kinds.RESOURCE_SLICE, fields=f"spec.nodeName={node},spec.driver={keys.DRA_DRIVER}")
        self.informer = Informer(query, informer.raw, lambda _old, _new: on_change())
        self.refusal: str | None = None
        """Why the API server does not take the slice, until it does."""
        self._key = Key(None, name_of(node))
        self._client = client
        self._on_change = on_change

    @property
    def offered(self) -> int:
        """How many NPUs the scheduler sees in the node's slices."""
        return sum(len(body["spec"].get("devices") or ()) for body in self.informer.values())

    def may_offer(self, npu: PhysicalId) -> bool:
        devices = (device for body in self.informer.values() for device in body["spec"].get("devices") or ())
        return not self.informer.has_synced.is_set() or any(device["name"] == device_name(npu) for device in devices)

    async def publish(self, node: Json, wanted: Json | None, spare_others: bool) -> None:
        """Makes `wanted` the spec of the node's only slice. Kubelet deletes that slice each time it restarts.

        A slice of another name is MindCluster's. Once its driver is gone, that slice would offer each NPU twice.
        """
        refusal = None
        try:
            await self.informer.wait_for_list()
            for key, body in list(self.informer.items()):
                if wanted is None if key == self._key else not spare_others:
                    await self._client.delete(kinds.RESOURCE_SLICE.path(name=key.name), body["metadata"]["uid"])
                    self.informer.remove(key)
            if wanted is not None:
                await self._write(node, wanted)
        except ApiError as error:
            is_passing = error.is_transient or error.status in (404, 409)
            refusal = self.refusal if is_passing else str(error)
            raise
        finally:
            if refusal != self.refusal:
                self.refusal = refusal
                self._on_change()

    async def _write(self, node: Json, wanted: Json) -> None:
        owner = meta.owner_reference(node | {"apiVersion": "v1", "kind": "Node"})
        metadata = {"name": self._key.name, "ownerReferences": [owner]}
        body = {"apiVersion": kinds.RESOURCE_SLICE.api_version, "kind": "ResourceSlice", "spec": wanted}
        stored = self.informer.get(self._key)
        if stored is None:
            self.informer.put(await self._client.create(kinds.RESOURCE_SLICE, body | {"metadata": metadata}))
        elif (stored["spec"], stored["metadata"].get("ownerReferences")) != (wanted, [owner]):
            body["metadata"] = stored["metadata"] | metadata
            self.informer.put(await self._client.update(kinds.RESOURCE_SLICE, body))
