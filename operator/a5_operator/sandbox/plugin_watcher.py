"""Kubelet's plugin watcher: it registers the DRA drivers whose sockets it finds, and cleans up after those that go."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from a5_operator.agent.dra.protocol import dra_pb2_grpc as dra_rpc
from a5_operator.agent.dra.protocol import pluginregistration_pb2 as pb
from a5_operator.agent.dra.protocol import pluginregistration_pb2_grpc as rpc
from a5_operator.agent.kubelet import sockets
from a5_operator.kube import kinds
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import Client, ignoring
from a5_operator.sandbox import launch

_log = logging.getLogger(__name__)
REGISTRY = "/var/lib/kubelet/plugins_registry"
_POLL_SECONDS = 0.2
_DIAL_SECONDS, _GET_INFO_SECONDS, _NOTIFY_SECONDS, _CALL_SECONDS = 10, 1, 5, 45
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1, 120
_VERSION = "v1.DRAPlugin"


class PluginError(Exception):
    pass


@dataclass(frozen=True)
class _Socket:
    """A socket that is made again under the same name is another one."""

    path: Path
    inode: int
    modified: int


@dataclass
class _Plugin:
    driver: str
    channel: grpc.aio.Channel

    def __post_init__(self) -> None:
        # gRPC may hang if it is asked for a stub after the channel has closed.
        self.stub = dra_rpc.DRAPluginStub(self.channel)

    @property
    def connected(self) -> bool:
        return self.channel.get_state(try_to_connect=True) is grpc.ChannelConnectivity.READY


class PluginWatcher:
    def __init__(self, node: str, host: Path, client: Client) -> None:
        self.registrations = 0
        self.wipe_seconds = 30.0
        """How long a driver may be away before its ResourceSlices are deleted."""
        self._node = node
        self._host = host
        self._client = client
        self._registry = launch.below(host, REGISTRY)
        self._plugins: list[_Plugin] = []
        """In the order of their registration."""
        self._last_seen: dict[str, float] = {}
        """When each driver last registered or was connected."""
        self._task: asyncio.Task[None] | None = None

    def is_registered(self, driver: str) -> bool:
        return any(plugin.driver == driver for plugin in self._plugins)

    def require(self, driver: str) -> None:
        if not self.is_registered(driver):
            raise PluginError(f"DRA driver {driver} is not registered")

    def start(self) -> None:
        self._registry.mkdir(parents=True, exist_ok=True)
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def call(self, driver: str, method: str, request: object) -> Any:
        """Calls the driver's newest plugin, and prefers one that is connected. Raises PluginError."""
        self.require(driver)
        newest_first = (plugin for plugin in reversed(self._plugins) if plugin.driver == driver)
        stub = max(newest_first, key=lambda plugin: plugin.connected).stub
        try:
            return await getattr(stub, method)(request, timeout=_CALL_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise PluginError(f"{method}: rpc error: code = {error.code().name} desc = {error.details()}") from None
        except grpc.aio.UsageError:
            raise PluginError(f"{method}: the connection to the plugin has closed") from None
        except asyncio.CancelledError:
            # gRPC also cancels the calls of a channel that closes, and their pods must outlive that.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise PluginError(f"{method}: the connection to the plugin has closed") from None

    async def _run(self) -> None:
        watched: dict[_Socket, asyncio.Task[None]] = {}
        self._last_seen.clear()
        async with asyncio.TaskGroup() as tasks:
            # As in kubelet, this races with the drivers that register meanwhile.
            tasks.create_task(self._wipe_slices())
            while True:
                present = self._sockets()
                for socket in watched.keys() - present:
                    watched.pop(socket).cancel()
                for socket in present - watched.keys():
                    watched[socket] = tasks.create_task(self._keep_registered(socket.path))
                self._last_seen |= {plugin.driver: time.monotonic() for plugin in self._plugins if plugin.connected}
                for driver, seen in list(self._last_seen.items()):
                    if time.monotonic() - seen > self.wipe_seconds:
                        del self._last_seen[driver]
                        tasks.create_task(self._wipe_slices(f"spec.driver={driver}"))
                await asyncio.sleep(_POLL_SECONDS)

    def _sockets(self) -> set[_Socket]:
        found = set()
        for path in self._registry.glob("[!.]*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_socket():
                    stat = path.stat()
                    found.add(_Socket(path, stat.st_ino, stat.st_mtime_ns))
        return found

    async def _keep_registered(self, socket: Path) -> None:
        """Tries until the plugin is registered, and deregisters it when it is cancelled."""
        backoff = Backoff(_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        while True:
            try:
                async with contextlib.AsyncExitStack() as registration:
                    await self._register(socket, registration)
                    await asyncio.Event().wait()
            except (grpc.aio.AioRpcError, TimeoutError, PluginError) as error:
                _log.info("The kubelet of %s could not register %s: %r", self._node, socket.name, error)
            await backoff.wait()

    async def _register(self, socket: Path, registration: contextlib.AsyncExitStack) -> None:
        async with sockets.channel(socket) as channel:
            await asyncio.wait_for(channel.channel_ready(), _DIAL_SECONDS)
            stub = rpc.RegistrationStub(channel)
            info = await stub.GetInfo(pb.InfoRequest(), timeout=_GET_INFO_SECONDS)
            if not (refusal := _refusal(info)):
                endpoint = launch.below(self._host, info.endpoint) if info.endpoint else socket
                plugin = _Plugin(info.name, await registration.enter_async_context(sockets.channel(endpoint)))
                self._plugins.append(plugin)
                self._last_seen[plugin.driver] = time.monotonic()
                registration.callback(self._plugins.remove, plugin)
            status = pb.RegistrationStatus(plugin_registered=not refusal, error=refusal)
            await stub.NotifyRegistrationStatus(status, timeout=_NOTIFY_SECONDS)
        if refusal:
            raise PluginError(refusal)
        self.registrations += 1

    async def _wipe_slices(self, *selectors: str) -> None:
        fields = ",".join([f"spec.nodeName={self._node}", *selectors])
        with ignoring(404):  # Kubernetes before 1.34 lacks this version of the API.
            await self._client.request("DELETE", kinds.RESOURCE_SLICE.path(), parameters={"fieldSelector": fields})


def _refusal(info: pb.PluginInfo) -> str:
    if info.type != "DRAPlugin":
        return f"no handler registered for plugin type: {info.type}"
    if _VERSION not in info.supported_versions:
        return f"none of the services supported by the plugin are supported by the kubelet ({_VERSION})"
    return ""
