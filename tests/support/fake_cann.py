"""A CANN installation whose libraries are C stand-ins."""

import subprocess
from pathlib import Path

FAULTS = {"fail", "code", "message", "print", "hang", "crash", "wrong", "device", "devices", "mc2"}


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
    """Variables for one pod. The pods of one attempt share a directory, and each attempt needs an empty one.

    fail=FUNCTION    returns `code`, leaves `message` for aclGetRecentErrMsg, and writes `print` to standard output
    hang=FUNCTION, crash=FUNCTION
    wrong=FUNCTION   answers off by one; for HcclAllReduce, in the last sum
    device=N         confines the above to one device
    devices=N        what ACL counts; otherwise as ASCEND_VISIBLE_DEVICES lists, or 1
    mc2=1            MC2 works, as on older chips
    """
    assert set(faults) <= FAULTS, faults
    shared_directory.mkdir(parents=True, exist_ok=True)
    chosen = {f"FAKE_CANN_{name.upper()}": str(value) for name, value in faults.items()}
    return {"ASCEND_HOME_PATH": str(root), "FAKE_CANN_SHARED": str(shared_directory)} | chosen


def calls(shared_directory: Path) -> dict[int, list[str]]:
    """The functions that each process has entered, by its id."""
    return {int(path.name[6:]): path.read_text().split() for path in shared_directory.glob("calls-*")}
