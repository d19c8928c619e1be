from pathlib import Path

import pytest

from a5_operator.sandbox import cluster
from a5_operator.sandbox.launch import Launch
from tests.support import cli, dcmi_node, side_by_side
from tests.support import lab as labs


def pytest_collection_modifyitems(items):
    """Puts this package last, and its side-by-side tests at the very end.

    They keep every core busy, and by then `make test` has finished the tests that it runs beside the sandbox.
    """
    items.sort(key=lambda item: (item.path.parent == Path(__file__).parent, side_by_side.is_marked(item)))


@pytest.fixture(scope="package")
async def sandbox():
    """Its many agents are forked. The other packages start theirs as a node does."""
    async with cli.forking() as a5ctl:

        def on_start(start):
            if start.container != "agent":
                return start.launch
            if launch := dcmi_node.agent_launch(start.launch):
                return launch
            if start.pod["spec"]["nodeName"] in labs.QUICK_HEARTBEATS:  # SIGSTOP would not reach a fork.
                return Launch([*start.launch.command, "--heartbeat-seconds=2"], start.launch.env)
            return Launch([*a5ctl, *start.launch.command[1:]], start.launch.env)

        values = [*labs.VALUES, "sharing.enabled=true", f"sharing.library={dcmi_node.VCANN_RT}"]
        values.append("dra.templateNamespaces={default}")
        async with cluster.start(print, values, on_start) as started:
            yield started


@pytest.fixture(scope="package")
async def runner(sandbox, tmp_path_factory):
    running = side_by_side.Runner(sandbox, tmp_path_factory)
    yield running
    await running.stop()


@pytest.fixture
async def own_task(request, runner):
    """The task that runs the body of a side-by-side test."""
    return runner.task_of(request.node)
