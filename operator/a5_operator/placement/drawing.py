"""Draws the racks that a plan uses."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from a5_operator.placement.nodeinfo import NodeInfo
from a5_operator.placement.request import Plan, Request

_LEGEND = "# this job   o in use   . free   x out of service"
_WIDEST_RACK = 32


def draw(plan: Plan, node_infos: Iterable[NodeInfo], request: Request) -> Iterator[str]:
    """Yields one line for each rack, in rank order, with one mark for each of its nodes."""
    ranks: dict[tuple[int | None, int | None], list[int]] = defaultdict(list)
    for rank, assigned in enumerate(plan.assignments):
        ranks[assigned.super_pod, assigned.rack].append(rank)
    taken = {assigned.node for assigned in plan.assignments}
    marks: dict[tuple[int | None, int | None], str] = defaultdict(str)
    for info in sorted(node_infos, key=lambda info: info.node.name):
        if info.hardware.npus:
            marks[info.hardware.super_pod, info.hardware.rack] += "#" if info.node.name in taken else _mark(info)

    npus = (each.needs.npus for each in request.sets for _ in range(each.pods))
    first_ranks = list(itertools.accumulate(npus, initial=0))
    width = min(max(len(marks[place]) for place in ranks), _WIDEST_RACK)
    shown: object = None
    for (super_pod, rack), pods in ranks.items():
        if shown != (heading := "In no super pod" if super_pod is None else f"Super pod {super_pod}"):
            yield (shown := heading)
        row, name = marks[super_pod, rack], "no rack" if rack is None else f"rack {rack}"
        runs = [
            [rank for _, rank in run] for _, run in itertools.groupby(enumerate(pods), lambda pair: pair[1] - pair[0])
        ]
        pod_spans = " and ".join(_span(run[0], run[-1]) for run in runs)
        rank_spans = " and ".join(_span(first_ranks[run[0]], first_ranks[run[-1] + 1] - 1) for run in runs)
        span = f"pods {pod_spans}, ranks {rank_spans}"
        for start in range(0, len(row), width):
            part = row[start : start + width].ljust(width)
            if start == 0 or "#" in part:
                yield f"  {'' if start else name:10} [{part}]  {'' if start else span}".rstrip()
    yield f"  {_LEGEND}"


def _mark(info: NodeInfo) -> str:
    if info.node.unfit or info.hardware.unfit:
        return "x"
    if any(pod.needs.npus or pod.held for pod in info.pods) or not info.hardware.whole_npus:
        return "o"
    return "." if sum(info.free) == info.hardware.whole_npus else "x"


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
