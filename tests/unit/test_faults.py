"""When a fault evicts a job, and when it does not."""

import dataclasses

import pytest

from a5_operator.api import keys
from a5_operator.api.npunode import Fault
from a5_operator.api.ranktable import Phase
from a5_operator.controller.cache import Cache
from a5_operator.kube.informer import Key
from a5_operator.lifecycle.planning import DESERTED_SECONDS
from a5_operator.lifecycle.state import SchedulingResult
from a5_operator.placement import cluster, repair
from a5_operator.placement.nodeinfo import Unfit
from a5_operator.workloads import retries, settings
from tests.support import manifests
from tests.support.situations import CLOCK, MACHINES, NODES, decide, gated, objects
from tests.unit.test_planning import PLANNED, cordoned, pinned

CONSENT = {"annotations": {keys.REPAIR: "true"}}
PODS = [pinned(0), pinned(1)]
RUNNING = decide(PODS, PLANNED).status


def faulty(**fields):
    fault = Fault(**{"npu": 3, "code": "8C084E00", "level": "x", "disrupts": True, "since": CLOCK} | fields)
    return NODES | {"node-0001": dataclasses.replace(NODES["node-0001"], faults=(fault,))}


def lost(since, names=("node-0001",)):
    return MACHINES | {n: dataclasses.replace(MACHINES[n], unfit=Unfit("not ready"), lost_since=since) for n in names}


def test_without_consent_a_fault_is_shown_until_it_clears():
    decided = decide(PODS, RUNNING, faulty())
    assert (decided.status.phase, decided.restart) == (Phase.READY, ())
    assert decided.status.conditions[1].message == (
        "Rank 11, in pod train-1, has fault 8C084E00 on node node-0001, npu-3. "
        'To have the job moved, give it the annotation a5-operator.io/repair: "true".'
    )
    assert decide(PODS, decided.status, faulty()).status == decided.status
    assert decide(PODS, decided.status).status == RUNNING


@pytest.mark.parametrize("fields", [{"disrupts": False}, {"npu": 9}, {"npu": None, "disrupts": False}])
def test_only_a_disruptive_fault_of_the_jobs_own_npu_evicts(fields):
    assert decide(PODS, RUNNING, faulty(**fields), **CONSENT).restart == ()


def test_all_pods_restart_once_and_the_job_then_waits_with_its_nodes():
    evicted = decide(PODS, RUNNING, faulty(), **CONSENT)
    assert (evicted.restart, evicted.read_logs, evicted.status.repairs) == (PODS, True, 1)
    assert decide(PODS, evicted.status, faulty(), **CONSENT).status == evicted.status, "the operator may die"

    def answered(count, clock=CLOCK + 5000, published=evicted.status):
        new, options = [gated(0, uid="a"), gated(1, uid="b")], {"clock": clock, "machines": lost(CLOCK), **CONSENT}
        pending = decide(new, published, **options).pending
        hosts = cluster.node_infos(list(lost(CLOCK).values())[:count], NODES, (), ())
        answer = repair.plan(hosts, pending.request, repair.PreviousPlacement(RUNNING.plan.nodes))
        return decide(new, published, verdict=SchedulingResult(pending, answer), **options).status

    assert "The repair moves pod rank 1 from node-0001 to node-0002" in answered(3).ready_message
    assert (answered(2).plan.nodes, answered(2).plan.lapsed) == (RUNNING.plan.nodes, False)
    assert "npu-3. No replacement node is free" in answered(2).ready_message
    lapsed = answered(2, CLOCK + 5000 + DESERTED_SECONDS, answered(2))
    assert lapsed.plan.lapsed
    assert "The repair moves pod rank 1" in answered(3, published=lapsed).ready_message


def test_a_pod_that_the_fault_has_ended_takes_the_others_along_but_not_their_successors():
    crashed = pinned(1, phase="Failed")
    evicted = decide([pinned(0), crashed], RUNNING, faulty(), **CONSENT)
    assert evicted.restart == [pinned(0)]
    successors = [pinned(0, uid="a"), dataclasses.replace(pinned(1, uid="b"), node="node-0002"), crashed]
    assert decide(successors, RUNNING, faulty(), **CONSENT).restart == ()


def test_a_node_is_lost_only_after_a_while_and_its_pod_alone_is_forced():
    assert decide(PODS, RUNNING, machines=lost(CLOCK - 29), **CONSENT).restart == ()
    evicted = decide(PODS, RUNNING, machines=lost(CLOCK - 30), **CONSENT)
    assert (evicted.restart, evicted.force) == (PODS, ())
    leaving = [pinned(index, deleting=True) for index in range(2)]
    assert decide(leaving, evicted.status, machines=lost(CLOCK - 30), **CONSENT).force == (leaving[1],)


@pytest.mark.parametrize(
    ("outage", "paused"),
    [([0, 1, 2], False), ([0, 1, 2, 3], True), ([-9000, -5000, -4000, 0], False), ([-200, 0, 100, 200], True)],
)
def test_eviction_pauses_while_many_nodes_have_failed_together(outage, paused):
    options = {"machines": lost(0), "outage": outage, "clock": 10**6, **CONSENT}
    decided = decide(PODS, RUNNING, **options)
    assert (not decided.restart, decided.status.conditions[1].reason == "RepairPaused") == (paused, paused)
    assert (not decide([pinned(1, deleting=True)], RUNNING, **options).force) == paused


def test_a_drain_needs_no_consent_and_blames_no_node():
    members = [pinned(0), pinned(1, deleting=True, disrupted=True, tracked=True)]
    stays = decide(members, RUNNING)
    assert (stays.restart, stays.excuse) == ((), (members[1],))
    moves = decide(members, RUNNING, machines=cordoned("node-0001"))
    assert (moves.restart, moves.status.avoided, moves.status.plan.repair) == (members[:1], {}, True)
    own_policy = {"podFailurePolicy": {"rules": []}}
    assert decide(members, RUNNING, **own_policy).excuse == ()


@pytest.mark.parametrize(
    ("labels", "annotations", "consents"),
    [
        ({}, {}, False),
        ({"fault-scheduling": " Force"}, {}, True),
        ({"fault-scheduling": "grace"}, {keys.REPAIR: "false"}, False),
        ({"fault-scheduling": "off", "fault-retry-times": "3"}, {}, False),
        ({"fault-scheduling": "external-force"}, {}, False),
        ({"fault-retry-times": "3"}, {}, True),
        ({"fault-retry-times": "0"}, {}, False),
        ({"pod-rescheduling": "on"}, {}, True),
    ],
)
def test_consent(labels, annotations, consents):
    assert settings.of([{"labels": labels, "annotations": annotations}]).repair == consents


def test_a_jobs_own_failure_policy_is_kept():
    own = manifests.job(podFailurePolicy={"rules": []})
    assert retries.admit_new(own).job == own
    in_place = retries.admit_new(manifests.job(pod_spec={"restartPolicy": "OnFailure"})).job["spec"]
    assert (in_place["podReplacementPolicy"], "podFailurePolicy" in in_place) == ("Failed", False)


def test_a_node_that_keeps_rejecting_pods_is_left_after_all():
    def after(count):
        refused = {"phase": "Failed", "rejected": True, "created": "1970-01-01T00:16:00Z"}
        return decide([pinned(0), gated(1), *(pinned(1, uid=f"{n}", **refused) for n in range(count))], RUNNING)

    assert [found.node for found in after(2).release] == ["node-0001"]
    assert list(after(3).status.avoided) == ["node-0001"]


async def test_the_last_nodes_to_return_from_an_outage_are_still_part_of_it():
    cache = Cache(lambda *_: None)

    def report(index, version, ready):
        node, npu_node = objects(index)
        node["status"]["conditions"] = [{"type": "Ready", "status": ready}]
        for informer, body in ((cache.nodes, node), (cache.npu_nodes, npu_node)):
            body["metadata"]["resourceVersion"] = version
            informer.put(body)
        return node

    for index in range(5):
        report(index, 1, "Unknown")
    back = [report(index, 2, "True") for index in range(4)]
    assert cache.outage == ([0] * 5, 5)
    cache.nodes.remove(Key.of(back[0]))
    assert cache.outage == ([0] * 4, 4)
