"""What Kueue has written on pods and workloads, and which of its modes cannot serve a gang."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.settings import Settings
from a5_operator.errors import UserError, counted
from a5_operator.workloads import needs
from a5_operator.workloads.info import PodMetadata, number

_PREFIX = "kueue.x-k8s.io/"
ADMISSION_GATE = f"{_PREFIX}admission"
TOPOLOGY_GATE = f"{_PREFIX}topology"
QUEUE = f"{_PREFIX}queue-name"
MANAGED = f"{_PREFIX}managed"
"""The label of a pod that Kueue holds by gates, and keeps with a finalizer."""
WORKLOAD = f"{_PREFIX}workload"
GROUP = f"{_PREFIX}pod-group-name"
GROUP_COUNT = f"{_PREFIX}pod-group-total-count"
REQUIRED_TOPOLOGY = f"{_PREFIX}podset-required-topology"
UNCONSTRAINED_TOPOLOGY = f"{_PREFIX}podset-unconstrained-topology"
SLICE_TOPOLOGY = f"{_PREFIX}podset-slice-required-topology"
SLICE_SIZE = f"{_PREFIX}podset-slice-size"
SLICE_LEVELS = f"{_PREFIX}podset-slice-required-topology-constraints"
MIN_PARALLELISM = f"{_PREFIX}job-min-parallelism"
EQUAL_COMPLETIONS = f"{_PREFIX}job-completions-equal-parallelism"
ROLE_HASH = f"{_PREFIX}role-hash"
"""Kueue's webhook puts it on each pod that it holds by gates, and on no pod of a workload that it suspends."""
PARENT = f"{_PREFIX}pod-suspending-parent"
PLACER = "kueue"
"""The value of our annotation placed-by."""

_CONSTRAINTS = (REQUIRED_TOPOLOGY, SLICE_TOPOLOGY, SLICE_LEVELS)
_TOPOLOGY_REQUESTS = (*_CONSTRAINTS, f"{_PREFIX}podset-preferred-topology", UNCONSTRAINED_TOPOLOGY)
_TRUE = ("1", "t", "T", "true", "True", "TRUE")
"""As Go's strconv.ParseBool reads it."""

_ONE_BY_ONE = "so two gangs can each get a part of the quota and wait for ever."
DEPLOYMENT_GANG = (
    f"Kueue admits each pod of a Deployment by itself, {_ONE_BY_ONE} Use a LeaderWorkerSet, or a StatefulSet with "
    "podManagementPolicy: Parallel, which Kueue admits whole."
)
UNGROUPED_PODS = (
    f"Kueue admits each of these pods by itself, {_ONE_BY_ONE} Create them with the label {GROUP} and the annotation "
    f"{GROUP_COUNT}."
)


class PodInfo(NamedTuple):
    """Kueue's part in one pod."""

    workload: str = ""
    """The name of its Workload, once it is admitted."""
    places: bool = False
    """Kueue chooses its node. That is not known before it is admitted."""
    node: str | None = None
    """The node that Kueue has chosen, where the topology's lowest level is the host name."""
    is_constrained: bool = False
    """It requires a topology domain of Kueue."""
    is_admitted_alone: bool = False


def of_pod(pod: PodMetadata, spec: Json, gates: Collection[str]) -> PodInfo | None:
    notes = pod.annotations
    places = _places(notes, gates)
    if not (places or WORKLOAD in notes or ROLE_HASH in notes):
        return None
    has_chosen = places and TOPOLOGY_GATE not in gates
    return PodInfo(
        workload=notes.get(WORKLOAD, ""),
        places=places,
        node=(spec.get("nodeSelector") or {}).get("kubernetes.io/hostname") if has_chosen else None,
        is_constrained=any(key in notes for key in _CONSTRAINTS),
        # The pods of a StatefulSet or LeaderWorkerSet get their group only after they have been created.
        is_admitted_alone=ROLE_HASH in notes and not pod.text(GROUP) and notes.get(PARENT) in (None, "deployment"),
    )


def manages(labels: Mapping[str, str]) -> bool:
    """Takes the labels of a workload or of a pod."""
    return any(key in labels for key in (QUEUE, MANAGED, f"{_PREFIX}podset"))


def has_topology(gates: Collection[str]) -> bool:
    """Beside the admission gate, Kueue adds the topology gate whether or not any flavor has a topology."""
    return TOPOLOGY_GATE in gates and ADMISSION_GATE not in gates


def _places(notes: Mapping[str, str], gates: Collection[str]) -> bool:
    if has_topology(gates) or (WORKLOAD in notes and any(key in notes for key in _TOPOLOGY_REQUESTS)):
        return True
    # Earlier releases wrote this on every pod that Kueue holds by gates.
    return notes.get(keys.PLACED_BY) == PLACER and ROLE_HASH not in notes


def leaves_placing_to_another(notes: Mapping[str, str], info: PodInfo | None) -> bool:
    return bool(info and info.places) or notes.get(keys.PLACED_BY, PLACER) != PLACER


def counts_all_pods(pod: PodMetadata) -> bool:
    """Whether the group's only size is Kueue's, which includes pods without NPUs."""
    return bool(pod.text(GROUP) and pod.text(GROUP_COUNT)) and not pod.annotations.get(keys.PODS)


def pods_with_npus(workload: Json) -> int:
    """Of one of Kueue's Workloads."""
    pod_sets = workload["spec"].get("podSets") or ()
    return sum(each.get("count", 1) for each in pod_sets if needs.lasting_npus(each["template"]["spec"]))


def check_new(kind: str, workload: Json, pods: int, npus_per_pod: int, job_settings: Settings) -> None:
    """Raises UserError for a new workload of which Kueue may admit a part that can never run."""
    metadata, spec = workload["metadata"], workload["spec"]
    if kind == "Deployment" and pods > 1:
        own = spec["template"].get("metadata") or {}
        template = PodMetadata("", "", None, own.get("labels") or {}, own.get("annotations") or {})
        if (_is_queued(metadata) or template.text(QUEUE) or template.text(PARENT)) and not template.text(GROUP):
            raise UserError(DEPLOYMENT_GANG.rstrip("."))
    if kind != "Job" or not _is_queued(metadata) or (least := _min_parallelism(metadata)) is None:
        return
    if _keeps_completions(workload):
        raise UserError(
            f"With {MIN_PARALLELISM}, Kueue may lower spec.parallelism below spec.completions, and the pods would "
            f"then never all exist at once. {_partial_fix(spec)}".rstrip(".")
        )
    for size in range(least, pods):
        try:
            job_settings.check_blocks(size, npus_per_pod)
        except UserError:
            raise UserError(
                f"With {MIN_PARALLELISM}, Kueue may admit {counted(size, 'pod')}, which is not a whole number of "
                "blocks. Remove that annotation, or the block sizes"
            ) from None


def partly_admitted(job: Json, parallelism: int, pods: int) -> str | None:
    """Why a Job that Kueue has made smaller cannot run, and the fix."""
    metadata = job.get("metadata") or {}
    if parallelism >= pods or not (_is_queued(metadata) and _min_parallelism(metadata) and _keeps_completions(job)):
        return None
    return (
        f"Kueue has admitted {parallelism:,} of {counted(pods, 'pod')} and left spec.completions as it was, so the "
        f"pods never all exist at once. Delete the Job to free its quota. {_partial_fix(job['spec'])}"
    )


def _is_queued(metadata: Json) -> bool:
    return bool((metadata.get("labels") or {}).get(QUEUE))


def _min_parallelism(metadata: Json) -> int | None:
    return number(str((metadata.get("annotations") or {}).get(MIN_PARALLELISM))) or None


def _keeps_completions(job: Json) -> bool:
    is_lowered_too = job["metadata"]["annotations"].get(EQUAL_COMPLETIONS) in _TRUE
    return job["spec"].get("completions") is not None and not is_lowered_too


def _partial_fix(spec: Json) -> str:
    # Kueue takes that annotation only on an Indexed Job.
    is_indexed = spec.get("completionMode") == "Indexed"
    change = f'with the annotation {EQUAL_COMPLETIONS}: "true"' if is_indexed else "without spec.completions"
    return f"Create the Job {change} to run with fewer pods, or without {MIN_PARALLELISM} to wait for all."
