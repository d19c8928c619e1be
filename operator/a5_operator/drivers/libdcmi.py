"""The `dcmiv2_*` functions of libdcmi.so. This runs in a child process; see `library_server`."""

import contextlib
import ctypes
import queue
from ctypes import POINTER, Structure, Union, byref, c_char, c_int, c_uint, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

from a5_operator.drivers.library_server import NO_SYMBOL, CallFailed

MAX_DEVICES = 64
MAX_EIDS = 32
MAX_FAULTS = 128
MAX_PROCESSES = 64  # The documentation says 32, and the driver writes up to 64.
_ALL_DEVICES = -1
_IN_BAND = 1
_MAX_URMA_DEVICES = 32
_MAX_QUEUED = 4096
_MAX_BATCH = 32  # A reply is one line, of at most 64 KiB.
_SUPER_POD_MAIN, _SUPER_POD_SUB = 12, 1


class _ChipInfo(Structure):
    _fields_ = (
        ("chip_type", c_char * 32),
        ("chip_name", c_char * 32),
        ("chip_ver", c_char * 32),
        ("aicore_cnt", c_uint),
        ("npu_name", c_char * 32),
    )


class _SuperPodInfo(Structure):
    _fields_ = (
        ("sdid", c_uint),
        ("size", c_uint),
        ("id", c_uint),
        ("server_index", c_uint),
        ("chassis_id", c_uint),
        ("type", c_uint),
        ("reserved", c_uint * 6),
    )


class _Eid(Union):
    # The 64-bit view aligns the union to 8, which makes an _EidInfo 24 bytes and not 20.
    _fields_ = (("raw", c_uint8 * 16), ("halves", c_uint64 * 2))


class _EidInfo(Structure):
    _fields_ = (("eid", _Eid), ("index", c_uint))


class _HbmInfo(Structure):
    _fields_ = (
        ("memory_size", c_uint64),
        ("frequency", c_uint),
        ("memory_usage", c_uint64),
        ("temperature", c_int),
        ("bandwidth_use", c_uint),
    )


class _Utilization(Structure):
    _fields_ = (("cube", c_uint), ("vector", c_uint), ("ai_core", c_uint), ("npu", c_uint), ("reserved", c_uint * 8))


class _EccInfo(Structure):
    # The driver's header ends after the six counts. MindCluster's has two more.
    _fields_ = (("enabled", c_int), ("counts", c_uint * 6), ("more", c_uint * 2))


class _PcieInfo(Structure):
    _fields_ = (
        ("ids", c_uint * 4),
        ("domain", c_int),
        ("bus", c_uint),
        ("device", c_uint),
        ("function", c_uint),
        ("reserved", c_uint8 * 32),
    )


class _Fault(Structure):
    _fields_ = (
        ("code", c_uint),
        ("device", c_uint16),
        ("nodes", c_uint8 * 4),
        ("severity", c_uint8),
        ("assertion", c_uint8),
        ("serial_numbers", c_int * 2),
        ("raised_at", c_uint64),
        ("name", c_char * 256),
        ("more", c_uint8 * 64),
    )


class _Event(Structure):
    _fields_ = (("type", c_int), ("fault", _Fault))

    def plain(self) -> dict[str, Any]:
        found = {name: getattr(self.fault, name) for name in ("code", "device", "severity", "assertion")}
        return found | {"name": "".join(c for c in self.fault.name.decode("ascii", "ignore") if c.isprintable())[:160]}


class _EventFilter(Structure):
    _fields_ = (("flags", c_uint64), ("code", c_uint), ("rest", c_uint8 * 34))


class _Process(Structure):
    _fields_ = (("pid", c_int), ("memory", c_uint64))


_Callback = ctypes.CFUNCTYPE(None, POINTER(_Event))

_ARGUMENTS: dict[str, list[Any]] = {
    "init": [],
    "get_device_list": [POINTER(c_int), POINTER(c_int), c_int],
    "get_all_device_count": [POINTER(c_int)],
    "get_dcmi_version": [POINTER(c_char), c_uint],
    "get_driver_version": [POINTER(c_char), c_uint],
    "get_chip_phy_id_by_dev_id": [c_int, POINTER(c_uint)],
    "get_mainboard_id": [c_int, POINTER(c_uint)],
    "get_device_health": [c_int, POINTER(c_uint)],
    "get_urma_device_cnt": [c_int, POINTER(c_uint)],
    "get_eid_list_by_urma_dev_index": [c_int, c_uint, POINTER(_EidInfo), POINTER(c_uint)],
    "get_device_chip_info": [c_int, POINTER(_ChipInfo)],
    "get_device_hbm_info": [c_int, POINTER(_HbmInfo)],
    "get_device_pcie_info": [c_int, POINTER(_PcieInfo)],
    "get_device_info": [c_int, c_int, c_uint, c_void_p, POINTER(c_uint)],
    "get_affinity_cpu_info_by_dev_id": [c_int, POINTER(c_char), POINTER(c_int)],
    "get_device_current_fault_event": [c_int, POINTER(_Event), c_int, POINTER(c_int)],
    "get_device_error_code_list": [c_int, POINTER(c_int), POINTER(c_uint), c_uint],
    "get_device_proc_mem_info": [c_int, POINTER(_Process), POINTER(c_int)],
    "subscribe_fault_event": [c_int, _EventFilter, _Callback],
    "get_device_share_enable": [c_int, POINTER(c_uint)],
    "set_device_share_enable": [c_int, c_uint],
    "reset_device": [c_int, c_int],
    "get_device_boot_status": [c_int, POINTER(c_uint)],
    "get_device_multi_utilization_rate": [c_int, POINTER(_Utilization)],
    "get_device_utilization_rate": [c_int, c_int, POINTER(c_uint)],
    "get_device_temperature": [c_int, POINTER(c_int)],
    "get_device_power_info": [c_int, POINTER(c_int)],
    "get_device_voltage": [c_int, POINTER(c_uint)],
    "get_device_frequency": [c_int, c_int, POINTER(c_uint)],
    "get_device_ecc_info": [c_int, c_int, POINTER(_EccInfo)],
}


class Library:
    """Each public method is one request of the agent, with one deadline. `device` is a logical id."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._callback = _Callback(self._enqueue)  # The driver keeps only its address.

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, f"dcmiv2_{name}", None)
        code = NO_SYMBOL
        if function is not None:
            function.argtypes = _ARGUMENTS[name]
            code = function(*arguments)
        if code != 0:
            raise CallFailed(f"dcmiv2_{name}", code)

    def init(self) -> None:
        self._call("init")

    def device_list(self) -> list[int]:
        ids, count = (c_int * MAX_DEVICES)(), c_int()
        self._call("get_device_list", ids, byref(count), MAX_DEVICES)
        return list(ids[: max(count.value, 0)])

    def expected_devices(self) -> int:
        count = c_int()
        self._call("get_all_device_count", byref(count))
        return count.value

    def version(self, of: str) -> str:
        text = ctypes.create_string_buffer(256)
        self._call(f"get_{of}_version", text, len(text))
        return text.value.decode(errors="replace")

    def number(self, name: str, device: int) -> int:
        value = c_uint()
        self._call(name, device, byref(value))
        return value.value

    def eids(self, device: int) -> list[str]:
        """Returns the EIDs of every URMA device that answers.

        It is one request, because these are half of a poll's calls.
        """
        eids = []
        for index in range(min(self.number("get_urma_device_cnt", device), _MAX_URMA_DEVICES)):
            found, count = (_EidInfo * MAX_EIDS)(), c_uint(MAX_EIDS)
            with contextlib.suppress(CallFailed):
                self._call("get_eid_list_by_urma_dev_index", device, index, found, byref(count))
                eids += [bytes(info.eid.raw).hex() for info in found[: count.value]]
        return eids

    def chip(self, device: int) -> tuple[str, str, int]:
        info = _ChipInfo()
        self._call("get_device_chip_info", device, byref(info))
        return info.chip_name.decode(errors="replace"), info.npu_name.decode(errors="replace"), info.aicore_cnt

    def memory_mib(self, device: int) -> int:
        info = _HbmInfo()
        self._call("get_device_hbm_info", device, byref(info))
        return int(info.memory_size)

    def measure(self, name: str, device: int, kind: int | None) -> list[int]:
        """Calls a function whose arguments are a device, an optional kind, and one pointer for the result."""
        answer = _ARGUMENTS[name][-1]._type_()
        self._call(name, device, *([] if kind is None else [kind]), byref(answer))
        match answer:
            case _HbmInfo():
                return [answer.memory_size, answer.memory_usage, answer.temperature, answer.bandwidth_use]
            case _Utilization():
                return [answer.cube, answer.vector, answer.ai_core, answer.npu]
            case _EccInfo():
                return list(answer.counts)
        return [answer.value]

    def super_pod(self, device: int) -> dict[str, int]:
        info, size = _SuperPodInfo(), c_uint(ctypes.sizeof(_SuperPodInfo))
        self._call("get_device_info", device, _SUPER_POD_MAIN, _SUPER_POD_SUB, byref(info), byref(size))
        return {name: getattr(info, name) for name in ("size", "id", "server_index", "chassis_id", "type")}

    def cpu_list(self, device: int) -> str:
        text, length = ctypes.create_string_buffer(256), c_int()
        self._call("get_affinity_cpu_info_by_dev_id", device, text, byref(length))
        return text.value.decode(errors="replace").strip()

    def pci_address(self, device: int) -> str:
        info = _PcieInfo()
        self._call("get_device_pcie_info", device, byref(info))
        return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.{info.function:x}"

    def faults(self, device: int) -> list[dict[str, Any]]:
        found, count = (_Event * MAX_FAULTS)(), c_int()
        self._call("get_device_current_fault_event", device, found, MAX_FAULTS, byref(count))
        return [event.plain() for event in found[: max(count.value, 0)] if event.type == 0]

    def codes(self, device: int) -> list[int]:
        found, count = (c_uint * MAX_FAULTS)(), c_int()
        self._call("get_device_error_code_list", device, byref(count), found, MAX_FAULTS)
        return list(found[: max(count.value, 0)])

    def processes(self, device: int) -> list[int]:
        return [pid for pid, _ in self.process_memory(device)]

    def process_memory(self, device: int) -> list[tuple[int, int]]:
        found, count = (_Process * MAX_PROCESSES)(), c_int()
        self._call("get_device_proc_mem_info", device, found, byref(count))
        return sorted((process.pid, process.memory) for process in found[: max(count.value, 0)])

    def share_mode(self, device: int) -> bool:
        return bool(self.number("get_device_share_enable", device))

    def set_share_mode(self, device: int, on: bool) -> None:
        self._call("set_device_share_enable", device, int(on))

    def reset(self, device: int) -> None:
        # The driver would read the id 0xFF as a request to reset every chip of the node.
        if not 0 <= device < MAX_DEVICES:
            raise CallFailed("dcmiv2_reset_device", -8001)
        self._call("reset_device", device, _IN_BAND)

    def subscribe(self) -> None:
        self._call("subscribe_fault_event", _ALL_DEVICES, _EventFilter(), self._callback)

    def _enqueue(self, event: Any) -> None:
        """Copies an event, on a thread of the driver, which owns it.

        If the queue is full, a later poll finds the fault.
        """
        if event and self._events.qsize() < _MAX_QUEUED:
            self._events.put(_Event.from_buffer_copy(event.contents))

    def next_events(self, seconds: float) -> list[dict[str, Any]]:
        """Waits up to `seconds` for events, and returns as soon as there is one."""
        try:
            events = [self._events.get(timeout=seconds)]
        except queue.Empty:
            return []
        events += [self._events.get() for _ in range(min(self._events.qsize(), _MAX_BATCH))]
        return [event.plain() for event in events if event.type == 0]
