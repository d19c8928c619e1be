"""The taint with which `a5ctl validate` reserves a node. It has a deadline, after which the node's agent removes it."""

import re
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json


class ValidationTaint(NamedTuple):
    run: str
    """The id of the run, which its Jobs and pods have as a label."""
    until: int
    """Unix seconds."""

    @classmethod
    def of(cls, node: Json) -> "ValidationTaint | None":
        """A taint whose value cannot be read counts as expired."""
        for taint in _taints(node):
            if taint["key"] == keys.VALIDATION:
                match = re.fullmatch(r"([a-z0-9]+)\.([0-9]{1,11})", taint.get("value") or "")
                return cls(match[1], int(match[2])) if match and taint["effect"] == "NoSchedule" else cls("", 0)
        return None


def taint_patch(node: Json, taint: ValidationTaint | None) -> Json:
    """A patch that sets or removes the taint. It replaces the whole list, so it fails if the Node has changed."""
    taints = [each for each in _taints(node) if each["key"] != keys.VALIDATION]
    if taint is not None:
        taints.append({"key": keys.VALIDATION, "value": f"{taint.run}.{taint.until}", "effect": "NoSchedule"})
    return {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}, "spec": {"taints": taints or None}}


def _taints(node: Json) -> list[Json]:
    return (node.get("spec") or {}).get("taints") or []
