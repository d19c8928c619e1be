"""Shared NPUs on one node, from the administrator's choice to a container's files."""

import shutil
import tempfile
from pathlib import Path

import pytest

from a5_operator.agent.deviceplugin.protocol import deviceplugin_pb2 as pb
from a5_operator.agent.sharing import manager
from a5_operator.api import keys
from a5_operator.fabric.ids import Share
from a5_operator.sandbox.device_manager import DeviceError
from tests.support.fake_host import device_number, logical_id
from tests.support.sharing_node import LIBRARY, SharingNode, cards, eventually, skip_time

LIMITED = {"library": LIBRARY}
SHARE_MIB = (131072 - 2048) // 4


@pytest.fixture
async def rig(node, monkeypatch):
    monkeypatch.setattr(manager, "SETTLE_SECONDS", 0.05)
    monkeypatch.setattr("a5_operator.agent.main.Host", type(node.host))
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path is limited to 107 bytes.
        rig = SharingNode(node, Path(short))
        await rig.kubelet.start()
        try:
            yield rig
        finally:
            await rig.stop()
            await rig.kubelet.stop()


def quotas(rig, grant):
    text = (rig.mounts(grant)["/etc/enpu/vcann-rt"] / "npu_info.config").read_text()
    return dict(line.split("=") for line in text.splitlines())


async def allocate(endpoint, *ids):
    """As a kubelet would that has not yet seen the plugin's newest list."""
    return await endpoint.call("Allocate", pb.AllocateRequest(containers=[pb.DeviceIds(ids=ids)]))


async def test_eight_containers_share_two_npus_each_with_its_own_quota_file(node, rig):
    rig.choose("2, 5")
    await rig.start(LIMITED)
    await rig.offers(shares=8, whole=6)
    assert rig.in_share_mode == {2, 5} and rig.whole.health.keys().isdisjoint({"npu-2", "npu-5"})

    # The last pod is labelled. It has no table, so a hold would never end.
    grants = [await rig.admit(f"p{n}", labels={keys.MANAGED: "true"} if n == 7 else {}) for n in range(8)]
    places = [(npu, slot) for slot in range(4) for npu in (2, 5)]
    for grant, (npu, slot) in zip(grants, places, strict=True):
        assert await rig.kubelet.pre_start(grant)
        assert grant.ids == [f"npu-{npu}-{slot}"], "each goes to the least used NPU"
        assert quotas(rig, grant) == {
            "physical-npu-id": str(npu),
            "virtual-npu-id": str(slot),
            "aicore-quota": "25",
            "memory-quota": str(SHARE_MIB),
            "shm-id": f"vcann-rt-npu-{npu}",
            "scheduling-policy": "2",
        }
        assert [d.host_path for d in grant.edits.devices] == [
            f"/dev/davinci{device_number(npu)}",
            "/dev/davinci_manager",
        ]
        assert grant.edits.envs["A5_NPU_MEMORY_MIB"] == str(SHARE_MIB)
        mounts = rig.mounts(grant)
        assert mounts[mounts["/etc/ld.so.preload"].read_text().strip()].read_text() == "a library"
        writable = {mount.container_path for mount in grant.edits.mounts if not mount.read_only}
        assert writable == {f"/dev/shm/vcann-rt-npu-{npu}", "/run/enpu/vcann-rt", "/var/log/enpu/vcann-rt"}
        assert all(mounts[path].stat().st_mode & 0o006 == 0o006 for path in writable), "for any user"
        assert all(path.stat().st_mode & 0o004 for path in mounts.values())
        assert keys.TABLE_DIRECTORY not in mounts
    sources = [{path: host for path, host in rig.mounts(grant).items() if "vcann" in path} for grant in grants]
    assert len({each["/etc/enpu/vcann-rt"] for each in sources}) == 8
    assert len({host for each in sources for path, host in each.items() if path.startswith("/dev/shm")}) == 2
    with pytest.raises(DeviceError, match="0 healthy ones are free"):
        await rig.admit("ninth")

    await eventually(lambda: rig.status.sharing and len(rig.status.sharing.holders) == 8)
    status = rig.status.sharing
    assert (status.npus, status.shares_per_npu, status.level, rig.status.allocations) == ((2, 5), 4, "Limited", ())
    assert {(h.pod, h.pod_uid, h.npu, h.slot) for h in status.holders} == {
        (f"p{n}", rig.uid(f"p{n}"), *place) for n, place in enumerate(places)
    }
    assert (await rig.condition("Serving")).message == "8 shares are on npu-2, npu-5."

    # The next holder of a slot gets new directories, and the shared file that its neighbours have mapped.
    (sources[3]["/var/log/enpu/vcann-rt"] / "private.log").touch()
    sources[3]["/dev/shm/vcann-rt-npu-5"].write_text("turns")
    rig.end("p3")
    mounts = rig.mounts(await rig.admit("ninth"))
    assert not list(mounts["/var/log/enpu/vcann-rt"].iterdir())
    assert mounts["/dev/shm/vcann-rt-npu-5"].read_text() == "turns"


async def test_an_npu_changes_kind_only_when_its_holders_have_ended(rig):
    await rig.start({})
    (name,) = (await rig.admit("big", keys.RESOURCE)).ids
    npu = int(name.removeprefix("npu-"))
    assert not rig.shares.registrations and rig.status.sharing is None

    rig.choose(name)
    await rig.condition("WaitingForPods", "n/big")
    await rig.offers(shares=0, whole=7)
    assert not rig.in_share_mode and rig.status.sharing.npus == (npu,)
    with pytest.raises(DeviceError, match="is shared now"):
        await allocate(rig.whole, name)
    rig.end("big")
    await rig.offers(shares=4, whole=7)

    grant = await rig.admit("small")
    assert not any("enpu" in path or "preload" in path for path in rig.mounts(grant)), "Counted mounts no library"
    with pytest.raises(DeviceError, match="may ask for only 1"):
        await rig.admit("greedy", count=2)
    rig.choose("o-3")
    await rig.condition("BadSetting", "annotation a5-operator.io/shared-npus is ignored")
    await rig.offers(shares=4, whole=7)

    rig.choose(None)
    await rig.condition("WaitingForPods", "n/small")
    await rig.offers(shares=0, whole=7)
    assert rig.in_share_mode == {npu} and await rig.kubelet.pre_start(grant), "its holder may still restart"
    with pytest.raises(DeviceError, match="have been withdrawn"):
        await allocate(rig.shares, f"{name}-3")
    rig.end("small")
    await rig.offers(shares=0, whole=8)
    await eventually(lambda: rig.status.sharing is None and not rig.shares.health)
    assert not rig.in_share_mode and not (rig.state / "sharing.json").exists()


async def test_an_npu_keeps_its_kind_for_the_grace_period_of_a_force_deleted_pod(rig, monkeypatch):
    await rig.start({})
    (name,) = (await rig.admit("big", keys.RESOURCE)).ids
    await eventually(lambda: rig.status.allocations)
    rig.force_delete("big")
    rig.choose("all")
    await rig.offers(shares=28, whole=0)
    await rig.condition("WaitingForPods", f"{name}: The change waits until these pods have ended: n/big (deleted, but")
    skip_time(monkeypatch, 40)
    await rig.offers(shares=32, whole=0)

    (share,) = (await rig.admit("small")).ids
    await eventually(lambda: rig.status.sharing.holders)
    await rig.stop()
    rig.force_delete("small")
    await rig.start(None)
    await rig.offers(shares=0, whole=7)
    await rig.condition("WaitingForPods", "n/small (deleted, but may run until")
    assert rig.in_share_mode == {Share.parse(share).npu}
    skip_time(monkeypatch, 40)
    await rig.offers(shares=0, whole=8)


async def test_an_init_container_that_kubelet_does_not_list_is_waited_for(rig):
    await rig.start({})
    grant = await rig.admit("warm-up", keys.RESOURCE, init=True)
    rig.choose(grant.ids[0])
    await rig.condition("WaitingForPods", "n/warm-up")
    assert not rig.in_share_mode
    rig.end("warm-up")
    await rig.offers(shares=4, whole=7)


async def test_shares_outlive_a_reboot_and_end_when_the_chart_turns_them_off(node, rig):
    rig.choose("0")
    await rig.start(LIMITED)
    await rig.offers(shares=4, whole=7)
    grant = await rig.admit("small")

    await rig.stop()
    rig.clear_share_mode()
    shutil.rmtree(node.host.path("/run"))
    await rig.start(LIMITED)
    assert "npu-0" not in rig.whole.health, "not even in the first list"
    await rig.offers(shares=4, whole=7)
    assert rig.in_share_mode == {0}
    rig.clear_share_mode()
    assert await rig.kubelet.pre_start(grant)
    assert rig.in_share_mode == {0} and rig.mounts(grant)["/dev/shm/vcann-rt-npu-0"].is_file()

    await rig.start(None)
    await rig.condition("WaitingForPods", "n/small")
    await rig.offers(shares=0, whole=7)
    rig.end("small")
    await rig.offers(shares=0, whole=8)
    assert not rig.in_share_mode
    await rig.condition("BadSetting", "has no effect without the chart value sharing.enabled")


async def test_new_settings_wait_for_all_of_the_nodes_shares(rig):
    rig.choose("0-1")
    await rig.start(LIMITED)
    await rig.offers(shares=8, whole=6)
    old = await rig.admit("small")

    await rig.start(LIMITED | {"sharesPerNpu": 3, "policy": "fixed-share"})
    await rig.condition("WaitingForPods", "npu-1: New settings apply once")
    assert not rig.shares.healthy and rig.status.sharing.shares_per_npu == 4
    await eventually(lambda: rig.shares.registrations == 2)
    assert await rig.kubelet.pre_start(old) and quotas(rig, old)["aicore-quota"] == "25"
    rig.end("small")
    await rig.offers(shares=6, whole=6)
    new = quotas(rig, await rig.admit("next"))
    assert (new["aicore-quota"], new["scheduling-policy"], new["memory-quota"]) == ("33", "1", "43008")


async def test_an_npu_with_holders_is_not_offered_whole_after_the_state_file_is_damaged(rig):
    rig.choose("0")
    await rig.start({})
    await rig.offers(shares=4, whole=7)
    await rig.admit("small")
    await rig.stop()
    (rig.state / "sharing.json").write_text("{")
    await rig.start(None)
    await rig.condition("WaitingForPods", "npu-0: The change waits until these pods have ended: n/small.")
    await rig.offers(shares=0, whole=7)
    rig.end("small")
    await rig.offers(shares=0, whole=8)


async def test_nothing_is_offered_while_the_library_is_missing_or_the_driver_refuses(node, rig):
    node.host.path(LIBRARY).unlink()
    node.plug(cards(faults=("fail dcmiv2_set_device_share_enable -8255",)))
    rig.choose("0")
    await rig.start(LIMITED)
    await rig.condition("NoLimitLibrary", LIBRARY)
    node.write(LIBRARY)
    await rig.condition("ShareModeRefused", "npu-0: dcmiv2_set_device_share_enable returned -8255. This driver has no")
    node.plug(cards(faults=(f"process {logical_id(0)} 77",)))
    await rig.condition("ShareModeRefused", "while a container has the NPU open")
    assert not rig.shares.health and rig.status.problem is None, "the whole NPUs stay in service"
    assert rig.status.sharing.withdrawn == (0,)
    node.plug(cards())
    await rig.offers(shares=4, whole=7)
    await rig.condition("Serving", "4 shares")
    assert not rig.status.sharing.withdrawn

    grant = await rig.admit("small")
    node.write(f"/dev/davinci{device_number(0)}", "1")
    node.write(f"/dev/davinci{device_number(1)}", "0")
    with pytest.raises(DeviceError, match="renumbered"):
        await rig.kubelet.pre_start(grant)
    node.plug(cards()).host.path(LIBRARY).unlink()
    with pytest.raises(DeviceError, match="There is no file"):
        await rig.kubelet.pre_start(grant)
    await rig.offers(shares=0, whole=7)


async def test_a_fault_reaches_all_shares_and_a_reset_waits_for_every_holder(node, rig):
    rig.choose("0")
    await rig.start({}, health={"foreignProcessSeconds": 0, "hotReset": {"enabled": True, "idleSeconds": 0}})
    await rig.offers(shares=4, whole=7)
    await rig.admit("a")
    await rig.admit("b")
    await eventually(lambda: rig.status.sharing and len(rig.status.sharing.holders) == 2)

    # Only the process on npu-1 is foreign.
    node.plug(cards(faults=(f"process {logical_id(0)} 77", f"process {logical_id(1)} 78")))
    assert [(fault.npu, fault.code) for fault in await eventually(lambda: rig.status.faults)] == [(1, "ForeignProcess")]

    node.plug(cards(alarms=((0, "80CB8009"),)))
    await rig.offers(shares=0, whole=7)
    assert len(rig.shares.health) == 4
    rig.end("a")
    await eventually(lambda: len(rig.status.sharing.holders) == 1)
    assert not node.beside("resets").exists()
    rig.end("b")
    await eventually(node.beside("resets").exists)
    node.plug(cards())
    await rig.offers(shares=4, whole=7)
    await eventually(lambda: rig.in_share_mode == {0}, "the mode that the reset has cleared")


async def test_a_pod_is_shown_with_its_own_memory_and_never_with_the_npus_load(node, rig):
    rig.choose("0")
    await rig.start({})
    await rig.offers(shares=4, whole=7)
    for name in ("a", "b", "idle"):
        await rig.admit(name)
    await eventually(lambda: rig.status.sharing and len(rig.status.sharing.holders) == 3)
    systemd = f"0::/kubepods.slice/kubepods-pod{rig.uid('a').replace('-', '_')}.slice/cri-containerd-1.scope\n"
    cgroups = {1: systemd, 2: systemd, 3: f"4:memory:/kubepods/burstable/pod{rig.uid('b')}/1\n", 4: "0::/user.slice\n"}
    for pid, text in cgroups.items():
        node.write(f"/proc/{pid}/cgroup", text)
    device = logical_id(0)
    node.plug(cards(faults=(f"load {device} 64", *(f"process {device} {pid} {pid * 5000}" for pid in cgroups))))

    scrape = await rig.scrape()
    used = {s.labels["pod_name"]: s.value / 2**20 for s in scrape.all("a5_share_memory_used_bytes", id="0")}
    assert used == {"a": 15000, "b": 15000, "idle": 0}
    assert scrape.value("a5_share_memory_quota_bytes", pod_name="a") == SHARE_MIB * 2**20
    assert (scrape.value("a5_npu_shares", id="0"), scrape.value("a5_npu_shares_allocated", id="0")) == (4, 3)
    assert scrape.value("a5_pod_npus", pod_name="a", state="holding") == 0.25
    assert scrape.value("npu_chip_info_utilization", id="0", pod_name="") == 64
    assert scrape.names.isdisjoint({"container_npu_utilization", "a5_pod_npu_utilization_ratio"})
