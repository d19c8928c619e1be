"""Prepares and unprepares claims. A labelled pod is held in NodePrepareResources until its rank table is on disk."""

import asyncio
import functools
import logging
from dataclasses import dataclass, field

from a5_operator.agent.config import Config
from a5_operator.agent.dra import claims
from a5_operator.agent.dra.claims import Claim
from a5_operator.agent.dra.follower import ClaimFiles, Follower
from a5_operator.agent.dra.tables import TableWatches
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.holders import Holders
from a5_operator.agent.prepare import delivery, devices
from a5_operator.agent.prepare.delivery import Held, TableDelivery, Wait
from a5_operator.agent.prepare.store import ClaimRecord, Npus, PodRef, Store
from a5_operator.api.ranktable import RankTable
from a5_operator.drivers.host import Host
from a5_operator.errors import UserError
from a5_operator.fabric.ids import device_name
from a5_operator.kube import kinds
from a5_operator.kube.client import Client
from a5_operator.kube.informer import Key
from a5_operator.workloads import pods
from a5_operator.workloads.pods import Pod

_log = logging.getLogger(__name__)


@dataclass
class Preparer:
    config: Config
    host: Host
    inventory: Inventory
    store: Store
    holders: Holders
    client: Client
    delivery: TableDelivery
    files: ClaimFiles
    tables: TableWatches
    hold_seconds: float = 40
    """Kubelet gives up on a call after 45 s, and the reason would then be lost."""
    orphan_seconds: float = 90
    """Kubelet looks for the claims of vanished pods every 60 s."""
    _followers: dict[str, asyncio.Task[None]] = field(default_factory=dict)

    async def prepare(self, key: Key, uid: str) -> Claim:
        """Returns once the claim's CDI file is in place. Raises Held."""
        wait = Wait((), f"ResourceClaim {key.name} cannot be read from the API server")
        return await delivery.keep_trying(functools.partial(self._attempt, key, uid, wait), wait, self.hold_seconds)

    def unprepare(self, uid: str) -> None:
        """Needs only the disk, because the claim may be gone and its pod cannot end without this. Raises OSError."""
        self._withdraw(uid)
        self.holders.release_after_pod(uid)

    def resume(self) -> None:
        """Follows the claims that the previous agent prepared. Kubelet does not ask again for running pods."""
        for record in self.store.claims.values():
            if record.prepared:
                self._start_following(record, None)

    def close(self) -> None:
        for uid in list(self._followers):
            self._stop_following(uid)

    async def drop_orphans(self) -> None:
        """Unprepares the claims that kubelet has forgotten, as it does when its checkpoint is lost."""
        self.holders.release_ended_claims()
        for record in self.holders.orphaned_claims(self.orphan_seconds):
            await self.holders.tracker.sync()
            body = await self.client.get(kinds.RESOURCE_CLAIM, record.name, record.pod.namespace)
            is_in_use = body and body["metadata"]["uid"] == record.uid and (body.get("status") or {}).get("reservedFor")
            if not is_in_use and record in self.holders.orphaned_claims(self.orphan_seconds):
                _log.warning("Kubelet never unprepared ResourceClaim %s, whose pod is gone.", record.key)
                self._release(record.uid)

    def _withdraw(self, uid: str) -> None:
        """This comes before a release, so that a CDI file never leads to the directory of its NPUs' next claim."""
        self._stop_following(uid)
        self.files.cdi.remove(uid)

    def _release(self, uid: str) -> None:
        self._withdraw(uid)
        self.holders.release(uid)

    async def _attempt(self, key: Key, uid: str, wait: Wait) -> Claim:
        claim = await self._live_claim(key, uid)
        pod = await self._consumer(claim)
        if pod.managed and claim.admin_npus:
            raise Held(
                f"ResourceClaim {claim.name} has adminAccess, and so cannot give labelled pod {pod.name} its rank "
                "table. Remove that field from the ResourceClaimTemplate, and delete the pod"
            )
        if not claim.npus:
            self.files.write_for_admin(uid, claim.admin_npus)
            return claim
        await self._check_owner(claim, pod)
        record = await self._take_npus(claim, pod)
        if self.store.is_validation_only(record.npus):
            devices.check_quarantine(record.npus, self.inventory, pod.labels)
        table = None
        if pod.managed:
            table = await self.delivery.fetch_when_ready(record.pod, record.npus, wait, self.tables.watching)
        if uid not in self.store.claims:
            raise Held("the claim was unprepared while it waited")
        record = record.model_copy(update={"prepared": True, "table": table.metadata.name if table else None})
        self.files.write(record, table)
        self._start_following(record, table)
        return claim

    async def _live_claim(self, key: Key, uid: str) -> Claim:
        body = await self.client.get(kinds.RESOURCE_CLAIM, key.name, key.namespace)
        if body is None or body["metadata"]["uid"] != uid:
            raise Held(f"ResourceClaim {key.name} has been deleted")
        try:
            claim = claims.parse(body, self.inventory.node)
        except ValueError as error:
            raise Held(f"ResourceClaim {key.name}: {error}") from None
        if not claim.devices:
            raise Held(f"ResourceClaim {key.name} has no NPU of node {self.inventory.node}")
        return claim

    async def _consumer(self, claim: Claim) -> Pod:
        """Kubelet's call names no pod. If several share the claim, a labelled one comes first, so that it is held."""
        live = [await self._live_pod(claim.namespace, name, uid) for name, uid in claim.pods]
        found = [pod for pod in live if pod and pod.node == self.inventory.node]
        if not found:
            # Kubelet cannot finish deleting a pod while a call for it is open.
            raise Held("the pod is being deleted")
        return max(found, key=lambda pod: pod.managed)

    async def _check_owner(self, claim: Claim, consumer: Pod) -> None:
        """Kubelet prepares a claim once, so a labelled pod that came to it second would not be held."""
        if claim.owner is None or claim.owner.kind != "Pod" or claim.owner.uid == consumer.uid:
            return
        owner = await self._live_pod(claim.namespace, claim.owner.name, claim.owner.uid)
        if owner and owner.managed:
            raise Held(
                f"ResourceClaim {claim.name} belongs to labelled pod {owner.name}, which would start without its rank "
                f"table. Give pod {consumer.name} a claim of its own"
            )

    async def _live_pod(self, namespace: str, name: str, uid: str) -> Pod | None:
        body = await self.client.get(kinds.POD, name, namespace)
        pod = None if body is None else pods.parse(body)
        return pod if pod and pod.uid == uid and pod.is_live else None

    async def _take_npus(self, claim: Claim, pod: Pod) -> ClaimRecord:
        """Records the claim as the holder of its NPUs. Raises UserError while another holder has one of them."""
        self.holders.release_ended_claims()
        known = self.store.claims.get(claim.uid)
        if known and known.may_run_until and known.pod.uid != pod.uid:
            raise UserError(f"pod {known.pod.name} may still run on ResourceClaim {claim.name}")
        if known and known.npus != claim.npus:
            self._release(claim.uid)
        if claim.uid not in self.store.claims:
            await self.holders.tracker.sync()
        if claim.uid not in self.store.claims:
            self._check_free(claim.npus)
            devices.allocate(claim.npus, self.inventory, self.store, self.config, self.host)
        record = ClaimRecord(
            uid=claim.uid,
            name=claim.name,
            npus=claim.npus,
            admin_npus=claim.admin_npus,
            pod=PodRef(namespace=pod.namespace, name=pod.name, uid=pod.uid, managed=pod.managed),
            grace_seconds=pod.grace_seconds,
            supervised=pod.supervised,
        )
        known = self.store.claims.get(claim.uid)
        if known is None or known.pod != record.pod:
            self.store.save_claim(record)
            self.holders.tracker.sync_due.notify()
        return record

    def _check_free(self, npus: Npus) -> None:
        for npu in npus:
            if npu in self.inventory.shared - self.inventory.left_to_claims:
                raise UserError(
                    f"{device_name(npu)} was divided into shares just as this claim got it, and is made whole once "
                    f"their pods have ended; see `kubectl describe npunode {self.inventory.node}`"
                )
            if holder := self.holders.tracker.through_plugin.get(npu):
                raise UserError(
                    f"pod {holder.namespace}/{holder.pod} still has {device_name(npu)} from the device plugin"
                )

    def _start_following(self, record: ClaimRecord, table: RankTable | None) -> None:
        self._stop_following(record.uid)
        self._followers[record.uid] = asyncio.create_task(Follower(record, self.files, self.tables, table).run())

    def _stop_following(self, uid: str) -> None:
        if task := self._followers.pop(uid, None):
            task.cancel()
