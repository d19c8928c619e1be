"""The files of shares. Those in the state directory survive a reboot, after which kubelet reuses the mounts.

sharing.json                           the NPUs that are not offered whole, and how each is divided
shares/<id>/hccl_rootinfo.json         as for whole NPUs, like topology.json beside it
shares/<id>/device-number              the N of the /dev/davinciN that Allocate handed out
shares/<id>/config/npu_info.config     vCANN-RT's quotas; this and the rest are for Limited shares only
shares/<id>/ld.so.preload              names the library
shares/<id>/run/, log/                 the container may write here
shares/retired/                        the directories of earlier containers, until they are deleted
/run/a5-operator/vcann-rt-npu-<n>      on the host's tmpfs; all containers of the NPU map it
"""

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import pydantic

from a5_operator.agent.config import Config, SharingConfig
from a5_operator.agent.files import write_atomically
from a5_operator.agent.hardware.inventory import Facts
from a5_operator.agent.prepare import edits
from a5_operator.agent.prepare.store import ROOT_INFO, TOPOLOGY
from a5_operator.agent.sharing import STATE_FILE, vcann
from a5_operator.api import keys
from a5_operator.drivers.host import Host
from a5_operator.errors import UserError
from a5_operator.fabric import rootinfo
from a5_operator.fabric.ids import PhysicalId, Share

_log = logging.getLogger(__name__)
RUN_DIRECTORY = "/run/a5-operator"
"""The chart mounts this directory of the host writable, at its place below the host's read-only root."""
_DEVICE_NUMBER = "device-number"

Withdrawn = Mapping[PhysicalId, SharingConfig | None]
"""The NPUs that are not offered whole, each with the settings of its shares if it has any."""


class _State(pydantic.BaseModel):
    version: Literal[1] = 1
    npus: dict[PhysicalId, SharingConfig | None]


class ShareStore:
    def __init__(self, root: Path, config: Config, host: Host) -> None:
        self._root = root
        self._config = config
        self._host = host

    def load(self) -> Withdrawn:
        try:
            return _State.model_validate_json((self._root / STATE_FILE).read_bytes()).npus
        except FileNotFoundError:
            return {}
        except (OSError, pydantic.ValidationError):
            _log.warning("%s cannot be read. NPUs get new shares once their present pods have ended.", STATE_FILE)
            return {}

    def save(self, npus: Withdrawn) -> None:
        if npus:
            data = _State(npus=dict(npus)).model_dump_json(by_alias=True).encode()
            write_atomically(self._root / STATE_FILE, [data], durable=True)
        else:
            (self._root / STATE_FILE).unlink(missing_ok=True)

    def allocate(self, share: Share, number: int, settings: SharingConfig, facts: Facts) -> edits.ContainerEdits:
        """Makes new files for the share, and returns what the runtime must add. Raises UserError or OSError."""
        on_host = f"{self._config.state_directory}/shares/{share}"
        mounts = {rootinfo.PATH: f"{on_host}/{ROOT_INFO}", facts.topology_path: f"{on_host}/{TOPOLOGY}"}
        writable = {}
        if settings.library:
            shm_id = vcann.shm_id(share.npu)
            writable = {
                f"/dev/shm/{shm_id}": f"{RUN_DIRECTORY}/{shm_id}",
                vcann.LOCK_DIRECTORY: f"{on_host}/run",
                vcann.LOG_DIRECTORY: f"{on_host}/log",
            }
            mounts |= writable | {
                vcann.LIBRARY: settings.library,
                vcann.PRELOAD: f"{on_host}/ld.so.preload",
                vcann.CONFIG_DIRECTORY: f"{on_host}/config",
            }
        common = edits.with_driver(mounts, [number], facts, self._config, self._host)
        self._retire(share)
        self.restore(share, number, settings, facts)
        env = common.env | {keys.MEMORY_VARIABLE: str(vcann.memory_mib(settings, facts.hardware.chip))}
        return edits.ContainerEdits(env, common.mounts, common.device_nodes, frozenset(writable))

    def restore(self, share: Share, number: int, settings: SharingConfig, facts: Facts) -> None:
        """Writes the share's files where needed. Raises UserError if its device node is out of date."""
        (self._root / "shares").mkdir(mode=0o700, exist_ok=True)
        directory = _directory(self._root / "shares" / str(share), 0o755)
        # After a reboot, kubelet reuses the device node that it was first given, even if that is now another NPU.
        if (directory / _DEVICE_NUMBER).exists() and (directory / _DEVICE_NUMBER).read_text() not in ("", str(number)):
            raise UserError("the driver has renumbered the NPUs since this pod got its share; delete the pod")
        _write(directory / _DEVICE_NUMBER, str(number).encode())
        _write(directory / ROOT_INFO, facts.root_info_file)
        _write(directory / TOPOLOGY, facts.topology_file)
        if not settings.library:
            return
        quotas = vcann.config_file(share, settings, vcann.memory_mib(settings, facts.hardware.chip))
        _write(_directory(directory / "config", 0o755) / vcann.CONFIG_FILE, quotas)
        _write(directory / "ld.so.preload", f"{vcann.LIBRARY}\n".encode())
        _directory(directory / "log", 0o777)
        # The library would create its lock with mode 0, which only root can open again. The container may have put a
        # link in its place, so the file is never opened here.
        lock = _directory(directory / "run", 0o777) / vcann.LOCK_FILE
        if not os.path.lexists(lock):
            write_atomically(lock, [])
        if not self._shared_file(share.npu).is_file():
            self.replace_shared_file(share.npu)

    def replace_shared_file(self, npu: PhysicalId) -> None:
        """Running containers would keep the old file, so call this only if there is none, or the NPU has no holder."""
        path = self._shared_file(npu)
        # The file is writable for every user of a container, and the directory keeps the host's users from it.
        _directory(path.parent, 0o700)
        if path.is_dir():
            path.rmdir()
        write_atomically(path, [], mode=0o666)

    def collect_garbage(self) -> None:
        for retired in self._root.glob("shares/retired/*"):
            shutil.rmtree(retired, ignore_errors=True)

    def retire_shares(self, npu: PhysicalId, count: int) -> None:
        for slot in range(count):
            self._retire(Share(npu, slot))

    def _retire(self, share: Share) -> None:
        """A rename cannot fail halfway, even while a dying container still writes its log."""
        with contextlib.suppress(FileNotFoundError):
            (self._root / "shares/retired").mkdir(exist_ok=True)
            (self._root / "shares" / str(share)).rename(self._root / f"shares/retired/{time.time_ns()}-{share}")

    def _shared_file(self, npu: PhysicalId) -> Path:
        return self._host.path(RUN_DIRECTORY) / vcann.shm_id(npu)


def _directory(path: Path, mode: int) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(mode)
    return path


def _write(path: Path, data: bytes) -> None:
    if path.is_dir():
        shutil.rmtree(path)  # containerd creates a directory where a mount source is missing.
    if not path.exists() or path.read_bytes() != data:
        write_atomically(path, [data])
