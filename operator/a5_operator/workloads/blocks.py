"""Block sizes in a gang whose roles differ in their NPUs or in the blocks that they ask for.

Consecutive roles with the same block size share their blocks, so a block may hold pods of several roles.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from a5_operator.api.settings import Settings
from a5_operator.errors import UserError, counted


class BlockSizes(NamedTuple):
    """The sizes are in NPUs."""

    super_pod: int | None = None
    rack: int | None = None

    @classmethod
    def of(cls, settings: Settings) -> "BlockSizes":
        return cls(settings.super_pod_block, settings.rack_block)

    def applied_to(self, settings: Settings) -> Settings:
        return dataclasses.replace(settings, super_pod_block=self.super_pod, rack_block=self.rack)


class Role(NamedTuple):
    name: str
    pods: int
    npus: int
    """Of each pod."""
    blocks: BlockSizes


def numbers(roles: Sequence[Role], level: int) -> list[int]:
    """Returns the block of each pod rank, named by its first pod rank. `level` is a position in BlockSizes."""
    found: list[int] = []
    for size, alike in itertools.groupby(roles, key=lambda role: role.blocks[level]):
        filled = 0
        for role in alike:
            for _ in range(role.pods):
                found.append(found[-1] if filled else len(found))
                filled = (filled + role.npus) % (size or 1)
    return found


def check(roles: Sequence[Role], settings: Settings) -> None:
    """Raises UserError for block sizes that no cluster could satisfy."""
    if len({role[2:] for role in roles}) == 1:
        return roles[0].blocks.applied_to(settings).check_blocks(sum(role.pods for role in roles), roles[0].npus)
    BlockSizes().applied_to(settings).check_blocks(1, sum(role.pods * role.npus for role in roles))
    for level, key in enumerate(("super-pod-block", "rack-block")):
        for size, alike in itertools.groupby(roles, key=lambda role: role.blocks[level]):
            if size:
                _check_whole(list(alike), size, key)
    sizes = [role.blocks.super_pod for role in roles for _ in range(role.pods)]
    pairs = {
        (rack, outer if size else None)
        for rack, outer, size in zip(numbers(roles, 1), numbers(roles, 0), sizes, strict=True)
    }
    if len(pairs) > len({rack for rack, _ in pairs}):
        raise UserError("A rack block would cross the end of a super pod block. Choose a rack-block that divides it")


def _check_whole(roles: Sequence[Role], size: int, key: str) -> None:
    filled = 0
    for role in roles:
        for _ in range(role.pods):
            if filled + role.npus > size and (filled or role.npus % size):
                raise UserError(
                    f"{key} is {size:,}, so a block would end inside a pod of {role.name}, which has "
                    f"{counted(role.npus, 'NPU')}. Change it, or give each role's template its own"
                )
            filled = (filled + role.npus) % size
    if filled:
        total = sum(role.pods * role.npus for role in roles)
        raise UserError(
            f"{key} is {size:,}, which does not divide the {total:,} NPUs of the roles that have it, the last of which "
            f"is {roles[-1].name}. Change it, or give each role's template its own"
        )


def resolve(roles: Sequence[Role], settings: Settings) -> list[Role]:
    """A size that some roles state and none contradicts is the whole gang's, if it suits that. Raises UserError."""
    stated = [{size for role in roles if (size := role.blocks[level])} for level in range(2)]
    common = [next(iter(sizes)) if len(sizes) == 1 else None for sizes in stated]
    errors = []
    for super_pod, rack in dict.fromkeys(itertools.product((common[0], None), (common[1], None))):
        found = [
            role._replace(blocks=BlockSizes(super_pod or role.blocks.super_pod, rack or role.blocks.rack))
            for role in roles
        ]
        try:
            check(found, settings)
        except UserError as error:
            errors.append(error)
        else:
            return found
    raise errors[0]
