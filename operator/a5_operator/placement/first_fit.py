"""Predicts which NPUs kube-scheduler allocates to a ResourceClaim.

It takes the first devices of the node's ResourceSlice with which the claim's constraints can be met, and the slice is
ordered by mesh. The NPUs of a mesh are interchangeable, so a count of the free ones in each mesh says all.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from a5_operator.fabric.ids import PhysicalId
from a5_operator.workloads.needs import ClaimRequest, Needs

Free = tuple[int, ...]
"""The count of free NPUs in each mesh."""
Demand = tuple[int, ...]
"""The sizes of a claim's parts, in the order of its requests. Each part must lie in one mesh."""

_CACHED = 2**14


class Backlog(NamedTuple):
    """A node's claims that are not allocated yet. The scheduler may take them in any order."""

    free: Free
    """What is free before any of them is allocated."""
    demands: tuple[Demand, ...] = ()

    def left(self) -> Free:
        """Returns what is free after all of them. One that does not fit still counts with all its NPUs."""
        free = self.free
        for demand in self.demands:
            free = allocate(demand, free) or allocate((1,) * sum(demand), free) or (0,) * len(free)
        return free

    def room_for(self, demand: Demand, mesh_size: int | None) -> int:
        """Returns how many more such claims are sure to fit. With a mesh size, none may be split without need."""
        most = (sum(self.free) - sum(map(sum, self.demands))) // sum(demand)
        counts = range(most, 0, -1)
        return next((n for n in counts if _all_fit(self.free, _sorted(*self.demands, *[demand] * n), mesh_size)), 0)


def choose(demands: Iterable[Demand], meshes: Sequence[frozenset[PhysicalId]]) -> list[PhysicalId]:
    """Returns the NPUs that these claims get. `meshes` has the free ones."""
    left = Backlog(tuple(map(len, meshes)), tuple(demands)).left()
    return [npu for mesh, count in zip(meshes, left, strict=True) for npu in sorted(mesh)[: len(mesh) - count]]


def demand_of(needs: Needs) -> Demand:
    """A pod whose requests are not known counts as one request without a constraint."""
    return _demand(needs.claim or (ClaimRequest(needs.npus),))


@functools.lru_cache(maxsize=256)
def _demand(requests: Sequence[ClaimRequest]) -> Demand:
    totals = Counter[int | None]()
    for npus, group in requests:
        totals[group] += npus
    parts: list[int] = []
    for npus, group in requests:
        if group is None:
            parts += [1] * npus
        elif group in totals:
            parts.append(totals.pop(group))  # The group's first NPU decides the mesh of the others.
    return tuple(parts)


@functools.lru_cache(maxsize=_CACHED)
def allocate(demand: Demand, free: Free) -> Free | None:
    """Returns what is left, or None if the claim does not fit. The scheduler backtracks, and so does this."""
    if not demand:
        return free
    if sum(demand) > sum(free):
        return None
    for mesh, count in enumerate(free):
        if count >= demand[0] and (left := allocate(demand[1:], (*free[:mesh], count - demand[0], *free[mesh + 1 :]))):
            return left
    return None


@functools.lru_cache(maxsize=_CACHED)
def _all_fit(free: Free, demands: tuple[Demand, ...], mesh_size: int | None) -> bool:
    """Whether each claim fits, in whatever order they come."""
    for demand in set(demands):
        left = allocate(demand, free)
        if left is None or (mesh_size and _is_split(demand, free, left, mesh_size)):
            return False
        position = demands.index(demand)
        if not _all_fit(left, demands[:position] + demands[position + 1 :], mesh_size):
            return False
    return True


def _is_split(demand: Demand, before: Free, after: Free, mesh_size: int) -> bool:
    """The rule of `fit` for the device plugin's pods. A claim that has constraints of its own is held only to those."""
    npus = sum(demand)
    if max(demand) > 1 or (npus > mesh_size and npus % mesh_size):
        return False
    return sum(map(int.__ne__, before, after)) > math.ceil(npus / mesh_size)


def _sorted(*demands: Demand) -> tuple[Demand, ...]:
    return tuple(sorted(demands))
