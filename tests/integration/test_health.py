"""From a driver's fault to kubelet, through the agent's real loops and a real socket."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

import pytest

from a5_operator.agent.config import Config
from a5_operator.agent.deviceplugin.plugin import DevicePlugin
from a5_operator.agent.deviceplugin.registration import Registration
from a5_operator.agent.hardware.health_file import HealthFile
from a5_operator.agent.hardware.health_monitor import HealthMonitor
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.agent.prepare.store import Store
from a5_operator.drivers import simulated
from a5_operator.drivers.base import DriverError
from a5_operator.drivers.dcmi import DcmiDriver
from a5_operator.fabric.faults import Alarm, Severity
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.health import admin_requests
from a5_operator.kube.notifier import Notifier
from a5_operator.sandbox import waiting
from a5_operator.sandbox.device_manager import DeviceManager
from tests.support.fake_host import Machine, logical_id

NEVER = 3600
CRITICAL = {"npu": 3, "code": "80E01801"}


async def nothing():
    pass


async def eventually(condition, what):
    async def probe():
        return condition()

    await waiting.until(probe, what, 30)


class Rig:
    def __init__(self, node, state):
        self.node, self.state = node, state

    def simulate(self, **fields):
        self.node.write(
            simulated.PATH, SimulatedNode(product=Product.POD_950).model_copy(update=fields).model_dump_json()
        )

    @contextlib.asynccontextmanager
    async def agent(self, real=False, poll=NEVER, deadline=5, **health):
        config, changed, host = Config(poll_seconds=poll, health=health), Notifier(), self.node.host
        driver = DcmiDriver(host, deadline) if real else simulated.SimulatedDriver(host)
        self.inventory = Inventory("node-a", config, host, changed)
        self.monitor = HealthMonitor(config, HealthFile(self.state, config.state_directory), driver, self.inventory)
        self.monitor.set_allocated(frozenset())
        servicer = DevicePlugin(config, host, self.inventory, Store(self.state), None, changed, None)
        with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path is limited to 107 bytes.
            self.kubelet = DeviceManager(Path(short), nothing)
            await self.kubelet.start()
            registration = Registration(Path(short) / "device-plugins", servicer, changed)
            tasks = [asyncio.create_task(work) for work in (self.monitor.run(nothing), registration.run())]
            try:
                yield
            finally:
                ended = [task.exception() for task in tasks if task.done()]
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
                await driver.close()
                await self.kubelet.stop()
                assert not ended

    async def shows(self, *faults, out=(), npus=8):
        """Waits until these are the faults, as NPU, code and a ! if it disrupts, and kubelet lacks just `out`."""

        def state():
            found = [f"{fault.npu} {fault.code}{'!' * fault.disrupts}" for fault in self.inventory.faults]
            unhealthy = sorted(int(name[4:]) for name in self.kubelet.health if name not in self.kubelet.healthy)
            return found, unhealthy, len(self.kubelet.health)

        try:
            await eventually(lambda: state() == (list(faults), list(out), npus), "health")
        finally:
            assert state() == (list(faults), list(out), npus)
        return self.inventory.faults


@pytest.fixture
def rig(node, tmp_path):
    return Rig(node, tmp_path)


async def test_a_simulated_fault_comes_and_goes_by_events_alone(rig):
    rig.simulate()
    async with rig.agent():
        await rig.shows()
        rig.simulate(faults=[CRITICAL, {"npu": 1, "code": "0x80e01805", "severity": "Minor"}])
        await rig.shows("1 80E01805", "3 80E01801!", out=[3])
        assert rig.inventory.facts.status.summary.healthy == 7
        rig.simulate(ports_down={2: ["UBoE"], 4: ["UB"]}, hung=[5], dropped=[6])
        faults = await rig.shows("2 81078607", "4 81B18603!", "5 NoAnswer", "6 40F84E00!", out=[4, 5, 6])
        assert [fault.network for fault in faults] == ["UBoE", "UB", None, None]
        assert faults[1].message == "A UB port is down (minor)."
        rig.simulate()
        await rig.shows()


async def test_a_lost_raise_and_a_lost_recovery_are_repaired_by_polling(rig):
    rig.simulate()
    async with rig.agent(poll=0.1):
        await rig.shows()
        rig.simulate(faults=[CRITICAL], lose_events=True)
        await rig.shows("3 80E01801!", out=[3])
        rig.simulate(lose_events=True)
        await rig.shows()


async def test_the_simulated_mcu_raises_no_event_and_its_code_has_no_severity(rig):
    rig.simulate(faults=[CRITICAL, {"npu": 1, "code": "A001", "severity": "major", "mcu": True}])
    driver = simulated.SimulatedDriver(rig.node.host)
    async with contextlib.aclosing(driver.events()) as events:
        assert [event.alarm.code for event in await anext(events)] == [0x80E01801]
    vitals = (await driver.read()).hardware.devices[1].vitals
    assert (vitals.alarms, vitals.health) == ((Alarm(0xA001),), Severity.MAJOR)


async def test_a_flapping_npu_is_counted_and_quarantined_across_restarts(rig):
    async def flap(*after):
        rig.simulate(faults=[CRITICAL])
        await rig.shows("3 80E01801!", *after, out=[3])
        rig.simulate()
        return await rig.shows(*after, out=[3] if after else [])

    rig.simulate()
    async with rig.agent():
        await flap()
    async with rig.agent():
        await flap()
        faults = await flap("3 Flapping")
    async with rig.agent():
        assert await rig.shows("3 Flapping", out=[3]) == faults
        rig.monitor.set_annotations(
            {f"{admin_requests.RELEASE}3": "first", f"{admin_requests.QUARANTINE}5": "loud fan"}
        )
        await rig.shows("5 Quarantined", out=[5])
    async with rig.agent():  # The API server is away.
        assert "loud fan" in (await rig.shows("5 Quarantined", out=[5]))[0].message


@pytest.mark.parametrize("state", ["not-ready", "hung"])
async def test_a_restart_on_a_failing_driver_neither_forgets_nor_invents(rig, state):
    rig.simulate()
    async with rig.agent():
        await rig.shows()
        levels = rig.inventory.facts.status.npus[6].levels
        rig.simulate(faults=[CRITICAL], missing=[6])
        before = await rig.shows("3 80E01801!", "6 40F84E00!", out=[3, 6])
    rig.simulate(driver=state)
    async with rig.agent():
        assert (await rig.shows("None DriverError", "3 80E01801!", "6 40F84E00!", npus=0))[1:] == before
        rig.simulate(missing=[2, 6])
        assert (await rig.shows("2 Missing", "6 40F84E00!", out=[2, 6]))[1] == before[1]
        assert rig.inventory.facts.status.npus[6].levels == levels
        rig.simulate()
        await rig.shows()


async def test_bad_files_are_reported_and_stop_nothing_and_an_idle_agent_writes_nothing(rig):
    file = rig.state / "health.json"
    file.write_text('{"version": 1, "npus": {"3"')
    rig.simulate(faults=[CRITICAL], missing=[7])
    async with rig.agent(poll=0.01, faultCode="{]"):
        await rig.shows("None Missing", "3 80E01801!", out=[3], npus=7)
        first, second = (message for _, message in rig.inventory.ignored)
        assert "health.faultCode: is neither JSON nor YAML" in first and "health.json could not be read" in second
        await eventually(file.exists, "the file")
        written = file.stat()
        (rig.state / "health.json.damaged").unlink()
        await eventually(lambda: len(rig.inventory.ignored) == 1, "another poll")
    assert file.stat().st_mtime_ns == written.st_mtime_ns


async def test_a_simulated_reset_mends_an_idle_npu_and_spares_a_busy_one(rig):
    rig.simulate(faults=[{"npu": npu, "code": "80E18005"} for npu in (1, 2)], processes={2: [4242]})
    async with rig.agent(hotReset={"enabled": True, "idleSeconds": 0}, foreignProcessSeconds=0.1):
        assert "4242" in (await rig.shows("2 80E18005!", "2 ForeignProcess", out=[2]))[1].message


async def test_the_librarys_events_reach_kubelet_without_a_poll(rig, node):
    node.install_driver().plug(Machine())
    async with rig.agent(real=True):
        await eventually(node.beside("subscribed").exists, "a subscription")
        node.announce(5, "80C98008", assertion=2)  # A one-off is in no list, so only its event can tell.
        assert (await rig.shows("5 80C98008!", out=[5]))[0].message == "stand-in fault (minor)."
        node.plug(Machine(alarms=[(3, "80E01801")])).announce(3, "80E01801")
        await rig.shows("3 80E01801!", "5 80C98008!", out=[3, 5])
        node.announce(3, "80E01801", assertion=0)  # Before the code leaves the list.
        node.plug(Machine())
        await rig.shows("5 80C98008!", out=[5])


async def test_a_lone_dead_ub_port_takes_its_npu_out_though_the_driver_calls_it_minor(rig, node):
    node.install_driver().plug(Machine(alarms=[(3, "81B18603")]))
    async with rig.agent(real=True):
        (fault,) = await rig.shows("3 81B18603!", out=[3])
        assert (fault.level, fault.message) == ("SeparateNPU", "stand-in fault (minor).")
        await eventually(node.beside("subscribed").exists, "a subscription")
        node.plug(Machine(alarms=[(npu, "81B18603") for npu in range(8)])).announce(7, "81B18603")
        await rig.shows(*(f"{npu} 81B18603" for npu in range(8)))


async def test_a_code_of_the_mcu_is_found_and_outlasts_events_and_failed_calls(rig, node):
    mcu, chip = [(2, "A001", 2)], [(2, "80E01805")]
    node.install_driver().plug(Machine(mcu_alarms=mcu))
    async with rig.agent(real=True, poll=0.1):
        (before,) = await rig.shows("2 0000A001!", out=[2])
        node.plug(Machine(mcu_alarms=mcu, alarms=chip, faults=[f"mcu_silent {logical_id(2)}"])).announce(*chip[0])
        await rig.shows("2 0000A001!", "2 80E01805", "2 NoAnswer", out=[2])
        node.plug(Machine(mcu_alarms=mcu)).announce(*chip[0], assertion=0)
        assert await rig.shows("2 0000A001!", out=[2]) == (before,)
        node.plug(Machine())
        await rig.shows()


@pytest.mark.parametrize("lacking", [[], ["fail dcmiv2_get_device_current_fault_event -8255"]], ids=["events", "codes"])
async def test_the_library_is_not_ready_at_start_and_then_loses_every_event(rig, node, lacking):
    node.install_driver().plug(Machine(faults=["fail dcmiv2_get_device_health -8012"]))
    async with rig.agent(real=True, poll=0.1, foreignProcessSeconds=0):
        assert "not ready" in (await rig.shows("None DriverError", npus=0))[0].message
        node.plug(Machine(faults=lacking, alarms=[(1, "80E01805"), (3, "80E01801")]))
        await rig.shows("1 80E01805", "3 80E01801!", out=[3])
        node.plug(Machine(faults=[*lacking, f"process {logical_id(0)} 77"], absent=[4], health={2: 2}))
        await rig.shows("0 ForeignProcess", "2 BadHealth", "4 40F84E00!", out=[0, 2, 4])
        node.plug(Machine(faults=lacking))
        await rig.shows()


async def test_one_hung_npu_hides_no_other_and_a_hung_driver_evicts_nothing(rig, node):
    node.install_driver().plug(Machine(alarms=[(1, "80E01801")]))
    async with rig.agent(real=True, poll=0.1, deadline=1):
        await rig.shows("1 80E01801!", out=[1])
        node.plug(Machine(faults=[f"stuck {logical_id(1)}"], alarms=[(6, "80E01801")]))
        await rig.shows("1 80E01801!", "1 NoAnswer", "6 80E01801!", out=[1, 6])
        node.plug(Machine(alarms=[(6, "80E01801")]))
        await rig.shows("6 80E01801!", out=[6])
        node.plug(Machine(faults=["hang dcmiv2_get_device_list"], alarms=[(6, "80E01801")]))
        await rig.shows("None DriverError", "6 80E01801!", out=range(8))
        node.plug(Machine())
        await rig.shows()


async def test_resets_are_in_band_of_one_chip_and_their_budget_survives_a_restart(rig, node):
    node.install_driver().plug(Machine(alarms=[(3, "80E18005"), (4, "80E01801")]))
    for _ in range(2):
        async with rig.agent(real=True, deadline=2, hotReset={"enabled": True, "idleSeconds": 0, "attempts": 1}):
            await rig.shows("3 80E18005!", "3 ResetsSpent", "4 80E01801!", out=[3, 4])
    with pytest.raises(DriverError, match="-8001"):
        await DcmiDriver(node.host).reset(0xFF)
    assert node.beside("resets").read_text() == f"{logical_id(3)} 1\n"
