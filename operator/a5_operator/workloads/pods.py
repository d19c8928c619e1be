"""What we need to know of a pod, read once from its JSON."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json

_COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_STAMPS = (keys.TABLE, keys.TABLE_UID, keys.POD_RANK, keys.FIRST_RANK, keys.RANK_COUNT)
_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "P": 10**15, "E": 10**18}
_SUFFIXES |= {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", 1)}


class Owner(NamedTuple):
    api_version: str
    kind: str
    name: str
    uid: str


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    uid: str
    created: str
    owner: Owner | None
    index: int | None
    npus: int
    managed: bool
    privileged: bool
    gated: bool
    stamps: Mapping[str, str]
    node: str | None
    phase: str
    deleting: bool
    unschedulable: str
    """What the scheduler says, while it cannot bind the pod."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


def parse(body: Json) -> Pod:
    metadata, spec, status = body["metadata"], body["spec"], body.get("status") or {}
    annotations = metadata.get("annotations") or {}
    index = annotations.get(_COMPLETION_INDEX, "")
    owners = [owner for owner in metadata.get("ownerReferences") or () if owner.get("controller")]
    refusals = [
        condition.get("message", "")
        for condition in status.get("conditions") or ()
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable"
    ]
    return Pod(
        namespace=metadata.get("namespace", ""),
        name=metadata.get("name", ""),
        uid=metadata.get("uid", ""),
        created=metadata.get("creationTimestamp") or "",
        owner=Owner(*(owners[0].get(key, "") for key in ("apiVersion", "kind", "name", "uid"))) if owners else None,
        index=int(index) if index.isdecimal() and len(index) < 10 else None,
        npus=sum(npus_of(container) for container in lasting_containers(spec)),
        managed=(metadata.get("labels") or {}).get(keys.MANAGED) == "true",
        privileged=any(
            (container.get("securityContext") or {}).get("privileged") for container in npu_containers(spec)
        ),
        gated={"name": keys.GATE} in (spec.get("schedulingGates") or ()),
        stamps={key: annotations[key] for key in _STAMPS if key in annotations},
        node=spec.get("nodeName") or None,
        phase=status.get("phase", "Pending"),
        deleting=bool(metadata.get("deletionTimestamp")),
        unschedulable="".join(refusals),
    )


def quantity(text: object) -> Decimal:
    """A Kubernetes quantity. The API server refuses a malformed one after the webhook has seen it."""
    number = str(text).rstrip("numkKMGTPEi")
    suffix = str(text)[len(number) :]
    scale = {"n": Decimal("1e-9"), "u": Decimal("1e-6"), "m": Decimal("1e-3")}.get(suffix) or _SUFFIXES.get(suffix, 1)
    try:
        return min(Decimal(number), Decimal(2**63)) * scale
    except InvalidOperation:
        return Decimal(0)


def npus_of(container: Json) -> int:
    resources = container.get("resources") or {}
    asked = (resources.get("requests") or {}) | (resources.get("limits") or {})
    return int(quantity(asked.get(keys.RESOURCE, 0)))


def lasting_containers(spec: Json) -> Iterator[Json]:
    """The containers that keep their NPUs for the pod's life: the main ones and the sidecars."""
    yield from spec.get("containers") or ()
    yield from (found for found in spec.get("initContainers") or () if found.get("restartPolicy") == "Always")


def npu_containers(spec: Json) -> list[Json]:
    containers = [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]
    return [container for container in containers if npus_of(container) > 0]
