"""Parses what a ResourceClaim or a ResourceClaimTemplate asks for."""

import difflib
import functools
import re
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import orjson
import pydantic

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import UserError, quoted
from a5_operator.workloads.manifest import Part, one_of
from a5_operator.workloads.needs import ClaimRequest

TEMPLATE, CLAIM = "ResourceClaimTemplate", "ResourceClaim"
MAX_NPUS = 32
"""Kubernetes allocates at most this many devices to one claim."""
_MAX_KEY = 64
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
    other_classes: tuple[str, ...] = ()
    """The DeviceClasses of its other requests."""


Known = Mapping[Source, Devices]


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
    others = (each.device_class_name for request in claim.requests for each in request.choices if not each.is_for_npus)
    return Devices(requests, names, next(iter(problems), None), next(iter(unpredictable), None), tuple(others))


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


def is_object_name(name: str) -> bool:
    """A webhook sees a pod before the API server has checked it, and the name goes into the path of a request."""
    return _OBJECT_NAME.fullmatch(name) is not None
