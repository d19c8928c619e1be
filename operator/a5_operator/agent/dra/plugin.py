"""The gRPC methods of DRA that kubelet calls."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from a5_operator.agent import metrics
from a5_operator.agent.dra import cdi
from a5_operator.agent.dra.preparer import Preparer
from a5_operator.agent.dra.protocol import dra_pb2 as pb
from a5_operator.agent.dra.protocol import health_pb2
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.prepare.delivery import Held
from a5_operator.fabric.ids import device_name
from a5_operator.kube.informer import Key
from a5_operator.kube.notifier import Notifier

# Kubelet shows a device's health as Unknown once the last report is 30 s old.
_REPEAT_HEALTH_SECONDS = 10


@dataclass
class DraPlugin:
    inventory: Inventory
    preparer: Preparer
    changed: Notifier

    async def NodePrepareResources(self, request: pb.ClaimsRequest, context: object) -> pb.PrepareResponse:
        results = await asyncio.gather(*map(self._prepare, request.claims))
        return pb.PrepareResponse(claims={claim.uid: each for claim, each in zip(request.claims, results, strict=True)})

    async def NodeUnprepareResources(self, request: pb.ClaimsRequest, context: object) -> pb.UnprepareResponse:
        return pb.UnprepareResponse(claims={claim.uid: self._unprepare(claim) for claim in request.claims})

    async def NodeWatchResources(self, request: object, context: object) -> AsyncIterator[health_pb2.HealthList]:
        sent, sent_at = None, 0.0
        async for _ in self.changed.changes(_REPEAT_HEALTH_SECONDS):
            listing = self._health()
            if listing != sent or time.monotonic() - sent_at >= _REPEAT_HEALTH_SECONDS:
                sent, sent_at = listing, time.monotonic()
                stamped = health_pb2.HealthList(devices=listing)
                for device in stamped.devices:
                    device.last_updated_time = int(time.time())
                yield stamped

    async def _prepare(self, named: pb.Claim) -> pb.PrepareResult:
        try:
            with metrics.holding():
                claim = await self.preparer.prepare(Key(named.namespace, named.name), named.uid)
        except Held as held:
            return pb.PrepareResult(error=f"a5-operator holds this pod: {held}")
        devices = (
            pb.Device(
                request_names=[device.request],
                pool_name=self.inventory.node,
                device_name=device_name(device.npu),
                cdi_device_ids=[cdi.device_id(claim.uid, device.npu)],
            )
            for device in claim.devices
        )
        return pb.PrepareResult(devices=devices)

    def _unprepare(self, claim: pb.Claim) -> pb.UnprepareResult:
        try:
            self.preparer.unprepare(claim.uid)
        except OSError as error:
            return pb.UnprepareResult(error=f"a5-operator: {error}")
        return pb.UnprepareResult()

    def _health(self) -> list[health_pb2.DeviceHealth]:
        facts, faults = self.inventory.facts, self.inventory.faults
        return [
            health_pb2.DeviceHealth(
                device={"pool_name": self.inventory.node, "device_name": device_name(device.physical_id)},
                health=health_pb2.HEALTHY if device.healthy else health_pb2.UNHEALTHY,
                message="; ".join(f"{f.code}: {f.message}" for f in faults if f.npu in (None, device.physical_id)),
            )
            for device in (facts.hardware.devices if facts else ())
        ]
