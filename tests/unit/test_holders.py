"""Which pods may still have an NPU."""

import os
from types import SimpleNamespace

import pytest

from a5_operator.agent import holders
from a5_operator.agent.holders import Holder, Holders, Use
from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from a5_operator.kube.informer import Informer
from a5_operator.kube.notifier import Notifier
from a5_operator.workloads import pods

LISTED = [Holder("n/p", Use.WHOLE, (npu,)) for npu in (3, 2)]


def pod(uid="first", status=None, metadata=(), **spec):
    spec = {"containers": [{"name": "main", "resources": {"limits": {keys.RESOURCE: "2"}}}]} | spec
    metadata = {"namespace": "n", "name": "p", "uid": uid, **dict(metadata)}
    return pods.parse({"metadata": metadata, "spec": spec, "status": status})


def after(*steps):
    """Each step has the node's pods, kubelet's list and the time."""
    found = []
    for step in steps:
        found = holders.of_device_plugins(found, *step)
    return found


def npus(found):
    return [npu for npu in range(4) if holders.names(found, Use.WHOLE, npu)]


def test_a_pod_may_have_any_npu_until_kubelet_has_listed_all_that_it_asks_for():
    assert npus(after(([pod()], LISTED[:1], 0))) == [0, 1, 2, 3]
    assert npus(after(([pod()], LISTED, 0), ([pod()], [], 1))) == [2, 3]


def test_a_pod_that_finished_before_it_was_deleted_is_not_waited_for():
    assert after(([pod()], LISTED, 0), ([pod(status={"phase": "Failed"})], [], 1), ([], [], 2)) == []


@pytest.mark.parametrize(("now", "held"), [(131, [2, 3]), (132, [])])
def test_a_force_deleted_pod_is_waited_for_even_if_another_has_taken_its_name(now, held):
    successor = pod("second", containers=[])
    assert npus(after(([pod()], LISTED, 0), ([successor], [], 100), ([successor], [], now))) == held


def test_a_longer_grace_period_of_an_earlier_deletion_counts():
    slow, forced = (pod(metadata={"deletionTimestamp": f"1970-01-01T00:{minute}:00Z"}) for minute in ("10", "01"))
    (holder,) = after(([slow], LISTED, 0), ([forced], [], 60), ([], [], 60))
    assert str(holder) == "n/p (deleted, but may run until 1970-01-01T00:10:02Z)"


def test_the_longest_grace_period_can_be_shown():
    (holder,) = after(([pod(terminationGracePeriodSeconds=2**63 - 1)], [], 0), ([], [], 1))
    assert "until 9999-12-31" in str(holder)


def test_a_request_that_the_scheduler_has_mapped_to_a_claim_is_not_the_device_plugins():
    claim = {"resourceClaimName": "mapped", "requestMappings": [{"resourceName": keys.RESOURCE}]}
    assert after(([pod(status={"extendedResourceClaimStatus": claim})], [], 0)) == []


def test_the_record_outlives_the_agent_but_neither_a_reboot_nor_damage(tmp_path):
    def restart(*node_pods):
        informer = Informer(Query(kinds.POD), lambda body: node_pods[0])
        for _ in node_pods:
            informer.put({"metadata": {"namespace": "n", "name": "p", "resourceVersion": "1"}})
        informer.has_synced.set()
        tracker, store = SimpleNamespace(through_plugin={}, shares={}), SimpleNamespace(claims={})
        return Holders("node", tmp_path, None, informer, tracker, store, Notifier(), None, None).possible()

    restart(pod())
    assert [holder.is_gone for holder in restart()] == [True]
    os.utime(tmp_path / holders.STATE_FILE, (0, 0))
    assert restart() == []
    (tmp_path / holders.STATE_FILE).write_text("[{")
    assert restart() == []
