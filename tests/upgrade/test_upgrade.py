"""From the last release to this code and back, with the chart's defaults, under running and waiting jobs.

On the way, cert-manager takes the webhook's certificate over and gives it back.
"""

import asyncio
import base64
import contextlib
import hashlib
import json
import shutil
from pathlib import Path

import aiohttp
import pytest
from cryptography import x509
from prometheus_client.parser import text_string_to_metric_families

from a5_operator import __version__
from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds, ping
from a5_operator.kube.client import ApiError, Query
from a5_operator.kube.kinds import Kind
from a5_operator.sandbox.cluster import CHART, NAMESPACE
from tests.support import cert_manager, release
from tests.support.lab import Lab, reader

pytestmark = pytest.mark.skipif(not release.is_available(), reason="this checkout lacks the last release's commit")


@pytest.fixture
async def lab():
    async with release.sandbox(print) as sandbox, Lab(sandbox) as opened, cert_manager.running(sandbox.client):
        yield opened


async def submit(lab, name, directory):
    """The job runs until a file of its name exists."""
    container = reader()
    container["command"][-1] += f"import time\nwhile not os.path.exists('{directory / name}'): time.sleep(0.1)\n"
    await lab.submit(name, containers=[container], backoffLimit=0)


async def until_running(lab, operator, agent):
    """Waits until both replicas and all agents are ready with these image tags, and one of those replicas leads."""

    async def probe():
        workers = [each for each in lab.sandbox.workers() if each.children.keys() & {"operator", "agent"}]
        found = [(*each.children, each.pod["spec"]["containers"][0]["image"].rpartition(":")[2]) for each in workers]
        lease = await lab.client.get(kinds.LEASE, keys.OPERATOR, NAMESPACE)
        leads = any(lease["spec"]["holderIdentity"].startswith(each.pod["metadata"]["name"]) for each in workers)
        wanted = [("agent", agent)] * len(lab.hardware) + [("operator", operator)] * 2
        return sorted(found) == wanted and all(each.ready for each in workers) and leads

    await lab.until(probe, f"operator {operator} and agents {agent}", 120)


async def snapshot(lab, job):
    """All that a restart of a pod or a container, or a new table, would change."""
    status, started = await lab.table(job), await lab.reports(2, job)
    starts = [lab.worker(pod).children["train"].log.read_text().count("\n") for pod, _ in started]
    files = [Path(report["env"][keys.TABLE_VARIABLE]).read_bytes() for _, report in started]
    assert starts == [1, 1]
    assert {"sha256:" + hashlib.sha256(data).hexdigest() for data in files} == {status.digest}
    (service,) = await lab.client.items(Query(kinds.SERVICE, lab.namespace))
    # The released CRD has no field for the time of a plan.
    plan = status.plan.model_copy(update={"planned_at": None})
    return [pod.uid for pod, _ in started], status.generation, status.digest, plan, service["spec"]["clusterIP"]


async def finish(lab, job, directory):
    (directory / job).touch()
    await lab.table(job, "Finished", words="has succeeded")


async def until_flag(lab, flag):
    """Waits until the only replicas are two ready ones that have this flag."""

    async def probe():
        found = [each.ready and flag in json.dumps(each.pod["spec"]) for each in lab.sandbox.operators()]
        return found == [True, True]

    await lab.until(probe, f"two replicas with {flag}", 120)


@contextlib.asynccontextmanager
async def always_trusted(lab):
    """Calls the webhook all the while, and fails if the API server ever refuses a replica's certificate."""
    failures = []

    async def call():
        while True:
            try:
                await ping.ping(lab.client, NAMESPACE)
            except ApiError as error:
                failures.append(str(error))
            await asyncio.sleep(0.1)

    async with asyncio.TaskGroup() as tasks:
        calls = tasks.create_task(call())
        yield
        calls.cancel()
    assert [failure for failure in failures if "tls:" in failure] == []
    await ping.ping(lab.client, NAMESPACE)


async def renew(lab):
    """cert-manager issues a deleted Secret again. Both replicas must then report the new certificate's end."""
    name = f"{keys.WEBHOOK}-tls"
    await lab.client.request("DELETE", kinds.SECRET.path(NAMESPACE, name))
    secret = await lab.until(lambda: lab.client.get(kinds.SECRET, name, NAMESPACE), "a new certificate")
    end = x509.load_pem_x509_certificate(base64.b64decode(secret["data"]["tls.crt"])).not_valid_after_utc

    async def expiry(worker):
        async with aiohttp.request("GET", f"http://{worker.ip}:8080/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return next(family.samples[0].value for family in families if "certificate_expiry" in family.name)

    async def reported():
        return [await expiry(worker) for worker in lab.sandbox.operators()] == [end.timestamp()] * 2

    await lab.until(reported, "both replicas to serve it")


async def test_upgrade_and_rollback_restart_no_pod_and_every_job_finishes(lab, tmp_path):
    await lab.nodes(Product.POD_950, 2)
    await submit(lab, "a", tmp_path)
    running = await snapshot(lab, "a")
    waiting = {}
    for job in "bc":
        await submit(lab, job, tmp_path)
        await lab.table(job, "WaitingForCapacity")
        waiting[job] = [pod.uid for pod in await lab.pods(job)]

    # The released agents stay for a while, as in a slow rollout.
    chart = shutil.copytree(CHART, tmp_path / "chart")
    head, _, rest = (chart / "templates/agent.yaml").read_text().partition("    type: RollingUpdate\n")
    (chart / "templates/agent.yaml").write_text(head + "    type: OnDelete\n" + rest.partition("\n")[2])
    await lab.sandbox.helm("upgrade", chart, "--reuse-values", f"--set=image.tag={__version__}")
    await until_running(lab, __version__, release.TAG)
    assert await snapshot(lab, "a") == running
    await finish(lab, "a", tmp_path)
    running = await snapshot(lab, "b")
    assert running[0] == waiting["b"]
    assert (await lab.client.get(kinds.RANK_TABLE, "c", lab.namespace))["spec"]["podSets"][0]["count"] == 2

    async with always_trusted(lab):
        await lab.sandbox.helm("upgrade", CHART.resolve(), "--reuse-values", "--set=certManager.enabled=true")
        await until_flag(lab, "--certificate-secret")
        await renew(lab)
        assert "certificates" in json.loads((await lab.a5ctl("doctor", "-o", "json")).stdout)["passed"]
        values = "--set=certManager.enabled=false,agent.heartbeatSeconds=4"
        await lab.sandbox.helm("upgrade", CHART.resolve(), "--reuse-values", values)
        await until_flag(lab, "--certificate-days")
    await until_running(lab, __version__, __version__)
    assert await snapshot(lab, "b") == running

    agents = await lab.client.get(Kind("apps/v1", "daemonsets"), "a5-operator-agent", NAMESPACE)
    assert agents["spec"]["template"]["spec"]["tolerations"] == [{"operator": "Exists"}]
    paused = min(lab.hardware)
    await lab.kubectl("label", "node", paused, f"{keys.PAUSED}=true")
    await lab.npu_node(paused, reason="AgentPaused")

    await lab.sandbox.helm("rollback", "1")
    await lab.kubectl("label", "node", paused, f"{keys.PAUSED}-")
    await until_running(lab, release.TAG, release.TAG)
    assert (await lab.npu_node(paused)).heartbeat_seconds is None
    assert await snapshot(lab, "b") == running
    await finish(lab, "b", tmp_path)
    assert (await snapshot(lab, "c"))[0] == waiting["c"]
    await finish(lab, "c", tmp_path)
