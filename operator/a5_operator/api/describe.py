"""Turns a node's hardware into its NPUNode's status, and into the Node's labels and annotations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from a5_operator.api import keys, meta, npunode
from a5_operator.api.meta import Condition
from a5_operator.api.npunode import Health, NPUNodeStatus
from a5_operator.api.reasons import Reason
from a5_operator.errors import UserError, counted
from a5_operator.fabric import discovery, products
from a5_operator.fabric.hardware import Chip, Hardware
from a5_operator.fabric.levels import Network, NodeFabric

_HOST_ARCHITECTURES = {"arm64": "huawei-arm", "amd64": "huawei-x86"}


def status(hardware: Hardware, node: NodeFabric, topology_path: str, source: str) -> NPUNodeStatus:
    """Returns the NPUNode's status, without conditions and allocations."""
    devices = {device.physical_id: device for device in hardware.devices}
    npus = tuple(
        npunode.NpuStatus(
            physical_id=npu.physical_id,
            logical_id=devices[npu.physical_id].logical_id,
            local_id=npu.local_id,
            health=Health.HEALTHY if devices[npu.physical_id].healthy else Health.UNHEALTHY,
            numa_node=devices[npu.physical_id].numa_node,
            levels=tuple(npunode.LevelStatus.of(level) for level in npu.levels),
        )
        for npu in node.npus
    )
    return NPUNodeStatus.model_validate(
        {
            "product": discovery.product_of(hardware, node, topology_path),
            "mainboard": None if hardware.mainboard is None else f"0x{hardware.mainboard:02X}",
            "chip": _chip(hardware.chip) if hardware.chip else None,
            "driver": {"source": source, "version": hardware.driver_version},
            "topology": {"path": topology_path, "digest": node.topology_digest},
            "super_pod_id": node.super_pod_id,
            "rack_id": node.rack_id,
            "server_index": hardware.position.server_index,
            "npus": npus,
            "summary": {
                "npus": max(hardware.expected_devices, len(npus)),
                "healthy": sum(device.healthy for device in hardware.devices),
                "networks": ",".join(n for n in Network if all(npu.has(n) for npu in node.npus)),
            },
        }
    )


def _chip(chip: Chip) -> dict[str, object]:
    """The core count and memory that the driver reports override the nominal figures."""
    found: dict[str, object] = {"name": chip.name, "soc": chip.soc, "ai_cores": chip.ai_cores}
    found["memory_mib"] = chip.memory_mib
    if design := chip.design:
        found["ai_cores"] = chip.ai_cores or design.ai_cores
        found["memory_mib"] = chip.memory_mib or (design.memory_gib and design.memory_gib * 1024)
        found |= {"architecture": design.architecture, "vector_cores": design.vector_cores, "l2_mib": design.l2_mib}
        found |= {"buffers_kib": design.buffers._asdict(), "source": design.source}
    return found


def serving(found: NPUNodeStatus) -> Condition:
    message = f"{found.summary.healthy} of {counted(found.summary.npus, 'NPU')} are healthy."
    return meta.condition(npunode.READY, True, Reason.SERVING, message)


def without_healthy_npus(found: NPUNodeStatus) -> list[Condition]:
    """Such a node is still Ready, so only this condition gives it a PROBLEM in `kubectl get npunodes`."""
    if found.summary.healthy or not found.summary.npus:
        return []
    message = "Every NPU is faulty or quarantined. `a5ctl npu list` shows why."
    return [meta.condition(npunode.HAS_HEALTHY_NPUS, False, Reason.NO_HEALTHY_NPUS, message)]


def addresses_complete(found: NPUNodeStatus) -> Condition:
    lacking = [(npu, level) for npu in found.npus for level in npu.levels if level.missing]
    if not lacking:
        return meta.condition(npunode.ADDRESSES_COMPLETE, True, Reason.AS_EXPECTED)
    lines = [f"npu-{npu.physical_id}, {level.network}: {level.missing}." for npu, level in lacking[:4]]
    more = [f"And {len(lacking) - 4} more."] if len(lacking) > 4 else []
    return meta.condition(npunode.ADDRESSES_COMPLETE, False, Reason.MISSING_ADDRESS, " ".join(lines + more))


def product_matches(found: NPUNodeStatus, label: str | None) -> Condition:
    def verdict(holds: bool, reason: Reason, message: str = "") -> Condition:
        return meta.condition(npunode.PRODUCT_MATCHES, holds, reason, message)

    hardware = found.product or f"mainboard {found.mainboard}, which has no product name"
    if label is None:
        return verdict(True, Reason.UNNAMED_HARDWARE, f"The hardware is {hardware}.")
    fix = f"The hardware is {hardware}, and tables follow the hardware. Remove the label, or correct it."
    try:
        labelled = products.parse_product(label)
    except UserError as error:
        return verdict(False, Reason.UNKNOWN_PRODUCT, f"Label {keys.PRODUCT}: {error}. {fix}")
    if labelled != found.product:
        return verdict(False, Reason.PRODUCT_MISMATCH, f"Label {keys.PRODUCT} says {label}. {fix}")
    return verdict(True, Reason.AS_EXPECTED)


@dataclass(frozen=True)
class NodeKeys:
    """The labels and annotations that the agent owns. A value of None means that the key must be absent."""

    labels: dict[str, str | None]
    annotations: dict[str, str | None]


def node_keys(found: NPUNodeStatus, labels: Mapping[str, str], annotations: Mapping[str, str]) -> NodeKeys:
    chip = found.chip or npunode.ChipStatus(name="")
    wanted = NodeKeys(
        {
            keys.ACCELERATOR: "huawei-npu",
            keys.CHIP_NAME: _label_value(chip.name),
            keys.SERVER_TYPE: f"npu-{chip.ai_cores}" if chip.ai_cores else None,
            keys.CHIP_MEMORY: f"{chip.memory_mib // 1024}G" if chip.memory_mib else None,
            keys.SOC: _label_value(chip.soc),
            keys.ARCHITECTURE: _label_value(chip.architecture),
            keys.AI_CORES: _label_value(chip.ai_cores),
            keys.MEMORY_GIB: _label_value(chip.memory_mib and round(chip.memory_mib / 1024)),
            keys.UNIFIED_BUFFER_KIB: _label_value(chip.buffers_kib and chip.buffers_kib.ub),
            keys.DRIVER_VERSION: _label_value(found.driver.version if found.driver else None),
            keys.SUPER_POD_LABEL: _label_value(found.super_pod_id),
            keys.SERVER_LABEL: _label_value(found.server_index),
            keys.RACK_LABEL: _label_value(found.rack_id),
        },
        {
            keys.SUPER_POD_ID: _label_value(found.super_pod_id),
            keys.SERVER_INDEX: _label_value(found.server_index),
        },
    )
    if found.rack_id is not None:
        wanted.annotations[keys.RACK_ID] = str(found.rack_id)
    if keys.HOST_ARCH not in labels and (architecture := _HOST_ARCHITECTURES.get(labels.get("kubernetes.io/arch", ""))):
        wanted.labels[keys.HOST_ARCH] = architecture
    # A label that an administrator set is kept. A label that the agent derived is updated from the hardware.
    if labels.get(keys.PRODUCT) in (None, annotations.get(keys.DERIVED_PRODUCT)):
        wanted.labels[keys.PRODUCT] = wanted.annotations[keys.DERIVED_PRODUCT] = found.product
    return wanted


def _label_value(value: object) -> str | None:
    text = "" if value is None else re.sub("[^A-Za-z0-9_.-]", "-", str(value))
    return text[:63].strip("_.-") or None
