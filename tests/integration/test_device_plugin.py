"""The plugin over a real socket, on a host that has the stand-in driver. The hold needs a cluster."""

import asyncio
import base64
import hashlib
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import grpc
import orjson
import pytest
import yaml

from a5_operator.agent.config import Config
from a5_operator.agent.deviceplugin.hold import Hold
from a5_operator.agent.deviceplugin.plugin import DevicePlugin
from a5_operator.agent.deviceplugin.registration import Registration
from a5_operator.agent.kubelet import sockets
from a5_operator.agent.kubelet.allocations import AllocationTracker
from a5_operator.agent.prepare.delivery import Held, TableDelivery, Wait
from a5_operator.agent.prepare.store import PodRef, Store
from a5_operator.api import keys
from a5_operator.fabric import rootinfo
from a5_operator.kube import kinds
from a5_operator.kube.notifier import Notifier
from a5_operator.ranktable import check, pack
from a5_operator.sandbox import cluster, waiting
from a5_operator.sandbox.device_manager import DeviceError, DeviceManager
from tests.support import boards, container, manifests
from tests.support.fake_host import DRIVER, Machine, device_number

VALUES = yaml.safe_load((cluster.CHART / "values.yaml").read_text())["agent"]
CONFIG = Config(driver_mounts=VALUES["driverMounts"], driver_libraries=VALUES["driverLibraries"])


async def eventually(condition, what):
    async def probe():
        return condition()

    await waiting.until(probe, what, 30)


@pytest.fixture
async def rig(node, request):
    async def nothing():
        pass

    node.install_driver().plug(getattr(request, "param", Machine(0x6C, boards.FOR_350, None)))
    changed, store = Notifier(), Store(node.host.path(CONFIG.state_directory))
    servicer = DevicePlugin(CONFIG, node.host, await node.survey(), store, None, changed, lambda: None)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path is limited to 107 bytes.
        plugins = Path(short) / "device-plugins"
        kubelet, registration = DeviceManager(Path(short), nothing), Registration(plugins, servicer, changed)
        task = asyncio.create_task(registration.run())
        await kubelet.start()
        await eventually(lambda: kubelet.healthy, "registration")
        yield SimpleNamespace(kubelet=kubelet, registration=registration, root=plugins, store=store)
        task.cancel()
        await asyncio.wait([task])
        await kubelet.stop()


async def admit(rig, npus, uid="a"):
    pod = {"metadata": {"namespace": "n", "name": uid, "uid": uid}, "spec": {"containers": [manifests.container(npus)]}}
    return (await rig.kubelet.admit(pod))["train"]


async def test_allocate_gives_a_plain_runtime_all_it_needs(node, rig):
    for path in ("/dev/hisi_hdc", "/dev/uburma/udma0", "/dev/ummu/tid", "/dev/ummu/sub/x", "/usr/local/bin/npu-smi"):
        node.write(path)
    files = ["/lib/route.conf", "/etc/hccn.conf", "/usr/local/sbin/npu-smi", f"{DRIVER}/version.info"]
    for path in (*files, f"{DRIVER}/tools/hccn_tool", "/usr/lib64/libunrelated.so"):
        node.write(path)
    node.host.path("/usr/lib64").joinpath("liburma.so").symlink_to("/usr/lib64/liburma.so.0")
    node.host.path("/usr/lib64").joinpath("libummu.so").symlink_to("gone")
    edits = (await admit(rig, 2)).edits

    own = [f"/dev/davinci{device_number(npu)}" for npu in (0, 1)]
    shared = ["/dev/davinci_manager", "/dev/hisi_hdc", "/dev/uburma/udma0", "/dev/ummu/tid"]
    assert [(d.host_path, d.container_path, d.permissions) for d in edits.devices] == [
        (p, p, "rw") for p in own + shared
    ]
    topology_path = f"{DRIVER}/topo/950/atlas_350_3.json"
    assert dict(edits.envs) == {keys.VISIBLE_DEVICES: "3,8", "HCCL_TOPO_FILE_PATH": topology_path}

    mounts = {mount.container_path: node.host.path(mount.host_path) for mount in edits.mounts}
    libraries = ["libascend_hal.so", "libc_sec.so", "libdcmi.so", "liburma.so", "urma", "libhostonly.so.2"]
    libraries += [name + end for name in ("liburma.so.0", "liburma_common.so.0", "libummu.so.1") for end in ("", ".3")]
    assert set(mounts) == {
        keys.PREFLIGHT_PATH,
        keys.SUPERVISOR_PATH,
        *files,
        f"{DRIVER}/tools",
        *(
            keys.TABLE_DIRECTORY,
            rootinfo.PATH,
            topology_path,
            f"{DRIVER}/lib64",
            f"{DRIVER}/topo",
            "/usr/local/bin/npu-smi",
        ),
        *(f"{directory}/{library}" for directory in ("/usr/lib", "/usr/lib64") for library in libraries),
    }
    assert all(mount.read_only for mount in edits.mounts)
    assert all(path.stat().st_mode & 0o004 for path in mounts.values()), "any user can read every source"
    assert mounts[topology_path].read_bytes() == node.host.read(topology_path)

    root_info = orjson.loads(mounts[rootinfo.PATH].read_bytes())
    assert root_info["topo_file_path"] == topology_path
    for rank_id, entry in enumerate(root_info["rank_list"]):
        entry["rank_id"] = rank_id
    assert check.check(orjson.dumps(root_info)).accepted


@pytest.mark.skipif(not container.is_possible(), reason="this user may not make user namespaces")
@pytest.mark.parametrize("rig", [Machine()], indirect=True, ids=["950"])
async def test_a_job_without_root_initialises_liburma_and_reads_its_table(node, rig, tmp_path):
    edits = (await admit(rig, 8)).edits
    rig.store.add_table("sha256:a", [b"the table"])
    rig.store.deliver(tuple(range(8)), "sha256:a", 1)
    mounts = {mount.container_path: node.host.path(mount.host_path) for mount in edits.mounts}
    program, table = Path(container.__file__).with_name("job_probe.c"), f"{keys.TABLE_DIRECTORY}/hccl.json"

    for image, directory in (("debian", "/usr/lib"), ("openeuler", "/usr/lib64")):
        printed = container.run(tmp_path / image, program, mounts, directory, table)
        assert printed == b"user=1000 urma_init=0 npus=1\nthe table"

    del mounts["/usr/lib/urma"]
    assert b"urma_init=4096 npus=0" in container.run(tmp_path / "without", program, mounts, "/usr/lib", table)


async def test_a_container_does_not_start_on_a_device_node_that_is_now_another_npus(node):
    inventory, store = await node.install_driver().plug(Machine()).survey(), Store(node.root / "state")
    hold = Hold("node-a", 0.05, inventory, store, None, None, None)
    store.start_allocation((0,), inventory.device_numbers((0,)))
    store.set_owner((0,), PodRef(namespace="n", name="p", uid="a", managed=False))
    await hold.until_ready((0,))
    node.write(f"/dev/davinci{device_number(0)}", "1")
    node.write(f"/dev/davinci{device_number(1)}", "0")
    with pytest.raises(Held, match="renumbered"):
        await hold.until_ready((0,))


async def test_requests_stay_inside_a_mesh(rig):
    grants = [await admit(rig, npus, f"pod-{order}") for order, npus in enumerate((3, 2, 1, 2))]
    assert [sorted(int(name[4:]) for name in grant.ids) for grant in grants] == [[0, 1, 2], [4, 5], [3], [6, 7]]


async def test_a_missing_device_node_fails_allocate_by_name(node, rig):
    node.host.path("/dev/davinci_manager").unlink()
    with pytest.raises(DeviceError, match="/dev/davinci_manager does not exist"):
        await admit(rig, 1)
    node.host.path(f"/dev/davinci{device_number(7)}").unlink()
    with pytest.raises(DeviceError, match="npu-7 has no device node"):
        await admit(rig, 8)


async def test_it_registers_again_after_each_restart_of_kubelet(rig):
    for count in (2, 3):
        await rig.kubelet.stop()
        await rig.kubelet.start()
        await eventually(lambda count=count: rig.kubelet.registrations >= count, "a new registration")
    assert len((await admit(rig, 8)).ids) == 8


async def test_it_gives_way_to_mindclusters_live_plugin_but_not_to_its_dead_socket(rig):
    server = await asyncio.start_unix_server(lambda _, writer: writer.close(), rig.root / sockets.MINDCLUSTER)
    await eventually(lambda: not rig.kubelet.healthy and rig.registration.failure, "our plugin to stop")
    assert rig.registration.failure.reason == "OtherPlugin"
    server.close()
    await eventually(lambda: rig.kubelet.healthy, "our plugin to return")


def field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


async def test_the_wire_format_has_kubelets_field_numbers(rig):
    """Both ends of the other tests share our .proto files, so this one writes and reads bytes."""
    async with sockets.channel(rig.root / sockets.OURS) as channel:

        def call(method, request):
            return channel.unary_unary(f"/v1beta1.DevicePlugin/{method}")(request)

        assert await call("GetDevicePluginOptions", b"") == b"\x08\x01\x10\x01"
        listing = await channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b"").read()
        assert listing.startswith(field(1, field(1, b"npu-0") + field(2, b"Healthy")))
        wish = b"".join(field(1, b"npu-%d" % npu) for npu in (0, 1, 5, 6)) + field(2, b"npu-6") + b"\x18\x02"
        assert await call("GetPreferredAllocation", field(1, wish)) == field(1, field(1, b"npu-5") + field(1, b"npu-6"))
        answer = await call("Allocate", field(1, field(1, b"npu-0")))
        assert field(1, field(1, b"ASCEND_VISIBLE_DEVICES") + field(2, b"3")) in answer
        assert (
            field(
                2,
                field(1, b"/usr/lib/libdcmi.so") + field(2, f"{DRIVER}/lib64/driver/libdcmi.so".encode()) + b"\x18\x01",
            )
            in answer
        )
        assert field(3, field(1, b"/dev/davinci3") + field(2, b"/dev/davinci3") + field(3, b"rw")) in answer
        with pytest.raises(grpc.aio.AioRpcError, match="is not a device name"):
            await call("Allocate", field(1, field(1, b"../etc")))


async def test_pod_resources_have_kubelets_field_numbers(rig):
    await admit(rig, 1, "p")
    async with sockets.channel(rig.root.with_name("pod-resources") / sockets.KUBELET) as channel:
        answer = await channel.unary_unary("/v1.PodResourcesLister/List")(b"")
    container = field(1, b"train") + field(2, field(1, b"huawei.com/npu") + field(2, b"npu-0"))
    assert answer == field(1, field(1, b"p") + field(2, b"n") + field(3, container))


async def test_without_kubelets_list_only_a_pod_known_to_be_unlabelled_starts(node):
    inventory = await node.install_driver().plug(Machine()).survey()
    store = Store(node.root / "state")
    # There is no client at all, so any use of the API server would raise.
    hold = Hold(
        "node-a",
        0.3,
        inventory,
        store,
        AllocationTracker("node-a", node.root / "absent", store, None, Notifier()),
        None,
        None,
    )
    for npu, managed in enumerate((False, True)):
        store.set_owner((npu,), PodRef(namespace="n", name="p", uid=str(npu), managed=managed))
    await hold.until_ready((0,))
    assert (node.root / "state/allocations/0/hccl_rootinfo.json").is_file()
    for npus in ((1,), (2,)):
        with pytest.raises(Held, match="kubelet"):
            await hold.until_ready(npus)


async def test_a_call_that_outlives_its_pod_does_not_pass_as_the_next_pods(node):
    inventory = await node.install_driver().plug(Machine()).survey()
    store = Store(node.root / "state")
    tracker = AllocationTracker("node-a", node.root / "absent", store, None, Notifier())
    hold = Hold("node-a", 30, inventory, store, tracker, None, None)
    store.set_owner((0,), PodRef(namespace="n", name="labelled", uid="old", managed=True))
    call = asyncio.create_task(hold.until_ready((0,)))
    await eventually((node.root / "state/allocations/0/config").exists, "the first attempt")

    store.start_allocation((0,), [])
    store.set_owner((0,), PodRef(namespace="n", name="unlabelled", uid="new", managed=False))
    with pytest.raises(Held, match="gone to another pod"):
        await call
    await hold.until_ready((0,))


def test_a_new_allocation_is_empty_while_an_old_container_keeps_its_table(tmp_path):
    store, config = Store(tmp_path), tmp_path / "allocations/0-1/config"
    store.write_files((0, 1), b"root info", b"topology")
    store.set_owner((0, 1), PodRef(namespace="n", name="p", uid="old", managed=True))
    store.add_table("sha256:a", [b"old ", b"table"])
    for _ in range(2):
        store.deliver((0, 1), "sha256:a", 1)
    mounted = os.open(config, os.O_RDONLY)  # A bind mount, too, follows the directory and not its name.

    store.start_allocation((1, 2), [5, 6])
    store.write_files((0, 1), b"root info", b"topology")
    assert (list(config.iterdir()), store.owner((0, 1))) == ([], None)
    store.collect_garbage()
    assert os.stat("hccl.json", dir_fd=mounted).st_size == 9
    os.close(mounted)
    for _ in range(2):
        store.collect_garbage(keep_seconds=-1)
    assert [*(tmp_path / "retired").iterdir(), *(tmp_path / "tables").iterdir()] == []


def test_a_directory_that_the_runtime_made_for_a_missing_file_is_replaced(tmp_path):
    (tmp_path / "allocations/3/hccl_rootinfo.json").mkdir(parents=True)
    Store(tmp_path).write_files((3,), b"root info", b"topology")
    assert (tmp_path / "allocations/3/hccl_rootinfo.json").read_bytes() == b"root info"


class ApiWithOneJob:
    """Serves a labelled pod, its RankTable and one chunk. The test sends the RankTable's changes."""

    TABLE = b'{"rank_list": []}'

    def __init__(self):
        self.changes = asyncio.Queue()
        self.pod = manifests.pod_of(manifests.job("train", containers=[manifests.container(1)]))
        self.pod["metadata"] |= {"namespace": "n", "uid": "a", "creationTimestamp": "2026-01-01T00:00:00Z"}
        self.pod["metadata"]["annotations"] = {keys.TABLE: "train"}

    def rank_table(self, generation, uid):
        status = {"phase": "Ready", "generation": generation, "pods": [{"uid": uid, "node": "node-a", "npus": "0"}]}
        digest = f"sha256:{hashlib.sha256(self.TABLE).hexdigest()}"
        return {
            "metadata": {"namespace": "n", "name": "train", "resourceVersion": str(generation)},
            "spec": {"workload": {"kind": "Job", "name": "train"}, "pods": 1},
            "status": status | {"digest": digest, "size": len(self.TABLE), "chunks": ["chunk"]},
        }

    async def get(self, kind, name, namespace):
        data = base64.b64encode(pack.pack(self.TABLE)[0]).decode()
        return {kinds.POD: self.pod, kinds.CHUNK: {"metadata": {"name": name}, "spec": {"data": data}}}[kind]

    async def pages(self, query):
        yield {"metadata": {"resourceVersion": "1"}, "items": [self.rank_table(1, "an-earlier-pod")]}

    async def watch(self, query, since):
        while True:
            yield {"type": "MODIFIED", "object": await self.changes.get()}


async def test_a_table_is_delivered_without_grpc_once_a_generation_lists_the_pod(tmp_path):
    api, store, wait = ApiWithOneJob(), Store(tmp_path), Wait((0,), "")
    delivery = TableDelivery(store, api, {}, Notifier())
    owner = PodRef(namespace="n", name="train-0", uid="a", managed=True)
    store.write_files((0,), b"root info", b"topology")
    call = asyncio.create_task(delivery.fetch_when_ready(owner, (0,), wait))
    await eventually(lambda: "from before this pod" in wait.reason, "the first generation to be refused")
    api.changes.put_nowait(api.rank_table(2, "a"))
    delivery.deliver((0,), await call)
    config = tmp_path / "allocations/0/config"
    assert ((config / "hccl.json").read_bytes(), (config / "version").read_text()) == (api.TABLE, "2")

    api.pod["metadata"]["uid"] = "a-later-pod"
    with pytest.raises(Held, match="being deleted"):
        await delivery.fetch_when_ready(owner, (0,), wait)
