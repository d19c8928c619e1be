"""Picks the driver that the chart asks for."""

from collections.abc import AsyncGenerator, Mapping
from typing import Literal

from a5_operator.api.reasons import Reason
from a5_operator.drivers.base import Driver, DriverError, Reading
from a5_operator.drivers.dcmi import DcmiDriver
from a5_operator.drivers.host import Host
from a5_operator.drivers.rootinfo_file import RootInfoDriver
from a5_operator.drivers.simulated import NodeFactory, SimulatedDriver
from a5_operator.fabric import rootinfo
from a5_operator.fabric.faults import Event
from a5_operator.fabric.ids import LogicalId
from a5_operator.fabric.telemetry import Telemetry

DriverName = Literal["auto", "dcmi", "rootinfo", "simulated"]


def open_driver(name: DriverName, host: Host, node: str, generate: NodeFactory | None = None) -> Driver:
    match name:
        case "auto":
            return _Automatic(host, node)
        case "dcmi":
            return DcmiDriver(host)
        case "rootinfo":
            return RootInfoDriver(host, node)
        case "simulated":
            return SimulatedDriver(host, generate)


class _Automatic:
    """Uses libdcmi.so. It falls back to the root-info file only if the library is absent, and never if it fails."""

    def __init__(self, host: Host, node: str) -> None:
        self._host = host
        self._library = DcmiDriver(host)
        self._file = RootInfoDriver(host, node)

    async def read(self) -> Reading:
        try:
            return await self._library.read()
        except DriverError as error:
            if error.reason is not Reason.NO_DRIVER or not self._host.exists(rootinfo.PATH):
                raise
        return await self._file.read()

    def events(self) -> AsyncGenerator[tuple[Event, ...], None]:
        return self._library.events()

    async def measure(self, devices: Mapping[LogicalId, bool]) -> dict[LogicalId, Telemetry]:
        return await self._library.measure(devices)

    async def reset(self, device: LogicalId) -> None:
        await self._library.reset(device)

    async def share_mode(self, device: LogicalId) -> bool:
        return await self._library.share_mode(device)

    async def set_share_mode(self, device: LogicalId, on: bool) -> None:
        await self._library.set_share_mode(device, on)

    async def process_memory(self, device: LogicalId) -> dict[int, int] | None:
        return await self._library.process_memory(device)

    async def close(self) -> None:
        await self._library.close()
