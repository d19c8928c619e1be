"""The soak's checker passes what is right, and names each thing that is wrong."""

import ast
import copy
import dataclasses
import json
from pathlib import Path

import pytest

from tests.soak import checker, guards, holders, journal, offers, quiet, recovery, trainer, users
from tests.soak.checker import Started
from tests.soak.holders import CLAIM, PLUGIN, SHARE
from tests.soak.recovery import Outage, Process

NODES = ("node-0", "node-1")
WIRING = {node: checker.Wiring(0, {npu: frozenset([f"{node}/{npu}"]) for npu in range(8)}) for node in NODES}


def rank(number, node, npu):
    level = {"net_layer": 1, "net_instance_id": "0", "rank_addr_list": [{"addr": f"{node}/{npu}", "plane_id": "0"}]}
    return {"rank_id": number, "server_id": node, "device_id": npu, "level_list": [level]}


def table_bytes(spoil=lambda ranks: None):
    ranks = [rank(0, "node-0", 2), rank(1, "node-1", 5)]
    spoil(ranks)
    return json.dumps({"version": "2.0", "status": "completed", "rank_count": 2, "rank_list": ranks}).encode()


ENV = {"A5_POD_RANK": "1", "A5_FIRST_RANK": "1", "A5_RANK_COUNT": "2"}
START = Started("train-1", "b", "node-1", (5,), ENV, table_bytes())


def table(name="train", reason="Published", message="", digest=START.digest, **status):
    allocations = [{"uid": "a", "node": "node-0", "npus": "2"}, {"uid": "b", "node": "node-1", "npus": "5"}]
    conditions = [{"type": "Ready", "reason": reason, "message": message}]
    status = {"generation": 1, "digest": digest, "pods": allocations, "conditions": conditions} | status
    return {"metadata": {"name": name, "uid": name}, "spec": {"workload": {"name": name}}, "status": status}


def verdict(started, published):
    history = checker.History(WIRING)
    assert history.add(published) == []
    return " ".join(history.judge(started))


@pytest.mark.parametrize(("digest", "violations"), [(START.digest, 0), ("sha256:other", 1)])
def test_a_pod_that_does_not_restart_in_place_has_one_table_for_life(digest, violations):
    history = checker.History(WIRING)
    history.add(table())
    history.add(table(generation=2, digest=digest))
    assert len([*history.changed_under({"a": "train-0"})]) == violations


def test_a_right_start_passes():
    assert verdict(START, table()) == ""


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"table": None}, "without a table"),
        ({"table": START.table[:-1]}, "no generation which lists it"),
        ({"uid": "its successor"}, "no generation which lists it"),
        ({"npus": (4,)}, "with NPUs (4,)"),
        ({"node": "node-0"}, "its table says ('node-1'"),
        ({"env": ENV | {"A5_RANK_COUNT": "3"}}, "first rank and count"),
        ({"table": None, "in_gap": True}, "without a table"),
    ],
)
def test_a_wrong_start_is_named(change, words):
    assert words in verdict(dataclasses.replace(START, **change), table())


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (START.table[:-1], "not whole"),
        (START.table.replace(b"completed", b"initializing"), "head is wrong"),
        (table_bytes(list.reverse), "not the pods' NPUs in order"),
        (START.table.replace(b"node-0/2", b"node-0/3"), "not its NPU's"),
        (table_bytes(lambda ranks: ranks[0]["level_list"][0].update(net_instance_id="1")), "have no link"),
    ],
)
def test_a_wrong_table_is_named_though_it_was_published(data, words):
    started = dataclasses.replace(START, table=data)
    assert words in verdict(started, table(digest=started.digest))


def test_equal_input_must_give_equal_bytes():
    history = checker.History(WIRING)
    assert history.add(table()) == history.add(table()) == []
    assert "has changed" in history.add(table(digest="sha256:other"))[0]
    assert "other bytes" in history.add(table("next", digest="sha256:other"))[0]


@pytest.mark.parametrize(
    ("second", "too_many"),
    [
        ({}, False),
        ({"npusPerPod": 5}, True),
        ({"nodes": ["node-0"] * 2}, True),
        ({"npusPerPod": 8, "lapsed": True}, False),
    ],
)
def test_promises_must_fit(second, too_many):
    plan = {"nodes": ["node-0"], "npusPerPod": 4}
    assert bool(list(checker.overpromised([table(plan=plan), table("other", plan=plan | second)]))) == too_many


def test_a_write_to_an_unlabelled_pod_is_named():
    pod = {"kind": "Pod", "metadata": {"namespace": "default", "name": "plain", "labels": {}}}
    assert "unlabelled pod plain" in checker.trespass("operator", "DELETE", pod)[0]
    pod["metadata"]["labels"][checker.MANAGED] = "true"
    assert checker.trespass("operator", "DELETE", pod) == []


IN_PLACE = {"a5-operator.io/restart": "in-place", "a5-operator.io/max-restarts": "1", recovery.SUBMISSION: "train"}
NPUS = {"a": (2,), "b": (5,), "c": (2,)}


def command(uid, attempt=0, *marks, at=None, beside=(), data=START.table):
    index = "1" if uid == "b" else "0"
    process, env = Process(attempt, uid, f"node-{index}"), ENV | {"A5_POD_RANK": index, "A5_FIRST_RANK": index}
    return recovery.Command("train", uid, process, at or 10 * (attempt or 0), beside, env, data, frozenset(marks))


FIRST = [command("a"), command("b")]
OLD_B = FIRST[1].process


def test_attempts_that_follow_each_other_pass():
    commands = [*FIRST, command("a", 1), command("b", 1, beside=(Process(1, "a", "node-0"),))]
    history = checker.History(WIRING)
    history.add(table())
    assert [*recovery.overlaps(commands, []), *recovery.mixed_tables(commands, history, NPUS)] == []


@pytest.mark.parametrize(
    "commands",
    [[*FIRST, command("a", 1, beside=(OLD_B,))], [command("a"), command("a", 1), command("b", at=11)]],
    ids=["an old command lives on", "an old command starts late"],
)
@pytest.mark.parametrize(
    ("outage", "is_lost"),
    [
        (Outage("node-1", 5), True),
        (Outage("node-1", 5, 8), True),
        (Outage("node-0", 5), False),
        (Outage("node-1", -9, -5), False),
        (Outage("node-1", 12), False),
    ],
)
def test_only_the_loss_of_its_own_node_lets_a_command_overlap_the_next_attempt(commands, outage, is_lost):
    words = "attempt 1 of train started before attempt 0 had ended in pod b on node-1"
    assert list(recovery.overlaps(commands, [outage])) == [(words, is_lost)]


@pytest.mark.parametrize(
    ("commands", "npus", "words"),
    [
        ([command("a"), command("b", data=START.table + b" ")], NPUS, "read different bytes"),
        ([command("a", data=None)], NPUS, "without a table"),
        ([command("a", data=START.table[:-1])], NPUS, "no generation which lists it"),
        ([command("c"), command("b")], NPUS, "no one generation lists all pods"),
        ([*FIRST, command("b")], NPUS, "ran attempt 0 twice"),
        (FIRST, NPUS | {"b": (4,)}, "with NPUs (4,)"),
    ],
)
def test_an_attempt_with_a_wrong_table_is_named(commands, npus, words):
    history, others = checker.History(WIRING), [{"uid": "c", "node": "node-0", "npus": "2"}]
    history.add(table())
    history.add(table(generation=2, pods=[*others, {"uid": "d", "node": "node-1", "npus": "5"}]))
    assert words in " ".join(recovery.mixed_tables(commands, history, npus))


def account(settings=None, retries=9, condition=None, counted=(), attempt=None, kills=0, not_ours=(), **status):
    found = recovery.Account("train", kills=kills, not_ours=set(not_ours))
    status["conditions"] = [{"type": condition, "status": "True"}]
    job = users.workload("Job", "train", 2, 1, settings=settings, retries=retries)
    found.see_job(job | {"status": {"uncountedTerminatedPods": {"failed": counted}}})
    found.see_job(job | {"status": status})
    found.see_table(table(phase="Ready", attempt=attempt))
    return found


def made_again(*marks):
    return [command("a", None, *marks[:1]), command("b", None, *marks[1:])]


CRASHED = [command("a", 0, "crashed"), command("b", 0, "crashed")]
SPENT = [*CRASHED, command("a", 1), command("b", 1, "hung")]
GIVEN_UP = {"number": 1, "state": "Failed", "restarts": 1}
DONE = {"completedIndexes": "0-1", "condition": "Complete"}


@pytest.mark.parametrize(
    ("found", "commands"),
    [
        (account(**DONE), made_again("finished", "finished")),
        (account(completedIndexes="0"), made_again("finished", "saved")),
        (account(IN_PLACE, **DONE), [*CRASHED, command("a", 1, "finished"), command("b", 1, "finished")]),
        (account(counted="a", failed=1), made_again("crashed")),
        (account(counted="b", failed=1, not_ours="b"), made_again()),
        (account(retries=0, condition="Failed", counted="ab", failed=2), made_again("crashed")),
        (account(IN_PLACE, attempt=GIVEN_UP, counted="ab", failed=2), SPENT),
        (account(IN_PLACE, attempt={"restarts": 1}, kills=1), FIRST),
    ],
)
def test_a_deserved_success_or_failure_passes(found, commands):
    assert list(found.judge(commands)) == []


@pytest.mark.parametrize(
    ("found", "commands", "words"),
    [
        (account(completedIndexes="1"), made_again("finished", "saved"), "index 1 of train counts as completed"),
        (account(**DONE), [], "index 0 of train counts as completed"),
        (account(condition="Complete"), made_again("finished"), "only 1 of its 2 commands finished"),
        (account(IN_PLACE, completedIndexes="0"), [command("a", 0, "finished"), command("b")], "begun to succeed"),
        (account(IN_PLACE, completedIndexes="0"), [command("a", 0, "finished"), command("a", 1)], "did not finish"),
        (account(counted="b", failed=1), made_again("crashed"), "pod b of train counts against"),
        (account(failed=2), made_again("crashed"), "has spent 2 of its backoffLimit"),
        (account(retries=0, condition="FailureTarget"), made_again("saved"), "has failed, and only 0"),
        (account(IN_PLACE, counted="a", failed=1), CRASHED, "pod a of train counts against"),
        (account(IN_PLACE, attempt={"restarts": 2}), CRASHED, "charged 2 of its max-restarts, and failed 1"),
        (account(IN_PLACE, attempt=GIVEN_UP), CRASHED, "charged 2 of its max-restarts, and failed 1"),
    ],
)
def test_a_false_success_or_failure_is_named(found, commands, words):
    assert words in " ".join(found.judge(commands))


def test_a_drain_may_count_only_against_a_job_that_got_no_policy():
    found = dataclasses.replace(account(counted="a", failed=1), evicted={"a"})
    assert list(found.judge([])) == []
    found.job["spec"]["podFailurePolicy"] = {"rules": []}
    assert "pod a of train counts against" in " ".join(found.judge([]))


def scene(npus=1, bound=True, consent=False, settings=None, through=PLUGIN, broken=None, granted=None, **changes):
    job = users.workload("Job", "train", 2, npus, consent, settings=settings, through=through)
    pods = [copy.deepcopy(job["spec"]["template"]) | {"status": {"phase": "Running"}} for _ in NODES]
    for pod, uid, node in zip(pods, "ab", NODES, strict=True):
        pod["metadata"] |= {"name": uid, "uid": uid}
        pod["spec"]["nodeName"] = node if bound else None
    own = {"a": ("node-0", (2,)), "b": ("node-1", (5,))} if bound else {}
    granted, nodes = own if granted is None else granted, {}
    for node in NODES:
        held = {uid: given for uid, (where, given) in granted.items() if where == node}
        nodes[node] = offers.Node(broken=(broken or {}).get(node, set()), from_plugin=held)
    right = quiet.Scene([job], pods, [table()], nodes, dict.fromkeys(own, START.digest), 0)
    return dataclasses.replace(right, **changes)


BROKEN = {"node-0": {2}, "node-1": set()}
WAITING = [table(reason="WaitingForCapacity")]
TOLD = [table(conditions=[{"type": "Ready", "reason": "Published"}, {"type": "Degraded", "reason": "HardwareFault"}])]


def in_place(commands=FIRST, **changes):
    return scene(settings=IN_PLACE, commands=commands, **changes)


def half_placed(npus, **changes):
    """Pod a keeps its node, while the replacement of pod b waits."""
    found = in_place([], npus=npus, tables=WAITING, granted={"a": ("node-0", tuple(range(npus)))}, **changes)
    found.pods[1]["spec"]["nodeName"] = None
    return found


FAILED = [scene().workloads[0] | {"status": {"conditions": [{"type": "Failed", "reason": "BackoffLimitExceeded"}]}}]
DRA = offers.Node(CLAIM)


def waiting(npus, through, *nodes):
    return scene(npus, bound=False, through=through, tables=WAITING, nodes=dict(zip(NODES, nodes, strict=True)))


def behind(through):
    """A job on the device plugin that would fit, and says that it waits for an older one."""
    found = scene(bound=False, tables=[table(reason="WaitingForCapacity", message="ahead in the queue")])
    found.workloads.append(users.workload("Job", "older", 2, 8, through=through))
    found.tables.append(table("older", reason="WaitingForCapacity"))
    for workload in found.workloads:
        workload["metadata"]["creationTimestamp"] = ""
    return found


@pytest.mark.parametrize(("seconds_left", "may_wait"), [(60, True), (-1, False)])
def test_a_pod_on_a_node_that_its_job_avoids_needs_a_new_place_too(seconds_left, may_wait):
    found = half_placed(8)
    (waiting_table,) = found.tables
    status = waiting_table["status"] | {"avoided": {"node-0": found.now + seconds_left}}
    found = dataclasses.replace(found, tables=[waiting_table | {"status": status}])
    assert (quiet.review(found)[1] == []) is may_wait


@pytest.mark.parametrize(
    ("last_pods", "is_excused"),
    [({"old": "12:05"}, True), ({"old": "12:04"}, False), ({"old": "12:05", "new": "12:06"}, False), ({}, False)],
)
def test_a_job_may_never_get_a_pod_only_if_a_deleted_namesake_got_one_after_it_came(last_pods, is_excused):
    found = scene(bound=False, pods=[], tables=[], last_pods={"train": last_pods})
    found.workloads[0]["metadata"] |= {"uid": "new", "creationTimestamp": "12:05"}
    assert (quiet.review(found)[1] == []) is is_excused


def test_a_job_may_wait_only_behind_one_on_its_own_interface():
    assert "Job train would fit" not in " ".join(quiet.review(behind(PLUGIN))[1])
    assert "Job train would fit" in " ".join(quiet.review(behind(CLAIM))[1])


@pytest.mark.parametrize(
    ("found", "state"),
    [
        (scene(), "running"),
        (scene(workloads=FAILED, tables=[]), "failed by itself"),
        (in_place(running=dict.fromkeys("ab", "sha256:of-the-first-attempt")), "running, in place"),
        (half_placed(8, broken={"node-0": set(), "node-1": {1}}), "WaitingForCapacity"),
        (scene(broken=BROKEN, tables=TOLD), "running, and told of a fault"),
        (scene(8, bound=False, broken=BROKEN, tables=WAITING), "WaitingForCapacity"),
        # Seven NPUs are free and sound, but the scheduler sees seven allocatable and one of them requested.
        (scene(7, bound=False, broken=BROKEN, granted={"c": ("node-0", (2,))}, tables=WAITING), "WaitingForCapacity"),
        (waiting(8, CLAIM, DRA, offers.Node()), "WaitingForCapacity"),
        (waiting(8, PLUGIN, DRA, offers.Node()), "WaitingForCapacity"),
        (waiting(8, CLAIM, DRA, offers.Node(CLAIM, to_share={7})), "WaitingForCapacity"),
        (waiting(1, CLAIM, offers.Node(), offers.Node(CLAIM, from_plugin={"c": (0,)})), "WaitingForCapacity"),
    ],
)
def test_a_job_at_rest_passes(found, state):
    assert quiet.review(found) == ({state: 1}, [])


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (scene(running={"a": START.digest}), "does not run"),
        (scene(running={"a": START.digest, "b": "sha256:old"}), "other bytes than the rest"),
        (in_place(FIRST[:1]), "does not run one command in each pod"),
        (in_place([*FIRST, command("c")]), "does not run one command in each pod"),
        (in_place([command("a"), command("b", 1)]), "does not run one attempt"),
        (in_place([command("a"), command("b", 0, "hung")]), "still hangs"),
        (in_place([command("a"), command("b", data=b"old")]), "other bytes than the rest"),
        (in_place(tables=[table(reason="WaitingForPods")]), "still runs a command"),
        (in_place([], tables=[table(reason="Restarting")]), "has not come to rest"),
        (half_placed(8), "would fit"),
        (scene(workloads=FAILED), "has failed"),
        (scene(granted={}), "NPUs are not the table's"),
        (scene(broken=BROKEN), "not told the truth"),
        (scene(broken=BROKEN, tables=TOLD, consent=True), "has not been repaired"),
        (scene(8, bound=False, tables=WAITING), "would fit"),
        (scene(bound=False, tables=[table(reason="WaitingForCapacity", message="ahead in the queue")]), "would fit"),
        (scene(tables=[table(reason="WaitingForPods")]), "has all its pods"),
        (scene(tables=[table(reason="WaitingForNPUs")]), "has not come to rest"),
        (scene(tables=[]), "has not come to rest"),
        (scene(workloads=[]), "has outlived its workload"),
        (waiting(8, CLAIM, DRA, DRA), "would fit"),
        # Claims name their NPUs, so one that is both broken and held counts once.
        (waiting(7, CLAIM, DRA, offers.Node(CLAIM, broken={2}, from_claims={"c": (2,)})), "would fit"),
        (scene(shown={"node-0": offers.Shown({"status": {}}, {}, [], set(), set(), set())}), "has the allocations {}"),
    ],
)
def test_a_job_that_is_stuck_or_told_a_lie_is_named(found, words):
    assert words in " ".join(quiet.review(found)[1])


def holder(uid, through, npus=(2,), slot=None, memory_mib=25, **changes):
    return dataclasses.replace(holders.Holder(uid, uid, "node-0", through, npus, slot, memory_mib), **changes)


@pytest.mark.parametrize(
    ("new", "old"),
    [
        (holder("b", CLAIM, (3,)), holder("a", PLUGIN)),
        (holder("b", CLAIM), holder("a", PLUGIN, node="node-1")),
        (holder("b", SHARE, slot=3), holder("a", SHARE, slot=0)),
        (holder("b", PLUGIN), holder("a", PLUGIN, is_gone=True)),
        (holder("b", SHARE, slot=0, memory_mib=60), holder("a", SHARE, slot=0, memory_mib=60, is_gone=True)),
    ],
)
def test_holders_that_may_run_together_pass(new, old):
    assert list(holders.clashes(new, [old], 100)) == []


@pytest.mark.parametrize(
    ("new", "old", "words"),
    [
        (holder("b", PLUGIN, (1, 2)), holder("a", PLUGIN), "while pod a"),
        (holder("b", CLAIM), holder("a", PLUGIN, is_gone=True), "while pod a"),
        (holder("b", PLUGIN), holder("a", CLAIM, is_gone=True), "while pod a"),
        (holder("b", CLAIM), holder("a", CLAIM, is_gone=True), "while pod a"),
        (holder("b", SHARE, slot=0), holder("a", PLUGIN, is_gone=True), "while pod a"),
        (holder("b", CLAIM), holder("a", SHARE, slot=0, is_gone=True), "while pod a"),
        (holder("b", SHARE, slot=1), holder("a", SHARE, slot=1), "while pod a"),
        (holder("b", SHARE, slot=4), holder("a", SHARE, slot=1), "number 5 of 4"),
        (holder("b", SHARE, slot=0, memory_mib=76), holder("a", SHARE, slot=1), "100 MiB are promised"),
        (holder("b", SHARE, slot=0, memory_mib=0), holder("a", SHARE, slot=1), "100 MiB are promised"),
        (holder("b", CLAIM, ()), holder("a", CLAIM), "which is none"),
    ],
)
def test_a_second_holder_or_a_share_too_many_is_named(new, old, words):
    assert words in " ".join(holders.clashes(new, [old], 100))


@pytest.mark.parametrize(("through", "right", "wrong"), [(SHARE, {2}, {3}), (PLUGIN, {3}, {2}), (CLAIM, {3}, {2})])
def test_only_a_share_starts_in_share_mode(through, right, wrong):
    assert list(holders.wrong_mode(holder("a", through), right)) == []
    assert "share mode of NPU 2" in " ".join(holders.wrong_mode(holder("a", through), wrong))


MIXED = offers.Node(CLAIM, to_share={7}, broken={0}, from_claims={"a": (1, 2)}, shares={"s": (7, 3)})


def falsehoods(node=MIXED, status=None, **changes):
    right = {
        "interface": "DRA",
        "allocations": [{"podUid": "a", "npus": [1, 2]}],
        "npus": [{"physicalId": npu, "health": "Healthy"} for npu in range(1, 8)],
        "sharing": {"npus": [7], "holders": [{"podUid": "s", "npu": 7, "slot": 3}]},
        "conditions": [{"type": kind, "reason": "Serving"} for kind in ("Ready", "InterfaceReady", "SharingReady")],
    }
    npu_node = {"status": right | (status or {})}
    shown = offers.Shown(npu_node, {"huawei.com/npu.shared": "4"}, [1, 2, 3, 4, 5, 6], {7}, {"of-a"}, {"of-a"})
    return " ".join(offers.falsehoods("node-0", node, dataclasses.replace(shown, **changes), {"a": "of-a"}, {"a"}))


def test_a_node_with_claims_and_shares_passes():
    assert falsehoods() == ""


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"in_slices": []}, "NPUs in slices"),
        ({"in_slices": [0, 1, 2, 3, 4, 5, 6]}, "NPUs in slices"),
        ({"in_slices": [1, 2, 3, 4, 5, 6, 7]}, "NPUs in slices"),
        ({"in_slices": [1, 2, 3, 4, 5, 6] * 2}, "NPUs in slices"),
        ({"allocatable": {"huawei.com/npu": "6", "huawei.com/npu.shared": "4"}}, "allocatable NPUs"),
        ({"allocatable": {"huawei.com/npu.shared": "8"}}, "allocatable shares"),
        ({"in_share_mode": set()}, "NPUs in share mode"),
        ({"in_share_mode": {6, 7}}, "NPUs in share mode"),
        ({"records": {"of-a", "old"}}, "claims on record"),
        ({"cdi_files": {"of-a", "old"}}, "has outlived its pod"),
        ({"cdi_files": set()}, "could not restart"),
        ({"status": {"interface": "None"}}, "interface None, and should have DRA"),
        ({"status": {"sharing": {"npus": [7]}}}, "shares in use"),
        ({"status": {"conditions": [{"type": "SharingReady", "reason": "WaitingForPods"}]}}, "SharingReady Waiting"),
        ({"node": dataclasses.replace(MIXED, chosen=PLUGIN)}, "interface DRA, and should have None"),
        ({"node": dataclasses.replace(MIXED, to_share={2, 7})}, "SharingReady Serving, and should have Waiting"),
    ],
)
def test_a_false_offer_or_a_switch_that_waits_for_nobody_is_named(change, words):
    assert words in falsehoods(**change)


@pytest.mark.parametrize("module", [checker, holders, journal, offers, quiet, recovery, trainer])
def test_the_checker_shares_no_code_with_the_product(module):
    imports = [
        node
        for node in ast.walk(ast.parse(Path(module.__file__).read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert "a5_operator" not in " ".join(map(ast.unparse, imports))


@pytest.mark.parametrize("guard", guards.GUARDS)
def test_each_guard_can_still_be_taken_out(guard, tmp_path):
    file = guards.GUARDS[guard][0]
    text = (guards.source_without(guard, tmp_path) / "a5_operator" / file).read_text()
    assert ast.dump(ast.parse(text)) != ast.dump(ast.parse((guards.SOURCE / file).read_text()))
