"""Network probes, in a sandbox of their own: the shared one has them off."""

import asyncio
import json

import pytest

from a5_operator.agent.prober import NPU_PROBE
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from a5_operator.sandbox import cluster
from tests.support import lab as labs
from tests.support import links
from tests.support.cli import a5ctl

VALUES = ["networkProbes.enabled=true", "networkProbes.periodSeconds=0.3"]


def _is_complete(probe):
    status, peers = probe.get("status", {}), {target["peerNode"] for target in probe["spec"]["targets"]}
    return (
        len(peers) == 3
        and status.get("observedGeneration") == probe["metadata"]["generation"]
        and not status["unproven"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("on_claims", [False, True], ids=["device-plugin", "dra"])
async def test_a_link_dead_from_the_start_is_found_and_avoided_until_it_recovers(monkeypatch, on_claims):
    dead = {"network": "UB", "nodes": ["node-0000"], "npu": 3, "plane": "1"}
    simulate = cluster.Kubelet.simulate

    def simulate_with_fault(kubelet, hardware):
        links.inject([kubelet.host], dead)
        simulate(kubelet, hardware)

    monkeypatch.setattr(cluster.Kubelet, "simulate", simulate_with_fault)
    async with cluster.start(print, [*VALUES, *["dra.enabled=true"] * on_claims]) as sandbox, labs.Lab(sandbox) as lab:
        lab.super_pod = 0
        kubelets = await lab.nodes(Product.POD_950, 3, labels=labs.DRA if on_claims else None)
        client = lab.client

        async def settled():
            """The agents start at different moments, and until all are heard the suspect may be another."""
            probes, faults = await client.items(Query(NPU_PROBE)), await client.items(Query(kinds.NETWORK_FAULT))
            heard = len(probes) == 3 and all(map(_is_complete, probes))
            return heard and len(faults) == 1 and "on 4 pairs" in faults[0]["spec"]["message"] and faults[0]

        fault = await lab.until(settled, "the NetworkFault")
        assert (fault["spec"]["suspect"], fault["spec"]["nodes"]) == ("plane 1 of npu-3 of node-0000", ["node-0000"])
        assert "plane 1 of npu-3 of node-0000" in await lab.kubectl("get", "networkfaults")
        assert "134 of 136 pairs pass" in await lab.kubectl("get", "npuprobe", "node-0000")
        assert (await lab.npu_node("node-0000")).summary.healthy == 8

        async def versions():
            found = [*await client.items(Query(NPU_PROBE)), *await client.items(Query(kinds.NETWORK_FAULT))]
            return {body["metadata"]["name"]: body["metadata"]["resourceVersion"] for body in found}

        before = await versions()
        await (lab.submit_on_claims if on_claims else lab.submit)(pods=2)
        assert sorted(await lab.bound(2)) == ["node-0001", "node-0002"]
        record = await asyncio.to_thread(a5ctl, "network", "record", "--kubeconfig", sandbox.control_plane.kubeconfig)
        assert json.loads(record.stdout)["NodeDeviceMap"].keys() == lab.hardware.keys()
        assert await versions() == before, "nothing has changed, so nothing is written"

        async def told():
            events = await client.items(Query(kinds.EVENT, fields=f"involvedObject.name={fault['metadata']['name']}"))
            return {event["reason"] for event in events} >= {"Suspected", "Recovered"}

        links.inject(kubelet.host for kubelet in kubelets)
        await lab.until(told, "the recovery")
        assert await client.get(kinds.NETWORK_FAULT, fault["metadata"]["name"]) is None
        ours = [worker for worker in sandbox.workers() if worker.pod["metadata"]["namespace"] == cluster.NAMESPACE]
        logs = "".join(child.log.read_text() for worker in ours for child in worker.children.values())
    assert "its probes pass again" in logs
    assert "Traceback" not in logs and "is forbidden" not in logs
