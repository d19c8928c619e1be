"""Label selectors and node selector terms."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from a5_operator.api.meta import Json

HOSTNAME = "kubernetes.io/hostname"


class Requirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...]

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("In", "NotIn"):
            return (value in self.values) == (self.operator == "In")
        if self.operator in ("Exists", "DoesNotExist"):
            return (value is not None) == (self.operator == "Exists")
        try:
            difference = int(value or "") - int(self.values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if self.operator == "Gt" else difference < 0


Selector = tuple[Requirement, ...]


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    for requirement in selector:  # noqa: SIM110 - This runs for every node, and all() takes twice as long.
        if not requirement.holds(labels):
            return False
    return True


class NodeTerm(NamedTuple):
    labels: Selector
    fields: Selector

    def holds(self, name: str, labels: Mapping[str, str]) -> bool:
        return matches(self.labels, labels) and (not self.fields or matches(self.fields, {"metadata.name": name}))


def of(expressions: Iterable[Json] | None, labels: Mapping[str, str] | None = None) -> Selector:
    exact = (Requirement(key, "In", (value,)) for key, value in sorted((labels or {}).items()))
    listed = (
        Requirement(e.get("key", ""), e.get("operator", ""), tuple(e.get("values") or ())) for e in expressions or ()
    )
    return (*exact, *listed)


def label_selector(body: Json | None) -> Selector | None:
    """An absent selector matches nothing, and an empty one everything."""
    return None if body is None else of(body.get("matchExpressions"), body.get("matchLabels"))


def node_terms(bodies: Iterable[Json]) -> tuple[NodeTerm, ...]:
    """An empty term matches no node, so it is left out."""
    terms = (NodeTerm(of(term.get("matchExpressions")), of(term.get("matchFields"))) for term in bodies)
    return tuple(term for term in terms if any(term))


def as_query(selector: Selector) -> str:
    """Writes a label selector as a list request takes it. The API server has validated its keys and values."""
    forms = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}
    return ",".join(forms[each.operator].format(each.key, ",".join(each.values)) for each in selector)
