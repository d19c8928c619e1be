"""Reads the NPUs that an administrator names on the command line, such as `0,2,4-7` or `all`."""

import re
import unicodedata
from collections.abc import Sequence

from a5_operator.api.meta import Json
from a5_operator.errors import UserError, listed, quoted
from a5_operator.fabric.ids import MAX_DEVICE_ID, PhysicalId, device_name

_RANGE = re.compile("(?:npu-?)?([0-9]{1,2})(?:-(?:npu-?)?([0-9]{1,2}))?")
# A Chinese keyboard has commas of its own, and text that is copied from a document has en dashes.
_SEPARATOR = re.compile(r"[\s,\N{IDEOGRAPHIC COMMA}]+")
_DASH = re.compile(r"\s*(?:[-~\N{EN DASH}]|\.\.)\s*")


def parse(arguments: Sequence[str]) -> frozenset[PhysicalId] | None:
    """Returns None for all of the node's NPUs."""
    text = _DASH.sub("-", unicodedata.normalize("NFKC", " ".join(arguments)).lower())
    parts = list(filter(None, _SEPARATOR.split(text))) or [text]
    npus = frozenset(npu for part in parts if part != "all" for npu in _range(part))
    if npus and "all" in parts:
        raise UserError("give either all or some physical ids, and not both")
    return npus or None


def _range(text: str) -> list[PhysicalId]:
    match = _RANGE.fullmatch(text)
    if match is None or max(first := int(match[1]), last := int(match[2] or match[1])) > MAX_DEVICE_ID:
        raise UserError(
            f"NPU must be a physical id from 0 to {MAX_DEVICE_ID}, as 3 or npu-3, a range such as 0-3, or all; "
            f"found {quoted(text)}"
        )
    if first > last:
        raise UserError(f"the range {quoted(text)} runs backwards; write {last}-{first}")
    return list(map(PhysicalId, range(first, last + 1)))


def on_node(choice: frozenset[PhysicalId] | None, npu_node: Json) -> list[PhysicalId]:
    """Returns the chosen NPUs in order. Raises UserError if the node is known not to have one of them."""
    name, status = npu_node["metadata"]["name"], npu_node.get("status", {})
    known = {npu["physicalId"] for npu in status.get("npus", ())}
    expected = status.get("summary", {}).get("npus", 0)
    # While the driver lists fewer NPUs than expected, any id may belong to a missing one.
    is_whole = bool(known) and len(known) >= expected
    if choice is None:
        if not (known or expected):
            raise UserError(f"node {name} has reported no NPUs, so name them by their ids, such as 0-7")
        return sorted(known if is_whole else known.union(map(PhysicalId, range(expected))))
    if is_whole and (unknown := [device_name(npu) for npu in sorted(choice - known)]):
        raise UserError(f"node {name} has no {listed(unknown)}; its NPUs are {', '.join(map(str, sorted(known)))}")
    return sorted(choice)
