"""The agent's end of the process that holds libdcmi.so. Every call has a deadline."""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from a5_operator.api.reasons import Reason
from a5_operator.drivers import libdcmi
from a5_operator.drivers.base import DriverError

_START_SECONDS = 30.0


class DcmiProcess:
    def __init__(self, process: asyncio.subprocess.Process, deadline: float) -> None:
        self._process = process
        self._deadline = deadline

    @classmethod
    async def start(cls, library: Path, search_path: list[Path], deadline: float) -> "DcmiProcess":
        # libdcmi.so needs its sibling libraries, and the loader reads its path only at start.
        environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, search_path))}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", libdcmi.__file__, str(library)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=environment,
        )
        return cls(process, deadline)

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises CallFailed for a return code, and DriverError when the process is of no more use."""
        assert self._process.stdin is not None and self._process.stdout is not None
        what = f"{method}({', '.join(map(str, arguments))})"
        deadline = max(self._deadline, _START_SECONDS) if method == "init" else self._deadline
        self._process.stdin.write(json.dumps([method, *arguments]).encode() + b"\n")
        try:
            async with asyncio.timeout(deadline):
                line = await self._process.stdout.readline()
        except TimeoutError:
            message = f"The driver did not answer {what} within {deadline:g} s. Check `npu-smi info` on the node."
            raise DriverError(Reason.DRIVER_ERROR, message) from None
        if not line:
            raise DriverError(Reason.DRIVER_ERROR, f"libdcmi.so crashed in {what}. Check the node's kernel log.")
        reply = json.loads(line)
        if "unloadable" in reply:
            message = f"libdcmi.so cannot be loaded: {reply['unloadable']}. Install the Ascend driver again."
            raise DriverError(Reason.DRIVER_ERROR, message)
        if "code" in reply:
            raise libdcmi.CallFailed(reply["function"], reply["code"])
        return reply["value"]

    async def optional(self, method: str, *arguments: object) -> Any:
        """None where the driver refuses the call."""
        with contextlib.suppress(libdcmi.CallFailed):
            return await self.call(method, *arguments)
        return None

    async def stop(self) -> bool:
        """False if the process is stuck in the kernel and has outlived the kill."""
        if self._process.returncode is None:
            self._process.kill()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), self._deadline)
        return self._process.returncode is not None


class KeptProcess:
    """One process, started when it is needed. None follows one that is stuck, so they cannot pile up."""

    def __init__(self, spawn: Callable[[], Awaitable[DcmiProcess]]) -> None:
        self._spawn = spawn
        self._process: DcmiProcess | None = None
        self._stuck: DcmiProcess | None = None

    async def running(self) -> DcmiProcess:
        if self._process is None:
            if self._stuck is not None and not await self._stuck.stop():
                raise DriverError(Reason.DRIVER_ERROR, "A driver call is stuck in the kernel. The node needs a reboot.")
            self._process, self._stuck = await self._spawn(), None
            try:
                await self._process.call("init")
            except BaseException:
                await self.end()
                raise
        return self._process

    def disown(self) -> None:
        """The caller ends this process, and the next may start beside it."""
        self._process = None

    async def end(self) -> None:
        process, self._process = self._process, None
        if process is not None and not await process.stop():
            self._stuck = process
