"""The kinds of topology that HCCL reports for a layer, and the `net_type` that gives each."""

from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    number: int | None
    aliases: tuple[str, ...]
    """Its `net_type`, where that is not its name."""
    words: str

    @property
    def summary(self) -> str:
        return self.words if self.number is None else f"Topology kind {self.number}. {self.words}"


KINDS = (
    Kind("CLOS", 0, (), "A layer whose ranks meet through switches: on A5, every layer above 0."),
    Kind("1DMESH", 1, (), "A full mesh. On A5 only edges of the topology file have it: a meshed layer is CUSTOM."),
    Kind("910_93", 2, ("A3_SERVER",), "An A3 server. On A5, HCCL cannot build a layer of this kind."),
    Kind("310P", 3, (), "Ascend 310P cards. No net_type gives it, and A5 does not have it."),
    Kind("A2AXSERVER", 4, ("A2_AX_SERVER",), "An A2 AX server. On A5, HCCL cannot build a layer of this kind."),
    Kind("CUSTOM", 5, ("TOPO_FILE_DESC",), "A layer wired as the topology file says: on A5, normally layer 0."),
    Kind("RESERVED", -1, (), "A placeholder that no layer has."),
    Kind("2DMESH", None, (), "A net_type that parses, but has no kind number and cannot be built."),
)


def of(net_type: str) -> Kind:
    return next(kind for kind in KINDS if net_type in (kind.name, *kind.aliases))
