"""What CANN's codes mean, and what to do. The classes are our judgement: CANN defines none."""

from __future__ import annotations

from dataclasses import dataclass

HARDWARE, USER, NETWORK, TRANSIENT, UNKNOWN, NONE = "hardware", "user", "network", "transient", "unknown", "none"
CATEGORIES = (HARDWARE, USER, NETWORK, TRANSIENT, UNKNOWN, NONE)
"""The likeliest cause first."""
FIRST_CCU_RESULT = 4096
DETAILED_MISSIONS = (0x02, 0x03, 0x07, 0x09, 0x0A)


@dataclass(frozen=True)
class Meaning:
    code: str
    category: str
    summary: str
    advice: str


_PLOG = "Read the first [ERROR] line of HCCL's own log; ASCEND_LOG_PRINT_TO_STDOUT=1 sends it to the pod's output."
_ADVICE = {
    HARDWARE: "Check this NPU's health with npu-smi, and run the job on another node until it is repaired.",
    USER: "Correct the job's arguments or settings: the same input will fail again.",
    NETWORK: "Check that the peer was still running, then the ports, cables and switch between the two NPUs.",
    TRANSIENT: "Restart the job. If it repeats, look for an earlier error in the other pods.",
    UNKNOWN: f"The code does not tell the cause. {_PLOG}",
    NONE: "Nothing to do.",
}
_WAIT = "Look for a rank that failed or stalled earlier: this one only waited. A restart may cure it."
_LATE = "Check that every pod started in time, or raise HCCL_CONNECT_TIMEOUT. If it repeats, check the network."
_MEMORY = "Lower the batch size, the model's share of each NPU, or HCCL_BUFFSIZE."
_TABLE = "Run `a5ctl ranktable check` on the table, and correct what it reports."
_PORT = "Stop the process that holds the port, or give this job other ports, and restart."
_BUSY = "Let the earlier process on this NPU end, wait ten seconds, and restart."
_DOWN = "Check this NPU's port, its cable and the switch port at the other end."
_PEER = "Read the log of the peer, and check its NPU's health."
_KERNEL = "Run again with ASCEND_LAUNCH_BLOCKING=1 to find the operator. Suspect the NPU if only this one fails."

# Name, class, summary, and advice where the class's own is too general.
RESULTS: dict[int, tuple[str, ...]] = {
    0: ("SUCCESS", NONE, "the call succeeded"),
    1: ("PARA", USER, "an argument, a variable, the rank table or the topology file is invalid"),
    2: ("PTR", UNKNOWN, "a pointer was null"),
    3: ("MEMORY", UNKNOWN, "an operation on memory failed"),
    4: ("INTERNAL", UNKNOWN, "the library failed inside, or the CCU raised an exception"),
    5: ("NOT_SUPPORT", USER, "this chip or CANN version lacks the feature"),
    6: ("NOT_FOUND", UNKNOWN, "a resource or a host address was not found"),
    7: ("UNAVAIL", TRANSIENT, "a port or another resource is in use", _BUSY),
    8: ("SYSCALL", UNKNOWN, "a system call failed"),
    9: ("TIMEOUT", TRANSIENT, "a wait ran out", _WAIT),
    10: ("OPEN_FILE_FAILURE", USER, "a file could not be opened", "Check the file's path, mount and permissions."),
    11: ("TCP_CONNECT", TRANSIENT, "a control socket could not be opened", _LATE),
    12: ("ROCE_CONNECT", NETWORK, "a data link (on A5, of any kind) could not be set up"),
    13: ("TCP_TRANSFER", TRANSIENT, "a control socket broke", _WAIT),
    14: ("ROCE_TRANSFER", NETWORK, "a transfer on a data link failed"),
    15: ("RUNTIME", UNKNOWN, "a call to the runtime failed"),
    16: ("DRV", UNKNOWN, "a call to the driver failed"),
    17: ("PROFILING", UNKNOWN, "a call to the profiler failed"),
    18: ("CCE", UNKNOWN, "a call to the CCE layer failed"),
    19: ("NETWORK", NETWORK, "a call to the NPU's network service failed", _DOWN),
    20: ("AGAIN", TRANSIENT, "the call must be repeated"),
    21: ("REMOTE", NETWORK, "a transfer completed with an error"),
    22: ("SUSPENDING", TRANSIENT, "the communicator is suspended"),
    23: ("OPRETRY_FAIL", NETWORK, "an operator could not be replayed after a link error"),
    24: ("OOM", USER, "the NPU ran out of memory", _MEMORY),
    1041: ("IN_STATUS", UNKNOWN, "a separate status holds the error"),
    1042: ("RESERVED", UNKNOWN, "the end of HCCL's results, not an error of its own"),
}
CCU_RESULTS: dict[int, tuple[str, ...]] = {
    4096: ("DRV_START", UNKNOWN, "the start of the CCU driver's results, not an error of its own"),
    4097: ("DRV_INIT_FAILED", HARDWARE, "the NPU's CCU driver did not start", "Check the node's driver and firmware."),
    4098: ("DRV_BUSY", TRANSIENT, "another process has the CCU; HCCL normally carries on with the AI CPU", _BUSY),
    4224: ("DRV_END", UNKNOWN, "the end of the CCU driver's results, not an error of its own"),
    9216: ("RESERVED", UNKNOWN, "the end of the CCU's results, not an error of its own"),
}
_ROWS: dict[str, tuple[str, ...]] = {
    "EI0001": (USER, "an environment variable is invalid", "Correct the variable that the message names."),
    "EI0002": (TRANSIENT, "a collective timed out waiting for a peer", _WAIT),
    "EI0003": (USER, "a collective was given an invalid argument"),
    "EI0004": (USER, "the rank table or the topology file cannot be read", _TABLE),
    "EI0005": (
        USER,
        "ranks differ in an operator's parameter, a setting or the table's checksum",
        "Make every rank call the same collectives with the same sizes, types and HCCL settings.",
    ),
    "EI0006": (TRANSIENT, "the links to a peer did not come up in time", _LATE),
    "EI0007": (
        USER,
        "host memory, streams or notifies ran out",
        "Use fewer communicators, or give the pod more memory.",
    ),
    "EI0008": (USER, "ranks have different versions of HCCL", "Run every pod from the same image."),
    "EI0009": (NETWORK, "this NPU's network port is down", _DOWN),
    "EI0010": (UNKNOWN, "peer-to-peer access could not be set up"),
    "EI0011": (USER, "HCCL ran out of NPU memory", _MEMORY),
    "EI0012": (UNKNOWN, "a copy on the device failed, through a link, a dead peer or a bad buffer", _PEER),
    "EI0013": (NETWORK, "a transfer over RoCE completed with an error"),
    "EI0014": (USER, "a value in the rank table is invalid", _TABLE),
    "EI0015": (TRANSIENT, "not every rank reached the root in time", _LATE),
    "EI0016": (
        USER,
        "a configuration item is invalid",
        "For addr, rebuild the table and check that each rank uses its own NPU. For topo_file_path or tls, "
        "correct the node's set-up.",
    ),
    "EI0017": (USER, "the rank table lacks a key", _TABLE),
    "EI0018": (NETWORK, "a transfer over UnifiedBus completed with an error"),
    "EI0019": (TRANSIENT, "a host port is in use", _PORT),
    "EI0020": (TRANSIENT, "a port on the NPU is in use", _PORT),
    "EJ0001": (TRANSIENT, "an earlier process still has the NPU's network service", _BUSY),
    "EJ0002": (NETWORK, "this NPU's network port is down", _DOWN),
    "EJ0003": (TRANSIENT, "a port on the host or the NPU is in use", _PORT),
    "EJ0004": (USER, "an address in the rank table is invalid", _TABLE),
    "EL0004": (USER, "the NPU ran out of memory", _MEMORY),
    "EL0005": (TRANSIENT, "the NPU is busy", _BUSY),
    "ACL:0": (NONE, "the call succeeded"),
    "ACL:107001": (USER, "no device has that index", "Start no more processes than the pod has NPUs; count from 0."),
    "ACL:207001": (USER, "the NPU ran out of memory", _MEMORY),
    "ACL:507010": (HARDWARE, "the NPU's task scheduler no longer answers"),
    "ACL:507011": (UNKNOWN, "a graph raised an exception", _KERNEL),
    "ACL:507015": (UNKNOWN, "an AI Core raised an exception", _KERNEL),
    "ACL:507017": (TRANSIENT, "a task on the AI CPU timed out", _WAIT),
    "ACL:507018": (UNKNOWN, "the AI CPU raised an exception"),
    "ACL:507033": (UNKNOWN, "the device could not be opened"),
    "ACL:507035": (UNKNOWN, "a vector core raised an exception", _KERNEL),
    "ACL:507046": (TRANSIENT, "the wait for a stream timed out", _WAIT),
    "ACL:507048": (TRANSIENT, "an FFTS+ task timed out", _WAIT),
    "ACL:507053": (HARDWARE, "this NPU's memory has an error that cannot be corrected"),
    "ACL:507054": (HARDWARE, "this NPU's HBM has a multi-bit ECC error"),
    "ACL:507055": (UNKNOWN, "a peer's memory may be faulty", _PEER),
    "ACL:507056": (NETWORK, "the link between two NPUs broke"),
    "ACL:507057": (UNKNOWN, "a peer's memory may be faulty, or this rank overran a buffer", _PEER),
    "ACL:507914": (NETWORK, "an L3 port has an error", _DOWN),
    "ACL:507915": (TRANSIENT, "a task on the CCU timed out", _WAIT),
    "ACL:507916": (UNKNOWN, "the CCU raised an exception"),
    "MISSION:0x00": (NONE, "the CCU mission had no error"),
    "MISSION:0x01": (UNKNOWN, "the CCU met an invalid opcode"),
    "MISSION:0x02": (UNKNOWN, "the CCU failed to access local memory"),
    "MISSION:0x02/0x04": (HARDWARE, "the CCU read poisoned local data"),
    "MISSION:0x03": (UNKNOWN, "the CCU failed to access a peer's memory", _PEER),
    "MISSION:0x04": (NETWORK, "a CCU transfer used up its retries"),
    "MISSION:0x05": (NETWORK, "a CCU transfer was never acknowledged"),
    "MISSION:0x06": (TRANSIENT, "the CCU's queued work was flushed", _WAIT),
    "MISSION:0x07": (UNKNOWN, "a CCU reduction overflowed or met a NaN"),
    "MISSION:0x08": (HARDWARE, "the CCU met an ECC error in memory"),
    "MISSION:0x09": (UNKNOWN, "a CCU instruction failed"),
    "MISSION:0x09/0x02": (TRANSIENT, "the CCU mission was killed, as when it waits too long for a peer", _WAIT),
    "MISSION:0x0A": (UNKNOWN, "a CCU mission failed as it ran"),
    "MISSION:0x0A/0x0C": (HARDWARE, "the CCU read poisoned local data"),
    "CQE:0": (NONE, "the transfer had no error"),
    "CQE:4": (NETWORK, "a transfer used up its retries"),
    "CQE:5": (NETWORK, "a transfer was never acknowledged"),
    "CQE:12": (NETWORK, "a RoCE transfer used up its retries"),
    **{f"{kind}:{number}": row[1:] for kind in ("HCCL", "CCU") for number, row in RESULTS.items()},
    **{f"CCU:{number}": row[1:] for number, row in CCU_RESULTS.items()},
}
KNOWN = tuple(_ROWS)
_UNLISTED = {
    "HCCL": "an HCCL result",
    "CCU": "a CCU result",
    "ACL": "a runtime result",
    "MISSION": "a CCU mission status",
    "CQE": "a transfer's completion status",
}


def describe(code: str) -> Meaning:
    """For `EI0002`, `HCCL:19`, `CCU:4097`, `ACL:507054`, `MISSION:0x09/0x02` or `CQE:5`. Others are unknown."""
    row = _ROWS.get(code) or _ROWS.get(code.partition("/")[0])
    if row is None and is_catch_all(code):
        row = (UNKNOWN, "CANN's code for an error that has no code of its own")
    row = row or (UNKNOWN, f"{_UNLISTED.get(code.partition(':')[0], 'a CANN code')} that a5-operator does not know")
    return Meaning(code, row[0], row[1], row[2] if len(row) > 2 else _ADVICE[row[0]])


def is_catch_all(code: str) -> bool:
    return code.startswith("E") and code.endswith(("9999", "8888"))


def mission(kind: int, detail: int | None = None) -> str:
    """A mission status in our spelling."""
    return f"MISSION:0x{kind:02X}" + (f"/0x{detail:02X}" if detail is not None and kind in DETAILED_MISSIONS else "")


def unpack(error_number: int) -> str | None:
    """The result in a packed `errNo`, or None if the number is not HCCL's."""
    return f"HCCL:{error_number & 0xFFFF}" if error_number >> 24 == 5 else None
