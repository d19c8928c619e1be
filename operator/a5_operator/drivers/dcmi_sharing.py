"""Reads and sets share mode in a separate process, so that a call that hangs here cannot affect health."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from a5_operator.api.reasons import Reason
from a5_operator.drivers.base import DriverError
from a5_operator.drivers.dcmi_process import DcmiProcess, OnDemandProcess
from a5_operator.drivers.library_server import CallFailed
from a5_operator.fabric.ids import LogicalId, PhysicalId


class DcmiSharing:
    def __init__(self, spawn: Callable[[], Awaitable[DcmiProcess]]) -> None:
        self._process = OnDemandProcess(spawn)
        self._view: object = None
        self._calling = asyncio.Lock()

    async def call(
        self, method: str, device: LogicalId, *arguments: object, npu: PhysicalId | None, view: object
    ) -> Any:
        """Calls `method` for the device, which must be `npu`. Raises CallFailed or DriverError.

        A process knows only the devices that existed at its start, so it is replaced whenever `view` changes.
        """
        async with self._calling:
            if view != self._view:
                self._view = view
                await self.close()
            try:
                dcmi = await self._process.running()
                if await dcmi.call("number", "get_chip_phy_id_by_dev_id", device) != npu:
                    raise DriverError(Reason.DRIVER_ERROR, f"The logical id {device} now belongs to another NPU.")
                return await dcmi.call(method, device, *arguments)
            except CallFailed:
                raise
            except BaseException:
                # The answer to a cancelled call would be taken for that of the next.
                await self.close()
                raise

    async def close(self) -> None:
        await self._process.end()
