"""The values of job settings."""

from enum import StrEnum

from a5_operator.errors import UserError, quoted
from a5_operator.fabric.levels import SCALE_OUT, Network


class ScaleOut(StrEnum):
    AUTO = "auto"
    UBG = "ubg"
    UBOE = "uboe"
    ROCE = "roce"
    LAYER_2 = "uboe-or-ubg"
    """What MindCluster's label `scaleout-type: uboe` means."""

    @property
    def candidates(self) -> tuple[Network, ...]:
        return tuple(n for n in SCALE_OUT if self is ScaleOut.AUTO or n.lower() in self.split("-"))


def parse_scale_out(text: str, where: str) -> ScaleOut:
    try:
        return ScaleOut(text.strip().lower() or "auto")
    except ValueError:
        raise UserError(f"{where} must be auto, ubg, uboe or roce, found {quoted(text)}") from None
