"""NPUProbe, which says whom a node probes and what it found, and NetworkFault, which says what that points to."""

from enum import StrEnum

from pydantic import Field

from a5_operator.api.meta import MAX_MESSAGE, Metadata, Model, Name
from a5_operator.fabric.ids import MAX_DEVICE_ID, PhysicalId
from a5_operator.fabric.levels import Network

PROBES = "npuprobes"
MAX_PAIRS = 48
"""For each NPU: what the driver's one task holds."""
MAX_TARGETS = 2 * MAX_PAIRS * (MAX_DEVICE_ID + 1)


class Target(Model):
    """One address of an NPU of this node probes one of a peer."""

    network: Network
    """The one that the probes cross."""
    npu: PhysicalId = Field(ge=0, le=MAX_DEVICE_ID)
    """The sender's physical id."""
    plane: str
    """For a direct wire, # and its position in the topology file's edge_list."""
    peer_node: Name
    """The name of the peer's node."""
    peer_npu: PhysicalId = Field(ge=0, le=MAX_DEVICE_ID)
    """The peer's physical id."""
    address: str = Field("", max_length=64)
    """The peer's. Empty for a direct wire, whose ports only the node's topology file knows."""


class NPUProbeSpec(Model):
    """Written by the operator."""

    period_seconds: float = Field(10, ge=0.1)
    """How often results are gathered."""
    targets: tuple[Target, ...] = Field((), max_length=MAX_TARGETS)
    wired_addresses: dict[str, str] = Field(default_factory=dict)
    """Of the NPUs of other nodes that are wired directly to this one's, by local id/die/port."""


class LevelState(StrEnum):
    PROBING = "Probing"
    NO_PEERS = "NoPeers"
    NOT_SUPPORTED = "NotSupported"
    FAILED = "Failed"
    REFUSED = "Refused"


class LevelReport(Model):
    """Whether a network is probed. In any state but Probing, nothing is known of it."""

    network: Network
    """The one that this entry is for."""
    state: LevelState
    """Only Probing gives results."""
    message: str = Field("", max_length=MAX_MESSAGE)
    """The state's cause in words."""


class Symptom(StrEnum):
    DEAD = "Dead"
    LOSSY = "Lossy"
    SLOW = "Slow"


class FailingPair(Model):
    """A target that fails, with the figures of the period in which that was found."""

    pair: str
    """Written network npu plane peerNode peerNpu."""
    symptom: Symptom
    """How it fails."""
    loss_percent: int = Field(ge=0, le=100)
    """Of the probes sent."""
    delay_microseconds: int | None = None
    """The round trip."""


class NPUProbeStatus(Model):
    """Written by the node's agent alone, and only when a state changes."""

    observed_generation: int | None = None
    """The metadata.generation whose targets these results are for."""
    summary: str = ""
    """The results in a few words."""
    levels: tuple[LevelReport, ...] = Field((), max_length=len(Network))
    failing: tuple[FailingPair, ...] = Field((), max_length=MAX_TARGETS)
    unproven: tuple[str, ...] = Field((), max_length=MAX_TARGETS)
    """The pairs on probed networks that have no result. All others that are not failing have answered."""
    uboe_eids: dict[str, str] = Field(default_factory=dict)
    """By IP address. The driver probes by EID, and a rank table has only the address."""


class NPUProbe(Model):
    """The network probes of the node of the same name."""

    metadata: Metadata
    spec: NPUProbeSpec = NPUProbeSpec()
    status: NPUProbeStatus = NPUProbeStatus()


class Scope(StrEnum):
    PORT = "Port"
    NPU = "NPU"
    NODE = "Node"
    RACK = "Rack"
    SUPER_POD = "SuperPod"


class NetworkFaultSpec(Model):
    """Written by the operator."""

    network: Network
    """The one that is suspected."""
    nodes: tuple[Name, ...]
    """The nodes that new jobs avoid if they need this network."""
    message: str = Field("", max_length=MAX_MESSAGE)
    """The finding in words."""
    scope: Scope = Scope.NODE
    """How large the part is."""
    suspect: str = ""
    """The part in words, such as: plane 0 of npu-3 of node-7."""


class NetworkFault(Model):
    """A part of a network that failing probes point to. It is deleted when they pass again."""

    metadata: Metadata
    spec: NetworkFaultSpec
