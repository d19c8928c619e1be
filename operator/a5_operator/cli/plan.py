"""`a5ctl plan`."""

import dataclasses
import gc
from typing import TYPE_CHECKING, Annotated

import typer

from a5_operator.cli import common
from a5_operator.errors import UserError, counted

if TYPE_CHECKING:
    from a5_operator.placement.hosts import Host
    from a5_operator.placement.request import Plan, Refusal, Request

_DEFAULT_NPUS = 8


def plan(
    pods: Annotated[int | None, typer.Option(min=1, help="How many pods.")] = None,
    npus_per_pod: Annotated[
        int | None, typer.Option(min=1, help="Each pod's NPUs.", show_default=str(_DEFAULT_NPUS))
    ] = None,
    super_pod_block: Annotated[
        int | None, typer.Option(min=1, metavar="NPUS", help="So many share a super pod.")
    ] = None,
    rack_block: Annotated[int | None, typer.Option(min=1, metavar="NPUS", help="So many share a rack.")] = None,
    spare_nodes: Annotated[int, typer.Option(min=0, help="As the chart's operator.spareNodesPerRack.")] = 0,
    manifest: Annotated[
        str | None,
        typer.Option("--filename", "-f", metavar="MANIFEST", help="A workload. The flags above override it."),
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="SNAPSHOT", help="Nodes and NPUNodes.", show_default="the live cluster")
    ] = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
    namespace: common.Namespace = None,
    output: common.Output = common.Format.TEXT,
) -> None:
    """Say whether and where a job would fit now. Nothing is changed."""
    from a5_operator import documents
    from a5_operator.api.ranktable import MAX_PODS
    from a5_operator.fabric.ids import MAX_RANKS
    from a5_operator.placement import line, planner, sources
    from a5_operator.placement.request import Refusal, Request
    from a5_operator.workloads.needs import Needs

    gc.disable()  # Millions of small objects, and no cycles.
    if manifest == cluster == "-":
        raise UserError("only one of -f and --cluster can be standard input")
    if manifest is not None:
        with common.about(manifest):
            asked, unplaced = sources.manifest(documents.objects(common.read_whole(manifest)), namespace or "default")
        if unplaced:
            common.say(f"warning: the operator would not place this workload as it stands. {unplaced}")
    elif pods is not None:
        asked = Request(pods, Needs(_DEFAULT_NPUS))
    else:
        raise UserError("give --pods, or a manifest with -f")
    settings = dataclasses.replace(
        asked.settings,
        super_pod_block=super_pod_block or asked.settings.super_pod_block,
        rack_block=rack_block or asked.settings.rack_block,
    )
    needs = dataclasses.replace(asked.needs, npus=npus_per_pod or asked.needs.npus)
    request = dataclasses.replace(asked, pods=pods or asked.pods, needs=needs, settings=settings)
    if request.pods > MAX_PODS or request.pods * needs.npus > MAX_RANKS:
        raise UserError(f"a job can have at most {MAX_PODS:,} pods and {MAX_RANKS:,} NPUs")
    settings.check_blocks(request.pods, needs.npus)

    if cluster is None:
        from a5_operator.kube.cluster import read

        hosts, in_line = common.live(kubeconfig, context, read)
    else:
        with common.about(cluster):
            hosts, in_line = sources.cluster(documents.objects(common.read_whole(cluster)))
    if in_line:
        common.say(f"warning: the answer leaves out {counted(in_line, 'job')} in line, for which nodes may be kept")
    answer = planner.plan(line.less_spares(hosts, spare_nodes), request)
    _show(answer, request, hosts, output)
    if isinstance(answer, Refusal):
        raise typer.Exit(common.FINDING)


def _show(answer: "Plan | Refusal", request: "Request", hosts: list["Host"], output: common.Format) -> None:
    from a5_operator.placement import drawing
    from a5_operator.placement.request import Refusal

    if isinstance(answer, Refusal):
        excluded = {reason: found.nodes for reason, found in sorted(answer.excluded.items())}
        result = {"fits": False, "reason": str(answer), "pods": [], "best_fit": answer.best_fit, "excluded": excluded}
        lines = [f"It does not fit. {answer}"]
    else:
        result = {"fits": True, "reason": str(answer), "pods": [spot._asdict() for spot in answer.spots]}
        result["broken"] = answer.broken
        lines = [f"It fits: {answer}", "", *drawing.draw(answer, hosts, request.needs.npus)]
    if output is common.Format.JSON:
        common.show_json(result)
    else:
        common.show("\n".join(lines))
