"""Keeps a prepared claim's CDI file in place exactly while its containers may start.

Kubelet makes no call before it restarts a container. Without the file the runtime refuses, and kubelet tries again.
"""

import contextlib
import logging
from dataclasses import dataclass

from a5_operator import documents
from a5_operator.agent.config import Config
from a5_operator.agent.dra import cdi
from a5_operator.agent.dra.cdi import CdiDirectory
from a5_operator.agent.dra.tables import TableWatches
from a5_operator.agent.hardware.inventory import Facts, Inventory
from a5_operator.agent.prepare import delivery, devices
from a5_operator.agent.prepare.delivery import TableDelivery
from a5_operator.agent.prepare.edits import ContainerEdits
from a5_operator.agent.prepare.store import ClaimRecord, Npus
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import RankTable
from a5_operator.drivers.host import Host, device_node
from a5_operator.errors import UserError
from a5_operator.kube.informer import Informer, Key

_log = logging.getLogger(__name__)


@dataclass
class ClaimFiles:
    """Writes what the containers of a claim need. Its methods raise UserError or OSError."""

    config: Config
    host: Host
    inventory: Inventory
    delivery: TableDelivery
    cdi: CdiDirectory

    def write(self, record: ClaimRecord, table: RankTable | None) -> None:
        """The CDI file comes last, because the runtime starts no container without it."""
        if record.supervised and (facts := self.inventory.facts):
            # Its container stays for the next attempt, and would keep the old file if that were replaced by a rename.
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                self.delivery.store.overwrite_root_info(record.npus, facts.root_info_file)
        edits = devices.renew(record.npus, self.inventory, self.delivery.store, self.config, self.host)
        self.delivery.store.save_claim(record)
        if table is not None:
            self.delivery.deliver(record.npus, table)
        self._write_cdi_file(record.uid, edits, (*record.npus, *record.admin_npus))

    def write_for_admin(self, uid: str, npus: Npus) -> None:
        self._write_cdi_file(uid, devices.for_admin(npus, self.inventory, self.config, self.host), npus)

    def _write_cdi_file(self, uid: str, edits: ContainerEdits, npus: Npus) -> None:
        numbers = self.inventory.device_numbers(npus)
        own_nodes = {npu: device_node(n) if edits.device_nodes else None for npu, n in zip(npus, numbers, strict=True)}
        self.cdi.write(uid, cdi.spec(uid, edits, own_nodes))


class Follower:
    def __init__(
        self, record: ClaimRecord, files: ClaimFiles, tables: TableWatches, delivered: RankTable | None
    ) -> None:
        self._record = record
        self._files = files
        self._delivery = files.delivery
        self._tables = tables
        self._delivered = _generation(delivered)
        self._written_for: Facts | None = files.inventory.facts
        self._parsed: tuple[Json | None, RankTable | None] = (None, None)

    async def run(self) -> None:
        if self._record.table is None:
            await self._follow(None)
            return
        with self._tables.watching(Key(self._record.pod.namespace, self._record.table)) as watched:
            await watched.has_synced.wait()
            await self._follow(watched)

    async def _follow(self, watched: Informer[Json] | None) -> None:
        record, last_warning = self._record, None
        async for _ in self._delivery.changed.changes(self._files.config.poll_seconds):
            try:
                table = None if watched is None else self._parse(next(iter(watched.values()), None))
                if record.table and delivery.obstacle(table, record.table, record.pod.uid, record.npus):
                    self._files.cdi.remove(record.uid)
                elif self._files.inventory.facts is not None:
                    await self._catch_up(table)
                last_warning = None
            except (UserError, OSError) as error:
                if last_warning != (last_warning := str(error)):
                    _log.warning("The containers of ResourceClaim %s cannot restart: %s", record.key, error)
                with contextlib.suppress(OSError):
                    self._files.cdi.remove(record.uid)

    def _parse(self, body: Json | None) -> RankTable | None:
        if body is not self._parsed[0]:
            self._parsed = body, None if body is None else documents.validate(RankTable, body)
        return self._parsed[1]

    async def _catch_up(self, table: RankTable | None) -> None:
        record, files, store = self._record, self._files, self._delivery.store
        directory = store.table_directory(record.npus)
        # A pod that restarts in place gets each later table from Supervision, between two attempts.
        is_current = record.supervised or _generation(table) == self._delivered
        if table is not None and not (is_current and (directory / keys.TABLE_FILE_NAME).exists()):
            if not store.has_table(table.status.digest or ""):
                files.cdi.remove(record.uid)
            await self._delivery.fetch_once(table)
            files.write(record, table)
            self._delivered = _generation(table)
        elif files.inventory.facts is not self._written_for or not (files.cdi.has(record.uid) and directory.is_dir()):
            files.write(record, None)
        self._written_for = files.inventory.facts


def _generation(table: RankTable | None) -> tuple[str | None, int] | None:
    return None if table is None else (table.status.digest, table.status.generation)
