"""What a test does to the cluster, and what it can see. Time passes only in `run` and `until`."""

import asyncio
import base64
import contextlib
import functools
import logging
import time

import jsonpatch
import orjson

from a5_operator.api import keys, snapshot
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, now
from a5_operator.workloads import retries
from tests.controller.harness import clock, operator, quotas, resources
from tests.controller.harness.apiserver import ApiServer, has_ended
from tests.controller.harness.client import MemoryClient, Traffic
from tests.controller.harness.controllers import Controllers, index_of, is_deleting
from tests.controller.harness.nodes import Nodes
from tests.controller.harness.supervisors import Supervisors
from tests.support import manifests

NAMESPACE = "team"
_REACTION_SECONDS = 0.02
_RETRY_SECONDS = 0.5


@functools.cache
def _simulated(index, rack_nodes, product):
    return snapshot.simulated(SimulatedNode(product=product, index=index, rack_nodes=rack_nodes))


def uids(objects):
    return [body["metadata"]["uid"] for body in objects]


def nodes_of(pods):
    return [pod["spec"].get("nodeName") for pod in pods]


def are_gated(pods):
    return bool(pods) and all("schedulingGates" in pod["spec"] for pod in pods)


class Cluster:
    def __init__(self, loop):
        self.api, self.traffic = ApiServer(), Traffic()
        self.nodes = Nodes(self.api)
        self.supervisors = Supervisors(self.api)
        self.operator = None
        self.options = {}
        """The options with which the next operator differs from the defaults."""
        self.pod_quota = None
        """How many pods may exist, by a rule that the operator cannot see."""
        self.loop = loop
        loop.set_task_factory(operator.task_factory)
        controllers = self.controllers = Controllers(self.api, self.create_pod)
        self.start(controllers.jobs, kinds.JOB, kinds.POD)
        self.start(controllers.deployments, resources.DEPLOYMENT, resources.REPLICA_SET, kinds.POD)
        self.start(controllers.collect_garbage, *resources.SERVED.keys() - {kinds.LEASE, kinds.EVENT})
        self.start(self.nodes.schedule, kinds.POD, kinds.NODE, kinds.RESOURCE_CLAIM, kinds.RESOURCE_SLICE)
        self.start(self.nodes.run_pods, kinds.POD, kinds.NODE, kinds.RANK_TABLE, kinds.CHUNK)
        self.start(self.supervisors.run, kinds.POD, kinds.NODE, kinds.RANK_TABLE)

    # Time

    def run(self, seconds):
        clock.sleep(self.loop, seconds)

    def until(self, condition, seconds=10):
        """Returns the condition's first true value. It is looked at after each change in the API server."""

        async def wait():
            with self._changes(*resources.SERVED) as changed, contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not condition():
                        changed.clear()
                        await changed.wait()
            return condition()

        found = self.loop.run_until_complete(wait())
        assert found, f"Still not so after {seconds} s. The RankTables say:\n{self._summary()}"
        return found

    # The operator

    def start_operator(self, pod="operator-a"):
        """A process in the pod of the last leader takes the Lease at once, and any other waits for it to expire."""
        self.operator = operator.Operator(self.loop, MemoryClient(self.api, self.traffic), pod, self.options)
        self.run(0.5)
        return self.operator

    def restart_operator(self, pod="operator-a"):
        self.operator.kill()
        return self.start_operator(pod)

    @contextlib.contextmanager
    def requests(self):
        """A list that, after the block, has the operator's requests during it, less those for the Lease."""
        made, first = [], len(self.traffic.requests)
        yield made
        made += [request for request in self.traffic.requests[first:] if request.resource != "leases"]

    # Nodes

    def add_nodes(self, count, rack_nodes=8, product=Product.POD_950):
        first, names = len(self.api.items(kinds.NODE)), []
        for index in range(first, first + count):
            node, npu_node = _simulated(index, rack_nodes, product)
            self.api.create(kinds.NODE, node)
            self.api.change(self.api.create(kinds.NPU_NODE, npu_node), {"status": npu_node["status"]}, "status")
            names.append(node["metadata"]["name"])
        self.run(0.1)
        return names

    def cordon(self, name, unschedulable=True):
        self.api.patch(kinds.NODE, name, None, {"spec": {"unschedulable": unschedulable or None}})

    def set_ready(self, name, ready):
        condition = {"type": "Ready", "status": "True" if ready else "Unknown", "lastTransitionTime": now()}
        self.api.patch(kinds.NODE, name, None, {"status": {"conditions": [condition]}}, "status")

    def report(self, name, **status):
        """Changes the NPUNode's status, as its agent would."""
        self.api.patch(kinds.NPU_NODE, name, None, {"status": status}, "status")

    def set_fault(self, name, faulty=True, **fields):
        """Gives npu-3 a fault that no job survives, or clears it."""
        npus = [
            npu | {"health": "Unhealthy" if faulty and npu["physicalId"] == 3 else "Healthy"}
            for npu in self.api.get(kinds.NPU_NODE, name)["status"]["npus"]
        ]
        fault = {"npu": 3, "code": "80E01801", "level": "SeparateNPU", "disrupts": True, "since": int(time.time())}
        self.report(name, npus=npus, faults=[fault | fields] * faulty, summary={"healthy": len(npus) - faulty})
        if keys.RESOURCE in self.api.get(kinds.NODE, name)["status"]["allocatable"]:
            allocatable = {keys.RESOURCE: str(len(npus) - faulty)}
            self.api.patch(kinds.NODE, name, None, {"status": {"allocatable": allocatable}}, "status")

    def set_interface(self, name, interface):
        self.report(name, interface=interface)
        allocatable = {keys.RESOURCE: "8" if interface == "DevicePlugin" else None}
        self.api.patch(kinds.NODE, name, None, {"status": {"allocatable": allocatable}}, "status")

    # Workloads

    def apply(self, body):
        body = body | {"metadata": body["metadata"] | {"namespace": NAMESPACE}}
        if body["kind"] == "Pod":
            return self.loop.run_until_complete(self.create_pod(resources.copied(body)))
        kind = resources.kind_of(body)
        return self.api.create(kind, retries.admit_new(body).job if kind == kinds.JOB else body)

    def submit(self, name="train", pods=2, npus=8, **fields):
        return self.apply(manifests.job(name, pods, [manifests.container(npus)], **fields))

    def set_quota(self, hard, name="team", **spec):
        if old := self.get(kinds.RESOURCE_QUOTA, name):
            return self.api.update(kinds.RESOURCE_QUOTA, old | {"spec": {"hard": hard, **spec}})
        metadata = {"namespace": NAMESPACE, "name": name}
        return self.api.create(kinds.RESOURCE_QUOTA, {"metadata": metadata, "spec": {"hard": hard, **spec}})

    def admit(self, pod):
        """Kubelet notes when it first saw the pod."""
        self.api.change(pod, {"status": {"startTime": now()}}, "status")

    def finish(self, job="train", phase="Succeeded"):
        for pod in self.pods(job):
            self.api.change(pod, {"status": {"phase": phase}}, "status")

    def crash(self, pod, code=1, reason="Error"):
        """Under any restartPolicy but Never, kubelet starts the container again at once."""
        ended = {"terminated": {"exitCode": code, "reason": reason, "finishedAt": now()}}
        container = {"name": pod["spec"]["containers"][0]["name"], "restartCount": 0, "state": ended}
        status = {"phase": "Failed", "containerStatuses": [container]}
        if pod["spec"]["restartPolicy"] != "Never":
            status = {
                "containerStatuses": [container | {"restartCount": 1, "state": {"running": {}}, "lastState": ended}]
            }
        self.api.change(pod, {"status": status}, "status")

    def evict(self, pod):
        """As `kubectl drain` does. The Job spends no retry on it."""
        condition = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
        self.api.patch(
            kinds.POD, pod["metadata"]["name"], NAMESPACE, {"status": {"conditions": [condition]}}, "status", True
        )
        self.api.delete(pod)

    # What there is to see

    def get(self, kind, name="train"):
        return self.api.get(kind, name, NAMESPACE)

    def items(self, kind):
        return self.api.items(kind, NAMESPACE)

    def pods(self, job=None):
        """Those that have not ended and are not being deleted, by index."""
        found = self.api.items(kinds.POD, NAMESPACE, f"job-name={job}" if job else "")
        return sorted((pod for pod in found if not is_deleting(pod) and not has_ended(pod)), key=index_of)

    def table_names(self):
        return [table["metadata"]["name"] for table in self.items(kinds.RANK_TABLE)]

    def status(self, table="train"):
        return (self.get(kinds.RANK_TABLE, table) or {}).get("status", {})

    def statuses(self, table="train"):
        """Every status that the RankTable has had, oldest first."""
        written = [change.new for change in self.api.history if change.kind == kinds.RANK_TABLE and change.new]
        return [body["status"] for body in written if body["metadata"]["name"] == table and "status" in body]

    def failures(self, job="train"):
        """The retries that the Job has used."""
        return self.get(kinds.JOB, job)["status"]["failed"]

    def condition(self, table="train", kind="Ready"):
        return next((found for found in self.status(table).get("conditions", ()) if found["type"] == kind), {})

    def events(self, name="train", reason=None):
        found = [event for event in self.items(kinds.EVENT) if event["involvedObject"]["name"] == name]
        return [event for event in found if reason in (None, event["reason"])]

    def until_reason(self, reason, table="train", seconds=10):
        """Returns the table's status."""
        self.until(lambda: self.condition(table).get("reason") == reason, seconds)
        return self.status(table)

    def until_created(self, job="train", count=2):
        self.until(lambda: len(self.pods(job)) == count)
        return self.pods(job)

    def until_running(self, job="train", count=2, seconds=10, besides=()):
        """Returns the pods. Those in `besides` do not count."""
        old = set(uids(besides))

        def running():
            pods = [pod for pod in self.pods(job) if pod["metadata"]["uid"] not in old]
            return len(pods) == count and all(pod["status"]["phase"] == "Running" for pod in pods) and pods

        return self.until(running, seconds)

    def _summary(self):
        return "\n".join(f"{name}: {self.condition(name)}" for name in self.table_names()[:10])

    # The rest of Kubernetes

    async def create_pod(self, pod):
        if self.pod_quota is not None and len(self.api.items(kinds.POD)) >= self.pod_quota:
            raise ApiError(403, "exceeded quota")
        if self.options.get("replace_volcano") and pod["spec"].get("schedulerName") == "volcano":
            pod = await self._admit(pod, "adopt")
        asks_for_variables = keys.VARIABLES in (pod["metadata"].get("annotations") or {})
        if asks_for_variables or pod["metadata"].get("labels", {}).get(keys.MANAGED) == "true":
            pod = await self._admit(pod)
        quotas.admit(self.api, pod)
        return self.api.create(kinds.POD, pod)

    async def _admit(self, pod, path="gate"):
        if self.operator is None or self.operator.hooks is None:
            raise ApiError(500, "failed calling webhook: connection refused")
        request = {"uid": "review", "operation": "CREATE", "namespace": NAMESPACE, "object": resources.copied(pod)}
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
        # In a task of the operator's, which dies with it.
        call = self.loop.create_task(self.operator.hooks.answer(path, review))
        self.operator.tasks.add(call)
        await asyncio.wait([call])
        if call.cancelled():
            raise ApiError(500, "failed calling webhook: EOF")
        response = call.result()["response"]
        if not response["allowed"]:
            raise ApiError(400, response["status"]["message"])
        return jsonpatch.apply_patch(pod, orjson.loads(base64.b64decode(response.get("patch", "")) or b"[]"), True)

    @contextlib.contextmanager
    def _changes(self, *watched):
        changed = asyncio.Event()
        self.api.listeners.append(listener := lambda kind: kind in watched and changed.set())
        try:
            yield changed
        finally:
            self.api.listeners.remove(listener)

    def start(self, one_pass, *watched):
        async def run():
            with self._changes(*watched) as changed:
                while True:
                    changed.clear()
                    again = await one_pass()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_RETRY_SECONDS if again else None):
                            await changed.wait()
                    await asyncio.sleep(_REACTION_SECONDS)

        def log_crash(task):
            if not task.cancelled():
                logging.getLogger(__name__).error("%s has crashed", one_pass.__name__, exc_info=task.exception())

        self.loop.create_task(run()).add_done_callback(log_crash)
