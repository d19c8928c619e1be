"""Limited shares in restricted containers, with a stand-in for vCANN-RT that the real loader preloads."""

from pathlib import Path

import pytest

from a5_operator.agent.sharing import vcann
from a5_operator.api import keys, npunode
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from a5_operator.kube.kinds import Kind
from tests.nodes.cluster import WITH_DRA
from tests.nodes.lab import USER, NodeLab, reader
from tests.nodes.node import run
from tests.nodes.test_dra import pod_on_claim
from tests.support.fake_host import device_number
from tests.support.side_by_side import side_by_side

LIBRARY = "/opt/vcann/libvruntime.so"
# The container loads no library by name, so it finds these symbols only if the loader has preloaded ours.
_SERVER = f"""\
import ctypes, glob, json, os, signal, sys
process = ctypes.CDLL(None)
process.vcann_quotas.restype = process.vcann_failure.restype = ctypes.c_char_p
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
print(json.dumps({{
    "quotas": dict(line.split("=") for line in process.vcann_quotas().decode().split()),
    "failure": process.vcann_failure().decode(),
    "user": os.getuid(),
    "told": os.environ["{keys.MEMORY_VARIABLE}"],
    "devices": sorted(glob.glob("/dev/davinci*")),
    "writable": [path for path in sys.argv[1:] if not os.statvfs(path).f_flag & os.ST_RDONLY],
}}), flush=True)
signal.pause()
"""
_READ_ONLY = (vcann.CONFIG_DIRECTORY, vcann.PRELOAD, vcann.LIBRARY)
SERVER = reader(0) | {
    "command": ["python3", "-S", "-c", _SERVER, *_READ_ONLY],
    "resources": {"limits": {keys.SHARED_RESOURCE: "1"}},
}


@pytest.fixture(scope="module", autouse=True)
async def sharing(cluster, tmp_path_factory):
    built = tmp_path_factory.mktemp("vcann") / "libvruntime.so"
    await run("cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", built, Path(__file__).with_name("libvruntime.c"))
    for node in cluster.nodes:
        node.host.write(LIBRARY, built.read_bytes())
    await cluster.install(WITH_DRA, f"--set=sharing.enabled=true,sharing.sharesPerNpu=2,sharing.library={LIBRARY}")
    yield
    await cluster.uninstall()


async def share(lab, npus, whole, shares):
    """Returns once the node offers so many whole NPUs and shares."""

    async def offered():
        found = await lab.sandbox.npus(lab.node), await lab.sandbox.allocatable(lab.node, keys.SHARED_RESOURCE)
        return found == (whole, shares)

    await lab.kubectl("annotate", "--overwrite", "node", lab.node.name, f"{keys.SHARED_NPUS}={npus}")
    await lab.until(offered, f"{lab.node.name} to offer {whole} NPUs and {shares} shares")


async def limited(lab, name, restarts=0):
    """Checks what the pod's container has found, and returns the NPU and the slot that its quota file names."""
    report = await lab.report(name, restarts=restarts)
    quotas = report["quotas"]
    npu, slot = int(quotas["physical-npu-id"]), int(quotas["virtual-npu-id"])
    assert (report["user"], report["failure"], report["writable"]) == (USER, "", [])
    assert (quotas["aicore-quota"], quotas["memory-quota"]) == ("50", report["told"])
    assert report["devices"] == [f"/dev/davinci{device_number(npu)}", "/dev/davinci_manager"]
    return npu, slot


@side_by_side
async def test_each_restricted_container_preloads_the_library_and_reads_its_own_quotas(lab):
    await share(lab, "0,1", whole=6, shares=4)
    names = [f"model-{number}" for number in range(4)]
    for name in names:
        await lab.scheduled(name, SERVER)
    holders = {await limited(lab, name): name for name in names}
    assert sorted(holders) == [(0, 0), (0, 1), (1, 0), (1, 1)]

    # The library leaves its NPU and slot in the shared file, which the containers of one NPU have in common.
    for (npu, _), name in holders.items():
        assert await lab.kubectl("exec", name, "--", "cat", f"/dev/shm/{vcann.shm_id(npu)}") == f"{npu}0{npu}1"

    await lab.scheduled("fifth", SERVER)
    await lab.until_status("fifth", f"Insufficient {keys.SHARED_RESOURCE}")
    await lab.kubectl("delete", "pod", holders[1, 0])
    holders[1, 0] = "fifth"
    assert await limited(lab, "fifth") == (1, 0)

    async def listed():
        status = await lab.npu_node(lab.node.name, npunode.SHARING_READY)
        return {(each.npu, each.slot): each.pod for each in status.sharing.holders} == holders

    await lab.until(listed, "the NPUNode to name each share's pod")
    await lab.kubectl("delete", "pods", "--all")
    await share(lab, "none", whole=8, shares=0)


@side_by_side
async def test_a_share_beside_a_claim_outlasts_a_kubelet_restart_and_keeps_its_npu_from_claims(lab):
    node = lab.node
    await lab.kubectl("label", "node", node.name, f"{keys.INTERFACE}=dra")
    await share(lab, "0", whole=7, shares=2)
    await lab.scheduled("model", SERVER)
    await pod_on_claim(lab, "whole", 7)
    held, container = await limited(lab, "model"), await lab.container_id("model")
    assert (await lab.report("whole"))["minors"] == list(range(1, 8))

    await lab.restart_kubelet(node)
    await share(lab, "0", whole=7, shares=2)
    assert await lab.container_id("model") == container
    await lab.kill(node, "model")
    assert await limited(lab, "model", restarts=1) == held

    await share(lab, "none", whole=7, shares=0)
    await lab.npu_node(node.name, npunode.SHARING_READY, "WaitingForPods")
    assert len(node.share_mode_files()) == 1
    await lab.kubectl("delete", "pods", "--all")
    await lab.until_npus(node, 8)
    assert node.share_mode_files() == []
    await lab.kubectl("label", "node", node.name, f"{keys.INTERFACE}-")
    await lab.until_described("Interface: DevicePlugin", "npunode", node.name)


async def test_after_a_reboot_a_deployment_gets_a_share_again(installed):
    node = installed.nodes[1]
    async with NodeLab(installed.only(node)) as lab:

        async def running(besides=None):
            pods = await lab.client.items(Query(kinds.POD, lab.namespace, fields="status.phase=Running"))
            return next((name for pod in pods if (name := pod["metadata"]["name"]) != besides), None)

        await share(lab, "3", whole=7, shares=2)
        labels = {"app": "model"}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [SERVER], "nodeSelector": lab.node_selector}}
        spec = {"selector": {"matchLabels": labels}, "template": template}
        await lab.client.create(
            Kind("apps/v1", "deployments"), {"metadata": {"namespace": lab.namespace, "name": "model"}, "spec": spec}
        )
        old = await lab.until(running, "the pod to run")
        await node.reboot()

        await lab.until_status(old, '"Failed"', "UnexpectedAdmissionError")
        npu, _ = await limited(lab, await lab.until(lambda: running(old), "a new pod to run"))
        assert (npu, len(node.share_mode_files())) == (3, 1)
        print(await lab.kubectl("get", "pods"))
        await lab.kubectl("delete", "deployment", "model")
        await share(lab, "none", whole=8, shares=0)
