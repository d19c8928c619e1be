"""The `dcmiv2_*` functions of libdcmi.so, served over standard input and output.

This runs as a child of the agent, with the standard library alone. A driver call can hang or crash, and
the library lists devices only when it is first initialised; ending a process is the cure for all three.
"""

import ctypes
import json
import os
import sys
from ctypes import POINTER, Structure, Union, byref, c_char, c_int, c_uint, c_uint8, c_uint64, c_void_p
from typing import Any

MAX_DEVICES = 64
MAX_EIDS = 32
NO_SYMBOL = -99998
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


class _PcieInfo(Structure):
    _fields_ = (
        ("ids", c_uint * 4),
        ("domain", c_int),
        ("bus", c_uint),
        ("device", c_uint),
        ("function", c_uint),
        ("reserved", c_uint8 * 32),
    )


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
}


class CallFailed(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} returned {code}")
        self.function = function
        self.code = code


class Library:
    """Each public method makes one driver call. `device` is a logical id."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path, mode=os.RTLD_LAZY | os.RTLD_GLOBAL)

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

    def eids(self, device: int, urma_index: int) -> list[str]:
        found, count = (_EidInfo * MAX_EIDS)(), c_uint(MAX_EIDS)
        self._call("get_eid_list_by_urma_dev_index", device, urma_index, found, byref(count))
        return [bytes(info.eid.raw).hex() for info in found[: count.value]]

    def chip(self, device: int) -> tuple[str, str, int]:
        info = _ChipInfo()
        self._call("get_device_chip_info", device, byref(info))
        return info.chip_name.decode(errors="replace"), info.npu_name.decode(errors="replace"), info.aicore_cnt

    def memory_mib(self, device: int) -> int:
        info = _HbmInfo()
        self._call("get_device_hbm_info", device, byref(info))
        return int(info.memory_size)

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


def serve(path: str) -> None:
    # The driver may print, so its standard output becomes our standard error.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    library = None
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            library = library or Library(path)
            reply = {"value": getattr(library, method)(*arguments)}
        except CallFailed as failure:
            reply = {"function": failure.function, "code": failure.code}
        except OSError as error:
            reply = {"unloadable": str(error)}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    serve(sys.argv[1])
