import asyncio
import inspect
import os
from pathlib import Path

import pytest

from tests.nodes import cluster as clusters
from tests.nodes import machine
from tests.nodes.lab import NodeLab
from tests.support import side_by_side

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


class NodeRunner(side_by_side.Runner):
    """Here a test that is marked `@side_by_side` has one node to itself, so two of them run at once."""

    def __init__(self, cluster):
        super().__init__(cluster, None)
        self._free = asyncio.Queue()
        for node in cluster.nodes:
            self._free.put_nowait(node)

    async def _run(self, item):
        node = await self._free.get()
        try:
            async with NodeLab(self._sandbox.only(node)) as opened:
                await inspect.unwrap(item.function)(opened)
        finally:
            self._free.put_nowait(node)


@pytest.fixture(scope="module")
async def runner(cluster):
    running = NodeRunner(cluster)
    yield running
    await running.stop()


@pytest.fixture
async def own_task(request, installed, runner):
    return runner.task_of(request.node)
