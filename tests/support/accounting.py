"""Compares `a5ctl usage` with the pods' own times, while a real Prometheus scrapes the sandbox and the leader changes.

Kubernetes' times are in whole seconds, so only a long run can hold RUNNING to 2%. A5_USAGE_SECONDS=120 makes one.
"""

import asyncio
import functools
import json
import os
import re
import signal
import time
from collections import Counter

import pytest
import yaml

from a5_operator.api import meta
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from a5_operator.sandbox.cluster import CHART
from tests.support import manifests, prometheus

SECONDS = int(os.environ.get("A5_USAGE_SECONDS", 0))


def _until_exists(path, npus):
    return manifests.container(npus, command=["sh", "-c", f"until [ -e {path} ]; do sleep 0.1; done"])


def _config(lab):
    """The operator's targets have a namespace, as under the chart's ServiceMonitor."""
    operators = {"targets": [f"{each.ip}:8080" for each in lab.sandbox.operators()], "labels": {"namespace": "ours"}}
    return {
        "global": {"scrape_interval": "5s" if SECONDS else "1s", "evaluation_interval": "1s"},
        "rule_files": [str((CHART / "files/alerts.yaml").resolve())],
        "scrape_configs": [
            {"job_name": "a5-operator", "honor_labels": True, "static_configs": [operators]},
            {"job_name": "a5-operator-agent", "file_sd_configs": [{"files": ["agents.json"]}]},
        ],
    }


class _Truth:
    """NPU-seconds by job, from the API server's pods alone."""

    def __init__(self, lab):
        self.held, self.ran, self.existed = Counter(), Counter(), Counter()
        self._lab, self._started = lab, {}

    async def _until(self, job, count, phase):
        async def probe():
            found = await self._lab.client.items(Query(kinds.POD, self._lab.namespace, f"job-name={job}"))
            return [pod["status"]["phase"] for pod in found] == [phase] * count and found

        return await self._lab.until(probe, f"{count} pods of {job} to be {phase}")

    async def running(self, job, count=1):
        for pod in await self._until(job, count, "Running"):
            self._started[pod["metadata"]["uid"]] = pod["status"]["containerStatuses"][0]["state"]["running"]

    async def ended(self, job, count=1, row=None):
        found = await self._until(job, count, "Succeeded")
        ends = [meta.unix_time(p["status"]["containerStatuses"][0]["state"]["terminated"]["finishedAt"]) for p in found]
        created = min(meta.unix_time(pod["metadata"]["creationTimestamp"]) for pod in found)
        for pod, end in zip(found, ends, strict=True):
            npus = int(*pod["spec"]["containers"][0]["resources"]["limits"].values())
            self.held[row or job] += npus * (end - meta.unix_time(pod["status"]["startTime"]))
            self.ran[row or job] += npus * (end - meta.unix_time(self._started[pod["metadata"]["uid"]]["startedAt"]))
            self.existed[row or job] += npus * (max(ends) - created)


async def _run_and_delete(lab, truth, file):
    """Runs for a second, which is less than the long run's scrape interval."""
    await lab.submit("short", pods=1, containers=[_until_exists(file, 2)])
    await truth.running("short")
    await asyncio.sleep(1)
    file.touch()
    await truth.ended("short")
    await lab.table("short", "Finished")
    await lab.client.request("DELETE", kinds.JOB.path(lab.namespace, "short"), {"propagationPolicy": "Background"})

    async def gone():
        return not await lab.client.get(kinds.RANK_TABLE, "short", lab.namespace) and not await lab.pods("short")

    await lab.until(gone, "the job to be gone")


async def _usage(lab, *arguments):
    done = await lab.a5ctl("usage", "-o", "json", *arguments)
    assert done.returncode == 0, done.stderr
    jobs = json.loads(done.stdout)["jobs"]
    seconds = {job["job"]: {k: v and round(v * 3600) for k, v in job["npu_hours"].items()} for job in jobs}
    return seconds, {job["job"]: job["busy_share"] for job in jobs}


async def compare(lab, leader, directory):
    truth, began = _Truth(lab), time.time()
    async with prometheus.server(directory, _config(lab)) as address:
        url, ours = f"http://{address}", f'namespace="{lab.namespace}"'

        async def scraped(expression):
            await lab.until(lambda: prometheus.query(url, expression), f"Prometheus to have {expression}")

        kubelets = await lab.nodes(Product.POD_950, 2)
        agents = [
            {"targets": [f"{w.ip}:9882"], "labels": {"node": k.name}} for k in kubelets for w in k.workers.values()
        ]
        (directory / "agents.json").write_text(json.dumps(agents))
        await lab.submit("train", pods=2, containers=[_until_exists(directory / "end", 4)])
        await lab.submit("gap", pods=1, containers=[_until_exists(directory / "gap", 2)])
        await truth.running("train", 2)
        await truth.running("gap")
        await lab.submit("plain", pods=1, containers=[_until_exists(directory / "end", 1)], managed=False)
        await truth.running("plain")
        await _run_and_delete(lab, truth, directory / "first")
        await scraped(f'a5_ranktable_npu_seconds{{{ours},job_name="short",activity="running"}} > 0')
        await asyncio.sleep(SECONDS * 2 / 3)

        (former,) = (each.ip for each in lab.sandbox.operators() if each.children["operator"] is leader)
        leader.send(signal.SIGSTOP)
        try:
            (directory / "gap").touch()
            await truth.ended("gap")
            await scraped(f'a5_operator_leader{{instance!="{former}:8080"}} == 1')
        finally:
            leader.send(signal.SIGCONT)
        await _run_and_delete(lab, truth, directory / "second")
        await asyncio.sleep(SECONDS / 3)
        await scraped(f"namespace:a5_npus_busy:sum{{{ours}}} > 0.8 * 8.5")
        await _check_panels(lab, url)
        (directory / "end").touch()
        await truth.ended("train", 2)
        await truth.ended("plain", row="job/plain")
        for job in ("gap", "train"):
            total = (await lab.table(job, "Finished")).npu_seconds.running
            await scraped(f'a5_ranktable_npu_seconds{{{ours},job_name="{job}",activity="running"}} == {total}')
        await scraped(f'count(a5_pod_npus{{{ours},state="ended"}}) == 6')
        await asyncio.sleep(1)  # A period ends at a whole second, which must be after those scrapes.

        since = ("--since", f"{time.time() - began + 60:.0f}s")
        (past, busy), (live, live_busy) = await asyncio.gather(
            _usage(lab, "--prometheus", url, *since), _usage(lab, "--prometheus", url)
        )
    print(*(f"{job}: held {truth.held[job]}, ran {truth.ran[job]}; usage says {past[job]}" for job in past), sep="\n")
    assert {job: seconds["held"] for job, seconds in past.items()} == truth.held
    assert live == {job: seconds for job, seconds in past.items() if job != "short"}
    assert busy["train"] == live_busy["train"] == busy["job/plain"] == pytest.approx(0.8)
    assert past.pop("job/plain")["running"] is None
    for job, seconds in past.items():
        assert truth.ran[job] <= seconds["running"] <= truth.existed[job], job
        assert seconds["recovering"] == 0, job
        if SECONDS and job != "short":
            assert seconds["running"] == pytest.approx(truth.ran[job], rel=0.02), job


async def _check_panels(lab, url):
    """Prometheus must run every panel's query, and those of usage must find something. No NPU is idle here."""
    for expression in prometheus.panel_queries(yaml.safe_load((CHART / "files/dashboard.yaml").read_text())):
        ask = functools.partial(prometheus.query, url, re.sub(r"\$(node|namespace)", ".*", expression))
        if not await ask() and re.search("a5_pod_npus|a5_job_npu_seconds", expression) and "< 0.05" not in expression:
            await lab.until(ask, f"a result of {expression}")
