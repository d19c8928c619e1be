"""The driver's ping mesh through a compiled stand-in, host probes on loopback, the prober, and the record."""

import json
import socket

import pytest

from a5_operator.agent.hardware.inventory import Facts
from a5_operator.agent.prober import Prober
from a5_operator.api import snapshot
from a5_operator.api.network import LevelState
from a5_operator.drivers import host_ping
from a5_operator.drivers.host import Host
from a5_operator.drivers.ping import PingRequest
from a5_operator.drivers.ubping import UbPinger
from a5_operator.fabric import discovery, wiring
from a5_operator.fabric.levels import Network
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.netfault import schedule
from a5_operator.netfault.pairs import Pair, Route, Sample
from tests.support import driver_stack, links
from tests.support.cli import a5ctl
from tests.support.fake_host import FakeHost

pytestmark = pytest.mark.usefixtures("forked_a5ctl")

LIBRARY = "usr/local/Ascend/driver/lib64/driver/libdcmi.so"
A, B, C = (Pair(Network.UB, "a", npu, "0", "b", peer) for npu, peer in ((0, 0), (0, 1), (1, 1)))
ROUTES = {pair: Route(f"{pair.npu + 1:032x}", f"{number + 16:032x}") for number, pair in enumerate((A, B, C))}
ORDER = PingRequest(ROUTES, {0: 5, 1: 2}, 10)
FINE = Sample(100, 0, 286)


@pytest.fixture
async def pinger(tmp_path, monkeypatch):
    monkeypatch.setenv("UBPING_STAND_IN", str(tmp_path))
    FakeHost(tmp_path).install_driver().write(LIBRARY, driver_stack.library("ubping/libdcmi.so").read_bytes())
    (tmp_path / "script").touch()
    yield (opened := UbPinger(Host(tmp_path), deadline=2))
    await opened.close()


async def test_the_mesh_is_started_read_restarted_after_a_reset_and_stopped(pinger, tmp_path):
    (tmp_path / "script").write_text("dead " + "0000:" * 7 + "0011\n")
    (tmp_path / "task-5").write_text("an earlier agent's")
    assert (await pinger.measure(ORDER)).samples == {}
    assert (await pinger.measure(ORDER)).samples == {A: FINE, B: Sample(100, 100, None), C: FINE}
    (tmp_path / "task-2").unlink()
    assert C not in (await pinger.measure(ORDER)).samples
    assert C in (await pinger.measure(ORDER)).samples
    await pinger.measure(PingRequest({C: ROUTES[C]}, ORDER.logical_ids, 10))
    assert [task.name for task in tmp_path.glob("task-*")] == ["task-2"]
    await pinger.close()
    assert not list(tmp_path.glob("task-*"))


async def test_counts_that_pile_up_are_cleared_by_a_restart(pinger, tmp_path):
    await pinger.measure(ORDER)
    (tmp_path / "script").write_text("rounds 20\nfail dcmiv2_stop_ubping_mesh 5 -1\n")
    assert "dcmiv2_stop_ubping_mesh" in (await pinger.measure(ORDER)).trouble[Network.UB][1]


@pytest.mark.parametrize(
    ("script", "state", "words"),
    [
        ("fail dcmiv2_start_ubping_mesh {} -8255", LevelState.NOT_SUPPORTED, "not support dcmiv2_start_ubping_mesh"),
        ("fail dcmiv2_get_ubping_mesh_state {} -8002", LevelState.FAILED, "-8002"),
        ("ignore dcmiv2_start_ubping_mesh {}", LevelState.FAILED, "started no task"),
    ],
)
async def test_a_driver_that_refuses_gives_no_sample(pinger, tmp_path, script, state, words):
    (tmp_path / "script").write_text(f"{script.format(5)}\n{script.format(2)}\n")
    found = await pinger.measure(ORDER)
    assert not found.samples and found.trouble[Network.UB][0] is state and words in found.trouble[Network.UB][1]


async def test_a_driver_without_the_calls_is_not_supported(pinger, tmp_path):
    (tmp_path / LIBRARY).write_bytes(driver_stack.library("old/libdcmi.so").read_bytes())
    assert (await pinger.measure(ORDER)).trouble[Network.UB][0] is LevelState.NOT_SUPPORTED


async def test_a_hung_npu_costs_only_its_own_pairs(pinger, tmp_path):
    await pinger.measure(ORDER)
    (tmp_path / "script").write_text("hang dcmiv2_get_ubping_mesh_info 5\n")
    found = await pinger.measure(ORDER)
    assert found.samples == {C: FINE}
    assert found.trouble[Network.UB][0] is LevelState.PROBING and "did not answer" in found.trouble[Network.UB][1]
    (tmp_path / "script").write_text("")
    assert len((await pinger.measure(ORDER)).samples) == 3


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
async def test_host_probes_on_loopback(address):
    try:
        host_ping._open(address).close()
    except OSError as error:
        pytest.skip(f"no raw socket on {address}: {error.strerror}")
    pair = A._replace(network=Network.ROCE)
    found = await host_ping.HostPinger(timeout=10).measure(PingRequest({pair: Route(address, address)}, {}, 10))
    assert found.samples[pair][:2] == (100, 0) and not found.trouble


@pytest.mark.parametrize(
    "destination", ["240.0.0.9", "241.0.0.1", "255.255.255.255", "224.0.0.1", "0.0.0.0", "", "::1"]
)
def test_no_host_probe_may_go_to_a_simulated_or_odd_address(destination):
    assert not host_ping.is_sendable(Route("127.0.0.1", destination))


def _node(product=Product.POD_950, source="simulated"):
    simulated = [SimulatedNode(product=product, index=index) for index in range(2)]
    family = simulated[0].family
    fabrics = [
        discovery.node_fabric(n.hardware(), wiring.topology_of(family), discovery.NodeSettings(n.name))
        for n in simulated
    ]
    spec = schedule.schedule(fabrics, {})["node-0000"].spec(10)
    facts = Facts(source, simulated[0].hardware(), fabrics[0], "", wiring.topology_file(family))
    return {"metadata": {"uid": "u", "generation": 1}, "spec": spec}, facts, {"metadata": {}}


async def test_a_simulated_node_opens_no_socket_and_a_restart_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    links.inject([tmp_path], {"network": "RoCE", "nodes": ["node-0001"], "npu": 2}, not_supported=["UBG"])
    stored, facts, node = _node()
    prober = Prober("node-0000", Host(tmp_path))
    _, status, later = [await prober.period(stored, facts, node) for _ in range(3)]
    assert status["summary"] == "102 of 104 pairs pass, UBG NotSupported"
    assert later == status == await Prober("node-0000", Host(tmp_path)).period(stored | {"status": status}, facts, node)


async def test_the_prober_drives_the_real_path_and_nothing_passes_by_default(pinger, tmp_path):
    stored, facts, node = _node(source="dcmi")
    stored["spec"]["targets"] = [target for target in stored["spec"]["targets"] if target["network"] != "RoCE"]
    prober = Prober("node-0000", Host(tmp_path))
    first, second = [(await prober.period(stored, facts, node))["summary"] for _ in range(2)]
    await prober.close()
    assert (first, second) == ("0 of 120 pairs pass, RoCE NoPeers", "120 of 120 pairs pass, RoCE NoPeers")


async def test_uboe_waits_for_the_eids_that_the_agents_publish(tmp_path):
    status = await Prober("node-0000", Host(tmp_path)).period(*_node(Product.SERVER_850))
    assert len(status["uboeEids"]) == 8 and {name.split()[0] for name in status["unproven"]} == {"UBoE"}


async def test_the_prober_refuses_a3_and_survives_a_malformed_spec(tmp_path):
    stored, facts, node = _node()
    prober = Prober("node-0000", Host(tmp_path))
    level = (await prober.period(stored, facts, {"metadata": {"annotations": {"serverType": "A3"}}}))["levels"][0]
    assert level["state"] == "Refused" and "A3 hardware" in level["message"]
    level = (await prober.period(stored | {"spec": {"targets": [{}]}}, facts, node))["levels"][0]
    assert level["state"] == "Failed" and "spec.targets[0].network is missing" in level["message"]


def _record(items, *options):
    return a5ctl("network", "record", "--cluster", "-", *options, stdin=json.dumps({"items": items}).encode())


def _items(product, count, **options):
    return [o for i in range(count) for o in snapshot.simulated(SimulatedNode(product=product, index=i, **options))]


def test_the_record_has_upstreams_form_without_empty_levels():
    items = _items(Product.POD_950, 8, rack_nodes=2, super_pod_nodes=4)
    assert "--super-pod must be one of 0, 1" in _record(items).stderr
    items[-1]["status"]["npus"] = "broken"
    done = _record(items, "--super-pod", 1)
    found = json.loads(done.stdout)
    assert "node-0007 is left out: status.npus" in done.stderr
    assert (found["Version"], found["SuperPodID"], found["AcceleratorType"]) == ("npu", "1", Product.POD_950)
    assert {rack: list(entry["ServerMap"]) for rack, entry in found["RackMap"].items()} == {"2": ["0", "1"], "3": ["2"]}
    npu = found["RackMap"]["3"]["ServerMap"]["2"]["NpuMap"]["7"]
    assert npu["PhyId"] == "7" and [level["net_layer"] for level in npu["LevelList"]] == [0, 1, 2, 3]


def test_an_850_is_in_rack_0():
    found = json.loads(_record(_items(Product.SUPER_POD_850, 2)).stdout)
    assert (found["Version"], list(found["RackMap"])) == (Product.SUPER_POD_850, ["0"])


@pytest.mark.parametrize(
    "marks", [{"annotations": {"serverType": "A3"}}, {"labels": {"node.kubernetes.io/npu.chip.name": "Ascend910_9391"}}]
)
def test_the_record_refuses_a3_by_name(marks):
    done = _record([{"kind": "Node", "metadata": {"name": "old", **marks}}])
    assert done.returncode == 2 and "Node old is A3 hardware" in done.stderr
