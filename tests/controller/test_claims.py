"""A gang on ResourceClaims gets all that one on huawei.com/npu gets."""

import pytest

from a5_operator.api import keys
from a5_operator.api.ranktable import PodAllocation
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from tests.controller.harness import dra
from tests.controller.harness.cluster import Cluster, are_gated, nodes_of, uids
from tests.controller.harness.kueue import admit, group_pod
from tests.controller.test_in_place import IN_PLACE, until_attempt
from tests.controller.test_validation import Site, statuses
from tests.support import allocator, claim_templates, manifests

TEMPLATES = {"one": [1], "two": [2], "four": [4], "four-in-mesh": [(4, 0)], "three-in-mesh": [(3, 0)], "eight": [8]}


def start(loop, nodes, product=Product.POD_950, mesh_size=8, **options):
    cluster = Cluster(loop)
    cluster.options = {"dra": True, **options}
    cluster.dra = dra.Dra(cluster, mesh_size)
    for name, requests in TEMPLATES.items():
        cluster.apply(allocator.template(name, *requests))
    cluster.start_operator()
    names = cluster.add_nodes(nodes, product=product)
    for name in names:
        cluster.set_interface(name, "DRA")
    cluster.run(0.1)
    return cluster, names


def on_claim(template):
    container = manifests.container(0) | {"resources": {"claims": [{"name": "npus"}]}}
    return container, {"resourceClaims": [{"name": "npus", "resourceClaimTemplateName": template}]}


def submit(cluster, name="train", pods=2, template="eight", pod_spec=None, **fields):
    container, spec = on_claim(template)
    return cluster.apply(manifests.job(name, pods, [container], pod_spec=spec | (pod_spec or {}), **fields))


def unlabelled(cluster, template):
    container, spec = on_claim(template)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other"}, "spec": spec | {"containers": [container]}}
    cluster.apply(pod)
    return cluster.until(lambda: (found := cluster.get(kinds.POD, "other"))["spec"].get("nodeName") and found)


def in_table(cluster, job="train"):
    return [list(PodAllocation.model_validate(each).physical_ids) for each in cluster.status(job)["pods"]]


def about_dra(requests):
    return [request for request in requests if request.resource.startswith(("resourceclaims", "resourceslices"))]


def test_the_table_comes_from_the_claims_without_a_request_for_each(loop):
    cluster, (node,) = start(loop, 1)
    cluster.nodes.without_agent.add(node)
    with cluster.requests() as made:
        submit(cluster, pods=3, template="two")
        cluster.until_reason("Published")
    assert sorted(in_table(cluster)) == [[0, 1], [2, 3], [4, 5]]
    assert in_table(cluster) == [dra.npus_of(cluster.api, pod) for pod in cluster.pods()]
    assert cluster.api.get(kinds.NPU_NODE, node)["status"]["allocations"] == []
    assert about_dra(made) == []
    assert cluster.status()["plan"]["podSets"][0]["needs"]["claim"] == [{"count": 2}]
    assert "WaitingForResourceClaims" not in {status.get("reason") for status in cluster.statuses()}


def test_with_dra_off_the_operator_asks_for_no_claim_or_slice(cluster):
    cluster.add_nodes(2)
    cluster.submit()
    cluster.until_running()
    assert about_dra(cluster.traffic.requests) == []


def test_each_kind_of_job_goes_to_its_kind_of_node_and_the_refusal_says_so(loop):
    cluster, (plugin, claims, switching) = start(loop, 3)
    cluster.set_interface(plugin, "DevicePlugin")
    cluster.set_interface(switching, "None")
    submit(cluster)
    cluster.submit("plain", pods=1)
    assert nodes_of(cluster.until_running("plain", 1)) == [plugin]
    cluster.until_reason("WaitingForCapacity")
    message = cluster.condition()["message"]
    assert f"1 offering NPUs as huawei.com/npu and not to claims ({plugin})" in message
    assert f"1 offering NPUs to no new pod ({switching}: see its NPUNode's condition InterfaceReady)" in message
    assert "idle cluster" not in message
    cluster.set_interface(switching, "DRA")
    assert nodes_of(cluster.until_running()) == [claims, switching]


def test_a_claim_that_is_not_prepared_yet_keeps_a_gang_out_until_it_is_gone(loop):
    cluster, (node,) = start(loop, 1)
    cluster.nodes.without_agent.add(node)
    other = unlabelled(cluster, "one")
    submit(cluster, pods=1)
    cluster.until_reason("WaitingForCapacity")
    assert are_gated(cluster.pods("train"))
    cluster.api.delete(other)
    cluster.until_reason("Published", seconds=3)
    assert cluster.status()["replans"] == 0


def test_a_finished_pod_keeps_its_npus_until_its_claim_is_deallocated(loop):
    cluster, _ = start(loop, 1)
    submit(cluster, "first", 1)
    (pod,) = cluster.until_running("first", 1)
    claim = cluster.api.change(dra.claim_of(cluster.api, pod), {"metadata": {"finalizers": ["example.com/slow"]}})
    submit(cluster, pods=1)
    cluster.finish("first")
    cluster.run(90)
    assert are_gated(cluster.pods("train"))
    cluster.api.change(claim, {"metadata": {"finalizers": None}})
    cluster.until_running(count=1)
    assert cluster.status()["replans"] == 0


def test_on_4p_cards_only_a_constraint_gets_past_a_broken_mesh(loop):
    cluster, _ = start(loop, 1, Product("350-Atlas-4p-8"), mesh_size=4)
    unlabelled(cluster, "two")
    submit(cluster, "loose", 1, "four")
    cluster.until_reason("WaitingForCapacity", "loose")
    assert "would split the claim between meshes" in cluster.condition("loose")["message"]
    submit(cluster, pods=1, template="four-in-mesh")
    cluster.until_running(count=1)
    assert in_table(cluster) == [[4, 5, 6, 7]]


def test_no_pod_is_released_until_every_claim_exists(loop):
    cluster, _ = start(loop, 2)
    cluster.dra.claim_quota = 1
    submit(cluster)
    assert "plan" not in cluster.until_reason("WaitingForResourceClaims")
    (lacking,) = (pod for pod in cluster.pods() if not dra.claim_of(cluster.api, pod))
    assert cluster.condition()["message"].startswith(f"Pod {lacking['metadata']['name']} has no ResourceClaim yet.")
    cluster.until(lambda: cluster.events(reason="WaitingForResourceClaims"), 15)
    assert are_gated(cluster.pods())
    cluster.dra.claim_quota = None
    cluster.until_running()


def test_a_job_that_the_scheduler_places_waits_for_its_claims_too(loop):
    cluster, _ = start(loop, 1)
    cluster.dra.claim_quota = 1
    submit(cluster, template="two", annotations={keys.PLACEMENT: "off"})
    cluster.until_reason("WaitingForResourceClaims")
    assert are_gated(cluster.pods())
    cluster.dra.claim_quota = None
    cluster.until_running()


def test_a_plan_expires_while_a_replacement_gets_no_claim(loop):
    cluster, _ = start(loop, 1)
    submit(cluster, pods=1)
    (pod,) = cluster.until_running(count=1)
    cluster.dra.claim_quota = 0
    cluster.evict(pod)
    assert "plan" in cluster.until_reason("WaitingForResourceClaims")
    cluster.run(590)
    assert "plan" in cluster.status()
    cluster.until(lambda: "plan" not in cluster.status(), 20)


def with_replaced_template(loop, request, **options):
    """The pods are admitted with one template, and their claims are made from another of its name."""
    cluster, _ = start(loop, 1)
    cluster.dra.claim_quota = 0
    submit(cluster, template="one", **options)
    cluster.until_reason("WaitingForResourceClaims")
    cluster.api.delete(cluster.get(kinds.RESOURCE_CLAIM_TEMPLATE, "one"))
    cluster.apply(claim_templates.template(request, name="one"))
    cluster.dra.claim_quota = None
    return cluster


def one_npu(**fields):
    return claim_templates.request(1, "r0", **fields)


SELECTORS = [{"cel": {"expression": "true"}}]


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (one_npu(device_class="gpu.example.com"), "asks for other NPUs"),
        (claim_templates.request(3, "r0"), "asks for other NPUs"),
        (claim_templates.request(1, "renamed"), "has other names for its requests"),
        (one_npu(adminAccess=True), "has adminAccess"),
        (one_npu(allocationMode="All"), "has allocationMode: All"),
        (one_npu(selectors=SELECTORS), "has selectors"),
        ({"name": "r0", "firstAvailable": [one_npu()["exactly"] | {"name": "any"}]}, "has firstAvailable"),
    ],
)
def test_a_claim_from_a_replaced_template_is_not_released(loop, new, words):
    cluster = with_replaced_template(loop, new)
    cluster.until_reason("PodsStale")
    assert words in cluster.condition()["message"]
    assert are_gated(cluster.pods())


@pytest.mark.parametrize(("new", "placement"), [(one_npu(), "required"), (one_npu(selectors=SELECTORS), "off")])
def test_a_replaced_template_that_the_webhook_would_take_for_the_same_does_no_harm(loop, new, placement):
    with_replaced_template(loop, new, annotations={keys.PLACEMENT: placement}).until_running()


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_missing_slice_delays_the_release_and_only_a_lasting_lack_costs_the_plan(loop, comes_back):
    cluster, (first, second) = start(loop, 2)
    cluster.dra.without_slice.add(first)
    cluster.api.delete(cluster.api.get(kinds.RESOURCE_SLICE, first))
    cluster.report(first, serverIndex=1)
    submit(cluster, pods=1)
    cluster.run(50)
    assert are_gated(cluster.pods())
    assert f"Node {first} has no ResourceSlice" in cluster.condition()["message"]
    if comes_back:
        cluster.dra.without_slice.clear()
    assert nodes_of(cluster.until_running(count=1, seconds=15)) == [first if comes_back else second]
    assert cluster.status()["replans"] == (not comes_back)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"metadata": {"ownerReferences": None}}, "belongs to another pod"),
        ({"status": {"reservedFor": [{"uid": "another"}]}}, "is not reserved for it"),
        ({"pool": "elsewhere"}, "has NPUs of node elsewhere"),
        ({"device": "npu-7"}, "has 1 NPU in place of 2"),
        ({"driver": "gpu.example.com"}, "has no NPUs"),
    ],
)
def test_no_table_is_built_from_a_claim_that_is_not_the_pods(loop, change, cause):
    cluster, _ = start(loop, 1)
    submit(cluster, pods=1, template="two")
    cluster.until(lambda: cluster.pods() and not are_gated(cluster.pods()))
    cluster.operator.kill()
    cluster.until(lambda: all(nodes_of(cluster.pods())))
    claim = dra.claim_of(cluster.api, cluster.pods()[0])
    if change.keys().isdisjoint({"metadata", "status"}):
        results = [each | change for each in claim["status"]["allocation"]["devices"]["results"]]
        change = {"status": {"allocation": {"devices": {"results": results}}}}
    cluster.api.change(claim, change, "status" if "status" in change else None)
    cluster.start_operator()
    assert "digest" not in cluster.until_reason("WaitingForNPUs")
    assert f"its ResourceClaim {claim['metadata']['name']} {cause}." in cluster.condition()["message"]


def test_a_whole_node_pod_does_not_wait_for_its_claim(loop):
    cluster, _ = start(loop, 1)
    cluster.api.watch_delays[kinds.RESOURCE_CLAIM] = 5
    submit(cluster, pods=1)
    cluster.until(lambda: cluster.pods() and all(nodes_of(cluster.pods())), 20)
    cluster.until_reason("Published", seconds=1)


@pytest.mark.parametrize(("seconds", "annotated"), [(10, [None, None]), (45, ["1", None])])
def test_only_a_pod_that_the_agent_may_have_given_up_on_is_annotated(loop, seconds, annotated):
    cluster, nodes = start(loop, 2)
    cluster.nodes.without_agent.update(nodes)
    cluster.nodes.unbindable.add(nodes[1])
    submit(cluster)
    cluster.until(lambda: any(nodes_of(cluster.pods())))
    cluster.admit(cluster.pods()[0])
    cluster.run(seconds)
    cluster.nodes.unbindable.clear()
    with cluster.requests() as made:
        cluster.admit(cluster.pods()[1])
        cluster.until_reason("Published")
        cluster.run(1)
        cluster.report(nodes[0], heartbeatSeconds=3000)
        cluster.run(60)
    assert [pod["metadata"]["annotations"].get(keys.TABLE_READY) for pod in cluster.pods()] == annotated
    assert sum(request.resource == "pods" for request in made) == annotated.count("1")


def test_a_repair_moves_to_a_spare_with_the_same_interface(loop):
    cluster, (first, faulty, spare, plugin) = start(loop, 4, spare_nodes=1)
    cluster.set_interface(plugin, "DevicePlugin")
    submit(cluster, annotations={keys.REPAIR: "true"}, backoffLimit=0)
    old = cluster.until_running()
    submit(cluster, "next", 1)
    cluster.until_reason("WaitingForCapacity", "next")
    assert f"2 kept as spares (such as {spare})" in cluster.condition("next")["message"]
    cluster.set_fault(faulty)
    assert nodes_of(cluster.until_running(besides=old, seconds=20)) == [first, spare]
    assert cluster.failures() == 0


@pytest.mark.parametrize(
    "status", [{}, {"interface": "None"}, {"sharing": {"npus": [0], "sharesPerNpu": 2, "level": "Counted"}}]
)
def test_a_repair_in_place_keeps_the_pod_on_a_node_that_would_take_no_new_one(loop, status):
    cluster, (first, faulty, spare, _) = start(loop, 4)
    submit(cluster, annotations=IN_PLACE, backoffLimit=0)
    old = until_attempt(cluster, 0, 2)
    cluster.report(first, **status)
    cluster.run(120)
    assert (cluster.condition()["reason"], cluster.condition(kind="Degraded")) == ("Published", {})
    cluster.set_fault(faulty)
    new = until_attempt(cluster, 1, 2, seconds=60)
    assert (nodes_of(new), uids(new)[0]) == ([first, spare], uids(old)[0])


def test_preemption_frees_claims_and_spares_a_job_on_the_other_interface(loop):
    cluster, (plugin, claims) = start(loop, 2, preemption=True)
    cluster.set_interface(plugin, "DevicePlugin")
    consent = {keys.REPAIR: "true"}
    cluster.submit("plain", pods=1, npus=1, annotations=consent)
    submit(cluster, "low", 2, "two", annotations=consent)
    plain, _ = cluster.until_running("plain", 1), cluster.until_running("low")
    submit(cluster, pods=1, pod_spec={"priority": 10})
    assert nodes_of(cluster.until_running(count=1, seconds=90)) == [claims]
    assert uids(cluster.pods("plain")) == uids(plain)
    cluster.finish()
    cluster.until_running("low", seconds=90)


def test_a_pod_whose_claim_is_allocated_counts_once_before_it_is_bound(loop):
    cluster, (node,) = start(loop, 1)
    cluster.nodes.unbindable.add(node)
    submit(cluster, pods=1, template="four")
    cluster.until(lambda: cluster.pods() and not are_gated(cluster.pods()))
    assert dra.allocate(cluster.api, cluster.pods()[0], node)
    submit(cluster, "next", 1, "four")
    assert "plan" in cluster.until_reason("WaitingForScheduler", "next")


def test_a_new_leader_keeps_the_meshes_that_a_stored_plan_needs(loop):
    cluster, (node,) = start(loop, 1, Product("350-Atlas-4p-8"), mesh_size=4)
    cluster.nodes.unbindable.add(node)
    for name in ("a", "b"):
        submit(cluster, name, 1, "three-in-mesh")
        cluster.until_reason("WaitingForScheduler", name)
    cluster.restart_operator()
    submit(cluster, pods=1, template="two")
    assert "plan" not in cluster.until_reason("WaitingForCapacity")


@pytest.mark.parametrize("status", [403, 404])
def test_claims_that_cannot_be_listed_stop_only_the_jobs_that_have_some(loop, status):
    cluster, (plugin, _) = start(loop, 2)
    cluster.set_interface(plugin, "DevicePlugin")
    cluster.traffic.refuse(status, lambda request: request.resource == "resourceclaims")
    cluster.restart_operator()
    submit(cluster, pods=1)
    cluster.submit("plain", pods=1)
    cluster.until_running("plain", 1)
    cluster.until_reason("WaitingForResourceClaims")
    assert "cannot read the pods' ResourceClaims: the test refuses" in cluster.condition()["message"]
    cluster.traffic.refusals.clear()
    cluster.until_running(count=1, seconds=30)


@pytest.mark.parametrize(("interface", "reason"), [("DRA", "Published"), ("DevicePlugin", "NodeNotReady")])
def test_a_node_that_kueue_has_chosen_is_not_judged_by_its_allocatable_npus(loop, interface, reason):
    cluster, nodes = start(loop, 2)
    cluster.set_interface(nodes[1], interface)
    pods = [group_pod(name, 2) for name in "ab"]
    for pod in pods:
        container, spec = on_claim("eight")
        pod["spec"] |= spec | {"containers": [container]}
    admit(cluster, list(map(cluster.apply, pods)), nodes)
    assert cluster.until_reason(reason, "ring.podgroup")["repairs"] == 0


def test_validation_tests_both_kinds_of_node_and_leaves_no_template(loop):
    cluster, nodes = start(loop, 7)
    for name in nodes[3:6]:
        cluster.set_interface(name, "DevicePlugin")
    cluster.set_interface(nodes[6], "None")
    before = cluster.items(kinds.RESOURCE_CLAIM_TEMPLATE)
    result = Site(cluster).validate()
    assert statuses(result) == ["passed"] * 6 + ["not_tested"]
    assert "offers NPUs to no new pod" in str(result.nodes[6].notes)
    cluster.run(1)
    assert cluster.items(kinds.RESOURCE_CLAIM_TEMPLATE) == before
