"""What the webhook does to a labelled pod. Doing it twice changes nothing."""

import copy
import posixpath
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import UserError, quoted
from a5_operator.fabric import rootinfo
from a5_operator.fabric.ids import MAX_DEVICE_ID
from a5_operator.workloads import affinity, gang, job, pods

# The operator writes these annotations when it releases the pod, which is before any container starts.
_FROM_ANNOTATIONS = {"A5_POD_RANK": keys.POD_RANK, "A5_FIRST_RANK": keys.FIRST_RANK, "A5_RANK_COUNT": keys.RANK_COUNT}


class Admitted(NamedTuple):
    pod: Json
    warnings: list[str]


def admit(original: Json) -> Admitted:
    """Raises UserError for a pod that could never get a table."""
    facts = pods.parse(original)
    if not facts.managed or not pods.npu_containers(original["spec"]):
        return Admitted(original, [])
    _check(facts, original)
    settings = gang.settings_of([original["metadata"]])
    pod = copy.deepcopy(original)
    for key in (*facts.stamps, keys.PINNED_TO, keys.PINNED_AT):
        pod["metadata"]["annotations"].pop(key, None)
    spec = pod["spec"] = affinity.without_node_name(pod["spec"])
    if not facts.gated:
        spec["schedulingGates"] = [*(spec.get("schedulingGates") or ()), {"name": keys.GATE}]
    containers = pods.npu_containers(spec)
    return Admitted(pod, [warning for found in containers for warning in _equip(found, settings.rank_table)])


def check_job(workload: Json) -> None:
    """Raises UserError for a Job that could never run, so that `kubectl apply` says so."""
    if job.template_pod(workload).npus and (problem := job.gang_of(workload).problem):
        raise UserError(problem.rstrip("."))


def _check(facts: pods.Pod, pod: Json) -> None:
    if not job.owns(facts):
        found = f"belongs to a {quoted(facts.owner.kind)}" if facts.owner else "has no owner"
        raise UserError(
            f"The label {keys.MANAGED} is for pods of an Indexed Job, and this pod {found}. "
            "Use an Indexed Job, or remove the label to get NPUs without a rank table"
        )
    if facts.index is None:
        raise UserError("The Job's spec.completionMode must be Indexed, so that each pod has a rank")
    if facts.npus > MAX_DEVICE_ID:
        raise UserError(f"The pod asks for {facts.npus:,} of {keys.RESOURCE}, and no node has that many. Use more pods")
    main = [container for container in pod["spec"].get("containers") or () if pods.npus_of(container)]
    if facts.npus and (len(main) != 1 or pods.npus_of(main[0]) != facts.npus):
        raise UserError(
            f"Only one of spec.containers, and no sidecar, may ask for {keys.RESOURCE}: each container numbers its "
            "NPUs from 0, so two would claim the same ranks. Move the NPUs into one container"
        )
    for container in pods.npu_containers(pod["spec"]):
        if pods.npus_of(container) > facts.npus:
            raise UserError(
                f"Init container {quoted(container.get('name'))} asks for more {keys.RESOURCE} than the pod keeps, "
                "and the rest would have no rank. Lower its resources.limits"
            )


def _equip(container: Json, has_table: bool) -> list[str]:
    name = f"container {quoted(container.get('name'))}"
    warnings = []
    # The pod's own mount would win over the device plugin's, and hide the checked files.
    for mount in [mount for mount in container.get("volumeMounts") or () if _hides(mount.get("mountPath", ""))]:
        container["volumeMounts"].remove(mount)
        warnings.append(f"{name}: dropped the mount at {quoted(mount['mountPath'])}, which a5-operator provides")

    own = [variable for variable in container.get("env") or () if variable.get("name") != keys.VISIBLE_DEVICES]
    if len(own) != len(container.get("env") or ()):
        warnings.append(f"{name}: dropped {keys.VISIBLE_DEVICES}, which the device plugin sets")
    table = {"name": keys.TABLE_VARIABLE, "value": keys.TABLE_PATH}
    ours: list[Json] = [table] if has_table else []
    for variable, annotation in _FROM_ANNOTATIONS.items():
        source = {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{annotation}']"}
        ours.append({"name": variable, "valueFrom": {"fieldRef": source}})
    taken = {variable.get("name"): variable for variable in own}
    if has_table and taken.get(keys.TABLE_VARIABLE, table) != table:
        warnings.append(f"{name}: kept its own {keys.TABLE_VARIABLE}; the checked table is at {keys.TABLE_PATH}")
    # Ours go first, so that the container's own variables can refer to them.
    container["env"] = [variable for variable in ours if variable["name"] not in taken] + own
    return warnings


def _hides(mount_path: str) -> bool:
    path = posixpath.normpath("/" + mount_path.lstrip("/"))
    return path in (keys.TABLE_DIRECTORY, rootinfo.PATH) or path.startswith(keys.TABLE_DIRECTORY + "/")
