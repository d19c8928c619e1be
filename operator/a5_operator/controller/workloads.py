"""Watches workloads, and the objects between them and their pods.

A workload need not carry our label, so no selector finds ours. Each kind is therefore watched only in the namespaces
where a labelled pod has named it. Other namespaces, and kinds that are not installed, cost nothing.
"""

import asyncio
import functools
import marshal
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from async_lru import alru_cache

from a5_operator.api.meta import Json
from a5_operator.controller.claim_templates import ClaimTemplates
from a5_operator.kube.client import ApiError, Client, Query, ignoring
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.kinds import Kind
from a5_operator.workloads import adapters, pods, trainjob
from a5_operator.workloads.info import JOB_OWNER, Adapter, Owner, OwnerKind, Ref, group_of

Lineage = tuple[Owner, ...]
"""A pod's controller, that one's controller, and so on up to the workload."""

_MAX_LINEAGE = 4
"""A LeaderWorkerSet's worker has the longest: its StatefulSet, the leader, the leader's StatefulSet and the set."""
_CUT_NAME_LENGTH = 240
"""Kubernetes shortens a Deployment's name to about this length in the names of its ReplicaSets."""
_IDLE_SECONDS = 600
_BURST_SECONDS = 2
"""The pods that one controller makes within this time share one read of their workload."""
_MAX_RECENT_READS = 4096


def pack(body: Json) -> bytes:
    """Most watched objects are never read. Packed, they take a tenth of the memory, however deep they nest."""
    metadata = {
        key: value for key, value in body["metadata"].items() if key not in ("managedFields", "resourceVersion")
    }
    return marshal.dumps(body | {"metadata": metadata}, 2)  # Only this version gives equal bytes for equal objects.


def unpack(packed: bytes) -> Json:
    body: Json = marshal.loads(packed)
    return body


class _Object(NamedTuple):
    name: str
    uid: str
    controller: Owner | None
    packed: bytes

    @classmethod
    def parse(cls, kind: OwnerKind, body: Json) -> "_Object":
        # The items of a list do not say what they are.
        metadata, typed = body["metadata"], body | {"apiVersion": kind.api_version, "kind": kind.kind}
        return cls(metadata["name"], metadata["uid"], Owner.of(metadata), pack(typed))


@dataclass
class _Watch:
    informer: Informer[_Object]
    task: asyncio.Task[None]
    used_at: float
    jobs: dict[str, set[Key]]
    """For the name of each object, the jobs that have asked for it."""


class Workloads:
    def __init__(self, client: Client, dra: bool = False) -> None:
        self.on_change: Callable[[Key], None] = lambda _key: None
        """Gets each job that has asked for an object that has now changed, come or gone."""
        self.claim_templates = ClaimTemplates(client, dra)
        self._client = client
        self._watches: dict[tuple[OwnerKind, str], _Watch] = {}
        self._asked_by: dict[Key, set[tuple[OwnerKind, str]]] = defaultdict(set)
        self._lineages: dict[Key, dict[Owner, Lineage]] = {}
        self._read_for_new_pods = alru_cache(_MAX_RECENT_READS, ttl=_BURST_SECONDS)(self._read_above)
        self._read_train_job_once = alru_cache(_MAX_RECENT_READS, ttl=_BURST_SECONDS)(self._read_train_job)

    async def run(self) -> None:
        """Ends the watches that nothing needs any more, and all of them when it is cancelled."""
        try:
            while True:
                await asyncio.sleep(_IDLE_SECONDS / 10)
                for key, watch in list(self._watches.items()):
                    if not watch.jobs and time.monotonic() - watch.used_at > _IDLE_SECONDS:
                        self._watches.pop(key).task.cancel()
        finally:
            for watch in self._watches.values():
                watch.task.cancel()

    async def of_job(self, job: Key, ref: Ref, owners: set[Owner]) -> tuple[Json | None, dict[Owner, Lineage]]:
        """The job's workload, unless it is gone or being deleted, and the lineages of the owners that lead to it.

        They are matched by UID, since a workload may be made again under its name while its old pods linger.
        """
        known, lineages = self._lineages.get(job, {}), {}
        for owner in owners:
            # An owner may go before its pods do, and then its last known lineage counts.
            if lineage := await self._trace(job, ref, owner) or known.get(owner):
                lineages[owner] = lineage
        self._lineages[job] = lineages
        name = next((lineage[-1].name for lineage in lineages.values()), ref.name)
        found = await self._get(job, _kind_of(ref), name)
        if found is None or (workload := unpack(found.packed))["metadata"].get("deletionTimestamp"):
            return None, {}
        workload = await self._with_train_job(workload, job)
        return workload, {owner: lineage for owner, lineage in lineages.items() if lineage[-1].uid == found.uid}

    async def job_below(self, job: Key, workload: Json, name: str) -> Json | None:
        """The batch Job of this name, if the workload controls it."""
        found = await self._get(job, JOB_OWNER, name)
        if found is None or found.controller is None or found.controller.uid != workload["metadata"]["uid"]:
            return None
        return unpack(found.packed)

    async def named(self, job: Key, kind: OwnerKind, name: str) -> Json | None:
        found = await self._get(job, kind, name)
        return unpack(found.packed) if found else None

    async def all_of(self, job: Key, kind: OwnerKind) -> list[Json]:
        """All objects of this kind in the job's namespace. The empty name stands for any."""
        await self._get(job, kind, "")
        return [unpack(found.packed) for found in self._watch(kind, job.namespace or "").informer.values()]

    async def of_new_pod(self, body: Json) -> Json | None:
        """For the webhook, which must not wait for a list, nor trust a watch that may be behind the pod."""
        pod, namespace = pods.metadata_of(pods.with_made_by(body)["metadata"]), body["metadata"].get("namespace", "")
        ref = adapters.membership(pod).ref._replace(part="")
        if ref.is_pods or pod.owner is None:
            return None
        informer = self._watch(_kind_of(ref), namespace).informer
        found = informer.get(Key(namespace, ref.name))
        if found and found.uid == pod.owner.uid and _runs_as_submitted(cached := unpack(found.packed)):
            return cached
        if (workload := await self._read_for_new_pods(namespace, ref, pod.owner)) is None:
            return None
        # The watch is now at least as far as that read.
        found = informer.get(Key.of(workload))
        newest = unpack(found.packed) if found and found.uid == workload["metadata"]["uid"] else workload
        return await self._with_train_job(newest)

    async def read(self, namespace: str, ref: Ref) -> Json | None:
        """Reads the workload from the API server, for a step that a lagging watch must not cause."""
        workload = await self._client.get(_resource(_kind_of(ref)), ref.name, namespace)
        if workload is not None:
            self.put(ref, workload)
        return workload

    def put(self, ref: Ref, workload: Json) -> None:
        self._watch(_kind_of(ref), workload["metadata"]["namespace"]).informer.put(workload)

    def forget(self, *jobs: Key) -> None:
        for job in jobs:
            self._lineages.pop(job, None)
            self.claim_templates.forget(job)
            for kind, name in self._asked_by.pop(job, ()):
                asking = self._watches[kind, job.namespace or ""].jobs
                asking[name].discard(job)
                if not asking[name]:
                    del asking[name]

    def forget_all(self) -> None:
        self.on_change = lambda _key: None
        self.forget(*self._asked_by)
        self.claim_templates.forget_all()

    async def _with_train_job(self, workload: Json, job: Key | None = None) -> Json:
        """Without `job`, this is for the webhook. Any workload but a TrainJob's JobSet costs no request."""
        if (owner := trainjob.owner_of(workload)) is None:
            return workload
        key = Key(namespace := workload["metadata"]["namespace"], owner.name)
        try:
            found = await self._get(job, trainjob.KIND, owner.name) if job else None
            # The watch may be behind the JobSet's, and a plan must not be made without the TrainJob's settings.
            if (found is None or found.uid != owner.uid) and await self._read_train_job_once(namespace, owner):
                found = self._watch(trainjob.KIND, namespace).informer.get(key)
        except ApiError as error:
            if error.status != 403:
                raise
            return trainjob.unreadable(workload)
        return trainjob.merged(workload, unpack(found.packed)) if found and found.uid == owner.uid else workload

    async def _read_train_job(self, namespace: str, owner: Owner) -> bool:
        """Brings the watch at least as far as the API server. False if there is no such TrainJob."""
        if body := await self._client.get(_resource(trainjob.KIND), owner.name, namespace):
            self._watch(trainjob.KIND, namespace).informer.put(body)
        return body is not None

    async def _read_above(self, namespace: str, ref: Ref, owner: Owner) -> Json | None:
        if (workload := await self.read(namespace, ref)) is not None or owner.kind != "ReplicaSet":
            return workload
        # An orphaned ReplicaSet goes on making pods, and has a copy of its Deployment's annotations.
        replica_set = await self._client.get(Kind(owner.api_version, "replicasets"), owner.name, namespace)
        controller = replica_set and Owner.of(replica_set["metadata"])
        if controller and controller.name != ref.name and _is_workload(controller, ref):
            return await self.read(namespace, ref._replace(name=controller.name)) or replica_set
        return replica_set

    async def _trace(self, job: Key, ref: Ref, owner: Owner) -> Lineage:
        """Empty if the owners lead elsewhere, or if the watches do not have them yet."""
        between = {kind.kind: kind for kind in _adapter(ref).owners}
        lineage = [owner]
        while not _is_workload(last := lineage[-1], ref):
            if last.kind not in between or len(lineage) == _MAX_LINEAGE:
                return ()
            found = await self._get(job, between[last.kind], last.name)
            if found is None or found.uid != last.uid or found.controller is None:
                return ()
            lineage.append(found.controller)
        return tuple(lineage)

    async def _get(self, job: Key, kind: OwnerKind, name: str) -> _Object | None:
        watch = self._watch(kind, job.namespace or "")
        watch.jobs.setdefault(name, set()).add(job)
        self._asked_by[job].add((kind, name))
        with ignoring(404):  # The kind is not installed.
            await watch.informer.wait_for_list()
        return watch.informer.get(Key(job.namespace, name))

    def _watch(self, kind: OwnerKind, namespace: str) -> _Watch:
        if (kind, namespace) not in self._watches:
            jobs: dict[str, set[Key]] = {}
            query = Query(_resource(kind), namespace, kind.labels)
            informer = Informer(query, functools.partial(_Object.parse, kind), functools.partial(self._report, jobs))
            task = asyncio.create_task(informer.run(self._client))
            self._watches[kind, namespace] = _Watch(informer, task, 0, jobs)
        watch = self._watches[kind, namespace]
        watch.used_at = time.monotonic()
        return watch

    def _report(self, jobs: dict[str, set[Key]], old: _Object | None, new: _Object | None) -> None:
        for job in {job for each in (old, new) if each for name in (each.name, "") for job in jobs.get(name, ())}:
            self.on_change(job)


def _runs_as_submitted(workload: Json) -> bool:
    """Such a Job makes its pods because it was created, so no edit that the watch has yet to bring is their cause."""
    is_job = (workload["apiVersion"], workload["kind"]) == ("batch/v1", "Job")
    return is_job and workload["metadata"].get("generation") == 1 and not workload["spec"].get("suspend")


def _adapter(ref: Ref) -> Adapter:
    adapter = adapters.of(ref)
    assert adapter is not None
    return adapter


def _kind_of(ref: Ref) -> OwnerKind:
    return OwnerKind(ref.api_version, ref.kind, _adapter(ref).plural)


def _resource(kind: OwnerKind) -> Kind:
    return Kind(kind.api_version, kind.plural)


def _is_workload(owner: Owner, ref: Ref) -> bool:
    has_name = owner.name == ref.name or (len(ref.name) >= _CUT_NAME_LENGTH and owner.name.startswith(ref.name))
    return has_name and (group_of(owner.api_version), owner.kind) == (group_of(ref.api_version), ref.kind)
