"""The kubelet stand-in copes with plugins that report or go at an unlucky moment."""

import asyncio
import itertools
import tempfile
from ipaddress import IPv4Address
from pathlib import Path
from types import SimpleNamespace

import pytest

from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2, deviceplugin_pb2_grpc
from a5_operator.agent.dra.protocol import dra_pb2, dra_pb2_grpc
from a5_operator.agent.kubelet import sockets
from a5_operator.api import keys
from a5_operator.sandbox.device_manager import DeviceError, DeviceManager, Endpoint, Grant
from a5_operator.sandbox.kubelet import Kubelet
from a5_operator.sandbox.plugin_watcher import PluginError, PluginWatcher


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


async def test_a_call_on_a_channel_that_has_just_closed_fails_like_any_other(tmp_path):
    async with sockets.channel(tmp_path / "plugin.sock") as channel:
        endpoint, watcher = Endpoint(keys.RESOURCE, None), PluginWatcher("node", tmp_path, None)
        endpoint._plugin = deviceplugin_pb2_grpc.DevicePluginStub(channel)
        watcher._plugins.append(
            SimpleNamespace(driver=keys.DRA_DRIVER, stub=dra_pb2_grpc.DRAPluginStub(channel), connected=True)
        )
    with pytest.raises(DeviceError, match="has closed"):
        await endpoint.call("Allocate", deviceplugin_pb2.AllocateRequest())
    with pytest.raises(PluginError, match="has closed"):
        await watcher.call(keys.DRA_DRIVER, "NodePrepareResources", dra_pb2.ClaimsRequest())


async def test_no_container_starts_unheld_until_a_restarted_kubelet_has_admitted_its_pods_again():
    grant = Grant({keys.RESOURCE: ["npu-0"]}, deviceplugin_pb2.ContainerEdits(), True)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path is limited to 107 bytes.
        devices = DeviceManager(Path(short), None)
        await devices.start()
        await devices.stop()
        with pytest.raises(DeviceError, match="kubelet is restarting"):
            await devices.pre_start(grant)
        await devices.start()
        assert not await devices.pre_start(grant), "no plugin has registered yet"
        await devices.stop()
