"""Writes the NPUNode, and the Node's labels and annotations, when they differ from what the agent knows."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from a5_operator import documents
from a5_operator.agent import offer
from a5_operator.agent.config import Config
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.kubelet.allocations import AllocationTracker
from a5_operator.agent.kubelet.sockets import STARTING, RegistrationState
from a5_operator.agent.offer import Offer
from a5_operator.agent.sharing import ignored_choice
from a5_operator.api import describe, keys, meta, npunode
from a5_operator.api.meta import Condition, Json
from a5_operator.api.npunode import Allocation, NPUNode, NPUNodeStatus
from a5_operator.api.reasons import Reason
from a5_operator.errors import UserError
from a5_operator.kube import informer, kinds
from a5_operator.kube.client import Client, now
from a5_operator.kube.informer import Informer, Key

if TYPE_CHECKING:
    from a5_operator.agent.sharing.service import Sharing


@dataclass
class Publisher:
    name: str
    config: Config
    client: Client
    nodes: Informer[Json]
    npu_nodes: Informer[Json]
    inventory: Inventory
    tracker: AllocationTracker
    registration: RegistrationState
    heartbeat_seconds: int
    current_offer: Callable[[], Offer | None] = lambda: None
    """It returns None unless DRA is enabled."""
    sharing: "Sharing | None" = None
    has_published: asyncio.Event = field(default_factory=asyncio.Event)

    async def publish(self) -> None:
        node = self.nodes.get(Key(None, self.name))
        if node is None or (self.inventory.facts is None and self.inventory.failure is None):
            return
        if self.inventory.failure is None and self.registration.failure is STARTING:
            return  # A restart of the agent would otherwise take the node out of service for a moment.
        # While MindCluster's device plugin runs here, it owns the Node's labels and annotations.
        refused = self.registration.failure is not None and self.registration.failure.reason == Reason.OTHER_PLUGIN
        if self.inventory.facts is not None and not refused:
            node = await self._label(node, self.inventory.facts.status)
        stored = self.npu_nodes.get(Key(None, self.name)) or await self._create(node)
        old = NPUNodeStatus()
        with contextlib.suppress(UserError):
            old = documents.validate(NPUNode, stored).status
        status = self._status(node, old).json_object()
        if status != stored.get("status"):
            self.npu_nodes.put(await self.client.update(kinds.NPU_NODE, stored | {"status": status}, "status"))
        self.has_published.set()

    async def _label(self, node: Json, status: NPUNodeStatus) -> Json:
        metadata = node["metadata"]
        current = {part: metadata.get(part) or {} for part in ("labels", "annotations")}
        wanted = vars(describe.node_keys(status, **current))
        if all(current[part].get(key) == value for part in current for key, value in wanted[part].items()):
            return node
        # The patch carries the resource version, so that it cannot overwrite a label that an administrator has just
        # set.
        patch = {"metadata": wanted | {"resourceVersion": metadata["resourceVersion"]}}
        patched = await self.client.patch(kinds.NODE.path(name=self.name), patch)
        self.nodes.put(patched)
        return patched

    async def _create(self, node: Json) -> Json:
        owner = meta.owner_reference(node | {"apiVersion": "v1", "kind": "Node"})
        metadata = {"name": self.name, "ownerReferences": [owner]}
        body = {"apiVersion": keys.API_VERSION, "kind": "NPUNode", "metadata": metadata}
        return await self.client.create(kinds.NPU_NODE, body)

    def _status(self, node: Json, old: NPUNodeStatus) -> NPUNodeStatus:
        facts = self.inventory.facts
        status = facts.status if facts else NPUNodeStatus()
        conditions = [self.inventory.failure or self.registration.failure or describe.serving(status)]
        labels = node["metadata"].get("labels") or {}
        interface = None
        if facts is not None:
            label = labels.get(keys.PRODUCT)
            conditions += [describe.product_matches(status, label), describe.addresses_complete(status)]
            conditions += [self._configuration(), *describe.without_healthy_npus(status)]
            if offering := self.current_offer() or offer.without_dra(labels):
                interface = offering.interface
                conditions.append(offering.condition)
        sharing_ready = self.sharing.condition() if self.sharing else None
        if sharing_ready := sharing_ready or ignored_choice(self.config, node["metadata"]):
            conditions.append(sharing_ready)
        # Keep the stored allocations until kubelet has answered.
        allocations = old.allocations
        if self.tracker.allocations is not None:
            allocations = tuple(
                Allocation(pod_uid=owner.uid, namespace=owner.namespace, pod=owner.name, npus=npus)
                for owner, npus in sorted(self.tracker.allocations.items(), key=lambda item: item[1])
            )
        allocated = len({npu for allocation in allocations for npu in allocation.npus})
        return status.model_copy(
            update={
                "allocations": allocations,
                "interface": interface,
                "sharing": self.sharing and self.sharing.status(old.sharing),
                "faults": self.inventory.faults,
                "summary": status.summary.model_copy(update={"allocated": allocated}),
                "heartbeat_seconds": self.heartbeat_seconds or None,
                "conditions": meta.with_transition_times(conditions, old.conditions, now()),
            }
        )

    def _configuration(self) -> Condition:
        ignored = self.inventory.ignored
        reason = ignored[0][0] if ignored else Reason.AS_EXPECTED
        return meta.condition(npunode.CONFIGURATION_VALID, not ignored, reason, " ".join(text for _, text in ignored))


def trimmed_node(body: Json) -> Json:
    """Keeps what the agent reads of its Node."""
    status = body.get("status") or {}
    return {
        "metadata": informer.raw(body)["metadata"],
        "spec": {"taints": (body.get("spec") or {}).get("taints")},
        "status": {
            "allocatable": status.get("allocatable") or {},
            "capacity": status.get("capacity") or {},
            "runtime": (status.get("nodeInfo") or {}).get("containerRuntimeVersion", ""),
        },
    }
