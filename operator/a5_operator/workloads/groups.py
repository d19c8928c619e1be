"""Works out the size and the pods of a group from the Deployments, StatefulSets and Volcano PodGroup behind it."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import MAX_POD_SETS, Workload
from a5_operator.errors import counted, listed, quoted
from a5_operator.workloads import podgroups
from a5_operator.workloads.info import PodMetadata, number
from a5_operator.workloads.pods import Pod

_INDEXES = ("apps.kubernetes.io/pod-index", "batch.kubernetes.io/job-completion-index")


class Member(NamedTuple):
    """A Deployment or StatefulSet whose template names the group."""

    workload: Workload
    created: str
    replicas: int
    stated: int
    """The size of the group that its template states, or 0."""
    is_ordered: bool

    def __str__(self) -> str:
        return f"{self.workload.kind} {self.workload.name}"


class Volcano(NamedTuple):
    """What is known of the PodGroup that a group's pods name."""

    min_member: int | None
    """None if it does not exist."""
    without_npus: int
    outside: Sequence[Pod]
    """Pods that name it and are in other gangs, as are those that an earlier release has admitted."""


class Facts(NamedTuple):
    name: str
    pods: Sequence[Pod]
    members: Sequence[Member]
    revisions: Mapping[str, int]
    """Of the pods' ReplicaSets, by name."""
    stated: int | None
    """The size that the oldest pod states."""
    known_members: tuple[Workload, ...]
    planned_size: int | None
    """The stored size, while the group has a plan or released pods."""
    volcano: Volcano | None


class Group(NamedTuple):
    size: int | None
    pods: list[Pod]
    members: tuple[Workload, ...] = ()
    """To be stored. Once these have made up the group, it follows their replicas."""
    advice: str | None = None
    """Why pods are missing, and the fix."""
    problem: str | None = None


def workload_of(pod: Pod) -> Workload | None:
    if pod.owner is None or pod.owner.api_version != "apps/v1":
        return None
    if pod.owner.kind == "StatefulSet":
        return Workload(api_version="apps/v1", kind="StatefulSet", name=pod.owner.name)
    name = pod.owner.name.removesuffix(f"-{pod.labels.get('pod-template-hash')}")
    return Workload(api_version="apps/v1", kind="Deployment", name=name) if name != pod.owner.name else None


def member(group: str, workload: Workload, body: Json) -> Member | None:
    """The API server has validated the body. None if the workload is leaving the group."""
    metadata, spec = body["metadata"], body["spec"]
    template = spec["template"].get("metadata") or {}
    marks = PodMetadata("", "", None, template.get("labels") or {}, template.get("annotations") or {})
    stated = number(marks.annotations.get(keys.PODS, "").strip()) or 0
    named = marks.text(keys.POD_GROUP) or (stated != 1 and podgroups.group_of(template, metadata))
    if metadata.get("deletionTimestamp") or named != group:
        return None
    is_ordered = workload.kind == "StatefulSet" and spec.get("podManagementPolicy") != "Parallel"
    return Member(workload, metadata["creationTimestamp"], spec.get("replicas", 1), stated, is_ordered)


def resolve(facts: Facts) -> Group:
    members = sorted(facts.members, key=lambda each: (each.created, each.workload.name, each.workload.kind))
    pods, others = _chosen(facts, members)
    group = _of_stated_size(facts, pods) if others or not members else _of_replicas(facts, members, pods)
    if ordered := next((each for each in members if each.is_ordered and each.replicas > 1), None):
        problem = (
            f"{ordered} has podManagementPolicy: OrderedReady, so its second pod waits for the first, which waits for "
            "its gang. Create it with podManagementPolicy: Parallel."
        )
        # Pods that have started under an earlier release must not lose their table.
        return group._replace(problem=problem) if sum(pod.is_live for pod in pods) < (group.size or 0) else group
    return group


def _chosen(facts: Facts, members: Sequence[Member]) -> tuple[list[Pod], int]:
    """Returns the group's pods, and how many live ones belong to no member.

    A rolling update makes more pods than `replicas`, and removes an old one only when a new one is ready. So the newest
    revision has the places. A gated pod without one waits for its controller to remove it, and any other must go.
    """
    by_workload = defaultdict(list)
    for pod in facts.pods:
        by_workload[workload_of(pod) if pod.is_live else None].append(pod)

    def claim(pod: Pod) -> tuple[int, bool, int, str, str]:
        return (
            -facts.revisions.get(pod.owner.name if pod.owner else "", 0),
            pod.gated,
            _index(pod),
            pod.created,
            pod.name,
        )

    chosen = []
    for position, each in enumerate(members):
        own = sorted(by_workload.pop(each.workload, []), key=claim)
        chosen += [_marked(pod, order=(position, "", _index(pod))) for pod in own[: each.replicas]]
        chosen += [_marked(pod, superseded=True) for pod in own[each.replicas :] if not pod.gated]
    others = [pod for pods in by_workload.values() for pod in pods]
    if facts.volcano:
        others = [
            _marked(pod, order=(len(members), pod.owner.name if pod.owner else "", _index(pod))) for pod in others
        ]
    return chosen + others, sum(pod.is_live for pod in others)


def _index(pod: Pod) -> int:
    return next((number(pod.labels[key]) or 0 for key in _INDEXES if key in pod.labels), 0)


def _marked(pod: Pod, order: tuple[int, str, int] = (0, "", 0), superseded: bool = False) -> Pod:
    return dataclasses.replace(pod, member=dataclasses.replace(pod.member, order=order, superseded=superseded))


def _of_replicas(facts: Facts, members: Sequence[Member], pods: list[Pod]) -> Group:
    """The stated size only tells when all members have arrived. After that, the group is all their replicas."""
    workloads, names = tuple(each.workload for each in members), listed(list(map(str, members)))
    outside = facts.volcano.outside if facts.volcano else ()
    # A replica that runs in a gang of its own is left alone, and its replacement joins the group.
    own = [pod for pod in outside if workload_of(pod) in workloads]
    replicas, least = sum(each.replicas for each in members), max(each.stated for each in members)
    source, fix = f"the annotation {keys.PODS} is {least:,}", f"set it to {replicas:,} in each pod template"
    if facts.volcano and not least:
        minimum = facts.volcano.min_member or 0
        least = minimum - facts.volcano.without_npus - len(outside) + len(own)
        source, fix = f"PodGroup {facts.name} has minMember {minimum:,}", "lower minMember"
    running_alone = sum(not pod.gated for pod in own)
    # An earlier release stored no members.
    is_complete = set(facts.known_members) <= set(workloads) if facts.known_members else replicas == facts.planned_size
    if replicas >= least or is_complete:
        advice = f"If this lasts, see the events of {names}."
        if waiting := [pod.name for pod in own if pod.gated]:
            advice = f"Delete {listed(waiting)}: only a new pod can join the gang of a PodGroup."
        return Group(max(replicas - running_alone, 1), pods, workloads[:MAX_POD_SETS], advice)
    advice = (
        f"The group has {counted(replicas, 'replica')} in {names}, but {source}. "
        f"Create its other workloads, scale these up, or {fix}."
    )
    return Group(max(least - running_alone, 1), pods, facts.known_members, advice)


def _of_stated_size(facts: Facts, pods: list[Pod]) -> Group:
    """Some pod has no controller, or one whose replicas we do not read."""
    volcano, live = facts.volcano, [pod for pod in pods if pod.is_live]
    if facts.known_members and all(workload_of(pod) in facts.known_members for pod in live):
        # A member has been deleted, and its pods are about to go. The group may have grown past its annotation.
        return Group(max(facts.planned_size or 0, len(live), 1), pods, facts.known_members)
    if volcano is None or facts.stated:
        return Group(None, pods, facts.known_members)
    present = [pod for pod in pods if pod.is_live and not pod.member.superseded]
    can_restart = all(pod.owner for pod in present)
    # Neither a lost pod nor a deleted PodGroup shrinks a gang that has started.
    if facts.planned_size and (can_restart or not all(pod.gated for pod in present)):
        size = max(facts.planned_size, len(present) if can_restart else 0)
        advice = "To go on with fewer pods, lower minMember and delete this RankTable, which restarts them."
        return Group(size, pods, facts.known_members, advice)
    if volcano.min_member is None:
        problem = (
            f"Volcano's PodGroup {quoted(facts.name)} does not exist, so the number of its pods is not known. Create "
            f"it, or give the pods the annotation {keys.PODS}: how many of them have NPUs."
        )
        return Group(len(present) or 1, pods, problem=problem)
    advice = (
        f"Its PodGroup has minMember {volcano.min_member:,}, and {counted(volcano.without_npus, 'pod')} without NPUs "
        "so far. Create the rest, or lower minMember."
    )
    size = volcano.min_member - volcano.without_npus - len(volcano.outside)
    return Group(max(size, len(present), 1), pods, advice=advice)
