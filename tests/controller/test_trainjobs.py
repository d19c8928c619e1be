"""A TrainJob's JobSet gets the TrainJob's settings, and the TrainJob gets the Events."""

import pytest

from a5_operator.api import keys
from a5_operator.kube import kinds
from tests.controller.harness.cluster import nodes_of, uids
from tests.support import examples, manifests, trainjobs
from tests.support.trainjobs import TRAIN_JOB, count_of, train_job

TABLE, JOB = "train.jobset", "train-node-0"


def start(cluster, job_set):
    for job in examples.job_set_jobs(cluster.apply(job_set)):
        cluster.apply(job)


def submit(cluster, job, count="1"):
    start(cluster, trainjobs.job_set(cluster.apply(job), count))


def annotate(cluster, key, value):
    cluster.api.change(cluster.get(TRAIN_JOB), {"metadata": {"annotations": {key: value}}})


def messages(cluster, reason, kind="TrainJob"):
    cluster.run(1)
    return [each["message"] for each in cluster.events(reason=reason) if each["involvedObject"]["kind"] == kind]


def test_settings_count_below_the_job_sets_and_the_templates(cluster):
    cluster.cordon(cluster.add_nodes(4, rack_nodes=2)[0])
    settings = {keys.RACK_BLOCK: " 16", keys.SCALE_OUT: "ubg", keys.HCCL_LOGS: "true", keys.PLACEMENT: "off"}
    job_set = trainjobs.job_set(cluster.apply(train_job(settings, {keys.MINDCLUSTER_REPAIR: "grace"})))
    job_set["metadata"]["annotations"] = {keys.SCALE_OUT: "roce", keys.RACK_BLOCK: ""}
    next(examples.templates(job_set))["metadata"]["annotations"] = {keys.PLACEMENT: "required"}
    start(cluster, job_set)
    pods = cluster.until_running(JOB)
    spec = cluster.get(kinds.RANK_TABLE, TABLE)["spec"]
    assert (spec["rackBlock"], spec["scaleOut"], spec["repair"], spec["placement"]) == (16, "roce", True, "required")
    assert nodes_of(pods) == ["node-0002", "node-0003"]
    assert {"name": "ASCEND_LOG_PRINT_TO_STDOUT", "value": "1"} in pods[0]["spec"]["containers"][0]["env"]
    assert list(map(count_of, pods)) == ["8", "8"]
    assert messages(cluster, "Published") and not messages(cluster, "ProcessCountMismatch")


def test_no_plan_is_made_without_the_settings_while_the_watch_of_train_jobs_is_behind(cluster):
    cluster.add_nodes(4)
    other = train_job(numNodes=1)
    other["metadata"]["name"] = "other"
    submit(cluster, other)
    cluster.until_running("other-node-0", 1)
    cluster.api.watch_delays[TRAIN_JOB] = 60
    submit(cluster, train_job({keys.RACK_BLOCK: "16"}))
    cluster.until_running(JOB)
    tables = [change.new for change in cluster.api.history if change.kind == kinds.RANK_TABLE]
    assert {table["spec"].get("rackBlock") for table in tables if table["metadata"]["name"] == TABLE} == {16}


def test_consent_to_repair_can_be_given_while_it_runs(cluster):
    cluster.add_nodes(3)
    submit(cluster, train_job())
    old = cluster.until_running(JOB)
    cluster.set_fault(nodes_of(old)[0])
    cluster.run(60)
    assert uids(cluster.pods(JOB)) == uids(old) and messages(cluster, "HardwareFault")
    annotate(cluster, keys.REPAIR, "True")
    new = cluster.until_running(JOB, besides=old, seconds=60)
    assert nodes_of(old)[0] not in nodes_of(new)
    assert (cluster.failures(JOB), list(map(count_of, new))) == (0, ["8", "8"])


def test_a_wrong_setting_is_reported_once_and_can_be_corrected(cluster):
    cluster.add_nodes(2)
    submit(cluster, train_job({keys.REPAIR: "maybe"}))
    cluster.run(5)
    (message,) = messages(cluster, "InvalidWorkload")
    assert f"Annotation {keys.REPAIR} must be" in message and not cluster.pods()
    annotate(cluster, keys.REPAIR, "true")
    cluster.until_running(JOB)


def test_the_users_count_is_kept_and_reported_once(cluster):
    cluster.add_nodes(2)
    submit(cluster, train_job(numProcPerNode=1))
    assert list(map(count_of, cluster.until_running(JOB))) == ["1", "1"]
    cluster.restart_operator()
    (message,) = messages(cluster, "ProcessCountMismatch")
    assert "set spec.trainer.numProcPerNode of the TrainJob to 8" in message
    assert [each["count"] for each in cluster.events(reason="ProcessCountMismatch")] == [1]


def test_any_other_kind_is_told_of_a_wrong_count_too(cluster):
    cluster.add_nodes(2)
    cluster.apply(manifests.job(containers=[manifests.container(command=["torchrun", "--nproc-per-node=4", "a.py"])]))
    cluster.until_running()
    (message,) = messages(cluster, "ProcessCountMismatch", "Job")
    assert "has 8 NPUs, but --nproc-per-node is 4" in message


def test_without_the_right_to_read_train_jobs_it_runs_as_a_job_set_and_says_so(cluster):
    cluster.add_nodes(2)
    cluster.traffic.refuse(403, lambda request: request.resource == "trainjobs")
    submit(cluster, train_job({keys.REPAIR: "true"}))
    assert list(map(count_of, cluster.until_running(JOB))) == ["1", "1"]
    assert "may not read this TrainJob" in messages(cluster, "SettingsIgnored")[0]
    assert messages(cluster, "ProcessCountMismatch")
    cluster.traffic.refusals.clear()
    cluster.until(lambda: cluster.get(kinds.RANK_TABLE, TABLE)["spec"].get("repair"), 30)


def test_a_plain_job_set_costs_no_request_for_train_jobs(cluster):
    cluster.add_nodes(4)
    start(cluster, examples.load("jobset"))
    cluster.until_reason("Published", TABLE)
    assert messages(cluster, "Published", "JobSet")
    assert not [request for request in cluster.traffic.requests if request.resource == "trainjobs"]


def test_deleting_it_leaves_nothing(cluster):
    cluster.add_nodes(2)
    submit(cluster, train_job({keys.REPAIR: "true"}))
    cluster.until_running(JOB)
    cluster.api.delete(cluster.get(TRAIN_JOB))
    cluster.until(lambda: not cluster.items(kinds.RANK_TABLE) and not cluster.items(kinds.POD), 60)


@pytest.mark.parametrize(
    "settings",
    [
        {keys.RACK_BLOCK: "16"},
        {keys.SUPER_POD_BLOCK: "8"},
        {keys.SCALE_OUT: "ubg"},
        {keys.RANK_TABLE: "off"},
        {keys.PLACEMENT: "off"},
        {keys.RESTART: "in-place"},
        {keys.RACK_BLOCK: "24"},
    ],
    ids=str,
)
def test_settings_that_an_earlier_release_ignored_restart_nothing(cluster, settings):
    cluster.add_nodes(2, rack_nodes=1)
    submit(cluster, train_job())
    old = cluster.until_running(JOB)
    cluster.operator.kill()
    cluster.api.change(cluster.get(TRAIN_JOB), {"metadata": {"annotations": settings}})
    cluster.start_operator()
    cluster.run(120)
    assert (uids(cluster.pods(JOB)), cluster.status(TABLE)["phase"]) == (uids(old), "Ready")
