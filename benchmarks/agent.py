"""One agent process with the chart's defaults, on the ctypes driver and its C stand-in, against a real API server.

Run it as `python -m benchmarks.agent [IDLE_SECONDS]`. Every figure counts the driver's child processes too.
"""

import asyncio
import base64
import collections
import contextlib
import hashlib
import json
import os
import random
import re
import socket
import statistics
import sys
import tempfile
import time
import timeit
import uuid
from pathlib import Path

import aiohttp
import psutil
import yaml

from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2 as pb
from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2_grpc as rpc
from a5_operator.agent.kubelet import sockets
from a5_operator.api import keys, snapshot
from a5_operator.api.ranktable import MAX_PODS
from a5_operator.fabric import discovery, wiring
from a5_operator.fabric.products import Family, Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import kinds, login
from a5_operator.kube.client import Client
from a5_operator.kube.kinds import Kind
from a5_operator.ranktable import build, pack
from a5_operator.sandbox import cluster, programs, waiting
from a5_operator.sandbox.control_plane import ControlPlane
from a5_operator.sandbox.device_manager import DeviceManager
from a5_operator.sandbox.pki import LOOPBACK
from a5_operator.sandbox.processes import Child
from tests.support.fake_host import DRIVER, FakeHost, Machine

NODE = "node-0000"
AGENT = "a5-operator-agent"
# Only root can make device nodes, so the stand-in host has plain files that hold their minor numbers.
A5CTL = """
from a5_operator.cli.main import main
from a5_operator.drivers.host import Host
Host.minor_number = lambda host, path: int(host.path(path).read_text())
main()
"""
TABLE = "train.job"
LIBRARIES, HOST_LIBRARIES = 60, 500
CALLS = 500
CHANGES = 10
PROBE_SECONDS, SCRAPE_SECONDS = 10, 30
MIB = 2**20
LIBRARIES_ALONE = "import aiohttp.web, grpc, pydantic.main, signal; print(flush=True); signal.pause()"


class Tree:
    """A process and its children."""

    def __init__(self, root):
        self._root = root

    @property
    def _all(self):
        return [self._root, *self._root.children()]

    def seconds(self):
        return sum(sum(process.cpu_times()[:4]) for process in self._all)

    def own_seconds(self):
        return sum(self._root.cpu_times()[:2])

    def pss(self):
        return sum(process.memory_full_info().pss for process in self._all) / MIB

    def rss(self, field="VmRSS"):
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._all)
        return [int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024 for status in statuses]

    def memory(self, pss, field="VmRSS"):
        """PSS falls when other programs share our libraries, and a sum of RSS has Python once for each child."""
        rss = self.rss(field)
        whole = rss[0] + sum(child.memory_full_info().uss for child in self._root.children()) / MIB
        parts = " + ".join(f"{one:.0f}" for one in rss)
        return f"{whole:.0f} MiB with shared pages once (target 128); PSS {pss:.0f}; RSS {parts} = {sum(rss):.0f}"


class Node:
    """A host with the stand-in driver, kubelet's sockets, and the agent."""

    def __init__(self, directory, config, kubeconfig):
        self.fake = FakeHost(directory / "host").install_driver().plug(Machine())
        for number in range(LIBRARIES):
            self.fake.write(f"{DRIVER}/lib64/{'common' if number % 3 else 'driver'}/libpart{number}.so")
        for name in ("nl-3", *(f"other{number}" for number in range(HOST_LIBRARIES))):
            self.fake.write(f"/usr/lib64/lib{name}.so.1.0").with_suffix("").symlink_to(f"lib{name}.so.1.0")
        for path in ("/dev/hisi_hdc", "/dev/uburma/udma0", "/dev/ummu/tid", f"{DRIVER}/include/dcmi.h"):
            self.fake.write(path)
        for number, processors in enumerate(("0-47", "48-95")):
            self.fake.write(f"/sys/devices/system/node/node{number}/cpulist", processors)
        with socket.create_server((LOOPBACK, 0)) as free:
            self.port = free.getsockname()[1]
        self.kubelet = DeviceManager(directory, lambda: asyncio.sleep(0))
        self.directory = directory
        self._state = self.fake.host.path(config["stateDirectory"])
        self._state.mkdir(parents=True)
        self._config = self.fake.write("/agent.json", json.dumps(config | {"metricsPort": self.port}))
        self._kubeconfig = kubeconfig
        self.more_options = {}
        self.is_offered = lambda: self.kubelet.healthy

    @contextlib.asynccontextmanager
    async def running(self):
        options = {"node": NODE, "config": self._config, "host-root": self.fake.root, "state": self._state}
        options |= {name: self.directory / name for name in ("device-plugins", "pod-resources")}
        options |= self.more_options
        command = ["-c", A5CTL, "agent", *(f"--{name}={value}" for name, value in options.items())]
        env = {"KUBECONFIG": str(self._kubeconfig), "DCMI_STAND_IN": str(self.fake.description)}
        await self.kubelet.start()
        try:
            async with python(command, self.directory / "agent.log", env) as self.agent:
                await until(lambda: self.is_offered() and self.fake.beside("subscribed").exists(), "the agent")
                yield self
        finally:
            await self.kubelet.stop()

    async def ask(self, path):
        async with aiohttp.request("GET", f"http://{LOOPBACK}:{self.port}{path}", raise_for_status=True) as response:
            return await response.text()


@contextlib.asynccontextmanager
async def python(arguments, log, env):
    others = set(psutil.Process().children())
    child = Child([sys.executable, *arguments], log, env | {"PYTHONPATH": str(cluster.CHART.parents[2])})
    try:
        (process,) = set(psutil.Process().children()) - others
        yield Tree(process)
    except Exception as error:
        error.add_note(child.tail())
        raise
    finally:
        await child.stop()


async def until(condition, what):
    await waiting.until(lambda: asyncio.to_thread(condition), what)


def largest_table():
    """One Atlas 950's entries over and over, with random EIDs, which pack worst."""
    simulated = SimulatedNode(product=Product.POD_950)
    node = discovery.node_fabric(simulated.hardware(), wiring.topology_of(Family.POD), discovery.NodeSettings(NODE))
    entries = build.build([build.Share(node, tuple(npu.physical_id for npu in node.npus))]).data
    chance = random.Random(0)
    return re.sub(rb'"[0-9a-f]{32}"', lambda _: b'"%032x"' % chance.getrandbits(128), entries * MAX_PODS)


async def start_up(node):
    used, log = node.agent.seconds(), node.directory / "bare.log"
    async with python(["-c", LIBRARIES_ALONE], log, {}) as bare:
        await until(log.read_bytes, "Python")
        print(f"Python with aiohttp, gRPC and pydantic alone: {bare.seconds():.2f} s, {sum(bare.rss()):.0f} MiB RSS")
        print(f"Start, until registered: {used:.2f} s of a core, {used / bare.seconds():.1f} times that")


async def idle(node, seconds):
    assert "npu_chip_info_temperature" in await node.ask("/metrics")
    before, began = (node.agent.seconds(), node.agent.own_seconds()), time.monotonic()
    for second in range(0, seconds, PROBE_SECONDS):
        await node.ask("/readyz")
        await asyncio.sleep(PROBE_SECONDS)
        if second % SCRAPE_SECONDS == 0:
            await node.ask("/metrics")
    every, own = (node.agent.seconds() - before[0], node.agent.own_seconds() - before[1])
    elapsed = time.monotonic() - began
    print(f"Idle for {seconds} s: {every / elapsed:.2%} of a core (target 1%), {own / elapsed:.2%} without the driver")
    print(f"  {node.agent.memory(node.agent.pss())}")


async def allocate(node):
    request = pb.AllocateRequest(containers=[pb.DeviceIds(ids=sorted(node.kubelet.healthy))])
    async with sockets.channel(node.directory / "device-plugins" / sockets.OURS) as channel:
        plugin = rpc.DevicePluginStub(channel)
        calls = {"An empty call": (plugin.GetDevicePluginOptions, pb.Empty()), "Allocate": (plugin.Allocate, request)}
        times = collections.defaultdict(list)
        await channel.channel_ready()
        before = node.agent.seconds()
        for _ in range(CALLS):
            for name, (method, message) in calls.items():
                began = time.perf_counter()
                answer = await method(message)
                times[name].append(1000 * (time.perf_counter() - began))
    empty, ours = (
        f"median {statistics.median(found):.1f} ms, 99th percentile {statistics.quantiles(found, n=100)[-1]:.1f} ms"
        for found in times.values()
    )
    print(f"An empty gRPC call: {empty}")
    mounts = len(answer.containers[0].mounts)
    print(f"Allocate of 8 NPUs and {mounts} mounts: {ours} (target 10), the first {times['Allocate'][0]:.1f} ms")
    print(f"  both calls cost the agent {1000 * (node.agent.seconds() - before) / CALLS:.1f} ms of a core")


async def store_table(client, data, uid):
    """With every pod allocated and the last one ours, but not yet Ready."""
    chunks = {f"{TABLE}-{number}": chunk for number, chunk in enumerate(pack.pack(data))}
    for name, chunk in chunks.items():
        await client.create(kinds.CHUNK, ours("RankTableChunk", name, {"data": base64.b64encode(chunk).decode()}))
    uids = [*(str(uuid.uuid4()) for _ in range(MAX_PODS - 1)), uid]
    status = {
        "phase": "Waiting",
        "pods": [{"uid": uid, "node": f"node-{rank:04}", "npus": "0,1,2,3,4,5,6,7"} for rank, uid in enumerate(uids)],
        "digest": "sha256:" + hashlib.sha256(data).hexdigest(),
        "size": len(data),
        "chunks": list(chunks),
    }
    plan = {"summary": "", "priority": 0, "submitted": "", "npusPerPod": 8}
    status["plan"] = plan | {"nodes": [allocation["node"] for allocation in status["pods"]]}
    spec = {"workload": {"kind": "Job", "name": "train"}, "pods": MAX_PODS}
    table = await client.create(kinds.RANK_TABLE, ours("RankTable", TABLE, spec))
    print(f"A table of {8 * MAX_PODS:,} ranks: {len(data) / 1e6:.0f} MB in {len(chunks)} chunks")
    return await client.update(kinds.RANK_TABLE, table | {"status": status}, "status")


def ours(kind, name, spec):
    metadata = {"namespace": "default", "name": name}
    return {"apiVersion": keys.API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}


async def deliver(node, client, data):
    container = {"name": "train", "image": "none", "resources": {"limits": {keys.RESOURCE: 8}}}
    marks = {"labels": {keys.MANAGED: "true"}, "annotations": {keys.TABLE: TABLE}}
    pod = {"metadata": {"namespace": "default", "name": "train", **marks}}
    pod = await client.create(kinds.POD, pod | {"spec": {"nodeName": NODE, "containers": [container]}})
    table = await store_table(client, data, pod["metadata"]["uid"])
    text = json.dumps(table, separators=(",", ":"))
    loads = min(timeit.repeat(lambda: json.loads(text), timer=time.process_time, number=1))

    async def change(**status):
        nonlocal table
        table = await client.update(kinds.RANK_TABLE, table | {"status": table["status"] | status}, "status")

    grant = (await node.kubelet.admit(pod))["train"]
    hold = asyncio.create_task(node.kubelet.pre_start(grant))
    await asyncio.sleep(2)  # The pod's own costs are not those of a change.
    before = node.agent.seconds()
    for number in range(CHANGES):
        await change(replans=number + 1)
    each = (node.agent.seconds() - before) / CHANGES
    print(f"A change of its {len(text):,}-byte RankTable: {each * 1000:.0f} ms; json.loads takes {loads * 1000:.0f} ms")

    await change(phase="Ready", generation=1)
    before, began, pss = node.agent.seconds(), time.monotonic(), node.agent.pss()
    while not (await asyncio.wait([hold], timeout=0.02))[0]:
        pss = max(pss, node.agent.pss())
    await hold
    print(f"Delivery: {time.monotonic() - began:.1f} s, {node.agent.seconds() - before:.2f} s of a core")
    print(f"  at its peak: {node.agent.memory(pss, 'VmHWM')}")
    directory = next(mount.host_path for mount in grant.edits.mounts if mount.container_path == keys.TABLE_DIRECTORY)
    assert node.fake.host.path(f"{directory}/{keys.TABLE_FILE_NAME}").read_bytes() == data


async def install(plane, client, *helm_flags):
    """Of the chart, the CRDs and the agent's rights. Returns the agent's settings."""
    rendered = await plane.run("helm", "template", "a5-operator", cluster.CHART.resolve(), *helm_flags)
    found = {(body["kind"], body["metadata"]["name"]): body for body in yaml.safe_load_all(rendered) if body}
    for (kind, _), body in found.items():
        if kind == "ClusterRoleBinding" and body["roleRef"]["name"] == AGENT:
            body["subjects"] = [{"kind": "User", "name": AGENT}]
        if kind in ("CustomResourceDefinition", "ClusterRole", "ClusterRoleBinding"):
            await client.create(Kind(body["apiVersion"], f"{kind.lower()}s"), body)
    account = {"metadata": {"namespace": "default", "name": "default"}}
    await waiting.until(lambda: client.create(Kind("v1", "serviceaccounts"), account), "the default namespace")
    await waiting.until(lambda: client.request("GET", kinds.NPU_NODE.path()), "the CRDs")
    await client.create(kinds.NODE, snapshot.bare_node(NODE))
    return yaml.safe_load(found["ConfigMap", AGENT]["data"]["agent.yaml"])


def report_requests(log):
    """Since the last report. A watch is logged when it ends."""
    counts = collections.Counter(
        f"{event['verb']} {event['objectRef']['resource']}" for event in map(json.loads, log.readlines())
    )
    print(f"  requests: {dict(counts) or 'none'}", flush=True)


async def set_up(cleanup, *helm_flags):
    """Returns a client of a new API server, a node whose agent has not started, and the audit log."""
    directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="a5-", dir="/tmp")))
    plane = ControlPlane(directory, await programs.ensure(print), cleanup)
    client = await cleanup.enter_async_context(Client(await login.find(plane.kubeconfig)))
    await plane.start_api(client)
    config, kubeconfig = await install(plane, client, *helm_flags), directory / "agent.kubeconfig"
    identity = plane.authority.issue(AGENT, f"system:serviceaccounts:{cluster.NAMESPACE}")
    user = {"client-certificate": str(identity.certificate), "client-key": str(identity.key)}
    plane.write_kubeconfig(kubeconfig, user)
    audit = cleanup.enter_context(plane.audit_log.open())
    return client, Node(directory, config, kubeconfig), audit


async def main(idle_seconds):
    data = largest_table()
    async with contextlib.AsyncExitStack() as cleanup:
        client, node, audit = await set_up(cleanup)
        await cleanup.enter_async_context(node.running())
        await start_up(node)
        report_requests(audit)
        await idle(node, idle_seconds)
        report_requests(audit)
        await allocate(node)
        await deliver(node, client, data)
        report_requests(audit)
        stored = {kind.plural: await client.text(kind.path(name=NODE)) for kind in (kinds.NODE, kinds.NPU_NODE)}
        stored["pods"] = await client.text(kinds.POD.path("default", "train"))
        print(f"  bytes of an object: { {plural: len(text) for plural, text in stored.items()} }")


if __name__ == "__main__":
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 60))
