"""The node's file system, which the agent sees below a root of its own."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from a5_operator.errors import UserError
from a5_operator.fabric.products import DEFAULT_INSTALL_ROOT

_MAX_LINKS = 40
_MAX_FILE_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True)
class Host:
    root: Path

    def path(self, host_path: str) -> Path:
        """Where we see a host path. Absolute symbolic links are followed as the host would follow them."""
        resolved = PurePosixPath()
        pending = list(reversed(PurePosixPath(host_path).parts))
        links = 0
        while pending:
            part = pending.pop()
            if part.startswith("/"):
                resolved = PurePosixPath()
            elif part == "..":
                resolved = resolved.parent
            elif links < _MAX_LINKS and os.path.islink(self.root / resolved / part):  # noqa: PTH114
                links += 1
                pending += reversed((self.root / resolved / part).readlink().parts)
            else:
                resolved /= part
        return self.root / resolved

    def exists(self, host_path: str) -> bool:
        return self.path(host_path).exists()

    def glob(self, pattern: str) -> list[str]:
        """The host paths that exist and match. Only the last part may hold wildcards."""
        directory, _, name = pattern.rstrip("/").rpartition("/")
        found = (f"{directory}/{entry.name}" for entry in self.path(directory).glob(name))
        return sorted(path for path in found if self.exists(path))

    def read(self, host_path: str) -> bytes | None:
        """None if there is no such file."""
        path = self.path(host_path)
        try:
            if path.is_dir():
                raise UserError("is a directory, which a bind mount of a missing file leaves behind; remove it")
            if not path.is_file():
                return None
            with path.open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            raise UserError(f"cannot be read: {error.strerror}") from None
        if len(data) > _MAX_FILE_BYTES:
            raise UserError(f"is larger than {_MAX_FILE_BYTES:,} bytes")
        return data

    def install_root(self) -> str:
        """The directory that holds `driver/`."""
        info = self.path("/etc/ascend_install.info")
        lines = info.read_text("utf-8-sig", errors="replace").splitlines() if info.is_file() else []
        values = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}
        return values.get("Driver_Install_Path_Param", "").rstrip("/") or DEFAULT_INSTALL_ROOT


def device_node(logical_id: int) -> str:
    return f"/dev/davinci{logical_id}"
