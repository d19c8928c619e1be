"""A snapshot's caches never change an answer, and they save the work on nodes that have not changed."""

import random
from dataclasses import replace

import pytest

from a5_operator.api.settings import Placement
from a5_operator.fabric.levels import Network
from a5_operator.placement import fit, planner, queue, repair
from a5_operator.placement.nodeinfo import PodUsage
from a5_operator.placement.request import Plan, Refusal
from a5_operator.placement.snapshot import MAX_CACHED_RESULTS, Snapshot
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.selectors import Requirement
from a5_operator.workloads.terms import PodAffinityTerm
from tests.support.node_infos import cluster, node, request

AVOIDS_WEB = (PodAffinityTerm((Requirement("app", "In", ("web",)),), ("default",)),)
NAMES = [f"n{index:02}" for index in range(30)]
KEYS = [queue.QueueKey(0, f"{index:02}", "default", f"job-{index}") for index in range(16)]


def random_node(rng, name):
    def usually(common, *rare):
        return common if rng.random() < 0.85 else rng.choice(rare)

    info = node(
        name,
        usually(rng.choice([0, 1, 127]), None),  # 0 and 127 share a shard.
        usually(rng.choice([0, 1, 16]), None),
        networks=usually([Network.UB, Network.ROCE], [Network.UB], [Network.ROCE]),
        kind=usually(("old",), ("new",)),
        suspects=usually({}, {Network.UB: "lossy"}, {Network.ROCE: "lossy"}),
    )
    needs = Needs(rng.choice([1, 4, 8]), anti_affinity=usually((), AVOIDS_WEB))
    pod = PodUsage(needs, rng.choice([None, *KEYS]), reserved=usually(False, True))
    return info.with_pods([pod] * rng.randrange(2))


def random_gang(rng, key, shapes):
    asked = replace(
        rng.choice(shapes), namespace=rng.choice(["default", "x"]), labels={"app": rng.choice(["web", "x"])}
    )
    before = repair.PreviousPlacement(tuple(rng.sample(NAMES, asked.pods))) if rng.random() < 0.15 else None
    return queue.PendingGang(key, asked, previous=before)


@pytest.mark.parametrize("seed", range(25))
def test_an_updated_snapshot_gives_the_same_answers_as_a_new_one(seed):
    rng = random.Random(seed)
    shapes = [
        request(1, 2),
        request(rng.randint(2, 9), 4),
        request(4, rack_block=16, placement=rng.choice([Placement.REQUIRED, Placement.PREFERRED])),
        request(2, one_memory_domain=True),
    ]
    nodes = {name: random_node(rng, name) for name in NAMES}
    history = [(Snapshot(nodes.values()), nodes)]
    for _ in range(8):
        # An earlier snapshot must stay valid too, after later ones were derived from it.
        snapshot, nodes = rng.choice(history[-2:])
        changes = {name: random_node(rng, name) if rng.random() < 0.8 else None for name in rng.sample(NAMES, 3)}
        snapshot, nodes = snapshot.updated(changes), {name: info for name, info in (nodes | changes).items() if info}
        history.append((snapshot, nodes))
        pending, spares = [random_gang(rng, key, shapes) for key in rng.sample(KEYS, 6)], rng.randrange(2)
        fresh = Snapshot(rng.sample(list(nodes.values()), len(nodes)))
        assert queue.schedule(snapshot, pending, spares) == queue.schedule(fresh, pending, spares)
    assert all(dict(snapshot) == nodes and len(snapshot) == len(nodes) for snapshot, nodes in history)


def test_equal_requests_with_other_labels_do_not_share_an_answer():
    snapshot = Snapshot([node("a").with_pods([PodUsage(Needs(1, anti_affinity=AVOIDS_WEB))])])
    web = replace(request(1, 1), namespace="default", labels={"app": "web"})
    assert isinstance(planner.plan(snapshot, web), Refusal)
    assert isinstance(planner.plan(snapshot, replace(web, labels={"app": "db"})), Plan)
    assert isinstance(planner.plan(snapshot, replace(web, namespace="other")), Plan)


def test_only_changed_nodes_are_filtered_again(monkeypatch):
    snapshot, filtered, slots = Snapshot(cluster([4, 4], [4, 4])), [], fit.slots
    monkeypatch.setattr(fit, "slots", lambda info, *rest: filtered.append(info.node.name) or slots(info, *rest))
    planner.plan(snapshot, request(2))
    assert len(filtered) == 16
    planner.plan(snapshot.updated({"s1-r0-n0": node("s1-r0-n0", 1, 0, busy=[0])}), request(2))
    assert filtered[16:] == ["s1-r0-n0"]


def test_the_cache_is_bounded():
    snapshot = Snapshot(cluster([2]))
    for pods in range(1, 2 * MAX_CACHED_RESULTS):
        planner.plan(snapshot, request(pods))
    assert [len(shard.filter_results) for shard in snapshot.shards] == [MAX_CACHED_RESULTS]
