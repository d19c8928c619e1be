"""What a workload asks for, whatever its kind."""

from collections.abc import Sequence
from dataclasses import dataclass

from a5_operator.api import keys, settings
from a5_operator.api.meta import Json
from a5_operator.api.settings import ScaleOut
from a5_operator.errors import UserError, quoted


@dataclass(frozen=True)
class Gang:
    kind: str
    name: str
    uid: str
    size: int
    scale_out: ScaleOut = ScaleOut.AUTO
    suspended: bool = False
    outcome: str | None = None
    """How the workload ended, once it has."""
    done: frozenset[int] = frozenset()
    """The pod ranks that have succeeded and will not run again."""
    problem: str | None = None
    """Why this workload can never form a gang, and the fix."""


def scale_out_of(metadatas: Sequence[Json]) -> ScaleOut:
    """The first setting in the metadata of the pod template and of the workload. Raises UserError."""
    for metadata in metadatas:
        if (text := (metadata.get("annotations") or {}).get(keys.SCALE_OUT)) is not None:
            return settings.parse_scale_out(text, f"Annotation {keys.SCALE_OUT}")
    for metadata in metadatas:
        if text := (metadata.get("labels") or {}).get(keys.MINDCLUSTER_SCALE_OUT):
            known = {"roce": ScaleOut.ROCE, "uboe": ScaleOut.LAYER_2, "ubg": ScaleOut.UBG}
            if text.lower() not in known:
                raise UserError(f"Label {keys.MINDCLUSTER_SCALE_OUT} must be roce, uboe or ubg, found {quoted(text)}")
            return known[text.lower()]
    return ScaleOut.AUTO
