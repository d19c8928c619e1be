"""The hold: PreStartContainer does not return for a labelled pod's container until its rank table is on disk."""

from dataclasses import dataclass

from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.kubelet.allocations import AllocationTracker
from a5_operator.agent.prepare import devices
from a5_operator.agent.prepare.delivery import Held, TableDelivery, Wait, keep_trying
from a5_operator.agent.prepare.store import Npus, PodRef, Store
from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.kube import kinds
from a5_operator.kube.client import Client, Query
from a5_operator.workloads import needs, pods


def check_unlisted(node_pods: list[Json], accounted: set[str], npus: Npus) -> None:
    """Checks NPUs that kubelet lists for no pod.

    Raises unless they must belong to an unlabelled pod's init container.
    """
    found = False
    for body in node_pods:
        pod, spec = pods.parse(body), body["spec"]
        if pod.finished:
            continue
        if pod.managed and pod.npus and pod.uid not in accounted:
            raise UserError(f"kubelet has not yet said whether these NPUs are pod {pod.namespace}/{pod.name}'s")
        found |= not pod.managed and len(npus) in map(needs.npus_of, spec.get("initContainers") or ())
    # Finding no labelled pod is not enough: a force-deleted pod leaves both kubelet and the API server at once.
    if not found:
        raise Held("the pod that had these NPUs is gone")


@dataclass
class Hold:
    node: str
    seconds: float
    inventory: Inventory
    store: Store
    tracker: AllocationTracker
    client: Client
    delivery: TableDelivery

    async def until_ready(self, npus: Npus) -> None:
        """Returns when the container may start.

        Raises Held before kubelet's own deadline, so that the reason reaches the pod's status.
        """
        wait = Wait(npus, "kubelet has not yet said which pod has these NPUs")
        began = self.store.allocations_made
        await keep_trying(lambda: self._attempt(wait), wait, self.seconds)
        # Kubelet's call does not name the pod. After a forced deletion the call may outlive its pod, and must then fail
        # even if the next pod on these NPUs may start.
        if self.store.reallocated_since(npus, began):
            raise Held("these NPUs have gone to another pod")

    async def _attempt(self, wait: Wait) -> None:
        devices.restore(wait.npus, self.inventory, self.store)
        if self.store.is_validation_only(wait.npus):
            await self._check_quarantine(wait.npus)
        saved = self.store.owner(wait.npus)
        if saved is not None and not saved.managed:
            return
        allocations = await self.tracker.sync()
        # An init container may have fewer NPUs than its pod, and kubelet does not list it.
        owner = next((owner for owner, npus in allocations.items() if set(npus) & set(wait.npus)), None)
        if owner is None:
            await self._rule_out_labelled_pods(wait, saved, allocations)
        elif saved not in (None, owner):
            raise Held("these NPUs have gone to another pod")
        elif owner.managed:
            await self._deliver_table(wait, owner, allocations[owner])

    async def _check_quarantine(self, npus: Npus) -> None:
        if self.inventory.quarantined.isdisjoint(npus):
            return
        owner = next((owner for owner, held in (await self.tracker.sync()).items() if set(held) & set(npus)), None)
        body = await self.client.get(kinds.POD, owner.name, owner.namespace) if owner else None
        devices.check_quarantine(npus, self.inventory, (body["metadata"].get("labels") or {}) if body else {})

    async def _rule_out_labelled_pods(self, wait: Wait, saved: PodRef | None, allocations: dict[PodRef, Npus]) -> None:
        """Handles NPUs that kubelet lists for no pod.

        This happens when only an init container asks for NPUs, which labelled pods may not do.
        """
        if saved is not None or wait.npus in self.tracker.unclaimed:
            raise Held("the pod that had these NPUs is gone")
        bodies = await self.client.items(Query(kinds.POD, fields=f"spec.nodeName={self.node}"))
        check_unlisted(bodies, {owner.uid for owner in allocations}, wait.npus)

    async def _deliver_table(self, wait: Wait, owner: PodRef, pod_npus: Npus) -> None:
        table = await self.delivery.fetch_when_ready(owner, pod_npus, wait)
        if table is None:
            return
        # The wait may have been long, so check that the allocation still belongs to this pod.
        npus = wait.npus
        if self.store.owner(npus) != owner and not set(npus) <= set((await self.tracker.sync()).get(owner, ())):
            raise Held("these NPUs have gone to another pod")
        self.delivery.deliver(npus, table)
