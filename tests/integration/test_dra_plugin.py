"""The agent as a DRA kubelet plugin, over real gRPC sockets, on a host that has the stand-in driver."""

import asyncio
import errno
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest

from a5_operator.agent import main
from a5_operator.agent.config import DraConfig, SharingConfig
from a5_operator.agent.dra.protocol import health_pb2, health_pb2_grpc
from a5_operator.agent.dra.registration import MINDCLUSTER_SOCKET, DraRegistration
from a5_operator.agent.kubelet import sockets
from a5_operator.agent.sharing import manager
from a5_operator.api import keys
from a5_operator.api.npunode import INTERFACE_READY, READY, SHARING_READY
from a5_operator.fabric import rootinfo
from a5_operator.kube import kinds
from a5_operator.kube.notifier import Notifier
from a5_operator.sandbox.device_manager import DeviceError
from tests.controller.harness import resources
from tests.integration.test_device_plugin import CONFIG, field
from tests.support import boards, container, manifests
from tests.support.dra_node import NAME, DraNode, Refused, until
from tests.support.fake_host import Machine, device_number
from tests.support.sharing_node import skip_time

ALL = {f"npu-{npu}" for npu in range(8)}


@pytest.fixture
async def unstarted(node, monkeypatch):
    monkeypatch.setattr(main, "Host", type(node.host))
    fields = ("spec.driver", "spec.nodeName")
    monkeypatch.setitem(resources.SERVED, kinds.RESOURCE_CLAIM, resources.Resource("ResourceClaim"))
    monkeypatch.setitem(
        resources.SERVED, kinds.RESOURCE_SLICE, resources.Resource("ResourceSlice", False, False, fields)
    )
    node.install_driver().plug(Machine())
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path is limited to 107 bytes.
        rig = DraNode(node, Path(short), CONFIG.model_copy(update={"dra": DraConfig(), "poll_seconds": 0.1}))
        yield rig
        await rig.stop()


@pytest.fixture
async def rig(unstarted):
    await unstarted.start()
    await unstarted.until_offered(0, 8)
    return unstarted


def holders(rig):
    return {each.pod: each.npus for each in rig.status.allocations}


async def test_the_slice_follows_health_and_returns_after_kubelet_has_deleted_it(unstarted, node):
    rig, cards = unstarted, Machine(0x6C, boards.FOR_350, None)
    node.plug(cards)
    await rig.start()
    await rig.until_offered(0, 8)
    await rig.until_condition(INTERFACE_READY, "Serving", "DRA")
    (first,) = rig.slices
    assert [device["attributes"][keys.MESH_ATTRIBUTE]["int"] for device in first["spec"]["devices"]] == [0] * 4 + [
        4
    ] * 4
    assert [owner["uid"] for owner in first["metadata"]["ownerReferences"]] == [rig.body["metadata"]["uid"]]
    assert (rig.status.interface, rig.status.problem, rig.devices.registrations) == ("DRA", None, 0)

    async with rig.channel() as channel:
        stream = health_pb2_grpc.DRAResourceHealthStub(channel).NodeWatchResources(health_pb2.WatchRequest())
        assert [device.health for device in (await stream.read()).devices] == [health_pb2.HEALTHY] * 8
        cards.health = {5: 3}
        node.plug(cards)
        (broken,) = (device for device in (await stream.read()).devices if device.health == health_pb2.UNHEALTHY)
    assert (broken.device.pool_name, broken.device.device_name, bool(broken.message)) == (NAME, "npu-5", True)
    assert broken.last_updated_time == pytest.approx(time.time(), abs=60)
    await until(lambda: rig.offered[1] == ALL - {"npu-5"}, "the NPU to leave the slice")

    await rig.plugins.stop()
    rig.plugins.start()
    await until(lambda: [each for each in rig.slices if each["metadata"]["uid"] != first["metadata"]["uid"]], "a slice")
    await until(lambda: rig.plugins.registrations == 2, "kubelet to find the socket again")


async def test_a_restart_of_the_agent_writes_neither_the_slice_nor_the_npunode(rig):
    claim, _ = rig.add_claim("a", [0])
    await rig.prepare(claim)
    await until(lambda: holders(rig), "the allocation")
    await rig.stop_agent()
    rig.traffic.requests.clear()
    rig.start_agent()
    await rig.agent._publisher.has_published.wait()
    await rig.agent._dra.switch.publish_slice()
    assert [request for request in rig.traffic.requests if request.is_write] == []


async def test_a_claim_gets_what_allocate_gives(unstarted):
    rig = unstarted
    await rig.start("device-plugin")
    await rig.until_offered(8, 0)
    pod = rig.add_pod("plain", containers=[manifests.container(8)])
    allocated = (await rig.devices.admit(pod))["train"].edits
    rig.devices.release(pod["metadata"]["uid"])

    claim, _ = rig.add_claim("a", range(8))
    result = await rig.call("NodePrepareResources", claim)
    assert [(list(each.request_names), each.pool_name, each.device_name) for each in result.devices] == [
        (["npus"], NAME, name) for name in sorted(ALL)
    ]
    names = await rig.prepare(claim)
    edits = rig.create_container(names)
    assert edits.env == dict(allocated.envs)
    assert edits.mounts == {each.container_path: rig.host.root / each.host_path[1:] for each in allocated.mounts}
    assert sorted(edits.device_nodes) == sorted(device.host_path for device in allocated.devices)
    assert rig.create_container(names[1:2]).device_nodes == ["/dev/davinci_manager", f"/dev/davinci{device_number(1)}"]


async def test_the_protocol_has_kubelets_field_numbers(rig):
    claim, _ = rig.add_claim("a", [0])
    uid, service = claim["metadata"]["uid"].encode(), "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
    request = field(1, field(1, b"team") + field(2, uid) + field(3, b"a"))
    async with rig.channel() as channel:
        prepared = await channel.unary_unary(f"{service}/NodePrepareResources")(request)
        unprepared = await channel.unary_unary(f"{service}/NodeUnprepareResources")(request)
        health = await channel.unary_stream("/v1alpha1.DRAResourceHealth/NodeWatchResources")(b"").read()
        info = await channel.unary_unary("/pluginregistration.Registration/GetInfo")(b"")
    name = b"a5-operator.io/npu=" + uid + b"-npu-0"
    assert field(1, field(1, b"npus") + field(2, b"node-a") + field(3, b"npu-0") + field(4, name)) in prepared
    assert unprepared == field(1, field(1, uid) + field(2, b""))
    assert field(1, field(1, b"node-a") + field(2, b"npu-0")) + b"\x10\x01\x18" in health
    services = field(4, b"v1.DRAPlugin") + field(4, b"v1alpha1.DRAResourceHealth")
    assert info == field(1, b"DRAPlugin") + field(2, b"npu.huawei.com") + services


async def test_a_labelled_pod_is_held_until_a_table_names_it_and_its_npus(rig):
    claim, pod = rig.add_claim("a", [3, 2], labelled=True)
    await rig.until_held(claim, "RankTable job does not exist yet")
    await until(lambda: holders(rig) == {"a": (2, 3)}, "the allocation to be reported during the hold")
    rig.publish(pod, [0, 1])
    await rig.until_held(claim, "gives this pod NPUs 0,1, and kubelet gave it 2,3")
    assert not list(rig.mounts.cdi.iterdir())

    call = asyncio.create_task(rig.prepare(claim))
    # A held pod keeps no other from starting.
    await rig.prepare(rig.add_claim("b", [4])[0])
    rig.publish(pod, [2, 3])
    assert rig.table_in(await call) == (b"the table", b"1")


async def test_the_claims_of_one_job_share_a_watch_that_ends_with_the_last(rig):
    claims = [rig.add_claim(name, [npu], labelled=True) for npu, name in enumerate("ab")]
    calls = [asyncio.create_task(rig.prepare(claim)) for claim, _ in claims]
    for npu, (_, pod) in enumerate(claims):
        rig.publish(pod, [npu], generation=npu + 1)
        await calls[npu]
    assert rig.traffic.requests.count(("list", "ranktables", None)) == 1
    for claim, _ in claims:
        await rig.unprepare(claim)
    await until(lambda: not rig.preparer.tables._watches, "the watch to end")


async def test_the_hold_ends_as_soon_as_the_pod_is_deleted(rig):
    rig.preparer.hold_seconds = 3600
    claim, pod = rig.add_claim("a", [0], labelled=True)
    call = asyncio.create_task(rig.prepare(claim))
    await until(lambda: holders(rig), "the hold")
    rig.api.delete(pod)
    with pytest.raises(Refused, match="the pod is being deleted"):
        await call
    await rig.unprepare(claim)
    await until(lambda: not holders(rig), "the NPU to be free")
    with pytest.raises(Refused, match="ResourceClaim a has been deleted"):
        await rig.prepare({"metadata": claim["metadata"] | {"uid": "of-an-earlier-claim"}})


async def test_a_container_can_restart_only_while_its_table_is_ready(rig):
    claim, pod = rig.add_claim("a", [0], labelled=True)
    rig.publish(pod, [0])
    names = await rig.prepare(claim)
    rig.publish(pod, [0], phase="Pending")
    await until(lambda: rig.table_in(names) is None, "the CDI file to go")

    await rig.stop_agent()
    rig.publish(pod, [0], generation=2)
    rig.start_agent()
    assert await until(lambda: rig.table_in(names), "the CDI file") == (b"the table", b"2")
    rig.publish(pod, [0], b"another table", generation=3)
    await until(lambda: rig.table_in(names) == (b"another table", b"3"), "the next table")

    shutil.rmtree(rig.mounts.state / "allocations")
    await until(lambda: rig.table_in(names) == (b"another table", b"3"), "the deleted files to return")


async def test_a_container_that_restarts_in_place_keeps_seeing_the_current_root_info(rig, node):
    supervised = manifests.container(1) | {"command": ["python3", "-S", keys.SUPERVISOR_PATH, "--", "train"]}
    claim, pod = rig.add_claim("a", [0], labelled=True, containers=[supervised])
    rig.publish(pod, [0])
    path = rig.create_container(await rig.prepare(claim)).mounts[rootinfo.PATH]
    with path.open("rb") as mounted:  # A bind mount, too, follows the file and not its name.
        before = mounted.read()
        node.plug(Machine(server=1))
        await until(lambda: path.read_bytes() != before, "the new addresses")
        assert os.pread(mounted.fileno(), 2**20, 0) == path.read_bytes()


async def test_after_a_reboot_the_same_names_lead_to_the_renumbered_npus(rig, node):
    claim, pod = rig.add_claim("a", [0], labelled=True)
    rig.publish(pod, [0])
    names = await rig.prepare(claim)
    await rig.stop_agent()
    next(rig.mounts.cdi.iterdir()).unlink()
    node.write(f"/dev/davinci{device_number(0)}", "1")
    node.write(f"/dev/davinci{device_number(1)}", "0")
    rig.start_agent()
    assert await rig.prepare(claim) == names
    edits = rig.create_container(names)
    assert (edits.device_nodes[-1], edits.env[keys.VISIBLE_DEVICES]) == (f"/dev/davinci{device_number(1)}", "8")
    assert rig.table_in(names) == (b"the table", b"1")


async def test_unprepare_needs_neither_the_api_server_nor_the_driver(rig, node):
    claim, _ = rig.add_claim("a", [0])
    names = await rig.prepare(claim)
    await rig.stop_agent()
    rig.traffic.refuse(503, lambda request: request.resource != "nodes")
    shutil.rmtree(node.root / "usr/local/Ascend")
    rig.start_agent()
    for each in (claim, claim, {"metadata": claim["metadata"] | {"uid": "../never-seen"}}):
        await rig.unprepare(each)
    assert (rig.create_container(names), list(rig.mounts.state.rglob("claim.json"))) == (None, [])


async def test_after_a_forced_deletion_the_next_claim_waits_for_unprepare(rig):
    old, pod = rig.add_claim("old", [0, 1])
    old_names = await rig.prepare(old)
    rig.api.delete(pod, gracePeriodSeconds=0)
    rig.api.delete(old)
    new, _ = rig.add_claim("new", [1, 2])
    await rig.until_held(new, "npu-1 is still prepared for ResourceClaim team/old of pod old")
    await until(lambda: holders(rig) == {"old": (0, 1)}, "the old pod to be reported")
    call = asyncio.create_task(rig.prepare(new))
    await rig.unprepare(old)
    assert rig.create_container(await call) and not rig.create_container(old_names)


@pytest.mark.parametrize("ending", ["kubelet removes its directory", "its grace period is over"])
async def test_a_force_deleted_pod_that_kubelet_unprepares_early_keeps_its_npus_until(rig, ending, monkeypatch):
    old, pod = rig.add_claim("old", [0, 1], terminationGracePeriodSeconds=600)
    directory = rig.host.root / "var/lib/kubelet/pods" / pod["metadata"]["uid"]
    directory.mkdir(parents=True)
    old_names = await rig.prepare(old)
    rig.api.delete(pod, gracePeriodSeconds=0)
    rig.api.delete(old)
    await until(lambda: not rig.preparer.holders.pods.values(), "the agent to see the deletion")
    await rig.unprepare(old)
    await rig.stop_agent()
    rig.start_agent()
    new, _ = rig.add_claim("new", [1, 2])
    await rig.until_held(new, "npu-1 is still prepared for ResourceClaim team/old of pod old")
    assert not rig.create_container(old_names)

    if "directory" in ending:
        directory.rmdir()
    else:
        skip_time(monkeypatch, 610)
    await until(lambda: not holders(rig), "the NPUs to be free")
    assert rig.create_container(await rig.prepare(new))


@pytest.mark.parametrize("npu", [0, 1])
async def test_the_next_pod_on_a_force_deleted_pods_own_claim_waits_for_it_too(rig, npu):
    """A claim that pods name outlives them, and the scheduler may give it the same NPUs again, or others."""
    claim, pod = rig.add_claim("kept", [0], terminationGracePeriodSeconds=600)
    directory = rig.host.root / "var/lib/kubelet/pods" / pod["metadata"]["uid"]
    directory.mkdir(parents=True)
    await rig.prepare(claim)
    rig.api.delete(pod, gracePeriodSeconds=0)
    await until(lambda: not rig.preparer.holders.pods.values(), "the agent to see the deletion")
    await rig.unprepare(claim)

    successor = rig.add_pod("next", resourceClaims=pod["spec"]["resourceClaims"])
    results = [{"request": "npus", "driver": keys.DRA_DRIVER, "pool": NAME, "device": f"npu-{npu}"}]
    reserved = [{"resource": "pods", "name": "next", "uid": successor["metadata"]["uid"]}]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": reserved}
    claim = rig.api.change(claim, {"status": status}, "status")
    await rig.until_held(claim, "pod kept may still run on ResourceClaim kept")
    await until(lambda: holders(rig) == {"kept": (0,)}, "the old pod to be reported")

    directory.rmdir()
    assert rig.create_container(await rig.prepare(claim))
    await until(lambda: holders(rig) == {"next": (npu,)}, "the new pod to be reported")


async def running_on_claim(rig):
    claim, pod = rig.add_claim("a", [0])
    (rig.host.root / "var/lib/kubelet/pods" / pod["metadata"]["uid"]).mkdir(parents=True)
    await rig.prepare(claim)
    await until(lambda: rig.preparer.holders.pods.values(), "the agent to see the pod")
    return claim, pod


async def test_a_pod_that_ends_as_usual_returns_its_npus_while_kubelet_still_has_its_directory(rig):
    claim, pod = await running_on_claim(rig)
    await rig.unprepare(claim)
    rig.end(pod)
    await until(lambda: not rig.preparer.holders.pods.values(), "the agent to see the deletion")
    assert rig.preparer.store.claims == {}


@pytest.mark.parametrize("disk", ["has room", "is full"])
async def test_a_force_deleted_pod_keeps_its_npus_if_kubelet_is_quicker_than_the_watch(rig, disk, monkeypatch):
    claim, pod = await running_on_claim(rig)
    with monkeypatch.context() as patch:
        if disk == "is full":
            patch.setattr(rig.preparer.store, "save_claim", mock.Mock(side_effect=OSError(errno.ENOSPC, "full")))
        await rig.unprepare(claim)
    rig.api.delete(pod, gracePeriodSeconds=0)
    rig.api.delete(claim)
    await rig.until_held(rig.add_claim("b", [0])[0], "npu-0 is still prepared for ResourceClaim team/a of pod a")


async def test_of_two_claims_on_one_npu_one_is_prepared_and_a_forgotten_one_is_dropped(rig):
    rig.preparer.orphan_seconds = 0
    both = [rig.add_claim(name, [0], terminationGracePeriodSeconds=0) for name in "ab"]
    calls = [asyncio.create_task(rig.prepare(claim)) for claim, _ in both]
    (done,), (waiting,) = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    claim, pod = both[calls.index(done)]
    rig.api.delete(pod, gracePeriodSeconds=0)
    await until(lambda: ("get", "resourceclaims", pod["metadata"]["name"]) in rig.traffic.requests[-5:], "a look")
    assert not waiting.done(), "the first claim is still reserved"
    rig.api.delete(claim)
    assert rig.create_container(await waiting) and not rig.create_container(done.result())


async def test_admin_access_gets_a_held_npu_and_no_table(rig):
    claim, pod = rig.add_claim("a", [0], labelled=True)
    rig.publish(pod, [0])
    names = await rig.prepare(claim)
    monitor, _ = rig.add_claim("monitor", [0, 1], admin_access=True)
    edits = rig.create_container(await rig.prepare(monitor))
    assert f"/dev/davinci{device_number(0)}" in edits.device_nodes and keys.TABLE_DIRECTORY not in edits.mounts
    await rig.unprepare(monitor)
    await until(lambda: holders(rig) == {"a": (0,)}, "the allocation")
    assert (rig.table_in(names), len(list(rig.mounts.cdi.iterdir()))) == ((b"the table", b"1"), 1)


async def test_a_labelled_pod_does_not_start_through_admin_access(rig):
    """The webhook refuses such a template, but one may be made again between the pod and its claim."""
    claim, _ = rig.add_claim("a", [0], admin_access=True, labelled=True)
    with pytest.raises(Refused, match="has adminAccess, and so cannot give labelled pod a its rank table"):
        await rig.prepare(claim)
    assert not list(rig.mounts.cdi.iterdir())


async def test_a_labelled_pods_claim_is_not_prepared_for_another_pod_first(rig):
    """Kubelet would take it as prepared when the labelled pod comes, and start that pod without a call."""
    owner = rig.add_pod("worker", labelled=True, nodeName=None)
    claim, _ = rig.add_claim("debug", [0])
    reference = {"apiVersion": "v1", "kind": "Pod", "name": "worker", "uid": owner["metadata"]["uid"]}
    claim = rig.api.change(claim, {"metadata": {"ownerReferences": [reference | {"controller": True}]}})
    with pytest.raises(Refused, match="belongs to labelled pod worker"):
        await rig.prepare(claim)
    assert not list(rig.mounts.cdi.iterdir())


async def test_an_unlabelled_pods_claim_shows_in_the_metrics(rig):
    claim, pod = rig.add_claim("a", [0, 1])
    rig.api.change(pod, {"status": {"startTime": "2026-01-01T00:00:00Z"}}, "status")
    await rig.prepare(claim)

    def samples():
        return [(sample.labels["state"], sample.value) for sample in next(rig.agent._pod_metrics.collect({})).samples]

    await until(lambda: samples() == [("holding", 2)], "the pod's NPUs")
    assert {npu: each.pod for npu, each in rig.agent._tracker.containers.items()} == {0: "a", 1: "a"}
    await rig.unprepare(claim)
    rig.api.change(pod, {"status": {"phase": "Succeeded"}}, "status")
    await until(lambda: samples() == [("ended", 2)], "the pod's end")


async def test_only_a_validation_pod_starts_on_a_quarantined_npu(rig):
    rig.api.change(rig.body, {"metadata": {"annotations": {f"{keys.GROUP}/quarantine-npu-0": "suspect"}}})
    await rig.until_offered(0, 7)
    taint = {"key": keys.VALIDATION, "value": f"run.{int(time.time()) + 600}", "effect": "NoSchedule"}
    rig.api.change(rig.body, {"spec": {"taints": [taint]}})
    await rig.until_offered(0, 8)
    other, _ = rig.add_claim("other", [0])
    with pytest.raises(Refused, match="npu-0 is quarantined"):
        await rig.prepare(other)
    await rig.unprepare(other)
    await rig.prepare(rig.add_claim("check", [0], labels={keys.VALIDATION: "run"})[0])

    rig.traffic.refuse(503, lambda request: request.resource == "resourceslices")
    rig.api.change(rig.body, {"spec": {"taints": [taint | {"value": "run.1"}]}})
    await until(lambda: rig.status.summary.healthy == 7, "the quarantine to count again")
    assert rig.body["spec"]["taints"], "the slice still has the NPU"
    rig.traffic.refusals.clear()
    await until(lambda: not rig.body["spec"].get("taints"), "the expired taint to go")
    assert len(rig.offered[1]) == 7


async def test_a_node_switches_both_ways_and_never_offers_both(unstarted):
    rig, overlaps = unstarted, []

    def check(kind):
        if rig.offered[1] and rig.body["status"].get("allocatable", {}).get(keys.RESOURCE, "0") != "0":
            overlaps.append(kind)

    await rig.start("device-plugin")
    rig.api.listeners.append(check)
    await rig.until_offered(8, 0)
    running = rig.add_pod("running", containers=[manifests.container(2)])
    grant = (await rig.devices.admit(running))["train"]
    bound = rig.add_pod("bound", containers=[manifests.container(2)])

    rig.label("DRA")
    await rig.until_condition(INTERFACE_READY, "Switching", "team/running")
    await rig.until_offered(0, 0)
    assert (rig.status.interface, rig.status.problem, await rig.devices.pre_start(grant)) == ("None", None, True)
    rig.end(running)
    await rig.until_condition(INTERFACE_READY, "Switching", "team/bound")
    rig.end(bound)
    await rig.until_offered(0, 8)
    await until(lambda: not (rig.mounts.device_plugins / sockets.OURS).exists(), "the device plugin to stop")
    # Kubelet writes the old capacity once more when it notices.
    await until(lambda: rig.devices.endpoints[keys.RESOURCE]._plugin is None, "kubelet to notice")
    rig.advertise(0, 0)
    await until(lambda: keys.RESOURCE not in rig.body["status"]["capacity"], "the stale resource to go")
    assert keys.RESOURCE not in rig.body["status"]["allocatable"]

    prepared, pod = rig.add_claim("prepared", [0])
    await rig.prepare(prepared)
    _, allocated = rig.add_claim("allocated", [1])
    rig.label("device-plugin")
    await rig.until_offered(0, 0)
    await rig.stop_agent()
    rig.start_agent()
    await rig.until_condition(INTERFACE_READY, "Switching", "team/prepared")
    await rig.unprepare(prepared)
    rig.api.delete(pod, gracePeriodSeconds=0)
    await rig.until_condition(INTERFACE_READY, "Switching", "team/allocated")
    rig.api.delete(allocated, gracePeriodSeconds=0)
    await rig.until_offered(8, 0)
    assert overlaps == []


async def test_a_switch_waits_out_the_grace_period_of_a_force_deleted_pod(unstarted, monkeypatch):
    rig = unstarted
    await rig.start("device-plugin")
    await rig.until_offered(8, 0)
    pod = rig.add_pod("forced", containers=[manifests.container(2)], terminationGracePeriodSeconds=600)
    await rig.devices.admit(pod)
    await until(lambda: holders(rig), "the allocation")
    rig.devices.release(pod["metadata"]["uid"])
    rig.api.delete(pod, gracePeriodSeconds=0)
    await until(lambda: not holders(rig), "kubelet's list to be empty")

    await rig.stop_agent()
    rig.label("dra")
    rig.start_agent()
    await rig.until_condition(INTERFACE_READY, "Switching", "team/forced (deleted, but may run until 20")
    await rig.until_offered(0, 0)
    await rig.agent._dra.switch.finish()
    assert rig.agent._store.interface() == "DevicePlugin"
    skip_time(monkeypatch, 610)
    await rig.until_offered(0, 8)


@pytest.fixture
async def sharing(unstarted, node, monkeypatch):
    monkeypatch.setattr(manager, "SETTLE_SECONDS", 0.05)
    node.plug(Machine(0x6C, boards.FOR_350, None))
    unstarted.config = unstarted.config.model_copy(update={"sharing": SharingConfig()})
    await unstarted.start()
    await unstarted.until_offered(0, 8)
    return unstarted


def share(rig, npus):
    rig.api.change(rig.body, {"metadata": {"annotations": {keys.SHARED_NPUS: npus}}})


def shares(rig):
    return rig.devices.endpoints[keys.SHARED_RESOURCE].healthy


async def test_an_npu_is_not_divided_under_a_claim_that_kubelet_has_yet_to_prepare(sharing):
    rig = sharing
    claim, pod = rig.add_claim("a", [0])
    share(rig, "0-1")
    await until(lambda: len(shares(rig)) == 4, "the shares of the other NPU")
    await rig.until_condition(
        SHARING_READY, "WaitingForPods", "npu-0: The change waits until these pods have ended: team/a."
    )
    assert rig.create_container(await rig.prepare(claim)) and rig.offered[1] == ALL - {"npu-0", "npu-1"}
    await rig.unprepare(claim)
    rig.end(pod)
    await until(lambda: len(shares(rig)) == 8, "all shares")


async def test_an_npu_is_not_divided_while_the_slice_has_it(sharing):
    rig = sharing
    rig.traffic.refuse(503, lambda request: request.resource == "resourceslices")
    share(rig, "0")
    await rig.until_condition(SHARING_READY, "WaitingForPods")
    await rig.agent._sharing.manager.reconcile()
    assert rig.agent._sharing.manager.npus == {0: None}
    rig.traffic.refusals.clear()
    await until(lambda: shares(rig), "the shares")


async def test_a_claim_that_is_bound_after_the_division_gets_its_npu_back(sharing, node):
    rig = sharing
    share(rig, "0")
    await until(lambda: shares(rig), "the shares")
    small = rig.add_pod("small", containers=[{"name": "main", "resources": {"limits": {keys.SHARED_RESOURCE: "1"}}}])
    await rig.devices.admit(small)
    claim, pod = rig.add_claim("late", [0])
    await rig.until_held(claim, "npu-0 was divided into shares just as this claim got it")
    await rig.until_condition(SHARING_READY, "WaitingForPods", "team/small")
    await until(lambda: not shares(rig), "the shares to be withdrawn")

    rig.end(small)
    assert rig.create_container(await rig.prepare(claim))
    assert not node.beside("shared-0").exists() and "npu-0" not in rig.offered[1]
    await rig.unprepare(claim)
    rig.end(pod)
    await until(lambda: len(shares(rig)) == 4, "the shares to return")


async def test_the_device_plugin_stays_for_a_pod_that_kubelet_has_not_listed_yet(unstarted):
    rig = unstarted
    await rig.start("device-plugin")
    await rig.until_offered(8, 0)
    await rig.until_condition(INTERFACE_READY, "Serving")
    await rig.agent._tracker.sync()
    async with rig.agent._tracker._lock:
        await rig.devices.admit(rig.add_pod("new", containers=[manifests.container(2)]))
        rig.label("dra")
        await rig.until_condition(INTERFACE_READY, "Switching")
        assert rig.agent._registration.is_wanted()


async def test_neither_interface_gives_out_the_others_npu(unstarted):
    rig = unstarted
    await rig.start("device-plugin")
    await rig.until_offered(8, 0)
    await rig.devices.admit(rig.add_pod("plain", containers=[manifests.container(4)]))
    await rig.until_held(rig.add_claim("late", [3])[0], "pod team/plain still has npu-3 from the device plugin")

    await rig.prepare(rig.add_claim("later", [4])[0])
    await rig.until_offered(0, 0)
    rig.devices.health.update(dict.fromkeys(ALL, "Healthy"))  # Kubelet has not heard of the withdrawal yet.
    with pytest.raises(DeviceError, match="npu-4 is still prepared for ResourceClaim team/later"):
        await rig.devices.admit(rig.add_pod("second", containers=[manifests.container(4)]))


async def test_a_node_offers_nothing_where_the_runtime_may_ignore_cdi(unstarted):
    rig = unstarted
    await rig.start(runtime="containerd://1.7.27")
    await rig.until_condition(INTERFACE_READY, "RuntimeWithoutCDI", "dra.runtimeHasCDI")
    assert (rig.offered, rig.status.interface, rig.status.problem) == ((set(), set()), "None", None)
    rig.api.change(rig.body, {"status": {"nodeInfo": {"containerRuntimeVersion": "containerd://2.1.0"}}}, "status")
    await rig.until_offered(0, 8)

    rig.label("claims")
    await rig.until_condition(INTERFACE_READY, "BadSetting", "must be dra or device-plugin")
    assert (rig.offered[1], rig.status.interface) == (ALL, "DRA")
    rig.traffic.refuse(403, lambda request: request[:2] == ("create", "resourceslices"))
    rig.api.delete(rig.slices[0])
    await rig.until_condition(INTERFACE_READY, "SliceRefused")
    rig.traffic.refusals.clear()
    await until(lambda: rig.status.interface == "DRA" and rig.slices, "the slice")


async def test_mindclusters_driver_keeps_the_node_and_its_slice_until_it_is_gone(rig):
    rival = await asyncio.start_unix_server(
        lambda _, writer: writer.close(), rig.mounts.plugins_registry / MINDCLUSTER_SOCKET
    )
    await rig.until_condition(READY, "OtherPlugin", "MindCluster's DRA driver")
    await until(lambda: not rig.slices, "our slice to go")
    assert not (rig.mounts.plugins_registry / sockets.OURS).exists()
    rig.api.create(
        kinds.RESOURCE_SLICE, {"metadata": {"name": "theirs"}, "spec": {"driver": keys.DRA_DRIVER, "nodeName": NAME}}
    )
    await until(lambda: rig.agent._dra.slice_publisher.informer, "the agent to see their slice")
    await rig.agent._dra.switch.publish_slice()
    assert [each["metadata"]["name"] for each in rig.slices] == ["theirs"]

    rival.close()
    await rig.until_condition(READY, "Serving")
    await until(lambda: [each["metadata"]["name"] for each in rig.slices] == ["node-a-a5-operator"], "our slice alone")


async def test_the_socket_is_made_anew_while_kubelet_does_not_answer(rig):
    directory = rig.mounts.plugins_registry.with_name("elsewhere")
    directory.mkdir()
    registration = DraRegistration(directory, rig.agent._dra.registration._servicer, Notifier(), 0.05)
    task, seen = asyncio.create_task(registration.run()), set()

    def has_been_made_twice():
        seen.update(path.stat().st_mtime_ns for path in directory.iterdir() if not task.done())
        return len(seen) > 1

    await until(lambda: "agent.kubeletRoot" in registration.failure.message, "the failure")
    await until(has_been_made_twice, "another socket")
    task.cancel()
    await asyncio.wait([task])


async def test_without_dra_the_agent_touches_no_claim_and_reports_the_label(rig, monkeypatch):
    claim, pod = rig.add_claim("left-behind", [0], terminationGracePeriodSeconds=600)
    await rig.prepare(claim)
    await rig.stop_agent()
    rig.traffic.requests.clear()
    rig.config = rig.config.model_copy(update={"dra": None})
    rig.start_agent()
    await rig.until_condition(INTERFACE_READY, "BadSetting", "dra.enabled")
    await until(lambda: rig.devices.healthy, "the device plugin")
    assert rig.devices.healthy == {f"npu-{npu}" for npu in range(1, 8)}
    rig.api.delete(pod, gracePeriodSeconds=0)
    await until(lambda: len(rig.agent._pods) == 1, "the agent to see the deletion")
    await rig.agent._tracker.sync()
    assert rig.agent._store.claims, "its pod may still run"
    await until(lambda: rig.agent._holders.orphaned_claims(-600), "the grace period to begin")
    skip_time(monkeypatch, 610)
    await until(lambda: len(rig.devices.healthy) == 8, "all NPUs to be offered")
    await rig.devices.admit(rig.add_pod("plain", containers=[manifests.container(8)]))
    rig.label(None)
    await until(lambda: rig.status.interface is None, "the report to be as without DRA")
    assert not [request for request in rig.traffic.requests if request.resource.startswith("resource")]


async def test_a_node_that_ran_without_dra_for_a_while_switches_to_it_again(rig):
    with_dra = rig.config
    await rig.stop_agent()
    rig.config = with_dra.model_copy(update={"dra": None})
    rig.start_agent()
    await until(lambda: rig.devices.healthy, "the device plugin")
    # Kubelet lists no init container.
    pod = rig.add_pod("warm-up", initContainers=[manifests.container(2) | {"name": "init"}])
    await rig.devices.admit(pod)
    await rig.stop_agent()
    rig.config = with_dra
    rig.start_agent()
    await rig.until_condition(INTERFACE_READY, "Switching", "team/warm-up")
    await rig.until_offered(0, 0)
    rig.end(pod)
    await rig.until_offered(0, 8)


def test_the_agent_loads_no_code_of_dra_or_sharing_unless_it_is_on():
    program = "import sys, a5_operator.agent.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "agent.main" in loaded and re.findall(r"agent\.(?:dra|holders|sharing\.)\S*", loaded) == []


@pytest.mark.skipif(not os.environ.get("A5_TEST_PODMAN"), reason="set A5_TEST_PODMAN=1, as root, to run podman")
async def test_podman_applies_the_cdi_file(rig, node, tmp_path):
    claim, pod = rig.add_claim("a", [0, 1], labelled=True)
    rig.publish(pod, [0, 1])
    names = await rig.prepare(claim)

    # The file names paths of the node, which here lie below the fake host. Each device is another /dev/null.
    (file,) = rig.mounts.cdi.iterdir()
    spec, nodes = json.loads(file.read_text()), tmp_path / "dev"
    nodes.mkdir()
    for mount in spec["containerEdits"]["mounts"]:
        mount["hostPath"] = str(node.host.path(mount["hostPath"]))
    for edits in (spec["containerEdits"], *(device["containerEdits"] for device in spec["devices"])):
        for device in edits["deviceNodes"]:
            device["hostPath"] = str(nodes / Path(device["path"]).name)
            os.mknod(device["hostPath"], stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (tmp_path / "claim.json").write_text(json.dumps(spec))

    image = tmp_path / "image"
    image.mkdir()
    subprocess.run(["cc", "-o", image / "probe", Path(container.__file__).with_name("job_probe.c"), "-ldl"], check=True)
    for program in ("/bin/sh", "/bin/ls", image / "probe"):
        for path in re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True)):
            (image / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, image / path[1:])
    for program in ("/bin/sh", "/bin/ls"):
        shutil.copy(program, image)

    def run(set_up):
        """Podman gets its own /run, where it reads CDI files, and neither this machine's cgroups nor its network."""
        table = f"{keys.TABLE_DIRECTORY}/{keys.TABLE_FILE_NAME}"
        inside = f"echo ${keys.VISIBLE_DEVICES}; /ls /dev/davinci*; (: > {table}) || echo read-only; /probe {table}"
        private = "for path in /run /var/lib /dev/shm /sys/fs/cgroup; do mount -t tmpfs none $path; done"
        command = ["unshare", "--mount", "--net", "--pid", "--kill-child", "--mount-proc"]
        command += ["sh", "-ec", f'{private}; mkdir /run/cdi; {set_up}; "$@"', "sh"]
        command += ["podman", "--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none", "run"]
        command += ["--network=none", "--cgroups=disabled", "--ulimit=host", *(f"--device={name}" for name in names)]
        command += ["--rootfs", image, "/sh", "-c", inside]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    done = await asyncio.to_thread(run, "cp claim.json /run/cdi")
    devices = ["/dev/davinci3", "/dev/davinci8", "/dev/davinci_manager"]
    assert done.stdout.splitlines() == ["3,8", *devices, "read-only", "user=0 urma_init=0 npus=1", "the table"], (
        done.stderr
    )
    without = await asyncio.to_thread(run, "true")
    assert (without.stdout, "unresolvable CDI devices" in without.stderr) == ("", True)
