"""Runs AscendJobs in place of MindCluster's operator, and stands down while that one is there."""

import asyncio
import dataclasses
import logging
import time
from collections import defaultdict
from typing import Any

from a5_operator.api.meta import Json
from a5_operator.api.reasons import Reason as EventReason
from a5_operator.ascendjob import lifecycle, members, names, objects, validation
from a5_operator.ascendjob.lifecycle import Step
from a5_operator.ascendjob.members import Member
from a5_operator.ascendjob.model import Job, Role, Slot
from a5_operator.ascendjob.status import Reason, State, Status, Transition
from a5_operator.ascendjob.variables import Address
from a5_operator.controller import metrics
from a5_operator.controller.claim_templates import ClaimTemplates
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import ApiError, Client, Query
from a5_operator.kube.events import Recorder
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.kinds import Kind
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.workloads import adapters, pod_claims
from a5_operator.workloads.info import Ref

ASCEND_JOB = Kind(names.API_VERSION, "ascendjobs")
_log = logging.getLogger(__name__)
_WORKERS = 4
_TEMPLATE_SECONDS = 5
"""How often a job looks for a ResourceClaimTemplate that is missing."""
_UPSTREAM_LABELS = "app=controller-manager"
_UPSTREAM_PREFIX = "ascend-operator-manager"


async def run(client: Client, events: Recorder, tables: Informer[RankTableInfo], templates: ClaimTemplates) -> None:
    controller = _Controller(client, events, tables, templates)
    informers: list[Informer[Any]] = [controller.upstream_pods, controller.jobs, controller.pods]
    async with asyncio.TaskGroup() as tasks:
        for informer in informers:
            tasks.create_task(informer.run(client))
        for informer in informers:
            await informer.has_synced.wait()
        await controller.queue.run(controller.reconcile, _WORKERS)


def _upstream_name(pod: Json) -> str:
    """Empty unless it is a live pod of MindCluster's operator. Its label alone is a common one."""
    namespace, name = Key.of(pod)
    live = (pod.get("status") or {}).get("phase") not in ("Succeeded", "Failed")
    return f"{namespace}/{name}" if live and name.startswith(_UPSTREAM_PREFIX) else ""


class _Controller:
    def __init__(
        self, client: Client, events: Recorder, tables: Informer[RankTableInfo], templates: ClaimTemplates
    ) -> None:
        self.templates = templates
        self.client = client
        self.events = events
        self.tables = tables
        self.queue = metrics.work_queue()
        self.jobs = Informer(Query(ASCEND_JOB), validation.read, self._on_job)
        ours = Query(kinds.POD, labels=f"{names.OPERATOR}={names.OPERATOR_NAME}")
        self.pods = Informer(ours, members.parse, self._on_pod)
        self.upstream_pods = Informer(Query(kinds.POD, labels=_UPSTREAM_LABELS), _upstream_name, self._on_upstream)
        self._upstream = ""
        self._pods_of: dict[Key, dict[str, Member]] = defaultdict(dict)
        self._warned: dict[str, str] = {}
        """The standing warning for each job's UID, so that it makes one Event."""

    def _on_job(self, old: Job | None, new: Job | None) -> None:
        if old is not None and (new is None or new.uid != old.uid):
            self._warned.pop(old.uid, None)
        if new is not None:
            self.queue.add(Key.of(new.body))

    def _on_pod(self, old: Member | None, new: Member | None) -> None:
        if old is not None:
            key = Key(old.namespace, old.job_name)
            del self._pods_of[key][old.name]
            if not self._pods_of[key]:
                del self._pods_of[key]
            self.queue.add(key)
        if new is not None:
            key = Key(new.namespace, new.job_name)
            self._pods_of[key][new.name] = new
            self.queue.add(key)

    def _on_upstream(self, _old: str | None, _new: str | None) -> None:
        before, self._upstream = self._upstream, next(filter(None, self.upstream_pods.values()), "")
        if self._upstream and not before:
            _log.warning("Leaving AscendJobs alone while MindCluster's operator runs (pod %s).", self._upstream)
        elif before and not self._upstream:
            _log.info("MindCluster's operator is gone. Taking over AscendJobs.")
            for key in self.jobs:
                self.queue.add(key)

    async def reconcile(self, key: Key) -> None:
        if (job := self.jobs.get(key)) is None:
            return None  # The garbage collector takes its pods and Service.
        if self._upstream:
            words = f"a5-operator leaves AscendJobs to MindCluster's operator until its pod {self._upstream} is gone."
            return self._warn(job, "StandingDown", "" if job.status.conditions else words)
        if (job := await self._with_claims(key, job)) is None:
            return self.queue.add(key, _TEMPLATE_SECONDS)
        now = time.time()
        table = self.tables.get(Key(key.namespace, adapters.table_name(Ref(names.API_VERSION, "AscendJob", key.name))))
        step = lifecycle.decide(job, list(self._pods_of.get(key, {}).values()), now, table.status if table else None)
        if step.wake_at is not None:
            self.queue.add(key, step.wake_at - now)
        if (step.create or step.delete or step.delete_job) and not await self._is_current(key, job):
            return self.queue.add(key, 0.5)
        self._warn(job, "InvalidSpec", step.warning)
        await self._take(key, job, step, now)

    async def _with_claims(self, key: Key, job: Job) -> Job | None:
        """Counts the NPUs of the roles' claims. None while a template is missing and the job has no pods."""
        if not self.templates.enabled or job.status.end or not pod_claims.sources(job.body):
            return job
        pods = sorted(
            (pod for pod in self._pods_of.get(key, {}).values() if pod.job_uid == job.uid), key=lambda pod: pod.created
        )
        # A template that is deleted or made again must not change the shape of a job that has its pods.
        known = {**await self.templates.read(job.body), **pod_claims.admitted_with(pod.claim_record for pod in pods)}
        body = pod_claims.resolved(job.body, known)
        source = next(filter(None, (pod_claims.missing(each, known) for each in pod_claims.templates(body))), None)
        if source and not pods:
            message = f"{pod_claims.waiting_message(source, key.namespace or '')}."
            self._warn(job, EventReason.MISSING_CLAIM_TEMPLATE, message)
            return None
        return dataclasses.replace(validation.read(body), body=job.body)

    async def _is_current(self, key: Key, job: Job) -> bool:
        """The two watches run apart: pods may be seen to go before their job is seen to end or go."""
        if (live := await self.client.get(ASCEND_JOB, key.name, key.namespace)) is None:
            return False
        self.jobs.put(live)
        return (
            bool(live["metadata"]["resourceVersion"] == job.body["metadata"]["resourceVersion"]) and not self._upstream
        )

    async def _take(self, key: Key, job: Job, step: Step, now: float) -> None:
        body = job.body
        if step.attempt not in (None, job.retries):
            # With the resourceVersion in it, no retry is spent on an outdated view.
            version = {"resourceVersion": body["metadata"]["resourceVersion"]}
            patch = {"metadata": version | {"annotations": {names.RETRIES: str(step.attempt)}}}
            self.jobs.put(body := await self.client.patch(ASCEND_JOB.path(*key), patch))
        reason = Reason.SERVICE_REFUSED
        try:
            if step.create:
                leader = await self._serve(job, job.leader) if job.leader else None
                reason = Reason.POD_REFUSED
                await self._create_pods(job, step, leader)
        except ApiError as error:
            refusal = Transition(State.CREATED, reason, str(error))
            await self._write_status(body, job.status, step.status(job.status, now, refusal))
            raise  # The queue tries again, ever less often.
        await self._write_status(body, job.status, step.status(job.status, now))
        if job.status.end:
            # Before the leader, since that pod is all that says there may be a Service.
            for pod in (pod for pod in step.delete if pod.role != names.WORKER):
                await self._delete_service(job, pod)
        await parallel.run(map(self._delete_pod, step.delete))
        if step.delete_job:
            await self.client.delete(ASCEND_JOB.path(*key), job.uid, propagationPolicy="Background")

    async def _serve(self, job: Job, leader: Role) -> Address:
        wanted = objects.service(job, leader)
        key = Key.of(wanted)
        stored = await self.client.get(kinds.SERVICE, key.name, key.namespace)
        if stored is not None and _owns(job, stored):
            return objects.address_of(stored)
        # An earlier job's is replaced. Anyone else's stays, and the API server says that the name is taken.
        if stored is not None and stored["metadata"].get("labels", {}).get(names.OPERATOR) == names.OPERATOR_NAME:
            await self.client.delete(kinds.SERVICE.path(*key), stored["metadata"]["uid"])
        return objects.address_of(await self.client.create(kinds.SERVICE, wanted))

    async def _delete_service(self, job: Job, leader: Member) -> None:
        stored = await self.client.get(kinds.SERVICE, leader.name, leader.namespace)
        if stored is not None and _owns(job, stored):
            await self.client.delete(kinds.SERVICE.path(leader.namespace, leader.name), stored["metadata"]["uid"])

    async def _create_pods(self, job: Job, step: Step, leader: Address | None) -> None:
        async def create(slot: Slot) -> None:
            # A large job takes seconds, in which it may be deleted.
            if (known := self.jobs.get(Key.of(job.body))) and known.uid == job.uid and not self._upstream:
                self.pods.put(await self.client.create(kinds.POD, objects.pod(job, slot, step.attempt or 0, leader)))

        # One goes alone, so that a refusal costs one request and keeps its words.
        await create(step.create[0])
        await parallel.run(map(create, step.create[1:]))

    async def _delete_pod(self, pod: Member) -> None:
        if deleted := await self.client.delete(kinds.POD.path(pod.namespace, pod.name), pod.uid):
            self.pods.put(deleted)

    async def _write_status(self, body: Json, old: Status, new: Status) -> None:
        if new == old:
            return
        self.jobs.put(await self.client.update(ASCEND_JOB, body | {"status": new.json_object()}, "status"))
        for condition in new.conditions:
            if condition.status == "True" and condition not in old.conditions:
                _log.info("AscendJob %s/%s: %s: %s", *Key.of(body), condition.reason, condition.message)
                self.events.record(body, condition.reason, condition.message, condition.warns)

    def _warn(self, job: Job, reason: str, message: str) -> None:
        told = self._warned.pop(job.uid, "")
        if message:
            self._warned[job.uid] = message
            if message != told:
                self.events.record(job.body, reason, message, warning=True)


def _owns(job: Job, body: Json) -> bool:
    return any(owner["uid"] == job.uid for owner in body["metadata"].get("ownerReferences", ()))
