"""A node's agent, as far as its liveness goes: the real heartbeat, and a status that it keeps as its own."""

import asyncio
import types

from a5_operator.agent.heartbeat import Heartbeat
from a5_operator.api import keys
from a5_operator.kube import informer, kinds
from a5_operator.kube.client import ApiError, named
from a5_operator.kube.informer import Informer, Key
from tests.controller.harness.client import MemoryClient, Traffic


class Agent:
    def __init__(self, cluster, node, heartbeat_seconds=20):
        """An agent of the last release has no `heartbeat_seconds`."""
        self.node, self.traffic = node, Traffic()
        self._cluster, self._seconds = cluster, heartbeat_seconds
        self._conditions = cluster.api.get(kinds.NPU_NODE, node)["status"]["conditions"]
        self._task = None
        self.start()

    def start(self, gets_ready=True):
        """An agent that does not get ready neither registers with kubelet nor writes its NPUNode."""
        self._client = MemoryClient(self._cluster.api, self.traffic)
        self._client.login = types.SimpleNamespace(namespace=keys.OPERATOR)
        self._task = self._cluster.loop.create_task(self._run(gets_ready))
        if gets_ready:
            self._cluster.nodes.without_agent.discard(self.node)
            self._advertise(8)

    def stop(self):
        """As SIGTERM does. Kubelet notices."""
        self._task.cancel()
        self._cluster.nodes.without_agent.add(self.node)
        self._advertise(0)

    def freeze(self):
        self._client.connection.is_open = False
        self._task.cancel()
        self._cluster.nodes.without_agent.add(self.node)

    def _advertise(self, npus):
        status = {"allocatable": {keys.RESOURCE: str(npus)}}
        self._cluster.api.patch(kinds.NODE, self.node, None, {"status": status}, "status")

    async def _run(self, gets_ready):
        nodes = Informer(named(kinds.NODE, self.node), informer.raw)
        npu_nodes = Informer(named(kinds.NPU_NODE, self.node), informer.raw, lambda _old, _new: changed.set())
        changed, has_published = asyncio.Event(), asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for watched in (nodes, npu_nodes):
                tasks.create_task(watched.run(self._client))
            if self._seconds:
                heartbeat = Heartbeat(self.node, self._seconds, self._client, nodes, npu_nodes, has_published)
                tasks.create_task(heartbeat.run())
            await nodes.has_synced.wait()
            while gets_ready and await changed.wait():
                changed.clear()
                await self._publish(npu_nodes[Key(None, self.node)]["status"])
                has_published.set()

    async def _publish(self, stored):
        own = {"conditions": self._conditions, "heartbeatSeconds": self._seconds}
        while any(stored.get(field) != value for field, value in own.items()):
            try:
                return await self._client.patch(kinds.NPU_NODE.path(None, self.node, "status"), {"status": own})
            except ApiError:
                await asyncio.sleep(1)
        return None
