"""Finds the cheapest set of gangs without which a job fits. Only the planner knows whether it fits, so each set costs
one call of the planner, and the search makes few.

Up to EXACT_CANDIDATES gangs, branch and bound finds the cheapest set. With more, the search:

1. covers the job's NPUs cheaply in each node, rack and super pod, by counting alone, and tries the best covers,
2. unless the very best fits, also bisects for the fewest of the smallest gangs that suffice,
3. spares each victim that it can, the largest first,
4. and runs branch and bound on the victims and their neighbours.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from a5_operator.placement.nodeinfo import NodeInfo
from a5_operator.placement.queue import QueueKey
from a5_operator.placement.request import Plan
from a5_operator.placement.snapshot import Snapshot

EXACT_CANDIDATES = 10
_HEURISTIC_CALLS = 96
_COVERS = 12
_PLACE = 2**40
"""A cost has three places: running NPUs, then NPUs of stopped jobs, then the victims' priorities."""

Keys = frozenset[QueueKey]


@dataclass(frozen=True)
class Candidate:
    key: QueueKey
    npus: Mapping[str, int]
    """What it holds on each node."""
    running: bool
    charges: Mapping[str, int]
    """How many of its pods each disruption budget counts."""


@dataclass(frozen=True)
class Problem:
    snapshot: Snapshot
    """The cluster with all the candidates in it."""
    npus: int
    candidates: Sequence[Candidate]
    allowed: Mapping[str, int]
    """The disruptions that each budget has left."""
    plan_without: Callable[[Keys], Plan | None]


def cheapest(problem: Problem, most_calls: int | None = None) -> tuple[Keys, Plan] | None:
    """Returns the victims and the job's plan without them. The job must not fit as it is.

    With `most_calls`, the search stops improving its answer after so many calls of the planner.
    """
    return _Search(problem, most_calls).run()


class _Search:
    def __init__(self, problem: Problem, most_calls: int | None) -> None:
        self._problem = problem
        self._all = {each.key: each for each in problem.candidates if _within(each.charges, problem.allowed)}
        self._npus = {key: sum(each.npus.values()) for key, each in self._all.items()}
        ranks = {minus: rank for rank, minus in enumerate(sorted({key.minus_priority for key in self._all})[::-1])}
        self._costs = {
            key: npus * (_PLACE ** (1 + self._all[key].running) + ranks[key.minus_priority])
            for key, npus in self._npus.items()
        }
        # Among equals, the job that is last in the queue goes first.
        self._cheapest_first = sorted(sorted(self._all, reverse=True), key=self._costs.__getitem__)
        self._nodes = [info for shard in problem.snapshot.shards for info in shard.nodes.values()]
        self._missing = problem.npus - sum(sum(info.free) for info in self._nodes)
        self._is_exact = len(self._all) <= EXACT_CANDIDATES
        self._most_calls = most_calls or (2**EXACT_CANDIDATES if self._is_exact else _HEURISTIC_CALLS)
        self._plans: dict[Keys, Plan | None] = {}
        self._best: tuple[Keys, Plan] | None = None

    def run(self) -> tuple[Keys, Plan] | None:
        if self._is_exact:
            self._branch_from(frozenset(), self._cheapest_first)
            return self._best
        covers = self._covers()
        if not (covers and self._offer(covers[0])):
            self._bisect()
            if self._best:
                self._spare_bystanders(sorted(self._best[0] - self._in_the_way(*self._best)))
            any(self._offer(cover) for cover in covers[1:])
        if self._best:
            self._spare(self._best[0])
            self._exchange(*self._best)
            self._spare(self._best[0])
        return self._best

    def _plan(self, victims: Keys) -> Plan | None:
        if sum(map(self._npus.__getitem__, victims)) < self._missing:
            return None
        if victims not in self._plans:
            self._plans[victims] = self._problem.plan_without(victims)
        return self._plans[victims]

    def _is_spent(self) -> bool:
        return len(self._plans) >= self._most_calls

    def _cost(self, victims: Iterable[QueueKey]) -> int:
        return sum(map(self._costs.__getitem__, victims))

    def _is_promising(self, victims: Keys) -> bool:
        """Whether the set is cheaper than the best so far, and keeps every budget."""
        if self._best and self._cost(victims) >= self._cost(self._best[0]):
            return False
        charges = Counter[str]()
        for key in victims if self._problem.allowed else ():
            charges.update(self._all[key].charges)
        return _within(charges, self._problem.allowed)

    def _offer(self, victims: Keys) -> bool:
        """Every answer passes through here, so each is one that the planner has confirmed."""
        if self._is_promising(victims) and (plan := self._plan(victims)):
            self._best = victims, plan
            return True
        return False

    def _in_the_way(self, victims: Iterable[QueueKey], plan: Plan) -> Keys:
        nodes = {assigned.node for assigned in plan.assignments}
        return frozenset(key for key in victims if not nodes.isdisjoint(self._all[key].npus))

    def _branch_from(self, taken: Keys, undecided: Sequence[QueueKey]) -> None:
        if plan := self._plan(taken.union(undecided)):
            self._branch(taken, undecided, plan)

    def _branch(self, taken: Keys, undecided: Sequence[QueueKey], plan: Plan) -> None:
        """`plan` needs no gangs but the taken and the undecided. The dearest of those is spared first, then taken."""
        if not self._is_promising(taken) or (self._best and self._is_spent()):
            return
        if not undecided:
            self._offer(taken)
            return
        *rest, dearest = undecided
        if not self._in_the_way([dearest], plan):
            self._branch(taken, rest, plan)
        elif not self._is_spent():
            self._branch_from(taken, rest)
        self._branch(taken | {dearest}, rest, plan)

    def _covers(self) -> list[Keys]:
        """Returns the sets that free enough NPUs in one domain, the cheapest first."""
        free = Counter[Hashable]()
        domains = {info.node.name: _domains(info, self._problem.npus) for info in self._nodes if not info.node.unfit}
        for info in self._nodes:
            if count := sum(info.free):
                for domain in domains.get(info.node.name, ()):
                    free[domain] += count
        gains: dict[Hashable, dict[QueueKey, int]] = defaultdict(dict)
        for key in self._cheapest_first:
            for node, npus in self._all[key].npus.items():
                for domain in domains.get(node, ()):
                    gains[domain][key] = gains[domain].get(key, 0) + npus
        # A domain that has enough free NPUs lacks something else, which counting cannot find.
        missing = {domain: self._problem.npus - free[domain] for domain in gains}
        covers = (self._cover(gains[domain], count) for domain, count in missing.items() if count > 0)
        return sorted(dict.fromkeys(filter(None, covers)), key=self._cost)[:_COVERS]

    def _cover(self, gains: Mapping[QueueKey, int], missing: int) -> Keys:
        """Takes gangs by their cost for each NPU. Each one that would complete the cover is tried as its last."""
        if sum(gains.values()) < missing:
            return frozenset()
        taken: list[QueueKey] = []
        cost, endings, charges = 0, [], Counter[str]()
        for key in sorted(gains, key=lambda key: (self._costs[key] // gains[key], -gains[key])):
            if not _within(self._all[key].charges, self._problem.allowed, charges):
                continue
            if gains[key] >= missing:
                endings.append((cost + self._costs[key], len(taken), key))
            else:
                taken.append(key)
                charges.update(self._all[key].charges)
                cost, missing = cost + self._costs[key], missing - gains[key]
        if not endings:
            return frozenset()
        _, count, last = min(endings, key=lambda ending: ending[:2])
        return frozenset([*taken[:count], last])

    def _bisect(self) -> None:
        pool, charges = [], Counter[str]()
        for key in self._cheapest_first:
            if _within(self._all[key].charges, self._problem.allowed, charges):
                pool.append(key)
                charges.update(self._all[key].charges)
        if (plan := self._plan(frozenset(pool))) is None:
            # The budgets may have been spent on gangs that are of no use.
            if plan := self._plan(frozenset(self._all)):
                useful = self._in_the_way(self._all, plan)
                counted = sorted(
                    (key for key in self._cheapest_first if self._all[key].charges), key=lambda key: key not in useful
                )
                if not self._offer(useful):
                    self._branch_from(frozenset(self._all).difference(counted), counted[:EXACT_CANDIDATES])
            return
        too_few, enough = 0, len(pool)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if found := self._plan(frozenset(pool[:middle])):
                enough, plan = middle, found
            else:
                too_few = middle
        self._offer(frozenset(pool[:enough]))

    def _spare_bystanders(self, keys: Sequence[QueueKey]) -> None:
        """Spares gangs that are not on the planned nodes. A few may matter all the same, as by their anti-affinity."""
        if self._best and keys and not self._offer(self._best[0].difference(keys)) and len(keys) > 1:
            self._spare_bystanders(keys[len(keys) // 2 :])
            self._spare_bystanders(keys[: len(keys) // 2])

    def _spare(self, victims: Keys) -> None:
        for key in reversed(self._cheapest_first):
            if key in victims and not self._is_spent() and self._offer(victims - {key}):
                victims -= {key}

    def _exchange(self, victims: Keys, plan: Plan) -> None:
        if sum(map(self._npus.__getitem__, victims)) <= self._missing:
            return  # No set has fewer NPUs.
        racks = {(assigned.super_pod, assigned.rack) for assigned in plan.assignments}
        near = {info.node.name for info in self._nodes if (info.hardware.super_pod, info.hardware.rack) in racks}
        dearest = [key for key in self._cheapest_first if key in victims][-EXACT_CANDIDATES // 2 :]
        limit = self._cost(dearest)
        others = [key for key in self._cheapest_first if key not in victims and self._costs[key] < limit]
        others.sort(key=lambda key: near.isdisjoint(self._all[key].npus))
        undecided = sorted([*dearest, *others][:EXACT_CANDIDATES], key=self._costs.__getitem__)
        self._branch(victims.difference(dearest), undecided, plan)


def _domains(info: NodeInfo, npus: int) -> Collection[Hashable]:
    hardware = info.hardware
    larger = ("rack", hardware.super_pod, hardware.rack), ("super pod", hardware.super_pod), "cluster"
    return (("node", info.node.name), *larger) if npus <= hardware.whole_npus else larger


def _within(charges: Mapping[str, int], allowed: Mapping[str, int], spent: Mapping[str, int] | None = None) -> bool:
    return all(count + (spent or {}).get(budget, 0) <= allowed.get(budget, 0) for budget, count in charges.items())
