"""A job that restarts in place keeps its healthy pods, and never has two attempts at once."""

import pytest

from a5_operator.api import keys
from a5_operator.controller import metrics
from a5_operator.kube import kinds
from tests.controller.harness.cluster import nodes_of, uids

IN_PLACE = {keys.RESTART: "in-place"}


def start(cluster, pods=3, npus=8, nodes=4, **annotations):
    names = cluster.add_nodes(nodes)
    settings = {f"{keys.GROUP}/{key.replace('_', '-')}": value for key, value in annotations.items()}
    cluster.submit(pods=pods, npus=npus, annotations=IN_PLACE | settings, backoffLimit=0)
    return names, until_attempt(cluster, 0, pods)


def until_attempt(cluster, number, count=3, seconds=20):
    """Returns the pods once each has started this attempt, all with one generation of the table."""

    def started():
        return [start for start in cluster.supervisors.starts if start[0] == number]

    cluster.until(lambda: len(started()) == count, seconds)
    assert {start[2] for start in started()} == {cluster.status()["generation"]}
    return cluster.pods()


def causes(cluster):
    return [found["cause"] for found in cluster.status()["interruptions"]]


def outcome(cluster):
    return cluster.until(lambda: cluster.get(kinds.JOB)["status"].get("conditions"), 20)[0]["type"]


def test_a_crash_restarts_the_command_in_all_pods_with_two_writes(cluster):
    _, pods = start(cluster)
    cluster.run(10)
    with cluster.requests() as made:
        cluster.supervisors.end(pods[1], 3)
        assert uids(until_attempt(cluster, 1)) == uids(pods)
    writes = [request.resource for request in made if request.verb != "get" and request.resource != "events"]
    assert writes.count("ranktables/status") <= 3 and set(writes) == {"ranktables/status"}
    status = cluster.status()
    assert (status["generation"], status["attempt"]["restarts"], causes(cluster)) == (1, 1, ["Crash"])
    (event,) = cluster.events(reason="RankLost")
    assert f"pod {pods[1]['metadata']['name']} on node {nodes_of(pods)[1]} failed with exit code 3" in event["message"]


def test_the_first_failure_stays_on_record_and_its_echoes_cost_nothing(cluster):
    _, pods = start(cluster)
    cluster.supervisors.silent_agents.update(nodes_of(pods))
    for pod in (pods[2], pods[0], pods[1]):
        cluster.supervisors.end(pod, 1)
        cluster.run(0.01)
    cluster.supervisors.silent_agents.clear()
    until_attempt(cluster, 1)
    (interruption,) = cluster.status()["interruptions"]
    assert (interruption["pod"], cluster.status()["attempt"]["restarts"]) == (pods[2]["metadata"]["name"], 1)


def test_the_gang_ends_together(cluster):
    _, pods = start(cluster)
    cluster.supervisors.end(pods[0], 0)
    cluster.run(60)
    assert uids(cluster.pods()) == uids(pods)
    cluster.supervisors.end(pods[1], 1)
    for pod in until_attempt(cluster, 1):
        cluster.supervisors.end(pod, 0)
    assert outcome(cluster) == "Complete"


def test_when_the_budget_is_spent_the_workload_decides(cluster):
    _, pods = start(cluster, max_restarts="1")
    cluster.supervisors.end(pods[0], 9)
    until_attempt(cluster, 1)
    cluster.supervisors.end(pods[0], 9)
    assert outcome(cluster) == "Failed"
    assert cluster.status()["attempt"]["exitCode"] == 9
    assert f"{keys.MAX_RESTARTS} is 1" in cluster.events(reason="RetriesStopped")[0]["message"]


def test_a_job_whose_workload_retries_goes_on_with_new_pods(cluster):
    cluster.add_nodes(3)
    cluster.submit(pods=3, annotations=IN_PLACE | {keys.MAX_RESTARTS: "0"})
    old = until_attempt(cluster, 0)
    cluster.supervisors.end(old[0], 1)
    assert set(uids(until_attempt(cluster, 1))).isdisjoint(uids(old))


def test_restarts_beyond_the_third_wait_longer_each_time(cluster):
    _, pods = start(cluster, max_restarts="100")
    for attempt in range(1, 9):
        cluster.supervisors.end(pods[0], 1)
        until_attempt(cluster, attempt, seconds=70)
    seconds = [found["seconds"] for found in cluster.status()["interruptions"]]
    assert max(seconds[:3]) <= 2 and 32 <= seconds[-1] <= 34


@pytest.mark.parametrize("rank", [0, 2])
def test_a_fault_replaces_only_its_pod_and_is_free(cluster, rank):
    names, old = start(cluster, max_restarts="0")
    cluster.set_fault(nodes_of(old)[rank])
    new = until_attempt(cluster, 1)
    assert [uid in uids(old) for uid in uids(new)] == [index != rank for index in range(3)]
    assert nodes_of(new)[rank] == names[3]
    status = cluster.status()
    assert (status["generation"], status["repairs"], status["replans"], cluster.failures()) == (2, 1, 0, 0)
    assert causes(cluster) == ["HardwareFault"]
    (service,) = cluster.items(kinds.SERVICE)
    assert service["spec"]["selector"] == {keys.LEADER: uids(new)[0]}


def test_a_fault_on_a_shared_node_moves_one_of_its_pods(cluster):
    _, old = start(cluster, pods=40, npus=1, nodes=6)
    with cluster.requests() as made:
        cluster.set_fault(nodes_of(old)[0])
        new = until_attempt(cluster, 1, 40)
    assert len(set(uids(new)) - set(uids(old))) == 1
    assert len(made) < 25, "the cost must follow the fault, and not the gang"
    cluster.supervisors.end(new[7], 1)
    assert uids(until_attempt(cluster, 2, 40)) == uids(new)


def test_a_crash_that_a_fault_turns_out_to_have_caused_is_free(cluster):
    _, old = start(cluster, max_restarts="0")
    cluster.set_ready(nodes_of(old)[1], False)
    cluster.supervisors.end(old[0], 1)
    new = until_attempt(cluster, 1, seconds=60)
    assert [uids(new)[index] for index in (0, 2)] == [uids(old)[index] for index in (0, 2)]
    assert causes(cluster) == ["HardwareFault"]


def test_a_crash_on_faulty_hardware_counts_where_the_job_refuses_repair(cluster):
    _, old = start(cluster, max_restarts="0", repair="false")
    cluster.set_fault(nodes_of(old)[1])
    cluster.run(30)
    assert (cluster.status()["attempt"]["state"], cluster.status()["summary"]["phase"]) == ("Running", "Degraded")
    cluster.supervisors.end(old[1], 1)
    assert outcome(cluster) == "Failed"


@pytest.mark.parametrize("move", ["drain", "quarantine"])
def test_a_planned_move_gives_every_rank_time_to_save(cluster, move):
    names, old = start(cluster, checkpoint_signal="usr1", checkpoint_timeout="1m", max_restarts="0")
    assert old[0]["spec"]["terminationGracePeriodSeconds"] == 70
    if move == "drain":
        cluster.cordon(nodes_of(old)[1])
        cluster.evict(old[1])
    else:
        cluster.set_fault(nodes_of(old)[1], code="Quarantined", disrupts=False)
    new = until_attempt(cluster, 1, seconds=90)
    assert (nodes_of(new)[1], uids(new)[::2]) == (names[3], uids(old)[::2])
    heard = {action: at for attempt, action, at in cluster.supervisors.of(old[0]).heard if attempt == 0}
    assert 60 <= heard["stop"] - heard["save"] <= 62
    assert causes(cluster) == ["Eviction" if move == "drain" else "Quarantine"]


def test_the_next_attempt_waits_for_an_agent_that_is_away_and_survives_a_new_leader(cluster):
    _, pods = start(cluster)
    cluster.supervisors.silent_agents.add(nodes_of(pods)[2])
    cluster.supervisors.end(pods[0], 1)
    cluster.run(40)
    assert f"on node {nodes_of(pods)[2]} has not confirmed" in cluster.condition()["message"]
    cluster.restart_operator()
    cluster.run(40)
    assert len(cluster.supervisors.starts) == 3
    cluster.supervisors.silent_agents.clear()
    assert uids(until_attempt(cluster, 1)) == uids(pods)
    assert cluster.status()["attempt"]["restarts"] == 1


def test_the_next_attempt_waits_for_the_processes_of_a_pod_that_was_deleted_by_force(cluster):
    _, pods = start(cluster)
    gone = cluster.supervisors.of(pods[1])
    gone.is_stubborn = True
    cluster.api.change(pods[1], {"metadata": {"finalizers": []}})
    cluster.api.delete(pods[1], gracePeriodSeconds=0)
    cluster.run(60)
    assert len(cluster.supervisors.starts) == 3
    gone.is_stubborn = False
    assert uids(until_attempt(cluster, 1))[::2] == uids(pods)[::2]


def test_a_pod_whose_processes_do_not_end_is_made_again(cluster):
    _, pods = start(cluster)
    cluster.supervisors.of(pods[2]).is_stubborn = True
    cluster.supervisors.end(pods[0], 1)
    cluster.run(140)
    assert uids(cluster.pods()) == uids(pods)
    assert uids(until_attempt(cluster, 1, seconds=30))[:2] == uids(pods)[:2]


def test_a_container_that_was_restarted_does_not_join_the_running_attempt(cluster):
    _, pods = start(cluster)
    del cluster.supervisors.by_uid[uids(pods)[1]]
    assert uids(until_attempt(cluster, 1)) == uids(pods)
    assert (len(cluster.supervisors.starts), causes(cluster)) == (6, ["Crash"])


def test_a_repair_without_a_spare_gives_up_its_pods_after_ten_minutes(cluster):
    _, old = start(cluster, nodes=3)
    cluster.set_fault(nodes_of(old)[1])
    cluster.run(590)
    assert uids(cluster.pods())[::2] == uids(old)[::2]
    cluster.submit("other", pods=1)
    cluster.until_running("other", 1, seconds=40)


def hang(cluster, pods, stuck):
    for rank, pod in enumerate(pods):
        own = cluster.supervisors.of(pod)
        own.extra = {"idle": True}
        own.stacks = [{"localRank": local, "digest": "waits", "own": "line 9"} for local in range(8)]
        if rank == stuck:
            own.stacks[5] |= {"digest": "loads", "own": "line 4"}


def test_a_hang_names_its_rank_and_a_node_that_hangs_twice_is_left(cluster):
    names, old = start(cluster, hang_timeout="10m")
    hang(cluster, old[:2], 1)
    cluster.run(30)
    assert cluster.status()["attempt"]["state"] == "Running", "one pod still makes progress"
    hang(cluster, old, 1)
    assert uids(until_attempt(cluster, 1)) == uids(old)
    (event,) = cluster.events(reason="Hung")
    assert (
        f"Rank 13 (pod {old[1]['metadata']['name']}, node {nodes_of(old)[1]}, npu-5) is at line 4" in event["message"]
    )
    heard = [cluster.supervisors.of(pod).heard for pod in old]
    assert all([action for attempt, action, _ in each if attempt == 0] == ["run", "freeze", "stop"] for each in heard)
    assert cluster.status()["summary"]["failure"] == "hang"
    labels = {"namespace": "team", "job_name": "train", "uid": cluster.get(kinds.RANK_TABLE)["metadata"]["uid"]}
    hung_at = metrics.REGISTRY.get_sample_value("a5_ranktable_last_hang_timestamp_seconds", labels)
    assert hung_at == cluster.status()["interruptions"][0]["at"]

    hang(cluster, old, 1)
    new = until_attempt(cluster, 2)
    assert (nodes_of(new)[1], uids(new)[::2]) == (names[3], uids(old)[::2])
    assert cluster.status()["attempt"]["restarts"] == 2


def test_new_addresses_give_a_new_table_in_the_same_pods(cluster):
    _, pods = start(cluster)
    before = cluster.status()["digest"]
    npus = cluster.api.get(kinds.NPU_NODE, nodes_of(pods)[0])["status"]["npus"]
    for level in npus[0]["levels"]:
        if level["network"] == "RoCE":
            level["addresses"][0]["address"] = "192.0.2.77"
    cluster.report(nodes_of(pods)[0], npus=npus, driver={"source": "dcmi"})
    assert uids(until_attempt(cluster, 1)) == uids(pods)
    assert (cluster.status()["digest"] != before, cluster.status()["attempt"]["restarts"]) == (True, 0)


def test_an_image_without_python_is_told_so(cluster):
    cluster.add_nodes(1)
    cluster.supervisors.silent_agents.add("node-0000")
    cluster.submit(pods=1, annotations=IN_PLACE, backoffLimit=0)
    (pod,) = cluster.until_running(count=1)
    cluster.crash(pod, 128, "StartError")
    (event,) = cluster.until(lambda: cluster.events(reason="NoSupervisor"))
    assert "exit code 128, StartError" in event["message"] and "needs python3" in event["message"]
