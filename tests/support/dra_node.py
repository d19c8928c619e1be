"""A whole agent on the stand-in driver, between kubelet's real sockets and an API server in memory.

The test plays the scheduler, the operator and kubelet's pod workers.
"""

import asyncio
import base64
import hashlib

import pytest

from a5_operator.agent.dra.protocol import dra_pb2, dra_pb2_grpc
from a5_operator.agent.kubelet import sockets
from a5_operator.agent.main import Agent, Mounts
from a5_operator.api import keys
from a5_operator.api.npunode import NPUNode
from a5_operator.kube import kinds
from a5_operator.ranktable import pack
from a5_operator.sandbox import cdi, waiting
from a5_operator.sandbox.device_manager import DeviceManager
from a5_operator.sandbox.plugin_watcher import PluginWatcher
from tests.controller.harness.apiserver import ApiServer
from tests.controller.harness.client import MemoryClient, Traffic

NAME, NAMESPACE = "node-a", "team"


class Refused(Exception):
    """The error in the agent's answer for a claim."""


async def until(condition, what):
    async def probe():
        return condition()

    return await waiting.until(probe, what, 30)


class DraNode:
    def __init__(self, fake_host, kubelet_directory, config):
        self.host, self.config = fake_host, config
        self.api, self.traffic = ApiServer(), Traffic()
        root = kubelet_directory / "var/lib/kubelet"
        self.mounts = Mounts(
            fake_host.root,
            root / "device-plugins",
            root / "pod-resources",
            fake_host.host.path(config.state_directory),
            root / "plugins_registry",
            fake_host.root / "var/run/cdi",
        )
        for directory in (self.mounts.state, self.mounts.cdi):
            directory.mkdir(parents=True)
        self.devices = DeviceManager(root, self._advertise)
        self.plugins = PluginWatcher(NAME, kubelet_directory, MemoryClient(self.api))
        self.agent = self._task = None

    async def start(self, interface="dra", runtime=cdi.RUNTIME):
        metadata = {"name": NAME, "labels": {keys.INTERFACE: interface}}
        self.api.create(
            kinds.NODE, {"metadata": metadata, "status": {"nodeInfo": {"containerRuntimeVersion": runtime}}}
        )
        await self.devices.start()
        self.plugins.start()
        self.start_agent()

    def start_agent(self):
        self.agent = Agent(NAME, self.config, self.mounts, MemoryClient(self.api, self.traffic))
        if self.config.dra:
            self.agent._dra.switch.binding_seconds = 0.05
        self._task = asyncio.create_task(self.agent.run(""))

    async def stop_agent(self):
        self._task.cancel()
        await asyncio.wait([self._task])
        assert self._task.cancelled(), self._task.exception()

    async def stop(self):
        await self.stop_agent()
        await self.plugins.stop()
        await self.devices.stop()

    @property
    def preparer(self):
        return self.agent._dra.preparer

    @property
    def body(self):
        return self.api.get(kinds.NODE, NAME)

    @property
    def status(self):
        return NPUNode.model_validate(self.api.get(kinds.NPU_NODE, NAME) or {"metadata": {"name": NAME}}).status

    @property
    def slices(self):
        return self.api.items(kinds.RESOURCE_SLICE)

    @property
    def offered(self):
        """The names of the devices that the device plugin offers, and of those in slices."""
        in_slices = {device["name"] for each in self.slices for device in each["spec"].get("devices", ())}
        return self.devices.healthy, in_slices

    def label(self, interface):
        self.api.change(self.body, {"metadata": {"labels": {keys.INTERFACE: interface}}})

    def advertise(self, capacity, allocatable):
        status = {"capacity": {keys.RESOURCE: str(capacity)}, "allocatable": {keys.RESOURCE: str(allocatable)}}
        self.api.change(self.body, {"status": status}, "status")

    async def _advertise(self):
        self.advertise(len(self.devices.health), len(self.devices.healthy))

    async def until_condition(self, kind, reason, words=""):
        def matches():
            return any((c.type, c.reason) == (kind, reason) and words in c.message for c in self.status.conditions)

        await until(matches, f"{kind} to say {reason} and {words!r}")

    async def until_offered(self, through_plugin, in_slices):
        await until(lambda: tuple(map(len, self.offered)) == (through_plugin, in_slices), "the offer")

    def add_pod(self, name, labelled=False, labels=(), **spec):
        metadata = {"namespace": NAMESPACE, "name": name, "labels": dict(labels)}
        if labelled:
            metadata |= {"labels": {keys.MANAGED: "true"}, "annotations": {keys.TABLE: "job"}}
        spec = {"nodeName": NAME, "containers": [{"name": "train", "image": "none"}]} | spec
        return self.api.create(kinds.POD, {"metadata": metadata, "spec": spec})

    def end(self, pod):
        """Deletes a pod as kubelet does, after it has written the last status."""
        self.devices.release(pod["metadata"]["uid"])
        self.api.delete(self.api.change(pod, {"status": {"phase": "Succeeded"}}, "status"), gracePeriodSeconds=0)

    def add_claim(self, name, npus, admin_access=False, **pod_options):
        """Returns an allocated claim, and the bound pod of the same name for which it is reserved."""
        pod = self.add_pod(name, resourceClaims=[{"name": "npus", "resourceClaimName": name}], **pod_options)
        claim = self.api.create(kinds.RESOURCE_CLAIM, {"metadata": {"namespace": NAMESPACE, "name": name}, "spec": {}})
        result = {"request": "npus/any", "driver": keys.DRA_DRIVER, "pool": NAME, "adminAccess": admin_access}
        results = [result | {"device": f"npu-{npu}"} for npu in npus]
        results.append({"request": "nic", "driver": "example.com", "pool": NAME, "device": "eth0"})
        reserved = [{"resource": "pods", "name": name, "uid": pod["metadata"]["uid"]}]
        status = {"allocation": {"devices": {"results": results}}, "reservedFor": reserved}
        return self.api.change(claim, {"status": status}, "status"), pod

    def publish(self, pod, npus, data=b"the table", generation=1, phase="Ready"):
        """Writes the RankTable `job` as the operator would."""
        metadata, digest = {"namespace": NAMESPACE, "name": "job"}, hashlib.sha256(data).hexdigest()
        if self.api.get(kinds.CHUNK, digest, NAMESPACE) is None:
            spec = {"data": base64.b64encode(pack.pack(data)[0]).decode()}
            self.api.create(kinds.CHUNK, {"metadata": metadata | {"name": digest}, "spec": spec})
        body = {"metadata": metadata, "spec": {"workload": {"kind": "Job", "name": "job"}, "pods": 1}}
        table = self.api.get(kinds.RANK_TABLE, "job", NAMESPACE) or self.api.create(kinds.RANK_TABLE, body)
        entry = {"uid": pod["metadata"]["uid"], "node": NAME, "npus": ",".join(map(str, npus))}
        status = {"phase": phase, "generation": generation, "pods": [entry], "size": len(data)}
        self.api.change(table, {"status": status | {"digest": f"sha256:{digest}", "chunks": [digest]}}, "status")

    def channel(self):
        return sockets.channel(self.mounts.plugins_registry / sockets.OURS)

    async def call(self, method, claim):
        metadata = claim["metadata"]
        request = dra_pb2.ClaimsRequest(claims=[{key: metadata[key] for key in ("namespace", "name", "uid")}])
        await until(lambda: self.agent._dra.registration.failure is None, "registration")
        async with self.channel() as channel:
            result = (await getattr(dra_pb2_grpc.DRAPluginStub(channel), method)(request)).claims[metadata["uid"]]
        if result.error:
            raise Refused(result.error)
        return result

    async def prepare(self, claim):
        """Returns the claim's CDI names."""
        result = await self.call("NodePrepareResources", claim)
        return [name for device in result.devices for name in device.cdi_device_ids]

    async def until_held(self, claim, words):
        """Asks again, as kubelet does, until a short hold ends with this reason."""
        usual, self.preparer.hold_seconds = self.preparer.hold_seconds, 0.2

        async def probe():
            with pytest.raises(Refused) as refusal:
                await self.prepare(claim)
            return words in str(refusal.value)

        await waiting.until(probe, f"the reason {words!r}", 30)
        self.preparer.hold_seconds = usual

    async def unprepare(self, claim):
        await self.call("NodeUnprepareResources", claim)

    def create_container(self, names):
        """Returns what the runtime would add to a container, or None if it cannot resolve the names."""
        try:
            return cdi.resolve(names, self.host.root)
        except cdi.CDIError:
            return None

    def table_in(self, names):
        """Returns the table and the version that a new container would read."""
        edits = self.create_container(names)
        files = (keys.TABLE_FILE_NAME, keys.VERSION_FILE_NAME)
        return edits and tuple((edits.mounts[keys.TABLE_DIRECTORY] / name).read_bytes() for name in files)
