"""The webhook that warns of mistakes in a workload. It admits everything."""

import asyncio
import logging
import time

from async_lru import alru_cache

from a5_operator.api.meta import Json
from a5_operator.controller.claim_templates import ClaimTemplates
from a5_operator.kube import evidence
from a5_operator.kube.client import ApiError, Client
from a5_operator.workloads import mindcluster, mistakes, outline
from a5_operator.workloads.claims import Known
from a5_operator.workloads.mistakes import Evidence
from a5_operator.workloads.schedulers import Presence
from a5_operator.workloads.trainjob import RuntimeRef

PATH = "advise"
"""As in the chart's webhook configuration."""
_READ_SECONDS = 1
"""The API server waits for two. The warnings that need no evidence must still reach it."""
_MAX_SCHEDULERS = 4
_CACHE_SECONDS = 30
_log = logging.getLogger(__name__)


class Advisor:
    def __init__(self, client: Client, templates: ClaimTemplates, adopts: bool, replace_volcano: bool) -> None:
        self._templates = templates
        self._client, self._adopts, self._replace_volcano = client, adopts, replace_volcano
        # A read outlives the request that began it, so on a slow cluster the next request has its answer.
        self._presence = alru_cache(256, ttl=_CACHE_SECONDS)(self._read_presence)
        self._reading = asyncio.Lock()

    async def answer(self, review: Json) -> Json:
        body = review["request"]["object"]
        warnings = mistakes.warnings(body, await self._evidence(body))
        response = {"uid": review["request"]["uid"], "allowed": True, "warnings": warnings}
        return {"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}

    async def _evidence(self, body: Json) -> Evidence:
        schedulers: dict[str, Presence] = {}
        runtimes: dict[RuntimeRef, bool] = {}
        known: Known | None = None
        try:
            async with asyncio.timeout(_READ_SECONDS):
                if self._templates.enabled and body["metadata"].get("namespace") and not outline.is_copy(body):
                    known = await self._templates.read(body)
                if ref := mistakes.runtime_of(body):
                    runtimes = await evidence.runtime(self._client, ref)
                for name in mistakes.schedulers_of([body])[:_MAX_SCHEDULERS]:
                    if not (name == mindcluster.VOLCANO and self._replace_volcano):
                        schedulers[name] = await asyncio.shield(self._presence(name))
        except (ApiError, TimeoutError) as error:
            _log.info("A workload's scheduler, runtime or claim was not checked: %s", str(error) or "the read is slow")
        return Evidence(self._adopts, self._replace_volcano, schedulers, runtimes, self._templates.enabled, known)

    async def _read_presence(self, name: str) -> Presence:
        async with self._reading:
            return await evidence.scheduler(self._client, name, int(time.time()))
