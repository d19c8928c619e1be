"""Pods of no workload that we know: a named group with a count, or one pod alone. A pod stands for the workload."""

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.workloads import kueue, podgroups, settings
from a5_operator.workloads.adapters import job
from a5_operator.workloads.info import Adapter, Membership, PodMetadata, PodSet, Ref, SafeRestart, WorkloadInfo, number
from a5_operator.workloads.manifest import Pod

_MAX_NAME = 253
_RESTART = SafeRestart(must_disown=True, selector_labels=job.CONTROLLER_LABELS)
"""A group's pods may belong to Jobs, whose policies we do not read."""


def _claim_for_group(pod: PodMetadata) -> Membership | None:
    name = pod.text(keys.POD_GROUP) or pod.text(kueue.GROUP)
    if not name and pod.owner and (number(pod.annotations.get(keys.PODS, "").strip()) or 1) > 1:
        name = pod.owner.name
    return Membership(Ref("v1", "PodGroup", name[:_MAX_NAME]), index=pod.number(keys.INDEX)) if name else None


def _claim_alone(pod: PodMetadata) -> Membership:
    # Under their owner's name, such pods learn from each other which nodes to avoid.
    return Membership(Ref("v1", "Pod", pod.owner.name, pod.uid[:13]) if pod.owner else Ref("v1", "Pod", pod.name))


def _info(body: Json, _part: str | None) -> WorkloadInfo:
    pod = documents.validate(Pod, body)
    template = pod.json_object()
    marks = PodMetadata("", "", None, pod.metadata.labels or {}, pod.metadata.annotations or {})
    count = settings.pod_count([template["metadata"]]) or marks.number(kueue.GROUP_COUNT)
    named = marks.text(keys.POD_GROUP) or marks.text(kueue.GROUP)
    # The operator works out the size of a PodGroup's gang.
    if named and not count and named != podgroups.names(template["metadata"]).group:
        raise UserError(f"A pod in a group needs the annotation {keys.PODS}: how many of the group's pods have NPUs")
    if not named and (count or 1) > 1 and not pod.metadata.owner_references:
        raise UserError(f"A pod with the annotation {keys.PODS} needs the label {keys.POD_GROUP}, to name its group")
    role = PodSet("", count or 1, template, keys.INDEX if marks.text(keys.INDEX) else None)
    return WorkloadInfo((role,), restart=_RESTART, lasting=False)


POD_GROUP = Adapter("", "PodGroup", "pods", "podgroup", _claim_for_group, _info)
POD = Adapter("", "Pod", "pods", "pod", _claim_alone, _info)
