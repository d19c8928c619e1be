"""Brings one job a step further: has `jobs` read it and `lifecycle` decide, and carries the decision out.

Start reading at `Reconciler.reconcile`. Every step is safe to repeat, so the process may die between any two.
"""

import asyncio
import dataclasses
import functools
import logging
import time
from dataclasses import dataclass, field

from a5_operator.api.ranktable import Diagnosis, Phase
from a5_operator.api.reasons import Reason
from a5_operator.api.settings import ScaleOut
from a5_operator.controller import kueue, metrics, retries
from a5_operator.controller.cache import Cache
from a5_operator.controller.chunks import Chunks
from a5_operator.controller.diagnosis import HEAD_START_SECONDS, Diagnoser
from a5_operator.controller.followers import Followers
from a5_operator.controller.jobs import Job, Jobs
from a5_operator.controller.mindcluster.configmaps import ConfigMapSync
from a5_operator.controller.pods import PodWriter
from a5_operator.controller.preemption import Preemption
from a5_operator.controller.resource_claims import ResourceClaims
from a5_operator.controller.scheduler import Scheduler
from a5_operator.controller.services import Services
from a5_operator.controller.status import StatusWriter
from a5_operator.controller.volumes import Volumes
from a5_operator.kube.client import ApiError, Client
from a5_operator.kube.events import Recorder
from a5_operator.kube.informer import Key
from a5_operator.kube.workqueue import WorkQueue
from a5_operator.lifecycle import attempts, decision, logs, preemption
from a5_operator.lifecycle.state import Decision, Limits, Requeue, State
from a5_operator.ranktable import build
from a5_operator.workloads import failure
from a5_operator.workloads.volumes import Resolved

_log = logging.getLogger(__name__)
_SMALL_GANG = 256
"""Deciding for a larger gang takes so long that the webhook would feel it, so that is done in a thread."""
_MAX_REFUSALS = 8
_REFUSED_SECONDS = 30
"""What the API server has refused, as for a policy or a quota, is asked for again after this long."""


@dataclass
class _Memory:
    """What saves work between two runs for a job. Losing it costs only that work."""

    status: StatusWriter
    config_map: ConfigMapSync | None
    built: tuple[list[object], build.Table | build.Refused] | None = None
    """The arguments that give the last result, and that result."""
    refusals: int = 0
    """How many runs in a row the API server has refused a write."""
    may_queue_at: float = float("-inf")
    woken: frozenset[tuple[str, int]] = frozenset()
    """The UIDs of the held pods that have been annotated, each with the table's generation."""

    def build(self, shares: tuple[build.Share, ...], scale_out: ScaleOut) -> build.Table:
        if self.built is None or (shares, scale_out) not in self.built[0]:
            try:
                with metrics.BUILD.time():
                    table = build.build(shares, scale_out)
                # Once the table is published, it is checked with the network that `auto` has chosen.
                chosen = ScaleOut(table.scale_out.lower()) if table.scale_out else scale_out
                self.built = [(shares, scale_out), (shares, chosen)], table
            except build.Refused as refused:
                self.built = [(shares, scale_out)], refused
        if isinstance(self.built[1], build.Refused):
            raise self.built[1].with_traceback(None)
        return self.built[1]


@dataclass
class Reconciler:
    client: Client
    cache: Cache
    queue: WorkQueue[Key]
    jobs: Jobs
    scheduler: Scheduler
    preemption: Preemption
    chunks: Chunks
    services: Services
    volumes: Volumes
    claims: ResourceClaims
    diagnoser: Diagnoser
    events: Recorder
    limits: Limits
    fills_config_maps: bool
    _leading_since: int = field(default_factory=lambda: int(time.time()))
    _memories: dict[Key, _Memory] = field(default_factory=dict)

    async def reconcile(self, key: Key) -> None:
        try:
            await self._reconcile(key)
        except ApiError as error:
            # After any other failure a plan may have been stored, so it has to keep its nodes.
            if error.status in (400, 403, 413, 422) and (memory := self._memories.get(key)):
                self._on_refusal(key, memory)
            raise

    def _on_refusal(self, key: Key, memory: _Memory) -> None:
        """A job whose plan cannot be stored leaves the queue for a while, so that others can have its nodes."""
        memory.refusals += 1
        if memory.refusals >= _MAX_REFUSALS:
            memory.may_queue_at = time.monotonic() + _REFUSED_SECONDS
            self.scheduler.remove(key)

    async def _reconcile(self, key: Key) -> None:
        job = await self.jobs.sync(key)
        if job is None or "deletionTimestamp" in job.table.body["metadata"]:
            self._memories.pop(key, None)
            self.diagnoser.forget(key)
            self.volumes.forget(key)
            self.claims.forget(key)
            self.scheduler.remove(key)
            await Followers(self.jobs, self.services).without_job(key)
            return await self.preemption.without_workload(key)
        memory = self._memories.get(key) or self._memories.setdefault(key, self._new_memory())

        state = self._state(job, await self.volumes.of(key, job.pods))
        readable = logs.worth_reading(state)
        diagnosis = self.diagnoser.latest(key, job.table, readable, job.gang.settings)
        state = dataclasses.replace(state, status=state.status.model_copy(update={"diagnosis": diagnosis}))
        decide = functools.partial(decision.decide, state, memory.build)
        decided = decide() if job.gang.size <= _SMALL_GANG else await asyncio.to_thread(decide)

        if decided.read_logs:
            self.diagnoser.before_eviction(key, job.table, logs.worth_reading(state, decided), job.gang.settings)
        # A pod's log goes with it, and a verdict may show that another attempt is futile.
        starts_attempt = attempts.runs(decided.status) and not attempts.runs(state.status)
        if (decided.restart or starts_attempt) and self.diagnoser.is_reading(key):
            return self.queue.add(key, HEAD_START_SECONDS)
        await self._carry_out(job, state, decided, memory)
        memory.refusals = 0
        if decided.status.phase is Phase.FINISHED:
            del self._memories[key]
        if decided.requeue_at is not None:
            self.queue.add(key, decided.requeue_at - time.time())

    async def _carry_out(self, job: Job, state: State, decided: Decision, memory: _Memory) -> None:
        status, before = decided.status, job.table.status
        if decided.table is not None:
            status = status.model_copy(update={"chunks": await self.chunks.store(job.table, decided.table)})
        # A finished workload may be kept for long, and cluster IPs are few.
        may_have_service = self.services.exists(job.table) or (before.phase is not Phase.FINISHED and job.gang.size > 1)
        if status.phase is Phase.FINISHED and may_have_service:
            await self.services.delete(job.table)

        # The status goes before the pods: no hold may pass a container that is about to be restarted, a plan is stored
        # before a pod is pinned, and a bad node is on record before the pod that shows it is deleted.
        job = job._replace(table=await memory.status.write(job, status))
        self.preemption.report(job.key, preemption.standing(state, job.table.status), decided.pending is not None)
        for event in decided.events:
            self.events.record(job.workload, event.reason, job.event_message(event.message), event.warning)
        if decided.pending is None:
            self.scheduler.remove(job.key)
        elif (seconds := memory.may_queue_at - time.monotonic()) > 0:
            self.queue.add(job.key, seconds)
        else:
            self.scheduler.add(job.key, job.table.uid, decided.pending)
        await self._act_on_diagnosis(job, before.diagnosis)
        if memory.config_map and status.phase is not Phase.FINISHED:
            # This comes before any pod is released, so that none finds the last job's table there.
            await memory.config_map.update(job.table, job.gang, job.workload)
            if not job.ref.part:
                self.queue.add(job.key, memory.config_map.every_seconds)

        address = decided.rendezvous and await self.services.ensure(job.table, decided.rendezvous, job.workload)
        if decided.rendezvous and decided.rendezvous.address and not address:
            self.queue.add(job.key, _REFUSED_SECONDS)
        writer, generation = PodWriter(self.client, self.cache.pods), status.generation
        await writer.carry_out(job, decided, address)
        await writer.wake((pod for pod in decided.wake if (pod.uid, generation) not in memory.woken), generation)
        memory.woken = frozenset((pod.uid, generation) for pod in decided.wake)
        await Followers(self.jobs, self.services).step(job, dataclasses.replace(state, status=status), address)
        await self.chunks.delete_unused(job.table)
        if decided.requeue:
            await self._requeue(job, decided.requeue)

    async def _requeue(self, job: Job, requeue: Requeue) -> None:
        self.queue.add(job.key, kueue.PAUSE_SECONDS)  # Workloads are not watched.
        if problem := await kueue.evict(self.client, job.workload, requeue):
            message = f"Kueue cannot be made to place the job again: {problem}. Delete the job, and create it again."
            self.events.record(job.workload, Reason.FAILED_UPDATE, job.event_message(message), warning=True)

    async def _act_on_diagnosis(self, job: Job, before: Diagnosis | None) -> None:
        if (diagnosis := job.table.status.diagnosis) is None:
            return None
        if failure.is_news(diagnosis, before):
            self.events.record(job.workload, Reason.DIAGNOSED, diagnosis.message, warning=True)
        if diagnosis.final and job.gang.info.retries_can_stop:
            try:
                patched = await retries.stop(self.client, job.workload)
            except ApiError as error:
                return _log.warning("%s keeps its retries: %s", job.key, error)
            self.jobs.workloads.put(job.ref, patched)
            message = f"spec.backoffLimit is now 0. {failure.why_final(diagnosis)}"
            self.events.record(job.workload, Reason.RETRIES_STOPPED, message, warning=True)

    def _state(self, job: Job, volumes: Resolved) -> State:
        status = job.table.status
        names = {pod.node or "" for pod in job.pods} | {allocation.node for allocation in status.pods}
        names.update(pod.kueue.node for pod in job.pods if pod.kueue and pod.kueue.node)
        names.update(status.plan.nodes if status.plan else ())
        return State(
            gang=job.gang,
            pods=job.pods,
            npu_nodes=self.cache.npu_nodes_named(names),
            nodes=self.cache.nodes_named(names),
            status=status,
            table_uid=job.table.uid,
            scheduling=self.scheduler.result(job.key, job.table.uid),
            now=int(time.time()),
            limits=self.limits,
            avoided_by_siblings=self.cache.avoided_by_siblings(job.key, job.ref),
            volumes=volumes,
            claims=self.claims.of(job.key, job.pods, status.plan.nodes if status.plan else ()),
            preemption=self.preemption.state_of(job),
            leading_since=self._leading_since,
            outage=self.cache.outage,
            quota_wait=job.quota_wait,
            lacks_chunks=self.chunks.are_missing(job.table),
            reports=self.cache.reports_on(status.pods) if status.attempt or any(p.supervised for p in job.pods) else {},
        )

    def _new_memory(self) -> _Memory:
        config_map = ConfigMapSync(self.client, self.events, self.cache.tables, self.limits.bind_seconds / 2)
        status = StatusWriter(self.jobs.tables, self.events, self.queue.add)
        return _Memory(status, config_map if self.fills_config_maps else None)
