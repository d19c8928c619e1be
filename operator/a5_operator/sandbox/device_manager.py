"""Kubelet's side of the device plugin and pod resources protocols, over real gRPC sockets."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2 as pb
from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2_grpc as rpc
from a5_operator.agent.kubelet import sockets
from a5_operator.agent.kubelet.protocol import podresources_pb2 as resources_pb
from a5_operator.agent.kubelet.protocol import podresources_pb2_grpc as resources_rpc
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.workloads import needs

_HOLD_SECONDS = 30


class DeviceError(Exception):
    pass


@dataclass
class Grant:
    """The devices and container edits that one container got from Allocate."""

    devices: dict[str, list[str]]
    """The device ids, by resource name."""
    edits: pb.ContainerEdits
    listed: bool
    """False for an ordinary init container, which PodResources leaves out."""

    @property
    def ids(self) -> list[str]:
        return [device for ids in self.devices.values() for device in ids]


@dataclass
class _PodDevices:
    namespace: str
    name: str
    grants: dict[str, Grant] = field(default_factory=dict)


class Endpoint:
    """The connection to the device plugin of one resource, and the devices that it last listed."""

    def __init__(self, resource: str, on_devices: Callable[[], Awaitable[None]]) -> None:
        self.resource = resource
        self.health: dict[str, str] = {}
        self.registrations = 0
        self.options = pb.Options()
        self._on_devices = on_devices
        self._plugin: Any = None
        self._watcher: asyncio.Task[None] | None = None

    @property
    def healthy(self) -> set[str]:
        return {name for name, health in self.health.items() if health == "Healthy"}

    async def connect(self, socket: Path) -> None:
        await self.disconnect()
        self._watcher = asyncio.create_task(self._watch(socket))

    async def disconnect(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        self._plugin = self._watcher = None

    async def call(self, method: str, request: object, seconds: float | None = None) -> Any:
        if self._plugin is None:
            raise DeviceError(f"the device plugin for {self.resource} is not connected")
        try:
            return await getattr(self._plugin, method)(request, timeout=seconds)
        except grpc.aio.AioRpcError as error:
            raise DeviceError(error.details()) from None
        except grpc.aio.UsageError:
            raise DeviceError("the connection to the device plugin has closed") from None
        except asyncio.CancelledError:
            # gRPC also cancels the calls of a channel that closes, and their pods must outlive that.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise DeviceError("the connection to the device plugin has closed") from None

    async def _watch(self, socket: Path) -> None:
        async with sockets.channel(socket) as channel:
            plugin = rpc.DevicePluginStub(channel)
            with contextlib.suppress(grpc.aio.AioRpcError):
                self.options = await plugin.GetDevicePluginOptions(pb.Empty())
                self._plugin = plugin
                self.registrations += 1
                async for listing in plugin.ListAndWatch(pb.Empty()):
                    self.health = {device.id: device.health for device in listing.devices}
                    await self._on_devices()
        self._plugin = None
        self.health = dict.fromkeys(self.health, "Unhealthy")
        await self._on_devices()


class DeviceManager:
    """Serves whole NPUs and shares. `health`, `healthy` and `registrations` are those of whole NPUs."""

    def __init__(self, root: Path, on_devices: Callable[[], Awaitable[None]]) -> None:
        self.endpoints = {name: Endpoint(name, on_devices) for name in (keys.RESOURCE, keys.SHARED_RESOURCE)}
        self._plugins = root / "device-plugins"
        self._sockets = (self._plugins / sockets.KUBELET, root / "pod-resources" / sockets.KUBELET)
        self._pods: dict[str, _PodDevices] = {}
        self._server: grpc.aio.Server | None = None
        self._random = random.Random(0)
        self._is_stopped = False

    @property
    def health(self) -> dict[str, str]:
        return self.endpoints[keys.RESOURCE].health

    @property
    def healthy(self) -> set[str]:
        return self.endpoints[keys.RESOURCE].healthy

    @property
    def registrations(self) -> int:
        return self.endpoints[keys.RESOURCE].registrations

    def node_status(self) -> Json:
        """Returns the Node's capacity and allocatable. A resource is in them once its plugin has registered."""
        known = [endpoint for endpoint in self.endpoints.values() if endpoint.registrations]
        return {
            "capacity": {endpoint.resource: str(len(endpoint.health)) for endpoint in known},
            "allocatable": {endpoint.resource: str(len(endpoint.healthy)) for endpoint in known},
        }

    async def start(self) -> None:
        self._is_stopped = False
        for socket in self._sockets:
            socket.parent.mkdir(parents=True, exist_ok=True)
        for socket in self._plugins.iterdir():
            socket.unlink(missing_ok=True)
        self._server = grpc.aio.server()
        rpc.add_RegistrationServicer_to_server(self, self._server)
        resources_rpc.add_PodResourcesListerServicer_to_server(self, self._server)
        for socket in self._sockets:
            self._server.add_insecure_port(f"unix:{socket}")
        await self._server.start()

    async def stop(self) -> None:
        """Allocations survive, as they do in kubelet's checkpoint."""
        self._is_stopped = True
        for endpoint in self.endpoints.values():
            await endpoint.disconnect()
            endpoint.options = pb.Options()
        if self._server is not None:
            await self._server.stop(grace=None)

    async def Register(self, request: pb.RegisterRequest, context: grpc.aio.ServicerContext[Any, Any]) -> pb.Empty:
        if request.version != "v1beta1" or request.resource_name not in self.endpoints:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "unsupported version or resource")
        await self.endpoints[request.resource_name].connect(self._plugins / request.endpoint)
        return pb.Empty()

    async def List(self, request: resources_pb.ListRequest, context: object) -> resources_pb.ListResponse:
        response = resources_pb.ListResponse()
        for admitted in self._pods.values():
            pod = response.pods.add(namespace=admitted.namespace, name=admitted.name)
            for name, grant in admitted.grants.items():
                if grant.listed:
                    container = pod.containers.add(name=name)
                    for resource, ids in grant.devices.items():
                        for device in ids:
                            container.devices.add(resource_name=resource, device_ids=[device])
        return response

    async def admit(self, pod: Json) -> dict[str, Grant]:
        """Allocates the pod's devices, and returns them by container name.

        Raises DeviceError, which fails the pod for good.
        """
        metadata = pod["metadata"]
        admitted = self._pods[metadata["uid"]] = _PodDevices(metadata["namespace"], metadata["name"])
        lasting = [container["name"] for container in needs.lasting_containers(pod["spec"])]
        # With the feature gate DRAExtendedResource, the scheduler may have made a claim for a resource.
        mappings = pod.get("status", {}).get("extendedResourceClaimStatus", {}).get("requestMappings", ())
        mapped = {(each["containerName"], each["resourceName"]) for each in mappings}
        for resource, endpoint in self.endpoints.items():
            reusable: list[str] = []
            for container in needs.containers(pod["spec"]):
                if not (count := needs.requests_of(container)[resource]) or (container["name"], resource) in mapped:
                    continue
                ids = await self._pick(endpoint, count, reusable)
                response = await endpoint.call("Allocate", pb.AllocateRequest(containers=[pb.DeviceIds(ids=ids)]))
                listed = container["name"] in lasting
                grant = admitted.grants.setdefault(container["name"], Grant({}, pb.ContainerEdits(), listed))
                grant.devices[resource] = ids
                grant.edits.MergeFrom(response.containers[0])
                reusable = [device for device in reusable if device not in ids] + ([] if listed else ids)
        return admitted.grants

    def release(self, uid: str) -> None:
        self._pods.pop(uid, None)

    async def pre_start(self, grant: Grant) -> bool:
        """Calls PreStartContainer on each plugin that requires it, and returns whether any was called."""
        if self._is_stopped:
            # The pods' workers run on here, while a real kubelet that is down starts nothing.
            raise DeviceError("kubelet is restarting")
        # A real kubelet also skips the call between its own restart and the plugin's registration.
        required = [resource for resource in grant.devices if self.endpoints[resource].options.pre_start_required]
        for resource in required:
            request = pb.DeviceIds(ids=grant.devices[resource])
            await self.endpoints[resource].call("PreStartContainer", request, _HOLD_SECONDS)
        return bool(required)

    async def _pick(self, endpoint: Endpoint, count: int, reusable: list[str]) -> list[str]:
        grants = (grant for pod in self._pods.values() for grant in pod.grants.values())
        taken = {device for grant in grants for device in grant.devices.get(endpoint.resource, ())}
        ids, free = reusable[:count], sorted(endpoint.healthy - taken)
        if len(ids) + len(free) < count:
            raise DeviceError(f"requested {count} of {endpoint.resource}, and {len(free)} healthy ones are free")
        self._random.shuffle(free)
        if len(ids) < count and endpoint.options.get_preferred_allocation_available:
            preference = pb.Preference(available=ids + free, must_include=ids, size=count)
            answer = await endpoint.call("GetPreferredAllocation", pb.PreferenceRequest(containers=[preference]))
            free.sort(key=lambda device: device not in answer.containers[0].ids)
        return self._random.sample((ids + free)[:count], count)
