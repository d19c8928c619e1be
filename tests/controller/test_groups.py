"""Groups that span Deployments, and the gangs of Volcano's PodGroups."""

import pytest

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.kube.kinds import Kind
from tests.controller.harness import neighbours, resources
from tests.controller.harness.cluster import Cluster, are_gated, nodes_of, uids
from tests.controller.harness.resources import DEPLOYMENT
from tests.support import examples, manifests

POD_GROUP = Kind("scheduling.volcano.sh/v1beta1", "podgroups")
GROUP_NAME = "scheduling.k8s.io/group-name"
TABLE = "pd.podgroup"


def deployment(name, replicas, npus, labels=(), annotations=(), strategy="RollingUpdate", **pod_spec):
    metadata = {"labels": {"app": name, **dict(labels)}, "annotations": dict(annotations)}
    spec = {"restartPolicy": "Always", "containers": [manifests.container(npus)], **pod_spec}
    body = {"replicas": replicas, "strategy": {"type": strategy}, "template": {"metadata": metadata, "spec": spec}}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": body}


def edit(cluster, name, replicas=None, template=None, **annotations):
    spec = {"template": template or {"metadata": {"annotations": annotations}}}
    cluster.api.change(
        cluster.get(DEPLOYMENT, name), {"spec": spec | ({} if replicas is None else {"replicas": replicas})}
    )


def with_npus(cluster):
    return [pod for pod in cluster.pods() if pod["spec"]["containers"][0]["resources"]]


def until_one_gang(cluster, count, table=TABLE, check=lambda pods: True):
    def running():
        pods, ranked = with_npus(cluster), {each["uid"] for each in cluster.status(table).get("pods", ())}
        is_up = (
            all(pod["status"]["phase"] == "Running" for pod in pods) and cluster.status(table).get("phase") == "Ready"
        )
        return is_up and len(pods) == count and set(uids(pods)) == ranked and check(pods) and pods

    pods = cluster.until(running, 50)  # Less than the time for which a pod may fail to bind.
    cluster.run(5)
    assert uids(running()) == uids(pods)
    assert "InvalidIndex" not in str(cluster.statuses(table))
    return pods


def start_group(cluster, strategy="RollingUpdate", **annotations):
    cluster.add_nodes(3)
    for name, npus in (("prefill", 4), ("decode", 2)):
        labels = {keys.MANAGED: "true", keys.POD_GROUP: "pd"}
        cluster.apply(deployment(name, 2, npus, labels, {keys.PODS: "4"} | annotations, strategy))
    return until_one_gang(cluster, 4)


def all_state(count):
    return lambda pods: {pod["metadata"]["annotations"][keys.PODS] for pod in pods} == {count}


def annotated(key, count):
    return lambda pods: sum(key in pod["metadata"]["annotations"] for pod in pods) == count


@pytest.mark.parametrize("repair", ["true", "false"])
@pytest.mark.parametrize("names", [["prefill"], ["prefill", "decode"]])
@pytest.mark.parametrize("strategy", ["RollingUpdate", "Recreate"])
def test_a_group_rolls_to_its_end(cluster, strategy, names, repair):
    start_group(cluster, strategy, **{keys.REPAIR: repair})
    for name in names:
        edit(cluster, name, new="1")
    until_one_gang(cluster, 4, check=annotated("new", 2 * len(names)))


def test_a_rollout_to_larger_pods_is_planned_again(cluster):
    start_group(cluster)
    edit(cluster, "decode", template={"spec": {"containers": [manifests.container(8)]}})
    until_one_gang(cluster, 4, check=lambda _: cluster.status(TABLE)["ranks"] == 24)


def test_a_rollout_that_finds_no_room_can_be_undone(cluster):
    start_group(cluster)
    edit(cluster, "decode", template={"spec": {"nodeSelector": {"no": "node"}}})
    cluster.until_reason("WaitingForCapacity", TABLE)
    edit(cluster, "decode", template={"spec": {"nodeSelector": None}})
    until_one_gang(cluster, 4)


@pytest.mark.parametrize("edits_count", [False, True])
@pytest.mark.parametrize("replicas", [0, 1, 3])
def test_a_group_follows_the_scale_of_a_deployment_also_under_a_new_leader(cluster, replicas, edits_count):
    start_group(cluster)
    count = {keys.PODS: str(replicas + 2)} if edits_count else {}
    edit(cluster, "decode", replicas, **count)
    edit(cluster, "prefill", **count)
    pods = until_one_gang(cluster, replicas + 2, check=all_state(count.get(keys.PODS, "4")))
    cluster.restart_operator()
    assert uids(until_one_gang(cluster, replicas + 2)) == uids(pods)
    edit(cluster, "decode", 2)
    until_one_gang(cluster, 4)


def test_a_group_that_has_lost_a_deployment_waits_with_advice_that_works(cluster):
    pods = start_group(cluster)
    cluster.api.delete(cluster.get(DEPLOYMENT, "decode"))
    cluster.until(lambda: "set it to 2 in each pod template" in cluster.condition(TABLE)["message"])
    assert set(uids(cluster.pods())) < set(uids(pods))
    edit(cluster, "prefill", **{keys.PODS: "2"})
    until_one_gang(cluster, 2, check=all_state("2"))


@pytest.fixture
def replacing(loop):
    made = Cluster(loop)
    made.options = {"mindcluster": True, "replace_volcano": True}
    made.start_operator()
    made.add_nodes(6)
    return made


def for_volcano(name, replicas, npus=8, key=GROUP_NAME, **annotations):
    return deployment(name, replicas, npus, (), {key: "pd"} | annotations, schedulerName="volcano")


def bare_pod(name, npus=8):
    template = for_volcano(name, 1, npus)["spec"]["template"]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": template["metadata"] | {"name": name},
        "spec": template["spec"],
    }


def pod_group(cluster, **spec):
    body = {"apiVersion": POD_GROUP.api_version, "kind": "PodGroup", "metadata": {"name": "pd"}, "spec": spec}
    return cluster.apply(body)


@pytest.mark.parametrize("key", [GROUP_NAME, "scheduling.volcano.sh/group-name"])
def test_replicas_that_name_a_pod_group_are_one_gang_without_the_object(replacing, key):
    workload = for_volcano("decode", 2, key=key)
    workload["metadata"]["annotations"] = {"sp-block": "16"}
    replacing.apply(workload)
    until_one_gang(replacing, 2)
    assert replacing.get(kinds.RANK_TABLE, TABLE)["spec"]["superPodBlock"] == 16
    edit(replacing, "decode", 3)
    replacing.until_reason("InvalidWorkload", TABLE)


def test_a_minimum_on_the_workload_makes_a_gang_too(replacing):
    workload = deployment("pd", 2, 8, schedulerName="volcano")
    workload["metadata"]["annotations"] = {"scheduling.volcano.sh/group-min-member": "2"}
    replacing.apply(workload)
    until_one_gang(replacing, 2)


def test_a_stateful_set_is_ranked_by_ordinal_and_must_be_parallel(replacing):
    workload = replacing.apply(for_volcano("decode", 3) | {"kind": "StatefulSet"})

    def add(ordinal):
        labels = {"apps.kubernetes.io/pod-index": str(ordinal)}
        replacing.apply(examples.pod(workload, workload["spec"]["template"], f"decode-{ordinal}", labels))
        replacing.run(1)

    add(2)
    assert "podManagementPolicy: Parallel" in replacing.condition(TABLE)["message"]
    replacing.api.change(workload, {"spec": {"podManagementPolicy": "Parallel"}})
    add(0)
    add(1)
    for pod in until_one_gang(replacing, 3):
        assert pod["metadata"]["name"] == f"decode-{pod['metadata']['annotations'][keys.POD_RANK]}"


def test_workloads_wait_for_min_member_less_the_pods_without_npus(replacing):
    pod_group(replacing, minMember=5)
    for name, replicas, npus in (("prefill", 2, 8), ("decode", 2, 4), ("router", 1, 0)):
        replacing.run(2)
        assert not replacing.status(TABLE).get("plan")
        replacing.apply(for_volcano(name, replicas, npus))
    pods = until_one_gang(replacing, 4)
    replacing.api.delete(replacing.get(DEPLOYMENT, "router"))
    assert uids(until_one_gang(replacing, 4)) == uids(pods)


def test_bare_pods_wait_for_their_pod_group_and_outlast_it(replacing):
    for name, npus in (("a", 8), ("b", 8), ("launcher", 0)):
        replacing.apply(bare_pod(name, npus))
    replacing.until(lambda: "does not exist" in replacing.condition(TABLE).get("message", ""))
    made = pod_group(replacing, minMember=4)
    replacing.until(lambda: "2 of 3 pods exist" in replacing.condition(TABLE)["message"])
    assert are_gated(with_npus(replacing))
    replacing.apply(bare_pod("c"))
    pods = until_one_gang(replacing, 3)
    replacing.api.delete(made)
    assert uids(until_one_gang(replacing, 3)) == uids(pods)


@pytest.mark.parametrize(("minimum", "tables"), [(2, ["a", "b"]), (4, [TABLE])])
def test_jobs_keep_their_own_gangs_unless_the_pod_group_is_larger(replacing, minimum, tables):
    pod_group(replacing, minMember=minimum)
    for name in "ab":
        replacing.submit(name, annotations={GROUP_NAME: "pd"}, pod_spec={"schedulerName": "volcano"})
    replacing.until_running(None, 4)
    assert replacing.table_names() == tables


def test_the_crd_may_be_absent(replacing, monkeypatch):
    monkeypatch.delitem(resources.SERVED, POD_GROUP)
    replacing.apply(for_volcano("decode", 2))
    until_one_gang(replacing, 2)


def test_pods_of_an_earlier_release_run_on_alone(replacing, monkeypatch):
    with monkeypatch.context() as release:
        release.setattr("a5_operator.workloads.admission._in_pod_group", lambda _pod, metadata, *_: metadata)
        replacing.apply(for_volcano("decode", 2))
        first, second = replacing.until_running(None)
    replacing.restart_operator()
    replacing.run(5)
    assert (uids(replacing.pods()), len(replacing.table_names())) == (uids([first, second]), 2)
    replacing.api.delete(first)
    replacing.until_running(None, 1, besides=[first, second])
    assert uids([second])[0] in uids(replacing.pods())
    replacing.api.delete(second)
    assert len(set(nodes_of(until_one_gang(replacing, 2)))) == 2


@pytest.mark.parametrize("queue", ["research", " Default"])
@pytest.mark.parametrize("where", ["PodGroup", "annotation", "Job"])
def test_a_queue_gets_one_event(replacing, where, queue):
    if where == "Job":
        neighbours.Neighbour(replacing, examples.load("volcano-job", queue=queue), examples.volcano_pods)
    elif where == "PodGroup":
        pod_group(replacing, minMember=2, queue=queue)
        replacing.apply(for_volcano("train", 2))
    else:
        replacing.apply(for_volcano("train", 2, **{"scheduling.volcano.sh/queue-name": queue}))
    replacing.run(3)
    replacing.restart_operator()
    replacing.run(3)
    assert replacing.table_names() == ["train.vcjob" if where == "Job" else TABLE]
    events = [(event["count"], "research" in event["message"]) for event in replacing.events(reason="QueueIgnored")]
    assert events == [(1, True)] * (queue == "research")


def test_a_pod_groups_topology_is_not_ignored_in_silence(replacing):
    pod_group(replacing, minMember=2, networkTopology={"mode": "hard"})
    replacing.apply(for_volcano("train", 2))
    replacing.run(3)
    (event,) = replacing.events(reason="SettingsIgnored")
    assert event["count"] == 1 and "spec.networkTopology" in event["message"]


def test_deleting_a_workload_of_a_grown_group_blames_no_pod(cluster):
    start_group(cluster)
    edit(cluster, "decode", 3)
    until_one_gang(cluster, 5)
    cluster.api.delete(cluster.get(DEPLOYMENT, "prefill"))
    cluster.until_reason("WaitingForPods", TABLE)
    assert "InvalidIndex" not in str(cluster.statuses(TABLE))


def test_a_min_member_of_one_makes_no_gang(replacing):
    pod_group(replacing, minMember=1)
    replacing.apply(for_volcano("decode", 7))
    replacing.until(lambda: sum(pod["status"]["phase"] == "Running" for pod in replacing.pods()) == 6)
    assert TABLE not in replacing.table_names()


def test_a_pod_groups_router_can_ask_for_the_gangs_variables(replacing):
    pod_group(replacing, minMember=3)
    replacing.apply(for_volcano("decode", 2))
    router = bare_pod("router", 0)
    router["metadata"]["annotations"][keys.VARIABLES] = "true"
    replacing.apply(router)
    until_one_gang(replacing, 2)
    assert replacing.get(kinds.POD, "router")["metadata"]["annotations"][keys.RANK_COUNT] == "16"


def test_settings_on_a_groups_deployment_count(cluster):
    cluster.add_nodes(2)
    workload = deployment("decode", 2, 8, {keys.MANAGED: "true", keys.POD_GROUP: "pd"}, {keys.PODS: "2"})
    workload["metadata"]["annotations"] = {keys.REPAIR: "true"}
    cluster.apply(workload)
    until_one_gang(cluster, 2)
    assert cluster.get(kinds.RANK_TABLE, TABLE)["spec"]["repair"] is True
