"""The adapter for Indexed Jobs. A pod's rank is its completion index."""

from a5_operator.api.meta import Json
from a5_operator.api.ranktable import MAX_PODS
from a5_operator.api.settings import Settings
from a5_operator.errors import UserError
from a5_operator.workloads import affinity, gang, pods
from a5_operator.workloads.gang import Gang
from a5_operator.workloads.pods import Pod

TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"
"""A pod that is deleted without it does not count against the Job's backoffLimit."""

_ENDINGS = {"Complete": "succeeded", "SuccessCriteriaMet": "succeeded", "Failed": "failed", "FailureTarget": "failed"}


def owns(pod: Pod) -> bool:
    return pod.owner is not None and (pod.owner.api_version, pod.owner.kind) == ("batch/v1", "Job")


def template_pod(job: Json) -> Pod:
    """A pod as the Job controller and our webhook would make it."""
    template, name = job["spec"]["template"], job["metadata"].get("name", "")
    metadata = template.get("metadata") or {}
    labels = {"job-name": name, "batch.kubernetes.io/job-name": name} | (metadata.get("labels") or {})
    identity = {"namespace": job["metadata"].get("namespace", ""), "labels": labels}
    return pods.parse({"metadata": identity, "spec": affinity.without_node_name(template["spec"])})


def gang_of(job: Json) -> Gang:
    metadata, spec, status = job["metadata"], job["spec"], job.get("status") or {}
    size = spec.get("completions") or 0
    try:
        settings, problem = (
            gang.settings_of([spec["template"].get("metadata") or {}, metadata]),
            shape_problem(spec, size),
        )
        if problem is None and size and (npus := template_pod(job).npus):
            settings.check_blocks(size, npus)
    except UserError as error:
        settings, problem = Settings(), f"{error}."
    endings = [_ENDINGS.get(found["type"]) for found in status.get("conditions") or () if found["status"] == "True"]
    return Gang(
        kind="Job",
        namespace=metadata.get("namespace", ""),
        name=metadata.get("name", ""),
        uid=metadata.get("uid", ""),
        created=metadata.get("creationTimestamp") or "",
        size=size,
        settings=settings,
        suspended=bool(spec.get("suspend")),
        outcome=next(filter(None, endings), None),
        done=frozenset() if problem else _indexes(status.get("completedIndexes", "")),
        problem=problem or _lost_index(status),
    )


def shape_problem(spec: Json, size: int) -> str | None:
    if spec.get("completionMode") != "Indexed":
        return "spec.completionMode must be Indexed, so that each pod has a rank."
    if size > MAX_PODS:
        return f"spec.completions is {size:,}, and a gang can have {MAX_PODS:,} pods. Give each pod more NPUs."
    if spec["parallelism"] < size:
        return (
            f"spec.parallelism is {spec['parallelism']} and spec.completions is {size}, so the pods never all exist "
            f"at once. Set spec.parallelism to {size}."
        )
    return None


def _lost_index(status: Json) -> str | None:
    if not status.get("failedIndexes"):
        return None
    return (
        f"Index {status['failedIndexes'][:60]} has used up spec.backoffLimitPerIndex, so the gang cannot be whole "
        "again. Delete the Job, and set spec.maxFailedIndexes to 0 to have the next one fail at once."
    )


def _indexes(text: str) -> frozenset[int]:
    """Reads Kubernetes' "1,3-5"."""
    spans = (part.partition("-") for part in text.split(",") if part)
    return frozenset(index for first, _, last in spans for index in range(int(first), int(last or first) + 1))
