"""Decides which nodes' agents are down, from their Leases and from what kubelet reports.

No timestamp in a Lease is read, since a node's clock may be wrong. An agent is silent for as long as the operator has
waited between checks that found the same version of its Lease.
"""

from collections.abc import Iterable
from typing import NamedTuple

from a5_operator.api import keys, meta, npunode
from a5_operator.api.meta import Condition
from a5_operator.api.reasons import Reason
from a5_operator.placement import nodeinfo
from a5_operator.placement.nodeinfo import Node
from a5_operator.placement.nodes import NPUNodeInfo

DEFAULT_CHECK_SECONDS = 10
_DISCONNECTED_SECONDS = 30
"""The limit for an agent that sends no heartbeat. Kubelet takes up to 10 s more to report that it is disconnected."""

_PAUSED = meta.condition(
    npunode.READY,
    False,
    Reason.AGENT_PAUSED,
    f"The agent is paused. To start it again, remove the node's label {keys.PAUSED}.",
)
_GONE = meta.condition(
    npunode.READY,
    False,
    Reason.AGENT_GONE,
    "The agent is not running. Check its pod, and the chart values agent.tolerations and agent.nodeSelector; "
    "`a5ctl doctor` names the cause.",
)
_SILENT = meta.condition(
    npunode.READY,
    False,
    Reason.AGENT_SILENT,
    "The agent has stopped renewing its Lease, so it is frozen or cannot reach the API server. Read its log, and "
    "delete its pod to restart it.",
)
_SILENT_OR_GONE = meta.condition(
    npunode.READY,
    False,
    Reason.AGENT_SILENT,
    "The agent has stopped renewing its Lease, so it is not running, is frozen or cannot reach the API server. "
    "`a5ctl doctor` names the cause.",
)
"""Without the device plugin, kubelet does not show whether the agent's process is there."""
_NODE_LOST = meta.condition(
    npunode.READY,
    False,
    Reason.AGENT_SILENT,
    "The agent has stopped renewing its Lease, and the Node is not Ready. Check the node's power, network and kubelet.",
)


class Silence(NamedTuple):
    """For how long the checks have seen no sign of an agent's life."""

    lease_version: str | None
    is_marked: bool
    """An agent that removes the operator's mark from its NPUNode is alive too."""
    seconds: float = 0


def seconds_between_checks(npu_nodes: Iterable[NPUNodeInfo]) -> float:
    halves = (npu_node.heartbeat_seconds / 2 for npu_node in npu_nodes if npu_node.heartbeat_seconds)
    return min(halves, default=DEFAULT_CHECK_SECONDS)


def observe(
    before: Silence | None, waited: float, node: Node, npu_node: NPUNodeInfo, lease_version: str | None
) -> Silence | None:
    """Adds one check, made `waited` seconds after the last. Returns None if no sign of life is expected."""
    if node.is_paused or not (npu_node.heartbeat_seconds or _is_disconnected(node, npu_node)):
        return None
    is_marked = npu_node.agent_down is not None
    if before is None or before.lease_version != lease_version or before.is_marked != is_marked:
        return Silence(lease_version, is_marked)
    return Silence(lease_version, is_marked, before.seconds + waited)


def mark(silence: Silence | None, node: Node, npu_node: NPUNodeInfo) -> Condition | None:
    """Returns the Ready condition to write into the NPUNode, or None to leave it as it is.

    Only the agent removes a mark. It does so in every release, since it rewrites a status that is not its own.
    """
    if not (npu_node.hardware.npus or keys.PRODUCT in node.labels):
        return None  # A node without NPUs needs no agent.
    limit = npunode.LEASE_PERIODS * (npu_node.heartbeat_seconds or 0) or _DISCONNECTED_SECONDS
    if node.is_paused:
        wanted = _PAUSED
    elif silence is None or silence.seconds < limit:
        return None
    elif _is_disconnected(node, npu_node):
        wanted = _GONE
    elif node.lost_since is not None:
        wanted = _NODE_LOST
    else:
        wanted = _SILENT if npu_node.hardware.interface is npunode.Interface.DEVICE_PLUGIN else _SILENT_OR_GONE
    return None if npu_node.agent_down and npu_node.agent_down.message == wanted.message else wanted


def _is_disconnected(node: Node, npu_node: NPUNodeInfo) -> bool:
    """Kubelet offers none of the healthy NPUs, and the agent has reported no reason for that."""
    is_explained = npu_node.problem is not None and npu_node.agent_down is None
    return nodeinfo.is_disconnected(node, npu_node.hardware) and not is_explained
