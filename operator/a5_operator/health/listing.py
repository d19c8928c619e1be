"""The rows of `a5ctl npu list`."""

from collections import defaultdict
from collections.abc import Iterable

from a5_operator import documents
from a5_operator.api import npunode
from a5_operator.api.meta import Json
from a5_operator.api.npunode import NPUNode, SharingStatus
from a5_operator.errors import listed
from a5_operator.fabric.faults import Handling
from a5_operator.fabric.ids import PhysicalId

HEADER = ("NODE", "NPU", "HEALTH", "POD", "FAULTS")


def rows(body: Json) -> list[Json]:
    """Returns one row for each NPU, and one without an NPU for the faults of the whole node."""
    node = documents.validate(NPUNode, body)
    status = node.status
    pods = {npu: f"{found.namespace}/{found.pod}" for found in status.allocations for npu in found.npus}
    health = {npu.physical_id: npu.health.value for npu in status.npus}
    npus = sorted({*health, *(fault.npu for fault in status.faults)}, key=lambda npu: -1 if npu is None else npu)
    down = npunode.agent_down(status.conditions)
    return [
        {
            "node": node.metadata.name,
            "npu": npu,
            "health": "Unknown" if down else "Unhealthy" if npu is None else health.get(npu, "Unhealthy"),
            "pod": None if npu is None else pods.get(npu),
            "shares": _shares(npu, status.sharing),
            "quarantined": any(fault.level == Handling.QUARANTINE for fault in status.faults if fault.npu == npu),
            "faults": [fault.json_object() for fault in status.faults if fault.npu == npu],
            "agent_down": down and {"reason": down.reason, "message": down.message},
        }
        for npu in npus or ([None] if down else [])
    ]


def _shares(npu: PhysicalId | None, sharing: SharingStatus | None) -> Json | None:
    if sharing is None or npu is None or npu not in sharing.npus:
        return None
    pods, withdrawn = list(sharing.pods_on(npu)), npu in sharing.withdrawn
    return {"total": sharing.shares_per_npu, "level": sharing.level, "pods": pods, "withdrawn": withdrawn}


def agents_down(rows: Iterable[Json]) -> list[str]:
    """Returns each cause and its fix once, with the nodes that it concerns."""
    nodes: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row["agent_down"]:
            nodes[row["agent_down"]["message"]].add(row["node"])
    return [f"{listed(sorted(names))}: {message}" for message, names in nodes.items()]


def columns(row: Json) -> tuple[object, ...]:
    faults = " ".join(f"{fault['code']} ({fault['level']}): {fault['message']}" for fault in row["faults"])
    if row["agent_down"]:
        faults = f"{row['agent_down']['reason']} {faults}".rstrip()
    return row["node"], "-" if row["npu"] is None else row["npu"], row["health"], _holders(row), faults or "-"


def _holders(row: Json) -> str:
    """An NPU that is about to be shared still has the pod that holds it whole."""
    if row["pod"] or not (shares := row["shares"]):
        return row["pod"] or "-"
    state = "withdrawn" if shares["withdrawn"] else shares["level"]
    in_use = f"{len(shares['pods'])} of {shares['total']} shares ({state})"
    return f"{in_use}: {listed(shares['pods'], 2)}" if shares["pods"] else in_use
