"""The chart's rights, policy and webhook for Kueue's jobs. The test makes Kueue's own writes."""

from a5_operator.api import meta
from a5_operator.controller.kueue import WORKLOAD
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import STRATEGIC_PATCH, ignoring, now
from a5_operator.kube.kinds import Kind
from a5_operator.workloads import kueue
from tests.cluster.test_policies import as_pod, refused
from tests.support import examples
from tests.support.side_by_side import side_by_side

DEFINITIONS = Kind("apiextensions.k8s.io/v1", "customresourcedefinitions")


async def admitted_workload(lab, job):
    body = {"apiVersion": WORKLOAD.api_version, "kind": "Workload"}
    body["metadata"] = {"name": "job-train", "namespace": lab.namespace, "ownerReferences": [meta.owner_reference(job)]}
    body["spec"] = {"podSets": [{"name": "main", "count": 1, "template": {"spec": job["spec"]["template"]["spec"]}}]}
    with ignoring(409):
        await lab.client.create(DEFINITIONS, examples.definition(body))
    await lab.until(lambda: lab.client.create(WORKLOAD, body), "the CRD of Workloads")
    stamp = {"message": "", "lastTransitionTime": now()}
    status = {
        "conditions": [{"type": "Admitted", "status": "True", "reason": "Admitted"} | stamp],
        "admissionChecks": [{"name": "budget", "state": "Ready"} | stamp],
    }
    path = WORKLOAD.path(lab.namespace, "job-train", "status")
    await lab.client.patch(path, {"status": status})
    return path


@side_by_side
async def test_a_pod_that_kueue_sends_to_a_drained_node_costs_an_eviction_and_no_retry(lab):
    await lab.nodes(Product.POD_950, 1, idle=True)
    (node,) = lab.hardware
    await lab.client.patch(kinds.NODE.path(name=node), {"spec": {"unschedulable": True}})
    gate = {"name": kueue.TOPOLOGY_GATE}
    notes = {kueue.WORKLOAD: "job-train", kueue.UNCONSTRAINED_TOPOLOGY: "true"}
    job = await lab.submit(pods=1, annotations=notes, pod_spec={"schedulingGates": [gate]}, backoffLimit=0)
    path = await admitted_workload(lab, job)
    (pod,) = await lab.until(lab.pods, "the pod")
    spec = {"schedulingGates": [gate | {"$patch": "delete"}], "nodeSelector": {"kubernetes.io/hostname": node}}
    await lab.client.patch(kinds.POD.path(lab.namespace, pod.name), {"spec": spec}, STRATEGIC_PATCH)

    async def evicted():
        status = (await lab.client.get(WORKLOAD, "job-train", lab.namespace))["status"]
        return status["conditions"][-1]["type"] == "Evicted" and status

    status = await lab.until(evicted, "the eviction")
    assert (status["conditions"][-1]["reason"], status["admissionChecks"][0]["state"]) == ("NodeFailures", "Pending")

    operator = await as_pod(lab, lab.process("control", "operator"))
    passed = [status["admissionChecks"][0] | {"state": "Ready"}]
    for change in (
        {"conditions": status["conditions"][:1]},
        {"conditions": status["conditions"][1:]},
        {"admissionChecks": passed},
        {"accumulatedPastExecutionTimeSeconds": 1},
    ):
        with refused("change nothing else"):
            await operator.patch(path, {"status": change})

    # Kueue ends a pod in this way when it replaces the pod's node itself.
    failed = {"phase": "Failed", "conditions": [{"type": "TerminatedByKueue", "status": "True"}]}
    await lab.client.patch(kinds.POD.path(lab.namespace, pod.name, "status"), {"status": failed}, STRATEGIC_PATCH)

    async def replaced():
        return [each for each in await lab.pods() if each.uid != pod.uid]

    await lab.until(replaced, "a new pod")
    assert not (await lab.client.get(kinds.JOB, "train", lab.namespace))["status"].get("failed")
