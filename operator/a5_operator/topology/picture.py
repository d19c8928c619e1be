"""The data that `a5ctl topology` draws. The names of these fields are the keys of `-o json`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Use(StrEnum):
    """What an NPU is doing. If several values apply, the first one is used."""

    QUARANTINED = "quarantined"
    FAULTY = "faulty"
    JOB = "job"
    OTHER_POD = "other_pod"
    SHARED = "shared"
    PLANNED = "planned"
    UNAVAILABLE = "unavailable"
    FREE = "free"


class ProblemKind(StrEnum):
    """The kinds of problem that a node may have, the most severe first."""

    LOST = "lost"
    MALFORMED = "malformed"
    AGENT_DOWN = "agent_down"
    NOT_READY = "not_ready"
    FAULTY = "faulty"
    QUARANTINED = "quarantined"
    CORDONED = "cordoned"
    SUSPECT = "suspect"
    WARNING = "warning"


USE_WORDS = {
    Use.JOB: "in jobs",
    Use.PLANNED: "planned",
    Use.OTHER_POD: "in other pods",
    Use.SHARED: "shared",
    Use.FREE: "free",
    Use.UNAVAILABLE: "unavailable",
    Use.QUARANTINED: "quarantined",
    Use.FAULTY: "faulty",
}
PROBLEM_WORDS = {
    ProblemKind.LOST: "lost",
    ProblemKind.MALFORMED: "malformed",
    ProblemKind.AGENT_DOWN: "agent down",
    ProblemKind.NOT_READY: "not ready",
    ProblemKind.FAULTY: "faulty",
    ProblemKind.QUARANTINED: "quarantined",
    ProblemKind.CORDONED: "cordoned",
    ProblemKind.SUSPECT: "network suspect",
    ProblemKind.WARNING: "warning",
}
PROBLEM_MARKS = dict(zip(ProblemKind, "?%@!xq=~*", strict=True))


@dataclass(frozen=True, slots=True)
class Shares:
    total: int
    pods: tuple[str, ...]
    """The namespace/name of the pod that holds each share in use."""


@dataclass(frozen=True, slots=True)
class Npu:
    id: int
    """The physical id."""
    use: Use
    job: str | None = None
    """The job that holds it or is planned onto it, even if it has failed since."""
    pod: str | None = None
    shares: Shares | None = None
    """None for an NPU that is not shared."""


@dataclass(frozen=True, slots=True)
class Problem:
    kind: ProblemKind
    message: str


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    product: str | None
    super_pod: int | None
    rack: int | None
    npus: tuple[Npu, ...]
    problems: tuple[Problem, ...]
    """The most severe problem comes first."""


@dataclass(frozen=True, slots=True)
class Job:
    id: str
    """The RankTable's namespace/name."""
    kind: str
    workload: str
    phase: str
    reason: str
    message: str
    pods: int
    npus: int
    """The number of NPUs that the job holds, in the whole cluster."""
    planned_npus: int
    nodes: int
    racks: int


@dataclass(frozen=True)
class Picture:
    nodes: tuple[Node, ...]
    """These are sorted by super pod, rack and name."""
    jobs: tuple[Job, ...]
    """The largest job comes first."""

    def uses(self) -> dict[Use, int]:
        counts = Counter(npu.use for node in self.nodes for npu in node.npus)
        return {use: counts[use] for use in USE_WORDS}

    def shares(self) -> list[Shares]:
        return [npu.shares for node in self.nodes for npu in node.npus if npu.shares]

    def problem_counts(self) -> dict[ProblemKind, int]:
        """Counts the nodes that have each kind of problem."""
        counts = Counter(kind for node in self.nodes for kind in {problem.kind for problem in node.problems})
        return {kind: counts[kind] for kind in ProblemKind}

    def problems(self) -> list[tuple[Problem, list[str]]]:
        """Lists each problem once, with its nodes. For example, a suspect rack is one problem on many nodes."""
        found = defaultdict(list)
        for node in self.nodes:
            for problem in node.problems:
                found[problem].append(node.name)
        return sorted(found.items(), key=lambda item: severity_order(item[0]))

    def json_object(self) -> dict[str, object]:
        totals = {
            "super_pods": len({node.super_pod for node in self.nodes} - {None}),
            "racks": count_racks(self.nodes),
            "nodes": len(self.nodes),
            "npus": sum(len(node.npus) for node in self.nodes),
            "npus_by_use": {use.value: count for use, count in self.uses().items()},
            "shares": sum(each.total for each in self.shares()),
            "shares_in_use": sum(len(each.pods) for each in self.shares()),
            "nodes_by_problem": {kind.value: count for kind, count in self.problem_counts().items()},
        }
        return {"totals": totals, "jobs": self.jobs, "nodes": self.nodes}


def severity_order(problem: Problem) -> int:
    return list(ProblemKind).index(problem.kind)


def count_racks(nodes: Iterable[Node]) -> int:
    return len({(node.super_pod, node.rack) for node in nodes if node.rack is not None})
