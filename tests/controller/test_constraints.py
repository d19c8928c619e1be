"""Plans that depend on claims, on other pods and on other jobs' plans."""

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.placement import planner
from a5_operator.workloads.terms import REQUIRED
from tests.controller.harness.cluster import are_gated, nodes_of
from tests.support import manifests, storage


def of_job(name, **fields):
    return {"topologyKey": keys.RACK_LABEL, "labelSelector": {"matchLabels": {"job-name": name}}, **fields}


def test_a_job_without_its_claim_holds_no_node_and_then_goes_to_the_volume(cluster):
    *_, last = cluster.add_nodes(2)
    cluster.submit(pods=1, pod_spec=storage.mounting("data"))
    assert "plan" not in cluster.until_reason("WaitingForVolumes")
    assert (
        "'data', which does not exist"
        in cluster.until(lambda: cluster.events(reason="WaitingForVolumes"))[0]["message"]
    )
    cluster.api.create(kinds.VOLUME, storage.volume("disk", last))
    bound = storage.claim("data", "disk")
    bound["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
    cluster.apply(bound)
    assert nodes_of(cluster.until_running(count=1)) == [last]


def test_a_plan_expires_while_a_replacement_waits_for_its_volume(cluster):
    (node,) = cluster.add_nodes(1)
    cluster.api.create(kinds.VOLUME, storage.volume("disk", node))
    bound = storage.claim("data", "disk")
    bound["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
    claim = cluster.apply(bound)
    cluster.submit(pods=1, pod_spec=storage.mounting("data"))
    (pod,) = cluster.until_running(count=1)
    cluster.api.delete(claim)
    cluster.evict(pod)
    assert "plan" in cluster.until_reason("WaitingForVolumes")
    cluster.until(lambda: "plan" not in cluster.status(), 610)


def test_volumes_are_not_watched_until_a_pod_has_a_claim(cluster):
    cluster.add_nodes(2)
    cluster.submit()
    cluster.until_running()
    assert not [sent for sent in cluster.traffic.requests if sent.resource.startswith("persistentvolume")]


def test_a_job_waits_for_the_unlabelled_pod_that_it_must_be_near(cluster):
    names = cluster.add_nodes(4, rack_nodes=2)
    cluster.submit(pods=1, pod_spec={"affinity": {"podAffinity": {REQUIRED: [of_job("cache")]}}})
    cluster.until_reason("WaitingForCapacity")
    assert "4 ruled out by pod affinity" in cluster.condition()["message"]
    cache = manifests.pod_of(manifests.job("cache", managed=False))
    cluster.apply(
        cache
        | {
            "metadata": {"name": "cache", "labels": {"job-name": "cache"}},
            "spec": cache["spec"] | {"nodeName": names[3]},
        }
    )
    assert nodes_of(cluster.until_running(count=1, seconds=20)) == [names[2]]
    with cluster.requests() as made:
        cluster.run(60)
    assert not [sent for sent in made if sent.verb == "list"]


def test_a_stored_plan_keeps_others_away_before_its_pods_are_bound(cluster):
    cluster.nodes.unbindable.update(cluster.add_nodes(2, rack_nodes=2))
    cluster.submit("shy", 1, pod_spec={"affinity": {"podAntiAffinity": {REQUIRED: [of_job("train")]}}})
    cluster.until_reason("WaitingForScheduler", "shy")
    cluster.restart_operator()
    cluster.submit(pods=1)
    cluster.until_reason("WaitingForCapacity")
    assert "another pod's anti-affinity" in cluster.condition()["message"]


def test_jobs_on_the_hosts_network_get_a_node_each(cluster):
    cluster.add_nodes(2)
    for name in ("first", "second", "third"):
        cluster.submit(name, 2, npus=2, pod_spec={"hostNetwork": True})
    used = [set(nodes_of(cluster.until_running(name))) for name in ("first", "second")]
    assert (len(used[0]), len(used[1]), used[0] & used[1]) == (1, 1, set())
    cluster.until_reason("WaitingForCapacity", "third")
    assert "with a host port in use (such as node-0000: 29500/TCP)" in cluster.condition("third")["message"]


def test_a_job_that_is_too_large_reserves_nothing_and_starts_when_the_cluster_grows(cluster):
    cluster.add_nodes(2)
    cluster.submit(pods=3)
    cluster.until_reason("WaitingForCapacity")
    assert "even on the idle cluster" in cluster.condition()["message"]
    for name in ("small", "smaller"):
        cluster.run(1)
        cluster.submit(name, 1)
        cluster.until_running(name, 1)
    cluster.add_nodes(1)
    cluster.until(lambda: "idle" not in cluster.condition()["message"])
    assert are_gated(cluster.pods("train"))
    cluster.add_nodes(2)
    cluster.until_running(count=3)


def test_a_job_on_which_the_planner_fails_holds_up_no_other(cluster, monkeypatch, caplog):
    def plan(nodes, request, spares, real=planner.plan):
        return 1 / 0 if request.pods == 2 else real(nodes, request, spares)

    monkeypatch.setattr(planner, "plan", plan)
    cluster.add_nodes(3)
    cluster.submit("odd", 2)
    cluster.submit("sound", 1)
    cluster.until_running("sound", 1)
    assert "failed with an internal error" in cluster.condition("odd")["message"]
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()
