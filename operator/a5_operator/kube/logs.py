"""Reads the logs of a job's pods, and what is needed to place their findings."""

import asyncio
import contextlib
import datetime
from collections.abc import Sequence

from a5_operator.api import keys
from a5_operator.api.ranktable import RankTable
from a5_operator.diagnosis import job, recorded
from a5_operator.diagnosis.attempt_log import AttemptScanner
from a5_operator.diagnosis.layout import Layout, PodPlace
from a5_operator.diagnosis.verdict import PodLog, Verdict
from a5_operator.errors import UserError
from a5_operator.kube import kinds, tables
from a5_operator.kube.client import ApiError, Client, Query
from a5_operator.kube.tables import JobName
from a5_operator.ranktable import pack
from a5_operator.workloads import pods
from a5_operator.workloads.pods import Pod

INCIDENT_SECONDS = 3600
"""Failures further apart are separate. A timeout may come half an hour after its cause."""
_TAIL_LINES = 5000
_MAX_BYTES = 32 * 2**20
_SECONDS = 10
_AT_ONCE = 32


class Reader:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def read(self, pod: Pod, since: float) -> tuple[PodLog, str | None]:
        """Returns the scanned log, and why it could not be read, if so. A restart before `since` does not count."""
        failure = pod.failure if pod.failure and pod.failure.ended_at >= since else None
        parameters = {"container": failure.container if failure else pod.container, "timestamps": "true"}
        parameters |= {"tailLines": str(_TAIL_LINES), "limitBytes": str(_MAX_BYTES)}
        parameters["previous"] = str(bool(failure and failure.restarted)).lower()
        # An error that the job survived long ago is no cause.
        parameters["sinceTime"] = datetime.datetime.fromtimestamp(max(since, 0), datetime.UTC).isoformat()
        log, error_message = AttemptScanner(pod.attempt), None
        try:
            stream = self._client.stream(kinds.POD.path(pod.namespace, pod.name, "log"), parameters)
            async with self._slots, asyncio.timeout(_SECONDS), contextlib.aclosing(stream):
                async for data in stream:
                    await asyncio.to_thread(log.feed, data)
        except (ApiError, TimeoutError) as error:
            error_message = str(error) or f"The log of pod {pod.name} took over {_SECONDS} s"
        # A pod that is told to end has not failed, whatever it exits with.
        if failure is None or (pod.deleting and not failure.restarted):
            return PodLog(pod.name, log.scanner.finish(), failed=False), error_message
        return PodLog(pod.name, log.scanner.finish(), True, failure.ended_at, failure.exit), error_message

    async def judge(self, table: RankTable, members: Sequence[Pod], pod_logs: Sequence[PodLog]) -> Verdict:
        status, data = table.status, None
        by_rank = {pod.rank_annotations.get(keys.POD_RANK): pod for pod in members}
        places, first = [], 0
        for rank, allocation in enumerate(status.pods):
            if (pod := by_rank.get(str(rank))) and pod.node == allocation.node:
                places.append(PodPlace(pod.name, allocation.node, first, allocation.physical_ids))
            first += len(allocation.physical_ids)
        # Without the table a verdict still names the pod and its node.
        with contextlib.suppress(UserError):
            if status.digest is not None:
                chunks = await tables.fetch_chunks(self._client, table)
                data = await asyncio.to_thread(pack.whole, chunks, status.size, status.digest)
        in_order = table.spec.table_variable
        return await asyncio.to_thread(
            lambda: job.judge(pod_logs, Layout.of(data, places, in_order), bool(status.digest))
        )


async def diagnose(client: Client, name: JobName, namespace: str) -> Verdict:
    table = await tables.find(client, name, namespace)
    if table is None:
        raise UserError(f"namespace {namespace} has no RankTable {name.name}. Pass its pods' logs as files instead")
    labelled = map(pods.parse, await client.items(Query(kinds.POD, namespace, keys.MANAGED_SELECTOR)))
    started = [pod for pod in labelled if pod.table_uid == table.metadata.uid and pod.phase != "Pending"]
    since = max((pod.failure.ended_at for pod in started if pod.failure), default=0) - INCIDENT_SECONDS
    # For each rank, take the last pod that failed, since its replacement has nothing to tell.
    started.sort(key=lambda pod: (bool(pod.failure and pod.failure.ended_at >= since), pod.created))
    members = list({pod.rank_annotations.get(keys.POD_RANK): pod for pod in started}.values())
    reader = Reader(client)
    results = await asyncio.gather(*(reader.read(pod, since) for pod in members))
    readable, stored = not all(error_message for _, error_message in results), table.status.diagnosis
    verdict = await reader.judge(table, members, [log for log, _ in results]) if readable else Verdict()
    verdict = recorded.with_hang(recorded.with_crash(verdict, table.status), table.status.interruptions)
    verdict = recorded.with_earlier_fault(recorded.with_faults(verdict, table.status.faults), stored)
    if not readable and verdict == Verdict():
        cause = results[0][1] if results else f"no pod of RankTable {table.metadata.name} has started, or is left"
        raise UserError(f"{cause}. The operator's last verdict: {stored.message}" if stored else str(cause))
    return verdict
