"""Small versions of kube-scheduler, and of each node's kubelet and agent."""

import base64
import time
from collections import Counter, defaultdict

from a5_operator.api import keys
from a5_operator.api.ranktable import PodAllocation
from a5_operator.kube import kinds
from a5_operator.kube.client import ignoring
from a5_operator.ranktable import pack
from tests.controller.harness import dra
from tests.controller.harness.apiserver import has_ended
from tests.controller.harness.controllers import is_deleting

_STOP_SECONDS = 1


def npus_of(pod):
    return sum(int(found["resources"].get("limits", {}).get(keys.RESOURCE, 0)) for found in pod["spec"]["containers"])


def is_ready(node):
    return node["status"]["conditions"][0]["status"] == "True"


class Nodes:
    def __init__(self, api):
        self.unbindable = set()
        """Nodes that the scheduler refuses, for a reason that the operator cannot see."""
        self.slow_to_stop = set()
        """Nodes whose deleted pods do not end."""
        self.without_agent = set()
        """Nodes on which no agent lets a container start."""
        self.phase_after_stop = "Failed"
        """Succeeded stands for a trainer that exits with 0 on SIGTERM, with no webhook to correct that."""
        self.tables_read = {}
        """By pod UID, the bytes of the table with which its container started."""
        self._api = api
        self._stopping_since = {}

    async def schedule(self):
        pods = [pod for pod in self._api.items(kinds.POD) if not has_ended(pod)]
        free = Counter()
        for node in self._api.items(kinds.NODE):
            if is_ready(node) and not node["spec"].get("unschedulable"):
                free[node["metadata"]["name"]] = int(node["status"]["allocatable"].get(keys.RESOURCE, 0))
        for pod in pods:
            if "nodeName" in pod["spec"]:
                free[pod["spec"]["nodeName"]] -= npus_of(pod)
        for pod in pods:
            if "nodeName" in pod["spec"] or "schedulingGates" in pod["spec"] or is_deleting(pod):
                continue
            fitting = [name for name in _pins(pod) or free if free[name] >= npus_of(pod)]
            bindable = (name for name in fitting if name not in self.unbindable and dra.allocate(self._api, pod, name))
            if node := next(bindable, None):
                free[node] -= npus_of(pod)
                self._api.bind(pod, node)
            else:
                refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
                refusal["message"] = f"0/{len(free)} nodes are available."
                self._api.change(pod, {"status": {"conditions": [refusal]}}, "status")

    async def run_pods(self):
        """True while a pod is stopping, so that the pass must be repeated."""
        bound, stopping = defaultdict(list), False
        for pod in self._api.items(kinds.POD, fields="spec.nodeName!="):
            bound[pod["spec"]["nodeName"]].append(pod)
        for node in filter(is_ready, self._api.items(kinds.NODE)):
            pods = bound[node["metadata"]["name"]]
            self._allocate(node["metadata"]["name"], [pod for pod in pods if not has_ended(pod)])
            for pod in pods:
                if is_deleting(pod):
                    stopping |= pod["spec"]["nodeName"] in self.slow_to_stop or not self._stop(pod)
                elif pod["status"]["phase"] == "Pending" and self._may_start(pod):
                    self._api.change(pod, {"status": {"phase": "Running"}}, "status")
        return stopping

    def _allocate(self, name, pods):
        npu_node = self._api.get(kinds.NPU_NODE, name)
        status = npu_node["status"]
        held = {found["podUid"]: found["npus"] for found in status["allocations"]}
        taken = {npu for pod in pods for npu in held.get(pod["metadata"]["uid"], ())}
        free = (npu["physicalId"] for npu in status["npus"] if npu["physicalId"] not in taken)
        allocations = []
        for pod in pods:
            metadata = pod["metadata"]
            if pod["status"]["phase"] == "Running" and (prepared := dra.npus_of(self._api, pod)):
                held[metadata["uid"]] = prepared
            elif not npus_of(pod):
                continue
            npus = held.get(metadata["uid"]) or [next(free) for _ in range(npus_of(pod))]
            owner = {"podUid": metadata["uid"], "namespace": metadata["namespace"], "pod": metadata["name"]}
            allocations.append(owner | {"npus": npus})
        if allocations != status["allocations"]:
            summary = {"allocated": sum(len(found["npus"]) for found in allocations)}
            self._api.change(npu_node, {"status": {"allocations": allocations, "summary": summary}}, "status")

    def _may_start(self, pod):
        """The agent holds a container until a Ready table lists its pod, and every chunk can be read."""
        metadata = pod["metadata"]
        if pod["spec"]["nodeName"] in self.without_agent:
            return False
        if not (name := metadata.get("annotations", {}).get(keys.TABLE)):
            return True
        status = (self._api.get(kinds.RANK_TABLE, name, metadata["namespace"]) or {}).get("status", {})
        if status.get("phase") != "Ready" or all(found["uid"] != metadata["uid"] for found in status["pods"]):
            return False
        listed = next(found["npus"] for found in status["pods"] if found["uid"] == metadata["uid"])
        if claimed := dra.npus_of(self._api, pod):
            assert list(PodAllocation(uid="", node="", npus=listed).physical_ids) == claimed
        chunks = [self._api.get(kinds.CHUNK, chunk, metadata["namespace"]) for chunk in status["chunks"]]
        if not all(chunks):
            return False
        packed = [base64.b64decode(chunk["spec"]["data"]) for chunk in chunks]
        self.tables_read[metadata["uid"]] = pack.whole(packed, status["size"], status["digest"])
        return True

    def _stop(self, pod):
        """Whether the pod has stopped."""
        if time.monotonic() - self._stopping_since.setdefault(pod["metadata"]["uid"], time.monotonic()) < _STOP_SECONDS:
            return False
        with ignoring(404):
            if not has_ended(pod):
                self._api.change(pod, {"status": {"phase": self.phase_after_stop}}, "status")
            self._api.delete(pod, gracePeriodSeconds=0)
        return True


def _pins(pod):
    if host := pod["spec"].get("nodeSelector", {}).get("kubernetes.io/hostname"):
        return [host]
    affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", ())
    return [name for term in terms for field in term.get("matchFields", ()) for name in field["values"]]
