"""From a simulated driver event to kubelet, and to a moved pod that runs with the new table.

The control plane and our processes are real, and the NPUs and kubelets are not. Pods end at once when they are told to.
"""

import asyncio
import json
import statistics
import time

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import kinds
from a5_operator.sandbox import cluster

ROUNDS = 10
PODS = 4
NODES = [SimulatedNode(product=Product.POD_950, index=index) for index in range(PODS + 1)]
FAULT = {"code": "8C084E00", "severity": "critical"}


def job(name, managed):
    container = {"name": "train", "image": "none", "command": ["sleep", "600"]}
    container["resources"] = {"limits": {keys.RESOURCE: 8}}
    metadata = {"labels": {keys.MANAGED: json.dumps(managed)}, "annotations": {keys.REPAIR: "true"}}
    template = {"metadata": metadata, "spec": {"restartPolicy": "Never", "containers": [container]}}
    spec = {"completionMode": "Indexed", "completions": PODS, "parallelism": PODS, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"namespace": "default", "name": name}, "spec": spec}


async def seconds_until(holds, began):
    async with asyncio.timeout(60):
        while not holds():
            await asyncio.sleep(0.005)
    return time.monotonic() - began


def running(sandbox):
    ours = (worker for worker in sandbox.workers() if worker.pod["metadata"]["namespace"] == "default")
    return {w.uid: w.pod["spec"]["nodeName"] for w in ours if any(child.running for child in w.children.values())}


async def plain_start(sandbox, name):
    """The baseline: what Kubernetes alone takes to start the same pods."""
    began = time.monotonic()
    await sandbox.client.create(kinds.JOB, job(name, managed=False))
    seconds = await seconds_until(lambda: len(running(sandbox)) == PODS, began)
    await sandbox.client.request("DELETE", kinds.JOB.path("default", name), {"propagationPolicy": "Background"})
    await seconds_until(lambda: not running(sandbox), began)
    return seconds


async def one_repair(sandbox, npu):
    before = running(sandbox)
    victim = next(node for node in NODES if node.name == min(before.values()))
    kubelet, began = sandbox.kubelets[victim.name], time.monotonic()
    kubelet.simulate(SimulatedNode.model_validate(victim.model_dump() | {"faults": [FAULT | {"npu": npu}]}))
    unhealthy = await seconds_until(lambda: len(kubelet.devices.healthy) < 8, began)
    repaired = await seconds_until(lambda: len(running(sandbox).keys() - before.keys()) == PODS, began)
    assert victim.name not in running(sandbox).values()
    kubelet.simulate(victim)
    await seconds_until(lambda: len(kubelet.devices.healthy) == 8, began)
    return unhealthy, repaired


async def main():
    async with cluster.start() as sandbox:
        await sandbox.add_nodes(NODES)
        plain = statistics.median([await plain_start(sandbox, f"plain-{number}") for number in range(3)])
        await sandbox.client.create(kinds.JOB, job("train", managed=True))
        await seconds_until(lambda: len(running(sandbox)) == PODS, 0)
        # Another NPU each time, so that none is quarantined for flapping.
        rounds = [await one_repair(sandbox, number % 8) for number in range(ROUNDS)]
    print(f"{'From the driver event to':<42}{'median':>8}{'worst':>8}{'target':>8}{'x a plain start':>17}")
    steps = (("Unhealthy at kubelet", 1), (f"all {PODS} pods started with the new table", 5))
    for (name, target), times in zip(steps, zip(*rounds, strict=True), strict=True):
        median = statistics.median(times)
        print(f"{name:<42}{median:>7.2f}s{max(times):>7.2f}s{target:>7}s{median / plain:>17.2f}")
    print(f"An unlabelled Job of {PODS} pods starts in {plain:.2f} s.")


if __name__ == "__main__":
    asyncio.run(main())
