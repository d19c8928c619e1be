"""Claims, volumes and storage classes, from the files that `a5ctl plan` reads to the nodes of a plan."""

import dataclasses

import pytest

from a5_operator.api.settings import Settings
from a5_operator.placement import planner, request, sources
from a5_operator.placement.request import PodSetRequest, Refusal
from a5_operator.workloads import pods, volumes
from tests.support import manifests
from tests.support.situations import objects
from tests.support.storage import claim, mounting, storage_class, volume

ZONE = "topology.kubernetes.io/zone"


def answer(items, *claims_of_pods, zones="aab"):
    """Returns each pod's node by its number, or why the pods have none."""
    nodes = [objects(index) for index in range(3)]
    for (node, _), zone in zip(nodes, zones, strict=False):
        node["metadata"]["labels"][ZONE] = zone
    cluster = sources.cluster([*(item for pair in nodes for item in pair), *items])
    jobs = [manifests.job(containers=[manifests.container(1)], pod_spec=mounting(*names)) for names in claims_of_pods]
    members = [dataclasses.replace(pods.parse(manifests.pod_of(job)), namespace="default") for job in jobs]
    resolved = volumes.resolve(members, cluster.storage)
    if problem := volumes.problem(members, resolved):
        return problem
    parts = [PodSetRequest(1, volumes.needs_of(pod, resolved), name="main") for pod in members]
    found = planner.plan(cluster.snapshot, request.of(parts, "default", Settings()))
    return str(found) if isinstance(found, Refusal) else [int(each.node[-1]) for each in found.assignments]


def test_each_pod_goes_to_its_own_volume():
    items = [volume("x", "node-0002"), volume("y", "node-0000"), claim("x", "x"), claim("y", "y")]
    assert answer(items, ["x"], ["y"], ["x"]) == [2, 0, 2]
    assert "3 that cannot reach a volume (such as node-0000: claim x)" in answer(items, ["x", "y"])


@pytest.mark.parametrize("label", [ZONE, "failure-domain.beta.kubernetes.io/zone"])
def test_a_volumes_zone_label_binds_only_nodes_that_have_a_zone(label):
    items = [volume("x", labels={label: "b__c"}), claim("x", "x")]
    assert answer(items, ["x"]) == [2]
    assert answer(items, ["x"], zones="a") == [1]


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([], "Pod train-0 needs the PersistentVolumeClaim 'x', which does not exist"),
        ([claim("x")], "is not bound yet"),
        ([claim("x", "x") | {"status": {"phase": "Pending"}}, volume("x")], "is not bound yet"),
        ([claim("x", "gone")], "has lost its PersistentVolume 'gone'"),
        ([claim("x"), storage_class(), volume("small", "node-0000", size="1Mi")], "no free PersistentVolume"),
    ],
)
def test_a_claim_that_no_pod_can_use_is_named(items, words):
    assert words in answer(items, ["x"])


def test_claims_that_wait_for_their_pods_take_one_free_volume_each():
    items = [storage_class(), *map(claim, "xyz"), volume("a", "node-0001"), volume("b", "node-0002")]
    assert answer(items, ["x"], ["y"]) == [1, 2]
    assert answer(items, ["x"], ["x"]) == [1, 1]
    assert "the best fit is" in answer(items, *[["x"]] * 9)
    assert "the best fit is 2 pods" in answer(items, ["x"], ["y"], ["z"])
    assert answer([*items, volume("c", "node-0002")], ["x", "y"]) == [2]


def test_a_class_provisions_only_in_its_topologies():
    allowed = [{"matchLabelExpressions": [{"key": ZONE, "values": ["b"]}]}]
    assert answer([claim("x"), storage_class(provisioner="example.com/disk", allowedTopologies=allowed)], ["x"]) == [2]


def test_claims_of_different_sizes_compete_for_the_same_volumes():
    items = [storage_class(), claim("small", size="1Gi"), claim("large", size="9Gi"), volume("a", "node-0000", "9Gi")]
    assert "1 with too few free local volumes" in answer(items, ["small", "large"])
    assert "the best fit is 1 pod" in answer(items, ["small"], ["large"])
    items.append(volume("b", "node-0000", "1Gi"))
    assert answer(items, ["small", "large"]) == answer(items, ["large", "small"]) == [0]
    assert answer(items, ["small"], ["large"], ["small"]) == [0, 0, 0]
