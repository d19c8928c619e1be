"""`a5ctl npu`. Requests are written as annotations on the Node, since only the agent writes the NPUNode."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from a5_operator.cli import common
from a5_operator.errors import UserError, listed, quoted
from a5_operator.fabric.ids import PhysicalId, device_name

app = typer.Typer(no_args_is_help=True, help="List NPUs with their faults, and take them out of service by hand.")

Node = Annotated[str, typer.Argument(metavar="NODE", help="The node's name.")]
Npus = Annotated[list[str], typer.Argument(metavar="NPU...", help="Physical ids, as 3, npu-3, 0-3 or 0,2,4-7, or all.")]
NoNamespace = Annotated[str | None, typer.Option("--namespace", "-n", help="Ignored: nodes are in no namespace.")]
_MAX_REASON = 400


@app.command()
def quarantine(
    node: Node,
    npus: Npus,
    reason: Annotated[str, typer.Option(help="A note to show with the fault.")] = "",
    output: common.Output = common.Format.TEXT,
    _namespace: NoNamespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
) -> None:
    """Keep these NPUs from being given to new pods. Running pods keep theirs."""
    from a5_operator.health import admin_requests

    if len(reason) > _MAX_REASON or not reason.isprintable():
        raise UserError(f"--reason must be one line of at most {_MAX_REASON} characters")
    _order(
        node,
        npus,
        lambda ids: admin_requests.quarantine(ids, reason.strip()),
        "quarantined",
        output,
        kubeconfig,
        context,
    )


@app.command()
def release(
    node: Node,
    npus: Npus,
    output: common.Output = common.Format.TEXT,
    _namespace: NoNamespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
) -> None:
    """End an automatic or manual quarantine. An NPU with an active fault stays out of service."""
    import datetime

    from a5_operator.health import admin_requests

    token = datetime.datetime.now(datetime.UTC).isoformat()
    _order(node, npus, lambda ids: admin_requests.release(ids, token), "released", output, kubeconfig, context)


@app.command("list")
def list_npus(
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="[NODE]...", help="Only these nodes.", show_default="all")
    ] = None,
    faulty: Annotated[
        bool, typer.Option("--faulty", help="Leave out NPUs that are healthy and have no fault.")
    ] = False,
    output: common.Output = common.Format.TEXT,
    _namespace: NoNamespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
) -> None:
    """Show each NPU's health, pod and faults, as its agent reports them."""
    from a5_operator.health import listing
    from a5_operator.kube import kinds
    from a5_operator.kube.client import Client, Query

    async def fetch(client: Client) -> list[dict[str, Any]]:
        if not nodes:
            return await client.items(Query(kinds.NPU_NODE))
        found = {name: await client.get(kinds.NPU_NODE, name) for name in sorted(set(map(_node_name, nodes)))}
        if absent := [name for name, body in found.items() if body is None]:
            raise UserError(f"there is no NPUNode {listed(absent)}; see `kubectl get npunodes`")
        return [body for body in found.values() if body]

    rows = []
    for body in common.live(kubeconfig, context, fetch):
        try:
            rows += [row for row in listing.rows(body) if not faulty or row["faults"] or row["health"] != "Healthy"]
        except UserError as error:
            common.say(f"warning: NPUNode {body['metadata']['name']} is malformed, and is left out: {error}")
    if output is common.Format.JSON:
        common.show_json({"npus": rows})
    elif rows:
        common.show_columns([listing.HEADER, *map(listing.columns, rows)])
    else:
        common.say("No NPU has a fault." if faulty else "No NPUs were found.")
    for line in listing.agents_down(rows):
        common.say(f"warning: {line}")


def _order(
    node: str,
    names: list[str],
    annotations: Callable[[list[PhysicalId]], dict[str, str | None]],
    done: str,
    output: common.Format,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    from a5_operator.api import npunode
    from a5_operator.health import npu_choice
    from a5_operator.kube import kinds
    from a5_operator.kube.client import Client

    node, choice = _node_name(node), npu_choice.parse(names)

    async def send(client: Client) -> list[PhysicalId]:
        if (body := await client.get(kinds.NPU_NODE, node)) is None:
            raise UserError(f"there is no NPUNode {quoted(node)}; see `kubectl get npunodes`")
        npus = npu_choice.on_node(choice, body)
        await client.patch(kinds.NODE.path(name=node), {"metadata": {"annotations": annotations(npus)}})
        if any(found["reason"] in npunode.AGENT_DOWN for found in body.get("status", {}).get("conditions", ())):
            common.say(f"warning: the agent of {node} is down, so this takes effect when it is back")
        return npus

    npus = common.live(kubeconfig, context, send)
    if output is common.Format.JSON:
        common.show_json({"node": node, done: npus})
    else:
        common.show("\n".join(f"{node} {device_name(npu)} {done}" for npu in npus))


def _node_name(text: str) -> str:
    if not re.fullmatch("[a-z0-9][a-z0-9.-]{0,252}", name := text.strip().lower().removeprefix("node/")):
        raise UserError(f"NODE must be a node's name, found {quoted(text)}")
    return name
