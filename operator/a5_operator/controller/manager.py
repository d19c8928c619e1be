"""Starts the operator's parts, and leads when it has the Lease. Nothing that a leader decides outlives its term."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass

from a5_operator.api import keys
from a5_operator.api.ranktable import Phase
from a5_operator.controller import metrics, network
from a5_operator.controller.cache import Cache
from a5_operator.controller.chunks import Chunks
from a5_operator.controller.diagnosis import Diagnoser
from a5_operator.controller.gang import Reconciler
from a5_operator.controller.jobs import Jobs
from a5_operator.controller.liveness import AgentMonitor
from a5_operator.controller.mindcluster import ascendjobs
from a5_operator.controller.preemption import Preemption
from a5_operator.controller.quota_obstacles import Obstacles
from a5_operator.controller.quotas import QuotaQueues, ResourceQuotas
from a5_operator.controller.ranktables import RankTableClient
from a5_operator.controller.resource_claims import ResourceClaims
from a5_operator.controller.scheduler import Scheduler
from a5_operator.controller.services import Services
from a5_operator.controller.volumes import Volumes
from a5_operator.controller.workloads import Workloads
from a5_operator.kube import kinds, parallel
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import ApiError, Client, Query
from a5_operator.kube.election import Lease, Term
from a5_operator.kube.events import Recorder
from a5_operator.kube.informer import Key
from a5_operator.lifecycle.state import Limits
from a5_operator.placement import occupancy
from a5_operator.workloads import pods, trainjob

_log = logging.getLogger(__name__)
_WORKERS = 8
_REFILL_SECONDS = 10
_WITHOUT_LEASE = f"app.kubernetes.io/name={keys.OPERATOR},app.kubernetes.io/component=operator,!{keys.ELECTS}"


@dataclass(frozen=True)
class Options:
    limits: Limits
    spare_nodes: int
    probe_seconds: float
    mindcluster: bool
    replace_volcano: bool
    ascend_job: bool
    preemption: bool = False
    dra: bool = False


class Manager:
    def __init__(self, client: Client, options: Options) -> None:
        self.workloads = Workloads(client, options.dra)
        """Every replica has these, because the webhook reads them too."""
        self.quotas = ResourceQuotas()
        self.cache: Cache | None = None
        """None unless this replica leads."""
        self._client = client
        self._options = options

    async def run(self, lease: Lease | None) -> None:
        """Without a Lease, this replica must be the only one."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.workloads.run())
            tasks.create_task(self.workloads.claim_templates.run())
            tasks.create_task(self.quotas.informer.run(self._client))
            await (self._compete(lease) if lease else self._run_alone())

    async def _compete(self, lease: Lease) -> None:
        await self._await_operators_without_lease(lease.namespace)
        try:
            while True:
                term = await lease.acquire(self._highest_epoch)
                async with asyncio.TaskGroup() as tasks:
                    running = [
                        tasks.create_task(lease.hold(term)),
                        tasks.create_task(self._lead(term, lease.namespace)),
                    ]
                    await term.ended.wait()
                    for task in running:
                        task.cancel()
                _log.warning("This replica no longer leads. It goes on serving the webhook.")
        finally:
            await lease.release()

    async def _run_alone(self) -> None:
        backoff = Backoff(0.2, 10)
        while True:
            try:
                epoch = await self._highest_epoch() + 1
            except ApiError as error:
                _log.warning("%s", error)
                await backoff.wait()
            else:
                return await self._lead(Term(epoch), None)

    async def _highest_epoch(self) -> int:
        tables = await self._client.items(Query(kinds.RANK_TABLE, metadata_only=True))
        return max(map(occupancy.epoch_of, tables), default=0)

    async def _lead(self, term: Term, namespace: str | None) -> None:
        """`namespace` is that of the install, where the agents' Leases are."""
        client, options, queue = self._client.fenced(term.check), self._options, metrics.work_queue()
        cache, events = Cache(queue.add), Recorder(client, shown_on=trainjob.event_object)
        tables = RankTableClient(client, cache.tables, term)
        preemption = Preemption(cache, tables, options.preemption)
        cache.on_table = [metrics.NPU_TIME.on_table, metrics.JOBS.on_table, preemption.on_table]
        volumes, claims = Volumes(cache.enqueue), ResourceClaims(cache, options.dra)
        obstacles = Obstacles(cache, volumes, options.spare_nodes)
        quotas = QuotaQueues(client, cache, self.quotas, obstacles, options.limits.reservation_seconds)
        reconciler = Reconciler(
            client,
            cache,
            queue,
            Jobs(cache, self.workloads, tables, events, queue.add, options.limits, quotas, options.replace_volcano),
            Scheduler(client, cache, claims, options.spare_nodes, options.limits.reservation_seconds, preemption),
            preemption,
            Chunks(client, cache.enqueue),
            Services(client, events, cache.enqueue),
            volumes,
            claims,
            Diagnoser(client, queue.add),
            events,
            options.limits,
            fills_config_maps=options.mindcluster or options.ascend_job,
        )
        informers = [*cache.informers, reconciler.chunks.informer, reconciler.services.informer, *preemption.informers]
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(events.run())
                tasks.create_task(reconciler.volumes.run(client))
                tasks.create_task(claims.run(client))
                for informer in informers:
                    tasks.create_task(informer.run(client))
                await cache.tables.has_synced.wait()
                await tables.take_over()
                # Decisions from half of the objects would be wrong.
                for informer in informers:
                    await informer.has_synced.wait()
                await claims.wait_for_first_lists()
                self.cache, self.workloads.on_change = cache, cache.enqueue
                self.workloads.claim_templates.on_change = cache.enqueue
                metrics.JOBS.start(term.is_valid)
                _log.info("Leading, in epoch %d.", term.epoch)
                if namespace:
                    tasks.create_task(AgentMonitor(client, cache, namespace, term.check).run())
                if options.ascend_job:
                    tasks.create_task(ascendjobs.run(client, events, cache.tables, self.workloads.claim_templates))
                if options.probe_seconds:
                    tasks.create_task(network.run(client, events, cache.npu_nodes, cache.nodes, options.probe_seconds))
                tasks.create_task(quotas.run())
                await _refill_queue(reconciler)
                tasks.create_task(reconciler.scheduler.run())
                tasks.create_task(queue.run(reconciler.reconcile, _WORKERS))
        finally:
            self.cache = None
            metrics.NPU_TIME.stop()
            metrics.JOBS.stop()
            self.workloads.forget_all()
            quotas.stop()

    async def _await_operators_without_lease(self, namespace: str) -> None:
        """Releases before the Lease ran one replica, which writes until an upgrade has ended its pod."""
        backoff, named = Backoff(1, 1), None
        while True:
            try:
                found = map(pods.parse, await self._client.items(Query(kinds.POD, namespace, _WITHOUT_LEASE)))
                if not (live := [pod.name for pod in found if not pod.finished]):
                    return
                if named != (named := live[0]):
                    _log.warning("Waiting for pod %s to end, since it takes no Lease.", named)
            except ApiError as error:
                _log.warning("%s", error)
            await backoff.wait()


async def _refill_queue(reconciler: Reconciler) -> None:
    """The scheduler starts only when every waiting job is back in its queue, or the first one back would jump it."""

    async def reconcile(key: Key) -> None:
        with contextlib.suppress(Exception):  # The work queue tries again, and logs it.
            async with asyncio.timeout(_REFILL_SECONDS):
                await reconciler.reconcile(key)

    tables = reconciler.cache.tables.items()
    await parallel.run(map(reconcile, [key for key, table in tables if table.status.phase is Phase.WAITING]))
