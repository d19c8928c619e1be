"""A small Kueue, which does to Jobs and to gated pods what the real one was seen to do."""

from a5_operator.api import keys, meta
from a5_operator.controller.kueue import WORKLOAD
from a5_operator.kube import kinds
from a5_operator.kube.client import now
from a5_operator.workloads import kueue
from tests.controller.harness.cluster import NAMESPACE
from tests.controller.harness.controllers import index_of, is_deleting
from tests.support import manifests

BOTH_GATES = [{"name": kueue.ADMISSION_GATE}, {"name": kueue.TOPOLOGY_GATE}]


class TopologyQueue:
    """Admits one Job on a flavor with a topology. It keeps the first nodes that fit until an eviction."""

    def __init__(self, cluster, annotations, pods=2, names_nodes=True):
        """Without `names_nodes`, the pods get no host name, as where the topology's lowest level is the rack."""
        notes = {kueue.WORKLOAD: "job-train", kueue.UNCONSTRAINED_TOPOLOGY: "true"} | annotations
        spec = {"schedulingGates": [{"name": kueue.TOPOLOGY_GATE}]}
        job = cluster.submit(pods=pods, annotations=notes, pod_spec=spec, backoffLimit=0, suspend=True)
        metadata = {"name": "job-train", "namespace": NAMESPACE, "ownerReferences": [meta.owner_reference(job)]}
        cluster.api.create(WORKLOAD, {"metadata": metadata, "spec": {}})
        self.nodes, self.evictions = [], 0
        self.insists_on = []
        """Nodes to choose whatever their state."""
        self._cluster, self._api, self._pods, self._names_nodes = cluster, cluster.api, pods, names_nodes
        cluster.start(self._sync, WORKLOAD, kinds.POD, kinds.NODE)

    @property
    def workload(self):
        return self._cluster.get(WORKLOAD, "job-train")

    async def _sync(self):
        conditions = self.workload.get("status", {}).get("conditions", ())
        if any(each["type"] == "Evicted" and each["reason"] == "NodeFailures" for each in conditions):
            self._api.change(self._cluster.get(kinds.JOB), {"spec": {"suspend": True}})
            if not self._cluster.pods():
                self.nodes, self.evictions = [], self.evictions + 1
                self.set_admitted("False")
        elif not self.nodes:
            self._admit()
        else:
            for pod in self._cluster.pods():
                if {"name": kueue.TOPOLOGY_GATE} in pod["spec"].get("schedulingGates", ()):
                    selector = {"kubernetes.io/hostname": self.nodes[index_of(pod)]} if self._names_nodes else {}
                    _lift(self._api, pod, [{"name": kueue.TOPOLOGY_GATE}], {}, nodeSelector=selector)

    def _admit(self):
        nodes = [node for node in self._api.items(kinds.NODE) if not node["spec"].get("unschedulable")]
        fitting = [node["metadata"]["name"] for node in nodes if node["status"]["allocatable"][keys.RESOURCE] == "8"]
        fitting = self.insists_on or fitting
        if len(fitting) >= self._pods:
            self.nodes = fitting[: self._pods]
            self.set_admitted("True")
            self._api.change(self._cluster.get(kinds.JOB), {"spec": {"suspend": False}})

    def set_admitted(self, status):
        condition = {"type": "Admitted", "status": status, "reason": "Admitted", "lastTransitionTime": now()}
        conditions = [condition]
        if self.evictions:
            conditions.append(condition | {"type": "Requeued", "status": "True", "reason": "NodeFailures"})
        self._api.change(self.workload, {"status": {"conditions": conditions}}, "status")


def held(template, **annotations):
    """Changes a pod or template as Kueue's webhook does for the kinds that it holds by gates."""
    template["metadata"].setdefault("annotations", {}).update({kueue.ROLE_HASH: "3f9c"} | annotations)
    template["spec"]["schedulingGates"] = BOTH_GATES
    return template


def group_pod(name, total, annotations=None):
    metadata = {"name": name, "labels": {keys.MANAGED: "true", kueue.GROUP: "ring"}}
    metadata["annotations"] = {kueue.GROUP_COUNT: str(total)} | (annotations or {})
    spec = {"restartPolicy": "Never", "containers": [manifests.container()]}
    return held({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def admit(cluster, pods, nodes=None):
    """Admits gated pods. With `nodes`, their flavor has a topology."""
    for rank, pod in enumerate(pod for pod in pods if not is_deleting(pod)):
        notes = {kueue.WORKLOAD: "ring"} | ({kueue.UNCONSTRAINED_TOPOLOGY: "true"} if nodes else {})
        selector = {"kubernetes.io/hostname": nodes[rank]} if nodes else {}
        _lift(cluster.api, pod, BOTH_GATES, notes, nodeSelector=selector)


def _lift(api, pod, gates, annotations, **spec):
    spec["schedulingGates"] = [gate | {"$patch": "delete"} for gate in gates]
    patch = {"metadata": {"annotations": annotations}, "spec": spec}
    api.patch(kinds.POD, pod["metadata"]["name"], NAMESPACE, patch, strategic=True)
