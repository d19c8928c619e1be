"""The rounds, the judge and the report of `a5ctl validate`, on simulated hardware."""

import dataclasses
import json
import random
from collections import Counter

import pytest

from a5_operator.errors import UserError
from a5_operator.fabric.levels import Network
from a5_operator.validation import drawing, report, results, rounds, selection
from a5_operator.validation.levels import BETWEEN_NODES, Level, Node
from a5_operator.validation.samples import Part, Problem
from a5_operator.validation.selection import Selection
from benchmarks.validation import Defect, Hardware, cluster, trial, validate

EVERYWHERE = (Level.NODE, *BETWEEN_NODES)
SLOW_UPLINKS = Defect(BETWEEN_NODES, 0.8)
SIXTEEN = cluster(16)


def by_index(defects):
    return {f"node-{index:04}": defect for index, defect in defects.items()}


def run(nodes, defects, selected=None):
    return validate(nodes, Hardware(by_index(defects), noise=0.01), selected and [nodes[at] for at in selected])


def named(result):
    return sorted((each.subject, each.problem, each.level, each.certain) for each in result.findings)


def statuses(result):
    return Counter(each.status.value for each in result.nodes)


@pytest.mark.parametrize(
    ("defects", "subject", "problem", "level"),
    [
        ({3: Defect((Level.MEMORY,), 0.8, [5])}, "node-0003 npu-5", "slow", "memory"),
        ({3: Defect((Level.MEMORY,), 0.8)}, "node-0003", "slow", "memory"),
        ({3: Defect((Level.MEMORY,), npus=[1], wrong=True)}, "node-0003 npu-1", "wrong", "memory"),
        ({3: Defect(EVERYWHERE, 0.1, [5])}, "node-0003 npu-5", "slow", "node"),
        ({3: Defect(EVERYWHERE, npus=[5], wrong=True)}, "node-0003 npu-5", "wrong", "node"),
        ({3: Defect(EVERYWHERE, 0.8)}, "node-0003", "slow", "node"),
        ({3: Defect(EVERYWHERE, wrong=True)}, "node-0003", "wrong", "node"),
        ({3: SLOW_UPLINKS}, "node-0003", "slow", "rack"),
        ({3: Defect(BETWEEN_NODES, 0.8, [6])}, "node-0003 npu-6", "slow", "rack"),
        ({3: Defect(BETWEEN_NODES, wrong=True)}, "node-0003", "wrong", "rack"),
        ({3: Defect((Level.SUPER_POD,), 0.8)}, "node-0003", "slow", "super_pod"),
        (dict.fromkeys(range(8, 16), SLOW_UPLINKS), "rack 1 of super pod 0 (8 nodes)", "slow", "rack"),
    ],
)
def test_the_faulty_part_alone_is_named(defects, subject, problem, level):
    result = run(SIXTEEN, defects)
    assert named(result) == [(subject, problem, level, True)]
    assert statuses(result)["failed"] == len(defects)


def test_a_clean_cluster_passes_in_two_rounds_for_each_level():
    for count in (16, 128):
        result = run(cluster(count, count // 4, count // 2), {})
        assert (result.passed, result.findings, result.rounds) == (True, (), 8)


def test_the_nodes_of_a_large_super_pod_take_turns_with_a_small_one_for_a_limited_time():
    assert run(cluster(18, super_pod_nodes=16), {}).passed
    assert statuses(run(cluster(17, super_pod_nodes=16), {}))["incomplete"] >= 16 - rounds.MAX_ROUNDS


@pytest.mark.parametrize("selected", [None, range(8, 16)], ids=["all", "that rack"])
@pytest.mark.parametrize("level", [Level.RACK, Level.SUPER_POD])
def test_a_slow_rack_is_named_as_a_rack(level, selected):
    result = run(cluster(32), dict.fromkeys(range(8, 16), Defect((level,), 0.8)), selected)
    assert named(result) == [("rack 1 of super pod 0 (8 nodes)", "slow", level, True)]
    assert sorted(result.to_quarantine()) == [f"node-{at:04}" for at in range(8, 16)]


def test_a_slow_super_pod_is_named_and_not_quarantined():
    result = run(cluster(24, 4, 8), dict.fromkeys(range(8), Defect((Level.SCALE_OUT,), 0.7)))
    assert named(result) == [("super pod 0 (8 nodes)", "slow", "scale_out", True)]
    assert result.to_quarantine() == {}


@pytest.mark.parametrize("defect", [SLOW_UPLINKS, Defect(BETWEEN_NODES, wrong=True)], ids=["slow", "wrong"])
@pytest.mark.parametrize("count", [3, 4, 5, 7])
def test_a_few_nodes_are_enough_wherever_the_faulty_one_is(count, defect):
    for at in range(count):
        result = run(cluster(count), {at: defect})
        assert [each.subject for each in result.findings] == [f"node-{at:04}"]
        # Wrong sums have no bandwidth, which leaves the other two of three nodes with nothing to be compared with.
        assert statuses(result) == {"failed": 1, "incomplete" if defect.wrong and count == 3 else "passed": count - 1}


def test_two_nodes_cannot_say_which_is_at_fault_and_do_not_pass():
    assert statuses(run(cluster(2), {0: Defect(BETWEEN_NODES, wrong=True)})) == {"inconclusive": 2}
    assert statuses(run(cluster(2), {0: Defect(BETWEEN_NODES, 0.5, [2])})) == {"inconclusive": 2}
    result = run(cluster(2), {0: SLOW_UPLINKS})
    assert statuses(result) == {"incomplete": 2}
    assert "no other pair of nodes to compare" in result.nodes[0].notes[0]
    assert result.to_quarantine() == {}


@pytest.mark.parametrize("seed", range(30))
def test_a_sound_node_is_incomplete_exactly_if_that_was_foreseen(seed):
    chance, nodes = random.Random(seed), cluster(8, 2, 4)
    chosen, *idle = chance.sample(nodes, chance.randint(3, 8))
    taking_part = {node.name: node for node in (chosen, *selection.partners([chosen], idle))}
    validation = rounds.Validation(taking_part, {chosen.name}, nodes, 0.1)
    foreseen = report.levels_without_peers(validation)
    for current in validation.rounds():
        validation.record(current, [Hardware({}, noise=0.01).run(current.level, gang) for gang in current.gangs])
    (result,) = report.of(validation).nodes
    assert [note.partition(" was ")[0] for note in result.notes] == [level.words.capitalize() for level in foreseen]


@pytest.mark.parametrize(
    ("nodes", "level", "units"),
    [
        (SIXTEEN, Level.SUPER_POD, "rack 0 of super pod 0 and rack 1 of super pod 0"),
        (cluster(24, 4, 12), Level.SCALE_OUT, "super pod 0 and super pod 1"),
    ],
)
def test_the_report_says_that_the_link_between_only_two_units_has_no_peer(nodes, level, units):
    result = run(nodes, dict.fromkeys(range(len(nodes) // 2), Defect((level,), 0.5)))
    (note,) = result.json_object()["not_compared"]
    assert note.startswith(f"{level.words.capitalize()} always went through {units}, so")
    assert run(cluster(24), {}).not_compared == ()


def test_a_node_is_drawn_and_quarantined_by_the_ids_that_its_npus_have():
    nodes = [dataclasses.replace(node, npus=4, ids=(4, 5, 6, 7)) for node in cluster(4)]
    result = run(nodes, {1: Defect(EVERYWHERE, 0.7), 2: Defect((Level.MEMORY,), 0.7, [5])})
    assert {name: sorted(npus) for name, npus in result.to_quarantine().items()} == {
        "node-0001": [4, 5, 6, 7],
        "node-0002": [5],
    }
    assert "node-0002 [~S~~]" in "".join(line.plain for line in drawing.draw(result, 100))


@pytest.mark.parametrize("npus", [1, 2])
def test_nodes_with_one_or_two_npus_can_pass(npus):
    nodes = [dataclasses.replace(node, npus=npus) for node in cluster(4)]
    result = run(nodes, {})
    assert (result.passed, result.rounds) == (True, 4)
    assert named(run(nodes, {2: SLOW_UPLINKS})) == [("node-0002", "slow", "rack", True)]


def test_a_lone_node_has_its_npus_compared_with_each_other():
    assert statuses(run(cluster(1), {})) == {"incomplete": 1}
    assert named(run(cluster(1), {0: Defect(EVERYWHERE, 0.8, [4])})) == [("node-0000 npu-4", "slow", "node", True)]


@pytest.mark.parametrize("level", [Level.NODE, Level.RACK, Level.SUPER_POD, Level.SCALE_OUT])
def test_one_selected_node_gets_partners_on_every_level(level):
    nodes = cluster(32, 4, 16)
    clean = run(nodes, {}, [5])
    assert (clean.passed, len(clean.partners), len(clean.nodes[0].ratios)) == (True, 6, 5)
    assert named(run(nodes, {5: Defect((level,), 0.8)}, [5])) == [("node-0005", "slow", level, True)]


def test_a_faulty_partner_is_named_but_neither_quarantined_nor_held_against_the_selected_node():
    result = run(cluster(8), {0: SLOW_UPLINKS}, [5])
    assert (named(result), result.passed) == ([("node-0000", "slow", "rack", True)], True)
    assert result.to_quarantine() == {}


def drive(nodes, outcome_of, usable=None):
    names = [node.name for node in usable or nodes]
    validation = rounds.Validation({node.name: node for node in usable or nodes}, names, nodes, 0.1)
    for current in validation.rounds():
        used = [node.name for gang in current.gangs for node in gang]
        assert len(used) == len(set(used))
        for first, second in current.gangs if current.level is not Level.NODE else ():
            assert first.pool(current.level) == second.pool(current.level)
            assert first.unit(current.level) != second.unit(current.level)
        validation.record(current, [outcome_of(current, gang) for gang in current.gangs])
    return report.of(validation)


def sound(current, gang):
    return Hardware({}).run(current.level, gang)


def test_a_level_without_an_idle_partner_is_not_passed():
    result = drive(SIXTEEN, sound, usable=SIXTEEN[:8])
    assert statuses(result) == {"incomplete": 8}
    assert result.nodes[0].notes[0].startswith("All-reduce across a super pod was not measured")


def test_another_product_is_no_peer():
    others = [dataclasses.replace(node, product="850") for node in cluster(8)[4:]]
    slower = dict.fromkeys(range(4, 8), Defect(tuple(Level), 0.5))
    assert run(cluster(4) + others, slower).passed


@pytest.mark.parametrize(
    ("outcome", "level", "times", "status"),
    [
        (results.failed, Level.NODE, 99, "failed"),
        (results.failed, Level.RACK, 99, "failed"),
        (results.failed, Level.NODE, 1, "inconclusive"),
        (lambda *_: results.not_run("no pull"), Level.NODE, 99, "not_tested"),
        (lambda *_: results.not_run("no pull"), Level.RACK, 99, "incomplete"),
        (lambda *_: results.not_run("evicted"), Level.RACK, 1, "passed"),
    ],
)
def test_a_gang_that_fails_or_never_starts_is_not_taken_for_slow(outcome, level, times, status):
    left = iter(range(times))

    def outcome_of(current, gang):
        if current.level is level and SIXTEEN[3] in gang and next(left, None) is not None:
            return outcome(level, [node.name for node in gang], "EI0002")
        return sound(current, gang)

    result = drive(SIXTEEN, outcome_of)
    assert statuses(result) == Counter([status] + ["passed"] * 15)
    assert all(each.problem is Problem.FAILED for each in result.findings)


def test_if_every_gang_fails_nobody_is_blamed():
    def failing(level):
        return lambda current, gang: (
            results.failed(level, [n.name for n in gang], "EI0002") if current.level is level else sound(current, gang)
        )

    with pytest.raises(UserError, match=r"none is blamed\. EI0002"):
        drive(SIXTEEN, failing(Level.NODE))
    result = drive(SIXTEEN, failing(Level.SUPER_POD))
    assert (statuses(result), result.rounds, result.to_quarantine()) == ({"inconclusive": 16}, 7, {})


def test_one_slow_link_within_a_node_is_named_and_its_npus_are_not():
    def outcome_of(current, gang):
        ends = {(Part("node-0001", (0,)), Part("node-0001", (2,))), (Part("node-0001", (0, 2)),)}
        samples = sound(current, gang).samples
        return results.Outcome(tuple(s._replace(bytes_per_second=1e9) if s.ends in ends else s for s in samples))

    assert named(drive(cluster(4), outcome_of)) == [("node-0001, between npu-0 and npu-2", "slow", "node", True)]


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_of_cluster_gets_bounded_rounds_and_no_sound_node_fails(seed):
    chance = random.Random(seed)
    has_ub, has_racks, stacked = (chance.random() < 0.5 for _ in range(3))
    nodes = [
        Node(f"node-{at:04}", "any", 8, at // 12 if has_ub else None, at // 4 if has_racks else None)
        for at in sorted(chance.sample(range(30), chance.randint(1, 20)))
    ]
    nodes = [
        dataclasses.replace(
            n, has_ub=has_ub, scale_out=Network.ROCE, stack=str(int(n.name[5:]) // 2) if stacked else None
        )
        for n in nodes
    ]
    faulty = chance.choice(nodes).name
    hardware = Hardware({faulty: Defect(BETWEEN_NODES, 0.7, wrong=chance.random() < 0.5)}, 0.01, seed)
    result = drive(nodes, lambda current, gang: hardware.run(current.level, gang))
    assert result.rounds <= 5 * rounds.MAX_ROUNDS
    assert {each.node.name for each in result.nodes if each.status == "failed"} <= {faulty}
    assert len(nodes) == 1 or next(each for each in result.nodes if each.node.name == faulty).status != "passed"


def test_nodes_that_are_a_fifth_slower_are_found_through_the_noise():
    """`benchmarks/validation.py` has the same at 1,024 nodes, on enough seeds to measure the rates."""
    counts = trial(cluster(96, super_pod_nodes=32), seed=0, slow_nodes=14)
    assert (counts["found"], counts["blamed"]) == (14, 0)


def test_the_drawing():
    defects = {2: Defect(EVERYWHERE, 0.8, [5]), 5: Defect(BETWEEN_NODES, wrong=True)}
    result = validate(cluster(8, 4), Hardware(by_index(defects)))
    assert "\n".join(line.plain for line in drawing.draw(result, 100)) == EXPECTED
    for count in (8, 72):
        assert all(len(line) <= 100 for line in drawing.draw(run(cluster(count), defects), 100))


EXPECTED = """\
Super pod 0
  rack 0   node-0000 [........]  node-0001 [........]  node-0002 [~~~~~S~~]  node-0003 [........]
  rack 1   node-0004 [........]  node-0005 [WWWWWWWW]  node-0006 [........]  node-0007 [........]
A mark is an NPU:  . passed  S slow  W wrong data  ~ incomplete

Usual bandwidth of one NPU, or of a pair of NPUs
  device memory                   1,400.0 GB/s   950
  all-reduce within a node           50.0 GB/s   950
  all-reduce within a rack           40.0 GB/s   950
  all-reduce across a super pod      40.0 GB/s   950

Findings
  S node-0002 npu-5: All-reduce within a node runs at 80% of its peers' bandwidth.
  W node-0005: All-reduce within a rack gives wrong sums.

Not compared
  ~ All-reduce across a super pod always went through rack 0 of super pod 0 and rack 1 of super pod
    0, so a slow uplink there would slow every pair alike. Check its usual bandwidth against the
    rated one.

8 nodes in 8 rounds: 6 passed, 2 failed"""


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (Selection(("node-000[12]", "node-0009")), [1, 2, 9]),
        (Selection(racks=(1,), super_pods=(1,)), [12, 13, 14, 15]),
        (Selection(racks=(1,)), "2 super pods have a rack 1; add --super-pod"),
        (Selection(("node-0001", "nod-0002")), "no node with NPUs matches --node 'nod-0002'"),
        (Selection(super_pods=(0, 7)), "matches --super-pod 7"),
    ],
)
def test_the_selection(given, expected):
    nodes = [dataclasses.replace(node, rack=node.rack % 2) for node in cluster(16, 4, 8)]
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            given.of(nodes)
    else:
        assert given.of(nodes) == [nodes[at] for at in expected]


def test_partners_are_spread_over_racks_two_at_a_time():
    nodes = cluster(40)
    assert Counter(node.rack for node in selection.partners(nodes[:8], nodes[8:])) == {1: 2, 2: 2, 3: 2, 4: 2}
    assert selection.partners(nodes[:24], nodes[24:]) == []


@pytest.mark.parametrize(
    ("step", "not_run", "error"),
    [("loading libhccl.so", True, None), ("HcclAllReduce", False, "failed"), ("sums", False, "wrong")],
)
def test_a_failure_is_read_from_among_other_lines(step, not_run, error):
    line = json.dumps({"measurements": [], "failures": [{"step": step, "message": "why\x1b[2J"}], "code": "EI0002"})
    found = results.parse(f'[INFO] start\r\n{line}\r\n{{"other": 1}}\n{{broken\n')
    outcome = results.outcome(Level.NODE, ["a"], {"a": found})
    assert (bool(outcome.not_run), [sample.error for sample in outcome.samples]) == (not_run, [error] * bool(error))
    assert results.parse("usage: a5-preflight") is None
