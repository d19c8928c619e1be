"""The child process for one NPU. It reports each call to its parent first, since any call may hang or crash."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator
from ctypes import c_int32, c_uint32, c_void_p
from typing import Any

from a5_operator.preflight import sums
from a5_operator.preflight.benchmark import Benchmark, Settings
from a5_operator.preflight.cann import ROOT_INFO_BYTES, Cann, Unsupported
from a5_operator.preflight.device import Device
from a5_operator.preflight.outcome import Failure
from a5_operator.preflight.parent import Parent

_FP16, _SUM, _ALL_REDUCE, _AICPU = 3, 0, 2, 2
_PR_SET_PDEATHSIG = 1


def main(descriptor: int) -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # A killed parent must not leave an NPU held.
    parent = Parent(descriptor)
    assignment = parent.receive()
    try:
        cann = Cann(parent.enter)
        cann.call("aclInit", None)
        if assignment is None:
            parent.send("devices", cann.get(c_uint32, "aclrtGetDeviceCount"))
        else:
            _check_npu(cann, parent, assignment)
        cann.call("aclFinalize")
        parent.send("passed")
    except Failure as failure:
        parent.send("failed", [failure.step, failure.message, failure.log])
    # After a failure, clean-up and CANN's exit handlers may wait for peers. The driver frees what a process held.
    libc.fflush(None)
    os._exit(0)


def _check_npu(cann: Cann, parent: Parent, assignment: dict[str, Any]) -> None:
    cann.call("aclrtSetDevice", assignment["device"])
    parent.enter("aclrtGetSocName")
    parent.send("soc", cann.text("aclrtGetSocName") or None)
    comm = _join(cann, parent, assignment)
    parent.send("joined")
    for name, wanted in (("HcclGetRankSize", assignment["ranks"]), ("HcclGetRankId", assignment["rank"])):
        found = cann.get(c_uint32, name, comm)
        if found != wanted:
            raise Failure(name, f"HCCL answers {found}, not {wanted}. Check that all pods are of one job and table.")
    if assignment["layers"] is not None:
        with _optional(parent, "layers"):
            _compare_layers(cann, comm, assignment["layers"])
    device = Device(cann, assignment["deadline"])
    wrong = _check_sums(device, comm, assignment["rank"], assignment["ranks"])
    if assignment["measure"] is not None:
        if wrong:  # The measurements go on, since they show which NPU corrupts.
            parent.send("wrong", [wrong.step, wrong.message])
        Benchmark(device, parent, comm, Settings(*(assignment[name] for name in Settings._fields))).run()
    elif wrong:
        raise wrong
    with _optional(parent, "MC2"):
        _mc2(cann, parent, comm)
    device.close()
    cann.call("HcclCommDestroy", comm)
    cann.call("aclrtResetDevice", assignment["device"])


@contextlib.contextmanager
def _optional(parent: Parent, step: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        parent.send("skipped", [step, f"{error.step} is not supported"])


def _join(cann: Cann, parent: Parent, assignment: dict[str, Any]) -> Any:
    if assignment["table"]:
        return cann.get(c_void_p, "HcclCommInitClusterInfo", os.fsencode(assignment["table"]), assignment["rank"])
    root = ctypes.create_string_buffer(ROOT_INFO_BYTES)
    if assignment["rank"] == 0:
        cann.call("HcclGetRootInfo", root)
        parent.send("root", root.raw.hex())
    parent.enter("waiting for root info")
    root.raw = bytes.fromhex(parent.receive())
    return cann.get(c_void_p, "HcclCommInitRootInfo", assignment["ranks"], root, assignment["rank"])


def _compare_layers(cann: Cann, comm: int, wanted: list[list[int | None]]) -> None:
    found = [
        [
            layer,
            cann.get(c_int32, "HcclRankGraphGetTopoTypeByLayer", comm, layer),
            cann.get(c_uint32, "HcclRankGraphGetRankSizeByLayer", comm, layer),
        ]
        for layer in cann.layers(comm)
    ]
    if found != wanted:
        ours, theirs = (
            "; ".join("layer {} of kind {} with {} ranks".format(*row) for row in rows) or "no layer"
            for rows in (wanted, found)
        )
        message = f"HCCL built {theirs}. The table says {ours}. Run `a5ctl ranktable check` with the topology file."
        raise Failure("layers", message)


def _check_sums(device: Device, comm: int, rank: int, ranks: int) -> Failure | None:
    result, wanted = device.add(comm, sums.inputs(rank, ranks)), sums.expected(ranks)
    wrong = [index for index, value in enumerate(wanted) if result[index] != value]
    if not wrong:
        return None
    return Failure(
        "sums",
        f"{len(wrong)} of {sums.ELEMENTS} sums are wrong: element {wrong[0]} is {result[wrong[0]]}, not "
        f"{wanted[wrong[0]]}. Do not train on these NPUs; run smaller jobs to find the NPU or link that corrupts.",
    )


def _mc2(cann: Cann, parent: Parent, comm: int) -> None:
    arguments = cann.get(c_void_p, "HcclKfcAllocOpArgs")
    with _optional(parent, "MC2"):
        cann.call("HcclKfcOpArgsSetSrcDataType", arguments, _FP16)
        cann.call("HcclKfcOpArgsSetDstDataType", arguments, _FP16)
        cann.call("HcclKfcOpArgsSetReduceType", arguments, _SUM)
        cann.call("HcclKfcOpArgsSetCount", arguments, sums.ELEMENTS)
        cann.call("HcclKfcOpArgsSetAlgConfig", arguments, b"AllReduce=level0:fullmesh")
        cann.call("HcclKfcOpArgsSetCommEngine", arguments, _AICPU)
        cann.get(c_void_p, "HcclCreateOpResCtx", comm, _ALL_REDUCE, arguments)
    cann.call("HcclKfcFreeOpArgs", arguments)
