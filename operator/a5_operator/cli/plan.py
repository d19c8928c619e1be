"""`a5ctl plan`."""

import dataclasses
import functools
import gc
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from a5_operator.cli import common
from a5_operator.errors import UserError, counted, listed

if TYPE_CHECKING:
    from a5_operator.api.meta import Json
    from a5_operator.placement.cluster import Cluster
    from a5_operator.placement.manifests import SharingWorkload, Unanswered, Workload
    from a5_operator.placement.nodeinfo import NodeInfo
    from a5_operator.placement.rehearsal import Outcome
    from a5_operator.placement.request import Plan, Refusal, Request
    from a5_operator.placement.shares import Room
    from a5_operator.workloads.claims import Known
    from a5_operator.workloads.needs import Needs

_DEFAULT_NPUS = 8

_Live = tuple[Path | None, str | None] | None
"""The kubeconfig and the context, unless the answer is for a snapshot."""


class _Flags(NamedTuple):
    pods: int | None
    npus_per_pod: int | None
    super_pod_block: int | None
    rack_block: int | None

    def override(self, asked: "Request") -> "Request":
        """Raises UserError for a request that no cluster could meet."""
        from a5_operator.api.ranktable import MAX_PODS
        from a5_operator.fabric.ids import MAX_RANKS
        from a5_operator.placement import request
        from a5_operator.workloads import blocks

        def overridden(sizes: blocks.BlockSizes) -> blocks.BlockSizes:
            return blocks.BlockSizes(self.super_pod_block or sizes.super_pod, self.rack_block or sizes.rack)

        sets = asked.sets
        if self.pods:
            # The roles of a job of another size are not known, so all its pods are like those of the largest role.
            sets = (dataclasses.replace(max(sets, key=lambda each: each.pods), pods=self.pods),)
        parts = [
            dataclasses.replace(
                each,
                needs=self._resized(each.needs),
                blocks=overridden(each.blocks),
            )
            for each in sets
        ]
        found = request.of(parts, asked.namespace, asked.settings)
        if found.pods > MAX_PODS or found.npus > MAX_RANKS:
            raise UserError(f"a job can have at most {MAX_PODS:,} pods and {MAX_RANKS:,} NPUs")
        blocks.check([each.role for each in found.sets], found.settings)
        return found

    def override_pods(self, workload: "SharingWorkload") -> "SharingWorkload":
        """The other flags are about whole NPUs."""
        if not (self.pods and workload.roles):
            return workload
        return workload._replace(roles=((self.pods, max(workload.roles, key=lambda role: role[0])[1]),))

    def _resized(self, needs: "Needs") -> "Needs":
        if self.npus_per_pod is None or self.npus_per_pod == needs.npus:
            return needs
        if needs.claim[1:]:
            raise UserError("--npus-per-pod cannot resize a claim that has several requests. Change its template")
        claim = tuple(request._replace(npus=self.npus_per_pod) for request in needs.claim)
        return dataclasses.replace(needs, npus=self.npus_per_pod, claim=claim)


def plan(
    pods: Annotated[int | None, typer.Option(min=1, help="How many pods.")] = None,
    npus_per_pod: Annotated[
        int | None, typer.Option(min=1, help="Each pod's NPUs.", show_default=str(_DEFAULT_NPUS))
    ] = None,
    super_pod_block: Annotated[
        int | None, typer.Option(min=1, metavar="NPUS", help="Each block of this many NPUs must share a super pod.")
    ] = None,
    rack_block: Annotated[
        int | None, typer.Option(min=1, metavar="NPUS", help="Each block of this many NPUs must share a rack.")
    ] = None,
    spare_nodes: Annotated[int, typer.Option(min=0, help="The value of the chart's operator.spareNodesPerRack.")] = 0,
    files: Annotated[
        list[str] | None,
        typer.Option(
            "--filename", "-f", metavar="MANIFEST", help="Workloads; repeatable. The flags above override each."
        ),
    ] = None,
    cluster: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SNAPSHOT", help="A file of Nodes and NPUNodes; repeatable.", show_default="the live cluster"
        ),
    ] = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
    namespace: common.Namespace = None,
    output: common.Output = common.Format.TEXT,
) -> None:
    """Say whether and where a job would fit now. Nothing is changed."""
    from a5_operator.cli import claim_templates, runtimes
    from a5_operator.placement import rehearsal, shares, sources
    from a5_operator.placement.request import Request
    from a5_operator.workloads.needs import Needs

    gc.disable()  # This makes millions of small objects, with no cycles for the collector to find.
    flags = _Flags(pods, npus_per_pod, super_pod_block, rack_block)
    if [*(files or ()), *(cluster or ())].count("-") > 1:
        raise UserError("only one of -f and --cluster can be standard input")
    # Standard input can be read only once, and a TrainJob's runtime may be in the snapshot.
    saved = functools.cache(lambda: _objects(cluster)) if cluster else None
    if files:
        objects = _objects(files)
        live = None if cluster else (kubeconfig, context)
        _warn_of_mistakes(objects, namespace or "default", live)
        objects = runtimes.attached(objects, namespace or "default", saved, kubeconfig, context)
        known = claim_templates.find(objects, namespace or "default", saved, kubeconfig, context)
        with _about_all(files):
            workloads, sharing, unanswered = _workloads(objects, namespace or "default", known, flags, live)
            others = list(sources.others(objects, namespace or "default"))
        found = _cluster(cluster, saved, kubeconfig, context).with_objects(others)
        workloads = [_with_volumes(workload, found) for workload in workloads]
        namespaces = {each.name.namespace for each in workloads} | {each.name.namespace for each in sharing}
        for name in sorted(found.with_quota & namespaces):
            common.say(f"warning: the answer is about nodes, and leaves out the ResourceQuota of namespace {name}")
        if workloads[1:] or sharing or unanswered:
            with _about_all(files):
                outcomes = list(rehearsal.place(found.snapshot, workloads, spare_nodes))
                rooms = list(shares.place(found.node_infos, found.shares_in_use, sharing))
                _answer_for_several(outcomes, rooms, unanswered, output)
            return
        request = workloads[0].request
        if (gangs := workloads[0].gangs) > 1:
            common.say(f"warning: {workloads[0].name} has {gangs:,} replicas, and the answer is for one of them")
    elif pods is not None:
        request, gangs = flags.override(Request(pods, Needs(_DEFAULT_NPUS))), 1
        found = _cluster(cluster, saved, kubeconfig, context)
    else:
        raise UserError("give --pods, or a manifest with -f")
    answer = rehearsal.place_first(found.snapshot, request, gangs, spare_nodes)
    _answer_for_one(answer, request, found.node_infos, output)


def _objects(files: list[str]) -> "list[Json]":
    """The objects of all the files, in order, as if they were one file."""
    from a5_operator import documents

    objects: list[Json] = []
    for file in files:
        with common.about(file):
            objects += documents.objects(common.read_whole(file))
    return objects


def _warn_of_mistakes(objects: "list[Json]", namespace: str, live: _Live) -> None:
    from a5_operator.placement import manifests
    from a5_operator.workloads import mistakes, outline

    bodies = [
        body | {"metadata": {"namespace": namespace} | outline.mapping(body, "metadata")}
        for body in manifests.opened(objects)
    ]
    known = mistakes.Evidence(runtimes=mistakes.runtimes_among(bodies))
    if live and any(mistakes.depends_on_cluster(body) for body in bodies):
        from a5_operator.kube import evidence

        known = common.live(*live, lambda client: evidence.for_files(client, bodies, known))
    for body in bodies:
        for warning in mistakes.warnings(body, known):
            common.say(f"warning: {warning}")


def _about_all(files: list[str]) -> AbstractContextManager[None]:
    return common.about(", ".join("standard input" if file == "-" else file for file in files))


def _workloads(
    objects: "list[Json]", namespace: str, known: "dict[str, Known]", flags: _Flags, live: _Live
) -> "tuple[list[Workload], list[SharingWorkload], list[Unanswered]]":
    """Reads the workloads. Raises UserError unless at least one of them can be planned."""
    from a5_operator.placement import manifests
    from a5_operator.placement.manifests import Unanswered

    found, warnings, sharing = manifests.read(objects, namespace, known)
    differ = (each.unplaced != each.unplaced_without_volcano for each in found if not isinstance(each, Unanswered))
    replaces_volcano = False
    if live and any(differ):
        from a5_operator.kube import evidence

        replaces_volcano = common.live(*live, evidence.of_install).replace_volcano
    workloads, unanswered = [], []
    for each in found:
        if isinstance(each, Unanswered):
            unanswered.append(each)
            continue
        try:
            workloads.append(dataclasses.replace(each, request=flags.override(each.request)))
        except UserError as error:
            unanswered.append(Unanswered(each.name, str(error)))
        counts = dict.fromkeys(pod.process_warning for pod in each.samples if pod.process_warning)
        warnings += [f"{each.name}: {warning}" for warning in counts]
        if unplaced := each.unplaced_without_volcano if replaces_volcano else each.unplaced:
            which = each.name if found[1:] else "this workload"
            warnings.append(f"the operator would not place {which} as it stands. {unplaced}")
    for warning in warnings:
        common.say(f"warning: {warning}")
    if not (workloads or sharing):
        raise UserError("\n".join(map(str, unanswered)))
    return workloads, list(map(flags.override_pods, sharing)), unanswered


def _with_volumes(workload: "Workload", cluster: "Cluster") -> "Workload":
    workload, problem = workload.with_volumes(cluster.storage)
    if problem:
        common.say(f"warning: the answer for {workload.name} leaves out a volume. {problem}")
    return workload


def _cluster(
    snapshots: list[str] | None, saved: "Callable[[], list[Json]] | None", kubeconfig: Path | None, context: str | None
) -> "Cluster":
    from a5_operator.placement import sources
    from a5_operator.placement.nodeinfo import MALFORMED

    if not snapshots or not saved:
        from a5_operator.kube.cluster import read

        found = common.live(kubeconfig, context, read)
    else:
        objects = saved()
        with _about_all(snapshots):
            found = sources.cluster(objects)
    unfit = ((info.node.name, info.hardware.unfit) for info in found.node_infos)
    if malformed := sorted((name, each.detail) for name, each in unfit if each and each.reason == MALFORMED):
        names, (first, cause) = listed([name for name, _ in malformed]), malformed[0]
        common.say(f"warning: the answer leaves out {names}, {MALFORMED}. In {first}: {cause}")
    if queued := found.queued_jobs:
        common.say(f"warning: the answer leaves out {counted(queued, 'queued job')}, for which nodes may be reserved")
    return found


def _json_object(answer: "Plan | Refusal") -> dict[str, object]:
    from a5_operator.placement.request import Refusal

    if isinstance(answer, Refusal):
        excluded = {reason: found.nodes for reason, found in sorted(answer.excluded.items())}
        found = {"fits": False, "reason": str(answer), "pods": [], "best_fit": answer.best_fit, "excluded": excluded}
        return found | ({"best_fit_when_idle": answer.on_idle_cluster.best_fit} if answer.on_idle_cluster else {})
    pods = [assigned._asdict() for assigned in answer.assignments]
    return {"fits": True, "reason": str(answer), "pods": pods, "broken": answer.relaxed}


def _answer_for_one(
    answer: "Plan | Refusal", request: "Request", node_infos: list["NodeInfo"], output: common.Format
) -> None:
    from a5_operator.placement import drawing
    from a5_operator.placement.request import Refusal

    if output is common.Format.JSON:
        common.show_json(_json_object(answer))
    elif isinstance(answer, Refusal):
        common.show(f"It does not fit. {answer}")
    else:
        common.show("\n".join([f"It fits: {answer}", "", *drawing.draw(answer, node_infos, request)]))
    if isinstance(answer, Refusal):
        raise typer.Exit(common.FINDING)


def _answer_for_several(
    outcomes: list["Outcome"], rooms: list["Room"], unanswered: list["Unanswered"], output: common.Format
) -> None:
    refused = [str(each.workload.name) for each in outcomes if each.refusal]
    refused += [str(each.workload.name) for each in rooms if not each.fits]
    answered = len(outcomes) + len(rooms)
    total = answered + len(unanswered)
    summary = f"There is room for {answered - len(refused):,} of {total:,} workloads, placed in the file's order."
    if refused:
        summary += f" There is none for {listed(refused)}."
    if unanswered:
        summary += f" There is no answer for {listed([str(each.name) for each in unanswered])}."
    if output is common.Format.JSON:
        reason = str(rooms[0]) if total == 1 else summary
        common.show_json(_json_for_several(outcomes, rooms, unanswered) | {"reason": reason})
    else:
        of_shares = (f"{each.workload.name} {'fits:' if each.fits else 'does not fit.'} {each}" for each in rooms)
        common.show("\n\n".join([*map(_described, outcomes), *of_shares, *[summary] * (total > 1)]))
    if unanswered:
        raise UserError("\n".join(map(str, unanswered)))
    if refused:
        raise typer.Exit(common.FINDING)


def _json_for_several(
    outcomes: list["Outcome"], rooms: list["Room"], unanswered: list["Unanswered"]
) -> dict[str, object]:
    """The top-level keys describe the whole file, so a program that reads only `fits` still gets the right answer."""
    from a5_operator.placement.rehearsal import joined

    refusal = next((outcome.refusal for outcome in outcomes if outcome.refusal), None)
    whole = _json_object(refusal or joined([plan for outcome in outcomes for plan in outcome.plans]))
    if not refusal and (unanswered or not all(each.fits for each in rooms)):
        whole = {"fits": False, "reason": "", "pods": []}
    entries = [
        outcome.workload.name._asdict()
        | _json_object(outcome.refusal or joined(outcome.plans))
        | {"reason": str(outcome), "gangs": outcome.workload.gangs, "gangs_that_fit": len(outcome.plans)}
        for outcome in outcomes
    ]
    entries += [
        each.workload.name._asdict() | {"fits": each.fits, "reason": str(each), "pods": [], "pods_that_fit": each.pods}
        for each in rooms
    ]
    entries += [each.name._asdict() | {"fits": None, "reason": each.reason, "pods": []} for each in unanswered]
    return whole | {"workloads": entries}


def _described(outcome: "Outcome") -> str:
    from a5_operator.placement import drawing

    workload = outcome.workload
    if outcome.refusal:
        return f"{workload.name} does not fit. {outcome}"
    # Each replica has ranks of its own, so one picture cannot number them.
    picture = drawing.draw(outcome.plans[0], outcome.node_infos, workload.request) if workload.gangs == 1 else ()
    return "\n".join([f"{workload.name} fits: {outcome}", *picture])
