"""Reads a node's NPUs from the annotations that MindCluster's device plugin puts on its Node."""

import dataclasses
import re
from enum import Enum

import pydantic

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.errors import UserError, quoted
from a5_operator.fabric import chips, eid, places, rootinfo
from a5_operator.fabric.ids import LocalId, PhysicalId
from a5_operator.fabric.levels import Network, Npu
from a5_operator.fabric.products import Product
from a5_operator.workloads import mindcluster

DEVICES = "baseDeviceInfos"

# Until early 2026, MindCluster gave A5 NPUs the device names of older chips.
_DEVICE_NAME = re.compile("(?:npu|ascend910)-([0-9]{1,2})", re.IGNORECASE)


class Metadata(documents.Lenient):
    name: str = pydantic.Field(pattern=r"^[[:graph:]]{1,253}$")
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class _Status(documents.Lenient):
    capacity: dict[str, object] | None = None


class Node(documents.Lenient):
    metadata: Metadata
    status: _Status | None = None


class _LevelInfo(documents.Lenient):
    info: dict[str, rootinfo.LevelEntry]


class _DeviceInfo(documents.Lenient):
    levels: tuple[_LevelInfo, ...] | None = pydantic.Field(None, alias="levelList")


class _Devices(pydantic.RootModel[dict[str, _DeviceInfo] | None]):
    pass


class Skip(Enum):
    """Why a node is not in the table. In a message, the value comes after the words "left out for"."""

    NO_NPUS = "having no NPUs"
    OLDER_CHIP = "having older chips than A5"
    NO_ADDRESSES = f"having NPUs that no NPUNode or {DEVICES} annotation in the input lists"


def npus_of(node: Node) -> tuple[Npu, ...] | Skip:
    """Returns the node's A5 NPUs by ascending physical id, or why it has none."""
    text = (node.metadata.annotations or {}).get(DEVICES)
    try:
        devices = documents.load_one(_Devices, text).root if text else None
    except UserError as error:
        raise UserError(f"annotation {DEVICES}: {error}") from None
    if not devices:
        return skip_by_capacity(node)
    if _are_older(devices, (node.metadata.labels or {}).get(keys.CHIP_NAME)):
        return Skip.OLDER_CHIP
    first_local_id = _first_local_id(node.metadata)
    try:
        npus = [_npu(node.metadata.name, name, device, first_local_id) for name, device in devices.items()]
    except UserError as error:
        raise UserError(f"annotation {DEVICES}: {error}") from None
    return tuple(sorted(npus, key=lambda npu: npu.physical_id))


def skip_by_capacity(node: Node) -> Skip:
    """Returns the reason to leave the node out, for a node whose NPUs nothing in the input lists."""
    capacity = (node.status and node.status.capacity) or {}
    resources = {name.casefold() for name, count in capacity.items() if str(count).strip() != "0"}
    # The capacity of a DRA node has no NPUs, but our agent has labelled it with their cores.
    if resources & {keys.RESOURCE, keys.SHARED_RESOURCE} or keys.AI_CORES in (node.metadata.labels or {}):
        return Skip.NO_ADDRESSES
    return Skip.OLDER_CHIP if any(map(mindcluster.is_older_chip, resources)) else Skip.NO_NPUS


def _are_older(devices: dict[str, _DeviceInfo], chip: str | None) -> bool:
    """Whether the devices are older chips. Only A5 has levels, but an Atlas 350 without UB links or NICs has none."""
    if any(device.levels for device in devices.values()):
        return False
    if chip:
        return not chips.is_a5(chip) and not chips.is_a5(f"Ascend{chip}")
    return all(name.casefold().startswith("ascend") for name in devices)


def _first_local_id(metadata: Metadata) -> int | None:
    """Returns the local id of the node's first NPU on an Atlas 950, which numbers NPUs across a rack.

    Returns None for other products, where the local id is the physical id.
    """
    server, rack = (keys.place_number(metadata.annotations or {}, key) for key in (keys.SERVER_INDEX, keys.RACK_ID))
    product = (metadata.labels or {}).get(keys.PRODUCT, "").casefold()
    is_950 = product == Product.POD_950.casefold() if product else rack is not None
    return 8 * ((places.index(server) or 0) % 8) if is_950 else None


def _npu(node: str, name: str, device: _DeviceInfo, first_local_id: int | None) -> Npu:
    match = _DEVICE_NAME.fullmatch(name.strip())
    if match is None:
        raise UserError(f"{quoted(name)} is not a device name of the form npu-<physical id>")
    physical_id = PhysicalId(int(match[1]))
    local_id = LocalId(physical_id if first_local_id is None else first_local_id + physical_id % 8)
    entries = [entry for level in device.levels or () for entry in level.info.values()]
    return _without_misread_mesh(rootinfo.npu_of(node, physical_id, local_id, entries))


def _without_misread_mesh(npu: Npu) -> Npu:
    """Drops mesh addresses that MindCluster has misread. It reads every EID of the older layout as port 0/0."""
    mesh = npu.on[Network.MESH]
    misread = [found for found in mesh.addresses if eid.has_older_layout(found.value) and found.ports == ("0/0",)]
    if len(misread) < 2:
        return npu
    return npu.with_level(dataclasses.replace(mesh, addresses=(), missing=eid.UNKNOWN_LAYOUT))
