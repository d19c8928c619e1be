"""The driver under the chart's simulate.product."""

import pytest

from a5_operator.agent.config import Config
from a5_operator.api.reasons import Reason
from a5_operator.drivers import simulated
from a5_operator.drivers.base import DriverError
from a5_operator.errors import UserError
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.fabric.telemetry import Quantity

CLUSTER = Config.model_validate({"simulate": {"product": "950-SuperPod-Atlas-8", "rackNodes": 2}}).simulate


def driver_of(node, indexes):
    async def invent():
        if not indexes:
            raise UserError("the API server does not answer")
        return CLUSTER.node(indexes.pop())

    return simulated.SimulatedDriver(node.host, invent)


async def test_it_waits_for_an_index_keeps_it_and_gives_way_to_a_file(node):
    indexes = []
    driver = driver_of(node, indexes)
    with pytest.raises(DriverError, match="no index yet: the API server"):
        await driver.read()
    indexes += [6, 5]
    for _ in range(2):
        position = (await driver.read()).hardware.position
        assert (position.server_index, position.rack_id) == (5, 2)
    node.write(simulated.PATH, SimulatedNode(product=Product.PLAIN_350_16).model_dump_json())
    assert len((await driver.read()).hardware.devices) == 16


@pytest.mark.parametrize("path", ["/usr/local/Ascend/driver/lib64/driver/libdcmi.so", "/dev/davinci_manager"])
async def test_it_refuses_a_node_that_has_the_real_driver(node, path):
    node.write(path)
    indexes = [0]
    with pytest.raises(DriverError, match=f"{path}.*simulate.product") as caught:
        await driver_of(node, indexes).read()
    assert (caught.value.reason, indexes) == (Reason.REAL_HARDWARE, [0])


async def test_a_simulated_npu_has_every_quantity_and_is_busy_while_it_is_held(node):
    driver = driver_of(node, [0])
    await driver.read()
    held, free = (await driver.measure({0: True, 1: False})).values()
    assert held.keys() == free.keys() == set(Quantity)
    assert held[Quantity.AI_CORE_PERCENT] > free[Quantity.AI_CORE_PERCENT] == 0
