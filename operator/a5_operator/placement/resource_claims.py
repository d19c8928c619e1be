"""Parses ResourceClaims into who holds which NPUs."""

import contextlib
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.fabric.ids import PhysicalId, physical_ids
from a5_operator.workloads.info import Owner


class AllocatedDevice(NamedTuple):
    request: str
    """The request's name, without that of the alternative that the scheduler chose from `firstAvailable`."""
    pool: str
    name: str
    admin_access: bool


class ResourceClaim(NamedTuple):
    namespace: str
    name: str
    uid: str
    owner: Owner | None
    """For a claim that was made from a template, its pod."""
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
        tuple(consumer["uid"] for consumer in status.get("reservedFor") or ()),
    )
    # Admin access uses no device up.
    ours = [device for device in devices_of(body) if not device.admin_access]
    # The agent writes no such pools or device names, and so would not prepare the claim either.
    with contextlib.suppress(ValueError):
        (pool,) = {device.pool for device in ours}
        return claim._replace(node=pool, npus=physical_ids(device.name for device in ours))
    return claim


def devices_of(body: Json) -> list[AllocatedDevice]:
    """Returns the devices of our driver that the scheduler has allocated to the claim."""
    allocation = (body.get("status") or {}).get("allocation") or {}
    return [
        AllocatedDevice(
            each.get("request", "").partition("/")[0], each["pool"], each["device"], bool(each.get("adminAccess"))
        )
        for each in (allocation.get("devices") or {}).get("results") or ()
        if each["driver"] == keys.DRA_DRIVER
    ]
