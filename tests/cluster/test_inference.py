"""Inference under Kubernetes' own controllers."""

import json

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from tests.cluster.test_kinds import one_gang
from tests.cluster.test_repair import CONSENT, FAULT
from tests.support import manifests
from tests.support.side_by_side import side_by_side


def replicas(name, kind="Deployment", npus=8, labels=(), annotations=(), **pod_spec):
    metadata = {"labels": {"app": name, **dict(labels)}, "annotations": dict(annotations)}
    spec = {"containers": [manifests.container(npus)], "terminationGracePeriodSeconds": 1, **pod_spec}
    body = {"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": {"metadata": metadata, "spec": spec}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": body}


@side_by_side
async def test_a_service_rolls_and_scales_under_a_fault_and_no_other_instance_restarts(lab):
    kubelets = {each.name: each for each in await lab.nodes(Product.POD_950, 5, rack_nodes=4)}
    for name in ("prefill", "decode"):
        await lab.apply(replicas(name, "Deployment", 4, {keys.MANAGED: "true", keys.SERVICE: "chat"}, CONSENT))
        first = [pod for pod, _ in await lab.reports(2 if name == "prefill" else 4, None)]
    decode, prefill = first[:2], first[2:]
    assert {pod.node for pod in decode}.isdisjoint(pod.node for pod in prefill)

    await lab.kubectl("set", "env", "deployment/prefill", "NEW=1")
    rolled = await lab.reports(2, None, {pod.uid for pod in first})
    assert {report["env"]["NEW"] for _, report in rolled} == {"1"}
    faulty = (await lab.table(decode[0].rank_annotations[keys.TABLE])).pods[0]
    lab.change(kubelets[faulty.node], faults=[FAULT | {"npu": faulty.physical_ids[0]}])
    await lab.kubectl("scale", "deployment/decode", "--replicas=3")
    untouched = {decode[1].uid, *(pod.uid for pod, _ in rolled)}
    await lab.reports(2, None, untouched | {pod.uid for pod in first})

    last = await lab.pods(None)
    assert untouched < {pod.uid for pod in last}
    assert {pod.node for pod in last} <= set(list(kubelets)[:4])
    for pod in last:
        await lab.table(pod.rank_annotations[keys.TABLE], generation=1)


@side_by_side
async def test_a_stateful_set_that_names_a_pod_group_is_one_gang(lab):
    await lab.nodes(Product.POD_950, 2)
    marks = {"scheduling.k8s.io/group-name": "pg", "scheduling.volcano.sh/queue-name": "research", "sp-block": "16"}
    workload = replicas("decode", "StatefulSet", annotations=marks, schedulerName="volcano")
    workload["spec"]["podManagementPolicy"] = "Parallel"
    await lab.apply(workload)
    assert [pod.name for pod in await one_gang(lab, "pg.podgroup", 2)] == ["decode-0", "decode-1"]
    assert json.loads((await lab.a5ctl("ranktable", "get", "sts/decode")).stdout)["rank_count"] == 16
    await lab.until_described("QueueIgnored", "statefulset", "decode")
