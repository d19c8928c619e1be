"""What is read from Kueue's marks, what is refused, and the advice on blocks."""

import dataclasses

import pytest

from a5_operator.api import keys, meta
from a5_operator.errors import UserError
from a5_operator.fabric.products import Product
from a5_operator.workloads import adapters, admission, gang, kueue, pods
from tests.support import examples, manifests, situations

BOTH = [kueue.ADMISSION_GATE, kueue.TOPOLOGY_GATE]
HELD = {kueue.ROLE_HASH: "3f9c"}
ADMITTED = {kueue.WORKLOAD: "w"}
MARKED = {keys.PLACED_BY: "kueue"}
PLACED = kueue.PodInfo("w", places=True)


def pod_with(gates, annotations):
    spec = {"schedulingGates": [{"name": name} for name in gates]}
    return manifests.pod_of(manifests.job(annotations=annotations, pod_spec=spec))


@pytest.mark.parametrize(
    ("gates", "annotations", "is_anothers"),
    [
        (BOTH, HELD, False),
        ([], HELD | ADMITTED, False),
        ([], HELD | ADMITTED | MARKED, False),
        ([kueue.TOPOLOGY_GATE], HELD | ADMITTED, True),
        ([], HELD | ADMITTED | {kueue.UNCONSTRAINED_TOPOLOGY: "true"}, True),
        ([], HELD | ADMITTED | MARKED | {kueue.REQUIRED_TOPOLOGY: "rack"}, True),
        ([], ADMITTED, False),
        ([], ADMITTED | MARKED, True),
        ([], {kueue.REQUIRED_TOPOLOGY: "rack"}, False),
        ([], HELD | {keys.PLACED_BY: "someone"}, True),
    ],
)
def test_who_places_a_pod(gates, annotations, is_anothers):
    assert pods.parse(pod_with(gates, annotations)).placed_by_another == is_anothers


@pytest.mark.parametrize(("gates", "mark"), [(BOTH, None), ([kueue.TOPOLOGY_GATE], "kueue")])
def test_the_webhook_marks_only_a_pod_whose_topology_gate_means_it(gates, mark):
    assert admission.admit(pod_with(gates, {})).pod["metadata"]["annotations"].get(keys.PLACED_BY) == mark


def queued(workload, **annotations):
    workload["metadata"] |= {"labels": {kueue.QUEUE: "npus"}}
    workload["metadata"].setdefault("annotations", {}).update(annotations)
    return workload


def test_a_deployment_is_refused_only_as_a_gang_in_a_queue():
    admission.check_workload(queued(examples.load("deployment", replicas=3)))
    workload = queued(examples.load("deployment", replicas=3), **{keys.PODS: "3"})
    with pytest.raises(UserError, match="Use a LeaderWorkerSet"):
        admission.check_workload(workload)
    admission.check_workload(workload | {"metadata": workload["metadata"] | {"labels": {}}})
    workload["spec"]["template"]["metadata"]["labels"][kueue.GROUP] = "all"
    admission.check_workload(workload)


@pytest.mark.parametrize(
    ("fields", "equal", "words"),
    [
        ({}, "true", None),
        ({}, "false", f'{kueue.EQUAL_COMPLETIONS}: "true"'),
        ({"completionMode": "NonIndexed"}, "", "without spec.completions"),
        ({"completionMode": "NonIndexed", "completions": None}, "", None),
        ({"annotations": {keys.RACK_BLOCK: "8"}}, "true", None),
        ({"annotations": {keys.RACK_BLOCK: "16"}}, "true", "may admit 5 pods"),
    ],
)
def test_partial_admission_is_refused_where_a_part_could_not_run(fields, equal, words):
    job = queued(manifests.job(pods=6, **fields), **{kueue.MIN_PARALLELISM: "4", kueue.EQUAL_COMPLETIONS: equal})
    if words is None:
        return admission.check_workload(job)
    with pytest.raises(UserError, match=words):
        admission.check_workload(job)


def test_a_job_that_kueue_has_cut_is_not_told_to_raise_its_parallelism():
    job = queued(manifests.job(pods=6, parallelism=4), **{kueue.MIN_PARALLELISM: "4"})
    problem = gang.of(adapters.of_manifest(job), job).problem
    assert problem.startswith("Kueue has admitted 4 of 6 pods")
    assert kueue.EQUAL_COMPLETIONS in problem


def test_a_group_whose_blocks_do_not_divide_kueues_count_is_told_of_ours():
    labels, notes = {keys.MANAGED: "true", kueue.GROUP: "g"}, {kueue.GROUP_COUNT: "5", keys.RACK_BLOCK: "16"}
    pod = {"metadata": {"name": "p", "labels": labels, "annotations": notes}}
    pod["spec"] = {"containers": [manifests.container()]}
    with pytest.raises(UserError, match=f"set {keys.PODS} to the number"):
        admission.admit(pod)
    notes[keys.PODS] = "4"
    admission.admit(pod)


def decide(indexes, annotations, **fields):
    """Pods on these nodes, of racks of one node and super pods of 32."""
    cluster = {
        f"node-{i:04}": situations.view(i, product=Product.POD_950, rack_nodes=1, super_pod_nodes=32) for i in indexes
    }
    members = [dataclasses.replace(situations.pod(rank, **fields), node=node) for rank, node in enumerate(cluster)]
    return situations.decide(members, cluster=cluster, annotations=annotations).status


@pytest.mark.parametrize(
    ("indexes", "annotations", "words"),
    [
        ((0, 31), {keys.SUPER_POD_BLOCK: "16"}, None),
        ((0, 32), {keys.SUPER_POD_BLOCK: "16"}, f"{kueue.SLICE_TOPOLOGY}: {keys.SUPER_POD_LABEL}"),
        ((0, 32), {keys.RACK_BLOCK: "16"}, "must share a rack"),
        ((0, 1), {keys.RACK_BLOCK: "8"}, None),
        ((0, 1), {keys.SUPER_POD_BLOCK: "16", keys.RACK_BLOCK: "16"}, f'{{"topology":"{keys.RACK_LABEL}","size":2}}]'),
        ((0, 15), {keys.MINDCLUSTER_MEMORY_DOMAIN: "true"}, None),
        ((0, 16), {keys.MINDCLUSTER_MEMORY_DOMAIN: "true"}, "No node label names a UB memory domain"),
    ],
)
def test_kueues_nodes_are_checked_against_each_setting(indexes, annotations, words):
    status = decide(indexes, annotations, kueue=PLACED, placed_by_another=True)
    assert status.ready.reason == ("BlocksBroken" if words else "Published")
    assert (words or "") in status.ready.message


@pytest.mark.parametrize(
    ("fields", "words"), [({}, "Another scheduler"), ({"kueue": PLACED, "phase": "Running"}, "Kueue places")]
)
def test_a_job_that_runs_or_has_another_scheduler_is_only_warned(fields, words):
    status = decide((0, 1), {keys.RACK_BLOCK: "16"}, placed_by_another=True, **fields)
    assert status.ready.holds
    assert words in meta.find(status.conditions, "Degraded").message
