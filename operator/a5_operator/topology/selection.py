"""The part of a picture that the user asks for."""

import fnmatch
from dataclasses import dataclass

from a5_operator.topology.picture import Job, Node, Picture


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
        jobs = [job for job in whole.jobs if self._has_job(job)]
        nodes = [node for node in whole.nodes if self._has_node(node)]
        if len(nodes) < len(whole.nodes):
            present = {npu.job for node in nodes for npu in node.npus}
            jobs = [job for job in jobs if job.id in present]
        if self.job is not None:
            wanted = {job.id for job in jobs}
            nodes = [node for node in nodes if any(npu.job in wanted for npu in node.npus)]
        return Picture(tuple(nodes), tuple(jobs))

    def _has_job(self, job: Job) -> bool:
        namespace, _, table = job.id.partition("/")
        names = (job.id, table, job.workload, f"{job.kind}/{job.workload}", f"{namespace}/{job.workload}")
        aliases = [f"TrainJob/{job.workload}"] * (job.kind == "JobSet")  # It runs as a JobSet of its own name.
        named = self.job is None or self.job.strip().lower() in map(str.lower, (*names, *aliases))
        return named and self.namespace in (None, namespace)

    def _has_node(self, node: Node) -> bool:
        return (
            self.super_pod in (None, node.super_pod)
            and self.rack in (None, node.rack)
            and (self.node is None or fnmatch.fnmatchcase(node.name.lower(), self.node.strip().lower()))
            and (not self.faulty or bool(node.problems))
        )
