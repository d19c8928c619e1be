"""The agent's endpoint over HTTP, on a host that has the stand-in driver."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import aiohttp
import psutil
import pytest

from a5_operator.agent import endpoint, exporter
from a5_operator.agent.kubelet.allocations import Container
from a5_operator.agent.pod_metrics import PodMetrics
from a5_operator.api import meta
from a5_operator.api.reasons import Reason
from a5_operator.drivers.dcmi import DcmiDriver
from a5_operator.sandbox import waiting
from tests.support import prometheus
from tests.support.fake_host import Machine, logical_id
from tests.support.health import monitored_inventory

LOADED = (f"load {logical_id(3)} 80",)
HOLDER = {"namespace": "team", "pod_name": "train-0", "container_name": "main"}
NPU_3 = {
    "health_status": 1,
    "name": 1,
    "utilization": 80,
    "vector_utilization": 40,
    "cube_utilization": 20,
    "overall_utilization": 10,
    "hbm_utilization": 5,
    "temperature": 53,
    "power": 234.5,
    "voltage": 0.85,
    "aicore_current_freq": 1650,
    "hbm_total_memory": 131072,
    "hbm_used_memory": 7,
    "hbm_temperature": 38,
    "hbm_bandwidth_utilization": 9,
    "hbm_ecc_single_bit_error_cnt": 11,
    "hbm_ecc_double_bit_error_cnt": 12,
    "hbm_ecc_total_single_bit_error_cnt": 13,
    "hbm_ecc_total_double_bit_error_cnt": 14,
    "hbm_ecc_single_bit_isolated_pages_cnt": 15,
    "hbm_ecc_double_bit_isolated_pages_cnt": 16,
}


@contextlib.asynccontextmanager
async def serving(node, taken=None, deadline=5.0):
    """`taken` is a socket that has the port."""
    driver = DcmiDriver(node.host, deadline)
    inventory, monitor = monitored_inventory(node.host, driver)
    tracker = SimpleNamespace(containers={3: Container(*HOLDER.values())}, shares={})
    source = exporter.Exporter(driver, inventory, tracker, SimpleNamespace(failure=None), PodMetrics())
    await monitor.poll()
    with contextlib.nullcontext(taken) if taken else socket.create_server(("127.0.0.1", 0)) as bound:
        address = bound.getsockname()
    task = asyncio.create_task(endpoint.run(*address, source, lambda: None))

    async def attempt():
        with contextlib.suppress(aiohttp.ClientConnectorError):
            return await prometheus.scrape(*address)

    try:
        yield SimpleNamespace(
            scrape=lambda: waiting.until(attempt, "the endpoint", 30), inventory=inventory, monitor=monitor
        )
    finally:
        task.cancel()
        await asyncio.wait([task])
        await driver.close()


def of_npu(scraped, npu):
    found = (s for s in scraped.samples if s.name.startswith("npu_chip_info_") and s.labels["id"] == str(npu))
    return {sample.name.removeprefix("npu_chip_info_"): sample.value for sample in found}


async def test_it_exports_each_quantity_in_npu_exporters_unit_with_its_holder(node, monkeypatch):
    monkeypatch.setattr(exporter, "_WAIT_SECONDS", 60)
    node.install_driver().plug(Machine(faults=LOADED, alarms=((5, "8C084E00"), (5, "80E01801"))))
    async with serving(node) as agent:
        scraped = await agent.scrape()
    assert of_npu(scraped, 3) == NPU_3
    (used,) = scraped.all("container_npu_utilization")
    assert (used.value, used.labels) == (80, HOLDER | {"id": "3", "model_name": "Ascend950DT_9591"})
    assert len(scraped.all("npu_chip_info_power", namespace="", pod_name="")) == 7
    faulty = of_npu(scraped, 5)
    assert (faulty["health_status"], faulty["error_code"], faulty["error_code_1"]) == (0, 0x8C084E00, 0x80E01801)
    assert scraped.value("a5_npu_fault", id="5", code="8C084E00") == 1
    assert [scraped.value(f"machine{kind}_npu_nums") for kind in ("", "_healthy", "_unhealthy")] == [8, 7, 1]
    prometheus.lint(scraped)


@pytest.mark.parametrize(
    ("trouble", "lost"),
    [
        ("fail dcmiv2_get_device_multi_utilization_rate -8255", ()),
        ("fail dcmiv2_get_device_power_info -8005", ("power",)),
        ("crash dcmiv2_get_device_voltage", ("voltage",)),
        ("hang dcmiv2_get_device_temperature", ("temperature",)),
        (f"load {logical_id(3)} 65535", tuple(name for name in NPU_3 if "utilization" in name and "band" not in name)),
    ],
)
async def test_a_call_that_fails_loses_its_own_series_and_nothing_else(node, monkeypatch, trouble, lost):
    monkeypatch.setattr(exporter, "_WAIT_SECONDS", 60)
    node.install_driver().plug(Machine(npus=4, absent=(0, 1, 2), faults=(*LOADED, trouble)))
    async with serving(node, deadline=2 if "hang" in trouble else 5) as agent:
        assert of_npu(await agent.scrape(), 3) == {name: value for name, value in NPU_3.items() if name not in lost}
        await agent.monitor.poll()
        assert [device.healthy for device in agent.inventory.facts.hardware.devices if device.physical_id == 3] == [
            True
        ]


async def test_a_scrape_does_not_wait_for_a_driver_that_hangs(node, monkeypatch):
    monkeypatch.setattr(exporter, "_WAIT_SECONDS", 0.05)
    node.install_driver().plug(Machine(faults=("hang dcmiv2_get_device_temperature",)))
    async with serving(node, deadline=3600) as agent:
        assert of_npu(await agent.scrape(), 3) == {"name": 1, "health_status": 1}


async def test_the_driver_is_measured_only_for_a_scrape_and_once_for_several(node, monkeypatch):
    monkeypatch.setattr(exporter, "_WAIT_SECONDS", 60)
    monkeypatch.setattr(exporter, "_FRESH_SECONDS", 3600)
    node.install_driver().plug(Machine(faults=LOADED))
    others = set(psutil.Process().children())
    async with serving(node) as agent:
        assert len(set(psutil.Process().children()) - others) == 1
        await asyncio.gather(agent.scrape(), agent.scrape())
        assert len(set(psutil.Process().children()) - others) == 2
        node.plug(Machine())
        assert of_npu(await agent.scrape(), 3)["utilization"] == 80
        monkeypatch.setattr(exporter, "_FRESH_SECONDS", 0)
        assert of_npu(await agent.scrape(), 3)["utilization"] == 0
    assert set(psutil.Process().children()) <= others


async def test_it_waits_for_a_port_that_is_taken_and_serves_a_node_without_npus(node, monkeypatch, caplog):
    async def complained():
        return "agent.metricsPort" in caplog.text

    monkeypatch.setattr(endpoint, "_RETRY_SECONDS", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        async with serving(node, taken) as agent:
            await waiting.until(complained, "a warning", 30)
            taken.close()
            scraped = await agent.scrape()
    assert [(s.labels, s.value) for s in scraped.all("a5_agent_serving")] == [({"reason": "NoDriver"}, 0)]
    assert [sample.value for sample in scraped.all("machine_npu_nums")] == [0]


@pytest.mark.parametrize(
    ("has_npus", "hardware", "registration", "ready"),
    [
        (False, None, Reason.NOT_REGISTERED, False),
        (False, Reason.NO_DRIVER, Reason.NOT_REGISTERED, True),
        (False, Reason.DRIVER_ERROR, Reason.NOT_REGISTERED, True),
        (True, None, Reason.NOT_REGISTERED, False),
        (True, None, Reason.OTHER_PLUGIN, True),
        (True, Reason.DRIVER_ERROR, None, True),
        (True, None, None, True),
    ],
)
def test_a_rollout_does_not_wait_for_the_nodes_own_troubles(has_npus, hardware, registration, ready):
    failures = (reason and meta.condition("Ready", False, reason, "why") for reason in (hardware, registration))
    assert (endpoint.unready(has_npus, *failures) is None) == ready
