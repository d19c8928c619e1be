"""An agent that is frozen, paused or gone, as an administrator sees it on the real API server."""

import asyncio
import json
import signal

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.sandbox import cluster
from tests.support import prometheus
from tests.support.lab import reader
from tests.support.side_by_side import side_by_side


@side_by_side
async def test_a_frozen_agent_shows_everywhere_and_its_running_job_stays(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1, quick_heartbeat=True)
    node, agent = kubelet.name, lab.process(kubelet.name, "agent")
    await lab.submit(pods=1, containers=[reader(4, stay=True)], annotations={keys.REPAIR: "true"})
    ((pod, _),) = await lab.reports(1)

    agent.send(signal.SIGSTOP)
    await lab.npu_node(node, reason="AgentSilent")
    await lab.submit("new", pods=1, containers=[reader(4)])
    await lab.table("new", "WaitingForCapacity", words=f"1 whose agent is silent ({node}: The agent has stopped")
    table, picture, npus, doctor, queue, quarantine = await asyncio.gather(
        lab.kubectl("get", "npunode", node, "--no-headers"),
        lab.a5ctl("topology", "--node", node, "-o", "json"),
        lab.a5ctl("npu", "list", node, "--faulty"),
        lab.a5ctl("doctor", "-o", "json"),
        lab.a5ctl("queue", "-o", "json"),
        lab.a5ctl("npu", "release", node, "all"),
    )
    assert table.split()[:2] == [node, "AgentSilent"]
    (drawn,) = json.loads(picture.stdout)["nodes"]
    assert [problem["kind"] for problem in drawn["problems"]] == ["agent_down"]
    assert sorted(npu["use"] for npu in drawn["npus"]) == ["job"] * 4 + ["unavailable"] * 4
    assert npus.stdout.count(b"Unknown") == 8 and "delete its pod" in npus.stderr
    assert any("frozen" in str(found) and node in str(found) for found in json.loads(doctor.stdout)["findings"])
    assert b"whose agent is silent" in queue.stdout
    assert "takes effect when it is back" in quarantine.stderr
    (operator,) = (worker for worker in lab.sandbox.operators() if worker.ready)
    assert (await prometheus.scrape(operator.ip, 8080)).value("a5_agents_down", reason="AgentSilent") >= 1

    agent.send(signal.SIGCONT)
    await lab.reports(1, "new")
    assert [found.uid for found in await lab.pods()] == [pod.uid]
    assert (await lab.table(generation=1)).repairs == 0


@side_by_side
async def test_a_paused_or_removed_agent_shows_and_its_lease_goes_with_its_node(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1, quick_heartbeat=True)
    node = kubelet.name
    await lab.kubectl("taint", "node", node, "team=a:NoExecute")
    await lab.kubectl("label", "node", node, f"{keys.PAUSED}=true")
    await lab.npu_node(node, reason="AgentPaused")
    await lab.kubectl("label", "node", node, f"{keys.PAUSED}-")
    await lab.npu_node(node)

    await lab.kubectl("label", "node", node, f"{cluster.ROLE}-")
    await lab.npu_node(node, reason="AgentGone")

    def lease():
        return lab.client.get(kinds.LEASE, keys.AGENT_LEASE_PREFIX + node, cluster.NAMESPACE)

    async def lease_is_gone():
        return await lease() is None

    assert "managedFields" not in (await lease())["metadata"]
    await lab.sandbox.remove_node(node)
    del lab.hardware[node]
    await lab.until(lease_is_gone, "the Lease to be collected")
