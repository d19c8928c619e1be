"""Chooses the NPUs to share, and the share that a new container gets."""

from collections import Counter
from collections.abc import Collection, Sequence

from a5_operator.agent import sharing
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import UserError, listed
from a5_operator.fabric.ids import PhysicalId, Share, device_name
from a5_operator.health import npu_choice


def npus_to_share(metadata: Json, known: Collection[PhysicalId], expected: int) -> frozenset[PhysicalId]:
    """Reads the Node's annotation, or else its label. Raises UserError.

    `known` are the NPUs that the driver has listed, of the `expected` number that the node has.
    """
    if (written := sharing.written_choice(metadata)) is None:
        return frozenset()
    kind, text = written
    try:
        chosen = npu_choice.parse([text])
        if chosen and len(known) >= expected and (unknown := sorted(chosen.difference(known))):
            raise UserError(f"the node has no {listed(list(map(device_name, unknown)))}")
    except UserError as error:
        raise UserError(f"The Node's {kind} {keys.SHARED_NPUS} is ignored: {error}.") from None
    return frozenset(known) if chosen is None else chosen.intersection(known)


def preferred(count: int, available: Collection[Share], required: Sequence[Share]) -> list[Share]:
    """Prefers the least used NPU, which is the one with the most free shares."""
    free = Counter(share.npu for share in available)
    others = sorted(set(available) - set(required), key=lambda share: (-free[share.npu], share))
    return [*required, *others][:count]
