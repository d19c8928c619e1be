"""Parses ResourceClaims into who holds which NPUs."""

import contextlib
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.fabric.ids import PhysicalId, physical_ids
from a5_operator.workloads import claims
from a5_operator.workloads.info import Owner
from a5_operator.workloads.needs import ClaimRequest


class ResourceClaim(NamedTuple):
    namespace: str
    name: str
    uid: str
    owner: Owner | None
    """For a claim that was made from a template, its pod."""
    requests: tuple[ClaimRequest, ...] = ()
    """Those for NPUs."""
    reserved_for: tuple[str, ...] = ()
    """The UIDs of the pods that may use it."""
    node: str | None = None
    """The pool of its NPUs, which is named for their node. None until it has NPUs."""
    npus: tuple[PhysicalId, ...] = ()

    @property
    def holders(self) -> tuple[str, ...]:
        """An allocated claim holds its NPUs even while no pod uses it."""
        return self.reserved_for or (self.owner.uid if self.owner else self.uid,)

    def belongs_to(self, pod_uid: str) -> bool:
        return self.owner is not None and self.owner.uid == pod_uid


def parse(body: Json) -> ResourceClaim:
    metadata, status = body["metadata"], body.get("status") or {}
    claim = ResourceClaim(
        metadata["namespace"],
        metadata["name"],
        metadata["uid"],
        Owner.of(metadata),
        _requests(body),
        tuple(consumer["uid"] for consumer in status.get("reservedFor") or ()),
    )
    results = ((status.get("allocation") or {}).get("devices") or {}).get("results") or ()
    # Admin access uses no device up.
    ours = [result for result in results if result["driver"] == keys.DRA_DRIVER and not result.get("adminAccess")]
    # The agent writes no such pools or device names, and so would not prepare the claim either.
    with contextlib.suppress(ValueError):
        (pool,) = {result["pool"] for result in ours}
        return claim._replace(node=pool, npus=physical_ids(result["device"] for result in ours))
    return claim


def _requests(body: Json) -> tuple[ClaimRequest, ...]:
    try:
        return claims.parse_claim(body).requests
    except UserError:
        return claims.unreadable(body).requests
