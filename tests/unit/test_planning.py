"""When a job asks for a plan, and when it gives one up."""

import dataclasses

import pytest

from a5_operator.api import keys
from a5_operator.api.ranktable import Phase
from a5_operator.lifecycle.planning import DESERTED_SECONDS
from a5_operator.lifecycle.state import SchedulingResult
from a5_operator.placement import cluster, planner
from a5_operator.placement.nodeinfo import Unfit
from a5_operator.workloads.pods import Pin
from a5_operator.workloads.selectors import Requirement
from a5_operator.workloads.terms import PodAffinityTerm
from tests.support.situations import BIND_SECONDS, CLOCK, MACHINES, NODES, decide, gated, pod

GANG = [gated(0), gated(1)]


def answered(members, published=None, nodes=3, **options):
    pending = decide(members, published, **options).pending
    answer = planner.plan(cluster.node_infos(list(MACHINES.values())[:nodes], NODES, (), ()), pending.request)
    return decide(members, published, verdict=SchedulingResult(pending, answer), **options)


def pinned(index, bound=True, **fields):
    released = pod(index, pin=Pin(f"node-000{index}", CLOCK), **fields)
    return released if bound else dataclasses.replace(released, node=None)


def cordoned(name):
    return MACHINES | {name: dataclasses.replace(MACHINES[name], unfit=Unfit("cordoned"))}


PLANNED = answered(GANG).status


def test_pods_are_released_only_from_a_stored_plan():
    assert (answered(GANG).release, PLANNED.plan.nodes) == ((), ("node-0000", "node-0001"))
    decided = decide(GANG, PLANNED)
    assert [(found.node, found.annotations[keys.PINNED_TO]) for found in decided.release] == [
        (n, n) for n in PLANNED.plan.nodes
    ]
    assert (decided.status, decided.pending) == (PLANNED, None)


def test_a_pod_that_a_late_release_pinned_off_the_plan_is_made_again():
    stray = dataclasses.replace(pinned(1, bound=False), pin=Pin("node-0002", CLOCK))
    decided = decide([gated(0), stray], PLANNED)
    assert (decided.restart, decided.release, decided.status.plan) == ([stray], (), PLANNED.plan)


def test_a_refused_job_stays_in_the_queue_and_holds_nothing():
    decided = answered(GANG, nodes=1)
    assert (decided.pending.request.pods, decided.status.plan, decided.release) == (2, None, ())
    assert decided.status.ready_message == "WaitingForCapacity: Needs 2 pods of 8 NPUs; the best fit is 1 pod."


def test_an_answer_to_another_question_is_not_used():
    pending = decide(GANG).pending
    verdict = SchedulingResult(
        pending, planner.plan(cluster.node_infos(MACHINES.values(), NODES, (), ()), pending.request)
    )
    assert decide(GANG, verdict=verdict, annotations={keys.RACK_BLOCK: "16"}).status.plan is None


@pytest.mark.parametrize("fields", [{}, {"other_gates": frozenset({"kueue.x-k8s.io/topology"})}])
def test_pods_that_another_places_get_no_pin(fields):
    fields = fields | {"placed_by_another": True}
    decided = decide([gated(0, **fields), gated(1, **fields)])
    assert ([found.node for found in decided.release], decided.pending) == ([None, None], None)


def test_a_pod_that_does_not_bind_in_time_moves_the_job_away_from_its_node():
    members = [pinned(0), pinned(1, bound=False, unschedulable="Insufficient huawei.com/npu.")]
    assert decide(members, PLANNED, clock=CLOCK + BIND_SECONDS).restart == ()
    late = {"clock": CLOCK + BIND_SECONDS + 1}
    given_up = decide(members, PLANNED, **late)
    assert "did not bind to node-0001 within 60 s (Insufficient huawei.com/npu)" in given_up.status.ready_message
    assert (given_up.restart, given_up.status.plan.abandoned) == (members, True)
    assert decide(members, given_up.status, **late).restart == members, "the operator may die before it deletes"

    draining = decide([*GANG, pinned(0, uid="old", deleting=True)], given_up.status, **late)
    assert (draining.pending, draining.status.plan) == (None, given_up.status.plan)
    assert answered(GANG, given_up.status, **late).status.plan.nodes == ("node-0000", "node-0002")
    assert answered(GANG, given_up.status, nodes=2, **late).status.plan is None
    assert answered(GANG, given_up.status, nodes=2, clock=CLOCK + 1000).status.plan is not None


def test_a_cordon_moves_only_a_job_that_still_needs_to_bind_there():
    running = decide([pinned(0), pinned(1)], PLANNED, machines=cordoned("node-0001"))
    assert (running.status.phase, running.status.plan) == (Phase.READY, PLANNED.plan)
    moved = decide([pinned(0), gated(1, uid="new")], running.status, machines=cordoned("node-0001"))
    assert ([stale.uid for stale in moved.restart], moved.release) == (["uid-0"], ())


def test_a_replacement_goes_to_its_ranks_node_once_the_pod_before_it_has_ended():
    members = [pinned(0), gated(1, uid="new")]
    assert "is terminating" in decide([*members, pinned(1, deleting=True)], PLANNED).status.ready_message
    assert [found.node for found in decide(members, PLANNED).release] == ["node-0001"]


def test_a_job_that_grows_is_planned_again():
    assert decide([*GANG, gated(2)], PLANNED, pods=3).status.plan.abandoned


@pytest.mark.parametrize(
    "options",
    [
        {"suspend": True},
        {"status": {"conditions": [{"type": "Failed", "status": "True"}]}},
    ],
)
def test_a_plan_ends_with_the_need_for_it(options):
    running = decide([pinned(0), pinned(1)], PLANNED).status
    assert decide([pinned(1)], running, **options).status.plan is None


def test_a_wrong_edit_ends_a_plan_only_once_no_pod_runs():
    running = decide([pinned(0), pinned(1)], PLANNED).status
    assert decide([pinned(1)], running, parallelism=1).status.plan == running.plan
    assert decide([gated(1)], running, parallelism=1).status.plan is None


def test_the_nodes_of_a_job_that_has_begun_to_finish_are_no_longer_promised():
    running = decide([pinned(0), pinned(1)], PLANNED).status
    status = decide([pinned(1)], running, status={"completedIndexes": "0"}).status
    assert (status.phase, status.plan.nodes) == (Phase.READY, ("", ""))


def test_without_a_table_a_pod_may_succeed_before_another_is_released():
    decided = decide([pinned(0, phase="Succeeded"), gated(1)], PLANNED, annotations={keys.RANK_TABLE: "off"})
    assert ([found.node for found in decided.release], decided.status.plan.nodes) == (["node-0001"], ("", "node-0001"))


def test_a_slow_scheduler_is_no_fault_of_the_node():
    members = [pinned(0), pinned(1, bound=False)]
    assert decide(members, PLANNED, clock=CLOCK + 5 * BIND_SECONDS).restart == ()
    assert decide(members, PLANNED, clock=CLOCK + 11 * BIND_SECONDS).restart == members


def test_a_replacement_waits_for_another_gate_and_the_plan_stays():
    decided = decide([pinned(0), gated(1, other_gates=frozenset({"example.com/quota"}))], PLANNED)
    assert (decided.release, decided.status.plan) == ((), PLANNED.plan)


def test_a_job_that_never_binds_backs_off_and_holds_nothing_meanwhile():
    members, late = [pinned(0), pinned(1, bound=False, unschedulable="no volume")], CLOCK + BIND_SECONDS + 1
    given_up = decide(members, PLANNED.model_copy(update={"bind_timeouts": 4}), clock=late).status
    paused = decide(GANG, given_up, clock=late + 4 * BIND_SECONDS - 1)
    assert (paused.pending, paused.status.plan) == (None, None)
    assert decide(GANG, paused.status, clock=late + 4 * BIND_SECONDS).pending is not None
    assert decide([pod(0), pod(1)], paused.status).status.bind_timeouts == 0


def test_a_plan_whose_pods_do_not_come_back_is_dropped():
    deserted = decide([gated(0)], PLANNED).status
    assert decide([gated(0)], deserted, clock=CLOCK + DESERTED_SECONDS - 1).status.plan is not None
    assert decide([gated(0)], deserted, clock=CLOCK + DESERTED_SECONDS).status.plan is None
    assert decide(GANG, deserted).status.plan == PLANNED.plan


def test_a_job_that_kueue_has_taken_back_holds_nothing():
    readmitted = {"other_gates": frozenset({"kueue.x-k8s.io/admission"})}
    assert decide([gated(0, **readmitted)], PLANNED).status.plan is None
    assert decide([gated(0, **readmitted), gated(1, **readmitted)], PLANNED).status.plan is None


def test_pods_that_have_grown_do_not_inherit_the_plan():
    larger = {"container": {"resources": {"limits": {keys.RESOURCE: "8", "cpu": "64"}}}}
    assert decide([gated(0, **larger), gated(1, **larger)], PLANNED).status.plan.abandoned


def test_a_new_revision_is_planned_afresh_and_an_undone_one_holds_nothing():
    def revised(pod):
        return dataclasses.replace(pod, member=dataclasses.replace(pod.member, revision="new"))

    new = list(map(revised, GANG))
    given_up = decide(new, PLANNED).status
    assert given_up.plan.abandoned
    assert decide(GANG, PLANNED, annotations={keys.PLACEMENT: "off"}).status.plan.abandoned
    replanned = answered(new, given_up).status
    assert (replanned.plan.revision, len(decide(new, replanned).release)) == ("new", 2)
    undone = decide([pinned(0), pinned(1)], replanned)
    assert (undone.status.phase, undone.status.plan, undone.restart) == (Phase.READY, None, ())


def test_a_pod_whose_affinity_selects_namespaces_is_released_after_the_pod_that_it_names():
    term = PodAffinityTerm((), (), namespace_selector=(Requirement("team", "Exists", ()),))
    follower = dataclasses.replace(GANG[1], needs=dataclasses.replace(GANG[1].needs, affinity=(term,)))
    assert [release.pod for release in decide([GANG[0], follower], PLANNED).release] == [GANG[0]]
    assert [release.pod for release in decide([pod(0), follower], PLANNED).release] == [follower]
