"""Nodes and requests for the planner, built without a cluster."""

from a5_operator.api import keys
from a5_operator.api.settings import Settings
from a5_operator.fabric.levels import Network
from a5_operator.placement import nodeinfo
from a5_operator.placement.request import Request
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.selectors import HOSTNAME


def node(name, super_pod=None, rack=None, *, busy=(), mesh_size=8, networks=(Network.UB, Network.ROCE), **hardware):
    """A node of 8 NPUs, of which a stranger's pod holds those in `busy`."""
    meshes = tuple(frozenset(range(start, start + mesh_size)) for start in range(0, 8, mesh_size))
    places = {
        HOSTNAME: name,
        keys.SUPER_POD_LABEL: super_pod,
        keys.RACK_LABEL: None if rack is None else f"{super_pod}-{rack}",
    }
    labels = {key: str(value) for key, value in places.items() if value is not None}
    return nodeinfo.of(
        nodeinfo.Node(name, {"pods": 110, keys.RESOURCE: 8}, labels),
        nodeinfo.Hardware(8, meshes, mesh_size, super_pod, rack, networks=frozenset(networks), **hardware),
        [nodeinfo.PodUsage(Needs(len(busy)), held=tuple(busy))] if busy else [],
    )


def cluster(*super_pods, **options):
    """Each argument lists the sizes of one super pod's racks. Nodes are named like `s0-r1-n2`."""
    return [
        node(f"s{super_pod}-r{rack}-n{index}", super_pod, rack, **options)
        for super_pod, racks in enumerate(super_pods)
        for rack, size in enumerate(racks)
        for index in range(size)
    ]


def request(pods, npus=8, **settings):
    return Request(pods, Needs(npus), Settings(**settings))
