"""Finds the nodes that each pod set of a job could use if it were alone."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from a5_operator.placement import filtering, fit, local_volumes
from a5_operator.placement.constraints import Blocks, Constraints
from a5_operator.placement.filtering import Exclusion, FilterResult
from a5_operator.placement.nodeinfo import Node, NodeInfo, Unfit
from a5_operator.placement.packing import FeasibleNode
from a5_operator.placement.parts import Domain, super_pod_of
from a5_operator.placement.request import PodSetRequest, Request
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.selectors import HOSTNAME, NodeTerm

Nodes = Mapping[str, FeasibleNode]
Scope = Collection[str]
"""The names of the nodes that may be used."""


class DomainInfo(NamedTuple):
    place: Hashable
    names: Scope
    free: int
    super_pods: set[Hashable]

    @classmethod
    def of(cls, place: Hashable, nodes: Nodes) -> "DomainInfo":
        found = nodes.values()
        return cls(place, nodes, sum(node.free for node in found), {super_pod_of(node.info) for node in found})


class Candidates:
    """Pod sets that differ only in their terms or their volumes share the work of filtering."""

    def __init__(
        self, snapshot: Snapshot, request: Request, sets: Sequence[PodSetRequest], constraints: Constraints, spares: int
    ) -> None:
        self._snapshot, self._request, self._sets, self._spares = snapshot, request, sets, spares
        self._constraints = constraints._replace(blocks=Blocks(1, 1), relaxed=())
        self._filtered: dict[Needs, tuple[list[FilterResult], Nodes]] = {}
        self._by_host: dict[str, list[str]] = defaultdict(list)
        self._slots: dict[int, int] = {}
        self._by_domain: dict[Domain, dict[Hashable, list[FeasibleNode]]] = {}
        self._domains: dict[Hashable, tuple[Scope, list[DomainInfo]]] = {}
        self._of_set = [self._narrow(each.needs) for each in sets]

    def __getitem__(self, pod_set: int) -> Nodes:
        return self._of_set[pod_set]

    @functools.cached_property
    def of_any_set(self) -> dict[str, FeasibleNode]:
        found: dict[str, FeasibleNode] = {}
        for nodes in {id(nodes): nodes for nodes in self._of_set}.values():
            found |= nodes
        return found

    def of_sets(self, pod_sets: Iterable[int]) -> Scope:
        distinct = {id(self[index]): self[index] for index in pod_sets}
        return next(iter(distinct.values())) if len(distinct) == 1 else set[str]().union(*distinct.values())

    def slots(self, pod_set: int) -> int:
        nodes = self[pod_set]
        if id(nodes) not in self._slots:
            self._slots[id(nodes)] = sum(node.slots for node in nodes.values())
        return self._slots[id(nodes)]

    def around(self, info: NodeInfo, domain: Domain, scope: Scope) -> Scope:
        """Returns the candidates of the scope that are in this node's domain."""
        if domain not in self._by_domain:
            self._by_domain[domain] = _divided(self.of_any_set.values(), domain)
        return {node.name for node in self._by_domain[domain].get(domain(info), ()) if node.name in scope}

    def domains(self, domain: Domain, wanted: Iterable[tuple[int, int]], scope: Scope) -> list[DomainInfo]:
        """Returns the domains that have so many slots for each of these pod sets. The fullest is first."""
        pods, distinct = Counter[int](), dict[int, Nodes]()
        for index, count in wanted:
            pods[id(self[index])] += count
            distinct[id(self[index])] = self[index]
        key = domain, frozenset(pods.items()), id(scope)
        if key not in self._domains:
            members: dict[Hashable, dict[str, FeasibleNode]] = defaultdict(dict)
            enough = Counter[Hashable]()
            for identity, nodes in distinct.items():
                for place, found in _divided(within(nodes, scope), domain).items():
                    enough[place] += sum(node.slots for node in found) >= pods[identity]
                    members[place].update((node.name, node) for node in found)
            infos = [DomainInfo.of(place, members[place]) for place in enough if enough[place] == len(distinct)]
            # The scope is kept with the result, so that no other object can get its id.
            self._domains[key] = scope, sorted(infos, key=lambda each: (each.free, min(each.names)))
        return self._domains[key][1]

    def exclusions(self, pod_set: int) -> list[Mapping[str, Exclusion]]:
        needs = self._sets[pod_set].needs
        results, nodes = self._filter(needs)
        request, dropped = self._request.alike(needs), nodes.keys() - self[pod_set].keys()
        outcomes = ((name, fit.slots(nodes[name].info, request, self._constraints.whole_meshes)) for name in dropped)
        unfit = ((name, each if isinstance(each, Unfit) else fit.NOT_SELECTED) for name, each in outcomes)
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
            if (node := nodes.get(name)) is None or not _allows(node.info.node, needs):
                continue
            if most := local_volumes.most_pods(node.info, needs, node.slots):
                found[name] = node._replace(slots=most)
        return found

    def _names(self, hosts: Iterable[str]) -> list[str]:
        if not self._by_host:
            for name, info in self._snapshot.items():
                self._by_host[info.node.labels.get(HOSTNAME, "")].append(name)
        return [name for host in hosts for name in self._by_host.get(host, ())]


def within(nodes: Nodes, scope: Scope) -> list[FeasibleNode]:
    if len(scope) < len(nodes):
        return [nodes[name] for name in scope if name in nodes]
    return [node for name, node in nodes.items() if name in scope]


def _divided(nodes: Iterable[FeasibleNode], domain: Domain) -> dict[Hashable, list[FeasibleNode]]:
    found = defaultdict(list)
    for node in nodes:
        found[domain(node.info)].append(node)
    return found


def _allows(node: Node, needs: Needs) -> bool:
    """Checks the volumes, and the preferences that this attempt treats as required."""
    if not all(volume.reaches(node.name, node.labels) for volume in needs.volumes):
        return False
    return not any(
        needs.untolerated(node.soft_taints)
        if rule is None
        else isinstance(rule, NodeTerm) and not rule.holds(node.name, node.labels)
        for _, rule, _ in needs.enforced
    )
