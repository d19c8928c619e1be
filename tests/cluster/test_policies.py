"""The API server refuses each write that our accounts, and users, must not make."""

import contextlib

import pytest

from a5_operator.api import keys, meta
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import MERGE_PATCH, ApiError, Query
from a5_operator.sandbox import cluster
from tests.support import manifests
from tests.support.lab import reader
from tests.support.side_by_side import side_by_side

INDEX = "batch.kubernetes.io/job-completion-index"
DRY = {"dryRun": "All"}


@contextlib.contextmanager
def refused(words):
    with pytest.raises(ApiError, match=words) as raised:
        yield
    assert raised.value.status == 403


async def as_pod(lab, child):
    """With the very token of the pod that this process runs in."""
    return await lab.client_of(child.log.with_name("kubeconfig"))


@side_by_side
async def test_an_agent_writes_only_its_own_npunode_and_keys(lab):
    (own,) = await lab.nodes(Product.POD_950, 1)
    await lab.nodes(Product.POD_950, 1, idle=True)
    other = list(lab.hardware)[1]
    await lab.npu_node(own.name)
    agent = await as_pod(lab, lab.process(own.name, "agent"))
    rack = {"metadata": {"labels": {keys.RACK_LABEL: "7"}}}
    await agent.patch(kinds.NODE.path(name=own.name), rack)

    with refused("only the objects of the node"):
        await agent.patch(kinds.NODE.path(name=other), rack)
    with refused("only the objects of the node"):
        await agent.update(kinds.NPU_NODE, await lab.client.get(kinds.NPU_NODE, other) | {"status": {}}, "status")
    with refused("only the objects of the node"):
        await agent.create(
            kinds.NPU_NODE, {"apiVersion": keys.API_VERSION, "kind": "NPUNode", "metadata": {"name": "x"}}
        )
    with refused("only the objects of the node"):
        report = {"apiVersion": keys.API_VERSION, "kind": "SupervisorReport", "metadata": {"name": other}, "spec": {}}
        await agent.create(kinds.SUPERVISOR_REPORT, report)
    with refused("only the objects of the node"):
        unbound = await lab.client_named(f"system:serviceaccount:{cluster.NAMESPACE}:a5-operator-agent")
        await unbound.patch(kinds.NODE.path(name=own.name), rack)
    with refused("only the Lease of the node"):
        await agent.create(kinds.LEASE, {"metadata": {"namespace": cluster.NAMESPACE, "name": f"a5-agent-{other}"}})
    with refused("only the Lease of the node"):
        await agent.patch(kinds.LEASE.path(cluster.NAMESPACE, keys.OPERATOR), {"spec": {"holderIdentity": "x"}})
    with refused("cannot create"):
        await agent.create(kinds.LEASE, {"metadata": {"namespace": lab.namespace, "name": f"a5-agent-{own.name}"}})
    for patch, words in [
        ({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}}, "only the labels"),
        ({"metadata": {"labels": {"kubernetes.io/os": None}}}, "only the labels"),
        ({"metadata": {"annotations": {f"{keys.GROUP}/release-npu-0": "1"}}}, "only the annotations"),
        ({"spec": {"unschedulable": True}}, "spec, finalizers or owners"),
        ({"spec": {"taints": [{"key": keys.VALIDATION, "effect": "NoSchedule"}]}}, "spec, finalizers or owners"),
        ({"metadata": {"finalizers": ["example.com/stay"]}}, "spec, finalizers or owners"),
    ]:
        with refused(words):
            await agent.patch(kinds.NODE.path(name=own.name), patch)
    await lab.kubectl("taint", "node", own.name, "team=a:NoSchedule")
    with refused("except to remove the validation taint"):
        await agent.patch(kinds.NODE.path(name=own.name), {"spec": {"taints": None}})

    await check_slices(lab, agent, own.name, other)
    await check_node_status(agent, own.name, other)


async def check_slices(lab, agent, own, other):
    def body(node=own, pool=own, driver=keys.DRA_DRIVER):
        spec = {"driver": driver, "pool": {"name": pool, "generation": 9, "resourceSliceCount": 1}}
        spec |= {"nodeName": node} if node else {"allNodes": True}
        return {"metadata": {"generateName": "forged-"}, "spec": spec}

    await agent.request("POST", kinds.RESOURCE_SLICE.path(), body(), DRY)
    for forged in (body(other, other), body(pool=other), body(node=None), body(driver="example.com")):
        with refused("only the NPU slices of the node"):
            await agent.request("POST", kinds.RESOURCE_SLICE.path(), forged, DRY)
    theirs = await lab.client.create(kinds.RESOURCE_SLICE, body(other, other))
    path = kinds.RESOURCE_SLICE.path(name=theirs["metadata"]["name"])
    with refused("only the NPU slices of the node"):
        await agent.update(kinds.RESOURCE_SLICE, theirs | {"spec": theirs["spec"] | {"devices": [{"name": "npu-0"}]}})
    with refused("only the NPU slices of the node"):
        await agent.request("DELETE", path)
    await lab.client.request("DELETE", path)


async def check_node_status(agent, own, other):
    async def patch(node, body):
        return await agent.request("PATCH", kinds.NODE.path(None, node, "status"), body, DRY, MERGE_PATCH)

    removal = {"status": {part: {keys.RESOURCE: None} for part in ("capacity", "allocatable")}}
    assert keys.RESOURCE not in (await patch(own, removal))["status"]["capacity"]
    with refused("only the objects of the node"):
        await patch(other, removal)
    for body in (
        {"status": {"allocatable": {keys.RESOURCE: "64"}}},
        {"status": {"allocatable": {"cpu": None}}},
        {"status": {"capacity": {"example.com/more": "1"}}},
        {"status": {"capacity": None, "allocatable": None}},
        {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
        {"status": {"nodeInfo": {"containerRuntimeVersion": "containerd://9.0.0"}}},
        {"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}},
    ):
        with refused("may only remove huawei.com/npu"):
            await patch(
                own, {"status": removal["status"] | body.get("status", {}), "metadata": body.get("metadata", {})}
            )


@side_by_side
async def test_of_an_npunode_the_operator_only_says_that_the_agent_is_down(lab):
    await lab.nodes(Product.POD_950, 1, idle=True)
    (name,) = lab.hardware
    operator, path = await as_pod(lab, lab.process("control", "operator")), kinds.NPU_NODE.path(None, name, "status")
    serving, *others = (await lab.client.get(kinds.NPU_NODE, name))["status"]["conditions"]
    marked = [serving | {"status": "False", "reason": "AgentGone"}, *others]
    await operator.patch(path, {"status": {"conditions": marked}})
    for status in ({"conditions": [serving, *others]}, {"conditions": marked[:1]}, {"rackId": 999}, {"npus": None}):
        with refused("may only set the condition Ready"):
            await operator.patch(path, {"status": status})


@side_by_side
async def test_the_operator_keeps_to_labelled_pods_and_its_ca_bundle(lab):
    operator = await as_pod(lab, lab.process("control", "operator"))
    plain = await lab.plain_pod("plain", "nowhere", manifests.container(0))
    await lab.plain_pod("labelled", "nowhere", manifests.container(0), labels={keys.MANAGED: "true"})
    with refused("only labelled pods"):
        await operator.delete(kinds.POD.path(lab.namespace, "plain"), plain["metadata"]["uid"])
    with refused("images"):
        container = plain["spec"]["containers"][0] | {"image": "other"}
        patch = {"spec": {"containers": [{key: container[key] for key in ("name", "image")}]}}
        await operator.patch(kinds.POD.path(lab.namespace, "labelled"), patch, "application/strategic-merge-patch+json")
    with refused("cannot list"):
        await operator.items(Query(kinds.SECRET, cluster.NAMESPACE))
    stored = await lab.client.get(kinds.MUTATING_WEBHOOKS, keys.WEBHOOK)
    stored["webhooks"][-1]["rules"][0]["resources"] = ["*"]
    with refused("what its webhooks are called for"):
        await operator.update(kinds.MUTATING_WEBHOOKS, stored)


async def test_a_pod_can_neither_forge_its_place_nor_join_or_read_another_jobs_table(lab):
    await lab.nodes(Product.POD_950, 1)
    job = await lab.submit(pods=1, containers=[reader(4, stay=True)])
    await lab.submit("waiting", pods=2)
    ((pod, _),) = await lab.reports(1)
    status = await lab.table()
    await lab.table("waiting", "WaitingForCapacity")
    await lab.kubectl("create", "rolebinding", "user", "--clusterrole=edit", "--user=user")
    user, path = await lab.client_named("user"), kinds.POD.path(lab.namespace, pod.name)
    await lab.until(lambda: user.patch(path, {"metadata": {"labels": {"team": "a"}}}), "the user's rights")

    for key in (keys.POD_RANK, keys.FIRST_RANK, keys.TABLE, keys.TABLE_UID, keys.PINNED_TO, keys.LEADER_ADDRESS):
        for value in ("", None):
            with refused(f"{key} cannot be changed"):
                await user.patch(path, {"metadata": {"annotations": {key: value}}})
    with refused(f"{keys.RESTARTING} cannot be changed"):
        await user.patch(path, {"metadata": {"annotations": {keys.RESTARTING: f"gang/{pod.uid}"}}})
    with refused(f"{keys.MANAGED} cannot be changed"):
        await user.patch(path, {"metadata": {"labels": {keys.MANAGED: None}}})
    with refused("gives a labelled pod its rank"):
        await user.patch(path, {"metadata": {"annotations": {INDEX: "1"}}})
    with refused("only the operator lifts the gate"):
        gated = (await lab.pods("waiting"))[0]
        await user.patch(kinds.POD.path(lab.namespace, gated.name), {"spec": {"schedulingGates": None}})

    async def create(client=user, **metadata):
        body = {"metadata": {"name": "forged", **metadata}, "spec": {"containers": [manifests.container(4)]}}
        return await client.request("POST", kinds.POD.path(lab.namespace), body, DRY)

    labelled, owners = {keys.MANAGED: "true"}, [meta.owner_reference(job)]
    stripped = await create(labels=labelled, annotations={**pod.rank_annotations, keys.PINNED_TO: pod.node})
    assert stripped["metadata"]["annotations"] == {keys.MADE_BY: ""}
    with refused("only the controller of Job train"):
        await create(labels=labelled, ownerReferences=owners)
    controller = await lab.client_named("system:serviceaccount:kube-system:job-controller")
    await create(controller, labels=labelled, ownerReferences=owners)
    with refused("would adopt it"):
        await create(labels=labelled | job["spec"]["selector"]["matchLabels"])
    with refused("draws a job's rendezvous"):
        await create(labels={keys.LEADER: pod.uid})
    with refused("only the controller of JobSet theirs"):
        child = manifests.job("child", containers=[manifests.container(4)])
        job_set = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "name": "theirs"}
        child["metadata"]["ownerReferences"] = [owners[0] | job_set]
        await user.request("POST", kinds.JOB.path(lab.namespace), child, DRY)
    # An owner that exists, or the garbage collector would take the Job.
    child["metadata"]["ownerReferences"] = owners

    child["spec"] |= {"suspend": True}
    child["spec"]["template"]["metadata"]["labels"] = {}
    await user.request("POST", kinds.JOB.path(lab.namespace), child)
    with refused("only the controller of Job train"):
        patch = {"spec": {"template": {"metadata": {"labels": labelled}}}}
        await user.patch(kinds.JOB.path(lab.namespace, "child"), patch)

    await lab.plain_pod("plain", "nowhere", manifests.container(4))
    with refused("cannot be changed on a labelled pod"):
        patch = {"metadata": {"labels": labelled, "annotations": dict(pod.rank_annotations)}}
        await user.patch(kinds.POD.path(lab.namespace, "plain"), patch)
    await lab.plain_pod("bare", None, manifests.container(0), labels=labelled)
    with refused("only the controller of Job train"):
        await user.patch(kinds.POD.path(lab.namespace, "bare"), {"metadata": {"ownerReferences": owners}})

    table = await user.get(kinds.RANK_TABLE, "train", lab.namespace)
    with refused("cannot update"):
        await user.update(kinds.RANK_TABLE, table, "status")
    inside = await as_pod(lab, lab.worker(pod).children["train"])
    for kind, name in ((kinds.RANK_TABLE, "waiting"), (kinds.CHUNK, status.chunks[0])):
        with refused("cannot get"):
            await inside.get(kind, name, lab.namespace)
    with refused("cannot patch"):
        await inside.patch(path, {"metadata": {"annotations": {keys.POD_RANK: "1"}}})
