"""What we need to know of an AscendJob's pod, read once from its JSON."""

import datetime
import re
from dataclasses import dataclass

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.ascendjob import names
from a5_operator.ascendjob.model import whole_number
from a5_operator.workloads import failure, needs, pod_claims, retries


@dataclass(frozen=True, slots=True)
class Member:
    namespace: str
    name: str
    uid: str
    created: float
    job_name: str
    job_uid: str | None
    role: str
    attempt: int
    shape: str | None
    """The job's `shape` when the pod was created. None if MindCluster created the pod."""
    has_npus: bool
    managed: bool
    phase: str
    deleting: bool
    evicted: bool
    """The pod failed because of an eviction or another disruption, and not because of its own program."""
    exit_code: int | None
    cause: str
    ended_at: int | None = None
    """When a container failed, in Unix seconds."""
    claim_record: pod_claims.Record | None = None

    @property
    def job_size(self) -> int:
        """The number of pods that the job had when this one was made, or 0 if that is not known."""
        return sum(map(int, re.findall("=([0-9]{1,9})x", self.shape or "")))


def parse(body: Json) -> Member:
    metadata, status = body["metadata"], body.get("status") or {}
    labels = metadata.get("labels") or {}
    owners = (owner["uid"] for owner in metadata.get("ownerReferences") or () if owner.get("controller"))
    states = {found["name"]: found.get("state") or {} for found in status.get("containerStatuses") or ()}
    code = (states.get(names.CONTAINER, {}).get("terminated") or {}).get("exitCode")
    words = [f"exit code {code}" if code else "", status.get("reason"), status.get("message")]
    return Member(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        created=datetime.datetime.fromisoformat(metadata["creationTimestamp"]).timestamp(),
        job_name=labels.get(names.JOB_NAME, ""),
        job_uid=next(owners, None),
        role=labels.get(names.ROLE, "").capitalize(),
        attempt=whole_number(labels.get(names.ATTEMPT, "")) or 0,
        shape=(metadata.get("annotations") or {}).get(names.SHAPE),
        has_npus=needs.lasting_npus(pod_claims.as_recorded(body)["spec"]) > 0,
        managed=labels.get(keys.MANAGED) == "true",
        phase=status.get("phase", "Pending"),
        deleting=bool(metadata.get("deletionTimestamp")),
        evicted=status.get("phase") == "Failed" and _disrupted(status),
        exit_code=code,
        cause=", ".join(filter(None, words)) or f"not in container {names.CONTAINER}",
        ended_at=found.ended_at if (found := failure.latest(status, names.CONTAINER)) else None,
        claim_record=pod_claims.record_of(body),
    )


def _disrupted(status: Json) -> bool:
    if retries.is_disrupted(status):
        return True
    # Kubelet also says Evicted of a pod that outgrows its own storage limit, and that would happen again.
    return status.get("reason") in ("Evicted", "UnexpectedAdmissionError") and "limit" not in status.get("message", "")
