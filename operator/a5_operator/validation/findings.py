"""Names what is at fault on one level: an NPU, a link, a node, a rack or a super pod."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from a5_operator.errors import counted, listed
from a5_operator.fabric.ids import PhysicalId, device_name
from a5_operator.validation.judge import Assessment
from a5_operator.validation.levels import Level, Node
from a5_operator.validation.samples import Part, Problem

_MOST = 0.75
"""A node, rack or super pod is named as a whole if this share of its measured parts has one problem."""
_TOO_MANY_FOR_CHANCE = 4


class Scope(StrEnum):
    NPU = "npu"
    LINK = "link"
    NODE = "node"
    RACK = "rack"
    SUPER_POD = "super_pod"


@dataclass(frozen=True)
class Finding:
    scope: Scope
    problem: Problem
    level: Level
    certain: bool
    nodes: tuple[Node, ...]
    npus: tuple[int, ...] = ()
    ratio: float | None = None
    detail: str = ""

    @property
    def _npu_names(self) -> list[str]:
        return [device_name(PhysicalId(npu)) for npu in self.npus]

    @property
    def subject(self) -> str:
        node = self.nodes[0]
        npus = self._npu_names
        return {
            Scope.NPU: f"{node.name} {''.join(npus)}",
            Scope.LINK: f"{node.name}, between {' and '.join(npus)}",
            Scope.NODE: node.name,
            Scope.RACK: f"{node.rack_name} ({counted(len(self.nodes), 'node')})",
            Scope.SUPER_POD: f"super pod {node.super_pod} ({counted(len(self.nodes), 'node')})",
        }[self.scope]

    @property
    def message(self) -> str:
        what = {
            Problem.SLOW: f"runs at {self.ratio or 0:.0%} of its peers' bandwidth",
            Problem.WRONG: "returns wrong data" if self.level is Level.MEMORY else "gives wrong sums",
            Problem.FAILED: "fails",
        }[self.problem]
        where = f" on {listed(self._npu_names)}" if self.scope is Scope.NODE and self.npus else ""
        doubt = "" if self.certain else "The rounds could not show that this node is the cause."
        return " ".join(filter(None, (f"{self.level.words.capitalize()} {what}{where}.", doubt, self.detail)))


def of_level(
    level: Level, assessed: Mapping[Part, Assessment], nodes: Mapping[str, Node], cluster: Collection[Node]
) -> list[Finding]:
    """`assessed` has the parts of nodes that are peers, and `cluster` every node, whether it was measured or not."""
    by_node: dict[str, dict[Part, Assessment]] = defaultdict(dict)
    for part, assessment in sorted(assessed.items()):
        by_node[part.node][part] = assessment
    measured = [nodes[name] for name in by_node]
    has_sound_peer = any(assessment.problem is None for assessment in assessed.values())
    found = []
    for problem in Problem:
        own = [each for name, parts in by_node.items() for each in _of_node(level, problem, nodes[name], parts)]
        if own and has_sound_peer:
            own = _merged(own, Scope.SUPER_POD, lambda node: node.super_pod, measured, cluster)
            own = _merged(own, Scope.RACK, lambda node: node.domain(Level.RACK), measured, cluster)
        found += own
    return found


def _of_node(level: Level, problem: Problem, node: Node, parts: Mapping[Part, Assessment]) -> Iterator[Finding]:
    affected = {part.npus: assessment for part, assessment in parts.items() if assessment.problem is problem}
    npus = tuple(ids[0] for ids in affected if len(ids) == 1)
    is_whole = len(npus) >= _MOST * node.npus
    # A faulty NPU also shows in its links and in the all-reduce of its whole node, so the smallest part is named.
    for size, scope in () if is_whole else ((1, Scope.NPU), (2, Scope.LINK)):
        if named := {ids: each for ids, each in affected.items() if len(ids) == size and each.certain}:
            for ids, each in named.items():
                yield Finding(scope, problem, level, True, (node,), ids, each.ratio, each.message)
            return
    if affected:
        certain = any(each.certain for each in affected.values())
        ratio = _median([each.ratio for each in affected.values()])
        message = next(iter(affected.values())).message
        yield Finding(Scope.NODE, problem, level, certain, (node,), () if is_whole or certain else npus, ratio, message)


def _merged(
    findings: list[Finding],
    scope: Scope,
    group_of: Callable[[Node], Hashable],
    measured: Sequence[Node],
    cluster: Collection[Node],
) -> list[Finding]:
    """Replaces the findings about most nodes of a rack or a super pod with one about the whole."""
    groups: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[group_of(finding.nodes[0]) if finding.scope is Scope.NODE else None].append(finding)
    measured_in, size_of = Counter(map(group_of, measured)), Counter(map(group_of, cluster))
    result = []
    for group, own in groups.items():
        nodes = tuple(node for finding in own for node in finding.nodes)
        is_most = len(own) >= _MOST * measured_in[group] and 2 * len(own) > size_of[group]
        # Two nodes that are slow with each other may be one slow node.
        is_sure = len(own) >= (2 if all(finding.certain for finding in own) else _TOO_MANY_FOR_CHANCE)
        is_one_rack = scope is Scope.SUPER_POD and len({node.domain(Level.RACK) or node.name for node in nodes}) == 1
        if group is not None and is_most and is_sure and not is_one_rack:
            ratio = _median([finding.ratio for finding in own])
            result.append(replace(own[0], scope=scope, certain=True, nodes=nodes, npus=(), ratio=ratio))
        else:
            result += own
    return result


def _median(ratios: list[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.median(known) if known else None
