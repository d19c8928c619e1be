"""Preemption under the chart's RBAC and policies, with the real Job controller."""

from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.kinds import Kind
from tests.support import manifests
from tests.support.lab import reader
from tests.support.side_by_side import side_by_side

_EXITS_WITH_0 = "import signal, sys; signal.signal(15, lambda *_: sys.exit(0)); print('{}', flush=True); signal.pause()"


@side_by_side
async def test_a_gang_is_preempted_once_no_budget_forbids_it_and_then_runs_again(lab):
    await lab.nodes(Product.POD_950, 1)
    priority_classes = Kind("scheduling.k8s.io/v1", "priorityclasses")
    await lab.client.create(priority_classes, {"metadata": {"name": lab.namespace}, "value": 9})
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"job-name": "low"}}}
    budget = {"metadata": {"namespace": lab.namespace, "name": "low"}, "spec": spec}
    await lab.client.create(kinds.DISRUPTION_BUDGET, budget)
    trainer = manifests.container(4, command=["python", "-S", "-c", _EXITS_WITH_0])
    await lab.submit("low", containers=[trainer], backoffLimit=0)
    first = [pod.uid for pod, _ in await lab.reports(2, "low")]

    await lab.submit("high", {"priorityClassName": lab.namespace}, [reader(4)], pods=1)
    await lab.table("high", "WaitingForCapacity", words="PodDisruptionBudgets do not allow")
    await lab.client.request("DELETE", kinds.DISRUPTION_BUDGET.path(lab.namespace, "low"))
    await lab.reports(1, "high")
    await lab.reports(2, "low", besides=first)
    status = (await lab.client.get(kinds.JOB, "low", lab.namespace))["status"]
    assert not status.get("failed") and not status.get("succeeded")
    await lab.until_described("was preempted by job high, of priority 9", "job", "low")
