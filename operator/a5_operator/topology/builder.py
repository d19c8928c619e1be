"""Builds the picture from the cluster's objects. The planner's own code decides whether a node can take a job."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from a5_operator import documents
from a5_operator.api import keys, meta, npunode, ranktable
from a5_operator.api.meta import Condition, Json, Model
from a5_operator.api.npunode import (
    HAS_HEALTHY_NPUS,
    MAX_NPUS,
    READY,
    Allocation,
    Fault,
    Interface,
    Place,
    SharingStatus,
)
from a5_operator.api.ranktable import Phase, RankTable
from a5_operator.errors import UserError
from a5_operator.fabric.faults import Handling
from a5_operator.fabric.ids import PhysicalId, device_name
from a5_operator.placement import first_fit, nodeinfo, sources, within_node
from a5_operator.placement.nodeinfo import NodeInfo
from a5_operator.placement.nodes import NO_HARDWARE
from a5_operator.placement.queue import QueueKey
from a5_operator.topology.picture import (
    Job,
    Node,
    Npu,
    Picture,
    Problem,
    ProblemKind,
    Shares,
    Use,
    count_racks,
    severity_order,
)
from a5_operator.workloads.manifest import Metadata, Part


class _Device(Model):
    physical_id: PhysicalId
    health: str


class _Report(Model):
    """An NPUNode's status without its levels, which are most of its bytes and most of what can be malformed."""

    product: str | None = None
    super_pod_id: Place | None = None
    rack_id: Place | None = None
    npus: tuple[_Device, ...] = ()
    allocations: tuple[Allocation, ...] = ()
    sharing: SharingStatus | None = None
    faults: tuple[Fault, ...] = ()
    conditions: tuple[Condition, ...] = ()


class _Named(Part):
    metadata: Metadata


def picture(items: Iterable[Json]) -> Picture:
    """Builds the picture from Nodes and NPUNodes, and from any Pods, RankTables and NetworkFaults among the items."""
    found, pods = defaultdict(list), []
    for item in items:
        if documents.kind_of(item) == "pod":
            pods.append(_metadata(item))
        else:
            found[documents.kind_of(item)].append(item)
    # The pods are left out, so that every plan appears in full as a reservation on its nodes.
    node_infos = sources.cluster(item for group in found.values() for item in group).node_infos
    reports = {_metadata(item).name: _report(item) for item in found["npunode"]}
    tables = [documents.validate(RankTable, item) for item in found["ranktable"]]
    jobs_by_pod = _jobs_by_pod(tables, pods)
    ended = {entry.uid for table in tables if table.status.phase is Phase.FINISHED for entry in table.status.pods}
    reports = {name: _without_ended_pods(report, ended) for name, report in reports.items()}
    nodes = [
        _node(info, reports.get(info.node.name, _Report()), jobs_by_pod)
        for info in node_infos
        if info.node.name in reports or info.node.allocatable.get(keys.RESOURCE) or keys.PRODUCT in info.node.labels
    ]
    return Picture(tuple(sorted(nodes, key=_position)), _jobs(tables, nodes))


def _metadata(item: Json) -> Metadata:
    try:
        return documents.validate(_Named, item).metadata
    except UserError as error:
        raise UserError(f"a {documents.kind_of(item)}: {error}") from None


def _report(item: Json) -> _Report:
    with contextlib.suppress(UserError):  # The node's NodeInfo reports that the NPUNode is malformed, and why.
        return documents.validate(_Report, item.get("status"))
    return _Report()


def _without_ended_pods(report: _Report, ended: set[str]) -> _Report:
    """The last report of an agent that is down still lists the pods that have ended since."""
    if not npunode.agent_down(report.conditions):
        return report
    return report.model_copy(update={"allocations": tuple(a for a in report.allocations if a.pod_uid not in ended)})


def _job_id(table: RankTable) -> str:
    return f"{table.metadata.namespace or ''}/{table.metadata.name}"


def _jobs_by_pod(tables: list[RankTable], pods: list[Metadata]) -> dict[str, str]:
    """A table lists its pods only once it is published. Before that, the pods name the table."""
    by_uid = {table.metadata.uid: _job_id(table) for table in tables if table.metadata.uid}
    annotated = {pod.uid: by_uid.get((pod.annotations or {}).get(keys.TABLE_UID, "")) for pod in pods}
    listed_in_table = {entry.uid: _job_id(table) for table in tables for entry in table.status.pods}
    return {uid: job for uid, job in annotated.items() if uid and job} | listed_in_table


def _position(node: Node) -> tuple[object, ...]:
    """The sort key. Nodes in no super pod or rack come last, and node-9 comes before node-10."""
    name = re.sub("[0-9]+", lambda digits: digits[0].zfill(12), node.name)
    return node.super_pod is None, node.super_pod, node.rack is None, node.rack, name, node.name


def _node(info: NodeInfo, report: _Report, jobs_by_pod: Mapping[str, str]) -> Node:
    labels, place = info.node.labels, (report.super_pod_id, report.rack_id)
    if not report.npus:  # The labels keep the last super pod and rack that the agent reported.
        with contextlib.suppress(UserError):
            place = keys.place_number(labels, keys.SUPER_POD_LABEL), keys.place_number(labels, keys.RACK_LABEL)
    npus = tuple(_npus(info, report, jobs_by_pod))
    problems = sorted(dict.fromkeys([*_node_problems(info, report), *_npu_problems(npus, report)]), key=severity_order)
    return Node(info.node.name, report.product or labels.get(keys.PRODUCT), *place, npus, tuple(problems))


def _npus(info: NodeInfo, report: _Report, jobs_by_pod: Mapping[str, str]) -> Iterator[Npu]:
    holders = {npu: allocation for allocation in report.allocations for npu in allocation.npus}
    jobs = {npu: jobs_by_pod.get(holder.pod_uid) for npu, holder in holders.items()}
    planned = _planned(info, jobs)
    quarantined = {fault.npu for fault in report.faults if fault.level == Handling.QUARANTINE}
    for npu, healthy in sorted(_health(info, report).items()):
        holder, shares = holders.get(npu), _shares(npu, report.sharing)
        facts = {
            Use.QUARANTINED: npu in quarantined,
            Use.FAULTY: not healthy,
            Use.JOB: jobs.get(npu),
            Use.OTHER_POD: holder,
            Use.SHARED: shares,
            Use.PLANNED: npu in planned,
            Use.UNAVAILABLE: info.node.unfit or info.hardware.unfit or not _offers(info, npu),
        }
        use = next((use for use, holds in facts.items() if holds), Use.FREE)
        pod = f"{holder.namespace}/{holder.pod}" if holder else None
        yield Npu(npu, use, jobs.get(npu) or planned.get(npu), pod, shares)


def _shares(npu: PhysicalId, sharing: SharingStatus | None) -> Shares | None:
    """An NPU whose shares are withdrawn has only those that pods still hold."""
    if sharing is None or npu not in sharing.npus:
        return None
    pods = sharing.pods_on(npu)
    total = len(pods) if npu in sharing.withdrawn else sharing.shares_per_npu
    return Shares(total, pods) if total else None


def _offers(info: NodeInfo, npu: PhysicalId) -> bool:
    """Whether a new pod can get the NPU whole."""
    return not (info.hardware.interface is Interface.NONE or npu in info.hardware.shared or _offers_nothing(info))


def _health(info: NodeInfo, report: _Report) -> dict[PhysicalId, bool]:
    """Returns each NPU's health. An NPU that the node should have, but the driver does not list, counts as faulty."""
    health = {npu.physical_id: npu.health.casefold() == "healthy" for npu in report.npus}
    health = {fault.npu: False for fault in report.faults if fault.npu is not None} | health
    unseen = [PhysicalId(npu) for npu in range(MAX_NPUS) if npu not in health]
    return health | dict.fromkeys(unseen[: max(info.hardware.npus - len(health), 0)], False)


def _planned(info: NodeInfo, held: Mapping[PhysicalId, str | None]) -> dict[PhysicalId, str]:
    """Predicts which NPUs the planned pods will get, by choosing them as the agent or the scheduler would."""
    awaited: Counter[str] = Counter()
    demands: dict[str, list[first_fit.Demand]] = defaultdict(list)
    for pod in info.pods:
        if pod.reserved and isinstance(pod.job, QueueKey):
            job = f"{pod.job.namespace}/{pod.job.name}"
            awaited[job] += pod.needs.npus
            demands[job].append(first_fit.demand_of(pod.needs))
    free = set[PhysicalId]().union(*info.hardware.meshes) - held.keys()
    planned: dict[PhysicalId, str] = {}
    for job, count in sorted((awaited - Counter(filter(None, held.values()))).items()):
        left = free - planned.keys()
        if info.backlog is not None:
            chosen = first_fit.choose(demands[job], [mesh & left for mesh in info.hardware.meshes])
            planned |= dict.fromkeys(chosen[:count], job)
        elif left:
            planned |= dict.fromkeys(within_node.choose(min(count, len(left)), left, (), info.hardware.meshes), job)
    return planned


def _offers_nothing(info: NodeInfo) -> bool:
    """Kubelet reports an agent that has stopped before the operator does, and also while no operator runs."""
    return bool(info.node.allocatable) and nodeinfo.is_disconnected(info.node, info.hardware)


def _node_problems(info: NodeInfo, report: _Report) -> Iterator[Problem]:
    if info.node.lost_since is not None:
        yield Problem(ProblemKind.LOST, "The Node is not Ready, so its last report may be stale.")
    elif info.node.unfit:
        yield Problem(ProblemKind.CORDONED, "The Node takes no new pods.")
    if info.hardware.unfit == NO_HARDWARE.unfit:
        yield Problem(ProblemKind.NOT_READY, "It has no NPUNode. Is the agent running there?")
    elif (unfit := info.hardware.unfit) and "malformed" in unfit.reason:
        yield Problem(ProblemKind.MALFORMED, f"Its NPUNode is malformed: {unfit.detail}")
    elif down := npunode.agent_down(report.conditions):
        yield Problem(ProblemKind.AGENT_DOWN, f"{down.reason}: {down.message}")
    elif unfit:
        yield Problem(ProblemKind.NOT_READY, unfit.detail)
    elif _offers_nothing(info):
        yield Problem(ProblemKind.AGENT_DOWN, "Kubelet offers none of its NPUs. If this lasts, run `a5ctl doctor`.")
    for network, why in info.hardware.suspects.items():
        yield Problem(ProblemKind.SUSPECT, f"{network}: {why}")
    for condition in report.conditions:
        if not condition.holds and condition.type not in (READY, HAS_HEALTHY_NPUS):
            yield Problem(ProblemKind.WARNING, f"{condition.reason}: {condition.message}")


def _npu_problems(npus: tuple[Npu, ...], report: _Report) -> Iterator[Problem]:
    out = {npu.id: ProblemKind(npu.use) for npu in npus if npu.use in (Use.FAULTY, Use.QUARANTINED)}
    alike: dict[tuple[ProblemKind, str], list[str]] = defaultdict(list)
    for fault in report.faults:
        text = f"{fault.code} ({fault.level}) {fault.message}".rstrip()
        if fault.npu is None:
            yield Problem(ProblemKind.FAULTY, f"The node: {text}")
        else:
            alike[out.get(fault.npu, ProblemKind.WARNING), text].append(device_name(fault.npu))
    for (kind, text), names in alike.items():
        yield Problem(kind, f"{', '.join(names)}: {text}")
    if unexplained := sorted(out.keys() - {fault.npu for fault in report.faults}):
        yield Problem(ProblemKind.FAULTY, f"Unhealthy or missing: {', '.join(f'npu-{npu}' for npu in unexplained)}")


def _jobs(tables: list[RankTable], nodes: list[Node]) -> tuple[Job, ...]:
    npus: dict[str | None, list[tuple[Node, Npu]]] = defaultdict(list)
    for node in nodes:
        for npu in node.npus:
            npus[npu.job].append((node, npu))
    jobs = [_job(table, npus[_job_id(table)]) for table in tables]
    current = (job for job in jobs if job.nodes or job.phase != Phase.FINISHED)
    return tuple(sorted(current, key=lambda job: (-job.npus - job.planned_npus, job.id)))


def _job(table: RankTable, npus: list[tuple[Node, Npu]]) -> Job:
    degraded = meta.find(table.status.conditions, ranktable.DEGRADED)
    condition = degraded if degraded and degraded.holds else meta.find(table.status.conditions, ranktable.READY)
    held = sum(npu.pod is not None for _, npu in npus)
    return Job(
        id=_job_id(table),
        kind=table.spec.workload.kind,
        workload=table.spec.workload.name,
        phase=table.status.phase,
        reason=condition.reason if condition else "",
        message=condition.message if condition else "",
        pods=table.spec.pods,
        npus=held,
        planned_npus=len(npus) - held,
        nodes=len({node.name for node, _ in npus}),
        racks=count_racks(node for node, _ in npus),
    )
