import os
import re
import shlex
import shutil
import subprocess

import pytest

from a5_operator.drivers import simulated
from a5_operator.kube import kinds
from a5_operator.kube.client import Query, ignoring
from a5_operator.kube.kinds import Kind
from a5_operator.sandbox import cluster, demo, launch, waiting
from a5_operator.sandbox.launch import Launch
from tests.manual import controllers
from tests.support import cli, fake_cann

_FRAMEWORKS = ("torchrun", "msrun", "vllm", "ray")
_WORKLOADS = [*controllers.WORKLOADS, kinds.JOB]
_WORKLOADS += [Kind("apps/v1", plural) for plural in ("deployments", "replicasets", "statefulsets")]


def _script(path, *command):
    path.write_text(f"#!/bin/sh\nexec {' '.join(command)}\n")
    path.chmod(0o755)


@pytest.fixture(scope="package")
async def programs(tmp_path_factory):
    """A directory with `a5ctl`, and with programs that only sleep in place of those in the examples' images."""
    directory = tmp_path_factory.mktemp("bin")
    async with cli.forking() as a5ctl:
        _script(directory / "a5ctl", shlex.join(a5ctl), '"$@"')
        for name in _FRAMEWORKS:
            _script(directory / name, "sleep", "infinity")
        yield directory


@pytest.fixture(scope="package")
async def sandbox(programs, tmp_path_factory):
    """The sandbox as `a5ctl demo --keep` leaves it. The pages drain nodes and upgrade the chart, so it is their own."""
    directory = tmp_path_factory.mktemp("cann")
    cann = fake_cann.environment(fake_cann.build(directory), directory / "shared")

    def on_start(start):
        if start.container == "measure":  # The stand-ins' bandwidths are the same for a run of any length.
            command = [re.sub("^--measure=.*", "--measure=0", word) for word in start.launch.command]
            return Launch(command, start.launch.env | cann)
        return Launch(start.launch.command, start.launch.env | {"PATH": f"{programs}:{start.launch.env['PATH']}"})

    async with cluster.start(print, on_start=on_start) as started:
        await controllers.install(started.client)
        assert (await demo.run(started, print)).succeeded
        yield started


@pytest.fixture(scope="package")
def env(sandbox, programs, tmp_path_factory):
    """The variables of a new terminal, after the reader has pasted the lines that the demo prints."""
    fresh = {"PATH": os.defpath, "HOME": str(tmp_path_factory.mktemp("home")), "LANG": "C.UTF-8"}
    script = f'{demo.exports(sandbox)}\necho "$KUBECONFIG"; echo "$PATH"'
    kubeconfig, path = subprocess.check_output(["bash", "-c", script], env=fresh, text=True).splitlines()
    return fresh | {"KUBECONFIG": kubeconfig, "PATH": f"{programs}:{path}"}


@pytest.fixture(scope="package")
async def tidy(sandbox):
    """Returns a function that takes back what a page has done to jobs and nodes. Chart values stay as it set them."""
    client = sandbox.client

    async def state(name):
        node, npu_node = await client.get(kinds.NODE, name), await client.get(kinds.NPU_NODE, name)
        hardware = launch.below(sandbox.kubelets[name].host, simulated.PATH).read_text()
        status = npu_node["status"]
        return node["metadata"]["labels"], npu_node.get("spec"), status.get("faults"), status.get("sharing"), hardware

    async def no_jobs():
        for kind in _WORKLOADS:
            await client.request("DELETE", kind.path(controllers.NAMESPACE), {"propagationPolicy": "Background"})
        await client.request("DELETE", kinds.POD.path(controllers.NAMESPACE), {"gracePeriodSeconds": 0})
        # The garbage collector takes up to 30 s to learn of the custom kinds that own some RankTables.
        await client.request("DELETE", kinds.RANK_TABLE.path(controllers.NAMESPACE))
        left = [await client.items(Query(kind, controllers.NAMESPACE)) for kind in (kinds.POD, kinds.RANK_TABLE)]
        left += [npu_node["status"].get("allocations") for npu_node in await client.items(Query(kinds.NPU_NODE))]
        return not any(left)

    async def replace(node):
        """A new node is quicker than waiting until the agent trusts an NPU again."""
        host = sandbox.kubelets[node.name].host
        await sandbox.remove_node(node.name)
        with ignoring(404):
            await client.request("DELETE", kinds.NPU_NODE.path(name=node.name))
        shutil.rmtree(host)
        await sandbox.add_nodes([node])

    async def run():
        await waiting.until(no_jobs, "the last page's jobs to go")
        await client.request("DELETE", Kind("v1", "events").path(controllers.NAMESPACE))
        for node in demo.hardware():
            await client.patch(kinds.NODE.path(name=node.name), {"spec": {"unschedulable": None, "taints": None}})
            if await state(node.name) != at_first[node.name]:
                await replace(node)
        await sandbox.control_plane.run("kubectl", "-n", cluster.NAMESPACE, "rollout", "status", "deployment,daemonset")
        await sandbox.until_ready([sandbox.kubelets[name] for name in at_first])

    at_first = {node.name: await state(node.name) for node in demo.hardware()}
    return run
