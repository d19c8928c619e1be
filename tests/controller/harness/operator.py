"""One process of the operator."""

import asyncio
import contextvars
import dataclasses
import logging
import weakref

from a5_operator.api import keys
from a5_operator.controller.manager import Manager, Options
from a5_operator.controller.webhook.pods import PodHooks
from a5_operator.kube.election import Lease
from a5_operator.lifecycle.state import Limits

LEASE_SECONDS = 15
_process = contextvars.ContextVar("process", default=None)


def assemble(client, lease, changes):
    """The only code of this tier that knows the operator's parts. Returns its pod webhook and its main coroutine."""
    options = Options(Limits(), 0, probe_seconds=0, mindcluster=False, replace_volcano=False, ascend_job=False)
    options = dataclasses.replace(options, **changes)
    manager = Manager(client, options)
    return PodHooks(client, manager.workloads, manager.quotas, options.replace_volcano), manager.run(lease)


def task_factory(loop, coroutine, **options):
    """Notes the process that each task belongs to, so that none outlives it."""
    task = asyncio.Task(coroutine, loop=loop, **options)
    context = options.get("context")
    if process := _process.get() if context is None else context.get(_process):
        process.tasks.add(task)
    return task


class Operator:
    def __init__(self, loop, client, pod, options):
        self.tasks = weakref.WeakSet()
        self._connection = client.connection
        context = contextvars.copy_context()
        context.run(_process.set, self)
        loop.create_task(self._run(client, pod, options), context=context)
        self.hooks = None

    @property
    def is_alive(self):
        return self._connection.is_open

    def kill(self):
        """As SIGKILL does: no further request arrives, and the Lease is not released."""
        self._connection.is_open = False
        self.stop()

    def stop(self):
        """As SIGTERM does."""
        self.hooks = None
        for task in list(self.tasks):
            task.cancel()

    def kill_before(self, matches):
        """Dies instead of sending the first request for which `matches` is true."""
        self._connection.on_request = lambda request: matches(request) and self.kill()

    async def _run(self, client, pod, options):
        try:
            self.hooks, main = assemble(
                client, Lease(client, keys.OPERATOR, keys.OPERATOR, pod, LEASE_SECONDS), options
            )
            await main
        except Exception:
            logging.getLogger(__name__).exception("The operator has crashed")
