"""Lists the workloads of the whole cluster, page by page, and keeps the few that may have a mistake."""

import asyncio
import contextlib

from a5_operator.api.meta import Json
from a5_operator.doctor.facts import NEEDS
from a5_operator.kube.client import ApiError, Client, Query
from a5_operator.kube.kinds import Kind
from a5_operator.workloads import mistakes, outline, spelling
from a5_operator.workloads.info import group_of
from a5_operator.workloads.outline import WorkloadKind

_AT_ONCE = 4
_MAX_NAMESPACES = 20
"""Past this many, one list of the whole cluster is cheaper than one for each."""


async def read(client: Client, fallback: str) -> tuple[list[Json], str]:
    """Returns the objects, and why some kinds were not read. Of a forbidden kind, those in `fallback` are read."""
    slots, errors = asyncio.Semaphore(_AT_ONCE), dict[WorkloadKind, ApiError]()

    async def of_kind(kind: WorkloadKind) -> list[Json]:
        async with slots:
            try:
                return await _list(client, kind, None) if await _is_served(client, kind) else []
            except ApiError as error:
                if error.status == 401:
                    raise
                errors[kind] = error
            with contextlib.suppress(ApiError):
                return await _list(client, kind, fallback) if errors[kind].status == 403 else []
            return []

    found = [body for bodies in await asyncio.gather(*map(of_kind, outline.KINDS)) for body in bodies]
    forbidden = sorted(_name(kind) for kind, error in errors.items() if error.status == 403)
    gaps = [f"{NEEDS}list {', '.join(forbidden)} cluster-wide"] if forbidden else []
    return found, "; ".join(gaps + sorted({str(error) for error in errors.values() if error.status != 403}))


def _name(kind: WorkloadKind) -> str:
    return f"{kind.plural}.{group}" if "." in (group := group_of(kind.api_version)) else kind.plural


async def _is_served(client: Client, kind: WorkloadKind) -> bool:
    """A list of an absent kind is refused like any other, and nobody should ask for the right to it."""
    if "." not in group_of(kind.api_version):
        return True
    try:
        served = await client.request("GET", Kind(kind.api_version, kind.plural).group_path)
    except ApiError as error:
        if error.status == 404:
            return False
        raise
    return any(resource["name"] == kind.plural for resource in served["resources"])


async def _list(client: Client, kind: WorkloadKind, namespace: str | None) -> list[Json]:
    query = Query(Kind(kind.api_version, kind.plural), namespace)
    typed = {"apiVersion": kind.api_version, "kind": kind.kind}
    queries = [query]
    if kind in (outline.POD, outline.REPLICA_SET):
        # There are many, and nearly all are copies of a template. Their metadata says where the others are.
        names = {
            item["metadata"]["namespace"]
            async for page in client.pages(query._replace(metadata_only=True))
            for item in page["items"]
            if not outline.is_copy(item | typed) and (kind is not outline.POD or _has_trace(item))
        }
        if len(names) <= _MAX_NAMESPACES:
            queries = [query._replace(namespace=name) for name in sorted(names)]
    kept: list[Json] = []
    for each in queries:
        async for page in client.pages(each):
            kept += filter(_is_of_interest, (item | typed for item in page["items"]))
    return kept


def _has_trace(item: Json) -> bool:
    return any(spelling.has_trace(key) for field in outline.FIELDS for key in outline.mapping(item, "metadata", field))


def _is_of_interest(body: Json) -> bool:
    if body["metadata"].get("deletionTimestamp") or outline.is_copy(body):
        return False
    if outline.kind_of(body) in (outline.RUNTIME, outline.CLUSTER_RUNTIME):
        return True
    return mistakes.has_keys(body) and bool(
        mistakes.find(body, mistakes.Evidence()) or mistakes.depends_on_cluster(body)
    )
