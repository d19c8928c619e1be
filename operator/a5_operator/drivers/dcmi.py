"""The real driver: reads a node's hardware through libdcmi.so."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Container, Mapping
from typing import Any

from a5_operator.api.reasons import Reason
from a5_operator.drivers import dcmi_health, libdcmi
from a5_operator.drivers.base import NO_SHARE_MODE, SHARE_MODE_BUSY, DriverError, Reading
from a5_operator.drivers.dcmi_meter import DcmiMeter
from a5_operator.drivers.dcmi_process import DcmiProcess, OnDemandProcess
from a5_operator.drivers.dcmi_sharing import DcmiSharing
from a5_operator.drivers.host import Host, missing_device_node
from a5_operator.drivers.library_server import NO_SYMBOL, CallFailed
from a5_operator.errors import quoted
from a5_operator.fabric import chips, places, products
from a5_operator.fabric.faults import Event, Severity, Vitals
from a5_operator.fabric.hardware import Chip, Device, Hardware, Position
from a5_operator.fabric.ids import MAX_DEVICE_ID, LogicalId, PhysicalId
from a5_operator.fabric.telemetry import Telemetry
from a5_operator.kube.backoff import Backoff

_log = logging.getLogger(__name__)
_INVALID = 0xFFFFFFFF
_NOT_SUPPORTED = -8255
# If more NPUs than this hang in one reading, the whole driver is taken to hang.
_MAX_NEW_HANGS = 2
_RESET_SECONDS = 180
_UNSUPPORTED_SECONDS = 600
_BOOTED = 16
_RACKED_TYPES = (1, 2)
_STACKED_TYPE = 3
_ADVICE = {
    NO_SYMBOL: "This driver is too old for A5; install one that has the dcmiv2 functions.",
    _NOT_SUPPORTED: "These are not A5 NPUs, or the driver is too old for them.",
    -8002: "The agent must run as root in a privileged container.",
    -8012: "The driver is not ready yet.",
    -8013: "The agent must run as root in a privileged container.",
    -8017: "A firmware upgrade is in progress.",
}
_SHARE_MODE_ADVICE = _ADVICE | {
    NO_SYMBOL: NO_SHARE_MODE,
    _NOT_SUPPORTED: NO_SHARE_MODE,
    -8002: "Only root in a privileged container may set the share mode, and not in a virtual machine.",
    -8020: SHARE_MODE_BUSY,
}


class DcmiDriver:
    def __init__(self, host: Host, deadline: float = 5.0) -> None:
        self._host = host
        self._deadline = deadline
        self._poller = OnDemandProcess(self._spawn_poller)
        self._physical_ids: dict[LogicalId, PhysicalId] = {}
        self._device_nodes: Container[PhysicalId] = ()
        self._numa_nodes: dict[LogicalId, int | None] = {}
        """Each NPU's NUMA node, which is looked up once for each polling process."""
        self._hung: dict[LogicalId, tuple[str, asyncio.Task[None]]] = {}
        """The NPUs whose calls hung. Readings skip each of them until it has answered a separate process."""
        self._listed: list[LogicalId] = []
        self._is_listed = asyncio.Event()
        self._epoch = 0
        """Increases at every reset or failure, after which a process's device handles may be stale."""
        self._epoch_at_start = 0
        self._meter = DcmiMeter(lambda: self._spawn(deadline))
        self._sharing = DcmiSharing(lambda: self._spawn(deadline))

    async def read(self) -> Reading:
        try:
            if self._epoch != self._epoch_at_start:
                await self._poller.end()
            hardware = await self._hardware()
            host_libraries = (await self._poller.running()).dependencies
        except CallFailed as failure:
            self._epoch += 1
            await self._poller.end()
            raise _explained(failure) from None
        except BaseException:
            await self._poller.end()
            raise
        if len(hardware.devices) < hardware.expected_devices:
            # The library lists devices once, so only a new process can see the late ones.
            await self._poller.end()
        self._is_listed.set()
        return Reading("dcmi", hardware, host_libraries=host_libraries)

    async def events(self) -> AsyncGenerator[tuple[Event, ...], None]:
        """Yields events from a separate process, so that they still arrive while a polling call hangs."""
        last_warning = None
        after_failure = Backoff(self._deadline, self._deadline)
        while_unsupported = Backoff(_UNSUPPORTED_SECONDS, _UNSUPPORTED_SECONDS)
        while await self._is_listed.wait():
            subscribed_for = (self._listed, self._epoch)
            try:
                async with self._extra_process(self._deadline) as dcmi:
                    await dcmi.call("subscribe")
                    yield ()  # A subscription does not replay past events, so ask for a poll.
                    while subscribed_for == (self._listed, self._epoch):
                        if found := await dcmi.call("next_events", self._deadline / 2):
                            yield tuple(map(dcmi_health.event, found))
            except (CallFailed, DriverError, OSError) as error:
                if last_warning != str(error):
                    last_warning = str(error)
                    _log.warning("Faults are found by polling alone, until events work again: %s", error)
                # Every attempt starts a process, so the next one waits for a successful reading.
                self._is_listed.clear()
                lasting = isinstance(error, CallFailed) and error.code in (NO_SYMBOL, _NOT_SUPPORTED)
                await (while_unsupported if lasting else after_failure).wait()

    async def measure(self, devices: Mapping[LogicalId, bool]) -> dict[LogicalId, Telemetry]:
        return await self._meter.measure(devices, view=(self._listed, self._epoch))

    async def reset(self, device: LogicalId) -> None:
        name = f"The NPU with logical id {device}"
        try:
            async with asyncio.timeout(_RESET_SECONDS), self._extra_process(_RESET_SECONDS, wait=False) as dcmi:
                # This new process may number the devices differently, so check that it is the same NPU and that it is
                # idle. A dropped card answers neither question.
                npu = await dcmi.optional("number", "get_chip_phy_id_by_dev_id", device)
                if npu not in (None, _INVALID, self._physical_ids.get(device)) or await dcmi.optional(
                    "processes", device
                ):
                    raise DriverError(Reason.DRIVER_ERROR, f"{name} is in use, or that id now belongs to another NPU.")
                await dcmi.call("reset", device)
                # Wait first, because an immediate answer could still describe the previous boot.
                await asyncio.sleep(self._deadline / 5)
                while await dcmi.optional("number", "get_device_boot_status", device) != _BOOTED:
                    await asyncio.sleep(self._deadline / 5)
        except CallFailed as failure:
            raise _explained(failure) from None
        except TimeoutError:
            message = f"{name} did not boot within {_RESET_SECONDS} s. Check `npu-smi info` on the node."
            raise DriverError(Reason.DRIVER_ERROR, message) from None
        finally:
            self._epoch += 1

    async def share_mode(self, device: LogicalId) -> bool:
        try:
            return bool(await self._sharing_call("share_mode", device))
        except CallFailed as failure:
            if failure.code in (NO_SYMBOL, _NOT_SUPPORTED):
                return False
            raise _explained(failure) from None

    async def set_share_mode(self, device: LogicalId, on: bool) -> None:
        try:
            await self._sharing_call("set_share_mode", device, on)
        except CallFailed as failure:
            raise _explained(failure, Reason.SHARE_MODE_REFUSED, _SHARE_MODE_ADVICE) from None

    async def process_memory(self, device: LogicalId) -> dict[int, int] | None:
        with contextlib.suppress(CallFailed, DriverError, OSError):
            return dict(await self._sharing_call("process_memory", device))
        return None

    async def _sharing_call(self, method: str, device: LogicalId, *arguments: object) -> Any:
        npu, view = self._physical_ids.get(device), (self._listed, self._epoch)
        return await self._sharing.call(method, device, *arguments, npu=npu, view=view)

    async def close(self) -> None:
        tasks, self._hung = [task for _, task in self._hung.values()], {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._meter.close()
        await self._sharing.close()
        await self._poller.end()

    async def _spawn_poller(self) -> DcmiProcess:
        self._epoch_at_start, self._numa_nodes = self._epoch, {}
        return await self._spawn(self._deadline)

    async def _spawn(self, deadline: float) -> DcmiProcess:
        return await DcmiProcess.start(libdcmi, self._host, deadline)

    @contextlib.asynccontextmanager
    async def _extra_process(self, deadline: float, wait: bool = True) -> AsyncIterator[DcmiProcess]:
        """Starts a process beside the one that polls.

        With `wait`, leaving waits for its end, so stuck ones cannot pile up.
        """
        process = await self._spawn(deadline)
        try:
            await process.initialise()
            yield process
        finally:
            await (_stop_and_wait(process) if wait else process.stop())

    async def _retry_hung_device(self, logical_id: LogicalId, hung: DcmiProcess) -> None:
        await _stop_and_wait(hung)
        backoff = Backoff(self._deadline, self._deadline)
        while True:
            await backoff.wait()
            with contextlib.suppress(CallFailed, DriverError, OSError):
                async with self._extra_process(self._deadline) as dcmi:
                    await self._device(dcmi, logical_id)
                    return

    async def _devices(self, logical_ids: list[LogicalId]) -> list[Device]:
        self._hung = {device: hang for device, hang in self._hung.items() if not hang[1].done()}
        most_hung = len(self._hung) + _MAX_NEW_HANGS
        found: dict[LogicalId, Device | None] = {}
        for logical_id in (device for device in logical_ids if device not in self._hung):
            dcmi = await self._poller.running()
            try:
                found[logical_id] = await self._device(dcmi, logical_id)
            except DriverError as error:
                if len(self._hung) == most_hung:
                    raise
                self._poller.detach()
                self._hung[logical_id] = str(error), asyncio.create_task(self._retry_hung_device(logical_id, dcmi))
        if self._hung and not found:
            raise DriverError(Reason.DRIVER_ERROR, next(iter(self._hung.values()))[0])
        for logical_id, (why, _) in self._hung.items():
            if logical_id in logical_ids and (npu := self._physical_ids.get(logical_id)) is not None:
                found[logical_id] = Device(npu, logical_id, healthy=False, vitals=Vitals(trouble=why))
        return [device for device in found.values() if device]

    async def _hardware(self) -> Hardware:
        logical_ids = self._listed = await (await self._poller.running()).call("device_list")
        self._device_nodes = self._host.device_numbers()
        devices = await self._devices(logical_ids)
        if not devices:
            raise DriverError(Reason.DRIVER_ERROR, "The driver lists no NPU. Check `npu-smi info` on the node.")
        if len(devices) > 1 and all(device.vitals.dropped for device in devices):
            # The code for a dropped card is also the one for a driver that is starting.
            raise DriverError(Reason.DRIVER_ERROR, f"No NPU answers. {_ADVICE[dcmi_health.NOT_READY]}")
        dcmi = await self._poller.running()
        # A dropped card answers nothing, so the node's facts come from a healthy one.
        answering = [device for device in devices if device.logical_id not in self._hung] or devices
        answering.sort(key=lambda device: (device.vitals.health is None, not device.healthy))
        reference = answering[0].logical_id
        name, variant, cores = await dcmi.call("chip", reference)
        if not chips.is_a5(f"{name}_{variant}"):
            message = f"The chip is {quoted(name)} of variant {quoted(variant)}, and A5 is Ascend950."
            raise DriverError(Reason.UNSUPPORTED_HARDWARE, message)
        mainboard = await _mainboard(dcmi, answering)
        return Hardware(
            mainboard,
            tuple(sorted(devices, key=lambda device: device.physical_id)),
            max(await dcmi.optional("expected_devices") or 0, len(logical_ids)),
            await _position(dcmi, reference, mainboard),
            Chip(name, cores or None, await dcmi.optional("memory_mib", reference), variant.strip() or None),
            await dcmi.optional("version", "driver") or await dcmi.optional("version", "dcmi"),
        )

    async def _device(self, dcmi: DcmiProcess, logical_id: LogicalId) -> Device | None:
        physical_id = await dcmi.optional("number", "get_chip_phy_id_by_dev_id", logical_id)
        # A dropped card may no longer report its physical id.
        if physical_id is None or physical_id > MAX_DEVICE_ID:
            physical_id = self._physical_ids.get(logical_id)
        if physical_id is None:
            return None
        self._physical_ids = {other: npu for other, npu in self._physical_ids.items() if npu != physical_id}
        self._physical_ids[logical_id] = physical_id
        vitals = await dcmi_health.vitals(dcmi, logical_id)
        if vitals.dropped:  # More calls could hang, and the agent remembers the rest.
            return Device(PhysicalId(physical_id), logical_id, healthy=False, vitals=vitals)
        if physical_id not in self._device_nodes:
            vitals = dataclasses.replace(vitals, trouble=missing_device_node(physical_id))
        healthy = not vitals.trouble and (vitals.health or 0) <= Severity.MINOR
        # A card without UB links has no URMA device, or fails the call.
        eids = await dcmi.optional("eids", logical_id) or ()
        if self._numa_nodes.get(logical_id) is None:
            self._numa_nodes[logical_id] = await self._numa(dcmi, logical_id)
        numa_node = self._numa_nodes[logical_id]
        return Device(PhysicalId(physical_id), logical_id, tuple(eids), healthy, numa_node, vitals=vitals)

    async def _numa(self, dcmi: DcmiProcess, logical_id: LogicalId) -> int | None:
        if cpus := await dcmi.optional("cpu_list", logical_id):
            for node in self._host.path("/sys/devices/system/node").glob("node[0-9]*/cpulist"):
                if node.read_text().strip() == cpus:
                    return int(node.parent.name.removeprefix("node"))
        address = await dcmi.optional("pci_address", logical_id)
        text = self._host.read(f"/sys/bus/pci/devices/{address}/numa_node") if address else None
        return int(text) if text and int(text) >= 0 else None


def _explained(
    failure: CallFailed, reason: Reason = Reason.DRIVER_ERROR, advice_by_code: Mapping[int, str] = _ADVICE
) -> DriverError:
    advice = advice_by_code.get(failure.code, "Check `npu-smi info` on the node.")
    return DriverError(reason, f"{failure}. {advice}")


async def _stop_and_wait(process: DcmiProcess) -> None:
    """Kills the process and waits for its end, unless the agent is stopping.

    One stuck in the kernel outlives a kill.
    """
    task = asyncio.current_task()
    while not await process.stop() and not (task and task.cancelling()):
        pass


async def _mainboard(dcmi: DcmiProcess, devices: list[Device]) -> int:
    for device in devices:
        mainboard: int | None = await dcmi.optional("number", "get_mainboard_id", device.logical_id)
        if mainboard is not None and mainboard != _INVALID:
            return mainboard
    raise DriverError(Reason.DRIVER_ERROR, "No NPU gives a valid mainboard id. Check `npu-smi info` on the node.")


async def _position(dcmi: DcmiProcess, device: LogicalId, mainboard: int) -> Position:
    board = products.BOARDS.get(mainboard)
    if board is not None and board.family in products.CARDS:
        return Position()
    try:
        info = await dcmi.call("super_pod", device)
    except CallFailed as failure:
        # If a temporary failure were read as "not in a super pod", the node's network instances would get new names.
        if board is not None and board.fabric_entities and failure.code not in (_NOT_SUPPORTED, NO_SYMBOL):
            raise
        return Position()
    super_pod = None if info["size"] == _INVALID else places.super_pod_id(info["id"])
    # Racks are numbered within a super pod, so outside one, two equal numbers are not one rack.
    rack = places.index(info["chassis_id"]) if super_pod is not None and info["type"] in _RACKED_TYPES else None
    return Position(super_pod, places.index(info["server_index"]), rack, stacked=info["type"] == _STACKED_TYPE)
