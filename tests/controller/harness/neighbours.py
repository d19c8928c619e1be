"""Small versions of the Training Operator, Volcano's job controller and mpi-operator, each for one workload."""

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.kube.client import ignoring
from tests.controller.harness.cluster import NAMESPACE
from tests.controller.harness.resources import copied
from tests.support import examples, verdicts


class Neighbour:
    """Keeps the workload's pods of fixed names in existence."""

    def __init__(self, cluster, workload, pods_of):
        for template in examples.templates(workload):
            template.setdefault("metadata", {}).setdefault("annotations", {})[keys.REPAIR] = "true"
        self.workload = cluster.apply(workload)
        self.children = list(pods_of(self.workload))
        self._cluster = cluster
        cluster.start(self._make_pods, kinds.POD)

    def verdicts(self, judge):
        """All that the controller would have concluded, had it looked after every change."""
        changes = (change for change in self._cluster.api.history if change.kind == kinds.POD)
        return {judge(self.workload, change.old, change.new) for change in changes} - {None}

    async def _make_pods(self):
        missing = [pod for pod in self.children if pod["kind"] == "Pod"]
        missing = [pod for pod in missing if not self._cluster.get(kinds.POD, pod["metadata"]["name"])]
        for pod in missing:
            with ignoring(400, 403, 500):  # The webhook or a quota refuses it, or the webhook is away.
                await self._cluster.create_pod(copied(pod))
        return bool(missing)


def pytorch(cluster, restart_policy="OnFailure", **spec):
    job = examples.load("pytorchjob", **spec)
    for role in job["spec"]["pytorchReplicaSpecs"].values():
        role |= {"replicas": 1, "restartPolicy": restart_policy}
    return Neighbour(cluster, job, examples.pytorch_pods)


def volcano(cluster, policies=verdicts.VOLCANO_POLICIES):
    job = examples.load("volcano-job", policies=policies, schedulerName="default-scheduler")
    for task in job["spec"]["tasks"]:
        task["replicas"] = 1
    return Neighbour(cluster, job, examples.volcano_pods)


def mpi(cluster):
    """The launcher's Job has an active pod. The test acts for the Job controller."""
    made = Neighbour(cluster, examples.load("mpijob"), examples.mpi_children)
    launcher = made.children[0] | {"metadata": made.children[0]["metadata"] | {"namespace": NAMESPACE}}
    launcher["spec"] |= {"parallelism": 1, "managedBy": "example.com/test"}
    cluster.api.change(cluster.api.create(kinds.JOB, launcher), {"status": {"active": 1}}, "status")
    return made
