"""The Unix sockets of kubelet and its plugins."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import grpc

from a5_operator.api import meta, npunode
from a5_operator.api.meta import Condition
from a5_operator.api.reasons import Reason
from a5_operator.kube.notifier import Notifier

_log = logging.getLogger(__name__)
KUBELET = "kubelet.sock"
"""Kubelet's socket has this name both in device-plugins/ and in pod-resources/."""
OURS = "a5-operator.sock"
SHARES = "a5-operator-shared.sock"
MINDCLUSTER = "npu.sock"
STARTING = meta.condition(npunode.READY, False, Reason.NOT_REGISTERED, "The agent is starting.")


class RegistrationState(Protocol):
    @property
    def failure(self) -> Condition | None:
        """Why kubelet does not have the node's NPUs, as a condition Ready."""


class PluginSocket:
    """Serves one of the agent's plugins to kubelet, and knows why kubelet does not have it."""

    def __init__(self, path: Path, changed: Notifier) -> None:
        self.failure: Condition | None = STARTING
        self._path = path
        self._changed = changed
        self._server: grpc.aio.Server | None = None

    @property
    def has_rival(self) -> bool:
        return self.failure is not None and self.failure.reason == Reason.OTHER_PLUGIN

    async def _serve(self, add_services: Callable[[grpc.aio.Server], None]) -> None:
        """Raises RuntimeError or OSError."""
        self._path.unlink(missing_ok=True)
        server = grpc.aio.server()
        add_services(server)
        server.add_insecure_port(f"unix:{self._path}")
        self._server = server
        await server.start()

    async def _stop(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            await server.stop(grace=None)

    async def _yields_to(self, socket: str, rival: str, name: str) -> bool:
        """Stops serving if MindCluster's plugin answers on this socket of the same directory."""
        if not await is_live(self._path.with_name(socket)):
            return False
        await self._stop()
        self._fail(
            f"MindCluster's {rival} serves {name} here, and two would hand out the same NPUs. "
            "Remove it from this node, or leave the node out with the chart value agent.nodeSelector.",
            Reason.OTHER_PLUGIN,
        )
        return True

    def _fail(self, message: str, reason: Reason = Reason.NOT_REGISTERED) -> None:
        self._report(meta.condition(npunode.READY, False, reason, message))

    def _report(self, failure: Condition | None) -> None:
        if failure != self.failure:
            self.failure = failure
            if failure:
                _log.info("%s", failure.message)
            self._changed.notify()


def channel(socket: Path) -> grpc.aio.Channel:
    # Go's gRPC refuses the default authority, which would be the socket's path. A separate subchannel pool keeps a new
    # channel from inheriting the backoff of one that dialled kubelet while it was down.
    options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.insecure_channel(f"unix:{socket}", options)


async def is_live(socket: Path) -> bool:
    if not socket.exists():
        return False
    try:
        _, writer = await asyncio.open_unix_connection(socket)
    except OSError:
        return False
    writer.close()
    return True
