"""NPUs and their network levels. A value of these types always makes a rank entry that HCCL parses."""

import dataclasses
import functools
from dataclasses import dataclass
from enum import StrEnum

import orjson

from a5_operator.errors import UserError, quoted
from a5_operator.fabric import addresses, reach
from a5_operator.fabric.addresses import Address
from a5_operator.fabric.ids import MAX_DEVICE_ID, SPARE_LOCAL_ID, LocalId, PhysicalId
from a5_operator.fabric.reach import Reach
from a5_operator.fabric.topology import Topology


class Network(StrEnum):
    MESH = "Mesh"
    UB = "UB"
    UBG = "UBG"
    UBOE = "UBoE"
    ROCE = "RoCE"

    @property
    def layer(self) -> int:
        return _LAYERS[self]


_LAYERS = {Network.MESH: 0, Network.UB: 1, Network.UBG: 2, Network.UBOE: 2, Network.ROCE: 3}

SCALE_OUT = (Network.ROCE, Network.UBOE, Network.UBG)
"""The networks between super pods, the preferred one first."""


@dataclass(frozen=True)
class Level:
    network: Network
    instance: str
    addresses: tuple[Address, ...] = ()
    reach: Reach | None = None
    """None until the level has been matched against a topology file."""
    missing: str = ""
    """What the hardware should have here and lacks, and where to look."""

    def __post_init__(self) -> None:
        problem = self._problem()
        if problem:
            raise UserError(f"{self.network} level: {problem}")

    def _problem(self) -> str | None:
        if not 1 <= len(self.instance.encode(errors="replace")) <= addresses.MAX_NAME_BYTES:
            return f"net_instance_id must have 1 to {addresses.MAX_NAME_BYTES} bytes (RT-031)"
        if len(self.addresses) > addresses.MAX_ADDRESSES:
            return f"rank_addr_list must have at most {addresses.MAX_ADDRESSES} addresses (RT-034)"
        for address in self.addresses:
            syntax = addresses.SYNTAX[address.type]
            if not syntax.matches(address.value):
                return f"addr must be {syntax.wanted}, found {quoted(address.value)} ({syntax.rule})"
            if not addresses.valid_ports(frozenset(address.ports)):
                return f"{address.value} must have 1 to {addresses.MAX_PORTS} ports of 1 to 32 bytes (RT-044)"
            if len(address.plane.encode()) > addresses.MAX_NAME_BYTES:
                return f"plane_id must have at most {addresses.MAX_NAME_BYTES} bytes (RT-045)"
        if self.network is not Network.MESH:
            plane = reach.mixed_plane(address.endpoint for address in self.addresses)
            if plane is not None:
                return f"plane {quoted(plane)} mixes UB and UBG EIDs (RT-115)"
        return None

    def reach_in(self, topology: Topology | None, local_id: LocalId) -> Reach:
        layer = self.network.layer
        endpoints = tuple(address.endpoint for address in self.addresses)
        return reach.resolve(topology, local_id, layer, endpoints, layer > 0)

    @functools.cached_property
    def encoded(self) -> bytes:
        """This level as an item of HCCL's `level_list`."""
        return orjson.dumps(
            {
                "net_layer": self.network.layer,
                "net_instance_id": self.instance,
                "net_type": "TOPO_FILE_DESC" if self.network is Network.MESH else "CLOS",
                "net_attr": "",
                "rank_addr_list": [
                    {"addr_type": kind, "addr": value, "ports": ports, "plane_id": plane}
                    for kind, value, ports, plane in self.addresses
                ],
            }
        )


@dataclass(frozen=True)
class Npu:
    physical_id: PhysicalId
    local_id: LocalId
    levels: tuple[Level, ...]

    def __post_init__(self) -> None:
        if not 0 <= self.physical_id <= MAX_DEVICE_ID:
            raise UserError(f"device_id must be 0 to {MAX_DEVICE_ID}, found {self.physical_id} (RT-023)")
        if not 0 <= self.local_id < SPARE_LOCAL_ID:
            raise UserError(f"local_id must be 0 to 63, found {self.local_id}; the spare NPU, 64, is not supported")
        if Network.MESH not in self.on or len(self.on) != len(self.levels):
            raise UserError("must have a level on layer 0, and no network twice (RT-100, RT-052)")

    @functools.cached_property
    def on(self) -> dict[Network, Level]:
        return {level.network: level for level in self.levels}

    def has(self, network: Network) -> bool:
        return network in self.on and bool(self.on[network].addresses)

    def with_level(self, level: Level) -> "Npu":
        return dataclasses.replace(self, levels=tuple((self.on | {level.network: level}).values()))

    def resolved(self, topology: Topology) -> "Npu":
        levels = (dataclasses.replace(lv, reach=lv.reach_in(topology, self.local_id)) for lv in self.levels)
        return dataclasses.replace(self, levels=tuple(levels))


@dataclass(frozen=True)
class NodeFabric:
    """All that a rank table needs to know of one node."""

    name: str
    npus: tuple[Npu, ...]
    """By ascending physical id."""
    super_pod_id: int | None = None
    rack_id: int | None = None
    topology_digest: str | None = None

    def __post_init__(self) -> None:
        ids = [npu.physical_id for npu in self.npus]
        if ids != sorted(set(ids)):
            raise UserError(f"each device_id must appear once, found {quoted(ids)}")
