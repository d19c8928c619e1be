"""Gives each pod of a gang its pod rank."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.errors import counted, listed, quoted
from a5_operator.workloads.gang import Gang
from a5_operator.workloads.info import PodSet, number
from a5_operator.workloads.pods import Pod


class Ranks(NamedTuple):
    ranked: dict[int, Pod]
    outdated: list[Pod]
    """Pods of an earlier attempt or revision that have not yet been told to end."""
    fault: str | None
    """A repeated or missing index."""


def assign_ranks(gang: Gang, pods: Iterable[Pod]) -> Ranks:
    # A pod that we restart may save its work and exit with 0. That does not complete its rank.
    live = [pod for pod in pods if not pod.deleting and pod.phase != "Failed" and not pod.member.superseded]
    live.sort(key=lambda pod: (pod.gated, pod.member.order, pod.created, pod.name))
    newest = max(live, key=lambda pod: (pod.member.attempt, pod.created, pod.gated), default=None)
    by_role, outdated = defaultdict(list), []
    for pod in live:
        if newest and pod.member.run == newest.member.run:
            by_role[pod.member.role].append(pod)
        elif not pod.finished:
            outdated.append(pod)

    ranked: dict[int, Pod] = {}
    faults, strangers = list[str](), list[Pod]()
    for role, ranks in spans(gang):
        present = by_role.pop(role.name, [])
        if role.index_key is None:
            strangers += _hand_out(present, ranks, ranked)
        else:
            strangers += _by_index(present, role, ranks, ranked, faults)
    # A controller that scales down will remove the pods that it has too many. Nobody does that for a group.
    if strangers and strangers[0].member.ref.is_pods:
        faults.append(_beyond(strangers[0], gang.size))
    elif len(ranked) < gang.size:
        faults += (_misfit(pod) for pod in itertools.chain(strangers, *by_role.values()) if pod.gated and _named(pod))
    return Ranks(ranked, outdated, next(iter(faults), None))


def describe_missing(gang: Gang, ranks: set[int]) -> str:
    """Says which pods are awaited."""
    lacking = [(role, [rank - span.start for rank in span if rank in ranks]) for role, span in spans(gang)]
    names = [
        f"{role.name or 'index'} {role.first_index + offset}"
        for role, offsets in lacking
        if role.index_key
        for offset in offsets
    ]
    text = f"{gang.size - len(ranks)} of {counted(gang.size, 'pod')} exist"
    text += f"; there is none for {listed(names).replace(', index ', ', ')}." if names else "."
    unlabelled = [role.name for role, offsets in lacking if len(offsets) == role.pods and not role.labelled]
    if unlabelled and any(role.labelled for role in gang.roles):
        return f"{text} The template of {unlabelled[0]} asks for NPUs, so it needs the label {keys.MANAGED} too."
    if gang.kind == "PodGroup":
        return f"{text} {gang.advice or 'Only labelled pods with NPUs count.'}"
    return f"{text} If this lasts, see the {gang.kind}'s events."


def spans(gang: Gang) -> Iterator[tuple[PodSet, range]]:
    ends = itertools.accumulate(role.pods for role in gang.roles)
    return ((role, range(end - role.pods, end)) for role, end in zip(gang.roles, ends, strict=True))


def _hand_out(pods: list[Pod], ranks: range, ranked: dict[int, Pod]) -> list[Pod]:
    """A pod's annotation stores its rank. The others get the free ones by age. Returns those left over."""
    unranked = []
    for pod in pods:
        rank = number(pod.rank_annotations.get(keys.POD_RANK, ""))
        if rank is not None and rank in ranks and rank not in ranked:
            ranked[rank] = pod
        else:
            unranked.append(pod)
    free = [rank for rank in ranks if rank not in ranked]
    ranked.update(zip(free, unranked, strict=False))
    return unranked[len(free) :]


def _by_index(pods: list[Pod], role: PodSet, ranks: range, ranked: dict[int, Pod], faults: list[str]) -> list[Pod]:
    """Returns the pods whose index the role does not have."""
    beyond = []
    for pod in pods:
        if pod.index is None:
            faults.append(f"Pod {pod.name} has no index: {role.index_key} must be a number. Delete the pod.")
        elif (rank := ranks.start + pod.index - role.first_index) not in ranks:
            beyond.append(pod)
        elif ranked.setdefault(rank, pod) is not pod:
            faults.append(f"Pods {ranked[rank].name} and {pod.name} both have index {pod.index}. Delete one of them.")
    return beyond


def _beyond(pod: Pod, size: int) -> str:
    text = f"Pod {pod.name} is beyond the group's {counted(size, 'pod')}."
    if pod.owner is None:
        return f"{text} Delete it."
    return (
        f"{text} Its {pod.owner.kind} would only make it again, so scale its workload down, or raise the annotation "
        f"{keys.PODS} on all the group's pods and in their templates."
    )


def _named(pod: Pod) -> bool:
    """Whether the pod claims a place, and is not merely one too many."""
    return pod.index is not None or bool(pod.member.role)


def _misfit(pod: Pod) -> str:
    place = f"role {quoted(pod.member.role)} and index" if pod.member.role else "index"
    return f"Pod {pod.name} has {place} {pod.index}, which the gang does not have, and another is missing. Delete it."
