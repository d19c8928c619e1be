"""Draws the picture in ASCII. Colour only repeats what the marks say, and no text is parsed as rich's markup."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.text import Text

from a5_operator.errors import counted, listed
from a5_operator.topology import names
from a5_operator.topology.picture import (
    PROBLEM_MARKS,
    PROBLEM_WORDS,
    USE_WORDS,
    Job,
    Node,
    Npu,
    Picture,
    ProblemKind,
    Use,
    count_racks,
)

MOST_DETAILED_NODES = 64
_MOST_ROWS = 12
_LETTERS = "ABCDEFGHIJKLMNPRSTUVWYZ"  # O, Q and X look like other marks.
_JOB_COLOURS = ("cyan", "green", "bright_blue")
_MIXED = ":"
_USE_MARKS = dict(zip(Use, "qx#os+-.", strict=True))
_STYLES = {
    **dict.fromkeys("?%@!x", "bold reverse red"),
    **dict.fromkeys("q=~*", "bold reverse yellow"),
    **dict.fromkeys(".-", "dim"),
    **dict.fromkeys("#+", "cyan"),
    **dict.fromkeys("os", "magenta"),
    **dict(zip(_LETTERS, itertools.cycle(_JOB_COLOURS))),
}


def draw(picture: Picture, width: int, detail: bool = False, filtered: str = "") -> Iterator[Text]:
    """Yields lines of at most `width` columns. With `detail`, nothing is left out, however large the cluster is."""
    each_npu = detail or len(picture.nodes) <= MOST_DETAILED_NODES
    placed = [job.id for job in picture.jobs if job.npus]
    letters = dict(zip(placed, _LETTERS if detail else _LETTERS[:_MOST_ROWS], strict=False))
    most = None if detail else _MOST_ROWS
    labels = names.shortened((node.name for node in picture.nodes), width // 2)
    sections = [
        flow(map(Text, escaped(filtered).split()), width, gap=" "),
        _totals(picture, width),
        *(
            _super_pod(list(nodes), letters, labels, width, each_npu)
            for _, nodes in itertools.groupby(picture.nodes, lambda node: node.super_pod)
        ),
        _legend(picture, width, each_npu),
        _jobs(picture.jobs, letters, most),
        _problems(picture, width, most),
    ]
    for number, lines in enumerate(filter(None, map(list, sections))):
        for line in [Text(), *lines] if number else lines:
            line.rstrip()
            yield from [line] if line.cell_len <= width else _wrapped(line, width)


def _wrapped(line: Text, width: int) -> list[Text]:
    """A long line is wrapped and not cut, since the end of a name may be all that tells it from another."""
    first, *rest = line.wrap(Console(), max(width - 4, 2))
    lines = [first, *(Text("    ") + part for part in rest)]
    for part in lines:
        part.rstrip()
    return lines


def escaped(text: str) -> str:
    """Escapes control characters, so that the text is one line and cannot send commands to the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _marks(marks: Iterable[str]) -> Text:
    runs = ((mark, len(list(run))) for mark, run in itertools.groupby(marks))
    return Text.assemble(*((mark * length, _STYLES.get(mark, "")) for mark, length in runs))


def flow(cells: Iterable[Text], width: int, lead: str = "", gap: str = "  ") -> Iterator[Text]:
    """Fills lines with whole cells, under a hanging indent."""
    row: list[Text] = []
    used = len(lead)
    for cell in cells:
        if row and used + cell.cell_len > width:
            yield Text(lead) + Text(gap).join(row)
            lead, row, used = " " * len(lead), [], len(lead)
        row.append(cell)
        used += cell.cell_len + len(gap)
    if row:
        yield Text(lead) + Text(gap).join(row)


def _size(nodes: Sequence[Node]) -> str:
    racks = [counted(count, "rack")] if (count := count_racks(nodes)) else []
    return ", ".join([*racks, counted(len(nodes), "node"), counted(sum(len(node.npus) for node in nodes), "NPU")])


def _totals(picture: Picture, width: int) -> Iterator[Text]:
    super_pods = len({node.super_pod for node in picture.nodes} - {None})
    yield Text((f"{counted(super_pods, 'super pod')}, " if super_pods else "") + _size(picture.nodes), "bold")
    uses = [(count, USE_WORDS[use]) for use, count in picture.uses().items() if count or use is not Use.SHARED]
    problem_counts = [(count, PROBLEM_WORDS[kind]) for kind, count in picture.problem_counts().items()]
    for lead, counts in (("  NPUs:  ", uses), ("  Nodes: ", problem_counts)):
        cells = (Text(f"{count:,} {words}", "" if count else "dim") for count, words in counts)
        yield from flow(cells, width, lead, "   ")
    if shares := picture.shares():
        yield Text(
            f"  Shares: {sum(len(each.pods) for each in shares):,} of {sum(each.total for each in shares):,} in use"
        )


def _super_pod(
    nodes: list[Node], letters: Mapping[str, str], labels: Mapping[str, str], width: int, each_npu: bool
) -> Iterator[Text]:
    name = "In no super pod" if nodes[0].super_pod is None else f"Super pod {nodes[0].super_pod}"
    free = sum(npu.use is Use.FREE for node in nodes for npu in node.npus)
    yield Text.assemble((name, "bold"), f"  {_size(nodes)}, {free:,} free")
    racks = {rack: list(members) for rack, members in itertools.groupby(nodes, lambda node: node.rack)}
    digits = max((len(str(rack)) for rack in racks if rack is not None), default=0)
    if each_npu:
        longest = min(max(len(escaped(labels[node.name])) for node in nodes), width // 2)
        for rack, members in racks.items():
            label = "" if not digits else "no rack" if rack is None else f"rack {rack}"
            cells = (_node_cell(node, escaped(labels[node.name]), letters, longest) for node in members)
            yield from flow(cells, width, f"  {label:{max(digits + 7, 8) if digits else 0}}", " ")
        return
    rows = [(rack, "".join(_node_mark(node, letters) for node in members)) for rack, members in racks.items()]
    span = max(min(max(len(marks) for _, marks in rows), 64, width - digits - 6), 1)
    cells = (
        Text(f"{'' if rack is None or start else rack:>{max(digits, 3)}}[", "dim")
        + _marks(marks[start : start + span].ljust(span))
        + Text("]", "dim")
        for rack, marks in rows
        for start in range(0, len(marks), span)
    )
    yield from flow(cells, width, " ", " ")


def _npu_mark(npu: Npu, letters: Mapping[str, str]) -> str:
    return (npu.use is Use.JOB and letters.get(npu.job or "")) or _USE_MARKS[npu.use]


def _node_mark(node: Node, letters: Mapping[str, str]) -> str:
    if node.problems:
        return PROBLEM_MARKS[node.problems[0].kind]
    marks = {_npu_mark(npu, letters) for npu in node.npus}
    return marks.pop() if len(marks) == 1 else _MIXED


def _node_cell(node: Node, name: str, letters: Mapping[str, str], longest: int) -> Text:
    npus = _marks("".join(_npu_mark(npu, letters) for npu in node.npus).ljust(8))
    flag = _marks(PROBLEM_MARKS[node.problems[0].kind] if node.problems else " ")
    return Text.assemble(f"{name:{longest}} ", ("[", "dim"), npus, ("]", "dim"), flag)


def _legend(picture: Picture, width: int, each_npu: bool) -> Iterator[Text]:
    if not picture.nodes:
        return
    entries = {"A": "a job below", "#": "another job", "+": "planned", "o": "other pod", ".": "free"}
    entries |= {"s": "shared"} if picture.shares() else {}
    entries |= {"-": "unavailable"} if each_npu else {_MIXED: "mixed"}
    entries |= {PROBLEM_MARKS[kind]: PROBLEM_WORDS[kind] for kind, count in picture.problem_counts().items() if count}
    yield Text("A mark is an NPU, or after ] the node:" if each_npu else "A mark is a node, in rack[...]:")
    yield from flow((_marks(mark) + f" {words}" for mark, words in entries.items()), width, "  ", "   ")


def _jobs(jobs: Sequence[Job], letters: Mapping[str, str], most: int | None) -> Iterator[Text]:
    if not jobs:
        return
    # Jobs that wait have no NPUs, and would otherwise always be the ones left out.
    shown = [job for job in jobs if job.npus][:most] + [job for job in jobs if not job.npus][:most]
    longest = min(max(len(escaped(job.id)) for job in shown), 48)
    yield Text(f"  {'JOB':{longest}}   NPUS  PLANNED  NODES  RACKS  STATE", "bold")
    for job in shown:
        mark = letters.get(job.id, "#" if job.npus else "+" if job.planned_npus else " ")
        state = job.phase if job.reason in ("", "Published") else escaped(job.reason)
        figures = f"{job.npus:6,} {job.planned_npus:8,} {job.nodes:6,} {job.racks or '-':>6}"
        yield _marks(mark) + f" {escaped(job.id):{longest}} {figures}  {state}"
    yield from _rest(len(jobs) - len(shown), "job")


def _problems(picture: Picture, width: int, most: int | None) -> Iterator[Text]:
    problems = picture.problems()
    if problems:
        yield Text("  PROBLEMS", "bold")
    shown = 0
    # A few problems of each kind are shown, so that many of one kind do not hide the others.
    for kind in ProblemKind:
        for problem, nodes in [item for item in problems if item[0].kind is kind][: most and most // 3]:
            shown += 1
            words = escaped(f"{listed(nodes, len(nodes) if most is None else 3)}: {problem.message}").split()
            first, *rest = flow(map(Text, words), width, "    ", " ")
            yield _marks(PROBLEM_MARKS[kind]) + first[3:]
            yield from rest
    yield from _rest(len(problems) - shown, "problem")


def _rest(count: int, noun: str) -> Iterator[Text]:
    if count:
        yield Text(f"  and {counted(count, f'more {noun}')}; --detail lists all", "dim")
