"""Jobs. An Indexed Job's pod has its completion index as its rank."""

from collections.abc import Sequence
from typing import Annotated, Any

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import MAX_PODS
from a5_operator.workloads import kueue, manifest, retries
from a5_operator.workloads.info import (
    Adapter,
    Deadline,
    Membership,
    PodMetadata,
    PodSet,
    Ref,
    SafeRestart,
    WorkloadInfo,
    number,
)
from a5_operator.workloads.manifest import Count, Metadata, Part, Pod, one_of

TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"
"""A pod that is deleted without it does not count against the Job's backoffLimit."""
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
CONTROLLER_LABELS = ("batch.kubernetes.io/controller-uid", "controller-uid")


class _Selector(Part):
    match_labels: dict[str, str] | None = None


class Spec(Part):
    template: Pod
    completion_mode: Annotated[str, one_of("Indexed", "NonIndexed")] = "NonIndexed"
    completions: Count | None = None
    parallelism: Count = 1
    suspend: bool = False
    backoff_limit: Count = 6
    active_deadline_seconds: int | None = None
    pod_failure_policy: dict[str, Any] | None = None
    manual_selector: bool = False
    selector: _Selector = _Selector()

    @property
    def pods(self) -> int:
        return self.parallelism if self.completions is None else self.completions

    @property
    def fails_with_pod(self) -> bool:
        """A policy of the user's own might ignore the failure."""
        return self.backoff_limit == 0 and self.pod_failure_policy in (None, retries.POLICY)

    @property
    def selector_labels(self) -> tuple[str, ...]:
        """Those that can be taken off a pod. Without our own label we would no longer see it."""
        if not self.manual_selector:
            return CONTROLLER_LABELS
        return tuple(key for key in self.selector.match_labels or () if key != keys.MANAGED)

    def problem(self, path: str) -> str | None:
        if not self.parallelism < self.pods <= MAX_PODS:
            return None
        return (
            f"{path}.parallelism is {self.parallelism} and {path}.completions is {self.pods}, so the pods never all "
            f"exist at once. Set {path}.parallelism to {self.pods}."
        )


class _Status(manifest.Status):
    completed_indexes: str = ""
    failed_indexes: str = ""
    start_time: str | None = None

    @property
    def running_since(self) -> str | None:
        """A resumed Job has its old start time until the controller has written the new one."""
        is_stale = any(found.type == "Suspended" and found.status == "True" for found in self.conditions)
        return None if is_stale else self.start_time


class _Job(Part):
    metadata: Metadata = Metadata()
    spec: Spec
    status: _Status = _Status()


def safe_restart(specs: Sequence[Spec]) -> SafeRestart:
    """For a gang whose pods belong to Jobs with these specs."""
    labels = tuple(sorted({key for spec in specs for key in spec.selector_labels}))
    strict = [spec for spec in specs if retries.may_fail_when_disrupted(spec.pod_failure_policy)]
    problem = None
    if not all(spec.selector_labels for spec in strict):
        problem = (
            "The Job's podFailurePolicy could fail it when its pods are deleted, and its manual selector has no label "
            "that can be taken off them. Create it again with a first rule that ignores DisruptionTarget."
        )
    return SafeRestart(problem, all(spec.selector_labels for spec in specs), bool(strict), labels)


def index_of(pod: PodMetadata) -> int | None:
    return number(pod.annotations.get(COMPLETION_INDEX) or pod.text(COMPLETION_INDEX))


def _claim(pod: PodMetadata) -> Membership | None:
    owner = pod.owner_of_kind("batch", "Job")
    return owner and Membership(Ref("batch/v1", "Job", owner.name), index=index_of(pod))


def _info(body: Json, _part: str | None) -> WorkloadInfo:
    job = documents.validate(_Job, body)
    spec, status = job.spec, job.status
    index_key = COMPLETION_INDEX if spec.completion_mode == "Indexed" else None
    labels = dict.fromkeys(("job-name", "batch.kubernetes.io/job-name"), job.metadata.name)
    has_own_policy = spec.pod_failure_policy not in (None, retries.POLICY)
    outcome = status.outcome(("Complete", "SuccessCriteriaMet"), ("Failed", "FailureTarget"))
    return WorkloadInfo(
        (PodSet("", spec.pods, spec.template.json_object(), index_key, labels=labels),),
        suspended=spec.suspend,
        outcome=outcome,
        retries_can_stop=bool(spec.backoff_limit) and not has_own_policy and outcome is None,
        excuses_disruptions=not has_own_policy,
        restart=safe_restart([spec]),
        done=_indexes(status.completed_indexes),
        problem=kueue.partly_admitted(body, spec.parallelism, spec.pods) or spec.problem("spec") or _lost_index(status),
        lasting=not any(owner.kind == "JobSet" for owner in job.metadata.owner_references),
        deadline=Deadline.of(spec.active_deadline_seconds, status.running_since),
        fails_with_pod=spec.fails_with_pod,
    )


def _lost_index(status: _Status) -> str | None:
    if not status.failed_indexes:
        return None
    return (
        f"Index {status.failed_indexes[:60]} has used up spec.backoffLimitPerIndex, so the gang cannot be whole "
        "again. Delete the Job, and set spec.maxFailedIndexes to 0 to have the next one fail at once."
    )


def _indexes(text: str) -> frozenset[int]:
    """Reads Kubernetes' "1,3-5"."""
    spans = ([min(number(end) or 0, MAX_PODS) for end in part.split("-")] for part in text.split(",") if part)
    return frozenset(index for span in spans for index in range(span[0], span[-1] + 1))


JOB = Adapter("batch", "Job", "jobs", "job", _claim, _info)
