"""What a pod takes of a ResourceQuota, by the API server's rules."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import orjson

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.workloads import needs
from a5_operator.workloads.selectors import Requirement, matches
from a5_operator.workloads.terms import PREFERRED, REQUIRED

OBJECT_COUNT = "count/pods"
"""It counts a pod until the pod is deleted. All other resources are free again once the pod has ended."""
CLAIMED_NPUS = f"{keys.DRA_DRIVER}.deviceclass.resource.k8s.io/devices"
"""A pod's claim is made, and counts, as soon as the pod exists."""
_COMPUTE = ("cpu", "memory")
_WITH_LIMITS = (*_COMPUTE, "ephemeral-storage")
_MAX_AMOUNT = 2**62
_BINARY_UNITS = ("Pi", "Ti", "Gi", "Mi", "Ki")


class Usage(NamedTuple):
    """One pod's."""

    amounts: tuple[tuple[str, int], ...]
    """By the long form of a quota's names, such as requests.cpu."""
    scopes: tuple[tuple[str, str], ...]

    @property
    def once_ended(self) -> "Usage":
        return Usage(((OBJECT_COUNT, 1),), self.scopes)


class HardLimit(NamedTuple):
    """One line of a ResourceQuota's `hard`."""

    quota: str
    resource: str
    """As the quota has it."""
    hard: int
    scopes: tuple[Requirement, ...] = ()

    def text(self, amount: int) -> str:
        if _plain_name(self.resource) == "cpu":
            return f"{amount}m" if amount % 1000 else f"{amount // 1000:,}"
        if _plain_name(self.resource).startswith(("memory", "ephemeral-storage", "hugepages-")):
            for index, unit in enumerate(_BINARY_UNITS):
                if amount and not amount % (size := 1024 ** (len(_BINARY_UNITS) - index)):
                    return f"{amount // size}{unit}"
        return f"{amount:,}"


@functools.lru_cache(maxsize=4096)
def charge(limit: HardLimit, usage: Usage) -> int:
    """What one pod takes of the limit."""
    in_scope = matches(limit.scopes, dict(usage.scopes))
    return dict(usage.amounts).get(_long_name(limit.resource), 0) if in_scope else 0


def limits_of(quota: Json) -> tuple[HardLimit, ...]:
    """Those that a pod can count against. The API server enforces the status, which follows the spec."""
    spec = quota.get("spec") or {}
    hard = (quota.get("status") or {}).get("hard") or spec.get("hard") or {}
    scopes = [Requirement(scope, "Exists", ()) for scope in spec.get("scopes") or ()]
    for found in (spec.get("scopeSelector") or {}).get("matchExpressions") or ():
        scopes.append(Requirement(found["scopeName"], found["operator"], tuple(found.get("values") or ())))
    return tuple(
        HardLimit(quota["metadata"]["name"], name, needs.amount(_plain_name(name), text), tuple(scopes))
        for name, text in sorted(hard.items())
        if _counts_pods(_long_name(name))
    )


def usage_of(spec: Json) -> Usage:
    """Takes a pod's spec, or a template's. Its claim counts if it is resolved."""
    relevant = {
        group: [(found.get("resources") or {}, found.get("restartPolicy")) for found in spec.get(group) or ()]
        for group in ("initContainers", "containers")
    }
    scopes = {"NotTerminating" if spec.get("activeDeadlineSeconds") is None else "Terminating": ""}
    if name := spec.get("priorityClassName"):
        scopes["PriorityClass"] = str(name)
    if any(term.get("namespaces") or term.get("namespaceSelector") is not None for term in _affinity_terms(spec)):
        scopes["CrossNamespacePodAffinity"] = ""
    # The pods of a job are alike, so they share one parsed value.
    return _usage(orjson.dumps([relevant, spec.get("resources") or {}, spec.get("overhead") or {}, scopes]))


@functools.lru_cache(maxsize=1024)
def _usage(encoded: bytes) -> Usage:
    containers, pod_level, overhead, scopes = orjson.loads(encoded)
    requests = _peak(containers, "requests") | _amounts(pod_level, "requests")
    if written := pod_level.get("requests"):
        requests = Counter({**requests, **_parsed(written)})
    limits = Counter({**_peak(containers, "limits"), **_amounts(pod_level, "limits")})
    scopes["NotBestEffort" if any(requests[name] or limits[name] for name in _COMPUTE) else "BestEffort"] = ""
    extra = _parsed(overhead)
    amounts = {"pods": 1, OBJECT_COUNT: 1}
    amounts |= {f"requests.{name}": amount for name, amount in (requests + extra).items()}
    amounts |= {f"limits.{name}": limits[name] + extra[name] for name in _WITH_LIMITS if limits[name]}
    claims = (needs.claim_of({"resources": resources}) for resources, _ in containers["containers"])
    if claimed := sum(request.npus for claim in claims for request in claim):
        amounts[CLAIMED_NPUS] = claimed
    capped = ((name, min(amount, _MAX_AMOUNT)) for name, amount in amounts.items())
    return Usage(tuple(sorted(capped)), tuple(sorted(scopes.items())))


def _peak(containers: Json, field: str) -> Counter[str]:
    """An init container runs beside the sidecars before it."""
    running, peak = Counter[str](), Counter[str]()
    for resources, restart_policy in containers["initContainers"]:
        if restart_policy == "Always":
            running += _amounts(resources, field)
        else:
            peak |= running + _amounts(resources, field)
    for resources, _ in containers["containers"]:
        running += _amounts(resources, field)
    return running | peak


def _amounts(resources: Json, field: str) -> Counter[str]:
    """A request that is left out equals the limit."""
    return _parsed((resources.get("limits") or {}) | (resources.get(field) or {}))


def _parsed(quantities: Json) -> Counter[str]:
    return Counter({name: needs.amount(name, text) for name, text in quantities.items()})


def _affinity_terms(spec: Json) -> Iterator[Json]:
    for kind in ("podAffinity", "podAntiAffinity"):
        terms = (spec.get("affinity") or {}).get(kind) or {}
        yield from terms.get(REQUIRED) or ()
        for weighted in terms.get(PREFERRED) or ():
            yield weighted.get("podAffinityTerm") or {}


def _long_name(resource: str) -> str:
    return f"requests.{resource}" if resource in _WITH_LIMITS or resource.startswith("hugepages-") else resource


def _plain_name(resource: str) -> str:
    return resource.removeprefix("requests.").removeprefix("limits.")


def _counts_pods(resource: str) -> bool:
    if resource.startswith("limits."):
        return _plain_name(resource) in _WITH_LIMITS
    return resource in ("pods", OBJECT_COUNT, CLAIMED_NPUS) or (
        resource.startswith("requests.") and resource != "requests.storage"
    )
