"""Puts the agent's DRA driver together. The agent loads it only if DRA is enabled."""

from collections.abc import Awaitable, Callable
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
from a5_operator.agent.prepare.delivery import TableDelivery
from a5_operator.api.meta import Json
from a5_operator.drivers.host import Host
from a5_operator.kube.informer import Informer
from a5_operator.kube.notifier import Notifier

Step = tuple[Callable[[], Awaitable[object]], Notifier, float | None]
"""A function, the notifier after which it runs, and the longest time between two runs."""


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
        sync_due: Notifier,
    ) -> None:
        assert config.dra is not None
        client, store, tracker = delivery.client, delivery.store, holders.tracker
        files = ClaimFiles(config, host, inventory, delivery, CdiDirectory(cdi_directory))
        tables = TableWatches(inventory.node, client, delivery.changed)
        self.preparer = Preparer(config, host, inventory, store, tracker, client, delivery, files, tables, sync_due)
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
        self.steps: list[Step] = [
            (self.switch.decide, changed, None),
            (self.switch.publish_slice, changed, None),
            (self.switch.remove_stale_resource, changed, None),
            (self.switch.finish, changed, config.poll_seconds),
            (self.preparer.drop_orphans, Notifier(), config.poll_seconds),
        ]

    async def run(self) -> None:
        """Serves kubelet until cancelled. The caller runs the slice's informer, and repeats each of `steps`."""
        self.preparer.resume()
        try:
            await self.registration.run()
        finally:
            self.preparer.close()
