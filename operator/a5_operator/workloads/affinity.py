"""Ties a pod to one node in a way that a gated pod allows, and that leaves binding to the scheduler."""

from a5_operator.api.meta import Json
from a5_operator.workloads.terms import REQUIRED


def pinned(node_affinity: Json, node: str) -> Json:
    """A gated pod may gain requirements in each term, but no new term."""
    terms = (node_affinity.get(REQUIRED) or {}).get("nodeSelectorTerms")
    pin = {"key": "metadata.name", "operator": "In", "values": [node]}
    # An empty term matches no node, and must go on doing so.
    narrowed = [term and term | {"matchFields": [*(term.get("matchFields") or ()), pin]} for term in terms or ()]
    return node_affinity | {REQUIRED: {"nodeSelectorTerms": narrowed or [{"matchFields": [pin]}]}}


def without_node_name(spec: Json) -> Json:
    """A pod with a gate may not name its node, so the name becomes affinity."""
    if not spec.get("nodeName"):
        return spec
    affinity = spec.get("affinity") or {}
    narrowed = affinity | {"nodeAffinity": pinned(affinity.get("nodeAffinity") or {}, spec["nodeName"])}
    return {key: value for key, value in spec.items() if key != "nodeName"} | {"affinity": narrowed}
