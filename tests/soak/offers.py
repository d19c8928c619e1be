"""What a node must offer once it is at rest. Like the checker, this imports nothing of the product."""

from dataclasses import dataclass, field

from tests.soak.checker import NODE_NPUS, condition
from tests.soak.holders import CLAIM, PLUGIN, SHARES_PER_NPU

_INTERFACES = {PLUGIN: "DevicePlugin", CLAIM: "DRA", None: "None"}


@dataclass(frozen=True)
class Node:
    """The truth, from the administrator's choices, the hardware, kubelet and the scheduler's claims."""

    chosen: str = PLUGIN
    to_share: frozenset[int] = frozenset()
    broken: frozenset[int] = frozenset()
    from_plugin: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Like the next two, it goes by the UID of a pod that is on the node and has not ended."""
    from_claims: dict[str, tuple[int, ...]] = field(default_factory=dict)
    shares: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The NPU and the slot."""

    @property
    def whole(self):
        return self.from_plugin | self.from_claims

    @property
    def interface(self):
        """It is None while a switch waits for a pod."""
        return None if (self.from_plugin if self.chosen == CLAIM else self.from_claims) else self.chosen

    @property
    def held_whole(self):
        return {npu for npus in self.whole.values() for npu in npus}

    @property
    def withdrawn(self):
        return self.to_share | {npu for npu, _ in self.shares.values()}

    def offered(self, through):
        return set(range(NODE_NPUS)) - self.broken - self.withdrawn if through == self.interface else set()

    def free(self, through):
        if through == CLAIM:
            return len(self.offered(through) - self.held_whole)
        # An NPU that is held and no longer offered counts twice, as it does for the scheduler.
        return len(self.offered(through)) - len(self.held_whole)


@dataclass(frozen=True)
class Shown:
    """What the agent has made of it."""

    npu_node: dict
    allocatable: dict[str, str]
    in_slices: list[int]
    in_share_mode: set[int]
    records: set[str]
    """The UIDs of the claims that the agent has on record."""
    cdi_files: set[str]
    """The UIDs of the claims that have one."""
    kubelet_status: dict | None = None
    """The kubelet stand-in's own counts. If `allocatable` is wrong, the saved scene shows whether the agent was."""


def falsehoods(name, node, shown, claims, may_restart):
    """`claims` has the claim's UID by its pod's UID. The containers of the pods in `may_restart` must be able to."""
    status = shown.npu_node["status"]
    sharing, waiting = status.get("sharing") or {}, node.withdrawn & node.held_whole | node.withdrawn - node.to_share
    divided = node.withdrawn - node.held_whole
    facts = {
        "allocations": ({each["podUid"]: tuple(each["npus"]) for each in status.get("allocations", ())}, node.whole),
        "healthy NPUs": (
            {npu["physicalId"] for npu in status.get("npus", ()) if npu["health"] == "Healthy"},
            set(range(NODE_NPUS)) - node.broken,
        ),
        "interface": (status.get("interface", _INTERFACES[PLUGIN]), _INTERFACES[node.interface]),
        "InterfaceReady": (
            condition(shown.npu_node, "InterfaceReady")[0],
            "Serving" if node.interface else "Switching",
        ),
        "shared NPUs": (set(sharing.get("npus", ())), set(node.withdrawn)),
        "shares in use": ({h["podUid"]: (h["npu"], h["slot"]) for h in sharing.get("holders", ())}, node.shares),
        "SharingReady": (
            condition(shown.npu_node, "SharingReady")[0],
            "WaitingForPods" if waiting else "Serving" if node.withdrawn else None,
        ),
        "allocatable NPUs": (int(shown.allocatable.get("huawei.com/npu", 0)), len(node.offered(PLUGIN))),
        "allocatable shares": (
            int(shown.allocatable.get("huawei.com/npu.shared", 0)),
            SHARES_PER_NPU * len(divided & node.to_share - node.broken),
        ),
        "NPUs in slices": (sorted(shown.in_slices), sorted(node.offered(CLAIM))),
        # No container can start on an NPU that waits for its last share to end without the agent being asked.
        "NPUs in share mode": (shown.in_share_mode - (divided - node.to_share), set(divided & node.to_share)),
        "claims on record": (shown.records, {claims[uid] for uid in node.from_claims}),
    }
    for what, (said, true) in facts.items():
        if said != true:
            yield f"{name} has the {what} {said}, and should have {true}"
    if ((reason := condition(shown.npu_node, "Ready")[0]) or "").startswith("Agent"):
        yield f"NPUNode {name} says {reason}, and its agent runs"
    for claim in shown.cdi_files - {claims[uid] for uid in node.from_claims}:
        yield f"the CDI file of claim {claim} on {name} has outlived its pod"
    for uid in node.from_claims.keys() & may_restart:
        if claims[uid] not in shown.cdi_files:
            yield f"pod {uid} on {name} has no CDI file, and so could not restart"
