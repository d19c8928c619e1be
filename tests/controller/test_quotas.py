"""Gangs take turns under a ResourceQuota. Here the controllers back off for 1,000 s after a refused pod."""

import random

import pytest

from a5_operator.api import keys, meta
from a5_operator.controller.wakeups import Wakeups
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError
from a5_operator.kube.informer import Key
from a5_operator.lifecycle.state import Limits
from a5_operator.workloads import needs
from a5_operator.workloads.info import Ref
from a5_operator.workloads.terms import REQUIRED
from tests.controller.harness import neighbours, resources
from tests.controller.harness.apiserver import ApiServer
from tests.controller.harness.client import MemoryClient
from tests.controller.harness.cluster import are_gated, uids
from tests.support import examples, manifests, storage

NPUS = f"requests.{keys.RESOURCE}"
WAITS = "WaitingForQuota"


@pytest.fixture
def cluster(cluster):
    cluster.add_nodes(6)
    cluster.controllers.backoff_seconds = 1000
    return cluster


def submit(cluster, name, pods=4, priority=0, cpu="2", **fields):
    container = manifests.container(4)
    container["resources"]["limits"]["cpu"] = cpu
    pod_spec = {"priority": priority, **fields.pop("pod_spec", {})}
    return cluster.apply(manifests.job(name, pods, [container], pod_spec=pod_spec, **{"backoffLimit": 0} | fields))


def deadlock(cluster, hard, *names):
    """Leaves two gangs with half of their pods each, as they would be without turns."""
    for count, name in enumerate(names, 1):
        cluster.pod_quota = 2 * count
        submit(cluster, name)
        cluster.until_created(name, 2)
        cluster.run(1)
    cluster.set_quota(hard)
    cluster.pod_quota = None


def server(cluster, replicas, gang=True):
    body = examples.load("deployment", replicas=replicas)
    body["spec"]["template"]["metadata"]["annotations"] = {keys.PODS: str(replicas)} if gang else {}
    return cluster.apply(body)


def group(cluster, name, count, present):
    for index in range(present):
        metadata = {"labels": {keys.MANAGED: "true", keys.POD_GROUP: name}, "annotations": {keys.PODS: str(count)}}
        spec = {"restartPolicy": "Never", "containers": [manifests.container(4)]}
        cluster.apply({"kind": "Pod", "metadata": metadata | {"name": f"{name}-{index}"}, "spec": spec})


def until_says(cluster, table, words, seconds=10):
    cluster.until(lambda: words in cluster.condition(table).get("message", ""), seconds)


@pytest.mark.parametrize("hard", [{NPUS: "16"}, {"pods": "4"}, {"requests.cpu": "8"}, {"limits.cpu": "8"}], ids=str)
def test_gangs_that_each_hold_half_of_the_quota_run_in_turn_without_a_retry(cluster, hard):
    deadlock(cluster, hard, "older", "newer")
    cluster.until_running("older", 4, seconds=15)
    cluster.until_reason(WAITS, "newer")
    assert not cluster.pods("newer")
    cluster.finish("older")
    cluster.until_running("newer", 4, seconds=2)
    assert cluster.failures("older") == cluster.failures("newer") == 0


@pytest.mark.parametrize("writes", range(1, 16))
def test_they_do_so_wherever_the_operator_dies(cluster, writes):
    left = iter(range(writes, -1000, -1))
    deadlock(cluster, {NPUS: "16"}, "older", "newer")
    cluster.operator.kill_before(lambda sent: sent.is_write and sent.resource != "leases" and next(left) == 1)
    cluster.until(lambda: not cluster.operator.is_alive, seconds=30)
    cluster.start_operator()
    cluster.until_running("older", 4, seconds=30)
    cluster.until_reason(WAITS, "newer")
    cluster.finish("older")
    cluster.restart_operator()
    cluster.until_running("newer", 4, seconds=15)
    assert cluster.failures("older") == cluster.failures("newer") == 0


def test_gangs_that_never_had_a_pod_say_why_and_go_by_priority_and_then_age(cluster):
    cluster.set_quota({NPUS: "16"})
    submit(cluster, "running")
    cluster.until_running("running", 4)
    for name, priority in (("old", 0), ("new", 0), ("urgent", 10)):
        submit(cluster, name, priority=priority)
        cluster.run(3)
    (event,) = cluster.events("urgent", WAITS)
    assert event["message"] == (
        f"The gang of 4 pods needs 16 of {NPUS}, and ResourceQuota team has 0 of 16 free for it. "
        "It is taken by running (16). This gang is next. Wait, or raise the quota."
    )
    for ending, following in (("running", "urgent"), ("urgent", "old"), ("old", "new")):
        cluster.finish(ending)
        assert uids(cluster.until_running(following, 4, seconds=2)) == uids(cluster.pods())


def test_a_gang_larger_than_the_quota_holds_none_of_it_and_starts_when_the_quota_allows(cluster):
    cluster.set_quota({NPUS: "12"})
    submit(cluster, "large")
    assert cluster.until_reason("ExceedsQuota", "large")["phase"] == "Blocked"
    until_says(cluster, "large", f"needs 16 of {NPUS}, and ResourceQuota team allows 12 in all")
    submit(cluster, "small", 3)
    cluster.until_running("small", 3)
    cluster.api.delete(cluster.get(kinds.RESOURCE_QUOTA, "team"))
    cluster.until_running("large", 4, seconds=2)


def test_a_deployments_gang_waits_and_its_replica_set_is_woken(cluster):
    cluster.set_quota({NPUS: "16"})
    submit(cluster, "train", 2)
    cluster.until_running("train", 2)
    server(cluster, 3)
    cluster.until_reason(WAITS, "serve.deployment")
    cluster.run(5)
    assert len(cluster.pods()) == 2
    cluster.finish("train")
    cluster.until_running(None, 3, seconds=2)


@pytest.mark.parametrize("start", [neighbours.pytorch, neighbours.volcano, neighbours.mpi])
def test_other_controllers_gangs_wait_too(cluster, start):
    cluster.set_quota({NPUS: "16"})
    submit(cluster, "first", 2)
    cluster.until_running("first", 2)
    start(cluster)
    (table,) = cluster.until(lambda: [name for name in cluster.table_names() if name != "first"])
    cluster.until_reason(WAITS, table)
    for job in cluster.items(kinds.JOB):
        if "managedBy" in job["spec"]:  # An MPIJob's workers are removed only once its launcher has stopped.
            stopped = {"active": 0, "conditions": [{"type": "Suspended", "status": "True"}]}
            cluster.api.change(job, {"status": stopped}, "status")
    cluster.run(5)
    with_npus = [pod for pod in cluster.pods() if needs.lasting_npus(pod["spec"])]
    assert uids(with_npus) == uids(cluster.pods("first"))
    cluster.finish("first")
    cluster.until_reason("Published", table)


def test_a_group_of_jobs_keeps_its_place_without_pods(cluster):
    cluster.controllers.backoff_seconds = 60
    cluster.set_quota({NPUS: "16"})
    submit(cluster, "first", 2)
    cluster.until_running("first", 2)
    for name in ("left", "right"):
        job = manifests.job(name, 2, [manifests.container(4)], {keys.PODS: "4"}, backoffLimit=0)
        job["spec"]["template"]["metadata"]["labels"][keys.POD_GROUP] = "pair"
        cluster.apply(job)
    cluster.run(3)
    submit(cluster, "later", 2)
    cluster.run(200)
    assert cluster.condition("pair.podgroup")["reason"] == cluster.condition("later")["reason"] == WAITS
    assert len(cluster.pods()) == 2
    cluster.finish("first")
    cluster.until_reason("Published", "pair.podgroup", seconds=65)
    assert cluster.failures("left") == cluster.failures("right") == 0


def test_bare_pods_are_neither_deleted_nor_refused(cluster):
    cluster.set_quota({NPUS: "16"})
    group(cluster, "a", 4, 2)
    group(cluster, "b", 4, 2)
    until_says(cluster, "b.podgroup", "are not deleted for you: delete b-0, b-1, and create")
    cluster.run(30)
    assert len(cluster.pods()) == 4
    with pytest.raises(ApiError, match="exceeded quota"):
        group(cluster, "c", 1, 1)


def test_a_job_that_is_repaired_keeps_its_quota_from_a_waiting_gang_of_higher_priority(cluster):
    cluster.set_quota({NPUS: "16"})
    submit(cluster, "train", annotations={keys.REPAIR: "true"})
    before = cluster.until_running("train", 4)
    submit(cluster, "urgent", priority=10)
    cluster.until_reason(WAITS, "urgent")
    cluster.controllers.backoff_seconds = 0
    cluster.api.change(cluster.get(kinds.JOB, "urgent"), {"metadata": {"labels": {"try": "again"}}})
    cluster.set_fault(before[0]["spec"]["nodeName"])
    cluster.until_running("train", 4, seconds=60, besides=before)
    assert {status["reason"] for status in cluster.statuses("urgent")} == {WAITS}
    assert WAITS not in {status["reason"] for status in cluster.statuses("train")}


def test_a_deployments_next_replica_waits_its_turn_and_takes_nothing_from_a_repair(cluster):
    cluster.set_quota({NPUS: "16"})
    submit(cluster, "train", annotations={keys.REPAIR: "true"})
    before = cluster.until_running("train", 4)
    server(cluster, 2, gang=False)
    cluster.until_reason(WAITS, "serve.deployment-next")
    cluster.controllers.backoff_seconds = 0
    cluster.api.change(cluster.items(resources.REPLICA_SET)[0], {"metadata": {"labels": {"try": "again"}}})
    cluster.set_fault(before[0]["spec"]["nodeName"])
    # The Job is slow to make its pods again, so the whole quota is free for a while.
    cluster.api.change(cluster.get(kinds.JOB), {"spec": {"managedBy": "example.com/slow"}})
    cluster.run(60)
    assert not cluster.pods()
    cluster.api.change(cluster.get(kinds.JOB), {"spec": {"managedBy": None}})
    assert uids(cluster.until_running("train", 4, seconds=60, besides=before)) == uids(cluster.pods())
    cluster.finish("train")
    cluster.until(lambda: len(cluster.pods()) == 2 and "serve.deployment-next" not in cluster.table_names())


def test_a_small_gang_waits_behind_a_large_one_until_the_reservation_expires(cluster):
    cluster.set_quota({NPUS: "16"})
    submit(cluster, "long", 2)
    cluster.until_running("long", 2)
    for name, pods in (("large", 4), ("small", 1)):
        submit(cluster, name, pods)
        cluster.run(3)
    until_says(cluster, "small", "Earlier gangs wait for it too")
    with cluster.requests() as made:
        cluster.run(500)
    assert [sent for sent in made if sent.verb != "watch"] == []
    assert not cluster.pods("small")
    cluster.until_running("small", 1, seconds=110)


@pytest.mark.parametrize("gang", [True, False], ids=["a gang", "replicas"])
def test_a_gang_reserves_nothing_behind_servers(cluster, gang):
    cluster.set_quota({NPUS: "16"})
    server(cluster, 2, gang)
    cluster.until_running(None, 2)
    submit(cluster, "large")
    until_says(cluster, "large", "Pods that do not end by themselves hold 8")
    submit(cluster, "small", 2)
    cluster.until_running("small", 2)


def test_a_gang_whose_pods_never_come_loses_its_turn(cluster):
    cluster.set_quota({NPUS: "16"})
    group(cluster, "forgotten", 4, 1)
    cluster.run(2)
    submit(cluster, "train", 3)
    cluster.until_reason(WAITS)
    cluster.until_running("train", 3, seconds=130)


def test_a_whole_gang_that_finds_no_nodes_does_not_hold_the_quota_for_ever(cluster):
    cluster.set_quota({NPUS: "16"})
    for node in cluster.api.items(kinds.NODE)[1:]:
        cluster.cordon(node["metadata"]["name"])
    submit(cluster, "nowhere")
    cluster.run(5)
    submit(cluster, "train", 2)
    cluster.run(5)
    assert are_gated(cluster.pods("nowhere"))
    cluster.until_running("train", 2, seconds=1810)


def test_no_quota_is_reserved_where_no_nodes_would_be(cluster):
    cluster.options |= {"limits": Limits(reservation_seconds=0)}
    cluster.restart_operator()
    cluster.set_quota({NPUS: "16"})
    submit(cluster, "long", 2)
    cluster.until_running("long", 2)
    submit(cluster, "large")
    until_says(cluster, "large", "reserves nothing")
    submit(cluster, "small", 1)
    cluster.until_running("small", 1)


@pytest.mark.parametrize("cause", ["too large", "missing claim"])
def test_a_gang_that_cannot_start_neither_holds_nor_reserves_quota_until_it_can(cluster, cause):
    cluster.set_quota({NPUS: "56"})
    submit(cluster, "bad", 14, pod_spec=storage.mounting("data") if cause == "missing claim" else {})
    if cause == "missing claim":
        cluster.add_nodes(1)
    words = "idle cluster" if cause == "too large" else "PersistentVolumeClaim"
    until_says(cluster, "bad", words)
    for name in ("first", "second"):
        submit(cluster, name, 1)
        cluster.until_running(name, 1, seconds=15)
        cluster.restart_operator()
    until_says(cluster, "bad", "The gang cannot start, so other gangs go first")
    cluster.run(30)
    with cluster.requests() as made:
        cluster.run(60)
    assert [sent for sent in made if sent.verb != "watch"] == []
    assert words in cluster.condition("bad")["message"] and not cluster.pods("bad")

    if cause == "too large":
        cluster.add_nodes(1)
    else:
        cluster.api.create(kinds.VOLUME, storage.volume("disk"))
        cluster.apply(storage.claim("data", "disk"))
    until_says(cluster, "bad", "This gang is next", seconds=20)
    submit(cluster, "third", 1)
    cluster.until_reason(WAITS, "third")
    cluster.finish("first")
    cluster.finish("second")
    cluster.until_running("bad", 14)
    assert cluster.failures("bad") == 0


def test_a_gang_that_is_too_large_for_the_cluster_reserves_nothing_although_it_never_had_a_pod(cluster):
    cluster.set_quota({NPUS: "56"})
    submit(cluster, "first", 12)
    cluster.until_running("first", 12)
    submit(cluster, "large", 14)
    cluster.run(3)
    submit(cluster, "small", 1)
    cluster.until_reason("WaitingForCapacity", "small")


def test_the_gated_pods_of_a_workload_with_a_wrong_setting_give_way(cluster):
    cluster.set_quota({NPUS: "16"})
    job = submit(cluster, "wrong", pod_spec={"nodeSelector": {"pool": "absent"}})
    cluster.until_reason("WaitingForCapacity", "wrong")
    cluster.api.change(job, {"metadata": {"annotations": {keys.RACK_BLOCK: "many"}}})
    cluster.until_reason("InvalidWorkload", "wrong")
    submit(cluster, "train")
    cluster.until_running("train", 4, seconds=15)
    until_says(cluster, "wrong", "many")
    cluster.finish("train")
    cluster.until_reason("InvalidWorkload", "wrong")
    assert cluster.failures("wrong") == 0


def test_a_gang_whose_pods_alone_show_that_it_cannot_start_soon_gives_way(cluster):
    cluster.set_quota({NPUS: "32"})
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"job-name": "apart"}}}
    submit(cluster, "apart", 7, pod_spec={"affinity": {"podAntiAffinity": {REQUIRED: [term]}}})
    until_says(cluster, "apart", "idle cluster")
    submit(cluster, "first", 2)
    cluster.until_running("first", 2, seconds=140)
    cluster.run(400)
    submit(cluster, "second", 2)
    cluster.until_running("second", 2)


def test_a_job_that_finds_no_replacement_node_gives_its_quota_to_a_higher_one(cluster):
    cluster.set_quota({NPUS: "48"})
    submit(cluster, "low", 12, annotations={keys.REPAIR: "true"})
    before = cluster.until_running("low", 12)
    cluster.set_fault(before[0]["spec"]["nodeName"])
    until_says(cluster, "low", "No replacement node is free", 20)
    submit(cluster, "high", 2, priority=5)
    cluster.until_running("high", 2, seconds=30)
    cluster.restart_operator()
    submit(cluster, "next", 2, priority=5)
    cluster.until_running("next", 2)
    assert cluster.condition("low")["reason"] == WAITS and cluster.failures("low") == 0


def test_a_preempted_job_gives_its_quota_to_a_higher_one(cluster):
    cluster.options |= {"preemption": True}
    cluster.restart_operator()
    cluster.set_quota({NPUS: "64"})
    for name, pods, priority in (("low", 12, 0), ("high", 4, 5), ("top", 2, 9)):
        submit(cluster, name, pods, priority)
        cluster.until_running(name, pods, seconds=30)
        cluster.run(5)
    assert cluster.condition("low")["reason"] == WAITS and cluster.failures("low") == 0


def test_a_gangs_wait_for_nodes_still_counts_after_the_quota_has_taken_its_pods(cluster):
    cluster.set_quota({NPUS: "56"})
    submit(cluster, "first", 2)
    cluster.until_running("first", 2)
    submit(cluster, "large", 12)
    before = cluster.until_created("large", 12)
    submit(cluster, "small", 2)
    cluster.until_running("small", 2, seconds=1820)
    cluster.run(310)
    cluster.finish("first")
    until_says(cluster, "large", "reserved until")
    assert set(uids(cluster.pods("large"))).isdisjoint(uids(before))
    until = meta.unix_time(cluster.condition("large")["message"].partition("reserved until ")[2][:20])
    assert until - cluster.status("small")["plan"]["plannedAt"] >= 600 + 1800 // 8


def test_a_scoped_quota_holds_back_only_the_gangs_in_its_scope(cluster):
    scope = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["batch"]}]}
    cluster.set_quota({NPUS: "16"}, "batch", scopeSelector=scope)
    cluster.set_quota({"pods": "8"})
    for name in ("a", "b"):
        submit(cluster, name, pod_spec={"priorityClassName": "batch"})
    submit(cluster, "c", priority=1)
    cluster.until_running("a", 4)
    cluster.until_running("c", 4)
    cluster.finish("c")
    cluster.run(5)
    until_says(cluster, "b", "ResourceQuota batch has 0 of 16 free")


def test_a_suspended_job_leaves_the_queue(cluster):
    deadlock(cluster, {NPUS: "16"}, "older", "newer")
    cluster.until_running("older", 4, seconds=15)
    cluster.api.change(cluster.get(kinds.JOB, "older"), {"spec": {"suspend": True}})
    running = cluster.until_running("newer", 4, seconds=40)
    cluster.api.change(cluster.get(kinds.JOB, "older"), {"spec": {"suspend": False}})
    cluster.until_reason(WAITS, "older")
    assert uids(cluster.pods()) == uids(running)


def test_a_template_that_is_made_smaller_is_tried_again(cluster):
    cluster.set_quota({NPUS: "8"})
    server(cluster, 3)
    cluster.until_reason("ExceedsQuota", "serve.deployment")
    for kind in (resources.DEPLOYMENT, resources.REPLICA_SET):
        (body,) = cluster.items(kind)
        cluster.api.change(body, {"spec": {"template": {"spec": {"containers": [manifests.container(2)]}}}})
    cluster.until_running(None, 3)


def test_a_quota_that_counts_no_pods_costs_no_request(cluster):
    def requests_of(name):
        with cluster.requests() as made:
            submit(cluster, name, 2)
            cluster.until_running(name, 2)
            cluster.run(20)
        return sorted((sent.verb, sent.resource) for sent in made)

    requests_of("starts-the-watches")
    without = requests_of("a")
    cluster.set_quota({"requests.storage": "5", "services": "9"})
    assert requests_of("b") == without
    assert ("get", "ranktables") not in without


@pytest.mark.parametrize("seed", range(3))
def test_a_burst_of_gangs_all_run_while_the_watches_lag_and_the_operator_restarts(cluster, seed):
    generator = random.Random(seed)
    cluster.api.watch_delays |= {kind: generator.random() for kind in (kinds.POD, kinds.RANK_TABLE)}
    cluster.set_quota({NPUS: "24", "limits.cpu": "14"})
    sizes = {f"job-{number}": generator.randint(1, 6) for number in range(8)}
    for name, pods in sizes.items():
        submit(cluster, name, pods, generator.randint(0, 1), generator.choice("12"))

    def running():
        phases = {name: [pod["status"]["phase"] for pod in cluster.pods(name)] for name in sizes}
        return [name for name, pods in sizes.items() if phases[name] == ["Running"] * pods]

    while sizes:
        name = generator.choice(cluster.until(running, seconds=40))
        cluster.finish(name)
        if generator.random() < 0.3:
            cluster.restart_operator()
        assert cluster.failures(name) == 0
        del sizes[name]


def test_only_the_stateful_sets_of_a_leader_worker_sets_own_group_are_woken(loop):
    api, stateful_sets = ApiServer(), kinds.Kind("apps/v1", "statefulsets")
    for name, kind in {"set": "LeaderWorkerSet", "set-0": "Pod", "set-1": "Pod", "other": "LeaderWorkerSet"}.items():
        link = {"apiVersion": "v1", "kind": kind, "name": name, "uid": f"uid-{name}", "controller": True}
        api.create(stateful_sets, {"metadata": {"namespace": "team", "name": name, "ownerReferences": [link]}})
    wakeups = Wakeups(MemoryClient(api), lambda _key, _seconds: None)
    ref = Ref("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "set", "1")
    workload = {"metadata": {"namespace": "team", "name": "set", "uid": "uid-set"}}
    for is_refused in (True, False):
        loop.run_until_complete(wakeups.step(Key("team", "table"), ref, workload, is_refused, 2))
    found = [body["metadata"] for body in api.items(stateful_sets)]
    assert [each["name"] for each in found if keys.QUOTA_TURN in each.get("annotations", {})] == ["set", "set-1"]
