"""The operator in a whole super pod: 1,024 nodes on the real control plane, with the chart's defaults.

Nodes are objects alone, so no container starts. Each job is timed beside the same job without our label. The last
release is measured first, in a sandbox of its own, and so is the part `claims`, whose nodes use DRA. Run it as
`python -m benchmarks.cluster`.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import signal
import statistics
import time
from pathlib import Path

import psutil

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import Query
from a5_operator.kube.informer import Informer
from a5_operator.kube.kinds import Kind
from a5_operator.sandbox import cluster, waiting
from tests.support import allocator, release

NODES = 1024
SMALL_JOBS = 200
UNRELATED_PODS = 20_000
IDLE_SECONDS = 10
PARTS = ("large", "small", "waiting", "unrelated", "claims")
TEMPLATE = "npus"
ON_NPU_NODES = {cluster.ROLE: "idle"}


def job(name, pods, labelled, on_claims=False):
    resources = {"requests": {"cpu": "32", "memory": "256Gi"}, "limits": {keys.RESOURCE: 8}}
    container = {"name": "train", "image": "none", "command": ["train"], "resources": resources}
    spec = {"restartPolicy": "Never", "nodeSelector": ON_NPU_NODES, "containers": [container]}
    if on_claims:
        container["resources"] = {"requests": resources["requests"], "claims": [{"name": "npus"}]}
        spec["resourceClaims"] = [{"name": "npus", "resourceClaimTemplateName": TEMPLATE}]
    template = {"metadata": {"labels": {keys.MANAGED: "true"} if labelled else {}}, "spec": spec}
    sizes = {"completionMode": "Indexed", "completions": pods, "parallelism": pods}
    return {"metadata": {"namespace": "default", "name": name}, "spec": sizes | {"template": template}}


def is_bound(pod):
    return "nodeName" in pod["spec"]


def is_ready(table):
    return table.get("status", {}).get("phase") == "Ready"


async def run(sandbox, jobs, pods, labelled, on_claims=False):
    """Seconds until all pods are bound or, with the label, all tables are Ready."""
    client, seen, done = sandbox.client, set(), asyncio.Event()
    query, holds, count = Query(kinds.POD, "default", fields="spec.nodeName!="), is_bound, jobs * pods
    if labelled:
        query, holds, count = Query(kinds.RANK_TABLE, "default"), is_ready, jobs

    def note(_, uid):
        seen.update([uid] if uid else [])
        if len(seen) == count:
            done.set()

    informer = Informer(query, lambda body: holds(body) and body["metadata"]["uid"], note)
    follower = asyncio.create_task(informer.run(client))
    await informer.has_synced.wait()
    began = time.monotonic()
    await parallel.run(client.create(kinds.JOB, job(f"j{number}", pods, labelled, on_claims)) for number in range(jobs))
    await asyncio.wait_for(done.wait(), 900)
    follower.cancel()
    return time.monotonic() - began


async def clear(sandbox):
    client = sandbox.client
    await client.request("DELETE", kinds.JOB.path("default"), {"propagationPolicy": "Background"})

    async def gone():
        made = (kinds.POD, kinds.RANK_TABLE, kinds.RESOURCE_CLAIM)
        left = [await anext(client.pages(Query(kind, "default"))) for kind in made]
        # No kubelet confirms the end of a pod.
        paths = {kinds.POD.path("default", pod["metadata"]["name"]): pod["metadata"]["uid"] for pod in left[0]["items"]}
        await parallel.run(client.delete(path, uid, gracePeriodSeconds=0) for path, uid in paths.items())
        return not any(page["items"] for page in left)

    await waiting.until(gone, "the jobs to go", 300)
    await quiet()


async def quiet():
    """Until the last round has stopped costing anything."""
    for _ in range(60):
        before = processor_seconds()
        await asyncio.sleep(1)
        if processor_seconds() - before < 0.3:
            return


def processor_seconds():
    return sum(processor_seconds_by_program().values())


def processor_seconds_by_program():
    used = collections.Counter()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            used["operator" if child.name().startswith("python") else child.name()] += sum(child.cpu_times()[:2])
    return used


class Requests:
    """The operator's, from the API server's audit log."""

    def __init__(self, sandbox):
        self._log = sandbox.control_plane.audit_log
        self._start = self._log.stat().st_size

    def count(self):
        events = map(json.loads, self._log.read_bytes()[self._start :].splitlines())
        # A watch is logged when it ends, which says nothing of this moment.
        events = (event for event in events if event["verb"] != "watch")
        found = collections.Counter((e["verb"], e.get("objectRef", {}).get("resource", "discovery")) for e in events)
        return {f"{verb} {resource}": count for (verb, resource), count in found.most_common()}


def operators():
    """Each runs below its container's init process, which has the same arguments."""
    leaves = (child for child in psutil.Process().children(recursive=True) if not child.children())
    return [child for child in leaves if "--webhook-port" in " ".join(child.cmdline())]


def peak_mib(process):
    with Path(f"/proc/{process.pid}/status").open() as status:
        return next(int(line.split()[1]) // 1024 for line in status if line.startswith("VmHWM"))


async def compare(sandbox, title, jobs, pods, rounds, target, on_claims=False):
    times, used = {False: [], True: []}, {}
    for _ in range(rounds):
        for labelled in times:
            requests, before = Requests(sandbox), processor_seconds_by_program()
            times[labelled].append(await run(sandbox, jobs, pods, labelled, on_claims))
            used[labelled] = {name: round(n, 1) for name, n in (processor_seconds_by_program() - before).items()}
            await quiet()  # Events are written in the background.
            counted = requests.count()
            await clear(sandbox)
    plain, ours = map(statistics.median, times.values())
    ratios = ", ".join(f"{b / a:.2f}" for a, b in zip(*times.values(), strict=True))
    print(f"{title}: {ours:.1f} s to Ready, {plain:.1f} s unlabelled")
    print(f"  {ours / plain:.2f} times (target {target}; each round: {ratios})")
    print(f"  requests: {counted}")
    print(f"  processor seconds: {used[True]}; unlabelled: {used[False]}", flush=True)


async def add_unrelated_pods(sandbox, names):
    await sandbox.client.create(Kind("v1", "namespaces"), {"metadata": {"name": "other"}})
    await waiting.until(lambda: sandbox.client.get(Kind("v1", "serviceaccounts"), "default", "other"), "an account")
    container = {"name": "serve", "image": "none", "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}}}
    pods = (
        {
            "metadata": {"namespace": "other", "name": f"serve-{number}", "labels": {"app": "serve"}},
            "spec": {"nodeName": names[number % len(names)], "containers": [container]},
        }
        for number in range(UNRELATED_PODS)
    )
    await parallel.run(sandbox.client.create(kinds.POD, pod) for pod in pods)
    await quiet()


async def cold_start(sandbox):
    """Seconds from the death of both replicas until one has answered the webhook and planned a job."""
    for worker in sandbox.operators():
        worker.children["operator"].send(signal.SIGKILL)
    began, old = time.monotonic(), [worker.children["operator"] for worker in sandbox.operators()]
    pod = job("probe", 1, True)["spec"]["template"]
    pod["metadata"] |= {"namespace": "default", "name": "probe"}
    await asyncio.gather(*(child.wait() for child in old))
    await waiting.until(lambda: sandbox.client.create(kinds.POD, pod), "the webhook")

    async def planned():
        return is_ready(await sandbox.client.get(kinds.RANK_TABLE, "probe.pod", "default") or {})

    await waiting.until(planned, "a table")
    return time.monotonic() - began


async def waiting_jobs(sandbox, busy_node):
    """The cluster is full."""
    client = sandbox.client
    await parallel.run(client.create(kinds.JOB, job(f"w{number}", 2, True)) for number in range(SMALL_JOBS))

    async def all_wait():
        tables = await client.items(Query(kinds.RANK_TABLE, "default"))
        return (
            sum("WaitingForCapacity" in str(table.get("status", {}).get("conditions")) for table in tables)
            == SMALL_JOBS
        )

    await waiting.until(all_wait, "the jobs to wait", 120)
    await asyncio.sleep(IDLE_SECONDS)
    requests = Requests(sandbox)
    await asyncio.sleep(IDLE_SECONDS)
    print(f"{SMALL_JOBS} waiting jobs for {IDLE_SECONDS} s (target: the Lease's alone): {requests.count()}")
    requests = Requests(sandbox)
    await client.patch(kinds.NODE.path(name=busy_node), {"spec": {"unschedulable": True}})
    await asyncio.sleep(IDLE_SECONDS)
    print(f"Cordoning a busy node then (target: 20 updates of ranktables): {requests.count()}", flush=True)
    await client.patch(kinds.NODE.path(name=busy_node), {"spec": {"unschedulable": False}})


async def add_nodes(sandbox, pods, labels=None):
    nodes = [SimulatedNode(product=Product.POD_950, index=index) for index in range(pods + 1)]
    await sandbox.add_idle_nodes(nodes, labels)
    await quiet()
    return nodes


async def measure_claims(sandbox, pods, rounds):
    await add_nodes(sandbox, pods, {keys.INTERFACE: "dra"})
    template = allocator.template(TEMPLATE, (8, 0))
    template["metadata"]["namespace"] = "default"
    await sandbox.client.create(kinds.RESOURCE_CLAIM_TEMPLATE, template)
    await compare(sandbox, f"One Job of {pods:,} pods on claims", 1, pods, rounds, 1.5, on_claims=True)


async def measure(sandbox, parts, pods, rounds):
    nodes = await add_nodes(sandbox, pods)
    if "large" in parts:
        await compare(sandbox, f"One Job of {pods:,} pods", 1, pods, rounds, 1.3)
    if "small" in parts:
        await compare(sandbox, f"{SMALL_JOBS} Jobs of 2 pods", SMALL_JOBS, 2, rounds, 2.5)
    if "waiting" in parts:
        await run(sandbox, 1, pods, True)
        await waiting_jobs(sandbox, nodes[0].name)
        await clear(sandbox)
    if "unrelated" in parts:
        await add_unrelated_pods(sandbox, [node.name for node in nodes])
        await compare(sandbox, f"The large Job beside {UNRELATED_PODS:,} unrelated pods", 1, pods, 1, 1.5)
        await run(sandbox, 1, pods, True)
        await quiet()
        print(f"Peak memory of the replicas: {sorted(map(peak_mib, operators()))} MiB (target 400)")
        print(f"Cold start, to a new pod's table: {await cold_start(sandbox):.1f} s (target 10)")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--pods", type=int, default=NODES, help="of the large Job, which has a node for each")
    parser.add_argument("--without-release", action="store_true")
    options = parser.parse_args()
    sandboxes = {} if options.without_release or not release.is_available() else {release.COMMIT: release.sandbox}
    parts = set(options.parts) - {"claims"}
    if "small" in parts and options.pods < 2 * SMALL_JOBS:
        parser.error(f"the part small needs --pods {2 * SMALL_JOBS} or more")
    for name, start in (sandboxes | {"this code": cluster.start}).items() if parts else ():
        print(f"== {name}", flush=True)
        async with start() as sandbox:
            await measure(sandbox, parts, options.pods, options.rounds)
    if "claims" in options.parts:
        print("== this code, with DRA", flush=True)
        async with cluster.start(values=["dra.enabled=true"]) as sandbox:
            await measure_claims(sandbox, options.pods, options.rounds)


if __name__ == "__main__":
    asyncio.run(main())
