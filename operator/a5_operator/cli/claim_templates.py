"""Finds the templates and claims that the workloads of `a5ctl plan -f` name: in the same files, or else the cluster."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.cli import common
from a5_operator.errors import UserError
from a5_operator.placement import manifests
from a5_operator.workloads import claims, outline, pod_claims
from a5_operator.workloads.claims import Devices, Known, Source

if TYPE_CHECKING:
    from a5_operator.kube.client import Client

_Ref = tuple[str, Source]
"""A source with its namespace."""


def find(
    objects: list[Json],
    namespace: str,
    snapshot: Callable[[], list[Json]] | None,
    kubeconfig: Path | None,
    context: str | None,
) -> dict[str, Known]:
    """By namespace. Without a snapshot the live cluster is asked, and only for those that the files lack."""
    objects = list(manifests.opened(objects))
    wanted = {(_namespace(item, namespace), source) for item in objects for source in pod_claims.sources(item)}
    found = _among(objects, namespace, wanted)
    if (missing := wanted - found.keys()) and snapshot:
        found |= _among(snapshot(), namespace, missing)
    elif missing:
        found |= _among(common.live(kubeconfig, context, functools.partial(_fetch, missing)), namespace, missing)
    known = defaultdict[str, dict[Source, Devices]](dict)
    for (where, source), devices in found.items():
        known[where][source] = devices
    return dict(known)


def _namespace(item: Json, default: str) -> str:
    return str(outline.mapping(item, "metadata").get("namespace") or default).strip()


def _among(items: Iterable[Json], namespace: str, wanted: set[_Ref]) -> dict[_Ref, Devices]:
    parsers = {claims.TEMPLATE: claims.parse_template, claims.CLAIM: claims.parse_claim}
    kinds, found = {kind.casefold(): kind for kind in parsers}, {}
    for item in items if wanted else ():
        if kind := kinds.get(documents.kind_of(item)):
            source = Source(kind, str(outline.mapping(item, "metadata").get("name")).strip())
            if (ref := (_namespace(item, namespace), source)) in wanted:
                try:
                    found[ref] = parsers[kind](item)
                except UserError as error:
                    raise UserError(f"{source}: {error}") from None
    return found


async def _fetch(refs: Iterable[_Ref], client: "Client") -> list[Json]:
    from a5_operator.kube import kinds
    from a5_operator.kube.client import ApiError

    found = []
    for namespace, source in sorted(refs):
        kind = kinds.RESOURCE_CLAIM if source.kind == claims.CLAIM else kinds.RESOURCE_CLAIM_TEMPLATE
        try:
            if claims.is_object_name(source.name) and claims.is_object_name(namespace):
                found.append(await client.get(kind, source.name, namespace))
        except ApiError as error:
            if error.status != 403:
                raise UserError(f"{source} cannot be read: {error}") from None
            common.say(f"warning: you may not read {source} in the cluster")
    return [body for body in found if body]
