"""Serves the plugin's socket, and registers with kubelet again each time kubelet restarts."""

import asyncio
import logging
from pathlib import Path
from typing import Protocol

import grpc

from a5_operator.agent.deviceplugin import plugin, sockets
from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2 as pb
from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2_grpc as rpc
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.api import keys, meta, npunode
from a5_operator.api.meta import Condition
from a5_operator.api.reasons import Reason
from a5_operator.kube.notifier import Notifier

_log = logging.getLogger(__name__)
_CHECK_SECONDS = 0.5
_REGISTER_SECONDS = 5
STARTING = meta.condition(npunode.READY, False, Reason.NOT_REGISTERED, "The agent is starting.")


class Servicer(Protocol):
    """The plugin of whole NPUs, or that of shares."""

    inventory: Inventory


class Registration:
    def __init__(
        self,
        directory: Path,
        servicer: Servicer,
        changed: Notifier,
        resource: str = keys.RESOURCE,
        socket: str = sockets.OURS,
    ) -> None:
        self._resource = resource
        self._socket = socket
        self.failure: Condition | None = STARTING
        self._directory = directory
        self._servicer = servicer
        self._changed = changed
        self._server: grpc.aio.Server | None = None
        self._registered_with: object = None

    async def run(self) -> None:
        try:
            async for _ in self._changed.changes(_CHECK_SECONDS):
                if self._servicer.inventory.facts is None:
                    continue
                failure = await self._check()
                if failure != self.failure:
                    self.failure = failure
                    _log.info("%s", failure.message if failure else "Registered with kubelet.")
                    self._changed.notify()
        finally:
            await self._stop()

    async def _check(self) -> Condition | None:
        if await _is_live(self._directory / sockets.MINDCLUSTER):
            await self._stop()
            return _not_ready(
                Reason.OTHER_PLUGIN,
                f"MindCluster's device plugin serves {keys.RESOURCE} here, and two would hand out the same NPUs. "
                "Remove it from this node, or leave the node out with the chart value agent.nodeSelector.",
            )
        # A restarting kubelet deletes every socket in the directory, and then makes its own again.
        if self._server is not None and self._registered_with == self._socket_versions():
            return None
        await self._stop()
        if not (self._directory / sockets.KUBELET).exists():
            message = f"There is no device-plugins/{sockets.KUBELET}. If kubelet is up, set agent.kubeletRoot."
            return _not_ready(Reason.NOT_REGISTERED, message)
        try:
            await self._serve_and_register()
        except (grpc.aio.AioRpcError, RuntimeError, OSError) as error:
            cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
            return _not_ready(Reason.NOT_REGISTERED, f"Registering with kubelet failed: {cause}")
        return None

    async def _serve_and_register(self) -> None:
        socket = self._directory / self._socket
        socket.unlink(missing_ok=True)
        self._server = grpc.aio.server()
        rpc.add_DevicePluginServicer_to_server(self._servicer, self._server)
        self._server.add_insecure_port(f"unix:{socket}")
        await self._server.start()
        versions = self._socket_versions()
        request = pb.RegisterRequest(
            version="v1beta1", endpoint=socket.name, resource_name=self._resource, options=plugin.OPTIONS
        )
        async with sockets.channel(self._directory / sockets.KUBELET) as channel:
            await rpc.RegistrationStub(channel).Register(request, timeout=_REGISTER_SECONDS)
        self._registered_with = versions

    def _socket_versions(self) -> object:
        try:
            stats = [(self._directory / name).stat() for name in (sockets.KUBELET, self._socket)]
        except FileNotFoundError:
            return object()
        return [(stat.st_ino, stat.st_mtime_ns) for stat in stats]

    async def _stop(self) -> None:
        server, self._server, self._registered_with = self._server, None, None
        if server is not None:
            await server.stop(grace=None)


def _not_ready(reason: Reason, message: str) -> Condition:
    return meta.condition(npunode.READY, False, reason, message)


async def _is_live(socket: Path) -> bool:
    if not socket.exists():
        return False
    try:
        _, writer = await asyncio.open_unix_connection(socket)
    except OSError:
        return False
    writer.close()
    return True
