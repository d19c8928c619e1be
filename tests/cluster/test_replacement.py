"""The table follows its pods, and survives every restart."""

import signal

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import STRATEGIC_PATCH, Query
from a5_operator.workloads.adapters import job
from tests.support import lab as labs
from tests.support import manifests
from tests.support.lab import reader
from tests.support.side_by_side import side_by_side


async def remove(lab, pod, **options):
    """Without its finalizer the Job replaces a pod at once, and not after ten seconds."""
    path = kinds.POD.path(lab.namespace, pod.name)
    patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [job.TRACKING_FINALIZER]}}
    await lab.client.patch(path, patch, STRATEGIC_PATCH)
    await lab.client.delete(path, pod.uid, **options)


@side_by_side
async def test_a_pod_that_moves_restarts_the_gang_without_using_a_retry(lab):
    await lab.nodes(Product.POD_950, 3)
    await lab.submit(containers=[reader(stay=True)], backoffLimit=0)
    old = await lab.reports(2)
    await lab.kubectl("cordon", old[1][0].node)
    await remove(lab, old[1][0])

    new = await lab.reports(2, besides={pod.uid for pod, _ in old})
    status = await lab.table(generation=2)
    assert {report["digest"] for _, report in new} == {status.digest} != {old[0][1]["digest"]}
    assert [(allocation.uid, allocation.node) for allocation in status.pods] == [(pod.uid, pod.node) for pod, _ in new]
    assert "failed" not in (await lab.client.get(kinds.JOB, "train", lab.namespace))["status"]

    async def only_the_new_chunks_are_left():
        chunks = await lab.client.items(Query(kinds.CHUNK, lab.namespace))
        return tuple(chunk["metadata"]["name"] for chunk in chunks) == status.chunks

    await lab.until(only_the_new_chunks_are_left, "the old chunks to go")


@side_by_side
async def test_a_pod_that_fails_comes_back_on_its_npus_and_nobody_else_restarts(lab):
    await lab.nodes(Product.POD_950, 2)
    await lab.submit(containers=[reader(stay=True)])
    (stayer, first), (victim, _) = await lab.reports(2)
    lab.worker(victim).children["train"].send(signal.SIGKILL)
    await lab.table(reason="WaitingForPods", words="none for index 1")
    (still, _), (_, report) = await lab.reports(2, besides={victim.uid})
    assert (still.uid, report["digest"]) == (stayer.uid, first["digest"])
    await lab.table(generation=2)


async def test_a_new_pod_of_the_same_name_on_the_same_npus_never_reads_the_old_table(lab):
    # A Job's pods get random names, so this Job is left to a controller that does not exist and we make its pods.
    kubelets = await lab.nodes(Product.POD_950, 3)
    workload = await lab.submit(
        containers=[reader(stay=True)], managedBy="example.com/nobody", annotations=labs.UNPLACED
    )

    async def create(index, kubelet):
        pod = manifests.pod_of(workload, index)
        pod["metadata"]["namespace"] = lab.namespace
        pod["spec"]["nodeName"] = kubelet.name
        await lab.client.create(kinds.POD, pod)

    await create(0, kubelets[0])
    await create(1, kubelets[1])
    old = await lab.reports(2)
    operator = lab.process("control", "operator")
    for pod, _ in old:
        await lab.client.delete(kinds.POD.path(lab.namespace, pod.name), pod.uid, gracePeriodSeconds=0)
    await create(0, kubelets[0])
    async with kubelets[0].paused():
        await lab.kubectl("cordon", kubelets[2].name)
        await create(1, kubelets[2])
        await lab.table(reason="WaitingForScheduler", words="1 of 2 pods have a node")
    # Put back the worst that a slow operator could leave: the old generation, Ready, for the old UIDs.
    operator.send(signal.SIGSTOP)
    try:
        stale = {"status": {"phase": "Ready"}}
        await lab.client.patch(kinds.RANK_TABLE.path(lab.namespace, "train", "status"), stale)
        await lab.until_described("generation 1 of RankTable train is from before this pod", "pod", "train-0")
        assert not lab.worker((await lab.pods())[0]).children
        assert not list(kubelets[0].host.glob("var/lib/a5-operator/allocations/*/config/*"))
    finally:
        operator.send(signal.SIGCONT)
    await lab.kubectl("uncordon", kubelets[2].name)
    new = await lab.reports(2, besides={pod.uid for pod, _ in old})
    assert (new[0][0].name, new[0][0].node) == (old[0][0].name, old[0][0].node)
    assert {report["digest"] for _, report in new} == {(await lab.table(generation=2)).digest} != {old[0][1]["digest"]}


@side_by_side
async def test_a_job_made_again_under_its_name_starts_afresh(lab):
    await lab.nodes(Product.POD_950, 1)
    await lab.submit(pods=1, containers=[reader(stay=True)])
    ((old, _),) = await lab.reports(1)
    await lab.kubectl("delete", "job", "train", "--wait=false")
    await lab.submit(pods=1, containers=[reader(stay=True)], annotations={keys.SCALE_OUT: "ubg"})
    ((_, report),) = await lab.reports(1, besides={old.uid})
    status = await lab.table(generation=1)
    assert (status.scale_out, status.digest) == ("UBG", report["digest"])


async def test_operator_agent_and_kubelet_may_each_restart_under_a_running_job(lab):
    (kubelet,) = await lab.nodes(Product.MESHED_350_8, 1)
    await lab.submit(pods=1, containers=[reader(2, stay=True)], pod_spec={"restartPolicy": "OnFailure"})
    ((pod, first),) = await lab.reports(1)
    before = await lab.client.get(kinds.RANK_TABLE, "train", lab.namespace)

    for restart in (lab.process(kubelet.name, "agent").stop, kubelet.restart):
        registrations = kubelet.devices.registrations
        await restart()

        async def registered(registrations=registrations):
            return kubelet.devices.registrations > registrations

        await lab.until(registered, "the agent to register again")
    await lab.process("control", "operator").stop()
    await lab.submit("later", pods=1, containers=[reader(2)])
    await lab.reports(1, "later")

    # A container that restarts is held again, and the hold remakes what is missing.
    (table_file,) = kubelet.host.glob("var/lib/a5-operator/allocations/0-1/config/hccl.json")
    table_file.unlink()
    lab.worker(pod).children["train"].send(signal.SIGKILL)
    ((same, again),) = await lab.reports(1, starts=2)
    assert (same.uid, again["digest"]) == (pod.uid, first["digest"])
    after = await lab.table(generation=1)
    assert after.json_object()["pods"] == before["status"]["pods"]


async def test_with_the_operator_down_only_labelled_pods_wait(lab):
    await lab.nodes(Product.POD_950, 1)
    scale = ("-n", labs.cluster.NAMESPACE, "scale", "deployment", "a5-operator")
    await lab.kubectl(*scale, "--replicas=0")
    try:

        async def stopped():
            return not lab.sandbox.operators()

        await lab.until(stopped, "the operator to stop")
        await lab.submit(pods=1, containers=[reader(4)])
        plain = manifests.container(4, command=["python", "-c", "import os, json; print(json.dumps(dict(os.environ)))"])
        await lab.submit("plain", pods=1, containers=[plain], managed=False, annotations={keys.REPAIR: "on"})
        ((_, env),) = await lab.reports(1, "plain")
        assert (len(env[keys.VISIBLE_DEVICES].split(",")), keys.TABLE_VARIABLE in env) == (4, False)
        await lab.until_described("failed calling webhook", "job", "train")
    finally:
        await lab.kubectl(*scale, "--replicas=1")
    await lab.reports(1)
