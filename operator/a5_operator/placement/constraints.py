"""The topology constraints of a job, and the order in which `placement: preferred` relaxes them."""

import functools
import itertools
from typing import NamedTuple

from a5_operator.api.settings import Placement
from a5_operator.placement.request import Request
from a5_operator.workloads.blocks import BlockSizes

_LEVELS = ("super pod blocks", "rack blocks")


class Blocks(NamedTuple):
    """Block sizes in pods. The super pod block is a multiple of the rack block."""

    super_pod: int
    rack: int


class Constraints(NamedTuple):
    blocks: Blocks
    """Those of the first pod set."""
    one_memory_domain: bool
    whole_meshes: bool
    relaxed: tuple[str, ...]
    """The names of the constraints that the job asked for and that are left out here."""

    def kept_of(self, sizes: BlockSizes) -> BlockSizes:
        return BlockSizes(*(None if name in self.relaxed else size for name, size in zip(_LEVELS, sizes, strict=True)))


def in_pods(sizes: BlockSizes, npus: int, pods: int) -> Blocks:
    rack = min(max((sizes.rack or 0) // npus, 1), pods)
    return Blocks(max((sizes.super_pod or 0) // npus, rack), rack)


@functools.lru_cache(maxsize=256)
def allowed(request: Request) -> tuple[Constraints, ...]:
    """Returns what the job asked for, followed by each relaxation that it allows. Blocks go first, and meshes last."""
    first = request.sets[0]
    asked = {"meshes": True, "UB memory domain": request.settings.one_memory_domain}
    for level, name in enumerate(_LEVELS):
        asked[name] = request.pods > 1 and any((each.blocks[level] or 0) > each.needs.npus for each in request.sets)
    found = []
    for kept in itertools.product(*((True, False) if is_asked else (False,) for is_asked in asked.values())):
        relaxed = tuple(name for name, is_kept in zip(asked, kept, strict=True) if asked[name] and not is_kept)
        constraints = Constraints(Blocks(1, 1), kept[1], kept[0], relaxed)
        blocks = in_pods(constraints.kept_of(first.blocks), first.needs.npus, request.pods)
        found.append(constraints._replace(blocks=blocks))
    return tuple(found if request.settings.placement is Placement.PREFERRED else found[:1])
