"""Works out the rank of each NPU, and the layers that HCCL should report for it."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from a5_operator.preflight.options import Options
from a5_operator.preflight.outcome import BadUsage, Failure

KINDS = {"CLOS": 0, "1DMESH": 1, "TOPO_FILE_DESC": 5}


class Level(NamedTuple):
    layer: int
    instance: str
    net_type: str


class Entry(NamedTuple):
    """The parts of a rank's table entry that the preflight checks."""

    server: str | None
    levels: tuple[Level, ...]
    npu: int | None = None


def ranks(options: Options, table: list[Entry] | None, devices: int) -> tuple[range, int]:
    """Returns this container's ranks, by device index, and the number of ranks in the job."""
    if not devices:
        raise Failure("devices", "ACL finds no NPU. Ask for huawei.com/npu in this container.")
    if options.visible_devices not in (None, devices):
        raise Failure(
            "devices",
            f"ACL finds {devices} NPUs, and ASCEND_VISIBLE_DEVICES lists {options.visible_devices}. "
            "Unset ASCEND_RT_VISIBLE_DEVICES, and check `npu-smi info` on the node.",
        )
    count = options.rank_count or (len(table) if table else devices)
    if table and len(table) != count:
        message = f"The table has {len(table)} ranks, and the job {count}. Check RANK_TABLE_FILE and A5_RANK_COUNT."
        raise Failure("ranks", message)
    if options.first_rank is None and count > devices:
        raise BadUsage(f"The job has {count} ranks, and {devices} are here. Say which: --first-rank or A5_FIRST_RANK.")
    own = range(options.first_rank or 0, (options.first_rank or 0) + devices)
    fix = "Check A5_FIRST_RANK, and that the container sees only its own NPUs."
    if own.stop > count:
        raise Failure("ranks", f"The NPUs here would be ranks {own[0]} to {own[-1]}, in a job of {count}. {fix}")
    if table and len({table[rank].server for rank in own}) > 1:
        raise Failure("ranks", f"The table puts ranks {own[0]} to {own[-1]} on several nodes. {fix}")
    return own, count


def layers(table: list[Entry], own: range) -> list[list[list[int | None]]]:
    """Returns, for each of this container's ranks, rows of layer, topology kind and the size of its instance."""
    sizes = Counter(level[:2] for entry in table for level in entry.levels)
    return [
        [[level.layer, KINDS.get(level.net_type), sizes[level[:2]]] for level in sorted(table[rank].levels)]
        for rank in own
    ]
