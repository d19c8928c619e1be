"""Templates come and go in any order with the jobs that name them."""

import base64

import orjson
import pytest

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError
from a5_operator.workloads import quota
from tests.controller.harness.cluster import NAMESPACE, are_gated, uids
from tests.controller.test_claims import start
from tests.support import examples, manifests, trainjobs
from tests.support.claim_templates import job, on_claims, request, template


@pytest.fixture
def dra(loop):
    return start(loop, 6)[0]


def pod_sets(cluster, table="train"):
    found = cluster.until(lambda: cluster.get(kinds.RANK_TABLE, table))["spec"]["podSets"]
    return [(each["count"], each["needs"]["npus"], each["needs"].get("claim")) for each in found]


def test_a_job_that_comes_before_its_template_gets_its_pods_without_its_controllers_backoff(dra):
    dra.controllers.backoff_seconds = 1000
    dra.apply(job())
    dra.run(30)
    [event] = dra.events(reason="MissingClaimTemplate")
    assert "ResourceClaimTemplate 'npu-8' does not exist" in event["message"]
    assert not dra.pods()
    dra.apply(template())
    dra.until_running()
    assert pod_sets(dra) == [(2, 8, [{"count": 8}])]


def test_a_template_that_is_deleted_or_made_again_leaves_the_pods_that_exist_alone(dra):
    made = dra.apply(template())
    dra.apply(job(annotations={keys.RACK_BLOCK: "16"}))
    pods = dra.until_running()
    dra.run(5)
    before = dra.get(kinds.RANK_TABLE)["spec"], dra.condition()
    for change in (lambda: dra.api.delete(made), dra.restart_operator, lambda: dra.apply(template(request(4)))):
        change()
        dra.run(5)
        assert (dra.get(kinds.RANK_TABLE)["spec"], dra.condition()) == before
    assert uids(dra.pods()) == uids(pods)
    dra.apply(job("next"))
    dra.until_running("next")
    assert pod_sets(dra, "next") == [(2, 4, [{"count": 4}])]


def test_no_role_gets_pods_while_another_roles_template_is_missing(dra):
    body = on_claims(examples.load("pytorchjob"))
    master = body["spec"]["pytorchReplicaSpecs"]["Master"]["template"]
    master["spec"]["resourceClaims"] = [{"name": "npus", "resourceClaimTemplateName": "late"}]
    dra.apply(template())
    worker = list(examples.pytorch_pods(dra.apply(body)))[-1]
    with pytest.raises(ApiError, match="'late' does not exist"):
        dra.apply(worker)
    late = dra.apply(template(name="late"))
    dra.run(0.1)
    dra.apply(worker)
    table = f"{body['metadata']['name']}.pytorchjob"
    dra.until_reason("WaitingForPods", table)

    # A new leader cannot know the master's size, and must not take the workers for the whole gang.
    dra.api.delete(late)
    dra.restart_operator()
    dra.until_reason("InvalidWorkload", table)
    assert "'late' does not exist" in dra.condition(table)["message"]
    dra.apply(template(name="late"))
    dra.until_reason("WaitingForPods", table)


def test_a_quota_on_the_device_class_counts_the_whole_gang(dra):
    dra.apply(template())
    dra.set_quota({quota.CLAIMED_NPUS: "12"})
    dra.apply(job())
    dra.until_reason("ExceedsQuota")
    assert f"needs 16 of {quota.CLAIMED_NPUS}" in dra.condition()["message"]
    dra.until(lambda: not dra.pods())
    dra.set_quota({quota.CLAIMED_NPUS: "16"})
    pods = dra.until_running()
    dra.apply(job("second"))
    dra.until_reason("WaitingForQuota", "second")
    dra.until(lambda: not dra.pods("second"))
    assert uids(dra.pods("train")) == uids(pods)
    dra.finish()
    dra.until_running("second")


def test_a_train_job_on_claims_gets_a_process_for_each_npu(dra):
    dra.apply(template())
    job_set = dra.apply(on_claims(trainjobs.job_set(dra.apply(trainjobs.train_job()), "1")))
    for each in examples.job_set_jobs(job_set):
        dra.apply(each)
    assert list(map(trainjobs.count_of, dra.until_running("train-node-0"))) == ["8", "8"]


def test_the_launcher_of_an_mpi_job_on_claims_is_held(dra):
    dra.apply(template())
    launcher, *_ = examples.mpi_children(dra.apply(on_claims(examples.load("mpijob"))))
    launcher["metadata"]["namespace"] = NAMESPACE
    review = {"apiVersion": "v1", "kind": "AdmissionReview", "request": {"uid": "a", "object": launcher}}
    patch = dra.loop.run_until_complete(dra.operator.hooks.answer("hold", review))["response"]["patch"]
    assert {"op": "add", "path": "/spec/parallelism", "value": 0} in orjson.loads(base64.b64decode(patch))


def test_the_pods_of_a_job_share_one_read_of_their_template(dra):
    dra.apply(template())
    with dra.requests() as made:
        dra.apply(job(pods=32))
        dra.until_created(count=32)
    assert sum(each.resource == "resourceclaimtemplates" for each in made) <= 2


def test_with_dra_off_a_claim_is_reported_and_no_template_is_read(cluster):
    cluster.apply(job())
    cluster.apply(manifests.job("nic", pod_spec={"resourceClaims": [{"name": "a", "resourceClaimTemplateName": "b"}]}))
    cluster.run(5)
    [event] = cluster.events(reason="SettingsIgnored")
    assert "Set the chart value dra.enabled" in event["message"]
    assert are_gated(cluster.pods("nic")) and not cluster.events("nic", "SettingsIgnored")
    assert not [each for each in cluster.traffic.requests if each.resource.startswith("resourceclaim")]
