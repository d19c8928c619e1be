"""The planner's prediction of what the scheduler allocates to claims, against brute force."""

import itertools
import random
from collections import Counter

import pytest

from a5_operator.api import keys, snapshot
from a5_operator.api.settings import Placement
from a5_operator.errors import UserError
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.lifecycle import liveness
from a5_operator.placement import first_fit, nodes, planner, request, sources
from a5_operator.placement.first_fit import Backlog
from a5_operator.placement.request import Plan, PodSetRequest
from a5_operator.workloads.needs import ClaimRequest, Needs
from tests.support import allocator
from tests.support.node_infos import request as plain_request

FOUR_P = Product("350-Atlas-4p-8")


def needs_of(requests):
    return Needs(sum(count for count, _ in requests), claim=tuple(itertools.starmap(ClaimRequest, requests)))


def left_by_brute_force(requests, free):
    chosen = allocator.first_fit(allocator.template("", *requests)["spec"]["spec"], free)
    taken = set(itertools.chain(*(chosen or {}).values()))
    return chosen and {npu: mesh for npu, mesh in free.items() if npu not in taken}


def counts(free, meshes):
    found = Counter(free.values())
    return tuple(found[mesh] for mesh in range(meshes))


def random_node(rng):
    meshes, size = rng.choice([(1, 8), (2, 4), (2, 4), (4, 2), (3, 3)])
    return meshes, {npu: npu // size for npu in range(meshes * size) if rng.random() < 0.85}


def random_claim(rng, most_requests):
    return [(rng.randint(1, 3), rng.choice([None, 0, 0, 1])) for _ in range(rng.randint(1, most_requests))]


def test_one_claim_leaves_what_the_scheduler_would():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(1500):
        (meshes, free), requests = random_node(rng), random_claim(rng, 4)
        left = left_by_brute_force(requests, free)
        predicted = first_fit.allocate(first_fit.demand_of(needs_of(requests)), counts(free, meshes))
        assert predicted == (None if left is None else counts(left, meshes)), (requests, free)
        outcomes[left is None] += 1
    assert min(outcomes[True], outcomes[False]) > 300


def test_several_claims_count_only_if_they_fit_in_every_order():
    def fit_in_order(claims, free):
        return not claims or (
            (left := left_by_brute_force(claims[0], free)) is not None and fit_in_order(claims[1:], left)
        )

    rng, order_mattered = random.Random(1), 0
    for _ in range(300):
        meshes, free = random_node(rng)
        new, *waiting = (tuple(random_claim(rng, 1)) for _ in range(rng.randint(1, 3)))
        demand, *demands = (first_fit.demand_of(needs_of(each)) for each in (new, *waiting))
        room = Backlog(counts(free, meshes), tuple(demands)).room_for(demand, None)
        fits, one_more = (
            {fit_in_order(order, free) for order in orders(waiting, new, count)} for count in (room, room + 1)
        )
        assert (not room or fits == {True}) and False in one_more, (new, waiting, free)
        order_mattered += True in one_more
    assert order_mattered > 5


def orders(waiting, new, count):
    for places in itertools.permutations(range(len(waiting) + count), len(waiting)):
        at = dict(zip(places, waiting, strict=True))
        yield [at.get(place, new) for place in range(len(waiting) + count)]


def dra_node(product=FOUR_P, busy=(), numa=None):
    node, npu_node = snapshot.simulated(SimulatedNode(product=product, index=0), dra=True)
    npu_node["status"]["allocations"] = [{"podUid": "u", "namespace": "n", "pod": "p", "npus": busy}] if busy else []
    for npu in npu_node["status"]["npus"] if numa else ():
        npu["numaNode"] = npu["physicalId"] // numa
    return node, npu_node


def answer(items, *claims, **settings):
    parts = [PodSetRequest(1, needs_of(each)) for each in claims]
    asked = request.of(parts, "team", plain_request(1, **settings).settings)
    return planner.plan(sources.cluster(items).snapshot, asked)


@pytest.mark.parametrize(
    ("busy", "requests", "pods"),
    [
        ((), [(3, 0)], 2),
        ((), [(3, None)], 1),  # The second would get NPUs 3 to 5.
        ((), [(2, None)], 4),
        ((), [(4, 0), (4, 1)], 1),
        ((), [(8, None)], 1),
        ((), [(8, 0)], 0),
        ((0, 1), [(4, 0)], 1),
        ((0, 1), [(4, None)], 0),
        ((0, 1), [(6, None)], 1),
        ((0, 1, 2, 4, 5, 6), [(2, 0)], 0),
    ],
)
def test_how_many_pods_a_node_of_two_meshes_takes(busy, requests, pods):
    assert answer(dra_node(busy=busy), *[requests] * 9).best_fit == pods


def test_preferred_placement_lets_a_claim_be_split_but_cannot_lift_its_constraint():
    items = dra_node(busy=(0, 1, 4, 5))
    assert answer(items, [(4, None)], placement=Placement.PREFERRED).relaxed == ("meshes",)
    assert "no mesh has the free NPUs" in str(answer(items, [(4, 0)], placement=Placement.PREFERRED))


def test_roles_share_a_node_only_if_no_order_of_binding_strands_one():
    assert isinstance(answer(dra_node(), [(4, 0)], [(2, 0)], [(2, 0)]), Plan)
    assert not isinstance(answer(dra_node(), [(3, 0)], [(3, 0)], [(1, None)], [(1, None)]), Plan)


def allocated(*devices, **fields):
    results = [{"driver": keys.DRA_DRIVER, "pool": "node-0000", "device": name} | fields for name in devices]
    return {
        "kind": "ResourceClaim",
        "metadata": {"name": "c"},
        "status": {"allocation": {"devices": {"results": results}}},
    }


@pytest.mark.parametrize(
    ("claim", "pods"),
    [
        (allocated("npu-0", "npu-5"), 6),
        (allocated("npu-0", adminAccess=True), 8),
        (allocated("npu-0", driver="gpu.example.com"), 8),
        (allocated("npu-0", pool="node-0001"), 8),
        (allocated("something"), 8),
        ({"kind": "ResourceClaim", "metadata": {"name": "waiting"}, "status": None}, 8),
    ],
)
def test_a_cluster_file_may_have_claims(claim, pods):
    assert answer([*dra_node(), claim], *[[(1, None)]] * 9).best_fit == pods


def test_a_malformed_claim_in_a_file_is_named():
    with pytest.raises(UserError, match=r"resourceclaim .c.: .*results.*pool"):
        sources.cluster([*dra_node(), allocated("npu-0", pool=[])])


def test_on_cards_without_links_a_constraint_means_one_numa_node():
    items = dra_node(Product("350-Atlas-8"), numa=4)
    assert answer(items, *[[(3, 0)]] * 9).best_fit == 2
    assert answer(items, [(5, 0)]).best_fit == 0
    assert isinstance(answer(dra_node(Product("350-Atlas-8"), busy=(0, 1), numa=4), [(4, None)]), Plan)


def test_a_pod_of_the_device_plugin_hears_why_a_dra_node_is_not_for_it():
    refusal = planner.plan(sources.cluster(dra_node()).snapshot, plain_request(1))
    assert list(refusal.excluded) == ["offering NPUs to claims and not as huawei.com/npu"]


@pytest.mark.parametrize(("interface", "is_suspected"), [("DRA", False), ("None", False), ("DevicePlugin", True)])
def test_only_a_device_plugin_shows_its_life_in_the_node(interface, is_suspected):
    node, npu_node = dra_node()
    npu_node["status"]["interface"] = interface
    silence = liveness.observe(None, 0, nodes.parse_node(node), nodes.parse_npu_node(npu_node), None)
    assert (silence is not None) is is_suspected


def test_the_lease_shows_that_the_agent_of_a_dra_node_is_down():
    node, npu_node = dra_node()
    npu_node["status"]["heartbeatSeconds"] = 10
    node, npu_node = nodes.parse_node(node), nodes.parse_npu_node(npu_node)
    assert liveness.mark(liveness.Silence("1", False, 10), node, npu_node) is None
    assert "it is not running, is frozen" in liveness.mark(liveness.Silence("1", False, 600), node, npu_node).message
