"""The series of each job, from which `a5ctl usage` works out a period."""

import pytest

from a5_operator.controller import metrics
from a5_operator.controller.job_metrics import JobMetrics
from a5_operator.kube import kinds
from a5_operator.kube.client import now
from a5_operator.usage.ended import KEEP_SECONDS


@pytest.fixture(autouse=True)
def own_metrics(monkeypatch):
    monkeypatch.setattr(metrics, "JOBS", JobMetrics())


def running():
    samples = (sample for family in metrics.JOBS.collect() for sample in family.samples)
    return sorted(sample.value for sample in samples if sample.labels.get("activity") == "running")


def test_a_deleted_job_keeps_its_total_for_a_while_beside_a_new_one_of_its_name(cluster):
    cluster.add_nodes(2)
    cluster.submit()
    old = cluster.until_running()
    cluster.run(100)
    cluster.api.delete(cluster.get(kinds.JOB))
    cluster.run(40)
    cluster.submit()
    cluster.until_running(besides=old)
    cluster.run(200)
    assert running() == pytest.approx([16 * 100, 16 * 200], abs=16 * 2)
    cluster.run(KEEP_SECONDS)
    assert running() == pytest.approx([16 * (200 + KEEP_SECONDS)], abs=16 * 2)


def test_the_time_without_a_leader_counts_until_the_jobs_pods_end(cluster):
    cluster.add_nodes(2)
    cluster.submit()
    cluster.until_running()
    cluster.run(100)
    cluster.operator.kill()
    cluster.run(50)
    assert running() == []
    for pod in cluster.pods():
        ended = [{"name": "train", "state": {"terminated": {"exitCode": 0, "finishedAt": now()}}}]
        cluster.api.change(pod, {"status": {"phase": "Succeeded", "containerStatuses": ended}}, "status")
    cluster.run(300)
    cluster.start_operator()
    cluster.until_reason("Finished")
    assert running() == pytest.approx([16 * 150], abs=16 * 2)
