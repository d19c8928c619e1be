"""Gangs are placed whole, tightly and in turn, on the stock scheduler.

Most nodes here are idle ones: their pods bind but never start, and stay until the test ends them.
"""

import json
import random

import orjson

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.kinds import Kind
from a5_operator.workloads.selectors import HOSTNAME
from a5_operator.workloads.terms import REQUIRED
from tests.support import manifests, storage
from tests.support.lab import reader
from tests.support.side_by_side import side_by_side


async def idle_950s(lab, count, **options):
    await lab.nodes(Product.POD_950, count, idle=True, **options)
    return list(lab.hardware)


async def end(lab, job):
    """Does kubelet's part for pods on idle nodes."""
    for pod in await lab.pods(job):
        await lab.client.patch(kinds.POD.path(lab.namespace, pod.name, "status"), {"status": {"phase": "Succeeded"}})
    await lab.table(job, "Finished")


async def planned(lab, job="train", replans=0):
    async def probe():
        status = ((await lab.client.get(kinds.RANK_TABLE, job, lab.namespace)) or {}).get("status", {})
        plan = status.get("plan")
        return plan and not plan["abandoned"] and status["replans"] == replans and plan["nodes"]

    return await lab.until(probe, f"plan {replans + 1} of {job}")


async def assert_no_retry_was_used(lab):
    assert "failed" not in (await lab.client.get(kinds.JOB, "train", lab.namespace))["status"]


async def test_two_jobs_of_sixty_percent_run_one_after_the_other(lab):
    await lab.nodes(Product.POD_950, 5)
    for name in ("first", "second"):
        await lab.submit(name, pods=3, containers=[reader(stay=True)])
        await planned(lab, "first")
    running = {pod.node: lab.worker(pod) for pod, _ in await lab.reports(3, "first")}
    words = "Needs 3 pods of 8 NPUs; the best fit is 2 pods. Excluded nodes: 3 with too few free NPUs"
    await lab.table("second", "WaitingForCapacity", words=words)
    await lab.until_described(words, "job", "second")
    assert [pod.gated for pod in await lab.pods("second")] == [True] * 3

    await lab.kubectl("delete", "job", "first")
    reused = [running[pod.node] for pod, _ in await lab.reports(3, "second") if pod.node in running]
    assert reused
    assert not any(worker.children["train"].running for worker in reused)


@side_by_side
async def test_ranks_are_consecutive_in_each_rack_whatever_order_pods_arrive_in(lab):
    await idle_950s(lab, 16, rack_nodes=4)
    workload = await lab.submit(pods=10, managedBy="example.com/nobody", annotations={keys.RACK_BLOCK: "16"})
    for index in random.Random(1).sample(range(10), 10):
        assert all(pod.gated for pod in await lab.pods())
        pod = manifests.pod_of(workload, index)
        pod["metadata"]["namespace"] = lab.namespace
        await lab.client.create(kinds.POD, pod)
    status = await lab.table()
    assert await lab.bound(10) == list(status.plan.nodes)
    racks = [rank["rack_id"] for rank in json.loads((await lab.a5ctl("ranktable", "get", "train")).stdout)["rank_list"]]
    first = racks[0]
    assert racks == [first] * 32 + [first + 1] * 32 + [first + 2] * 16
    assert (status.plan.racks, status.plan.super_pods) == (3, 1)


async def test_a_node_that_is_tainted_just_before_release_is_never_pinned_to(lab):
    await idle_950s(lab, 3)
    async with lab.denying("UPDATE", "pods"):
        await lab.submit(backoffLimit=0)
        bad = (await planned(lab))[0]
        original = {pod.uid for pod in await lab.pods()}
        await lab.kubectl("taint", "node", bad, "repair=now:NoSchedule")
        nodes = await planned(lab, replans=1)
    assert bad not in nodes
    assert await lab.bound(2) == nodes
    assert {pod.uid for pod in await lab.pods()} == original
    await lab.until_described(f"was to go to {bad}, now a node with an untolerated taint: repair", "job", "train")


async def released_but_unbound(lab):
    await lab.submit(backoffLimit=0)
    nodes = await planned(lab)

    async def released():
        return [pod.pin and pod.pin.node for pod in await lab.pods()] == nodes

    await lab.until(released, "the pods to be pinned")
    return nodes


@side_by_side
async def test_a_node_that_is_tainted_just_after_release_costs_no_retry(lab):
    await idle_950s(lab, 3)
    async with lab.denying("CREATE", "pods/binding"):
        bad = (await released_but_unbound(lab))[1]
        await lab.kubectl("taint", "node", bad, "repair=now:NoSchedule")
        nodes = await planned(lab, replans=1)
    assert bad not in nodes
    assert await lab.bound(2) == nodes
    await lab.table()
    await assert_no_retry_was_used(lab)


@side_by_side
async def test_an_unlabelled_pod_that_takes_a_planned_node_moves_the_job_and_leaks_nothing(lab):
    await lab.nodes(Product.POD_950, 4)
    async with lab.denying("CREATE", "pods/binding"):
        taken = (await released_but_unbound(lab))[0]
        await lab.plain_pod("intruder", taken, manifests.container(1, command=["sleep", "600"]))
    await lab.until_described(f"did not bind to {taken} within 6 s", "job", "train")
    assert taken not in {pod.node for pod, _ in await lab.reports(2)}
    await lab.table(reason="Finished")
    await assert_no_retry_was_used(lab)
    await lab.submit("rest", pods=3)
    assert taken not in await lab.bound(3, "rest")


async def test_the_operator_may_die_between_plan_and_release(lab):
    await idle_950s(lab, 3)
    async with lab.denying("UPDATE", "pods"):
        await lab.submit()
        nodes = await planned(lab)
        await lab.process("control", "operator").stop()
        await lab.submit("rival")
        # The new operator knows from the stored plan alone that two of three nodes are taken.
        await lab.table("rival", "WaitingForCapacity", words="the best fit is 1 pod")
        assert all(pod.gated for pod in await lab.pods())
    assert await lab.bound(2) == nodes
    assert (await lab.table()).replans == 0


async def test_cpu_host_ports_and_anti_affinity_of_other_pods_are_honoured(lab):
    nodes = await idle_950s(lab, 6)
    await lab.plain_pod("cpu", nodes[0], manifests.container(0) | {"resources": {"requests": {"cpu": "190"}}})
    await lab.plain_pod("port", nodes[1], manifests.container(0, ports=[{"containerPort": 80, "hostPort": 29500}]))
    await lab.plain_pod("noisy", nodes[2], manifests.container(0), labels={"noisy": "yes"})
    await lab.plain_pod("npus", nodes[3], manifests.container(7))
    container = reader(2, ports=[{"containerPort": 29500, "hostPort": 29500}])
    container["resources"]["requests"] = {"cpu": "4"}
    away = [{"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"noisy": "yes"}}}]
    options = {"containers": [container], "pod_spec": {"affinity": {"podAntiAffinity": {REQUIRED: away}}}}
    await lab.submit("three", pods=3, **options)
    status = await lab.table("three", "WaitingForCapacity")
    for words in (
        "best fit is 2 pods",
        "1 short of cpu",
        "1 with a host port in use",
        "1 ruled out by pod anti-affinity",
    ):
        assert words in status.ready_message
    await lab.submit(**options)
    assert await lab.bound(2) == nodes[4:]


@side_by_side
async def test_replicas_keep_their_spread_although_each_is_pinned(lab):
    nodes = await idle_950s(lab, 6, rack_nodes=2)
    constraint = {"maxSkew": 1, "topologyKey": keys.RACK_LABEL, "whenUnsatisfiable": "DoNotSchedule"}
    spread = [constraint | {"labelSelector": {"matchLabels": {"app": "serve"}}}]
    spec = {"containers": [manifests.container(1)], "topologySpreadConstraints": spread}
    template = {"metadata": {"labels": {"app": "serve", keys.MANAGED: "true"}}, "spec": spec}
    await lab.plain_pod("unlabelled", nodes[0], manifests.container(0), labels={"app": "serve"})
    deployment = {"replicas": 5, "selector": {"matchLabels": template["metadata"]["labels"]}, "template": template}
    await lab.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "serve"}, "spec": deployment})
    assert sorted(nodes.index(name) // 2 for name in await lab.bound(5, None)) == [0, 1, 1, 2, 2]


@side_by_side
async def test_a_job_waits_for_its_claim_and_goes_to_the_volume_on_a_cordoned_node(lab):
    *_, last = await idle_950s(lab, 3)
    await lab.client.patch(kinds.NODE.path(name=last), {"spec": {"unschedulable": True}})
    await lab.submit(pods=1, pod_spec=storage.mounting("data") | {"tolerations": [{"operator": "Exists"}]})
    assert (await lab.table(reason="WaitingForVolumes")).plan is None
    await lab.client.create(kinds.VOLUME, storage.volume(lab.namespace, last))
    claim = storage.claim("data", lab.namespace)
    await lab.client.create(kinds.CLAIM, claim | {"metadata": {"name": "data", "namespace": lab.namespace}})
    assert await lab.bound(1) == await planned(lab) == [last]


async def test_a_small_job_passes_a_big_one_once_but_cannot_starve_it(lab):
    await idle_950s(lab, 4)
    await lab.submit("a-old", pods=2)
    await lab.bound(2, "a-old")
    await lab.submit("b-big", pods=4)
    await lab.table("b-big", "WaitingForCapacity")
    await lab.submit("c-small", pods=1)
    await lab.bound(1, "c-small")

    await end(lab, "a-old")
    await lab.submit("d-small", pods=1)
    await lab.table("d-small", "WaitingForCapacity", words="reserved for a job that is ahead in the queue")
    await end(lab, "c-small")
    await lab.bound(4, "b-big")
    await end(lab, "b-big")
    await lab.bound(1, "d-small")


async def test_priority_comes_before_age_also_after_a_restart(lab):
    await idle_950s(lab, 1)
    priority_classes = Kind("scheduling.k8s.io/v1", "priorityclasses")
    await lab.client.create(
        priority_classes, {"metadata": {"name": lab.namespace}, "value": 9, "preemptionPolicy": "Never"}
    )
    await lab.submit("a-running", pods=1)
    await lab.bound(1, "a-running")
    for name, pod_spec in (("b-older", {}), ("c-urgent", {"priorityClassName": lab.namespace})):
        await lab.submit(name, pods=1, pod_spec=pod_spec)
        await lab.table(name, "WaitingForCapacity")
    await lab.process("control", "operator").stop()
    await end(lab, "a-running")
    await lab.bound(1, "c-urgent")
    assert [pod.gated for pod in await lab.pods("b-older")] == [True]
    assert "1 queued job" in (await lab.a5ctl("plan", "--pods", 1)).stderr


async def test_a_terminating_pod_keeps_its_node(lab):
    await idle_950s(lab, 1)
    await lab.submit("first", pods=1)
    await lab.bound(1, "first")
    await lab.submit(pods=1)
    await lab.kubectl("delete", "job", "first")

    async def only_the_pod_is_left():
        return not await lab.pods("first") and not await lab.client.get(kinds.RANK_TABLE, "first", lab.namespace)

    await lab.until(only_the_pod_is_left, "the garbage collector")
    await lab.submit("witness", pods=1)
    await lab.table("witness", "WaitingForCapacity", words="1 with too few free NPUs")
    await lab.kubectl("delete", "pod", "-l", "job-name=first", "--force")
    await lab.bound(1)


@side_by_side
async def test_preferred_breaks_blocks_off_gives_no_pin_and_another_gate_comes_first(lab):
    await idle_950s(lab, 3, rack_nodes=1)
    blocks = {keys.RACK_BLOCK: "16"}
    await lab.submit("strict", annotations=blocks)
    await lab.table("strict", "WaitingForCapacity", words="There is room for 3, but not in whole blocks")
    await lab.submit("soft", annotations=blocks | {keys.PLACEMENT: "preferred"})
    assert "It breaks the rack blocks" in (await lab.table("soft")).plan.summary

    await lab.submit(
        pods=1, annotations={keys.PLACEMENT: "off"}, pod_spec={"schedulingGates": [{"name": "example.com/quota"}]}
    )
    await lab.table(reason="WaitingForGates", words="example.com/quota")
    (pod,) = await lab.pods()
    await lab.client.patch(
        kinds.POD.path(lab.namespace, pod.name), {"spec": {"schedulingGates": [{"name": keys.GATE}]}}
    )
    assert (await lab.table()).plan is None
    assert "affinity" not in (await lab.client.get(kinds.POD, pod.name, lab.namespace))["spec"]


@side_by_side
async def test_a_job_may_have_placement_and_no_table(lab):
    await lab.nodes(Product.POD_950, 1)
    program = "import os, json, signal; print(json.dumps(dict(os.environ)), flush=True); signal.pause()"
    container = manifests.container(4, command=["python", "-c", program])
    await lab.submit(containers=[container], annotations={keys.RANK_TABLE: "off"})
    for pod, env in await lab.reports(2):
        assert (keys.TABLE_VARIABLE in env, env["A5_FIRST_RANK"], pod.pin.node) == (False, str(4 * pod.index), pod.node)
    assert (await lab.table(reason="Placed")).digest is None


async def test_a5ctl_plan_gives_the_operators_answer_live_and_from_a_snapshot(lab, tmp_path):
    nodes = await idle_950s(lab, 12, rack_nodes=4)
    await lab.kubectl("cordon", nodes[5])
    await lab.plain_pod("npus", nodes[9], manifests.container(1))
    await lab.submit("earlier", pods=1)
    await lab.bound(1, "earlier")
    manifest, snapshot = tmp_path / "job.json", tmp_path / "cluster.yaml"
    manifest.write_bytes(orjson.dumps(await lab.submit(pods=6, suspend=True, annotations={"ra-block": "16"})))
    snapshot.write_text(await lab.kubectl("get", "nodes,npunodes,pods,ranktables", "-A", "-o", "yaml"))
    live, filed = [
        json.loads((await lab.a5ctl("plan", "-f", manifest, "-o", "json", *more)).stdout)
        for more in ((), ("--cluster", snapshot))
    ]

    await lab.client.patch(kinds.JOB.path(lab.namespace, "train"), {"spec": {"suspend": False}})
    assert live == filed
    assert [pod["node"] for pod in live["pods"]] == await lab.bound(6)

    # A suspended job holds nothing.
    await lab.client.patch(kinds.JOB.path(lab.namespace, "train"), {"spec": {"suspend": True}})
    assert (await lab.table(reason="Suspended")).plan is None
