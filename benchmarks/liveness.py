"""What the agents' heartbeats cost the real control plane, beside kubelets' own, and the operator at 8,192 nodes.

One real agent's token renews a Lease again and again, through the chart's RBAC and policies. The other nodes are
Leases alone. All figures are processor time. Run it as `python -m benchmarks.liveness`.
"""

import asyncio
import contextlib
import copy
import sys
import time
import types

import psutil

from a5_operator.agent import heartbeat
from a5_operator.api import keys
from a5_operator.controller.liveness import AgentMonitor
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import Query, micro_time
from a5_operator.kube.informer import Key
from a5_operator.placement import nodes
from a5_operator.sandbox import cluster
from tests.support.lab import Lab

NODES = 8192
RENEWALS = 500
CHECKS = 5
AGENT_SECONDS, KUBELET_SECONDS, CHECK_SECONDS = 20, 10, 10
MAX_LOAD = 1.0
"""Of the control plane's time for kubelets' Leases."""


def control_plane_seconds():
    children = psutil.Process().children()
    return sum(sum(child.cpu_times()[:2]) for child in children if child.name().startswith(("kube-", "etcd")))


async def cost(step, times):
    """Returns the seconds that one step takes of the control plane, and of this process."""
    await step()
    began = control_plane_seconds(), time.process_time()
    for _ in range(times):
        await step()
    return (control_plane_seconds() - began[0]) / times, (time.process_time() - began[1]) / times


async def renewal_costs(lab, node):
    name = node["metadata"]["name"]
    agent = await lab.client_of(lab.process(name, "agent").log.with_name("kubeconfig"))
    path = kinds.LEASE.path(cluster.NAMESPACE, keys.AGENT_LEASE_PREFIX + name)
    ours, _ = await cost(lambda: agent.patch(path, heartbeat.lease(node, cluster.NAMESPACE, AGENT_SECONDS)), RENEWALS)

    kubelet = await lab.client_named(f"system:node:{name}", "system:nodes")
    lease = heartbeat.lease(node, "kube-node-lease", AGENT_SECONDS)
    lease["metadata"] = {key: lease["metadata"][key] for key in ("namespace", "ownerReferences")} | {"name": name}
    lease = await kubelet.create(kinds.LEASE, lease)

    async def as_kubelet():
        lease["spec"]["renewTime"] = micro_time()
        lease.update(await kubelet.update(kinds.LEASE, lease))

    return ours, (await cost(as_kubelet, RENEWALS))[0]


async def add_leases(client, node, names):
    async def add(name):
        lease = heartbeat.lease(node, cluster.NAMESPACE, AGENT_SECONDS)  # A real owner keeps it from being collected.
        lease["metadata"]["name"] = keys.AGENT_LEASE_PREFIX + name
        created = await client.create(kinds.LEASE, lease)
        await client.patch(kinds.LEASE.path(cluster.NAMESPACE, created["metadata"]["name"]), lease)

    await parallel.run(map(add, names))


async def watch_cost(client, node, names):
    """Returns the seconds that one event of a watch takes of this process. The events are made beforehand."""
    query = Query(kinds.LEASE, cluster.NAMESPACE, metadata_only=True)
    version = await client.current_version(query)
    await add_leases(client, node, names)
    began, count = time.process_time(), 0
    async with contextlib.aclosing(client.watch(query, version)) as events:
        while count < 2 * len(names):
            await anext(events)
            count += 1
    return (time.process_time() - began) / count


async def main():
    async with cluster.start(print, ["operator.replicas=1"]) as sandbox, Lab(sandbox) as lab:
        (kubelet,) = await lab.nodes(Product.POD_950, 1)
        client, names = sandbox.client, [f"other-{number}" for number in range(NODES)]
        node, npu_node = (await client.get(kinds.NODE, kubelet.name), await client.get(kinds.NPU_NODE, kubelet.name))
        ours, kubelets = await renewal_costs(lab, node)
        event = await watch_cost(client, node, names[:200])
        await add_leases(client, node, names[200:])

        cache = types.SimpleNamespace()
        for field, parsed in (("nodes", nodes.parse_node(node)), ("npu_nodes", nodes.parse_npu_node(npu_node))):
            setattr(cache, field, {Key(None, name): copy.copy(parsed) for name in names})
        monitor = AgentMonitor(client, cache, cluster.NAMESPACE, lambda: None)

        async def check():
            versions = await monitor.lease_versions()
            assert len(versions) > NODES and not monitor.marks(versions, waited=0)

        listing, checking = await cost(check, CHECKS)
        lab.hardware.clear()  # Removing the Node would set the garbage collector to work on all those Leases.

    load = (NODES * ours / AGENT_SECONDS + listing / CHECK_SECONDS) / (NODES * kubelets / KUBELET_SECONDS)
    watching = NODES * event / AGENT_SECONDS
    print(f"One renewal takes the control plane {ours * 1000:.2f} ms, and one of kubelet's {kubelets * 1000:.2f} ms.")
    print(f"One check of {NODES:,} nodes takes the control plane {listing:.3f} s and the operator {checking:.3f} s.")
    print(f"With the checks, heartbeats are {load:.2f} times the load of kubelets' Leases (target: below {MAX_LOAD}).")
    print(
        f"The checks take {checking / CHECK_SECONDS:.1%} of a core. Reading a watch would take {watching:.1%} or more."
    )
    return load < MAX_LOAD


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
