import pytest

from a5_operator.sandbox import cluster

# Certificates last 26 s, so they are renewed all through these tests.
VALUES = ["agent.pollSeconds=2", "agent.holdSeconds=2", "operator.leaseSeconds=3", "operator.certificateDays=0.0003"]


@pytest.fixture(scope="package")
async def sandbox():
    async with cluster.start(print, VALUES) as started:
        yield started
