"""Reads the ResourceClaimTemplates that pods and workloads name. With DRA off it makes no request."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable

from async_lru import alru_cache

from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Client, Query
from a5_operator.kube.informer import Informer, Key
from a5_operator.workloads import claims, pod_claims
from a5_operator.workloads.claims import Devices, Known, Source
from a5_operator.workloads.pods import Pod

_BURST_SECONDS = 2
"""The pods that one controller makes within this time share one read of their template."""
_MAX_RECENT_READS = 4096
_MAX_SOURCES = 64
"""Each may cost a request, so further ones in one object count as missing."""


class ClaimTemplates:
    """Every replica has these, because the webhook reads them too. One watch serves the whole cluster."""

    def __init__(self, client: Client, enabled: bool) -> None:
        self.enabled = enabled
        self.on_change: Callable[[Key], None] = lambda _job: None
        """Gets each job whose workload names a template that has now come or gone."""
        self.on_created: list[Callable[[Key], None]] = []
        """Each gets the namespace and name of every new template."""
        self._client = client
        self._informer = Informer(Query(kinds.RESOURCE_CLAIM_TEMPLATE), _parse, self._on_template)
        self._read_once = alru_cache(_MAX_RECENT_READS, ttl=_BURST_SECONDS)(self._read)
        self._last_known: dict[Key, Known] = {}
        self._named_by: dict[Key, set[Source]] = defaultdict(set)

    async def run(self) -> None:
        if self.enabled:
            await self._informer.run(self._client)

    async def read(self, body: Json) -> Known:
        """What a new pod or workload names. The watch alone will not do, since it may be behind that object."""
        if not self.enabled:
            return {}
        metadata = body["metadata"]
        namespace = metadata.get("namespace", "")
        # A new object that has no owner shares its read with no other.
        owner = next((each.get("uid") for each in metadata.get("ownerReferences") or ()), metadata.get("uid"))
        found = {}
        for source in sorted(pod_claims.sources(body))[:_MAX_SOURCES]:
            devices = await (self._read_once if owner else self._read)(namespace, source, owner)
            found[source] = self._watched(namespace, source) if source.kind == claims.TEMPLATE else devices
        return {source: devices for source, devices in found.items() if devices is not None}

    async def resolved(self, body: Json) -> Json:
        return pod_claims.resolved(body, await self.read(body))

    async def for_job(self, job: Key, workload: Json, pods: Iterable[Pod] = ()) -> Json:
        """Resolves a job's workload. A template that is deleted or made again must not disturb pods that exist.

        So what the pods were admitted with counts first, then the template, and then what it last said.
        """
        if not self.enabled or not (sources := pod_claims.sources(workload)):
            return workload
        self._named_by[job] = sources
        namespace, known = job.namespace or "", dict(self._last_known.get(job, {}))
        known |= {each: devices for each in sources if (devices := self._watched(namespace, each)) is not None}
        live = sorted((pod for pod in pods if pod.is_live), key=lambda pod: pod.created)
        known |= pod_claims.admitted_with(pod.claim_record for pod in live)
        if not sources <= known.keys():
            with contextlib.suppress(ApiError):  # A job that runs must still be repaired, and the watch tries again.
                known = {**await self.read(workload), **known}
        self._last_known[job] = {source: known[source] for source in sources & known.keys()}
        return pod_claims.resolved(workload, known)

    def missing(self, job: Key, workload: Json) -> Source | None:
        """Takes what `for_job` has returned."""
        return pod_claims.missing_in(workload, self._last_known[job]) if job in self._last_known else None

    def forget(self, job: Key) -> None:
        self._last_known.pop(job, None)
        self._named_by.pop(job, None)

    def forget_all(self) -> None:
        self.on_change = lambda _job: None
        self._last_known.clear()
        self._named_by.clear()

    def _watched(self, namespace: str, source: Source) -> Devices | None:
        found = self._informer.get(Key(namespace, source.name)) if source.kind == claims.TEMPLATE else None
        return found[1] if found else None

    async def _read(self, namespace: str, source: Source, _owner: str | None) -> Devices | None:
        """For a template, this brings the watch at least as far as the API server."""
        if not claims.is_object_name(source.name):
            return None
        if source.kind == claims.CLAIM:
            body = await self._client.get(kinds.RESOURCE_CLAIM, source.name, namespace)
            return claims.parse_stored_claim(body) if body else None
        if body := await self._client.get(kinds.RESOURCE_CLAIM_TEMPLATE, source.name, namespace):
            self._informer.put(body)
        return self._watched(namespace, source)

    def _on_template(self, old: tuple[Key, Devices] | None, new: tuple[Key, Devices] | None) -> None:
        found = new or old
        assert found is not None
        key = found[0]
        for job, sources in self._named_by.items():
            if job.namespace == key.namespace and Source(claims.TEMPLATE, key.name) in sources:
                self.on_change(job)
        for listener in self.on_created if new else ():
            listener(key)


def _parse(body: Json) -> tuple[Key, Devices]:
    """A later Kubernetes may store a form of request that we cannot read, and a watch's parser must not raise."""
    with contextlib.suppress(UserError):
        return Key.of(body), claims.parse_template(body)
    return Key.of(body), claims.unreadable(body)
