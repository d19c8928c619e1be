"""Keeps the instances of one inference service in one rack, or else in one super pod.

An instance that fits somewhere is planned again within a few domains: first those that have its siblings, then those
with the most room, since more siblings may come. Pods and stored plans have the service's label, so nothing is stored.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.placement import filtering, planner, search
from a5_operator.placement.constraints import allowed
from a5_operator.placement.nodeinfo import NodeInfo, Unfit
from a5_operator.placement.packing import FeasibleNode
from a5_operator.placement.request import Plan, Refusal, Request
from a5_operator.placement.snapshot import Shard, Snapshot

MAX_SIBLINGS = 8
"""So many of the siblings that wait behind an instance are tried beside it."""
_MAX_DOMAINS = 6
"""So many racks, and so many super pods, are tried at each step."""
_ELSEWHERE = Unfit("away from the service's other instances")


class Service(NamedTuple):
    namespace: str
    name: str


class Domain(NamedTuple):
    """A rack, or without one a whole super pod."""

    super_pod: int | None
    rack: int | None = None

    @classmethod
    def of(cls, info: NodeInfo) -> "Domain":
        return cls(info.hardware.super_pod, info.hardware.rack)


def of(request: Request) -> Service | None:
    names = map(_name, request.labels_by_rank or [each.labels for each in request.pod_sets] or [request.labels])
    return next((Service(request.namespace, name) for name in names if name), None)


def _name(labels: Mapping[str, str]) -> str | None:
    return labels.get(keys.SERVICE) or labels.get(keys.MINDCLUSTER_SERVICE)


@dataclass(frozen=True)
class Instance:
    snapshot: Snapshot
    service: Service
    request: Request
    plan: Callable[[Snapshot], Plan | Refusal]
    anywhere: Plan
    """The plan that it would get without the service."""
    siblings: Sequence[Request]
    """The service's instances that are planned next in this round."""
    spares: int
    previous: tuple[str, ...] = ()
    """In a repair, the node that each pod rank had."""

    def best_plan(self) -> Plan:
        found = self._beside_siblings() or (None if self.previous else self._with_room_for_siblings())
        return found if found and not self._keeps_a_sibling_out(found) else self.anywhere

    def _beside_siblings(self) -> Plan | None:
        homes = Counter[Domain]()
        for shard in self.snapshot.shards:
            homes.update(shard.cached(_npus_by_service).get(self.service, {}))
        if found := self._first_fit(self._with_free_npus(homes)):
            return found
        for super_pod in _largest(_by_super_pod(homes)):
            racks = () if self.previous else _largest(self._room(self._nodes(super_pod)))
            if found := self._first_fit(dict.fromkeys((*racks, super_pod))):
                return found
        return None

    def _with_free_npus(self, homes: Counter[Domain]) -> list[Domain]:
        """A large service has filled most of its racks, and those must not use up the tries."""
        least = 1 if self.previous else self.request.npus
        free = {rack: sum(sum(info.free) for info in self._nodes(rack)) for rack in homes}
        return _largest({rack: npus for rack, npus in homes.items() if free[rack] >= least})

    def _with_room_for_siblings(self) -> Plan | None:
        """Takes the first domain in which the most siblings fit too. Racks come before super pods."""
        room = self._room(None)
        best, most = None, -1
        for domain in dict.fromkeys((*_largest(room), *_largest(_by_super_pod(room)))):
            own = {rack: npus for rack, npus in room.items() if rack.super_pod == domain.super_pod}
            if found := self._first_fit([domain] if domain.rack is not None else [*_largest(own), domain]):
                fitting = self._siblings_that_fit(_with(Snapshot(self._nodes(domain)), self.request, found))
                if fitting > most:
                    best, most = found, fitting
                if most == len(self.siblings):
                    break
        return best

    def _siblings_that_fit(self, snapshot: Snapshot) -> int:
        count = 0
        for sibling in self.siblings:
            if isinstance(found := planner.plan(snapshot, sibling, self.spares), Plan):
                count, snapshot = count + 1, _with(snapshot, sibling, found)
        return count

    def _keeps_a_sibling_out(self, found: Plan) -> bool:
        """A small instance must not take a part of the only rack that a large one could have."""

        def fits_after(first: Plan, sibling: Request) -> bool:
            return isinstance(planner.plan(_with(self.snapshot, self.request, first), sibling, self.spares), Plan)

        others = set(self.siblings) - {self.request} if found != self.anywhere else ()
        return any(not fits_after(found, other) and fits_after(self.anywhere, other) for other in others)

    def _room(self, nodes: Iterable[NodeInfo] | None) -> dict[Domain, tuple[int, int]]:
        """Scores each rack by the free NPUs that the instance could use, and then by those of its super pod."""
        snapshot = self.snapshot if nodes is None else Snapshot(nodes)
        usable: dict[str, FeasibleNode] = {}
        for needs in {each.needs for each in self.request.sets}:
            alike = self.request.alike(needs)
            for result in filtering.filter_shards(snapshot, alike, allowed(alike)[-1], self.spares):
                usable |= {node.name: node for node in result.feasible.nodes}
        racks, super_pods = Counter[tuple[int | None, int | None]](), Counter[int | None]()
        for _, free, _, info in usable.values():
            # An idle node counts twice, since a sibling of any size can use it.
            score = free * 2 if free == info.hardware.npus else free
            racks[info.hardware.super_pod, info.hardware.rack] += score
            super_pods[info.hardware.super_pod] += score
        return {Domain(*rack): (score, super_pods[rack[0]]) for rack, score in racks.items() if rack != (None, None)}

    def _first_fit(self, domains: Iterable[Domain]) -> Plan | None:
        answers = (self.plan(self._only(domain)) for domain in domains)
        return next((found for found in answers if isinstance(found, Plan) and self._costs_no_more(found)), None)

    def _costs_no_more(self, found: Plan) -> bool:
        def costs(plan: Plan) -> Iterator[int]:
            nodes = [each.node for each in plan.assignments]
            yield len(plan.relaxed)
            yield sum(bool(self.snapshot[name].node.soft_taints) for name in set(nodes))
            if self.previous:
                yield from (plan.super_pods, plan.racks, sum(map(str.__ne__, nodes, self.previous)))

        return all(own <= other for own, other in zip(costs(found), costs(self.anywhere), strict=True))

    def _nodes(self, domain: Domain) -> list[NodeInfo]:
        return self.snapshot.shard_of(domain.super_pod).cached(_nodes_by_domain)[domain]

    def _only(self, domain: Domain) -> Snapshot:
        """Returns a snapshot in which the instance can use only the domain, and in a repair its own nodes."""
        nodes = {info.node.name: info for info in self._nodes(domain)}
        nodes |= {name: self.snapshot[name] for name in self.previous if name in self.snapshot}
        has_preferences = any(each.needs.preferences for each in self.request.sets)
        if not has_preferences and not search.is_needed(self.snapshot, self.request):
            return Snapshot(nodes.values(), self.snapshot.namespaces)
        # Affinity and spread count the pods on all nodes.
        return self.snapshot.map_shards(lambda shard: shard.cached(_closed)).updated(nodes)


def _largest(scores: Mapping[Domain, int] | Mapping[Domain, tuple[int, int]]) -> list[Domain]:
    by_place = sorted(scores, key=lambda domain: [-1 if number is None else number for number in domain])
    return sorted(by_place, key=lambda domain: scores[domain], reverse=True)[:_MAX_DOMAINS]


def _by_super_pod(scores: Mapping[Domain, int] | Mapping[Domain, tuple[int, int]]) -> Counter[Domain]:
    found = Counter[Domain]()
    for rack, score in scores.items():
        if rack.super_pod is not None:
            found[Domain(rack.super_pod)] += score if isinstance(score, int) else score[0]
    return found


def _with(snapshot: Snapshot, request: Request, plan: Plan) -> Snapshot:
    return snapshot.with_pods(plan.by_node(request.usages(None)))


def _closed(shard: Shard) -> Shard:
    return shard.updated({name: info.excluded(_ELSEWHERE) for name, info in shard.nodes.items()})


def _nodes_by_domain(shard: Shard) -> dict[Domain, list[NodeInfo]]:
    found = defaultdict(list)
    for info in shard.nodes.values():
        for domain in {Domain.of(info), Domain(info.hardware.super_pod)}:
            found[domain].append(info)
    return found


def _npus_by_service(shard: Shard) -> dict[Service, Counter[Domain]]:
    found: dict[Service, Counter[Domain]] = defaultdict(Counter)
    for info in shard.nodes.values():
        for pod in info.pods:
            if pod.needs.npus and not pod.deleting and (name := _name(pod.labels)) and Domain.of(info) != (None, None):
                found[Service(pod.namespace, name)][Domain.of(info)] += pod.needs.npus
    return found
