"""A super pod as MindCluster's ClusterD records it, in the form `npu`; and the hardware that is refused."""

import re
from collections.abc import Iterable, Mapping

import orjson

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.npunode import NPUNode
from a5_operator.errors import UserError, quoted
from a5_operator.fabric.products import Product

_SERVER_TYPE = "serverType"
_A3_CHIP = re.compile(r"(ascend)?[ _-]?910([_-]?93\w*|[_-]?c|[_-]?a3)", re.IGNORECASE)
_A3_PRODUCT = re.compile(r"(^|-)a3(-|$)", re.IGNORECASE)
_VERSIONS = {Product.POD_950.casefold(): "npu", Product.SUPER_POD_850.casefold(): Product.SUPER_POD_850.value}


def a3_refusal(node: str, marks: Mapping[str, str], chip: str = "") -> str | None:
    """`marks` are the Node's labels and annotations."""
    signs = [(key, marks.get(key, ""), _A3_PRODUCT.search) for key in (_SERVER_TYPE, keys.PRODUCT)]
    signs += [("its chip", name, _A3_CHIP.match) for name in (chip, marks.get(keys.CHIP_NAME, ""))]
    for what, value, matches in signs:
        if matches(value.strip()):
            return (
                f"Node {node} is A3 hardware ({what} is {quoted(value)}), and only A5 is supported. "
                "Leave it to MindCluster, which probes A3 over HCCS"
            )
    return None


def has_record(node: NPUNode) -> bool:
    return (node.status.product or "").casefold() in _VERSIONS and node.status.super_pod_id is not None


def record(super_pod: int, nodes: Iterable[NPUNode]) -> Json:
    """Of nodes that have a record. Raises UserError for one that does not fit in."""
    devices: Json = {}
    racks: Json = {}
    owners: dict[int, str] = {}
    ordered = sorted(nodes, key=lambda node: (node.status.server_index or 0, node.metadata.name))
    product = (ordered[0].status.product or "").casefold()
    for node in ordered:
        name, status = node.metadata.name, node.status
        index, rack = status.server_index, status.rack_id if _VERSIONS[product] == "npu" else 0
        try:
            if (status.product or "").casefold() != product:
                raise UserError(f"status.product differs from {ordered[0].metadata.name}'s; check the super pod's id")
            if index is None or rack is None:
                raise UserError("needs status.serverIndex and status.rackId; check `npu-smi info -t spod-info`")
            if index in owners:
                raise UserError(f"status.serverIndex {index} is {owners[index]}'s too; give each node its own")
            npus = {str(npu.physical_id): npu for npu in node.fabric().npus}
        except UserError as error:
            raise UserError(f"NPUNode {name}: {error}") from None
        owners[index] = name
        # The values are sdids, by which only A3 is probed.
        devices[name] = {"NodeName": name, "ServerID": str(index), "DeviceMap": dict.fromkeys(npus, "")}
        npu_map = {
            number: {"PhyId": number, "LevelList": [orjson.loads(level.encoded) for level in npu.levels]}
            for number, npu in npus.items()
        }
        servers = racks.setdefault(str(rack), {"RackID": str(rack), "ServerMap": {}})["ServerMap"]
        servers[str(index)] = {"ServerIndex": str(index), "NodeName": name, "NpuMap": npu_map}
    return {
        "Version": _VERSIONS[product],
        "SuperPodID": str(super_pod),
        "NodeDeviceMap": devices,
        "RackMap": racks,
        "AcceleratorType": next(known.value for known in Product if known.casefold() == product),
    }
