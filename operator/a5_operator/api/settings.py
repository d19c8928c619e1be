"""The values of job settings."""

from dataclasses import dataclass
from enum import StrEnum

from a5_operator.errors import UserError, counted, listed, quoted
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


class Placement(StrEnum):
    REQUIRED = "required"
    PREFERRED = "preferred"
    OFF = "off"


class Restart(StrEnum):
    RECREATE = "recreate"
    IN_PLACE = "in-place"


MAX_RESTARTS = 3
CHECKPOINT_SECONDS = 30
_MEMORY_DOMAIN_NPUS = 1024
_SERVER_NPUS = 8


@dataclass(frozen=True, slots=True)
class Settings:
    scale_out: ScaleOut = ScaleOut.AUTO
    placement: Placement = Placement.REQUIRED
    super_pod_block: int | None = None
    """Each block of this many NPUs with consecutive ranks must be in one super pod."""
    rack_block: int | None = None
    one_memory_domain: bool = False
    rank_table: bool = True
    preflight: bool = False
    hccl_logs: bool = False
    retry_user_errors: bool = False
    repair: bool = False
    restart: Restart = Restart.RECREATE
    max_restarts: int = MAX_RESTARTS
    hang_seconds: int | None = None
    checkpoint_signal: str | None = None
    checkpoint_seconds: int = CHECKPOINT_SECONDS
    table_variable: bool = True

    def check_blocks(self, pods: int, npus_per_pod: int) -> None:
        """Raises UserError for block sizes that no cluster could satisfy."""
        total = pods * npus_per_pod
        for name, block in (("super-pod-block", self.super_pod_block), ("rack-block", self.rack_block)):
            # MindCluster's manifests give even the smallest job blocks of one server.
            if block is None or (pods == 1 and block <= _SERVER_NPUS):
                continue
            if total % block or (block % npus_per_pod and npus_per_pod % block):
                sizes = [str(count * npus_per_pod) for count in range(1, pods + 1) if pods % count == 0]
                raise UserError(
                    f"{name} is {block:,}, but it must be whole pods of {counted(npus_per_pod, 'NPU')} "
                    f"and divide the job's {total:,} NPUs. Use one of {listed(sizes, 12)}"
                )
        if pods > 1 and self.super_pod_block and self.rack_block and self.super_pod_block % self.rack_block:
            raise UserError(f"rack-block, {self.rack_block}, must divide super-pod-block, {self.super_pod_block}")
        if self.one_memory_domain and total > _MEMORY_DOMAIN_NPUS:
            raise UserError(f"A UB memory domain has {_MEMORY_DOMAIN_NPUS:,} NPUs, and the job asks for {total:,}")


def parse_scale_out(text: str, where: str) -> ScaleOut:
    try:
        return ScaleOut(text.strip().lower() or "auto")
    except ValueError:
        raise UserError(f"{where} must be auto, ubg, uboe or roce, found {quoted(text)}") from None
