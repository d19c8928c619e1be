"""The interface that every driver implements."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from a5_operator.api.reasons import Reason
from a5_operator.errors import UserError
from a5_operator.fabric.faults import Event
from a5_operator.fabric.hardware import Hardware
from a5_operator.fabric.ids import LogicalId
from a5_operator.fabric.telemetry import Telemetry


class DriverError(UserError):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


NO_SHARE_MODE = "This driver has no share mode for these NPUs. Install one that has, or do not share them."
SHARE_MODE_BUSY = "The driver does not change the share mode while a container has the NPU open."


@dataclass(frozen=True)
class Reading:
    source: Literal["dcmi", "rootinfo", "simulated"]
    hardware: Hardware
    topology: bytes | None = None
    """The topology file, from a driver that brings its own. Otherwise it is on the host."""
    host_libraries: tuple[str, ...] = ()
    """The libraries of the host's operating system that the driver needs. A container needs them too."""


class Driver(Protocol):
    async def read(self) -> Reading:
        """Returns the hardware as it is now, with at least one device. Raises DriverError, and may recover later."""

    def events(self) -> AsyncGenerator[tuple[Event, ...], None]:
        """Yields fault events in batches. Some may be lost. An empty batch means that the caller should read again."""

    async def measure(self, devices: Mapping[LogicalId, bool]) -> dict[LogicalId, Telemetry]:
        """Returns telemetry for the devices, each of which maps to whether a pod has it.

        It leaves out what it cannot get, and never raises.
        """

    async def reset(self, device: LogicalId) -> None:
        """Resets one chip, and returns when it has booted. Raises DriverError."""

    async def share_mode(self, device: LogicalId) -> bool:
        """Returns whether several containers may open the device. It is False if the driver has no such mode.

        Raises DriverError.
        """

    async def set_share_mode(self, device: LogicalId, on: bool) -> None:
        """Raises DriverError, also for a change while a container has the device. A reboot turns the mode off."""

    async def process_memory(self, device: LogicalId) -> dict[int, int] | None:
        """Returns the bytes that each process uses, by host pid, or None if the driver does not tell. Never raises."""

    async def close(self) -> None: ...
