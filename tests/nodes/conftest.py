import os
from pathlib import Path

import pytest

from tests.nodes import cluster as clusters
from tests.nodes import machine
from tests.nodes.lab import NodeLab

if machine.DIRECTORY not in os.environ:
    collect_ignore_glob = ["*"]  # Only `make test-nodes` makes the namespaces that these tests need.


@pytest.fixture(scope="package")
async def cluster():
    async with clusters.start(Path(os.environ[machine.DIRECTORY])) as started:
        yield started


@pytest.fixture
async def installed(cluster):
    """The chart, unless an earlier test has left it there. What is printed shows if the test fails."""
    try:
        if not await cluster.has_release():
            await cluster.install()
        yield cluster
    finally:
        print(await cluster.story())


@pytest.fixture
async def lab(installed):
    async with NodeLab(installed) as opened:
        yield opened
