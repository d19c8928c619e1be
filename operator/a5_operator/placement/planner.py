"""Decides where a job goes, or explains why it does not fit. The operator and `a5ctl plan` both use it.

1. `filtering` finds how many of the job's pods each node can take.
2. A job that fits on one node takes the fullest such node.
3. Otherwise `grouping` finds the sets of nodes that can form a job, `packing` assigns the pods within each set, and
   the assignment with the fewest super pods, racks and nodes wins.

A job whose pods differ, or depend on volumes or on other pods, goes through `search`, which uses the same steps.
"""

from collections.abc import Iterable

from a5_operator.placement import filtering, fit, grouping, interpod, preferences, search
from a5_operator.placement.constraints import Constraints, allowed
from a5_operator.placement.nodeinfo import NodeInfo
from a5_operator.placement.request import Assignment, Plan, Refusal, Request, extent
from a5_operator.placement.snapshot import Snapshot


def plan(nodes: Snapshot | Iterable[NodeInfo], request: Request, spares: int = 0) -> Plan | Refusal:
    """The order of the nodes makes no difference. In each rack, `spares` idle nodes are left for repairs."""
    snapshot = Snapshot.of(nodes)
    answer = _plan(snapshot, request, spares)
    if isinstance(answer, Refusal):
        return answer
    return preferences.honour(snapshot, request, answer, lambda stricter: _plan(snapshot, stricter, spares))


def _plan(snapshot: Snapshot, request: Request, spares: int) -> Plan | Refusal:
    asked, *relaxed = allowed(request)
    answer = _attempt(snapshot, request, asked, spares)
    if isinstance(answer, Plan) or not relaxed:
        return answer
    # A job that does not fit with the loosest constraints fits with none, so a waiting job costs only two attempts.
    loosest = _attempt(snapshot, request, relaxed.pop(), spares)
    if isinstance(loosest, Refusal):
        return loosest
    answers = (_attempt(snapshot, request, constraints, spares) for constraints in relaxed)
    return next((answer for answer in answers if isinstance(answer, Plan)), loosest)


def still_fits(snapshot: Snapshot, request: Request, found: Plan) -> bool:
    nodes = [snapshot.get(assigned.node) for assigned in found.assignments]
    fitting = fit.fitting_ranks(nodes, request, whole_meshes=True)
    if len(fitting) < request.pods:
        return False
    return interpod.hold(snapshot, request, [fitting[rank].node for rank in range(request.pods)])


def _attempt(snapshot: Snapshot, request: Request, constraints: Constraints, spares: int) -> Plan | Refusal:
    if search.is_needed(snapshot, request):
        return search.Search(snapshot, request, constraints, spares).run()
    results = filtering.filter_shards(snapshot, request, constraints, spares)
    if single_nodes := [result.single_node for result in results if result.single_node]:
        return Plan((Assignment.of(min(single_nodes).info),) * request.pods, constraints.relaxed)
    node_sets = [result.feasible for result in results if result.total_slots]
    groups = list(grouping.groups(node_sets, request, constraints.one_memory_domain))
    if large_enough := [group for group in groups if group.capacity >= request.pods]:
        best = min(large_enough, key=_extent) if large_enough[1:] else large_enough[0]
        return Plan(tuple(map(Assignment.of, best.assignment)), constraints.relaxed)
    on_one_node = max([result.most_slots for result in results], default=0)
    best_fit = max([on_one_node - on_one_node % constraints.blocks.super_pod, *(group.capacity for group in groups)])
    excluded = filtering.excluded(result.exclusions for result in results)
    return Refusal(request, best_fit, sum([result.total_slots for result in results]), excluded)


def _extent(group: grouping.Group) -> tuple[int, int, int, list[str]]:
    return extent(map(Assignment.of, group.assignment))
