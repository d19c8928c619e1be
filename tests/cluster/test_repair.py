"""A job leaves faulty hardware with the smallest change, and is left alone otherwise."""

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import now
from a5_operator.sandbox import cluster
from tests.cluster.test_diagnosis import diagnosis
from tests.support import manifests
from tests.support.lab import reader
from tests.support.side_by_side import side_by_side

CONSENT = {keys.REPAIR: "true"}
FAULT = {"npu": 3, "code": "80E01801"}


async def set_ready(lab, name, ready):
    condition = {"type": "Ready", "status": "True" if ready else "Unknown", "lastTransitionTime": now()}
    await lab.client.patch(kinds.NODE.path(None, name, "status"), {"status": {"conditions": [condition]}})


async def failures(lab, name="train"):
    return (await lab.client.get(kinds.JOB, name, lab.namespace))["status"].get("failed", 0)


@side_by_side
async def test_two_nodes_fail_together_and_are_replaced_in_their_racks(lab):
    kubelets = await lab.nodes(Product.POD_950, 6, rack_nodes=3)
    name = [kubelet.name for kubelet in kubelets]
    await lab.kubectl("cordon", name[2], name[5])
    await lab.submit(pods=4, containers=[reader(stay=True)], annotations=CONSENT, backoffLimit=0)
    old = await lab.reports(4)
    assert [pod.node for pod, _ in old] == [name[0], name[1], name[3], name[4]]
    await lab.kubectl("uncordon", name[2], name[5])

    # One loses a UB port of one NPU. The other dies whole, so its kubelet confirms nothing.
    lab.change(kubelets[1], ports_down={3: ["UB"]})
    await lab.until_described("SeparateNPU", "npunode", name[1])
    await kubelets[3].stop()
    await set_ready(lab, name[3], False)

    async def repaired():
        return [pod.node for pod in await lab.pods()] == [name[0], name[2], name[5], name[4]]

    await lab.until(repaired, "both to be replaced")
    new = await lab.reports(4, besides={pod.uid for pod, _ in old})
    status = await lab.table()
    assert {report["digest"] for _, report in new} == {status.digest} != {old[0][1]["digest"]}
    assert (status.faults, status.avoided, await failures(lab)) == ((), {}, 0)
    await lab.until_described(f"has fault 81B18603 on node {name[1]}, npu-3", "job", "train")


@side_by_side
async def test_with_no_spare_the_job_waits_and_says_why_and_its_logs_were_read_first(lab):
    first, second = await lab.nodes(Product.POD_950, 2)
    script = 'test $A5_POD_RANK = 1 && echo "NPU function error: x, error code is 507054"; echo up; exec sleep 600'
    await lab.submit(containers=[manifests.container(command=["sh", "-c", script])], backoffLimit=0)

    async def both_are_up():
        logs = [await lab.client.text(kinds.POD.path(lab.namespace, pod.name, "log")) for pod in await lab.pods()]
        return sum("up" in log for log in logs) == 2

    await lab.until(both_are_up, "the pods")
    old = await lab.pods()
    lab.change(second, faults=[FAULT])
    await lab.until_described("Rank 11, in pod", "ranktable", "train")
    assert [pod.uid for pod in await lab.pods()] == [pod.uid for pod in old], "it has not consented"

    await lab.kubectl("label", "job", "train", "fault-scheduling=grace")
    status = await lab.table(reason="WaitingForCapacity", words=f"{second.name}, npu-3")
    assert "No replacement node is free" in status.ready_message
    assert status.plan.nodes[0] == first.name
    assert (await diagnosis(lab, code="ACL:507054")).pod == old[1].name
    await lab.submit("other", pods=1)
    await lab.table("other", "WaitingForCapacity")

    lab.change(second, faults=[])
    assert [allocation.node for allocation in (await lab.table(generation=2)).pods] == [first.name, second.name]
    assert await failures(lab) == 0


async def test_an_outage_and_a_silent_agent_evict_nothing(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    await lab.nodes(Product.POD_950, 2, idle=True)
    await lab.submit(
        pods=1, containers=[reader(4, stay=True)], annotations=CONSENT, pod_spec={"nodeName": kubelet.name}
    )
    ((pod, _),) = await lab.reports(1)

    await lab.kubectl("label", "node", kubelet.name, f"{keys.PAUSED}=true")

    async def agent_is_gone():
        return all(worker.pod["metadata"]["namespace"] != cluster.NAMESPACE for worker in kubelet.workers.values())

    await lab.until(agent_is_gone, "the agent to stop")
    await lab.submit("new", pods=1, containers=[reader(4)], pod_spec={"nodeName": kubelet.name})
    await lab.table("new", "WaitingForCapacity", words="whose agent is")
    await lab.kubectl("label", "node", kubelet.name, f"{keys.PAUSED}-")
    await lab.reports(1, "new")

    for name in reversed(lab.hardware):
        await set_ready(lab, name, False)
    await lab.until_described("3 of 3 nodes failed together, so nothing is evicted", "job", "train")
    await set_ready(lab, kubelet.name, True)

    async def sound():
        return not (await lab.table(generation=1)).faults

    await lab.until(sound, "the fault to clear")
    assert [found.uid for found in await lab.pods()] == [pod.uid]


@side_by_side
async def test_a_drained_or_rejected_pod_costs_no_retry_and_no_blame(lab):
    kubelets = await lab.nodes(Product.POD_950, 3)
    await lab.submit(containers=[reader(stay=True)], backoffLimit=0)
    old = await lab.reports(2)
    by_name = {kubelet.name: kubelet for kubelet in kubelets}
    drained, kept = (by_name.pop(pod.node) for pod, _ in old)
    await lab.kubectl("drain", drained.name, "--ignore-daemonsets")
    new = await lab.reports(2, besides={pod.uid for pod, _ in old})
    assert [pod.node for pod, _ in new] == [*by_name, kept.name]

    await lab.kubectl("uncordon", drained.name)
    async with drained.paused():
        await lab.submit("late", pods=1, backoffLimit=0)
        await lab.bound(1, "late")
        await drained.devices.stop()

    async def rejected():
        return [pod for pod in await lab.pods("late") if pod.phase == "Failed" and pod.disrupted]

    (pod,) = await lab.until(rejected, "kubelet to reject the pod")
    await drained.devices.start()
    status = await lab.table("late", "Finished", words="has succeeded")
    assert (status.pods[0].node, status.avoided) == (pod.node, {})
    assert (await failures(lab), await failures(lab, "late")) == (0, 0)
