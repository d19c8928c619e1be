"""RayClusters under their real CRD. The tests make the pods as KubeRay does."""

import asyncio
import json
import os
import re
import secrets
import shlex
import socket
import tempfile
from pathlib import Path

import pytest

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Query
from tests.support import kuberay
from tests.support.side_by_side import side_by_side

RAY = os.environ.get("A5_RAY")
DRIVER = Path(__file__).parents[1] / "support/ray_driver.py"
WHOLE = "ray.raycluster"


async def create(lab, pods):
    for pod in pods:
        await lab.client.create(kinds.POD, pod)


@side_by_side
async def test_the_first_replicas_start_together_and_outlast_each_other(lab):
    await lab.nodes(Product.POD_950, 2)
    settings = {keys.RAY_GANG: "cluster", keys.RANK_TABLE: "on", keys.REPAIR: "true"}
    body = await lab.apply(kuberay.cluster(kuberay.group(replicas=3, minimum=2, hosts=2, npus=2), annotations=settings))
    workers = body["spec"]["workerGroupSpecs"][0]
    await create(lab, [pod for index in range(3) for pod in kuberay.replica(body, workers, index)])
    reports = await lab.reports(6, None)
    places = [(p.labels[kuberay.INDEX], p.labels[kuberay.HOST], r["env"]["A5_POD_RANK"]) for p, r in reports]
    assert ["".join(place) for place in places] == ["000", "011", "102", "113", "200", "211"]
    assert {report["env"]["RAY_OVERRIDE_RESOURCES"] for _, report in reports} == {'{"NPU": 2}'}

    old = [pod for pod, _ in reports]
    for pod in old[:2]:
        await lab.client.delete(kinds.POD.path(lab.namespace, pod.name), pod.uid)
    await create(lab, kuberay.replica(body, workers, 0))
    await lab.table(f"{WHOLE}-npu-0")
    await lab.table(WHOLE, generation=1)
    assert {pod.uid for pod in old[2:]} < {pod.uid for pod in await lab.pods(None)}

    await lab.kubectl("create", "role", "pods", "--verb=create,patch", "--resource=pods")
    await lab.kubectl("create", "rolebinding", "pods", "--role=pods", "--user=ray-user")
    user = await lab.client_named("ray-user")
    with pytest.raises(ApiError, match="only the controller of RayCluster ray"):
        await user.create(kinds.POD, kuberay.replica(body, workers, 3)[0])
    for change in ({"labels": {kuberay.HOST: "5"}}, {"annotations": {keys.RAY_MEMBER: "replica/2"}}):
        with pytest.raises(ApiError, match="cannot be changed"):
            await user.patch(kinds.POD.path(lab.namespace, old[2].name), {"metadata": change})


@pytest.mark.skipif(not RAY, reason="set A5_RAY to the path of ray, and run in a network namespace with only lo")
@pytest.mark.timeout(600)
async def test_real_ray_places_a_task_on_each_npu(lab, tmp_path):
    # Even without usage statistics, Ray's head asks the clouds' metadata servers where it runs.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under unshare -rn, with lo up"
    await lab.nodes(Product.POD_950, 2)
    body = await lab.apply(kuberay.cluster(kuberay.group(hosts=2, npus=2)))
    own_ip = {"name": "OWN_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_memory_monitor_refresh_ms": "0", "TABLE": keys.TABLE_PATH}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}

    def running(pod, number, flags, then="true"):
        """The pods share ports and files here, so each gets its own ports, and they name their sockets in turn."""
        first = 20000 + 1000 * number
        ports = {"min-worker-port": first, "max-worker-port": first + 900, "dashboard-agent-listen-port": first + 901}
        flags += "".join(f" --{flag}={port}" for flag, port in ports.items())
        start = shlex.join(["flock", "-o", str(tmp_path / "lock"), RAY, "start", "--object-store-memory=80000000"])
        script = f"{start} --node-ip-address=$OWN_IP --num-cpus=1 {flags} && {then} && exec sleep infinity; echo Failed"
        (container,) = pod["spec"]["containers"]
        container["command"] = ["sh", "-c", script]
        container["env"] = [own_ip, *({"name": name, "value": value} for name, value in env.items())]
        return pod

    async def logged(name, pattern):
        async def probe():
            await asyncio.sleep(0.5)  # Reading logs without a pause would slow Ray down.
            logs = {}
            for pod in await lab.client.items(Query(kinds.POD, lab.namespace, fields="status.phase!=Pending")):
                each = pod["metadata"]["name"]
                logs[each] = await lab.client.text(kinds.POD.path(lab.namespace, each, "log"))
                assert not logs[each].endswith("Failed\n"), logs[each]
            return re.search(pattern, logs.get(name, ""))

        return await lab.until(probe, pattern, seconds=120)

    with tempfile.TemporaryDirectory() as directory:  # The path of a socket must be short.
        driver = f"{shlex.join([str(Path(RAY).with_name('python')), str(DRIVER)])} $OWN_IP:6379 $OWN_IP 4"
        flags = f"--head --port=6379 --include-dashboard=false --temp-dir={directory}"
        head = running(kuberay.head(body), 0, flags, then=f"echo head $OWN_IP && {driver}")
        await create(lab, [head])
        address = (await logged(head["metadata"]["name"], r"head (127\S+)"))[1]
        hosts = kuberay.replica(body, body["spec"]["workerGroupSpecs"][0], 0)
        await create(lab, [running(pod, 1 + i, f"--address={address}:6379") for i, pod in enumerate(hosts)])
        found = json.loads((await logged(head["metadata"]["name"], "RESULT (.*)"))[1])
        expected = [[lab.worker(pod).ip, str(pod.index), npu, None, 4] for pod in await lab.pods(None) for npu in "01"]
        assert found == {"npus": 4, "tasks": sorted(expected)}
        await lab.kubectl("delete", "pods", "--all")
