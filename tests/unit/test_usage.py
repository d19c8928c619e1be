"""Periods, the pods that hold NPUs, and the sums of `a5ctl usage`."""

import contextlib
import datetime
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from a5_operator.agent.pod_metrics import MAX_ENDED_PODS, PodMetrics
from a5_operator.api.restarts import Activity
from a5_operator.errors import UserError
from a5_operator.usage import history, period
from a5_operator.usage.ended import KEEP_SECONDS
from a5_operator.usage.records import HeldTime, Holder, JobTime
from a5_operator.usage.report import Report
from a5_operator.workloads import pods
from tests.support import manifests

BEIJING = datetime.timezone(datetime.timedelta(hours=8))
MARCH = int(datetime.datetime(2026, 3, 1, tzinfo=BEIJING).timestamp())
NOW, DAY = MARCH + 10 * 86400, 86400


@pytest.mark.parametrize(
    ("text", "start"),
    [
        *((text, NOW - 7 * DAY) for text in ("7d", " 7D ", "1w", "168h", "7 days", "7 days ago", "now-7d", "-7d")),
        *((text, NOW - 5400) for text in ("1h30m", "1.5h", "90 minutes", "1 hour 30 mins", "5400s")),
        *((text, MARCH) for text in ("2026-03", "2026-03-01", "2026/3/1", "2026-03-01 0:00", "2026-02-28t16:00z")),
        ("2026-03-01T01:00:30+09:00", MARCH + 30),
    ],
)
def test_a_start_is_read_as_people_write_it(text, start):
    assert period.parse(text, None, NOW, BEIJING) == (start, NOW)


def test_a_period_ends_at_a_dates_first_midnight_and_never_in_the_future():
    assert period.parse("2026-03-01", "2026-03-02", NOW, BEIJING) == (MARCH, MARCH + DAY)
    assert period.parse("2026-03", "2026-04", NOW, BEIJING) == (MARCH, NOW)


@pytest.mark.parametrize(
    ("since", "until", "words"),
    [
        *((text, None, "--since must be a duration such as 7d") for text in ("", "7", "1mo", "500ms", "01/03/2026")),
        ("1M", None, "could mean minutes or months"),
        ("2026-02-30", None, "is not a valid time"),
        ("2027-01-01", None, "is not in the past"),
        ("2026-03-01", "2026-03-01", "A date stands for the midnight at which it begins"),
        ("1d", "2d", "is not after --since"),
        ("401d", None, "at most 400 days"),
        ("1d", "soon", "--until must be"),
    ],
)
def test_a_wrong_period_is_refused_with_its_cause(since, until, words):
    with pytest.raises(UserError, match=words):
        period.parse(since, until, NOW, BEIJING)


@given(st.text("0123456789-:T .+Zwdhms") | st.datetimes().map(datetime.datetime.isoformat))
def test_any_text_gives_a_period_in_the_past_or_a_message(text):
    with contextlib.suppress(UserError):
        start, end = period.parse(text, None, NOW)
        assert 0 < start < end == NOW


def test_a_labels_value_stays_text_in_a_query():
    assert history.selector([' cluster = "east" ', 'team=a"} or \\']) == r'{cluster="east",team="a\"} or \\"}'
    for text in ("cluster", "cluster=", "a-b=c", "cluster=~east", "cluster!=east"):
        with pytest.raises(UserError, match="--label must be NAME=VALUE"):
            history.selector([text])


def pod(index=0, managed=True, ends=(), owner=None, **status):
    body = manifests.pod_of(manifests.job(managed=managed), index)
    body["metadata"] |= {"namespace": "team", "uid": f"uid-{index}"}
    if owner is not None:
        body["metadata"]["ownerReferences"] = owner
    containers = [{"name": "other", "state": {"terminated": {"exitCode": 0, "finishedAt": end}}} for end in ends]
    started = {"phase": "Running", "startTime": "1970-01-01T00:01:40Z", "containerStatuses": containers}
    return pods.parse(body | {"status": started | status})


ENDS = ("1970-01-01T00:03:20Z", "1970-01-01T00:02:30Z", None)
NOTEBOOK = {"apiVersion": "example.com/v1", "kind": "Notebook", "name": "mine", "uid": "1", "controller": True}


@pytest.mark.parametrize(
    ("found", "job", "held"),
    [
        (pod(), "train", 8 * 900),
        (pod(phase="Pending"), "train", 8 * 900),
        (pod(ends=ENDS), "train", 8 * 900),
        (pod(ends=ENDS, phase="Failed"), "train", 8 * 100),
        (pod(managed=False), "job/train", 8 * 900),
        (pod(managed=False, owner=[]), "pod/train-0", 8 * 900),
        (pod(managed=False, owner=[NOTEBOOK]), "notebook/mine", 8 * 900),
    ],
)
def test_a_pod_holds_its_npus_from_admission_until_its_last_container_ends(found, job, held):
    assert Holder.of(found).held_time(1000, None) == HeldTime("team", job, held)


@pytest.mark.parametrize("condition", [("PodReadyToStartContainers", "False"), ("DisruptionTarget", "True")])
@pytest.mark.parametrize("ends", [(), (None,), ENDS])
def test_a_pod_whose_container_never_started_holds_its_npus_until_it_is_stopped(condition, ends):
    stopped = {"type": condition[0], "status": condition[1], "lastTransitionTime": "1970-01-01T00:10:00Z"}
    assert Holder.of(pod(ends=ends, phase="Failed", conditions=[stopped])).until == 600
    assert Holder.of(pod(ends=ENDS[:2], phase="Failed", conditions=[stopped])).until == 200


def test_a_pod_that_kubelet_has_not_admitted_holds_nothing():
    assert Holder.of(pod(startTime=None)) is None
    assert Holder.of(pod(phase="Failed", reason="UnexpectedAdmissionError")) is None


def returned_at(exported):
    families = {family.name: family for family in exported.collect({})}
    return {each.labels["uid"]: each.value for each in families["a5_pod_held_until_timestamp_seconds"].samples}


def test_the_agent_reports_an_end_for_ten_minutes():
    exported, finished = PodMetrics(), pod(0, ends=ENDS, phase="Succeeded")
    with mock.patch("time.time", return_value=300) as clock:
        for index in range(4):
            exported.on_pod(None, pod(index))
        exported.on_pod(pod(0), finished)
        exported.on_pod(finished, None)
        exported.on_pod(pod(1), None)
        exported.on_pod(pod(2), pod(2, phase="Failed", reason="Evicted"))
        clock.return_value = 400
        assert returned_at(exported) == {"uid-0": 200, "uid-1": 300, "uid-2": 300, "uid-3": 400}
        clock.return_value = 300 + KEEP_SECONDS
        assert returned_at(exported).keys() == {"uid-3"}


def test_a_restarted_agent_does_not_replace_an_end_that_only_its_predecessor_knew():
    exported = PodMetrics()
    exported.on_pod(None, pod(phase="Failed", reason="Evicted"))
    assert returned_at(exported) == {}


def test_the_agent_reports_only_the_pods_that_ended_last():
    exported, count = PodMetrics(), 3 * MAX_ENDED_PODS
    with mock.patch("time.time") as clock:
        for index in range(count):
            clock.return_value = 300 + index
            exported.on_pod(None, pod(index))
            exported.on_pod(pod(index), None)
        assert returned_at(exported).keys() == {f"uid-{index}" for index in range(count - MAX_ENDED_PODS, count)}


def test_the_busy_share_is_weighted_by_held_time_and_leaves_out_what_was_not_measured():
    held = [
        HeldTime("team", "a", 10800, 10800, 10800),
        HeldTime("team", "b", 3600, 3600, 0),
        HeldTime("team", "b", 7200),
    ]
    total = Report.of(held).total
    assert (total.held, total.measured, total.busy_share, total.running) == (6, 4, 0.75, None)


def test_held_hours_are_unknown_for_a_job_that_ran_without_a_pod_on_record():
    ran = {Activity.STARTING: 3600, Activity.RUNNING: 3600, Activity.RECOVERING: 7200}
    jobs = Report.of([JobTime("team", "waits", {Activity.QUEUED: 60}), JobTime("team", "ran", ran)]).jobs
    assert (jobs["team", "waits"].held, jobs["team", "ran"].held, jobs["team", "ran"].lost) == (0, None, 3)
