"""Seeded clusters that are full of gangs, and the cheapest victims in them by brute force."""

import itertools
import random
from dataclasses import dataclass, replace

from a5_operator.api.preemption import Holding
from a5_operator.placement import planner, preemption, queue
from a5_operator.placement.preemption import Facts, Holder
from a5_operator.placement.queue import PendingGang, QueueKey
from a5_operator.placement.request import Plan, Request
from a5_operator.placement.snapshot import Snapshot
from tests.support import node_infos


def key(name, priority=0):
    return QueueKey(-priority, "", "team", name)


def with_gang(nodes, job, names, npus=8):
    """Puts one running pod of the job on each named node."""
    for name in names:
        (usage,) = node_infos.request(1, npus).usages(job)
        nodes[name] = nodes[name].with_pods((*nodes[name].pods, replace(usage, reserved=False)))


def one_round(snapshot, pending, facts):
    return preemption.amend(snapshot, pending, queue.schedule(snapshot, pending), facts)


def next_facts(facts, outcome):
    """What the next round knows if no victim has moved yet."""
    chosen = {
        job: facts.preemptors.get(job, frozenset()).union(each.victims) for job, each in outcome.nominations.items()
    }
    preemptors = {job: victims for job, victims in chosen.items() if victims}
    return replace(
        facts, preemptors=preemptors, nominations=outcome.nominations, explained=facts.explained | outcome.explained
    )


@dataclass
class Case:
    nodes: dict
    request: Request
    facts: Facts
    npus: dict

    def chosen(self):
        """The victims, or None."""
        outcome = one_round(Snapshot(self.nodes.values()), [PendingGang(key("high", 5), self.request)], self.facts)
        return next((set(nomination.victims) for nomination in outcome.nominations.values()), None)

    def suffices(self, victims):
        nodes = [info.with_pods(pod for pod in info.pods if pod.job not in victims) for info in self.nodes.values()]
        return isinstance(planner.plan(nodes, self.request), Plan)

    def is_allowed(self, victims):
        holders = [self.facts.holders[job] for job in victims]
        if any(job.minus_priority <= -5 for job in victims) or any(holder.protected for holder in holders):
            return False
        return sum(holder.charges.get("budget", 0) for holder in holders) <= self.facts.allowed["budget"]

    def cost(self, victims):
        return sum(self.npus[job] for job in victims)

    def least_cost(self):
        jobs = [job for job in self.npus if self.is_allowed([job])]
        subsets = (each for size in range(len(jobs) + 1) for each in itertools.combinations(jobs, size))
        if not self.suffices(jobs):
            return None
        missing = self.request.npus - sum(sum(info.free) for info in self.nodes.values())
        enough = sorted((each for each in subsets if self.cost(each) >= missing), key=self.cost)
        return next((self.cost(each) for each in enough if self.is_allowed(each) and self.suffices(each)), None)


def seeded(seed, gangs):
    """A cluster with so many gangs of lower priority and two others, and a job that does not fit in it."""
    rng = random.Random(seed)
    while True:
        racks = [[rng.choice([2, 4, 4]) for _ in range(max(gangs // 4, 1))] for _ in range(2)]
        nodes = {info.node.name: info for info in node_infos.cluster(*racks)}
        holders, npus = {}, {}
        for index in range(gangs + 2):
            each, pods = rng.choice([(2, 1), (4, 1), (4, 3), (8, 1), (8, 1), (8, 2), (8, 3)])
            room = [name for name, info in nodes.items() if sum(info.free) >= each]
            if names := rng.sample(room, pods) if len(room) >= pods and rng.random() < 0.5 else room[:pods]:
                job = key(f"job{index}", rng.randrange(3) if index < gangs else 5)
                with_gang(nodes, job, names, each)
                charges = {"budget": len(names)} if rng.random() < 0.25 else {}
                holders[job], npus[job] = Holder(Holding.RUNNING, False, charges), each * len(names)
        blocks = rng.choice([{}, {}, {"rack_block": 16}, {"rack_block": 32}, {"super_pod_block": 32}])
        request = node_infos.request(rng.choice([4, 8] if blocks else [1, 2, 3, 5, 7]), **blocks)
        case = Case(nodes, request, Facts(True, holders, allowed={"budget": rng.randrange(4)}), npus)
        if sum(job.minus_priority > -5 for job in npus) == gangs and not case.suffices(()):
            return case
