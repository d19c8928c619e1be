"""Gangs take turns under the real quota admission and controller."""

import pytest

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError
from a5_operator.kube.kinds import Kind
from a5_operator.sandbox import cluster
from tests.support import examples
from tests.support.side_by_side import side_by_side

STATEFUL_SETS = Kind("apps/v1", "statefulsets")


@side_by_side
async def test_a_stateful_set_holds_no_quota_beside_a_job_and_is_woken_after_it(lab):
    await lab.nodes(Product.POD_950, 3, idle=True)
    hard = {f"requests.{keys.RESOURCE}": "24"}
    quota = {"metadata": {"namespace": lab.namespace, "name": "npus"}, "spec": {"hard": hard}}
    await lab.client.create(kinds.RESOURCE_QUOTA, quota)

    async def is_enforced():
        return (await lab.client.get(kinds.RESOURCE_QUOTA, "npus", lab.namespace))["status"].get("used")

    await lab.until(is_enforced, "the quota controller")
    await lab.submit("first")
    await lab.bound(2, "first")
    await lab.apply(examples.load("statefulset"))
    await lab.table("train.statefulset", "WaitingForQuota", words="ResourceQuota npus has 8 of 24 free")

    async def holds_none():
        return {pod.member.ref.name for pod in await lab.pods(None)} == {"first"}

    await lab.until(holds_none, "the StatefulSet's pod to be removed")
    await lab.client.patch(kinds.JOB.path(lab.namespace, "first"), {"spec": {"suspend": True}})
    await lab.table("first", "Suspended")
    await lab.kubectl("delete", "pods", "--force", "--wait=false", "-l", "job-name=first")
    await lab.table("train.statefulset")
    woken = await lab.client.get(STATEFUL_SETS, "train", lab.namespace)
    assert keys.QUOTA_TURN in woken["metadata"]["annotations"]

    operator = await lab.client_named(f"system:serviceaccount:{cluster.NAMESPACE}:a5-operator")
    for patch in ({"status": {"replicas": 7}}, {"metadata": {"annotations": {"other": "1"}}}):
        with pytest.raises(ApiError, match="may change only the annotation"):
            await operator.patch(STATEFUL_SETS.path(lab.namespace, "train", "status"), patch)
