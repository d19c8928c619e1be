"""Serves the plugin's socket, and registers with kubelet again each time kubelet restarts."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from a5_operator.agent.deviceplugin import plugin
from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2 as pb
from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2_grpc as rpc
from a5_operator.agent.kubelet import sockets
from a5_operator.api import keys
from a5_operator.kube.notifier import Notifier

_log = logging.getLogger(__name__)
_CHECK_SECONDS = 0.5
_REGISTER_SECONDS = 5


class Registration(sockets.PluginSocket):
    def __init__(
        self,
        directory: Path,
        servicer: plugin.Servicer[Any],
        changed: Notifier,
        resource: str = keys.RESOURCE,
        socket: str = sockets.OURS,
    ) -> None:
        super().__init__(directory / socket, changed)
        self.is_wanted: Callable[[], bool] = lambda: True
        """It returns False on a node that uses DRA."""
        self._resource = resource
        self._kubelet = directory / sockets.KUBELET
        self._servicer = servicer
        self._registered_with: object = None

    async def run(self) -> None:
        try:
            async for _ in self._changed.changes(_CHECK_SECONDS):
                if self._servicer.inventory.facts is not None:
                    await self._check()
        finally:
            await self._stop()

    async def _check(self) -> None:
        if await self._yields_to(sockets.MINDCLUSTER, "device plugin", keys.RESOURCE):
            return
        if not self.is_wanted():
            await self._stop()
            self._report(None)
            return
        # A restarting kubelet deletes every socket in the directory, and then makes its own again.
        if self._server is not None and self._registered_with == self._socket_versions():
            return
        await self._stop()
        if not self._kubelet.exists():
            self._fail(f"There is no device-plugins/{sockets.KUBELET}. If kubelet is up, set agent.kubeletRoot.")
            return
        try:
            await self._serve_and_register()
        except (grpc.aio.AioRpcError, RuntimeError, OSError) as error:
            cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
            self._fail(f"Registering with kubelet failed: {cause}")

    async def _serve_and_register(self) -> None:
        self._registered_with = None
        await self._serve(functools.partial(rpc.add_DevicePluginServicer_to_server, self._servicer))
        versions = self._socket_versions()
        request = pb.RegisterRequest(
            version="v1beta1", endpoint=self._path.name, resource_name=self._resource, options=plugin.OPTIONS
        )
        async with sockets.channel(self._kubelet) as channel:
            await rpc.RegistrationStub(channel).Register(request, timeout=_REGISTER_SECONDS)
        self._registered_with = versions
        _log.info("Registered with kubelet for %s.", self._resource)
        self._report(None)

    def _socket_versions(self) -> object:
        try:
            stats = [path.stat() for path in (self._kubelet, self._path)]
        except FileNotFoundError:
            return object()
        return [(stat.st_ino, stat.st_mtime_ns) for stat in stats]
