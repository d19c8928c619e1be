"""JobSets. All their Jobs are one gang, and each Job is a role."""

from typing import Any

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import MAX_PODS
from a5_operator.errors import UserError
from a5_operator.workloads import manifest, trainjob
from a5_operator.workloads.adapters import job
from a5_operator.workloads.info import JOB_OWNER, Adapter, Deadline, Membership, PodMetadata, PodSet, Ref, WorkloadInfo
from a5_operator.workloads.manifest import Count, Metadata, Part

_PREFIX = "jobset.sigs.k8s.io/"
_EXCLUSIVE = f"alpha.{_PREFIX}exclusive-topology"
_BY_NODE_SELECTOR = f"alpha.{_PREFIX}node-selector"


class _JobSpec(job.Spec):
    completion_mode: str = "Indexed"


class _JobTemplate(Part):
    metadata: Metadata = Metadata()
    spec: _JobSpec


class _Replicated(Part):
    name: str
    replicas: Count = 1
    template: _JobTemplate
    depends_on: tuple[dict[str, Any], ...] = ()

    def role(self, job_set: str) -> PodSet:
        spec = self.template.spec
        index_key = job.COMPLETION_INDEX if spec.completion_mode == "Indexed" else None
        labels = {f"{_PREFIX}jobset-name": job_set, f"{_PREFIX}replicatedjob-name": self.name}
        return PodSet(self.name, spec.pods, spec.template.json_object(), index_key, labels=labels)


class _Spec(Part):
    replicated_jobs: tuple[_Replicated, ...]
    coordinator: dict[str, Any] | None = None
    startup_policy: dict[str, Any] | None = None
    suspend: bool = False
    failure_policy: dict[str, Any] | None = None


class _JobSet(Part):
    metadata: Metadata = Metadata()
    spec: _Spec
    status: manifest.Status = manifest.Status()


def _claim(pod: PodMetadata) -> Membership | None:
    name = pod.text(f"{_PREFIX}jobset-name")
    if not name or not pod.owner_of_kind("batch", "Job"):
        return None
    role = f"{pod.text(f'{_PREFIX}replicatedjob-name')}-{pod.text(f'{_PREFIX}job-index')}"
    attempt = pod.number(f"{_PREFIX}restart-attempt") or 0
    return Membership(Ref("jobset.x-k8s.io/v1alpha2", "JobSet", name), role, job.index_of(pod), attempt)


def _info(body: Json, _part: str | None) -> WorkloadInfo:
    found = documents.validate(_JobSet, body)
    spec, name = found.spec, found.metadata.name
    # A step that prepares data may have NPUs too, and stays out of the gang by having no label.
    jobs = [each for each in spec.replicated_jobs if each.role(name).labelled] or spec.replicated_jobs
    with_npus = [each for each in jobs if each.replicas and each.role(name).npus]
    if sum(each.replicas for each in with_npus) > MAX_PODS:
        raise UserError(f"spec.replicatedJobs has more than {MAX_PODS:,} Jobs, and a gang can have that many pods")
    leader = (spec.coordinator or {}).get("replicatedJob")
    roles: list[PodSet] = []
    for each in sorted(jobs, key=lambda each: each.name != leader):
        role = each.role(name)
        replicas = each.replicas if role.npus and each.replicas else 1
        roles += (role.renamed(f"{each.name}-{replica}") for replica in range(replicas))
    outcome = found.status.outcome(("Completed",), ("Failed",))
    restart = job.safe_restart([each.template.spec for each in with_npus or jobs])
    specs = [each.template.spec for each in with_npus or jobs]
    # A JobSet that restarts makes new Jobs, whose deadlines start afresh.
    is_final = not any((spec.failure_policy or {}).get(key) for key in ("maxRestarts", "rules"))
    deadlines = [each.active_deadline_seconds or 0 for each in specs]
    return WorkloadInfo(
        tuple(roles),
        spec.suspend,
        outcome,
        problem=_problem(found, with_npus),
        ignored_settings=trainjob.warning(body),
        restart=restart,
        deadline=Deadline.of(max(deadlines, default=0)) if is_final and all(deadlines) else None,
        fails_with_pod=is_final and all(each.fails_with_pod for each in specs),
    )


def _problem(found: _JobSet, gang: list[_Replicated]) -> str | None:
    spec = found.spec
    if len(gang) > 1 and (spec.startup_policy or {}).get("startupPolicyOrder") == "InOrder":
        return "spec.startupPolicy is InOrder, so the Jobs with NPUs would wait for each other. Use AnyOrder."
    members = {each.name for each in gang}
    waiting = set(members)
    for each in spec.replicated_jobs:  # A Job depends only on earlier ones.
        if awaited := waiting & {str(other.get("name")) for other in each.depends_on}:
            if each.name in members:
                return f"Job {each.name} has dependsOn {min(awaited)}, which waits for the whole gang. Remove it."
            waiting.add(each.name)
    for each in gang:
        annotations = (found.metadata.annotations or {}) | (each.template.metadata.annotations or {})
        annotations |= each.template.spec.template.metadata.annotations or {}
        if _EXCLUSIVE in annotations and _BY_NODE_SELECTOR not in annotations and each.template.spec.pods > 1:
            return f"With {_EXCLUSIVE}, a Job's pods wait for its first to have a node. Use rack blocks instead."
        if problem := each.template.spec.problem(f"replicatedJobs[{each.name}].template.spec"):
            return problem
    return None


JOB_SET = Adapter("jobset.x-k8s.io", "JobSet", "jobsets", "jobset", _claim, _info, (JOB_OWNER,))
