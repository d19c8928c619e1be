"""Shares of an NPU under the real scheduler, with the chart's agent on the compiled stand-in for libdcmi.so."""

import json
import time

import pytest

from a5_operator.api import keys, npunode
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Query
from a5_operator.kube.kinds import Kind
from a5_operator.workloads import pods
from tests.support import dcmi_node, examples, manifests
from tests.support.lab import LAB, reader
from tests.support.side_by_side import side_by_side

QUOTA_FILE = "/etc/enpu/vcann-rt/npu_info.config"
SERVER = manifests.with_share(
    command=["sh", "-c", 'echo "$(cat "$QUOTA_FILE"; echo "told=$A5_NPU_MEMORY_MIB")"; exec sleep infinity'],
    env=[{"name": "QUOTA_FILE", "value": QUOTA_FILE}],
)
DEPLOYMENT = Kind("apps/v1", "deployments")


class SharingNode:
    def __init__(self, lab, kubelet, fake):
        self.lab, self.kubelet, self.fake = lab, kubelet, fake

    async def share(self, npus):
        patch = {"metadata": {"annotations": {keys.SHARED_NPUS: npus}}}
        await self.lab.client.patch(kinds.NODE.path(name=self.kubelet.name), patch)

    async def offers(self, whole, shares):
        async def probe():
            allocatable = (await self.lab.client.get(kinds.NODE, self.kubelet.name))["status"]["allocatable"]
            return [allocatable.get(name) for name in (keys.RESOURCE, keys.SHARED_RESOURCE)] == [
                str(whole),
                str(shares),
            ]

        await self.lab.until(probe, f"the Node to offer {whole} NPUs and {shares} shares")

    async def holders(self, count, reason="Serving"):
        """Waits for so many. Returns the pods by NPU and slot."""

        async def probe():
            status = await self.lab.npu_node(self.kubelet.name, npunode.SHARING_READY, reason)
            found = {(each.npu, each.slot): each.pod for each in status.sharing.holders}
            return len(found) == count and found

        return await self.lab.until(probe, f"{count} shares to be in use")

    def in_share_mode(self):
        return [npu for npu in range(8) if self.fake.beside(f"shared-{npu}").exists()]


async def serve(lab, name, labels=None):
    spec = {"nodeSelector": {LAB: lab.namespace}, "terminationGracePeriodSeconds": 1, "containers": [SERVER]}
    metadata = {"namespace": lab.namespace, "name": name, "labels": labels or {}}
    await lab.client.create(kinds.POD, {"metadata": metadata, "spec": spec})


async def quota_file(lab, name):
    """What the pod has read in its first instruction."""

    async def probe():
        is_running = (await lab.client.get(kinds.POD, name, lab.namespace))["status"]["phase"] == "Running"
        return is_running and await lab.client.text(kinds.POD.path(lab.namespace, name, "log"))

    lines = (await lab.until(probe, f"{name} to start")).splitlines()
    return dict(line.split("=") for line in lines if line and not line.startswith("#"))


async def delete(lab, name):
    await lab.client.request("DELETE", kinds.POD.path(lab.namespace, name))


def npus_of(lab, pod):
    return sorted(int(name.removeprefix("npu-")) for name in lab.worker(pod).grants["train"].ids)


@side_by_side
async def test_eight_pods_share_two_npus_beside_a_gang_and_a_ninth_waits(lab):
    node = SharingNode(lab, *await dcmi_node.add(lab))
    await node.share("0,1")
    await node.offers(whole=6, shares=8)
    assert node.in_share_mode() == [0, 1]

    await serve(lab, "model-0", {keys.MANAGED: "true"})
    for number in range(1, 8):
        await serve(lab, f"model-{number}")
    await lab.submit("train", pods=2, containers=[reader(3, stay=True)])
    holders = await node.holders(8)
    await serve(lab, "ninth")
    files = {share: await quota_file(lab, pod) for share, pod in holders.items()}
    assert sorted(files) == [(npu, slot) for npu in (0, 1) for slot in range(4)]
    for (npu, slot), found in files.items():
        assert (found["physical-npu-id"], found["virtual-npu-id"]) == (str(npu), str(slot))
        assert (found["aicore-quota"], found["scheduling-policy"], found["memory-quota"]) == ("25", "2", found["told"])
        assert found["shm-id"] == files[npu, 0]["shm-id"] != files[1 - npu, 0]["shm-id"]

    async def ninth_waits():
        ninth = pods.parse(await lab.client.get(kinds.POD, "ninth", lab.namespace))
        return f"Insufficient {keys.SHARED_RESOURCE}" in ninth.unschedulable

    await lab.until(ninth_waits, "the scheduler to find no ninth share")
    gang = [pod for pod, _ in await lab.reports(2)]
    assert sorted(npu for pod in gang for npu in npus_of(lab, pod)) == [2, 3, 4, 5, 6, 7]
    tables = await lab.client.items(Query(kinds.RANK_TABLE, lab.namespace))
    assert [table["metadata"]["name"] for table in tables] == ["train"]
    await lab.submit("late", pods=1, containers=[reader(1, stay=True)])
    await lab.table("late", "WaitingForCapacity")
    await _commands_show(lab, node, holders)

    await delete(lab, holders[1, 2])
    assert await quota_file(lab, "ninth") == files[1, 2]

    # npu-0 is whole again only after its last holder, and then the job that waits gets it.
    await node.share("1")
    await node.offers(whole=6, shares=4)
    for slot in range(3):
        await delete(lab, holders[0, slot])
    assert (await node.holders(5, "WaitingForPods"))[0, 3] == holders[0, 3]
    assert (node.in_share_mode(), "npu-0" in node.kubelet.devices.healthy) == ([0, 1], False)
    assert [pod.gated for pod in await lab.pods("late")] == [True]
    await delete(lab, holders[0, 3])
    ((late, _),) = await lab.reports(1, "late")
    assert (npus_of(lab, late), node.in_share_mode()) == ([0], [1])

    node.fake.plug(dcmi_node.machine(lab, alarms=((1, "80E01801", 3),)))
    await node.offers(whole=7, shares=0)
    shares = node.kubelet.devices.endpoints[keys.SHARED_RESOURCE]
    assert shares.health == {f"npu-1-{slot}": "Unhealthy" for slot in range(4)}
    assert [pod.uid for pod in await lab.pods()] == [pod.uid for pod in gang]


async def _commands_show(lab, node, holders):
    async def ask(*arguments):
        done = await lab.a5ctl(*arguments, "-o", "json")
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    on_npu = [[f"{lab.namespace}/{holders[npu, slot]}" for slot in range(4)] for npu in (0, 1)]
    (drawn,) = (await ask("topology", "--node", node.kubelet.name))["nodes"]
    assert [npu["use"] for npu in drawn["npus"]] == ["shared"] * 2 + ["job"] * 6
    assert [npu["shares"]["pods"] for npu in drawn["npus"][:2]] == on_npu
    rows = (await ask("npu", "list", node.kubelet.name))["npus"]
    offered = {"total": 4, "level": "Limited", "withdrawn": False}
    assert [row["shares"] for row in rows[:2]] == [offered | {"pods": each} for each in on_npu]

    started = pods.parse(await lab.client.get(kinds.POD, "model-0", lab.namespace)).started_at
    before, usage, after = time.time(), await ask("usage"), time.time()
    seconds = {row["job"]: row["npu_hours"]["held"] * 3600 for row in usage["jobs"]}["pod/model-0"]
    assert (before - started) / 4 - 0.01 <= seconds <= (after - started) / 4 + 0.01


@side_by_side
async def test_a_wrong_request_is_refused_when_it_is_applied_with_or_without_the_label(lab):
    async def apply(kind, body):
        await lab.client.request("POST", kind.path(lab.namespace), body, {"dryRun": "All"})

    wrong = {"only one share": [manifests.with_share(2)], "cannot have both": [SERVER, manifests.container()]}
    (embed,) = examples.load_all(examples.DIRECTORY / "sharing/embed.yaml")
    embed["spec"]["replicas"] = 0
    await lab.client.request("POST", DEPLOYMENT.path(lab.namespace), embed)
    for words, containers in wrong.items():
        for labels in ({}, {keys.MANAGED: "true"}):
            with pytest.raises(ApiError, match=words):
                await apply(kinds.JOB, manifests.job(containers=containers, managed=bool(labels)))
            with pytest.raises(ApiError, match=words):
                await apply(
                    kinds.POD, {"metadata": {"name": "p", "labels": labels}, "spec": {"containers": containers}}
                )
        with pytest.raises(ApiError, match=words):
            patch = {"spec": {"template": {"spec": {"containers": containers}}}}
            await lab.client.patch(DEPLOYMENT.path(lab.namespace, "embed"), patch)


@pytest.mark.slow
@side_by_side
async def test_a_share_beside_a_claim_is_refused_with_the_label_or_with_a_template_of_the_chart(lab):
    async def apply(namespace, template, managed):
        spec = {"resourceClaims": [{"name": "npus", "resourceClaimTemplateName": template}]}
        whole = manifests.container(0) | {"name": "whole", "resources": {"claims": [{"name": "npus"}]}}
        job = manifests.job(containers=[SERVER, whole], pod_spec=spec, managed=managed)
        await lab.client.request("POST", kinds.JOB.path(namespace), job, {"dryRun": "All"})

    with pytest.raises(ApiError, match="cannot have both a claim"):
        await apply("default", "npu-2x4", managed=False)
    with pytest.raises(ApiError, match="cannot have both"):
        await apply(lab.namespace, await lab.claim_template(2), managed=True)
    await apply("default", "rdma", managed=False)
    await apply(lab.namespace, "npu-2x4", managed=False)
