"""The Job of one gang, and how far its pods have come."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import Phase, RankTableStatus
from a5_operator.api.settings import ScaleOut
from a5_operator.fabric.levels import SCALE_OUT
from a5_operator.validation.levels import Level, Node
from a5_operator.validation.rounds import Gang

GRACE_SECONDS = 5
_CLAIM = "npus"
_REPORTING_SECONDS = 20
_KEEP_SECONDS = 300
_PULL_SECONDS = 60
"""Kubelet tries a failed pull again after 10 s and after 30 s, which gets past a registry that is only busy."""
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")
_LASTING_FAILURES = ("InvalidImageName", "ErrImageNeverPull")


@dataclass(frozen=True)
class Options:
    image: str
    seconds: int
    timeout: int
    start_timeout: int
    scale_out: ScaleOut = ScaleOut.AUTO
    pull_secrets: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    user: tuple[int, int] | None = None
    host_network: bool = False

    @property
    def run_seconds(self) -> int:
        """How long a pod may run. The program has its own, shorter deadline, at which it reports where it hangs."""
        return self.timeout + self.seconds + _REPORTING_SECONDS

    @property
    def gang_seconds(self) -> int:
        return self.start_timeout + self.run_seconds


def manifest(options: Options, run: str, namespace: str, name: str, level: Level, gang: Gang) -> Json:
    """Each pod takes all NPUs of a node, and may run only on the gang's nodes."""
    annotations = {keys.REPAIR: "false"}
    if gang[0].network(level) in SCALE_OUT:
        annotations[keys.SCALE_OUT] = str(gang[0].scale_out).lower()
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]} for node in gang]
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "automountServiceAccountToken": False,
        "hostNetwork": options.host_network,
        "imagePullSecrets": [{"name": secret} for secret in options.pull_secrets],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}},
        "tolerations": [{"operator": "Exists"}, {"key": keys.VALIDATION, "operator": "Exists"}],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
        "containers": [_container(options, gang[0])],
    }
    if gang[0].uses_claims:
        pod["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": name}]
    labels = {keys.VALIDATION: run}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": namespace, "labels": labels},
        "spec": {
            "completionMode": "Indexed",
            "completions": len(gang),
            "parallelism": len(gang),
            # With backoffLimit, the first pod to fail would have the other deleted before its log is read.
            "backoffLimitPerIndex": 0,
            # These two remove the Job if the command is killed.
            "activeDeadlineSeconds": options.gang_seconds,
            "ttlSecondsAfterFinished": _KEEP_SECONDS,
            "template": {
                "metadata": {"labels": labels | {keys.MANAGED: "true"}, "annotations": annotations},
                "spec": pod,
            },
        },
    }


def claim_template(run: str, namespace: str, name: str, node: Node) -> Json:
    """The template of the Job of this name, if its nodes use DRA."""
    request = {"name": _CLAIM, "exactly": {"deviceClassName": keys.DRA_DRIVER, "count": node.npus}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name, "namespace": namespace, "labels": {keys.VALIDATION: run}},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }


def _container(options: Options, node: Node) -> Json:
    security: Json = {"allowPrivilegeEscalation": False, "seccompProfile": {"type": "RuntimeDefault"}}
    # Root keeps its capabilities, since it needs one to open device nodes that belong to the driver's user.
    if options.user:
        user, group = options.user
        security |= {"runAsNonRoot": True, "runAsUser": user, "runAsGroup": group, "capabilities": {"drop": ["ALL"]}}
    return {
        "name": "measure",
        "image": options.image,
        "command": [keys.PREFLIGHT_PATH, f"--measure={options.seconds}", f"--timeout={options.timeout}", "-o", "json"],
        "env": [{"name": name, "value": value.replace("$", "$$")} for name, value in options.env.items()],
        "resources": {"claims": [{"name": _CLAIM}]}
        if node.uses_claims
        else {"limits": {keys.RESOURCE: str(node.npus)}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        "securityContext": security,
    }


class Pod(NamedTuple):
    job: str
    name: str
    node: str
    started: bool
    finished: bool
    deleting: bool
    reason: str
    message: str
    """With `reason`, what kubelet says of a container that waits or has ended."""


def parse_pod(body: Json) -> Pod:
    metadata, status = body["metadata"], body.get("status") or {}
    state = next((each.get("state") or {} for each in status.get("containerStatuses") or ()), {})
    said = status if status.get("reason") else state.get("waiting") or state.get("terminated") or {}
    return Pod(
        job=metadata["labels"].get("batch.kubernetes.io/job-name", ""),
        name=metadata["name"],
        node=body["spec"].get("nodeName", ""),
        started="running" in state or "terminated" in state,
        finished=status.get("phase") in ("Succeeded", "Failed"),
        deleting=bool(metadata.get("deletionTimestamp")),
        reason=said.get("reason", ""),
        message=said.get("message", ""),
    )


class Wait(NamedTuple):
    message: str
    patience: float | None = None
    """The seconds after which this wait is hopeless, where that is known before the start timeout."""


def why_not_started(pods: Sequence[Pod], table: RankTableStatus | None) -> Wait:
    for pod in pods:
        if not pod.started and (pod.message or pod.finished):
            said = f"On {pod.node}, {pod.reason or 'Failed'}: {pod.message}"
            if pod.finished or pod.reason in _LASTING_FAILURES:
                return Wait(said, 0)
            return Wait(said, _PULL_SECONDS if pod.reason in _PULL_FAILURES else None)
    if table is None:
        return Wait("The Job has no RankTable yet. Check that the operator runs, with `a5ctl doctor`")
    if table.phase is Phase.READY:
        return Wait("Kubelet is pulling the image, or creating the container")
    return Wait(table.ready_message, 0 if table.phase is Phase.BLOCKED else None)
