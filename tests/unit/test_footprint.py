"""A gang whose RankTable etcd would not take is refused in words."""

import uuid

import orjson
import pytest

from a5_operator.api.ranktable import MAX_PODS, Phase, RankTableStatus, Seat, StoredPlan
from a5_operator.controller import footprint
from a5_operator.ranktable.build import Refused
from tests.support.situations import decide, pod

NEW = RankTableStatus()


def status(name_length, planned=True, seated=True):
    nodes = ("n" * name_length,) * MAX_PODS
    plan = StoredPlan(nodes=nodes, summary="", priority=0, submitted="", npus_per_pod=8)
    seats = (Seat.of(str(uuid.uuid4()), nodes[0], tuple(range(8))),) * MAX_PODS
    return RankTableStatus(plan=plan if planned else None, pods=seats if seated else ())


@pytest.mark.parametrize(("longest", "planned"), [(47, True), (98, False)])
def test_the_limit_is_where_the_json_outgrows_its_room(longest, planned):
    fitting, too_long = status(longest, planned), status(longest + 1, planned)
    footprint.check(NEW, fitting)
    with pytest.raises(Refused, match=f"these 8,192 need .* up to {longest + 1} characters"):
        footprint.check(NEW, too_long)
    sizes = [len(orjson.dumps(found.json_object())) for found in (fitting, too_long)]
    assert sizes[0] - 1024 < footprint.MAX_LIST_BYTES < sizes[1]


def test_a_plan_is_refused_before_it_has_seats():
    footprint.check(NEW, status(47, seated=False))
    with pytest.raises(Refused):
        footprint.check(NEW, status(48, seated=False))


def test_what_is_stored_already_stays():
    stored = status(50)
    footprint.check(stored, stored.model_copy(update={"repairs": 1}))


def test_the_job_is_blocked_and_gets_no_table(monkeypatch):
    monkeypatch.setattr(footprint, "MAX_LIST_BYTES", 100)
    decided = decide([pod(0), pod(1)])
    assert (decided.status.phase, decided.status.pods, decided.table) == (Phase.BLOCKED, (), None)
    assert "Use fewer pods" in decided.status.story
