"""The four kinds of NPU id. They are easy to mix up, and are rarely equal on real hardware."""

import re
from collections.abc import Iterable
from typing import NamedTuple, NewType

PhysicalId = NewType("PhysicalId", int)
"""An NPU's place in its host: kubelet's `npu-<n>` and the table's `device_id`."""

LogicalId = NewType("LogicalId", int)
"""The driver's handle for an NPU. Each container has its own, so it need not be the N of `/dev/davinciN`."""

LocalId = NewType("LocalId", int)
"""An NPU's id in the topology file."""

RankId = NewType("RankId", int)
"""An NPU's place in the rank table."""

SPARE_LOCAL_ID = LocalId(64)
MAX_DEVICE_ID = 64
MAX_RANKS = 65536

_DEVICE_NAME = re.compile(r"npu-([0-9]{1,2})")
_SHARE_NAME = re.compile(r"npu-([0-9]{1,2})-([0-9]{1,2})")


class Share(NamedTuple):
    """One of the equal parts of a shared NPU. As text it is kubelet's device name, which is also MindCluster's."""

    npu: PhysicalId
    slot: int

    def __str__(self) -> str:
        return f"npu-{self.npu}-{self.slot}"

    @classmethod
    def parse(cls, name: str) -> "Share":
        match = _SHARE_NAME.fullmatch(name)
        if match is None:
            raise ValueError(f"{name!r} is not a device name of the form npu-<physical id>-<slot>")
        return cls(PhysicalId(int(match[1])), int(match[2]))


def device_name(physical_id: PhysicalId) -> str:
    return f"npu-{physical_id}"


def physical_ids(device_names: Iterable[str]) -> tuple[PhysicalId, ...]:
    """Returns the ids in kubelet's device names, ascending. Raises ValueError for a name that is not one of ours."""
    ids = set()
    for name in device_names:
        match = _DEVICE_NAME.fullmatch(name)
        if match is None:
            raise ValueError(f"{name!r} is not a device name of the form npu-<physical id>")
        ids.add(PhysicalId(int(match[1])))
    return tuple(sorted(ids))
