"""Reads all that the checks need. It stores nothing in the cluster, and never asks for a Secret."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.doctor import install, workloads
from a5_operator.doctor.facts import CHART_SELECTOR, NAME, NEEDS, Facts, Source, has_dra, is_injected, name_of
from a5_operator.errors import UserError
from a5_operator.kube import evidence, kinds, ping
from a5_operator.kube.client import ApiError, Client, Query, named
from a5_operator.kube.kinds import Kind
from a5_operator.workloads import mistakes

_ADMISSION = "admissionregistration.k8s.io/v1"
_DEPLOYMENT = Kind("apps/v1", "deployments")
_DAEMON_SET = Kind("apps/v1", "daemonsets")
_CERTIFICATE = Kind("cert-manager.io/v1", "certificates")
_DEVICE_CLASS = Kind("resource.k8s.io/v1", "deviceclasses")
_DEFINITION = Kind("apiextensions.k8s.io/v1", "customresourcedefinitions")
_SELF_REVIEW = Kind("authentication.k8s.io/v1", "selfsubjectreviews")


async def gather(client: Client, namespace: str | None, for_bundle: bool = False) -> Facts:
    """Reads the cluster. If the caller may not list something cluster-wide, `namespace` is searched instead."""
    version = await client.request("GET", "/version")
    if not isinstance(version, dict) or "gitVersion" not in version:
        raise UserError(f"{client.login.configuration.host} is no Kubernetes API server; check the kubeconfig")
    now, home = await asyncio.gather(_server_time(client), _find_install(client, namespace))
    reader = _Reader(client, namespace or client.login.namespace)
    queries = _queries(home) | (_bundle_queries(home) if for_bundle else {})
    await asyncio.gather(
        *(reader.read(source, query) for source, query in queries.items()),
        reader.get(Source.NAMESPACE, Kind("v1", "namespaces"), [home]),
        reader.get(Source.DEFINITIONS, _DEFINITION, list(map(name_of, install.wanted_definitions()))),
        reader.ping(home),
        reader.workloads(now),
    )
    if any(map(is_injected, reader.objects.get(Source.MUTATING, ()))):
        await reader.read(Source.CERTIFICATES, Query(_CERTIFICATE, home, CHART_SELECTOR))
    if any(map(has_dra, reader.objects.get(Source.DEPLOYMENTS, ()))):
        await reader.get(Source.DEVICE_CLASSES, _DEVICE_CLASS, [keys.DRA_DRIVER])
        await reader.read(Source.RESOURCE_SLICES, Query(kinds.RESOURCE_SLICE, fields=f"spec.driver={keys.DRA_DRIVER}"))
    return Facts(now, version["gitVersion"], home, reader.objects, reader.gaps)


def _queries(home: str) -> dict[Source, Query]:
    return {
        Source.MUTATING: _ours(kinds.MUTATING_WEBHOOKS),
        Source.VALIDATING: _ours(kinds.VALIDATING_WEBHOOKS),
        Source.POLICIES: _ours(Kind(_ADMISSION, "validatingadmissionpolicies")),
        Source.BINDINGS: _ours(Kind(_ADMISSION, "validatingadmissionpolicybindings")),
        Source.DEPLOYMENTS: Query(_DEPLOYMENT, home, CHART_SELECTOR),
        Source.DAEMON_SETS: Query(_DAEMON_SET, home, CHART_SELECTOR),
        Source.OWN_PODS: Query(kinds.POD, home, CHART_SELECTOR),
        Source.OWN_EVENTS: Query(kinds.EVENT, home, fields="type=Warning"),
        Source.LEASES: named(kinds.LEASE, NAME, home),
        Source.NODES: Query(kinds.NODE, cached=True),
        Source.NPU_NODES: Query(kinds.NPU_NODE, cached=True),
        Source.NETWORK_FAULTS: Query(kinds.NETWORK_FAULT),
        Source.RANK_TABLES: Query(kinds.RANK_TABLE),
        Source.JOB_PODS: Query(kinds.POD, labels=keys.MANAGED_SELECTOR, fields="spec.nodeName="),
        Source.MINDCLUSTER_PLUGINS: Query(kinds.POD, labels="name=ascend-device-plugin-ds", cached=True),
        Source.MINDCLUSTER_OPERATORS: Query(kinds.POD, labels="app=controller-manager", cached=True),
    }


def _bundle_queries(home: str) -> dict[Source, Query]:
    return {
        Source.JOB_PODS: Query(kinds.POD, labels=keys.MANAGED_SELECTOR),
        Source.OWN_EVENTS: Query(kinds.EVENT, home),
        Source.CONFIG_MAPS: Query(kinds.CONFIG_MAP, home, CHART_SELECTOR),
        Source.SERVICES: Query(kinds.SERVICE, home, CHART_SELECTOR),
        Source.JOB_EVENTS: Query(kinds.EVENT, fields=f"source={NAME}"),
        Source.POD_EVENTS: Query(kinds.EVENT, fields="type=Warning,involvedObject.kind=Pod"),
    }


async def _server_time(client: Client) -> int:
    """Reads the API server's clock, since a Lease lasts seconds and the caller's clock may be off by more.

    Any user may create a SelfSubjectReview, and it is not stored.
    """
    with contextlib.suppress(ApiError, KeyError):
        review = await client.create(_SELF_REVIEW, {"metadata": {}})
        return meta.unix_time(review["metadata"]["creationTimestamp"])
    return int(time.time())


async def _find_install(client: Client, given: str | None) -> str:
    for kind in (_DEPLOYMENT, _DAEMON_SET):
        with contextlib.suppress(ApiError):
            if found := [body["metadata"]["namespace"] for body in await client.items(_ours(kind))]:
                return str(given if given in found else found[0])
    with contextlib.suppress(ApiError, LookupError):
        hook = (await client.items(_ours(kinds.MUTATING_WEBHOOKS)))[0]["webhooks"][0]
        return str(hook["clientConfig"]["service"]["namespace"])
    return given or NAME


def _ours(kind: Kind) -> Query:
    return Query(kind, labels=CHART_SELECTOR)


class _Reader:
    def __init__(self, client: Client, fallback: str) -> None:
        self.objects: dict[Source, list[Json]] = {}
        self.gaps: dict[Source, str] = {}
        self._client = client
        self._fallback = fallback

    async def read(self, source: Source, query: Query) -> None:
        where = f"in {query.namespace}" if query.namespace else "cluster-wide"
        await self._keep(source, self._client.items(query), f"list {query.kind.plural} {where}")
        if source not in self.objects and source in (Source.RANK_TABLES, Source.JOB_PODS):
            # A user who may list only their own namespace still gets the checks of those jobs.
            with contextlib.suppress(ApiError):
                self.objects[source] = await self._client.items(query._replace(namespace=self._fallback))

    async def get(self, source: Source, kind: Kind, names: list[str]) -> None:
        async def present() -> list[Json]:
            return [body for name in names if (body := await self._client.get(kind, name))]

        await self._keep(source, present(), f"get {kind.plural}")

    async def ping(self, home: str) -> None:
        async def failures() -> list[Json]:
            try:
                await ping.ping(self._client, home)
            except UserError as error:
                if isinstance(error, ApiError) and (error.status in (0, 401) or "cannot create" in str(error)):
                    raise
                return [{"error": str(error)}]
            return []

        await self._keep(Source.PING, failures(), f"create {kinds.CHUNK.plural} in {home} (a dry run)")

    async def workloads(self, now: int) -> None:
        self.objects[Source.WORKLOADS], gap = await workloads.read(self._client, self._fallback)
        if gap:
            self.gaps[Source.WORKLOADS] = gap

        async def presences() -> list[Json]:
            names = mistakes.schedulers_of(self.objects[Source.WORKLOADS])
            return [{"name": name, "presence": await evidence.scheduler(self._client, name, now)} for name in names]

        await self._keep(Source.SCHEDULERS, presences(), "list pods, leases and deployments cluster-wide")

    async def _keep(self, source: Source, reading: Awaitable[list[Json]], right: str) -> None:
        try:
            self.objects[source] = await reading
        except ApiError as error:
            if error.status == 401:
                raise
            if error.status == 404:  # The cluster does not have the kind, and so has none of it.
                self.objects[source] = []
            else:
                self.gaps[source] = NEEDS + right if error.status == 403 else str(error)
