"""Serves the plugin's one socket in plugins_registry, where kubelet finds it by itself, also after a restart."""

import logging
import time
from pathlib import Path

import grpc

from a5_operator.agent.dra.plugin import DraPlugin
from a5_operator.agent.dra.protocol import dra_pb2_grpc, health_pb2_grpc
from a5_operator.agent.dra.protocol import pluginregistration_pb2 as pb
from a5_operator.agent.dra.protocol import pluginregistration_pb2_grpc as rpc
from a5_operator.agent.kubelet import sockets
from a5_operator.api import keys
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.notifier import Notifier

_log = logging.getLogger(__name__)
MINDCLUSTER_SOCKET = f"{keys.DRA_DRIVER}-reg.sock"
_SERVICES = ("v1.DRAPlugin", "v1alpha1.DRAResourceHealth")
_CHECK_SECONDS = 1.0
_MAX_STATUS_SECONDS = 60


class DraRegistration(sockets.PluginSocket):
    def __init__(self, directory: Path, servicer: DraPlugin, changed: Notifier, status_seconds: float = 10) -> None:
        """The socket is made anew if kubelet has not accepted it after about `status_seconds`."""
        super().__init__(directory / sockets.OURS, changed)
        self._servicer = servicer
        self._backoff = Backoff(status_seconds, _MAX_STATUS_SECONDS)
        self._check_seconds = min(_CHECK_SECONDS, status_seconds)
        self._deadline: float | None = None
        """When to stop waiting for kubelet to accept the socket. It is None once kubelet has."""

    async def GetInfo(self, request: pb.InfoRequest, context: object) -> pb.PluginInfo:
        # Kubelet allows this call one second, and never asks again for a socket that has missed it.
        self._deadline = time.monotonic() + self._backoff.step()
        return pb.PluginInfo(type="DRAPlugin", name=keys.DRA_DRIVER, supported_versions=_SERVICES)

    async def NotifyRegistrationStatus(
        self, request: pb.RegistrationStatus, context: object
    ) -> pb.RegistrationStatusResponse:
        if request.plugin_registered:
            self._deadline = None
            self._backoff.reset()
            _log.info("Registered with kubelet as a DRA plugin.")
            self._report(None)
        else:
            self._fail(f"Kubelet refused the DRA plugin, which needs 1.34: {request.error}")
        return pb.RegistrationStatusResponse()

    async def run(self) -> None:
        try:
            async for _ in Notifier().changes(self._check_seconds):
                await self._check()
        finally:
            await self._stop()

    async def _check(self) -> None:
        if await self._yields_to(MINDCLUSTER_SOCKET, "DRA driver", keys.DRA_DRIVER):
            return
        is_overdue = self._deadline is not None and time.monotonic() > self._deadline
        if self._server is not None and self._path.exists() and not is_overdue:
            return
        if self.has_rival or (is_overdue and self.failure in (None, sockets.STARTING)):
            self._fail(f"Kubelet has not answered plugins_registry/{sockets.OURS}. If it is up, set agent.kubeletRoot.")
        await self._stop()
        self._deadline = time.monotonic() + self._backoff.step()
        try:
            await self._serve(self._add_services)
        except (RuntimeError, OSError) as error:
            self._fail(f"The DRA plugin's socket cannot be served: {error}")

    def _add_services(self, server: grpc.aio.Server) -> None:
        rpc.add_RegistrationServicer_to_server(self, server)
        dra_pb2_grpc.add_DRAPluginServicer_to_server(self._servicer, server)
        health_pb2_grpc.add_DRAResourceHealthServicer_to_server(self._servicer, server)
