"""KubeRay's kinds. The hosts of one replica are a gang, or the cluster's minimum size is.

Only a RayCluster has pods. A RayJob or RayService copies its labels and annotations to the RayClusters that it makes.
"""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import pydantic

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.settings import Restart
from a5_operator.errors import UserError, quoted
from a5_operator.workloads import settings
from a5_operator.workloads.info import (
    Adapter,
    Membership,
    Owner,
    PodMetadata,
    PodSet,
    Ref,
    SafeRestart,
    WorkloadInfo,
    group_of,
    number,
)
from a5_operator.workloads.manifest import Count, Metadata, Part, Pod

HEAD = "headgroup"
"""KubeRay's name for the head's group."""
_HEAD_PART = "head"
GROUP = "ray.io/group"
_REPLICA_INDEX = "ray.io/worker-group-replica-index"
_REPLICA_NAME = "ray.io/worker-group-replica-name"
_HOST_INDEX = "ray.io/replica-host-index"
_NOT_IN_PLACE = (
    "KubeRay makes a whole replica again when it loses a pod, so a gang of replicas cannot restart in place. "
    f'Remove {keys.RESTART}, and set {keys.REPAIR}: "true".'
)
_HEAD_OF_JOB = (
    "The RayJob's driver runs on the head, so the RayJob would fail with it. Give the head no NPUs, and add a worker."
)
_NO_MINIMUM = (
    f"Annotation {keys.RAY_GANG} is cluster, but no labelled group with NPUs has minReplicas above 0. Set minReplicas "
    "to the number of replicas that must start together, or remove the annotation."
)


class Scope(StrEnum):
    REPLICA = "replica"
    CLUSTER = "cluster"


class Stamp(NamedTuple):
    """Says which gang a pod is in. A pod without one is from an earlier release, and stays in the gang that it has."""

    scope: Scope
    hosts: int

    def annotation(self) -> dict[str, str]:
        return {keys.RAY_MEMBER: f"{self.scope}/{self.hosts}"}

    @classmethod
    def of(cls, annotations: Mapping[str, str]) -> "Stamp | None":
        scope, _, hosts = annotations.get(keys.RAY_MEMBER, "").partition("/")
        return cls(Scope(scope), number(hosts, 9) or 1) if scope in tuple(Scope) else None


class Replica(NamedTuple):
    group: str
    position: int
    """KubeRay's replica index. A replica that is made again gets the lowest that is free."""

    @classmethod
    def of(cls, labels: Mapping[str, str]) -> "Replica | None":
        """None without KubeRay's feature RayMultiHostIndexing."""
        if labels.get("ray.io/node-type") == "head":
            return cls(HEAD, 0)
        index = number(labels.get(_REPLICA_INDEX, ""), 9)
        return cls(labels[GROUP], index) if index is not None and labels.get(GROUP) else None

    @property
    def part(self) -> str:
        return _HEAD_PART if self.group == HEAD else f"{_slug(self.group)}-{self.position}"


def _slug(group: str) -> str:
    """A group's name is a label value, and so may have characters that a RankTable's name must not."""
    plain = "-".join(re.findall("[a-z0-9]+", group.lower()))
    return group if plain == group else f"{plain}-{hashlib.sha256(group.encode()).hexdigest()[:5]}"


class _Head(Part):
    template: Pod
    labels: dict[str, str] = pydantic.Field(default_factory=dict)


class _Workers(_Head):
    group_name: str
    replicas: Count = 0
    min_replicas: Count = 0
    max_replicas: Count = 2**31 - 1
    num_of_hosts: Count = 1
    suspend: bool = False


class _ClusterSpec(Part):
    head_group_spec: _Head
    worker_group_specs: tuple[_Workers, ...] = ()
    enable_in_tree_autoscaling: bool = False
    suspend: bool = False


class _JobSpec(Part):
    ray_cluster_spec: _ClusterSpec


class _ServiceSpec(Part):
    ray_cluster_config: _ClusterSpec


class _RayCluster(Part):
    metadata: Metadata = Metadata()
    spec: _ClusterSpec


class _RayJob(Part):
    metadata: Metadata = Metadata()
    spec: _JobSpec


class _RayService(Part):
    metadata: Metadata = Metadata()
    spec: _ServiceSpec


@dataclass(frozen=True)
class Group:
    """The head, or a worker group."""

    role: PodSet
    """One replica."""
    replicas: int
    minimum: int
    suspended: bool

    @property
    def name(self) -> str:
        return self.role.name

    def times(self, replicas: int) -> PodSet:
        return replace(self.role, pods=self.role.pods * replicas)


@dataclass(frozen=True)
class Cluster:
    metadata: Json
    groups: Mapping[str, Group]
    """By name, the head first."""
    suspended: bool
    autoscales: bool
    default_scope: Scope = Scope.REPLICA

    def _annotation(self, key: str, group: Group, *first: Json) -> str:
        metadatas = (*first, group.role.template["metadata"], self.metadata)
        texts = ((each.get("annotations") or {}).get(key, "").strip() for each in metadatas)
        return next(filter(None, texts), "")

    def stated_scope(self, group: Group, *first: Json) -> str:
        return self._annotation(keys.RAY_GANG, group, *first)

    def scope(self, group: Group, *first: Json) -> Scope:
        """`first` is a pod's own metadata. Raises UserError."""
        text = self.stated_scope(group, *first) or self.default_scope
        if text.lower() not in tuple(Scope):
            raise UserError(f"Annotation {keys.RAY_GANG} must be replica or cluster, found {quoted(text)}")
        return Scope(text.lower())

    def as_pod_group(self) -> "Cluster":
        """For pods that have the annotation although the RayCluster has none, as in place of Volcano's PodGroup."""
        fixed = {name: replace(group, minimum=group.replicas) for name, group in self.groups.items()}
        return replace(self, groups=self.groups if self.autoscales else fixed, default_scope=Scope.CLUSTER)

    def stated_size(self, group: Group) -> int | None:
        """The size of the plain group that its pods form, if the user has stated one that is not a replica's."""
        count = settings.pod_count([group.role.template["metadata"], self.metadata])
        if count in (None, 1 if self.restarts_in_place(group) else group.role.pods):
            return None
        if self.scope(group) is Scope.CLUSTER:
            raise UserError(f"Annotations {keys.PODS} and {keys.RAY_GANG} both give the gang's size. Remove the first")
        return count

    def restarts_in_place(self, group: Group) -> bool:
        """Only plain pods and groups can. Beside `ray-gang` the annotation is a mistake, which the gang reports."""
        return self._annotation(keys.RESTART, group).lower() == Restart.IN_PLACE and not self.stated_scope(group)

    def is_plain(self, group: Group) -> bool:
        """Whether its pods are plain pods or a plain group. Raises UserError."""
        return bool(self.stated_size(group)) or self.restarts_in_place(group)

    def with_npus(self) -> list[Group]:
        """The labelled groups. If there is none, MindCluster's label may have opted the pods in."""
        found = [group for group in self.groups.values() if group.role.npus]
        return [group for group in found if group.role.labelled] or found

    def minimum(self) -> list[PodSet]:
        """The pods that start together."""
        groups = (group for group in self.with_npus() if self.scope(group) is Scope.CLUSTER and not group.suspended)
        return [group.times(group.minimum) for group in groups if group.minimum and not self.restarts_in_place(group)]

    def together(self, roles: Sequence[PodSet]) -> WorkloadInfo:
        """The gang of the cluster's minimum size, or of what there is to start of it."""
        minimum = self.minimum()
        if sum(role.pods for role in roles) != sum(role.pods for role in minimum):
            npus = sum(role.pods * role.npus for role in roles)
            roles = [self.with_blocks_for(role, npus) for role in roles]
        return self.loose_gang(roles)

    def loose_gang(self, roles: Sequence[PodSet]) -> WorkloadInfo:
        return replace(self._gang(roles), lasting=bool(roles), is_loose=True)

    def lack_of_minimum(self) -> WorkloadInfo | None:
        asking = [group for group in self.with_npus() if self.stated_scope(group).lower() == Scope.CLUSTER]
        if not asking or any(group.minimum for group in asking):
            return None
        return replace(self._gang([group.role for group in asking]), problem=_NO_MINIMUM)

    def replica(self, group: Group | None, name: str = "") -> WorkloadInfo:
        """KubeRay leaves the pods of a group that has been removed from the spec."""
        if group is None:
            return replace(self._gang([stand_in(name, 1, 0)]), lasting=False)
        info = self._gang([group.role])
        return replace(info, suspended=self.suspended or group.suspended, gangs=group.replicas * (not group.suspended))

    def group_of_part(self, part: str) -> tuple[Group | None, int]:
        """Also returns the replica's index."""
        index = number(part.rpartition("-")[2]) or 0
        return next((each for each in self.groups.values() if Replica(each.name, index).part == part), None), index

    def gangs(self) -> list[tuple[str, WorkloadInfo]]:
        """Each sort of gang that a new cluster has, with its group's name if it is of one group."""
        found, minimum = [], {role.name: role for role in self.minimum()}
        if first := self.lack_of_minimum() or (minimum and self.together(list(minimum.values()))):
            found.append(("", first))
        asking = [group for group in self.groups.values() if group.role.npus]
        if plain := [group.times(group.replicas) for group in asking if self.stated_size(group)]:
            found.append(("", replace(self._gang(plain), in_place_problem=None)))
        for group in asking:
            info = self._own_gangs(group)
            if self.scope(group) is Scope.CLUSTER:
                role = self.with_blocks_for(group.role, group.role.pods * group.role.npus)
                info = replace(info, roles=(role,), gangs=info.gangs - group.minimum * (group.name in minimum))
            if info.gangs and not self.stated_size(group):
                found.append((group.name, info))
        # A cluster that starts with no NPUs is asked about for the replica that the autoscaler would add.
        return found or [(group.name, replace(self._own_gangs(group), gangs=1)) for group in asking]

    def _own_gangs(self, group: Group) -> WorkloadInfo:
        info = self.replica(group)
        if not self.restarts_in_place(group):
            return info
        alone = replace(group.role, pods=1)
        return replace(info, roles=(alone,), gangs=info.gangs * group.role.pods, in_place_problem=None)

    def _gang(self, roles: Sequence[PodSet]) -> WorkloadInfo:
        owner = Owner.of(self.metadata)
        parent = owner if owner and group_of(owner.api_version) == "ray.io" else None
        is_job = parent is not None and parent.kind == "RayJob"
        has_driver = is_job and any(role.name == HEAD for role in roles)
        return WorkloadInfo(
            tuple(roles),
            self.suspended,
            restart=SafeRestart(problem=_HEAD_OF_JOB if has_driver else None),
            in_place_problem=_NOT_IN_PLACE,
            endless=not is_job,
            parent=parent and f"{parent.kind}/{parent.name}",
        )

    def with_blocks_for(self, role: PodSet, npus: int) -> PodSet:
        own = with_blocks_for(npus, role.template["metadata"], self.metadata)
        return replace(role, template=role.template | {"metadata": own})


def with_blocks_for(npus: int, own: Json, *above: Json) -> Json:
    """Block sizes are meant for the cluster's minimum size. A smaller gang gets the largest parts that divide it."""
    sizes = zip((keys.SUPER_POD_BLOCK, keys.RACK_BLOCK), settings.block_sizes([own, *above]), strict=True)
    fitted = {key: str(math.gcd(size, npus)) for key, size in sizes if size}
    return own | {"annotations": (own.get("annotations") or {}) | fitted}


def stand_in(name: str, pods: int, npus: int) -> PodSet:
    """For running pods whose template is gone."""
    container = {"resources": {"limits": {keys.RESOURCE: str(npus)}}}
    return PodSet(name, pods, {"metadata": {}, "spec": {"containers": [container]}}, _HOST_INDEX)


def with_default_table(own: Json, above: Json) -> Json:
    """A Ray program's world is seldom the whole gang, and RANK_TABLE_FILE would make it wait for the other ranks."""
    if any((each.get("annotations") or {}).get(keys.RANK_TABLE, "").strip() for each in (own, above)):
        return own
    return own | {"annotations": (own.get("annotations") or {}) | {keys.RANK_TABLE: "file"}}


def read(body: Json) -> Cluster:
    """Takes any of the three kinds. Raises UserError."""
    if (kind := documents.kind_of(body)) == "rayjob":
        job = documents.validate(_RayJob, body)
        return _cluster(job.metadata, job.spec.ray_cluster_spec)
    if kind == "rayservice":
        service = documents.validate(_RayService, body)
        return _cluster(service.metadata, service.spec.ray_cluster_config)
    cluster = documents.validate(_RayCluster, body)
    return _cluster(cluster.metadata, cluster.spec)


def _cluster(metadata: Metadata, spec: _ClusterSpec) -> Cluster:
    above = metadata.json_object()

    def role(name: str, written: _Head, hosts: int) -> PodSet:
        template = written.template.json_object()
        own = template["metadata"] | {"labels": template["metadata"].get("labels", {}) | written.labels}
        labels = {"ray.io/cluster": metadata.name, GROUP: name}
        labels["ray.io/node-type"] = "head" if name == HEAD else "worker"
        return PodSet(name, hosts, template | {"metadata": with_default_table(own, above)}, _HOST_INDEX, labels=labels)

    groups = {HEAD: Group(role(HEAD, spec.head_group_spec, 1), 1, 1, False)}
    for each in spec.worker_group_specs:
        if each.group_name in groups:
            raise UserError(f"Two groups have the groupName {quoted(each.group_name)}. Rename one of them")
        replicas = max(min(each.replicas, each.max_replicas), each.min_replicas)
        one = role(each.group_name, each, each.num_of_hosts or 1)
        groups[each.group_name] = Group(one, replicas, each.min_replicas, each.suspend)
    return Cluster(above, groups, spec.suspend, spec.enable_in_tree_autoscaling)


def is_cluster(owner: Owner | None) -> bool:
    return owner is not None and (group_of(owner.api_version), owner.kind) == ("ray.io", "RayCluster")


def first_stamp(metadata: Json) -> dict[str, str]:
    """Leads the webhook from a new pod to its RayCluster, which then decides the real stamp."""
    return Stamp(Scope.REPLICA, 1).annotation() if is_cluster(Owner.of(metadata)) else {}


def _claim(pod: PodMetadata) -> Membership | None:
    if pod.owner is None or not is_cluster(pod.owner):
        return None
    stamp, replica = Stamp.of(pod.annotations), Replica.of(pod.labels) or Replica("", 0)
    # During an upgrade, the earlier release may still lead and give a stamped pod another table.
    if stamp is None or ".raycluster" not in (pod.annotations.get(keys.TABLE) or ".raycluster"):
        return None
    ref, host = Ref("ray.io/v1", "RayCluster", pod.owner.name), pod.number(_HOST_INDEX) if stamp.hosts > 1 else 0
    if stamp.scope is Scope.CLUSTER:
        return Membership(ref, replica.group, host, size=stamp.hosts)
    ref = ref._replace(part=replica.part)
    return Membership(ref, replica.group, host, leader=pod.text(_REPLICA_NAME), size=stamp.hosts)


def _info(body: Json, part: str | None) -> WorkloadInfo:
    """From the spec alone. `ray_gangs` corrects it by the cluster's pods."""
    cluster = read(body)
    if part is None:
        gangs = cluster.gangs()
        return replace(gangs[0][1], parts=tuple(gangs)) if gangs else cluster.replica(cluster.groups[HEAD])
    return cluster.replica(cluster.group_of_part(part)[0]) if part else cluster.together(cluster.minimum())


RAY_CLUSTER = Adapter("ray.io", "RayCluster", "rayclusters", "raycluster", _claim, _info)
RAY_JOB = Adapter("ray.io", "RayJob", "rayjobs", "rayjob", lambda _pod: None, _info)
RAY_SERVICE = Adapter("ray.io", "RayService", "rayservices", "rayservice", lambda _pod: None, _info)
