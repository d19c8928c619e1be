"""The real driver: reads a node's hardware through libdcmi.so."""

from a5_operator.api.reasons import Reason
from a5_operator.drivers.base import DriverError, Reading
from a5_operator.drivers.dcmi_process import DcmiProcess
from a5_operator.drivers.host import Host, device_node
from a5_operator.drivers.libdcmi import NO_SYMBOL, CallFailed
from a5_operator.errors import quoted
from a5_operator.fabric import products
from a5_operator.fabric.hardware import Chip, Device, Hardware, Position
from a5_operator.fabric.ids import LogicalId, PhysicalId

_INVALID = 0xFFFFFFFF
_NOT_SUPPORTED = -8255
_MAX_URMA_DEVICES = 32
_WORST_USABLE_HEALTH = 1
_RACKED_TYPES = (1, 2)
_STACKED_TYPE = 3
_ADVICE = {
    NO_SYMBOL: "This driver is too old for A5; install one that has the dcmiv2 functions.",
    _NOT_SUPPORTED: "These are not A5 NPUs, or the driver is too old for them.",
    -8002: "The agent must run as root in a privileged container.",
    -8012: "The driver is not ready yet.",
    -8013: "The agent must run as root in a privileged container.",
    -8017: "A firmware upgrade is in progress.",
}


class DcmiDriver:
    def __init__(self, host: Host, deadline: float = 5.0) -> None:
        self._host = host
        self._deadline = deadline
        self._process: DcmiProcess | None = None
        self._stuck: DcmiProcess | None = None

    async def read(self) -> Reading:
        try:
            hardware = await self._hardware(self._process or await self._start())
        except CallFailed as failure:
            await self.close()
            advice = _ADVICE.get(failure.code, "Check `npu-smi info` on the node.")
            raise DriverError(Reason.DRIVER_ERROR, f"{failure}. {advice}") from None
        except BaseException:
            await self.close()
            raise
        if len(hardware.devices) < hardware.expected_devices:
            # The library lists devices once, so only a new process can see the late ones.
            await self.close()
        return Reading("dcmi", hardware)

    async def close(self) -> None:
        process, self._process = self._process, None
        if process is not None and not await process.stop():
            self._stuck = process

    async def _start(self) -> DcmiProcess:
        if self._stuck is not None and not await self._stuck.stop():
            raise DriverError(Reason.DRIVER_ERROR, "A driver call is stuck in the kernel. The node needs a reboot.")
        self._stuck = None
        libraries = f"{self._host.install_root()}/driver/lib64"
        directories = [f"{libraries}/driver", f"{libraries}/common", libraries, "/usr/local/dcmi"]
        found = [path for directory in directories for path in self._host.glob(f"{directory}/libdcmi.so")]
        if not found:
            message = f"There is no libdcmi.so in {libraries} or /usr/local/dcmi. Install the Ascend driver."
            raise DriverError(Reason.NO_DRIVER, message)
        search_path = [self._host.path(directory) for directory in directories]
        self._process = await DcmiProcess.start(self._host.path(found[0]), search_path, self._deadline)
        await self._process.call("init")
        return self._process

    async def _hardware(self, dcmi: DcmiProcess) -> Hardware:
        logical_ids = await dcmi.call("device_list")
        devices = [device for logical_id in logical_ids if (device := await self._device(dcmi, logical_id))]
        if not devices:
            raise DriverError(Reason.DRIVER_ERROR, "The driver lists no NPU. Check `npu-smi info` on the node.")
        # A dropped card answers nothing, so the node's facts come from a healthy one.
        witness = min(devices, key=lambda device: not device.healthy).logical_id
        name, variant, cores = await dcmi.call("chip", witness)
        if not name.startswith("Ascend950"):
            raise DriverError(Reason.UNSUPPORTED_HARDWARE, f"The chip is {quoted(name)}, and A5 is Ascend950.")
        mainboard = await _mainboard(dcmi, devices)
        return Hardware(
            mainboard,
            tuple(sorted(devices, key=lambda device: device.physical_id)),
            max(await dcmi.optional("expected_devices") or 0, len(logical_ids)),
            await _position(dcmi, witness, mainboard),
            Chip(name, cores or None, await dcmi.optional("memory_mib", witness), variant.strip() or None),
            await dcmi.optional("version", "driver") or await dcmi.optional("version", "dcmi"),
        )

    async def _device(self, dcmi: DcmiProcess, logical_id: LogicalId) -> Device | None:
        physical_id = await dcmi.optional("number", "get_chip_phy_id_by_dev_id", logical_id)
        if physical_id is None:
            return None
        health = await dcmi.optional("number", "get_device_health", logical_id)
        healthy = health is not None and health <= _WORST_USABLE_HEALTH and self._host.exists(device_node(logical_id))
        # A card without UB links has no URMA device, or fails the call.
        urma_devices = await dcmi.optional("number", "get_urma_device_cnt", logical_id) or 0
        eids: list[str] = []
        for index in range(min(urma_devices, _MAX_URMA_DEVICES)):
            eids += await dcmi.optional("eids", logical_id, index) or []
        return Device(PhysicalId(physical_id), logical_id, tuple(eids), healthy, await self._numa(dcmi, logical_id))

    async def _numa(self, dcmi: DcmiProcess, logical_id: LogicalId) -> int | None:
        if cpus := await dcmi.optional("cpu_list", logical_id):
            for node in self._host.path("/sys/devices/system/node").glob("node[0-9]*/cpulist"):
                if node.read_text().strip() == cpus:
                    return int(node.parent.name.removeprefix("node"))
        address = await dcmi.optional("pci_address", logical_id)
        text = self._host.read(f"/sys/bus/pci/devices/{address}/numa_node") if address else None
        return int(text) if text and int(text) >= 0 else None


async def _mainboard(dcmi: DcmiProcess, devices: list[Device]) -> int:
    for device in devices:
        mainboard: int | None = await dcmi.optional("number", "get_mainboard_id", device.logical_id)
        if mainboard is not None and mainboard != _INVALID:
            return mainboard
    raise DriverError(Reason.DRIVER_ERROR, "No NPU gives a valid mainboard id. Check `npu-smi info` on the node.")


async def _position(dcmi: DcmiProcess, device: LogicalId, mainboard: int) -> Position:
    board = products.BOARDS.get(mainboard)
    if board is not None and board.family in products.CARDS:
        return Position()
    try:
        info = await dcmi.call("super_pod", device)
    except CallFailed as failure:
        # Taking a passing failure for "in no super pod" would rename the node's instances.
        if board is not None and board.fabric_entities and failure.code not in (_NOT_SUPPORTED, NO_SYMBOL):
            raise
        return Position()
    valid = {key: value for key, value in info.items() if value != _INVALID}
    return Position(
        valid.get("id") if "size" in valid else None,
        valid.get("server_index"),
        valid.get("chassis_id") if info["type"] in _RACKED_TYPES else None,
        stacked=info["type"] == _STACKED_TYPE,
    )
