"""A fault and an administrator's orders, through the chart's agent and the real API server."""

import json

import pytest

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from tests.support.side_by_side import side_by_side


@side_by_side
async def test_a_fault_and_a_quarantine_show_on_the_npunode_and_at_kubelet(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1)

    async def shows(*wanted):
        async def probe():
            status = await lab.npu_node(kubelet.name)
            out = {npu.physical_id for npu in status.npus if npu.health == "Unhealthy"}
            assert out == {fault.npu for fault in status.faults}
            found = tuple((fault.npu, fault.code, fault.disrupts) for fault in status.faults)
            return found == wanted and len(kubelet.devices.healthy) == 8 - len(out)

        await lab.until(probe, f"the faults {wanted}")

    lab.change(kubelet, faults=({"npu": 3, "code": "80E01801", "severity": "critical"},))
    await shows((3, "80E01801", True))
    done = await lab.a5ctl("npu", "quarantine", kubelet.name, "npu-5", "--reason", "loud fan", "-o", "json")
    assert json.loads(done.stdout) == {"node": kubelet.name, "quarantined": [5]}
    lab.change(kubelet)
    await shows((5, "Quarantined", False))
    (row,) = json.loads((await lab.a5ctl("npu", "list", kubelet.name, "--faulty", "-o", "json")).stdout)["npus"]
    assert (row["npu"], row["quarantined"], "loud fan" in row["faults"][0]["message"]) == (5, True, True)
    assert "has no npu-9" in (await lab.a5ctl("npu", "release", kubelet.name, "9")).stderr
    await lab.a5ctl("npu", "quarantine", kubelet.name, "0,2-4")
    await shows(*((npu, "Quarantined", False) for npu in (0, 2, 3, 4, 5)))
    await lab.a5ctl("npu", "release", kubelet.name, "all")
    await shows()


@pytest.mark.slow
async def test_kubectl_get_shows_a_wholly_quarantined_node_and_the_scope_of_an_admins_fault(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    await lab.a5ctl("npu", "quarantine", kubelet.name, "0-7")
    await lab.npu_node(kubelet.name, "HasHealthyNPUs", "NoHealthyNPUs")
    assert "NoHealthyNPUs" in await lab.kubectl("get", "npunode", kubelet.name)

    fault = {"metadata": {"name": lab.namespace}, "spec": {"network": "UB", "nodes": [kubelet.name]}}
    await lab.client.create(kinds.NETWORK_FAULT, fault | {"apiVersion": keys.API_VERSION, "kind": "NetworkFault"})
    row = await lab.kubectl("get", "networkfault", lab.namespace, "--no-headers")
    await lab.kubectl("delete", "networkfault", lab.namespace)
    assert row.split()[1:3] == ["UB", "Node"]
