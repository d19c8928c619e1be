"""Places a job whose pods differ from each other, have volumes, or depend on where other pods are.

1. `parts` divides the gang. Parts that others must be near go first, and then those with the least choice.
2. Each part takes the fewest racks that the pods before it leave, near those if it can.
3. That is tried in ever wider sets of nodes, from one node to a whole group, and the first that holds all parts wins.
4. If none does, the part that failed goes first, and parts keep off the nodes that later ones need.

The scheduler binds a gang's pods in any order. So where one role's affinity or spread counts the pods of another, the
plan should hold whichever binds last. One that holds only in some orders is the last resort.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from a5_operator.placement import filtering, fit, grouping, interpod, parts, spreading
from a5_operator.placement.candidates import Candidates, Scope, within
from a5_operator.placement.constraints import Blocks, Constraints, in_pods
from a5_operator.placement.interpod import Rules
from a5_operator.placement.nodeinfo import NodeInfo, Unfit
from a5_operator.placement.packing import FeasibleNode, Packer
from a5_operator.placement.parts import Alike, Domain, Part, Together, rack_of, super_pod_of
from a5_operator.placement.request import Assignment, Plan, Refusal, Request, extent
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads.selectors import HOSTNAME
from a5_operator.workloads.terms import SpreadConstraint

_DOMAINS_TRIED = 4
"""So many nodes, racks and super pods are tried for the whole job. They only make its plan closer."""
_REORDERINGS = 3
_MAX_ORDERED_SETS = 64


def is_needed(snapshot: Snapshot, request: Request) -> bool:
    return bool(request.pod_sets or request.needs.volumes) or interpod.matter(snapshot, request)


class Search:
    def __init__(
        self,
        snapshot: Snapshot,
        request: Request,
        constraints: Constraints,
        spares: int = 0,
        staying: Mapping[int, NodeInfo] | None = None,
    ) -> None:
        """The pod ranks in `staying` keep those nodes."""
        pod_sets = interpod.pod_sets(snapshot, request)
        self._request, self._constraints, self._sets = request, constraints, pod_sets.sets
        self._has_terms = any(interpod.has_terms(each.needs) for each in self._sets)
        self._candidates = Candidates(snapshot, request, self._sets, constraints, spares)
        self._neighbours = interpod.Neighbours(snapshot, request)
        self._staying = staying or {}
        self._placed: list[tuple[int, dict[int, NodeInfo]]] = []
        """A stack of pod sets, each with the nodes of some of its pod ranks."""
        self._on_node: dict[str, list[int]] = defaultdict(list)
        self._wanted_later: Scope = ()
        by_set: dict[int, dict[int, NodeInfo]] = defaultdict(dict)
        for rank, info in self._staying.items():
            by_set[pod_sets.set_of_rank[rank]][rank] = info
        for index, by_rank in by_set.items():
            self._push(index, by_rank)
        self._counted_by = self._sets_that_count()
        self._has_depended_on_order = False
        self._depths = self._affinity_depths()
        together = list(map(self._together, range(len(self._sets))))
        self._parts = self._ordered(parts.divide(request, pod_sets, constraints, self._staying, together))

    def run(self) -> Plan | Refusal:
        answer = self._best()
        if isinstance(answer, Refusal) and self._has_depended_on_order:
            self._counted_by = {}
            return self._best()
        return answer

    def _best(self) -> Plan | Refusal:
        plans, refusals, start = [], [], len(self._placed)
        for group in self._groups():
            answer = self._in_group(group)
            if isinstance(answer, Plan):
                plans.append(answer)
            else:
                refusals.append(answer)
            self._pop_to(start)
        if plans:
            return min(plans, key=lambda plan: extent(plan.assignments))
        return max(refusals, key=lambda refusal: refusal.best_fit)

    # The sets of nodes to try

    def _groups(self) -> list[Scope]:
        """Any nodes of one group can form a job. A node that is in none can still hold the whole job."""
        nodes = self._candidates.of_any_set
        if self._request.pods == 1:
            return [nodes]
        staying = {info.node.name: FeasibleNode(1, 0, info.node.name, info) for info in self._staying.values()}
        node_set = grouping.NodeSet(list((nodes | staying).values()), self._request, Blocks(1, 1))
        found = grouping.groups([node_set], self._request, self._constraints.one_memory_domain)
        groups: list[Scope] = [{node.name for node in group.nodes()} for group in found]
        if self._request.npus <= max((node.free for node in nodes.values()), default=0) or staying:
            alone = self._domains(_name_of, self._parts, nodes.keys() - set[str]().union(*groups))
            groups += itertools.islice(alone, _DOMAINS_TRIED)
        return sorted((group for group in groups if all(name in group for name in staying)), key=min) or [()]

    def _closer_scopes(self, group: Scope) -> Iterator[Scope]:
        """One pod set finds its closest place by itself, and one that is to be spread has no use for a close one."""
        rules = (rule for each in self._sets for rule in (*each.needs.spread, *(p.rule for p in each.needs.enforced)))
        is_one_part = len(self._parts) == 1 and isinstance(self._parts[0], Alike)
        if self._staying or is_one_part or any(isinstance(rule, SpreadConstraint) for rule in rules):
            return
        for domain in (_name_of, None, rack_of, super_pod_of):
            found = self._domains(domain, self._parts, group) if domain else self._likely_racks(group)
            yield from itertools.islice(found, _DOMAINS_TRIED)
        for key in sorted({term.topology_key for each in self._sets for term in each.needs.affinity}):
            yield from self._domains(parts.by_labels((key,)), self._parts, group)

    def _likely_racks(self, group: Scope) -> list[Scope]:
        """Returns the racks that the job would get if all its pods were like those that have most of its NPUs."""
        index, main = max(enumerate(self._sets), key=lambda pair: pair[1].pods * pair[1].needs.npus)
        pods = math.ceil(self._request.npus / main.needs.npus)
        blocks = in_pods(self._constraints.kept_of(main.blocks), main.needs.npus, pods)
        packer = Packer.of(self._feasible(index, pods, group)[1], Blocks(1, 1) if pods % blocks.super_pod else blocks)
        racks = set(map(rack_of, packer.pack(pods))) if packer.capacity >= pods else ()
        nodes = self._candidates.of_any_set.values()
        return [{node.name for node in nodes if node.name in group and rack_of(node.info) in racks}] if racks else []

    def _domains(self, domain: Domain, members: Sequence[Part], scope: Scope) -> Iterator[Scope]:
        """Yields the domains that may hold all these parts. Those that the job uses go first, and then the fullest."""
        if not (leaves := parts.leaves(members)):
            return
        wanted = [(leaf.pod_set, len(leaf.ranks)) for leaf in leaves]
        npus = sum(pods * self._sets[index].needs.npus for index, pods in wanted)
        found = [each for each in self._candidates.domains(domain, wanted, scope) if each.free >= npus]
        used = self._used_nodes()
        places, super_pods = set(map(domain, used)), set(map(super_pod_of, used))
        found.sort(key=lambda each: (each.place not in places, super_pods.isdisjoint(each.super_pods)))
        if self._wanted_later:
            found.sort(key=lambda each: any(name in self._wanted_later for name in each.names))
        # Pods with affinity may wait for others of these parts, so only the first part's rules are known by now.
        (index, pods), rules = wanted[0], self._rules(wanted[0][0])
        for each in found:
            outcomes = self._outcomes(index, pods, rules, within(self._candidates[index], each.names))
            if sum(outcome.slots for outcome in outcomes if isinstance(outcome, FeasibleNode)) >= pods:
                yield each.names

    # Placing parts

    def _in_group(self, group: Scope) -> Plan | Refusal:
        if any(self._place_all(self._parts, scope) is None for scope in self._closer_scopes(group)):
            return self._plan()
        order, failed = self._parts, self._place_all(self._parts, group)
        for _ in range(_REORDERINGS if len(self._sets) > 1 else 0):
            if failed is not None:
                order = sorted(order, key=lambda part: (self._depth(part), part is not failed))
                failed = self._place_all(order, group, considerate=True)
        self._wanted_later = ()
        return self._plan() if failed is None else self._as_far_as_possible(group)

    def _place_all(self, members: Sequence[Part], scope: Scope, considerate: bool = False) -> Part | None:
        """Returns the part that does not fit, and then leaves nothing placed."""
        start = len(self._placed)
        for position, part in enumerate(members):
            if considerate:
                later = (leaf.pod_set for leaf in parts.leaves(members[position + 1 :]))
                self._wanted_later = self._candidates.of_sets(later)
            if isinstance(part, Alike):
                fits = self._place_alike(part, scope) and self._others_still_hold(part.pod_set)
            else:
                fits = self._place_together(part, scope)
            if not fits:
                self._pop_to(start)
                return part
        return None

    def _others_still_hold(self, pod_set: int) -> bool:
        """Checks the placed sets whose terms count this one, as if their pods were the last to bind."""
        for index in self._counted_by.get(pod_set, ()):
            own = [info.node for each, by_rank in self._placed if each == index for info in by_rank.values()]
            if own and not self._rules(index, without=index).accept(own):
                self._has_depended_on_order = True
                return False
        return True

    def _place_together(self, part: Together, scope: Scope) -> bool:
        if part.anchor:
            scope = self._candidates.around(part.anchor, part.domain, scope)
        domains = self._domains(part.domain, part.parts, scope)
        return any(
            self._place_all(order, names) is None
            for names in domains
            for order in ([part.parts, part.parts[::-1]] if part.parts[1:] else [part.parts])
        )

    def _place_alike(self, part: Alike, scope: Scope) -> bool:
        """Takes what it can of the nodes that it should rather have, and the rest from all."""
        start = len(self._placed)
        rules, nodes = self._feasible(part.pod_set, len(part.ranks), scope)
        tiers = []
        if nodes[1:] and not any(limit.follows_minimum for limit in rules.limits):
            racks, super_pods = (set(map(domain, self._used_nodes())) for domain in (rack_of, super_pod_of))
            tiers = [
                {node.name for node in nodes if self._wanted_later and node.name not in self._wanted_later},
                {node.name for node in nodes if racks and rack_of(node.info) in racks},
                {node.name for node in nodes if super_pods and super_pod_of(node.info) in super_pods},
            ]
        if tiers := [tier for tier in tiers if 0 < len(tier) < len(nodes)]:
            left = part.ranks
            for tier in (*tiers, scope):
                if left:
                    left = self._take(part._replace(ranks=left), *self._feasible(part.pod_set, len(left), tier))
            if not left:
                return True
            self._pop_to(start)
        return not self._take(part, rules, nodes)

    def _take(self, part: Alike, rules: Rules, nodes: list[FeasibleNode]) -> list[int]:
        """Places as many of the part's blocks as fit, and returns the pod ranks that are left."""
        pods, limits = len(part.ranks), rules.among([node.info.node for node in nodes])
        if soft := [limit for limit in limits if limit.soft]:
            room = Rules([limit.hardened() for limit in soft], [], ()).room([node.info.node for node in nodes], pods)
            nodes = [node for node, most in zip(nodes, room, strict=True) if not isinstance(most, Unfit)]
        # A set that has more pods than some spread allows at once cannot be packed as if it had none.
        chosen = None if any(limit.must_rise(pods) for limit in limits) else _closest(nodes, pods, part.blocks)
        if chosen is None or not all(limit.accepts(info.node for info in chosen) for limit in limits):
            chosen = _pack(spreading.choose(nodes, pods, part.blocks, limits), pods, part.blocks)
        self._push(part.pod_set, dict(zip(part.ranks, chosen, strict=False)))
        return part.ranks[len(chosen) :]

    def _feasible(self, index: int, pods: int, scope: Scope) -> tuple[Rules, list[FeasibleNode]]:
        rules = self._rules(index)
        outcomes = self._outcomes(index, pods, rules, within(self._candidates[index], scope))
        return rules, [outcome for outcome in outcomes if type(outcome) is FeasibleNode]

    def _outcomes(self, index: int, pods: int, rules: Rules, nodes: list[FeasibleNode]) -> list[FeasibleNode | Unfit]:
        """Says what each node offers to a pod set, beside the job's pods that are placed."""
        request, used = self._request.alike(self._sets[index].needs), self._on_node
        found = [self._beside_own_pods(node, request) if node.name in used else node for node in nodes]
        if rules.limits or rules.required:
            for position, room in enumerate(rules.room([node.info.node for node in nodes], pods)):
                if isinstance(room, Unfit):
                    found[position] = room
                elif isinstance(node := found[position], FeasibleNode) and room < node.slots:
                    found[position] = FeasibleNode(int(room), node.free, node.name, node.info)
        return found

    def _beside_own_pods(self, node: FeasibleNode, request: Request) -> FeasibleNode | Unfit:
        own = [self._sets[index].needs for index in self._on_node[node.name]]
        if (free := node.free - sum(each.npus for each in own)) < request.needs.npus:
            return Unfit("taken by the job's other pods")
        slots = fit.slots(fit.with_own_pods(node.info, own), request, self._constraints.whole_meshes)
        return slots if isinstance(slots, Unfit) else node._replace(slots=slots, free=free)

    def _rules(self, index: int, without: int | None = None) -> Rules:
        placed = [
            (self._sets[each], [info.node for info in by_rank.values()])
            for each, by_rank in (self._placed if self._has_terms else ())
            if each != without
        ]
        return self._neighbours.rules(self._sets[index], placed)

    def _together(self, index: int) -> tuple[Hashable, tuple[str, ...]]:
        needs = self._sets[index].needs
        if claims := tuple(volume.claim for volume in needs.volumes if volume.one_host):
            return claims, (HOSTNAME,)
        return needs.affinity, self._rules(index).together if needs.affinity or needs.enforced else ()

    # The order of parts

    def _sets_that_count(self) -> dict[int, list[int]]:
        """Returns, for each pod set, the others whose affinity or spread counts its pods."""
        found = defaultdict(list)
        pairs = itertools.permutations(enumerate(self._sets), 2) if len(self._sets) <= _MAX_ORDERED_SETS else ()
        for (index, each), (other_index, other) in pairs:
            if self._neighbours.counts(other.needs, each):
                found[index].append(other_index)
        return found

    def _affinity_depths(self) -> list[int]:
        """A pod set is deeper than the sets that its affinity waits for."""
        if len(self._sets) > _MAX_ORDERED_SETS:
            return [int(bool(each.needs.affinity)) for each in self._sets]
        awaited = [
            (index, other_index)
            for (index, each), (other_index, other) in itertools.permutations(enumerate(self._sets), 2)
            if each.needs.affinity not in ((), other.needs.affinity)
            and self._neighbours.match(each.needs.affinity, other)
        ]
        depths = [0] * len(self._sets)
        for index, other_index in awaited * len(self._sets):
            depths[index] = max(depths[index], depths[other_index] + 1)
        return depths

    def _depth(self, part: Part) -> int:
        return max(self._depths[leaf.pod_set] for leaf in parts.leaves([part]))

    def _ordered(self, members: list[Part]) -> list[Part]:
        def choice(index: int) -> float:
            return self._candidates.slots(index) / self._sets[index].pods

        def key(part: Part) -> tuple[int, bool, float]:
            is_anchored = isinstance(part, Together) and part.anchor is not None
            return self._depth(part), not is_anchored, min(choice(leaf.pod_set) for leaf in parts.leaves([part]))

        inner = [
            each if isinstance(each, Alike) else each._replace(parts=self._ordered(each.parts)) for each in members
        ]
        return sorted(inner, key=key) if inner[1:] else inner

    # What is placed

    def _push(self, index: int, by_rank: dict[int, NodeInfo]) -> None:
        self._placed.append((index, by_rank))
        for info in by_rank.values():
            self._on_node[info.node.name].append(index)

    def _pop_to(self, size: int) -> None:
        while len(self._placed) > size:
            for info in self._placed.pop()[1].values():
                self._on_node[info.node.name].pop()
                if not self._on_node[info.node.name]:
                    del self._on_node[info.node.name]

    def _used_nodes(self) -> list[NodeInfo]:
        return [info for _, by_rank in self._placed for info in by_rank.values()]

    def _plan(self) -> Plan:
        by_rank = {rank: info for _, some in self._placed for rank, info in some.items()}
        return Plan(tuple(Assignment.of(by_rank[rank]) for rank in sorted(by_rank)), self._constraints.relaxed)

    def _as_far_as_possible(self, group: Scope) -> Plan | Refusal:
        """Places all that it can, and explains the first part that does not fit."""
        explained = None
        for part in self._parts:
            start, leaves = len(self._placed), parts.leaves([part])
            if self._place_all([part], group) is None:
                continue
            leaf = max(leaves, key=lambda leaf: len(leaf.ranks) - len(self._candidates[leaf.pod_set]))
            explained = explained or self._explain(leaf)
            self._pop_to(start)
            if isinstance(part, Alike):
                self._take(part, *self._feasible(part.pod_set, len(part.ranks), group))
        if explained is None:
            return self._plan()
        return explained(min(len(self._used_nodes()), self._request.pods - 1))

    def _explain(self, leaf: Alike) -> "functools.partial[Refusal]":
        nodes = list(self._candidates[leaf.pod_set].values())
        outcomes = self._outcomes(leaf.pod_set, len(leaf.ranks), self._rules(leaf.pod_set), nodes)
        pairs = zip(nodes, outcomes, strict=True)
        unfit = filtering.by_reason((node.name, outcome) for node, outcome in pairs if isinstance(outcome, Unfit))
        return functools.partial(
            Refusal,
            self._request,
            total_slots=sum(outcome.slots for outcome in outcomes if isinstance(outcome, FeasibleNode)),
            excluded=filtering.excluded([*self._candidates.exclusions(leaf.pod_set), unfit]),
            role=self._sets[leaf.pod_set].name if self._request.pod_sets else "",
            free_npus=sum(node.free for node in self._candidates.of_any_set.values()),
            depends_on_labels=True,
        )


def _closest(nodes: list[FeasibleNode], pods: int, blocks: Blocks) -> list[NodeInfo]:
    if any(node.slots >= pods for node in nodes):
        return [filtering.fullest(nodes, pods).info] * pods
    return _pack(nodes, pods, blocks)


def _pack(nodes: Sequence[FeasibleNode], pods: int, blocks: Blocks) -> list[NodeInfo]:
    packer = Packer.of(nodes, blocks)
    return packer.pack(min(pods, packer.capacity)) if packer.capacity else []


def _name_of(info: NodeInfo) -> Hashable:
    return info.node.name
