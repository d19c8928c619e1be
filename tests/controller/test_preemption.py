"""Jobs of lower priority give way: stopped ones always, and running ones where preemption is on."""

import itertools
import random
from collections import Counter

import pytest

from a5_operator.api import keys
from a5_operator.controller import preemption
from a5_operator.kube import kinds
from tests.controller.harness.apiserver import has_ended
from tests.controller.harness.cluster import Cluster, are_gated, nodes_of, uids
from tests.controller.harness.nodes import npus_of
from tests.support import manifests

IN_PLACE = {keys.RESTART: "in-place"}
REPAIR = {keys.REPAIR: "true"}
KUEUE = {"kueue.x-k8s.io/queue-name": "team"}


def started(loop, enabled):
    cluster = Cluster(loop)
    cluster.options = {"preemption": enabled}
    cluster.start_operator()
    yield cluster
    check_promises(cluster)


@pytest.fixture
def on(loop):
    yield from started(loop, True)


@pytest.fixture
def off(loop):
    yield from started(loop, False)


def check_promises(cluster):
    """Replays the API server's history: stored plans and pinned pods never add up to more NPUs than a node has."""
    objects = {kinds.RANK_TABLE: {}, kinds.POD: {}}
    for change in (change for change in cluster.api.history if change.kind in objects):
        objects[change.kind][(change.new or change.old)["metadata"]["uid"]] = change.new
        held = {}
        for pod in filter(None, objects[kinds.POD].values()):
            annotations = pod["metadata"].get("annotations", {})
            can_bind = "deletionTimestamp" not in pod["metadata"] or "nodeName" in pod["spec"]
            if (node := annotations.get(keys.PINNED_TO)) and can_bind and not has_ended(pod):
                held.setdefault(annotations[keys.TABLE_UID], Counter())[node] += npus_of(pod)
        for uid, table in objects[kinds.RANK_TABLE].items():
            plan = table and table.get("status", {}).get("plan")
            if plan and plan["state"] != "Lapsed":
                each = table["spec"]["podSets"][0]["needs"]["npus"]
                held[uid] = held.get(uid, Counter()) | Counter([node for node in plan["nodes"] if node] * each)
        assert max(sum(held.values(), Counter()).values(), default=0) <= 8, held


def submit(cluster, name, pods, priority=0, npus=8, annotations=None, labels=None, **pod_spec):
    pod_spec["priority"] = priority
    job = manifests.job(name, pods, [manifests.container(npus)], annotations, pod_spec, backoffLimit=0)
    job["metadata"]["labels"] = labels or {}
    return cluster.apply(job)


def run(cluster, name, pods, *arguments, **options):
    submit(cluster, name, pods, *arguments, **options)
    running = cluster.until_running(name, pods)
    cluster.run(1)
    return running


def until_said(cluster, words, table="high", seconds=10):
    cluster.until(lambda: words in cluster.condition(table).get("message", ""), seconds)


def preempted(cluster):
    counts = {name: cluster.status(name).get("preemptions") for name in cluster.table_names()}
    return {name: count for name, count in counts.items() if count}


def set_budget(cluster, allowed, *jobs):
    selector = {"matchExpressions": [{"key": "job-name", "operator": "In", "values": list(jobs)}]}
    body = {"kind": "PodDisruptionBudget", "metadata": {"name": "budget"}, "spec": {"selector": selector}}
    stored = cluster.get(kinds.DISRUPTION_BUDGET, "budget") or cluster.apply(body)
    cluster.api.change(stored, {"status": {"disruptionsAllowed": allowed, "observedGeneration": 1}}, "status")


def stop_by_fault(cluster, name="low", pods=3, **options):
    """Returns the pods of a job that fills the cluster, and then waits for a replacement node."""
    cluster.add_nodes(pods)
    running = run(cluster, name, pods, **{"annotations": REPAIR} | options)
    cluster.set_fault(nodes_of(running)[0])
    until_said(cluster, "No replacement node is free", name, 20)
    return running


def test_the_smallest_job_that_suffices_is_preempted_and_later_runs_again(on):
    on.add_nodes(6)
    large, small, tiny = run(on, "large", 3), run(on, "small", 2), run(on, "tiny", 1)
    assert sorted(nodes_of(run(on, "high", 2, 5))) == sorted(nodes_of(small))
    assert uids(on.pods("large") + on.pods("tiny")) == uids(large + tiny)
    (event,) = on.events("high", "Preempting")
    assert "takes the place of 1 job of lower priority with 16 NPUs (small)" in event["message"]
    (event,) = on.events("small", "Preempted")
    assert event["type"] == "Warning"
    assert "of priority 0, was preempted by job high, of priority 5" in event["message"]
    until_said(on, "was preempted by job high, of priority 5. Needs 2 pods", "small")
    assert are_gated(on.pods("small")) and "preempting" not in on.status("high")

    on.finish("high")
    on.until_running("small", 2)
    status = on.until_reason("Published", "small")
    assert (on.failures("small"), preempted(on), "preempted" in status) == (0, {"small": 1}, False)
    assert [each["cause"] for each in status["interruptions"]] == ["Eviction"]


def test_a_victim_that_exits_with_0_has_not_succeeded(on):
    on.nodes.phase_after_stop = "Succeeded"
    on.add_nodes(2)
    run(on, "low", 2)
    run(on, "high", 1, 5)
    status = on.get(kinds.JOB, "low")["status"]
    assert (status["completedIndexes"], status["failed"], len(on.pods("low"))) == ("", 0, 2)


@pytest.mark.parametrize("priority, pods", [(0, 1), (5, 3)], ids=["equal priority", "would not fit"])
def test_nothing_is_preempted_in_vain(on, priority, pods):
    on.add_nodes(3)
    run(on, "low", 2)
    run(on, "top", 1, 9)
    submit(on, "high", pods, priority)
    on.run(120)
    assert not preempted(on) and on.condition("high")["message"].startswith("Needs")


def test_while_it_is_off_a_job_that_it_would_help_names_the_value(off):
    off.add_nodes(2)
    run(off, "low", 2)
    submit(off, "high", 1, 5)
    submit(off, "huge", 3, 5)
    until_said(off, "preemption is off. An administrator can set the chart's operator.preemption to true.")
    off.run(10)
    assert "operator.preemption" in off.events("high", "WaitingForCapacity")[-1]["message"]
    assert "preempt" not in off.condition("huge")["message"] and not preempted(off)
    assert all(request.resource != "poddisruptionbudgets" for request in off.traffic.requests)


@pytest.mark.parametrize(
    "low, high, words",
    [
        ({}, {"preemptionPolicy": "Never"}, "its PriorityClass has preemptionPolicy: Never"),
        ({}, {"labels": KUEUE}, "Kueue manages it"),
        ({"labels": KUEUE}, {}, "some of them are Kueue's"),
    ],
)
def test_a_job_says_why_it_preempts_nothing_and_then_costs_no_request(on, low, high, words):
    on.add_nodes(1)
    run(on, "low", 1, **low)
    submit(on, "high", 1, 5, **high)
    until_said(on, words)
    on.run(630)  # Its reservation expires.
    with on.requests() as made:
        on.run(600)
    assert not preempted(on) and [request for request in made if request.verb != "watch"] == []


def test_bare_pods_and_a_job_that_has_begun_to_finish_are_passed_over(on):
    on.add_nodes(6)
    metadata = {"name": "bare", "labels": {keys.MANAGED: "true"}}
    spec = {"containers": [manifests.container()], "restartPolicy": "Never"}
    on.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    ending = run(on, "ending", 2)
    run(on, "large", 3)
    on.api.change(ending[0], {"status": {"phase": "Succeeded"}}, "status")
    on.run(1)
    run(on, "high", 2, 5)
    assert preempted(on) == {"large": 1}


def test_a_budget_must_allow_the_whole_gang(on):
    on.add_nodes(2)
    run(on, "low", 2)
    set_budget(on, 1, "low")
    submit(on, "high", 1, 5)
    until_said(on, "their PodDisruptionBudgets do not allow that now")
    on.run(60)
    assert not preempted(on)
    set_budget(on, 2, "low")
    on.until_running("high", 1)


def test_two_preemptors_do_not_spend_one_disruption_twice(on):
    on.nodes.slow_to_stop.update(on.add_nodes(2))
    run(on, "a", 1), run(on, "b", 1)
    set_budget(on, 1, "a", "b")
    submit(on, "high", 1, 5), submit(on, "later", 1, 5)
    until_said(on, "PodDisruptionBudgets", "later")
    on.run(20)
    assert preempted(on) == {"b": 1}


def test_a_job_that_restarts_in_place_saves_before_any_pod_is_deleted(on):
    on.add_nodes(5)
    run(on, "large", 3)
    saving = {keys.CHECKPOINT_SIGNAL: "SIGUSR1", keys.CHECKPOINT_TIMEOUT: "200s"}
    pods = run(on, "low", 2, annotations=IN_PLACE | saving)
    submit(on, "high", 2, 5)
    until_said(on, "Its ranks first save a checkpoint", "low")
    on.run(150)
    assert [on.supervisors.of(pod).heard[-1][1] for pod in pods] == ["save", "save"]
    assert uids(on.pods("low")) == uids(pods) and "plan" not in on.status("high")
    for pod in pods:
        on.supervisors.end(pod, 0)
    on.until_running("high", 2)

    on.finish("high")
    on.until(lambda: on.status("low")["attempt"]["state"] == "Running", 20)
    attempt = on.status("low")["attempt"]
    assert (attempt["number"], attempt["restarts"], on.failures("low"), preempted(on)) == (1, 0, 0, {"low": 1})


def test_freed_nodes_wait_for_the_preemptor_and_slow_victims_cause_no_more(on):
    on.add_nodes(5)
    run(on, "large", 3)
    slow, _ = run(on, "slow", 1), run(on, "quick", 1)
    on.nodes.slow_to_stop.update(nodes_of(slow))
    submit(on, "high", 2, 5)
    on.until_reason("WaitingForCapacity", "quick")
    submit(on, "middle", 1, 3, preemptionPolicy="Never")
    on.run(45)
    assert preempted(on) == {"slow": 1, "quick": 1} and are_gated(on.pods("quick") + on.pods("middle"))
    on.nodes.slow_to_stop.clear()
    on.until_running("high", 2)


def test_a_repair_of_lower_priority_does_not_get_the_freed_nodes(on):
    on.add_nodes(5)
    hurt = run(on, "hurt", 3, 1, annotations=IN_PLACE, labels=KUEUE)
    slow, _ = run(on, "slow", 1), run(on, "quick", 1)
    on.nodes.slow_to_stop.update(nodes_of(slow))
    submit(on, "high", 2, 5)
    on.until_reason("WaitingForCapacity", "quick")
    on.set_fault(nodes_of(hurt)[0])
    until_said(on, "No replacement node is free", "hurt", 20)
    on.nodes.slow_to_stop.clear()
    on.until_running("high", 2)


def test_a_higher_job_takes_over_what_a_preemptor_has_freed(on):
    on.nodes.slow_to_stop.update(on.add_nodes(1))
    run(on, "low", 1)
    submit(on, "high", 1, 5)
    on.until_reason("Preempted", "low")
    submit(on, "top", 1, 9)
    on.run(5)
    on.nodes.slow_to_stop.clear()
    on.until_running("top", 1)
    assert preempted(on) == {"low": 1} and all("plan" not in status for status in on.statuses("high"))


def test_a_victim_that_never_ends_is_not_awaited_for_ever(on):
    on.add_nodes(3)
    run(on, "large", 2)
    on.nodes.slow_to_stop.update(nodes_of(run(on, "stuck", 1)))
    submit(on, "high", 1, 5)
    on.run(55)
    assert preempted(on) == {"stuck": 1}
    on.until_running("high", 1, 60)
    on.run(3600)
    assert preempted(on) == {"stuck": 1, "large": 1}


def test_a_victim_whose_status_cannot_be_written_is_passed_over(on):
    on.add_nodes(3)
    run(on, "large", 2)
    locked = run(on, "locked", 1)
    on.traffic.refuse(403, lambda request: (request.resource, request.name) == ("ranktables/status", "locked"))
    submit(on, "high", 1, 5)
    on.run(50)
    assert not preempted(on)
    on.until_running("high", 1, 30)
    on.traffic.refusals.clear()
    on.run(120)
    assert preempted(on) == {"large": 1} and uids(on.pods("locked")) == uids(locked)


def test_a_victim_keeps_its_plan_while_a_pod_of_it_could_still_bind(on):
    on.nodes.unbindable.update(on.add_nodes(1))
    submit(on, "low", 1)
    on.until_reason("WaitingForScheduler", "low")
    on.run(1)
    on.traffic.refuse(403, lambda request: (request.verb, request.resource) == ("delete", "pods"))
    submit(on, "high", 1, 5)
    on.run(20)
    assert on.status("low")["plan"]["state"] == "Abandoned" and "plan" not in on.status("high")
    on.traffic.refusals.clear()
    on.nodes.unbindable.clear()
    on.until_running("high", 1, 60)


def test_a_victim_whose_pod_cannot_be_deleted_is_not_awaited_for_ever(on):
    on.add_nodes(3)
    run(on, "large", 2)
    (pod,) = run(on, "locked", 1)
    on.traffic.refuse(403, lambda request: (request.verb, request.name) == ("delete", pod["metadata"]["name"]))
    submit(on, "high", 1, 5)
    on.until_running("high", 1, 70)


def test_a_new_leader_chooses_only_once_it_has_heard_from_every_job(off):
    off.add_nodes(3)
    run(off, "large", 2), run(off, "small", 1)
    submit(off, "high", 1, 5)
    until_said(off, "preemption is off")
    off.options = {"preemption": True}
    off.traffic.refuse(403, lambda request: (request.resource, request.name) == ("ranktables", "small"))
    off.restart_operator()
    off.run(5)
    off.traffic.refusals.clear()
    off.until_running("high", 1, 20)
    assert preempted(off) == {"small": 1}


def plain_pod(cluster, name, npus=8, **spec):
    spec |= {"containers": [manifests.container(npus)], "restartPolicy": "Never"}
    return cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})


def test_a_job_whose_nodes_unlabelled_pods_have_taken_pauses(on):
    on.add_nodes(2)
    on.nodes.slow_to_stop.add(nodes_of(run(on, "low", 2))[0])
    thief = plain_pod(on, "thief")
    submit(on, "high", 2, 5)
    on.run(10)
    on.nodes.slow_to_stop.clear()
    run(on, "other", 1)
    on.api.delete(thief)
    until_said(on, "other pods took the nodes of its last preemption")
    assert preempted(on) == {"low": 1}
    on.until_running("high", 2, 70)


def test_unlabelled_pods_are_looked_at_before_victims_are_chosen(on):
    (node,) = on.add_nodes(1)
    run(on, "low", 1)
    cpu = on.api.get(kinds.NODE, node)["status"]["allocatable"]["cpu"]
    plain_pod(on, "hog", 0, nodeName=node, overhead={"cpu": cpu})
    submit(on, "high", 1, 5, overhead={"cpu": "1"})
    on.run(60)
    assert not preempted(on)


def test_a_job_whose_pods_do_not_bind_stops_preempting(on):
    names = on.add_nodes(5)
    for name in "abcde":
        run(on, name, 1)
    on.nodes.unbindable.update(names)
    submit(on, "high", 1, 5)
    on.run(280)
    assert len([name for name in preempted(on) if len(on.status(name)["interruptions"])]) == 2
    assert "its pods did not bind in its last plans" in on.condition("high")["message"]


def test_more_victims_than_a_status_lists_go_in_turn(on, monkeypatch):
    monkeypatch.setattr(preemption, "MAX_VICTIMS", 2)
    on.add_nodes(1)
    for index in range(8):
        submit(on, f"low{index}", 1, npus=1)
    on.run(5)
    run(on, "high", 1, 5, npus=5)
    assert sum(preempted(on).values()) == len(preempted(on)) == 5
    assert max(len(status.get("preempting", {}).get("victims", ())) for status in on.statuses("high")) == 2


def test_a_replica_in_another_namespace_is_preempted_and_not_named(on):
    on.add_nodes(1)
    template = manifests.job(pod_spec={"restartPolicy": "Always"})["spec"]["template"]
    metadata = {"name": "secret", "namespace": "elsewhere"}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata}
    on.api.create(kinds.Kind("apps/v1", "deployments"), deployment | {"spec": {"replicas": 1, "template": template}})
    on.run(3)
    run(on, "high", 1, 5)
    assert "secret" not in str(on.statuses("high")) + str(on.events("high"))
    assert "(1 in other namespaces)" in on.events("high", "Preempting")[0]["message"]
    (told,) = (event for event in on.api.items(kinds.EVENT, "elsewhere") if event["reason"] == "Preempted")
    assert "by a job in another namespace, of priority 5" in told["message"]


@pytest.mark.parametrize("annotations", [{}, IN_PLACE], ids=["recreate", "in place"])
@pytest.mark.parametrize("write", range(14))
def test_the_operator_may_die_before_any_write(on, write, annotations):
    on.add_nodes(7)
    large = run(on, "large", 4)
    run(on, "pair", 2, annotations=annotations), run(on, "single", 1)
    submit(on, "high", 3, 5)
    on.until_created("high", 3)
    writes = itertools.count()
    on.operator.kill_before(lambda r: r.is_write and r.resource not in ("leases", "events") and next(writes) == write)
    on.run(8)
    assert not on.operator.is_alive
    on.restart_operator()
    on.until_running("high", 3, 30)
    on.run(5)
    assert preempted(on) == {"pair": 1, "single": 1} and uids(on.pods("large")) == uids(large)
    assert (on.failures("pair"), on.failures("single"), len(on.pods("pair"))) == (0, 0, 2)


def test_an_operator_with_preemption_turned_off_does_not_begin_one_that_was_decided(on):
    on.add_nodes(1)
    low = run(on, "low", 1)
    on.operator.kill_before(lambda request: (request.resource, request.name) == ("ranktables/status", "low"))
    submit(on, "high", 1, 5)
    on.until(lambda: "preempting" in on.status("high"))
    on.run(1)
    on.options = {}
    on.restart_operator()
    until_said(on, "preemption is off")
    assert uids(on.pods("low")) == uids(low) and "preempting" not in on.status("high")


@pytest.mark.parametrize("annotations", [REPAIR, IN_PLACE], ids=["recreate", "in place"])
def test_a_stopped_job_gives_its_nodes_to_a_higher_one_that_then_fits(off, annotations):
    stop_by_fault(off, annotations=annotations)
    submit(off, "equal", 2), submit(off, "huge", 3, 9)
    off.run(60)
    assert off.status("low")["plan"]["state"] == "Repairing"
    run(off, "high", 2, 5)
    assert "had stopped, and gave up its nodes to job high" in off.events("low", "Preempted")[0]["message"]
    assert "1 stopped job of lower priority" in off.events("high", "Preempting")[0]["message"]
    assert off.failures("low") == 0


@pytest.mark.parametrize("high", [{"preemptionPolicy": "Never"}, {"labels": KUEUE}])
@pytest.mark.parametrize("annotations, gives_way", [(REPAIR, True), (IN_PLACE, False)])
def test_a_job_that_may_not_preempt_takes_only_nodes_without_pods(off, high, annotations, gives_way):
    stop_by_fault(off, annotations=annotations)
    submit(off, "high", 2, 5, **high)
    off.run(30)
    assert (bool(preempted(off)), off.status("high")["phase"] == "Ready") == (gives_way, gives_way)


def test_a_stopped_job_goes_before_a_smaller_one_that_runs(on):
    on.add_nodes(1)
    run(on, "small", 1)
    stop_by_fault(on)
    run(on, "high", 1, 5)
    assert preempted(on) == {"low": 1}


@pytest.mark.parametrize("group", [False, True])
def test_a_job_whose_pods_are_gone_gives_way(off, group):
    off.add_nodes(2)
    if group:
        for index in range(2):
            metadata = {"name": f"low-{index}", "labels": {keys.MANAGED: "true", keys.POD_GROUP: "low"}}
            metadata["annotations"] = {f"{keys.GROUP}/pods": "2"}
            off.apply({"kind": "Pod", "metadata": metadata, "spec": {"containers": [manifests.container()]}})
    else:
        submit(off, "low", 2)
    pods = off.until_running(None, 2)
    off.pod_quota = 0
    for pod in pods:
        off.evict(pod)
    off.run(5)
    (name,) = off.table_names()
    assert off.status(name)["plan"]["state"] == "Active"
    off.pod_quota = 1
    submit(off, "high", 1, 5)
    off.until_running("high", 1)
    assert preempted(off) == {name: 1}


def test_jobs_far_back_in_the_queue_are_told_too(off, monkeypatch):
    monkeypatch.setattr("a5_operator.placement.preemption._EXPLAINED", 1)
    off.add_nodes(1)
    run(off, "low", 1)
    for npus in range(1, 8):
        submit(off, f"high{npus}", 1, 5, npus)
    off.run(10)
    assert all("preemption is off" in off.condition(f"high{npus}")["message"] for npus in range(1, 8))
    monkeypatch.setattr(preemption.Preemption, "_facts", None)
    off.run(10)


def test_one_priority_costs_nothing(on, monkeypatch):
    monkeypatch.setattr(preemption.Preemption, "_facts", None)
    on.add_nodes(1)
    run(on, "first", 1)
    submit(on, "second", 1)
    on.until_reason("WaitingForCapacity", "second")
    on.finish("first")
    on.until_running("second", 1)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_mix_settles_with_no_job_waiting_behind_lower_ones(on, seed):
    rng, jobs = random.Random(seed), {}
    on.add_nodes(6)
    for index in range(12):
        jobs[name := f"job{index}"] = rng.randint(1, 3), rng.randrange(4)
        submit(on, name, *jobs[name], annotations=rng.choice([{}, IN_PLACE]))
        on.run(rng.choice([0.1, 1, 3]))
        if rng.random() < 0.25:
            on.restart_operator()
    on.run(150)
    settled = preempted(on)
    on.run(30)
    assert settled and preempted(on) == settled and not any(map(on.failures, jobs))
    ready = [size for name, size in jobs.items() if on.status(name)["phase"] == "Ready"]
    waiting = [size for name, size in jobs.items() if on.status(name)["phase"] != "Ready"]
    pods, priority = max(waiting, key=lambda size: size[1])
    assert pods > 6 - sum(count for count, other in ready if other >= priority)


def test_a_preemption_elsewhere_does_not_stop_backfill(on):
    names = on.add_nodes(3)
    for name, pool in zip(names, "aab", strict=True):
        on.api.patch(kinds.NODE, name, None, {"metadata": {"labels": {"pool": pool}}})
    here, elsewhere = ({"nodeSelector": {"pool": pool}} for pool in "ab")
    submit(on, "big", 2, **here)
    on.api.change(on.get(kinds.JOB, "big"), {"spec": {"suspend": True}})
    on.run(2)
    run(on, "timed", 1, activeDeadlineSeconds=5000, **here)
    run(on, "low", 1, terminationGracePeriodSeconds=300, **elsewhere)
    on.api.change(on.get(kinds.JOB, "big"), {"spec": {"suspend": False}})
    on.nodes.slow_to_stop.add(names[2])
    submit(on, "high", 1, 5, **elsewhere)
    on.run(5)
    assert "nodes reserved" in on.condition("big")["message"] and on.status("high")["preempting"]
    submit(on, "short", 1, activeDeadlineSeconds=60, **here)
    on.until_running("short", 1, seconds=20)
