"""Which gangs are servers, and by when the others will have left their nodes."""

import pytest

from a5_operator.api import keys, meta
from a5_operator.api.ranktable import StoredPlan
from a5_operator.placement import occupancy
from a5_operator.placement.nodeinfo import Node
from a5_operator.placement.occupancy import Reservation, UnlabelledPod
from a5_operator.workloads import adapters, lifetime, pods
from tests.support import examples, manifests

STARTED, CREATED = "2027-03-01T08:00:00Z", "2027-03-01T09:00:00Z"
FROM_START, FROM_PODS = meta.unix_time(STARTED) + 130, meta.unix_time(CREATED) + 130
IGNORES_ALL = {"rules": [{"action": "Ignore", "onExitCodes": {"operator": "NotIn", "values": [0]}}]}


def pod(owned=True, **spec):
    body = manifests.pod_of(manifests.job(pod_spec=spec))
    body["metadata"] |= {"creationTimestamp": CREATED, "namespace": "team", "uid": "pod-uid"}
    if not owned:
        del body["metadata"]["ownerReferences"]
    return body


def lifetime_of(workload, status=None, **pod_spec):
    info = adapters.of_manifest(workload).info(workload | {"status": status or {"startTime": STARTED}}, None)
    return tuple(lifetime.of(info, [pods.parse(pod(workload["kind"] != "Pod", **pod_spec))]))


def job_set(deadlines, **spec):
    templates = [{"spec": manifests.job(activeDeadlineSeconds=seconds)["spec"]} for seconds in deadlines]
    jobs = [{"name": f"role-{index}", "template": template} for index, template in enumerate(templates)]
    return examples.load("jobset", replicatedJobs=jobs, **spec)


def mpi(policy, **spec):
    return examples.load("mpijob", runPolicy={"activeDeadlineSeconds": 100, "cleanPodPolicy": policy}, **spec)


@pytest.mark.parametrize(
    ("workload", "ends_at"),
    [
        (manifests.job(), None),
        (manifests.job(activeDeadlineSeconds=100), FROM_START),
        (manifests.job(activeDeadlineSeconds=2**63 - 1), None),
        (examples.load("pytorchjob", runPolicy={"activeDeadlineSeconds": 100}), FROM_START),
        (examples.load("pytorchjob", runPolicy={"activeDeadlineSeconds": -5}), None),
        (mpi("Running"), FROM_PODS),
        (mpi("None"), None),
        (mpi("All", launcherCreationPolicy="WaitForWorkersReady"), None),
        (job_set([40, 100]), FROM_PODS),
        (job_set([100, None]), None),
        (job_set([100], failurePolicy={"maxRestarts": 1}), None),
    ],
)
def test_a_workloads_deadline_counts_if_it_ends_the_pods_for_good(workload, ends_at):
    assert lifetime_of(workload) == (False, ends_at, None)


@pytest.mark.parametrize(
    "status", [{"active": 0}, {"startTime": STARTED, "conditions": [{"type": "Suspended", "status": "True"}]}]
)
def test_until_a_job_has_its_start_time_the_deadline_counts_from_its_pods(status):
    job = manifests.job(activeDeadlineSeconds=100)
    assert lifetime_of(job, status, terminationGracePeriodSeconds=90) == (False, FROM_PODS + 60, None)


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (pod(owned=False) | {"kind": "Pod"}, 130),
        (manifests.job(backoffLimit=0), 130),
        (manifests.job(backoffLimit=1), None),
        (manifests.job(backoffLimit=0, podFailurePolicy=IGNORES_ALL), None),
        (examples.load("pytorchjob"), None),
    ],
)
def test_a_pods_own_deadline_counts_if_it_is_not_made_again(workload, expected):
    assert lifetime_of(workload, activeDeadlineSeconds=100) == (False, None, expected)


@pytest.mark.parametrize(
    ("workload", "endless"),
    [
        (examples.load("deployment"), True),
        (pod(owned=False), True),
        (examples.load("pytorchjob", runPolicy={"activeDeadlineSeconds": 100}), False),
        (examples.load("mpijob"), False),
    ],
)
def test_pods_that_always_restart_are_servers_unless_their_workload_ends_them(workload, endless):
    assert lifetime_of(workload, restartPolicy="Always")[0] is endless


def test_an_unlabelled_pod_is_a_server_until_it_is_deleted():
    server = pod(restartPolicy="Always")
    assert UnlabelledPod.parse(server).usage.endless and not UnlabelledPod.parse(pod()).usage.endless
    server["metadata"]["deletionTimestamp"] = STARTED
    usage = UnlabelledPod.parse(server).usage
    assert (usage.endless, usage.ends_at) == (False, meta.unix_time(STARTED))


def test_a_server_that_an_earlier_release_has_planned_is_known_by_its_pods():
    plan = StoredPlan(nodes=("a",), summary="", priority=0, submitted="", npus_per_pod=8)
    reservation, body = Reservation.of(plan, "team", "train", "table-uid"), pod(restartPolicy="Always")
    body["metadata"]["annotations"] |= {keys.TABLE_UID: "table-uid", keys.PINNED_TO: "a"}
    body["spec"]["nodeName"] = "a"
    info = occupancy.node_info(Node("a"), None, [pods.parse(body)], [reservation], {"table-uid": reservation.queue_key})
    assert [(usage.job, usage.endless) for usage in info.pods] == [(reservation.queue_key, True)]
