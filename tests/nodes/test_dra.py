"""Claims under the real kubelet, whose containerd applies the agent's CDI files."""

import json
import time

import pytest

from a5_operator.api import keys, meta, npunode
from tests.nodes import test_restarts
from tests.nodes.cluster import WITH_DRA
from tests.nodes.lab import reader
from tests.nodes.node import CDI_DIRECTORY
from tests.nodes.test_delivery import assert_equipped
from tests.support.side_by_side import side_by_side

NOT_PREPARED = "FailedPrepareDynamicResources"
NO_CDI_FILE = ("CreateContainerError", "unresolvable CDI devices")
ON_FAILURE = {"restartPolicy": "OnFailure"}


@pytest.fixture(scope="module", autouse=True)
async def on_dra(cluster):
    await cluster.install(WITH_DRA, "--set=dra.default=true")
    yield
    await cluster.uninstall()


def claiming(container):
    return container | {"resources": {"claims": [{"name": "npus"}]}}


async def pod_on_claim(lab, name, npus, *containers, **spec):
    """An unlabelled pod."""
    claims = [{"name": "npus", "resourceClaimTemplateName": await lab.claim_template(npus)}]
    await lab.scheduled(name, *(containers or [claiming(reader())]), resourceClaims=claims, **spec)


async def job_on_claims(lab, npus, name="train", container=None, **options):
    template = await lab.claim_template(npus)
    await lab.submit_on_claims(name, containers=[container or reader()], template=template, **options)


async def equipped(lab, pod, report, job="train"):
    table = (await lab.a5ctl("ranktable", "get", job)).stdout.decode()
    assert report["minors"] == await lab.claimed_npus(pod)
    assert_equipped(pod, report, table, len(report["minors"]))


async def seconds_from_event_to_start(lab, name, event):
    (container,) = (await lab.status(name))["containerStatuses"]
    seconds = meta.unix_time(container["state"]["running"]["startedAt"]) - meta.unix_time(event["firstTimestamp"])
    print(f"Pod {name} started {seconds} s after: {event['message']}")
    return seconds


async def until_cdi_files(lab, node, count, seconds=60):
    async def probe():
        return len(await node.cdi_files()) == count

    await lab.until(probe, f"{node.name} to have {count} CDI files", seconds)


async def test_a_gang_on_claims_has_its_devices_and_table_from_its_first_instruction(lab):
    await job_on_claims(lab, 4, pods=4)
    for pod, report in await lab.reports(4):
        await equipped(lab, pod, report)
    assert "Usage" in (await lab.kubectl("exec", pod.name, "--", keys.PREFLIGHT_PATH, "--help")).title()
    await lab.kubectl("delete", "job", "train")
    for node in lab.sandbox.nodes:
        await until_cdi_files(lab, node, 0)


@side_by_side
async def test_without_the_agent_containers_restart_and_pods_neither_start_nor_end(lab):
    node = lab.node
    await job_on_claims(lab, 2, pods=1, pod_spec=ON_FAILURE)
    await pod_on_claim(lab, "ending", 2)
    ((pod, first),) = await lab.reports(1)
    await lab.report("ending")

    async with lab.without_agent(node):
        left = time.monotonic()
        await pod_on_claim(lab, "late", 2)
        refused = await lab.event("late", NOT_PREPARED, "not registered")
        await lab.kubectl("delete", "pod", "ending", "--wait=false")
        await lab.crash(pod)
        second = await lab.report(pod.name, restarts=1)
        assert (second["table"], second["devices"]) == (first["table"], first["devices"])

        await lab.until_npus(node, 0)
        print(f"Kubelet deleted the slice {time.monotonic() - left:.0f} s after the agent's pod had gone.")
        assert time.monotonic() - left > 20
        assert (await lab.until_status("ending", '"terminated"'))["phase"] == "Running"
    await lab.until_gone("ending")

    await lab.report("late", seconds=100)
    assert await seconds_from_event_to_start(lab, "late", refused) >= 60


@side_by_side
async def test_a_held_pod_has_no_sandbox_and_a_late_table_does_not_wait_for_kubelets_retry(lab):
    async with lab.denying("CREATE", "ranktablechunks"):
        await job_on_claims(lab, 4)
        await lab.bound(2)
        events = {pod.name: await lab.event(pod.name, NOT_PREPARED) for pod in await lab.pods()}
        assert await lab.node.runtime_ids(lab.namespace) == []
        for name, event in events.items():
            assert "a5-operator holds this pod: RankTable train is" in event["message"]
            status = await lab.status(name)
            assert (status["phase"], status.get("podIP")) == ("Pending", None)
            assert "a5-operator" not in json.dumps(status)
    for pod, report in await lab.reports(2):
        await equipped(lab, pod, report)
        assert await seconds_from_event_to_start(lab, pod.name, events[pod.name]) < 60
    assert len(await lab.node.runtime_ids(lab.namespace)) == 4


@side_by_side
async def test_a_container_without_its_cdi_file_waits_under_every_restart_policy(lab):
    node = lab.node
    waits = reader(0, "first") | {"command": ["sh", "-c", "until test -e /dev/shm/go; do sleep 0.1; done"]}
    await pod_on_claim(lab, "never", 1, restartPolicy="Never", initContainers=[waits])
    await pod_on_claim(lab, "on-failure", 1, **ON_FAILURE)
    await pod_on_claim(lab, "always", 1)
    before = {name: await lab.report(name) for name in ("on-failure", "always")}
    await lab.until_status("never", '"running"')

    async with lab.without_agent(node):
        await node.run("find", CDI_DIRECTORY, "-type", "f", "-delete")
        await lab.kubectl(
            "exec", "never", "--container=first", "--", "sh", "-c", "(sleep 1; touch /dev/shm/go) >&- 2>&- &"
        )
        for name in before:
            await lab.kill(node, name)
        for name, phase in (("never", "Pending"), ("on-failure", "Running"), ("always", "Running")):
            status = await lab.until_status(name, *NO_CDI_FILE)
            assert (status["phase"], status["containerStatuses"][0]["restartCount"]) == (phase, 0)

    # The next agent writes the files again, and the attempts that failed have not counted as restarts.
    assert len((await lab.report("never"))["minors"]) == 1
    for name, first in before.items():
        assert (await lab.report(name, restarts=1))["devices"] == first["devices"]


@side_by_side
async def test_a_container_does_not_restart_while_its_gang_lacks_a_pod(lab):
    await job_on_claims(lab, 4, pod_spec=ON_FAILURE)
    (kept, _), (lost, _) = await lab.reports(2)
    async with lab.denying("CREATE", "pods"):
        await lab.kubectl("delete", "pod", lost.name)
        await until_cdi_files(lab, lab.node, 0)
        await lab.crash(kept)
        await lab.until_status(kept.name, *NO_CDI_FILE)
    await lab.table(generation=2)
    await equipped(lab, kept, await lab.report(kept.name, restarts=1))


@side_by_side
async def test_the_slice_returns_after_a_kubelet_restart_and_containers_stay(lab):
    node = lab.node
    await job_on_claims(lab, 2, pod_spec=ON_FAILURE)
    (pod, _), _ = await lab.reports(2)
    before, listed = await lab.containers(), await node.claimed_devices(lab.namespace)
    (old,) = await lab.sandbox.slices(node)
    await lab.restart_kubelet(node)

    async def made_again():
        return [each for each in await lab.sandbox.slices(node) if each["metadata"]["uid"] != old["metadata"]["uid"]]

    (new,) = await lab.until(made_again, "a new slice")
    assert (new["spec"], await lab.containers()) == (old["spec"], before)
    assert (await node.claimed_devices(lab.namespace)).items() >= listed.items()
    await lab.crash(pod)
    await equipped(lab, pod, await lab.report(pod.name, restarts=1))
    await pod_on_claim(lab, "next", 4)
    assert (await lab.report("next"))["minors"] == [4, 5, 6, 7]
    await lab.kubectl("delete", "job", "train")
    await until_cdi_files(lab, node, 1)


@side_by_side
async def test_only_the_containers_that_name_an_unlabelled_pods_claim_get_its_npus(lab):
    early = [claiming(reader(name="first", manner=())), claiming(reader(name="sidecar", restartPolicy="Always"))]
    await pod_on_claim(lab, "plain", 2, claiming(reader()), reader(0, "helper"), initContainers=early)
    for container in ("first", "sidecar", "train"):
        report = await lab.report("plain", container)
        assert (report["minors"], set(report["devices"].values())) == ([0, 1], {"ENXIO"})
        assert (report["table"], report["library"]) == (None, "ok")
    helper = await lab.report("plain", "helper")
    assert (helper["modes"], helper["devices"]) == ({}, {})
    devices = [f"{keys.DRA_DRIVER}/{lab.node.name}/npu-{npu}" for npu in (0, 1)]
    assert await lab.node.claimed_devices(lab.namespace) == {
        "plain": {"sidecar": devices, "train": devices, "helper": []}
    }


@side_by_side
async def test_a_node_switches_both_ways_once_the_pods_of_the_old_interface_have_ended(lab):
    node = lab.node

    async def switch(interface, running, waiting):
        await lab.report(running)
        await lab.kubectl("label", "--overwrite", "node", node.name, f"{keys.INTERFACE}={interface}")
        await lab.until_npus(node, 0)
        await lab.until_described(f"{lab.namespace}/{running}", "npunode", node.name)
        await lab.kill(node, running)
        assert len((await lab.report(running, restarts=1))["minors"]) == 4
        assert (await lab.sandbox.npus(node), "hostIP" in await lab.status(waiting)) == (0, False)
        await lab.kubectl("delete", "pod", running)
        assert len((await lab.report(waiting))["minors"]) == 4

    await pod_on_claim(lab, "before", 4)
    await lab.scheduled("plugin", reader(4))
    await switch("device-plugin", "before", "plugin")
    assert (await lab.sandbox.allocatable(node), await lab.sandbox.slices(node)) == (8, [])
    await pod_on_claim(lab, "after", 4)
    await switch("dra", "plugin", "after")
    assert (await lab.sandbox.allocatable(node), await lab.sandbox.npus(node)) == (0, 8)
    await lab.kubectl("label", "node", node.name, f"{keys.INTERFACE}-")


async def test_a_job_on_claims_restarts_in_place(lab):
    trainer = test_restarts.trainer()
    await job_on_claims(lab, 8, container=trainer, annotations=test_restarts.IN_PLACE, pod_spec=ON_FAILURE)
    await test_restarts.interrupt_in_three_ways(lab)


@side_by_side
async def test_after_a_forced_deletion_the_next_claim_waits_for_the_container_that_still_runs(lab):
    stubborn = claiming(reader(manner=("stay", "stubborn")))
    await pod_on_claim(lab, "old", 8, stubborn, terminationGracePeriodSeconds=240)
    old, container = await lab.report("old"), await lab.container_id("old")
    # Force alone would leave the container 2 s. One that is already stopping keeps its grace period.
    await lab.kubectl("delete", "pod", "old", "--wait=false")
    await lab.event("old", "Killing")
    await lab.kubectl("delete", "pod", "old", "--force")
    # Kubelet's sweep unprepares the claim within a minute, although the container runs on.
    await until_cdi_files(lab, lab.node, 0, seconds=90)
    await pod_on_claim(lab, "new", 8)
    await lab.event("new", NOT_PREPARED, "is still prepared for ResourceClaim")

    await lab.node.ctr("tasks", "kill", "--signal=KILL", container)  # This fails unless it still runs.
    await lab.kubectl("annotate", "pod", "new", "example.com/try=again")
    assert (await lab.report("new", seconds=40))["devices"] == old["devices"]


@side_by_side  # It takes a replica of the operator down, which the test above does not need.
async def test_after_a_reboot_pods_on_claims_wait_for_the_agent_and_start_again(lab):
    node = lab.node
    await job_on_claims(lab, 2, pods=1, pod_spec=ON_FAILURE)
    await job_on_claims(lab, 2, "once", pods=1, backoffLimit=0)
    ((pod, first),), ((once, _),) = await lab.reports(1), await lab.reports(1, "once")
    await node.reboot()
    # Kubelet prepares the claim again before the agent's own pod has started.
    refused = await lab.event(pod.name, NOT_PREPARED, "not registered")
    second = await lab.report(pod.name, restarts=1, seconds=120)
    await seconds_from_event_to_start(lab, pod.name, refused)
    assert second["devices"] == first["devices"]
    await equipped(lab, pod, second)
    assert "DisruptionTarget" not in json.dumps(await lab.until_status(once.name, '"Failed"', '"exitCode": 255'))

    # Kubelet appends the second answer to the first.
    devices = [f"{keys.DRA_DRIVER}/{node.name}/npu-{npu}" for npu in first["minors"]]
    assert await node.claimed_devices(lab.namespace) == {pod.name: {"train": sorted(devices * 2)}}
    assert [list(each.npus) for each in (await lab.npu_node(node.name)).allocations] == [first["minors"]]


async def test_no_npu_is_offered_while_the_runtime_is_not_known_to_have_cdi(lab):
    await lab.sandbox.helm("upgrade", "--reuse-values", "--set=dra.runtimeHasCDI=false")
    for node in lab.sandbox.nodes:
        status = await lab.npu_node(node.name, npunode.INTERFACE_READY, "RuntimeWithoutCDI")
        assert "containerd://1.7." in meta.find(status.conditions, npunode.INTERFACE_READY).message
        await lab.until_npus(node, 0)
