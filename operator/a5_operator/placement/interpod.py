"""Pod affinity, anti-affinity and topology spread, by the rules of the scheduler's plugins.

Our pin leaves the scheduler one node, and so one topology domain. It then takes any spread for even, which is why the
planner has to keep it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from a5_operator.placement.nodeinfo import Node, NodeInfo, PodUsage, Unfit
from a5_operator.placement.request import PodSetRequest, Request
from a5_operator.placement.snapshot import Shard, Snapshot
from a5_operator.workloads.needs import Needs, labels_read
from a5_operator.workloads.selectors import Selector, matches
from a5_operator.workloads.terms import PodAffinityTerm, SpreadConstraint

_AFFINITY = "ruled out by pod affinity"
_ANTI_AFFINITY = "ruled out by pod anti-affinity"
_EXISTING_ANTI_AFFINITY = "ruled out by another pod's anti-affinity"
_SPREAD = "ruled out by topology spread"
_PINNED = "with maxSkew matching pods, which is the most for one node under minDomains"

Placed = Sequence[tuple[PodSetRequest, Sequence[Node]]]
"""The job's own pods that have a node already."""


@dataclass(frozen=True)
class Limit:
    """A domain may have at most `max_skew` more matching pods than the floor."""

    key: str | None
    """The node label whose values are the domains. With None, each node is one."""
    counts: Mapping[str, int]
    max_skew: int
    counts_self: bool
    """The pods that are being placed match too."""
    reason: str
    follows_minimum: bool = False
    """The floor is the lowest count, and `counts` has every domain. Otherwise the floor is 0."""
    soft: bool = False
    """Domains that have no room do not hold the floor down."""

    def domain(self, node: Node) -> str | None:
        return node.name if self.key is None else node.labels.get(self.key)

    def hardened(self) -> "Limit":
        return replace(self, soft=False)

    def floor(self, counts: Mapping[str, int]) -> int:
        return min(counts.values(), default=0) if self.follows_minimum else 0

    def must_rise(self, pods: int) -> bool:
        return self.counts_self and self.follows_minimum and pods > len(self.counts) * self.max_skew

    def accepts(self, nodes: Iterable[Node]) -> bool:
        """If the end is within the skew, so is each step of an order that fills the emptiest domain first."""
        added = Counter(domain for domain in map(self.domain, nodes) if domain is not None)
        counts = dict(self.counts)
        for domain, count in added.items():
            counts[domain] = counts.get(domain, 0) + count * self.counts_self
        most = self.floor(counts) + self.max_skew
        return all(counts[domain] <= most for domain in added)


class Rules(NamedTuple):
    """What the pods that have nodes leave to one pod set."""

    limits: list[Limit]
    required: list[tuple[str, frozenset[str] | None, str]]
    """A label that the node must have, the values that it may have or None for any, and the reason."""
    together: tuple[str, ...]
    """The pods are the first that their own affinity matches, so they must share a domain of each of these labels."""

    def room(self, nodes: Sequence[Node], pods: int) -> Iterator[float | Unfit]:
        """Yields the most of `pods` pods that each node could get, whatever the others get."""
        bounds = []
        for limit in self.limits:
            floor = limit.floor(limit.counts)
            lowest = sum(count == floor for count in limit.counts.values()) if limit.follows_minimum else math.inf
            # The floor can rise only after every domain on it has got a pod.
            if not limit.soft and not (limit.counts_self and lowest < pods):
                bounds.append((limit, floor + limit.max_skew))
        return (self._room(node, bounds) for node in nodes)

    def _room(self, node: Node, bounds: list[tuple[Limit, int]]) -> float | Unfit:
        labels = node.labels
        for key, values, reason in self.required:
            if key not in labels:
                return Unfit(reason, f"it has no label {key}")
            if values is not None and labels[key] not in values:
                return Unfit(reason)
        room = math.inf
        for limit, most in bounds:
            if (domain := limit.domain(node)) is not None:
                left = most - limit.counts.get(domain, 0)
                if left < limit.counts_self:
                    return Unfit(limit.reason)
                if limit.counts_self and left < room:
                    room = left
        return room

    def among(self, nodes: Sequence[Node]) -> list[Limit]:
        """Returns the limits for a choice among these nodes."""
        return [
            replace(
                limit, counts={each: limit.counts.get(each, 0) for each in map(limit.domain, nodes) if each is not None}
            )
            if limit.soft
            else limit
            for limit in self.limits
        ]

    def accept(self, nodes: Sequence[Node]) -> bool:
        return (
            not any(isinstance(self._room(node, []), Unfit) for node in nodes)
            and all(len({node.labels[key] for node in nodes}) == 1 for key in self.together)
            and all(limit.accepts(nodes) for limit in self.limits)
        )


class PodSets(NamedTuple):
    """A job's pods, by what the planner can tell apart. Those of one set need not have consecutive ranks."""

    sets: Sequence[PodSetRequest]
    set_of_rank: Sequence[int]


def pod_sets(snapshot: Snapshot, request: Request) -> PodSets:
    """Joins the request's equal sets, and divides those of which other pods' anti-affinity matches only some pods."""
    read, positions = labels_read(each.needs for each in request.sets), dict[Hashable, int]()
    equal = [
        positions.setdefault((each.needs, each.blocks, *map(each.labels.get, read)), index)
        for index, each in enumerate(request.sets)
    ]
    sets, set_of_rank = request.sets, request.set_of_rank
    labels = request.labels_by_rank or [sets[index].labels for index in set_of_rank]
    ranks = defaultdict(list)
    for rank, terms in enumerate(_shunning_terms(snapshot, request.namespace, labels)):
        ranks[equal[set_of_rank[rank]], terms].append(rank)
    found = PodSets(
        [replace(sets[index], pods=len(own), labels=labels[own[0]]) for (index, _), own in ranks.items()], set_of_rank
    )
    for position, own in enumerate(ranks.values()):
        for rank in own:
            set_of_rank[rank] = position
    return found


def matter(snapshot: Snapshot, request: Request) -> bool:
    """Whether any term, of the job or of another pod, has a say in where the job goes."""
    labels = request.labels_by_rank or [each.labels for each in request.sets]
    return any(has_terms(each.needs) for each in request.sets) or any(
        _shunning_terms(snapshot, request.namespace, labels)
    )


def has_terms(needs: Needs) -> bool:
    return bool(needs.affinity or needs.anti_affinity or needs.spread or needs.enforced)


def hold(snapshot: Snapshot, request: Request, nodes: Sequence[Node]) -> bool:
    """Checks a node for each pod rank. The snapshot must not have the job's own pods."""
    if not matter(snapshot, request):
        return True
    sets, set_of_rank = pod_sets(snapshot, request)
    by_set = defaultdict(list)
    for index, node in zip(set_of_rank, nodes, strict=True):
        by_set[index].append(node)
    placed, neighbours = [(each, by_set[index]) for index, each in enumerate(sets)], Neighbours(snapshot, request)
    return all(
        neighbours.rules(each, [*placed[:index], *placed[index + 1 :]]).accept(own)
        for index, (each, own) in enumerate(placed)
    )


def still_allowed(snapshot: Snapshot, request: Request, by_rank: Mapping[int, NodeInfo]) -> dict[int, NodeInfo]:
    """Leaves out the pod ranks whose nodes other jobs' pods now rule out by anti-affinity."""
    neighbours, (sets, set_of_rank) = Neighbours(snapshot, request), pod_sets(snapshot, request)
    rules = [neighbours.rules(replace(each, needs=Needs(anti_affinity=each.needs.anti_affinity)), ()) for each in sets]
    return {rank: info for rank, info in by_rank.items() if rules[set_of_rank[rank]].accept([info.node])}


class Neighbours:
    """The pods of a snapshot, as the terms of one job see them."""

    def __init__(self, snapshot: Snapshot, request: Request) -> None:
        self._snapshot, self._namespace = snapshot, request.namespace
        self._selected: dict[Selector, list[tuple[Node, PodUsage]]] = {}
        self._domains: dict[object, dict[str, int]] = {}

    def rules(self, pod_set: PodSetRequest, placed: Placed) -> Rules:
        needs = pod_set.needs
        affinities, anti_affinity = [needs.affinity] * bool(needs.affinity), list(needs.anti_affinity)
        spread = [(constraint, False) for constraint in needs.spread]
        for _, rule, anti in needs.enforced:
            if isinstance(rule, SpreadConstraint):
                spread.append((rule, True))
            elif isinstance(rule, PodAffinityTerm) and anti:
                anti_affinity.append(rule)
            elif isinstance(rule, PodAffinityTerm):
                affinities.append((rule,))

        limits = [
            *self._shunned(pod_set, placed),
            *(self._anti_affinity(each, pod_set, placed) for each in anti_affinity),
        ]
        required: list[tuple[str, frozenset[str] | None, str]] = []
        for constraint, soft in spread:
            limits += self._spread(constraint, soft, pod_set, placed)
            required.append((constraint.topology_key, None, _SPREAD))
        together: list[str] = []
        for terms in affinities:
            nodes, keys = self._nodes_of(terms, placed), [term.topology_key for term in terms]
            domains = [frozenset(node.labels[key] for node in nodes if key in node.labels) for key in keys]
            is_first = not any(domains) and self.match(terms, pod_set)
            required += [
                (key, None if is_first else found, _AFFINITY) for key, found in zip(keys, domains, strict=True)
            ]
            together += keys * is_first
        return Rules(limits, required, tuple(together))

    def match(self, terms: Iterable[PodAffinityTerm], pod_set: PodSetRequest) -> bool:
        return all(term.applies(self._namespace, pod_set.labels, self._snapshot.namespaces) for term in terms)

    def counts(self, needs: Needs, pod_set: PodSetRequest) -> bool:
        """Whether the required affinity or spread of one pod depends on where the pods of this set are."""
        is_spread = any(matches(constraint.selector, pod_set.labels) for constraint in needs.spread)
        return is_spread or (bool(needs.affinity) and self.match(needs.affinity, pod_set))

    def _pods(self, selector: Selector) -> list[tuple[Node, PodUsage]]:
        if selector not in self._selected:
            shards = self._snapshot.shards
            self._selected[selector] = [pair for shard in shards for pair in shard.cached(_select, selector)]
        return self._selected[selector]

    def _nodes_of(self, terms: Sequence[PodAffinityTerm], placed: Placed) -> list[Node]:
        """Returns a node for each pod that matches all the terms. One that matches only some counts for none."""
        known = self._snapshot.namespaces
        pods = self._pods(terms[0].selector)
        others = [node for node, pod in pods if all(term.applies(pod.namespace, pod.labels, known) for term in terms)]
        return others + [node for each, nodes in placed if self.match(terms, each) for node in nodes]

    def _anti_affinity(self, term: PodAffinityTerm, pod_set: PodSetRequest, placed: Placed) -> Limit:
        key, counts_self = term.topology_key, self.match([term], pod_set)
        counts = Counter(node.labels[key] for node in self._nodes_of([term], placed) if key in node.labels)
        return Limit(key, counts, int(counts_self), counts_self, _ANTI_AFFINITY)

    def _shunned(self, pod_set: PodSetRequest, placed: Placed) -> list[Limit]:
        taken: dict[str, set[str]] = defaultdict(set)
        for key, domains in _shunning(self._snapshot, self._namespace, pod_set.labels):
            taken[key] |= domains
        for each, nodes in placed:
            for term in each.needs.anti_affinity:
                if self.match([term], pod_set):
                    key = term.topology_key
                    taken[key].update(node.labels[key] for node in nodes if key in node.labels)
        return [Limit(key, dict.fromkeys(taken[key], 1), 0, False, _EXISTING_ANTI_AFFINITY) for key in sorted(taken)]

    def _spread(self, constraint: SpreadConstraint, soft: bool, pod_set: PodSetRequest, placed: Placed) -> list[Limit]:
        key, selector, needs = constraint.topology_key, constraint.selector, pod_set.needs
        eligible = _Eligible(
            (key,) if soft else tuple(each.topology_key for each in needs.spread),
            Needs(node_selector=needs.node_selector, node_terms=needs.node_terms)
            if constraint.honours_affinity
            else None,
            Needs(tolerations=needs.tolerations) if constraint.honours_taints else None,
        )
        if (key, eligible) not in self._domains:
            found = (shard.cached(_domains, key, eligible) for shard in self._snapshot.shards)
            self._domains[key, eligible] = dict.fromkeys(set[str]().union(*found), 0)
        nodes = [node for node, pod in self._pods(selector) if pod.namespace == self._namespace and not pod.deleting]
        nodes += [node for each, own in placed if matches(selector, each.labels) for node in own]
        counts = self._domains[key, eligible] | Counter(node.labels[key] for node in nodes if eligible.holds(node))
        counts_self, has_enough = matches(selector, pod_set.labels), len(counts) >= constraint.min_domains
        limits = [Limit(key, counts, constraint.max_skew, counts_self, _SPREAD, has_enough, soft)]
        if constraint.min_domains > 1 and constraint.honours_affinity:
            # The scheduler sees only the pinned node. That is too few domains, so it takes the minimum for 0.
            limits.append(Limit(None, Counter(node.name for node in nodes), constraint.max_skew, counts_self, _PINNED))
        return limits


class _Eligible(NamedTuple):
    """The nodes that a spread constraint counts."""

    keys: tuple[str, ...]
    selected_by: Needs | None
    tolerated_by: Needs | None

    def holds(self, node: Node) -> bool:
        return (
            all(map(node.labels.__contains__, self.keys))
            and (self.selected_by is None or self.selected_by.selects(node.name, node.labels))
            and (self.tolerated_by is None or not self.tolerated_by.untolerated(node.taints))
        )


def _domains(shard: Shard, key: str, eligible: _Eligible) -> set[str]:
    found = set[str | None]([None])
    for info in shard.nodes.values():
        if (domain := info.node.labels.get(key)) not in found and eligible.holds(info.node):
            found.add(domain)
    return {domain for domain in found if domain is not None}


def _select(shard: Shard, selector: Selector) -> list[tuple[Node, PodUsage]]:
    """A pod that only an NPUNode tells of has no namespace, and its labels are not known."""
    pods = ((info.node, pod) for info in shard.nodes.values() for pod in info.pods)
    return [(node, pod) for node, pod in pods if pod.namespace and matches(selector, pod.labels)]


def _shunning(snapshot: Snapshot, namespace: str, labels: Mapping[str, str]) -> Iterator[tuple[str, set[str]]]:
    for shard in snapshot.shards:
        for term, domains in shard.anti_affinity.items():
            if term.applies(namespace, labels, snapshot.namespaces):
                yield term.topology_key, domains


def _shunning_terms(
    snapshot: Snapshot, namespace: str, pods: Sequence[Mapping[str, str]]
) -> list[frozenset[PodAffinityTerm]]:
    """Returns, for the labels of each pod, the anti-affinity terms of other pods that match it."""
    if not (terms := {term for shard in snapshot.shards for term in shard.anti_affinity}):
        return [frozenset()] * len(pods)
    read = {requirement.key for term in terms for requirement in term.selector}
    values = [tuple(map(labels.get, read)) for labels in pods]
    matching = {
        key: frozenset(term for term in terms if term.applies(namespace, labels, snapshot.namespaces))
        for key, labels in dict(zip(values, pods, strict=True)).items()
    }
    return [matching[key] for key in values]
