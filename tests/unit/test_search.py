"""Roles, pod affinity, topology spread and preferences, from manifests to plans."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from a5_operator.api import keys
from a5_operator.api.settings import Placement, Settings
from a5_operator.errors import UserError
from a5_operator.placement import interpod, planner, repair, request
from a5_operator.placement.nodeinfo import PodUsage, Unfit
from a5_operator.placement.request import Plan, PodSetRequest, Refusal
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads import blocks, needs
from a5_operator.workloads.blocks import BlockSizes, Role
from a5_operator.workloads.selectors import HOSTNAME
from a5_operator.workloads.terms import PREFERRED, REQUIRED
from tests.support.manifests import container
from tests.support.node_infos import cluster, node

RACK, SUPER_POD = keys.RACK_LABEL, keys.SUPER_POD_LABEL


def role(pods, npus=8, app="train", super_pod=None, rack=None, **spec):
    labels = {"app": app}
    parsed = needs.of({"containers": [container(npus)], **spec}, "team", None, labels)
    return PodSetRequest(pods, parsed, BlockSizes(super_pod, rack), app, labels)


def gang(*roles, **settings):
    return request.of(roles, "team", Settings(**settings))


def term(key, app="train", **fields):
    return {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}, **fields}


def near(*terms):
    return {"affinity": {"podAffinity": {REQUIRED: list(terms)}}}


def apart(*terms):
    return {"affinity": {"podAntiAffinity": {REQUIRED: list(terms)}}}


def spread(*topology_keys, skew=1, action="DoNotSchedule", **fields):
    constraints = [term(key, maxSkew=skew, whenUnsatisfiable=action, **fields) for key in topology_keys]
    return {"topologySpreadConstraints": constraints}


def in_racks(*racks):
    expression = {"key": RACK, "operator": "In", "values": list(racks)}
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}}}}


def with_pod(infos, name, app="train", namespace="team", deleting=False, **spec):
    pod = PodUsage(
        needs.of({"containers": [], **spec}, namespace), None, (), namespace, {"app": app}, deleting=deleting
    )
    return [info.with_pods((*info.pods, pod)) if info.node.name == name else info for info in infos]


def racks(answer):
    assert isinstance(answer, Plan), answer
    return [assigned.rack for assigned in answer.assignments]


def names(answer):
    assert isinstance(answer, Plan), answer
    return [assigned.node for assigned in answer.assignments]


# Roles


def test_roles_that_select_different_racks_fit_together_or_not_at_all():
    infos = cluster([4, 4, 4])
    learner = role(2, app="learner", rack=16, **in_racks("0-1"))
    assert racks(planner.plan(infos, gang(learner, role(4, app="sampler", **in_racks("0-2"))))) == [1, 1, 2, 2, 2, 2]
    refusal = planner.plan(infos, gang(learner, role(5, app="sampler", **in_racks("0-2"))))
    assert refusal.best_fit == 6
    assert "Not all pods of role 'sampler' fit beside the other roles. Excluded nodes: 8 not matching" in str(refusal)
    assert "needs 24 NPUs, and the nodes that it may use have 16" in str(
        planner.plan(cluster([2]), gang(role(2), role(2, 4)))
    )


def test_small_pods_share_nodes_and_the_job_takes_the_fewest_racks():
    answer = planner.plan(cluster([2, 3], [8]), gang(role(4, 2, "small"), role(2, 8, "large")))
    assert (racks(answer), len(set(names(answer)))) == ([1] * 6, 3)


def test_a_role_leaves_the_nodes_that_only_another_can_use():
    asked = gang(role(3, app="left", **in_racks("0-0", "0-1")), role(3, app="right", **in_racks("0-1", "0-2")))
    assert sorted(racks(planner.plan(cluster([1, 4, 1]), asked))) == [0, 1, 1, 1, 1, 2]


def test_a_block_may_hold_several_roles():
    master = role(1, app="master", rack=32, **in_racks("0-0", "0-2"))
    assert racks(planner.plan(cluster([3, 4, 4]), gang(master, role(7, rack=32)))) == [2] * 4 + [1] * 4
    assert isinstance(planner.plan(cluster([3, 4, 3]), gang(master, role(7, rack=32))), Refusal)
    relaxed = planner.plan(cluster([3, 4, 3]), gang(master, role(7, rack=32), placement=Placement.PREFERRED))
    assert relaxed.relaxed == ("rack blocks",)


def test_roles_must_share_a_network():
    infos = [node("a", 0, 0, kind=("old",)), node("b", 0, 1, kind=("new",))]
    assert isinstance(planner.plan(infos, gang(role(1, **in_racks("0-0")), role(1, **in_racks("0-1")))), Refusal)
    assert names(planner.plan([node("alone", networks=())], gang(role(1, 2), role(1, 4)))) == ["alone"] * 2


@pytest.mark.parametrize(
    ("stated", "resolved"),
    [
        pytest.param([(1, 8, 32), (7, 8, None)], [32, 32], id="one template speaks for the gang"),
        pytest.param([(2, 8, 16), (3, 8, None)], [16, None], id="unless it does not suit the gang"),
        pytest.param([(2, 8, 16), (8, 4, 32)], [16, 32], id="each its own"),
        pytest.param([(2, 4, 16), (1, 8, 16)], [16, 16], id="a block of two roles"),
        pytest.param([(1, 4, 8), (1, 8, 8)], "end inside a pod of role-1", id="a pod in two blocks"),
        pytest.param([(2, 8, 16), (3, 4, 8)], "does not divide the 12 NPUs", id="a rest"),
    ],
)
def test_block_sizes_of_roles(stated, resolved):
    roles = [Role(f"role-{n}", pods, npus, BlockSizes(None, size)) for n, (pods, npus, size) in enumerate(stated)]
    if isinstance(resolved, str):
        with pytest.raises(UserError, match=resolved):
            blocks.resolve(roles, Settings())
    else:
        assert [each.blocks.rack for each in blocks.resolve(roles, Settings())] == resolved


# Spread and affinity


def test_one_pod_goes_to_the_emptiest_domain():
    infos = with_pod(with_pod(cluster([2, 2, 2]), "s0-r0-n0"), "s0-r2-n1")
    assert racks(planner.plan(infos, gang(role(1, 1, **spread(RACK))))) == [1]
    for ignored in ({"namespace": "other"}, {"deleting": True}, {"app": "other"}):
        assert racks(planner.plan(with_pod(infos, "s0-r1-n0", **ignored), gang(role(1, 1, **spread(RACK))))) == [1]


def test_a_full_domain_holds_the_others_back_unless_the_pod_does_not_select_it():
    infos = [*cluster([2, 2]), node("full", 0, 2, busy=range(8))]
    refusal = planner.plan(infos, gang(role(3, **spread(RACK))))
    assert (refusal.best_fit, "within their topology spread" in str(refusal)) == (2, True)
    assert racks(planner.plan(infos, gang(role(3, **spread(RACK), **in_racks("0-0", "0-1")))))
    ignoring = role(3, **spread(RACK, nodeAffinityPolicy="Ignore"), **in_racks("0-0", "0-1"))
    assert isinstance(planner.plan(infos, gang(ignoring)), Refusal)


def test_blocks_larger_than_the_skew_are_evened_out():
    answer = planner.plan(cluster([4, 4], [4, 4]), gang(role(8, rack=32, **spread(SUPER_POD))))
    assert [(each.super_pod, each.rack) for each in answer.assignments[::4]] == [(0, 1), (1, 1)]
    assert planner.plan(cluster([4, 4], [4, 4]), gang(role(12, rack=32, **spread(SUPER_POD)))).best_fit == 8


def test_min_domains_is_also_kept_as_the_scheduler_sees_a_pinned_pod():
    answer = planner.plan(cluster([2, 2]), gang(role(4, 1, **spread(RACK, minDomains=2))))
    assert len(set(names(answer))) == 4


def test_affinity_needs_a_pod_that_matches_all_terms_or_matches_itself():
    infos = with_pod(cluster([2, 2]), "s0-r1-n0", app="cache")
    assert racks(planner.plan(infos, gang(role(2, **near(term(RACK, "cache")))))) == [1, 1]
    assert "pod affinity" in str(planner.plan(infos, gang(role(1, **near(term(RACK, "absent"))))))
    assert racks(planner.plan(cluster([2, 3]), gang(role(3, **near(term(RACK)))))) == [1, 1, 1]
    assert isinstance(planner.plan(cluster([2, 2]), gang(role(3, **near(term(RACK))))), Refusal)


def test_a_leader_is_placed_where_its_followers_fit_too():
    infos = [
        replace(info, node=replace(info.node, labels={"zone": info.node.name[:2]})) for info in cluster([1], [1, 1, 1])
    ]
    asked = gang(role(2, app="follower", **near(term("zone", "leader"))), role(1, app="leader"))
    assert {each.super_pod for each in planner.plan(infos, asked).assignments} == {1}


def test_a_namespace_selector_reads_the_namespaces_labels():
    infos = with_pod(cluster([1, 1]), "s0-r0-n0", namespace="rival")
    asked = gang(role(2, **apart(term(RACK, namespaceSelector={"matchLabels": {"tier": "gold"}}))))
    assert isinstance(planner.plan(Snapshot(infos, {"rival": {"tier": "iron"}}), asked), Plan)
    assert isinstance(planner.plan(Snapshot(infos, {"rival": {"tier": "gold"}}), asked), Refusal)


def exclusive(pods, group, **options):
    others = [{"key": "app", "operator": "NotIn", "values": [group]}, {"key": "app", "operator": "Exists"}]
    away = {"topologyKey": RACK, "labelSelector": {"matchExpressions": others}}
    affinity = near(term(RACK, group))["affinity"] | apart(away)["affinity"]
    return role(pods, app=group, affinity=affinity, **options)


def test_exclusive_groups_get_a_rack_each_although_their_leaders_differ():
    asked = gang(exclusive(1, "a", npus=4), exclusive(1, "a"), exclusive(2, "b"))
    first, second, third, fourth = racks(planner.plan(cluster([1, 4, 2]), asked))
    assert first == second != third == fourth
    assert isinstance(planner.plan(cluster([1, 4]), asked), Refusal)


# Preferences


def test_another_pods_anti_affinity_may_match_only_some_of_the_pods_that_are_alike():
    infos = with_pod(cluster([1, 1]), "s0-r0-n0", "shy", **apart(term(HOSTNAME, "worker")))
    asked = gang(role(1, 2, "leader"), role(1, 2, "worker"))
    assert not asked.pod_sets
    assert names(planner.plan(infos, asked))[1] == "s0-r1-n0"
    assert isinstance(planner.plan(infos[:1], asked), Refusal)
    assert not planner.still_fits(Snapshot(infos), asked, planner.plan(cluster([1]), asked))


def test_equal_pods_are_placed_together_wherever_their_ranks_are():
    asked = gang(*(role(1, **in_racks(rack)) for rack in ["0-0", "0-1"] * 3))
    infos = cluster([3, 3])
    assert [each.pods for each in interpod.pod_sets(Snapshot(infos), asked).sets] == [3, 3]
    assert [each.rack for each in planner.plan(infos, asked).assignments] == [0, 1] * 3


def counting(app, key=RACK):
    return {"topologySpreadConstraints": [term(key, app, maxSkew=1, whenUnsatisfiable="DoNotSchedule")]}


def test_a_plan_holds_in_whatever_order_its_roles_bind():
    infos, asked = cluster([3, 3]), gang(role(1, app="a", **in_racks("0-0"), **counting("b")), role(2, app="b"))
    assert planner.still_fits(Snapshot(infos), asked, planner.plan(infos, asked))


def test_a_plan_that_holds_only_in_one_order_is_better_than_none():
    follower = role(2, app="b", **near(term(RACK, "a")))
    assert planner.plan(cluster([3, 3]), gang(role(1, app="a", **counting("b")), follower)).racks == 1


def preferring(kind, preferred_term, weight=1):
    field = "preference" if kind == "nodeAffinity" else "podAffinityTerm"
    return {"affinity": {kind: {PREFERRED: [{"weight": weight, field: preferred_term}]}}}


def test_a_preference_is_honoured_unless_it_costs_a_rack():
    in_small = preferring(
        "nodeAffinity", {"matchExpressions": [{"key": RACK, "operator": "In", "values": ["0-1", "0-2"]}]}
    )
    assert racks(planner.plan(cluster([2, 3, 3]), gang(role(2, **in_small)))) == [1, 1]
    assert racks(planner.plan(cluster([4, 3, 3]), gang(role(4, **in_small)))) == [0] * 4


def test_pods_that_would_rather_be_apart_are_spread_over_their_rack():
    for wish in (preferring("podAntiAffinity", term(HOSTNAME)), spread(HOSTNAME, action="ScheduleAnyway")):
        answer = planner.plan(cluster([4, 4]), gang(role(8, 1, **wish)))
        assert (answer.racks, set(Counter(names(answer)).values())) == (1, {2})


def test_a_soft_spread_passes_over_a_full_domain():
    infos = with_pod(with_pod(with_pod(cluster([1, 1]), "s0-r0-n0"), "s0-r0-n0"), "s0-r1-n0")
    infos.append(node("full", 0, 2, busy=range(8)))
    assert racks(planner.plan(infos, gang(role(1, 1, **spread(RACK, action="ScheduleAnyway"))))) == [1]


def test_a_node_with_a_soft_taint_goes_last():
    first, second = cluster([2])
    first = replace(first, node=replace(first.node, soft_taints=(needs.Taint("old", "", "PreferNoSchedule"),)))
    assert names(planner.plan([first, second], gang(role(1)))) == [second.node.name]
    assert len(names(planner.plan([first, second], gang(role(2))))) == 2


# Repairs


def repaired(infos, asked, lost):
    before = names(planner.plan(infos, asked))
    left = [info.excluded(Unfit("not ready")) if info.node.name == before[lost] else info for info in infos]
    return before, repair.plan(left, asked, repair.PreviousPlacement(tuple(before)))


def test_a_repair_moves_one_pod_within_its_role_and_its_spread():
    for asked in (gang(role(1, 4, **in_racks("0-0")), role(2, **in_racks("0-1"))), gang(role(3, **spread(RACK)))):
        before, answer = repaired(cluster([3, 3, 3]), asked, 1)
        assert [rank for rank, name in enumerate(names(answer)) if name != before[rank]] == [1]
        assert names(answer)[1][:5] == before[1][:5]
    assert isinstance(repaired(cluster([1, 3]), gang(role(3, **spread(RACK))), 2)[1], Refusal)


def test_a_repair_moves_an_exclusive_group_whole_if_its_rack_is_full():
    before, answer = repaired(cluster([2, 2, 2]), gang(exclusive(2, "a"), exclusive(2, "b")), 0)
    assert (racks(answer)[:2], names(answer)[2:]) == ([2, 2], before[2:])


# Against brute force


def random_case(rng):
    infos = [
        node(f"n{index}", index // 4, index // 2, busy=range(rng.choice([0, 0, 4, 8])))
        for index in range(rng.randint(3, 6))
    ]
    residents = [(rng.choice(infos).node.name, rng.choice("ab")) for _ in range(rng.randrange(3))]
    for name, app in residents:
        infos = with_pod(infos, name, app)
    roles = []
    for app in "ab"[: rng.randint(1, 2)]:
        key, kind = rng.choice([HOSTNAME, RACK, SUPER_POD]), rng.choice(["spread", "near", "apart", "select", "none"])
        skew, pods, npus = rng.randint(1, 2), rng.randint(1, 3 - len(roles)), rng.choice([4, 8])
        chosen = rng.sample(["0-0", "0-1", "1-2"], 2)
        spec = {
            "spread": {"topologySpreadConstraints": [term(key, app, maxSkew=skew, whenUnsatisfiable="DoNotSchedule")]},
            "near": near(term(key, app)),
            "apart": apart(term(key, app)),
            "select": in_racks(*chosen),
            "none": {},
        }[kind]
        rack = rng.choice([None, None, pods * npus])
        roles.append((role(pods, npus, app, rack=rack, **spec), kind, key, skew, chosen))
    return infos, residents, roles


def is_valid(infos, residents, roles, chosen):
    """Written from the rules alone, and shares no code with the planner."""
    labels = {info.node.name: info.node.labels for info in infos}
    left, position = Counter({info.node.name: sum(info.free) for info in infos}), 0
    for each, kind, key, skew, allowed in roles:
        own, position = chosen[position : position + each.pods], position + each.pods
        for name in own:
            left[name] -= each.needs.npus
        domains = Counter(labels[name][key] for name in own)
        before = Counter(labels[name][key] for name, app in residents if app == each.name)
        after = {found[key]: (before + domains)[found[key]] for found in labels.values()}
        holds = {
            "spread": all(after[domain] - min(after.values()) <= skew for domain in domains),
            "near": domains.keys() <= before.keys() if before else len(domains) == 1,
            "apart": all(after[domain] == 1 for domain in domains),
            "select": all(labels[name][RACK] in allowed for name in own),
            "none": True,
        }[kind]
        if not holds or (each.blocks.rack and len({labels[name][RACK] for name in own}) > 1):
            return False
    return min(left.values()) >= 0


def test_every_plan_is_valid_and_every_place_is_found():
    possible, missed = 0, []
    for seed in range(400):
        infos, residents, roles = random_case(random.Random(seed))
        asked = gang(*(each for each, *_ in roles))
        if len({each.blocks for each, *_ in roles}) < len(roles) and roles[0][0].blocks.rack:
            continue  # Equal sizes would make the two roles share their blocks.
        answer = planner.plan(infos, asked)
        assert answer == planner.plan(infos[::-1], asked), seed
        options = (
            itertools.combinations_with_replacement([i.node.name for i in infos], each.pods) for each, *_ in roles
        )
        exists = any(is_valid(infos, residents, roles, sum(parts, ())) for parts in itertools.product(*options))
        possible += exists
        if isinstance(answer, Plan):
            assert is_valid(infos, residents, roles, names(answer)), seed
            assert planner.still_fits(Snapshot(infos), asked, answer), seed
        elif exists:
            missed.append(seed)
    assert possible > 150
    assert missed == []


def test_roles_with_volumes_get_an_answer_that_takes_no_volume_twice():
    placed = 0
    for seed in range(300):
        rng, infos = random.Random(seed), cluster([2, 2])
        hosts = [info.node.name for info in infos]
        roles = [role(rng.randint(1, 2), rng.choice([2, 4, 8]), app) for app in "abc"]
        for index in range(2):
            free = needs.VolumeAffinity({host: frozenset([host]) for host in rng.sample(hosts, rng.randint(2, 4))})
            roles[index] = replace(roles[index], needs=replace(roles[index].needs, volumes=(free,)))
        if isinstance(answer := planner.plan(infos, gang(*roles)), Plan):
            with_volumes = names(answer)[: -roles[2].pods]
            assert len(set(with_volumes)) == len(with_volumes), seed
            placed += 1
    assert placed > 50
