"""Times the search for victims with 200 waiting jobs on 4,096 full nodes, and compares its choices with brute force.

Times are processor time, and leave out the queue's own planning.
"""

import random
import time
from collections.abc import Iterator
from dataclasses import replace

from a5_operator.api.preemption import Holding
from a5_operator.placement import preemption, queue
from a5_operator.placement.preemption import Facts, Holder, Outcome
from a5_operator.placement.queue import PendingGang
from a5_operator.placement.snapshot import Snapshot
from tests.support import node_infos
from tests.support import preemption as cases

SEEDS = 100


def full_cluster() -> tuple[Snapshot, Facts]:
    rng = random.Random(0)
    nodes = {info.node.name: info for info in node_infos.cluster(*[[8] * 16] * 32)}
    names, holders = list(nodes), {}
    while names:
        size, job = rng.choice([1, 1, 1, 2, 4, 8, 16]), cases.key(f"low{len(holders)}", rng.randrange(3))
        cases.with_gang(nodes, job, names[:size])
        names, holders[job] = names[size:], Holder(Holding.RUNNING)
    return Snapshot(nodes.values()), Facts(True, holders)


def waiting(sizes: list[int]) -> list[PendingGang]:
    rng = random.Random(0)
    blocks = [{}, {"rack_block": 32}, {"super_pod_block": 32}]
    requests = (node_infos.request(pods, **rng.choice(blocks)) for pods in sizes)
    return [PendingGang(cases.key(f"high{index:03}", rng.randint(3, 5)), each) for index, each in enumerate(requests)]


def rounds(snapshot: Snapshot, pending: list[PendingGang], facts: Facts) -> Iterator[tuple[float, float, Outcome]]:
    """Goes on until no gang is postponed, and once more. No victim ends meanwhile, which is the dearest case."""
    finished = 0
    while finished < 2:
        began = time.process_time()
        answers = queue.schedule(snapshot, pending)
        queued = time.process_time()
        outcome = preemption.amend(snapshot, pending, answers, facts)
        yield queued - began, time.process_time() - queued, outcome
        finished += not outcome.postponed and outcome.unexplained <= facts.explained
        facts = cases.next_facts(facts, outcome)


def main() -> None:
    rng = random.Random(0)
    mixed = waiting([rng.choice([4, 4, 8, 8, 16, 32, 64]) for _ in range(200)])
    for title, pending, enabled in (
        ("200 jobs, off", mixed, False),
        ("200 jobs, on", mixed, True),
        ("200 jobs of 200 sizes, off", waiting(list(range(4, 804, 4))), False),
        ("200 jobs of 200 sizes, on", waiting(list(range(4, 804, 4))), True),
        ("One job of 1,024 pods, on", waiting([1024]), True),
    ):
        snapshot, facts = full_cluster()
        in_queue, times, outcomes = zip(*rounds(snapshot, pending, replace(facts, enabled=enabled)), strict=True)
        print(
            f"{title}, over {len(facts.holders):,} gangs: {len(outcomes[-1].nominations)} get nodes in "
            f"{len(times) - 1} rounds. The first takes {times[0] * 1000:.0f} ms, the slowest "
            f"{max(times) * 1000:.0f} ms, and a later one {times[-1] * 1000:.0f} ms. "
            f"The queue itself takes up to {max(in_queue) * 1000:.0f} ms."
        )
    for gangs in (10, 13):
        ratios, missed = [], 0
        for case in (cases.seeded(seed, gangs) for seed in range(SEEDS)):
            if least := case.least_cost():
                chosen = case.chosen()
                ratios += [case.cost(chosen) / least] if chosen else []
                missed += not chosen
        print(
            f"{gangs} gangs: the fewest NPUs in {ratios.count(1)} of {len(ratios) + missed} cases that have victims, "
            f"at worst {max(ratios):.2f} times as many, and none found in {missed}."
        )


if __name__ == "__main__":
    main()
