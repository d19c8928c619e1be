"""Checks the files that HCCL will open, before any NPU is used."""

from __future__ import annotations

import json
import stat
from pathlib import Path
from typing import Any

from a5_operator.preflight.outcome import Failure
from a5_operator.preflight.plan import Entry, Level

ROOT_INFO = Path("/etc/hccl_rootinfo.json")
_MAX_BYTES = 2**30


def read_table(path: Path) -> list[Entry]:
    step, name = "rank table", f"The rank table {path}"
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode) or not mode & stat.S_IRUSR:
            flaw = "a symbolic link" if stat.S_ISLNK(mode) else "not readable by its owner"
            message = f"{name} is {flaw}, so torch_npu would silently ignore it. Name a regular, readable file."
            raise Failure(step, message)
        entries = [_entry(index, rank) for index, rank in enumerate(_load(path)["rank_list"])]
        if not entries:
            raise ValueError("no ranks")
    except OSError as error:
        raise Failure(step, f"{name} cannot be read: {error.strerror}. Name a regular, readable file.") from None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        message = f"{name} is not a table of format 2.0 with its ranks in order. `a5ctl ranktable check` says why."
        raise Failure(step, message) from None
    return entries


def check_topology(root_info: Path = ROOT_INFO) -> bool:
    """Returns False if there is no root-info file. HCCL then derives the path from the board, not from a variable."""
    step = "topology file"
    try:
        path = Path(_load(root_info)["topo_file_path"])
    except OSError:  # HCCL too goes on without a file that it cannot open.
        return False
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Failure(step, f"{root_info} is not JSON with a topo_file_path. Correct or remove it.") from None
    try:
        _load(path)
    except (OSError, ValueError, RecursionError) as error:
        flaw = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else "is not JSON"
        message = f"{path}, which {root_info} names, {flaw}. Mount the driver's topology file there."
        raise Failure(step, message) from None
    return True


def _load(path: Path) -> Any:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
        raise OSError(0, "Not a regular file of at most 1 GiB")
    return json.loads(path.read_bytes(), object_hook=_without_addresses)


def _without_addresses(value: dict[str, Any]) -> dict[str, Any]:
    # Addresses are most of a large table. Using a hook also lets signal handlers run during a long parse.
    value.pop("rank_addr_list", None)
    return value


def _entry(index: int, rank: Any) -> Entry:
    if rank["rank_id"] != index:
        raise ValueError("out of order")
    levels = tuple(
        Level(int(level["net_layer"]), str(level["net_instance_id"]), str(level.get("net_type", "CLOS")))
        for level in rank["level_list"]
    )
    server = str(rank["server_id"]) if "server_id" in rank else None
    return Entry(server, levels, int(rank["device_id"]) if "device_id" in rank else None)
