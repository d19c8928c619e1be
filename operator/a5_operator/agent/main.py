"""Puts the agent together and runs its loops. If one of them fails, the process ends."""

import asyncio
import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from a5_operator.agent import endpoint, heap, sharing, validation
from a5_operator.agent.config import Config
from a5_operator.agent.deviceplugin.hold import Hold
from a5_operator.agent.deviceplugin.plugin import DevicePlugin
from a5_operator.agent.deviceplugin.registration import Registration
from a5_operator.agent.exporter import Exporter
from a5_operator.agent.hardware import simulated_index
from a5_operator.agent.hardware.health_file import HealthFile
from a5_operator.agent.hardware.health_monitor import HealthMonitor
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.heartbeat import Heartbeat
from a5_operator.agent.kubelet import sockets
from a5_operator.agent.kubelet.allocations import AllocationTracker
from a5_operator.agent.kubelet.sockets import RegistrationState
from a5_operator.agent.loops import repeat
from a5_operator.agent.pod_metrics import PodMetrics
from a5_operator.agent.prepare.delivery import TableDelivery
from a5_operator.agent.prepare.store import Store
from a5_operator.agent.publisher import Publisher, trimmed_node
from a5_operator.agent.supervision.activity import Activity
from a5_operator.agent.supervision.node import Supervision
from a5_operator.agent.supervision.reporter import Reporter
from a5_operator.api.meta import Json
from a5_operator.api.validation import ValidationTaint
from a5_operator.drivers import choice
from a5_operator.drivers.host import Host
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.simulation import SimulatedCluster, SimulatedNode
from a5_operator.kube import informer, kinds
from a5_operator.kube.client import Client, Query, named
from a5_operator.kube.informer import Informer
from a5_operator.kube.notifier import Notifier
from a5_operator.workloads import pods

if TYPE_CHECKING:
    from a5_operator.agent.dra.driver import DraDriver
    from a5_operator.agent.holders import Holders
    from a5_operator.agent.sharing.service import Sharing

_GARBAGE_COLLECTION_SECONDS = 60.0
_FIRST_LIST_SECONDS = 5.0


@dataclass(frozen=True)
class Mounts:
    """Where the host's directories are in the agent's container."""

    host: Path
    device_plugins: Path
    pod_resources: Path
    state: Path
    plugins_registry: Path | None = None
    cdi: Path | None = None


class Agent:
    def __init__(self, node: str, config: Config, mounts: Mounts, client: Client, heartbeat_seconds: int = 0) -> None:
        self._name = node
        self._config = config
        self._client = client
        self._changed = Notifier()
        self._pods_changed = Notifier()
        self._directives_due = Notifier()
        self._report_due = Notifier()
        self._store = Store(mounts.state)
        self._pod_metrics = PodMetrics(
            lambda: self._sharing.shares_per_npu() if self._sharing else None, self._store.npus_claimed_by
        )

        self._nodes = Informer(named(kinds.NODE, node), trimmed_node, self._on_node)
        self._npu_nodes = Informer(named(kinds.NPU_NODE, node), informer.raw, self._changed.notify)
        self._pods = Informer(Query(kinds.POD, fields=f"spec.nodeName={node}", cached=True), pods.parse, self._on_pod)

        self._host = host = Host(mounts.host.absolute())
        generate = functools.partial(self._generate, config.simulate) if config.simulate else None
        self._driver = choice.open_driver(config.driver, host, node, generate)
        self._inventory = Inventory(node, config, host, self._changed)
        health_file = HealthFile(mounts.state, config.state_directory)
        self._monitor = HealthMonitor(config, health_file, self._driver, self._inventory)
        self._tracker = AllocationTracker(
            node, mounts.pod_resources / sockets.KUBELET, self._store, client, self._changed
        )
        self._tracker.on_sync = self._on_sync
        shares = sharing.is_needed(config, mounts.state)
        self._holders = holders = self._load_holders(mounts) if config.dra or shares or self._store.claims else None
        self._sharing = self._load_sharing(mounts, holders) if holders and shares else None
        delivery = TableDelivery(self._store, client, self._pods, self._pods_changed)
        hold = Hold(node, config.hold_seconds, self._inventory, self._store, self._tracker, client, delivery)
        servicer = DevicePlugin(
            config, host, self._inventory, self._store, hold, self._changed, self._tracker.sync_soon
        )
        self._registration = Registration(mounts.device_plugins, servicer, self._changed)
        self._dra = dra = self._load_dra(mounts, holders, delivery) if holders and config.dra else None
        self._serving: RegistrationState = dra.switch if dra else self._registration
        self._publisher = Publisher(
            node,
            config,
            client,
            self._nodes,
            self._npu_nodes,
            self._inventory,
            self._tracker,
            self._serving,
            heartbeat_seconds,
            lambda: dra.switch.reported if dra else None,
            sharing=self._sharing,
        )
        self._heartbeat = Heartbeat(
            node, heartbeat_seconds, client, self._nodes, self._npu_nodes, self._publisher.has_published
        )
        self._supervision = Supervision(
            node,
            lambda: self._tracker.allocations,
            delivery,
            Activity(self._driver, self._inventory),
            Reporter(node, client, self._nodes, self._report_due),
            self._directives_due,
            self._report_due,
        )

    async def run(self, address: str) -> None:
        heap.keep_small()
        if self._dra is None:
            self._store.forget_interface()
        try:
            async with asyncio.TaskGroup() as tasks:
                if port := self._config.metrics_port:
                    exporter = Exporter(
                        self._driver,
                        self._inventory,
                        self._tracker,
                        self._serving,
                        self._pod_metrics,
                        self._sharing.metrics if self._sharing else None,
                    )
                    tasks.create_task(endpoint.run(address, port, exporter, self._unready))
                for watched in (self._nodes, self._npu_nodes, self._pods, self._supervision.reporter.informer):
                    tasks.create_task(watched.run(self._client))
                if self._heartbeat.seconds:
                    tasks.create_task(self._heartbeat.run())
                # The first inventory should use the Node's annotations, but the plugin must also start while the API
                # server is down.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._nodes.has_synced.wait(), _FIRST_LIST_SECONDS)
                tasks.create_task(self._monitor.run(self._tracker.sync))
                tasks.create_task(self._registration.run())
                if self._dra:
                    tasks.create_task(self._dra.run())
                elif self._holders and self._store.claims:
                    tasks.create_task(repeat(self._holders.drop_orphaned_claims, Notifier(), self._config.poll_seconds))
                tasks.create_task(repeat(self._tracker.sync, self._tracker.sync_due, self._config.poll_seconds))
                tasks.create_task(repeat(self._publish, self._changed))
                untaint = functools.partial(
                    validation.remove_expired_taint, self._client, self._nodes, self._inventory, self._in_slices
                )
                tasks.create_task(repeat(untaint, self._changed, self._config.poll_seconds))
                tasks.create_task(repeat(self._supervision.direct, self._directives_due))
                tasks.create_task(repeat(self._supervision.report, self._report_due))
                tasks.create_task(
                    repeat(
                        lambda: asyncio.to_thread(self._store.collect_garbage), Notifier(), _GARBAGE_COLLECTION_SECONDS
                    )
                )
                if self._sharing:
                    tasks.create_task(self._sharing.run(self._config.poll_seconds))
                if self._config.network_probes:
                    from a5_operator.agent import prober  # Off by default, and slow to load.

                    tasks.create_task(prober.run(self._name, self._host, self._client, self._inventory, self._nodes))
        finally:
            self._supervision.close()
            await self._driver.close()

    def _load_holders(self, mounts: Mounts) -> "Holders":
        from a5_operator.agent.holders import Holders

        return Holders(
            self._name,
            mounts.state,
            self._client,
            self._pods,
            self._tracker,
            self._store,
            self._changed,
            self._host,
            self._config.dra,
        )

    def _load_dra(self, mounts: Mounts, holders: "Holders", delivery: TableDelivery) -> "DraDriver":
        from a5_operator.agent.dra.driver import DraDriver  # Off by default.

        assert mounts.plugins_registry and mounts.cdi
        return DraDriver(
            self._config,
            self._host,
            mounts.plugins_registry,
            mounts.cdi,
            self._nodes,
            self._inventory,
            holders,
            delivery,
            self._registration,
            self._changed,
        )

    def _in_slices(self) -> int:
        return self._dra.slice_publisher.offered if self._dra else 0

    def _load_sharing(self, mounts: Mounts, holders: "Holders") -> "Sharing":
        from a5_operator.agent.sharing.manager import ClusterView, ShareManager
        from a5_operator.agent.sharing.service import Sharing

        cluster = ClusterView(
            node=lambda: self._nodes.get(informer.Key(None, self._name)),
            may_be_in_slice=lambda npu: self._dra is not None and self._dra.slice_publisher.may_offer(npu),
        )
        manager = ShareManager(
            self._config, self._host, mounts.state, self._driver, self._inventory, holders, cluster, self._changed
        )
        return Sharing(manager, mounts.device_plugins)

    async def _generate(self, cluster: SimulatedCluster) -> SimulatedNode:
        return cluster.node(await simulated_index.claim(self._client, self._name))

    def _unready(self) -> str | None:
        return endpoint.unready(self._inventory.facts is not None, self._inventory.failure, self._serving.failure)

    async def _publish(self) -> None:
        await self._npu_nodes.has_synced.wait()
        await self._publisher.publish()

    def _on_sync(self, allocated: frozenset[PhysicalId]) -> None:
        self._pod_metrics.on_claims(self._pods.values())
        if self._holders:
            self._holders.update()
        self._monitor.set_allocated(allocated)
        self._directives_due.notify()

    def _on_node(self, old: Json | None, new: Json | None) -> None:
        self._changed.notify()
        if new is not None:
            taint = ValidationTaint.of(new)
            self._monitor.set_annotations(new["metadata"].get("annotations") or {}, taint.until if taint else 0)

    def _on_pod(self, old: pods.Pod | None, new: pods.Pod | None) -> None:
        self._pod_metrics.on_pod(old, new)
        self._tracker.on_pod(old, new)
        if self._holders:
            self._holders.update()
        self._pods_changed.notify()
        self._directives_due.notify()
