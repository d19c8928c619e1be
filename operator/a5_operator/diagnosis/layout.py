"""Maps the ranks, devices and EIDs that a log names to pods, nodes, racks and NPUs."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from a5_operator.errors import UserError


class PodPlace(NamedTuple):
    name: str
    node: str | None
    first_rank: int
    npus: tuple[int, ...]
    """Physical ids, in the container's order."""


@dataclass(frozen=True)
class Place:
    pod: str | None = None
    node: str | None = None
    rack: int | str | None = None
    super_pod: int | str | None = None
    npu: int | None = None
    """The physical id."""
    rank: int | None = None

    def __str__(self) -> str:
        parts = {"pod": self.pod, "node": self.node, "rack": self.rack, "NPU": self.npu, "rank": self.rank}
        return ", ".join(f"{name} {value}" for name, value in parts.items() if value is not None)


@dataclass(frozen=True)
class Layout:
    ranks: dict[int, Place] = field(default_factory=dict)
    _pods: dict[str, PodPlace] = field(default_factory=dict)
    _names: dict[str, int | None] = field(default_factory=dict)
    """The rank of each device name (instance/local id) and each EID, or None if several ranks share it."""
    in_order: bool = True
    """False if the program numbers its ranks itself, so that a rank in a log need not be the table's."""

    @classmethod
    def of(cls, table: bytes | None = None, pods: Sequence[PodPlace] = (), in_order: bool = True) -> Self:
        """Raises UserError if the table has no ranks.

        Otherwise it reads as much as it can, since a table that HCCL rejects is often the reason for the failure.
        """
        ranks: dict[int, Place] = {}
        names: dict[str, int | None] = {}
        for entry in _entries(table) if table is not None else ():
            if (rank := _number(entry.get("rank_id"))) is None:
                continue
            node, rack, super_pod = (_label(entry.get(key)) for key in ("server_id", "rack_id", "super_pod_id"))
            npu = _number(entry.get("device_id"))
            ranks[rank] = Place(None, None if node is None else str(node), rack, super_pod, npu, rank)
            for name in _names(entry):
                names[name] = rank if names.get(name, rank) == rank else None
        for pod in pods:
            for rank, npu in enumerate(pod.npus, pod.first_rank):
                known = ranks.get(rank, Place(rank=rank))
                ranks[rank] = replace(known, pod=pod.name, node=pod.node or known.node, npu=npu)
        return cls(ranks, {pod.name: pod for pod in pods}, names, in_order)

    def by_rank(self, rank: int | None) -> Place | None:
        return None if rank is None else self.ranks.get(rank)

    def by_device(self, device: str | None) -> Place | None:
        """Finds a rank by its layer-0 instance and local id, joined by a slash."""
        return self.by_rank(self._names.get(device or ""))

    def by_eid(self, eid: str | None) -> Place | None:
        """Finds a rank by an EID of 32 hexadecimal digits. HCCL prints the bytes in both orders."""
        digits = (eid or "").replace(":", "").lower()
        backwards = "".join(digits[at : at + 2] for at in range(30, -1, -2))
        return self.by_rank(self._names.get(digits, self._names.get(backwards)))

    def by_pod(self, name: str | None, device: int | None = None) -> Place | None:
        """Finds a pod's NPU by its index in the container.

        Without an index, the NPU is known only if the pod has one.
        """
        if (pod := self._pods.get(name or "")) is None:
            return None
        if not pod.npus:
            return Place(pod.name, pod.node)
        if device is not None and 0 <= device < len(pod.npus):
            return self.ranks[pod.first_rank + device]
        first = self.ranks[pod.first_rank]
        return first if len(pod.npus) == 1 else replace(first, npu=None, rank=None)


def _entries(table: bytes) -> list[dict[str, Any]]:
    try:
        # PowerShell's > saves `a5ctl ranktable get` as UTF-16. Of a repeated key the last counts, as it does for HCCL.
        document = json.loads(table)
    except (ValueError, RecursionError) as error:
        raise UserError(f"is not JSON ({error}); give the job's hccl.json") from None
    if not (entries := _objects(document, "rank_list")):
        raise UserError("has no ranks in rank_list; give the job's hccl.json, in format 2.0")
    return entries


def _names(entry: dict[str, Any]) -> Iterator[str]:
    for level in _objects(entry, "level_list"):
        if _number(level.get("net_layer")) == 0:
            yield f"{level.get('net_instance_id')}/{_number(entry.get('local_id'))}"
        for address in _objects(level, "rank_addr_list"):
            if isinstance(text := address.get("addr"), str) and len(text) == 32:
                yield text.lower()


def _objects(parent: object, key: str) -> list[dict[str, Any]]:
    items = parent.get(key) if isinstance(parent, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _number(value: object) -> int | None:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 12:
        return int(value)
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**32 else None


def _label(value: object) -> int | str | None:
    number = _number(value)
    if isinstance(value, str) and value != str(number):
        return value[:253].encode(errors="replace").decode()  # JSON can spell half of a surrogate pair.
    return number
