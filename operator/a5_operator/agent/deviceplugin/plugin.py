"""The gRPC methods that kubelet calls."""

import abc
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import grpc

from a5_operator.agent import metrics
from a5_operator.agent.config import Config
from a5_operator.agent.deviceplugin.hold import Hold
from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2 as pb
from a5_operator.agent.hardware.inventory import Facts, Inventory
from a5_operator.agent.prepare import devices
from a5_operator.agent.prepare.delivery import Held
from a5_operator.agent.prepare.edits import ContainerEdits
from a5_operator.agent.prepare.store import Npus, Store
from a5_operator.api.npunode import Health, Interface
from a5_operator.drivers.host import Host
from a5_operator.errors import UserError
from a5_operator.fabric.ids import PhysicalId, device_name, physical_ids
from a5_operator.kube.notifier import Notifier
from a5_operator.placement import within_node

Id = TypeVar("Id")
Context = grpc.aio.ServicerContext[Any, Any]

OPTIONS = pb.Options(pre_start_required=True, get_preferred_allocation_available=True)


class Device(NamedTuple):
    name: str
    npu: PhysicalId
    healthy: bool


class Servicer(abc.ABC, Generic[Id]):
    """What the plugin of whole NPUs and that of shares have in common. `Id` names one of their devices."""

    inventory: Inventory
    changed: Notifier
    on_allocate: Callable[[], None]

    @abc.abstractmethod
    def parse(self, names: Iterable[str]) -> tuple[Id, ...]:
        """Raises ValueError."""

    @abc.abstractmethod
    def devices(self) -> Iterable[Device]: ...

    @abc.abstractmethod
    def preferred(self, count: int, available: tuple[Id, ...], required: tuple[Id, ...]) -> Iterable[str]: ...

    @abc.abstractmethod
    def allocate(self, ids: tuple[Id, ...]) -> ContainerEdits:
        """Raises UserError or OSError."""

    @abc.abstractmethod
    async def before_start(self, ids: tuple[Id, ...]) -> None:
        """Raises Held, UserError or OSError."""

    async def GetDevicePluginOptions(self, request: pb.Empty, context: Context) -> pb.Options:
        return OPTIONS

    async def ListAndWatch(self, request: pb.Empty, context: Context) -> AsyncIterator[pb.DeviceList]:
        sent = None
        async for _ in self.changed.changes():
            numa_nodes = self._numa_nodes
            listing = pb.DeviceList(
                devices=(_device_message(each, numa_nodes.get(each.npu)) for each in self.devices())
            )
            if listing != sent:
                yield listing
                sent = listing

    async def GetPreferredAllocation(self, request: pb.PreferenceRequest, context: Context) -> pb.PreferenceResponse:
        response = pb.PreferenceResponse()
        for container in request.containers:
            available = await self._ids(container.available, context)
            required = await self._ids(container.must_include, context)
            response.containers.add(ids=self.preferred(container.size, available, required))
        return response

    async def Allocate(self, request: pb.AllocateRequest, context: Context) -> pb.AllocateResponse:
        began = time.monotonic()
        response = pb.AllocateResponse()
        for container in request.containers:
            ids = await self._ids(container.ids, context)
            try:
                response.containers.append(_edits_message(self.allocate(ids)))
            except (UserError, OSError) as error:
                metrics.ALLOCATE_FAILURES.inc()
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"a5-operator: {error}")
            self.on_allocate()
        metrics.ALLOCATE.observe(time.monotonic() - began)
        return response

    async def PreStartContainer(self, request: pb.DeviceIds, context: Context) -> pb.Empty:
        ids = await self._ids(request.ids, context)
        try:
            await self.before_start(ids)
        except Held as held:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"a5-operator holds this container: {held}")
        except (UserError, OSError) as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"a5-operator: {error}")
        return pb.Empty()

    async def _ids(self, names: Iterable[str], context: Context) -> tuple[Id, ...]:
        try:
            return self.parse(names)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"a5-operator: {error}")

    @property
    def _facts(self) -> Facts:
        assert self.inventory.facts is not None, "the plugin is served only once the NPUs are known"
        return self.inventory.facts

    @property
    def _numa_nodes(self) -> dict[PhysicalId, int | None]:
        return {device.physical_id: device.numa_node for device in self._facts.hardware.devices}


@dataclass
class DevicePlugin(Servicer[PhysicalId]):
    config: Config
    host: Host
    inventory: Inventory
    store: Store
    hold: Hold
    changed: Notifier
    on_allocate: Callable[[], None]

    def parse(self, names: Iterable[str]) -> Npus:
        return physical_ids(names)

    def devices(self) -> Iterable[Device]:
        # Kubelet counts no unhealthy device as allocatable, and leaves alone the pods that have one.
        is_offered = self.inventory.interface is Interface.DEVICE_PLUGIN
        # Claims remain on such a node only if DRA was turned off under them.
        claimed = self.store.claims_by_npu()
        health = {npu.physical_id: npu.healthy for npu in self._facts.hardware.devices}
        return (
            Device(device_name(npu), npu, healthy and is_offered and npu not in claimed)
            for npu, healthy in health.items()
            if npu not in self.inventory.shared
        )

    def preferred(self, count: int, available: Npus, required: Npus) -> Iterable[str]:
        meshes = within_node.groups(self._facts.fabric, self._numa_nodes)
        return map(device_name, within_node.choose(count, available, required, meshes))

    def allocate(self, ids: Npus) -> ContainerEdits:
        if shared := self.inventory.shared.intersection(ids):
            raise UserError(f"{device_name(min(shared))} is shared now, and is not given out whole; delete the pod")
        return devices.allocate(ids, self.inventory, self.store, self.config, self.host)

    async def before_start(self, ids: Npus) -> None:
        with metrics.holding():
            await self.hold.until_ready(ids)


def _device_message(device: Device, numa_node: int | None) -> pb.Device:
    numa = None if numa_node is None else pb.Topology(nodes=[pb.NumaNode(id=numa_node)])
    return pb.Device(id=device.name, health=Health.HEALTHY if device.healthy else Health.UNHEALTHY, topology=numa)


def _edits_message(edits: ContainerEdits) -> pb.ContainerEdits:
    return pb.ContainerEdits(
        envs=edits.env,
        mounts=[
            pb.Mount(container_path=path, host_path=host, read_only=path not in edits.writable)
            for path, host in edits.mounts.items()
        ],
        devices=[pb.DeviceSpec(container_path=path, host_path=path, permissions="rw") for path in edits.device_nodes],
    )
