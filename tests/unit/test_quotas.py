"""What a pod takes of a ResourceQuota, and whose turn it is."""

import itertools
import random
from collections import Counter

import pytest

from a5_operator.api import keys
from a5_operator.api.reasons import Reason
from a5_operator.lifecycle import quota_queue, quota_requests
from a5_operator.lifecycle.quota_requests import CountedPod, QuotaRequest
from a5_operator.placement.queue import QueueKey
from a5_operator.placement.reservations import awaited_until
from a5_operator.workloads import adapters, gang, quota
from a5_operator.workloads.info import Ref
from tests.support import examples, manifests

NPUS = f"requests.{keys.RESOURCE}"
ONE = quota.usage_of({"containers": [manifests.container(1)]})
GI = 2**30


def limits(hard, **spec):
    return quota.limits_of({"metadata": {"name": "team"}, "spec": {"hard": hard, **spec}})


def charges(spec, *resources, **scopes):
    found = limits(dict.fromkeys(resources, "1"), **scopes)
    return {limit.resource: quota.charge(limit, quota.usage_of(spec)) for limit in found}


def asking(requests=None, limits=None, **fields):
    return {"resources": {"requests": requests, "limits": limits}, **fields}


def test_a_pod_takes_its_peak_with_sidecars_and_overhead():
    spec = {
        "initContainers": [asking({"cpu": "1"}, restartPolicy="Always"), asking({"cpu": "4"}, {"memory": "1Gi"})],
        "containers": [asking({"cpu": "500m"}, {"cpu": "2", "memory": "3Gi", "hugepages-2Mi": "1Gi"})],
        "overhead": {"cpu": "100m", "ephemeral-storage": "5"},
    }
    expected = {"cpu": 5100, "limits.cpu": 2100, "requests.memory": 3 * GI, "hugepages-2Mi": GI, "count/pods": 1}
    expected |= {"ephemeral-storage": 5, "limits.ephemeral-storage": 0}
    assert charges(spec, *expected) == expected


def test_the_pods_own_resources_replace_its_containers():
    spec = {"containers": [asking({"cpu": "1"})], "resources": {"requests": {"cpu": "3"}, "limits": {"cpu": "6"}}}
    assert charges(spec, "cpu", "limits.cpu") == {"cpu": 3000, "limits.cpu": 6000}


def test_lines_that_no_pod_counts_against_are_left_out():
    assert limits(dict.fromkeys(("services", "requests.storage", f"limits.{keys.RESOURCE}", keys.RESOURCE), "1")) == ()


def test_the_status_counts_while_it_lags_behind_the_spec():
    body = {"metadata": {"name": "q"}, "spec": {"hard": {"cpu": "9"}}, "status": {"hard": {"cpu": "1500m"}}}
    (limit,) = quota.limits_of(body)
    assert (limit.hard, limit.text(limit.hard), limit.text(2000)) == (1500, "1500m", "2")


_ELSEWHERE = {"preferredDuringSchedulingIgnoredDuringExecution": [{"podAffinityTerm": {"namespaceSelector": {}}}]}


@pytest.mark.parametrize(
    ("term", "inside", "outside"),
    [
        (("Terminating", "Exists"), {"activeDeadlineSeconds": 5}, {}),
        (("NotTerminating", "Exists"), {}, {"activeDeadlineSeconds": 5}),
        (("BestEffort", "Exists"), {}, {"initContainers": [asking({"memory": "1"})]}),
        (("NotBestEffort", "Exists"), {"initContainers": [asking(limits={"cpu": "1"})]}, {}),
        (("PriorityClass", "In", ["high"]), {"priorityClassName": "high"}, {"priorityClassName": "low"}),
        (("PriorityClass", "NotIn", ["high"]), {}, {"priorityClassName": "high"}),
        (("PriorityClass", "DoesNotExist"), {}, {"priorityClassName": "high"}),
        (("CrossNamespacePodAffinity", "Exists"), {"affinity": {"podAntiAffinity": _ELSEWHERE}}, {}),
    ],
)
def test_scopes(term, inside, outside):
    forms = [
        {"scopeSelector": {"matchExpressions": [dict(zip(("scopeName", "operator", "values"), term, strict=False))]}}
    ]
    forms += [{"scopes": [term[0]]}] if term[1] == "Exists" else []
    for form, (fields, expected) in itertools.product(forms, ((inside, 1), (outside, 0))):
        assert charges({"containers": [manifests.container(1)], **fields}, "pods", **form) == {"pods": expected}


def test_what_admission_adds_is_remembered_until_the_template_changes():
    def cpu(npus, holders, known):
        job = manifests.job(containers=[manifests.container(npus)])
        demand = quota_requests.demand_of(gang.of(adapters.of_manifest(job), job), holders, known)
        return demand, demand.pod_sets[0].usage.get("requests.cpu")

    admitted = CountedPod(quota.usage_of({"containers": [asking({"cpu": "2"})]}), gated=True)
    known, first = cpu(8, [admitted], None)
    assert (first, cpu(8, [], known)[1]) == (2000, 2000)
    assert cpu(4, [admitted._replace(gated=False)], known)[1] is None


def request(name, pods, priority=0, **fields):
    return QuotaRequest(
        QueueKey(-priority, "", "team", name), name, Ref("batch/v1", "Job", name), ((ONE, pods),), **fields
    )


def gated(count):
    return {CountedPod(ONE, gated=True, removable=True): count}


def decide(requests, holders, now=0, turns=None, hard=None, seconds=600):
    return quota_queue.decide(limits(hard or {NPUS: "8"}), requests, holders, turns or {}, now, seconds)


def test_the_gangs_that_may_go_fit_together_and_the_first_that_fits_is_among_them():
    generator = random.Random(1)
    for _ in range(300):
        sizes = {name: generator.randint(1, 10) for name in "abcde"}
        left, holders = 8, {}
        for name in generator.sample(sorted(sizes), 5):
            if count := generator.randint(0, min(left, sizes[name])):
                holders[name], left = gated(count), left - count
        answer = decide(itertools.starmap(request, sizes.items()), holders)
        assert sum(sizes[name] for name in answer.turns) <= 8
        fitting = [name for name in sizes if sizes[name] <= 8]
        assert sorted(answer.turns) == fitting[: max(len(answer.turns), 1)]
        too_large = {name for name, wait in answer.waits.items() if wait.reason is Reason.EXCEEDS_QUOTA}
        assert too_large == sizes.keys() - fitting


def test_pods_that_are_being_removed_do_not_cost_the_first_gang_its_turn():
    body = manifests.pod_of(manifests.job("b", containers=[manifests.container(1)]))
    body["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    holders = {"a": gated(4), "b": {quota_requests.parse_pod(body): 4}}
    assert decide([request("a", 8), request("b", 8)], holders).waits.keys() == {"b"}


def test_a_restarting_gang_counts_its_terminating_pods_once_and_keeps_its_turn_while_they_last():
    requests, holders = [request("a", 2), request("z", 8, started=True)], {"z": {CountedPod(ONE, gone_at=5000): 5}}
    answer = decide(requests, holders)
    for now in (4000, 4001):
        answer = decide(requests, holders, now, answer.turns)
        assert answer.waits.keys() == {"a"}


def test_a_started_gang_whose_pods_stay_away_lends_its_quota_but_not_to_a_server():
    requests = [request("a", 8, endless=True), request("b", 8), request("z", 8, started=True)]
    for present, waiting in ((requests, {"a", "z"}), (requests[::2], {"a"})):
        answer = decide(present, {})
        for now in (700, 701):
            answer = decide(present, {}, now, answer.turns)
        assert answer.waits.keys() == waiting


def test_a_whole_gang_keeps_its_pods_when_the_quota_is_lowered():
    assert not decide([request("a", 12)], {"a": gated(12)}).waits


@pytest.mark.parametrize("planned_at", [1, 5000, 8 * 3600, 36 * 3600])
def test_quota_is_reserved_behind_a_job_for_as_long_as_nodes_would_be(planned_at):
    requests = [request("a", 8, since=100), request("b", 2), request("z", 4, planned_at=planned_at)]
    holders, until = {"z": {CountedPod(ONE, created=planned_at + 50): 4}}, awaited_until(planned_at, 100, 600)
    assert decide(requests, holders, until - 1).waits.keys() == {"a", "b"}
    for now in (until, 100 * until):
        (wait,) = decide(requests, holders, now).waits.values()
        assert "This gang is next, but reserves nothing" in wait.message
    assert decide(requests, holders, planned_at, seconds=0).waits.keys() == {"a"}


def test_a_job_that_has_run_too_long_does_not_end_a_reservation_that_can_do_without_it():
    requests = [request("a", 6), request("b", 1), request("y", 2, planned_at=1), request("z", 4, planned_at=5000)]
    holders = {"y": {CountedPod(ONE): 2}, "z": {CountedPod(ONE): 4}}
    assert decide(requests, holders, 5001).waits.keys() == {"a", "b"}


def test_new_pods_that_take_no_turn_do_not_prolong_a_reservation():
    requests = [request("a", 8, since=1000), request("b", 2)]
    for now, waiting in ((1599, {"a", "b"}), (1600, {"a"})):
        assert decide(requests, {"": {CountedPod(ONE, created=now): 4}}, now).waits.keys() == waiting


@pytest.mark.parametrize(
    ("no_nodes_since", "priority", "waiting"), [(None, 5, "a"), (995, 5, "a"), (990, 5, "z"), (0, 5, "z"), (0, 0, "a")]
)
def test_a_started_gang_gives_way_only_once_it_has_stopped_and_only_to_a_higher_one(no_nodes_since, priority, waiting):
    requests = [request("a", 8, priority), request("z", 8, started=True, no_nodes_since=no_nodes_since)]
    assert decide(requests, {"z": gated(8)}, 1000).waits.keys() == {waiting}


def test_a_gang_has_its_place_back_as_soon_as_its_obstacle_is_gone():
    stuck, turns = request("a", 8, obstacle="It needs a claim.", is_stuck=True), {}
    for now in (0, 200, 201):
        turns = decide([stuck], {"a": gated(8)}, now, turns).turns
    assert decide([stuck, request("b", 8)], {}, 202, turns).waits.keys() == {"a"}
    assert decide([request("a", 8), request("b", 8)], {}, 202, turns).waits.keys() == {"b"}


def test_a_gang_is_a_server_by_its_pods_and_deadline_and_stays_one_without_pods():
    def demand(workload, always_restarts, known=None):
        found = gang.of(adapters.of_manifest(workload), workload)
        pods = [CountedPod(ONE, gated=True, always_restarts=each) for each in always_restarts]
        return quota_requests.demand_of(found, pods, known)

    job = manifests.job()
    assert demand(examples.load("statefulset"), []).endless and not demand(job, []).endless
    assert demand(job, [], demand(job, [True])).endless
    assert not demand(manifests.job(activeDeadlineSeconds=60), [True]).endless


def test_finished_pods_hold_only_the_object_count():
    holders = {"old": Counter({CountedPod(ONE, ended="Succeeded"): 8})}
    assert not decide([request("a", 8)], holders, hard={NPUS: "8", "pods": "8"}).waits
    assert decide([request("a", 8)], holders, hard={"count/pods": "10"}).waits["a"].message == (
        "The gang of 8 pods needs 8 of count/pods, and ResourceQuota team has 2 of 10 free for it. It is taken by "
        "old (8). count/pods also counts pods that have ended. Delete finished jobs, or raise the quota."
    )
