"""Reads what `mistakes.find` needs to know of the cluster. What cannot be read gives no warning."""

import contextlib
import dataclasses
import time

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Client, Query, named
from a5_operator.kube.kinds import Kind
from a5_operator.workloads import mistakes, outline, schedulers, trainjob
from a5_operator.workloads.mistakes import Evidence
from a5_operator.workloads.schedulers import Presence
from a5_operator.workloads.trainjob import RuntimeRef

_DEPLOYMENT = Kind("apps/v1", "deployments")
_MAX_PODS = 100


async def scheduler(client: Client, name: str, now: int) -> Presence:
    """Raises ApiError. A scheduler that is in use costs one request."""
    selector = named(kinds.POD, name).fields.replace("metadata.name", "spec.schedulerName", 1)
    async with contextlib.aclosing(client.pages(Query(kinds.POD, fields=selector, page=_MAX_PODS))) as pages:
        page = await anext(pages)
    presence = schedulers.by_pods(page["items"], now)
    # The pods that were not read may be the ones that it has bound.
    if presence is Presence.RUNS or (page["metadata"].get("continue") and schedulers.any_handled(page["items"])):
        return Presence.RUNS
    leases = await client.items(
        Query(kinds.LEASE, labels=f"!{keys.HEARTBEAT}", fields="metadata.namespace!=kube-node-lease")
    )
    if schedulers.holds_lease(name, leases, now):
        return Presence.RUNS
    async for page in client.pages(Query(_DEPLOYMENT, metadata_only=True)):
        for metadata in (item["metadata"] for item in page["items"]):
            if schedulers.is_named_after(name, metadata["name"]):
                found = await client.get(_DEPLOYMENT, metadata["name"], metadata["namespace"])
                if outline.mapping(found, "status").get("readyReplicas"):
                    return Presence.RUNS
    return presence


async def get_runtime(client: Client, ref: RuntimeRef) -> Json | None:
    return await client.get(Kind(trainjob.KIND.api_version, ref.plural), ref.name, ref.namespace)


async def runtime(client: Client, ref: RuntimeRef) -> dict[RuntimeRef, bool]:
    """Raises ApiError. The answer is empty if there is no such runtime."""
    found = await get_runtime(client, ref)
    return mistakes.runtimes_among([found] if found else [])


async def of_install(client: Client) -> Evidence:
    with contextlib.suppress(ApiError):
        ours = Query(_DEPLOYMENT, labels=f"app.kubernetes.io/name={keys.OPERATOR}")
        return mistakes.of_install(await client.items(ours))
    return Evidence()


async def for_files(client: Client, bodies: list[Json], known: Evidence) -> Evidence:
    """Adds to what the files themselves say, with the rights of whoever runs `a5ctl plan`."""
    presences, runtimes = {}, dict(known.runtimes)
    known = await of_install(client)
    for name in mistakes.schedulers_of(bodies):
        with contextlib.suppress(ApiError):
            presences[name] = await scheduler(client, name, int(time.time()))
    for ref in set(filter(None, map(mistakes.runtime_of, bodies))) - runtimes.keys():
        with contextlib.suppress(ApiError):
            runtimes |= await runtime(client, ref)
    return dataclasses.replace(known, schedulers=presences, runtimes=runtimes)
