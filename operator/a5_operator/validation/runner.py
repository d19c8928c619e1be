"""Carries out a validation: reserves the nodes, runs the rounds, and puts everything back."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass

from a5_operator.api import keys, meta
from a5_operator.api.npunode import Interface
from a5_operator.errors import UserError, counted
from a5_operator.kube import cluster, kinds, parallel
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import ApiError, Client
from a5_operator.placement import nodes as placement_nodes
from a5_operator.placement.nodeinfo import NodeInfo
from a5_operator.validation import jobs, report, selection
from a5_operator.validation.gangs import Gangs
from a5_operator.validation.jobs import Options
from a5_operator.validation.levels import Level, Node
from a5_operator.validation.report import Report
from a5_operator.validation.rounds import Validation
from a5_operator.validation.selection import Selection
from a5_operator.validation.taints import Taints

_AGENT_SECONDS = 30
_OTHER_RUN = "Another `a5ctl validate` has reserved it, or the Node is gone."
_NOT_OFFERED = "Its agent did not offer the unhealthy NPUs for validation. See `a5ctl npu list --faulty`."


@dataclass(frozen=True)
class Request:
    namespace: str
    selection: Selection
    options: Options
    tolerance: float
    quarantine: bool


async def validate(client: Client, request: Request, say: Callable[[str], None]) -> Report:
    run, options = secrets.token_hex(3), request.options
    infos = await _read(client)
    selected = request.selection.of([selection.node_of(info, options.scale_out) for info in infos.values()])
    taints = Taints(client, run, await _try_job(client, request, run))
    runner = _Runner(client, request, taints, say, infos)
    gangs = Gangs(client, request.namespace, run, options, say)
    try:
        async with gangs.watching():
            validation = await runner.reserve([node.name for node in selected])
            result = await runner.measure(validation, gangs)
        # The nodes are still tainted, so no job can start on an NPU that is about to be quarantined.
        if request.quarantine:
            runner.with_quarantine |= result.to_quarantine().keys()
            await taints.quarantine(result.to_quarantine())
        return result
    finally:
        await _uninterrupted(runner.release())


async def _uninterrupted(work: Coroutine[None, None, None]) -> None:
    """A signal that comes during the clean-up does not cut it short."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    finally:
        await task


async def _read(client: Client) -> dict[str, NodeInfo]:
    return {info.node.name: info for info in (await cluster.read(client)).node_infos if info.has_npus}


async def _try_job(client: Client, request: Request, run: str) -> float:
    """Has the API server check a Job before any node is tainted. Returns how far that server's clock is ahead."""
    body = jobs.manifest(request.options, run, request.namespace, f"validate-{run}", Level.NODE, (Node("any", "", 1),))
    try:
        job = await client.request("POST", kinds.JOB.path(request.namespace), body, {"dryRun": "All"})
        # Pod Security only warns about a Job, and then refuses its pods.
        pod = body["spec"]["template"]
        pod["metadata"]["name"] = f"validate-{run}"
        await client.request("POST", kinds.POD.path(request.namespace), pod, {"dryRun": "All"})
    except ApiError as error:
        hint = ". With --user the pods meet the restricted level" if "PodSecurity" in str(error) else ""
        raise UserError(f"namespace {request.namespace} does not take the validation's Jobs: {error}{hint}") from None
    return meta.unix_time(job["metadata"]["creationTimestamp"]) - time.time()


class _Runner:
    def __init__(
        self,
        client: Client,
        request: Request,
        taints: Taints,
        say: Callable[[str], None],
        infos: dict[str, NodeInfo],
    ) -> None:
        self.with_quarantine: set[str] = set()
        self._client = client
        self._request = request
        self._taints = taints
        self._say = say
        self._infos = infos
        self._seconds = request.options.gang_seconds + jobs.GRACE_SECONDS
        self._obstacles: dict[str, str] = {}

    async def reserve(self, selected: list[str]) -> Validation:
        scale_out = self._request.options.scale_out
        first_view = [selection.node_of(info, scale_out) for info in self._infos.values()]
        await parallel.run(map(self._check, selected))
        usable = await self._take([name for name in selected if name not in self._obstacles])
        own = [self._infos[node.name] for node in usable]
        shared = {taint for info in own for taint in info.node.taints}
        others = (self._infos[name] for name in self._infos.keys() - set(selected))
        idle = [selection.node_of(info, scale_out) for info in others if selection.can_be_partner(info, shared)]
        partners = await self._take([node.name for node in selection.partners(usable, idle)])
        self._say(
            f"Validating {counted(len(usable), 'node')}"
            + (f" of {len(selected):,}" if len(usable) < len(selected) else "")
            + (f", with {counted(len(partners), 'other node')} as partners." if partners else ".")
        )
        nodes = {node.name: node for node in (*usable, *partners)}
        whole = [nodes.get(node.name, node) for node in first_view]
        return Validation(nodes, frozenset(selected), whole, self._request.tolerance, dict(self._obstacles))

    async def measure(self, validation: Validation, gangs: Gangs) -> Report:
        for level in report.levels_without_peers(validation):
            self._say(
                f"warning: too few idle nodes take part to judge {level.words}, so a sound node will be incomplete "
                "and will not pass. Run again when more nodes are idle, or select more of them."
            )
        for current in validation.rounds():
            what = f"device memory and {current.level.words}" if current.level is Level.NODE else current.level.words
            self._say(f"Round {current.number}: {what}, {counted(len(current.gangs), 'gang')}")
            lost = await self._taints.reserve(self._taints.nodes, self._seconds)
            validation.not_tested |= dict.fromkeys(lost, _OTHER_RUN)
            if ours := [gang for gang in current.gangs if lost.isdisjoint(node.name for node in gang)]:
                rest = current._replace(gangs=ours)
                validation.record(rest, await gangs.run(rest))
                validation.not_tested |= await self._defects(node.name for gang in ours for node in gang)
        return report.of(validation)

    async def release(self) -> None:
        try:
            await self._taints.release(self._taints.nodes, self.with_quarantine)
        except ApiError as error:
            self._say(f"warning: some nodes stay tainted until their agents remove the expired taint: {error}")

    async def _defects(self, names: Iterable[str]) -> dict[str, str]:
        """The load may bring a fault out. That node must not pass, and no later gang could start on it."""
        found = {}

        async def check(name: str) -> None:
            if body := await self._client.get(kinds.NPU_NODE, name):
                npu_node = placement_nodes.parse_npu_node(body)
                if defect := selection.defect(npu_node.hardware, npu_node.faults):
                    found[name] = defect

        await parallel.run(map(check, names))
        return found

    async def _check(self, name: str) -> None:
        info = self._infos[name]
        body = None if selection.is_healthy(info) else await self._client.get(kinds.NPU_NODE, name)
        if obstacle := selection.obstacle(info, placement_nodes.parse_npu_node(body).faults if body else ()):
            self._obstacles[name] = obstacle

    async def _take(self, names: list[str]) -> list[Node]:
        """Reserves the nodes, and returns those that are still idle and whose NPUs can all be used."""
        if not names:
            return []
        quarantined = [name for name in names if not selection.is_healthy(self._infos[name])]
        self.with_quarantine.update(quarantined)
        refused = await self._taints.reserve(names, self._seconds)
        await self._await_agents(name for name in quarantined if name not in refused)
        # A job may have been planned onto a node just before it was tainted.
        self._infos = await _read(self._client)
        for name in names:
            if name in refused or name not in self._infos:
                self._obstacles[name] = _OTHER_RUN
            elif obstacle := selection.obstacle(self._infos[name]):
                self._obstacles[name] = obstacle
            elif not selection.is_healthy(self._infos[name]):
                self._obstacles[name] = _NOT_OFFERED
        await self._taints.release(self._obstacles.keys() & names, self.with_quarantine)
        scale_out = self._request.options.scale_out
        return [selection.node_of(self._infos[name], scale_out) for name in names if name not in self._obstacles]

    async def _await_agents(self, names: Iterable[str]) -> None:
        """Waits until the quarantined NPUs are offered."""

        async def offered(name: str) -> None:
            backoff, hardware = Backoff(0.1, 2), self._infos[name].hardware
            while (body := await self._client.get(kinds.NODE, name)) is not None:
                allocatable = placement_nodes.parse_node(body).allocatable.get(keys.RESOURCE)
                if hardware.interface is Interface.DRA or allocatable == hardware.npus:
                    summary = (await self._client.get(kinds.NPU_NODE, name) or {}).get("status", {}).get("summary", {})
                    if summary.get("healthy") == summary.get("npus"):
                        return
                await backoff.wait()

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_AGENT_SECONDS):
                await parallel.run(map(offered, names))
