"""The functions of libascendcl.so and libhccl.so."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, c_char, c_char_p, c_float, c_int32, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

from a5_operator.preflight.outcome import Failure

ROOT_INFO_BYTES = 4108
NOT_SUPPORTED = 5
_ALREADY_INITIALISED = 100002
_NOT_SET = 0xFFFFFFFF
_OUT, _OUT_U32 = POINTER(c_void_p), POINTER(c_uint32)


class CommConfig(ctypes.Structure):
    """HcclCommConfig, version 11. The header initialises it inline, so the library has no function for that."""

    _fields_ = (
        ("size", c_size_t),
        ("magic_word", c_uint32),
        ("version", c_uint32),
        ("reserved", c_uint64),
        ("buffer_size", c_uint32),
        ("deterministic", c_uint32),
        ("name", c_char * 128),
        ("udi", c_char * 128),
        ("op_expansion_mode", c_uint32),
        ("rdma_traffic_class", c_uint32),
        ("rdma_service_level", c_uint32),
        ("world_rank_id", c_uint32),
        ("job_id", c_uint64),
        ("graph_zero_copy", c_uint8),
        ("exec_timeout", c_uint32),
        ("algorithm", c_char * 1600),
        ("retry_enable", c_char * 50),
        ("retry_parameters", c_char * 128),
        ("buffer_name", c_char * 128),
        ("qos", c_uint32),
        ("symmetric_window_gib", c_uint64),
        ("channel_sq_depth", c_uint32),
    )

    @classmethod
    def default(cls) -> CommConfig:
        """Returns a configuration that leaves every choice to the HCCL_* variables."""
        config = cls(size=ctypes.sizeof(cls), magic_word=0xF0F0F0F0, version=11, symmetric_window_gib=16)
        config.buffer_size = config.deterministic = config.exec_timeout = config.qos = _NOT_SET
        config.rdma_traffic_class = config.rdma_service_level = config.channel_sq_depth = _NOT_SET
        # On A5, HCCL copies as many bytes as its own version has, whatever `size` says. A newer one must find zeros.
        ctypes.resize(config, 4 * ctypes.sizeof(cls))
        return config


class CommLink(ctypes.Structure):
    _fields_ = (
        ("header", c_uint32 * 4),
        ("endpoints", c_uint8 * 320),
        ("protocol", c_int32),
        ("hops", c_uint8),
        ("reserved", c_uint8 * 123),
    )


TEXTS = ("aclrtGetSocName", "aclGetRecentErrMsg")  # The others return a 32-bit result.
ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "aclInit": (c_char_p,),
    "aclrtGetDeviceCount": (_OUT_U32,),
    "aclrtSetDevice": (c_int32,),
    "aclrtGetSocName": (),
    "aclrtCreateStream": (_OUT,),
    "aclrtMalloc": (_OUT, c_size_t, c_int32),
    "aclrtMemcpy": (c_void_p, c_size_t, c_void_p, c_size_t, c_int32),
    "aclrtMemcpyAsync": (c_void_p, c_size_t, c_void_p, c_size_t, c_int32, c_void_p),
    "aclrtCreateEventExWithFlag": (_OUT, c_uint32),
    "aclrtRecordEvent": (c_void_p, c_void_p),
    "aclrtEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
    "aclrtDestroyEvent": (c_void_p,),
    "aclrtSynchronizeStreamWithTimeout": (c_void_p, c_int32),
    "aclrtFree": (c_void_p,),
    "aclrtDestroyStream": (c_void_p,),
    "aclrtResetDevice": (c_int32,),
    "aclFinalize": (),
    "aclGetRecentErrMsg": (),
    "HcclCommInitClusterInfo": (c_char_p, c_uint32, _OUT),
    "HcclGetRootInfo": (c_void_p,),
    "HcclCommInitRootInfo": (c_uint32, c_void_p, c_uint32, _OUT),
    "HcclGetRankSize": (c_void_p, _OUT_U32),
    "HcclGetRankId": (c_void_p, _OUT_U32),
    "HcclRankGraphGetLayers": (c_void_p, POINTER(_OUT_U32), _OUT_U32),
    "HcclRankGraphGetTopoTypeByLayer": (c_void_p, c_uint32, POINTER(c_int32)),
    "HcclRankGraphGetRankSizeByLayer": (c_void_p, c_uint32, _OUT_U32),
    "HcclRankGraphGetLinks": (c_void_p, c_uint32, c_uint32, c_uint32, POINTER(POINTER(CommLink)), _OUT_U32),
    "HcclCreateSubCommConfig": (_OUT, c_uint32, _OUT_U32, c_uint64, c_uint32, POINTER(CommConfig), _OUT),
    "HcclAllReduce": (c_void_p, c_void_p, c_uint64, c_int32, c_int32, c_void_p, c_void_p),
    "HcclCommDestroy": (c_void_p,),
    "HcclKfcAllocOpArgs": (_OUT,),
    "HcclKfcOpArgsSetSrcDataType": (c_void_p, c_uint8),
    "HcclKfcOpArgsSetDstDataType": (c_void_p, c_uint8),
    "HcclKfcOpArgsSetReduceType": (c_void_p, c_uint32),
    "HcclKfcOpArgsSetCount": (c_void_p, c_uint64),
    "HcclKfcOpArgsSetAlgConfig": (c_void_p, c_char_p),
    "HcclKfcOpArgsSetCommEngine": (c_void_p, c_uint8),
    "HcclCreateOpResCtx": (c_void_p, c_uint8, c_void_p, _OUT),
    "HcclKfcFreeOpArgs": (c_void_p,),
}
_INSTALL = "Install CANN's toolkit and its Ascend 950 ops package in the image, or set ASCEND_HOME_PATH to them."
_FROM_THE_NODE = ("libascend_hal", "libdrvdsmi", "liburma", "libummu")


def _loader_advice(message: str) -> str:
    if "GLIBC_" in message:
        return "The node's Ascend driver needs a newer glibc than this image has. Use a newer base image."
    searched = os.environ.get("LD_LIBRARY_PATH", "")
    advice = _INSTALL
    if message.startswith(_FROM_THE_NODE):
        advice = "That library comes from the node. Check that it is there, and in the chart's agent.driverLibraries."
    return f"The loader looked in its own directories and in LD_LIBRARY_PATH={searched}. {advice}"


class Unsupported(Failure):
    """CANN lacks this function, or does not support it. That is a failure unless the step is optional."""


class Cann:
    def __init__(self, entering: Callable[[str], None]) -> None:
        self._entering = entering
        self._libraries = [self._load("libascendcl.so"), self._load("libhccl.so")]
        with contextlib.suppress(Failure):  # CANN 9 keeps the communicator calls there.
            self._libraries.append(self._load("libhcomm.so"))

    def _load(self, name: str) -> ctypes.CDLL:
        self._entering(f"loading {name}")
        try:
            return ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise Failure(f"loading {name}", f"{error}. {_loader_advice(str(error))}") from None

    def _function(self, name: str) -> Any:
        for library in self._libraries:
            function = getattr(library, name, None)
            if function is not None:
                function.argtypes, function.restype = ARGUMENTS[name], c_char_p if name in TEXTS else c_int32
                return function
        raise Unsupported(name, f"This CANN has no {name}. {_INSTALL}")

    def text(self, name: str) -> str:
        try:
            return bytes(self._function(name)() or b"").decode(errors="replace")
        except Unsupported:
            return ""

    def call(self, name: str, *arguments: object) -> None:
        self._entering(name)
        result = self._function(name)(*arguments)
        if result == 0 or (name, result) == ("aclInit", _ALREADY_INITIALISED):
            return
        library = "HCCL" if name.startswith("Hccl") else "NPU"
        log = f"{library} function error: {name}, error code is {result}\n{self.text('aclGetRecentErrMsg')}"
        kind = Unsupported if (library, result) == ("HCCL", NOT_SUPPORTED) else Failure
        raise kind(name, f"The call returned {result}.", log.strip())

    def get(self, kind: Any, name: str, *arguments: object) -> Any:
        """Calls a function that returns its result through its last argument, and returns that result."""
        answer = kind()
        self.call(name, *arguments, ctypes.byref(answer))
        return answer.value

    def layers(self, comm: int) -> list[int]:
        """Returns the network layers that this rank is on, lowest first."""
        array = _OUT_U32()
        count = self.get(c_uint32, "HcclRankGraphGetLayers", comm, ctypes.byref(array))
        return sorted(array[:count])
