"""What the first release wrote to the API server. Never regenerate the files in tests/stored: add new ones."""

import dataclasses
import json
from pathlib import Path

import pytest

from a5_operator.api.ranktable import PlanState
from a5_operator.lifecycle import decision, spec
from a5_operator.lifecycle.state import Limits, State
from a5_operator.placement import cluster, occupancy
from a5_operator.ranktable import build
from a5_operator.workloads import adapters, pods
from tests.support.situations import CLOCK, MACHINES, NODES

STORED = Path(__file__).parents[1] / "stored"


def test_a_running_job_keeps_its_pods_its_plan_and_its_bytes():
    job, table, *bodies = map(json.loads, (STORED / "running-job.jsonl").read_text().splitlines())
    view, members = occupancy.parse_table(table), [pods.parse(body) for body in bodies]
    assert {(pod.member.ref, adapters.table_name(pod.member.ref)) for pod in members} == {(view.ref, "train")}
    found = spec.gang_of(adapters.of(view.ref), job, view.ref, "train", members, view)
    now = State(found, members, NODES, MACHINES, view.status, view.uid, None, CLOCK, Limits())

    decided = decision.decide(now, build.build)
    assert (decided.restart, decided.release, decided.table) == ((), (), None)
    assert decided.status.model_copy(update={"conditions": view.status.conditions, "npu_seconds": None}) == view.status
    assert (decided.status.ready_message, list(view.reservation.nodes)) == (
        view.status.ready_message,
        table["status"]["plan"]["nodes"],
    )
    hosts = cluster.node_infos(MACHINES.values(), NODES, members, [view.reservation])
    assert [len(host.pods) for host in hosts] == [1, 1, 0]

    replaced = dataclasses.replace(now, pods=[members[0], dataclasses.replace(members[1], uid="new")])
    assert decision.decide(replaced, build.build).table.digest == table["status"]["digest"]


@pytest.mark.parametrize(
    ("flags", "state"),
    [
        ({}, PlanState.ACTIVE),
        ({"abandoned": True}, PlanState.ABANDONED),
        ({"abandoned": True, "repair": True}, PlanState.REPAIRING),
        ({"abandoned": True, "repair": True, "lapsed": True}, PlanState.LAPSED),
    ],
)
def test_a_plans_flags_give_its_state_and_its_state_gives_those_flags(flags, state):
    table = json.loads((STORED / "running-job.jsonl").read_text().splitlines()[1])
    active = occupancy.parse_table(table).status.plan
    table["status"]["plan"] |= flags
    assert occupancy.parse_table(table).status.plan == active.in_state(state)
