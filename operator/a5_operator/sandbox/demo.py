"""`a5ctl demo`: one job from submission to its pods' output."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import RankTable
from a5_operator.errors import UserError
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import cluster, kinds
from a5_operator.kube.client import Query
from a5_operator.placement import drawing
from a5_operator.placement.request import Plan, Spot
from a5_operator.sandbox import waiting
from a5_operator.sandbox.cluster import Sandbox
from a5_operator.workloads import pods
from a5_operator.workloads.adapters import job

NAMESPACE = "default"
NAME = "demo"
PODS = 4
NPUS_PER_POD = 8
NODES = [SimulatedNode(product=Product.POD_950, index=index, rack_nodes=2) for index in range(6)]

# The first thing that it does is to read the table, with no waiting.
_PROGRAM = """\
import os; data = open(os.environ["RANK_TABLE_FILE"], "rb").read()
import hashlib, json, stat
assert stat.S_ISREG(os.lstat(os.environ["RANK_TABLE_FILE"]).st_mode), "the table is not a regular file"
ranks = json.loads(data)["rank_list"]
own = [rank["rank_id"] for rank in ranks if rank["server_id"] == os.environ["NODE"]]
assert own[0] == int(os.environ["A5_FIRST_RANK"]), "the table and the environment disagree"
print(f"ranks {own[0]}-{own[-1]} of {len(ranks)}, sha256:{hashlib.sha256(data).hexdigest()}")
"""

_CONTAINER = {
    "name": "train",
    "image": "python",
    "command": ["python", "-c", _PROGRAM],
    "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
    "resources": {"limits": {keys.RESOURCE: NPUS_PER_POD}},
}
_JOB = {
    "apiVersion": "batch/v1",
    "kind": "Job",
    "metadata": {"namespace": NAMESPACE, "name": NAME},
    "spec": {
        "completionMode": "Indexed",
        "completions": PODS,
        "parallelism": PODS,
        "backoffLimit": 0,
        "template": {
            "metadata": {"labels": {keys.MANAGED: "true"}},
            "spec": {"restartPolicy": "Never", "containers": [_CONTAINER]},
        },
    },
}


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


async def run(sandbox: Sandbox, say: Callable[[str], None]) -> Result:
    client = sandbox.client
    say(f"Starting the operator, and agents on {len(NODES)} simulated Atlas 950 nodes in three racks")
    await sandbox.add_nodes(NODES)
    say(f"Cordoning {NODES[0].name}, so that the first rack is a poor choice")
    await client.patch(kinds.NODE.path(name=NODES[0].name), {"spec": {"unschedulable": True}})
    say(f"Running Job {NAME}: {PODS} pods of {NPUS_PER_POD} NPUs")
    await client.create(kinds.JOB, _JOB)

    async def outcome() -> str | None:
        sandbox.control_plane.check()
        return job.JOB.shape(await client.request("GET", kinds.JOB.path(NAMESPACE, NAME)), None).outcome

    try:
        succeeded = await waiting.until(outcome, f"Job {NAME} to end") == "succeeded"
    except UserError as error:
        raise UserError(f"{error}\n{await sandbox.control_plane.run('kubectl', 'describe', 'job', NAME)}") from None
    table = documents.validate(RankTable, await client.get(kinds.RANK_TABLE, NAME, NAMESPACE))
    found = sorted(await client.items(Query(kinds.POD, NAMESPACE)), key=lambda pod: pods.parse(pod).index or 0)
    results = await asyncio.gather(*(_result(sandbox, pod) for pod in found))
    plan = Plan(tuple(Spot(pod.node, pod.super_pod, pod.rack) for pod in results))
    picture = [f"Placement: {plan}", *drawing.draw(plan, (await cluster.read(client)).hosts, NPUS_PER_POD)]
    return Result(table, results, succeeded, picture)


async def _result(sandbox: Sandbox, pod: Json) -> PodResult:
    name, node = pod["metadata"]["name"], pod["spec"]["nodeName"]
    status = (await sandbox.client.request("GET", kinds.NPU_NODE.path(name=node)))["status"]
    output = await sandbox.client.text(kinds.POD.path(NAMESPACE, name, "log"))
    return PodResult(name, node, status["superPodId"], status["rackId"], output.strip())
