"""A job's settings, from its annotations and labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.settings import (
    CHECKPOINT_SECONDS,
    MAX_RESTARTS,
    Placement,
    Restart,
    ScaleOut,
    Settings,
    parse_scale_out,
)
from a5_operator.errors import UserError, quoted

T = TypeVar("T")
_SWITCH = {"on": True, "true": True, "off": False, "false": False}
_IN_PLACE_KEYS = (keys.MAX_RESTARTS, keys.HANG_TIMEOUT, keys.CHECKPOINT_SIGNAL, keys.CHECKPOINT_TIMEOUT)
_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
_DURATION = re.compile("(?:([0-9]{1,6})h)?(?:([0-9]{1,6})m)?(?:([0-9]{1,7})s)?")
_MAX_SECONDS = 7 * 24 * 3600
_KEYS = {
    "annotations": (
        *(keys.SCALE_OUT, keys.PLACEMENT, keys.SUPER_POD_BLOCK, keys.RACK_BLOCK, keys.RANK_TABLE, keys.PODS),
        *(keys.PREFLIGHT, keys.HCCL_LOGS, keys.RETRY_USER_ERRORS, keys.REPAIR, keys.RESTART, *_IN_PLACE_KEYS),
        *(keys.MINDCLUSTER_SUPER_POD_BLOCK, keys.MINDCLUSTER_RACK_BLOCK, keys.MINDCLUSTER_MEMORY_DOMAIN),
        keys.VARIABLES,
    ),
    "labels": (
        *(keys.MINDCLUSTER_SCALE_OUT, keys.MINDCLUSTER_AFFINITY, keys.SERVICE, keys.MINDCLUSTER_SERVICE),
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
    restart = annotations.choice(keys.RESTART, {mode.value: mode for mode in Restart}, Restart.RECREATE)
    found = Settings(
        scale_out,
        annotations.choice(keys.PLACEMENT, {mode.value: mode for mode in Placement}, affinity),
        *block_sizes(metadatas),
        annotations.choice(keys.MINDCLUSTER_MEMORY_DOMAIN, {"true": True, "false": False}, False),
        annotations.choice(keys.RANK_TABLE, {"on": True, "file": True, "off": False}, True),
        annotations.choice(keys.PREFLIGHT, _SWITCH, False),
        annotations.choice(keys.HCCL_LOGS, _SWITCH, False),
        annotations.choice(keys.RETRY_USER_ERRORS, _SWITCH, False),
        annotations.choice(keys.REPAIR, _SWITCH, restart is Restart.IN_PLACE or _consents_by_label(labels)),
        restart,
        annotations.count(keys.MAX_RESTARTS, MAX_RESTARTS),
        annotations.seconds(keys.HANG_TIMEOUT),
        annotations.signal(keys.CHECKPOINT_SIGNAL),
        annotations.seconds(keys.CHECKPOINT_TIMEOUT) or CHECKPOINT_SECONDS,
        annotations.text(keys.RANK_TABLE).lower() != "file",
    )
    _check_restart(found, annotations)
    annotations.choice(keys.VARIABLES, _SWITCH, False)
    return found


def problem_of_value(key: str, value: str) -> str | None:
    """Judges one annotation by itself, since those that it needs may be on another object."""
    needed = (
        {keys.RESTART: Restart.IN_PLACE.value, keys.CHECKPOINT_SIGNAL: _SIGNALS[0]} if key in _IN_PLACE_KEYS else {}
    )
    metadatas = [{"annotations": needed | {key: value}}]
    try:
        of(metadatas)
        pod_count(metadatas)
        shares_variables(metadatas)
        _Keys("Annotation", [{key: value}]).choice(keys.RAY_GANG, dict.fromkeys(("replica", "cluster")), None)
    except UserError as error:
        return f"{error}."
    return None


def block_sizes(metadatas: Sequence[Json]) -> tuple[int | None, int | None]:
    """Returns the super pod block and the rack block."""
    annotations = _Keys("Annotation", [metadata.get("annotations") or {} for metadata in metadatas])
    return (
        annotations.size(keys.SUPER_POD_BLOCK) or annotations.size(keys.MINDCLUSTER_SUPER_POD_BLOCK),
        annotations.size(keys.RACK_BLOCK) or annotations.size(keys.MINDCLUSTER_RACK_BLOCK),
    )


def _check_restart(found: Settings, annotations: "_Keys") -> None:
    """Refuses a setting that would have no effect."""
    if found.restart is not Restart.IN_PLACE and (key := next(filter(annotations.unless_off, _IN_PLACE_KEYS), None)):
        raise UserError(f"Annotation {key} needs the supervisor. Add the annotation {keys.RESTART}: in-place")
    if annotations.text(keys.CHECKPOINT_TIMEOUT) and not found.checkpoint_signal:
        raise UserError(f"Annotation {keys.CHECKPOINT_TIMEOUT} needs {keys.CHECKPOINT_SIGNAL}, such as SIGUSR1")
    if found.restart is Restart.IN_PLACE and not found.rank_table:
        raise UserError(f"Annotation {keys.RESTART}: in-place needs the rank table. Remove {keys.RANK_TABLE}: off")


def _consents_by_label(labels: "_Keys") -> bool:
    """With external-grace or external-force, another program evicts."""
    if mode := labels.text(keys.MINDCLUSTER_REPAIR).lower():
        return mode in ("grace", "force")
    retries = labels.text(keys.MINDCLUSTER_RETRIES)
    return labels.text(keys.MINDCLUSTER_POD_REPAIR).lower() == "on" or bool(re.fullmatch("0*[1-9][0-9]*", retries))


def shares_variables(metadatas: Sequence[Json]) -> bool:
    """Whether the containers without NPUs get the gang's variables. Each pod decides that for itself."""
    annotations = _Keys("Annotation", [metadata.get("annotations") or {} for metadata in metadatas])
    return annotations.choice(keys.VARIABLES, _SWITCH, False)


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

    def unless_off(self, key: str) -> str:
        can_be_off = key in (keys.HANG_TIMEOUT, keys.CHECKPOINT_SIGNAL)
        return "" if can_be_off and self.text(key).lower() in ("off", "none") else self.text(key)

    def choice(self, key: str, choices: Mapping[str, T], default: T) -> T:
        text = self.text(key)
        if text and text.lower() not in choices:
            *others, last = choices
            raise UserError(f"{self.noun} {key} must be {', '.join(others)} or {last}, found {quoted(text)}")
        return choices.get(text.lower(), default)

    def size(self, key: str, unit: str = "NPUs") -> int | None:
        text = self.text(key)
        if text and not re.fullmatch("0{0,9}[1-9][0-9]{0,8}", text):
            raise UserError(f"{self.noun} {key} must be a number of {unit} above 0, found {quoted(text)}")
        return int(text) if text else None

    def count(self, key: str, default: int) -> int:
        text = self.text(key)
        if text and not re.fullmatch("[0-9]{1,9}", text):
            raise UserError(f"{self.noun} {key} must be a whole number from 0 to 999999999, found {quoted(text)}")
        return int(text) if text else default

    def seconds(self, key: str) -> int | None:
        if not (text := self.unless_off(key)):
            return None
        match = _DURATION.fullmatch(text.lower().replace(" ", ""))
        hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0)
        if not 0 < (total := hours * 3600 + minutes * 60 + seconds) <= _MAX_SECONDS:
            raise UserError(
                f"{self.noun} {key} must be a duration from 1s to 168h, in whole numbers with their units, such as 90s "
                f"or 1h30m, found {quoted(text)}"
            )
        return total

    def signal(self, key: str) -> str | None:
        if not (text := self.unless_off(key)):
            return None
        if (name := "SIG" + text.upper().removeprefix("SIG")) not in _SIGNALS:
            raise UserError(f"{self.noun} {key} must be one of {', '.join(_SIGNALS)}, found {quoted(text)}")
        return name
