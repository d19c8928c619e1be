"""A share's quotas, and the files through which vCANN-RT learns them. The paths are fixed in its source."""

from a5_operator.agent.config import SharingConfig
from a5_operator.errors import UserError
from a5_operator.fabric.hardware import Chip
from a5_operator.fabric.ids import PhysicalId, Share

LIBRARY = "/opt/enpu/vcann-rt/lib/libvruntime.so"
PRELOAD = "/etc/ld.so.preload"
CONFIG_DIRECTORY = "/etc/enpu/vcann-rt"
CONFIG_FILE = "npu_info.config"
LOCK_DIRECTORY = "/run/enpu/vcann-rt"
LOCK_FILE = "memctl.lock"
LOG_DIRECTORY = "/var/log/enpu/vcann-rt"

_POLICIES = {"fixed-share": 1, "elastic": 2, "best-effort": 3}
_NPU_IDS = 16


def memory_mib(settings: SharingConfig, chip: Chip | None) -> int:
    """Returns the memory of one share. Raises UserError."""
    if chip is None or not chip.memory_mib:
        raise UserError("The driver does not report the NPUs' memory, so it cannot be divided. Shares need libdcmi.so.")
    quota = (chip.memory_mib - settings.reserved_memory_mib) // settings.shares_per_npu
    if quota < 1:
        raise UserError(
            f"The chart value sharing.reservedMemoryMiB is {settings.reserved_memory_mib}, "
            f"which leaves nothing of an NPU's {chip.memory_mib} MiB. Lower it."
        )
    return quota


def shm_id(npu: PhysicalId) -> str:
    """Names the file in /dev/shm through which the containers of one NPU take turns."""
    return f"vcann-rt-npu-{npu}"


def config_file(share: Share, settings: SharingConfig, memory: int) -> bytes:
    values = {
        # The library refuses a higher id. On A5 it uses the one NPU that the container sees, whatever the id.
        "physical-npu-id": share.npu % _NPU_IDS,
        "virtual-npu-id": share.slot,
        "aicore-quota": 100 // settings.shares_per_npu,
        "memory-quota": memory,
        "shm-id": shm_id(share.npu),
        "scheduling-policy": _POLICIES[settings.policy],
    }
    return "".join(f"{key}={value}\n" for key, value in values.items()).encode()
