"""What the agent may expect of every driver."""

import asyncio
import contextlib

import pytest

from a5_operator.api.reasons import Reason
from a5_operator.drivers import choice, simulated
from a5_operator.drivers.base import DriverError
from a5_operator.drivers.dcmi import DcmiDriver
from a5_operator.fabric import products, rootinfo
from a5_operator.fabric.levels import Network
from a5_operator.fabric.products import Family, Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.ranktable import check
from tests.support import nodes
from tests.support.fake_host import Machine, logical_id
from tests.support.health import monitored_inventory


def provide(node, name, complete=True):
    """Give the node an Atlas 950 that this driver can see. If not complete, npu-2 has no UB addresses yet."""
    without = {} if complete else {2: (Network.MESH, Network.UB)}
    if name == "simulated":
        node.write(simulated.PATH, SimulatedNode(product=Product.POD_950, without=without).model_dump_json())
        return
    node.install_driver().plug(Machine(no_eids=tuple(without)))
    if name == "rootinfo":
        node.write(rootinfo.PATH, rootinfo.render(nodes.fabric(without=without), products.topology_path(Family.POD)))


@pytest.fixture(params=["dcmi", "rootinfo", "simulated"])
def name(request):
    return request.param


@pytest.fixture
async def driver(name, node):
    driver = choice.open_driver(name, node.host, "node-a")
    yield driver
    await driver.close()


async def test_it_reports_each_npu_once_and_the_same_each_time(name, node, driver):
    provide(node, name)
    reading = await driver.read()
    devices = reading.hardware.devices
    assert (reading.source, reading.hardware.expected_devices) == (name, 8)
    assert [device.physical_id for device in devices] == list(range(8))
    assert len({device.logical_id for device in devices if device.healthy}) == 8
    assert any(device.logical_id != device.physical_id for device in devices)
    assert await driver.read() == reading


async def test_no_driver_is_an_error_until_there_is_one(name, node, driver):
    with pytest.raises(DriverError) as caught:
        await driver.read()
    assert caught.value.reason == Reason.NO_DRIVER
    provide(node, name)
    assert len((await driver.read()).hardware.devices) == 8


async def test_it_reads_again_after_a_close_or_a_cancelled_read(name, node, driver):
    provide(node, name)
    reading = await driver.read()
    cancelled = asyncio.create_task(driver.read())
    await asyncio.sleep(0)
    cancelled.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await cancelled
    assert await driver.read() == reading
    await driver.close()
    assert await driver.read() == reading


async def test_addresses_that_come_late_end_in_a_linked_table(name, node, driver):
    inventory, monitor = monitored_inventory(node.host, driver)
    provide(node, name, complete=False)
    await monitor.poll()
    assert not inventory.facts.fabric.npus[2].has(Network.UB)
    provide(node, name)
    await monitor.poll()
    assert inventory.facts.status.product == Product.POD_950
    table = nodes.table_of([inventory.facts.fabric])
    assert check.check(table.data, nodes.topology(Product.POD_950)).links.by_layer[1] == 56


def with_share_mode(node, name, supported=True, process=False):
    """`process` stands for a container that has npu-3 open."""
    if name == "simulated":
        hardware = SimulatedNode(product=Product.POD_950, has_share_mode=supported, processes={3: (77,) * process})
        node.write(simulated.PATH, hardware.model_dump_json())
        return
    lines = [f"process {logical_id(3)} 77"] * process
    lines += [f"fail dcmiv2_{verb}_device_share_enable -8255" for verb in ("get", "set") if not supported]
    node.plug(Machine(faults=tuple(lines)))


async def logical_ids(driver):
    return [device.logical_id for device in (await driver.read()).hardware.devices]


@pytest.mark.parametrize("name", ["dcmi", "simulated"])
async def test_share_mode_is_set_for_one_npu_and_not_while_a_container_has_it(name, node, driver):
    provide(node, name)
    devices = await logical_ids(driver)
    await driver.set_share_mode(devices[3], True)
    assert [await driver.share_mode(device) for device in devices] == [npu == 3 for npu in range(8)]

    with_share_mode(node, name, process=True)
    await driver.set_share_mode(devices[3], True)
    with pytest.raises(DriverError, match="while a container has the NPU open") as caught:
        await driver.set_share_mode(devices[3], False)
    assert caught.value.reason == Reason.SHARE_MODE_REFUSED and await driver.share_mode(devices[3])

    with_share_mode(node, name)
    await driver.set_share_mode(devices[3], False)
    assert not await driver.share_mode(devices[3])


@pytest.mark.parametrize("name", ["dcmi", "simulated"])
async def test_a_reset_clears_share_mode(name, node):
    provide(node, name)
    driver = DcmiDriver(node.host, deadline=2) if name == "dcmi" else simulated.SimulatedDriver(node.host)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(driver.close)
        device = (await logical_ids(driver))[3]
        await driver.set_share_mode(device, True)
        await driver.reset(device)
        assert not await driver.share_mode(device)


async def test_a_driver_without_share_mode_reads_it_as_off_and_refuses_it(name, node, driver):
    provide(node, name)
    with_share_mode(node, name, supported=False)
    device = (await logical_ids(driver))[3]
    assert not await driver.share_mode(device)
    with pytest.raises(DriverError) as caught:
        await driver.set_share_mode(device, True)
    assert caught.value.reason == Reason.SHARE_MODE_REFUSED
