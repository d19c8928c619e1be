"""What a pod asks for through a ResourceClaim.

A pod's spec only names its template. `resolved` copies the template's counts into the container that uses the claim,
in memory, where `needs.npus_of` finds them. The webhook records them in an annotation too, from which `as_recorded`
does the same for a stored pod without a request.
"""

import difflib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, NamedTuple

import orjson
import pydantic

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api import needs as stored
from a5_operator.api.meta import Json, Model
from a5_operator.api.settings import Placement
from a5_operator.errors import UserError, quoted
from a5_operator.workloads import needs
from a5_operator.workloads.manifest import Part, one_of
from a5_operator.workloads.needs import RESOLVED_REQUESTS, ClaimRequest
from a5_operator.workloads.outline import Outline, asked_for, containers_of, has_npus, mapping, maps

TEMPLATE, CLAIM = "ResourceClaimTemplate", "ResourceClaim"
MAX_NPUS = 32
"""Kubernetes allocates at most this many devices to one claim."""
IGNORED = "has resourceClaims, which a5-operator ignores while DRA is off, so NPUs from a claim get no gang or table."
TURN_ON = f"Set the chart value dra.enabled, or ask for {keys.RESOURCE}."
_MAX_KEY = 64
_MAX_DEPTH = 12
_WITHOUT_TEMPLATES = frozenset(("metadata", "status", "containers", "initContainers", "volumes", "affinity"))
"""These fields are most of an object, and the webhook searches each pod and its workload."""
_OBJECT_NAME = re.compile("[a-z0-9][-.a-z0-9]{0,252}")


class Source(NamedTuple):
    """What an entry of a pod's `resourceClaims` names, in the pod's namespace."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {quoted(self.name)}"


class Devices(NamedTuple):
    """The NPUs that a claim or a template asks for. One that is only for other drivers has no requests."""

    requests: tuple[ClaimRequest, ...] = ()
    names: tuple[str, ...] = ()
    """The names of those requests."""
    problem: str | None = None
    """Why no labelled pod may use it, and the fix. It follows the object's name in a message."""
    unpredictable: str | None = None
    """The field that keeps the planner from knowing where the claim fits."""


Known = Mapping[Source, Devices]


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


class _Strict(Part):
    """A misspelt count or constraint would silently give another answer. Unlike fields may be a later Kubernetes'."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _has_no_misspelt_key(cls, value: object) -> object:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in value if isinstance(value, dict) else ():
            if key not in known and (close := difflib.get_close_matches(str(key)[:_MAX_KEY], known, 1, 0.75)):
                raise ValueError(f"the key {quoted(key)} should be spelt {close[0]}")
        return value


class _Exactly(_Strict):
    device_class_name: str
    allocation_mode: Annotated[str, one_of("ExactCount", "All")] = "ExactCount"
    count: int = pydantic.Field(1, ge=0, lt=2**63)
    admin_access: bool = False
    selectors: tuple[Json, ...] = ()
    capacity: Json | None = None

    @property
    def is_for_npus(self) -> bool:
        return self.device_class_name.strip().casefold() == keys.DRA_DRIVER


class _Request(_Strict):
    name: str
    exactly: _Exactly | None = None
    first_available: tuple[_Exactly, ...] = ()

    @pydantic.model_validator(mode="after")
    def _has_one_form(self) -> "_Request":
        if bool(self.exactly) == bool(self.first_available):
            raise ValueError("should have either exactly or firstAvailable, as in resource.k8s.io/v1")
        return self

    @property
    def choices(self) -> tuple[_Exactly, ...]:
        return (self.exactly,) if self.exactly else self.first_available


class _Constraint(_Strict):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""


class _DeviceClaim(_Strict):
    requests: tuple[_Request, ...] = ()
    constraints: tuple[_Constraint, ...] = ()


class _ClaimSpec(_Strict):
    devices: _DeviceClaim = _DeviceClaim()


class _Claim(Part):
    spec: _ClaimSpec


class _Template(Part):
    spec: _Claim


def parse_template(body: Json) -> Devices:
    """Raises UserError for a malformed one, which only a file can hold."""
    return _devices(documents.validate(_Template, body).spec.spec.devices)


def parse_claim(body: Json) -> Devices:
    """Raises UserError for a malformed one, which only a file can hold."""
    try:
        return _parse_spec(orjson.dumps(body.get("spec")))
    except orjson.JSONEncodeError as error:
        raise UserError(f"spec: {error}") from None


@functools.lru_cache(maxsize=256)
def _parse_spec(encoded: bytes) -> Devices:
    """The claims of a job's pods are alike, so they share one parsed value."""
    return _devices(documents.validate(_Claim, {"spec": orjson.loads(encoded)}).spec.devices)


def parse_stored_claim(body: Json) -> Devices:
    """Never raises, as a watch's parser must not."""
    try:
        return parse_claim(body)
    except UserError:
        return unreadable(body)


def unreadable(body: Json) -> Devices:
    """Stands for a stored object that cannot be parsed. If it may be for NPUs, its labelled pods are refused."""
    if keys.DRA_DRIVER.encode() not in orjson.dumps(body.get("spec")):
        return Devices()
    return Devices((ClaimRequest(1),), problem="has a form of request that a5-operator does not know. Use exactly")


def _devices(claim: _DeviceClaim) -> Devices:
    ours = [request for request in claim.requests if any(each.is_for_npus for each in request.choices)]
    names = tuple(request.name for request in ours)
    unpredictable = [
        *("firstAvailable" for request in ours if request.first_available),
        *("selectors" for request in ours if request.choices[0].selectors),
        *("capacity" for request in ours if request.choices[0].capacity),
    ]
    meshes: list[set[str]] = []
    for constraint in claim.constraints:
        # A name such as npus/mesh is that of one alternative.
        tied = {name.partition("/")[0] for name in constraint.requests} or {each.name for each in claim.requests}
        if tied.isdisjoint(names):
            continue
        if constraint.match_attribute != keys.MESH_ATTRIBUTE or not tied.issubset(names):
            unpredictable.append(f"a constraint other than matchAttribute: {keys.MESH_ATTRIBUTE} on its NPUs")
        elif not any("/" in name for name in constraint.requests):
            # Two constraints that share a request tie all of theirs to one mesh.
            joined = tied.union(*(each for each in meshes if each & tied))
            meshes = [*(each for each in meshes if not each & tied), joined]
    groups = {name: min(map(names.index, mesh)) for mesh in meshes for name in mesh}
    # As in the API server, a count of 0 stands for the default.
    requests = tuple(ClaimRequest(request.choices[0].count or 1, groups.get(request.name)) for request in ours)
    problems = [*filter(None, map(_problem, ours))]
    if (npus := sum(each.npus for each in requests)) > MAX_NPUS:
        problems.append(f"asks for {npus:,} NPUs, and a claim can have {MAX_NPUS}. Use more pods")
    return Devices(requests, names, next(iter(problems), None), next(iter(unpredictable), None))


def _problem(request: _Request) -> str | None:
    where = f"in request {quoted(request.name)}"
    if any(each.admin_access for each in request.choices):
        return (
            f"has adminAccess {where}, which gives NPUs that other jobs use. Remove that field, or the label "
            f"{keys.MANAGED} if the pod only monitors"
        )
    if any(each.allocation_mode == "All" for each in request.choices):
        return f"has allocationMode: All {where}, and ranks are counted before a node is chosen. Give a count instead"
    if len({(each.is_for_npus, each.count or 1) for each in request.choices}) > 1:
        return (
            f"has alternatives of different sizes or classes {where}, and ranks are counted before a node is chosen. "
            f"Give each the same count of {keys.DRA_DRIVER}"
        )
    return None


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
    return bool(_for_npus(spec, known))


def _for_npus(spec: Json, known: Known) -> dict[str, Source]:
    return {name: source for name, source in _entries(spec).items() if known.get(source, Devices()).requests}


def check(spec: Json, known: Known, placement: Placement) -> None:
    """Raises UserError unless a labelled pod with this spec gets its NPUs in a way that gives them ranks."""
    if not (ours := _for_npus(spec, known)):
        return
    if len(ours) > 1:
        raise UserError(
            f"spec.resourceClaims has {len(ours)} claims for NPUs, and a pod's ranks come from one. Put all requests "
            f"into one {TEMPLATE}"
        )
    [(name, source)] = ours.items()
    devices = known[source]
    if source.kind == CLAIM:
        raise UserError(
            f"Claim {quoted(name)} has a resourceClaimName, and kubelet would start a second pod on that claim without "
            f"its rank table. Name a {TEMPLATE} with resourceClaimTemplateName instead"
        )
    if devices.problem:
        raise UserError(f"{source} {devices.problem}")
    if devices.unpredictable and placement is not Placement.OFF:
        raise UserError(
            f"{source} has {devices.unpredictable}, so a5-operator cannot tell on which nodes it fits. Remove that, "
            f'or leave the nodes to the scheduler with the annotation {keys.PLACEMENT}: "off"'
        )
    if any(keys.RESOURCE in asked_for(container.get("resources")) for container in containers_of(spec)):
        raise UserError(
            f"The pod asks for NPUs both with {keys.RESOURCE} and with claim {quoted(name)}, and a node offers them in "
            "only one way. Remove one of the two"
        )
    _check_use(spec, name, devices)


def _check_use(spec: Json, name: str, devices: Devices) -> None:
    users = [container for container in containers_of(spec) if _uses(container, name, devices)]
    if not users:
        raise UserError(
            f"No container uses the NPUs of claim {quoted(name)}. Add it to resources.claims of the main container"
        )
    if users[1:] or users[0] not in spec["containers"]:
        raise UserError(
            f"Only one of spec.containers, and no init container or sidecar, may use claim {quoted(name)}: the driver "
            "lets one container open an NPU. Remove it from resources.claims of the others"
        )
    used = {use.get("request") or "" for use in _uses(users[0], name, devices)}
    if "" not in used and (unused := [each for each in devices.names if each not in used]):
        raise UserError(
            f"Container {quoted(users[0].get('name'))} does not use request {quoted(unused[0])} of claim "
            f"{quoted(name)}, so those NPUs would have no rank. Remove the field request from its resources.claims"
        )


def without_record(pod: Json) -> Json:
    """Only the webhook may say what a claim asks for."""
    metadata = pod["metadata"]
    if keys.CLAIM not in (annotations := metadata.get("annotations") or {}):
        return pod
    kept = {key: value for key, value in annotations.items() if key != keys.CLAIM}
    return pod | {"metadata": metadata | {"annotations": kept}}


def with_record(pod: Json, known: Known) -> Json:
    """Turns a resolved pod that has passed `check` into one that can be stored."""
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


def is_object_name(name: str) -> bool:
    """A webhook sees a pod before the API server has checked it, and the name goes into the path of a request."""
    return _OBJECT_NAME.fullmatch(name) is not None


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
            for use in _uses(container, name, devices)[: bool(devices.requests)]:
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


def _uses(container: Json, name: str, devices: Devices) -> list[Json]:
    """The entries of the container's `resources.claims` that give it NPUs of this claim."""
    wanted = (None, "", *devices.names)
    return [use for use in _all_uses(container) if str(use.get("name")) == name and use.get("request") in wanted]


def _all_uses(container: Json) -> list[Json]:
    return _listed(container.get("resources"), "claims")


def _listed(holder: object, key: str) -> list[Json]:
    return maps(mapping(holder).get(key))
