"""The planner against a brute force that tries every way to share a job out, and then case by case."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from a5_operator.api.settings import Placement, ScaleOut
from a5_operator.fabric.levels import Network
from a5_operator.placement.nodeinfo import Unfit
from a5_operator.placement.planner import plan
from a5_operator.placement.request import Plan, Refusal
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.terms import PodAffinityTerm
from benchmarks import mindcluster
from tests.support.node_infos import cluster, node, request

PREFERRED = Placement.PREFERRED


def names(answer):
    assert isinstance(answer, Plan), str(answer)
    return [assigned.node for assigned in answer.assignments]


def brute_force(slots, super_pod_block, rack_block):
    """From the pods that each rack of each super pod can take: the fewest (super pods, racks) for each job size."""
    best = {0: (0, 0)}
    for racks in slots:
        shares = itertools.product(*(range(0, most + 1, rack_block) for most in racks))
        options = {(sum(share), sum(map(bool, share))) for share in shares if sum(share) % super_pod_block == 0}
        for (before, (super_pods, used)), (pods, more) in itertools.product(list(best.items()), options):
            cost = (super_pods + bool(pods), used + more)
            best[before + pods] = min(best.get(before + pods, cost), cost)
    return best


def random_cluster(rng, npus):
    infos, slots = [], []
    for super_pod in range(rng.randint(1, 7)):
        slots.append([0] * rng.randint(1, 3))
        for rack in range(len(slots[-1])):
            for _ in range(rng.randint(1, 5 if npus == 8 else 2)):
                busy = rng.choice([0, 0, rng.randint(1, 8)])
                # Names say nothing of the place, so that no order comes about by luck.
                infos.append(node(f"{rng.random():.6f}-{len(infos)}", super_pod, rack, busy=range(busy)))
                slots[-1][rack] += (8 - busy) // npus
    return infos, slots


def assert_together(places, block):
    assert len(list(itertools.groupby(places))) == len(set(places))
    assert all(place == places[rank - rank % block] for rank, place in enumerate(places))


@pytest.mark.parametrize("npus", [8, 4, 3, 2])
@pytest.mark.parametrize(("super_pod_block", "rack_block"), [(1, 1), (2, 1), (3, 1), (2, 2), (4, 2), (6, 3)])
def test_agrees_with_brute_force(npus, super_pod_block, rack_block):
    rng = random.Random(f"{npus} {super_pod_block} {rack_block}")
    blocks = {"super_pod_block": super_pod_block * npus, "rack_block": rack_block * npus} if super_pod_block > 1 else {}
    for _ in range(20):
        infos, slots = random_cluster(rng, npus)
        by_name = {info.node.name: info for info in infos}
        best = brute_force(slots, super_pod_block, rack_block)
        for pods in range(super_pod_block, max(best) + super_pod_block + 1, super_pod_block):
            answer = plan(infos, request(pods, npus, **blocks))
            assert plan(rng.sample(infos, len(infos)), request(pods, npus, **blocks)) == answer
            if pods not in best:
                assert isinstance(answer, Refusal)
                assert (answer.best_fit, answer.total_slots) == (max(best), sum(map(sum, slots)))
                continue
            used = [by_name[name] for name in names(answer)]
            assert len(used) == pods
            for name, count in Counter(names(answer)).items():
                assert count * npus + sum(len(pod.held) for pod in by_name[name].pods) <= 8
            super_pods = [info.hardware.super_pod for info in used]
            racks = [(info.hardware.super_pod, info.hardware.rack) for info in used]
            assert_together(super_pods, super_pod_block)
            assert_together(racks, rack_block)
            assert_together(names(answer), 1)
            assert (len(set(super_pods)), len(set(racks))) == best[pods] == (answer.super_pods, answer.racks)


def test_dense_super_pods_are_found_among_many_larger_and_smaller_ones():
    answer = plan(cluster(*[[1] * 10] * 30, [8], [8], *[[1] * 7] * 30), request(16))
    assert (answer.super_pods, answer.racks) == (2, 2)


@pytest.mark.parametrize("pods", [1, 2])
def test_a_small_job_spares_the_large_super_pod_and_the_large_rack(pods):
    assert {assigned[1:] for assigned in plan(cluster([8, 8], [8, 3]), request(pods)).assignments} == {(1, 1)}


def test_the_fuller_super_pod_is_taken_even_if_both_hold_as_many_blocks():
    assert plan(cluster([7], [5]), request(4, super_pod_block=32)).assignments[0].super_pod == 1


def test_a_job_that_fits_on_one_node_takes_the_fullest():
    infos = [node("empty"), node("half", busy=range(4)), node("fuller", busy=range(5))]
    assert names(plan(infos, request(2, 2))) == ["half", "half"]
    apart = Needs(2, anti_affinity=(PodAffinityTerm((), None),))
    assert len(set(names(plan(infos, replace(request(2, 2), needs=apart))))) == 2


def test_nodes_that_share_no_network_level_form_no_job():
    infos = [node("a", networks=[Network.ROCE]), node("b", networks=[Network.UBOE]), node("c", networks=[])]
    refusal = plan(infos, request(2))
    assert (refusal.best_fit, refusal.total_slots) == (1, 3)
    assert names(plan([*infos, node("d", networks=[Network.UBOE])], request(2))) == ["b", "d"]


def test_ub_joins_the_nodes_of_one_super_pod_only():
    infos = cluster([2, 1], [2], networks=[Network.UB])
    assert plan(infos, request(3)).super_pods == 1
    assert plan(infos, request(4)).best_fit == 3
    assert plan([node(name, networks=[Network.UB]) for name in "ab"], request(2)).best_fit == 1


def test_the_scale_out_that_is_asked_for_is_required():
    infos = [*cluster([2]), node("x", 1, 0, networks=[Network.UBOE]), node("y", 2, 0, networks=[Network.UBOE])]
    assert names(plan(infos, request(2, scale_out=ScaleOut.UBOE))) == ["x", "y"]


def test_kinds_do_not_mix():
    infos = [node("a", 0, 0, kind=("old",)), node("b", 0, 0, kind=("new",)), node("c", 1, 0, kind=("new",))]
    assert names(plan(infos, request(2))) == ["b", "c"]
    assert plan(infos, request(3, placement=PREFERRED)).best_fit == 2


def test_a_memory_domain_is_sixteen_racks_of_one_super_pod():
    infos = [node("a", 0, 15), node("b", 0, 16), node("c", 0, 31), node("d", 1, 16), node("e", 0), node("f", None, 16)]
    assert names(plan(infos, request(2, one_memory_domain=True))) == ["b", "c"]
    refusal = plan(infos, request(3, one_memory_domain=True))
    assert (refusal.best_fit, set(refusal.excluded)) == (2, {"in no known rack", "in no super pod"})


@pytest.mark.parametrize(
    ("super_pods", "broken"),
    [
        ([[2, 2]], ()),
        ([[3, 1]], ("rack blocks",)),
        ([[2], [2]], ("super pod blocks",)),
        ([[3], [1]], ("super pod blocks", "rack blocks")),
    ],
)
def test_preferred_breaks_only_what_it_must(super_pods, broken):
    infos, blocks = cluster(*super_pods), {"super_pod_block": 32, "rack_block": 16}
    assert plan(infos, request(4, placement=PREFERRED, **blocks)).relaxed == broken
    assert isinstance(plan(infos, request(4, **blocks)), Refusal) == bool(broken)


def test_preferred_keeps_the_blocks_when_something_else_is_in_the_way():
    wish = request(4, 2, placement=PREFERRED, rack_block=4)
    assert plan(cluster([2, 2], mesh_size=4, busy=[0, 1, 2, 4, 5, 6]), wish).relaxed == ("meshes",)
    wish = request(4, placement=PREFERRED, rack_block=16, one_memory_domain=True)
    assert plan(cluster([2], [2]), wish).relaxed == ("UB memory domain",)


@pytest.mark.parametrize(
    ("busy", "npus", "fits"),
    [([], 3, 2), ([], 8, 1), ([0, 4], 2, 2), ([0, 4], 4, 0), ([0, 1], 4, 1), ([0, 1, 4, 5], 3, 0), ([0, 4], 6, 1)],
)
def test_meshes_of_four(busy, npus, fits):
    assert plan([node("a", mesh_size=4, busy=busy)], request(9, npus)).best_fit == fits


def test_nodes_in_no_rack_or_super_pod_serve_jobs_without_blocks():
    infos = [node(name) for name in "abcd"]
    assert str(plan(infos, request(4))) == "4 pods on 4 nodes."
    assert plan(infos, request(4, rack_block=16)).excluded["in no known rack"].nodes == 4
    assert plan(infos, request(4, super_pod_block=16)).excluded["in no super pod"].nodes == 4


@pytest.mark.parametrize("block", ["rack_block", "super_pod_block"])
def test_a_node_in_no_known_place_holds_a_block_by_itself(block):
    infos = [node("a", busy=[0, 1]), node("b", busy=[0, 1])]
    assert names(plan(infos, request(4, 2, **{block: 4}))) == ["a", "a", "b", "b"]
    assert plan(infos, request(6, 2, **{block: 4})).best_fit == 4


@pytest.mark.parametrize("super_pod", [None, 0])
def test_nodes_in_no_known_place_are_not_taken_for_neighbours(super_pod):
    infos = [*cluster([2, 2]), *(node(name, super_pod) for name in "abcd")]
    assert names(plan(infos, request(4))) == names(plan(cluster([2, 2]), request(4)))
    assert len(set(names(plan(infos, request(8))))) == 8


def test_stacked_pairs_stay_together():
    infos = [node(name, stack=stack) for name, stack in zip("abcde", "xyzxy", strict=True)]
    infos += [node(name) for name in "fghi"]
    assert names(plan(infos, request(2))) == ["a", "d"]
    assert names(plan(infos, request(4))) == ["a", "d", "b", "e"]


def test_a_stacked_pair_needs_scale_out_for_its_unwired_pairs():
    infos = [node(name, stack=stack, networks=[]) for name, stack in zip("abc", "xyx", strict=True)]
    assert plan(infos, request(2)).best_fit == 1


def test_a_refusal_gives_the_need_the_best_fit_and_the_excluded_nodes():
    infos = [*cluster([3, 1]), node("y", busy=[0]), node("x", busy=[0]), node("z", unfit=Unfit("faulty", "no driver"))]
    assert str(plan(infos, request(4, rack_block=16))) == (
        "Needs 4 pods of 8 NPUs in rack blocks of 16 NPUs; the best fit is 2 pods. There is room for 4, but not in "
        "whole blocks on nodes that share a network level, a topology file, a driver version and a chip variant. "
        "Excluded nodes: 2 with too few free NPUs (such as x); 1 faulty (z: no driver)."
    )
    assert str(plan([], request(1))) == "Needs 1 pod of 8 NPUs; the best fit is 0 pods."


def test_the_rack_baseline_fills_the_last_block_first_from_the_smallest_racks():
    free = [mindcluster.Node(0, size, f"{size}-{index}") for size in (2, 4, 6) for index in range(size)]
    placed = mindcluster.ra64_sp(free, mindcluster.Shape(12, 4, 2), 48, random.Random(0))
    assert [found.rack for found in placed] == [6, 6, 6, 6, 4, 4, 6, 6, 2, 2, 4, 4]


@pytest.mark.parametrize(("sizes", "chosen"), [((4, 7, 6, 10), 6), ((4, 11, 10), 10), ((4, 5, 3), 5)])
def test_the_super_pod_baseline_takes_the_best_fit_and_the_spare_nodes_last(sizes, chosen):
    free = [mindcluster.Node(size, 0, f"{size}-{index}") for size in sizes for index in range(size)]
    placed = mindcluster.sp(free, mindcluster.Shape(4, 4, 1), 48, random.Random(0))
    assert [found.super_pod for found in placed] == [chosen] * 4
