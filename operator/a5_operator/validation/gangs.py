"""Runs the gangs of one round as Jobs, and collects their outcomes."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.errors import counted
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import ApiError, Client, Query, ignoring
from a5_operator.kube.informer import Informer, Key
from a5_operator.placement import occupancy
from a5_operator.validation import jobs, results
from a5_operator.validation.jobs import Options, Pod
from a5_operator.validation.levels import Level
from a5_operator.validation.results import PodReport
from a5_operator.validation.rounds import Gang, Round
from a5_operator.validation.samples import Outcome

_POLL_SECONDS = 0.1
_PROGRESS_SECONDS = 15
_REMOVAL_SECONDS = 30
_REQUESTS_AT_ONCE = 16
_LOG_LIMITS = {"tailLines": "1000", "limitBytes": str(8 * 2**20)}


class Gangs:
    def __init__(self, client: Client, namespace: str, run: str, options: Options, say: Callable[[str], None]) -> None:
        self._client = client
        self._namespace = namespace
        self._run = run
        self._options = options
        self._say = say
        self._selector = f"{keys.VALIDATION}={run}"
        self._pods = Informer(Query(kinds.POD, namespace, self._selector), jobs.parse_pod, self._on_pod)
        self._tables = Informer(Query(kinds.RANK_TABLE, namespace), lambda body: occupancy.parse_table(body).status)
        self._pods_by_job: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._waits: dict[str, str] = {}
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """On exit, removes every Job of the run."""
        informers = (self._pods, self._tables)
        tasks = [asyncio.create_task(informer.run(self._client)) for informer in informers]
        try:
            for informer in informers:
                await informer.wait_for_list()
            yield
        except asyncio.CancelledError:
            self._say("Interrupted. Removing the Jobs and releasing the nodes.")
            raise
        finally:
            try:
                await self._remove_all()
            finally:
                for task in tasks:
                    task.cancel()

    async def run(self, current: Round) -> list[Outcome]:
        names = [f"validate-{self._run}-{current.number}-{index}" for index in range(len(current.gangs))]
        tasks = [
            asyncio.create_task(self._run_gang(name, current.level, gang))
            for name, gang in zip(names, current.gangs, strict=True)
        ]
        try:
            while pending := (await asyncio.wait(tasks, timeout=_PROGRESS_SECONDS))[1]:
                waits = Counter(self._waits.values())
                why = f" {waits.total():,} not started: {results.sentence(waits.most_common(1)[0][0])}" if waits else ""
                self._say(f"  {len(tasks) - len(pending):,} of {counted(len(tasks), 'gang')} done.{why}")
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old is not None:
            self._pods_by_job[old.job].pop(old.name, None)
        if new is not None:
            self._pods_by_job[new.job][new.name] = new

    async def _run_gang(self, name: str, level: Level, gang: Gang) -> Outcome:
        try:
            async with self._slots:
                job = await self._create(name, level, gang)
        except ApiError as error:
            return results.not_run(f"The Job could not be created: {error}")
        try:
            outcome = await self._start(name, len(gang)) or await self._finish(name, level, gang)
        except ApiError as error:
            outcome = results.not_run(f"The result could not be read: {error}")
        self._waits.pop(name, None)
        with contextlib.suppress(ApiError):  # The end of the run tries again.
            await self._remove(name, job["metadata"]["uid"])
        return outcome

    async def _create(self, name: str, level: Level, gang: Gang) -> Json:
        body = jobs.manifest(self._options, self._run, self._namespace, name, level, gang)
        if not gang[0].uses_claims:
            return await self._client.create(kinds.JOB, body)
        # Pods are refused while their template is missing, so it comes first. It then goes with the Job.
        kind, path = kinds.RESOURCE_CLAIM_TEMPLATE, kinds.RESOURCE_CLAIM_TEMPLATE.path(self._namespace, name)
        template = await self._client.create(kind, jobs.claim_template(self._run, self._namespace, name, gang[0]))
        try:
            job = await self._client.create(kinds.JOB, body)
            await self._client.patch(path, {"metadata": {"ownerReferences": [meta.owner_reference(job)]}})
        except BaseException:
            await self._client.delete(path, template["metadata"]["uid"])
            raise
        return job

    async def _start(self, name: str, size: int) -> Outcome | None:
        """Returns None once every pod has started. Until then nothing that goes wrong is held against the hardware."""
        began = since = none_started_at = time.monotonic()
        while True:
            pods = [pod for pod in self._pods_by_job[name].values() if not pod.deleting]
            if (started := sum(pod.started for pod in pods)) >= size:
                self._waits.pop(name, None)
                return None
            wait, now = jobs.why_not_started(pods, self._tables.get(Key(self._namespace, name))), time.monotonic()
            self._waits[name] = wait.message
            if wait.patience is None:
                since = now
            elif now >= since + wait.patience:
                return results.not_run(f"The gang cannot start. {wait.message}")
            # The pod that runs is using up its timeout, and would then fail as if the network were at fault.
            if not started:
                none_started_at = now
            elif now >= none_started_at + self._options.timeout / 2:
                return results.not_run(f"One pod waited half of --timeout for the other to start. {wait.message}")
            if now >= began + self._options.start_timeout:
                return results.not_run(f"The gang did not start in {self._options.start_timeout:,} s. {wait.message}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _finish(self, name: str, level: Level, gang: Gang) -> Outcome:
        nodes, deadline = [node.name for node in gang], time.monotonic() + self._options.run_seconds
        members = [pod for pod in self._pods_by_job[name].values() if pod.started and not pod.deleting]
        reports: dict[str, PodReport] = {}
        while time.monotonic() < deadline:
            for member in members:
                pod = self._pods_by_job[name].get(member.name)
                if pod is None or pod.deleting:
                    return results.not_run(f"Pod {member.name} on {member.node} was deleted before it had finished")
                if pod.finished and pod.node not in reports:
                    log = await self._log(pod)
                    if (report := results.parse(log)) is None:
                        last = pod.message or log.strip().rpartition("\n")[2] or "it printed nothing"
                        return results.not_run(f"On {pod.node}, the pod ended ({pod.reason}) without a report: {last}")
                    reports[pod.node] = report
            # After a fatal failure the other pod would only wait for its timeout.
            if len(reports) == len(nodes) or any(report.fatal for report in reports.values()):
                return results.outcome(level, nodes, reports)
            await asyncio.sleep(_POLL_SECONDS)
        return results.failed(level, nodes, f"The pods did not end in {self._options.run_seconds:,} s")

    async def _log(self, pod: Pod) -> str:
        stream = self._client.stream(kinds.POD.path(self._namespace, pod.name, "log"), _LOG_LIMITS)
        async with self._slots:
            return b"".join([data async for data in stream]).decode(errors="replace")

    async def _remove(self, name: str, uid: str) -> None:
        async with self._slots:
            await self._client.delete(kinds.JOB.path(self._namespace, name), uid, propagationPolicy="Background")

    async def _remove_all(self) -> None:
        with ignoring(403):  # Then no Job was made either.
            left = await self._client.items(Query(kinds.JOB, self._namespace, self._selector, metadata_only=True))
            await parallel.run(self._remove(job["metadata"]["name"], job["metadata"]["uid"]) for job in left)
        deadline = time.monotonic() + _REMOVAL_SECONDS
        while self._pods and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if self._pods:
            self._say(f"warning: {counted(len(self._pods), 'pod')} with the label {self._selector} still terminating")
