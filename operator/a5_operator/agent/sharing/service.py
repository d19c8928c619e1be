"""Runs the manager and the plugin of shares, and describes them for the NPUNode."""

import asyncio
from collections import defaultdict
from pathlib import Path

from a5_operator.agent.deviceplugin.registration import Registration
from a5_operator.agent.kubelet import sockets
from a5_operator.agent.sharing.manager import ShareManager
from a5_operator.agent.sharing.metrics import ShareMetrics
from a5_operator.agent.sharing.plugin import SharePlugin
from a5_operator.agent.sharing.transition import Wait
from a5_operator.api import keys, meta, npunode
from a5_operator.api.meta import Condition
from a5_operator.api.npunode import SharingStatus
from a5_operator.api.reasons import Reason
from a5_operator.errors import listed
from a5_operator.fabric import products
from a5_operator.fabric.ids import device_name

_NOT_A_CARD = " Huawei documents share mode only for the Atlas 350."


class Sharing:
    def __init__(self, manager: ShareManager, device_plugins: Path) -> None:
        self.manager = manager
        self.metrics = ShareMetrics(manager)
        self._inventory = manager.inventory
        self._changed = manager.changed
        plugin = SharePlugin(manager.inventory, manager, manager.changed, manager.holders.tracker.sync_soon)
        self._registration = Registration(device_plugins, plugin, manager.changed, keys.SHARED_RESOURCE, sockets.SHARES)

    def shares_per_npu(self) -> int | None:
        return self.manager.settings.shares_per_npu if self.manager.settings else None

    async def run(self, poll_seconds: float) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._register())
            async for _ in self._changed.changes(poll_seconds):
                failure = self._registration.failure
                rival = Wait(Reason.OTHER_PLUGIN, failure.message) if failure and self._registration.has_rival else None
                await self.manager.reconcile(rival)

    async def _register(self) -> None:
        # After a reboot, kubelet fails every pod whose share is unhealthy in the first list.
        await self.manager.has_checked.wait()
        await self._registration.run()

    def status(self, old: SharingStatus | None) -> SharingStatus | None:
        """Keeps the stored holders until kubelet and the API server have answered."""
        manager = self.manager
        if not manager.npus:
            return None
        settings = manager.settings
        if settings is not None:
            count, level = settings.shares_per_npu, settings.level
        else:
            count, level = (old.shares_per_npu, old.level) if old else (2, "Counted")
        return SharingStatus(
            npus=tuple(sorted(manager.npus)),
            withdrawn=tuple(sorted(manager.npus.keys() & manager.waits.keys())),
            shares_per_npu=count,
            level=level,
            holders=manager.share_holders() if manager.holders.are_known else old.holders if old else (),
        )

    def condition(self) -> Condition | None:
        """Returns None on a node that shares nothing."""
        manager = self.manager
        npus_by_wait = defaultdict(list)
        for npu, wait in sorted(manager.waits.items()):
            npus_by_wait[wait].append(device_name(npu))
        problems = [(wait.reason, f"{listed(npus, 16)}: {wait.message}") for wait, npus in npus_by_wait.items()]
        # Waiting for pods ends by itself, so any other cause comes first.
        problems.sort(key=lambda problem: problem[0] is Reason.WAITING_FOR_PODS)
        if manager.bad_choice:
            problems.insert(0, (Reason.BAD_SETTING, manager.bad_choice))
        if problems:
            return meta.condition(npunode.SHARING_READY, False, problems[0][0], " ".join(text for _, text in problems))
        if not manager.npus:
            return None
        if failure := self._registration.failure:
            return failure.model_copy(update={"type": npunode.SHARING_READY})
        facts = self._inventory.facts
        board = products.board_of(facts.hardware) if facts else None
        names = listed(list(map(device_name, sorted(manager.npus))), 16)
        message = f"{len(manager.shares())} shares are on {names}."
        is_card = board is not None and board.family in products.CARDS
        return meta.condition(npunode.SHARING_READY, True, Reason.SERVING, message + ("" if is_card else _NOT_A_CARD))
