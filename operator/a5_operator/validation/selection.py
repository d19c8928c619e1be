"""Which nodes are validated, which cannot be, and which nodes outside the selection serve as their partners."""

import fnmatch
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass

from a5_operator.api import keys
from a5_operator.api.npunode import Fault, Interface
from a5_operator.api.settings import ScaleOut
from a5_operator.errors import UserError, listed, quoted
from a5_operator.fabric.faults import Handling
from a5_operator.fabric.ids import device_name
from a5_operator.fabric.levels import Network
from a5_operator.health.agent_faults import QUARANTINES
from a5_operator.placement.nodeinfo import CORDONED, Hardware, NodeInfo, is_disconnected
from a5_operator.validation.levels import BETWEEN_NODES, Node
from a5_operator.workloads.needs import Taint

_MIN_PARTNERS = 2
"""One slow pair does not say which end is slow, so a node needs two partners."""


@dataclass(frozen=True)
class Selection:
    """A node must match each filter that is given, and any one of that filter's values."""

    patterns: tuple[str, ...] = ()
    racks: tuple[int, ...] = ()
    super_pods: tuple[int, ...] = ()

    def of(self, nodes: Sequence[Node]) -> list[Node]:
        """Raises UserError for a value that matches nothing, so that a misspelt node is not taken to have passed."""
        found = [
            node
            for node in nodes
            if (not self.patterns or any(fnmatch.fnmatchcase(node.name, each) for each in self.patterns))
            and (not self.racks or node.rack in self.racks)
            and (not self.super_pods or node.super_pod in self.super_pods)
        ]
        names = [node.name for node in found]
        unmatched = [f"--node {quoted(each)}" for each in self.patterns if not fnmatch.filter(names, each)]
        unmatched += [f"--rack {each}" for each in self.racks if all(node.rack != each for node in found)]
        unmatched += [f"--super-pod {n}" for n in self.super_pods if all(node.super_pod != n for node in found)]
        if unmatched:
            raise UserError(f"no node with NPUs matches {listed(unmatched)}; see `a5ctl topology --detail`")
        if not found:
            raise UserError("the cluster has no node with NPUs; see `a5ctl doctor`")
        for rack in () if self.super_pods else self.racks:
            if len(owners := {node.super_pod for node in found if node.rack == rack}) > 1:
                raise UserError(f"{len(owners)} super pods have a rack {rack}; add --super-pod")
        return found


def node_of(info: NodeInfo, scale_out: ScaleOut) -> Node:
    hardware, labels = info.hardware, info.node.labels
    super_pod, rack = hardware.super_pod, hardware.rack
    if not hardware.npus:  # Without a report, the labels keep where the node last stood.
        super_pod, rack = _number(labels.get(keys.SUPER_POD_LABEL)), _number(labels.get(keys.RACK_LABEL))
    return Node(
        name=info.node.name,
        product=labels.get(keys.PRODUCT, ""),
        npus=hardware.npus,
        super_pod=super_pod,
        rack=rack,
        stack=hardware.stack,
        has_ub=super_pod is not None and Network.UB in hardware.networks,
        scale_out=next((network for network in scale_out.candidates if network in hardware.networks), None),
        chip="".join(hardware.kind[2:]),
        software=hardware.kind[:2],
        ids=tuple(sorted(hardware.healthy)) if is_healthy(info) else (),
        uses_claims=hardware.interface is Interface.DRA,
    )


def _number(label: str | None) -> int | None:
    return int(label) if label and label.isdecimal() else None


def is_healthy(info: NodeInfo) -> bool:
    return len(info.hardware.healthy) == info.hardware.npus


def obstacle(info: NodeInfo, faults: Iterable[Fault] = ()) -> str | None:
    """Why the node cannot be validated now. A cordon, a taint or a quarantine is no obstacle."""
    if (unfit := info.node.unfit) and unfit != CORDONED:
        return f"The Node is {unfit.reason}{unfit.detail and ': '}{unfit.detail}."
    if found := defect(info.hardware, faults):
        return found
    if info.hardware.shared:
        return "Some of its NPUs are shared, and validation needs all of them whole."
    if pods := [pod for pod in info.pods if (pod.needs.npus or pod.held) and not pod.terminated]:
        return "A job is planned onto it." if all(pod.reserved for pod in pods) else "Its NPUs are in use."
    if info.hardware.interface is Interface.NONE:
        return "It offers NPUs to no new pod. See its NPUNode's condition InterfaceReady."
    if is_healthy(info) and is_disconnected(info.node, info.hardware):
        return "Kubelet offers no NPUs. Check that the agent runs there."
    return None


def defect(hardware: Hardware, faults: Iterable[Fault]) -> str | None:
    """What the NPUNode says against validating the node."""
    if unfit := hardware.unfit:
        return f"It is a node {unfit.reason}{unfit.detail and ': '}{unfit.detail.rstrip('.')}."
    healthy = hardware.healthy
    for fault in faults if len(healthy) < hardware.npus else ():
        harmless = fault.code in QUARANTINES or fault.level in (Handling.NOT_HANDLED, Handling.SUB_HEALTH)
        if fault.npu not in healthy and not harmless:
            where = "The node" if fault.npu is None else device_name(fault.npu)
            return f"{where} is unhealthy, with fault {fault.code}."
    return None


def can_be_partner(info: NodeInfo, shared: Container[Taint]) -> bool:
    """A partner is idle and in service. A taint that it does not share with a selected node may keep it for others."""
    is_open = all(taint in shared for taint in info.node.taints)
    return is_open and is_healthy(info) and not (info.node.unfit or info.hardware.suspects or obstacle(info))


def partners(selected: Sequence[Node], idle: Sequence[Node]) -> list[Node]:
    """Chooses the nodes that the selected ones need as partners, and as peers to be compared with."""
    chosen: dict[str, Node] = {}
    idle = sorted(idle, key=lambda node: (node.super_pod or 0, node.rack or 0, node.stack or "", node.name))
    for level in BETWEEN_NODES:
        pools: dict[Hashable, Counter[Hashable]] = defaultdict(Counter)
        for node in selected:
            if (pool := node.pool(level)) is not None:
                pools[pool][node.unit(level)] += 1
        others: dict[Hashable, dict[Hashable, list[Node]]] = defaultdict(lambda: defaultdict(list))
        for node in idle:
            if (pool := node.pool(level)) in pools and node.unit(level) not in pools[pool]:
                others[pool][node.unit(level)].append(node)
        for pool, units in pools.items():
            # Three units are enough to tell which of them is slow.
            wanted = max(*units.values(), _MIN_PARTNERS) if len(units) < 3 else 0
            chosen |= {node.name: node for node in _two_of_each(others[pool].values())[:wanted]}
    return list(chosen.values())


def _two_of_each(units: Iterable[list[Node]]) -> list[Node]:
    """Spreads over the units two at a time, so that those two can be a pair on the level below."""
    turns = itertools.zip_longest(*([nodes[at : at + 2] for at in range(0, len(nodes), 2)] for nodes in units))
    return [node for turn in turns for two in turn for node in two or ()]
