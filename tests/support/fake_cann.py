"""A CANN installation whose libraries are C stand-ins."""

import subprocess
from pathlib import Path
from typing import NamedTuple

FAULTS = {"fail", "code", "message", "print", "hang", "crash", "wrong", "device", "devices", "mc2", "mesh"}
SLOW = {"slow-memory", "slow-npu", "slow-link"}
BROKEN = {"wrong-memory", "wrong-sums", "wrong-link", "garbage", "zeros", "stale", "crash", "hang"}


class Fault(NamedTuple):
    """A fault of the NPU whose table entry has this server_id and device_id, or of all the node's NPUs.

    slow-memory, wrong-memory   in copies within the device
    slow-npu, wrong-sums        in every all-reduce that the NPU is in, for all members
    slow-link, wrong-link       the same, but only if the all-reduce leaves the node
    garbage, zeros              like wrong-sums, but in every element and not just the last
    stale                       after the first few, copies and all-reduces leave their destination as it was
    crash, hang                 in the first all-reduce

    Sound hardware copies 1,400 GB/s. Its bus bandwidth is 50 GB/s for each peer inside a node, 40 GB/s within a super
    pod and 20 GB/s beyond. These figures are made up, and vary by 1%. A slow fault multiplies them by `factor`.
    """

    kind: str
    node: str
    npu: int | None = None
    factor: float = 1.0


def build(directory: Path, optional: bool = True) -> Path:
    """The CANN root. Without `optional` it lacks the rank graph and MC2 symbols."""
    root = directory / "cann"
    (root / "lib64").mkdir(parents=True)
    compile_ = ["cc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", f"-L{root / 'lib64'}"]
    for name, flags in (
        ("libascendcl", []),
        ("libhccl", ["-lascendcl", *([] if optional else ["-DWITHOUT_OPTIONAL"])]),
    ):
        source = Path(__file__).with_name(f"{name}.c")
        subprocess.run([*compile_, "-o", root / f"lib64/{name}.so", source, *flags], check=True)
    return root


def environment(root: Path, shared_directory: Path, **faults: object) -> dict[str, str]:
    """Variables for one pod. The pods of a gang share a directory, which other gangs may use too.

    fail=FUNCTION    returns `code`, leaves `message` for aclGetRecentErrMsg, and writes `print` to standard output
    hang=FUNCTION, crash=FUNCTION
    wrong=FUNCTION   answers off by one; for HcclAllReduce, in the last sum
    device=N         confines the above to one device
    devices=N        what ACL counts; otherwise as ASCEND_VISIBLE_DEVICES lists, or 1
    mc2=1            MC2 works, as on older chips
    mesh=N           layer 0 links only groups of N ranks
    """
    assert set(faults) <= FAULTS, faults
    shared_directory.mkdir(parents=True, exist_ok=True)
    chosen = {f"FAKE_CANN_{name.upper()}": str(value) for name, value in faults.items()}
    small_buffers = {"A5_PREFLIGHT_BUFFER_KIB": "24"}  # The host does the work, and the model's speed is the same.
    return {"ASCEND_HOME_PATH": str(root), "FAKE_CANN_SHARED": str(shared_directory)} | small_buffers | chosen


def set_faults(shared_directory: Path, faults: list[Fault]) -> None:
    """Replaces the hardware's faults. A process reads them when it joins a communicator from a rank table."""
    assert {fault.kind for fault in faults} <= SLOW | BROKEN, faults
    shared_directory.mkdir(parents=True, exist_ok=True)
    lines = (f"{kind.replace('-', '_')} {node} {-1 if npu is None else npu} {by}\n" for kind, node, npu, by in faults)
    draft = shared_directory / "faults.new"
    draft.write_text("".join(lines))
    draft.replace(shared_directory / "faults")


def calls(shared_directory: Path) -> dict[int, list[str]]:
    """The functions that each process has entered, by its id."""
    return {int(path.name[6:]): path.read_text().split() for path in shared_directory.glob("calls-*")}
