"""Finds the nodes that each pod set of a job could use if it were alone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from a5_operator.placement import filtering, fit
from a5_operator.placement.constraints import Blocks, Constraints
from a5_operator.placement.filtering import Exclusion, FilterResult
from a5_operator.placement.nodeinfo import Node
from a5_operator.placement.packing import FeasibleNode
from a5_operator.placement.request import Request
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.selectors import HOSTNAME, NodeTerm

Nodes = Mapping[str, FeasibleNode]


class Candidates:
    """Pod sets that differ only in their terms or their volumes share the work of filtering."""

    def __init__(self, snapshot: Snapshot, request: Request, constraints: Constraints, spares: int) -> None:
        self._snapshot, self._request, self._spares = snapshot, request, spares
        self._constraints = constraints._replace(blocks=Blocks(1, 1), relaxed=())
        self._filtered: dict[Needs, tuple[list[FilterResult], Nodes]] = {}
        self._by_host: dict[str, list[str]] = defaultdict(list)
        self._of_set = [self._narrow(each.needs) for each in request.sets]

    def __getitem__(self, pod_set: int) -> Nodes:
        return self._of_set[pod_set]

    def of_any_set(self) -> dict[str, FeasibleNode]:
        found: dict[str, FeasibleNode] = {}
        for nodes in {id(nodes): nodes for nodes in self._of_set}.values():
            found |= nodes
        return found

    def exclusions(self, pod_set: int) -> list[Mapping[str, Exclusion]]:
        needs = self._request.sets[pod_set].needs
        results, nodes = self._filter(needs)
        request, dropped = self._request.alike(needs), nodes.keys() - self[pod_set].keys()
        infos = (nodes[name].info for name in dropped)
        unfit = (
            (info.node.name, fit.filter_node(info.node, info.hardware, request) or fit.NOT_SELECTED) for info in infos
        )
        return [*(result.exclusions for result in results), filtering.by_reason(unfit)]

    def _filter(self, needs: Needs) -> tuple[list[FilterResult], Nodes]:
        plain = needs.without_terms()
        if plain not in self._filtered:
            results = filtering.filter_shards(
                self._snapshot, self._request.alike(plain), self._constraints, self._spares
            )
            self._filtered[plain] = results, {node.name: node for result in results for node in result.feasible.nodes}
        return self._filtered[plain]

    def _narrow(self, needs: Needs) -> Nodes:
        _, nodes = self._filter(needs)
        if not needs.volumes and not needs.enforced:
            return nodes
        # Each pod of a StatefulSet may have a local volume, and must not cost a pass over all nodes.
        local = next((volume for volume in needs.volumes if not volume.terms), None)
        found = {}
        for name in self._names(local.hosts) if local else nodes:
            if (node := nodes.get(name)) and _is_preferred(node.info.node, needs):
                most = min([node.slots, *(volume.most_pods(name, node.info.node.labels) for volume in needs.volumes)])
                if most:
                    found[name] = node._replace(slots=int(most))
        return found

    def _names(self, hosts: Iterable[str]) -> list[str]:
        if not self._by_host:
            for name, info in self._snapshot.items():
                self._by_host[info.node.labels.get(HOSTNAME, "")].append(name)
        return [name for host in hosts for name in self._by_host.get(host, ())]


def _is_preferred(node: Node, needs: Needs) -> bool:
    return not any(
        needs.untolerated(node.soft_taints)
        if rule is None
        else isinstance(rule, NodeTerm) and not rule.holds(node.name, node.labels)
        for _, rule, _ in needs.enforced
    )
