"""One test's share of the sandbox: a namespace, and nodes that only its jobs select."""

import asyncio
import contextlib
import itertools
import json
import shutil

from a5_operator import documents
from a5_operator.api import keys, meta
from a5_operator.api.npunode import NPUNode
from a5_operator.api.ranktable import RankTable
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import kinds, login
from a5_operator.kube.client import Client, Query, ignoring
from a5_operator.kube.kinds import Kind
from a5_operator.sandbox import cluster, waiting
from a5_operator.workloads import pods
from tests.support import cli, examples, manifests

NAMESPACES = Kind("v1", "namespaces")
VALUES = ["agent.pollSeconds=2", "agent.holdSeconds=2", "operator.bindSeconds=6", "operator.nodeLostSeconds=0"]
VALUES += ["mindcluster.enabled=true", "mindcluster.replaceVolcano=true", "ascendJob.enabled=true"]
VALUES += ["operator.replicas=1", "operator.preemption=true", "dra.enabled=true"]
QUICK_HEARTBEATS = set()
"""The nodes whose agents get a short period. On a loaded machine, one for all would disturb the other tests."""
UNPLACED = {"a5-operator.io/placement": "off"}
DRA = {keys.INTERFACE: "dra"}
"""The labels of a node that offers its NPUs to claims."""
LAB = "test/lab"
_WORKLOADS = [Kind("apps/v1", plural) for plural in ("deployments", "replicasets", "statefulsets")]
_WORKLOADS += [kinds.JOB, Kind("mindxdl.gitee.com/v1", "ascendjobs")]
_DEFINITIONS = Kind("apiextensions.k8s.io/v1", "customresourcedefinitions")
_numbers = itertools.count()
_checked = {}

# Reads the table in its first instruction, reports, and stays if it is told to.
_PROGRAM = """\
import os; path = os.environ["RANK_TABLE_FILE"]; data = open(path, "rb").read()
import hashlib, json, signal, stat, sys
report = {"digest": "sha256:" + hashlib.sha256(data).hexdigest(), "size": len(data), "env": dict(os.environ)}
print(json.dumps(report | {"regular": stat.S_ISREG(os.lstat(path).st_mode)}), flush=True)
if sys.argv[1:]:
    signal.pause()
"""


def reader(npus=8, stay=False, **fields):
    return manifests.container(npus, command=["python", "-S", "-c", _PROGRAM, *(["stay"] if stay else [])], **fields)


def _place(pod):
    return pod.member.ref, int(pod.rank_annotations.get(keys.POD_RANK, -1)), pod.name


def check_logs(sandbox):
    """What our processes have logged since the last call."""
    news = ""
    for worker in sandbox.workers():
        for child in worker.children.values() if worker.pod["metadata"]["namespace"] == cluster.NAMESPACE else ():
            text = child.log.read_text()
            news, _checked[child.log] = news + text[_checked.get(child.log, 0) :], len(text)
    print(news[-3000:])
    assert "Traceback" not in news
    assert "is forbidden: User" not in news, "the chart's RBAC lacks a rule"
    assert "Policy 'a5-operator-" not in news, "one of the chart's policies is too strict"


class Lab:
    def __init__(self, sandbox):
        self.sandbox, self.client = sandbox, sandbox.client
        self.number = next(_numbers)
        self.super_pod = self.number % 128
        self.namespace = self._name = f"lab-{self.number}"
        self.hardware = {}
        self._clients = contextlib.AsyncExitStack()

    async def __aenter__(self):
        await self.sandbox.until_ready()
        await self.client.create(NAMESPACES, {"metadata": {"name": self.namespace}})
        await self.until(
            lambda: self.client.get(Kind("v1", "serviceaccounts"), "default", self.namespace), "an account"
        )
        return self

    async def __aexit__(self, *_):
        await self._clients.aclose()
        for kind in _WORKLOADS:
            with ignoring(404):
                await self.client.request("DELETE", kind.path(self.namespace), {"propagationPolicy": "Background"})
        await self.client.request("DELETE", kinds.POD.path(self.namespace), {"gracePeriodSeconds": 0})
        for name in self.hardware:
            kubelet = self.sandbox.kubelets.get(name)
            await self.sandbox.remove_node(name)
            QUICK_HEARTBEATS.discard(name)
            if kubelet:  # There are 128 super pods, so a later lab may have a node of this name.
                shutil.rmtree(kubelet.host, ignore_errors=True)

    async def nodes(self, product, count, idle=False, labels=None, quick_heartbeat=False, **options):
        """Each lab's nodes start a super pod of their own. Returns their kubelets, unless they are idle."""
        first = self.super_pod * 128 + len(self.hardware)
        added = [SimulatedNode(product=product, index=first + offset, **options) for offset in range(count)]
        self.hardware |= {node.name: node for node in added}
        QUICK_HEARTBEATS.update(node.name for node in added if quick_heartbeat)
        add = self.sandbox.add_idle_nodes if idle else self.sandbox.add_nodes
        return await add(added, {LAB: self.namespace, **(labels or {})})

    def change(self, kubelet, **fields):
        kubelet.simulate(SimulatedNode.model_validate(self.hardware[kubelet.name].model_dump() | fields))

    async def submit(self, name="train", pod_spec=None, containers=None, **options):
        pod_spec = {"nodeSelector": {LAB: self.namespace}, "terminationGracePeriodSeconds": 1, **(pod_spec or {})}
        job = manifests.job(name, containers=containers or [reader()], pod_spec=pod_spec, **options)
        job["metadata"]["namespace"] = self.namespace
        return await self.client.create(kinds.JOB, job)

    async def claim_template(self, *counts, in_mesh=True):
        """Returns the name of a ResourceClaimTemplate with a request for each count."""
        name = "-".join(["mesh" if in_mesh else "any", *map(str, counts)])
        requests = [
            {"name": f"npus-{index}", "exactly": {"deviceClassName": keys.DRA_DRIVER, "count": count}}
            for index, count in enumerate(counts)
        ]
        constraints = [{"requests": [each["name"]], "matchAttribute": keys.MESH_ATTRIBUTE} for each in requests]
        spec = {"spec": {"devices": {"requests": requests, "constraints": constraints if in_mesh else []}}}
        with ignoring(409):
            metadata = {"namespace": self.namespace, "name": name}
            await self.client.create(kinds.RESOURCE_CLAIM_TEMPLATE, {"metadata": metadata, "spec": spec})
        return name

    async def submit_on_claims(self, name="train", pod_spec=None, containers=None, template=None, **options):
        """Like `submit`, but the first container gets its NPUs from a claim, by default 8 in any mesh."""
        first, *others = containers or [reader()]
        template = template or await self.claim_template(8, in_mesh=False)
        pod_spec = {"resourceClaims": [{"name": "npus", "resourceClaimTemplateName": template}], **(pod_spec or {})}
        return await self.submit(
            name, pod_spec, [first | {"resources": {"claims": [{"name": "npus"}]}}, *others], **options
        )

    async def claimed_npus(self, pod):
        """The physical ids that the scheduler has allocated to a pod that has not ended."""
        body = await self.client.get(kinds.POD, pod.name, self.namespace)
        (generated,) = body["status"]["resourceClaimStatuses"]
        claim = await self.client.get(kinds.RESOURCE_CLAIM, generated["resourceClaimName"], self.namespace)
        results = claim["status"]["allocation"]["devices"]["results"]
        return sorted(int(result["device"].removeprefix("npu-")) for result in results)

    async def until(self, probe, what, seconds=60):
        return await waiting.until(probe, what, seconds)

    async def pods(self, job="train"):
        """Those that are not being deleted, by index. Without a job, all labelled ones, by table and rank."""
        labels = f"job-name={job}" if job else keys.MANAGED_SELECTOR
        found = map(pods.parse, await self.client.items(Query(kinds.POD, self.namespace, labels=labels)))
        return sorted((pod for pod in found if not pod.deleting), key=(lambda pod: pod.index) if job else _place)

    async def apply(self, body, stay=True):
        """Creates a manifest here, with containers that report, for our nodes. An absent kind gets a CRD first."""
        body = examples.running(body, reader(stay=stay)["command"])
        for template in examples.templates(body):
            template["spec"].setdefault("nodeSelector", {})[LAB] = self._name
        body["metadata"] = {key: value for key, value in body["metadata"].items() if key != "uid"}
        body["metadata"]["namespace"] = self.namespace
        kind = examples.kind_of(body)
        with ignoring(404):
            return await self.client.create(kind, body)
        with ignoring(409):
            await self.client.create(_DEFINITIONS, examples.definition(body))
        return await self.until(lambda: self.client.create(kind, body), f"the CRD of {kind.plural}")

    async def table(self, job="train", reason="Published", generation=None, words=""):
        """Waits for the RankTable to reach this state."""

        async def probe():
            body = await self.client.get(kinds.RANK_TABLE, job, self.namespace)
            status = body and documents.validate(RankTable, body).status
            if status and status.ready_message.startswith(reason) and words in status.ready_message:
                return generation in (None, status.generation) and status
            return None

        return await self.until(probe, f"RankTable {job} to be {reason} {words}")

    async def npu_node(self, name, condition="Ready", reason="Serving"):
        """Waits for the NPUNode to reach this state."""

        async def probe():
            body = await self.client.get(kinds.NPU_NODE, name)
            status = body and documents.validate(NPUNode, body).status
            return status and getattr(meta.find(status.conditions, condition), "reason", None) == reason and status

        return await self.until(probe, f"NPUNode {name} to be {reason}")

    async def reports(self, count, job="train", besides=(), starts=1):
        """What each pod printed at its latest start, once `count` pods other than `besides` have."""

        async def probe():
            found = [pod for pod in await self.pods(job) if pod.uid not in besides and pod.phase != "Pending"]
            texts = [await self.client.text(kinds.POD.path(self.namespace, pod.name, "log")) for pod in found]
            if len(found) == count and all(text.count("\n") >= starts for text in texts):
                return [(pod, json.loads(text.splitlines()[-1])) for pod, text in zip(found, texts, strict=True)]
            return None

        return await self.until(probe, f"{count} pods of {job} to start")

    async def kubectl(self, *arguments):
        return await self.sandbox.control_plane.run("kubectl", "-n", self.namespace, *arguments)

    async def until_described(self, words, *what):
        async def probe():
            if words in " ".join((await self.kubectl("describe", *what)).split()):
                return True
            await asyncio.sleep(0.3)  # Without a pause, starting kubectl again and again would take a whole core.
            return False

        await self.until(probe, f"kubectl describe to say {words}")

    async def a5ctl(self, *arguments):
        place = ("--kubeconfig", self.sandbox.control_plane.kubeconfig, "-n", self.namespace)
        return await asyncio.to_thread(cli.a5ctl, *arguments, *place)

    async def bound(self, count, job="train"):
        """The nodes of the job's pods by index, once all have one."""

        async def probe():
            nodes = [pod.node for pod in await self.pods(job)]
            return len(nodes) == count and all(nodes) and nodes

        return await self.until(probe, f"{count} pods of {job} to be bound")

    async def plain_pod(self, name, node, container, **metadata):
        spec = {"nodeName": node, "containers": [container], "terminationGracePeriodSeconds": 1}
        metadata |= {"namespace": self.namespace, "name": name}
        return await self.client.create(kinds.POD, {"metadata": metadata, "spec": spec})

    @contextlib.asynccontextmanager
    async def denying(self, operation, resource):
        """Has the API server refuse this in our namespace, to stop a job at a chosen step."""
        policies, bindings = (
            Kind("admissionregistration.k8s.io/v1", f"validatingadmissionpolic{end}") for end in ("ies", "ybindings")
        )
        name = f"{self.namespace}-{operation.lower()}"
        rules = [{"operations": [operation], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource]}]
        rules.append({"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]})
        match = {
            "resourceRules": rules,
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.namespace}},
        }
        policy = {"matchConstraints": match, "validations": [{"expression": "false"}]}
        await self.client.create(policies, {"metadata": {"name": name}, "spec": policy})
        binding = {"policyName": name, "validationActions": ["Deny"]}
        await self.client.create(bindings, {"metadata": {"name": name}, "spec": binding})

        async def in_force():
            with ignoring(422):
                path = Kind("v1", "configmaps").path(self.namespace)
                await self.client.request("POST", path, {"metadata": {"name": "probe"}}, {"dryRun": "All"})
                return False
            return True

        await self.until(in_force, "the policy")
        try:
            yield
        finally:
            await self.client.request("DELETE", bindings.path(name=name))

    async def client_of(self, kubeconfig):
        return await self._clients.enter_async_context(Client(await login.find(kubeconfig)))

    async def client_named(self, user, *group):
        plane = self.sandbox.control_plane
        certificate, key = plane.authority.issue(user, *group)
        kubeconfig = key.with_name(user.replace(":", "-"))
        plane.write_kubeconfig(kubeconfig, {"client-certificate": str(certificate), "client-key": str(key)})
        return await self.client_of(kubeconfig)

    def worker(self, pod):
        return self.sandbox.kubelets[pod.node].workers[pod.uid]

    def process(self, node, name):
        """The operator's or an agent's."""
        workers = self.sandbox.kubelets[node].workers.values()
        (child,) = (w.children[name] for w in workers if name in w.children)
        return child
