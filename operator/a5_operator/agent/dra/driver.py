"""Puts the agent's DRA driver together. The agent loads it only if DRA is enabled."""

import asyncio
from pathlib import Path

from a5_operator.agent.config import Config
from a5_operator.agent.deviceplugin.registration import Registration
from a5_operator.agent.dra.cdi import CdiDirectory
from a5_operator.agent.dra.follower import ClaimFiles
from a5_operator.agent.dra.plugin import DraPlugin
from a5_operator.agent.dra.preparer import Preparer
from a5_operator.agent.dra.registration import DraRegistration
from a5_operator.agent.dra.slices import SlicePublisher
from a5_operator.agent.dra.switch import Switch
from a5_operator.agent.dra.tables import TableWatches
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.holders import Holders
from a5_operator.agent.loops import repeat
from a5_operator.agent.prepare.delivery import TableDelivery
from a5_operator.api.meta import Json
from a5_operator.drivers.host import Host
from a5_operator.kube.informer import Informer
from a5_operator.kube.notifier import Notifier


class DraDriver:
    def __init__(
        self,
        config: Config,
        host: Host,
        plugins_registry: Path,
        cdi_directory: Path,
        nodes: Informer[Json],
        inventory: Inventory,
        holders: Holders,
        delivery: TableDelivery,
        plugin_registration: Registration,
        changed: Notifier,
    ) -> None:
        assert config.dra is not None
        client, store = delivery.client, delivery.store
        self._client, self._changed, self._poll_seconds = client, changed, config.poll_seconds
        files = ClaimFiles(config, host, inventory, delivery, CdiDirectory(cdi_directory))
        tables = TableWatches(inventory.node, client, delivery.changed)
        self.preparer = Preparer(config, host, inventory, store, holders, client, delivery, files, tables)
        # It is registered on device plugin nodes too, because a pod cannot end until its claim is unprepared.
        self.registration = DraRegistration(plugins_registry, DraPlugin(inventory, self.preparer, changed), changed)
        self.slice_publisher = SlicePublisher(inventory.node, client, changed.notify)
        self.switch = Switch(
            config.dra,
            client,
            nodes,
            inventory,
            store,
            holders,
            plugin_registration,
            self.registration,
            self.slice_publisher,
            changed,
        )

    async def run(self) -> None:
        self.preparer.resume()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.registration.run())
                tasks.create_task(self.slice_publisher.informer.run(self._client))
                for step in (self.switch.decide, self.switch.publish_slice, self.switch.remove_stale_resource):
                    tasks.create_task(repeat(step, self._changed))
                tasks.create_task(repeat(self.switch.finish, self._changed, self._poll_seconds))
                tasks.create_task(repeat(self.preparer.drop_orphans, Notifier(), self._poll_seconds))
        finally:
            self.preparer.close()
