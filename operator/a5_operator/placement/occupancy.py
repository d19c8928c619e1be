"""Who is on each node. Nothing is counted that is not in the API server, so it all survives a restart."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import RankTable, RankTableStatus, StoredPlan
from a5_operator.errors import UserError
from a5_operator.placement import hosts
from a5_operator.placement.hosts import Host, Machine, Tenant
from a5_operator.placement.line import Turn, Waiter
from a5_operator.placement.nodes import NO_HARDWARE, NodeView
from a5_operator.placement.request import Plan
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.pods import Pod


@dataclass(frozen=True)
class Promise:
    """A plan's hold on its nodes. It counts for each pod until that pod is there itself."""

    workload_uid: str
    turn: Turn
    nodes: tuple[str, ...]
    needs: Needs


@dataclass(frozen=True)
class TableView:
    """A RankTable."""

    body: Json
    status: RankTableStatus
    promise: Promise | None


def parse_table(body: Json) -> TableView:
    metadata, status = body["metadata"], RankTableStatus()
    metadata.pop("managedFields", None)
    with contextlib.suppress(UserError):
        status = documents.validate(RankTable, body).status
    owners, plan = metadata.get("ownerReferences"), status.plan
    if plan is None or not owners or metadata.get("deletionTimestamp"):
        return TableView(body, status, None)
    turn = Turn(-plan.priority, plan.submitted, metadata.get("namespace", ""), metadata["name"])
    needs = Needs(plan.npus_per_pod, tuple(sorted(plan.resources.items())), frozenset(plan.host_ports))
    return TableView(body, status, Promise(owners[0]["uid"], turn, plan.nodes, needs))


def to_store(waiter: Waiter, plan: Plan) -> StoredPlan:
    needs = waiter.request.needs
    return StoredPlan(
        nodes=tuple(spot.node for spot in plan.spots),
        racks=plan.racks or None,
        super_pods=plan.super_pods or None,
        summary=str(plan),
        priority=-waiter.turn.minus_priority,
        submitted=waiter.turn.created,
        npus_per_pod=needs.npus,
        resources=dict(needs.resources),
        host_ports=tuple(sorted(needs.host_ports)),
    )


def survey(
    machines: Iterable[Machine], npu_nodes: Mapping[str, NodeView], pods: Iterable[Pod], promises: Iterable[Promise]
) -> list[Host]:
    """`pods` need not be all: the NPUs of the others are known from the NPUNodes, though not their CPU or memory."""
    bound: dict[str | None, dict[str, Pod]] = defaultdict(dict)
    for pod in pods:
        bound[pod.node][pod.uid] = pod
    promised: dict[str, list[tuple[Promise, int]]] = defaultdict(list)
    turns = {}
    for promise in promises:
        turns[promise.workload_uid] = promise.turn
        for node, count in Counter(promise.nodes).items():
            promised[node].append((promise, count))

    found = []
    for machine in machines:
        view, present = npu_nodes.get(machine.name), bound.get(machine.name, {})
        held = view.allocations if view else {}
        # A pod that is being deleted keeps its NPUs until it is gone or has finished.
        tenants = [
            Tenant(pod.needs, pod.owner and turns.get(pod.owner.uid), held.get(uid, ()), pod.namespace, pod.labels)
            for uid, pod in present.items()
            if not pod.finished
        ]
        tenants += [Tenant(Needs(len(npus)), held=npus) for uid, npus in held.items() if uid not in present]
        for promise, count in promised.get(machine.name, ()):
            arrived = sum(tenant.job == promise.turn for tenant in tenants)
            tenants += [Tenant(promise.needs, promise.turn, promised=True)] * (count - arrived)
        found.append(hosts.host(machine, view.hardware if view else NO_HARDWARE, tenants))
    return found
