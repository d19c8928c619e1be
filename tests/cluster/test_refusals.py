"""Every wait and refusal shows in kubectl describe, and ends when its cause does."""

import signal

import pytest

from a5_operator.api import keys
from a5_operator.drivers import simulated
from a5_operator.fabric.levels import Network
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError
from a5_operator.sandbox import launch
from tests.support.lab import UNPLACED, reader
from tests.support.side_by_side import side_by_side


@side_by_side
async def test_a_missing_address_stops_publication_until_it_appears(lab):
    await lab.nodes(Product.POD_950, 1)
    (late,) = await lab.nodes(Product.POD_950, 1, without={5: (Network.UB,)})
    await lab.npu_node(late.name, "AddressesComplete", "MissingAddress")
    await lab.submit("planned")
    await lab.table(
        "planned", "WaitingForCapacity", words=f"{late.name}: npu-5 lacks an address in rank_addr_list of layer 1"
    )
    await lab.kubectl("delete", "job", "planned")
    await lab.submit(annotations=UNPLACED)
    words = f"On node {late.name}, npu-5, rank_addr_list of layer 1 (UB) is empty"
    status = await lab.table(reason="MissingAddress", words=words)
    assert (status.phase, status.generation, status.chunks) == ("Blocked", 0, ())
    for what in (("job", "train"), ("ranktable", "train"), ("pod", (await lab.pods())[0].name)):
        await lab.until_described(words, *what)
    assert not any(lab.worker(pod).children for pod in await lab.pods())
    refused = await lab.a5ctl("ranktable", "get", "train")
    assert (refused.returncode, words in refused.stderr) == (1, True)

    lab.change(late, without={})
    await lab.reports(2)
    await lab.npu_node(late.name, "AddressesComplete", "AsExpected")


@side_by_side
async def test_a_pod_can_be_deleted_while_it_is_held(lab):
    await lab.nodes(Product.POD_950, 1, without={0: (Network.ROCE,)})
    await lab.submit(pods=1, annotations={keys.SCALE_OUT: "roce"} | UNPLACED)
    await lab.table(reason="MissingAddress")
    (pod,) = await lab.pods()
    worker = lab.worker(pod)
    await lab.until_described("a5-operator holds this container", "pod", pod.name)
    await lab.kubectl("delete", "job", "train", "--cascade=foreground", "--timeout=60s")
    assert (worker.children, await lab.pods()) == ({}, [])


async def test_a_corrupt_chunk_is_never_delivered(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    operator = lab.process("control", "operator")
    try:
        async with kubelet.paused():
            await lab.submit(pods=1)
            (name,) = (await lab.table()).chunks
            chunk = await lab.client.get(kinds.CHUNK, name, lab.namespace)
            with pytest.raises(ApiError, match="a chunk cannot be changed"):
                await lab.client.update(kinds.CHUNK, chunk | {"spec": {"data": "AAAA"}})
            operator.send(signal.SIGSTOP)  # It would store the deleted chunk again.
            await lab.kubectl("delete", "ranktablechunk", name)
            await lab.client.create(
                kinds.CHUNK, chunk | {"metadata": {"name": name, "namespace": lab.namespace}, "spec": {"data": "AAAA"}}
            )
        await lab.until_described("the chunks are corrupt", "pod", (await lab.pods())[0].name)
    finally:
        operator.send(signal.SIGCONT)
    await lab.kubectl("delete", "ranktable", "train", "--wait=false")
    await lab.reports(1)


@side_by_side
async def test_a_container_does_not_restart_on_renumbered_device_nodes(lab):
    (kubelet,) = await lab.nodes(Product.PLAIN_350_8, 1)
    await lab.submit(pods=1, containers=[reader(stay=True)], pod_spec={"restartPolicy": "OnFailure"})
    ((pod, _),) = await lab.reports(1)
    before = (await lab.npu_node(kubelet.name)).npus
    lab.change(kubelet, seed=1)

    async def renumbered():
        return (await lab.npu_node(kubelet.name)).npus != before

    await lab.until(renumbered, "the agent to notice")
    await lab.worker(pod).children["train"].stop()
    await lab.until_described("the driver has renumbered the NPUs", "pod", pod.name)


@side_by_side
async def test_workloads_that_cannot_form_a_gang_are_told_the_fix(lab):
    await lab.nodes(Product.POD_950, 2, idle=True)
    for options, words in (
        ({"annotations": {keys.PODS: "3"}}, "pods is 3, but the Job has 2 pods"),
        ({"annotations": {keys.SCALE_OUT: "rocee"}}, "must be auto, ubg, uboe or roce, found 'rocee'"),
        ({"annotations": {keys.RACK_BLOCK: "24"}}, "rack-block is 24, .* Use one of 8, 16"),
        ({"parallelism": 1}, "Set spec.parallelism to 2"),
    ):
        with pytest.raises(ApiError, match=words):
            await lab.submit(**options)
    # What is broken after submission shows in the Job's events, until it is mended.
    await lab.submit(suspend=True)
    await lab.client.patch(kinds.JOB.path(lab.namespace, "train"), {"spec": {"parallelism": 1, "suspend": False}})
    await lab.until_described("Set spec.parallelism to 2", "job", "train")
    assert [pod.gated for pod in await lab.pods()] == [True]
    await lab.client.patch(kinds.JOB.path(lab.namespace, "train"), {"spec": {"parallelism": 2}})
    assert (await lab.table()).ranks == 16


@side_by_side
async def test_a_mount_of_the_pods_own_cannot_hide_the_table(lab):
    await lab.nodes(Product.PLAIN_350_8, 1, without=dict.fromkeys(range(8), (Network.ROCE,)))
    mount = {"name": "ranktable", "mountPath": keys.TABLE_DIRECTORY}
    volumes = [{"name": "ranktable", "emptyDir": {}}]
    await lab.submit(pods=1, containers=[reader(stay=True, volumeMounts=[mount])], pod_spec={"volumes": volumes})
    ((_, report),) = await lab.reports(1)
    status = await lab.table()
    assert report["digest"] == status.digest
    assert "56 ordered pairs of ranks have no link" in status.conditions[1].message


@side_by_side
async def test_the_agent_keeps_its_node_and_npunode_current(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1)

    async def node_has(field, key, value):
        async def probe():
            return (await lab.client.get(kinds.NODE, kubelet.name))["metadata"].get(field, {}).get(key) == value

        await lab.until(probe, f"{key} to be {value}")

    await node_has("labels", keys.PRODUCT, "950-SuperPod-Atlas-8")
    await node_has("labels", keys.RACK_LABEL, str(lab.super_pod * 16))
    await node_has("annotations", keys.SUPER_POD_ID, str(lab.super_pod))

    for label, reason in (("350-Atlas-8", "ProductMismatch"), ("a5", "UnknownProduct")):
        await lab.kubectl("label", "node", kubelet.name, "--overwrite", f"{keys.PRODUCT}={label}")
        assert (await lab.npu_node(kubelet.name, "ProductMatches", reason)).product == "950-SuperPod-Atlas-8"
        assert reason in await lab.kubectl("get", "npunode", kubelet.name)
    await lab.kubectl("label", "node", kubelet.name, f"{keys.PRODUCT}-")
    await lab.npu_node(kubelet.name, "ProductMatches", "AsExpected")

    lab.change(kubelet, product=Product.SERVER_850)
    await node_has("labels", keys.PRODUCT, "850-Atlas-8p-8")
    await node_has("labels", keys.SUPER_POD_LABEL, None)
    await lab.kubectl("delete", "npunode", kubelet.name, "--wait=false")
    await lab.npu_node(kubelet.name)

    launch.below(kubelet.host, simulated.PATH).unlink()
    assert (await lab.npu_node(kubelet.name, reason="NoDriver")).summary.healthy == 0

    async def none_allocatable():
        return (await lab.client.get(kinds.NODE, kubelet.name))["status"]["allocatable"][keys.RESOURCE] == "0"

    await lab.until(none_allocatable, "kubelet to hear of it")
