"""A driver for hardware that is not there. A file on the node says what to simulate."""

import asyncio
from collections.abc import AsyncGenerator

from a5_operator import documents
from a5_operator.api.reasons import Reason
from a5_operator.drivers.base import DriverError, Reading
from a5_operator.drivers.host import Host
from a5_operator.errors import UserError
from a5_operator.fabric import wiring
from a5_operator.fabric.faults import Alarm, Assertion, Event
from a5_operator.fabric.ids import LogicalId
from a5_operator.fabric.simulation import SimulatedFault, SimulatedNode

PATH = "/etc/a5-operator/simulated.json"
_WATCH_SECONDS = 0.08
_HANG_SECONDS = 1


class SimulatedDriver:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._mended: set[SimulatedFault] = set()
        """By a reset. The file is not ours to change."""

    async def read(self) -> Reading:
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
        events = [Event(*gone, Assertion.RECOVERED) for gone in before - after]
        events += [Event(*new, Assertion.RAISED) for new in after - before]
        return None if node.lose_events else tuple(events), after

    async def reset(self, device: LogicalId) -> None:
        node = self._node()
        npus = [found.physical_id for found in node.hardware().devices if found.logical_id == device]
        self._mended |= {fault for fault in node.faults if fault.npu in npus and not fault.survives_reset}

    async def close(self) -> None:
        pass

    def _node(self) -> SimulatedNode:
        try:
            data = self._host.read(PATH)
            node = None if data is None else documents.load_one(SimulatedNode, data)
        except UserError as error:
            raise DriverError(Reason.DRIVER_ERROR, f"{PATH}: {error}") from None
        if node is None:
            raise DriverError(Reason.NO_DRIVER, f"There is no {PATH} to say what this node simulates.")
        self._mended &= set(node.faults)
        return node.model_copy(update={"faults": [fault for fault in node.faults if fault not in self._mended]})
