"""A small version of KubeRay's controller, for one RayCluster."""

import itertools
from collections import defaultdict

from a5_operator.kube import kinds
from a5_operator.kube.client import ignoring
from a5_operator.kube.kinds import Kind
from tests.controller.harness.apiserver import has_ended
from tests.controller.harness.cluster import NAMESPACE
from tests.controller.harness.controllers import is_deleting
from tests.controller.harness.resources import copied
from tests.support import kuberay
from tests.support.kuberay import GROUP, HOST, INDEX, REPLICA

RAY_CLUSTER = Kind("ray.io/v1", "rayclusters")
RAY_JOB = Kind("ray.io/v1", "rayjobs")


def label(pod, key, default=None):
    return pod["metadata"]["labels"].get(key, default)


class KubeRay:
    """As the real one, it counts terminating pods, and with the autoscaler on removes only the pods that are named."""

    def __init__(self, cluster, body):
        self._cluster, self.name = cluster, body["metadata"]["name"]
        cluster.apply(body)
        cluster.start(self._reconcile, kinds.POD, RAY_CLUSTER)

    def pods(self, index=None, group="npu"):
        """Those that are not being deleted, by replica and host."""
        found = [pod for pod in self._of(group) if not is_deleting(pod) and index in (None, int(label(pod, INDEX, 0)))]
        return sorted(found, key=lambda pod: (label(pod, INDEX, ""), label(pod, HOST, "")))

    def until_running(self, count, besides=(), group="npu"):
        old = {pod["metadata"]["uid"] for pod in besides}

        def running():
            found = [pod for pod in self.pods(group=group) if pod["metadata"]["uid"] not in old]
            return len(found) == count and all(pod["status"]["phase"] == "Running" for pod in found) and found

        return self._cluster.until(running, 30)

    def patch(self, patch):
        self._cluster.api.patch(RAY_CLUSTER, self.name, NAMESPACE, patch)

    def edit_workers(self, **fields):
        first, *others = self._cluster.get(RAY_CLUSTER, self.name)["spec"]["workerGroupSpecs"]
        self.patch({"spec": {"workerGroupSpecs": [first | fields, *others]}})

    def scale(self, replicas, remove=()):
        """As the autoscaler does."""
        names = [pod["metadata"]["name"] for pod in remove]
        self.edit_workers(replicas=replicas, scaleStrategy={"workersToDelete": names})

    def _of(self, group):
        return self._cluster.api.items(kinds.POD, NAMESPACE, f"ray.io/cluster={self.name},{GROUP}={group}")

    async def _reconcile(self):
        if (body := self._cluster.get(RAY_CLUSTER, self.name)) is None:
            return False
        spec = body["spec"]
        if spec.get("suspend"):
            return self._delete(self._cluster.api.items(kinds.POD, NAMESPACE, f"ray.io/cluster={self.name}"))
        missing = [] if self._of("headgroup") else [kuberay.head(body)]
        for workers in spec["workerGroupSpecs"]:
            missing += self._missing(body, workers)
        with ignoring(400, 403, 500):  # The webhook or a quota refuses it, or the webhook is away.
            for pod in missing:
                await self._cluster.create_pod(copied(pod))
        return bool(missing)

    def _missing(self, body, workers):
        replicas, named = defaultdict(list), workers.get("scaleStrategy", {}).get("workersToDelete", ())
        for pod in self._of(workers["groupName"]):
            replicas[label(pod, REPLICA, pod["metadata"]["name"])].append(pod)
        for hosts in replicas.values():
            if len(hosts) < workers["numOfHosts"] or any(has_ended(p) or p["metadata"]["name"] in named for p in hosts):
                self._delete(hosts)
        taken = {int(label(hosts[0], INDEX, 0)) for hosts in replicas.values()}
        free = (index for index in itertools.count() if index not in taken)
        indexes = itertools.islice(free, max(workers["replicas"] - len(replicas), 0))
        return [pod for index in indexes for pod in kuberay.replica(body, workers, index)]

    def _delete(self, pods):
        for pod in pods:
            if not is_deleting(pod):
                self._cluster.api.delete(pod)
