"""The real Job controller counts neither a restart nor a drain, and a Job's file can be applied again."""

import asyncio
import contextlib
import json
import signal

import pytest

from a5_operator.api import keys, meta
from a5_operator.controller import retries as job_retries
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import STRATEGIC_PATCH, Query
from a5_operator.workloads import retries
from tests.cluster.test_policies import as_pod, refused
from tests.support import examples, manifests, verdicts
from tests.support.side_by_side import side_by_side

IGNORE = retries.POLICY["rules"][0]
FAIL = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [42]}}
GRACE = {"terminationGracePeriodSeconds": 30}


def trainer(code, npus=1):
    """Exits with this code on SIGTERM."""
    return manifests.container(npus, command=["sh", "-c", f"trap 'exit {code}' TERM; echo {{}}; sleep 600 & wait"])


async def counted(lab, name):
    status = (await lab.client.get(kinds.JOB, name, lab.namespace))["status"]
    return {field: status[field] for field in ("failed", "succeeded", "conditions") if status.get(field)}


async def fail_all_npus(lab, kubelet):
    lab.change(kubelet, faults=[{"npu": npu, "code": "80E01801"} for npu in range(8)])


@side_by_side
async def test_a_repair_is_free_whatever_the_jobs_own_policy(lab):
    first, spare = await lab.nodes(Product.MESHED_350_8, 2)
    await lab.kubectl("cordon", spare.name)
    jobs = {"saves": (0, [IGNORE]), "ignores": (143, [IGNORE, FAIL]), "strict": (143, [FAIL, IGNORE])}
    for name, (code, rules) in jobs.items():
        options = {"annotations": {keys.REPAIR: "true"}, "backoffLimit": 0, "podFailurePolicy": {"rules": rules}}
        await lab.submit(name, GRACE, [trainer(code)], **options)
    old = {pod.uid for name in jobs for pod, _ in await lab.reports(2, name)}
    await lab.kubectl("uncordon", spare.name)
    await fail_all_npus(lab, first)
    for name in jobs:
        assert {pod.node for pod, _ in await lab.reports(2, name, besides=old)} == {spare.name}
        assert await counted(lab, name) == {}


@pytest.mark.slow
async def test_a_pod_that_saves_and_exits_with_0_has_not_succeeded_even_while_the_operator_is_paused(lab):
    await lab.nodes(Product.MESHED_350_8, 1)
    jobs = {"evicted": "Never", "deleted": "OnFailure"}
    for name, policy in jobs.items():
        await lab.submit(name, GRACE | {"restartPolicy": policy}, [trainer(0)], backoffLimit=0)
    victims = [(await lab.reports(2, name))[1][0] for name in jobs]
    evicted, deleted = victims
    calls = await refused_calls(lab)

    operator = lab.process("control", "operator")
    operator.send(signal.SIGSTOP)
    try:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted.name}}
        await lab.client.request("POST", kinds.POD.path(lab.namespace, evicted.name, "eviction"), eviction)
        await lab.client.delete(kinds.POD.path(lab.namespace, deleted.name), deleted.uid)

        async def each_was_refused_twice():
            """A call times out after 3 s, so the pause lasts 6 s."""
            await asyncio.sleep(0.5)  # The API server's metrics are large.
            return await refused_calls(lab) >= calls + 2 * len(victims)

        await lab.until(each_was_refused_twice, "kubelet to repeat the last status")
        for pod in victims:
            assert (await lab.client.get(kinds.POD, pod.name, lab.namespace))["status"]["phase"] == "Running"
    finally:
        operator.send(signal.SIGCONT)
    for name, pod in zip(jobs, victims, strict=True):
        await lab.reports(2, name, besides={pod.uid})
        assert await counted(lab, name) == {}


async def refused_calls(lab):
    lines = (await lab.client.text("/metrics")).splitlines()
    ours = (line for line in lines if line.startswith("apiserver_admission_webhook_rejection_count"))
    return sum(float(line.split()[-1]) for line in ours if "interrupt.a5-operator.io" in line)


@side_by_side
async def test_node_restriction_lets_a_kubelets_last_status_be_changed_and_the_operator_sets_one_condition(lab):
    node = f"absent-{lab.number}"
    metadata = {"namespace": lab.namespace, "name": "pod", "finalizers": ["batch.kubernetes.io/job-tracking"]}
    # The finalizer keeps the garbage collector from this pod, whose owner does not exist.
    metadata["finalizers"].append(held := "example.com/held")
    owner = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": {"name": "train", "uid": "none"}}
    metadata |= {"labels": {keys.MANAGED: "true"}, "ownerReferences": [meta.owner_reference(owner)]}
    spec = {"nodeName": node, "restartPolicy": "OnFailure", "containers": [manifests.container(0)]}
    pod = await lab.client.create(kinds.POD, {"metadata": metadata, "spec": spec})
    await lab.plain_pod("plain", node, manifests.container(0))
    path = kinds.POD.path(lab.namespace, "pod", "status")

    operator = await as_pod(lab, lab.process("control", "operator"))
    disrupted = {"status": {"conditions": [{"type": retries.DISRUPTED, "status": "True"}]}}
    await operator.request("PATCH", path, disrupted, {"dryRun": "All"}, STRATEGIC_PATCH)
    with refused("only labelled pods"):
        await operator.patch(kinds.POD.path(lab.namespace, "plain", "status"), disrupted, STRATEGIC_PATCH)
    for status in ({"phase": "Failed"}, {"podIP": "127.0.0.9"}, {"conditions": [{"type": "Ready", "status": "True"}]}):
        with refused("only the condition DisruptionTarget"):
            await operator.patch(path, {"status": status}, STRATEGIC_PATCH)

    await lab.client.delete(kinds.POD.path(lab.namespace, "pod"), pod["metadata"]["uid"])
    kubelet = await lab.client_named(f"system:node:{node}", "system:nodes")
    for _ in range(2):  # Kubelet writes again when the stored status is not its own.
        stored = await kubelet.patch(path, {"status": {"phase": "Succeeded"}}, STRATEGIC_PATCH)
        assert (stored["status"]["phase"], retries.is_disrupted(stored["status"])) == ("Failed", True)
        assert stored["metadata"]["finalizers"] == [held]
        assert "volcano.sh/controller-out-of-sync" in stored["metadata"]["annotations"]
    await lab.client.patch(kinds.POD.path(lab.namespace, "pod"), {"metadata": {"finalizers": None}})


WAYS = {"apply": ["apply"], "server": ["apply", "--server-side"], "create": ["create"]}


@side_by_side
@pytest.mark.parametrize("explicit", [True, False], ids=["with TerminatingOrFailed", "without it"])
async def test_a_jobs_file_can_be_applied_again(lab, tmp_path, explicit):
    for first, later in (("apply", "apply"), ("server", "server"), ("create", "apply"), ("create", "server")):
        name, file = f"{first}-{later}", tmp_path / "job.json"
        written = {"podReplacementPolicy": "TerminatingOrFailed"} if explicit else {}
        file.write_text(json.dumps(manifests.job(name, suspend=True, backoffLimit=3, **written)))
        said = await lab.kubectl(*WAYS[first], "-f", file)
        job, is_left_alone = await lab.client.get(kinds.JOB, name, lab.namespace), explicit and first != "create"
        assert ("a drained pod counts" in said, "podFailurePolicy" not in job["spec"]) == (is_left_alone, is_left_alone)

        stopped = await job_retries.stop(lab.client, job)
        assert stopped["spec"]["backoffLimit"] == 0
        for _ in range(2):
            said = await lab.kubectl(*WAYS[later], "-f", file)
            assert ("stays Failed" in said) == (explicit and not is_left_alone)
        assert (await lab.client.get(kinds.JOB, name, lab.namespace))["spec"] == job["spec"]


@side_by_side
@pytest.mark.parametrize("kind", ["pytorchjob", "volcano-job"])
async def test_a_neighbours_controller_sees_no_end_of_a_pod_that_is_restarted(lab, kind):
    """The test makes the pods, and judges each change of them as that controller would."""
    workload = examples.load(kind)
    if kind == "pytorchjob":
        pods_of, judge = examples.pytorch_pods, verdicts.pytorch
        for role in workload["spec"]["pytorchReplicaSpecs"].values():
            role["restartPolicy"] = "Never"
    else:
        pods_of, judge = examples.volcano_pods, verdicts.volcano
        workload["spec"] |= {"schedulerName": "default-scheduler", "policies": verdicts.VOLCANO_POLICIES}
    for template in examples.templates(workload):
        template["metadata"]["annotations"] = {keys.REPAIR: "true"}
        template["spec"]["containers"][0]["resources"] = trainer(0)["resources"]
    (kubelet,) = await lab.nodes(Product.MESHED_350_8, 1)
    created = await lab.apply(workload)
    for pod in pods_of(created):
        pod["spec"] |= GRACE | {"restartPolicy": "Never"}
        await lab.client.create(kinds.POD, examples.running(pod, trainer(0)["command"]))
    await lab.reports(3, None)

    query = Query(kinds.POD, lab.namespace)
    listed = await lab.client.request("GET", query.path)
    present, concluded = {pod["metadata"]["uid"]: pod for pod in listed["items"]}, set()
    await fail_all_npus(lab, kubelet)
    changes = lab.client.watch(query, listed["metadata"]["resourceVersion"])
    async with asyncio.timeout(60), contextlib.aclosing(changes):
        while present:
            change = await anext(changes)
            old = present.pop(uid := change["object"]["metadata"]["uid"])
            if change["type"] != "DELETED":
                present[uid] = change["object"]
            concluded.add(judge(created, old, present.get(uid)))
    assert concluded == {None}


@side_by_side
async def test_ranks_that_agree_to_stop_when_one_is_evicted_have_not_succeeded(lab, tmp_path):
    await lab.nodes(Product.MESHED_350_8, 1)
    # The pod that is told to stop outlasts its peer, as one does that writes the checkpoint.
    script = f"""
        test -e {tmp_path}/stop && exit 0
        trap 'touch {tmp_path}/stop; until test -e {tmp_path}/saved; do sleep 0.05; done; exit 0' TERM
        echo {{}}
        until test -e {tmp_path}/stop; do sleep 0.05; done
    """
    container = manifests.container(2, command=["sh", "-c", script])
    await lab.submit("train", {"terminationGracePeriodSeconds": 60}, [container], backoffLimit=0)
    (peer, _), (evicted, _) = await lab.reports(2)
    await lab.client.delete(kinds.POD.path(lab.namespace, evicted.name), evicted.uid)

    async def is_gone():
        return await lab.client.get(kinds.POD, peer.name, lab.namespace) is None

    await lab.until(is_gone, "the peer to be made again")
    assert await counted(lab, "train") == {}
    (tmp_path / "saved").touch()
    status = await lab.table(reason="Finished", words="has succeeded")
    assert {allocation.uid for allocation in status.pods}.isdisjoint({peer.uid, evicted.uid})


@side_by_side
async def test_a_pod_is_replaced_while_its_job_has_a_wrong_setting(lab):
    await lab.nodes(Product.MESHED_350_8, 1)
    await lab.submit("train", GRACE, [trainer(0)], pods=1)
    ((old, _),) = await lab.reports(1)
    await lab.kubectl("annotate", "job", "train", f"{keys.REPAIR}=maybe")
    await lab.client.delete(kinds.POD.path(lab.namespace, old.name), old.uid)
    await lab.reports(1, besides={old.uid})
