"""The gRPC methods that kubelet calls."""

import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from typing import Any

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
from a5_operator.fabric.ids import device_name, physical_ids
from a5_operator.kube.notifier import Notifier
from a5_operator.placement import within_node

Context = grpc.aio.ServicerContext[Any, Any]

OPTIONS = pb.Options(pre_start_required=True, get_preferred_allocation_available=True)


@dataclass
class DevicePlugin:
    config: Config
    host: Host
    inventory: Inventory
    store: Store
    hold: Hold
    changed: Notifier
    on_allocate: Callable[[], None]

    async def GetDevicePluginOptions(self, request: pb.Empty, context: Context) -> pb.Options:
        return OPTIONS

    async def ListAndWatch(self, request: pb.Empty, context: Context) -> AsyncIterator[pb.DeviceList]:
        sent = None
        async for _ in self.changed.changes():
            whole = (npu for npu in self._facts.hardware.devices if npu.physical_id not in self.inventory.shared)
            # Kubelet counts no unhealthy device as allocatable, and leaves alone the pods that have one.
            is_offered = self.inventory.interface is Interface.DEVICE_PLUGIN
            listing = pb.DeviceList(
                devices=(
                    device_message(device_name(npu.physical_id), npu.healthy and is_offered, npu.numa_node)
                    for npu in whole
                )
            )
            if listing != sent:
                yield listing
                sent = listing

    async def GetPreferredAllocation(self, request: pb.PreferenceRequest, context: Context) -> pb.PreferenceResponse:
        numa_nodes = {device.physical_id: device.numa_node for device in self._facts.hardware.devices}
        meshes = within_node.groups(self._facts.fabric, numa_nodes)
        response = pb.PreferenceResponse()
        for container in request.containers:
            available, required = (
                await _npus(container.available, context),
                await _npus(container.must_include, context),
            )
            chosen = within_node.choose(container.size, available, required, meshes)
            response.containers.add(ids=map(device_name, chosen))
        return response

    async def Allocate(self, request: pb.AllocateRequest, context: Context) -> pb.AllocateResponse:
        began = time.monotonic()
        response = pb.AllocateResponse()
        for container in request.containers:
            npus = await _npus(container.ids, context)
            try:
                if shared := self.inventory.shared.intersection(npus):
                    raise UserError(
                        f"{device_name(min(shared))} is shared now, and is not given out whole; delete the pod"
                    )
                edits = devices.allocate(npus, self.inventory, self.store, self.config, self.host)
                response.containers.append(edits_message(edits))
            except (UserError, OSError) as error:
                metrics.ALLOCATE_FAILURES.inc()
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"a5-operator: {error}")
            self.on_allocate()
        metrics.ALLOCATE.observe(time.monotonic() - began)
        return response

    async def PreStartContainer(self, request: pb.DeviceIds, context: Context) -> pb.Empty:
        npus = await _npus(request.ids, context)
        try:
            with metrics.holding():
                await self.hold.until_ready(npus)
        except Held as held:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"a5-operator holds this container: {held}")
        return pb.Empty()

    @property
    def _facts(self) -> Facts:
        assert self.inventory.facts is not None, "the plugin is served only once the NPUs are known"
        return self.inventory.facts


def device_message(name: str, healthy: bool, numa_node: int | None) -> pb.Device:
    numa = None if numa_node is None else pb.Topology(nodes=[pb.NumaNode(id=numa_node)])
    return pb.Device(id=name, health=Health.HEALTHY if healthy else Health.UNHEALTHY, topology=numa)


def edits_message(edits: ContainerEdits) -> pb.ContainerEdits:
    return pb.ContainerEdits(
        envs=edits.env,
        mounts=[
            pb.Mount(container_path=path, host_path=host, read_only=path not in edits.writable)
            for path, host in edits.mounts.items()
        ],
        devices=[pb.DeviceSpec(container_path=path, host_path=path, permissions="rw") for path in edits.device_nodes],
    )


async def _npus(names: Iterable[str], context: Context) -> Npus:
    try:
        return physical_ids(names)
    except ValueError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"a5-operator: {error}")
