"""Checks the block sizes and the UB memory domain of a gang whose nodes someone else chooses."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import orjson

from a5_operator.api import keys
from a5_operator.api.ranktable import Phase
from a5_operator.api.reasons import Reason
from a5_operator.api.settings import Placement
from a5_operator.errors import UserError, counted
from a5_operator.lifecycle.state import Decision, Event, State, with_warning
from a5_operator.placement.grouping import RACKS_IN_MEMORY_DOMAIN
from a5_operator.placement.nodeinfo import Hardware
from a5_operator.ranktable.build import Refused
from a5_operator.workloads import blocks, kueue, podsets
from a5_operator.workloads.gang import Gang
from a5_operator.workloads.pods import Pod


class _Rule(NamedTuple):
    """The pods of each block share a domain."""

    setting: str
    firsts: Sequence[int]
    """By pod rank, the first pod rank of its block."""
    noun: str
    domain: Callable[[Hardware], Hashable]
    """None where it is not known."""
    label: str | None
    """The node label that names the domain."""


def check(state: State, pods: Sequence[Pod]) -> None:
    """Raises Refused rather than start a job whose required blocks Kueue has broken. `pods` are in rank order."""
    if state.gang.settings.placement is not Placement.REQUIRED or not _is_kueues(pods):
        return
    rules = _rules(state, pods)
    if not rules or all(pod.phase != "Pending" for pod in pods):
        return
    if undecided := next((pod for pod in pods if pod.gated and kueue.TOPOLOGY_GATE in pod.other_gates), None):
        message = f"Kueue has yet to choose a node for pod {undecided.name}. The job's blocks are checked when it has."
        raise Refused(Reason.WAITING_FOR_GATES, message)
    # A job that an earlier release started on these nodes goes on, with a warning.
    has_run_here = [_node(pod) for pod in pods] == [allocation.node for allocation in state.status.pods]
    if not has_run_here and (broken := _broken(state, pods, rules)):
        anyway = f"To run it as it is placed, set {keys.PLACEMENT}: preferred."
        raise Refused(Reason.BLOCKS_BROKEN, f"{broken} {_advice(state, pods, rules)} {anyway}")


def add_to(decided: Decision, state: State, pods: Sequence[Pod]) -> Decision:
    """Says so when pods are released with nobody to keep their blocks, and for as long as they run with broken ones."""
    if decided.status.plan is not None or any(pod.pin for pod in pods) or not (rules := _rules(state, pods)):
        return decided
    is_asked_of_kueue = all(pod.kueue and pod.kueue.is_constrained for pod in pods) and all(r.label for r in rules)
    if any(release.pod.gated for release in decided.release) and not is_asked_of_kueue:
        message = f"Nothing makes the job's nodes meet {' and '.join(rule.setting for rule in rules)}."
        event = Event(Reason.BLOCKS_NOT_PLANNED, f"{message} {_advice(state, pods, rules)}")
        return dataclasses.replace(decided, events=(*decided.events, event))
    if decided.status.phase is Phase.READY and (broken := _broken(state, pods, rules)):
        status = with_warning(decided.status, Reason.BLOCKS_BROKEN, f"{broken} {_advice(state, pods, rules)}")
        return dataclasses.replace(decided, status=status)
    return decided


def _rules(state: State, pods: Sequence[Pod]) -> list[_Rule]:
    """The widest domain comes first. A gang that has begun to finish has none."""
    if len(pods) != state.gang.size:
        return []
    roles, rules = _roles(state.gang, pods), []
    if state.gang.settings.one_memory_domain:
        rules.append(_Rule(keys.MINDCLUSTER_MEMORY_DOMAIN, [0] * len(pods), "UB memory domain", _memory_domain, None))
    for level, (key, noun, domain, label) in enumerate(
        (
            ("super-pod-block", "super pod", _super_pod, keys.SUPER_POD_LABEL),
            ("rack-block", "rack", _rack, keys.RACK_LABEL),
        )
    ):
        if sizes := sorted({size for role in roles if (size := role.blocks[level])}):
            setting = f"{key} {' and '.join(map(str, sizes))}"
            rules.append(_Rule(setting, blocks.numbers(roles, level), noun, domain, label))
    return [rule for rule in rules if len(set(rule.firsts)) < len(pods)]


def _roles(gang: Gang, pods: Sequence[Pod]) -> list[blocks.Role]:
    """A group whose pods contradict each other is checked against the gang's own sizes."""
    try:
        return podsets.roles_by_rank(gang, pods)
    except UserError:
        return [blocks.Role(pod.name, 1, pod.npus, blocks.BlockSizes.of(gang.settings)) for pod in pods]


def _super_pod(hardware: Hardware) -> Hashable:
    return hardware.super_pod


def _rack(hardware: Hardware) -> Hashable:
    return None if hardware.rack is None else (hardware.super_pod, hardware.rack)


def _memory_domain(hardware: Hardware) -> Hashable:
    if hardware.super_pod is None or hardware.rack is None:
        return None
    return hardware.super_pod, hardware.rack // RACKS_IN_MEMORY_DOMAIN


def _is_kueues(pods: Sequence[Pod]) -> bool:
    return any(pod.kueue and pod.kueue.places for pod in pods)


def _node(pod: Pod) -> str:
    return pod.node or (pod.kueue and pod.kueue.node) or ""


def _broken(state: State, pods: Sequence[Pod], rules: list[_Rule]) -> str | None:
    """The first block that is not in one domain. Nothing is said while a pod's node is unknown."""
    nodes = list(map(_node, pods))
    if not all(node in state.npu_nodes for node in nodes):
        return None
    for rule in rules:
        domains = [rule.domain(state.npu_nodes[node].hardware) for node in nodes]
        for rank, (node, first) in enumerate(zip(nodes, rule.firsts, strict=True)):
            if node != nodes[first] and (domains[rank] is None or domains[rank] != domains[first]):
                last = first + rule.firsts.count(first) - 1
                return (
                    f"The job's nodes break {rule.setting}: pod ranks {first} to {last} must share a "
                    f"{rule.noun}, and nodes {nodes[first]} and {node} do not."
                )
    return None


def _advice(state: State, pods: Sequence[Pod], rules: list[_Rule]) -> str:
    if _is_kueues(pods):
        return f"Kueue places this job, and does not read that setting. {_kueue_fix(state, rules)}"
    if state.gang.settings.placement is Placement.OFF:
        return f"The job has {keys.PLACEMENT}: off. Remove that, or the setting."
    if any(pod.placed_by_another for pod in pods):
        return "Another scheduler places this job. Remove spec.schedulerName, or ask that scheduler for the same."
    return f"The job's {counted(len(pods), 'pod')} have no plan, so the scheduler places them one by one."


def _kueue_fix(state: State, rules: list[_Rule]) -> str:
    other_flavor = "a queue whose flavor has no topologyName"
    if not all(rule.label for rule in rules):
        return f"No node label names a UB memory domain, so use {other_flavor}."
    if len({role.set_name or role.name for role in state.gang.roles}) > 1 and not _has_one_template(state):
        return (
            f"Use {other_flavor}. Or, if no block spans roles, give each role's template {kueue.SLICE_TOPOLOGY} and "
            f"{kueue.SLICE_SIZE}."
        )
    if len(rules) == 1:
        wanted = f'{kueue.SLICE_TOPOLOGY}: {rules[0].label} and {kueue.SLICE_SIZE}: "{rules[0].firsts.count(0)}"'
    else:
        levels = [{"topology": rule.label, "size": rule.firsts.count(0)} for rule in rules]
        wanted = f"{kueue.SLICE_LEVELS}: '{orjson.dumps(levels).decode()}'"
    return f"Create it again with {wanted} among its pod template's annotations, or in {other_flavor}."


def _has_one_template(state: State) -> bool:
    """Without a leaderTemplate, a LeaderWorkerSet's group is one pod set to Kueue."""
    first, *others = state.gang.roles
    return state.gang.kind == "LeaderWorkerSet" and all(role.template == first.template for role in others)
