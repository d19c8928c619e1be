"""Tracks which pod has which NPUs. Kubelet's record decides, and the API server only adds the pod's UID and label."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import grpc

from a5_operator.agent.kubelet import sockets
from a5_operator.agent.kubelet.protocol import podresources_pb2 as pb
from a5_operator.agent.kubelet.protocol import podresources_pb2_grpc as rpc
from a5_operator.agent.prepare.store import Npus, PodRef, Store
from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.fabric.ids import PhysicalId, Share, physical_ids
from a5_operator.kube import kinds
from a5_operator.kube.client import Client
from a5_operator.kube.informer import Key
from a5_operator.kube.notifier import Notifier
from a5_operator.workloads import pods

_LIST_SECONDS = 5
_SYNC_DELAYS = (0.05, 0.3, 1.5)


class Container(NamedTuple):
    namespace: str
    pod: str
    name: str


class AllocationTracker:
    def __init__(self, node: str, socket: Path, store: Store, client: Client, changed: Notifier) -> None:
        self.allocations: dict[PodRef, Npus] | None = None
        """The NPUs of each pod. This is None until kubelet has answered once."""
        self.unclaimed: set[Npus] = set()
        """Kubelet lists these NPUs for a pod that the API server does not have on this node."""
        self.containers: dict[PhysicalId, Container] = {}
        """The container that has each NPU, as kubelet last listed it."""
        self.through_plugin: dict[PhysicalId, Container] = {}
        """Those of `containers` that have their NPU from the device plugin, and not from a claim."""
        self.listed_claims: dict[Key, Container] = {}
        """A container that uses each claim for NPUs, as kubelet last listed it."""
        self.shares: dict[Share, Container] = {}
        """The container that has each share, as kubelet last listed it."""
        self.on_sync: Callable[[frozenset[PhysicalId]], None] = lambda _: None
        """Each sync calls this with the NPUs that kubelet has given out, whole or in part."""
        self.sync_due = Notifier()
        self._timers: list[asyncio.TimerHandle] = []
        self._node = node
        self._socket = socket
        self._store = store
        self._client = client
        self._changed = changed
        self._lock = asyncio.Lock()

    def sync_soon(self) -> None:
        """Kubelet records an allocation shortly after Allocate returns, and drops one shortly after its pod ends."""
        for timer in self._timers:
            timer.cancel()
        self._timers = [asyncio.get_running_loop().call_later(delay, self.sync_due.notify) for delay in _SYNC_DELAYS]

    def on_pod(self, old: pods.Pod | None, new: pods.Pod | None) -> None:
        if old is not None and (old.npus or old.shares) and (new is None or new.finished):
            self.sync_soon()

    async def sync(self) -> dict[PodRef, Npus]:
        """Asks kubelet for its allocations.

        Raises UserError if kubelet does not answer, or if a pod is new and the API server does not answer.
        """
        async with self._lock:
            through_plugin = self.through_plugin
            while (allocations := await self._read()) is None:
                pass
            if allocations != self.allocations or through_plugin != self.through_plugin:
                self.allocations = allocations
                self._changed.notify()
            whole = frozenset(npu for npus in (*allocations.values(), *self.unclaimed) for npu in npus)
            self.on_sync(whole.union(share.npu for share in self.shares))
            return allocations

    async def _read(self) -> dict[PodRef, Npus] | None:
        """Returns None if an Allocate call came meanwhile, because the list may then name the NPUs' previous pod."""
        allocations_made = self._store.allocations_made
        allocations: dict[PodRef, Npus] = {}
        unclaimed = set()
        listed = await self._list()
        self.through_plugin = {npu: container for container, npus in listed for npu in npus}
        self.containers = self._claimed() | self.through_plugin
        for (namespace, name, _), npus in listed:
            owner = self._store.owner(npus)
            is_new = owner is None or (owner.namespace, owner.name) != (namespace, name)
            if is_new:
                owner = await self._identify(namespace, name)
            if allocations_made != self._store.allocations_made:
                return None
            if owner is None:
                unclaimed.add(npus)
                continue
            if is_new:
                self._store.set_owner(npus, owner)
            allocations[owner] = tuple(sorted({*allocations.get(owner, ()), *npus}))
        self.unclaimed = unclaimed
        # The agent's own record has the claims, because kubelet lists one only after it is prepared.
        for claim in self._store.claims.values():
            allocations[claim.pod] = tuple(sorted({*allocations.get(claim.pod, ()), *claim.npus}))
        return allocations

    def _claimed(self) -> dict[PhysicalId, Container]:
        return {
            npu: self.listed_claims.get(claim.key) or Container(claim.pod.namespace, claim.pod.name, "")
            for npu, claim in self._store.claims_by_npu().items()
        }

    async def _identify(self, namespace: str, name: str) -> PodRef | None:
        # Read from the API server, because a cache could still have the previous pod of this name.
        body = await self._client.get(kinds.POD, name, namespace)
        pod = None if body is None else pods.parse(body)
        if pod is None or pod.node != self._node:
            return None
        return PodRef(namespace=namespace, name=name, uid=pod.uid, managed=pod.managed)

    async def _list(self) -> list[tuple[Container, Npus]]:
        """Returns one entry for each container that has NPUs."""
        try:
            async with sockets.channel(self._socket) as channel:
                answer = await rpc.PodResourcesListerStub(channel).List(pb.ListRequest(), timeout=_LIST_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise UserError(f"kubelet does not list its pods' devices: {error.details()}") from None
        self.listed_claims = {
            Key(claim.claim_namespace, claim.claim_name): Container(pod.namespace, pod.name, container.name)
            for pod in answer.pods
            for container in pod.containers
            for claim in container.dynamic_resources
            if any(device.driver_name == keys.DRA_DRIVER for device in claim.claim_resources)
        }
        if (shares := _shares(answer)) != self.shares:
            self.shares = shares
            self._changed.notify()
        entries = []
        for pod in answer.pods:
            for container in pod.containers:
                ours = (devices for devices in container.devices if devices.resource_name == keys.RESOURCE)
                # MindCluster's shared NPUs have device names of another form, and the agent does not report them.
                with contextlib.suppress(ValueError):
                    if npus := physical_ids(name for devices in ours for name in devices.device_ids):
                        entries.append((Container(pod.namespace, pod.name, container.name), npus))
        return entries


def _shares(answer: pb.ListResponse) -> dict[Share, Container]:
    shares = {}
    for pod in answer.pods:
        for container in pod.containers:
            ours = (devices for devices in container.devices if devices.resource_name == keys.SHARED_RESOURCE)
            for name in (name for devices in ours for name in devices.device_ids):
                with contextlib.suppress(ValueError):
                    shares[Share.parse(name)] = Container(pod.namespace, pod.name, container.name)
    return shares
