"""What the agent needs to know of a ResourceClaim, and of the claims that a pod names."""

from dataclasses import dataclass
from typing import NamedTuple

from a5_operator.agent.prepare.store import Npus
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.fabric.ids import PhysicalId, physical_ids
from a5_operator.workloads.info import Owner


class AllocatedDevice(NamedTuple):
    request: str
    """The request's name, without that of the alternative that the scheduler chose from `firstAvailable`."""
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
    devices: tuple[AllocatedDevice, ...]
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
    results = ((status.get("allocation") or {}).get("devices") or {}).get("results") or ()
    devices = tuple(
        AllocatedDevice(
            each["request"].partition("/")[0], physical_ids([each["device"]])[0], bool(each.get("adminAccess"))
        )
        for each in results
        if (each["driver"], each["pool"]) == (keys.DRA_DRIVER, node)
    )
    pods = tuple(
        Consumer(each["name"], each["uid"])
        for each in status.get("reservedFor") or ()
        if each["resource"] == "pods" and not each.get("apiGroup")
    )
    return Claim(metadata["namespace"], metadata["name"], metadata["uid"], devices, pods, Owner.of(metadata))


def extended_resource_claim(pod: Json) -> str | None:
    """Returns the name of the claim that the scheduler made for the pod's huawei.com/npu, if it made one."""
    status = (pod.get("status") or {}).get("extendedResourceClaimStatus") or {}
    is_ours = any(each.get("resourceName") == keys.RESOURCE for each in status.get("requestMappings") or ())
    return status.get("resourceClaimName") if is_ours else None


def names_in(pod: Json) -> set[str]:
    """Returns the names of the pod's claims, whichever driver they are for."""
    entries = (
        *(pod["spec"].get("resourceClaims") or ()),
        *((pod.get("status") or {}).get("resourceClaimStatuses") or ()),
    )
    return set(filter(None, (extended_resource_claim(pod), *(each.get("resourceClaimName") for each in entries))))
