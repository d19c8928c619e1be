"""Picks one writer among the replicas.

A Lease does not fence: its holder may be frozen and wake up later. So a term also has a deadline, which is checked
before each write, and an epoch, with which the next holder spoils the writes that were already on their way.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from a5_operator.api.meta import Json
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Client, micro_time

_log = logging.getLogger(__name__)
_RENEWALS = 5
"""Within the Lease's duration."""
_TRUSTED = 2 / 3
"""Of the duration. The rest is for a request to arrive, and for clocks that run apart."""


def _clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # Unlike the monotonic one, it counts a suspend.


@dataclass
class Term:
    epoch: int
    deadline: float = float("inf")
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def is_valid(self) -> bool:
        return not self.ended.is_set() and _clock() <= self.deadline

    def check(self) -> None:
        if not self.is_valid():
            raise ApiError(0, "this replica may have lost the Lease, and writes nothing until it has renewed it")

    def meet(self, epoch: int) -> None:
        """Raises ApiError if a later leader has left this epoch on an object."""
        if epoch > self.epoch:
            self.ended.set()
            self.check()


class Lease:
    def __init__(self, client: Client, namespace: str, name: str, pod: str, seconds: int) -> None:
        self._client = client
        self.namespace = namespace
        self._name = name
        self._pod = pod
        self._identity = f"{pod}_{secrets.token_hex(4)}"
        self._seconds = seconds
        self._stored: Json | None = None

    async def acquire(self, highest_epoch: Callable[[], Awaitable[int]]) -> Term:
        """The new epoch is above those in use, even if the Lease was deleted or restored from a backup."""
        seen, since = None, _clock()
        while True:
            async with self._attempt():
                self._stored = await self._client.get(kinds.LEASE, self._name, self.namespace)
                spec = (self._stored or {}).get("spec") or {}
                # Timed by our own clock, since the holder's may be set otherwise.
                if spec != seen:
                    seen, since = spec, _clock()
                # Kubelet never runs a pod's container twice at once, so an earlier holder in our pod is dead.
                vacant = (spec.get("holderIdentity") or "").partition("_")[0] in ("", self._pod)
                if vacant or _clock() - since > spec.get("leaseDurationSeconds", self._seconds):
                    term = Term(max(spec.get("leaseTransitions", 0), await highest_epoch()) + 1)
                    await self._write(term, acquireTime=micro_time())
                    return term
            await asyncio.sleep(self._seconds / _RENEWALS / 3)

    async def hold(self, term: Term) -> None:
        """Renews until the Lease is no longer ours. An API server that is away only pauses the term."""
        while True:
            await asyncio.sleep(self._seconds / _RENEWALS)
            async with self._attempt():
                try:
                    await self._write(term)
                except ApiError as error:
                    if error.status not in (404, 409, 422):
                        raise
                    self._stored = await self._client.get(kinds.LEASE, self._name, self.namespace)
                    if not self._is_ours:
                        return term.ended.set()
                    await self._write(term)

    async def release(self) -> None:
        """Spares the next holder the wait."""
        async with self._attempt():
            self._stored = await self._client.get(kinds.LEASE, self._name, self.namespace)
            if self._stored and self._is_ours:
                vacated = self._stored | {"spec": self._stored["spec"] | {"holderIdentity": ""}}
                await self._client.update(kinds.LEASE, vacated)

    @property
    def _is_ours(self) -> bool:
        return self._stored is not None and self._stored["spec"].get("holderIdentity") == self._identity

    async def _write(self, term: Term, **fields: str) -> None:
        began = _clock()
        body = self._stored or {"metadata": {"namespace": self.namespace, "name": self._name}}
        spec = (body.get("spec") or {}) | fields | {"holderIdentity": self._identity, "renewTime": micro_time()}
        body = body | {"spec": spec | {"leaseDurationSeconds": self._seconds, "leaseTransitions": term.epoch}}
        self._stored = await (self._client.update if self._stored else self._client.create)(kinds.LEASE, body)
        term.deadline = began + self._seconds * _TRUSTED

    @contextlib.asynccontextmanager
    async def _attempt(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._seconds * _TRUSTED / 2):
                yield
        except (ApiError, TimeoutError) as error:
            if not (isinstance(error, ApiError) and error.status == 409):
                _log.warning("Lease %s/%s: %s", self.namespace, self._name, str(error) or "timed out")
