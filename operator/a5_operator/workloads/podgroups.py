"""Volcano's PodGroups and queues, as the pods and workloads that were written for Volcano name them."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.workloads import settings
from a5_operator.workloads.info import OwnerKind, number

POD_GROUP = OwnerKind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
OTHER_MEMBERS = OwnerKind("v1", "Pod", "pods", f"{keys.IN_POD_GROUP}=true")
"""The pods without NPUs that name a PodGroup. Its minMember counts them too."""
GROUP_NAMES = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
_QUEUE_NAMES = ("scheduling.volcano.sh/queue-name", "volcano.sh/queue-name")
_MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
_MAX_NAME = 253
_IGNORED_FIELDS = {
    "priorityClassName": "The pods' own priorityClassName counts.",
    "networkTopology": f"Use the annotations {keys.SUPER_POD_BLOCK} and {keys.RACK_BLOCK}.",
    "subGroupPolicy": f"Use the annotation {keys.RACK_BLOCK}.",
}


class Sharing(Enum):
    """Which of the pods that name a PodGroup join its gang."""

    NONE = auto()
    """Its minMember is at most 1, so Volcano would start each pod by itself."""
    REPLICAS = auto()
    """Those that would otherwise run alone."""
    GANGS = auto()
    """Also those of a workload that is a gang by itself, and smaller than minMember."""


class Names(NamedTuple):
    group: str = ""
    queue: str = ""


def names(metadata: Json) -> Names:
    written = (metadata.get("labels") or {}) | (metadata.get("annotations") or {})
    return Names(_first(written, GROUP_NAMES), _first(written, _QUEUE_NAMES))


def _first(written: Mapping[str, str], spellings: tuple[str, ...]) -> str:
    return next((text[:_MAX_NAME] for key in spellings if (text := str(written.get(key) or "").strip())), "")


def group_of(template: Json, workload: Json) -> str:
    """Takes the metadata of both. For a workload that only states a minimum, Volcano would make the PodGroup itself."""
    minimum = number(str((workload.get("annotations") or {}).get(_MIN_MEMBER, "")).strip()) or 0
    return names(template).group or (workload.get("name", "") if minimum > 1 else "")


def min_member(pod_group: Json | None) -> int | None:
    """None if there is no PodGroup."""
    return None if pod_group is None else number(str(_spec(pod_group).get("minMember", "")).strip()) or 0


def ignored_queue(named_by_pod: str, workload: Json, pod_group: Json | None) -> str:
    """The queue that Volcano would have used, unless that is the default one."""
    is_volcano_job = workload["apiVersion"].startswith("batch.volcano.sh/")
    stated = [_spec(pod_group or {}).get("queue"), is_volcano_job and _spec(workload).get("queue")]
    queues = (str(queue or "").strip() for queue in (*stated, named_by_pod, names(workload["metadata"]).queue))
    return next((queue for queue in queues if queue.lower() not in ("", "default")), "")


def ignored_fields(pod_group: Json | None) -> tuple[str, ...]:
    """Says of each of these fields that it has no effect, and what has."""
    return tuple(
        f"spec.{name} of the PodGroup has no effect, because a5-operator places these pods. {advice}"
        for name, advice in _IGNORED_FIELDS.items()
        if _spec(pod_group or {}).get(name)
    )


def _spec(body: Json) -> Json:
    return body["spec"] if isinstance(body.get("spec"), dict) else {}


def as_member(pod: Json, group: str, workload: Json) -> Json:
    """Takes metadata. Only a new pod is put into a group, so none that runs is ever regrouped."""
    inherited = settings.written(workload)
    if queue := names(workload).queue:
        inherited["annotations"][_QUEUE_NAMES[0]] = queue
    return with_settings(pod, inherited, {keys.POD_GROUP: group, GROUP_NAMES[0]: group})


def with_settings(pod: Json, inherited: Json, annotations: Mapping[str, str] = {}) -> Json:
    """A group has no workload, so its pods carry their workloads' settings."""
    merged = {field: inherited.get(field, {}) | (pod.get(field) or {}) for field in ("labels", "annotations")}
    return pod | merged | {"annotations": merged["annotations"] | dict(annotations)}
