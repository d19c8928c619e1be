"""The leader's informers and their indexes. Each change is reported to the jobs and the nodes that it concerns."""

import contextlib
import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.network import NetworkFaultSpec
from a5_operator.api.ranktable import MAX_PODS, PodAllocation
from a5_operator.api.settings import Restart
from a5_operator.api.supervisors import PodReport, SupervisorReport
from a5_operator.controller import workloads
from a5_operator.errors import UserError
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.workqueue import FOLD_SECONDS
from a5_operator.lifecycle.state import Outage
from a5_operator.placement import nodes, occupancy
from a5_operator.placement.nodeinfo import Node
from a5_operator.placement.nodes import NPUNodeInfo
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.workloads import adapters, pod_claims, pods
from a5_operator.workloads.adapters import ray
from a5_operator.workloads.info import Ref
from a5_operator.workloads.pods import Pod

_SETTLE_SECONDS = 300
_PODS_A_SECOND = 4000
_NPU_NODE_PAGE = 64
"""An NPUNode is about 15 kB of JSON, and several times that while it is decoded."""


class Cache:
    """A job's key is its RankTable's namespace and name."""

    def __init__(self, enqueue: Callable[[Key, float], None]) -> None:
        """`enqueue` gets each job that a change concerns, and how long its run may wait for further changes."""
        self.pods = Informer(Query(kinds.POD, labels=keys.MANAGED_SELECTOR), _parse_pod, self._on_pod)
        self.nodes = Informer(Query(kinds.NODE), nodes.parse_node, self._on_node)
        self.npu_nodes = Informer(Query(kinds.NPU_NODE, page=_NPU_NODE_PAGE), nodes.parse_npu_node, self._on_npu_node)
        self.tables = Informer(Query(kinds.RANK_TABLE), occupancy.parse_table, self._on_table)
        self.network_faults = Informer(Query(kinds.NETWORK_FAULT), nodes.parse_network_fault, self._on_network_fault)
        self.reports = Informer(Query(kinds.SUPERVISOR_REPORT), _parse_report, self._on_report)
        self.namespaces = Informer(
            Query(kinds.NAMESPACE, metadata_only=True), nodes.parse_namespace, self._on_namespace
        )
        self.informers: list[Informer[Any]] = [self.pods, self.nodes, self.npu_nodes, self.tables]
        self.informers += [self.network_faults, self.reports, self.namespaces]
        self.departed: dict[str, int] = {}
        """The UIDs of the pods that ended last, oldest first, each with the Unix time at which it did."""
        self.on_nodes: Callable[[Iterable[str]], None] = lambda _names: None
        """Gets the nodes whose hardware or pods have changed."""
        self.on_namespaces: Callable[[], None] = lambda: None
        self.on_reservation: Callable[[Key], None] = lambda _key: None
        self.on_table: list[Callable[[RankTableInfo | None, RankTableInfo | None], None]] = []
        self._enqueue = enqueue
        self._job_of_member: dict[str, Key] = {}
        """By pod UID, for the tables of jobs that restart in place. The pod itself may be gone."""
        self._pods_of: dict[Key, dict[str, Pod]] = defaultdict(dict)
        self._followers_of: dict[Key, dict[str, Pod]] = defaultdict(dict)
        self._pods_on: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._ray_pods: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._jobs_on: dict[str, Counter[Key]] = defaultdict(Counter)
        self._avoiding: dict[Key, RankTableInfo] = {}
        self._with_npus: set[str] = set()
        self._failed: dict[str, int] = {}
        self._recovered: dict[str, tuple[int, float]] = {}

    def enqueue(self, key: Key) -> None:
        # A run costs as much as the job has pods, so a large job's changes are gathered for longer.
        self._enqueue(key, FOLD_SECONDS + len(self._pods_of.get(key, ())) / _PODS_A_SECOND)

    def pods_of(self, key: Key) -> list[Pod]:
        """Some may linger from an earlier workload of the same name, or have lost their workload."""
        return list(self._pods_of.get(key, {}).values())

    def followers_of(self, key: Key) -> list[Pod]:
        """The live pods without NPUs that have asked for the gang's variables."""
        return list(self._followers_of.get(key, {}).values())

    def pods_of_ray_cluster(self, uid: str) -> Collection[Pod]:
        return self._ray_pods.get(uid, {}).values()

    def pods_on(self, node: str) -> list[Pod]:
        return list(self._pods_on.get(node, {}).values())

    def nodes_named(self, names: Iterable[str]) -> dict[str, Node]:
        return {name: node for name in names if (node := self.nodes.get(Key(None, name)))}

    def npu_nodes_named(self, names: Iterable[str]) -> dict[str, NPUNodeInfo]:
        return {name: npu_node for name in names if (npu_node := self.npu_nodes.get(Key(None, name)))}

    def reports_on(self, allocations: Iterable[PodAllocation]) -> dict[str, PodReport]:
        """Only the agent of a pod's own node is believed."""
        found = (self.reports.get(Key(None, each.node), {}).get(each.uid) for each in allocations)
        return {report.uid: report for report in found if report}

    def avoided_by_siblings(self, key: Key, ref: Ref) -> dict[str, int]:
        siblings = (table for other, table in self._avoiding.items() if _is_sibling(other, table, key, ref))
        return {node: until for table in siblings for node, until in table.status.avoided.items()}

    @property
    def outage(self) -> Outage:
        # Kubelets come back seconds apart, and the last of them must not look like a failure of their own.
        cutoff = time.monotonic() - _SETTLE_SECONDS
        self._recovered = {name: found for name, found in self._recovered.items() if found[1] > cutoff}
        times = {name: since for name, (since, _) in self._recovered.items()} | self._failed
        return Outage(sorted(times.values()), len(self._with_npus))

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old is not None:
            if new is None or new.finished or new.uid != old.uid:
                self.departed.setdefault(old.uid, int(time.time()))
                if len(self.departed) > MAX_PODS:
                    del self.departed[next(iter(self.departed))]
            if old.node:
                _discard(self._pods_on, old.node, old.uid)
            if old.owner and old.npus and ray.is_cluster(old.owner):
                _discard(self._ray_pods, old.owner.uid, old.uid)
            if key := _job_of(old):
                _discard(self._pods_of, key, old.uid)
                self._index_nodes(key, _nodes_of(old), -1)
                self.enqueue(key)
        if new is not None:
            if new.node:
                self._pods_on[new.node][new.uid] = new
            if new.owner and new.npus and ray.is_cluster(new.owner):
                self._ray_pods[new.owner.uid][new.uid] = new
            if key := _job_of(new):
                self._pods_of[key][new.uid] = new
                self._index_nodes(key, _nodes_of(new), 1)
                self.enqueue(key)
        self._index_follower(old, new)
        self.on_nodes(pod.node for pod in (old, new) if pod and pod.node)

    def _index_follower(self, old: Pod | None, new: Pod | None) -> None:
        if old and (key := _followed_by(old)):
            _discard(self._followers_of, key, old.uid)
        if new and (key := _followed_by(new)):
            self._followers_of[key][new.uid] = new
            self.enqueue(key)

    def _on_table(self, old: RankTableInfo | None, new: RankTableInfo | None) -> None:
        table = new or old
        assert table is not None
        key = Key.of(table.body)
        self.enqueue(key)
        for listener in self.on_table:
            listener(old, new)
        for allocation in old.status.pods if old and self._job_of_member else ():
            self._job_of_member.pop(allocation.uid, None)
        if new and (new.status.attempt or (new.spec and new.spec.restart is Restart.IN_PLACE)):
            self._job_of_member |= dict.fromkeys((allocation.uid for allocation in new.status.pods), key)
        was, now = (each.status.plan.nodes if each and each.status.plan else () for each in (old, new))
        if was != now:
            self._index_nodes(key, was, -1)
            self._index_nodes(key, now, 1)
        if (old and old.reservation) != (new and new.reservation):
            self.on_reservation(key)
        self._avoiding.pop(key, None)
        if new and new.status.avoided:
            self._avoiding[key] = new
        if table.ref and (old.status.avoided if old else {}) != (new.status.avoided if new else {}):
            for other in [other for other, each in self.tables.items() if _is_sibling(other, each, key, table.ref)]:
                self.enqueue(other)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        self._on_hardware({node.name for node in (old, new) if node})

    def _on_npu_node(self, old: NPUNodeInfo | None, new: NPUNodeInfo | None) -> None:
        self._on_hardware({npu_node.fabric.name for npu_node in (old, new) if npu_node})

    def _on_report(self, old: dict[str, PodReport] | None, new: dict[str, PodReport] | None) -> None:
        old, new = old or {}, new or {}
        for uid in old.keys() | new.keys():
            if old.get(uid) != new.get(uid) and (key := self._job_of_member.get(uid)):
                self.enqueue(key)

    def _on_network_fault(self, old: NetworkFaultSpec | None, new: NetworkFaultSpec | None) -> None:
        self.on_nodes(name for fault in (old, new) if fault for name in fault.nodes)

    def _on_namespace(self, _old: object, _new: object) -> None:
        self.on_namespaces()

    def _on_hardware(self, names: set[str]) -> None:
        self.on_nodes(names)
        for name in names:
            self._note_failure(name)
            for key in self._jobs_on.get(name, ()):
                self.enqueue(key)

    def _index_nodes(self, key: Key, names: Iterable[str], change: int) -> None:
        for name in names:
            self._jobs_on[name][key] += change
            if not self._jobs_on[name][key]:
                _discard(self._jobs_on, name, key)

    def _note_failure(self, name: str) -> None:
        npu_node, node = self.npu_nodes.get(Key(None, name)), self.nodes.get(Key(None, name))
        self._with_npus.discard(name)
        if name in self._failed:
            self._recovered[name] = self._failed.pop(name), time.monotonic()
        if node is None:
            self._recovered.pop(name, None)
        elif npu_node and npu_node.hardware.npus:
            self._with_npus.add(name)
            times = [fault.since for fault in npu_node.faults if fault.disrupts]
            if times := times + ([] if node.lost_since is None else [node.lost_since]):
                self._failed[name] = max(times)


def _parse_pod(body: Json) -> Pod:
    pod = pods.parse(body)
    if not pod.member.ref.is_pods:
        return pod
    return dataclasses.replace(pod, manifest=workloads.pack(pod_claims.as_recorded(body) | {"status": {}}))


def _parse_report(body: Json) -> dict[str, PodReport]:
    with contextlib.suppress(UserError):
        return {report.uid: report for report in documents.validate(SupervisorReport, body).pods}
    return {}


def _discard(index: dict[Any, Any], key: object, member: object) -> None:
    del index[key][member]
    if not index[key]:
        del index[key]


def _is_sibling(other: Key, table: RankTableInfo, key: Key, ref: Ref) -> bool:
    """Whether the table is for the same workload, though perhaps for another of its gangs."""
    return other.namespace == key.namespace and table.ref is not None and table.ref._replace(part=ref.part) == ref


def _nodes_of(pod: Pod) -> list[str]:
    node = pod.node or (pod.pin and pod.pin.node) or (pod.kueue and pod.kueue.node)
    return [node] if node else []


def _followed_by(pod: Pod) -> Key | None:
    follows = not pod.npus and (pod.gated or keys.LEADER_PORT in pod.follower_annotations)
    return Key(pod.namespace, adapters.table_name(pod.orphan_of or pod.member.ref)) if follows and pod.is_live else None


def _job_of(pod: Pod) -> Key | None:
    # A pod whose workload was deleted with --cascade=orphan runs on with the table that it has.
    kept = pod.rank_annotations.get(keys.TABLE) if pod.owner is None else None
    return Key(pod.namespace, kept or adapters.table_name(pod.orphan_of or pod.member.ref)) if pod.npus else None
