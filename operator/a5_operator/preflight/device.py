"""One NPU's stream and memory."""

from __future__ import annotations

import array
import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_float, c_void_p

from a5_operator.preflight import sums
from a5_operator.preflight.cann import Cann

ELEMENT_BYTES = 4
_INT32, _SUM = 2, 0
_HUGE_FIRST, _TO_DEVICE, _TO_HOST, _WITHIN_DEVICE = 0, 1, 2, 3
_TIME_LINE = 8
_PERIODS_PER_CHUNK = 256  # The host holds about 4 MiB of a large buffer at a time.


class Device:
    def __init__(self, cann: Cann, deadline: float) -> None:
        self.cann = cann
        self._deadline = deadline
        self._stream = cann.get(c_void_p, "aclrtCreateStream")
        self._buffers: list[int] = []
        self._events: list[c_void_p] = []
        self._send, self._receive = (self.allocate(ELEMENT_BYTES * sums.ELEMENTS) for _ in range(2))

    def close(self) -> None:
        for event in self._events:
            self.cann.call("aclrtDestroyEvent", event)
        for buffer in self._buffers:
            self.cann.call("aclrtFree", buffer)
        self.cann.call("aclrtDestroyStream", self._stream)

    def allocate(self, size: int) -> int:
        buffer = c_void_p()
        self.cann.call("aclrtMalloc", byref(buffer), size, _HUGE_FIRST)
        self._buffers.append(buffer.value or 0)
        return self._buffers[-1]

    def fill(self, buffer: int, size: int, period: Sequence[int]) -> None:
        """Fills a buffer with repeats of `period`."""
        for offset, chunk in _chunks(size, period):
            self.cann.call("aclrtMemcpy", buffer + offset, len(chunk), chunk, len(chunk), _TO_DEVICE)

    def first_difference(self, buffer: int, size: int, period: Sequence[int]) -> str | None:
        """Returns None if the buffer holds repeats of `period`, and else describes the first element that does not."""
        for offset, chunk in _chunks(size, period):
            found = self._read(buffer + offset, len(chunk))
            if found != chunk:
                pairs = enumerate(zip(array.array("i", found), array.array("i", chunk)))
                index, (value, wanted) = next(each for each in pairs if each[1][0] != each[1][1])
                return f"element {offset // ELEMENT_BYTES + index} is {value}, not {wanted}"
        return None

    def _read(self, buffer: int, size: int) -> bytes:
        host = ctypes.create_string_buffer(size)
        self.cann.call("aclrtMemcpy", host, size, buffer, size, _TO_HOST)
        return host.raw

    def add(self, comm: int, values: Sequence[int]) -> list[int]:
        """Runs an all-reduce of at most `sums.ELEMENTS` numbers, and returns the sums."""
        size = ELEMENT_BYTES * len(values)
        self.fill(self._send, size, values)
        self.fill(self._receive, size, [sums.UNWRITTEN] * len(values))  # It may hold the right sums of an earlier run.
        self.enqueue_all_reduce(comm, self._send, self._receive, size)
        self._synchronize()
        return array.array("i", self._read(self._receive, size)).tolist()

    def enqueue_all_reduce(self, comm: int, send: int, receive: int, size: int) -> None:
        self.cann.call("HcclAllReduce", send, receive, size // ELEMENT_BYTES, _INT32, _SUM, comm, self._stream)

    def enqueue_copy(self, source: int, destination: int, size: int) -> None:
        self.cann.call("aclrtMemcpyAsync", destination, size, source, size, _WITHIN_DEVICE, self._stream)

    def time(self, enqueue: Callable[[int], None], count: int) -> float:
        """Calls `enqueue` with 0 to `count`, and returns the mean seconds that the NPU took for all but the first.

        The first absorbs the wait for other ranks. The NPU stamps the events, as it does for hccl_test.
        """
        while len(self._events) < 2:
            event = c_void_p()
            self.cann.call("aclrtCreateEventExWithFlag", byref(event), _TIME_LINE)
            self._events.append(event)
        start, end = self._events
        enqueue(0)
        self.cann.call("aclrtRecordEvent", start, self._stream)
        for number in range(1, count + 1):
            enqueue(number)
        self.cann.call("aclrtRecordEvent", end, self._stream)
        self._synchronize()
        milliseconds = c_float()
        self.cann.call("aclrtEventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value / 1000 / count

    def _synchronize(self) -> None:
        # This timeout ends before the parent's deadline, so that CANN can report what it was waiting for.
        milliseconds = max(1, int(900 * (self._deadline - time.clock_gettime(time.CLOCK_MONOTONIC))))
        self.cann.call("aclrtSynchronizeStreamWithTimeout", self._stream, milliseconds)


def _chunks(size: int, period: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    """Yields the offsets and contents of a buffer's parts. Whole parts compare as bytes, without a loop in Python."""
    block = array.array("i", period).tobytes()
    chunk = block * min(_PERIODS_PER_CHUNK, size // len(block) + 1)
    for offset in range(0, size, len(chunk)):
        yield offset, chunk[: size - offset]
