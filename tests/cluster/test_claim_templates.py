"""The webhooks and policies on pods with claims. tests/cluster/test_dra.py follows such pods to their nodes."""

import pytest

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Query
from a5_operator.workloads import quota
from tests.cluster import test_ascendjob
from tests.cluster.test_policies import refused
from tests.support import ascendjobs, manifests
from tests.support.claim_templates import job, on_claims, rdma, request, template
from tests.support.lab import DRA, reader
from tests.support.side_by_side import side_by_side
from tests.unit.test_plan_files import deployment


async def create(lab, kind, body):
    return await lab.client.create(kind, body | {"metadata": body["metadata"] | {"namespace": lab.namespace}})


def bare_pod(name, **options):
    found = job(**options)["spec"]["template"]
    return {"metadata": found["metadata"] | {"name": name}, "spec": found["spec"]}


@side_by_side
async def test_a_deployment_says_that_its_template_is_missing_and_is_woken_when_it_comes(lab):
    body = on_claims(deployment("serve", 2, {"app": "serve"}, pod_spec={"restartPolicy": "Always"}))
    body["spec"]["selector"] = {"matchLabels": {"app": "serve"}}
    await lab.apply(body)
    await lab.until_described("ResourceClaimTemplate 'npu-8' does not exist", "deployment", "serve")
    assert not await lab.pods(None)
    await create(lab, kinds.RESOURCE_CLAIM_TEMPLATE, template())

    async def with_claims():
        found = [pod for pod in await lab.pods(None) if pod.resource_claim]
        return len(found) == 2 and found

    assert [(pod.gated, pod.npus) for pod in await lab.until(with_claims, "two pods with claims")] == [(True, 8)] * 2

    async def is_woken():
        (replica_set,) = await lab.client.items(Query(kinds.Kind("apps/v1", "replicasets"), lab.namespace))
        return keys.QUOTA_TURN in replica_set["metadata"]["annotations"]

    await lab.until(is_woken, "the ReplicaSet to be woken")


@side_by_side
async def test_wrong_claims_are_refused_and_the_annotation_is_the_webhooks_alone(lab):
    for body in (template(), rdma(), template(request(None, allocationMode="All"), name="npu-4")):
        await create(lab, kinds.RESOURCE_CLAIM_TEMPLATE, body)
    await create(lab, kinds.RESOURCE_CLAIM, {"metadata": {"name": "mine"}} | template()["spec"])
    with pytest.raises(ApiError, match=r"'npu-4' has allocationMode: All.*Give a count"):
        await create(lab, kinds.JOB, job(containers=[manifests.container(4)]))
    named = bare_pod("named")
    named["spec"]["resourceClaims"] = [{"name": "npus", "resourceClaimName": "mine"}]
    with pytest.raises(ApiError, match="has a resourceClaimName"):
        await create(lab, kinds.POD, named)
    named["spec"]["resourceClaims"] = [{"name": "npus", "resourceClaimTemplateName": "rdma"}]
    assert "schedulingGates" not in (await create(lab, kinds.POD, named))["spec"]

    forged = {keys.CLAIM: '{"template":"npu-8","requests":[{"count":1}]}'}
    stored = await create(lab, kinds.POD, bare_pod("forged", annotations=forged))
    assert '"count":8' in stored["metadata"]["annotations"][keys.CLAIM]
    await lab.kubectl("create", "role", "pods", "--verb=get,patch", "--resource=pods")
    await lab.kubectl("create", "rolebinding", "pods", "--role=pods", "--user=ann")
    user, path = await lab.client_named("ann"), kinds.POD.path(lab.namespace, "forged")

    async def may_patch():
        try:
            return await user.patch(path, {"metadata": {"annotations": {"note": "mine"}}})
        except ApiError:
            return None

    await lab.until(may_patch, "the role to count")
    with refused("a5-operator.io/claim cannot be changed"):
        await user.patch(path, {"metadata": {"annotations": forged}})

    # A manifest for MindCluster has no label of ours.
    theirs = bare_pod("theirs", managed=False)
    theirs["metadata"]["labels"] = {keys.MINDCLUSTER_OPT_IN: "ascend-npu"}
    assert (await create(lab, kinds.POD, theirs))["spec"]["schedulingGates"] == [{"name": keys.GATE}]


@pytest.mark.slow
@side_by_side
async def test_gangs_take_turns_under_a_quota_on_the_device_class(lab):
    await lab.nodes(Product.POD_950, 4, labels=DRA)
    await create(
        lab, kinds.RESOURCE_QUOTA, {"metadata": {"name": "npus"}, "spec": {"hard": {quota.CLAIMED_NPUS: "24"}}}
    )
    await lab.until_described(f"{quota.CLAIMED_NPUS} 0 24", "quota", "npus")
    for name in ("first", "second"):
        await lab.submit_on_claims(name, containers=[reader(stay=True)], backoffLimit=0)
    await lab.reports(2, "first")
    await lab.table("second", "WaitingForQuota", words=f"needs 16 of {quota.CLAIMED_NPUS}")
    await lab.kubectl("delete", "job", "first")
    await lab.reports(2, "second")


@pytest.mark.slow
@side_by_side
async def test_an_ascendjob_waits_for_its_template_and_counts_its_npus(lab):
    await lab.nodes(Product.POD_950, 1, labels=DRA)
    command = reader(stay=True)["command"]
    roles = {name: test_ascendjob.role(lab, npus=4, command=command) for name in ("Master", "Worker")}
    await create(lab, test_ascendjob.ASCEND_JOB, on_claims(ascendjobs.job(roles)))
    await lab.until_described("ResourceClaimTemplate 'npu-4' does not exist", "ascendjob", "train")
    await create(lab, kinds.RESOURCE_CLAIM_TEMPLATE, template(request(4), name="npu-4"))
    found = [report["env"] for _, report in await lab.reports(2, None)]
    assert [(env["WORLD_SIZE"], env["A5_FIRST_RANK"]) for env in found] == [("8", "0"), ("8", "4")]
