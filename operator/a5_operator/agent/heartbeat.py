"""Renews the agent's Lease, by which the operator knows that the agent runs and reaches the API server."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass

from a5_operator.api import keys, meta, npunode
from a5_operator.api.meta import Json
from a5_operator.kube import kinds
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import ApiError, Client, ignoring, micro_time
from a5_operator.kube.informer import Informer, Key

_log = logging.getLogger(__name__)
_LAST_RENEWAL_SECONDS = 1


@dataclass
class Heartbeat:
    node: str
    seconds: int
    client: Client
    nodes: Informer[Json]
    npu_nodes: Informer[Json]
    has_published: asyncio.Event

    async def run(self) -> None:
        # An agent that crashes or hangs while it starts must not vouch for the report of the agent before it.
        await self.has_published.wait()
        try:
            await self._keep_renewing()
        except asyncio.CancelledError:
            # The agent that replaces this one then has the Lease's whole duration to start.
            with contextlib.suppress(ApiError, TimeoutError):
                await asyncio.wait_for(self._renew(), _LAST_RENEWAL_SECONDS)
            raise

    async def _keep_renewing(self) -> None:
        backoff, renewed_at, last_warning = Backoff(self.seconds / 40, self.seconds / 4), time.monotonic(), None
        while True:
            try:
                async with asyncio.timeout(self.seconds / 2):
                    await self._renew()
                    if time.monotonic() - renewed_at > npunode.LEASE_PERIODS * self.seconds:
                        await self._read_mark()
            except (ApiError, TimeoutError) as error:
                if last_warning != (last_warning := str(error) or "timed out"):
                    _log.warning("The Lease was not renewed: %s", last_warning)
                await backoff.wait()
            else:
                backoff.reset()
                renewed_at, last_warning = time.monotonic(), None
                await asyncio.sleep(self.seconds)

    async def _renew(self) -> None:
        if (node := self.nodes.get(Key(None, self.node))) is None:
            return
        body = lease(node, self.client.login.namespace, self.seconds)
        with ignoring(404):
            await self.client.patch(kinds.LEASE.path(self.client.login.namespace, body["metadata"]["name"]), body)
            return
        await self.client.create(kinds.LEASE, body)

    async def _read_mark(self) -> None:
        """The operator may have marked the NPUNode meanwhile, and a watch that was cut off is slow to bring that."""
        for body in await self.client.items(self.npu_nodes.query):
            self.npu_nodes.put(body)


def lease(node: Json, namespace: str, seconds: int) -> Json:
    name = node["metadata"]["name"]
    return {
        "metadata": {
            "namespace": namespace,
            "name": keys.AGENT_LEASE_PREFIX + name,
            "labels": {keys.HEARTBEAT: "true"},
            "ownerReferences": [meta.owner_reference(node | {"apiVersion": "v1", "kind": "Node"})],
            # This clears the field, which would be half of what the operator lists.
            "managedFields": [{}],
        },
        "spec": {
            "holderIdentity": name,
            "leaseDurationSeconds": npunode.LEASE_PERIODS * seconds,
            "renewTime": micro_time(),
        },
    }
