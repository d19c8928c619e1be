"""Plans for all waiting jobs, by priority and then age.

A job may pass one that does not fit. But once a waiting job would fit were it not for jobs that are behind
it in line, the nodes that it would then get are kept for it. That choice does not depend on the jobs
behind it, so it stays put while they drain, and no stream of small jobs can starve a large one.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from a5_operator.placement import planner, room
from a5_operator.placement.hosts import Host, Tenant, Unfit
from a5_operator.placement.request import Plan, Refusal, Request

_KEPT = Unfit("kept for a job that is ahead in line")


class Turn(NamedTuple):
    """A job's place in line, lowest first. It also names the job."""

    minus_priority: int
    created: str
    namespace: str
    name: str


@dataclass(frozen=True)
class Waiter:
    turn: Turn
    request: Request
    revision: str = ""


def serve(hosts: Iterable[Host], waiters: Iterable[Waiter]) -> dict[Turn, Plan | Refusal]:
    """A tenant that is ours has its job's Turn as its `job`."""
    cluster = {host.machine.name: host for host in hosts}
    promised_to: set[Hashable] = {t.job for host in cluster.values() for t in host.tenants if t.promised}
    answers: dict[Turn, Plan | Refusal] = {}
    refused: dict[Request, Refusal] = {}
    for waiter in sorted(waiters, key=lambda waiter: waiter.turn):
        turn, request = waiter.turn, waiter.request
        if turn in promised_to:
            # A job that plans again has kept its old nodes until now, so that nobody slipped in.
            cluster |= _without(cluster, lambda tenant, turn=turn: tenant.promised and tenant.job == turn)
            refused.clear()
        if request in refused:
            answers[turn] = refused[request]
            continue
        answer = answers[turn] = planner.plan(list(cluster.values()), request)
        if isinstance(answer, Plan):
            tenant = Tenant(request.needs, turn, (), request.namespace, request.labels, promised=True)
            for spot in answer.spots:
                cluster[spot.node] = cluster[spot.node].with_tenants((*cluster[spot.node].tenants, tenant))
            continue
        if room.SHUNNED.reason not in answer.excluded:
            refused[request] = answer
        # Not for the first such job alone: it may wait for long, and for nodes that the others cannot use.
        for name in _nodes_to_keep(cluster, waiter):
            cluster[name] = replace(cluster[name], machine=replace(cluster[name].machine, unfit=_KEPT))
    return answers


def _nodes_to_keep(cluster: Mapping[str, Host], waiter: Waiter) -> Sequence[str]:
    cleared = _without(cluster, lambda tenant: isinstance(tenant.job, Turn) and tenant.job >= waiter.turn)
    answer = planner.plan(list({**cluster, **cleared}.values()), waiter.request) if cleared else None
    return [spot.node for spot in answer.spots] if isinstance(answer, Plan) else []


def _without(cluster: Mapping[str, Host], leaves: Callable[..., bool]) -> dict[str, Host]:
    """The hosts that change when some tenants leave."""
    return {
        name: host.with_tenants(tenant for tenant in host.tenants if not leaves(tenant))
        for name, host in cluster.items()
        if any(map(leaves, host.tenants))
    }
