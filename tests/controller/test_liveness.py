"""The operator marks the node of an agent that is down within a minute, and no other. The periods are the defaults."""

import asyncio
from collections import Counter

import pytest

from a5_operator.api import keys
from a5_operator.kube import kinds
from tests.controller.harness.agents import Agent
from tests.controller.harness.cluster import nodes_of, uids

RELEASED = None


def with_agents(cluster, count, heartbeat_seconds=20):
    agents = [Agent(cluster, node, heartbeat_seconds) for node in cluster.add_nodes(count)]
    cluster.run(1)
    return agents


def reason(cluster, agent):
    return cluster.api.get(kinds.NPU_NODE, agent.node)["status"]["conditions"][0]["reason"]


def until_reason(cluster, agent, wanted, seconds):
    cluster.until(lambda: reason(cluster, agent) == wanted, seconds)


def marks(cluster):
    """The nodes whose NPUNode the operator has written, once for each write."""
    return [sent.name for sent in cluster.traffic.requests if sent.resource == "npunodes/status"]


def pause(cluster, agent, value="true"):
    cluster.api.patch(kinds.NODE, agent.node, None, {"metadata": {"labels": {keys.PAUSED: value}}})


@pytest.mark.parametrize("after", [20, 29, 39.5])
@pytest.mark.parametrize(
    ("heartbeat", "end", "wanted"),
    [(20, Agent.freeze, "AgentSilent"), (20, Agent.stop, "AgentGone"), (RELEASED, Agent.stop, "AgentGone")],
)
def test_an_agent_that_is_down_is_marked_once_and_its_return_clears_that(cluster, heartbeat, end, wanted, after):
    down, alive = with_agents(cluster, 2, heartbeat)
    cluster.run(after)
    end(down)
    until_reason(cluster, down, wanted, seconds=51)
    cluster.run(120)
    down.start()
    until_reason(cluster, down, "Serving", seconds=1)
    cluster.run(120)
    assert (marks(cluster), reason(cluster, alive)) == ([down.node], "Serving")


@pytest.mark.parametrize("heartbeat", [20, RELEASED])
def test_a_pause_shows_at_the_next_check_and_an_agent_that_does_not_return_is_gone(cluster, heartbeat):
    (agent,) = with_agents(cluster, 1, heartbeat)
    pause(cluster, agent)
    agent.stop()
    until_reason(cluster, agent, "AgentPaused", seconds=11)
    cluster.submit(pods=1)
    cluster.run(100)
    assert f"1 whose agent is paused ({agent.node}: The agent is paused. To start" in cluster.condition()["message"]
    pause(cluster, agent, None)
    cluster.run(25)
    assert reason(cluster, agent) == "AgentPaused"
    until_reason(cluster, agent, "AgentGone", seconds=30)
    agent.start()
    cluster.until_running(count=1)


@pytest.mark.parametrize(("heartbeat", "seconds"), [(20, 38), (RELEASED, 28)])
def test_restarts_mark_nothing(cluster, heartbeat, seconds):
    (agent,) = with_agents(cluster, 1, heartbeat)
    for running in range(11, 31):
        cluster.run(running)
        agent.stop()
        cluster.run(seconds)
        agent.start()
    assert marks(cluster) == []


@pytest.mark.parametrize("lives", [2, 600], ids=["crashes", "hangs"])
def test_an_agent_that_never_gets_as_far_as_serving_is_marked(cluster, lives):
    (agent,) = with_agents(cluster, 1)

    async def restart_as_kubelet_does():
        for backoff in (0, 10, 20, 40):
            agent.stop()
            await asyncio.sleep(backoff + 1)
            agent.start(gets_ready=False)
            await asyncio.sleep(lives)

    cluster.loop.create_task(restart_as_kubelet_does())
    until_reason(cluster, agent, "AgentGone", seconds=51)


def test_a_released_agent_is_not_judged_by_the_lease_of_the_agent_before_it(cluster):
    (newer,) = with_agents(cluster, 1)
    newer.stop()
    Agent(cluster, newer.node, RELEASED)
    cluster.run(300)
    assert marks(cluster) == []


def test_a_node_with_no_npus_and_one_with_no_heartbeat_are_left_alone(cluster):
    _simulated, plain = cluster.add_nodes(2)
    cluster.report(plain, npus=[], summary={"npus": 0}, heartbeatSeconds=20)
    cluster.api.patch(kinds.NODE, plain, None, {"metadata": {"labels": {keys.PRODUCT: None}}})
    cluster.run(300)
    assert marks(cluster) == []


def test_the_time_in_a_lease_is_not_believed(cluster):
    (node,) = cluster.add_nodes(1)
    cluster.report(node, heartbeatSeconds=20)
    lease = cluster.api.create(kinds.LEASE, {"metadata": {"namespace": keys.OPERATOR, "name": f"a5-agent-{node}"}})
    for year in (*range(1990, 1980, -1), 2999):
        cluster.api.change(lease, {"spec": {"renewTime": f"{year}-01-01T00:00:00.000000Z"}})
        cluster.run(20)
    assert marks(cluster) == []
    cluster.until(lambda: marks(cluster), seconds=31)


@pytest.mark.parametrize("seconds", [15, 31, 38, 45, 300])
@pytest.mark.parametrize("refused", [lambda sent: True, lambda sent: sent.is_write], ids=["all", "writes"])
def test_an_outage_of_the_api_server_marks_only_the_agent_that_did_not_survive_it(cluster, refused, seconds):
    agents = with_agents(cluster, 4)
    cluster.run(38)
    traffic = [cluster.traffic, *(agent.traffic for agent in agents)]
    for each in traffic:
        each.refuse(503, refused)
    agents[0].freeze()
    cluster.run(seconds)
    for each in traffic:
        each.refusals.clear()
    cluster.traffic.requests.clear()
    cluster.run(60)
    assert marks(cluster) == [agents[0].node]


def test_a_new_leader_keeps_the_marks_and_adds_only_what_is_new(cluster):
    before, during, _alive = with_agents(cluster, 3)
    before.freeze()
    until_reason(cluster, before, "AgentSilent", seconds=51)
    cluster.operator.kill()
    during.freeze()
    cluster.run(600)
    cluster.start_operator("operator-b")
    cluster.run(60)
    assert (marks(cluster), reason(cluster, before)) == ([before.node, during.node], "AgentSilent")


def test_an_agent_that_was_cut_off_clears_its_mark_before_its_watch_is_back(cluster):
    (agent,) = with_agents(cluster, 1)
    agent.traffic.refuse(503, lambda sent: True)
    cluster.api.cut_watches()
    until_reason(cluster, agent, "AgentSilent", seconds=51)
    agent.traffic.refusals[:] = [(429, lambda sent: sent.verb == "watch")]
    until_reason(cluster, agent, "Serving", seconds=6)


def test_the_standing_load_is_half_of_kubelets_and_one_list_in_ten_seconds(cluster):
    agents = with_agents(cluster, 3)
    for each in (cluster, *agents):
        each.traffic.requests.clear()
    cluster.run(600)
    for agent in agents:
        assert Counter(sent[:2] for sent in agent.traffic.requests if sent.verb != "watch") == {("patch", "leases"): 30}
    assert Counter(sent.resource for sent in cluster.traffic.requests if sent.verb == "list") == {"leases": 60}


@pytest.mark.parametrize("end", [Agent.freeze, Agent.stop])
@pytest.mark.parametrize("annotations", [{keys.REPAIR: "true"}, {keys.RESTART: "in-place"}])
def test_a_running_job_is_not_touched(cluster, end, annotations):
    agents = with_agents(cluster, 3)
    cluster.submit(annotations=annotations)
    pods = cluster.until_running()
    cluster.run(10)
    status = cluster.status()
    end(agents[0])
    cluster.run(130)
    assert marks(cluster) == nodes_of(pods)[:1]
    assert (uids(cluster.pods()), cluster.status()) == (uids(pods), status)


@pytest.mark.parametrize("npus", [8, 5])
@pytest.mark.parametrize("annotations", [{}, {keys.RESTART: "in-place"}])
def test_a_job_that_cannot_start_beside_a_frozen_agent_goes_elsewhere_at_no_retry(cluster, annotations, npus):
    frozen, *others = with_agents(cluster, 3)
    frozen.freeze()
    cluster.submit(npus=npus, annotations=annotations, backoffLimit=0)
    cluster.run(10)
    assert frozen.node in nodes_of(cluster.pods())
    assert sorted(nodes_of(cluster.until_running(seconds=60))) == [agent.node for agent in others]
    assert cluster.failures() == 0
    assert any(f"{frozen.node}, whose NPUNode says AgentSilent" in event["message"] for event in cluster.events())
