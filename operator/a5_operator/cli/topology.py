"""`a5ctl topology`."""

import dataclasses
import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from a5_operator.cli import common
from a5_operator.errors import UserError

if TYPE_CHECKING:
    from a5_operator.api.meta import Json
    from a5_operator.kube.client import Client
    from a5_operator.topology.picture import Picture


def topology(
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this job's nodes: a workload's or a RankTable's name.")
    ] = None,
    super_pod: Annotated[int | None, typer.Option(min=0, metavar="ID", help="Only this super pod.")] = None,
    rack: Annotated[int | None, typer.Option(min=0, metavar="ID", help="Only this rack.")] = None,
    node: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Only these nodes: a name, or a pattern such as 'a5-1*'.")
    ] = None,
    faulty: Annotated[bool, typer.Option("--faulty", help="Only nodes that have a problem.")] = False,
    detail: Annotated[
        bool, typer.Option("--detail", help="Draw every NPU, and list every job and problem, at any size.")
    ] = False,
    html: Annotated[bool, typer.Option("--html", help="Print one self-contained web page.")] = False,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="SNAPSHOT", help="A file of Nodes and NPUNodes.", show_default="the live cluster"),
    ] = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Name only this namespace's jobs.", show_default="all")
    ] = None,
    output: common.Output = common.Format.TEXT,
) -> None:
    """Draw super pods, racks, nodes and NPUs by health and job."""
    from a5_operator import documents
    from a5_operator.topology import builder, page
    from a5_operator.topology.selection import Selection

    if html and output is common.Format.JSON:
        raise UserError("give either --html or -o json")
    gc.disable()  # This makes millions of small objects, with no cycles for the collector to find.
    if cluster is None:
        items, source = common.live(kubeconfig, context, lambda client: _fetch(context, client))
        whole = builder.picture(items)
    else:
        source = "From a snapshot" if cluster == "-" else f"From {common.plain(Path(cluster).name)}"
        with common.about(cluster):
            whole = builder.picture(documents.objects(common.read_whole(cluster)))
    selection = Selection(namespace, job, super_pod, rack, node, faulty)
    asked = dataclasses.replace(selection, faulty=False).of(whole)
    if not asked.nodes and not asked.jobs:
        common.say("No job or node matches. Without filters, `a5ctl topology --detail` lists them all.")
        raise typer.Exit(common.FINDING)
    picture = Selection(faulty=faulty).of(asked)
    filtered = selection.describe(picture, whole)
    if html:
        common.write(page.render(picture, source, filtered).encode())
    elif output is common.Format.JSON:
        common.show_json(picture.json_object())
    elif faulty and not picture.nodes:
        common.say("No node has a problem.")
    else:
        _draw(picture, detail, filtered)


async def _fetch(context: str | None, client: "Client") -> tuple[list["Json"], str]:
    """Returns the objects, and a text that says where and when they were read."""
    from a5_operator.api import keys
    from a5_operator.kube import kinds
    from a5_operator.kube.client import Query, ignoring, now

    if not (items := await client.items(Query(kinds.NPU_NODE))):
        raise UserError("the cluster has no NPUNodes, so no agent has started; see `a5ctl doctor`")
    items += await client.items(Query(kinds.RANK_TABLE))
    with ignoring(403, 404):  # NetworkFaults are optional here, as they are for `a5ctl plan`.
        items += await client.items(Query(kinds.NETWORK_FAULT))
    # The items of a built-in kind's list do not say their kind.
    for kind, query in ("Node", Query(kinds.NODE)), ("Pod", Query(kinds.POD, labels=keys.MANAGED_SELECTOR)):
        items += [item | {"kind": kind} for item in await client.items(query)]
    return items, f"{context or client.login.configuration.host} at {now()}"


def _draw(picture: "Picture", detail: bool, filtered: str) -> None:
    from rich.console import Console
    from rich.text import Text

    from a5_operator.topology import terminal

    console = Console()
    with console.capture() as drawn:
        console.print(Text("\n").join(terminal.draw(picture, console.width, detail, filtered)), soft_wrap=True)
    common.write(drawn.get().encode())
