"""`a5ctl validate` beside the operator and other jobs. The pods' measurements are simulated."""

import asyncio
import json
import time

import pytest

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.kube.client import now
from a5_operator.validation import jobs, runner
from a5_operator.validation.selection import Selection
from a5_operator.validation.taints import Taints
from a5_operator.workloads import retries
from tests.controller.harness.client import MemoryClient
from tests.controller.harness.cluster import NAMESPACE, uids

OPTIONS = jobs.Options("cann", seconds=2, timeout=30, start_timeout=120)
SET_UP_SECONDS = 10
TIMED_OUT = {"measurements": [], "failures": [{"step": "HcclCommInitClusterInfo", "message": "timed out"}]}


class Site(MemoryClient):
    """The command's client, and the containers of its pods."""

    def __init__(self, cluster):
        super().__init__(cluster.api)
        self.pull_seconds = lambda pod: 0
        self.on_end = lambda pod: None
        self._cluster, self._logs, self._containers, self._started = cluster, {}, {}, {}
        cluster.start(self._start_containers, kinds.POD)

    def validate(self, *patterns):
        request = runner.Request(NAMESPACE, Selection(patterns), OPTIONS, 0.1, quarantine=False)
        return self._cluster.loop.run_until_complete(runner.validate(self, request, print))

    async def request(self, method, path, body=None, parameters=None, *more, **named):
        if "dryRun" in (parameters or {}):
            return {"metadata": {"creationTimestamp": now()}}
        if method == "POST" and body["kind"] == "Job":
            body = retries.admit_new(body).job
        return await super().request(method, path, body, parameters, *more, **named)

    async def stream(self, path, parameters):
        yield json.dumps(self._logs[path.split("/")[-2]]).encode()

    async def _start_containers(self):
        for pod in self._api.items(kinds.POD, NAMESPACE, keys.VALIDATION):
            if pod["status"]["phase"] == "Running" and pod["metadata"]["name"] not in self._containers:
                self._containers[pod["metadata"]["name"]] = asyncio.create_task(self._container(pod))

    def _set(self, pod, phase, state):
        if pod := self._api.get(kinds.POD, pod["metadata"]["name"], NAMESPACE):
            container = {"name": "measure", "restartCount": 0, "state": state}
            self._api.change(pod, {"status": {"phase": phase, "containerStatuses": [container]}}, "status")

    async def _container(self, pod):
        job = pod["metadata"]["labels"]["job-name"]
        size = self._cluster.get(kinds.JOB, job)["spec"]["completions"]
        await asyncio.sleep(self.pull_seconds(pod))
        self._set(pod, "Running", {"running": {}})
        starts, deadline = self._started.setdefault(job, []), time.monotonic() + OPTIONS.timeout
        starts.append(time.monotonic())
        while len(starts) < size and time.monotonic() < deadline:
            await asyncio.sleep(1)
        await asyncio.sleep(OPTIONS.seconds)
        has_met = len(starts) == size and starts[-1] - starts[0] + SET_UP_SECONDS < OPTIONS.timeout
        self._logs[pod["metadata"]["name"]] = measured(size) if has_met else TIMED_OUT
        self.on_end(pod)
        ended = {"exitCode": int(not has_met), "finishedAt": now()}
        self._set(pod, "Succeeded" if has_met else "Failed", {"terminated": ended})


def measured(pods):
    groups = [("all-reduce", list(range(8 * pods)), npu) for npu in range(8)]
    groups += [("memory", [npu], npu) for npu in range(8) if pods == 1]
    same = {"bytes_per_second": 10**9, "correct": True}
    return {"failures": [], "measurements": [{"kind": k, "ranks": ranks, "npu": n} | same for k, ranks, n in groups]}


def statuses(result):
    return [each.status.value for each in result.nodes]


def test_a_waiting_job_neither_holds_up_a_validation_nor_is_harmed_by_it(cluster):
    cluster.options = {"spare_nodes": 1}
    cluster.restart_operator()
    cluster.add_nodes(4)
    cluster.submit("running", pods=1)
    running = cluster.until_running("running", 1)
    cluster.submit("waiting", pods=3)
    cluster.until_reason("WaitingForCapacity", "waiting")

    result = Site(cluster).validate()

    assert sorted(statuses(result)) == ["not_tested"] + ["passed"] * 3
    assert uids(cluster.pods("running")) == uids(running)
    cluster.finish("running")
    cluster.until_running("waiting", 3)
    assert cluster.failures("waiting") == 0


def test_a_pod_that_starts_too_late_for_its_partner_blames_no_hardware(cluster):
    slow, *_ = cluster.add_nodes(4)
    site = Site(cluster)

    def pull_seconds(pod):
        is_pair = cluster.get(kinds.JOB, pod["metadata"]["labels"]["job-name"])["spec"]["completions"] == 2
        return (OPTIONS.timeout - 5) * (is_pair and pod["spec"]["nodeName"] == slow)

    site.pull_seconds = pull_seconds
    result = site.validate()
    assert (result.findings, statuses(result)[0]) == ((), "incomplete")


@pytest.mark.parametrize("in_round", [1, 4], ids=["first", "last"])
def test_a_node_that_gets_a_fault_does_not_pass_and_is_not_waited_for(cluster, in_round):
    faulty, *_ = cluster.add_nodes(4)
    site, began = Site(cluster), time.monotonic()

    def on_end(pod):
        if pod["metadata"]["labels"]["job-name"].split("-")[2] == str(in_round):
            cluster.set_fault(faulty)

    site.on_end = on_end
    result = site.validate()
    assert statuses(result) == ["incomplete", "passed", "passed", "passed"]
    assert result.nodes[0].notes == ("npu-3 is unhealthy, with fault 80E01801.",)
    assert time.monotonic() - began < OPTIONS.start_timeout


def test_the_agents_of_many_quarantined_nodes_are_waited_for_at_once(cluster):
    """No agent answers here, so each wait lasts its whole 30 s."""
    names = cluster.add_nodes(40)
    taints = Taints(MemoryClient(cluster.api), "run", 0)
    cluster.loop.run_until_complete(taints.reserve(names, 600))
    began = time.monotonic()
    cluster.loop.run_until_complete(taints.release(names, with_quarantine=names))
    assert 30 <= time.monotonic() - began < 35
    assert not any(node["spec"].get("taints") for node in cluster.api.items(kinds.NODE))
