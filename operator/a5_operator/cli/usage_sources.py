"""Reads what `a5ctl usage` adds up, from the cluster or from Prometheus."""

import asyncio
import contextlib
import dataclasses
import datetime
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from a5_operator import documents
from a5_operator.api.npunode import NPUNodeStatus
from a5_operator.cli import common
from a5_operator.cli.prometheus import Prometheus
from a5_operator.errors import UserError, counted, listed
from a5_operator.kube import kinds, login, parallel
from a5_operator.kube.client import Client, Query, ignoring
from a5_operator.placement import occupancy
from a5_operator.usage import history, records
from a5_operator.usage.period import Period
from a5_operator.usage.records import HeldTime, Holder, JobTime
from a5_operator.usage.report import Record, Report
from a5_operator.workloads import needs, pod_claims, pods, shares
from a5_operator.workloads.pods import Pod

_SEE = "See docs/admins/monitoring.md"


class Found(NamedTuple):
    namespace: str | None
    records: list[Record]
    warnings: list[str]


def local_time(unix_time: int) -> str:
    return datetime.datetime.fromtimestamp(unix_time, datetime.UTC).astimezone().isoformat()


async def default_namespace(kubeconfig: Path | None, context: str | None) -> str:
    try:
        return (await login.find(kubeconfig, context)).namespace
    except UserError as error:
        raise UserError(f"give -n or -A, because the context's namespace is unknown: {error}") from None


async def from_cluster(client: Client, namespace: str | None, server: Prometheus | None, match: str) -> Found:
    scope = f"namespace {namespace}" if namespace else "all namespaces"
    with common.listing_rank_tables(f"you may not list both RankTables and pods in {scope}"):
        tables = [occupancy.parse_table(body) for body in await client.items(Query(kinds.RANK_TABLE, namespace))]
        holding, on_claims = await _pods_with_npus(client, namespace)
    reports = await _reports(client, {pod.node or "" for pod in (*holding, *on_claims) if pod.shares or not pod.npus})
    shares_per_npu = {node: each.sharing.shares_per_npu for node, each in reports.items() if each and each.sharing}
    holding += [_with_claimed_npus(pod, reports[pod.node or ""]) for pod in on_claims]
    holders = list(filter(None, (Holder.of(pod, shares_per_npu.get(pod.node or "")) for pod in holding)))
    now, found, warnings = time.time(), list[Record](), _uncounted_shares(holding, shares_per_npu)
    warnings += _uncounted_claims(on_claims, reports)
    for table in tables:
        namespace_of, name = table.body["metadata"]["namespace"], table.body["metadata"]["name"]
        if table.spec is None:
            warnings.append(f"RankTable {namespace_of}/{name} is malformed, and is left out.")
        elif spent := table.status.npu_seconds:
            found.append(JobTime(namespace_of, name, records.seconds_until(spent, now)))
    utilization = {}
    if server and holders:
        lifetimes = Period(min(int(now), *(holder.since for holder in holders)) - 1, int(now) + 1)
        async with server:
            utilization = history.mean_utilization(await _ask(server, history.utilization_queries(lifetimes, match)))
    found += [holder.held_time(now, utilization.get(holder.uid)) for holder in holders]
    return Found(namespace, found, warnings + (_unmeasured(found) + _from_server(server) if server else []))


async def _pods_with_npus(client: Client, namespace: str | None) -> tuple[list[Pod], list[Pod]]:
    """Returns the pods that say how many NPUs or shares they have, and the other live ones that have a claim."""
    counted_pods, on_claims = [], []
    async for page in client.pages(Query(kinds.POD, namespace, fields="spec.nodeName!=")):
        for body in page["items"]:
            if needs.lasting_npus(pod_claims.as_recorded(body)["spec"]) or shares.lasting(body["spec"]):
                counted_pods.append(pods.parse(body))
            elif body["spec"].get("resourceClaims") and not (pod := pods.parse(body)).finished:
                on_claims.append(pod)
    return counted_pods, on_claims


async def _reports(client: Client, nodes: Iterable[str]) -> dict[str, NPUNodeStatus | None]:
    """Has None for an NPUNode that is malformed or may not be read, and an empty report for a node without one."""
    found: dict[str, NPUNodeStatus | None] = dict.fromkeys(nodes)

    async def read(node: str) -> None:
        with ignoring(403):
            status = (await client.get(kinds.NPU_NODE, node) or {}).get("status") or {}
            with contextlib.suppress(UserError):
                found[node] = documents.validate(NPUNodeStatus, status)

    await parallel.run(map(read, list(found)))
    return found


def _with_claimed_npus(pod: Pod, report: NPUNodeStatus | None) -> Pod:
    """Only a labelled pod has a record of what its claim asks for."""
    held = (each.npus for each in (report.allocations if report else ()) if each.pod_uid == pod.uid)
    return dataclasses.replace(pod, npus=sum(map(len, held)))


def _uncounted_claims(on_claims: Iterable[Pod], reports: Mapping[str, NPUNodeStatus | None]) -> list[str]:
    names = [f"{pod.namespace}/{pod.name}" for pod in on_claims if reports[pod.node or ""] is None]
    if not names:
        return []
    return [
        f"HELD leaves out {counted(len(names), 'pod')} with a claim that may be for NPUs: {listed(names, 3)}. That "
        "needs the right to get NPUNodes, or --since."
    ]


def _uncounted_shares(holding: Iterable[Pod], shares_per_npu: Mapping[str, int]) -> list[str]:
    names = [f"{pod.namespace}/{pod.name}" for pod in holding if pod.shares and pod.node not in shares_per_npu]
    if not names:
        return []
    return [
        f"HELD leaves out {counted(len(names), 'pod')} with a share of unknown size: {listed(names, 3)}. Either you "
        "may not get NPUNodes, or the node shares no NPU any more. --since reads the size from Prometheus."
    ]


async def from_prometheus(server: Prometheus, period: Period, match: str, namespace: str | None) -> Found:
    coverage = history.Coverage(period)
    async with server:
        gaps = coverage.gaps(await server.query_range(coverage.expression(match), coverage.times))
        answers = await _ask(server, history.queries(period, match))
    if gaps == [period] and not any(answers.values()):
        raise UserError(
            f"Prometheus at {server.url} has no usage metrics of a5-operator{match and f' with {match}'} from "
            f"{_span(period)}. Either it did not scrape the operator and the agents then, or its retention is "
            f"shorter. {_SEE}"
        )
    everything: list[Record] = [*history.job_times(period, answers), *history.held_times(answers)]
    found = [record for record in everything if namespace in (None, record.namespace)]
    warnings = []
    if gaps:
        warnings.append(
            f"Prometheus has no samples of the operator from about {listed([_span(gap) for gap in gaps], 3)}, so hours "
            "of that time may be missing. Its retention may be shorter than the period, or it was not scraping."
        )
    return Found(namespace, found, warnings + _without_pods(found) + _unmeasured(found) + _from_server(server))


async def _ask(server: Prometheus, batches: Iterable[Mapping[str, history.Query]]) -> history.Answers:
    """Sends one batch at a time, which leaves Prometheus room for its other users."""
    answers = defaultdict(list)
    for batch in batches:
        for name, answer in zip(batch, await asyncio.gather(*map(server.query, batch.values())), strict=True):
            answers[name].append(answer)
    return {name: history.merge(name, days) for name, days in answers.items()}


def _span(period: Period) -> str:
    return " to ".join(map(local_time, period))


def _without_pods(found: list[Record]) -> list[str]:
    names = ["/".join(key) for key, usage in Report.of(found).jobs.items() if usage.held is None]
    if not names:
        return []
    return [
        f"HELD leaves out {counted(len(names), 'job')} whose pods no agent has reported: {listed(names, 3)}. "
        f"Prometheus may not scrape the agents. {_SEE}."
    ]


def _unmeasured(found: list[Record]) -> list[str]:
    """A few pods always end before their first scrape, which is not worth a warning."""
    held = [record for record in found if isinstance(record, HeldTime)]
    measured, total = sum(each.measured for each in held), sum(each.held for each in held)
    if measured >= 0.9 * total:
        return []
    return [
        f"BUSY covers {measured / total:.0%} of the held time. The other pods ended between two scrapes, their agents "
        "were not scraped, their driver measures nothing, or they held a share of an NPU."
    ]


def _from_server(server: Prometheus) -> list[str]:
    return [f"Prometheus says: {text[:300]}" for text in dict.fromkeys(server.warnings)]
