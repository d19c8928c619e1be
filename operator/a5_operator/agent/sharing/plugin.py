"""The gRPC methods that kubelet calls for huawei.com/npu.shared."""

from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass

import grpc

from a5_operator.agent import metrics
from a5_operator.agent.deviceplugin.plugin import OPTIONS, Context, device_message, edits_message
from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2 as pb
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.sharing import choice
from a5_operator.agent.sharing.manager import ShareManager
from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.fabric.ids import Share
from a5_operator.kube.notifier import Notifier


@dataclass
class SharePlugin:
    inventory: Inventory
    manager: ShareManager
    changed: Notifier
    on_allocate: Callable[[], None]

    async def GetDevicePluginOptions(self, request: pb.Empty, context: Context) -> pb.Options:
        return OPTIONS

    async def ListAndWatch(self, request: pb.Empty, context: Context) -> AsyncIterator[pb.DeviceList]:
        sent = None
        async for _ in self.changed.changes():
            devices = self.inventory.facts.hardware.devices if self.inventory.facts else ()
            numa_nodes = {device.physical_id: device.numa_node for device in devices}
            listing = pb.DeviceList(
                devices=(
                    device_message(str(share), usable, numa_nodes.get(share.npu))
                    for share, usable in self.manager.shares().items()
                )
            )
            if listing != sent:
                yield listing
                sent = listing

    async def GetPreferredAllocation(self, request: pb.PreferenceRequest, context: Context) -> pb.PreferenceResponse:
        response = pb.PreferenceResponse()
        for container in request.containers:
            available = await _shares(container.available, context)
            required = await _shares(container.must_include, context)
            response.containers.add(ids=map(str, choice.preferred(container.size, available, required)))
        return response

    async def Allocate(self, request: pb.AllocateRequest, context: Context) -> pb.AllocateResponse:
        response = pb.AllocateResponse()
        for container in request.containers:
            try:
                response.containers.append(edits_message(self.manager.allocate(await _one(container.ids, context))))
            except (UserError, OSError) as error:
                metrics.ALLOCATE_FAILURES.inc()
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"a5-operator: {error}")
            self.on_allocate()
        return response

    async def PreStartContainer(self, request: pb.DeviceIds, context: Context) -> pb.Empty:
        try:
            await self.manager.before_start(await _one(request.ids, context))
        except (UserError, OSError) as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"a5-operator: {error}")
        return pb.Empty()


async def _one(names: Iterable[str], context: Context) -> Share:
    shares = await _shares(names, context)
    if len(shares) != 1:
        raise UserError(
            f"a container may ask for only 1 of {keys.SHARED_RESOURCE}, because several shares could lie on different "
            f"NPUs; this one asks for {len(shares)}. For more, ask for a whole {keys.RESOURCE}"
        )
    return shares[0]


async def _shares(names: Iterable[str], context: Context) -> list[Share]:
    try:
        return list(map(Share.parse, names))
    except ValueError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"a5-operator: {error}")
