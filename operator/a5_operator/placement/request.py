"""The planner's input, a Request, and its answer, a Plan or a Refusal."""

import datetime
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from a5_operator.api.settings import Settings
from a5_operator.errors import counted, listed, quoted
from a5_operator.placement.nodeinfo import NodeInfo, PodUsage
from a5_operator.workloads import needs
from a5_operator.workloads.blocks import BlockSizes, Role
from a5_operator.workloads.needs import Needs

_LAST_DATE = 253_402_300_799  # The end of the year 9999.


@dataclass(frozen=True, slots=True)
class PodSetRequest:
    """Consecutive pod ranks that are alike in all that matters to a plan."""

    pods: int
    needs: Needs
    blocks: BlockSizes = BlockSizes()  # noqa: RUF009 - It is a tuple.
    name: str = field(default="", compare=False)
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def role(self) -> Role:
        return Role(self.name, self.pods, self.needs.npus, self.blocks)


@dataclass(frozen=True, slots=True)
class Request:
    pods: int
    needs: Needs
    """The needs of each pod. With `pod_sets`, these only cover the largest."""
    settings: Settings = field(default_factory=Settings)
    """The block sizes must have passed `blocks.check`."""
    avoid: frozenset[str] = frozenset()
    # Other pods' terms match these. Equality ignores them, so that similar jobs can share cached results.
    namespace: str = field(default="", compare=False)
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    pod_sets: tuple[PodSetRequest, ...] = ()
    """In rank order. It is empty if all pods are alike."""
    labels_by_rank: tuple[Mapping[str, str], ...] = field(default=(), compare=False)
    """Another job's anti-affinity may tell the pods of one set apart. It is empty if the sets' labels say all."""

    @property
    def sets(self) -> tuple[PodSetRequest, ...]:
        return self.pod_sets or (PodSetRequest(self.pods, self.needs, BlockSizes.of(self.settings), "", self.labels),)

    @property
    def set_of_rank(self) -> list[int]:
        """For each pod rank, a position in `sets`."""
        return [index for index, each in enumerate(self.sets) for _ in range(each.pods)]

    @property
    def npus(self) -> int:
        return sum(each.pods * each.needs.npus for each in self.sets)

    def with_labels(self, keys: Sequence[str]) -> Hashable:
        """Returns a value that is equal only for equal requests in one namespace, whose pods agree in these labels."""
        return self, self.namespace, tuple(tuple(map(each.labels.get, keys)) for each in self.sets)

    def usages(self, job: Hashable) -> list[PodUsage]:
        """Returns what a plan reserves for each pod rank."""
        each_set = [PodUsage(each.needs, job, (), self.namespace, each.labels, reserved=True) for each in self.sets]
        return [each_set[index] for index in self.set_of_rank]

    def alike(self, each: Needs) -> "Request":
        """Returns the request that this job would have if all its pods had these needs."""
        return Request(self.pods, each, self.settings, self.avoid, self.namespace, self.labels, (), self.labels_by_rank)

    def with_needs(self, change: Callable[[Needs], Needs]) -> "Request":
        """`change` must not change any resources."""
        if not self.pod_sets:
            return self.alike(change(self.needs))
        return replace(self, pod_sets=tuple(replace(each, needs=change(each.needs)) for each in self.pod_sets))

    def __str__(self) -> str:
        is_common = len({each.blocks for each in self.sets}) == 1
        sizes = []
        for (npus, blocks), alike in itertools.groupby(self.sets, lambda each: (each.needs.npus, each.blocks)):
            size = f"{counted(sum(each.pods for each in alike), 'pod')} of {counted(npus, 'NPU')}"
            sizes.append(size if is_common else _within(size, _in_words(blocks)))
        constraints = _in_words(self.sets[0].blocks) if is_common else []
        return _within(listed(sizes), constraints + ["one UB memory domain"] * self.settings.one_memory_domain)


def _in_words(blocks: BlockSizes) -> list[str]:
    levels = zip(("super pod", "rack"), blocks, strict=True)
    return [f"{name} blocks of {counted(size, 'NPU')}" for name, size in levels if size]


def _within(size: str, constraints: list[str]) -> str:
    return f"{size} in {' and '.join(constraints)}" if constraints else size


def of(
    parts: Sequence[PodSetRequest], namespace: str, settings: Settings, avoid: frozenset[str] = frozenset()
) -> Request:
    """Joins the consecutive parts that are alike. Only labels that the job's own terms read set pods apart."""
    distinct = {id(part.needs): part.needs for part in parts}.values()
    read = needs.labels_read(distinct)
    sets = []
    for _, alike in itertools.groupby(parts, lambda part: (part.needs, part.blocks, [*map(part.labels.get, read)])):
        first, *others = alike
        sets.append(replace(first, pods=first.pods + sum(part.pods for part in others)))
    size, first = sum(each.pods for each in sets), sets[0]
    by_rank = tuple(part.labels for part in parts for _ in range(part.pods)) if len(sets) < len(parts) else ()
    if len(sets) == 1:
        return Request(
            size, first.needs, first.blocks.applied_to(settings), avoid, namespace, first.labels, (), by_rank
        )
    return Request(size, needs.covering(distinct), settings, avoid, namespace, first.labels, tuple(sets), by_rank)


class Assignment(NamedTuple):
    node: str
    super_pod: int | None
    rack: int | None

    @classmethod
    def of(cls, info: NodeInfo) -> "Assignment":
        return cls(info.node.name, info.hardware.super_pod, info.hardware.rack)


def extent(assignments: Iterable[Assignment]) -> tuple[int, int, int, list[str]]:
    """Sorts plans by their super pods, racks and nodes. A node in no super pod, or in no rack, counts as one."""
    ranked = list(assignments)
    super_pods = {each.node if each.super_pod is None else each.super_pod for each in ranked}
    racks = {each.node if each.rack is None else (each.super_pod, each.rack) for each in ranked}
    names = [each.node for each in ranked]
    return len(super_pods), len(racks), len(set(names)), names


@dataclass(frozen=True)
class Plan:
    assignments: tuple[Assignment, ...]
    """The node of each pod rank."""
    relaxed: tuple[str, ...] = ()
    """The constraints that `placement: preferred` has relaxed."""

    def by_node(self, usages: Iterable[PodUsage]) -> dict[str, list[PodUsage]]:
        """Takes one usage for each pod rank, and returns those of each node."""
        found = defaultdict(list)
        for assigned, pod in zip(self.assignments, usages, strict=True):
            found[assigned.node].append(pod)
        return found

    @property
    def super_pods(self) -> int:
        return len({assigned.super_pod for assigned in self.assignments if assigned.super_pod is not None})

    @property
    def racks(self) -> int:
        return len({(assigned.super_pod, assigned.rack) for assigned in self.assignments if assigned.rack is not None})

    def __str__(self) -> str:
        sizes = (
            (len({assigned.node for assigned in self.assignments}), "node"),
            (self.racks, "rack"),
            (self.super_pods, "super pod"),
        )
        where = " in ".join(counted(number, noun) for number, noun in sizes if number)
        relaxed = f" It breaks the {' and the '.join(self.relaxed)}, which could not be had." if self.relaxed else ""
        return f"{counted(len(self.assignments), 'pod')} on {where}.{relaxed}"


class Excluded(NamedTuple):
    nodes: int
    example: str


def timestamp(unix_time: int) -> str:
    return datetime.datetime.fromtimestamp(min(unix_time, _LAST_DATE), datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class ReservedNodes(NamedTuple):
    """The nodes that the queue keeps for a job that waits."""

    names: frozenset[str]
    expires_at: int
    needed_at: int | None
    """The Unix time before which the job cannot start, by the deadlines of the jobs in its way."""

    def __str__(self) -> str:
        nodes, until = counted(len(self.names), "node"), timestamp(self.expires_at)
        return f"It has {nodes} reserved until {until}, and waits for the jobs there to end."


@dataclass(frozen=True)
class Refusal:
    request: Request
    best_fit: int
    """The most pods that fit in whole blocks, on nodes that can form a job."""
    total_slots: int
    """How many pods the nodes that are not excluded could take if blocks and networks were ignored."""
    excluded: Mapping[str, Excluded]
    """The excluded nodes by reason."""
    role: str = ""
    """The role that does not fit, where the pods differ. `total_slots` and `excluded` are about its pods."""
    free_npus: int | None = None
    """With `role`, the free NPUs of the nodes that any role could use."""
    depends_on_labels: bool = False
    """Equal requests may differ in their labels, and then another of them might fit."""
    on_idle_cluster: "Refusal | None" = None
    """The answer if no pod ran and every node were well, provided that it is a refusal too."""
    cluster_size: str = ""
    """The cluster's NPUs in words, for such a refusal."""
    reserved: ReservedNodes | None = None
    has_failed: bool = False
    """The planner has raised an error, so the counts mean nothing."""

    def __str__(self) -> str:
        if self.has_failed:
            return (
                f"Needs {self.request}, but planning it failed with an internal error, which is in the operator's log. "
                "It is tried again when the cluster changes. Please report this."
            )
        text = f"Needs {self.request}; the best fit is {counted(self.best_fit, 'pod')}."
        if (idle := self.on_idle_cluster) is None:
            return (f"{text} {self.reserved}" if self.reserved else text) + self._causes()
        return (
            f"{text} It would not fit even on the idle cluster, which has room for {idle.best_fit:,} of its pods. "
            f"{self.cluster_size} Change the job, or it waits until the cluster grows.{idle._causes()}"
        )

    def _causes(self) -> str:
        text, request = "", self.request
        if self.role:
            text = f" Not all pods of role {quoted(self.role)} fit beside the other roles."
            if self.free_npus is not None and self.free_npus < request.npus:
                text += f" The job needs {request.npus:,} NPUs, and the nodes that it may use have {self.free_npus:,}."
        elif self.total_slots > self.best_fit:
            limits = ["within their topology spread and affinity"] * bool(request.needs.pod_selectors)
            limits += ["in whole blocks"] * any(BlockSizes.of(request.settings))
            limits.append("on nodes that share a network level, a topology file, a driver version and a chip variant")
            text = f" There is room for {self.total_slots:,}, but not {' '.join(limits)}."
        ranked = sorted(self.excluded.items(), key=lambda item: (-item[1].nodes, item[0]))
        counts = [f"{found.nodes:,} {reason} ({found.example})" for reason, found in ranked]
        return f"{text} Excluded nodes: {'; '.join(counts)}." if counts else text
