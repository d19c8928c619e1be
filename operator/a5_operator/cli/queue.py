"""`a5ctl queue`."""

import functools
import shutil
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from a5_operator.cli import common
from a5_operator.errors import UserError, counted, listed

if TYPE_CHECKING:
    from a5_operator.api.meta import Json
    from a5_operator.api.ranktable import RankTable
    from a5_operator.kube.client import Client

_COLUMNS = ("position", "namespace", "job", "priority", "pods", "npus", "waited", "reason")
_INDENT = "    "
_LEAST_WIDTH = 40


def queue(
    output: common.Output = common.Format.TEXT,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Show only this namespace's jobs.", show_default="all")
    ] = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
) -> None:
    """Show the waiting jobs in the order in which they are served, and what each waits for."""
    from a5_operator.api.ranktable import Phase
    from a5_operator.placement import listing

    namespace = common.checked_namespace(namespace)
    bodies, only_readable = common.live(kubeconfig, context, functools.partial(_fetch, namespace))
    if only_readable:
        common.say(
            f"note: you may not list RankTables in all namespaces, so positions count only jobs in {only_readable}. "
            "Other namespaces' jobs may be ahead of them."
        )
    namespace = namespace or only_readable
    tables = list(_parse(bodies))
    jobs = [job.json_object() for job in listing.waiting_jobs(tables, int(time.time()))]
    if namespace:
        jobs = [job for job in jobs if job["namespace"] == namespace]
        tables = [table for table in tables if table.metadata.namespace == namespace]

    if output is common.Format.JSON:
        common.show_json({"whole_cluster": only_readable is None, "jobs": jobs})
    elif jobs:
        common.show("\n".join(_lines(jobs, max(shutil.get_terminal_size((120, 0)).columns, _LEAST_WIDTH))))
    else:
        common.say(f"No job is waiting in namespace {namespace}." if namespace else "No job is waiting.")
    if blocked := [table.metadata for table in tables if table.status.phase is Phase.BLOCKED]:
        names = listed([f"{each.namespace}/{each.name}" for each in blocked])
        common.say(
            f"note: {counted(len(blocked), 'blocked job')} left out: {names}. `kubectl describe ranktable` says why."
        )


async def _fetch(namespace: str | None, client: "Client") -> tuple[list["Json"], str | None]:
    """Returns the RankTables, and their namespace if the user may not read all. A position needs all, also with -n."""
    from a5_operator.kube import kinds
    from a5_operator.kube.client import Query, ignoring

    namespace = namespace or client.login.namespace
    with common.listing_rank_tables(f"you may list RankTables neither in all namespaces nor in {namespace}"):
        with ignoring(403):
            return await client.items(Query(kinds.RANK_TABLE)), None
        return await client.items(Query(kinds.RANK_TABLE, namespace)), namespace


def _parse(bodies: Sequence["Json"]) -> Iterator["RankTable"]:
    from a5_operator import documents
    from a5_operator.api.ranktable import RankTable

    for body in bodies:
        metadata = body["metadata"]
        # A running job's table lists every pod, and would take most of the time to parse.
        if "deletionTimestamp" in metadata or body.get("status", {}).get("phase") in ("Ready", "Finished"):
            continue
        try:
            yield documents.validate(RankTable, body)
        except UserError as error:
            common.say(
                f"warning: RankTable {metadata['namespace']}/{metadata['name']} is malformed, and is left out: {error}"
            )


def _lines(jobs: Sequence["Json"], width: int) -> Iterator[str]:
    """A message is too long for a column, so it goes below its row."""
    cells = [job | {"waited": _duration(job["waited_seconds"])} for job in jobs]
    rows = [[_one_line(each[column]) for column in _COLUMNS] for each in cells]
    header = [column.upper() for column in _COLUMNS]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row, message in zip([header, *rows], [None, *(job["message"] for job in jobs)], strict=True):
        yield "   ".join(map(str.ljust, row, widths)).rstrip()
        if message:
            yield from textwrap.wrap(
                _one_line(message), width, initial_indent=_INDENT, subsequent_indent=_INDENT, break_on_hyphens=False
            )


def _one_line(value: object) -> str:
    """Messages quote what users wrote, and a line break in that could pass for another job's row."""
    return "-" if value is None else common.plain(" ".join(str(value).split()))


def _duration(seconds: int | None) -> str | None:
    """The two largest units, such as 3h20m."""
    if seconds is None:
        return None
    parts = [(seconds // 86400, "d"), (seconds // 3600 % 24, "h"), (seconds // 60 % 60, "m"), (seconds % 60, "s")]
    first = next((index for index, (amount, _) in enumerate(parts) if amount), len(parts))
    return "".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2] if amount) or "0s"
