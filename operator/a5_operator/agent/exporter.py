"""Exports NPU metrics, under npu-exporter's names where it has them. Only a scrape reads the driver's telemetry."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.kubelet.allocations import AllocationTracker, Container
from a5_operator.agent.kubelet.sockets import RegistrationState
from a5_operator.agent.pod_metrics import PodMetrics
from a5_operator.api.npunode import Fault
from a5_operator.api.reasons import Reason
from a5_operator.drivers.base import Driver
from a5_operator.fabric.faults import Vitals
from a5_operator.fabric.hardware import Hardware
from a5_operator.fabric.ids import LogicalId, PhysicalId
from a5_operator.fabric.telemetry import Quantity, Telemetry

if TYPE_CHECKING:
    from a5_operator.agent.sharing.metrics import ShareMetrics

_FRESH_SECONDS = 5.0
_WAIT_SECONDS = 3.0
_STALE_SECONDS = 90.0
"""If the driver takes longer than a scrape may wait, the scrape gets the previous reading, up to this age."""
_MAX_ERROR_CODES = 10
_NO_CONTAINER = Container("", "", "")
_OF_CONTAINERS = {
    Quantity.AI_CORE_PERCENT: "container_npu_utilization",
    Quantity.MEMORY_TOTAL_MIB: "container_npu_total_memory",
    Quantity.MEMORY_USED_MIB: "container_npu_used_memory",
}
_HELP = {
    Quantity.AI_CORE_PERCENT: "AI core use, in percent.",
    Quantity.OVERALL_PERCENT: "Use of the whole NPU, in percent.",
    Quantity.VECTOR_PERCENT: "Vector core use, in percent.",
    Quantity.CUBE_PERCENT: "Cube core use, in percent.",
    Quantity.CELSIUS: "Chip temperature, in degrees Celsius.",
    Quantity.WATTS: "Power, in watts.",
    Quantity.VOLTS: "Voltage, in volts.",
    Quantity.AI_CORE_MHZ: "AI core clock, in MHz.",
    Quantity.MEMORY_TOTAL_MIB: "Memory, in MiB.",
    Quantity.MEMORY_USED_MIB: "Memory in use, in MiB.",
    Quantity.MEMORY_PERCENT: "Memory in use, in percent.",
    Quantity.MEMORY_BANDWIDTH_PERCENT: "Memory bandwidth in use, in percent.",
    Quantity.MEMORY_CELSIUS: "Memory temperature, in degrees Celsius.",
    Quantity.SINGLE_BIT_ERRORS: "Corrected memory errors.",
    Quantity.DOUBLE_BIT_ERRORS: "Uncorrectable memory errors.",
    Quantity.LIFETIME_SINGLE_BIT_ERRORS: "Corrected memory errors in the NPU's lifetime.",
    Quantity.LIFETIME_DOUBLE_BIT_ERRORS: "Uncorrectable memory errors in the NPU's lifetime.",
    Quantity.SINGLE_BIT_PAGES: "Pages retired for corrected errors.",
    Quantity.DOUBLE_BIT_PAGES: "Pages retired for uncorrectable errors.",
}


class _Sample(NamedTuple):
    name: str
    help: str
    labels: dict[str, str]
    value: float


class Exporter(Collector):
    def __init__(
        self,
        driver: Driver,
        inventory: Inventory,
        tracker: AllocationTracker,
        registration: RegistrationState,
        pods: PodMetrics,
        shares: "ShareMetrics | None" = None,
    ) -> None:
        self._shares = shares
        self._pods = pods
        self._driver = driver
        self._inventory = inventory
        self._tracker = tracker
        self._registration = registration
        self._measured: Mapping[LogicalId, Telemetry] = {}
        self._measured_at = float("-inf")
        self._measured_owners: Mapping[PhysicalId, Container] = {}
        self._measuring: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        """Reads the driver's telemetry for the next `collect`. Overlapping scrapes share one reading."""
        if self._measuring is None and time.monotonic() - self._measured_at > _FRESH_SECONDS:
            self._measuring = asyncio.create_task(self._measure())
        if self._measuring is not None:
            await asyncio.wait([self._measuring], timeout=_WAIT_SECONDS)

    async def close(self) -> None:
        if self._measuring is not None:
            self._measuring.cancel()
            await asyncio.wait([self._measuring])

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, text, labels, value in self._samples():
            if name not in families:
                families[name] = GaugeMetricFamily(name, text)
            families[name].add_sample(name, labels, value)
        yield from families.values()
        yield from self._pods.collect(self._percents_by_pod())
        if self._shares:
            yield from self._shares.collect()

    def _current(self) -> Mapping[LogicalId, Telemetry]:
        return self._measured if time.monotonic() - self._measured_at < _STALE_SECONDS else {}

    def _percents_by_pod(self) -> dict[tuple[str, str], list[float]]:
        """A reading from before a pod had the NPU says nothing of that pod."""
        percents, measured = defaultdict(list), self._current()
        for device in self._inventory.answering_devices():
            owner = self._measured_owners.get(device.physical_id)
            percent = measured.get(device.logical_id, {}).get(Quantity.AI_CORE_PERCENT)
            if owner and percent is not None:
                percents[owner.namespace, owner.pod].append(percent)
        return percents

    async def _measure(self) -> None:
        answering, owners = self._inventory.answering_devices(), self._tracker.containers
        # A shared NPU has no owner here, so its load is never shown as that of one pod.
        held = {*owners, *(share.npu for share in self._tracker.shares)}
        try:
            self._measured = await self._driver.measure(
                {device.logical_id: device.physical_id in held for device in answering}
            )
            self._measured_at, self._measured_owners = time.monotonic(), owners
            if self._shares:
                await self._shares.measure()
        finally:
            self._measuring = None

    def _samples(self) -> Iterator[_Sample]:
        facts, owners = self._inventory.facts, self._tracker.containers
        failure = self._inventory.failure or self._registration.failure
        reason = {"reason": failure.reason if failure else Reason.SERVING.value}
        yield _Sample(
            "a5_agent_serving", "1 if the NPUNode is Ready. The label gives the reason.", reason, failure is None
        )
        yield from _counts(facts.hardware if facts else Hardware(None, (), 0))
        yield from _faults(self._inventory.faults, owners)
        if facts is not None:
            yield from _npus(facts.hardware, self._inventory.vitals, owners, self._current())


def _counts(hardware: Hardware) -> Iterator[_Sample]:
    npus, healthy = len(hardware.devices), sum(device.healthy for device in hardware.devices)
    yield _Sample("machine_npu_nums", "NPUs of the node.", {}, npus)
    yield _Sample("machine_healthy_npu_nums", "NPUs that kubelet may give out.", {}, healthy)
    yield _Sample("machine_unhealthy_npu_nums", "NPUs that kubelet may not give out.", {}, npus - healthy)


def _faults(faults: tuple[Fault, ...], owners: Mapping[PhysicalId, Container]) -> Iterator[_Sample]:
    for npu, code, level in dict.fromkeys((fault.npu, fault.code, fault.level) for fault in faults):
        labels = {"id": ""} if npu is None else _labels(npu, owners)
        yield _Sample("a5_npu_fault", "1 for each fault of the NPUNode.", labels | {"code": code, "level": level}, 1)


def _npus(
    hardware: Hardware,
    vitals: Mapping[PhysicalId, Vitals],
    owners: Mapping[PhysicalId, Container],
    measured: Mapping[LogicalId, Telemetry],
) -> Iterator[_Sample]:
    model = (hardware.chip.soc or hardware.chip.name) if hardware.chip else ""
    for device in hardware.devices:
        owner_labels = _labels(device.physical_id, owners)
        labels = owner_labels | {"model_name": model}
        yield _Sample(
            "npu_chip_info_name", "Always 1. A label gives the chip's name.", owner_labels | {"name": model}, 1
        )
        yield _Sample("npu_chip_info_health_status", "1 if kubelet may give the NPU out.", labels, device.healthy)
        alarms = vitals.get(device.physical_id, Vitals()).alarms or ()
        for place, alarm in enumerate(alarms[:_MAX_ERROR_CODES]):
            name = "npu_chip_info_error_code" + (f"_{place}" if place else "")
            yield _Sample(name, "A code that the driver reports now.", labels, alarm.code)
        for quantity, value in measured.get(device.logical_id, {}).items():
            yield _Sample(f"npu_chip_info_{quantity}", _HELP[quantity], labels, value)
            if quantity in _OF_CONTAINERS and device.physical_id in owners:
                yield _Sample(
                    _OF_CONTAINERS[quantity], f"{_HELP[quantity]} Only for NPUs that a pod has.", labels, value
                )


def _labels(npu: PhysicalId, owners: Mapping[PhysicalId, Container]) -> dict[str, str]:
    owner = owners.get(npu, _NO_CONTAINER)
    return {"id": str(npu), "namespace": owner.namespace, "pod_name": owner.pod, "container_name": owner.name}
