"""huawei.com/npu on DRA nodes, in a sandbox of its own that has the feature gate DRAExtendedResource."""

import asyncio
import json

import pytest

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.sandbox import cluster
from tests.support import lab as labs
from tests.support import manifests
from tests.support.lab import DRA, UNPLACED, reader


async def mapped_npus(lab, pod):
    """The NPUs of the claim that the scheduler has made for the pod."""
    status = (await lab.client.get(kinds.POD, pod.name, lab.namespace))["status"]
    name = status["extendedResourceClaimStatus"]["resourceClaimName"]
    allocation = (await lab.client.get(kinds.RESOURCE_CLAIM, name, lab.namespace))["status"]["allocation"]
    return sorted(int(result["device"].removeprefix("npu-")) for result in allocation["devices"]["results"])


@pytest.mark.slow
async def test_pods_that_ask_for_the_resource_in_a_cluster_of_dra_nodes():
    values = ["dra.enabled=true", "operator.replicas=1"]
    async with cluster.start(print, values, feature_gates=["DRAExtendedResource"]) as sandbox, labs.Lab(sandbox) as lab:
        (kubelet,) = await lab.nodes(Product.POD_950, 1, labels=DRA)

        # The planner does not rely on the mapping. The job says so with the fix, and keeps no NPU from other jobs.
        await lab.submit("planned", pods=1)
        await lab.table("planned", "WaitingForCapacity", words="ask for them with a claim")
        assert b"a labelled pod that asks for huawei.com/npu waits" in b" ".join(
            (await lab.a5ctl("doctor")).stdout.split()
        )

        sleeper = manifests.container(2, command=["sh", "-c", f"echo ${keys.VISIBLE_DEVICES}; exec sleep 600"])
        await lab.submit("plain", pods=1, containers=[sleeper], managed=False)
        await lab.bound(1, "plain")
        (plain,) = await lab.pods("plain")
        log = kinds.POD.path(lab.namespace, plain.name, "log")
        visible = await lab.until(lambda: lab.client.text(log), "the unlabelled pod to start")
        assert (len(visible.split(",")), await mapped_npus(lab, plain)) == (2, [0, 1])

        # A labelled pod that is left to the scheduler is held like one with a claim of its own.
        async with lab.denying("CREATE", "ranktablechunks"):
            await lab.submit(containers=[reader(2, stay=True)], annotations=UNPLACED)
            await lab.bound(2)

            async def are_held():
                return len((await lab.npu_node(kubelet.name)).allocations) == 3

            await lab.until(are_held, "the agent to hold both pods")
            assert [lab.worker(pod).children for pod in await lab.pods()] == [{}, {}]
        reports = await lab.reports(2)
        ranks = json.loads((await lab.a5ctl("ranktable", "get", "train")).stdout)["rank_list"]
        claimed = await asyncio.gather(*(mapped_npus(lab, pod) for pod, _ in reports))
        assert [rank["device_id"] for rank in ranks] == [*claimed[0], *claimed[1]]
        assert {report["digest"] for _, report in reports} == {(await lab.table()).digest}

        # The planner counts all three mapped claims, which leave two NPUs.
        await lab.submit_on_claims("three", template=await lab.claim_template(3), pods=1)
        await lab.table("three", "WaitingForCapacity")
        await lab.kubectl("delete", "job", "plain")
        await lab.table("three", "Finished", words="has succeeded")
        assert [pod.gated for pod in await lab.pods("planned")] == [True]
        labs.check_logs(sandbox)
