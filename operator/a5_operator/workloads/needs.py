"""What a pod asks of a node, by the scheduler's rules."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal, DecimalException
from typing import NamedTuple

import orjson

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.workloads import ports, selectors, terms
from a5_operator.workloads.selectors import HOSTNAME, NodeTerm, Selector, matches
from a5_operator.workloads.terms import REQUIRED, PodAffinityTerm, Preference, SpreadConstraint

_SCALES = {"n": Decimal("1e-9"), "u": Decimal("1e-6"), "m": Decimal("1e-3"), "k": Decimal(1000)}
_SCALES |= {prefix: Decimal(1000**power) for power, prefix in enumerate("MGTPE", 2)}
_SCALES |= {f"{prefix}i": Decimal(1024**power) for power, prefix in enumerate("KMGTPE", 1)}
_SPEC_FIELDS = ("nodeSelector", "tolerations", "overhead", "resources", "hostNetwork", "topologySpreadConstraints")
_CONTAINER_FIELDS = ("resources", "ports", "restartPolicy", "securityContext")
RESOLVED_REQUESTS = "npuRequests"
"""`pod_claims.resolved` adds this field to an entry of a container's `resources.claims`. It exists only in memory."""


class Taint(NamedTuple):
    key: str
    value: str
    effect: str


class Toleration(NamedTuple):
    key: str
    value: str | None
    """None for any value."""
    effect: str

    def covers(self, taint: Taint) -> bool:
        return self.key in ("", taint.key) and self.value in (None, taint.value) and self.effect in ("", taint.effect)


class ClaimRequest(NamedTuple):
    npus: int
    mesh_group: int | None = None
    """The NPUs of all requests with this number must lie in one mesh."""


@dataclass(frozen=True, slots=True)
class VolumeAffinity:
    """The nodes from which one of a pod's claims can be used."""

    hosts: Mapping[str, frozenset[str]] = field(hash=False)
    """The host names that can use it. While the claim has no volume, each has the free ones that could serve it."""
    terms: tuple[NodeTerm, ...] = ()
    """A node that matches one of them will do as well."""
    one_host: bool = False
    """The pods share the claim, and the first of them decides which host's volume it gets."""
    claim: str = field(default="", compare=False)

    def reaches(self, name: str, labels: Mapping[str, str]) -> bool:
        return labels.get(HOSTNAME) in self.hosts or any(term.holds(name, labels) for term in self.terms)

    def choices(self, name: str, labels: Mapping[str, str]) -> frozenset[str]:
        """Returns the free volumes of which the claim would use up one on this node. It is empty if it needs none."""
        found = self.hosts.get(labels.get(HOSTNAME, ""))
        return frozenset() if not found or any(term.holds(name, labels) for term in self.terms) else found


@dataclass(frozen=True, slots=True)
class Needs:
    npus: int = 0
    resources: tuple[tuple[str, int], ...] = ()
    """All but NPUs, in the units of `amount`."""
    host_ports: frozenset[str] = frozenset()
    node_selector: Selector = ()
    node_terms: tuple[NodeTerm, ...] | None = None
    """One of them must hold. None without required node affinity."""
    tolerations: tuple[Toleration, ...] = ()
    anti_affinity: tuple[PodAffinityTerm, ...] = ()
    privileged: bool = False
    job_ports: tuple[ports.PortRange, ...] = ()
    """The host's ports that its launcher and HCCL take. Only pods of the same job can share them."""
    affinity: tuple[PodAffinityTerm, ...] = ()
    spread: tuple[SpreadConstraint, ...] = ()
    preferences: tuple[Preference, ...] = ()
    enforced: tuple[Preference, ...] = ()
    """The preferences that one attempt of the planner treats as required."""
    volumes: tuple[VolumeAffinity, ...] = ()
    """A pod's spec has only the names of its claims, so `volumes.needs_of` fills this in."""
    claim: tuple[ClaimRequest, ...] = ()
    """The requests of its ResourceClaim, whose NPUs add up to `npus`. It is empty if the pod uses the device plugin."""

    def selects(self, name: str, labels: Mapping[str, str]) -> bool:
        return matches(self.node_selector, labels) and (
            self.node_terms is None or any(term.holds(name, labels) for term in self.node_terms)
        )

    def untolerated(self, taints: Iterable[Taint]) -> Taint | None:
        return next((taint for taint in taints if not any(each.covers(taint) for each in self.tolerations)), None)

    @property
    def pod_selectors(self) -> list[PodAffinityTerm | SpreadConstraint]:
        """Returns the required and preferred terms that look at other pods."""
        preferred = (rule for _, rule, _ in self.preferences if isinstance(rule, PodAffinityTerm | SpreadConstraint))
        return [*self.affinity, *self.anti_affinity, *self.spread, *preferred]

    def without_terms(self) -> "Needs":
        """Returns the part that each node can be checked for by itself, and that the pods of a job tend to share."""
        return replace(self, anti_affinity=(), affinity=(), spread=(), preferences=(), enforced=(), volumes=())

    def as_seen_by_others(self) -> "Needs":
        """Returns the part that matters to other pods once this one has a node."""
        return Needs(
            self.npus,
            self.resources,
            self.host_ports,
            anti_affinity=self.anti_affinity,
            job_ports=self.job_ports,
            claim=self.claim,
        )


def amount(resource: str, text: object) -> int:
    """A quantity, in millicores for cpu. A malformed one is 0: the API server refuses it after the webhook."""
    return _amount(str(text).strip(), resource == "cpu")


@functools.lru_cache(maxsize=1024)
def _amount(written: str, in_thousandths: bool) -> int:
    number = written.rstrip("numkKMGTPEi")
    try:
        value = min(Decimal(number), Decimal(2**63)) * _SCALES.get(written[len(number) :], 1)
        return math.ceil(max(value, Decimal(0)) * (1000 if in_thousandths else 1))
    except DecimalException:
        return 0


def _asked(container: Json) -> Json:
    resources = container.get("resources") or {}
    return (resources.get("limits") or {}) | (resources.get("requests") or {})


def requests_of(container: Json) -> Counter[str]:
    return Counter({name: amount(name, text) for name, text in _asked(container).items()})


def covering(all_needs: Iterable[Needs]) -> Needs:
    """Returns the resources and ports with which a node can take any of these pods."""
    distinct = list(dict.fromkeys(all_needs))
    resources = functools.reduce(operator.or_, (Counter(dict(found.resources)) for found in distinct))
    return Needs(
        npus=max(found.npus for found in distinct),
        resources=tuple(sorted(resources.items())),
        host_ports=frozenset[str]().union(*(found.host_ports for found in distinct)),
        privileged=any(found.privileged for found in distinct),
        job_ports=tuple(sorted({each for found in distinct for each in found.job_ports})),
        claim=max(distinct, key=lambda found: found.npus).claim,
    )


def labels_read(all_needs: Iterable[Needs]) -> list[str]:
    """Returns the keys of the pod labels that these pods' terms look at."""
    return sorted({each.key for found in all_needs for term in found.pod_selectors for each in term.selector})


def npus_of(container: Json) -> int:
    claimed = sum(request.npus for request in claim_of(container))
    return claimed + amount(keys.RESOURCE, _asked(container).get(keys.RESOURCE, 0))


def claim_of(container: Json) -> tuple[ClaimRequest, ...]:
    uses = (container.get("resources") or {}).get("claims") or ()
    return tuple(ClaimRequest(*request) for use in uses if use for request in use.get(RESOLVED_REQUESTS) or ())


def lasting_containers(spec: Json) -> Iterator[Json]:
    """The containers that keep their NPUs for the pod's life: the main ones and the sidecars."""
    yield from spec.get("containers") or ()
    yield from (found for found in spec.get("initContainers") or () if found.get("restartPolicy") == "Always")


def lasting_npus(spec: Json) -> int:
    return sum(map(npus_of, lasting_containers(spec)))


def containers(spec: Json) -> list[Json]:
    return [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]


def npu_containers(spec: Json) -> list[Json]:
    return [container for container in containers(spec) if npus_of(container) > 0]


def of(spec: Json, namespace: str, pin: str | None = None, labels: Mapping[str, str] | None = None) -> Needs:
    """`pin` is the node that the operator pinned the pod to. That is not part of the pod's own affinity."""
    relevant = {name: spec.get(name) for name in _SPEC_FIELDS}
    for group in ("initContainers", "containers"):
        relevant[group] = [{name: found.get(name) for name in _CONTAINER_FIELDS} for found in spec.get(group) or ()]
    affinity = spec.get("affinity") or {}
    node_affinity = affinity.get("nodeAffinity") or {}
    node_terms = (node_affinity.get(REQUIRED) or {}).get("nodeSelectorTerms")
    relevant["terms"] = _unpinned(node_terms) if pin and node_terms else node_terms
    relevant["affinity"] = affinity | {"nodeAffinity": {terms.PREFERRED: node_affinity.get(terms.PREFERRED)}}
    relevant["labels"] = {key: labels[key] for key in terms.label_keys(spec) if key in labels} if labels else {}
    if spec.get("hostNetwork"):
        relevant["job_ports"] = [each for found in npu_containers(spec) for each in ports.undeclared(found)]
    # The pods of a job are alike, so they share one parsed value.
    return _parse(orjson.dumps(relevant), namespace)


def _unpinned(node_terms: list[Json]) -> list[Json] | None:
    own = [term and term | {"matchFields": (term.get("matchFields") or [])[:-1]} for term in node_terms]
    return None if own == [{"matchFields": []}] else own


@functools.lru_cache(maxsize=1024)
def _parse(encoded: bytes, namespace: str) -> Needs:
    spec = orjson.loads(encoded)
    resources, labels = _total_requests(spec), spec["labels"]
    claim = next(filter(None, map(claim_of, containers(spec))), ())
    return Needs(
        npus=resources.pop(keys.RESOURCE, 0) + sum(request.npus for request in claim),
        claim=claim,
        resources=tuple(sorted(resources.items())),
        host_ports=frozenset(ports.declared(lasting_containers(spec), spec["hostNetwork"])),
        node_selector=selectors.of(None, spec["nodeSelector"]),
        node_terms=selectors.node_terms(spec["terms"]) if spec["terms"] else None,
        tolerations=tuple(
            Toleration(
                found.get("key") or "",
                None if found.get("operator") == "Exists" else found.get("value") or "",
                found.get("effect") or "",
            )
            for found in spec["tolerations"] or ()
        ),
        anti_affinity=terms.required(spec["affinity"].get("podAntiAffinity"), namespace, labels),
        affinity=terms.required(spec["affinity"].get("podAffinity"), namespace, labels),
        spread=terms.spread(spec["topologySpreadConstraints"] or (), "DoNotSchedule", labels),
        preferences=tuple(terms.preferences(spec, namespace, labels)),
        job_ports=tuple(sorted(set(map(tuple, spec.get("job_ports", ()))))),
        privileged=any((found["securityContext"] or {}).get("privileged") for found in npu_containers(spec)),
    )


def _total_requests(spec: Json) -> Counter[str]:
    """The most that the pod uses at any moment: an init container runs beside the sidecars before it."""
    running, peak = Counter[str](), Counter[str]()
    for container in spec["initContainers"]:
        if container["restartPolicy"] == "Always":
            running += requests_of(container)
        else:
            peak |= running + requests_of(container)
    for container in spec["containers"]:
        running += requests_of(container)
    return (running | peak | requests_of(spec)) + requests_of({"resources": {"requests": spec["overhead"]}})
