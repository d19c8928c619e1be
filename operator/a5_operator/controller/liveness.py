"""Marks the NPUNodes of agents that are down, as the node lifecycle controller marks the Nodes of kubelets.

The Leases are listed and not watched. A watch that has stalled looks like the death of every agent, while a list that
succeeds is current.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from a5_operator.api import keys, npunode
from a5_operator.api.meta import Condition
from a5_operator.controller.cache import Cache
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import ApiError, Client, Query, ignoring, now
from a5_operator.lifecycle import liveness
from a5_operator.lifecycle.liveness import Silence

_log = logging.getLogger(__name__)
_PAGE = 2000
_REST_FACTOR = 4
"""An agent with a very short period must not keep the operator listing all the time."""


@dataclass
class AgentMonitor:
    client: Client
    cache: Cache
    namespace: str
    check_term: Callable[[], None]
    """Raises ApiError while the operator cannot renew its own Lease. Agents may then be unable to renew theirs."""
    _silences: dict[str, Silence] = field(default_factory=dict)

    async def run(self) -> None:
        waited = 0.0
        while True:
            list_seconds = 0.0
            try:
                began = time.monotonic()
                versions = await self.lease_versions()
                list_seconds = time.monotonic() - began
                self.check_term()
                await parallel.run(self._write(*each) for each in self.marks(versions, waited).items())
            except ApiError as error:
                _log.warning("The agents' heartbeats could not be checked: %s", error)
                if error.is_transient:
                    self._silences = {}  # Each agent gets its whole time again once the API server is back.
            interval = liveness.seconds_between_checks(self.cache.npu_nodes.values())
            waited = max(interval, min(_REST_FACTOR * list_seconds, liveness.DEFAULT_CHECK_SECONDS))
            await asyncio.sleep(waited)

    async def lease_versions(self) -> dict[str, str]:
        # A list from the API server's cache would still succeed, with old versions, while etcd is away.
        query = Query(kinds.LEASE, self.namespace, page=_PAGE, metadata_only=True)
        return {
            item["metadata"]["name"]: item["metadata"]["resourceVersion"]
            async for page in self.client.pages(query)
            for item in page["items"]
        }

    def marks(self, versions: dict[str, str], waited: float) -> dict[str, Condition]:
        """Records this check, and returns the conditions to write, by node."""
        before, self._silences, marks = self._silences, {}, {}
        for key, npu_node in self.cache.npu_nodes.items():
            if (node := self.cache.nodes.get(key)) is None:
                continue
            version = versions.get(keys.AGENT_LEASE_PREFIX + key.name)
            if silence := liveness.observe(before.get(key.name), waited, node, npu_node, version):
                self._silences[key.name] = silence
            if mark := liveness.mark(silence, node, npu_node):
                marks[key.name] = mark
        return marks

    async def _write(self, name: str, mark: Condition) -> None:
        if (stored := await self.client.get(kinds.NPU_NODE, name)) is None:
            return
        conditions = stored.get("status", {}).get("conditions", ())
        others = [condition for condition in conditions if condition["type"] != npunode.READY]
        patch = {
            "metadata": {"resourceVersion": stored["metadata"]["resourceVersion"]},
            "status": {"conditions": [mark.json_object() | {"lastTransitionTime": now()}, *others]},
        }
        with ignoring(404, 409):  # A conflict means that the agent is back.
            await self.client.patch(kinds.NPU_NODE.path(None, name, "status"), patch)
            _log.warning("Node %s takes no new job. %s", name, mark.message)
