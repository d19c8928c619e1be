"""Finds how many of a job's pods one node can take, or why it can take none."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from a5_operator.api import keys
from a5_operator.api.npunode import Interface
from a5_operator.api.settings import ScaleOut
from a5_operator.placement import first_fit, local_volumes
from a5_operator.placement.first_fit import Backlog
from a5_operator.placement.nodeinfo import CORDONED, Hardware, Node, NodeInfo, PodUsage, Unfit
from a5_operator.placement.request import Request
from a5_operator.workloads import ports
from a5_operator.workloads.needs import Needs, Taint

CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
NOT_SELECTED = Unfit("not matching the node selector or affinity")
_TOO_FEW_NPUS = Unfit("with too few free NPUs")
_AGENT_DISCONNECTED = Unfit("whose agent is silent")
_UNDER_VALIDATION = Unfit("reserved by a5ctl validate")
_NO_FREE_VOLUME = Unfit("with too few free local volumes")
_SPLIT = Unfit("with their free NPUs split between meshes")
_NO_MESH_FOR_CLAIM = Unfit("on which no mesh has the free NPUs that the claim's constraints ask for")
_CLAIM_SPLIT = Unfit("on which the scheduler would split the claim between meshes", "give the claim a mesh constraint")
_OTHER_INTERFACE = {
    Interface.DEVICE_PLUGIN: Unfit(f"offering NPUs as {keys.RESOURCE} and not to claims"),
    Interface.DRA: Unfit(f"offering NPUs to claims and not as {keys.RESOURCE}", "ask for them with a claim"),
    Interface.NONE: Unfit("offering NPUs to no new pod", "see its NPUNode's condition InterfaceReady"),
}
# Looking up an enum member is slow, and these are used for every node.
_AUTO, _DRA, _DEVICE_PLUGIN = ScaleOut.AUTO, Interface.DRA, Interface.DEVICE_PLUGIN


def wrong_interface(hardware: Hardware, needs: Needs) -> Unfit | None:
    """The scheduler counts claims and huawei.com/npu apart, so a node offers its whole NPUs in only one way."""
    is_right = hardware.interface is (_DRA if needs.claim else _DEVICE_PLUGIN)
    return None if is_right else _OTHER_INTERFACE[hardware.interface]


def filter_node(node: Node, hardware: Hardware, request: Request) -> Unfit | None:
    """Returns what would keep the job off the node even if the node were empty."""
    needs = request.needs
    if (needs.node_selector or needs.node_terms is not None) and not needs.selects(node.name, node.labels):
        return NOT_SELECTED
    if node.unfit and (node.unfit is not CORDONED or needs.untolerated([CORDON])):
        return node.unfit
    if hardware.unfit:
        return hardware.unfit
    # A job that tolerates every taint must stay off too, since the node's quarantined NPUs now count as healthy.
    if node.taints and node.under_validation and all(each.key != keys.VALIDATION for each in needs.tolerations):
        return _UNDER_VALIDATION
    if node.taints and (taint := needs.untolerated(node.taints)):
        return Unfit("with an untolerated taint", taint.key)
    for volume in needs.volumes:
        if not volume.reaches(node.name, node.labels):
            return Unfit("that cannot reach a volume", f"claim {volume.claim}")
    if node.name in request.avoid:
        return Unfit("on which a pod of this job could not bind, did not end, or hung")
    return wrong_interface(hardware, needs) or _filter_hardware(hardware, request)


def _filter_hardware(hardware: Hardware, request: Request) -> Unfit | None:
    needs = request.needs
    if needs.npus > hardware.npus:
        return Unfit("with fewer NPUs than a pod asks for", f"has {hardware.npus}")
    if needs.privileged and needs.npus < hardware.npus:
        return Unfit("larger than the privileged pod, which would see all their NPUs", f"has {hardware.npus}")
    if hardware.shared and needs.npus > hardware.whole_npus:
        return Unfit("with too few NPUs that are not shared", f"shares {len(hardware.shared)} of {hardware.npus}")
    asked = request.settings.scale_out
    if asked is not _AUTO and hardware.networks.isdisjoint(asked.candidates):
        return Unfit(f"without scale-out {asked}", hardware.lacks.get(asked.candidates[0], ""))
    return None


def slots(info: NodeInfo, request: Request, whole_meshes: bool) -> int | Unfit:
    """Returns how many of the job's pods the node can take, which is at least 1, or why it can take none.

    Pod affinity and topology spread depend on other nodes too, so `interpod` checks those.
    """
    needs, hardware = request.needs, info.hardware
    if unfit := filter_node(info.node, hardware, request):
        return unfit
    count = sum(info.free) // needs.npus
    if not count:
        healthy = hardware.usable_npus
        return (
            _TOO_FEW_NPUS
            if healthy >= needs.npus
            else Unfit("with unhealthy NPUs", f"{healthy} of {hardware.whole_npus} healthy")
        )
    remaining, resources = info.remaining, (("pods", 1), (keys.RESOURCE, needs.npus), *needs.resources)
    if info.backlog is not None:
        if isinstance(room := _claim_slots(info.backlog, hardware, needs, whole_meshes), Unfit):
            return room
        count, resources = room, (("pods", 1), *needs.resources)
    elif whole_meshes and len(info.free) > 1 and not (count := _mesh_slots(info, needs.npus)):
        return _SPLIT
    elif info.node.allocatable.get(keys.RESOURCE) == 0:
        return _AGENT_DISCONNECTED  # Kubelet reports no allocatable NPUs while the device plugin is disconnected.
    for resource, amount in resources:
        if (left := remaining.get(resource, 0)) < count * amount:
            if left < amount:
                return Unfit(f"short of {resource}")
            count = left // amount
    if (needs.host_ports or needs.job_ports) and (port := _port_in_use(info, needs)):
        return Unfit("with a host port in use", port)
    if needs.volumes and not (count := local_volumes.most_pods(info, needs, count)):
        return _NO_FREE_VOLUME
    return 1 if needs.host_ports else count


def with_own_pods(info: NodeInfo, own: Sequence[Needs]) -> NodeInfo:
    """Adds pods of the job that is being planned. Those may share the ports of their launcher and of HCCL."""
    return info.with_pods((*info.pods, *(PodUsage(replace(each, job_ports=())) for each in own)))


def fitting_ranks(
    nodes: Sequence[NodeInfo | None], request: Request, whole_meshes: bool, last: frozenset[int] = frozenset()
) -> dict[int, NodeInfo]:
    """Returns the pod ranks that fit on these nodes, judging each node by itself. Those in `last` give way first."""
    by_node = defaultdict(list)
    for rank in sorted(range(request.pods), key=last.__contains__):
        if info := nodes[rank]:
            by_node[info.node.name].append((rank, info))
    alike, set_of_rank = [request.alike(each.needs) for each in request.sets], request.set_of_rank
    found = {}
    for pairs in by_node.values():
        info, own = pairs[0][1], list[Needs]()
        for index, members in itertools.groupby(pairs, lambda pair: set_of_rank[pair[0]]):
            count = slots(with_own_pods(info, own) if own else info, alike[index], whole_meshes)
            for rank, _ in itertools.islice(members, 0 if isinstance(count, Unfit) else count):
                found[rank] = info
                own.append(alike[index].needs)
    return found


def _mesh_slots(info: NodeInfo, npus: int) -> int:
    """A small pod stays in one mesh, and a multiple of the mesh size takes whole meshes. Other pods take any NPUs."""
    size = info.hardware.mesh_size
    if npus <= size:
        return sum(free // npus for free in info.free)
    return info.free.count(size) * size // npus if npus % size == 0 else sum(info.free) // npus


def _claim_slots(backlog: Backlog, hardware: Hardware, needs: Needs, whole_meshes: bool) -> int | Unfit:
    """Nothing steers the scheduler to a mesh, so a node counts only if its first fit is a good one."""
    demand = first_fit.demand_of(needs)
    mesh_size = hardware.mesh_size if whole_meshes and hardware.mesh_size < hardware.npus else None
    return backlog.room_for(demand, mesh_size) or (
        _CLAIM_SPLIT if backlog.room_for(demand, None) else _NO_MESH_FOR_CLAIM
    )


def _port_in_use(info: NodeInfo, needs: Needs) -> str | None:
    others = (pod.needs for pod in info.pods if pod.needs.host_ports or pod.needs.job_ports)
    found = (ports.shared(needs.host_ports, needs.job_ports, each.host_ports, each.job_ports) for each in others)
    return next(filter(None, found), None)
