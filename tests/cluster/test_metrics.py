"""Both processes' metrics after a job and its repair, and simulated nodes' race for indexes."""

import asyncio
import re

import yaml

from a5_operator.agent.hardware import simulated_index
from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.sandbox.cluster import CHART
from tests.support import prometheus
from tests.support.lab import reader


async def test_a_job_and_its_repair_show_in_every_metric_that_the_chart_names(lab):
    kubelets = {kubelet.name: kubelet for kubelet in await lab.nodes(Product.POD_950, 2)}
    (operator,) = (worker for worker in lab.sandbox.operators() if worker.ready)
    before = await prometheus.scrape(operator.ip, 8080)
    await lab.submit(pods=1, containers=[reader(stay=True)], annotations={keys.REPAIR: "true"})
    ((first, _),) = await lab.reports(1)
    lab.change(kubelets[first.node], faults=({"npu": 3, "code": "8C084E00", "severity": "critical"},))
    ((moved, _),) = await lab.reports(1, besides=[first.uid])

    def agent(node):
        return prometheus.scrape(next(iter(kubelets[node].workers.values())).ip, 9882)

    ours, left, holding = await prometheus.scrape(operator.ip, 8080), await agent(first.node), await agent(moved.node)
    for name, count in (("job_start", 1), ("job_repair", 1), ("job_line", 2), ("table_build", 2), ("plan", 2)):
        assert ours.value(f"a5_{name}_seconds_count") >= before.value(f"a5_{name}_seconds_count") + count, name
    assert ours.value("a5_jobs", phase="Ready", reason="Published") >= ours.value("a5_operator_leader") == 1
    assert left.value("a5_npu_fault", id="3", code="8C084E00") == left.value("machine_unhealthy_npu_nums") == 1
    holder = {"namespace": lab.namespace, "pod_name": moved.name, "container_name": "train"}
    assert [sample.value for sample in holding.all("container_npu_utilization", **holder)] == [80] * 8
    assert holding.value("a5_agent_table_deliveries_total") == 1

    texts = [(CHART / f"files/{name}.yaml").read_text() for name in ("alerts", "dashboard")]
    named = set(re.findall(r"(?<!:)\b(?:a5|npu|machine|container)_\w+", " ".join(map(str, map(yaml.safe_load, texts)))))
    exported = set(re.findall(r"# TYPE (\w+)", ours.text)) | ours.names | left.names | holding.names
    assert len(named) > 20 and named - exported == set()
    manual = (CHART.resolve().parents[1] / "docs/reference/metrics.md").read_text()
    assert [name for name in re.findall(r"# TYPE (a5_\w+)", ours.text + left.text) if f"`{name}`" not in manual] == []
    for scraped in (ours, left, holding):
        prometheus.lint(scraped)


async def test_nodes_that_race_for_indexes_leave_no_gap_and_keep_them(lab):
    await lab.nodes(Product.POD_950, 6, idle=True)
    names = list(lab.hardware)
    await lab.kubectl("annotate", "node", names[0], f"{keys.SIMULATED_INDEX}=2")
    await lab.kubectl("annotate", "node", names[1], f"{keys.SIMULATED_INDEX}=many")

    def claim(nodes):
        return asyncio.gather(*(simulated_index.claim(lab.client, name) for name in nodes))

    indexes = [2, *await claim(names[1:])]
    assert sorted(indexes) == list(range(6))
    assert await claim(names) == indexes
