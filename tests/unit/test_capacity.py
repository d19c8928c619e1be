"""Jobs that the cluster is too small for say so, and no others do."""

import pytest

from a5_operator.api import keys, snapshot
from a5_operator.placement import planner, sources
from a5_operator.placement.capacity import IdleCluster
from tests.support import manifests
from tests.support.manifests import container
from tests.support.situations import objects

NEVER = "would not fit even on the idle cluster"


def message(change=lambda *_: None, nodes=4, **options):
    pairs = [objects(index, rack_nodes=2) for index in range(nodes)]
    if pairs:
        change(pairs[0][0], pairs[0][1]["status"])
    items = [snapshot.bare_node("control"), *(item for pair in pairs for item in pair)]
    found = sources.cluster(items).snapshot
    asked = manifests.to_plan([manifests.job(**options)]).request
    return str(IdleCluster(found, 0).explained(planner.plan(found, asked)))


def test_the_message_has_the_size_that_exists_and_no_node_without_npus():
    assert message(pods=5) == (
        "Needs 5 pods of 8 NPUs; the best fit is 4 pods. It would not fit even on the idle cluster, which has room for "
        "4 of its pods. It has 32 NPUs on 4 nodes: up to 8 in a node, 16 in a rack, 32 in a super pod. Change the job, "
        "or it waits until the cluster grows."
    )
    assert "16 in a rack" in message(pods=4, annotations={keys.RACK_BLOCK: "32"})
    privileged = message(pods=1, containers=[container(2, securityContext={"privileged": True})])
    assert NEVER in privileged and "4 larger than the privileged pod" in privileged


@pytest.mark.parametrize(
    "change",
    [
        lambda node, _: node["spec"].update(unschedulable=True),
        lambda node, _: node["spec"].update(taints=[{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]),
        lambda node, _: node["status"]["allocatable"].update({keys.RESOURCE: "0"}),
        lambda _, status: status["npus"][3].update(health="Unhealthy"),
        lambda _, status: status["conditions"][0].update(status="False"),
        lambda _, status: status.update(npus=[{}]),
        lambda _, status: status.update(allocations=[{"podUid": "a", "namespace": "n", "pod": "a", "npus": [0]}]),
    ],
)
def test_a_node_that_is_busy_or_out_of_service_still_exists(change):
    assert "the best fit is 3 pods. Excluded nodes: 1 " in message(change, pods=4)


def test_a_node_whose_agent_has_not_reported_counts_as_the_largest_product():
    def unreadable(_, status):
        status.update(npus=[{}])

    assert NEVER not in message(unreadable, pods=5)
    assert NEVER in message(unreadable, pods=6)


def test_a_pod_that_the_job_must_be_near_may_yet_come():
    terms = [{"topologyKey": keys.RACK_LABEL, "labelSelector": {"matchLabels": {"app": "cache"}}}]
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    assert NEVER not in message(pod_spec={"affinity": affinity})
