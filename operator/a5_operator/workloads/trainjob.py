"""Kubeflow Trainer's TrainJobs. Each runs as a JobSet of its own name, to which Trainer passes none of its metadata."""

from typing import NamedTuple

from a5_operator.api.meta import Json
from a5_operator.errors import quoted
from a5_operator.workloads import settings
from a5_operator.workloads.info import Owner, OwnerKind, group_of

GROUP = "trainer.kubeflow.org"
KIND = OwnerKind(f"{GROUP}/v1alpha1", "TrainJob", "trainjobs")
_SPEC = "trainJobSpec"
_UNREADABLE = "trainJobUnreadable"
"""The keys that a JobSet gains in memory. It is never written back."""


class RuntimeRef(NamedTuple):
    """A TrainingRuntime, or a ClusterTrainingRuntime, which has no namespace."""

    kind: str
    namespace: str | None
    name: str

    @property
    def plural(self) -> str:
        return f"{self.kind.lower()}s"

    def __str__(self) -> str:
        return f"{self.kind} {quoted(self.name)}" + (f" of namespace {self.namespace}" if self.namespace else "")


def owner_of(workload: Json) -> Owner | None:
    """The TrainJob that controls this JobSet."""
    owner = Owner.of(workload["metadata"]) if workload.get("kind") == "JobSet" else None
    return owner if owner and (group_of(owner.api_version), owner.kind) == (GROUP, KIND.kind) else None


def merged(job_set: Json, train_job: Json) -> Json:
    """The JobSet with the TrainJob's settings below its own."""
    metadata, own = dict(job_set["metadata"]), settings.written(job_set["metadata"])
    for field, inherited in settings.written(train_job["metadata"]).items():
        stated = {key: value for key, value in own[field].items() if value.strip()}
        metadata[field] = (metadata.get(field) or {}) | inherited | stated
    return job_set | {"metadata": metadata, _SPEC: train_job.get("spec") or {}}


def spec_of(workload: Json | None) -> Json | None:
    """The spec of the TrainJob that has been merged into this workload."""
    return workload.get(_SPEC) if workload else None


def unreadable(job_set: Json) -> Json:
    return job_set | {_UNREADABLE: True}


def warning(job_set: Json) -> str | None:
    if not job_set.get(_UNREADABLE):
        return None
    return (
        "The operator may not read this TrainJob, so the settings on it do not count, and Trainer's process count is "
        f"not corrected. Let the ClusterRole a5-operator get, list and watch {KIND.plural}.{GROUP}."
    )


def event_object(workload: Json) -> Json:
    """Events go on the object that the user has made."""
    if (owner := owner_of(workload)) is None:
        return workload
    metadata = {"namespace": workload["metadata"]["namespace"], "name": owner.name, "uid": owner.uid}
    return {"apiVersion": owner.api_version, "kind": owner.kind, "metadata": metadata}
