"""What we need to know of a pod, read once from its JSON."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.workloads import needs
from a5_operator.workloads.needs import Needs

STOCK_SCHEDULER = "default-scheduler"
_COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_STAMPS = (keys.TABLE, keys.TABLE_UID, keys.POD_RANK, keys.FIRST_RANK, keys.RANK_COUNT)


class Pin(NamedTuple):
    node: str
    since: int
    """Unix seconds."""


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
    needs: Needs
    labels: Mapping[str, str]
    priority: int
    scheduler: str
    gated: bool
    other_gates: frozenset[str]
    node_affinity: Json
    pin: Pin | None
    stamps: Mapping[str, str]
    node: str | None
    phase: str
    deleting: bool
    unschedulable: str
    """What the scheduler says, while it cannot bind the pod."""

    @property
    def one_per_node(self) -> bool:
        """Whether its anti-affinity keeps it from pods like itself."""
        return any(aversion.applies(self.namespace, self.labels) for aversion in self.needs.aversions)

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


def parse(body: Json) -> Pod:
    metadata, spec, status = body["metadata"], body["spec"], body.get("status") or {}
    annotations = metadata.get("annotations") or {}
    owners = [owner for owner in metadata.get("ownerReferences") or () if owner.get("controller")]
    refusals = [
        condition.get("message", "")
        for condition in status.get("conditions") or ()
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable"
    ]
    gates = frozenset(gate.get("name", "") for gate in spec.get("schedulingGates") or ())
    pinned_to = annotations.get(keys.PINNED_TO)
    pin = Pin(pinned_to, _number(annotations.get(keys.PINNED_AT, "")) or 0) if pinned_to else None
    return Pod(
        namespace=metadata.get("namespace", ""),
        name=metadata.get("name", ""),
        uid=metadata.get("uid", ""),
        created=metadata.get("creationTimestamp") or "",
        owner=Owner(*(owners[0].get(key, "") for key in ("apiVersion", "kind", "name", "uid"))) if owners else None,
        index=_number(annotations.get(_COMPLETION_INDEX, "")),
        npus=sum(npus_of(container) for container in lasting_containers(spec)),
        managed=(metadata.get("labels") or {}).get(keys.MANAGED) == "true",
        needs=needs.of(spec, metadata.get("namespace", ""), pinned_to),
        labels=metadata.get("labels") or {},
        priority=spec.get("priority") or 0,
        scheduler=spec.get("schedulerName") or STOCK_SCHEDULER,
        gated=keys.GATE in gates,
        other_gates=gates - {keys.GATE},
        node_affinity=(spec.get("affinity") or {}).get("nodeAffinity") or {},
        pin=pin,
        stamps={key: annotations[key] for key in _STAMPS if key in annotations},
        node=spec.get("nodeName") or None,
        phase=status.get("phase", "Pending"),
        deleting=bool(metadata.get("deletionTimestamp")),
        unschedulable="".join(refusals),
    )


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 19 else None


def npus_of(container: Json) -> int:
    return needs.requests_of(container)[keys.RESOURCE]


def lasting_containers(spec: Json) -> Iterator[Json]:
    """The containers that keep their NPUs for the pod's life: the main ones and the sidecars."""
    yield from spec.get("containers") or ()
    yield from (found for found in spec.get("initContainers") or () if found.get("restartPolicy") == "Always")


def npu_containers(spec: Json) -> list[Json]:
    containers = [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]
    return [container for container in containers if npus_of(container) > 0]
