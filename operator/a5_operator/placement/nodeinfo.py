"""A node as the planner sees it: its hardware, the pods on it, and the resources that are left."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.levels import Network
from a5_operator.placement import within_node
from a5_operator.workloads.needs import Needs, Taint


class Unfit(NamedTuple):
    """Why a node cannot take a job's pods."""

    reason: str
    """A phrase that follows a count of nodes, as in "3 cordoned"."""
    detail: str = ""


CORDONED = Unfit("cordoned")
"""Unlike a node that is unfit in any other way, this one takes the pods that tolerate it."""
MALFORMED = "with a malformed NPUNode"


@dataclass(frozen=True, slots=True)
class Hardware:
    """What the planner needs from an NPUNode."""

    npus: int = 0
    meshes: tuple[frozenset[PhysicalId], ...] = ()
    """The healthy NPUs of each mesh that are not shared. Cards without links count as one mesh."""
    mesh_size: int = 0
    super_pod: int | None = None
    rack: int | None = None
    stack: str | None = None
    networks: frozenset[Network] = frozenset()
    """The networks on which every NPU has a wired address."""
    lacks: Mapping[Network, str] = field(default_factory=dict)
    """For each other network, an NPU that is not on it."""
    suspects: Mapping[Network, str] = field(default_factory=dict)
    """The networks on which a port has failed or probes are lost, and why."""
    kind: tuple[str, ...] = ()
    """The topology file, the driver version and the chip variant. All nodes of one job must agree on them."""
    unfit: Unfit | None = None
    shared: frozenset[PhysicalId] = frozenset()
    """The NPUs that are divided into shares. No plan uses them."""
    healthy_shared: frozenset[PhysicalId] = frozenset()

    @property
    def whole_npus(self) -> int:
        """How many NPUs are not shared, whatever their health."""
        return self.npus - len(self.shared)

    @property
    def usable_npus(self) -> int:
        """How many NPUs are healthy and not shared."""
        return sum(map(len, self.meshes))

    @property
    def healthy(self) -> frozenset[PhysicalId]:
        return self.healthy_shared.union(*self.meshes)


@dataclass(frozen=True, slots=True)
class Node:
    """What the planner needs from a Node."""

    name: str
    allocatable: Mapping[str, int] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    unfit: Unfit | None = None
    lost_since: int | None = None
    """The Unix time since which the node has not been Ready."""
    soft_taints: tuple[Taint, ...] = ()
    """Those with the effect PreferNoSchedule."""

    @property
    def under_validation(self) -> bool:
        """Whether `a5ctl validate` has reserved the node."""
        return any(taint.key == keys.VALIDATION for taint in self.taints)

    @property
    def is_paused(self) -> bool:
        """Whether an administrator has stopped the node's agent."""
        return self.labels.get(keys.PAUSED) == "true"


@dataclass(frozen=True, slots=True)
class PodUsage:
    """A pod that is on a node, or for which a stored plan has reserved resources there."""

    needs: Needs
    job: Hashable = None
    """The job that the pod belongs to, or None if a5-operator does not manage it."""
    held: tuple[PhysicalId, ...] = ()
    """The pod's NPUs, once kubelet has chosen them."""
    namespace: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    reserved: bool = False
    terminated: bool = False
    """The pod has ended, but the NPUNode still lists its NPUs as allocated."""
    deleting: bool = False
    endless: bool = False
    """The pod is a server, which runs until someone removes it."""
    ends_at: int | None = None
    """The Unix time by which its job's deadline will have ended it."""
    started_at: int | None = None
    """The Unix time at which its job got its nodes. None for a pod that is terminating."""


@dataclass(frozen=True, slots=True)
class NodeInfo:
    node: Node
    hardware: Hardware
    pods: tuple[PodUsage, ...]
    free: tuple[int, ...]
    """The count of healthy, unclaimed NPUs in each mesh."""
    remaining: Mapping[str, int]
    """What is left of the allocatable resources."""

    @property
    def has_npus(self) -> bool:
        """A node whose agent has not reported still counts if kubelet or a label knows of its NPUs."""
        node, unfit = self.node, self.hardware.unfit
        has_signs = keys.RESOURCE in node.allocatable or keys.PRODUCT in node.labels
        return bool(self.hardware.npus or has_signs or (unfit and unfit.reason == MALFORMED))

    def with_pods(self, pods: Iterable[PodUsage]) -> "NodeInfo":
        return of(self.node, self.hardware, pods)

    def excluded(self, unfit: Unfit) -> "NodeInfo":
        """Returns the same node, marked so that no job can use it."""
        return NodeInfo(replace(self.node, unfit=unfit), self.hardware, self.pods, self.free, self.remaining)


def is_disconnected(node: Node, hardware: Hardware) -> bool:
    """Whether kubelet has lost the device plugin: it offers nothing, although the NPUNode lists healthy NPUs."""
    if any(hardware.meshes):
        return not node.allocatable.get(keys.RESOURCE)
    return bool(hardware.healthy_shared) and node.allocatable.get(keys.SHARED_RESOURCE) == 0


def of(node: Node, hardware: Hardware, pods: Iterable[PodUsage] = ()) -> NodeInfo:
    pods = tuple(pods)
    if not pods:
        return NodeInfo(node, hardware, (), tuple(map(len, hardware.meshes)), node.allocatable)
    free = set[PhysicalId]().union(*hardware.meshes).difference(*(pod.held for pod in pods))
    remaining = Counter(node.allocatable)
    for pod in pods:
        remaining.subtract({"pods": 1, keys.RESOURCE: pod.needs.npus, **dict(pod.needs.resources)})
        if pod.needs.npus > len(pod.held):
            # Kubelet asks the agent which NPUs to take, so the same function predicts them.
            free.difference_update(within_node.choose(pod.needs.npus - len(pod.held), free, (), hardware.meshes))
    return NodeInfo(node, hardware, pods, tuple(len(mesh & free) for mesh in hardware.meshes), dict(remaining))
