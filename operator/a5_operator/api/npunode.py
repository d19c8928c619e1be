"""NPUNode: what one node's agent knows."""

import functools
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from a5_operator.api import meta
from a5_operator.api.meta import Condition, Digest, Metadata, Model, Name, Uid
from a5_operator.api.reasons import Reason
from a5_operator.errors import UserError
from a5_operator.fabric.addresses import MAX_ADDRESSES, MAX_PORTS, Address, AddressType
from a5_operator.fabric.ids import MAX_DEVICE_ID, LocalId, LogicalId, PhysicalId
from a5_operator.fabric.levels import Level, Network, NodeFabric, Npu, Npus
from a5_operator.fabric.reach import Attachment, Reach

READY = "Ready"
PRODUCT_MATCHES = "ProductMatches"
ADDRESSES_COMPLETE = "AddressesComplete"
CONFIGURATION_VALID = "ConfigurationValid"
HAS_HEALTHY_NPUS = "HasHealthyNPUs"
SHARING_READY = "SharingReady"
INTERFACE_READY = "InterfaceReady"

AGENT_DOWN = (Reason.AGENT_GONE, Reason.AGENT_PAUSED, Reason.AGENT_SILENT)
"""The reasons of Ready that the operator writes. The agent writes all others."""
LEASE_PERIODS = 2
"""An agent's Lease lasts this many periods of its heartbeat."""

MAX_NPUS = MAX_DEVICE_ID + 1
Place = Annotated[int, Field(ge=0, le=2**32 - 1)]


def agent_down(conditions: Iterable[Condition]) -> Condition | None:
    """Returns the Ready condition if the operator has written it. The rest of the status is then the last report."""
    ready = meta.find(conditions, READY)
    return ready if ready and ready.reason in AGENT_DOWN else None


def _any_case(choices: type[StrEnum]) -> BeforeValidator:
    """Accepts the choices in any letter case, since a snapshot may have been edited by hand."""
    known = {choice.casefold(): choice for choice in choices}
    return BeforeValidator(lambda text: known.get(str(text).strip().casefold(), text))


class Health(StrEnum):
    HEALTHY = "Healthy"
    UNHEALTHY = "Unhealthy"


class Interface(StrEnum):
    DEVICE_PLUGIN = "DevicePlugin"
    DRA = "DRA"
    NONE = "None"


class AddressStatus(Model):
    """One address, as it goes into a rank table."""

    type: Annotated[AddressType, _any_case(AddressType)]
    """The table's addr_type."""
    address: str = Field(max_length=64)
    """An EID or an IP address."""
    ports: tuple[str, ...] = Field(min_length=1, max_length=MAX_PORTS)
    """Each port is written as die/port, or as d2h for a host NIC."""
    plane: str
    """The table's plane_id."""


class PlaneStatus(Model):
    """A connection to a plane. Two NPUs of one instance have a link if they have an equal entry."""

    id: str
    """The plane_id."""
    protocol: str
    """The protocol that an edge must have for this kind of address, or any."""
    ports: int = Field(ge=1)
    """How many of the address's ports the topology file has wired."""


class ReachStatus(Model):
    """What the level's addresses can reach, according to the node's topology file."""

    peers: tuple[LocalId, ...] = ()
    """The local ids of the NPUs that are wired directly to this one."""
    edges: tuple[int, ...] = ()
    """The positions of those wires in the file's edge_list."""
    planes: tuple[PlaneStatus, ...] = ()


# A cluster's NPUs have only a few dozen different values of reach, so each is converted and stored once.
@functools.lru_cache(maxsize=4096)
def _reach(status: ReachStatus) -> Reach:
    planes = frozenset(Attachment(plane.id, plane.protocol, plane.ports) for plane in status.planes)
    return Reach(frozenset(status.peers), frozenset(status.edges), planes)


@functools.lru_cache(maxsize=4096)
def _reach_status(reach: Reach) -> ReachStatus:
    planes = (PlaneStatus(id=name, protocol=kind, ports=ports) for name, kind, ports in sorted(reach.planes))
    return ReachStatus(peers=tuple(sorted(reach.peers)), edges=tuple(sorted(reach.edges)), planes=tuple(planes))


class LevelStatus(Model):
    """An NPU on one network."""

    network: Annotated[Network, _any_case(Network)]
    """Mesh is layer 0, UB layer 1, UBG and UBoE layer 2, and RoCE layer 3."""
    instance: str
    """The net_instance_id. Only NPUs of one instance can link on this network."""
    addresses: tuple[AddressStatus, ...] = Field((), max_length=MAX_ADDRESSES)
    reach: ReachStatus | None = None
    missing: str | None = None
    """The addresses that this level should have and lacks, and what to check."""

    @classmethod
    def of(cls, level: Level) -> "LevelStatus":
        return cls(
            network=level.network,
            instance=level.instance,
            addresses=tuple(
                AddressStatus(type=kind, address=value, ports=ports, plane=plane)
                for kind, value, ports, plane in level.addresses
            ),
            reach=level.reach and _reach_status(level.reach),
            missing=level.missing or None,
        )

    def level(self) -> Level:
        found = tuple(Address(a.type, a.address.lower(), a.ports, a.plane) for a in self.addresses)
        return Level(self.network, self.instance, found, _reach(self.reach) if self.reach else None, self.missing or "")


class NpuStatus(Model):
    """One NPU."""

    physical_id: PhysicalId = Field(ge=0, le=MAX_DEVICE_ID)
    """The NPU's position in the host: kubelet's npu-<n> and the table's device_id."""
    logical_id: LogicalId = Field(ge=0)
    """The driver's handle for the NPU in the agent's container."""
    local_id: LocalId = Field(ge=0, le=63)
    """The NPU's id in the topology file."""
    health: Annotated[Health, _any_case(Health)]
    """The NPU's health. Kubelet does not give an Unhealthy NPU to a new pod."""
    numa_node: int | None = None
    """The host's NUMA node that the NPU is attached to."""
    levels: tuple[LevelStatus, ...] = Field(max_length=len(Network))

    def npu(self) -> Npu:
        try:
            return Npu(self.physical_id, self.local_id, tuple(level.level() for level in self.levels))
        except UserError as error:
            raise UserError(f"npu-{self.physical_id}: {error}") from None


class Fault(Model):
    """Something that is wrong with an NPU, or with the node's driver."""

    npu: PhysicalId | None = Field(None, ge=0, le=MAX_DEVICE_ID)
    """The NPU's physical id. It is absent if the fault concerns all NPUs, or an NPU that was never seen."""
    code: str = Field(max_length=32)
    """The driver's fault code in hexadecimal, or a word for a fault that the agent found itself."""
    level: str = Field(max_length=32)
    """The fault's level, which decides how it is handled."""
    disrupts: bool = False
    """True if the driver has reported a fault that a running job does not survive. Only such faults evict pods."""
    network: Network | None = None
    """For a port's fault: the network that the NPU has lost, wholly or in part."""
    message: str = Field("", max_length=512)
    """A description of the fault."""
    since: int
    """When the fault began, in Unix seconds."""


class Allocation(Model):
    """The NPUs that kubelet gave to one pod."""

    pod_uid: Uid
    """The pod's UID."""
    namespace: Name
    """The pod's namespace."""
    pod: Name
    """The pod's name."""
    npus: tuple[PhysicalId, ...] = Field(max_length=MAX_NPUS)
    """The physical ids of the pod's NPUs."""


class ShareHolder(Model):
    """The share of an NPU that kubelet gave to one container."""

    pod_uid: Uid
    """The pod's UID."""
    namespace: Name
    """The pod's namespace."""
    pod: Name
    """The pod's name."""
    npu: PhysicalId = Field(ge=0, le=MAX_DEVICE_ID)
    """The NPU's physical id."""
    slot: int = Field(ge=0)
    """Which of the NPU's shares it is."""


class SharingStatus(Model):
    """The NPUs that are divided into shares. They are not offered whole."""

    npus: tuple[PhysicalId, ...] = Field((), max_length=MAX_NPUS)
    """Their physical ids. An NPU that is changing between whole and shared is among them."""
    shares_per_npu: int = Field(ge=2, le=32)
    """The number of equal shares in each."""
    level: Literal["Counted", "Limited"]
    """Counted shares limit nothing. Limited ones have quotas, which vCANN-RT enforces."""
    holders: tuple[ShareHolder, ...] = ()
    withdrawn: tuple[PhysicalId, ...] = Field((), max_length=MAX_NPUS)
    """Those of `npus` whose shares no new pod can get. The condition SharingReady says why."""

    def pods_on(self, npu: PhysicalId) -> tuple[str, ...]:
        """Returns the namespace/name of the pod that holds each of the NPU's shares in use, in the order of slots."""
        held = sorted((each.slot, f"{each.namespace}/{each.pod}") for each in self.holders if each.npu == npu)
        return tuple(pod for _, pod in held)


class BufferSizes(Model):
    """The on-chip buffers of each core, in KiB. UB here is the Unified Buffer."""

    ub: int
    """The vector unit's buffer."""
    l1: int
    """The buffer that stages the cube unit's input."""
    l0a: int = Field(alias="l0a")
    """The buffer for the cube unit's left matrix."""
    l0b: int = Field(alias="l0b")
    """The buffer for the cube unit's right matrix."""
    l0c: int = Field(alias="l0c")
    """The buffer for the cube unit's result."""


class ChipStatus(Model):
    """The chip of every NPU of the node."""

    name: str
    """The chip's name, as the driver reports it."""
    ai_cores: int | None = None
    """The number of AI cores in one NPU."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """The memory of one NPU, in MiB."""
    soc: str | None = None
    """CANN's name for the variant, such as Ascend950PR_9599."""
    architecture: int | None = None
    """CANN's NpuArch, which is 3510 on A5."""
    vector_cores: int | None = None
    """The number of vector cores in one NPU."""
    l2_mib: int | None = Field(None, alias="l2MiB")
    """The L2 cache of one NPU."""
    buffers_kib: BufferSizes | None = Field(None, alias="buffersKiB")
    source: str | None = None
    """The source of the figures that the driver does not report: platform-file (CANN's file) or table (built in)."""


class DriverStatus(Model):
    """Where the agent reads the node's hardware from."""

    source: Literal["dcmi", "rootinfo", "simulated"]
    """One of dcmi (libdcmi.so), rootinfo (the root-info file) or simulated."""
    version: str | None = None
    """The driver's version."""


class TopologyStatus(Model):
    """The topology file that reach was resolved against."""

    path: str
    """The file's path on the node."""
    digest: Digest
    """The digest of the file's content. All nodes of a job must have the same digest."""


class Summary(Model):
    """Figures for the columns of kubectl get."""

    npus: int = 0
    """How many NPUs the node should have."""
    healthy: int = 0
    """How many NPUs are Healthy."""
    allocated: int = 0
    """How many NPUs are allocated to pods."""
    networks: str = ""
    """The networks on which every NPU has an address."""


class NPUNodeStatus(Model):
    """The state of the node's NPUs. The node's agent writes it. While that is down, the operator sets Ready."""

    product: str | None = None
    """The hardware's product name, as in the label accelerator-type. Some boards have none."""
    mainboard: str | None = None
    """The mainboard's id, in hexadecimal."""
    chip: ChipStatus | None = None
    driver: DriverStatus | None = None
    topology: TopologyStatus | None = None
    super_pod_id: Place | None = None
    """The id of the node's super pod. It is absent if the node is in no super pod."""
    rack_id: Place | None = None
    """The id of the node's rack. It is absent if the rack is not known."""
    server_index: Place | None = None
    """The driver's number for this server."""
    npus: tuple[NpuStatus, ...] = Field((), max_length=MAX_NPUS)
    allocations: tuple[Allocation, ...] = ()
    interface: Annotated[Interface, _any_case(Interface)] | None = None
    """How new pods get whole NPUs: DevicePlugin, which is the default, DRA, or None while the node offers neither."""
    sharing: SharingStatus | None = None
    faults: tuple[Fault, ...] = Field((), max_length=1024)
    summary: Summary = Summary()
    heartbeat_seconds: int | None = Field(None, ge=1, le=3600)
    """How often the agent renews its Lease. It is absent if the agent sends no heartbeat."""
    conditions: tuple[Condition, ...] = ()

    @property
    def usable_npus(self) -> int:
        """How many NPUs are healthy and not shared."""
        shared = self.sharing.npus if self.sharing else ()
        return self.summary.healthy - sum(
            npu.health is Health.HEALTHY for npu in self.npus if npu.physical_id in shared
        )

    @property
    def problem(self) -> str | None:
        """The reason why no new table should use this node, or None if there is none."""
        ready = meta.find(self.conditions, READY)
        if ready is None:
            return "has no report from its agent yet"
        return None if ready.holds else f"is not ready: {ready.message}"


class NPUNode(Model):
    """The NPUs of the node of the same name: their ids, health, addresses and links, and who holds them."""

    metadata: Metadata
    status: NPUNodeStatus = NPUNodeStatus()

    def fabric(self, npus: Npus | None = None) -> NodeFabric:
        """Raises UserError for an entry that HCCL would reject. Pass `npus` if they have already been parsed."""
        status = self.status
        return NodeFabric(
            self.metadata.name,
            npus or (npu.npu() for npu in sorted(status.npus, key=lambda npu: npu.physical_id)),
            status.super_pod_id,
            status.rack_id,
            status.topology.digest if status.topology else None,
        )
