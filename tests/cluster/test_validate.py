"""`a5ctl validate`, with the real operator and agents, and the C stand-ins for ACL and HCCL."""

import asyncio
import json
import signal
import sys
import time

import pytest

from a5_operator.api import keys
from a5_operator.api.validation import ValidationTaint, taint_patch
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from tests.cluster.test_sharing import SharingNode
from tests.support import dcmi_node, fake_cann, manifests
from tests.support.fake_cann import Fault
from tests.support.lab import DRA, reader
from tests.support.side_by_side import side_by_side


class Site:
    """A lab's nodes with a stand-in for CANN. Its tests run alone, or they would take other labs' nodes as partners."""

    def __init__(self, lab, tmp_path):
        self.lab, self._directory = lab, tmp_path

    async def start(self, count, product=Product.POD_950, **options):
        root = await asyncio.to_thread(fake_cann.build, self._directory)
        self._env = fake_cann.environment(root, self._directory / "shared")
        self.kubelets = await self.lab.nodes(product, count, **options)
        self.names = [kubelet.name for kubelet in self.kubelets]
        return self

    def set_faults(self, *faults):
        fake_cann.set_faults(self._directory / "shared", faults)

    def arguments(self, *more, nodes=None):
        env = [f"--env={name}={value}" for name, value in self._env.items()]
        return ["validate", "--image=cann", "--seconds=0", f"--node={','.join(nodes or self.names)}", *env, *more]

    async def validate(self, *more, nodes=None):
        done = await self.lab.a5ctl(*self.arguments("-o", "json", *more, nodes=nodes))
        print(done.stderr)
        result = json.loads(done.stdout)
        assert done.returncode == (0 if result["passed"] else 1)
        await self.is_clean()
        return result

    async def taint(self, name):
        return ValidationTaint.of(await self.lab.client.get(kinds.NODE, name))

    async def is_clean(self):
        assert [await self.taint(name) for name in self.names] == [None] * len(self.names)
        for kind in (kinds.JOB, kinds.POD):
            assert await self.lab.client.items(Query(kind, self.lab.namespace, keys.VALIDATION)) == []

    async def quarantine(self, kubelet, npu):
        await self.lab.a5ctl("npu", "quarantine", kubelet.name, npu, "--reason", "loud fan")
        await self.offers(kubelet, 7)

    async def offers(self, kubelet, count):
        async def probe():
            node = await self.lab.client.get(kinds.NODE, kubelet.name)
            return node["status"]["allocatable"][keys.RESOURCE] == str(count)

        await self.lab.until(probe, f"{kubelet.name} to offer {count} NPUs")


def named(result):
    return {(f["scope"], f["problem"], f["level"], *f["nodes"], *f["npus"]) for f in result["findings"] if f["certain"]}


def statuses(result):
    return [node["status"] for node in result["nodes"]]


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "clean"])
async def test_sixteen_nodes(lab, tmp_path, faulty):
    site = await Site(lab, tmp_path).start(16)
    slow_npu, slow_link, wrong = site.names[2], site.names[7], site.names[12]
    faults = Fault("slow-npu", slow_npu, 5, 0.8), Fault("slow-link", slow_link, None, 0.8), Fault("wrong-sums", wrong)
    site.set_faults(*faults * faulty)
    result = await site.validate()
    print(json.dumps(result["findings"] + result["bandwidths"], indent=1), result["rounds"], result["totals"])
    expected = {("npu", "slow", "node", slow_npu, 5), ("node", "slow", "rack", slow_link)}
    assert named(result) == (expected | {("node", "wrong", "node", wrong)} if faulty else set())
    assert statuses(result).count("passed") == 16 - 3 * faulty


@pytest.mark.slow
async def test_dra_nodes_are_validated_through_claims(lab, tmp_path):
    site = await Site(lab, tmp_path).start(3, labels=DRA)
    repaired = site.names[0]
    await lab.a5ctl("npu", "quarantine", repaired, "3", "--reason", "loud fan")

    async def is_withdrawn():
        return (await lab.npu_node(repaired)).summary.healthy == 7

    async def has_no_template():
        return not await lab.client.items(Query(kinds.RESOURCE_CLAIM_TEMPLATE, lab.namespace))

    await lab.until(is_withdrawn, "the quarantine")
    assert statuses(await site.validate()) == ["passed"] * 3
    await lab.until(has_no_template, "the templates to go with their Jobs")


@pytest.mark.slow
async def test_a_node_with_shared_npus_is_left_out_and_told_why(lab, tmp_path):
    sharing = SharingNode(lab, *await dcmi_node.add(lab))
    await sharing.share("0")
    await sharing.offers(whole=7, shares=4)
    site = await Site(lab, tmp_path).start(2)
    result = await site.validate(nodes=[sharing.kubelet.name, *site.names])
    assert statuses(result) == ["not_tested", "incomplete", "incomplete"], "two nodes are too few to judge a rack"
    assert "Some of its NPUs are shared" in str(result["nodes"][0])
    assert await site.taint(sharing.kubelet.name) is None


@pytest.mark.slow
async def test_a_slow_link_is_named_and_quarantined_beside_a_repaired_node_that_passes(lab, tmp_path):
    site = await Site(lab, tmp_path).start(4)
    repaired, _, slow, busy = site.kubelets
    await site.quarantine(repaired, 3)
    await lab.client.patch(kinds.NODE.path(name=repaired.name), {"spec": {"unschedulable": True}})
    await lab.submit(pods=1, containers=[reader(1, stay=True)], pod_spec={"nodeName": busy.name})
    ((pod, _),) = await lab.reports(1)
    site.set_faults(Fault("slow-link", slow.name, 6, 0.7))

    result = await site.validate("--quarantine")

    assert named(result) == {("npu", "slow", "rack", slow.name, 6)}
    assert statuses(result) == ["passed", "passed", "failed", "not_tested"]
    assert result["nodes"][3]["notes"] == ["Its NPUs are in use."]
    assert [(each.uid, each.phase) for each in await lab.pods()] == [(pod.uid, "Running")]
    assert result["quarantined"] == {slow.name: [6]}
    for kubelet, npu, words in (repaired, 3, "loud fan"), (slow, 6, "% of its peers"):
        assert len(kubelet.devices.healthy) == 7
        (fault,) = (await lab.npu_node(kubelet.name)).faults
        assert (fault.npu, fault.code) == (npu, "Quarantined")
        assert words in fault.message


@side_by_side
async def test_only_validation_starts_on_a_quarantined_npu_and_the_agent_ends_an_expired_validation(lab, tmp_path):
    site = Site(lab, tmp_path)
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    await site.quarantine(kubelet, 3)
    other = {"key": "team", "value": "a", "effect": "NoSchedule"}
    await lab.client.patch(kinds.NODE.path(name=kubelet.name), {"spec": {"taints": [other]}})

    async def reserve(seconds):
        async def patched():
            node = await lab.client.get(kinds.NODE, kubelet.name)
            patch = taint_patch(node, ValidationTaint("killed", int(time.time() + seconds)))
            return await lab.client.patch(kinds.NODE.path(name=kubelet.name), patch)

        await lab.until(patched, "the taint")

    await reserve(600)
    await site.offers(kubelet, 8)
    assert [fault.code for fault in (await lab.npu_node(kubelet.name)).faults] == ["Quarantined"]
    await lab.submit(pods=1, pod_spec={"tolerations": [{"operator": "Exists"}]})
    await lab.table(reason="WaitingForCapacity", words="1 reserved by a5ctl validate")
    await lab.plain_pod("bound", kubelet.name, manifests.container(8))

    async def is_held():
        pod = await lab.client.get(kinds.POD, "bound", lab.namespace)
        return "npu-3 is quarantined, and was offered only to" in json.dumps(pod["status"])

    await lab.until(is_held, "the pod to be held")
    await reserve(2)

    async def is_untainted():
        node = await lab.client.get(kinds.NODE, kubelet.name)
        return node["spec"]["taints"] == [other] and node

    node = await lab.until(is_untainted, "the agent to remove the taint")
    assert node["status"]["allocatable"][keys.RESOURCE] == "7"
    assert await is_held()


async def test_an_image_without_cann_blames_nobody_and_a_signal_cleans_up(lab, tmp_path):
    site = await Site(lab, tmp_path).start(1)
    done = await lab.a5ctl("validate", "--image=busybox", "--node", site.names[0])
    assert (done.returncode, done.stdout, done.stderr.count("Round ")) == (2, b"", 1)
    assert "none is blamed" in done.stderr
    assert "libascendcl.so" in done.stderr
    await site.is_clean()

    await site.quarantine(site.kubelets[0], 3)
    place = ("--kubeconfig", lab.sandbox.control_plane.kubeconfig, "-n", lab.namespace)
    arguments = site.arguments("--seconds=600", *place)
    command = await asyncio.create_subprocess_exec(sys.executable, "-m", "a5_operator", *arguments)
    try:

        async def is_running():
            return any(pod.phase == "Running" for pod in await lab.pods(None))

        await lab.until(is_running, "the first gang")
    finally:
        command.send_signal(signal.SIGINT)
        code = await command.wait()
    assert code == 130
    await site.is_clean()
    assert len(site.kubelets[0].devices.healthy) == 7
