"""`a5ctl usage`."""

import re
import time
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from a5_operator.cli import common
from a5_operator.errors import UserError

if TYPE_CHECKING:
    from a5_operator.cli.prometheus import Prometheus
    from a5_operator.usage.report import Report, Usage

_MAX_FILE_BYTES = 2**20


class Grouping(StrEnum):
    JOB = "job"
    NAMESPACE = "namespace"


def usage(
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Report a period from Prometheus. It starts so long ago, such as 7d, or at a date such as 2026-03-01.",
        ),
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The period's end. A date is its first midnight.", show_default="now"),
    ] = None,
    by: Annotated[Grouping, typer.Option(case_sensitive=False, help="What a row of text stands for.")] = Grouping.JOB,
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A", help="Report every namespace.")] = False,
    namespace: common.Namespace = None,
    prometheus: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="A5_PROMETHEUS_URL",
            help="Prometheus' URL, with any path prefix, and with USER:PASSWORD@ for basic authentication.",
        ),
    ] = None,
    prometheus_token_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="A file with a bearer token for Prometheus.")
    ] = None,
    prometheus_ca_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="The authority of Prometheus' certificate, as PEM.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Read only series with this label, where clusters share a Prometheus."),
    ] = None,
    output: common.Output = common.Format.TEXT,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
) -> None:
    """Show the NPU-hours that jobs have queued, run and lost, and how busy the NPUs that they held were.

    Without --since it reports the jobs and pods that the cluster has now, each since its start.
    """
    import asyncio

    from a5_operator.cli import usage_sources
    from a5_operator.usage import history, period
    from a5_operator.usage.report import Report

    namespace = None if all_namespaces else common.checked_namespace(namespace)
    if until is not None and since is None:
        raise UserError("--until needs --since")
    asked = None if since is None else period.parse(since, until, int(time.time()))
    match = history.selector(label or ())
    server = _server(prometheus, prometheus_token_file, prometheus_ca_file) if prometheus else None
    if server is None and (asked or label or prometheus_token_file or prometheus_ca_file):
        raise UserError("the past is read from Prometheus; give its URL with --prometheus or in A5_PROMETHEUS_URL")

    if asked and server:
        if not (namespace or all_namespaces):
            namespace = asyncio.run(usage_sources.default_namespace(kubeconfig, context))
        found = asyncio.run(usage_sources.from_prometheus(server, asked, match, namespace))
    else:
        found = common.live(
            kubeconfig,
            context,
            lambda client: usage_sources.from_cluster(
                client, None if all_namespaces else namespace or client.login.namespace, server, match
            ),
        )

    report = Report.of(found.records)
    for warning in found.warnings:
        common.say(f"warning: {warning}")
    if output is common.Format.JSON:
        times = asked and {"start": usage_sources.local_time(asked.start), "end": usage_sources.local_time(asked.end)}
        common.show_json({"period": times, "warnings": found.warnings, **report.json_object()})
        return
    scope = f"namespace {found.namespace}" if found.namespace else "all namespaces"
    if asked:
        common.say(f"NPU-hours in {scope}, from {' to '.join(map(usage_sources.local_time, asked))}.")
    else:
        common.say(f"NPU-hours of the jobs and pods that exist now in {scope}, each since its start.")
    if not report.jobs:
        common.say("There are none." + (" -A reports every namespace." if found.namespace else ""))
        return
    common.show_columns(_rows(report, by))
    if server is None:
        common.say("note: BUSY is unknown, because only Prometheus keeps the NPUs' utilization. Give --prometheus.")


def _server(url: str, token_file: str | None, ca_file: str | None) -> "Prometheus":
    from a5_operator.cli.prometheus import Prometheus
    from a5_operator.kube import tls

    token = None
    if token_file:
        with common.about(token_file):
            token = common.read(token_file, _MAX_FILE_BYTES).decode("utf-8-sig", "replace").strip()
            token = re.sub("(?i)^bearer +", "", token)
            if not re.fullmatch("[!-~]{1,65536}", token):
                raise UserError("should hold one bearer token and nothing else, in UTF-8")
    if not ca_file:
        return Prometheus(url, token, tls.client_context(b""))
    with common.about(ca_file):
        if not (authority := common.read(ca_file, _MAX_FILE_BYTES)):
            raise UserError("is empty")
        context = tls.client_context(authority)
    return Prometheus(url, token, context)


def _rows(report: "Report", by: Grouping) -> list[tuple[object, ...]]:
    named: list[tuple[tuple[str, ...], Usage]]
    total: tuple[str, ...]
    if by is Grouping.JOB:
        header, total, named = ["NAMESPACE", "JOB"], ("TOTAL", ""), list(report.jobs.items())
    else:
        header, total, named = ["NAMESPACE"], ("TOTAL",), [((key,), each) for key, each in report.namespaces.items()]
    if len(named) > 1:
        named.append((total, report.total))
    rows = [(*(" ".join(name.split()) for name in names), *_cells(each)) for names, each in named]
    return [(*header, "QUEUED", "RUNNING", "LOST", "HELD", "BUSY"), *rows]


def _cells(used: "Usage") -> list[str]:
    hours = ["-" if each is None else f"{each:.2f}" for each in (used.queued, used.running, used.lost, used.held)]
    return [*hours, "-" if used.busy_share is None else f"{used.busy_share:.0%}"]
