"""The planner's input, a Request, and its answer, a Plan or a Refusal."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from a5_operator.api.settings import Settings
from a5_operator.errors import counted
from a5_operator.placement.nodeinfo import NodeInfo, PodUsage
from a5_operator.workloads import needs
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.pods import Pod


@dataclass(frozen=True, slots=True)
class Request:
    pods: int
    needs: Needs
    """The needs of each pod."""
    settings: Settings = field(default_factory=Settings)
    """The block sizes must have passed `Settings.check_blocks`."""
    one_per_node: bool = False
    avoid: frozenset[str] = frozenset()
    # Other pods' anti-affinity matches these. Equality ignores them, so that similar jobs can share cached results.
    namespace: str = field(default="", compare=False)
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def npus(self) -> int:
        return self.pods * self.needs.npus

    def usages(self, job: Hashable) -> list[PodUsage]:
        """Returns what a plan reserves for each pod rank."""
        return [PodUsage(self.needs, job, (), self.namespace, self.labels, reserved=True)] * self.pods

    def __str__(self) -> str:
        settings = self.settings
        constraints = [
            f"{name} blocks of {counted(size, 'NPU')}"
            for name, size in (("super pod", settings.super_pod_block), ("rack", settings.rack_block))
            if size
        ]
        constraints += ["one UB memory domain"] if settings.one_memory_domain else []
        size = f"{counted(self.pods, 'pod')} of {counted(self.needs.npus, 'NPU')}"
        return f"{size} in {' and '.join(constraints)}" if constraints else size


def plannable(pods: Sequence[Pod]) -> bool:
    """A plan treats all pods alike, so they must all select the same nodes."""
    return len({(pod.needs.node_selector, pod.needs.node_terms) for pod in pods}) == 1


def of(
    pod_sets: Iterable[Needs], pods: Sequence[Pod], size: int, settings: Settings, avoid: frozenset[str] = frozenset()
) -> Request:
    """Each pod is planned as if it were of the largest pod set. `pods` give the labels that anti-affinity sees."""
    covering, sample = needs.covering(pod_sets), max(pods, key=lambda pod: pod.npus)
    one_per_node = any(term.applies(pod.namespace, pod.labels) for term in covering.anti_affinity for pod in pods)
    return Request(size, covering, settings, one_per_node, avoid, sample.namespace, sample.labels)


class Assignment(NamedTuple):
    node: str
    super_pod: int | None
    rack: int | None

    @classmethod
    def of(cls, info: NodeInfo) -> "Assignment":
        return cls(info.node.name, info.hardware.super_pod, info.hardware.rack)


@dataclass(frozen=True)
class Plan:
    assignments: tuple[Assignment, ...]
    """The node of each pod rank."""
    relaxed: tuple[str, ...] = ()
    """The constraints that `placement: preferred` has relaxed."""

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


@dataclass(frozen=True)
class Refusal:
    request: Request
    best_fit: int
    """The most pods that fit in whole blocks, on nodes that can form a job."""
    total_slots: int
    """How many pods the nodes that are not excluded could take if blocks and networks were ignored."""
    excluded: Mapping[str, Excluded]
    """The excluded nodes by reason."""

    @property
    def depends_on_labels(self) -> bool:
        """Equal requests may differ in their labels, and then another of them might fit."""
        return "ruled out by another pod's anti-affinity" in self.excluded

    def __str__(self) -> str:
        text = f"Needs {self.request}; the best fit is {counted(self.best_fit, 'pod')}."
        if self.total_slots > self.best_fit:
            text += (
                f" There is room for {self.total_slots:,}, but not in whole blocks on nodes that share a network "
                "level, a topology file, a driver version and a chip variant."
            )
        ranked = sorted(self.excluded.items(), key=lambda item: (-item[1].nodes, item[0]))
        counts = [f"{found.nodes:,} {reason} ({found.example})" for reason, found in ranked]
        return f"{text} Excluded nodes: {'; '.join(counts)}." if counts else text
