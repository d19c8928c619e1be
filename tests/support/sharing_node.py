"""The whole agent on a host with the stand-in driver, with kubelet's real sockets and the in-memory API server."""

import asyncio
import socket
import time
from pathlib import Path
from types import SimpleNamespace

from a5_operator.agent import holders
from a5_operator.agent.config import Config
from a5_operator.agent.main import Agent, Mounts
from a5_operator.api import keys, meta, npunode
from a5_operator.api.npunode import NPUNodeStatus
from a5_operator.kube import kinds
from a5_operator.sandbox import waiting
from a5_operator.sandbox.device_manager import DeviceError, DeviceManager
from tests.controller.harness.apiserver import ApiServer
from tests.controller.harness.client import MemoryClient
from tests.support import boards, prometheus
from tests.support.fake_host import Machine

NAME = "node-a"
LIBRARY = "/srv/vcann/libvruntime.so"


def cards(**changes):
    return Machine(0x6C, boards.FOR_350, None, **changes)


async def eventually(condition, what="the agent"):
    async def probe():
        return condition()

    return await waiting.until(probe, what, 30)


def skip_time(monkeypatch, seconds):
    """Sets the clock forward by which the agent counts the grace periods of deleted pods."""
    later = holders.time.time() + seconds
    monkeypatch.setattr(holders, "time", SimpleNamespace(**vars(time) | {"time": lambda: later}))


class SharingNode:
    def __init__(self, node, kubelet_root):
        async def nothing():
            pass

        self.node, self.api = node, ApiServer()
        self.kubelet = DeviceManager(kubelet_root, nothing)
        self.whole, self.shares = (self.kubelet.endpoints[name] for name in (keys.RESOURCE, keys.SHARED_RESOURCE))
        self.state = node.host.path(Config().state_directory)
        self.state.mkdir(parents=True)
        self._mounts = Mounts(node.root, kubelet_root / "device-plugins", kubelet_root / "pod-resources", self.state)
        self._task = None
        self.api.create(kinds.NODE, {"metadata": {"name": NAME}})
        node.install_driver().plug(cards()).write(LIBRARY, "a library")

    async def start(self, sharing, **settings):
        """Starts the agent, after it has stopped any earlier one. With None, sharing is turned off."""
        await self.stop()
        with socket.create_server(("127.0.0.1", 0)) as bound:
            self._port = bound.getsockname()[1]
        config = Config(sharing=sharing, poll_seconds=0.3, metrics_port=self._port, **settings)
        earlier = self.whole.registrations
        self._task = asyncio.create_task(Agent(NAME, config, self._mounts, MemoryClient(self.api)).run("127.0.0.1"))
        await eventually(lambda: self._task.done() or (self.whole.registrations > earlier and self.whole.healthy))
        assert not self._task.done(), self._task.exception()

    async def stop(self):
        task, self._task = self._task, None
        if task is not None:
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled(), task.exception()
            await eventually(lambda: not (self.whole.healthy or self.shares.healthy), "kubelet to notice")

    def choose(self, npus):
        self.api.patch(kinds.NODE, NAME, None, {"metadata": {"annotations": {keys.SHARED_NPUS: npus}}})

    @property
    def status(self):
        return NPUNodeStatus.model_validate((self.api.get(kinds.NPU_NODE, NAME) or {}).get("status", {}))

    async def condition(self, reason, text=""):
        """Waits until SharingReady has this reason and text."""

        def found():
            ready = meta.find(self.status.conditions, npunode.SHARING_READY)
            return ready if ready and ready.reason == reason and text in ready.message else None

        return await eventually(found, f"{reason} with {text!r}")

    async def offers(self, shares, whole):
        await eventually(lambda: (len(self.shares.healthy), len(self.whole.healthy)) == (shares, whole), "the offer")

    @property
    def in_share_mode(self):
        return {int(path.name.rpartition("-")[2]) for path in self.node.root.glob("stand-in.txt.shared-*")}

    def clear_share_mode(self):
        for npu in self.in_share_mode:
            self.node.beside(f"shared-{npu}").unlink()

    async def admit(self, name, resource=keys.SHARED_RESOURCE, count=1, labels=None, init=False):
        """Binds a pod to the node, and returns what kubelet got for its container."""
        main = {"name": "main", "image": "none", "resources": {"limits": {resource: str(count)}}}
        spec = {"initContainers": [main], "containers": [{"name": "rest"}]} if init else {"containers": [main]}
        metadata = {"namespace": "n", "name": name, "labels": labels or {}}
        pod = self.api.create(kinds.POD, {"metadata": metadata, "spec": spec | {"nodeName": NAME}})
        try:
            grant = (await self.kubelet.admit(pod))["main"]
        except DeviceError:
            self.end(name)
            raise
        self.api.change(pod, {"status": {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"}}, "status")
        return grant

    def uid(self, name):
        return self.api.get(kinds.POD, name, "n")["metadata"]["uid"]

    def end(self, name):
        self.api.change(self.api.get(kinds.POD, name, "n"), {"status": {"phase": "Succeeded"}}, "status")
        self.force_delete(name)

    def force_delete(self, name):
        self.kubelet.release(self.uid(name))
        self.api.delete(self.api.get(kinds.POD, name, "n"), gracePeriodSeconds=0)

    def mounts(self, grant) -> dict[str, Path]:
        return {mount.container_path: self.node.host.path(mount.host_path) for mount in grant.edits.mounts}

    async def scrape(self):
        return await prometheus.scrape("127.0.0.1", self._port)
