"""Invents the hardware of a node. Its addresses are only data: nothing may send a packet to them."""

import dataclasses
import ipaddress
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic.alias_generators import to_camel

from a5_operator import documents
from a5_operator.fabric import chips, eid, fault_codes, faults, products, wiring
from a5_operator.fabric.derive import FABRIC_ENTITY
from a5_operator.fabric.faults import Alarm, Severity, Vitals
from a5_operator.fabric.hardware import Chip, Device, Hardware, Position
from a5_operator.fabric.ids import LocalId, LogicalId, PhysicalId
from a5_operator.fabric.levels import Network
from a5_operator.fabric.products import Family, Product

MAX_NODES = 16384

_RACK_NODES = 8
_SUPER_POD_NODES = 128
_MAINBOARDS = {
    Product.POD_950: 0x07,
    Product.SUPER_POD_850: 0x27,
    Product.SERVER_850: 0x2B,
    Product.STACKING_850: 0x27,
    Product.MESHED_350_8: 0x6C,
    Product.MESHED_350_16: 0x6C,
    Product.PLAIN_350_8: 0x68,
    Product.PLAIN_350_16: 0x68,
}
_UBG_ENTITY = 4
_UBG_MARK = 0x80
_CARD_GROUP_PORT = 10
# A reserved range, which no network routes.
_FIRST_NIC = ipaddress.IPv4Address("240.0.0.1")
_UBOE_OCTET = 241


_SeverityName = Annotated[
    Literal["notice", "minor", "major", "critical"], pydantic.BeforeValidator(lambda text: str(text).strip().lower())
]


class SimulatedFault(documents.Lenient):
    """A code that the driver reports."""

    model_config = pydantic.ConfigDict(extra="forbid")

    npu: PhysicalId
    code: Annotated[str, pydantic.BeforeValidator(lambda text: faults.code_text(faults.parse_code(text)))]
    severity: _SeverityName | None = None
    """The default is the severity that the real driver gives the code."""
    mcu: bool = False
    """The code is the MCU's, so it raises no event, and its severity shows only in the NPU's health value."""
    survives_reset: bool = False

    @property
    def health(self) -> Severity:
        return Severity[self.severity.upper()] if self.severity else fault_codes.severity(int(self.code, 16))

    @property
    def alarm(self) -> Alarm:
        return Alarm(int(self.code, 16), None if self.mcu else self.health)


_Port = Literal[Network.UB, Network.UBOE, Network.ROCE]


class SimulatedCluster(documents.Lenient):
    """What all nodes of a simulated cluster have in common, spelt as in the chart."""

    model_config = pydantic.ConfigDict(alias_generator=to_camel, validate_by_name=True, extra="forbid")

    product: Product
    rack_nodes: int = pydantic.Field(_RACK_NODES, ge=1)
    super_pod_nodes: int = pydantic.Field(_SUPER_POD_NODES, ge=1)

    def node(self, index: int) -> "SimulatedNode":
        return SimulatedNode(index=index, **dict(self))


class SimulatedNode(documents.Lenient):
    """One node of a simulated cluster. Equal values give equal hardware."""

    model_config = pydantic.ConfigDict(extra="forbid")

    product: Product
    index: int = pydantic.Field(0, ge=0, lt=MAX_NODES)
    rack_nodes: int = pydantic.Field(_RACK_NODES, ge=1)
    super_pod_nodes: int = pydantic.Field(_SUPER_POD_NODES, ge=1)
    seed: int = 0
    variant: str | None = None
    """The chip's variant, such as 9599."""
    without: dict[PhysicalId, tuple[Network, ...]] = pydantic.Field(default_factory=dict)
    """The networks on which an NPU has no address yet."""
    faults: tuple[SimulatedFault, ...] = ()
    ports_down: dict[PhysicalId, tuple[_Port, ...]] = pydantic.Field(default_factory=dict)
    dropped: tuple[PhysicalId, ...] = ()
    """The cards that the driver lists but reports as dropped."""
    missing: tuple[PhysicalId, ...] = ()
    """NPUs that the driver does not list."""
    hung: tuple[PhysicalId, ...] = ()
    """NPUs for which calls hang."""
    processes: dict[PhysicalId, tuple[int, ...]] = pydantic.Field(default_factory=dict)
    """The host PIDs of the processes that use each NPU."""
    driver: Literal["ready", "not-ready", "hung"] = "ready"
    has_share_mode: bool = True
    """False for a driver that answers "not supported"."""
    lose_events: bool = False
    """The change to this state raises no event, so only a poll finds it."""

    @pydantic.model_validator(mode="after")
    def _names_its_own_npus(self) -> Self:
        named = [fault.npu for fault in self.faults]
        for npu in (*named, *self.ports_down, *self.dropped, *self.missing, *self.hung, *self.processes):
            if not 0 <= npu < self.product.npus:
                raise ValueError(f"there is no NPU {npu}; {self.product} has 0 to {self.product.npus - 1}")
        return self

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Validates the copy, unlike pydantic's method, so that faults may be given as plain objects."""
        return self.model_validate({**dict(self), **(update or {})})

    @property
    def name(self) -> str:
        return f"node-{self.index:04}"

    @property
    def position(self) -> Position:
        super_pod, server = divmod(self.index, self.super_pod_nodes)
        match self.product:
            case Product.POD_950:
                # A rack's id is unique in the cluster here; on real hardware it need not be.
                racks_in_super_pod = -(-self.super_pod_nodes // self.rack_nodes)
                return Position(super_pod, server, super_pod * racks_in_super_pod + server // self.rack_nodes)
            case Product.SUPER_POD_850:
                return Position(super_pod, server)
            case Product.STACKING_850:
                return Position(super_pod, server, stacked=True)
        return Position()

    @property
    def family(self) -> Family:
        if self.product is Product.STACKING_850:
            return Family.STACKED_SERVER
        return products.BOARDS[_MAINBOARDS[self.product]].family

    def hardware(self) -> Hardware:
        count = self.product.npus
        # Logical ids differ from physical ones, so that a mix-up shows.
        logical_ids = random.Random(f"{self.seed}/{self.index}").sample(range(count), count)
        devices = tuple(self._device(PhysicalId(npu), LogicalId(logical_ids[npu])) for npu in range(count))
        devices = tuple(self._with_vitals(device) for device in devices if device.physical_id not in self.missing)
        name, variant = ("Ascend950PR", "9589") if self.family in products.CARDS else ("Ascend950DT", "9581")
        design = chips.lookup(f"{name}_{self.variant or variant}")
        cores, memory = (design.ai_cores, design.memory_gib) if design else (None, None)
        chip = Chip(name, cores, memory and memory * 1024, self.variant or variant)
        return Hardware(_MAINBOARDS[self.product], devices, count, self.position, chip, "simulated")

    def _with_vitals(self, device: Device) -> Device:
        npu = device.physical_id
        if npu in self.dropped or npu in self.hung:
            trouble = "" if npu in self.dropped else "The simulated driver does not answer for it."
            return Device(npu, device.logical_id, healthy=False, vitals=Vitals(dropped=not trouble, trouble=trouble))
        ports = [faults.code_text(faults.PORT_DOWN[network]) for network in self.ports_down.get(npu, ())]
        active = [fault for fault in self.faults if fault.npu == npu]
        active += [SimulatedFault(npu=npu, code=code) for code in ports]
        health = max((fault.health for fault in active), default=Severity.NOTICE)
        vitals = Vitals(tuple(fault.alarm for fault in active), health, self.processes.get(npu, ()))
        return dataclasses.replace(device, healthy=health <= Severity.MINOR, vitals=vitals)

    def _device(self, physical_id: PhysicalId, logical_id: LogicalId) -> Device:
        serial = self.index * 16 + physical_id
        absent = self.without.get(physical_id, ())
        maker = _EidMaker(serial, self.seed & 0xFFFFFFFF)
        eids = tuple(text for network, text in maker.eids(self.family, physical_id) if network not in absent)
        nic = None if Network.ROCE in absent else str(_FIRST_NIC + serial)
        return Device(physical_id, logical_id, eids, numa_node=physical_id * 2 // self.product.npus, nic_address=nic)


@dataclass(frozen=True)
class _EidMaker:
    serial: int
    seed: int

    def eids(self, family: Family, npu: PhysicalId) -> Iterator[tuple[Network, str]]:
        wired = sorted(wiring.topology_of(family).mesh_ports(LocalId(npu)))
        mesh_ports = [tuple(map(int, port.split("/"))) for port in wired]
        if family is Family.MESHED_CARDS:
            for port in (*(port for _, port in mesh_ports), _CARD_GROUP_PORT):
                yield Network.MESH, f"{0:016x}{self.seed:08x}{self.serial:06x}{port << 3:02x}"
            return
        for die, port in mesh_ports:
            yield Network.MESH, self._server(die, port, entity=3 if family is Family.POD or die == 0 else 5)
        if family is Family.POD:
            for die in (0, 1):
                yield Network.UB, self._server(die, eid.GROUP_PORT, FABRIC_ENTITY)
                yield Network.UBG, self._server(die, eid.GROUP_PORT, _UBG_ENTITY, _UBG_MARK)
        elif family is Family.SERVER:
            yield Network.UB, self._server(0, eid.GROUP_PORT, entity=3)
            yield Network.UBOE, f"{0:010x}ff{_UBOE_OCTET:02x}c0{self.seed:08x}{self.serial + 1:06x}00"

    def _server(self, die: int, port: int, entity: int, mark: int = 0) -> str:
        return f"{0:010x}{die << 6 | port:02x}{entity:02x}{mark:02x}{self.seed:08x}{self.serial:08x}"
