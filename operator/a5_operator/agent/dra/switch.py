"""Moves the node between the device plugin and DRA.

It withdraws the old offer, keeps answering for that interface's pods, and makes the new offer once they have ended.
"""

import asyncio
import logging
from dataclasses import dataclass, field

from a5_operator.agent import holders, offer
from a5_operator.agent.config import DraConfig
from a5_operator.agent.deviceplugin.registration import Registration
from a5_operator.agent.dra import slices
from a5_operator.agent.dra.registration import DraRegistration
from a5_operator.agent.dra.slices import SlicePublisher
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.holders import Holders, Use
from a5_operator.agent.kubelet.sockets import STARTING
from a5_operator.agent.offer import Offer
from a5_operator.agent.prepare.store import Store
from a5_operator.api import keys
from a5_operator.api.meta import Condition, Json
from a5_operator.api.npunode import Interface
from a5_operator.api.reasons import Reason
from a5_operator.kube import kinds
from a5_operator.kube.client import Client
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.notifier import Notifier
from a5_operator.workloads import needs

_log = logging.getLogger(__name__)


@dataclass
class Switch:
    config: DraConfig
    client: Client
    nodes: Informer[Json]
    inventory: Inventory
    store: Store
    npu_holders: Holders
    plugin_registration: Registration
    dra_registration: DraRegistration
    slice_publisher: SlicePublisher
    changed: Notifier
    binding_seconds: float = 1
    """How long after a withdrawal the scheduler may still bind a pod that it had already placed."""
    current: Offer | None = None
    """It is None until the agent knows enough. Until then, what the previous agent offered stays as it is."""
    _settled: Interface = field(init=False)
    """The interface to which the node has last finished switching."""

    def __post_init__(self) -> None:
        self._settled = self.store.interface()
        self.inventory.interface = Interface.NONE
        self.plugin_registration.is_wanted = self._needs_device_plugin

    @property
    def failure(self) -> Condition | None:
        """Why the NPUNode is not Ready. A switch is no such reason, because running jobs must keep their tables."""
        matters = self._wanted is Interface.DRA or self.dra_registration.has_rival
        failure = self.plugin_registration.failure or (self.dra_registration.failure if matters else None)
        return failure or (None if self.current else STARTING)

    @property
    def reported(self) -> Offer | None:
        """The offer, as far as it has reached the scheduler."""
        if self.inventory.interface is Interface.DRA and (refusal := self.slice_publisher.refusal):
            return offer.nothing(Reason.SLICE_REFUSED, f"The API server refuses the node's ResourceSlice: {refusal}")
        return self.current

    async def decide(self) -> None:
        decided = self._decide() or self.current
        if decided and decided != self.current:
            self.current, self.inventory.interface = decided, decided.interface
            _log.info("%s", decided.condition.message)
            self.changed.notify()

    async def publish_slice(self) -> None:
        node, facts = self._node, self.inventory.facts
        if node is None or self.current is None or (facts is None and self.inventory.failure is None):
            return
        wanted = None
        if facts is not None and self.current.interface is Interface.DRA:
            wanted = slices.spec(self.inventory.node, facts.status, self.inventory.shared)
        may_have_rival = self.dra_registration.has_rival or self.dra_registration.failure is STARTING
        await self.slice_publisher.publish(node, wanted, spare_others=may_have_rival)

    async def finish(self) -> None:
        """Ends a switch once the old offer is withdrawn, and no pod that has taken it up is left."""
        wanted = self._wanted
        if wanted is self._settled:
            return
        await self.npu_holders.read_claims()
        if not self._is_withdrawn(wanted):
            return
        # A node that has never offered NPUs need not wait.
        if self._settled is Interface.DRA or self._advertised("capacity") is not None:
            await asyncio.sleep(self.binding_seconds)
        await self.npu_holders.confirm()
        if self._wanted is wanted and self._is_withdrawn(wanted):
            self.store.set_interface(wanted)
            self._settled = wanted
            self.changed.notify()

    async def remove_stale_resource(self) -> None:
        """While a Node lists huawei.com/npu, even as 0, the scheduler does not map that resource to the DeviceClass.

        Kubelet lists the old devices for five minutes after their plugin has gone, and then writes 0 for the last time.
        """
        node = self._node
        if node and self.inventory.interface is Interface.DRA and self._advertised("capacity") == 0:
            removal = {part: {keys.RESOURCE: None} for part in ("capacity", "allocatable")}
            patch = {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}, "status": removal}
            self.nodes.put(await self.client.patch(kinds.NODE.path(None, self.inventory.node, "status"), patch))

    @property
    def _node(self) -> Json | None:
        return self.nodes.get(Key(None, self.inventory.node))

    @property
    def _labels(self) -> dict[str, str]:
        return (self._node["metadata"].get("labels") or {}) if self._node else {}

    @property
    def _wanted(self) -> Interface:
        """Without the Node, or with a mistyped label, the node stays as it is."""
        return (offer.chosen(self._labels, self.config) if self._node else None) or self._settled

    def _advertised(self, part: str) -> int | None:
        listed = self._node["status"][part].get(keys.RESOURCE) if self._node else None
        return None if listed is None else needs.amount(keys.RESOURCE, listed)

    def _decide(self) -> Offer | None:
        wanted = self._wanted
        for failure in (self.plugin_registration.failure, self.dra_registration.failure):
            if failure and failure.reason == Reason.OTHER_PLUGIN:
                return offer.nothing(Reason.OTHER_PLUGIN, failure.message)
        if wanted is Interface.DRA:
            failure = self.dra_registration.failure
            if failure and failure is not STARTING:
                return offer.nothing(Reason.NOT_REGISTERED, failure.message)
            if self._node is None or failure or self.npu_holders.tracker.allocations is None:
                return None
            if refusal := offer.runtime_refusal(self._node["status"]["runtime"], self.config):
                return refusal
        pods = self._holders(wanted)
        if pods or wanted is not self._settled or (wanted is Interface.DRA and self._advertised("allocatable")):
            return offer.switching(wanted, pods)
        if offer.chosen(self._labels, self.config) is None:
            return offer.despite_label(wanted, self._labels[keys.INTERFACE])
        return offer.of(wanted)

    def _holders(self, wanted: Interface) -> tuple[str, ...]:
        """Names the pods of the other interface. After a switch, only one that kubelet has admitted stops the offer."""
        found = self.npu_holders.admitted() if wanted is self._settled else self.npu_holders.possible()
        return holders.names(found, Use.WHOLE if wanted is Interface.DRA else Use.CLAIM)

    def _is_withdrawn(self, wanted: Interface) -> bool:
        if self.inventory.interface is not Interface.NONE or self._holders(wanted):
            return False
        if wanted is Interface.DRA:
            return not self._advertised("allocatable")
        return self.slice_publisher.informer.has_synced.is_set() and not self.slice_publisher.offered

    def _needs_device_plugin(self) -> bool:
        """Its pods are held by it each time that a container restarts, so it stays until they have ended."""
        if self._wanted is Interface.DRA:
            # Until `finish` has looked, there may be a pod that is newer than kubelet's last list.
            may_have_pods = self._settled is not Interface.DRA and self._advertised("capacity") is not None
            return may_have_pods or bool(self._holders(Interface.DRA))
        return self.current is not None
