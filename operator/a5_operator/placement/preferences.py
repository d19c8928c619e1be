"""Honours preferred affinity, soft topology spread and PreferNoSchedule taints, where that costs no rack.

Each preference, from the highest weight down, is tried as if it were required. It stays if the job still fits, in no
more racks and super pods than without any.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from a5_operator.placement.request import Plan, Refusal, Request
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.terms import MAX_WEIGHT, PodAffinityTerm, Preference, SpreadConstraint

MAX_PREFERENCES = 8
_SKEWS = (1, 2, 4)
_SOFT_TAINTS = Preference(MAX_WEIGHT, None)


def honour(snapshot: Snapshot, request: Request, first: Plan, plan: Callable[[Request], Plan | Refusal]) -> Plan:
    wanted = dict.fromkeys(preference for each in request.sets for preference in each.needs.preferences)
    ranked = sorted(wanted, key=lambda preference: -preference.weight)[:MAX_PREFERENCES]
    if ranked or any(snapshot[assigned.node].node.soft_taints for assigned in first.assignments):
        ranked[:0] = [_SOFT_TAINTS] * any(info.node.soft_taints for info in snapshot.values())
    best = first
    for preference in ranked:
        for form in _required_forms(preference, request.namespace):
            stricter = request.with_needs(lambda needs: _enforcing(needs, preference, form))  # noqa: B023
            found = plan(stricter)
            if isinstance(found, Plan) and _costs_no_more(found, first):
                request, best = stricter, found
                break
    return best


def _enforcing(needs: Needs, preference: Preference, form: Preference) -> Needs:
    has_it = preference is _SOFT_TAINTS or preference in needs.preferences
    return replace(needs, enforced=(*needs.enforced, form)) if has_it else needs


def _required_forms(preference: Preference, namespace: str) -> Iterator[Preference]:
    """Yields ever looser forms. Pods that cannot all be apart are at least spread evenly."""
    rule = preference.rule
    if not isinstance(rule, SpreadConstraint):
        yield preference
    if isinstance(rule, PodAffinityTerm) and preference.anti and rule.covers(namespace, {}):
        rule = SpreadConstraint(rule.selector, rule.topology_key, 1)
    if isinstance(rule, SpreadConstraint):
        yield from (Preference(preference.weight, rule._replace(max_skew=skew)) for skew in _SKEWS)


def _costs_no_more(found: Plan, first: Plan) -> bool:
    return found.racks <= first.racks and found.super_pods <= first.super_pods and found.relaxed == first.relaxed
