import pytest

from a5_operator.sandbox import cluster
from tests.support import lab as labs


@pytest.fixture(scope="package")
async def sandbox():
    async with cluster.start(print, labs.VALUES) as started:
        yield started


@pytest.fixture
async def lab(sandbox):
    async with labs.Lab(sandbox) as opened:
        yield opened
        ours = [worker for worker in sandbox.workers() if worker.pod["metadata"]["namespace"] == cluster.NAMESPACE]
        logs = "".join(child.log.read_text() for worker in ours for child in worker.children.values())
    print(logs[-1500:])
    assert "Traceback" not in logs
    assert "is forbidden: User" not in logs, "the chart's RBAC lacks a rule"
