"""Jobs on ResourceClaims, with the real scheduler and claim controller."""

import asyncio
import hashlib
import json
import signal

import pytest

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from a5_operator.ranktable import check
from tests.cluster import test_in_place, test_repair
from tests.support import manifests, nodes, prometheus
from tests.support.lab import DRA, reader
from tests.support.side_by_side import side_by_side

MESHES = {Product.MESHED_350_8: (4, 4), Product.MESHED_350_16: (4, 4, 4, 4)}


async def run_and_check(lab, pods, job="train", besides=()):
    """Every pod read the published bytes, and they name the NPUs that the scheduler allocated to its claim."""
    reports = await lab.reports(pods, job, besides)
    data = (await lab.a5ctl("ranktable", "get", job)).stdout
    assert check.check(data, nodes.topology(lab.hardware[reports[0][0].node].product)).usable
    ranks, found = json.loads(data)["rank_list"], []
    for pod, report in reports:
        assert (report["regular"], report["digest"]) == (True, "sha256:" + hashlib.sha256(data).hexdigest())
        env, npus = report["env"], await lab.claimed_npus(pod)
        assert (env["A5_POD_RANK"], env["A5_RANK_COUNT"]) == (str(pod.index), str(len(ranks)))
        own = ranks[int(env["A5_FIRST_RANK"]) :][: len(npus)]
        assert [(rank["server_id"], rank["device_id"]) for rank in own] == [(pod.node, npu) for npu in npus]
        assert (len(env[keys.VISIBLE_DEVICES].split(",")), lab.worker(pod).grants) == (len(npus), {})
        found.append((pod, npus))
    return found


async def offered(lab, node):
    """How many NPUs the scheduler may give out through the device plugin, and how many through claims."""
    slices = await lab.sandbox.slices(node)
    allocatable = (await lab.client.get(kinds.NODE, node))["status"]["allocatable"]
    return int(allocatable.get(keys.RESOURCE, 0)), sum(len(each["spec"].get("devices", ())) for each in slices)


async def until_offered(lab, node, *counts):
    async def probe():
        return await offered(lab, node) == counts

    await lab.until(probe, f"node {node} to offer {counts}")


async def until_held(lab, node, *pods):
    async def probe():
        return {found.pod_uid for found in (await lab.npu_node(node)).allocations} == {pod.uid for pod in pods}

    await lab.until(probe, f"NPUNode {node} to list {len(pods)} pods")


@pytest.mark.parametrize(
    "product", [pytest.param(each, marks=() if each is Product.POD_950 else pytest.mark.slow) for each in Product]
)
@side_by_side
async def test_a_gang_on_claims_for_each_product(lab, product):
    await lab.nodes(product, 2, labels=DRA)
    template = await lab.claim_template(*MESHES.get(product, [product.npus]), in_mesh=product in MESHES)
    await lab.submit_on_claims(template=template, containers=[reader(stay=True)])
    found = await run_and_check(lab, 2)
    assert [(pod.node, npus) for pod, npus in found] == [(node, list(range(product.npus))) for node in lab.hardware]
    await until_held(lab, found[0][0].node, found[0][0])

    await lab.submit_on_claims("next", template=template)
    await lab.table("next", "WaitingForCapacity")
    await lab.kubectl("delete", "job", "train")
    await lab.table("next", "Finished", words="has succeeded")
    for node in lab.hardware:
        await until_held(lab, node)
        assert not list((lab.sandbox.kubelets[node].host / "var/run/cdi").iterdir())


@side_by_side
async def test_a_claim_on_4p_cards_stays_inside_one_mesh(lab):
    await lab.nodes(Product.MESHED_350_8, 1, labels=DRA)

    async def submit(job, count):
        template = await lab.claim_template(count)
        await lab.submit_on_claims(job, template=template, pods=1, containers=[reader(stay=True)])

    await submit("three", 3)
    assert (await run_and_check(lab, 1, "three"))[0][1] == [0, 1, 2]
    await submit("other", 3)
    assert (await run_and_check(lab, 1, "other"))[0][1] == [4, 5, 6], "first fit alone would have begun at npu-3"

    # Two NPUs are free, one in each mesh. The pod keeps its gate, and is not left to a scheduler that cannot bind it.
    await submit("two", 2)
    await lab.table("two", "WaitingForCapacity", words="mesh")
    assert [pod.gated for pod in await lab.pods("two")] == [True]
    await lab.kubectl("delete", "job", "other")
    assert (await run_and_check(lab, 1, "two"))[0][1] == [4, 5]


@pytest.mark.slow
@side_by_side
async def test_a_repair_moves_a_gang_on_claims_off_a_faulty_npu(lab):
    kubelets = {kubelet.name: kubelet for kubelet in await lab.nodes(Product.POD_950, 3, labels=DRA)}
    await lab.submit_on_claims(containers=[reader(stay=True)], annotations=test_repair.CONSENT, backoffLimit=0)
    kept, moved = (pod for pod, _ in await run_and_check(lab, 2))
    (spare,) = kubelets.keys() - {kept.node, moved.node}

    lab.change(kubelets[moved.node], faults=[test_repair.FAULT])
    await until_offered(lab, moved.node, 0, 7)
    assert [pod.node for pod, _ in await run_and_check(lab, 2, besides={kept.uid, moved.uid})] == [kept.node, spare]
    assert await test_repair.failures(lab) == 0
    lab.change(kubelets[moved.node], faults=[])
    await until_offered(lab, moved.node, 0, 8)


@pytest.mark.slow
@side_by_side
async def test_a_restart_in_place_keeps_the_healthy_pods_claim(lab, tmp_path):
    kubelets = {kubelet.name: kubelet for kubelet in await lab.nodes(Product.POD_950, 3, labels=DRA)}
    job = test_in_place.Job(lab, tmp_path, 2, on_claims=True)
    await job.submit()
    first = await job.attempt(0)
    job.order(0, None, 1)
    assert test_in_place.uids(await job.attempt(1)) == test_in_place.uids(first)

    lab.change(kubelets[first[0].node], faults=[test_repair.FAULT])
    moved, kept = await job.attempt(2)
    assert (kept.uid, moved.node in {pod.node for pod in first}) == (first[1].uid, False)
    assert [method for method, _ in kubelets[kept.node].claims.calls] == ["NodePrepareResources"]
    job.order(2, 0, 0)
    await lab.table(reason="Finished", words="has succeeded")


@pytest.mark.slow
@side_by_side
async def test_a_node_is_switched_both_ways_under_load(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    node, half = kubelet.name, await lab.claim_template(4)

    async def switch(interface, running, waiting):
        """Half of the NPUs are free, but none is offered in either way until the running job has gone."""
        ((old, _),) = await lab.reports(1, running)
        await lab.table(waiting, "WaitingForCapacity")
        await lab.kubectl("label", "--overwrite", "node", node, f"{keys.INTERFACE}={interface}")
        await until_offered(lab, node, 0, 0)
        await lab.until_described(old.name, "npunode", node)
        lab.process(node, "agent").send(signal.SIGKILL)

        # The running job's container can still restart, which needs the agent on one interface and its files on both.
        lab.worker(old).children["train"].send(signal.SIGKILL)
        await lab.reports(1, running, starts=2)
        assert ((await lab.npu_node(node)).interface, await offered(lab, node)) == ("None", (0, 0))
        assert [pod.node for pod in await lab.pods(waiting)] == [None]
        await lab.kubectl("delete", "job", running)
        await lab.reports(1, waiting)
        assert not [
            worker for worker in kubelet.workers.values() if worker.uid == old.uid and worker.children["train"].running
        ]

    options = {"pods": 1, "containers": [reader(4, stay=True)], "pod_spec": {"restartPolicy": "OnFailure"}}
    await lab.submit("before", **options)
    await lab.submit_on_claims("claims", template=half, **options)
    await switch("dra", "before", "claims")
    assert await offered(lab, node) == (0, 8)

    async def name_is_gone():
        return keys.RESOURCE not in (await lab.client.get(kinds.NODE, node))["status"]["capacity"]

    kubelet.forget_seconds = 0
    await lab.until(name_is_gone, "the agent to remove the 0 that kubelet leaves")
    await lab.submit("after", **options)
    await switch("device-plugin", "claims", "after")
    assert await offered(lab, node) == (8, 0)


@side_by_side
async def test_each_job_goes_to_its_kind_of_node(lab):
    (plain,) = await lab.nodes(Product.POD_950, 1)
    (on_claims,) = await lab.nodes(Product.POD_950, 1, labels=DRA)
    assert (await offered(lab, plain.name), await offered(lab, on_claims.name)) == ((8, 0), (0, 8))
    await lab.submit_on_claims("too-large")
    await lab.table("too-large", "WaitingForCapacity", words=f"and not to claims ({plain.name})")
    await lab.kubectl("delete", "job", "too-large")

    await lab.submit_on_claims("claims", template=await lab.claim_template(4), containers=[reader(stay=True)])
    await lab.submit("resource", containers=[reader(4, stay=True)])
    found = await run_and_check(lab, 2, "claims")
    assert {pod.node for pod, _ in found} == {on_claims.name}
    assert sorted(npu for _, npus in found for npu in npus) == list(range(8))
    assert {pod.node for pod, _ in await lab.reports(2, "resource")} == {plain.name}


@pytest.mark.slow
@side_by_side
async def test_the_slice_returns_after_a_kubelet_restart_and_an_unlabelled_pod_is_not_held(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1, labels=DRA)
    template = await lab.claim_template(4)
    await lab.submit_on_claims(template=template, pods=1, containers=[reader(stay=True)])
    ((pod, _),) = await run_and_check(lab, 1)
    (old,) = await lab.sandbox.slices(kubelet.name)
    await kubelet.restart()

    async def made_again():
        uids = [found["metadata"]["uid"] for found in await lab.sandbox.slices(kubelet.name)]
        return uids not in ([], [old["metadata"]["uid"]]) and kubelet.plugins.is_registered(keys.DRA_DRIVER)

    await lab.until(made_again, "a new slice")
    await lab.submit_on_claims("plain", template=template, pods=1, containers=[manifests.container()], managed=False)
    await lab.kubectl("wait", "--for=condition=Complete", "job/plain")
    assert [(found.uid, found.phase) for found in await lab.pods()] == [(pod.uid, "Running")]


@pytest.mark.slow
@side_by_side
async def test_a_table_that_comes_after_the_hold_has_given_up_does_not_wait_for_kubelets_retry(lab):
    kubelets = await lab.nodes(Product.POD_950, 2, labels=DRA)
    for kubelet in kubelets:
        kubelet.claims.retry_seconds = 3600

    async def given_up():
        events = await lab.client.items(
            Query(kinds.EVENT, lab.namespace, fields="reason=FailedPrepareDynamicResources")
        )
        return len({event["involvedObject"]["uid"] for event in events if "a5-operator holds" in event["message"]}) == 2

    async with lab.denying("CREATE", "ranktablechunks"):
        await lab.submit_on_claims(containers=[reader(stay=True)])
        await lab.until(given_up, "both holds to give up after their 40 s", 120)
        assert [lab.worker(pod).children for pod in await lab.pods()] == [{}, {}]
    await run_and_check(lab, 2)


@side_by_side
async def test_a_gang_on_claims_gets_its_table_without_a_word_from_its_nodes(lab):
    await lab.nodes(Product.POD_950, 2, idle=True, labels=DRA)
    await lab.submit_on_claims(template=await lab.claim_template(4), pods=3)
    status = await lab.table()
    assert [list(map(int, entry.npus.split(","))) for entry in status.pods] == [
        await lab.claimed_npus(pod) for pod in await lab.pods()
    ]


@pytest.mark.slow
@side_by_side
async def test_a_stream_of_pods_of_both_kinds_never_meets_on_a_node_that_keeps_switching(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    stream = {
        "pods": 10_000,
        "parallelism": 3,
        "managed": False,
        "backoffLimit": 100,
        "containers": [manifests.container(2, command=["sleep", "1"])],
    }
    await lab.submit("device-plugin", **stream)
    await lab.submit_on_claims("dra", template=await lab.claim_template(2), **stream)

    def running():
        workers = [worker for worker in kubelet.workers.values() if "train" in worker.children]
        return {each.pod["metadata"]["labels"]["job-name"] for each in workers if each.children["train"].running}

    for interface in ("device-plugin", "dra") * 2 + ("device-plugin",):
        await lab.client.patch(
            kinds.NODE.path(name=kubelet.name), {"metadata": {"labels": {keys.INTERFACE: interface}}}
        )
        async with asyncio.timeout(60):
            while (jobs := running()) != {interface}:
                assert len(jobs) < 2
                await asyncio.sleep(0.01)


@pytest.mark.slow
@side_by_side
async def test_a_container_does_not_restart_while_its_gang_lacks_a_pod(lab):
    await lab.nodes(Product.POD_950, 2, labels=DRA)
    await lab.submit_on_claims(pod_spec={"restartPolicy": "OnFailure"}, containers=[reader(stay=True)])
    kept, lost = (pod for pod, _ in await run_and_check(lab, 2))

    async def file_is_gone():
        return not list((lab.sandbox.kubelets[kept.node].host / "var/run/cdi").iterdir())

    async with lab.denying("CREATE", "pods"):
        await lab.kubectl("delete", "pod", lost.name, "--force", "--wait=false")
        await lab.until(file_is_gone, "the agent to remove the CDI file")
        lab.worker(kept).children["train"].send(signal.SIGKILL)
        await lab.until_described("unresolvable CDI devices", "pod", kept.name)
        assert lab.worker(kept).children["train"].log.read_text().count("\n") == 1
    await lab.table(generation=2)
    assert [pod.uid == kept.uid for pod, _ in await run_and_check(lab, 2, besides={lost.uid})] == [True, False]

    async def restarted():
        return lab.worker(kept).children["train"].log.read_text().count("\n") == 2

    await lab.until(restarted, "the container to restart")


@pytest.mark.slow
@side_by_side
async def test_a_node_withdraws_its_slice_under_a_runtime_that_ignores_cdi(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1, labels=DRA)

    async def use(runtime):
        status = {"nodeInfo": {"containerRuntimeVersion": runtime}}
        await lab.client.patch(kinds.NODE.path(None, kubelet.name, "status"), {"status": status})

    await use("containerd://1.7.27")
    await lab.npu_node(kubelet.name, "InterfaceReady", "RuntimeWithoutCDI")
    await until_offered(lab, kubelet.name, 0, 0)
    await lab.submit_on_claims(pods=1)
    await lab.table(reason="WaitingForCapacity", words=kubelet.name)
    assert b"may ignore CDI" in (await lab.a5ctl("doctor")).stdout
    await use("cri-o://1.34.0")
    await lab.table(reason="Finished", words="has succeeded")


@pytest.mark.slow
async def test_the_picture_and_the_metrics_show_who_has_claimed_each_npu(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1, labels=DRA)
    idle = [manifests.container(command=["sleep", "600"])]
    await lab.submit_on_claims("notebook", None, idle, await lab.claim_template(2), pods=1, managed=False)
    await lab.bound(1, "notebook")
    await lab.submit_on_claims(template=await lab.claim_template(4), pods=1, containers=[reader(stay=True)])
    ((pod, npus),) = await run_and_check(lab, 1)
    await until_held(lab, kubelet.name, pod, *await lab.pods("notebook"))

    found = json.loads((await lab.a5ctl("topology", "--job", "train", "-o", "json")).stdout)
    assert [npu["id"] for npu in found["nodes"][0]["npus"] if npu["job"] == f"{lab.namespace}/train"] == npus
    counts = {use: count for use, count in found["totals"]["npus_by_use"].items() if count}
    assert counts == {"job": 4, "other_pod": 2, "free": 2}

    async def attributed():
        holder = {"namespace": lab.namespace, "pod_name": pod.name, "container_name": "train"}
        return (await prometheus.scrape(kubelet.address, 9882)).all("container_npu_utilization", **holder)

    assert len(await lab.until(attributed, "the agent to learn the container's name from kubelet")) == 4
