"""A stand-in for one node's kubelet."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from ipaddress import IPv4Address
from pathlib import Path

from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2
from a5_operator.agent.kubelet.protocol import podresources_pb2 as resources_pb
from a5_operator.api.meta import Json
from a5_operator.drivers import simulated
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import kinds
from a5_operator.kube.client import ignoring
from a5_operator.sandbox import launch
from a5_operator.sandbox.device_manager import DeviceError, DeviceManager, Endpoint
from a5_operator.sandbox.dra_manager import DRAManager
from a5_operator.sandbox.plugin_watcher import PluginWatcher
from a5_operator.sandbox.pod_worker import PodWorker, Runtime

_log = logging.getLogger(__name__)
_STATUS_SECONDS = 10


class _DeviceManagerWithClaims(DeviceManager):
    """PodResources has one answer for both interfaces."""

    def __init__(self, root: Path, on_devices: Callable[[], Awaitable[None]], claims: DRAManager) -> None:
        super().__init__(root, on_devices)
        self._claims = claims

    async def List(self, request: resources_pb.ListRequest, context: object) -> resources_pb.ListResponse:
        response = await super().List(request, context)
        for pod in response.pods:
            self._claims.describe(pod)
        return response


class Kubelet:
    def __init__(self, name: str, host: Path, runtime: Runtime, pod_ips: Iterator[IPv4Address]) -> None:
        self.name = name
        self.address = str(next(pod_ips))
        self.host = host
        """The directory that serves as the node's root directory."""
        self.workers: dict[str, PodWorker] = {}
        self.plugins = PluginWatcher(name, host, runtime.client)
        self.claims = DRAManager(self.plugins, runtime.client)
        self.devices = _DeviceManagerWithClaims(host / "var/lib/kubelet", self._advertise, self.claims)
        self.forget_seconds = 300.0
        """How long the Node keeps the capacity of a device plugin that has gone."""
        self.forced_grace_seconds = 0
        """How much of its own grace period a pod gets after a forced deletion.

        A real kubelet gives it 2 s, or all of it if the pod was already stopping.
        """
        self._runtime = runtime
        self._pod_ips = pod_ips
        self._tasks: set[asyncio.Task[None]] = set()
        self._admitting = asyncio.Lock()
        self._advertising = asyncio.Lock()
        self._backlog: list[PodWorker] | None = None
        self._missed_changes: list[tuple[Json | None, Json | None]] | None = None

    def simulate(self, hardware: SimulatedNode) -> None:
        """Sets what the node's simulated driver reports from now on."""
        path = launch.below(self.host, simulated.PATH)
        path.parent.mkdir(parents=True, exist_ok=True)
        # The agents of release 0.1 refuse a field that they do not know.
        path.with_suffix(".new").write_text(
            hardware.model_dump_json(exclude={"has_share_mode": True} if hardware.has_share_mode else None)
        )
        path.with_suffix(".new").replace(path)

    def on_pod_change(self, old: Json | None, new: Json | None) -> None:
        if self._missed_changes is not None:
            return self._missed_changes.append((old, new))
        uid = None if new is None else new["metadata"]["uid"]
        if old is not None and old["metadata"]["uid"] != uid and old["metadata"]["uid"] in self.workers:
            self.workers.pop(old["metadata"]["uid"]).update(None)
        if new is None or uid is None:
            return None
        if uid not in self.workers:
            ip = self.address if new["spec"].get("hostNetwork") else str(next(self._pod_ips))
            self.workers[uid] = PodWorker(new, ip, self.address, self._runtime, self.host, self.devices, self.claims)
            self.workers[uid].forced_grace_seconds = self.forced_grace_seconds
            if self._backlog is None:
                self._start(self.workers[uid])
            else:
                self._backlog.append(self.workers[uid])
        self.workers[uid].update(new)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[list[PodWorker]]:
        """Collects new pods in the yielded list, and admits them on exit, in the order that the list then has."""
        backlog = self._backlog = []
        try:
            yield backlog
        finally:
            self._backlog = None
            for worker in backlog:
                self._start(worker)

    @contextlib.contextmanager
    def cut_off(self) -> Iterator[None]:
        """Delays changes to this node's pods until exit, as a network partition would. Their containers run on."""
        missed_changes = self._missed_changes = []
        try:
            yield
        finally:
            self._missed_changes = None
            for change in missed_changes:
                self.on_pod_change(*change)

    async def start(self) -> None:
        self._spawn(self._keep_withdrawn_resources())
        await self._start_managers()

    async def restart(self) -> None:
        """As with a real restart, a pod fails unless all its containers that have NPUs are running."""
        await self.devices.stop()
        await self.plugins.stop()
        self.claims.restart()
        for worker in self.workers.values():
            worker.admit_again()
        await self._start_managers()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.plugins.stop()
        await self.devices.stop()

    async def _start_managers(self) -> None:
        self.plugins.start()
        await self.devices.start()

    def _start(self, worker: PodWorker) -> None:
        self._spawn(self._run(worker))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, worker: PodWorker) -> None:
        try:
            async with self._admitting:
                await worker.admit()
            await worker.run()
        except Exception:
            _log.exception("The kubelet of %s lost pod %s", self.name, worker.pod["metadata"]["name"])

    async def _keep_withdrawn_resources(self) -> None:
        """Kubelet goes on reporting a resource whose plugin has gone, whoever removes it from the Node.

        In the end it sets the capacity to 0 too, and leaves the name on the Node.
        """
        gone_since: dict[str, float] = {}
        while True:
            await asyncio.sleep(_STATUS_SECONDS)
            for resource, endpoint in self.devices.endpoints.items():
                if not endpoint.registrations or endpoint.healthy or await _answers(endpoint):
                    gone_since.pop(resource, None)
                    continue
                if (
                    is_over := time.monotonic() - gone_since.setdefault(resource, time.monotonic())
                    >= self.forget_seconds
                ):
                    endpoint.health = {}
                await self._advertise()
                if is_over and not endpoint.health:
                    endpoint.registrations = 0

    async def _advertise(self) -> None:
        # Both plugins may send a list at once, and the older counts must not reach the Node last.
        async with self._advertising:
            status = self.devices.node_status()
            with ignoring(404):
                await self._runtime.client.patch(kinds.NODE.path(None, self.name, "status"), {"status": status})


async def _answers(endpoint: Endpoint) -> bool:
    with contextlib.suppress(DeviceError):
        await endpoint.call("GetDevicePluginOptions", deviceplugin_pb2.Empty(), _STATUS_SECONDS)
        return True
    return False
