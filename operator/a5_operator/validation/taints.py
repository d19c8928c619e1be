"""Keeps other pods off the nodes for as long as a validation needs them, with a taint that expires."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from a5_operator.api.meta import Json
from a5_operator.api.validation import ValidationTaint, taint_patch
from a5_operator.fabric.ids import PhysicalId
from a5_operator.health import admin_requests
from a5_operator.kube import kinds, parallel
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import ApiError, Client, ignoring

_ATTEMPTS = 8
_SLACK = 1.25
"""A taint is set for this much longer than asked, so that not every round has to renew it."""
_AGENT_SECONDS = 30
"""Kubelet reports a change in its devices within 10 s."""


class Taints:
    def __init__(self, client: Client, run: str, clock_offset: float) -> None:
        """`clock_offset` is how far the API server's clock, which the agents share, is ahead of this machine's."""
        self._client = client
        self._run = run
        self._offset = clock_offset
        self._until: dict[str, int] = {}

    async def reserve(self, names: Iterable[str], seconds: int) -> set[str]:
        """Makes the nodes ours for at least `seconds` from now. Returns those that are gone or that another run has."""
        now, refused = time.time() + self._offset, set()
        until = int(now + seconds * _SLACK)

        async def taint(name: str) -> None:
            def patch(node: Json) -> Json | None:
                old = ValidationTaint.of(node)
                is_free = old is None or old.run == self._run or old.until <= now
                return taint_patch(node, ValidationTaint(self._run, until)) if is_free else None

            self._until[name] = until  # Noted first, so that a request that is interrupted is undone too.
            if not await self._update(name, patch):
                del self._until[name]
                refused.add(name)

        await parallel.run(map(taint, [name for name in names if self._until.get(name, 0) < now + seconds]))
        return refused

    @property
    def nodes(self) -> list[str]:
        return list(self._until)

    async def quarantine(self, reasons: Mapping[str, Mapping[int, str]]) -> None:
        """`reasons` are by node and NPU. An NPU that is quarantined already keeps its reason."""

        async def annotate(name: str) -> None:
            def patch(node: Json) -> Json:
                wanted: dict[str, str | None] = {}
                for npu, reason in reasons[name].items():
                    wanted |= admin_requests.quarantine([PhysicalId(npu)], reason)
                old = node["metadata"].get("annotations") or {}
                return {"metadata": {"annotations": {key: old.get(key, text) for key, text in wanted.items()}}}

            await self._update(name, patch)

        await parallel.run(map(annotate, reasons))

    async def release(self, names: Iterable[str], with_quarantine: Collection[str]) -> None:
        """On a node with a quarantine the taint only expires. Its agent removes it once kubelet has taken note."""

        async def expire(name: str) -> None:
            await self._replace(name, ValidationTaint(self._run, 0))

        async def await_agent(name: str) -> None:
            backoff = Backoff(0.1, 2)
            while self._is_ours(await self._client.get(kinds.NODE, name) or {}):
                await backoff.wait()

        async def remove(name: str) -> None:
            await self._replace(name, None)
            del self._until[name]

        ours = self._until.keys() & names
        for_agents = ours.intersection(with_quarantine)
        await parallel.run(map(expire, for_agents))
        await parallel.run(map(remove, ours - for_agents))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_AGENT_SECONDS):
                await parallel.run(map(await_agent, for_agents))
        await parallel.run(map(remove, for_agents))

    def _is_ours(self, node: Json) -> bool:
        taint = ValidationTaint.of(node)
        return taint is not None and taint.run == self._run

    async def _replace(self, name: str, taint: ValidationTaint | None) -> None:
        await self._update(name, lambda node: taint_patch(node, taint) if self._is_ours(node) else None)

    async def _update(self, name: str, patch_of: Callable[[Json], Json | None]) -> bool:
        """Returns False if the node is gone, or if there is no patch for it."""
        backoff = Backoff(0.05, 2)
        for _ in range(_ATTEMPTS):
            node = await self._client.get(kinds.NODE, name)
            if node is None or (patch := patch_of(node)) is None:
                return False
            with ignoring(404, 409):
                await self._client.patch(kinds.NODE.path(name=name), patch)
                return True
            await backoff.wait()
        raise ApiError(409, f"Node {name} changes too often to be updated; try again")
