"""The choice of victims, and the step after the queue that makes it."""

import random
from dataclasses import replace

import pytest

from a5_operator.api.preemption import Holding
from a5_operator.lifecycle.standing import Order, Standing
from a5_operator.placement import budgets, planner, preemption, victims
from a5_operator.placement.preemption import Facts, Holder, Obstacle
from a5_operator.placement.queue import PendingGang
from a5_operator.placement.request import Plan, Refusal
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads import pods
from tests.support import manifests
from tests.support.node_infos import cluster, request
from tests.support.preemption import key, next_facts, one_round, seeded, with_gang

HIGH = key("high", 5)


def filled(racks, gangs):
    """The gangs take whole nodes in order. A gang of None leaves its nodes idle."""
    nodes = {info.node.name: info for info in cluster(racks)}
    names = iter(list(nodes))
    for job, size in gangs:
        taken = [next(names) for _ in range(size)]
        with_gang(nodes, job, taken if job else [])
    return Snapshot(nodes.values()), Facts(True, {job: Holder(Holding.RUNNING) for job, _ in gangs if job})


def victims_of(outcome, job=HIGH):
    return sorted(victim.name for victim in outcome.nominations[job].victims)


@pytest.mark.parametrize("gangs", [3, 7, victims.EXACT_CANDIDATES])
def test_the_victims_have_the_fewest_npus_that_suffice(gangs):
    solved = 0
    for seed in range(40):
        case = seeded(seed, gangs)
        chosen = case.chosen()
        assert (chosen and case.cost(chosen)) == case.least_cost(), seed
        assert chosen is None or (case.is_allowed(chosen) and case.suffices(chosen)), seed
        solved += chosen is not None
    assert 10 <= solved < 40


@pytest.mark.parametrize("gangs", [16, 40])
def test_among_more_gangs_the_victims_suffice_and_none_can_be_spared(gangs):
    cases = [(case, chosen) for seed in range(30) if (chosen := (case := seeded(seed, gangs)).chosen())]
    assert len(cases) >= 20
    for case, chosen in cases:
        assert case.is_allowed(chosen) and case.suffices(chosen)
        assert not any(case.suffices(chosen - {job}) for job in chosen)


@pytest.mark.parametrize(
    "gangs, asked, expected",
    [
        ([(key("a"), 2), (key("b"), 2), (key("c"), 3)], request(3), ["c"]),
        ([(key("a", 1), 2), (key("b", 0), 2), (key("c", 2), 2)], request(2), ["b"]),
        ([(key("a"), 2), (key("c"), 2), (key("b"), 2)], request(2), ["c"]),
        ([(key("a"), 1), (key("b"), 3), (None, 2), (key("c"), 2)], request(4, rack_block=32), ["c"]),
    ],
    ids=["one larger gang", "the lowest priority", "the last in the queue", "the rack with idle nodes"],
)
@pytest.mark.parametrize("others", [0, 20], ids=["exact", "heuristic"])
def test_choices(gangs, asked, expected, others):
    more = [(key(f"other{index}", 4), 4) for index in range(others)]
    snapshot, facts = filled([4] * others + [4, sum(size for _, size in gangs) - 4], more + gangs)
    assert victims_of(one_round(snapshot, [PendingGang(HIGH, asked)], facts)) == expected


def test_a_second_preemptor_uses_what_is_left_of_the_firsts_victim():
    snapshot, facts = filled([4], [(key("a"), 2), (key("b"), 2)])
    pending = [PendingGang(key(name, 5), request(1)) for name in "xyz"]
    outcome = one_round(snapshot, pending, facts)
    assert [victims_of(outcome, gang.key) for gang in pending] == [["b"], [], ["a"]]
    assert len({nomination.nodes for nomination in outcome.nominations.values()}) == 3


def test_the_idle_nodes_that_a_preemptor_counts_on_go_to_no_later_job():
    snapshot, facts = filled([2], [(key("a"), 1), (None, 1)])
    pending = [PendingGang(HIGH, request(2)), PendingGang(small := key("small", 1), request(1))]
    planned = {HIGH: planner.plan(snapshot, request(2)), small: planner.plan(snapshot, request(1))}
    assert isinstance(planned[small], Plan)
    outcome = preemption.amend(snapshot, pending, planned, facts)
    assert isinstance(outcome.answers[small], Refusal) and small not in outcome.nominations
    assert "2 kept for a job that waits for pods to end there" in str(outcome.answers[small])


def test_no_job_preempts_on_nodes_that_are_reserved_for_one_ahead_of_it():
    snapshot, facts = filled([2], [(key("a"), 1), (key("b"), 1)])
    patient = PendingGang(key("patient", 9), request(2))
    facts = replace(facts, barred={patient.key: Obstacle.NEVER})
    outcome = one_round(snapshot, [patient, PendingGang(HIGH, request(1))], facts)
    assert (outcome.nominations, outcome.obstacles) == ({}, {patient.key: Obstacle.NEVER})


def test_a_reservation_does_not_take_what_a_preemptor_is_already_clearing():
    snapshot, facts = filled([2], [(key("a"), 1), (key("b"), 1)])
    patient, high = PendingGang(key("patient", 9), request(2)), PendingGang(HIGH, request(1))
    first = one_round(snapshot, [high], facts)
    facts = replace(next_facts(facts, first), barred={patient.key: Obstacle.NEVER})
    assert one_round(snapshot, [patient, high], facts).nominations == {
        HIGH: first.nominations[HIGH]._replace(victims={})
    }


def test_preemptors_that_wait_together_choose_no_further_victims():
    several = 0
    for seed in range(40):
        case, rng = seeded(seed, 24), random.Random(seed)
        requests = [request(1), request(2), request(2, rack_block=16), request(4, rack_block=32), request(3, 4)]
        pending = [PendingGang(key(f"high{index}", 5), rng.choice(requests)) for index in range(5)]
        first = one_round(Snapshot(case.nodes.values()), pending, case.facts)
        for gang in [gang for gang in pending if isinstance(first.answers[gang.key], Plan)]:
            nodes = [assigned.node for assigned in first.answers[gang.key].assignments]
            with_gang(case.nodes, gang.key, nodes, gang.request.npus // gang.request.pods)
            pending.remove(gang)
        second = one_round(Snapshot(case.nodes.values()), pending, next_facts(case.facts, first))
        assert not any(second.nominations[job].victims for job in first.nominations), seed
        several += len(first.nominations) > 1
    assert several > 20


def test_a_round_gives_new_victims_to_few_gangs_and_leaves_the_rest_for_the_next():
    snapshot, facts = filled([12], [(key(f"low{index}"), 1) for index in range(12)])
    outcome = one_round(snapshot, [PendingGang(key(f"high{index:02}", 5), request(1)) for index in range(12)], facts)
    assert (
        len(outcome.nominations) == 8
        and min(outcome.postponed) > max(outcome.nominations)
        and len(outcome.postponed) == 4
    )


@pytest.mark.parametrize(
    "standing, priority, permitted, obeys",
    [
        (Standing(0, Holding.RUNNING), 1, Holding.RUNNING, True),
        (Standing(1, Holding.RUNNING), 1, Holding.RUNNING, False),
        (Standing(0, Holding.RUNNING), 1, Holding.STOPPED, False),
        (Standing(0, Holding.STOPPED), 1, Holding.RESERVED, False),
        (Standing(0, Holding.STOPPED, protected=True), 1, Holding.RUNNING, False),
        (Standing(0, Holding.RESERVED, protected=True), 1, Holding.RESERVED, True),
        (Standing(0, None), 1, Holding.RUNNING, False),
    ],
)
def test_a_victim_checks_the_choice_against_what_it_is_now(standing, priority, permitted, obeys):
    assert standing.obeys(Order("uid", None, priority, permitted)) is obeys


@pytest.mark.parametrize(
    "spec, status, counted",
    [
        ({"selector": {}}, {}, True),
        ({}, {}, False),
        ({"selector": {"matchLabels": {"app": "other"}}}, {}, False),
        ({"selector": {"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]}}, {}, True),
        ({"selector": {}}, {"phase": "Pending"}, False),
        ({"selector": {}}, {"conditions": [{"type": "Ready", "status": "False"}]}, True),
        (
            {"selector": {}, "unhealthyPodEvictionPolicy": "AlwaysAllow"},
            {"conditions": [{"type": "Ready", "status": "False"}]},
            False,
        ),
    ],
)
def test_which_pods_a_budget_counts(spec, status, counted):
    budget = budgets.parse({"metadata": {"namespace": "", "name": "budget"}, "spec": spec})
    pod = pods.parse(manifests.pod_of(manifests.job()) | {"status": {"phase": "Running"} | status})
    assert budgets.charges({"": [budget], "other": [budget]}, [pod]) == ({"/budget": 1} if counted else {})


@pytest.mark.parametrize("observed, allowed", [(1, 0), (2, 3)])
def test_a_budget_allows_nothing_while_its_status_is_out_of_date(observed, allowed):
    metadata, status = {"namespace": "team", "name": "budget", "generation": 2}, {"disruptionsAllowed": 3}
    assert budgets.parse({"metadata": metadata, "status": status | {"observedGeneration": observed}}).allowed == allowed
