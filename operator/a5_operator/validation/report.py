"""The result of a validation: each node's status, the findings, and the usual bandwidth of each level."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from a5_operator.validation import judge
from a5_operator.validation.findings import Finding, Scope
from a5_operator.validation.levels import BETWEEN_NODES, WITHIN_NODE, Level, Node
from a5_operator.validation.rounds import Validation
from a5_operator.validation.samples import Part, Sample


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    INCOMPLETE = "incomplete"
    NOT_TESTED = "not_tested"


@dataclass(frozen=True)
class NodeResult:
    node: Node
    status: Status
    ratios: Mapping[Level, float]
    """On each level that was measured, the bandwidth of its slowest part as a share of that part's peers'."""
    notes: tuple[str, ...]
    """What was not measured, and why."""


class Bandwidth(NamedTuple):
    """What a sound NPU, or a sound pair of NPUs, usually reached."""

    level: Level
    product: str
    link: str
    bytes_per_second: int
    samples: int


@dataclass(frozen=True)
class Report:
    nodes: tuple[NodeResult, ...]
    partners: tuple[str, ...]
    findings: tuple[Finding, ...]
    bandwidths: tuple[Bandwidth, ...]
    rounds: int
    not_compared: tuple[str, ...]
    """The uplinks that all samples of a level share. Their nodes can pass, since the cluster may have no others."""

    @property
    def passed(self) -> bool:
        return all(each.status is Status.PASSED for each in self.nodes)

    def totals(self) -> dict[Status, int]:
        counts = Counter(each.status for each in self.nodes)
        return {status: counts[status] for status in Status}

    def to_quarantine(self) -> dict[str, dict[int, str]]:
        """The reason for each NPU, by node. Partners are left alone, and so is a whole super pod."""
        found: dict[str, dict[int, str]] = defaultdict(dict)
        for finding in self.findings:
            for node in finding.nodes if finding.certain and finding.scope is not Scope.SUPER_POD else ():
                for npu in () if node.name in self.partners else finding.npus or node.physical_ids:
                    found[node.name].setdefault(npu, f"a5ctl validate: {finding.message}")
        return found

    def json_object(self) -> dict[str, object]:
        return {
            "passed": self.passed,
            "rounds": self.rounds,
            "totals": {status.value: count for status, count in self.totals().items()},
            "findings": list(map(_finding_json, self.findings)),
            "nodes": list(map(_node_json, self.nodes)),
            "partners": self.partners,
            "bandwidths": [each._asdict() for each in self.bandwidths],
            "not_compared": self.not_compared,
        }


def _finding_json(finding: Finding) -> dict[str, object]:
    first = finding.nodes[0]
    return {
        "scope": finding.scope,
        "problem": finding.problem,
        "level": finding.level,
        "certain": finding.certain,
        "super_pod": first.super_pod,
        "rack": None if finding.scope is Scope.SUPER_POD else first.rack,
        "nodes": [node.name for node in finding.nodes],
        "npus": finding.npus,
        "ratio": finding.ratio and round(finding.ratio, 3),
        "message": finding.message,
    }


def _node_json(result: NodeResult) -> dict[str, object]:
    place = {"name": result.node.name, "super_pod": result.node.super_pod, "rack": result.node.rack}
    ratios = {level.value: round(ratio, 3) for level, ratio in result.ratios.items()}
    return place | {"status": result.status, "ratios": ratios, "notes": result.notes}


def of(run: Validation) -> Report:
    failed = run.failed
    open_nodes = set(run.selected) - failed
    found = tuple(each for each in run.findings if each.certain or each.nodes[0].name in open_nodes)
    doubted = {node.name for finding in found for node in finding.nodes}
    ratios, compared = _measured(run)
    nodes = [run.nodes.get(node.name, node) for node in run.cluster if node.name in run.selected]
    expected = {level: _with_neighbours(run, level) for level in BETWEEN_NODES}
    results = []
    for node in sorted(nodes, key=lambda n: (n.super_pod is None, n.super_pod, n.rack is None, n.rack, n.name)):
        own = ratios[node.name]
        levels = [*node.inner_levels, *(level for level in BETWEEN_NODES if node.name in expected[level])]
        notes: tuple[str, ...] = (run.not_tested[node.name],) if node.name in run.not_tested else ()
        if node.name in doubted:
            status = Status.FAILED if node.name in failed else Status.INCONCLUSIVE
        else:
            notes = notes or tuple(_gaps(node, levels, own, compared[node.name]))
            status = Status.PASSED if not notes else Status.INCOMPLETE if own else Status.NOT_TESTED
        results.append(NodeResult(node, status, own, notes))
    partners = tuple(sorted(run.nodes.keys() - set(run.selected)))
    return Report(tuple(results), partners, found, tuple(_bandwidths(run)), run.rounds_run, tuple(_shared_uplinks(run)))


def _measured(run: Validation) -> tuple[dict[str, dict[Level, float]], dict[str, set[Level]]]:
    """Returns each node's lowest ratio on each level, and the levels on which it was compared with other nodes."""
    ratios: dict[str, dict[Level, float]] = defaultdict(dict)
    compared = defaultdict(set)
    for level in Level:
        for part, assessment in run.assessed[level].items():
            if assessment.ratio is not None:
                own = ratios[part.node]
                own[level] = min(own.get(level, assessment.ratio), assessment.ratio)
            if assessment.compared and (level is Level.MEMORY or part == Part(part.node)):
                compared[part.node].add(level)
    return ratios, compared


def _with_neighbours(run: Validation, level: Level) -> set[str]:
    """The nodes for which the cluster has a possible partner on this level, whether or not that is idle."""
    units = defaultdict(set)
    for node in run.cluster:
        if node.pool(level) is not None:
            units[node.product, node.domain(level)].add(node.unit(level))
    return {node.name for node in run.nodes.values() if units[node.product, node.domain(level)] - {node.unit(level)}}


def _gaps(node: Node, levels: list[Level], ratios: Mapping[Level, float], compared: set[Level]) -> Iterator[str]:
    for level in levels:
        words = level.words.capitalize()
        if level not in ratios and node.network(level) is None:
            yield f"{words} was not measured: the node lacks a scale-out address."
        elif level not in ratios:
            yield f"{words} was not measured: too few idle, sound nodes with its chip and driver could be its partner."
        elif level not in compared:
            peer = "node" if level in WITHIN_NODE else "pair of nodes"
            yield f"{words} was correct, but there was no other {peer} to compare its bandwidth with."


def levels_without_peers(run: Validation) -> list[Level]:
    """Returns the levels on which too few nodes take part for some selected node to pass. It needs no measurement."""
    return [level for level in BETWEEN_NODES if not _all_have_peers(run, level)]


def _all_have_peers(run: Validation, level: Level) -> bool:
    """A node needs a partner, and a pair of which it is no part."""
    pools: dict[Hashable, dict[Hashable, Counter[Hashable]]] = defaultdict(lambda: defaultdict(Counter))
    for node in run.nodes.values():
        if (pool := node.pool(level)) is not None:
            pools[node.peers(level)][pool][node.unit(level)] += 1
    with_pairs = {peers: sum(len(units) > 1 for units in own.values()) for peers, own in pools.items()}
    for node in map(run.nodes.__getitem__, _with_neighbours(run, level).intersection(run.selected)):
        units = pools[node.peers(level)][node.pool(level)]
        if len(units) < 2 or (len(units), units[node.unit(level)], with_pairs[node.peers(level)]) == (2, 1, 1):
            return False
    return True


def _shared_uplinks(run: Validation) -> Iterator[str]:
    for level in (Level.SUPER_POD, Level.SCALE_OUT):
        uplinks: dict[Hashable, list[set[str]]] = defaultdict(list)
        for sample in run.samples[level]:
            if sample.error is None and not sample.ends[0].npus:
                ends = [run.nodes[part.node] for part in sample.ends]
                uplinks[ends[0].peers(level)].append({name for node in ends if (name := _uplink(node, level))})
        for each in uplinks.values():
            if shared := sorted(set.intersection(*each)):
                yield (
                    f"{level.words.capitalize()} always went through {' and '.join(shared)}, so a slow uplink there "
                    "would slow every pair alike. Check its usual bandwidth against the rated one."
                )


def _uplink(node: Node, level: Level) -> str | None:
    """Names the rack or super pod that the node's traffic leaves on this level."""
    if level is Level.SCALE_OUT and node.has_ub:
        return f"super pod {node.super_pod}"
    return None if node.rack is None else node.rack_name


def _bandwidths(run: Validation) -> Iterator[Bandwidth]:
    for level in Level:
        groups: dict[tuple[str, str, Hashable], list[Sample]] = defaultdict(list)
        for sample in run.samples[level]:
            if sample.error is None and len(sample.ends[0].npus) == 1:
                node = run.nodes[sample.ends[0].node]
                groups[node.product, sample.link, node.peers(level)].append(sample)
        for (product, link, _), samples in sorted(groups.items(), key=lambda item: item[0][:2]):
            yield Bandwidth(level, product, link, int(judge.usual_speed(samples, run.tolerance)), len(samples))
