"""Carries out the steps of `transition` for each NPU, and knows which shares may be given out."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path

from a5_operator.agent import holders
from a5_operator.agent.config import Config, SharingConfig
from a5_operator.agent.hardware.inventory import Facts, Inventory
from a5_operator.agent.holders import Holders, Use
from a5_operator.agent.prepare.edits import ContainerEdits
from a5_operator.agent.sharing import choice, transition, vcann
from a5_operator.agent.sharing.store import ShareStore, Withdrawn
from a5_operator.agent.sharing.transition import HOLDERS_UNKNOWN, NpuState, Step, Wait
from a5_operator.api.meta import Json
from a5_operator.api.npunode import ShareHolder
from a5_operator.api.reasons import Reason
from a5_operator.drivers.base import Driver, DriverError
from a5_operator.drivers.host import Host
from a5_operator.errors import UserError
from a5_operator.fabric.ids import LogicalId, PhysicalId, Share, device_name
from a5_operator.kube.informer import Key
from a5_operator.kube.notifier import Notifier

_log = logging.getLogger(__name__)
SETTLE_SECONDS = 1.0
"""Kubelet lists an allocation only shortly after Allocate, and the scheduler binds a pod shortly after its claim."""
_OLD_SHARES = Wait(Reason.WAITING_FOR_PODS, "New settings apply once all of the node's earlier shares have ended.")


@dataclass(frozen=True)
class ClusterView:
    """What the API server has said."""

    node: Callable[[], Json | None]
    """It returns None until the API server has answered."""
    may_be_in_slice: Callable[[PhysicalId], bool]


class ShareManager:
    def __init__(
        self,
        config: Config,
        host: Host,
        state: Path,
        driver: Driver,
        inventory: Inventory,
        npu_holders: Holders,
        cluster: ClusterView,
        changed: Notifier,
    ) -> None:
        self.store = ShareStore(state, config, host)
        self.npus: Withdrawn = self.store.load()
        self.offered: frozenset[PhysicalId] = frozenset()
        """The NPUs whose shares kubelet may give out, as long as they are healthy."""
        self.waits: Mapping[PhysicalId, Wait] = {}
        self.bad_choice: str | None = None
        self.has_checked = asyncio.Event()
        """Set once there are NPUs to share, and the driver has been asked for their mode."""
        self._wanted = config.sharing
        self.host = host
        self.driver = driver
        self.inventory = inventory
        self.holders = npu_holders
        self._cluster = cluster
        self.changed = changed
        self._lock = asyncio.Lock()
        inventory.shared = frozenset(self.npus)

    @property
    def settings(self) -> SharingConfig | None:
        """Kubelet counts shares by node, so all shares of a node have the same settings."""
        return next(filter(None, self.npus.values()), self._wanted)

    def share_holders(self) -> tuple[ShareHolder, ...]:
        return tuple(
            ShareHolder(pod_uid=pod.uid, namespace=pod.namespace, pod=pod.name, npu=share.npu, slot=share.slot)
            for share, container in sorted(self.holders.tracker.shares.items())
            if (pod := self.holders.pods.get(Key(container.namespace, container.pod)))
        )

    def shares(self) -> dict[Share, bool]:
        """Returns every share, and whether kubelet may give it out."""
        devices = self.inventory.facts.hardware.devices if self.inventory.facts else ()
        # A quarantined NPU is healthy while `a5ctl validate` has the node, which takes only whole NPUs.
        usable = (
            self.offered & {device.physical_id for device in devices if device.healthy} - self.inventory.quarantined
        )
        return {
            Share(npu, slot): npu in usable
            for npu, settings in sorted(self.npus.items())
            for slot in range(settings.shares_per_npu if settings else 0)
        }

    async def reconcile(self, obstacle: Wait | None = None) -> None:
        """Takes each NPU as far as it can go now. `obstacle` is the caller's reason to offer no shares."""
        if (facts := self.inventory.facts) is None:
            return
        chosen = self._chosen(facts)
        if obstacle is None and self._wanted is not None:
            obstacle = self._obstacle(self._wanted, facts)
        if self.npus:
            await _has_answered(self.holders.read_claims())
        needs_confirming = await self._advance_all(chosen, obstacle, confirmed=())
        if self.npus:
            self.has_checked.set()
        if needs_confirming:
            withdrawn = {npu for npu in self.npus if npu not in self.offered and not self._cluster.may_be_in_slice(npu)}
            await asyncio.sleep(SETTLE_SECONDS)
            if await _has_answered(self.holders.confirm()):
                await self._advance_all(chosen, obstacle, confirmed=withdrawn)
        await asyncio.to_thread(self.store.collect_garbage)

    def allocate(self, share: Share) -> ContainerEdits:
        """Raises UserError or OSError."""
        if share.npu not in self.offered:
            raise UserError(
                f"the shares of {device_name(share.npu)} have been withdrawn; see `kubectl describe npunode`"
            )
        return self.store.allocate(share, *self._usable(share))

    async def before_start(self, share: Share) -> None:
        """Restores the share's files and the share mode, which a reboot has cleared. Raises UserError or OSError."""
        async with self._lock:
            self.store.restore(share, *self._usable(share))
            if not await self.driver.share_mode(self._logical_id(share.npu)):
                await self._set_mode(share.npu, True)

    def _usable(self, share: Share) -> tuple[int, SharingConfig, Facts]:
        """Returns the N of the share's /dev/davinciN, its settings, and the node's facts."""
        settings, facts = self.npus.get(share.npu), self.inventory.facts
        if settings is None or facts is None or share.slot >= settings.shares_per_npu:
            raise UserError(f"the node no longer has the share {share}; delete the pod")
        if obstacle := self._obstacle(settings, facts):
            raise UserError(obstacle.message)
        return self.inventory.device_numbers((share.npu,))[0], settings, facts

    def _chosen(self, facts: Facts) -> frozenset[PhysicalId]:
        """While the administrator's choice cannot be read, the NPUs that are divided stay so."""
        chosen, bad_choice = frozenset(npu for npu, divided in self.npus.items() if divided), None
        if self._wanted is None:
            chosen = frozenset()
        elif (node := self._cluster.node()) is not None:
            known = [device.physical_id for device in facts.hardware.devices]
            try:
                chosen = choice.npus_to_share(node["metadata"], known, facts.hardware.expected_devices)
            except UserError as error:
                bad_choice = str(error)
        if bad_choice != self.bad_choice:
            self.bad_choice = bad_choice
            self.changed.notify()
        return chosen

    def _obstacle(self, settings: SharingConfig, facts: Facts) -> Wait | None:
        if settings.library and not self.host.path(settings.library).is_file():
            message = (
                f"There is no file {settings.library}. Install vCANN-RT, or correct the chart value sharing.library."
            )
            return Wait(Reason.NO_LIMIT_LIBRARY, message)
        try:
            vcann.memory_mib(settings, facts.hardware.chip)
        except UserError as error:
            return Wait(Reason.BAD_SETTING, str(error))
        return None

    async def _advance_all(
        self, chosen: frozenset[PhysicalId], obstacle: Wait | None, confirmed: Container[PhysicalId]
    ) -> bool:
        """Returns whether an NPU waits only for its holders to be confirmed."""
        needs_confirming = False
        held = holders.surely_held(self.holders.possible(), Use.SHARE)
        for npu in sorted({*chosen, *self.npus, *self.waits, *held}):
            async with self._lock:
                try:
                    outcome = await self._advance(
                        npu, self._wanted if npu in chosen else None, obstacle, npu in confirmed
                    )
                except DriverError as error:
                    outcome = Wait(error.reason, str(error))
                except OSError as error:
                    outcome = Wait(Reason.BAD_SETTING, f"The agent cannot make the change: {error}.")
                if outcome is Step.CONFIRM:
                    needs_confirming = True
                    # An earlier refusal stays on show while the agent tries again.
                    earlier = self.waits.get(npu, HOLDERS_UNKNOWN)
                    outcome = HOLDERS_UNKNOWN if earlier.reason is Reason.WAITING_FOR_PODS else earlier
                self._set_outcome(npu, outcome)
        return needs_confirming

    async def _advance(
        self, npu: PhysicalId, wanted: SharingConfig | None, obstacle: Wait | None, confirmed: bool
    ) -> Step | Wait:
        share_mode: bool | Wait
        try:
            share_mode = await self.driver.share_mode(self._logical_id(npu))
        except DriverError as error:
            share_mode = Wait(error.reason, str(error))
        while True:
            # A pod may have come while the driver was asked, so each step reads the holders again.
            found, divided = self.holders.possible(), self.npus.get(npu)
            state = NpuState(
                wanted=wanted,
                withdrawn=npu in self.npus,
                divided=divided,
                share_mode=share_mode,
                whole_holders=tuple(
                    sorted({*holders.names(found, Use.WHOLE, npu), *holders.names(found, Use.CLAIM, npu)})
                ),
                share_holders=holders.names(found, Use.SHARE, npu),
                has_listed_share=npu in holders.surely_held(found, Use.SHARE),
                has_claim=npu in holders.surely_held(found, Use.CLAIM),
                holders_known=self.holders.are_known,
                confirmed=confirmed,
                obstacle=obstacle or (None if self.settings == self._wanted else _OLD_SHARES),
            )
            self.inventory.left_to_claims -= {npu}
            match step := transition.next_step(state):
                case Step.YIELD:
                    self.inventory.left_to_claims |= {npu}
                    return transition.waiting_for(state.whole_holders)
                case Step.WITHDRAW:
                    self._record({**self.npus, npu: None})
                    confirmed = False
                case Step.ENABLE | Step.DISABLE:
                    share_mode = await self._set_mode(npu, step is Step.ENABLE)
                case Step.DIVIDE:
                    if wanted and wanted.library:
                        self.store.replace_shared_file(npu)
                    self._record({**self.npus, npu: wanted})
                case Step.MERGE:
                    self.store.retire_shares(npu, divided.shares_per_npu if divided else 0)
                    self._record({**self.npus, npu: None})
                case Step.RELEASE:
                    self._record({other: settings for other, settings in self.npus.items() if other != npu})
                case _:
                    return step

    async def _set_mode(self, npu: PhysicalId, on: bool) -> bool:
        device = self._logical_id(npu)
        await self.driver.set_share_mode(device, on)
        if await self.driver.share_mode(device) != on:
            raise DriverError(
                Reason.SHARE_MODE_REFUSED, "The driver accepted the new share mode, but did not apply it."
            )
        _log.info("The share mode of %s is now %s", device_name(npu), "on" if on else "off")
        return on

    def _logical_id(self, npu: PhysicalId) -> LogicalId:
        for device in self.inventory.answering_devices():
            if device.physical_id == npu:
                return device.logical_id
        raise DriverError(Reason.DRIVER_ERROR, "The NPU does not answer, so its share mode is not known.")

    def _record(self, npus: Withdrawn) -> None:
        """The file is written first, so that an agent that restarts never offers a shared NPU whole."""
        self.store.save(npus)
        self.npus, self.inventory.shared = npus, frozenset(npus)
        self.changed.notify()

    def _set_outcome(self, npu: PhysicalId, outcome: Step | Wait) -> None:
        offered = self.offered | {npu} if outcome is Step.OFFER else self.offered - {npu}
        waits = {other: wait for other, wait in self.waits.items() if other != npu}
        if isinstance(outcome, Wait):
            waits[npu] = outcome
            if outcome != self.waits.get(npu):
                _log.info("%s: %s", device_name(npu), outcome.message)
        if (offered, waits) != (self.offered, self.waits):
            self.offered, self.waits = offered, waits
            self.changed.notify()


async def _has_answered(request: Awaitable[None]) -> bool:
    try:
        await request
    except (UserError, OSError) as error:
        _log.debug("Shares wait for kubelet or the API server: %s", error)  # The agent's other loops report this.
        return False
    return True
