"""What the webhooks do for launchers: find pod rank 0, admit pods without NPUs, and hold an MPIJob's launcher."""

import copy

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.workloads import adapters, affinity, environment, gang, needs, pods, ray_admission, ray_gangs, settings
from a5_operator.workloads.adapters import kubeflow, ray
from a5_operator.workloads.info import Owner, number
from a5_operator.workloads.pods import Pod

STOPPED_NOTE = "spec.parallelism is 0 while the workers wait or restart. a5-operator sets it to 1 when all are ready."
_JOB_INDEX = "jobset.sigs.k8s.io/job-index"
_STAMPS = (*pods.FOLLOWER_ANNOTATIONS, keys.TABLE, keys.TABLE_UID, keys.POD_RANK, keys.FIRST_RANK, keys.PINNED_TO)


def leads(pod: Pod, workload: Json | None) -> bool:
    """Whether a new pod is certain to get pod rank 0. A rank that goes by age is not known yet."""
    ref, index = pod.member.ref, pod.index
    if index is None or ref.is_pods:
        return index == 0
    # Reading the workload costs as much as it has roles, so most pods are ruled out first.
    if (index > 1 and ref.kind != "StatefulSet") or number(pod.labels.get(_JOB_INDEX, "")):
        return False
    if workload is None or (adapter := adapters.of(ref)) is None:
        return False
    if adapter is ray.RAY_CLUSTER and not ref.part:
        return index == 0 and ray_gangs.is_first_in_any_gang(workload, pod)
    first = next(iter(gang.of(adapter, workload, ref).roles), None)
    return bool(first and first.index_key and (first.name, first.first_index) == (pod.member.role, index))


def admit_without_npus(original: Json, workload: Json | None) -> Json:
    """Gates a pod that asks for its gang's variables, until the operator has written them. Raises UserError."""
    if needs.npu_containers(original["spec"]) or not _asks_for_variables(original, workload):
        return original
    pod = copy.deepcopy(pods.with_made_by(original))
    if pods.parse(pod).member.ref.kind == ray.RAY_CLUSTER.kind:
        if (follower := ray_admission.as_follower(pod, workload)) is None:
            return original
        pod = follower
    facts, metadata = pods.parse(pod), pod["metadata"]
    ref = facts.member.ref
    if ref.kind == "Pod" or (
        workload and (adapter := adapters.of(ref)) and _lacks_npus(gang.of(adapter, workload, ref))
    ):
        raise UserError(
            f"Annotation {keys.VARIABLES} asks for a gang's variables, but nothing in this {ref.kind} asks for "
            f"{keys.RESOURCE}. Remove the annotation, or name a group of pods with the label {keys.POD_GROUP}"
        )
    # The operator watches and changes only labelled pods.
    metadata["labels"] = (metadata.get("labels") or {}) | {keys.MANAGED: "true"}
    metadata["labels"].pop(keys.LEADER, None)
    metadata["annotations"] = {key: value for key, value in metadata["annotations"].items() if key not in _STAMPS}
    spec = pod["spec"] = affinity.without_node_name(pod["spec"])
    if not facts.gated:
        spec["schedulingGates"] = [*(spec.get("schedulingGates") or ()), {"name": keys.GATE}]
    environment.add_variables_without_rank(spec)
    return pod


def _asks_for_variables(pod: Json, workload: Json | None) -> bool:
    try:
        return settings.shares_variables([pod["metadata"], workload["metadata"] if workload else {}])
    except UserError:
        # A wrong value on the workload is reported for its gang, and must not keep a launcher from being replaced.
        return settings.shares_variables([pod["metadata"]])


def _lacks_npus(found: gang.Gang) -> bool:
    return bool(found.info.roles) and not any(role.npus for role in found.info.roles)


def held(job: Json, mpi_job: Json) -> Json:
    """The launcher's Job, with no pods until the operator starts it. Any other Job is returned as it is."""
    found, owner = gang.of(kubeflow.MPI_JOB, mpi_job), Owner.of(job["metadata"])
    launcher = found.info.restart.launcher
    is_launcher = (
        launcher and owner and (launcher.name, owner.uid) == (job["metadata"]["name"], mpi_job["metadata"]["uid"])
    )
    # Workers that name a group are that group's gang, whose runs do not look at this Job.
    is_ours = found.roles and all(
        role.npus and role.labelled and not pods.metadata_of(role.template["metadata"]).text(keys.POD_GROUP)
        for role in found.roles
    )
    if not is_launcher or not is_ours:
        return job
    annotations = (job["metadata"].get("annotations") or {}) | {keys.STOPPED: STOPPED_NOTE}
    return job | {"metadata": job["metadata"] | {"annotations": annotations}, "spec": job["spec"] | {"parallelism": 0}}
