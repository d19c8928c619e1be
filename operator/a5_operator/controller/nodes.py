"""An NPUNode as the operator keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from a5_operator import documents
from a5_operator.api import npunode
from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.levels import NodeFabric


@dataclass(frozen=True)
class NodeView:
    fabric: NodeFabric
    expected_npus: int = 0
    allocations: Mapping[str, tuple[PhysicalId, ...]] = field(default_factory=dict)
    """By pod UID."""
    problem: str | None = None
    """Why no new table may rest on this node."""


def parse(body: Json) -> NodeView:
    """A malformed NPUNode is a problem of that node alone."""
    try:
        node = documents.validate(npunode.NPUNode, body)
        fabric = node.fabric()
    except UserError as error:
        return NodeView(NodeFabric(body["metadata"]["name"], ()), problem=f"is malformed: {error}")
    problem = node.status.problem
    if not all(level.reach for npu in fabric.npus for level in npu.levels):
        problem = "is malformed: a level has no reach, so its links cannot be checked"
    allocations = {found.pod_uid: tuple(sorted(found.npus)) for found in node.status.allocations}
    return NodeView(fabric, node.status.summary.npus, allocations, problem)
