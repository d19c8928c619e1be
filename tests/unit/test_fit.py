"""From Kubernetes objects to what a node can take, by way of the files that `a5ctl plan` reads."""

import pytest

from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.fabric.levels import Network
from a5_operator.fabric.products import Product
from a5_operator.placement import planner, queue, sources
from a5_operator.placement.request import Request
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads import affinity, needs
from a5_operator.workloads.selectors import HOSTNAME
from a5_operator.workloads.terms import REQUIRED
from tests.support import manifests
from tests.support.manifests import container
from tests.support.situations import objects


def request_of(items):
    return manifests.to_plan(items).request


def slots(items, npus=2, **options):
    """How many pods the one node takes, or why none."""
    workload = manifests.job(**{"pods": 64, "containers": [container(npus)]} | options)
    answer = planner.plan(sources.cluster(items).snapshot, request_of([workload]))
    return answer.best_fit or next(iter(answer.excluded))


def requiring(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}}


def term(key, operator, *values, of="matchExpressions"):
    return {of: [{"key": key, "operator": operator, "values": values}]}


def averse(**labels):
    terms = [{"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": labels}}]
    return {"affinity": {"podAntiAffinity": {REQUIRED: terms}}}


UNSELECTED = "not matching the node selector or affinity"


@pytest.mark.parametrize(
    ("pod_spec", "answer"),
    [
        ({}, 4),
        ({"nodeSelector": {keys.PRODUCT: "350-Atlas-8"}}, UNSELECTED),
        ({"nodeName": "node-0000"}, 4),
        ({"nodeName": "another"}, UNSELECTED),
        (requiring(term("zone", "Exists"), term("zone", "NotIn", "a")), 4),
        (requiring(term(keys.RACK_LABEL, "Lt", "1")), 4),
        (requiring(term(keys.RACK_LABEL, "Gt", "0")), UNSELECTED),
        (requiring(term(keys.PRODUCT, "DoesNotExist")), UNSELECTED),
        (requiring(term("metadata.name", "NotIn", "node-0000", of="matchFields")), UNSELECTED),
        (requiring({}), UNSELECTED),
        (averse(**{"job-name": "train"}), 1),
        (averse(**{"job-name": "another"}), 4),
    ],
)
def test_selectors_and_affinity(pod_spec, answer):
    assert slots(objects(0), pod_spec=pod_spec) == answer


@pytest.mark.parametrize(
    ("toleration", "answer"),
    [
        ({"key": "other", "operator": "Exists"}, "with an untolerated taint"),
        ({"key": "npu", "value": "no"}, "with an untolerated taint"),
        ({"key": "npu", "value": "yes", "effect": "NoExecute"}, "with an untolerated taint"),
        ({"key": "npu", "value": "yes"}, 4),
        ({"operator": "exists"}, 4),
    ],
)
def test_taints(toleration, answer):
    node, npu_node = objects(0)
    node["spec"]["taints"] = [
        {"key": "npu", "value": "yes", "effect": "NoSchedule"},
        {"key": "a", "effect": "PreferNoSchedule"},
    ]
    assert slots([node, npu_node], pod_spec={"tolerations": [toleration]}) == answer


def asking(npus=2, **requests):
    return container(npus) | {"resources": {"limits": {keys.RESOURCE: npus}, "requests": requests}}


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"containers": [asking(cpu="64")]}, 3),
        ({"containers": [asking(cpu="32000m"), asking(0, cpu=32.5)]}, 2),
        ({"containers": [asking(memory="0.75Ti")]}, 2),
        ({"containers": [asking(memory="2T")]}, "short of memory"),
        ({"containers": [asking(**{"example.com/rdma": 1})]}, "short of example.com/rdma"),
        ({"pod_spec": {"initContainers": [asking(0, cpu=50) | {"restartPolicy": "Always"}, asking(0, cpu=50)]}}, 1),
        ({"pod_spec": {"overhead": {"cpu": "96"}}}, 2),
        ({"containers": [container(2, ports=[{"containerPort": 1}])], "pod_spec": {"hostNetwork": "false"}}, 4),
        ({"containers": [container(2, ports=[{"containerPort": 1}])], "pod_spec": {"hostNetwork": True}}, 1),
        ({"containers": [container(16)]}, "with fewer NPUs than a pod asks for"),
        ({"containers": [container(8, securityContext={"privileged": True})]}, 1),
        ({"annotations": {keys.SCALE_OUT: "uboe"}}, "without scale-out uboe"),
    ],
)
def test_resources_and_ports(options, answer):
    assert slots(objects(0), **options) == answer


def test_the_state_of_the_node():
    def after(change, npus=2, **options):
        node, npu_node = objects(0, **options)
        change(node, npu_node["status"])
        return slots([node, npu_node], npus)

    assert after(lambda node, _: node["spec"].update(unschedulable=True)) == "cordoned"
    assert after(lambda node, _: node["status"]["conditions"][0].update(status="Unknown")) == "not ready"
    assert after(lambda _, status: status["conditions"][0].update(status="False")) == "whose agent is not serving"
    assert after(lambda _, status: status["npus"][3].update(health="Unhealthy")) == 3
    assert after(lambda _, status: status["npus"][3].update(health="Unhealthy"), npus=8) == "with unhealthy NPUs"
    assert after(lambda _, status: status.update(npus=[{}])) == "with a malformed NPUNode"
    assert after(lambda *_: None, without={1: (Network.UB,)}) == "lacking an address"
    assert after(lambda _, status: status["npus"][1].update(health="Unhealthy"), without={1: (Network.UB,)}) == 3


def pod(uid, npus, phase="Running", owner=None, **metadata):
    owners = [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": owner, "controller": True}] if owner else []
    spec = {"nodeName": "node-0000", "containers": [container(npus)]}
    metadata |= {"name": uid, "uid": uid, "ownerReferences": owners, "labels": {keys.MANAGED: "true"} if owner else {}}
    metadata["annotations"] = metadata.get("annotations", {}) | ({keys.TABLE_UID: f"table of {owner}"} if owner else {})
    return {"kind": "Pod", "metadata": metadata, "spec": spec, "status": {"phase": phase}}


def table(pods, owned=True, **fields):
    plan = {"nodes": ["node-0000"] * pods, "summary": "", "priority": 0, "submitted": "", "npusPerPod": 2}
    metadata = {
        "name": "j",
        "uid": "table of job",
        "ownerReferences": pod("", 0, owner="job" if owned else None)["metadata"]["ownerReferences"],
    }
    spec = {"workload": {"kind": "Job", "name": "j"}, "pods": pods}
    return {"kind": "RankTable", "metadata": metadata, "spec": spec, "status": {"plan": plan | fields}}


@pytest.mark.parametrize(
    ("others", "reported", "free"),
    [
        pytest.param([], {"unlabelled": [0, 1, 2]}, 5, id="a pod known from the NPUNode alone"),
        pytest.param([pod("a", 3)], {"a": [0, 1, 2]}, 5, id="counted once"),
        pytest.param([pod("a", 3, "Pending")], {}, 5, id="bound and not yet admitted"),
        pytest.param([pod("a", 3, deletionTimestamp="now")], {}, 5, id="terminating"),
        pytest.param([pod("a", 3, "Succeeded")], {"a": [0, 1, 2]}, 8, id="finished"),
        pytest.param([table(3)], {}, 2, id="a stored plan"),
        pytest.param([table(3), pod("a", 2, owner="job")], {"a": [6, 7]}, 2, id="a plan whose pod has come"),
        pytest.param([table(3), pod("a", 2, owner="earlier job")], {}, 0, id="a plan and a namesake's pod"),
        pytest.param([table(3, revision="new"), pod("a", 2, owner="job")], {}, 0, id="a plan and an outdated pod"),
        pytest.param([table(3, owned=False)], {}, 8, id="the plan of a deleted job"),
    ],
)
def test_capacity(others, reported, free):
    node, npu_node = objects(0)
    allocations = [{"podUid": uid, "namespace": "n", "pod": uid, "npus": npus} for uid, npus in reported.items()]
    npu_node["status"]["allocations"] = allocations
    (info,) = sources.cluster([node, npu_node, *others]).node_infos
    assert (sum(info.free), info.remaining[keys.RESOURCE]) == (free, free)


@pytest.mark.parametrize(("npus", "answer"), [(1, 6), (3, 2), (4, "with their free NPUs split between meshes"), (5, 1)])
def test_a_pod_stays_inside_a_mesh_of_four(npus, answer):
    node, npu_node = objects(0, Product.MESHED_350_8)
    npu_node["status"]["allocations"] = [{"podUid": "a", "namespace": "n", "pod": "a", "npus": [0, 4]}]
    assert slots([node, npu_node], npus) == answer


@pytest.mark.parametrize("product", Product)
@pytest.mark.parametrize("share", [1, 2])
def test_each_product_can_be_filled_and_no_further(product, share):
    infos, *_ = sources.cluster(
        item for index in range(6) for item in objects(index, product, rack_nodes=2, super_pod_nodes=4)
    )

    def plan(pods):
        workload = manifests.job(pods=pods, containers=[container(product.npus // share)])
        return planner.plan(infos, request_of([workload]))

    assert sorted(assigned.node for assigned in plan(6 * share).assignments) == sorted(
        [info.node.name for info in infos] * share
    )
    assert plan(6 * share + 1).best_fit == 6 * share


@pytest.mark.parametrize("pod_spec", [{}, requiring(term("zone", "Exists"), {}), {"nodeName": "own"}])
def test_our_pin_is_not_taken_for_the_pods_own_wish(pod_spec):
    spec = affinity.without_node_name({"containers": [container()], **pod_spec})
    node_affinity = affinity.pinned(spec.get("affinity", {}).get("nodeAffinity", {}), "n")
    assert needs.of(spec | {"affinity": {"nodeAffinity": node_affinity}}, "default", pin="n") == needs.of(
        spec, "default"
    )


@pytest.mark.parametrize(
    ("workload", "words"),
    [
        ({"kind": "Service"}, "should hold a workload .* found 'Service'"),
        ({"kind": "Job", "spec": {}}, "spec.template is missing"),
        (manifests.job(containers=[container(0)]), "no container has huawei.com/npu"),
        (manifests.job(containers=[asking(memory="4 GB")]), r"requests.memory: should be a quantity"),
        (manifests.job(containers=[container("8m")]), "huawei.com/npu should be a whole number"),
        (manifests.job(pod_spec={"nodeselector": {}}), "'nodeselector' should be spelt nodeSelector"),
        (manifests.job(containers=[container(ports=[{"containerPort": 10**20}])]), "less than or equal to 65535"),
    ],
)
def test_a_bad_manifest_is_named(workload, words):
    with pytest.raises(UserError, match=words):
        request_of([workload])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"parallelism": 1}, "Set spec.parallelism to 2"),
        ({"managed": False}, "lacks the label"),
        ({"pod_spec": {"schedulerName": "v"}}, "another scheduler"),
    ],
)
def test_a_job_that_the_operator_would_not_place_is_flagged(options, words):
    assert words in manifests.to_plan([manifests.job(**options)]).unplaced


@pytest.mark.parametrize(
    "item", [{"metadata": {}}, {"kind": "PodList"}, table(1) | {"status": {"plan": {"nodes": []}}}]
)
def test_nothing_that_may_hold_npus_is_skipped_silently(item):
    with pytest.raises(UserError, match=r"kind|is missing"):
        sources.cluster([*objects(0), item])


@pytest.mark.parametrize(
    "winding_down",
    [
        pod("a", 4, deletionTimestamp="now"),
        pod("a", 4, owner="deleted job", annotations={keys.PINNED_TO: "node-0000"}),
    ],
)
def test_the_node_of_a_job_that_winds_down_is_kept_for_the_first_in_the_queue(winding_down):
    big, small = (
        queue.PendingGang(queue.QueueKey(0, name, "", name), Request(1, needs.Needs(npus)))
        for name, npus in (("a", 8), ("b", 1))
    )
    answers = queue.schedule(Snapshot(sources.cluster([*objects(0), winding_down]).node_infos), [big, small])
    assert list(answers[small.key].excluded) == ["reserved for a job that is ahead in the queue"]


def test_a_resident_pods_anti_affinity_counts_too():
    resident = pod("a", 0)
    resident["spec"] |= averse(**{"job-name": "train"})
    assert slots([*objects(0), resident]) == "ruled out by another pod's anti-affinity"
    assert slots([*objects(0), resident], name="another") == 4


def test_jobs_that_shun_each_other_are_kept_apart_before_either_has_a_pod():
    jobs = [manifests.job(name, 1, [container(2)], pod_spec=averse(**{keys.MANAGED: "true"})) for name in "ab"]
    pending = [
        queue.PendingGang(queue.QueueKey(0, "", "default", job["metadata"]["name"]), request_of([job])) for job in jobs
    ]
    answers = queue.schedule(Snapshot(sources.cluster([*objects(0), *objects(1)]).node_infos), pending)
    assert [plan.assignments[0].node for plan in answers.values()] == ["node-0000", "node-0001"]


def test_only_a_pod_that_tolerates_a_cordon_gets_the_node():
    node, npu_node = objects(0)
    node["spec"]["unschedulable"] = True
    for toleration, answer in (({"operator": "Exists"}, 4), ({"key": "node.kubernetes.io/unschedulable"}, 4)):
        assert slots([node, npu_node], pod_spec={"tolerations": [toleration]}) == answer
    assert slots([node, npu_node], pod_spec={"tolerations": [{"key": "other", "operator": "Exists"}]}) == "cordoned"


def on_host_network(*ports, **variables):
    env = [{"name": name, "value": value} for name, value in variables.items()]
    return {"hostNetwork": True, "containers": [container(2, env=env, ports=[{"containerPort": n} for n in ports])]}


def with_port(**fields):
    return {"containers": [container(2, ports=[{"containerPort": 1, "hostPort": 80} | fields])]}


IN_USE = "with a host port in use"


@pytest.mark.parametrize(
    ("resident", "newcomer", "answer"),
    [
        (on_host_network(), on_host_network(), IN_USE),
        (on_host_network(), on_host_network(PET_MASTER_PORT="29501"), IN_USE),
        (on_host_network(), on_host_network(PET_MASTER_PORT="29501", HCCL_IF_BASE_PORT="60031"), IN_USE),
        (on_host_network(), on_host_network(PET_MASTER_PORT="29501", HCCL_IF_BASE_PORT="60032"), 3),
        (on_host_network(), on_host_network(PET_MASTER_PORT="1", HCCL_HOST_SOCKET_PORT_RANGE="auto"), 3),
        (on_host_network(), on_host_network(PET_MASTER_PORT="1", HCCL_HOST_SOCKET_PORT_RANGE="5, 59990-60000"), IN_USE),
        (with_port(hostPort=60007), on_host_network(), IN_USE),
        (on_host_network(), with_port(hostPort=29500), IN_USE),
        (on_host_network(), with_port(hostPort=29500, protocol="UDP"), 1),
        (with_port(hostIP="10.0.0.1"), with_port(hostIP="10.0.0.2"), 1),
        (with_port(hostIP="10.0.0.1"), with_port(hostIP="0.0.0.0"), IN_USE),
        ({"initContainers": with_port()["containers"]}, with_port(), 1),
    ],
)
def test_two_jobs_never_share_a_node_and_a_port(resident, newcomer, answer):
    other = pod("a", 2)
    other["spec"] |= resident
    assert slots([*objects(0), other], pod_spec=newcomer) == answer
