"""The files that containers mount. They are on persistent disk, because kubelet reuses the mounts after a reboot.

allocations/<ids>/config/hccl.json    the table; a container mounts config/
allocations/<ids>/config/version      its generation, for MindCluster's scripts
allocations/<ids>/config/agent.sock   where the supervisor of a pod that restarts in place finds the agent
allocations/<ids>/hccl_rootinfo.json  mounted as /etc/hccl_rootinfo.json
allocations/<ids>/topology.json       the exact file from which the agent worked out the NPUs' links
allocations/<ids>/preflight           mounted as /usr/local/bin/a5-preflight
allocations/<ids>/supervisor          mounted as /usr/local/bin/a5-run
allocations/<ids>/logical-ids         the N of each /dev/davinciN that Allocate handed out
allocations/<ids>/holder.json         the pod that has these NPUs
allocations/<ids>/validation-only     present if one of the NPUs was quarantined when kubelet gave it out
allocations/<ids>/claim.json          the ResourceClaim that has these NPUs, until its pod can no longer run
interface                             the interface to which the node last switched, if it ever did
holders.json                          with DRA or sharing, the device plugins' pods, until they can no longer run
tables/<digest>                       one copy for the node, linked into allocations
retired/<time>-<ids>/                 earlier allocations, which a dying container may still have mounted
"""

import contextlib
import functools
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Literal

import pydantic

from a5_operator.agent.files import write_atomically
from a5_operator.api import keys
from a5_operator.api.npunode import Interface
from a5_operator.fabric.ids import PhysicalId
from a5_operator.kube.informer import Key
from a5_operator.preflight import bundle
from a5_operator.supervisor import bundle as supervisor_bundle

Npus = tuple[PhysicalId, ...]

CONFIG = "config"
ROOT_INFO = "hccl_rootinfo.json"
TOPOLOGY = "topology.json"
PREFLIGHT = "preflight"
SUPERVISOR = "supervisor"
_DEVICE_NUMBERS = "logical-ids"
_OWNER = "holder.json"
_VALIDATION_ONLY = "validation-only"
_CLAIM = "claim.json"
_INTERFACE = "interface"
_KEEP_SECONDS = 600
_preflight = functools.cache(bundle.build)
_supervisor = functools.cache(supervisor_bundle.build)


class PodRef(pydantic.BaseModel, frozen=True):
    """The pod that owns an allocation. The owner never changes: a later pod of the same name gets a new allocation."""

    version: Literal[1] = 1
    namespace: str
    name: str
    uid: str
    managed: bool


class ClaimRecord(pydantic.BaseModel, frozen=True):
    """A ResourceClaim that has NPUs of this node, from kubelet's first call to prepare it.

    It lasts until kubelet has unprepared the claim and its pod can no longer run.
    """

    version: Literal[1] = 1
    uid: str
    name: str
    npus: Npus
    admin_npus: Npus = ()
    """It reaches these through admin access, and does not hold them."""
    pod: PodRef
    grace_seconds: int
    supervised: bool = False
    prepared: bool = False
    """False while its pod is held."""
    table: str | None = None
    """The name of the RankTable that its containers need."""
    may_run_until: int = 0
    """Once kubelet has unprepared it, the Unix time by which its pod's containers have surely been killed."""

    @property
    def key(self) -> Key:
        return Key(self.pod.namespace, self.name)


def relative_path(npus: Npus) -> str:
    """Names an allocation's directory by its device ids, because PreStartContainer is told nothing else."""
    return "allocations/" + "-".join(map(str, npus))


class Store:
    def __init__(self, root: Path) -> None:
        self.allocations_made = 0
        self._root = root
        self._last_allocation: dict[PhysicalId, int] = {}
        self.claims: dict[str, ClaimRecord] = {}
        """By the claim's UID."""
        for path in root.glob(f"allocations/*/{_CLAIM}"):
            # A power cut may leave an empty file. Kubelet then prepares every claim again.
            with contextlib.suppress(pydantic.ValidationError):
                record = ClaimRecord.model_validate_json(path.read_bytes())
                self.claims[record.uid] = record

    def start_allocation(self, npus: Npus, device_numbers: list[int]) -> None:
        """Retires every allocation that has one of these NPUs, and starts a new one."""
        self.allocations_made += 1
        self._last_allocation |= dict.fromkeys(npus, self.allocations_made)
        for old in self._directory("allocations").iterdir():
            if not set(old.name.split("-")).isdisjoint(map(str, npus)):
                old.rename(self._directory("retired") / f"{time.time_ns()}-{old.name}")
        write_atomically(
            self._directory(relative_path(npus)) / _DEVICE_NUMBERS, [",".join(map(str, device_numbers)).encode()]
        )

    def reallocated_since(self, npus: Npus, allocations_made: int) -> bool:
        return any(self._last_allocation.get(npu, 0) > allocations_made for npu in npus)

    def device_numbers(self, npus: Npus) -> list[int]:
        path = self._root / relative_path(npus) / _DEVICE_NUMBERS
        return list(map(int, re.findall("[0-9]+", path.read_text()))) if path.exists() else []

    def write_files(self, npus: Npus, root_info: bytes, topology: bytes) -> None:
        directory = self._directory(relative_path(npus))
        self._directory(f"{relative_path(npus)}/{CONFIG}").chmod(0o755)
        programs = {PREFLIGHT: _preflight(), SUPERVISOR: _supervisor()}
        for name, data in ((ROOT_INFO, root_info), (TOPOLOGY, topology), *programs.items()):
            path = directory / name
            if path.is_dir():
                # containerd creates a directory where a mount source is missing, and HCCL fails on that (RI-003).
                shutil.rmtree(path)
            if not path.exists() or path.read_bytes() != data:
                write_atomically(path, [data], mode=0o755 if name in programs else 0o644)

    def overwrite_root_info(self, npus: Npus, root_info: bytes) -> None:
        """For a container that stays between two attempts. It has the file itself mounted, and would miss a rename."""
        path = self._root / relative_path(npus) / ROOT_INFO
        if path.read_bytes() != root_info:
            path.write_bytes(root_info)

    def table_directory(self, npus: Npus) -> Path:
        return self._root / relative_path(npus) / CONFIG

    def owner(self, npus: Npus) -> PodRef | None:
        try:
            return PodRef.model_validate_json((self._root / relative_path(npus) / _OWNER).read_bytes())
        except (FileNotFoundError, pydantic.ValidationError):
            return None

    def set_owner(self, npus: Npus, owner: PodRef) -> None:
        write_atomically(self._directory(relative_path(npus)) / _OWNER, [owner.model_dump_json().encode()])

    def save_claim(self, record: ClaimRecord) -> None:
        self.set_owner(record.npus, record.pod)
        write_atomically(self._root / relative_path(record.npus) / _CLAIM, [record.model_dump_json().encode()])
        self.claims[record.uid] = record

    def save_claim_if_possible(self, record: ClaimRecord) -> None:
        """If the disk is full, this agent still knows the new record, and the next agent reads the earlier one."""
        self.claims[record.uid] = record
        with contextlib.suppress(OSError):
            self.save_claim(record)

    def remove_claim(self, uid: str) -> None:
        if record := self.claims.get(uid):
            (self._root / relative_path(record.npus) / _CLAIM).unlink(missing_ok=True)
            del self.claims[uid]

    def claims_by_npu(self) -> dict[PhysicalId, ClaimRecord]:
        return {npu: claim for claim in self.claims.values() for npu in claim.npus}

    def npus_claimed_by(self, pod_uid: str) -> int:
        return sum(len(claim.npus) for claim in self.claims.values() if claim.pod.uid == pod_uid)

    def interface(self) -> Interface:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return Interface((self._root / _INTERFACE).read_text())
        return Interface.DEVICE_PLUGIN

    def set_interface(self, interface: Interface) -> None:
        write_atomically(self._root / _INTERFACE, [interface.encode()], durable=True)

    def forget_interface(self) -> None:
        """An agent without DRA serves the device plugin, so a later one with DRA must switch from that again."""
        if self.interface() is not Interface.DEVICE_PLUGIN:
            (self._root / _INTERFACE).unlink()

    def set_validation_only(self, npus: Npus) -> None:
        write_atomically(self._directory(relative_path(npus)) / _VALIDATION_ONLY, [])

    def is_validation_only(self, npus: Npus) -> bool:
        return (self._root / relative_path(npus) / _VALIDATION_ONLY).exists()

    def has_table(self, digest: str) -> bool:
        return self._table(digest).is_file()

    def scratch_file(self) -> BinaryIO:
        """Opens a file that has no name, so that nothing is left of it however the agent ends."""
        return tempfile.TemporaryFile(dir=self._directory("tables"))

    def add_table(self, digest: str, blocks: Iterable[bytes]) -> None:
        write_atomically(self._table(digest), blocks, durable=True)

    def deliver(self, npus: Npus, digest: str, generation: int) -> None:
        """Puts the table in place by a rename, so that a reader sees the old table or the new, as a regular file
        (RT-202).
        """
        directory = self._root / relative_path(npus)
        staged = directory / "staged"
        staged.unlink(missing_ok=True)
        staged.hardlink_to(self._table(digest))
        staged.replace(directory / CONFIG / keys.TABLE_FILE_NAME)
        # Renaming a link onto another link to the same file leaves both.
        staged.unlink(missing_ok=True)
        write_atomically(directory / CONFIG / keys.VERSION_FILE_NAME, [str(generation).encode()])

    def collect_garbage(self, keep_seconds: float = _KEEP_SECONDS) -> None:
        cutoff = time.time() - keep_seconds
        for retired in self._directory("retired").iterdir():
            if retired.stat().st_ctime <= cutoff:
                shutil.rmtree(retired)
        for table in self._directory("tables").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if table.stat().st_nlink == 1 and table.stat().st_ctime <= cutoff:
                    table.unlink()

    def _table(self, digest: str) -> Path:
        return self._directory("tables") / digest.removeprefix("sha256:")

    def _directory(self, relative: str) -> Path:
        directory = self._root / relative
        if not directory.is_dir():
            # Containers reach their files through bind mounts, so no other user needs access to this directory.
            (self._root / relative.partition("/")[0]).mkdir(mode=0o700, parents=True, exist_ok=True)
            directory.mkdir(parents=True, exist_ok=True)
        return directory
