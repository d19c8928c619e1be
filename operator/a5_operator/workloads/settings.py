"""A job's settings, from its annotations and labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.settings import Placement, ScaleOut, Settings, parse_scale_out
from a5_operator.errors import UserError, quoted

T = TypeVar("T")
_SWITCH = {"on": True, "true": True, "off": False, "false": False}
_KEYS = {
    "annotations": (
        *(keys.SCALE_OUT, keys.PLACEMENT, keys.SUPER_POD_BLOCK, keys.RACK_BLOCK, keys.RANK_TABLE, keys.PODS),
        *(keys.PREFLIGHT, keys.HCCL_LOGS, keys.RETRY_USER_ERRORS, keys.REPAIR),
        *(keys.MINDCLUSTER_SUPER_POD_BLOCK, keys.MINDCLUSTER_RACK_BLOCK, keys.MINDCLUSTER_MEMORY_DOMAIN),
    ),
    "labels": (
        *(keys.MINDCLUSTER_SCALE_OUT, keys.MINDCLUSTER_AFFINITY),
        *(keys.MINDCLUSTER_REPAIR, keys.MINDCLUSTER_POD_REPAIR, keys.MINDCLUSTER_RETRIES),
    ),
}


def written(metadata: Json) -> Json:
    """The metadata, less all that is no setting."""
    present = {field: metadata.get(field) or {} for field in _KEYS}
    return {field: {key: found[key] for key in _KEYS[field] if found.get(key)} for field, found in present.items()}


def consent(metadata: Json) -> Json:
    """The metadata, less all but a valid answer on repair."""
    answer = (metadata.get("annotations") or {}).get(keys.REPAIR, "")
    return {"annotations": {keys.REPAIR: answer}} if answer.strip().lower() in _SWITCH else {}


def of(metadatas: Sequence[Json]) -> Settings:
    """From the metadata of the pod template and then of the workload. Our keys win over MindCluster's."""
    annotations = _Keys("Annotation", [metadata.get("annotations") or {} for metadata in metadatas])
    labels = _Keys("Label", [metadata.get("labels") or {} for metadata in metadatas])
    scale_out = labels.choice(
        keys.MINDCLUSTER_SCALE_OUT,
        {"roce": ScaleOut.ROCE, "uboe": ScaleOut.LAYER_2, "ubg": ScaleOut.UBG},
        ScaleOut.AUTO,
    )
    if text := annotations.text(keys.SCALE_OUT):
        scale_out = parse_scale_out(text, f"Annotation {keys.SCALE_OUT}")
    affinity = labels.choice(
        keys.MINDCLUSTER_AFFINITY, {"hard": Placement.REQUIRED, "soft": Placement.PREFERRED}, Placement.REQUIRED
    )
    return Settings(
        scale_out,
        annotations.choice(keys.PLACEMENT, {mode.value: mode for mode in Placement}, affinity),
        annotations.size(keys.SUPER_POD_BLOCK) or annotations.size(keys.MINDCLUSTER_SUPER_POD_BLOCK),
        annotations.size(keys.RACK_BLOCK) or annotations.size(keys.MINDCLUSTER_RACK_BLOCK),
        annotations.choice(keys.MINDCLUSTER_MEMORY_DOMAIN, {"true": True, "false": False}, False),
        annotations.choice(keys.RANK_TABLE, {"on": True, "off": False}, True),
        annotations.choice(keys.PREFLIGHT, _SWITCH, False),
        annotations.choice(keys.HCCL_LOGS, _SWITCH, False),
        annotations.choice(keys.RETRY_USER_ERRORS, _SWITCH, False),
        annotations.choice(keys.REPAIR, _SWITCH, _consents_by_label(labels)),
    )


def _consents_by_label(labels: "_Keys") -> bool:
    """With external-grace or external-force, another program evicts."""
    if mode := labels.text(keys.MINDCLUSTER_REPAIR).lower():
        return mode in ("grace", "force")
    retries = labels.text(keys.MINDCLUSTER_RETRIES)
    return labels.text(keys.MINDCLUSTER_POD_REPAIR).lower() == "on" or bool(re.fullmatch("0*[1-9][0-9]*", retries))


def pod_count(metadatas: Sequence[Json]) -> int | None:
    """The gang's size, where the user has stated it."""
    annotations = _Keys("Annotation", [metadata.get("annotations") or {} for metadata in metadatas])
    return annotations.size(keys.PODS, "pods")


@dataclass(frozen=True)
class _Keys:
    noun: str
    sources: list[Mapping[str, str]]

    def text(self, key: str) -> str:
        return next(filter(None, (source.get(key, "").strip() for source in self.sources)), "")

    def choice(self, key: str, choices: Mapping[str, T], default: T) -> T:
        text = self.text(key)
        if text and text.lower() not in choices:
            raise UserError(f"{self.noun} {key} must be {' or '.join(choices)}, found {quoted(text)}")
        return choices.get(text.lower(), default)

    def size(self, key: str, unit: str = "NPUs") -> int | None:
        text = self.text(key)
        if text and not re.fullmatch("0{0,9}[1-9][0-9]{0,8}", text):
            raise UserError(f"{self.noun} {key} must be a number of {unit} above 0, found {quoted(text)}")
        return int(text) if text else None
