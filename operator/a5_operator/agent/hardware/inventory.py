"""Combines the driver's reading with the host's files and the Node's annotations into the facts about the NPUs."""

import dataclasses
import functools
import itertools
import logging
import socket
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from a5_operator import documents
from a5_operator.agent.config import Config
from a5_operator.api import describe, keys, meta, npunode
from a5_operator.api.meta import Condition
from a5_operator.api.reasons import Reason
from a5_operator.drivers.base import DriverError, Reading
from a5_operator.drivers.host import Host, missing_device_node
from a5_operator.drivers.rootinfo_file import read_root_info
from a5_operator.errors import UserError, quoted
from a5_operator.fabric import chips, discovery, nics, products, rootinfo, topology
from a5_operator.fabric.faults import Vitals
from a5_operator.fabric.hardware import Chip, Device, Hardware
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.levels import NodeFabric
from a5_operator.fabric.rootinfo import RootInfo
from a5_operator.health.agent_faults import QUARANTINES
from a5_operator.health.assessment import HealthAssessment
from a5_operator.kube.notifier import Notifier

_log = logging.getLogger(__name__)
_parse_topology = functools.lru_cache(maxsize=1)(topology.parse)
_parse_platform_file = functools.lru_cache(maxsize=1)(chips.parse_platform_file)
_TOOLKITS = ("cann", "ascend-toolkit/latest")


@dataclass(frozen=True)
class Facts:
    source: str
    hardware: Hardware
    fabric: NodeFabric
    topology_path: str
    topology_file: bytes
    host_libraries: tuple[str, ...] = ()

    @functools.cached_property
    def status(self) -> npunode.NPUNodeStatus:
        return describe.status(self.hardware, self.fabric, self.topology_path, self.source)

    @functools.cached_property
    def root_info_file(self) -> bytes:
        return rootinfo.render(self.fabric, self.topology_path)

    def with_unhealthy(self, npus: Container[PhysicalId]) -> "Facts":
        devices = tuple(dataclasses.replace(d, healthy=d.physical_id not in npus) for d in self.hardware.devices)
        return dataclasses.replace(self, hardware=dataclasses.replace(self.hardware, devices=devices))


class Inventory:
    """What the rest of the agent reads about the NPUs. The HealthMonitor keeps it up to date."""

    def __init__(self, node: str, config: Config, host: Host, changed: Notifier) -> None:
        self.node = node
        self.facts: Facts | None = None
        """The last good reading, with each NPU's assessed health. While the driver fails, every NPU is unhealthy."""
        self.faults: tuple[npunode.Fault, ...] = ()
        self.vitals: Mapping[PhysicalId, Vitals] = {}
        """What the last poll found about each NPU's health. `facts` leaves this out."""
        self.shared: frozenset[PhysicalId] = frozenset()
        """The NPUs that are shared, or are changing between whole and shared. No interface offers them whole."""
        self.left_to_claims: frozenset[PhysicalId] = frozenset()
        """Those of `shared` that stay whole for now, because a claim got them before they were withdrawn."""
        self.interface = npunode.Interface.DEVICE_PLUGIN
        """The one interface that may offer whole NPUs now. It changes only if DRA is enabled."""
        self.failure: Condition | None = None
        self.ignored: tuple[tuple[Reason, str], ...] = ()
        """A reason and a message for each file, annotation or chart value that is ignored because it is wrong."""
        self._config = config
        self._host = host
        self._changed = changed
        self._surveyed: Facts | None = None
        self._surveyed_from: object = None

    @property
    def quarantined(self) -> set[PhysicalId]:
        return {fault.npu for fault in self.faults if fault.npu is not None and fault.code in QUARANTINES}

    @property
    def under_validation(self) -> set[PhysicalId]:
        """The quarantined NPUs that kubelet may give out, because `a5ctl validate` has reserved the node."""
        devices = self.facts.hardware.devices if self.facts else ()
        return self.quarantined & {device.physical_id for device in devices if device.healthy}

    def answering_devices(self) -> list[Device]:
        """Leaves out the NPUs that have stopped answering, because further calls to them could hang."""
        answering = {npu for npu, vitals in self.vitals.items() if vitals.health is not None}
        devices = self.facts.hardware.devices if self.facts else ()
        return [device for device in devices if device.physical_id in answering]

    def device_numbers(self, npus: tuple[PhysicalId, ...]) -> list[int]:
        """Returns the N of each NPU's /dev/davinciN. It is not cached, because a reset may change it between polls."""
        assert self.facts is not None
        logical_ids = {device.physical_id: device.logical_id for device in self.facts.hardware.devices}
        numbers: Mapping[PhysicalId, int] = (
            logical_ids if self.facts.source == "simulated" else self._host.device_numbers()
        )
        for npu in npus:
            if npu not in logical_ids:
                raise UserError(f"node {self.node} has no npu-{npu}; see `kubectl describe npunode`")
            if npu not in numbers:
                raise UserError(missing_device_node(npu))
        return [numbers[npu] for npu in npus]

    def update(self, result: Reading | UserError, annotations: Mapping[str, str], bad_settings: Iterable[str]) -> None:
        """Takes in the result of a poll and the Node's annotations. `facts` changes at the next `set_health`."""
        ignored = [(Reason.BAD_SETTING, message) for message in bad_settings]
        failure = None
        if isinstance(result, UserError):
            failure = _not_ready(result)
        else:
            try:
                self._surveyed = self._facts(result, annotations, ignored)
            except UserError as error:
                failure = _not_ready(error)
        if (failure, tuple(ignored)) != (self.failure, self.ignored):
            self.failure, self.ignored = failure, tuple(ignored)
            for message in [failure.message] if failure else [message for _, message in ignored]:
                _log.warning("%s", message)
            self._changed.notify()

    def set_health(self, assessment: HealthAssessment, vitals: Mapping[PhysicalId, Vitals]) -> None:
        """Changes health and faults in one step, so that no reader sees one without the other."""
        self.vitals = {} if self.failure else vitals
        facts = self._surveyed
        if facts is not None:
            every = {device.physical_id for device in facts.hardware.devices}
            facts = facts.with_unhealthy(every if self.failure else assessment.unhealthy)
        if (facts, assessment.faults) != (self.facts, self.faults):
            self.facts, self.faults = facts, assessment.faults
            self._changed.notify()

    def _facts(self, reading: Reading, annotations: Mapping[str, str], ignored: list[tuple[Reason, str]]) -> Facts:
        hardware, mapped = reading.hardware, dict[PhysicalId, tuple[str, ...]]()
        own = None
        if reading.source != "simulated":
            own = self._own_root_info(hardware, ignored)
            hardware = dataclasses.replace(
                hardware, chip=hardware.chip and self._with_platform_file(hardware.chip, ignored)
            )
            if mapping := self._nic_mapping(ignored):
                mapped = {device.physical_id: mapping.nics_of(device.physical_id) for device in hardware.devices}
                hardware = _with_nic_addresses(hardware, mapped)
        path = self._topology_path(hardware, own, ignored)
        try:
            file = reading.topology or self._host.read(path)
            if file is None:
                raise UserError("does not exist; install the Ascend driver package, which ships it")
            wiring = _parse_topology(file)
        except UserError as error:
            raise DriverError(Reason.BAD_TOPOLOGY_FILE, f"{path} {error}.") from None
        site = dataclasses.replace(_site(self.node, annotations, ignored), nics=mapped)
        # Most polls find nothing new, so reuse the last survey, which would otherwise be a third of a poll's cost.
        inputs = (reading.source, hardware, path, file, site, own, reading.host_libraries)
        if self._surveyed is not None and inputs == self._surveyed_from:
            return self._surveyed
        fabric = discovery.node_fabric(hardware, wiring, site, own)
        self._surveyed_from = inputs
        return Facts(reading.source, hardware, fabric, path, file, reading.host_libraries)

    def _own_root_info(self, hardware: Hardware, ignored: list[tuple[Reason, str]]) -> RootInfo | None:
        try:
            own = read_root_info(self._host, self.node)
            if own is not None and (stale := discovery.stale_entry(own, hardware)):
                raise DriverError(Reason.BAD_ROOT_INFO, f"{rootinfo.PATH} {stale}; generate it again, or delete it.")
        except DriverError as error:
            ignored.append((error.reason, f"{error} Addresses come from the driver instead."))
            return None
        return own

    def _with_platform_file(self, chip: Chip, ignored: list[tuple[Reason, str]]) -> Chip:
        """Adds the chip's details from CANN's platform file.

        That file comes with the toolkit, which most hosts lack.
        """
        names = chips.soc_names(chip.soc) if chip.soc else ()
        for toolkit, machine, soc in itertools.product(_TOOLKITS, ("aarch64", "x86_64"), names):
            path = f"{self._host.install_root()}/{toolkit}/{machine}-linux/data/platform_config/{soc}.ini"
            try:
                if data := self._host.read(path):
                    return dataclasses.replace(chip, from_platform_file=_parse_platform_file(data))
            except UserError as error:
                ignored.append((Reason.BAD_SETTING, f"{path} {error}. Install CANN again, or delete the file."))
        return chip

    def _nic_mapping(self, ignored: list[tuple[Reason, str]]) -> nics.NicMapping | None:
        if self._config.roce and self._config.roce.entries:
            return self._config.roce
        try:
            data = self._host.read(nics.MINDCLUSTER_PATH)
            return None if data is None else documents.load_one(nics.NicMapping, data)
        except UserError as error:
            ignored.append((Reason.BAD_SETTING, f"{nics.MINDCLUSTER_PATH}: {error}. RoCE is left out."))
            return None

    def _topology_path(self, hardware: Hardware, own: RootInfo | None, ignored: list[tuple[Reason, str]]) -> str:
        board = products.board_of(hardware)
        named = own.topology_path if own else None
        if named and named.startswith("/") and (board is None or self._host.exists(named)):
            return named
        if board is None and own is None:
            raise DriverError(
                Reason.UNSUPPORTED_HARDWARE,
                f"The wiring of mainboard 0x{hardware.mainboard or 0:02X} is not known. "
                f"Provide a valid {rootinfo.PATH}, and its addresses will be used.",
            )
        problem = f"{rootinfo.PATH}: topo_file_path must be the absolute path of a file, found {quoted(named)}."
        if board is None:
            raise DriverError(Reason.BAD_ROOT_INFO, problem)
        if own is not None:
            ignored.append((Reason.BAD_ROOT_INFO, f"{problem} The driver's file is used instead."))
        return products.topology_path(board.family, self._host.install_root())


def _not_ready(error: UserError) -> Condition:
    reason = error.reason if isinstance(error, DriverError) else Reason.UNSUPPORTED_HARDWARE
    return meta.condition(npunode.READY, False, reason, str(error))


def _with_nic_addresses(hardware: Hardware, mapped: Mapping[PhysicalId, tuple[str, ...]]) -> Hardware:
    import psutil  # Only nodes with RoCE need it.

    on_host = {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
    }
    devices = (
        dataclasses.replace(device, nic_address=nics.first_address(mapped[device.physical_id], on_host))
        for device in hardware.devices
    )
    return dataclasses.replace(hardware, devices=tuple(devices))


def _site(node: str, annotations: Mapping[str, str], ignored: list[tuple[Reason, str]]) -> discovery.NodeSettings:
    try:
        rack_id = keys.place_number(annotations, keys.RACK_ID)
    except UserError as error:
        rack_id = None
        ignored.append((Reason.BAD_SETTING, f"Node {error}."))
    stack, position = (annotations.get(key, "").strip() for key in (keys.STACK, keys.STACK_POSITION))
    if 0 < len(stack) <= 63 and position in ("0", "1"):
        return discovery.NodeSettings(node, rack_id, stack, int(position))
    if stack or position:
        wanted = f"a name of at most 63 characters in {keys.STACK}, and 0 or 1 in {keys.STACK_POSITION}"
        ignored.append((Reason.BAD_SETTING, f"To pair stacked servers by hand, the Node needs {wanted}."))
    return discovery.NodeSettings(node, rack_id)
