"""Draws the result in ASCII. Colour only repeats what the marks say."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from a5_operator.errors import counted, listed
from a5_operator.topology import terminal
from a5_operator.validation.findings import Finding, Scope
from a5_operator.validation.report import NodeResult, Report, Status
from a5_operator.validation.samples import Problem

_STATUS_MARKS = {Status.PASSED: ".", Status.INCONCLUSIVE: "?", Status.INCOMPLETE: "~", Status.NOT_TESTED: "-"}
_PROBLEM_MARKS = {Problem.WRONG: "W", Problem.FAILED: "F", Problem.SLOW: "S"}
_LEGEND = {".": "passed", "S": "slow", "W": "wrong data", "F": "fails", "?": "inconclusive", "~": "incomplete"}
_LEGEND["-"] = "not tested"
_STYLES = {".": "green", "-": "dim"} | dict.fromkeys("SWF", "bold reverse red") | dict.fromkeys("?~", "yellow")


def draw(report: Report, width: int) -> Iterator[Text]:
    sections = (_map(report, width), _bandwidths(report), _findings(report, width))
    for lines in filter(None, map(list, (*sections, _notes(report, width), _not_compared(report, width)))):
        yield from lines
        yield Text()
    totals = [f"{count:,} {status.replace('_', ' ')}" for status, count in report.totals().items() if count]
    yield Text(
        f"{counted(len(report.nodes), 'node')} in {counted(report.rounds, 'round')}: {', '.join(totals)}", "bold"
    )


def _marks(marks: str) -> Text:
    return Text.assemble(*((mark, _STYLES[mark]) for mark in marks))


def _npu_marks(result: NodeResult, findings: list[Finding]) -> str:
    # The other NPUs of a node that has failed have skipped the later levels.
    marks = [_STATUS_MARKS.get(result.status, "~")] * (result.node.npus or 1)
    for finding in sorted(findings, key=lambda each: -list(Problem).index(each.problem)):
        for at, npu in enumerate(result.node.physical_ids):
            if finding.certain and (finding.scope not in (Scope.NPU, Scope.LINK) or npu in finding.npus):
                marks[at] = _PROBLEM_MARKS[finding.problem]
    return "".join(marks)


def _map(report: Report, width: int) -> Iterator[Text]:
    findings = defaultdict(list)
    for finding in report.findings:
        for node in finding.nodes:
            findings[node.name].append(finding)
    marks = {each.node.name: _npu_marks(each, findings[each.node.name]) for each in report.nodes}
    each_npu, longest = len(marks) <= terminal.MOST_DETAILED_NODES, max(map(len, marks))
    for super_pod, in_super_pod in itertools.groupby(report.nodes, lambda each: each.node.super_pod):
        yield Text("In no super pod" if super_pod is None else f"Super pod {super_pod}", "bold")
        racks = []
        for rack, members in itertools.groupby(in_super_pod, lambda each: each.node.rack):
            names = [each.node.name for each in members]
            if each_npu:
                cells = (Text(f"{name:{longest}} [") + _marks(marks[name]) + "]" for name in names)
                yield from terminal.flow(cells, width, "  " if rack is None else f"  rack {rack:<3} ")
                continue
            worst = "".join(min(marks[name], key="WFS?~-.".index) for name in names)
            label = "" if rack is None else f"{rack:3}"
            racks += [Text(f"{label}[") + _marks(worst[at : at + 32]) + "]" for at in range(0, len(worst), 32)]
        yield from terminal.flow(racks, width, " ", " ")
    used = (_marks(mark) + f" {words}" for mark, words in _LEGEND.items() if any(mark in m for m in marks.values()))
    yield from terminal.flow(used, width, "A mark is an NPU:  " if each_npu else "A mark is a node, in rack[...]:  ")


def _bandwidths(report: Report) -> Iterator[Text]:
    if not report.bandwidths:
        return
    yield Text("Usual bandwidth of one NPU, or of a pair of NPUs", "bold")
    longest = max(len(each.level.words) for each in report.bandwidths)
    for each in report.bandwidths:
        about = ", ".join(filter(None, (each.product, each.link)))
        figure = f"{each.bytes_per_second / 1e9:9,.1f} GB/s"
        yield Text(terminal.escaped(f"  {each.level.words:{longest}} {figure}   {about}"))


def _paragraph(mark: str, text: str, width: int) -> Iterator[Text]:
    first, *rest = terminal.flow(map(Text, terminal.escaped(text).split()), width, "    ", " ")
    yield Text("  ") + _marks(mark) + first[3:]
    yield from rest


def _findings(report: Report, width: int) -> Iterator[Text]:
    if report.findings:
        yield Text("Findings", "bold")
    for finding in sorted(report.findings, key=lambda each: (not each.certain, each.subject)):
        role = ", a partner outside the selection" * all(node.name in report.partners for node in finding.nodes)
        mark = _PROBLEM_MARKS[finding.problem] if finding.certain else "?"
        yield from _paragraph(mark, f"{finding.subject}{role}: {finding.message}", width)


def _notes(report: Report, width: int) -> Iterator[Text]:
    nodes = defaultdict(list)
    for result in report.nodes:
        for note in result.notes:
            nodes["-" if result.status is Status.NOT_TESTED else "~", note].append(result.node.name)
    if nodes:
        yield Text("Not measured", "bold")
    for (mark, note), names in nodes.items():
        yield from _paragraph(mark, f"{listed(names)}: {note}", width)


def _not_compared(report: Report, width: int) -> Iterator[Text]:
    if report.not_compared:
        yield Text("Not compared", "bold")
    for note in report.not_compared:
        yield from _paragraph("~", note, width)
