"""Pod affinity, topology spread, and the preferred forms of those and of node affinity."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from a5_operator.api.meta import Json
from a5_operator.workloads import selectors
from a5_operator.workloads.selectors import HOSTNAME, NodeTerm, Requirement, Selector, matches

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
MAX_WEIGHT = 100
NOTHING = (Requirement("", "In", ()),)
"""A selector that matches no pod."""

Namespaces = Mapping[str, Mapping[str, str]]
"""The labels of each namespace."""


class PodAffinityTerm(NamedTuple):
    """The pods that a pod must, or must not, share a topology domain with."""

    selector: Selector
    namespaces: tuple[str, ...] | None
    """None for any."""
    topology_key: str = HOSTNAME
    namespace_selector: Selector = ()
    """Unless it is empty, the namespaces that it matches count too."""

    def applies(self, namespace: str, labels: Mapping[str, str], known: Namespaces) -> bool:
        return self.covers(namespace, known) and matches(self.selector, labels)

    def covers(self, namespace: str, known: Namespaces) -> bool:
        if self.namespaces is None or namespace in self.namespaces:
            return True
        return bool(self.namespace_selector) and matches(
            self.namespace_selector, known.get(namespace) or {"kubernetes.io/metadata.name": namespace}
        )


class SpreadConstraint(NamedTuple):
    """It counts the pods of the pod's own namespace."""

    selector: Selector
    topology_key: str
    max_skew: int
    min_domains: int = 1
    honours_affinity: bool = True
    """Nodes that the pod does not select are in no domain."""
    honours_taints: bool = False


class Preference(NamedTuple):
    weight: int
    rule: NodeTerm | PodAffinityTerm | SpreadConstraint | None
    """None stands for keeping off nodes with an untolerated PreferNoSchedule taint."""
    anti: bool = False


def label_keys(spec: Json) -> set[str]:
    """Returns the keys of the pod's own labels whose values its terms take over."""
    bodies = list(spec.get("topologySpreadConstraints") or ())
    for kind in ("podAffinity", "podAntiAffinity"):
        found = (spec.get("affinity") or {}).get(kind) or {}
        bodies += [
            *(found.get(REQUIRED) or ()),
            *(each.get("podAffinityTerm") or {} for each in found.get(PREFERRED) or ()),
        ]
    return {
        key for body in bodies for field in ("matchLabelKeys", "mismatchLabelKeys") for key in body.get(field) or ()
    }


def required(affinity: Json | None, namespace: str, labels: Mapping[str, str]) -> tuple[PodAffinityTerm, ...]:
    return tuple(_pod_term(body, namespace, labels) for body in (affinity or {}).get(REQUIRED) or ())


def spread(bodies: Iterable[Json], action: str, labels: Mapping[str, str]) -> tuple[SpreadConstraint, ...]:
    return tuple(
        SpreadConstraint(
            _selector(body, labels) or NOTHING,  # Here the scheduler counts no pod for an empty selector either.
            body.get("topologyKey", ""),
            body.get("maxSkew") or 1,
            body.get("minDomains") or 1,
            body.get("nodeAffinityPolicy") != "Ignore",
            body.get("nodeTaintsPolicy") == "Honor",
        )
        for body in bodies
        if body.get("whenUnsatisfiable") == action
    )


def preferences(spec: Json, namespace: str, labels: Mapping[str, str]) -> Iterator[Preference]:
    affinity = spec.get("affinity") or {}
    for each in (affinity.get("nodeAffinity") or {}).get(PREFERRED) or ():
        yield from (
            Preference(each.get("weight", 1), term) for term in selectors.node_terms([each.get("preference") or {}])
        )
    for kind in ("podAffinity", "podAntiAffinity"):
        for each in (affinity.get(kind) or {}).get(PREFERRED) or ():
            term = _pod_term(each.get("podAffinityTerm") or {}, namespace, labels)
            yield Preference(each.get("weight", 1), term, anti=kind == "podAntiAffinity")
    constraints = spread(spec.get("topologySpreadConstraints") or (), "ScheduleAnyway", labels)
    yield from (Preference(MAX_WEIGHT, constraint) for constraint in constraints)


def _pod_term(body: Json, namespace: str, labels: Mapping[str, str]) -> PodAffinityTerm:
    named, chosen = tuple(body.get("namespaces") or ()), selectors.label_selector(body.get("namespaceSelector"))
    namespaces = None if chosen == () else named if named or chosen else (namespace,)
    return PodAffinityTerm(_selector(body, labels), namespaces, body.get("topologyKey", ""), chosen or ())


def _selector(body: Json, labels: Mapping[str, str]) -> Selector:
    """The API server merges the label keys into a pod's selectors, but not into a template's."""
    if (written := selectors.label_selector(body.get("labelSelector"))) is None:
        return NOTHING
    taken_over = [
        Requirement(key, operator, (labels[key],))
        for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn"))
        for key in body.get(field) or ()
        if key in labels
    ]
    return tuple(dict.fromkeys((*written, *taken_over)))
