"""The kubelet stand-in reports its device plugins' lists on the Node."""

import asyncio
import itertools
from ipaddress import IPv4Address
from types import SimpleNamespace

from a5_operator.api import keys
from a5_operator.sandbox.kubelet import Kubelet


async def test_a_slow_report_for_one_plugin_does_not_undo_a_later_one_for_the_other(tmp_path):
    written, is_in_flight, may_land = [], asyncio.Event(), asyncio.Event()

    async def patch(_, body):
        if not is_in_flight.is_set():
            is_in_flight.set()
            await may_land.wait()
        written.append(body["status"]["allocatable"][keys.RESOURCE])

    runtime = SimpleNamespace(client=SimpleNamespace(patch=patch))
    kubelet = Kubelet("node", tmp_path, runtime, itertools.repeat(IPv4Address("127.0.0.1")))
    whole = kubelet.devices.endpoints[keys.RESOURCE]
    whole.registrations = 1
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(kubelet._advertise())
        await is_in_flight.wait()
        whole.health = {"npu-0": "Healthy"}
        tasks.create_task(kubelet._advertise())
        asyncio.get_running_loop().call_soon(may_land.set)
    assert written == ["0", "1"]
