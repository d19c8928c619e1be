"""A driver for nodes without libdcmi.so. It takes the hardware from /etc/hccl_rootinfo.json."""

from collections.abc import AsyncGenerator, Mapping

from a5_operator import documents
from a5_operator.api.reasons import Reason
from a5_operator.drivers.base import DriverError, Reading
from a5_operator.drivers.host import Host
from a5_operator.errors import UserError
from a5_operator.fabric import rootinfo
from a5_operator.fabric.faults import Event
from a5_operator.fabric.hardware import Device, Hardware
from a5_operator.fabric.ids import LogicalId
from a5_operator.fabric.rootinfo import RootInfo
from a5_operator.fabric.telemetry import Telemetry


def read_root_info(host: Host, node: str) -> RootInfo | None:
    """Returns None if the node has no root-info file. Raises DriverError if the file cannot be used."""
    try:
        data = host.read(rootinfo.PATH)
        return None if data is None else rootinfo.parse(documents.only(data), node)
    except UserError as error:
        raise DriverError(Reason.BAD_ROOT_INFO, f"{rootinfo.PATH} {error}.") from None


class RootInfoDriver:
    """The file says nothing of health, so an NPU is healthy while its device node exists."""

    def __init__(self, host: Host, node: str) -> None:
        self._host = host
        self._node = node

    async def read(self) -> Reading:
        own = read_root_info(self._host, self._node)
        if own is None:
            raise DriverError(Reason.NO_DRIVER, f"There is no {rootinfo.PATH}.")
        numbers, listed = self._host.device_numbers(), [npu.physical_id for npu in own.npus]
        if set(numbers) != set(listed):
            raise DriverError(
                Reason.DRIVER_ERROR if numbers else Reason.NO_DRIVER,
                f"{rootinfo.PATH} lists NPUs {listed}, and /dev has {len(numbers)} davinci device nodes, for NPUs "
                f"{sorted(numbers)}. Load the Ascend driver, or generate the file again.",
            )
        # The file has no logical ids. On the host they are the numbers of the device nodes.
        devices = tuple(Device(npu, LogicalId(numbers[npu])) for npu in listed)
        return Reading("rootinfo", Hardware(None, devices, len(devices), own.position))

    async def events(self) -> AsyncGenerator[tuple[Event, ...], None]:
        yield ()

    async def measure(self, devices: Mapping[LogicalId, bool]) -> dict[LogicalId, Telemetry]:
        return {}

    async def reset(self, device: LogicalId) -> None:
        raise DriverError(Reason.NO_DRIVER, "An NPU cannot be reset without libdcmi.so.")

    async def share_mode(self, device: LogicalId) -> bool:
        return False

    async def set_share_mode(self, device: LogicalId, on: bool) -> None:
        raise DriverError(Reason.SHARE_MODE_REFUSED, "The share mode cannot be set without libdcmi.so.")

    async def process_memory(self, device: LogicalId) -> dict[int, int] | None:
        return None

    async def close(self) -> None:
        pass
