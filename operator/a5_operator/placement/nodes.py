"""Parses Nodes, NPUNodes and NetworkFaults into what the planner needs."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from a5_operator import documents
from a5_operator.api import meta, npunode, reading
from a5_operator.api.meta import Condition, Json
from a5_operator.api.network import NetworkFault, NetworkFaultSpec
from a5_operator.api.reasons import Reason
from a5_operator.errors import UserError
from a5_operator.fabric import chips
from a5_operator.fabric.faults import Handling
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.levels import Layout, Network, NodeFabric, Npu
from a5_operator.fabric.products import Product
from a5_operator.placement import within_node
from a5_operator.placement.nodeinfo import CORDONED, MALFORMED, Hardware, Node, Unfit
from a5_operator.workloads import needs

NO_HARDWARE = Hardware(unfit=Unfit("without an NPUNode"))
_HEALTHY = npunode.Health.HEALTHY
_AGENT_DOWN: dict[str, str] = {
    Reason.AGENT_GONE: "whose agent is gone",
    Reason.AGENT_PAUSED: "whose agent is paused",
    Reason.AGENT_SILENT: "whose agent is silent",
}


@dataclass(frozen=True, slots=True)
class NPUNodeInfo:
    """A parsed NPUNode."""

    fabric: NodeFabric
    hardware: Hardware
    allocations: Mapping[str, tuple[PhysicalId, ...]] = field(default_factory=dict)
    """The NPUs that each pod holds, by pod UID."""
    problem: str | None = None
    """Why this node must not be used for a new rank table."""
    faults: tuple[npunode.Fault, ...] = ()
    heartbeat_seconds: int | None = None
    agent_down: Condition | None = None
    shares_in_use: int = 0


def parse_npu_node(body: Json) -> NPUNodeInfo:
    """A malformed NPUNode makes its node unusable, and raises no error."""
    try:
        status, fabric = reading.read(body)
        if not _has_reach(fabric.npus.layout):
            raise UserError("a level has no reach, so its links cannot be checked")
    except UserError as error:
        hardware = Hardware(unfit=Unfit(MALFORMED, str(error)))
        return NPUNodeInfo(NodeFabric(body["metadata"]["name"], ()), hardware, problem=f"is malformed: {error}")
    allocations = {found.pod_uid: tuple(sorted(found.npus)) for found in status.allocations}
    return NPUNodeInfo(
        fabric,
        _hardware(status, fabric),
        allocations,
        status.problem,
        status.faults,
        status.heartbeat_seconds,
        npunode.agent_down(status.conditions),
        len(status.sharing.holders) if status.sharing else 0,
    )


@functools.lru_cache(maxsize=256)
def _has_reach(layout: Layout) -> bool:
    return all(level.reach for npu in layout.npus for level in npu.levels)


def _hardware(status: npunode.NPUNodeStatus, fabric: NodeFabric) -> Hardware:
    healthy = frozenset([npu.physical_id for npu in status.npus if npu.health is _HEALTHY])
    shared = frozenset(status.sharing.npus if status.sharing else ()).intersection(fabric.npus.layout.physical_ids)
    usable = healthy - shared
    interface = status.interface or npunode.Interface.DEVICE_PLUGIN
    numa_nodes = [(npu.physical_id, npu.numa_node) for npu in status.npus] if interface is npunode.Interface.DRA else []
    common = _common_hardware(fabric.npus.layout, usable, tuple(numa_nodes))
    unfit, stack = common.unfit, None
    if down := npunode.agent_down(status.conditions):
        unfit = Unfit(_AGENT_DOWN[down.reason], down.message.rstrip("."))
    elif status.problem:
        unfit = Unfit("whose agent is not serving", f"its NPUNode {status.problem}".rstrip("."))
    if healthy and status.product == Product.STACKING_850:
        first = next(npu for npu in fabric.npus.layout.npus if npu.physical_id in healthy)
        stack = fabric.npus.instance_of(first.on[Network.MESH])
    ports = [fault for fault in status.faults if fault.npu in usable and fault.level != Handling.NOT_HANDLED]
    return Hardware(
        npus=max(status.summary.npus, len(fabric.npus)),
        meshes=common.meshes,
        mesh_size=common.mesh_size,
        networks=common.networks,
        lacks=common.lacks,
        super_pod=fabric.super_pod_id,
        rack=fabric.rack_id,
        stack=stack,
        suspects={fault.network: f"npu-{fault.npu} has fault {fault.code}" for fault in ports if fault.network},
        kind=(fabric.topology_digest or "", (status.driver and status.driver.version) or "", _variant(status.chip)),
        unfit=unfit,
        shared=shared,
        healthy_shared=healthy & shared,
        interface=interface,
    )


@functools.lru_cache(maxsize=256)
def _common_hardware(
    layout: Layout, usable_ids: frozenset[PhysicalId], numa_nodes: tuple[tuple[PhysicalId, int | None], ...]
) -> Hardware:
    """Returns the fields that all nodes with this layout and these usable NPUs have in common."""
    # An unhealthy or shared NPU is in no table, so what it lacks does not matter.
    usable = [npu for npu in layout.npus if npu.physical_id in usable_ids]
    lacks = {network: missing for network in Network if (missing := _missing_address(usable, network))}
    unfit = None
    for network in (Network.MESH, Network.UB):
        # A rank table with a missing address would be refused. A level that the product does not have is not missing.
        levels = [npu.on[network] for npu in usable if network in npu.on]
        if network in lacks and any(level.addresses or level.missing for level in levels):
            unfit = unfit or Unfit("lacking an address", lacks[network])
    meshes = sorted(within_node.groups_of(layout.npus, dict(numa_nodes)), key=min)
    return Hardware(
        meshes=tuple(mesh & usable_ids for mesh in meshes),
        mesh_size=max(map(len, within_node.groups_of(layout.npus, {})), default=0),
        networks=frozenset(Network).difference(lacks),
        lacks=lacks,
        unfit=unfit,
    )


def _variant(chip: npunode.ChipStatus | None) -> str:
    """If the driver does not name the variant, the count of cores tells most variants apart."""
    if chip is None or not chip.soc:
        return f"{chip.name} {chip.ai_cores}" if chip else ""
    return _canonical_soc(chip.soc)


@functools.lru_cache(maxsize=256)
def _canonical_soc(soc: str) -> str:
    """Different driver versions have different names for one variant."""
    design = chips.lookup(soc)
    return design.soc if design and design.soc else soc


def _missing_address(npus: list[Npu], network: Network) -> str | None:
    most = max((len(npu.on[network].addresses) for npu in npus if network in npu.on), default=0)
    for npu in npus:
        level = npu.on.get(network)
        wired = level and level.reach and (network is Network.MESH or level.reach.planes)
        if level is None or not wired or len(level.addresses) < max(most, 1):
            cause = f": {level.missing}" if level and level.missing else ""
            return (
                f"npu-{npu.physical_id} lacks an address in rank_addr_list of layer {network.layer} ({network}){cause}"
            )
    return None


def parse_node(body: Json) -> Node:
    metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
    ready: Json = next((found for found in status.get("conditions") or () if found["type"] == "Ready"), {})
    unfit, lost_since = None, None
    if ready.get("status") != "True":
        unfit, lost_since = Unfit("not ready"), meta.unix_time(ready.get("lastTransitionTime"))
    elif metadata.get("deletionTimestamp"):
        unfit = Unfit(CORDONED.reason, "it is being deleted")
    elif spec.get("unschedulable"):
        unfit = CORDONED
    taints = [needs.Taint(each["key"], each.get("value") or "", each["effect"]) for each in spec.get("taints") or ()]
    return Node(
        metadata["name"],
        {name: needs.amount(name, text) for name, text in (status.get("allocatable") or {}).items()},
        metadata.get("labels") or {},
        tuple(taint for taint in taints if taint.effect != "PreferNoSchedule"),
        unfit,
        lost_since,
        tuple(taint for taint in taints if taint.effect == "PreferNoSchedule"),
    )


def parse_network_fault(body: Json) -> NetworkFaultSpec | None:
    """Returns None for a malformed NetworkFault."""
    with contextlib.suppress(UserError):
        return documents.validate(NetworkFault, body).spec
    return None


def with_suspects(
    npu_nodes: Mapping[str, NPUNodeInfo], faults: Iterable[NetworkFaultSpec | None]
) -> dict[str, NPUNodeInfo]:
    """Adds each fault's network to the suspects of its nodes."""
    found = dict(npu_nodes)
    for fault in filter(None, faults):
        for name in found.keys() & fault.nodes:
            hardware = found[name].hardware
            suspects = {fault.network: fault.message.rstrip("."), **hardware.suspects}
            found[name] = replace(found[name], hardware=replace(hardware, suspects=suspects))
    return found


def parse_namespace(body: Json) -> Mapping[str, str]:
    return {**(body["metadata"].get("labels") or {}), "kubernetes.io/metadata.name": body["metadata"]["name"]}
