"""Finds out whether a gang could start if it had its quota. The gang may have no pod, so this reads its templates."""

import asyncio
import contextlib
import time

from a5_operator.controller.cache import Cache
from a5_operator.controller.volumes import Volumes
from a5_operator.kube.client import ApiError
from a5_operator.lifecycle import quota_requests
from a5_operator.placement import nodeinfo
from a5_operator.placement.capacity import IdleCluster
from a5_operator.placement.nodeinfo import Hardware, Node
from a5_operator.placement.nodes import NO_HARDWARE
from a5_operator.placement.request import Refusal, Request
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads import volumes
from a5_operator.workloads.gang import Gang

RECHECK_SECONDS = 10
"""A gang without pods hears of no new node or claim, so it looks again this often. That costs no request."""
_TOO_LARGE = "It would not fit even on the idle cluster. Change the job, or it waits until the cluster grows."
_MAX_ANSWERS = 1024


class Obstacles:
    def __init__(self, cache: Cache, claims: Volumes, spares: int) -> None:
        self._cache = cache
        self._claims = claims
        self._spares = spares
        self._planning = asyncio.Lock()
        self._read_at = float("-inf")
        self._nodes: list[tuple[Node, Hardware]] = []
        self._snapshot: Snapshot | None = None
        self._too_large: dict[Request, bool] = {}

    async def of(self, gang: Gang) -> str | None:
        names = [name for role in gang.roles for name in volumes.named_in(role.template["spec"])]
        # The gang's own run reports claims that cannot be listed.
        with contextlib.suppress(ApiError):
            if problem := await self._claims.problem_of_claims(gang.namespace, names):
                return problem
        request = quota_requests.nodes_needed(gang)
        return _TOO_LARGE if request and await self._is_too_large(request) else None

    async def _is_too_large(self, request: Request) -> bool:
        async with self._planning:
            if time.monotonic() - self._read_at >= RECHECK_SECONDS / 2:
                self._read_nodes()
            if request not in self._too_large:
                self._too_large[request] = await asyncio.to_thread(self._plan, request)
            return self._too_large[request]

    def _read_nodes(self) -> None:
        """Pods play no part, so the answers last until a node changes."""
        names = {key.name for key in self._cache.nodes}
        npu_nodes = self._cache.npu_nodes_named(names)
        nodes = [
            (node, npu_nodes[name].hardware if name in npu_nodes else NO_HARDWARE)
            for name, node in sorted(self._cache.nodes_named(names).items())
        ]
        if nodes != self._nodes or len(self._too_large) > _MAX_ANSWERS:
            self._nodes, self._snapshot, self._too_large = nodes, None, {}
        self._read_at = time.monotonic()

    def _plan(self, request: Request) -> bool:
        if self._snapshot is None:
            self._snapshot = Snapshot([nodeinfo.of(node, hardware) for node, hardware in self._nodes])
        refusal = IdleCluster(self._snapshot, self._spares).explained(Refusal(request, 0, 0, {}))
        return refusal.on_idle_cluster is not None
