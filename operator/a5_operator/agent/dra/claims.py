"""What the agent needs to know of a ResourceClaim to prepare it."""

from dataclasses import dataclass
from typing import NamedTuple

from a5_operator.agent.prepare.store import Npus
from a5_operator.api.meta import Json
from a5_operator.fabric.ids import PhysicalId, physical_ids
from a5_operator.placement import resource_claims
from a5_operator.workloads.info import Owner


class ClaimedNpu(NamedTuple):
    request: str
    npu: PhysicalId
    admin_access: bool


class Consumer(NamedTuple):
    name: str
    uid: str


@dataclass(frozen=True)
class Claim:
    namespace: str
    name: str
    uid: str
    devices: tuple[ClaimedNpu, ...]
    """The NPUs of this node that the scheduler has allocated to it."""
    pods: tuple[Consumer, ...]
    owner: Owner | None
    """For a claim that was made from a template, its pod."""

    @property
    def npus(self) -> Npus:
        """The NPUs that are this claim's alone."""
        return tuple(sorted({device.npu for device in self.devices if not device.admin_access}))

    @property
    def admin_npus(self) -> Npus:
        return tuple(sorted({device.npu for device in self.devices}.difference(self.npus)))


def parse(body: Json, node: str) -> Claim:
    """Raises ValueError for a device name that the agent cannot have published."""
    metadata, status = body["metadata"], body.get("status") or {}
    ours = (device for device in resource_claims.devices_of(body) if device.pool == node)
    devices = tuple(ClaimedNpu(each.request, physical_ids([each.name])[0], each.admin_access) for each in ours)
    pods = tuple(
        Consumer(each["name"], each["uid"])
        for each in status.get("reservedFor") or ()
        if each["resource"] == "pods" and not each.get("apiGroup")
    )
    return Claim(metadata["namespace"], metadata["name"], metadata["uid"], devices, pods, Owner.of(metadata))
