"""The Service's ports, the pods without NPUs that follow a gang, an MPIJob's launcher, and `rank-table: file`."""

import pytest

from a5_operator.api import keys
from a5_operator.controller.services import MAX_PORTS
from a5_operator.kube import kinds
from tests.controller.harness import neighbours, resources
from tests.controller.harness.cluster import NAMESPACE, are_gated, uids
from tests.support import examples, manifests
from tests.support.manifests import container

ASKS = {keys.VARIABLES: "true"}
VALUES = (keys.RANK_COUNT, keys.POD_COUNT, keys.LEADER_NPUS, keys.LEADER_PORT, keys.LEADER_ADDRESS)


def service(cluster):
    (found,) = cluster.items(kinds.SERVICE)
    return found


def ports(cluster):
    found = service(cluster)["spec"]["ports"]
    assert len({port["name"] for port in found}) == len(found)
    return [f"{port['port']}/{port.get('protocol')}" for port in found]


def run_with_ports(cluster, own, sidecars=()):
    cluster.add_nodes(2)
    cluster.apply(manifests.job(containers=[container(0, "logs", ports=list(sidecars)), container(ports=own)]))
    return cluster.until_running()


def test_the_service_forwards_each_declared_port_once(cluster):
    own = [{"containerPort": 7000, "name": "rendezvous"}, {"containerPort": 7000, "protocol": "UDP"}]
    run_with_ports(cluster, [*own, {"containerPort": 29500}], [{"containerPort": 7000}, {"containerPort": 90}])
    assert ports(cluster) == ["29500/TCP", "7000/TCP", "7000/UDP", "90/TCP"]


def test_ports_beyond_the_limit_are_named_once(cluster):
    run_with_ports(cluster, [{"containerPort": 1 + port} for port in range(MAX_PORTS)])
    cluster.restart_operator()
    cluster.run(60)
    (event,) = cluster.events(reason="PortsNotForwarded")
    assert (len(ports(cluster)), event["count"]) == (MAX_PORTS, 1)
    assert f"not to {MAX_PORTS}/TCP." in event["message"]


def test_a_service_of_an_earlier_release_gains_the_ports_and_keeps_its_address(cluster):
    pods, before = run_with_ports(cluster, [{"containerPort": 8000}]), service(cluster)
    cluster.operator.kill()
    cluster.api.change(before, {"metadata": {"labels": None}, "spec": {"ports": before["spec"]["ports"][:1]}})
    cluster.start_operator()
    cluster.until(lambda: len(ports(cluster)) == 2)
    assert (uids([service(cluster)]), service(cluster)["spec"]) == (uids([before]), before["spec"])
    assert uids(cluster.pods()) == uids(pods)


def test_a_new_pod_rank_0_of_msrun_has_its_own_ip_and_the_same_service(cluster):
    cluster.add_nodes(2)
    cluster.apply(manifests.job(containers=[container(command=["msrun", "train.py"])]))
    old, address = cluster.until_running(), service(cluster)["spec"]["clusterIP"]
    cluster.evict(old[0])
    (new,) = cluster.until_running(count=1, besides=old, seconds=30)
    assert (new["spec"]["containers"], cluster.events(reason="NoLeaderAddress")) == (old[0]["spec"]["containers"], [])
    spec = service(cluster)["spec"]
    assert (spec["clusterIP"], [spec["selector"][keys.LEADER]]) == (address, uids([new]))
    assert ports(cluster) == ["29500/TCP", "8118/TCP"]


def in_group(name, npus, command=("true",), **annotations):
    labels = {keys.MANAGED: "true", keys.POD_GROUP: "train"}
    metadata = {"name": name, "labels": labels, "annotations": {keys.PODS: "2"} | annotations}
    spec = {"restartPolicy": "Never", "containers": [container(npus, command=command)]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def test_msrun_with_ranks_by_age_is_told_what_to_use(cluster):
    cluster.add_nodes(2)
    for name in "ab":
        cluster.apply(in_group(name, 8, ["msrun"]))
    (event,) = cluster.until(lambda: cluster.events("a", "NoLeaderAddress"))
    assert "completionMode: Indexed" in event["message"]


def values(cluster, name):
    pod = cluster.get(kinds.POD, name)
    return not are_gated([pod]) and [pod["metadata"]["annotations"][key] for key in VALUES]


def test_a_groups_follower_waits_for_the_group_and_is_told_so(cluster):
    cluster.add_nodes(2)
    cluster.apply(in_group("driver", 0, **ASKS))
    cluster.until(lambda: cluster.events("driver", "WaitingForPods"))
    cluster.apply(in_group("a", 8))
    cluster.apply(in_group("b", 8))
    found = cluster.until(lambda: values(cluster, "driver"))
    assert found == ["16", "2", "8", "29500", service(cluster)["spec"]["clusterIP"]]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_follower_that_comes_first_gets_the_address_that_will_lead_to_pod_rank_0(cluster, workers):
    job = examples.load("pytorchjob")
    roles = job["spec"]["pytorchReplicaSpecs"]
    roles["Master"]["template"]["metadata"]["annotations"] = ASKS
    roles["Master"]["template"]["spec"]["containers"] = [container(0)]
    roles["Worker"]["replicas"] = workers
    roles["Worker"]["template"]["spec"]["containers"] = [container(4, env=[{"name": "PET_MASTER_PORT", "value": "77"}])]
    job = cluster.apply(job)
    master, *others = examples.pytorch_pods(job)
    cluster.apply(master)
    found = cluster.until(lambda: values(cluster, "train-master-0"))
    assert found == [str(4 * workers), str(workers), "4", "77", service(cluster)["spec"]["clusterIP"]]

    cluster.restart_operator()
    cluster.add_nodes(2)
    made = [cluster.apply(pod) for pod in others]
    cluster.until_reason("Published", "train.pytorchjob")
    cluster.until(lambda: [service(cluster)["spec"]["selector"][keys.LEADER]] == uids(made[:1]))
    with cluster.requests() as sent:
        cluster.run(60)
    assert {request.resource for request in sent} <= {"events"}
    assert service(cluster)["spec"]["clusterIP"] == found[-1]

    scaled = {"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": 3}}}}
    cluster.api.patch(resources.kind_of(job), "train", NAMESPACE, scaled)
    (event,) = cluster.until(lambda: cluster.events(reason="PodsStale"))
    assert "Restart train-master-0" in event["message"] and values(cluster, "train-master-0")[:2] == ["12", "3"]


def launcher_pods(cluster):
    return cluster.get(kinds.JOB, "train-launcher")["spec"]["parallelism"]


def test_a_launcher_does_not_wait_for_ever_for_workers_that_need_it_to_become_ready(cluster):
    neighbours.mpi(cluster)
    cluster.until_reason("WaitingForCapacity", "train.mpijob")
    for pod in cluster.pods():
        cluster.api.change(pod, {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}, "status")
    cluster.add_nodes(2)
    cluster.run(590)
    assert launcher_pods(cluster) == 0
    cluster.until(lambda: launcher_pods(cluster) == 1, 20)


def test_a_launcher_that_the_webhook_missed_is_stopped_while_the_gang_waits(cluster):
    neighbours.mpi(cluster)
    cluster.until_reason("WaitingForCapacity", "train.mpijob")
    cluster.until(lambda: launcher_pods(cluster) == 0)
    cluster.add_nodes(2)
    cluster.until(lambda: launcher_pods(cluster) == 1)
    assert [pod["status"]["phase"] for pod in cluster.pods()] == ["Running", "Running"]

    cluster.restart_operator()
    with cluster.requests() as sent:
        cluster.run(60)
    assert (sent, launcher_pods(cluster)) == ([], 1)

    lost = cluster.pods()[0]
    cluster.cordon(lost["spec"]["nodeName"])
    cluster.evict(lost)
    cluster.until(lambda: launcher_pods(cluster) == 0)


@pytest.mark.parametrize("restart", ["recreate", "in-place"])
@pytest.mark.parametrize(("before", "after"), [("on", "file"), ("file", "on")])
def test_an_edit_between_on_and_file_restarts_nothing_and_never_mixes_the_two(cluster, restart, before, after):
    cluster.add_nodes(2)
    job = manifests.job(annotations={keys.RESTART: restart})
    job["metadata"]["annotations"] = {keys.RANK_TABLE: before}
    job = cluster.apply(job)
    old = cluster.until_running()
    cluster.api.patch(kinds.JOB, "train", NAMESPACE, {"metadata": {"annotations": {keys.RANK_TABLE: after}}})
    cluster.run(120)
    status = cluster.status()
    assert (uids(cluster.pods()), status["generation"], status["reason"]) == (uids(old), 1, "Published")
    assert not status.get("interruptions")

    cluster.evict(old[1])
    new = cluster.until_running(besides=old, seconds=120)
    named = [keys.TABLE_VARIABLE in str(pod["spec"]).replace(keys.TABLE_PATH_VARIABLE, "") for pod in new]
    assert (named, cluster.failures()) == ([after == "on"] * 2, 0)


def test_a_wrong_edit_of_file_does_not_restart_the_others_with_a_new_pod(cluster):
    cluster.add_nodes(2)
    job = manifests.job()
    job["metadata"]["annotations"] = {keys.RANK_TABLE: "file"}
    cluster.apply(job)
    old = cluster.until_running()
    cluster.api.patch(kinds.JOB, "train", NAMESPACE, {"metadata": {"annotations": {keys.RANK_TABLE: "fiel"}}})
    cluster.run(5)
    cluster.evict(old[1])
    cluster.until_running(count=1, besides=old, seconds=60)
    assert uids(cluster.pods()[:1]) == uids(old[:1])
