"""Turns a workload and its pods into a gang, and stores what it asks for in the spec of its RankTable.

`gang.Reconciler` calls this first in each run for a job. It makes and removes RankTables, and decides nothing else.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import Phase, RankTableStatus
from a5_operator.api.reasons import Reason
from a5_operator.controller import kueue, launchers, ranktables, ray, workloads
from a5_operator.controller.cache import Cache
from a5_operator.controller.groups import Groups
from a5_operator.controller.quota_obstacles import RECHECK_SECONDS
from a5_operator.controller.quotas import QuotaQueues
from a5_operator.controller.wakeups import Wakeups
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import ApiError
from a5_operator.kube.events import Recorder
from a5_operator.kube.informer import Key
from a5_operator.lifecycle import planning, quota_queue, spec
from a5_operator.lifecycle.state import Limits, degraded, finished, not_ready
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.workloads import adapters, pod_claims
from a5_operator.workloads.adapters.group import POD_GROUP
from a5_operator.workloads.gang import Gang
from a5_operator.workloads.info import Adapter, Ref
from a5_operator.workloads.pods import Pod

_STRANDED_SECONDS = 30
"""A pod whose owners lead to no workload is reported after this long. Until then, a watch may only be behind."""
_MAX_WARNED_PODS = 16


class Job(NamedTuple):
    key: Key
    ref: Ref
    workload: Json
    gang: Gang
    pods: list[Pod]
    table: RankTableInfo
    quota_wait: quota_queue.Wait | None = None

    def event_message(self, message: str) -> str:
        """Events are recorded on the workload, so they name the RankTable where it may have several."""
        return f"RankTable {self.key.name}: {message}" if self.ref.part else message


@dataclass
class Jobs:
    cache: Cache
    workloads: workloads.Workloads
    tables: ranktables.RankTableClient
    events: Recorder
    enqueue: Callable[[Key, float], None]
    limits: Limits
    quotas: QuotaQueues
    replace_volcano: bool = False
    _terminating_since: dict[Key, float] = field(default_factory=dict)
    _empty_since: dict[Key, float] = field(default_factory=dict)
    _stranded_since: dict[Key, float] = field(default_factory=dict)
    _reported: dict[Key, set[str]] = field(default_factory=dict)

    @functools.cached_property
    def _group_sizes(self) -> kueue.GroupSizes:
        return kueue.GroupSizes(self.tables.client, self.workloads.claim_templates)

    @functools.cached_property
    def _groups(self) -> Groups:
        return Groups(self.cache, self.workloads, self.events, self.replace_volcano)

    @functools.cached_property
    def _wakeups(self) -> Wakeups:
        return Wakeups(self.tables.client, self.enqueue)

    async def sync(self, key: Key) -> Job | None:
        """Returns the job, with its RankTable made or brought up to date. None if there is nothing to decide."""
        job = await self._sync(key)
        # An earlier run has marked these. Some have left their workload, so nothing else would delete them.
        members = {pod.uid for pod in job.pods} if job else set()
        left = [pod for pod in self.cache.pods_of(key) if pod.awaits_deletion and pod.uid not in members]
        await parallel.run(map(self._delete, left))
        if job is None:
            self.quotas.note_table(key)
            self._wakeups.forget(key)
            return None
        await self._groups.report_ignored(key, job.workload, job.pods, job.table)
        wait = await self.quotas.wait_of(key)
        if wait or (job.table.spec and job.table.spec.quota and job.table.spec.quota.obstacle):
            self.enqueue(key, RECHECK_SECONDS)
        is_refused = job.table.status.has_reason(*quota_queue.REASONS)
        await self._wakeups.step(key, job.ref, job.workload, is_refused, self.quotas.missing_pods(key))
        return job._replace(quota_wait=wait)

    async def _delete(self, pod: Pod) -> None:
        if deleted := await self.tables.client.delete(kinds.POD.path(pod.namespace, pod.name), pod.uid):
            self.cache.pods.put(deleted)

    async def _sync(self, key: Key) -> Job | None:
        candidates, table = self.cache.pods_of(key), self.cache.tables.get(key)
        ref = spec.claimed_ref(key.name, candidates, table)
        if ref is None or (adapter := adapters.of(ref)) is None:
            self._forget(key)
            return None
        workload, pods = await self._workload_and_pods(key, ref, candidates)
        await self._report_stranded_pods(key, ref, candidates, pods, table if workload is None else None)
        if workload is None:
            # The garbage collector takes a table that has an owner, with its chunks and its Service.
            if table and not table.owner_uids and all(pod.deleting for pod in candidates):
                await self._retire(key, table, candidates)
            return None
        self._terminating_since.pop(key, None)
        self._empty_since.pop(key, None)

        if not ref.is_pods:
            ref = ref._replace(name=workload["metadata"]["name"])
        adapter, pods = await ray.arrange(self.tables.client, self.cache, adapter, ref, workload, pods, table)
        is_left_over = table is not None and spec.is_left_over(table, ref, workload, pods)
        gang, pods = await self._gang(key, ref, adapter, workload, pods, None if is_left_over else table)
        if all(pod.deleting for pod in pods):
            # Orphaned pods may still run with the table, and this workload is about to adopt them.
            in_use = table and any(pod.table_uid == table.uid and not pod.deleting for pod in candidates)
            if table and not gang.info.lasting and not in_use:
                await self._retire(key, table, pods)
            if table is None or is_left_over or not gang.info.lasting:
                return None
        try:
            table = await self._store(key, ref, workload, gang, table, is_left_over)
        except ApiError as error:
            if error.status not in ranktables.PASSING_FAILURES:
                self.events.record(workload, Reason.FAILED_UPDATE, f"The RankTable cannot be stored: {error}", True)
            raise
        if table is None:
            return None
        # A group's earlier runs may have left their pods.
        pods = [pod for pod in pods if not (ref.is_pods and pod.finished and pod.table_uid != table.uid)]
        # A Job lets go of a pod whose selector labels we have taken off, but the pod has its NPUs until it is gone.
        if not ref.is_pods:
            pods += [pod for pod in candidates if pod.owner is None and pod.deleting and pod.table_uid == table.uid]
        return Job(key, ref, workload, await self._with_launcher(key, workload, gang), pods, table)

    async def _gang(
        self, key: Key, ref: Ref, adapter: Adapter, workload: Json, pods: list[Pod], table: RankTableInfo | None
    ) -> tuple[Gang, list[Pod]]:
        """Also returns the pods that concern it. A group has no use for the spare ones of a rollout."""
        if adapter is not POD_GROUP:
            gang = spec.gang_of(adapter, workload, ref, key.name, pods, table)
            # Without a role's template the gang would start without that role. One that has started goes on.
            has_started = table is not None and spec.last_good_settings(table) is not None
            if not has_started and (source := self.workloads.claim_templates.missing(key, workload)):
                gang = dataclasses.replace(gang, problem=f"{pod_claims.waiting_message(source, gang.namespace)}.")
            return gang, pods
        group = await self._groups.resolve(key, ref.name, workload, pods, table)
        gang = spec.gang_of(adapter, _with_size(workload, group.size), ref, key.name, group.pods, table)
        problem = group.problem or gang.problem
        return dataclasses.replace(gang, members=group.members, advice=group.advice, problem=problem), group.pods

    async def _with_launcher(self, key: Key, workload: Json, gang: Gang) -> Gang:
        if (launcher := gang.info.restart.launcher) is None:
            return gang
        body = await self.workloads.job_below(key, workload, launcher.name)
        restart = dataclasses.replace(gang.info.restart, launcher=launchers.found_in(body) if body else None)
        return dataclasses.replace(gang, info=dataclasses.replace(gang.info, restart=restart))

    async def _workload_and_pods(self, key: Key, ref: Ref, candidates: list[Pod]) -> tuple[Json | None, list[Pod]]:
        if ref.is_pods:
            # There is no workload, so the oldest pod stands for one.
            live = (pod for pod in candidates if pod.manifest and not pod.deleting)
            first = min(live, key=lambda pod: (pod.finished, pod.created, pod.name), default=None)
            body = workloads.unpack(first.manifest) | {"apiVersion": "v1", "kind": "Pod"} if first else None
            return body and await self._group_sizes.with_size(key, body), candidates
        try:
            workload, lineages = await self.workloads.of_job(key, ref, {pod.owner for pod in candidates if pod.owner})
        except ApiError as error:
            if error.status == 403:
                self._warn(key, candidates, f"{ref.kind} {ref.name} cannot be read, so this pod waits: {error}")
            raise
        # A pod that has lost its owner may be the first sign of the workload's deletion.
        has_orphan = any(pod.owner is None and not pod.deleting for pod in candidates)
        if workload and has_orphan and not await self._still_exists(workload, ref):
            return None, []
        pods = [_with_leader(pod, lineages[pod.owner]) for pod in candidates if pod.owner in lineages]
        return workload and await self.workloads.claim_templates.for_job(key, workload, pods), pods

    async def _store(
        self, key: Key, ref: Ref, workload: Json, gang: Gang, table: RankTableInfo | None, is_left_over: bool
    ) -> RankTableInfo | None:
        owners = [] if ref.is_pods else [meta.owner_reference(workload)]
        quota = await self.quotas.demand(key, gang, None if is_left_over else table)
        if table is None:
            return await self.tables.create(key, spec.of(gang, ref, None, quota), owners)
        # A table that has lost its owner may be the first sign of the workload's deletion.
        if owners and owners[0]["uid"] not in table.owner_uids and not await self._still_exists(workload, ref):
            return None
        if is_left_over:
            await self.tables.delete(table)
            return await self.tables.create(key, spec.of(gang, ref, None, quota), owners)
        return await self.tables.update(table, spec.of(gang, ref, table, quota), owners)

    async def _still_exists(self, workload: Json, ref: Ref) -> bool:
        cached = workload["metadata"]
        live = await self.workloads.read(cached["namespace"], ref._replace(name=cached["name"]))
        return (
            live is not None
            and live["metadata"]["uid"] == cached["uid"]
            and "deletionTimestamp" not in live["metadata"]
        )

    async def _retire(self, key: Key, table: RankTableInfo, terminating: list[Pod]) -> None:
        """Removes the RankTable of a gang that has no pods left, once nothing needs it."""
        status, now, wait = table.status, time.monotonic(), await self.quotas.wait_of(key)
        if wait is None and status.has_reason(*quota_queue.REASONS):
            status = not_ready(status, Reason.WAITING_FOR_PODS, "The quota now has room for the group's pods.")
            table = await self.tables.update_status(table, status)
            self._empty_since.pop(key, None)
        if seconds := spec.seconds_to_await_pods(table, self.limits):
            # A pod on a lost node terminates for ever, and must not hold the group's other nodes that long.
            # One that has ended may stay for a finalizer, as Kueue's do, and is as good as gone.
            is_ending = not all(pod.finished for pod in terminating)
            if is_ending and now - self._terminating_since.setdefault(key, now) < planning.DESERTED_SECONDS:
                self._empty_since.pop(key, None)
            seconds -= now - self._empty_since.setdefault(key, now)
        if seconds > 0:
            if wait:
                status = not_ready(status, *wait)
            elif status.phase is Phase.READY or status.has_reason(Reason.WAITING_FOR_CAPACITY) or _lacks_some(status):
                message = "The group's pods were deleted. Its plan and its place in the queue are kept for new ones."
                status = not_ready(status, Reason.WAITING_FOR_PODS, message)
        elif (seconds := max(status.avoided.values(), default=0) - time.time()) > 0:
            # The workload's other gangs learn from this table which nodes to avoid.
            status = finished(status, "The pods are gone.")
        else:
            return await self.tables.delete(table)
        await self.tables.update_status(table, status)
        self.enqueue(key, seconds)

    async def _report_stranded_pods(
        self, key: Key, ref: Ref, candidates: list[Pod], members: list[Pod], ownerless: RankTableInfo | None
    ) -> None:
        """Tells why gated pods that belong to no workload wait. `ownerless` is the table, if the workload is gone."""
        uids = {pod.uid for pod in members}
        stranded = [pod for pod in candidates if pod.gated and not pod.deleting and pod.uid not in uids]
        if not stranded:
            self._stranded_since.pop(key, None)
            self._reported.pop(key, None)
            return None
        waited = time.monotonic() - self._stranded_since.setdefault(key, time.monotonic())
        is_certain = all(pod.owner is None for pod in stranded) or (ownerless and not ownerless.owner_uids)
        if not is_certain and waited < _STRANDED_SECONDS:
            return self.enqueue(key, _STRANDED_SECONDS - waited)
        # A Job that is made again has a new selector, so it adopts nothing.
        adoption = f", or create the {ref.kind} again" if ref.api_version == "apps/v1" else ""
        message = (
            f"{ref.kind} {ref.name} was deleted, or no longer controls these pods, so they cannot start. "
            f"Delete them{adoption}."
        )
        self._warn(key, stranded, message)
        if ownerless:
            await self.tables.update_status(ownerless, _with_stranded_pods(ownerless.status, message))

    def _warn(self, key: Key, pods: list[Pod], message: str) -> None:
        """Records an Event once on each of the first gated pods, where there is no workload to record it on."""
        reported = self._reported.setdefault(key, set())
        for pod in [pod for pod in pods if pod.gated][:_MAX_WARNED_PODS]:
            if pod.uid not in reported:
                reported.add(pod.uid)
                self.events.record(pod.event_object, Reason.NO_WORKLOAD, message, warning=True)

    def _forget(self, key: Key) -> None:
        self.workloads.forget(key)
        self._group_sizes.forget(key)
        self._groups.forget(key)
        for memory in (self._terminating_since, self._empty_since, self._stranded_since, self._reported):
            memory.pop(key, None)


def _with_size(pod: Json, size: int | None) -> Json:
    """The pod that stands for a group, as if it stated this size."""
    annotations = (pod["metadata"].get("annotations") or {}) | {keys.PODS: str(size)}
    return pod | {"metadata": pod["metadata"] | {"annotations": annotations}} if size else pod


def _lacks_some(status: RankTableStatus) -> bool:
    """Whether the status is from the moment when only some of a running group's pods had been deleted."""
    return status.has_reason(Reason.WAITING_FOR_PODS) and status.plan is not None


def _with_stranded_pods(status: RankTableStatus, message: str) -> RankTableStatus:
    if status.phase is not Phase.READY:
        return not_ready(status, Reason.INVALID_WORKLOAD, message)
    # Containers of pods that run on must still be able to restart, which takes a Ready table.
    return degraded(status, Reason.INVALID_WORKLOAD, f"New pods are gated. {message}")


def _with_leader(pod: Pod, lineage: workloads.Lineage) -> Pod:
    """A LeaderWorkerSet's worker ends with the leader pod that is among its owners."""
    leader = next((owner for owner in lineage if owner.kind == "Pod"), None)
    return dataclasses.replace(pod, member=dataclasses.replace(pod.member, leader=leader.uid)) if leader else pod
