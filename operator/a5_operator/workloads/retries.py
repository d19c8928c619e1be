"""Keeps a Job from counting what is not its own fault against its backoffLimit."""

from a5_operator.api.meta import Json

DISRUPTED = "DisruptionTarget"
POLICY: Json = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": DISRUPTED, "status": "True"}]}]}


def with_policy(job: Json) -> Json:
    """Unless told otherwise, a Job counts an evicted pod from the moment that it is asked to end."""
    spec = job["spec"]
    if spec.get("podFailurePolicy"):
        return job
    # Kubernetes allows a policy only where containers do not restart in place.
    allowed = (spec["template"].get("spec") or {}).get("restartPolicy") == "Never"
    return job | {"spec": spec | {"podReplacementPolicy": "Failed"} | ({"podFailurePolicy": POLICY} if allowed else {})}


def is_disrupted(status: Json) -> bool:
    return any(found["type"] == DISRUPTED and found["status"] == "True" for found in status.get("conditions") or ())


def is_rejected(status: Json) -> bool:
    """By kubelet, at admission. The chart's webhook has the same test."""
    return str(status.get("reason")).startswith(("UnexpectedAdmissionError", "OutOf"))


def as_disrupted(pod: Json, now: str) -> Json:
    """For a pod that kubelet has failed to admit, as it does while the agent is away."""
    status = pod["status"]
    others = [found for found in status.get("conditions") or () if found["type"] != DISRUPTED]
    condition = {"type": DISRUPTED, "status": "True", "reason": status.get("reason"), "lastTransitionTime": now}
    return pod if is_disrupted(status) else pod | {"status": status | {"conditions": [*others, condition]}}
