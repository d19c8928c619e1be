"""Works out one gang of a RayCluster from all the cluster's pods, which its spec alone cannot tell.

The autoscaler removes any replica, and KubeRay gives a new one the lowest free index. So an index says neither whether
a replica will come back, nor whether it is among those that start together.

Under `ray-gang: cluster` every new pod first belongs to the cluster's gang. While that gang has no running pod, it
takes the lowest replicas up to each group's minimum, and the rest wait. Once it runs it takes no more: the rest become
gangs of their own, and a replica that leaves only leaves its ranks unused.
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from a5_operator.api.meta import Json
from a5_operator.api.ranktable import PodAllocation, PodSetSpec
from a5_operator.errors import UserError
from a5_operator.workloads.adapters import ray
from a5_operator.workloads.adapters.ray import Cluster, Group, Replica, Scope
from a5_operator.workloads.info import Adapter, PodSet, WorkloadInfo
from a5_operator.workloads.pods import Pod


class Stored(NamedTuple):
    """What the gang's RankTable has."""

    pod_sets: Sequence[PodSetSpec] = ()
    allocations: Sequence[PodAllocation] = ()


class Arranged(NamedTuple):
    info: WorkloadInfo | None
    """None if the RayCluster is malformed, which the adapter reports."""
    pods: list[Pod]
    leaving: Sequence[Pod] = ()
    """Pods whose replicas are to become gangs of their own."""

    @property
    def adapter(self) -> Adapter:
        info = self.info
        return ray.RAY_CLUSTER._replace(info=lambda _body, _part: info) if info else ray.RAY_CLUSTER


def arrange(
    workload: Json, part: str, pods: Sequence[Pod], all_pods: Collection[Pod], stored: Stored, followers: Sequence[Pod]
) -> Arranged:
    """`pods` name this gang, `all_pods` are the cluster's, and `followers` have asked for this gang's variables."""
    # KubeRay replaces a pod that has ended in any way, so its rank is never done.
    pods = [replace(pod, phase="Failed") if pod.phase == "Succeeded" else pod for pod in pods]
    with contextlib.suppress(UserError):
        cluster = ray.read(workload)
        if part:
            return _replica(cluster, part, pods, all_pods)
        if _stands_for_pod_group(cluster, pods, all_pods, stored):
            cluster = cluster.as_pod_group()
        in_table = {allocation.uid for allocation in stored.allocations}
        is_whole = sum(each.count for each in stored.pod_sets) == len(stored.allocations)
        if is_whole and any(pod.uid in in_table and pod.is_live for pod in pods):
            return _running(cluster, pods, stored)
        found = _starting(cluster, pods, all_pods)
        if found.info and not found.info.roles and any(pod.gated for pod in followers):
            # Every replica is now a gang of its own, and a new head must not wait for ever for its variables.
            return found._replace(info=cluster.together(cluster.minimum()))
        return found
    return Arranged(None, pods)


def _stands_for_pod_group(cluster: Cluster, pods: list[Pod], all_pods: Collection[Pod], stored: Stored) -> bool:
    """Whether the pods start together although the RayCluster does not say so."""
    groups = (cluster.groups.get(pod.member.role) for pod in pods)
    if any(group and not cluster.stated_scope(group) for group in groups):
        return True
    # While a quota keeps the pods away, only the RankTable shows it.
    stored_groups = (cluster.groups.get(each.name) for each in stored.pod_sets)
    is_unstated = any(group and not cluster.stated_scope(group) for group in stored_groups)
    return is_unstated and not any(pod.is_live for pod in all_pods)


def _is_in_cluster_gang(pod: Pod) -> bool:
    return not pod.member.ref.is_pods and not pod.member.ref.part


def _replica(cluster: Cluster, part: str, pods: list[Pod], all_pods: Collection[Pod]) -> Arranged:
    group, index = cluster.group_of_part(part)
    info = cluster.replica(group, pods[0].member.role if pods else "")
    if group is None:
        return Arranged(info, pods)
    is_beyond_minimum = cluster.stated_scope(group).lower() == Scope.CLUSTER
    if is_beyond_minimum and pods:
        sizes = [pod.npus * (pod.member.size or 1) for pod in pods]
        pods = [replace(p, settings=ray.with_blocks_for(npus, p.settings)) for p, npus in zip(pods, sizes, strict=True)]
    elif is_beyond_minimum:
        info = replace(info, roles=(cluster.with_blocks_for(group.role, group.role.pods * group.role.npus),))
    if any(pod.is_live for pod in pods):
        return Arranged(info, pods)
    own, live = Replica(group.name, index), [pod for pod in all_pods if pod.is_live]
    present = {Replica.of(pod.labels) for pod in live}
    taken = [each.position for each in present if each and each.group == group.name]
    lacking = group.replicas - len(taken)
    if pods:
        # KubeRay makes no replacement until these are gone, and on a lost node that takes our help.
        return Arranged(replace(info, lasting=lacking > 0), pods)
    comes_back = own in present or index - sum(position < index for position in taken) < lacking
    started = {Replica.of(pod.labels) for pod in live if _is_in_cluster_gang(pod) and not pod.gated}
    # In place of a PodGroup, only the new pods show that they start together.
    joined = {Replica.of(pod.labels) for pod in live if _is_in_cluster_gang(pod)}
    has_joined = own in joined and bool(cluster.as_pod_group().minimum())
    joins_cluster_gang = (is_beyond_minimum or has_joined) and (not started or own in started)
    return Arranged(replace(info, lasting=comes_back and not joins_cluster_gang and not cluster.is_plain(group)), pods)


def _running(cluster: Cluster, pods: list[Pod], stored: Stored) -> Arranged:
    """The gang keeps the shape that it has started with, whatever minReplicas says now."""
    counts, npus = Counter[str](), {each.name: each.needs.npus for each in stored.pod_sets}
    for each in stored.pod_sets:
        counts[each.name] += each.count
    roles = [_role(cluster.groups.get(name), name, count, npus[name]) for name, count in counts.items()]
    places = ((role.name, index) for role in roles for index in range(role.pods))
    by_uid = dict(zip((allocation.uid for allocation in stored.allocations), places, strict=True))
    members = [_placed(pod, *by_uid[pod.uid]) for pod in pods if pod.uid in by_uid]
    live = {pod.uid for pod in members if pod.is_live}
    gone = frozenset(rank for rank, allocation in enumerate(stored.allocations) if allocation.uid not in live)
    newcomers = [pod for pod in pods if pod.uid not in by_uid and pod.is_live]
    info = cluster.loose_gang(roles)
    with contextlib.suppress(UserError):  # A wrong edit must not disturb a running gang.
        info = cluster.together(roles)
    return Arranged(replace(info, done=gone), members, newcomers)


def _role(group: Group | None, name: str, pods: int, npus: int) -> PodSet:
    return replace(group.role, pods=pods) if group and group.role.npus == npus else ray.stand_in(name, pods, npus)


def _starting(cluster: Cluster, pods: list[Pod], all_pods: Collection[Pod]) -> Arranged:
    outside = {Replica.of(pod.labels) for pod in all_pods if pod.is_live and not _is_in_cluster_gang(pod)}
    if not outside and (refused := cluster.lack_of_minimum()):
        return Arranged(replace(refused, lasting=False), pods)
    elsewhere = Counter(replica.group for replica in outside if replica)
    # Workers without a replica index are plain pods, and the head must not wait for them.
    unindexed = {pod.labels.get(ray.GROUP) for pod in all_pods if pod.is_live and not Replica.of(pod.labels)}
    waiting: dict[str, dict[int, list[Pod]]] = defaultdict(lambda: defaultdict(list))
    for pod in (each for each in pods if each.is_live):
        if replica := Replica.of(pod.labels):
            waiting[replica.group][replica.position].append(pod)
    roles, members = [], [pod for pod in pods if not pod.is_live]
    for group in (cluster.groups[role.name] for role in cluster.minimum() if role.name not in unindexed):
        # KubeRay counts the replicas that are gangs of their own, and makes only the rest.
        count = max(min(group.minimum, group.replicas - elsewhere[group.name]), 0)
        replicas = waiting[group.name]
        released_first = sorted(replicas, key=lambda index: (all(pod.gated for pod in replicas[index]), index))
        for slot, index in enumerate(sorted(released_first[:count])):
            first = slot * group.role.pods
            members += (_placed(pod, group.name, first + (pod.index or 0)) for pod in replicas.pop(index))
        roles += [group.times(count)] * bool(count)
    rest = itertools.chain.from_iterable(hosts for replicas in waiting.values() for hosts in replicas.values())
    return Arranged(cluster.together(roles), members, [pod for pod in rest if not roles or not pod.gated])


def is_first_in_any_gang(workload: Json, pod: Pod) -> bool:
    """Whether the replica of a new pod of the cluster's gang has the first ranks, if it stays there or not."""
    with contextlib.suppress(UserError):
        cluster, replica = ray.read(workload), Replica.of(pod.labels)
        if replica and (group := cluster.groups.get(replica.group)):
            if pod.volcano.group or not cluster.stated_scope(group):
                cluster = cluster.as_pod_group()
            names = [role.name for role in cluster.minimum()]
            return group.name not in names or replica == Replica(names[0], 0)
    return False


def _placed(pod: Pod, role: str, index: int) -> Pod:
    return replace(pod, member=replace(pod.member, role=role, index=index))
