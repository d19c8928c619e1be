"""`a5ctl demo`: one job from submission to its pods' output."""

import asyncio
import shlex
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import RankTable, RankTableStatus
from a5_operator.errors import UserError
from a5_operator.fabric.faults import PORT_DOWN, code_text
from a5_operator.fabric.levels import Network
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import cluster, kinds
from a5_operator.kube.client import Query
from a5_operator.placement import drawing
from a5_operator.placement.request import Assignment, Plan, Request
from a5_operator.sandbox import waiting
from a5_operator.sandbox.cluster import Sandbox
from a5_operator.supervisor import protocol
from a5_operator.workloads import pods
from a5_operator.workloads.adapters import job
from a5_operator.workloads.needs import Needs

NAMESPACE = "default"
NAME = "demo"
PODS = 4
NPUS_PER_POD = 8
DRA_VALUES = ("dra.enabled=true", "dra.default=true", f"dra.templateNamespaces={{{NAMESPACE}}}")
"""The chart values that the demo on claims needs."""
_CLAIM_TEMPLATE = f"npu-{NPUS_PER_POD}"
_FAULTY_NPU = 5

# The program reads the table at once, without waiting, to show that it is there when the container starts.
_PROGRAM = """\
import os; data = open(os.environ["RANK_TABLE_FILE"], "rb").read()
import hashlib, json, stat
assert stat.S_ISREG(os.lstat(os.environ["RANK_TABLE_FILE"]).st_mode), "the table is not a regular file"
ranks = json.loads(data)["rank_list"]
own = [rank["rank_id"] for rank in ranks if rank["server_id"] == os.environ["NODE"]]
assert own[0] == int(os.environ["A5_FIRST_RANK"]), "the table and the environment disagree"
print(f"ranks {own[0]}-{own[-1]} of {len(ranks)}, sha256:{hashlib.sha256(data).hexdigest()}", flush=True)
if os.environ.get("A5_ATTEMPT") == "0":  # It waits for the fault.
    import signal; signal.pause()
"""


def _job(in_place: bool, dra: bool) -> Json:
    env = [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]
    container: Json = {"name": "train", "image": "python", "command": ["python", "-c", _PROGRAM]}
    resources = {"claims": [{"name": "npus"}]} if dra else {"limits": {keys.RESOURCE: NPUS_PER_POD}}
    container |= {"env": env, "resources": resources}
    claims = {"resourceClaims": [{"name": "npus", "resourceClaimTemplateName": _CLAIM_TEMPLATE}]} if dra else {}
    template = {
        "metadata": {"labels": {keys.MANAGED: "true"}, "annotations": {keys.RESTART: "in-place"} if in_place else {}},
        "spec": {"restartPolicy": "Never", "containers": [container], **claims},
    }
    spec = {"completionMode": "Indexed", "completions": PODS, "parallelism": PODS, "backoffLimit": 0}
    metadata = {"namespace": NAMESPACE, "name": NAME}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec | {"template": template}}


@dataclass(frozen=True)
class PodResult:
    name: str
    node: str
    super_pod: int
    rack: int
    output: str


@dataclass(frozen=True)
class Result:
    table: RankTable
    pods: list[PodResult]
    succeeded: bool
    drawing: list[str]


def hardware(fault: bool = False) -> list[SimulatedNode]:
    """Returns the demo's nodes. With a fault the racks are larger, so that a repair finds a free node close by."""
    return [SimulatedNode(product=Product.POD_950, index=index, rack_nodes=2 + fault) for index in range(6)]


async def run(sandbox: Sandbox, say: Callable[[str], None], fault: bool = False, dra: bool = False) -> Result:
    client = sandbox.client
    nodes = hardware(fault)
    say(f"Starting the operator, and agents on 6 simulated Atlas 950 nodes in {'two' if fault else 'three'} racks")
    await sandbox.add_nodes(nodes)
    say(f"Cordoning {nodes[0].name}, so that the first rack is a poor choice")
    await client.patch(kinds.NODE.path(name=nodes[0].name), {"spec": {"unschedulable": True}})
    through = f", each with a ResourceClaim from the template {_CLAIM_TEMPLATE}" if dra else ""
    say(f"Running Job {NAME}: {PODS} pods of {NPUS_PER_POD} NPUs{through}")
    await client.create(kinds.JOB, _job(fault, dra))
    if fault:
        await _fail_an_npu(sandbox, nodes, say)

    async def outcome() -> str | None:
        sandbox.control_plane.check()
        return job.JOB.info(await client.request("GET", kinds.JOB.path(NAMESPACE, NAME)), None).outcome

    try:
        succeeded = await waiting.until(outcome, f"Job {NAME} to end") == "succeeded"
    except UserError as error:
        raise UserError(f"{error}\n{await sandbox.control_plane.run('kubectl', 'describe', 'job', NAME)}") from None
    table = documents.validate(RankTable, await client.get(kinds.RANK_TABLE, NAME, NAMESPACE))
    found = sorted(await client.items(Query(kinds.POD, NAMESPACE)), key=lambda pod: pods.parse(pod).index or 0)
    results = await asyncio.gather(*(_result(sandbox, pod) for pod in found))
    plan = Plan(tuple(Assignment(pod.node, pod.super_pod, pod.rack) for pod in results))
    request = Request(len(results), Needs(NPUS_PER_POD))
    lines = [f"Placement: {plan}", *drawing.draw(plan, (await cluster.read(client)).node_infos, request)]
    return Result(table, results, succeeded, lines)


def exports(sandbox: Sandbox) -> str:
    """Returns the shell commands that give another terminal kubectl, helm and a5ctl for this sandbox."""
    kubeconfig = shlex.quote(str(sandbox.control_plane.kubeconfig))
    path = shlex.quote(f"{sandbox.control_plane.programs}:{sysconfig.get_path('scripts')}")
    return f'export KUBECONFIG={kubeconfig}\nexport PATH={path}:"$PATH"'


async def _fail_an_npu(sandbox: Sandbox, nodes: list[SimulatedNode], say: Callable[[str], None]) -> None:
    async def running(attempt: int) -> RankTableStatus | None:
        body = await sandbox.client.get(kinds.RANK_TABLE, NAME, NAMESPACE)
        status = documents.validate(RankTable, body).status if body else RankTableStatus()
        logs = {worker.uid: child.tail() for worker in sandbox.workers() for child in worker.children.values()}
        started = [
            "ranks" in logs.get(entry.uid, "").partition(protocol.start_line(attempt))[2] for entry in status.pods
        ]
        return status if started and all(started) else None

    before = await waiting.until(lambda: running(0), "the pods to start")
    say(f"It runs on {', '.join(entry.node for entry in before.pods)}")
    failing_node = next(node for node in nodes if node.name == before.pods[-1].node)
    say(f"Taking down a UB port of npu-{_FAULTY_NPU} of {failing_node.name} (fault {code_text(PORT_DOWN[Network.UB])})")
    began = time.monotonic()
    sandbox.kubelets[failing_node.name].simulate(
        failing_node.model_copy(update={"ports_down": {_FAULTY_NPU: [Network.UB]}})
    )
    after = await waiting.until(lambda: running(1), "the repair")
    say(f"{time.monotonic() - began:.1f} s later it runs on {', '.join(entry.node for entry in after.pods)}")
    kept = len({entry.uid for entry in before.pods} & {entry.uid for entry in after.pods})
    say(f"{kept} pods restarted their command in place, with the new table, and {PODS - kept} was made again")


async def _result(sandbox: Sandbox, pod: Json) -> PodResult:
    name, node = pod["metadata"]["name"], pod["spec"]["nodeName"]
    status = (await sandbox.client.request("GET", kinds.NPU_NODE.path(name=node)))["status"]
    output = await sandbox.client.text(kinds.POD.path(NAMESPACE, name, "log"))
    printed = [line for line in output.splitlines() if line and not line.startswith("a5-run: ")]
    return PodResult(name, node, status["superPodId"], status["rackId"], "".join(printed[-1:]))
