"""Each kind of workload, from its example."""

import asyncio
import hashlib
import json

import pytest

from a5_operator.api import keys, meta
from a5_operator.controller.workloads import Workloads
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import STRATEGIC_PATCH, ApiError, Query
from a5_operator.workloads import kueue
from tests.support import examples, manifests
from tests.support.examples import LWS, load
from tests.support.side_by_side import side_by_side


async def one_gang(lab, table, count, besides=(), generation=None):
    """The pods' names in rank order, once all have started with the table and with variables that agree with it."""
    reports = await lab.reports(count, None, {pod.uid for pod in besides})
    status = await lab.table(table, generation=generation)
    assert [allocation.uid for allocation in status.pods] == [pod.uid for pod, _ in reports]
    first = 0
    for rank, (pod, report) in enumerate(reports):
        wanted = {"A5_POD_RANK": rank, "A5_FIRST_RANK": first, "A5_RANK_COUNT": status.ranks}
        wanted |= {"PET_NODE_RANK": rank, "PET_NNODES": count, "PET_NPROC_PER_NODE": pod.npus}
        assert {name: int(report["env"][name]) for name in wanted} == wanted
        assert (report["digest"], pod.pin.node) == (status.digest, pod.node)
        first += pod.npus
    assert len({report["env"]["PET_MASTER_ADDR"] for _, report in reports} - {""}) == 1
    return [pod for pod, _ in reports]


def names(found):
    return [pod.name.removeprefix("train-") for pod in found]


async def tables_are(lab, count):
    async def probe():
        return len(await lab.client.items(Query(kinds.RANK_TABLE, lab.namespace))) == count

    await lab.until(probe, f"{count} RankTables")


async def remove(lab, *found):
    for pod in found:
        await lab.client.delete(kinds.POD.path(lab.namespace, pod.name), pod.uid)


def deployment_gang(**spec):
    workload = load("deployment", **spec)
    workload["metadata"] |= {"name": "train", "annotations": {keys.PODS: "2"}}
    return workload


@side_by_side
async def test_a_job_without_indexes_gets_ranks_and_reaches_its_leader(lab):
    await lab.nodes(Product.POD_950, 2)
    program = """\
import os, socket, time
env = os.environ
port = int(env["PET_MASTER_PORT"])
if env["PET_NODE_RANK"] == "0":
    peer, _ = socket.create_server((env["OWN_IP"], port)).accept()
    peer.sendall(b'"from rank 0"')
    print('"sent"')
else:
    while not (answer := socket.create_connection((env["PET_MASTER_ADDR"], port)).recv(99)):
        time.sleep(0.1)
    print(answer.decode())
"""
    own_ip = {"name": "OWN_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    container = manifests.container(command=["python", "-c", program], env=[own_ip])
    await lab.submit(containers=[container], completionMode="NonIndexed")
    assert [said for _, said in await lab.reports(2, None)] == ["sent", "from rank 0"]
    await lab.table(reason="Finished")
    assert await lab.client.items(Query(kinds.SERVICE, lab.namespace)) == []


@side_by_side
async def test_a_quota_on_services_is_explained_and_stops_no_job(lab):
    await lab.nodes(Product.POD_950, 2)
    async with lab.denying("CREATE", "services"):
        await lab.submit()
        assert {report["env"]["PET_MASTER_ADDR"] for _, report in await lab.reports(2)} == {""}
    await lab.until_described("NoLeaderAddress", "job", "train")


@side_by_side
async def test_a_stateful_gang_scales_and_rolls_without_mixing(lab):
    await lab.nodes(Product.POD_950, 3)
    with pytest.raises(ApiError, match="podManagementPolicy: Parallel"):
        await lab.apply(load("statefulset", podManagementPolicy="OrderedReady"))
    # This is the default strategy. Without a partition, a deleted pod may come back with the old revision.
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}}
    await lab.apply(load("statefulset", updateStrategy=strategy, ordinals={"start": 5}))
    table = "train.statefulset"
    first = await one_gang(lab, table, 2, generation=1)
    await lab.kubectl("scale", "statefulset", "train", "--replicas=3")
    second = await one_gang(lab, table, 3, besides=first, generation=2)
    assert (names(first), names(second)) == (["5", "6"], ["5", "6", "7"])
    printed = await lab.a5ctl("ranktable", "get", "sts/train")
    assert f"sha256:{hashlib.sha256(printed.stdout).hexdigest()}" == (await lab.table(table)).digest

    await lab.kubectl("set", "env", "statefulset/train", "NEW=1")
    await lab.table(table, "RolloutStalled", words="1 of 3 new pods wait")
    await lab.until_described("Delete the old pods", "statefulset", "train")
    await remove(lab, *second)
    await one_gang(lab, table, 3, besides=second, generation=3)
    await lab.kubectl("scale", "statefulset", "train", "--replicas=0")
    assert (await lab.table(table, "Suspended")).plan is None


@pytest.mark.parametrize("placement", ["required", "off"])
@side_by_side
async def test_a_deployment_gang_keeps_its_ranks_and_restarts_whole_when_scaled(lab, placement):
    await lab.nodes(Product.POD_950, 2)
    workload = deployment_gang(strategy={"type": "Recreate"})
    workload["metadata"]["annotations"][keys.PLACEMENT] = placement
    await lab.apply(workload)
    first = await lab.reports(2, None)
    await lab.kubectl("scale", "deployment", "train", "--replicas=3")
    second = await lab.reports(3, None, {pod.uid for pod, _ in first})
    status = await lab.table("train.deployment", generation=2)
    seen = [(report["env"]["PET_NODE_RANK"], report["env"]["PET_NNODES"], report["digest"]) for _, report in second]
    assert seen == [(str(rank), "3", status.digest) for rank in range(3)]
    await lab.kubectl("scale", "deployment", "train", "--replicas=1")
    ((_, alone),) = await lab.reports(1, None, {pod.uid for pod, _ in second})
    assert (alone["env"]["A5_RANK_COUNT"], alone["env"]["PET_MASTER_ADDR"]) == ("4", "127.0.0.1")


@side_by_side
async def test_a_rolling_update_of_a_deployment_gang_is_reported_and_a_full_surge_works(lab):
    await lab.nodes(Product.POD_950, 2)
    await lab.apply(deployment_gang())
    old = await one_gang(lab, "train.deployment", 2)
    await lab.kubectl("set", "env", "deployment/train", "NEW=1")
    await lab.until_described("Set spec.strategy to {type: Recreate}", "deployment", "train")
    surge = {"spec": {"strategy": {"rollingUpdate": {"maxSurge": "100%"}}}}
    await lab.kubectl("patch", "deployment", "train", "-p", json.dumps(surge))
    new = await one_gang(lab, "train.deployment", 2, besides=old, generation=2)
    assert {pod.node for pod in old}.isdisjoint(pod.node for pod in new)


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
@side_by_side
async def test_inference_replicas_are_independent_and_roll_one_by_one(lab, kind):
    await lab.nodes(Product.POD_950, 2)
    await lab.apply(load("deployment") | {"kind": kind})
    old = await lab.reports(2, None)
    assert [report["env"]["A5_RANK_COUNT"] for _, report in old] == ["4", "4"]
    assert len({report["digest"] for _, report in old}) == 2
    assert "has several RankTables" in (await lab.a5ctl("ranktable", "get", "serve")).stderr

    await lab.kubectl("set", "env", f"{kind}/serve", "NEW=1")

    async def rolled():
        running = {pod.uid for pod in await lab.pods(None) if pod.phase == "Running"}
        assert running, "both replicas were down at once"
        return len(running) == 2 and running.isdisjoint(pod.uid for pod, _ in old)

    await lab.until(rolled, "the rollout")
    await lab.kubectl("scale", f"{kind}/serve", "--replicas=1")
    await tables_are(lab, 1)


@side_by_side
async def test_namesakes_of_other_kinds_and_of_earlier_times_share_nothing(lab):
    await lab.nodes(Product.POD_950, 4)
    await lab.submit("train", pods=1, containers=[manifests.container(command=["sleep", "infinity"])], managed=True)
    await lab.table()
    for workload, table in ((load("statefulset"), "train.statefulset"), (deployment_gang(), "train.deployment")):
        uids = []
        for _ in range(2):
            await lab.apply(workload)

            async def fresh(table=table, uids=uids):
                body = await lab.client.get(kinds.RANK_TABLE, table, lab.namespace)
                return body and body["metadata"]["uid"] not in uids and body["metadata"]["uid"]

            uids.append(await lab.until(fresh, "a new RankTable"))
            status = await lab.table(table, generation=1)
            assert {allocation.uid for allocation in status.pods} == {
                p.uid for p in await lab.pods(None) if p.table_uid == uids[-1]
            }
            await lab.kubectl("delete", workload["kind"], "train", "--wait=false")
    await lab.table(generation=1)


@side_by_side
async def test_a_job_set_is_one_gang_and_each_attempt_a_new_generation(lab):
    await lab.nodes(Product.POD_950, 4)
    workload = load("jobset")
    workload["metadata"]["annotations"] = {keys.SUPER_POD_BLOCK: "32"}
    job_set = await lab.apply(workload)
    for job in examples.job_set_jobs(job_set):
        await lab.apply(job)
    first = await one_gang(lab, "train.jobset", 4, generation=1)
    assert [name[:-6] for name in names(first)] == ["workers-0-0", "workers-0-1", "workers-1-0", "workers-1-1"]
    one, other = examples.job_set_jobs(job_set, attempt=1)
    await lab.kubectl("delete", "job", one["metadata"]["name"])
    await lab.apply(one)
    await lab.table("train.jobset", "WaitingForPods", words="2 of 4 pods exist; there is none for workers-1 0")
    await lab.kubectl("delete", "job", other["metadata"]["name"])
    await lab.apply(other)
    await one_gang(lab, "train.jobset", 4, besides=first, generation=2)


@side_by_side
async def test_each_group_of_a_leader_worker_set_is_a_gang(lab):
    await lab.nodes(Product.POD_950, 4)
    lws = await lab.apply(load("leaderworkerset"))

    async def label(name, key, value):
        patch = {"metadata": {"labels": {LWS + key: value}}}
        return await lab.until(lambda: lab.client.patch(kinds.POD.path(lab.namespace, name), patch), f"pod {name}")

    await lab.apply(examples.lws_stateful_set(lws))
    for group in range(2):
        await lab.apply(examples.lws_stateful_set(lws, await label(f"serve-{group}", "group-index", str(group))))
        await label(f"serve-{group}-1", "worker-index", "1")
    reports = await lab.reports(4, None)
    assert [pod.name for pod, _ in reports] == ["serve-0", "serve-0-1", "serve-1", "serve-1-1"]
    digests = [(await lab.table(f"serve.leaderworkerset-{group}")).digest for group in (0, 0, 1, 1)]
    assert [(report["env"]["PET_NODE_RANK"], report["digest"]) for _, report in reports] == list(
        zip("0101", digests, strict=True)
    )

    # A worker that outlives its leader for a moment must not join the next one.
    second_owner = meta.owner_reference(lws) | {"controller": False}
    await lab.kubectl(
        "patch", "statefulset", "serve-1", "-p", json.dumps({"metadata": {"ownerReferences": [second_owner]}})
    )
    await lab.kubectl("delete", "pod", "serve-1")
    await label("serve-1", "group-index", "1")
    await lab.table("serve.leaderworkerset-1", "WaitingForPods", words="none for worker 1")
    await lab.table("serve.leaderworkerset-0", generation=1)


@side_by_side
async def test_kubeflow_and_volcano_jobs(lab):
    await lab.nodes(Product.POD_950, 3)
    mpi = load("mpijob", runLauncherAsWorker=True)
    cases = [
        (load("pytorchjob"), examples.pytorch_pods, "pytorchjob", ["master-0", "worker-0", "worker-1"]),
        (mpi, examples.mpi_children, "mpijob", ["worker-0", "worker-1"]),
        (load("volcano-job"), examples.volcano_pods, "vcjob", ["master-0", "worker-0", "worker-1"]),
    ]
    for workload, children, noun, order in cases:
        created = await lab.apply(workload)
        for child in children(created):
            await lab.apply(child)
        found = await one_gang(lab, f"train.{noun}", len(order))
        assert names(found) == order
        ended = {"conditions": [{"type": "Failed", "status": "True"}], "state": {"phase": "Failed"}}
        await lab.client.patch(examples.kind_of(created).path(lab.namespace, "train", "status"), {"status": ended})
        await lab.kubectl("delete", "pod", *(pod.name for pod in found))
        assert (await lab.table(f"train.{noun}", "Finished")).plan is None


@side_by_side
async def test_bare_pods_form_a_group_are_never_deleted_and_leave_nothing_behind(lab):
    await lab.nodes(Product.POD_950, 3)
    table = "train.podgroup"
    first, second = examples.load_all(examples.DIRECTORY / "pods.yaml")
    twin = first | {"metadata": first["metadata"] | {"name": "twin"}}
    for pod in (first, twin):
        await lab.apply(pod)
    await lab.table(table, "InvalidIndex", words="both have index 0")
    await lab.kubectl("delete", "pod", "twin")
    await lab.apply(second)
    old = await one_gang(lab, table, 2)

    await lab.kubectl("cordon", old[1].node)
    await lab.kubectl("delete", "pod", old[1].name)
    await lab.apply(second)
    await lab.table(table, "PodsStale", words="delete train-a, and create them again")
    assert old[0].uid in {pod.uid for pod in await lab.pods(None)}
    await lab.kubectl("delete", "pod", "train-a", "train-b")
    for pod in (first, second):
        await lab.apply(pod)
    await remove(lab, *await one_gang(lab, table, 2, besides=old, generation=2))
    await tables_are(lab, 0)

    await lab.apply(first | {"metadata": {"name": "alone", "labels": {keys.MANAGED: "true"}}}, stay=False)
    ((_, report),) = await lab.reports(1, None)
    assert report["digest"] == (await lab.table("alone.pod", "Finished")).digest
    await lab.kubectl("delete", "pod", "alone")

    ended = []
    for run in ("first", "second"):
        for pod in (first, second):
            await lab.apply(
                pod | {"metadata": pod["metadata"] | {"name": f"{run}-{pod['metadata']['name']}"}}, stay=False
            )
        ended += [pod.uid for pod, _ in await lab.reports(2, None, besides=ended)]
        await lab.table(table, "Finished", generation=1)


@side_by_side
async def test_kueue_and_other_schedulers_choose_for_themselves(lab):
    first, second = await lab.nodes(Product.POD_950, 2)
    gates = [{"name": kueue.ADMISSION_GATE}, {"name": kueue.TOPOLOGY_GATE}]
    await lab.submit(pod_spec={"schedulingGates": gates})
    assert (await lab.table(reason="WaitingForGates")).plan is None
    for pod, node in zip(await lab.pods(), (second, first), strict=True):
        spec = {"schedulingGates": [gate | {"$patch": "delete"} for gate in gates]}
        spec["nodeSelector"] = {"kubernetes.io/hostname": node.name}
        patch = {"metadata": {"annotations": {kueue.WORKLOAD: "w", kueue.UNCONSTRAINED_TOPOLOGY: "true"}}, "spec": spec}
        await lab.client.patch(kinds.POD.path(lab.namespace, pod.name), patch, STRATEGIC_PATCH)
    assert [(pod.node, pod.pin) for pod, _ in await lab.reports(2)] == [(second.name, None), (first.name, None)]

    await lab.submit("other", pod_spec={"schedulerName": "other"})
    await lab.table("other", "WaitingForScheduler")

    async def bind(pod, node):
        binding = {"metadata": {"name": pod.name}, "target": {"kind": "Node", "name": node.name}}
        path = kinds.POD.path(lab.namespace, pod.name, "binding")
        await lab.until(lambda: lab.client.request("POST", path, binding), "our gate to go")

    await lab.table(reason="Finished")
    await asyncio.gather(*map(bind, await lab.pods("other"), (first, second)))
    assert [(pod.pin, report["env"]["A5_FIRST_RANK"]) for pod, report in await lab.reports(2, "other")] == [
        (None, "0"),
        (None, "8"),
    ]


@side_by_side
async def test_a_replica_that_cannot_bind_is_followed_by_one_on_another_node(lab):
    await lab.nodes(Product.POD_950, 2)
    first, second = lab.hardware
    # The planner does not know that another driver has its device on the second node, and chooses the first.
    name, driver = lab.namespace, f"{lab.namespace}.example.com"
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    selector = {"cel": {"expression": f"device.driver == '{driver}'"}}
    for plural, namespace, spec in (
        ("resourceslices", None, {"driver": driver, "nodeName": second, "pool": pool, "devices": [{"name": "nic"}]}),
        ("deviceclasses", None, {"selectors": [selector]}),
        ("resourceclaims", name, {"devices": {"requests": [{"name": "nic", "exactly": {"deviceClassName": name}}]}}),
    ):
        metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
        await lab.client.create(kinds.Kind("resource.k8s.io/v1", plural), {"metadata": metadata, "spec": spec})
    workload = load("deployment", replicas=1)
    workload["spec"]["template"]["spec"]["resourceClaims"] = [{"name": "nic", "resourceClaimName": name}]
    await lab.apply(workload)

    async def bound():  # The pod cannot start, since no kubelet plugin serves that driver.
        return [pod.node for pod in await lab.pods(None) if pod.node]

    assert await lab.until(bound, "a replica to bind") == [second]
    await lab.until_described(f"did not bind to {first}", "deployment", "serve")


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
@side_by_side
async def test_orphaned_pods_run_on_and_their_table_passes_to_whoever_adopts_them(lab, kind):
    await lab.nodes(Product.POD_950, 2)
    workload, table = deployment_gang() if kind == "Deployment" else load("statefulset"), f"train.{kind.lower()}"
    await lab.apply(workload)
    stayer, leaver = await one_gang(lab, table, 2)
    await lab.kubectl("delete", kind, "train", "--cascade=orphan")
    await lab.kubectl("delete", "pod", leaver.name)
    if kind == "Deployment":
        # Its ReplicaSet replaces the pod meanwhile, and a webhook that never saw the Deployment must know the gang.
        workloads = Workloads(lab.client)
        running = asyncio.create_task(workloads.run())
        above = await workloads.of_new_pod(await lab.client.get(kinds.POD, stayer.name, lab.namespace))
        running.cancel()
        assert above["metadata"]["annotations"][keys.PODS] == "2"
    await lab.apply(workload)
    assert (await one_gang(lab, table, 2, besides=[leaver], generation=2))[0].uid == stayer.uid
    await lab.kubectl("delete", kind, "train", "--cascade=orphan")
    await lab.kubectl("delete", "replicasets,pods", "--all")
    await tables_are(lab, 0)
