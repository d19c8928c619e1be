"""Counts the room for pods with shares of NPUs, for `a5ctl plan`. They join no gang, and the scheduler places them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.errors import counted
from a5_operator.placement import fit
from a5_operator.placement.manifests import SharingWorkload
from a5_operator.placement.nodeinfo import Hardware, NodeInfo
from a5_operator.placement.request import Request
from a5_operator.workloads.needs import Needs


class Room(NamedTuple):
    workload: SharingWorkload
    pods: int
    """How many of its pods fit."""
    free_shares: int
    """On all nodes, once the earlier workloads have theirs."""
    is_offered: bool
    """Whether any node offers shares, free or not."""

    @property
    def fits(self) -> bool:
        return self.pods == self.workload.pods

    def __str__(self) -> str:
        asked, free = counted(self.workload.pods, "pod"), counted(self.free_shares, "free share")
        if self.fits:
            return f"{asked} with {keys.SHARED_RESOURCE}. The cluster has {free}."
        if not self.is_offered:
            return (
                f"No node offers shares for its {asked}. An admin must set the chart value sharing.enabled, and name "
                f"NPUs in a node's annotation {keys.SHARED_NPUS}. If that is done, see the NPUNode's condition "
                "SharingReady."
            )
        shares = sum(count * dict(each.resources).get(keys.SHARED_RESOURCE, 0) for count, each in self.workload.roles)
        why = ", but their nodes are closed to these pods or short of other resources" * (self.free_shares >= shares)
        return f"There is room for {self.pods:,} of {asked} with {keys.SHARED_RESOURCE}. The cluster has {free}{why}."


def place(
    node_infos: Iterable[NodeInfo], in_use: Mapping[str, int], workloads: Iterable[SharingWorkload]
) -> Iterator[Room]:
    """`in_use` has the shares that each NPUNode lists as held, since a snapshot need not have the pods.

    The pods that fit take their shares even if the others do not, as they would in the cluster.
    """
    nodes = []
    for info in node_infos:
        if offered := info.node.allocatable.get(keys.SHARED_RESOURCE, 0):
            left = Counter(info.remaining)
            unheld = offered - in_use.get(info.node.name, 0)
            left[keys.SHARED_RESOURCE] = max(min(left[keys.SHARED_RESOURCE], unheld), 0)
            nodes.append((info, left))
    for workload in workloads:
        free = sum(left[keys.SHARED_RESOURCE] for _, left in nodes)
        yield Room(workload, sum(_take(nodes, count, needs) for count, needs in workload.roles), free, bool(nodes))


def _take(nodes: list[tuple[NodeInfo, Counter[str]]], pods: int, needs: Needs) -> int:
    """Subtracts as many of the pods as fit from what the nodes have left, and returns their number."""
    placed, asked = 0, {"pods": 1, **{name: amount for name, amount in needs.resources if amount}}
    for info, left in nodes:
        # The scheduler knows only the Node, so what the NPUNode says of the hardware does not count.
        if not fit.filter_node(info.node, Hardware(), Request(pods, needs)):
            count = max(min(pods - placed, *(left[name] // amount for name, amount in asked.items())), 0)
            left.subtract({name: count * amount for name, amount in asked.items()})
            placed += count
    return placed
