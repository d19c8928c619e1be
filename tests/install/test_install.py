"""One install with two replicas, from its first moment to its removal. The tests run in this order."""

import base64
import hashlib
import json
import shutil
import signal
from pathlib import Path

import aiohttp
import pytest
from cryptography import x509

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds, ping
from a5_operator.kube.client import ApiError, Query
from a5_operator.kube.kinds import Kind
from a5_operator.sandbox.cluster import CHART, NAMESPACE
from tests.support import accounting, manifests
from tests.support.lab import NAMESPACES, reader

DEFINITIONS = Kind("apiextensions.k8s.io/v1", "customresourcedefinitions")
HOLD = {"schedulingGates": [{"name": "test/hold"}]}


async def holder(lab):
    return (await lab.client.get(kinds.LEASE, keys.OPERATOR, NAMESPACE))["spec"]["holderIdentity"].partition("_")[0]


async def replicas(lab):
    """The leader's process and the other's, once both are ready."""

    async def probe():
        ready = {w.pod["metadata"]["name"]: w.children["operator"] for w in lab.sandbox.operators() if w.ready}
        return len(ready) == 2 and (leader := ready.pop(await holder(lab), None)) and (leader, *ready.values())

    return await lab.until(probe, "two replicas and a leader")


async def logged(lab, child, words):
    async def probe():
        return any(words in json.loads(line)["message"] for line in child.log.read_text().splitlines())

    await lab.until(probe, f"the log to say {words}")


async def let_go(lab, job):
    for pod in await lab.pods(job):
        patch = {"spec": {"schedulingGates": [{"name": keys.GATE}]}}
        await lab.client.patch(kinds.POD.path(lab.namespace, pod.name), patch)


async def test_the_webhook_answers_as_soon_as_helm_returns(sandbox):
    await ping.ping(sandbox.client, NAMESPACE)


async def test_only_the_leader_reports_the_clusters_gauges(lab):
    await logged(lab, (await replicas(lab))[0], "Leading")
    for worker in lab.sandbox.operators():
        async with aiohttp.request("GET", f"http://{worker.ip}:8080/metrics") as response:
            text = await response.text()
        leads = worker.pod["metadata"]["name"] == await holder(lab)
        assert (f"a5_operator_leader {leads:.1f}" in text, "a5_queue_depth" in text) == (True, leads)


async def test_a_leader_that_is_frozen_with_a_plan_promises_nothing_when_it_thaws(lab):
    leader, standby = await replicas(lab)
    await lab.nodes(Product.POD_950, 2, idle=True)
    await logged(lab, leader, "Leading")
    await lab.kubectl("create", "priorityclass", "urgent", "--value=10")
    await lab.submit("first", pod_spec=HOLD)
    await lab.submit("urgent", pod_spec=HOLD | {"priorityClassName": "urgent"})
    for job in ("first", "urgent"):
        await lab.table(job, "WaitingForGates")
    try:
        async with lab.denying("UPDATE", "ranktables/status"):
            await let_go(lab, "first")
            # The only write that it now has to make is that of its plan.
            await logged(lab, leader, "ranktables/first/status")
            as_the_leader_knows_it = await lab.client.get(kinds.RANK_TABLE, "first", lab.namespace)
            leader.send(signal.SIGSTOP)
            await let_go(lab, "urgent")
        await logged(lab, standby, "Leading")
        await lab.table("urgent")
        await lab.table("first", "WaitingForCapacity")
    finally:
        leader.send(signal.SIGCONT)
    await logged(lab, leader, "This replica no longer leads")

    assert (await lab.table("first", "WaitingForCapacity")).plan is None
    assert all(pod.gated for pod in await lab.pods("first"))
    assert set(await lab.bound(2, "urgent")) == set(lab.hardware)
    epoch = int(as_the_leader_knows_it["metadata"]["annotations"][keys.EPOCH])
    for table in await lab.client.items(Query(kinds.RANK_TABLE, lab.namespace)):
        assert int(table["metadata"]["annotations"][keys.EPOCH]) > epoch
    # It can lead again.
    await lab.client.request("DELETE", kinds.POD.path(NAMESPACE, await holder(lab)))
    await lab.kubectl("delete", "job", "urgent", "--wait=false")
    await lab.client.request(
        "DELETE", kinds.POD.path(lab.namespace), {"gracePeriodSeconds": 0}, {"labelSelector": "job-name=urgent"}
    )
    await lab.table("first")


async def test_a_write_that_was_on_its_way_fails_after_a_takeover(lab):
    await replicas(lab)
    await lab.submit(pod_spec=HOLD)
    await lab.table(reason="WaitingForGates")
    late = await lab.client.get(kinds.RANK_TABLE, "train", lab.namespace)
    await lab.client.request("DELETE", kinds.LEASE.path(NAMESPACE, keys.OPERATOR))

    async def taken_over():
        stored = await lab.client.get(kinds.RANK_TABLE, "train", lab.namespace)
        return int(stored["metadata"]["annotations"][keys.EPOCH]) > int(late["metadata"]["annotations"][keys.EPOCH])

    await lab.until(taken_over, "a higher epoch, though the Lease starts anew")
    with pytest.raises(ApiError, match="has been modified"):
        await lab.client.update(kinds.RANK_TABLE, late, "status")


@pytest.mark.slow
async def test_usage_agrees_with_the_pods_own_times_across_a_change_of_leader(lab, tmp_path):
    leader, _ = await replicas(lab)
    await accounting.compare(lab, leader, tmp_path)


@pytest.mark.slow
async def test_upgrade_and_rollback_leave_a_running_job_alone(lab, tmp_path):
    await lab.nodes(Product.POD_950, 2)
    await lab.submit(containers=[reader(stay=True)])
    before, table = await lab.reports(2), await lab.table()
    chart = shutil.copytree(CHART, tmp_path / "chart")
    for name, old, new in [
        ("Chart.yaml", "ersion: 0.", "ersion: 9."),
        ("templates/crds.yaml", "The HCCL rank table of one gang", "A later release's table"),
    ]:
        (chart / name).write_text((chart / name).read_text().replace(old, new))

    for command, is_later in [(("upgrade", chart, "--reuse-values"), True), (("rollback",), False)]:
        old = {pod["metadata"]["uid"] for pod in await lab.client.items(Query(kinds.POD, NAMESPACE))}
        await lab.sandbox.helm(*command, "--wait")
        definition = await lab.client.get(DEFINITIONS, f"ranktables.{keys.GROUP}")
        assert ("A later release's table" in json.dumps(definition)) == is_later

        async def replaced(old=old):
            return old.isdisjoint(pod["metadata"]["uid"] for pod in await lab.client.items(Query(kinds.POD, NAMESPACE)))

        await lab.until(replaced, "every operator and agent to be replaced")
        await logged(lab, (await replicas(lab))[0], "Leading")
        for name in lab.hardware:
            await lab.npu_node(name)
        after = await lab.table()
        assert (after.generation, after.digest, after.pods) == (table.generation, table.digest, table.pods)
        assert [(pod.uid, report) for pod, report in await lab.reports(2)] == [(p.uid, r) for p, r in before]
        for pod, report in before:
            assert lab.worker(pod).children["train"].log.read_text().count("\n") == 1
            assert (
                "sha256:" + hashlib.sha256(Path(report["env"][keys.TABLE_VARIABLE]).read_bytes()).hexdigest()
                == table.digest
            )


@pytest.mark.slow
async def test_certificates_are_renewed_with_no_call_lost(lab):
    await replicas(lab)

    async def trusted():
        stored = await lab.client.get(kinds.MUTATING_WEBHOOKS, keys.WEBHOOK)
        return set(x509.load_pem_x509_certificates(base64.b64decode(stored["webhooks"][0]["clientConfig"]["caBundle"])))

    first = await trusted()
    failures = []

    async def replaced():
        try:
            await ping.ping(lab.client, NAMESPACE)
        except ApiError as error:
            failures.append(error)
        return not first <= await trusted()

    await lab.until(replaced, "a certificate to expire")
    assert failures == []


async def test_only_chosen_namespaces_may_run_labelled_pods(lab):
    others = [{"key": "old", "operator": "DoesNotExist"}, {"key": "tier", "operator": "NotIn", "values": ["web"]}]
    selector = json.dumps({"matchLabels": {"team": "a"}, "matchExpressions": others})
    await lab.sandbox.helm("upgrade", CHART.resolve(), "--reuse-values", f"--set-json=namespaceSelector={selector}")
    path, labels = kinds.POD.path(lab.namespace), {keys.MANAGED: "true"}
    pod = {"metadata": {"name": "new", "labels": labels}, "spec": {"containers": [manifests.container(8)]}}
    pod["spec"]["schedulingGates"] = [{"name": keys.GATE}]
    with pytest.raises(ApiError, match="does not serve this namespace"):
        await lab.client.request("POST", path, pod, {"dryRun": "All"})
    # No webhook would take off a record that says how many NPUs the pod's claim has.
    forged = {
        "metadata": pod["metadata"] | {"annotations": {keys.CLAIM: "{}"}},
        "spec": {"containers": [manifests.container(0)]},
    }
    with pytest.raises(ApiError, match="does not serve this namespace"):
        await lab.client.request("POST", path, forged, {"dryRun": "All"})
    await lab.kubectl("label", "namespace", lab.namespace, "team=a")
    await lab.until(lambda: lab.client.request("POST", path, pod), "the namespace to be served")


async def test_after_uninstall_everything_still_deletes(lab):
    await lab.kubectl("label", "namespace", lab.namespace, "team=a")
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    await lab.submit(pods=1, containers=[reader(stay=True)])
    await lab.reports(1)
    await lab.submit("waiting")
    await lab.table("waiting", "WaitingForCapacity")
    await lab.sandbox.helm("uninstall", "--wait")
    assert len(await lab.client.items(Query(kinds.RANK_TABLE, lab.namespace))) == 2

    await lab.kubectl("delete", "jobs", "--all")
    for namespace in (lab.namespace, NAMESPACE):
        await lab.client.request("DELETE", NAMESPACES.path(name=namespace))

    async def gone():
        return not [name for name in (lab.namespace, NAMESPACE) if await lab.client.get(NAMESPACES, name)]

    await lab.until(gone, "the namespaces and their pods to go")
    await lab.sandbox.remove_node(kubelet.name)
    lab.hardware.clear()
    assert await lab.client.get(kinds.NODE, kubelet.name) is None
