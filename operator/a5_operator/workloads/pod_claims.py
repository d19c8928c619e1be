"""What a pod asks for through a ResourceClaim.

A pod's spec only names its template. `resolved` copies the template's counts into the container that uses the claim,
in memory, where `needs.npus_of` finds them. The webhook records them in an annotation too, from which `as_recorded`
does the same for a stored pod without a request.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import orjson
import pydantic

from a5_operator.api import keys
from a5_operator.api import needs as stored
from a5_operator.api.meta import Json, Model
from a5_operator.workloads import needs
from a5_operator.workloads.claims import CLAIM, MAX_NPUS, TEMPLATE, Devices, Known, Source
from a5_operator.workloads.needs import RESOLVED_REQUESTS, ClaimRequest
from a5_operator.workloads.outline import Outline, containers_of, has_npus, mapping, maps

IGNORED = "has resourceClaims, which a5-operator ignores while DRA is off, so NPUs from a claim get no gang or table."
TURN_ON = f"Set the chart value dra.enabled, or ask for {keys.RESOURCE}."
_MAX_DEPTH = 12
_WITHOUT_TEMPLATES = frozenset(("metadata", "status", "containers", "initContainers", "volumes", "affinity"))
"""These fields are most of an object, and the webhook searches each pod and its workload."""


class Record(Model):
    """The value of the pod's annotation."""

    template: str
    names: tuple[str, ...] = ()
    """The names of the requests."""
    requests: tuple[stored.ClaimRequest, ...] = pydantic.Field(min_length=1, max_length=MAX_NPUS)

    @property
    def known(self) -> Known:
        requests = tuple(ClaimRequest(each.count, each.mesh_group) for each in self.requests)
        return {Source(TEMPLATE, self.template): Devices(requests, self.names)}


def sources(body: Json) -> set[Source]:
    """The templates and claims that a pod names, or the pod templates of a workload of any kind."""
    return {source for template in templates(body) for source in _entries(template["spec"]).values()}


def resolved(body: Json, known: Known) -> Json:
    """Takes a pod, or a workload of any kind. The result must not be sent to the API server."""
    return _rewritten(body, functools.partial(_with_requests, known=known)) if known else body


def unresolved(body: Json) -> Json:
    """Undoes `resolved`."""
    return _rewritten(body, functools.partial(_with_requests, known={}))


def missing(pod: Json, known: Known) -> Source | None:
    """A source without which nobody can tell whether this resolved pod, or pod template, asks for NPUs."""
    spec = pod["spec"]
    unknown = [source for source in _entries(spec).values() if source not in known]
    return unknown[0] if unknown and not has_npus(spec) else None


def missing_in(workload: Json, known: Known) -> Source | None:
    """Like `missing`, for the labelled pod templates of a resolved workload. The gang's size depends on them all.

    A workload with no such template has opted in as for MindCluster, which counts for all its pods.
    """
    found = [(is_labelled(each), source) for each in templates(workload) if (source := missing(each, known))]
    has_labels = bool(found) and any(each.is_labelled for each in Outline(workload).templates)
    return next((source for labelled, source in found if labelled or not has_labels), None)


def waiting_message(source: Source, namespace: str) -> str:
    return (
        f"{source} does not exist in namespace {namespace}, so it is not known how many NPUs the pods ask for. "
        "Create it, or correct its name in spec.resourceClaims"
    )


def asks_for_npus(spec: Json, known: Known) -> bool:
    return bool(for_npus(spec, known))


def for_npus(spec: Json, known: Known) -> dict[str, Source]:
    """The pod's claims that ask for NPUs, by the names that it gives them."""
    return {name: source for name, source in _entries(spec).items() if known.get(source, Devices()).requests}


def without_record(pod: Json) -> Json:
    """Only the webhook may say what a claim asks for."""
    metadata = pod["metadata"]
    if keys.CLAIM not in (annotations := metadata.get("annotations") or {}):
        return pod
    kept = {key: value for key, value in annotations.items() if key != keys.CLAIM}
    return pod | {"metadata": metadata | {"annotations": kept}}


def with_record(pod: Json, known: Known) -> Json:
    """Turns a resolved pod that has passed `claim_rules.check` into one that can be stored."""
    if (use := use_of(pod["spec"])) is None:
        return pod
    requests = tuple(stored.ClaimRequest(count=npus, mesh_group=group) for npus, group in use.requests)
    record = Record(template=use.source.name, names=known[use.source].names, requests=requests)
    text = orjson.dumps(record.json_object()).decode()
    annotations = (pod["metadata"].get("annotations") or {}) | {keys.CLAIM: text}
    return unresolved(pod) | {"metadata": pod["metadata"] | {"annotations": annotations}}


def admitted_with(records: Iterable[Record | None]) -> Known:
    """Takes the records of a job's pods, oldest first. The newest pod of each template counts."""
    newest = {record.template: record for record in records if record}
    return {source: devices for record in newest.values() for source, devices in record.known.items()}


def as_recorded(pod: Json) -> Json:
    """Resolves a stored pod by its annotation."""
    return resolved(pod, record.known) if (record := record_of(pod)) else pod


def record_of(pod: Json) -> Record | None:
    """The chart's policy guards the annotation only on a labelled pod, so on any other it does not count."""
    text = (pod["metadata"].get("annotations") or {}).get(keys.CLAIM)
    return _parse_record(text) if text and is_labelled(pod) else None


@functools.lru_cache(maxsize=256)
def _parse_record(text: str) -> Record | None:
    try:
        return Record.model_validate_json(text)
    except ValueError:
        return None


class Use(NamedTuple):
    """The claim that has a pod's NPUs."""

    name: str
    """As the pod's spec calls it."""
    source: Source
    requests: tuple[ClaimRequest, ...]


def use_of(spec: Json) -> Use | None:
    """Takes a resolved spec."""
    entries = _entries(spec)
    for container in containers_of(spec) if entries else ():
        for use in _all_uses(container):
            if use.get(RESOLVED_REQUESTS) and use.get("name") in entries:
                return Use(use["name"], entries[use["name"]], needs.claim_of(container))
    return None


def generated_name(status: Json, use: Use) -> str | None:
    """The name of the ResourceClaim that Kubernetes has made from the template, by the pod's status."""
    made = (each for each in status.get("resourceClaimStatuses") or () if each.get("name") == use.name)
    return next((each.get("resourceClaimName") for each in made), None)


def is_labelled(pod: Json) -> bool:
    return mapping(pod, "metadata", "labels").get(keys.MANAGED) == "true"


# No API server has checked a file or a custom resource's pod template, so the rest of this module takes any JSON.


def templates(value: object, depth: int = 0) -> Iterator[Json]:
    """The pod itself, or the pod templates of a workload, that have `resourceClaims`."""
    if isinstance(value, dict) and _has_claims(value):
        yield value
    elif isinstance(value, dict | list) and depth < _MAX_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in _WITHOUT_TEMPLATES:
                yield from templates(item, depth + 1)


def _rewritten(value: Json, change: Callable[[Json], Json]) -> Json:
    """Changes the spec of each of `templates`, and leaves `value` as it is."""

    def walk(item: object, depth: int) -> object:
        if isinstance(item, dict) and _has_claims(item):
            return item | {"spec": change(item["spec"])}
        if isinstance(item, dict) and depth < _MAX_DEPTH:
            return item | {key: walk(item[key], depth + 1) for key in item if key not in _WITHOUT_TEMPLATES}
        return [walk(inner, depth + 1) for inner in item] if isinstance(item, list) and depth < _MAX_DEPTH else item

    result = walk(value, 0)
    assert isinstance(result, dict)
    return result


def _has_claims(holder: Json) -> bool:
    return bool(_listed(holder.get("spec"), "resourceClaims"))


def _with_requests(spec: Json, known: Known) -> Json:
    found = {name: known[source] for name, source in _entries(spec).items() if source in known}

    def changed(container: Json) -> Json:
        if not isinstance(container, dict) or not _all_uses(container):
            return container
        uses = [{key: value for key, value in use.items() if key != RESOLVED_REQUESTS} for use in _all_uses(container)]
        container = container | {"resources": container["resources"] | {"claims": uses}}
        for name, devices in found.items():
            # A container may list each request of a claim, and the claim counts once.
            for use in uses_in(container, name, devices)[: bool(devices.requests)]:
                use[RESOLVED_REQUESTS] = [list(each) for each in devices.requests]
        return container

    groups = [group for group in ("initContainers", "containers") if _listed(spec, group)]
    return spec | {group: list(map(changed, spec[group])) for group in groups}


def _entries(spec: Json) -> dict[str, Source]:
    fields = {"resourceClaimName": CLAIM, "resourceClaimTemplateName": TEMPLATE}
    return {
        str(entry.get("name")): Source(kind, str(entry[field]).strip())
        for entry in _listed(spec, "resourceClaims")
        for field, kind in fields.items()
        if entry.get(field)
    }


def uses_in(container: Json, name: str, devices: Devices) -> list[Json]:
    """The entries of the container's `resources.claims` that give it NPUs of this claim."""
    wanted = (None, "", *devices.names)
    return [use for use in _all_uses(container) if str(use.get("name")) == name and use.get("request") in wanted]


def _all_uses(container: Json) -> list[Json]:
    return _listed(container.get("resources"), "claims")


def _listed(holder: object, key: str) -> list[Json]:
    return maps(mapping(holder).get(key))
