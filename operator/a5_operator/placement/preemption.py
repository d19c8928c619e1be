"""The step after the queue: finds the jobs of lower priority that must give way to a refused gang.

It goes through the pending gangs by priority. A refused one is planned on the cluster as it will be once the pods that
are leaving have gone, and only if that fails are victims sought. The nodes of that plan are then held for it against
every gang that follows, in this round and the next ones, until the gang fits as the cluster is. Only then does it get
a plan, so no NPU is promised twice.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.preemption import Holding
from a5_operator.placement import planner, victims
from a5_operator.placement.nodeinfo import NodeInfo, PodUsage, Unfit
from a5_operator.placement.occupancy import LEAVING
from a5_operator.placement.queue import PendingGang, QueueKey
from a5_operator.placement.request import Plan, Refusal
from a5_operator.placement.reservations import RESERVED
from a5_operator.placement.snapshot import Shard, Snapshot
from a5_operator.placement.victims import Candidate, Keys

_HELD = Unfit("kept for a job that waits for pods to end there")
_SEARCHES = 8
"""After so many gangs have got new victims, the others wait for the next round, which follows at once."""
_CALLS = 1024
_CALLS_WHEN_SPENT = 16
"""Once the searches of a round have made _CALLS calls of the planner, each further one gets only so many."""
_EXPLAINED = 24
"""A round looks for the obstacle of so many different requests, and of as many again that have never been told one."""


class Obstacle(Enum):
    """Why a gang preempts nothing, although it would fit without jobs of lower priority."""

    OFF = auto()
    NEVER = auto()
    KUEUE = auto()
    PAUSED = auto()
    UNBOUND = auto()
    BUDGET = auto()
    PROTECTED = auto()


class Holder(NamedTuple):
    """A job with a plan."""

    holding: Holding
    protected: bool = False
    """Its pods must not be deleted."""
    charges: Mapping[str, int] = {}
    """How many of its pods each disruption budget counts."""


class Nomination(NamedTuple):
    """A gang that will fit once some pods have gone."""

    gang: PendingGang
    plan: Plan
    victims: Mapping[QueueKey, tuple[int, Holding]]
    """Those that this round has added, each with its NPUs and how it held them."""

    @property
    def nodes(self) -> frozenset[str]:
        return _nodes_of(self.plan)


@dataclass(frozen=True)
class Facts:
    """What the step needs beside the snapshot."""

    enabled: bool
    """Whether running jobs may be victims."""
    holders: Mapping[QueueKey, Holder]
    preemptors: Mapping[QueueKey, Keys] = field(default_factory=dict)
    """The gangs that have chosen victims already, each with those that have yet to give way."""
    leaving: Keys = frozenset()
    """Victims that have given way, and still have their plan."""
    stuck: frozenset[str] = frozenset()
    """Nodes with a pod that should have ended. Nothing there is expected to become free."""
    barred: Mapping[QueueKey, Obstacle] = field(default_factory=dict)
    """The gangs for which no pod may be deleted."""
    allowed: Mapping[str, int] = field(default_factory=dict)
    """The disruptions that each budget has left."""
    explained: Keys = frozenset()
    """The gangs whose obstacle an earlier round has looked for."""
    nominations: Mapping[QueueKey, Nomination] = field(default_factory=dict)
    """Those of the last round. Planned afresh, one gang could split up what another has freed."""


@dataclass
class Outcome:
    answers: dict[QueueKey, Plan | Refusal]
    """The queue's answers, amended. A victim has none, and nor has a gang that must not have the plan it was given."""
    nominations: dict[QueueKey, Nomination] = field(default_factory=dict)
    obstacles: dict[QueueKey, Obstacle] = field(default_factory=dict)
    postponed: set[QueueKey] = field(default_factory=set)
    """The gangs whose search for victims is left for the next round."""
    unexplained: set[QueueKey] = field(default_factory=set)
    """The gangs whose obstacle this round has not looked for."""
    explained: set[QueueKey] = field(default_factory=set)

    def takes_nodes(self, key: QueueKey) -> bool:
        """Whether this round has given the gang a plan or victims."""
        return isinstance(self.answers.get(key), Plan) or bool(
            key in self.nominations and self.nominations[key].victims
        )

    @property
    def nodes_to_clear(self) -> set[str]:
        """The nodes for which this round has chosen victims."""
        return {node for nomination in self.nominations.values() if nomination.victims for node in nomination.nodes}


def amend(
    snapshot: Snapshot,
    pending: Iterable[PendingGang],
    answers: Mapping[QueueKey, Plan | Refusal],
    facts: Facts,
    spares: int = 0,
) -> Outcome:
    """`answers` are the queue's for this snapshot."""

    def turn(gang: PendingGang) -> tuple[int, bool, bool, QueueKey]:
        is_repair = bool(gang.previous and gang.previous.reserved)
        has_nomination = gang.key in facts.preemptors or gang.key in facts.nominations
        return gang.key.minus_priority, not has_nomination, not is_repair, gang.key

    one_round = _Round(snapshot, facts, spares, Outcome(dict(answers)))
    for gang in sorted(pending, key=turn):
        one_round.visit(gang)
    return one_round.outcome


class _Lower(NamedTuple):
    """The holders below one priority."""

    reserved: Keys
    stopped: Keys
    """Those, and the ones whose idle pods may be deleted."""
    evictable: Keys
    """Those, and the running ones that may be preempted."""
    everyone: Keys


class _Round:
    def __init__(self, snapshot: Snapshot, facts: Facts, spares: int, outcome: Outcome) -> None:
        self.outcome = outcome
        self._facts, self._spares = facts, spares
        self._at_start = self._snapshot = snapshot
        self._changes: dict[str, NodeInfo] = {}
        """What the gangs so far have been given. It is applied only when another needs the snapshot."""
        self._has_amended = False
        """This step has given out nodes, which the queue did not know."""
        self._going = self._leaving = facts.leaving | {LEAVING}
        self._victims: Keys = frozenset()
        self._allowed = Counter(facts.allowed)
        self._lower: dict[int, _Lower] = {}
        self._on_start: dict[Hashable, bool] = {}
        self._failures: dict[Hashable, Obstacle | None] = {}
        self._candidates: dict[QueueKey, Candidate] = {}
        self._explained: set[Hashable] = set()
        self._has_anti_affinity = any(shard.anti_affinity for shard in snapshot.shards)
        self._nominations_on = Counter(node for nomination in facts.nominations.values() for node in nomination.nodes)
        self._cleared = {
            node for key in facts.preemptors.keys() & facts.nominations for node in facts.nominations[key].nodes
        }
        """A reservation that the queue has made since these were nominated does not take them."""
        self._searches = self._calls = 0
        # A victim that is chosen already must not be chosen, or charged, for another gang as well.
        for chosen in facts.preemptors.values():
            self._choose(chosen)
        self._soon = self._without(snapshot, self._going)
        """The cluster once the pods that are leaving, and all victims, have gone."""
        self._stale: set[str] = set()
        """The nodes that have changed since that was last brought up to date."""

    def visit(self, gang: PendingGang) -> None:
        answers = self.outcome.answers
        if gang.key in self._victims:
            del answers[gang.key]
            return
        if self._keeps_nomination(gang):
            return
        answer = answers[gang.key]
        if isinstance(answer, Plan) and not self._still_fits(gang, answer):
            answer = answers[gang.key] = gang.plan(self._seen_by(gang), self._spares)
        if isinstance(answer, Plan):
            self._give(gang, answer)
        elif not self._make_room(gang) and answer.reserved:
            names = answer.reserved.names - self._cleared
            self._changes |= {name: self._node(name).excluded(RESERVED) for name in names}
            self._stale |= names

    def _keeps_nomination(self, gang: PendingGang) -> bool:
        """Goes on with the last round's nomination, unless that has failed or the gang can start on free nodes."""
        nomination, answer = self._facts.nominations.get(gang.key), self.outcome.answers[gang.key]
        if nomination is None or nomination.gang != gang:
            return False
        if isinstance(answer, Plan):
            contested = self._nominations_on - Counter(nomination.nodes)
            if _nodes_of(answer).isdisjoint(contested) and self._still_fits(gang, answer):
                return False
        if planner.still_fits(self._seen_by(gang), gang.request, nomination.plan):
            self._grant(gang, nomination.plan)
        elif planner.still_fits(self._seen_soon_by(gang), gang.request, nomination.plan):
            self._hold(nomination._replace(victims={}))
            if isinstance(answer, Plan):
                del self.outcome.answers[gang.key]
        else:
            return False
        return True

    def _grant(self, gang: PendingGang, plan: Plan) -> None:
        self.outcome.answers[gang.key], self._has_amended = plan, True
        self._give(gang, plan)

    def _hold(self, nomination: Nomination) -> None:
        self.outcome.nominations[nomination.gang.key], self._has_amended = nomination, True
        self._victims = self._victims.union(nomination.victims, self._facts.preemptors.get(nomination.gang.key, ()))
        self._give(nomination.gang, nomination.plan, is_nomination=True)

    def _still_fits(self, gang: PendingGang, plan: Plan) -> bool:
        """A plan on other nodes can matter too, as by anti-affinity in a rack."""
        if not self._has_amended:
            return True
        # The queue has heeded its own reservations. A plan that it made on reserved nodes ends before they are needed.
        seen = self._seen_by(gang)
        reserved = (name for name in _nodes_of(plan) if seen[name].node.unfit is RESERVED)
        opened = {name: replace(seen[name], node=self._at_start[name].node) for name in reserved}
        return planner.still_fits(seen.updated(opened), gang.request, plan)

    def _make_room(self, gang: PendingGang) -> bool:
        """Returns whether the gang has got a plan or a nomination."""
        facts, lower = self._facts, self._below(gang.key)
        barred = facts.barred.get(gang.key)
        may_stop = barred not in (Obstacle.NEVER, Obstacle.KUEUE)
        barred = barred if facts.enabled or not may_stop else Obstacle.OFF
        permitted = lower.evictable if barred is None else lower.stopped if may_stop else lower.reserved
        # A gang may also take what one of lower priority has freed for itself.
        has_nomination = any(
            key == gang.key or key.minus_priority > gang.key.minus_priority for key in facts.preemptors
        )
        if has_nomination or permitted:
            question = self._question(gang, permitted)
            if question not in self._failures:
                if self._nominate(gang, permitted):
                    return True
                if gang.key not in self.outcome.postponed:
                    self._failures[question] = self.outcome.obstacles.get(gang.key)
            elif obstacle := self._failures[question]:
                self.outcome.obstacles[gang.key] = obstacle
        if gang.key not in self.outcome.obstacles and (obstacle := self._obstacle(gang, lower, barred)):
            self.outcome.obstacles[gang.key] = obstacle
        return False

    def _obstacle(self, gang: PendingGang, lower: _Lower, barred: Obstacle | None) -> Obstacle | None:
        with_obstacle, without = (lower.reserved, lower.evictable) if barred else (lower.evictable, lower.everyone)
        if with_obstacle is without:
            return None
        if (question := self._question(gang, without)) not in self._explained:
            if len(self._explained) >= _EXPLAINED * (1 if gang.key in self._facts.explained else 2):
                self.outcome.unexplained.add(gang.key)
                return None
            self._explained.add(question)
        self.outcome.explained.add(gang.key)
        # A gang that would fit in spite of the obstacle is only waiting for its turn.
        is_decisive = self._fits_at_start(gang, without) and not self._fits_at_start(gang, with_obstacle)
        return (barred or Obstacle.PROTECTED) if is_decisive else None

    def _nominate(self, gang: PendingGang, permitted: Keys) -> bool:
        is_preemptor = gang.key in self._facts.preemptors
        if self._searches >= _SEARCHES and not is_preemptor:
            self.outcome.postponed.add(gang.key)
            return False
        soon = self._seen_soon_by(gang)
        new: Keys = frozenset()
        if (plan := self._fit(soon, gang)) is None:
            if (found := self._search(gang, soon, permitted - self._going)) is None:
                return False
            new, plan = found
            self._searches += 1
            self._choose(new)
            self._soon = self._without(self._soon, new)
        elif at_once := self._fit(self._seen_by(gang), gang):
            self._grant(gang, at_once)
            return True
        added = {key: (sum(self._candidates[key].npus.values()), self._facts.holders[key].holding) for key in new}
        self._hold(Nomination(gang, plan, added))
        return True

    def _search(self, gang: PendingGang, soon: Snapshot, pool: Keys) -> tuple[Keys, Plan] | None:
        def plan_without(chosen: Keys) -> Plan | None:
            self._calls += 1
            return self._fit(self._without(soon, chosen), gang)

        if not pool or plan_without(pool) is None:
            return None
        self._candidates = self._candidates or self._all_candidates()
        candidates = [self._candidates[key] for key in pool if key in self._candidates]
        problem = victims.Problem(soon, gang.request.npus, candidates, self._allowed, plan_without)
        found = victims.cheapest(problem, _CALLS_WHEN_SPENT if self._calls > _CALLS else None)
        if found is None and any(each.charges for each in candidates):
            self.outcome.obstacles[gang.key] = Obstacle.BUDGET
        return found

    def _all_candidates(self) -> dict[QueueKey, Candidate]:
        npus: dict[Hashable, dict[str, int]] = defaultdict(dict)
        for shard in self._at_start.shards:
            for job, on_nodes in shard.cached(_npus_by_job).items():
                npus[job] |= on_nodes
        return {
            key: Candidate(key, npus[key], holder.holding is Holding.RUNNING, holder.charges)
            for key, holder in self._facts.holders.items()
            if key in npus
        }

    def _choose(self, chosen: Keys) -> None:
        self._going |= chosen
        for key in chosen & self._facts.holders.keys():
            self._allowed.subtract(self._facts.holders[key].charges)

    def _below(self, key: QueueKey) -> _Lower:
        if (minus := key.minus_priority) not in self._lower:
            lower = {other: holder for other, holder in self._facts.holders.items() if other.minus_priority > minus}
            reserved = frozenset(other for other, holder in lower.items() if holder.holding is Holding.RESERVED)
            evictable = reserved.union(other for other, holder in lower.items() if not holder.protected)
            stopped = frozenset(other for other in evictable if lower[other].holding is not Holding.RUNNING)
            # Equal sets become one object, so that they are quick to compare.
            same = {each: each for each in (reserved, stopped, evictable, frozenset(lower))}
            self._lower[minus] = _Lower(same[reserved], same[stopped], same[evictable], same[frozenset(lower)])
        return self._lower[minus]

    def _fits_at_start(self, gang: PendingGang, without: Keys) -> bool:
        """Leaves the other pending gangs out of account, so that equal gangs share the answer."""
        question = self._question(gang, without)
        if question not in self._on_start:
            snapshot = self._without(_without_own(self._at_start, gang), self._leaving | without)
            self._on_start[question] = self._fit(snapshot, gang) is not None
        return self._on_start[question]

    def _question(self, gang: PendingGang, without: Keys) -> Hashable:
        """Equal for gangs that are sure to get the same answer. Equal requests may differ in their labels."""
        reads_labels = self._has_anti_affinity or any(each.needs.pod_selectors for each in gang.request.sets)
        is_unique = (
            reads_labels or gang.previous or gang.key in self._facts.preemptors or gang.key in self._facts.holders
        )
        return gang.key if is_unique else gang.request, without

    def _fit(self, snapshot: Snapshot, gang: PendingGang) -> Plan | None:
        """On a full cluster, counting answers most questions, and costs far less than the planner."""
        if gang.previous is None and sum(shard.cached(_free_npus) for shard in snapshot.shards) < gang.request.npus:
            return None
        return answer if isinstance(answer := gang.plan(snapshot, self._spares), Plan) else None

    def _without(self, snapshot: Snapshot, jobs: Keys) -> Snapshot:
        stuck = self._facts.stuck

        def drain(shard: Shard) -> Shard:
            here = jobs.intersection(shard.cached(_npus_by_job))
            return shard.cached(_without_jobs, here, frozenset(shard.nodes.keys() & stuck)) if here else shard

        return snapshot.map_shards(drain)

    def _seen_by(self, gang: PendingGang) -> Snapshot:
        if self._changes:
            self._snapshot, self._changes = self._snapshot.updated(self._changes), {}
        return _without_own(self._snapshot, gang)

    def _seen_soon_by(self, gang: PendingGang) -> Snapshot:
        infos, stuck = {name: self._node(name) for name in self._stale}, self._facts.stuck
        changes = {name: info if name in stuck else _drained(info, self._going) for name, info in infos.items()}
        self._soon, self._stale = self._soon.updated(changes), set()
        return _without_own(self._soon, gang)

    def _node(self, name: str) -> NodeInfo:
        return self._changes.get(name) or self._snapshot[name]

    def _give(self, gang: PendingGang, plan: Plan, is_nomination: bool = False) -> None:
        added = plan.by_node(gang.request.usages(gang.key))
        self._stale.update(added)
        for name, pods in added.items():
            info = self._node(name)
            info = info.with_pods((*(pod for pod in info.pods if not _is_own(pod, gang)), *pods))
            # The node may look idle, so the gangs that follow are told why it is not.
            is_full = is_nomination and sum(pod.needs.npus for pod in pods) >= info.hardware.whole_npus
            self._changes[name] = info.excluded(_HELD) if is_full else info


def _nodes_of(plan: Plan) -> frozenset[str]:
    return frozenset(assigned.node for assigned in plan.assignments)


def _free_npus(shard: Shard) -> int:
    return sum(sum(info.free) for info in shard.nodes.values() if info.node.unfit not in (_HELD, RESERVED))


def _npus_by_job(shard: Shard) -> dict[Hashable, dict[str, int]]:
    found: dict[Hashable, dict[str, int]] = defaultdict(dict)
    for name, info in shard.nodes.items():
        for pod in info.pods:
            if pod.job is not None and pod.needs.npus:
                found[pod.job][name] = found[pod.job].get(name, 0) + pod.needs.npus
    return found


def _without_jobs(shard: Shard, jobs: Keys, stuck: frozenset[str]) -> Shard:
    by_job = shard.cached(_npus_by_job)
    names = {name for job in jobs for name in by_job[job]} - stuck
    return shard.updated({name: _drained(shard.nodes[name], jobs) for name in names})


def _drained(info: NodeInfo, jobs: Keys) -> NodeInfo:
    def goes(pod: PodUsage) -> bool:
        if pod.job != LEAVING:
            return pod.job in jobs
        # Unlabelled pods are not watched, so nothing would tell us of one that never ends.
        return pod.terminated or (not pod.reserved and pod.labels.get(keys.MANAGED) == "true")

    staying = [pod for pod in info.pods if not goes(pod)]
    return info.with_pods(staying) if len(staying) < len(info.pods) else info


def _is_own(pod: PodUsage, gang: PendingGang) -> bool:
    """Whether the gang's next plan replaces this."""
    return pod.job == gang.key and (pod.reserved or bool(gang.previous and gang.previous.has_pods))


def _without_own(snapshot: Snapshot, gang: PendingGang) -> Snapshot:
    names = [name for shard in snapshot.shards for name in shard.cached(_npus_by_job).get(gang.key, ())]
    changes = {name: snapshot[name].with_pods(p for p in snapshot[name].pods if not _is_own(p, gang)) for name in names}
    return snapshot.updated(changes) if changes else snapshot
