"""Gives each node its probes, and keeps one NetworkFault for each suspect. It evicts nothing."""

import asyncio
import logging
from collections.abc import Awaitable, Mapping

from a5_operator.api import keys, meta, network
from a5_operator.api.meta import Json
from a5_operator.api.network import NetworkFaultSpec
from a5_operator.fabric.levels import Network, NodeFabric
from a5_operator.kube import informer, kinds, parallel
from a5_operator.kube.client import ApiError, Client, Query, ignoring
from a5_operator.kube.events import Recorder
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.kinds import NETWORK_FAULT, Kind
from a5_operator.netfault import fault_decision, record, reports, schedule
from a5_operator.netfault.fault_decision import FaultDecision, ProbeSnapshot
from a5_operator.netfault.schedule import NodeSchedule
from a5_operator.placement import nodeinfo
from a5_operator.placement.nodeinfo import Node
from a5_operator.placement.nodes import NPUNodeInfo, parse_network_fault

NPU_PROBE = Kind(keys.API_VERSION, network.PROBES)
_log = logging.getLogger(__name__)
# An administrator may write a NetworkFault too. Only those with this label are ours to delete.
_OURS = f"{keys.GROUP}/found-by"


async def run(
    client: Client, events: Recorder, npu_nodes: Mapping[Key, NPUNodeInfo], nodes: Mapping[Key, Node], period: float
) -> None:
    """Looks once in a period, which is as often as an agent has news."""
    controller = _Controller(client, events, npu_nodes, nodes, period)
    async with asyncio.TaskGroup() as tasks:
        for each in (controller.probes, controller.faults):
            tasks.create_task(each.run(client))
            await each.has_synced.wait()
        while True:
            await controller.assign()
            await controller.update_faults()
            await asyncio.sleep(period)


class _Controller:
    def __init__(
        self,
        client: Client,
        events: Recorder,
        npu_nodes: Mapping[Key, NPUNodeInfo],
        nodes: Mapping[Key, Node],
        period: float,
    ) -> None:
        self.probes = Informer(Query(NPU_PROBE), reports.parse)
        self.faults = Informer(Query(NETWORK_FAULT, labels=_OURS), informer.raw)
        self._client = client
        self._events = events
        self._npu_nodes = npu_nodes
        self._nodes = nodes
        self._period = period
        self._planned_from: object = None
        self._schedules: dict[str, NodeSchedule] = {}
        self._digests: dict[str, bytes] = {}
        self._decided_from: object = None
        self._decision = FaultDecision({}, {}, frozenset())

    async def assign(self) -> None:
        # Simulated nodes are a group of their own, so that no real node is given one of their addresses.
        groups: tuple[list[NodeFabric], ...] = ([], [])
        for key, npu_node in self._npu_nodes.items():
            report, node = self.probes.get(key), self._nodes.get(key)
            refused = (report and report.refused) or record.a3_refusal(key.name, node.labels if node else {})
            groups["simulated" in npu_node.hardware.kind].append(
                NodeFabric(key.name, ()) if refused else npu_node.fabric
            )
        eids = {address: eid for report in self.probes.values() for address, eid in report.uboe_eids.items()}
        if (groups, eids) != self._planned_from:
            self._schedules, self._digests = await asyncio.to_thread(self._plan, groups, eids)
            self._planned_from = (groups, eids)
        await parallel.run(
            _log_failure(self._store_schedule(name)) for name in self._schedules if not self._has_schedule(name)
        )

    def _plan(
        self, groups: tuple[list[NodeFabric], ...], eids: Mapping[str, str]
    ) -> tuple[dict[str, NodeSchedule], dict[str, bytes]]:
        schedules = {name: each for nodes in groups for name, each in schedule.schedule(nodes, eids).items()}
        return schedules, {name: reports.digest(each.spec(self._period)) for name, each in schedules.items()}

    def _has_schedule(self, name: str) -> bool:
        report = self.probes.get(Key(None, name))
        return report is not None and report.spec_digest == self._digests[name]

    async def _store_schedule(self, name: str) -> None:
        spec = self._schedules[name].spec(self._period)
        if Key(None, name) in self.probes:
            if stored := await self._client.get(NPU_PROBE, name):
                self.probes.put(await self._client.update(NPU_PROBE, stored | {"spec": spec}))
        elif owner := await self._client.get(kinds.NPU_NODE, name):
            metadata = {"name": name, "ownerReferences": [meta.owner_reference(owner)]}
            body = {"apiVersion": keys.API_VERSION, "kind": "NPUProbe", "metadata": metadata, "spec": spec}
            self.probes.put(await self._client.create(NPU_PROBE, body))

    def _is_reporting(self, name: str) -> bool:
        """An agent writes nothing while nothing changes. Its Lease and kubelet tell that it lives."""
        npu_node, node = self._npu_nodes.get(Key(None, name)), self._nodes.get(Key(None, name))
        if npu_node is None or npu_node.problem or node is None or node.lost_since is not None:
            return False
        is_serving = bool(npu_node.hardware.healthy) and not nodeinfo.is_disconnected(node, npu_node.hardware)
        return is_serving and self._has_schedule(name)

    def _snapshot(self) -> ProbeSnapshot:
        npu_nodes = {name: self._npu_nodes.get(Key(None, name)) for name in self._schedules}
        return ProbeSnapshot(
            self._schedules,
            {
                name: (npu_node.fabric.super_pod_id, npu_node.fabric.rack_id)
                for name, npu_node in npu_nodes.items()
                if npu_node
            },
            {name: npu_node.hardware.healthy if npu_node else frozenset() for name, npu_node in npu_nodes.items()},
            {name: self.probes[Key(None, name)] for name in self._schedules if self._is_reporting(name)},
        )

    async def update_faults(self) -> None:
        stored = {key.name: body for key, body in self.faults.items()}
        existing = {name: spec for name, body in stored.items() if (spec := parse_network_fault(body))}
        before, inputs = self._decision, (self._snapshot(), existing)
        if inputs != self._decided_from:
            self._decision, self._decided_from = await asyncio.to_thread(fault_decision.decide, *inputs), inputs
        now = self._decision
        for silent in sorted(now.blackouts - before.blackouts, key=list(Network).index):
            _log.warning("No %s probe at all is answered, so nothing is blamed. Is ping filtered there?", silent)
        # Agents report at different moments. Only what two periods in a row agree on is acted on.
        await parallel.run(
            _log_failure(self._report(name, spec, stored.get(name)))
            for name, spec in now.suspects.items()
            if before.suspects.get(name) == spec != existing.get(name)
        )
        # A fault is deleted only once those that replace it exist.
        waiting = any(Key(None, name) not in self.faults for name in now.suspects.keys() & before.suspects.keys())
        await parallel.run(
            _log_failure(self._clear(stored[name], existing[name], *why))
            for name, why in now.cleared.items()
            if name in before.cleared and not (waiting and why[0] == "Superseded")
        )

    async def _report(self, name: str, spec: NetworkFaultSpec, stored: Json | None) -> None:
        if stored is not None:
            return self.faults.put(await self._client.update(NETWORK_FAULT, stored | {"spec": spec.json_object()}))
        metadata = {"name": name, "labels": {_OURS: "probes"}}
        body = {"apiVersion": keys.API_VERSION, "kind": "NetworkFault", "metadata": metadata}
        self.faults.put(created := await self._client.create(NETWORK_FAULT, body | {"spec": spec.json_object()}))
        self._record_event(created, "Suspected", spec.message, warning=True)

    async def _clear(self, stored: Json, spec: NetworkFaultSpec, reason: str, words: str) -> None:
        if await self._client.delete(NETWORK_FAULT.path(name=stored["metadata"]["name"]), stored["metadata"]["uid"]):
            self.faults.remove(Key.of(stored))
            self._record_event(
                stored, reason, f"{spec.network}: {spec.suspect} is no longer suspected: {words}.", False
            )

    def _record_event(self, fault: Json, reason: str, message: str, warning: bool) -> None:
        _log.log(logging.WARNING if warning else logging.INFO, "NetworkFault %s: %s", Key.of(fault).name, message)
        # An Event needs a namespace, and the fault has none.
        about = {"apiVersion": keys.API_VERSION, "kind": "NetworkFault"}
        about_metadata = {"metadata": fault["metadata"] | {"namespace": "default"}}
        self._events.record(about | about_metadata, reason, message, warning)


async def _log_failure(write: Awaitable[None]) -> None:
    """One object's failure holds up no other, and the next period tries again."""
    try:
        with ignoring(404, 409):
            await write
    except ApiError as error:
        _log.warning("%s", error)
