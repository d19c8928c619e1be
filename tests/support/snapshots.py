"""A snapshot of simulated nodes, and the things that happen to a cluster."""

import orjson

from a5_operator.api import keys, snapshot
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode


class Snapshot:
    """Nodes are given by their index."""

    def __init__(self, count, product=Product.POD_950, **options):
        pairs = [snapshot.simulated(SimulatedNode(product=product, index=index, **options)) for index in range(count)]
        self.nodes, self.npu_nodes = map(list, zip(*pairs, strict=True))
        self.others = []

    @property
    def items(self):
        return [*self.nodes, *self.npu_nodes, *self.others]

    def encoded(self):
        return orjson.dumps({"kind": "List", "items": self.items})

    def name(self, node):
        return self.nodes[node]["metadata"]["name"]

    def rename(self, pattern):
        """Call it first. The pattern's {} stands for a node's index."""
        for index, pair in enumerate(zip(self.nodes, self.npu_nodes, strict=True)):
            for item in pair:
                item["metadata"]["name"] = pattern.format(index)

    def status(self, node):
        return self.npu_nodes[node]["status"]

    def hold(self, node, pod, npus=range(8), namespace="team"):
        allocation = {"podUid": f"uid-{pod}", "namespace": namespace, "pod": pod, "npus": list(npus)}
        self.status(node)["allocations"].append(allocation)
        return {"uid": allocation["podUid"], "node": self.name(node), "npus": ",".join(map(str, npus))}

    def share(self, node, pods_by_npu, shares_per_npu=4):
        holders = [
            {"podUid": f"uid-{pod}", "namespace": "team", "pod": pod, "npu": npu, "slot": slot}
            for npu, pods in pods_by_npu.items()
            for slot, pod in enumerate(pods)
        ]
        sharing = {"npus": list(pods_by_npu), "sharesPerNpu": shares_per_npu, "level": "Counted", "holders": holders}
        self.status(node)["sharing"] = sharing

    def job(self, name, nodes=(), npus=range(8), bound=True, namespace="team"):
        """Running, or planned and not yet bound, or without nodes waiting. Returns its RankTable."""
        allocations = [self.hold(node, f"{name}-{rank}", npus, namespace) for rank, node in enumerate(nodes) if bound]
        reason = "Published" if allocations else "WaitingForScheduler" if nodes else "WaitingForCapacity"
        ready = {"type": "Ready", "status": str(bool(allocations)), "reason": reason}
        status = {"phase": "Ready" if allocations else "Waiting", "conditions": [ready], "pods": allocations}
        if nodes:
            status["plan"] = {"nodes": list(map(self.name, nodes)), "npusPerPod": len(npus)}
            status["plan"] |= {"summary": "", "priority": 0, "submitted": ""}
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name}
        metadata = {"namespace": namespace, "name": name, "uid": f"table-{name}", "ownerReferences": [owner]}
        spec = {"workload": {"kind": "Job", "name": name}, "pods": len(nodes) or 1}
        self.others.append({"kind": "RankTable", "metadata": metadata, "spec": spec, "status": status})
        return self.others[-1]

    def pod(self, name, job):
        metadata = {"name": name, "uid": f"uid-{name}", "annotations": {keys.TABLE_UID: f"table-{job}"}}
        self.others.append({"kind": "Pod", "metadata": metadata})

    def fault(self, node, npu, level="SeparateNPU", message="Memory error.", code="8C084E00", healthy=False):
        self.status(node)["faults"].append({"npu": npu, "code": code, "level": level, "message": message, "since": 1})
        self.status(node)["npus"][npu]["health"] = "Healthy" if healthy else "Unhealthy"

    def quarantine(self, node, npu, message="Loud fan."):
        self.fault(node, npu, "ManuallySeparateNPU", message, "Quarantined")

    def cordon(self, node):
        self.nodes[node]["spec"]["unschedulable"] = True

    def lose(self, node):
        self.nodes[node]["status"]["conditions"][0]["status"] = "Unknown"

    def stop_serving(self, node, message="Kubelet does not answer."):
        self.status(node)["conditions"][0] |= {"status": "False", "reason": "NotRegistered", "message": message}

    def agent_down(self, node, reason="AgentGone", message="The agent is not running."):
        self.status(node)["conditions"][0] |= {"status": "False", "reason": reason, "message": message}

    def disconnect(self, node):
        self.nodes[node]["status"]["allocatable"][keys.RESOURCE] = "0"

    def suspect(self, nodes, message="Probes are lost."):
        spec = {"network": "UB", "nodes": list(map(self.name, nodes)), "message": message}
        self.others.append({"kind": "NetworkFault", "metadata": {"name": f"ub-{len(self.others)}"}, "spec": spec})
