"""The agent of `benchmarks.agent` on a DRA node, where each of eight pods of the largest job has a claim for one NPU.

Run it as `python -m benchmarks.agent_dra [IDLE_SECONDS]`. It is idle while it follows those claims' RankTable.
"""

import asyncio
import contextlib
import os
import sys
import time

from a5_operator.agent.dra.protocol import dra_pb2, dra_pb2_grpc
from a5_operator.agent.kubelet import sockets
from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.sandbox import cdi, launch, plugin_watcher
from benchmarks import agent
from benchmarks.agent import NODE, TABLE

VALUES = "--set=dra.enabled=true,dra.default=true,dra.runtimeHasCDI=true"
NPUS = 8


async def allocate_claim(client, npu):
    """Returns a claim as the scheduler leaves it, and the UID of its pod."""
    metadata = {"namespace": "default", "name": f"train-{npu}"}
    marks = {"labels": {keys.MANAGED: "true"}, "annotations": {keys.TABLE: TABLE}}
    spec = {"nodeName": NODE, "containers": [{"name": "train", "image": "none"}]}
    uid = (await client.create(kinds.POD, {"metadata": metadata | marks, "spec": spec}))["metadata"]["uid"]
    requests = [{"name": "npus", "exactly": {"deviceClassName": keys.DRA_DRIVER}}]
    claim = await client.create(
        kinds.RESOURCE_CLAIM, {"metadata": metadata, "spec": {"devices": {"requests": requests}}}
    )
    result = {"request": "npus", "driver": keys.DRA_DRIVER, "pool": NODE, "device": f"npu-{npu}"}
    reserved = [{"resource": "pods", "name": metadata["name"], "uid": uid}]
    status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": reserved}
    await client.update(kinds.RESOURCE_CLAIM, claim | {"status": status}, "status")
    return dra_pb2.Claim(**metadata, uid=claim["metadata"]["uid"]), uid


async def prepare(node, client, data):
    claims, uids = zip(*[await allocate_claim(client, npu) for npu in range(NPUS)], strict=True)
    table = await agent.store_table(client, data, uids[0])
    table["status"]["pods"][-NPUS:] = [{"uid": uid, "node": NODE, "npus": str(npu)} for npu, uid in enumerate(uids)]
    async with sockets.channel(node.more_options["plugins-registry"] / sockets.OURS) as channel:
        call = dra_pb2_grpc.DRAPluginStub(channel).NodePrepareResources
        answers = asyncio.gather(*(call(dra_pb2.ClaimsRequest(claims=[claim])) for claim in claims))
        await agent.until(lambda: len(list(node.fake.root.rglob("claim.json"))) == NPUS, "the holds")
        before, began = node.agent.seconds(), time.monotonic()
        table["status"] |= {"phase": "Ready", "generation": 1}
        await client.update(kinds.RANK_TABLE, table, "status")
        results = [result for answer in await answers for result in answer.claims.values()]
    print(f"Preparing {NPUS} claims: {time.monotonic() - began:.1f} s, {node.agent.seconds() - before:.2f} s of a core")
    for result in results:
        assert not result.error, result.error
        mounts = cdi.resolve(result.devices[0].cdi_device_ids, node.fake.root).mounts
        assert (mounts[keys.TABLE_DIRECTORY] / keys.TABLE_FILE_NAME).read_bytes() == data


async def main(idle_seconds):
    data = agent.largest_table()
    async with contextlib.AsyncExitStack() as cleanup:
        client, node, audit = await agent.set_up(cleanup, VALUES)
        plugins = plugin_watcher.PluginWatcher(NODE, node.directory, client)
        plugins.start()
        cleanup.push_async_callback(plugins.stop)
        registry, cdi_directory = launch.below(node.directory, plugin_watcher.REGISTRY), node.fake.root / "var/run/cdi"
        cdi_directory.mkdir(parents=True)
        node.more_options = {"plugins-registry": registry, "cdi": cdi_directory}
        node.is_offered = lambda: plugins.registrations
        await cleanup.enter_async_context(node.running())
        await agent.start_up(node)
        await prepare(node, client, data)
        await asyncio.sleep(2)  # Each claim's watch begins with a list.
        print(f"  at its peak: {node.agent.memory(node.agent.pss(), 'VmHWM')}")
        agent.report_requests(audit)
        await agent.idle(node, idle_seconds)
        agent.report_requests(audit)


if __name__ == "__main__":
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 60))
