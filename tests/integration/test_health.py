"""From a driver's fault to kubelet, through the agent's real loops and a real socket."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

import pytest

from a5_operator.agent.config import Config
from a5_operator.agent.plugin import DevicePlugin
from a5_operator.agent.registration import Registration
from a5_operator.agent.warden import Warden
from a5_operator.drivers import simulated
from a5_operator.drivers.dcmi import DcmiDriver
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube.pulse import Pulse
from a5_operator.sandbox import waiting
from a5_operator.sandbox.device_manager import DeviceManager

NEVER = 3600
CRITICAL = {"npu": 3, "code": "8C084E00", "severity": "critical"}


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
        config, changed, host = Config(poll_seconds=poll, health=health), Pulse(), self.node.host
        driver = DcmiDriver(host, deadline) if real else simulated.SimulatedDriver(host)
        self.warden = Warden("node-a", config, host, self.state, driver, changed)
        self.inventory = self.warden.inventory
        self.warden.see_pods(frozenset())
        servicer = DevicePlugin(config, host, self.inventory, None, None, changed, None)
        with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path is limited to 107 bytes.
            self.kubelet = DeviceManager(Path(short), nothing)
            await self.kubelet.start()
            registration = Registration(Path(short) / "device-plugins", servicer, changed)
            tasks = [asyncio.create_task(work) for work in (self.warden.run(nothing), registration.run())]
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
        await rig.shows("1 80E01805", "3 8C084E00!", out=[3])
        assert rig.inventory.facts.status.summary.healthy == 7
        rig.simulate(ports_down={2: ["UBoE"], 4: ["UB"]}, hung=[5], dropped=[6])
        faults = await rig.shows("2 81078607", "4 81B18603!", "5 NoAnswer", "6 40F84E00!", out=[4, 5, 6])
        assert [fault.network for fault in faults] == ["UBoE", "UB", None, None]
        rig.simulate()
        await rig.shows()
