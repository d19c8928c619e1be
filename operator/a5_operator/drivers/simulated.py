"""A driver for simulated hardware. A file on the node says what to simulate, or else the chart does."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping

from a5_operator import documents
from a5_operator.api.reasons import Reason
from a5_operator.drivers import libraries
from a5_operator.drivers.base import NO_SHARE_MODE, SHARE_MODE_BUSY, DriverError, Reading
from a5_operator.drivers.host import Host
from a5_operator.errors import UserError
from a5_operator.fabric import telemetry, wiring
from a5_operator.fabric.faults import Alarm, Assertion, Event
from a5_operator.fabric.ids import LogicalId
from a5_operator.fabric.simulation import SimulatedFault, SimulatedNode
from a5_operator.fabric.telemetry import Telemetry

PATH = "/etc/a5-operator/simulated.json"
_WATCH_SECONDS = 0.08
_HANG_SECONDS = 1
_UNKNOWN_CHIP_MIB = 128 * 1024

NodeFactory = Callable[[], Awaitable[SimulatedNode]]
"""Generates the simulated hardware of a node that has no file. Raises UserError."""


class SimulatedDriver:
    def __init__(self, host: Host, generate: NodeFactory | None = None) -> None:
        self._host = host
        self._generate = generate
        self._generated: SimulatedNode | None = None
        self._cleared_by_reset: set[SimulatedFault] = set()
        """The faults that a reset has cleared. They are kept here, because the agent does not write the file."""
        self._shared: set[LogicalId] = set()
        """The devices in share mode. A restart of the agent clears it, as a reboot clears the real one."""

    async def read(self) -> Reading:
        if self._generate is not None:
            await self._generate_from_chart(self._generate)
        node = self._node()
        if node.driver == "not-ready":
            raise DriverError(Reason.DRIVER_ERROR, "The simulated driver is not ready yet.")
        if node.driver == "hung":
            await asyncio.sleep(_HANG_SECONDS)
            raise DriverError(Reason.DRIVER_ERROR, f"The simulated driver did not answer within {_HANG_SECONDS} s.")
        hardware = node.hardware()
        if not hardware.devices:
            raise DriverError(Reason.DRIVER_ERROR, "The simulated driver lists no NPU.")
        return Reading("simulated", hardware, wiring.topology_file(node.family))

    async def events(self) -> AsyncGenerator[tuple[Event, ...], None]:
        path, version = self._host.path(PATH), None
        before: set[tuple[LogicalId, Alarm]] = set()
        while True:
            try:
                found = path.stat()
                current = (found.st_ino, found.st_mtime_ns, found.st_size)
            except OSError:
                current = None
            if current != version:
                version = current
                events, before = self._changes(before)
                if events is not None:
                    yield events
            await asyncio.sleep(_WATCH_SECONDS)

    def _changes(
        self, before: set[tuple[LogicalId, Alarm]]
    ) -> tuple[tuple[Event, ...] | None, set[tuple[LogicalId, Alarm]]]:
        try:
            node = self._node()
        except DriverError:
            return (), before
        if node.driver != "ready":
            return None if node.lose_events else (), before
        after = {(device.logical_id, a) for device in node.hardware().devices for a in device.vitals.alarms or ()}
        # The MCU's codes have no severity, and the real driver sends no event for them.
        after = {(device, alarm) for device, alarm in after if alarm.severity is not None}
        events = [Event(*gone, Assertion.RECOVERED) for gone in before - after]
        events += [Event(*new, Assertion.RAISED) for new in after - before]
        return None if node.lose_events else tuple(events), after

    async def measure(self, devices: Mapping[LogicalId, bool]) -> dict[LogicalId, Telemetry]:
        try:
            chip = self._node().hardware().chip
        except DriverError:
            return {}
        memory = (chip and chip.memory_mib) or _UNKNOWN_CHIP_MIB
        return {device: telemetry.simulated(memory, busy=held) for device, held in devices.items()}

    async def reset(self, device: LogicalId) -> None:
        node = self._node()
        npus = [found.physical_id for found in node.hardware().devices if found.logical_id == device]
        self._cleared_by_reset |= {fault for fault in node.faults if fault.npu in npus and not fault.survives_reset}
        self._shared.discard(device)

    async def share_mode(self, device: LogicalId) -> bool:
        return self._node().has_share_mode and device in self._shared

    async def set_share_mode(self, device: LogicalId, on: bool) -> None:
        node = self._node()
        if not node.has_share_mode:
            raise DriverError(Reason.SHARE_MODE_REFUSED, NO_SHARE_MODE)
        in_use = any(found.vitals.processes for found in node.hardware().devices if found.logical_id == device)
        if in_use and on != (device in self._shared):
            raise DriverError(Reason.SHARE_MODE_REFUSED, SHARE_MODE_BUSY)
        self._shared = self._shared | {device} if on else self._shared - {device}

    async def process_memory(self, device: LogicalId) -> dict[int, int] | None:
        return None

    async def close(self) -> None:
        pass

    async def _generate_from_chart(self, generate: NodeFactory) -> None:
        if real := [*libraries.find_libdcmi(self._host), *self._host.glob("/dev/davinci*")]:
            raise DriverError(
                Reason.REAL_HARDWARE,
                f"This node has the Ascend driver ({real[0]}), so it is not simulated. "
                "Unset the chart value simulate.product, or leave the node out with agent.nodeSelector.",
            )
        if self._generated is None and not self._host.exists(PATH):
            try:
                self._generated = await generate()
            except UserError as error:
                raise DriverError(Reason.NO_DRIVER, f"This simulated node has no index yet: {error}") from None

    def _node(self) -> SimulatedNode:
        try:
            data = self._host.read(PATH)
            node = self._generated if data is None else documents.load_one(SimulatedNode, data)
        except UserError as error:
            raise DriverError(Reason.DRIVER_ERROR, f"{PATH}: {error}") from None
        if node is None:
            raise DriverError(Reason.NO_DRIVER, f"There is no {PATH} to say what this node simulates.")
        self._cleared_by_reset &= set(node.faults)
        return node.model_copy(
            update={"faults": [fault for fault in node.faults if fault not in self._cleared_by_reset]}
        )
