"""The part of a picture that the user asks for."""

import fnmatch
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from a5_operator.errors import counted
from a5_operator.topology.picture import Job, Node, Picture


def job_names(job: Job) -> list[str]:
    """Returns, in lower case, the names besides its id by which `--job` and the page's search find a job."""
    namespace, _, table = job.id.partition("/")
    names = [table, job.workload, f"{job.kind}/{job.workload}", f"{namespace}/{job.workload}"]
    if job.kind == "JobSet":  # A TrainJob runs as a JobSet of its own name.
        names.append(f"TrainJob/{job.workload}")
    return [name.lower() for name in names]


@dataclass(frozen=True)
class Selection:
    """The command's filters. A node or job must match every filter that is set."""

    namespace: str | None = None
    """Narrows the list of jobs. Nodes are in no namespace."""
    job: str | None = None
    super_pod: int | None = None
    rack: int | None = None
    node: str | None = None
    """A name, or a pattern as in the shell."""
    faulty: bool = False

    def of(self, whole: Picture) -> Picture:
        jobs = self._jobs(whole.jobs)
        nodes = [node for node in whole.nodes if self._has_node(node)]
        if len(nodes) < len(whole.nodes):
            present = {npu.job for node in nodes for npu in node.npus}
            jobs = [job for job in jobs if job.id in present]
        if self.job is not None:
            wanted = {job.id for job in jobs}
            nodes = [node for node in nodes if any(npu.job in wanted for npu in node.npus)]
        return Picture(tuple(nodes), tuple(jobs))

    def describe(self, part: Picture, whole: Picture) -> str:
        """Says which filters made `part`, and how much of the cluster it is. Without filters, it is empty."""
        flags = []
        for name, value in asdict(self).items():
            if value is not None and value is not False:
                flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        nodes = f"{len(part.nodes):,} of {counted(len(whole.nodes), 'node')}"
        jobs = f"{len(part.jobs):,} of {counted(len(whole.jobs), 'job')}"
        return f"Filtered by {shlex.join(flags)}: {nodes} and {jobs}." if flags else ""

    def _jobs(self, jobs: Sequence[Job]) -> list[Job]:
        visible = [job for job in jobs if self.namespace in (None, job.id.partition("/")[0])]
        if self.job is None:
            return visible
        name = self.job.strip().lower()
        return [job for job in visible if name in (job.id.lower(), *job_names(job))]

    def _has_node(self, node: Node) -> bool:
        return (
            self.super_pod in (None, node.super_pod)
            and self.rack in (None, node.rack)
            and (self.node is None or fnmatch.fnmatchcase(node.name.lower(), self.node.strip().lower()))
            and (not self.faulty or bool(node.problems))
        )
