"""An AscendJob's life, one decision at a time."""

import dataclasses

import pytest

from a5_operator.ascendjob import lifecycle, members, names, objects, validation
from a5_operator.ascendjob.status import News, Reason, State
from tests.support.ascendjobs import job, role

ALL = ["master-0", "worker-0", "worker-1"]
START = 1_000_000.0


class Story:
    """A job and its pods as data, with each decision applied to them."""

    def __init__(self, body):
        body["metadata"] |= {"namespace": "ns", "uid": "uid"}
        self.body, self.pods, self.now = body, {}, START

    @property
    def job(self):
        return validation.read(self.body)

    @property
    def state(self):
        last = self.job.status.conditions[-1]
        return f"{last.type} {last.reason}: {last.message}"

    def decide(self):
        return lifecycle.decide(self.job, list(self.pods.values()), self.now)

    def step(self, deletions=None):
        """Returns the pods deleted. With `deletions`, the operator dies after that many."""
        parsed, step = self.job, self.decide()
        if step.attempt is not None:
            self.body["metadata"]["annotations"][names.RETRIES] = str(step.attempt)
        for slot in step.create:
            pod = objects.pod(parsed, slot, step.attempt, None)
            pod["metadata"] |= {"uid": slot.name, "creationTimestamp": "1970-01-01T00:00:00Z"}
            self.pods[slot.name.removeprefix("train-")] = members.parse(pod)
        self.body["status"] = step.status(parsed.status, self.now).json_object()
        deleted = [pod.name.removeprefix("train-") for pod in step.delete[:deletions]]
        for name in deleted:
            del self.pods[name]
        return deleted

    def settle(self):
        deleted = [name for _ in range(4) for name in self.step()]
        step = self.decide()
        assert not step.create and not step.delete
        assert step.status(self.job.status, self.now + 99) == self.job.status, "an idle job is not written"
        return sorted(deleted)

    def set(self, *pods, **facts):
        for name in pods or list(self.pods):
            self.pods[name] = dataclasses.replace(self.pods[name], **facts)

    def fail(self, *pods, code=1):
        self.set(*pods, phase="Failed", exit_code=code, cause=f"exit code {code}")

    def run(self):
        self.settle()
        self.set(phase="Running")
        self.settle()
        return self


def exit_code_job(**options):
    return job({"Master": role(restart="ExitCode"), "Worker": role(2, restart="ExitCode")}, **options)


def test_a_job_succeeds_only_when_every_pod_has():
    story = Story(job())
    story.settle()
    story.set("master-0", phase="Succeeded")
    story.settle()
    assert story.state.startswith("Created JobCreated")
    story.run().set(phase="Succeeded")
    assert story.settle() == []
    status = story.body["status"]
    assert [(found["type"], found["status"]) for found in status["conditions"]] == [
        ("Created", "True"),
        ("Running", "False"),
        ("Succeeded", "True"),
    ]
    assert status["replicaStatuses"] == {"Master": {"succeeded": 1}, "Worker": {"succeeded": 2}}
    assert status["completionTime"] == "1970-01-12T13:46:40Z"
    story.pods.clear()
    story.settle()
    assert (story.pods, story.body["status"]) == ({}, status)


@pytest.mark.parametrize(
    ("policy", "npus", "workers", "state"),
    [
        ("AllWorkers", 0, 2, "Succeeded"),
        ("", 0, 2, "Running"),
        ("AllWorkers", 8, 2, "Running"),
        ("AllWorkers", 0, 0, "Running"),
    ],
)
def test_all_workers_excuses_only_a_leader_without_npus(policy, npus, workers, state):
    story = Story(job({"Master": role(npus=npus), "Worker": role(workers)}, successPolicy=policy)).run()
    story.set(phase="Succeeded")
    story.set("master-0", phase="Running")
    story.settle()
    assert story.state.startswith(state)


@pytest.mark.parametrize(("policy", "deleted"), [("", ALL[2:]), ("Running", ALL[1:]), ("All", ALL)])
def test_a_failure_ends_the_job_and_the_policy_says_what_is_kept(policy, deleted):
    story = Story(exit_code_job(run={"cleanPodPolicy": policy})).run()
    story.set("worker-1", phase="Pending")
    story.fail("master-0", code=127)
    assert story.step() == [], "the end is on record before any pod goes"
    assert story.state == "Failed JobFailed: Pod train-master-0 failed (exit code 127)."
    assert story.settle() == deleted


def test_pods_that_are_killed_together_cost_one_retry():
    story = Story(exit_code_job(run={"backoffLimit": 1})).run()
    story.fail("worker-0", code=137)
    assert story.settle() == ["worker-0"]
    assert story.state == "Restarting JobRestarting: Pod train-worker-0 failed (exit code 137). Retry 1 of 1."
    story.run().fail("worker-1", code=None)
    assert story.settle() == ["worker-1"]
    assert [story.pods[name].attempt for name in ALL] == [0, 1, 1]
    story.run().fail("worker-1", code=137)
    story.settle()
    assert story.state.endswith("No retry is left of the 1 that spec.runPolicy.backoffLimit allows.")


@pytest.mark.parametrize("deletions", [0, 1, 2])
def test_a_whole_restart_is_paid_once_wherever_the_operator_dies(deletions):
    story = Story(job(labels={"fault-retry-times": "1"})).run()
    story.set("master-0", phase="Succeeded")
    story.fail("worker-0")
    assert "worker-0" not in (early := story.step(deletions))
    assert sorted(early + story.settle()) == ALL
    assert ({pod.attempt for pod in story.pods.values()}, story.job.retries) == ({1}, 1)
    story.run().fail("worker-0")
    story.settle()
    assert story.state.endswith("No retry is left of the 1 that label fault-retry-times allows.")


def test_pod_rescheduling_replaces_one_pod_unless_it_is_the_first():
    story = Story(job(labels={"fault-retry-times": "5", "pod-rescheduling": "on"})).run()
    story.fail("worker-1")
    assert story.settle() == ["worker-1"]
    story.run().fail("master-0")
    assert (story.settle(), story.job.retries) == (ALL, 2)


def test_no_new_pod_is_left_to_wait_for_one_that_has_succeeded():
    story = Story(exit_code_job()).run()
    story.set("master-0", phase="Succeeded")
    story.fail("worker-0", code=137)
    assert (story.settle(), sorted(story.pods), story.job.retries) == (ALL, ALL, 1)


def test_endless_retries_slow_down():
    story = Story(exit_code_job(run={"backoffLimit": 0})).run()
    story.set("worker-0", attempt=500, created=START)
    story.fail("worker-0", code=137)
    assert (story.settle(), story.decide().wake_at) == ([], START + 60)
    story.now += 60
    assert (story.settle(), story.job.retries) == (["worker-0"], 501)


def test_deletion_eviction_and_scaling_spend_no_retry():
    story = Story(job()).run()
    story.fail("worker-0", code=143)
    story.set("worker-0", deleting=True)
    del story.pods["worker-1"]
    story.settle()
    assert "worker-1" not in story.pods
    story.set("worker-0", deleting=False, evicted=True)
    assert (story.settle(), sorted(story.pods)) == (["worker-0"], ALL)
    story.run().body["spec"]["replicaSpecs"]["Worker"]["replicas"] = 1
    assert (story.settle(), sorted(story.pods), story.job.retries) == (ALL, ALL[:2], 0)
    assert story.state.endswith("This spends no retry.")


@pytest.mark.parametrize(
    ("status", "evicted"),
    [
        ({"conditions": [{"type": "DisruptionTarget", "status": "True"}]}, True),
        ({"reason": "UnexpectedAdmissionError"}, True),
        ({"reason": "Evicted", "message": "Container ascend exceeded its local ephemeral storage limit"}, False),
        ({"reason": "DeadlineExceeded"}, False),
    ],
)
def test_only_a_failure_from_outside_is_an_eviction(status, evicted):
    metadata = {"namespace": "ns", "name": "a", "uid": "a", "creationTimestamp": "1970-01-01T00:00:00Z"}
    assert members.parse({"metadata": metadata, "spec": {}, "status": status | {"phase": "Failed"}}).evicted == evicted


def test_the_deadline_stops_pods_and_the_ttl_deletes_the_job():
    story = Story(job(run={"activeDeadlineSeconds": 10, "ttlSecondsAfterFinished": 5})).run()
    assert story.decide().wake_at == START + 10
    story.now += 10
    assert story.settle() == ALL
    assert story.state.startswith("Failed DeadlineExceeded")
    assert (story.decide().wake_at, story.decide().delete_job) == (START + 15, False)
    story.now += 5
    assert story.decide().delete_job


def test_a_new_job_of_an_old_name_reuses_nothing():
    story = Story(job(annotations={names.RETRIES: "4"}))
    story.pods = Story(job()).run().pods
    story.set(job_uid="earlier", phase="Succeeded")
    assert story.settle() == []
    assert story.state.startswith("Created WaitingForOldPods")
    story.pods.clear()
    story.settle()
    assert [pod.attempt for pod in story.pods.values()] == [0, 0, 0]


def test_a_bad_edit_changes_nothing_once_the_job_has_started():
    story = Story(job()).run()
    story.body["spec"]["replicaSpecs"]["Master"]["replicas"] = 5
    assert story.settle() == []
    assert "Master.replicas must be 1" in story.decide().warning
    story.set(phase="Succeeded")
    story.settle()
    assert story.state.startswith("Succeeded")


def test_mindclusters_pods_are_kept_until_one_must_be_made_again():
    story = Story(job()).run()
    story.set(managed=False, shape=None, attempt=2)
    assert story.settle() == []
    del story.pods["worker-1"]
    assert story.settle() == ALL[:2]
    assert [(pod.managed, pod.attempt) for pod in story.pods.values()] == [(True, 2)] * 3


def test_a_job_for_older_chips_is_refused_only_when_it_is_new():
    story = Story(job({"Master": role(resources={"limits": {"huawei.com/Ascend910": 8}})}))
    assert story.decide().news.reason == "JobValidFailed"
    story.body["status"] = {"conditions": [{"type": "Running", "status": "True"}]}
    assert story.decide() == lifecycle.Step()


def test_a_refusal_that_is_worded_anew_at_each_try_is_not_written_each_time():
    story = Story(job())
    step, refused = story.decide(), News(State.CREATED, Reason.POD_REFUSED, "port 1")
    first = step.status(story.job.status, START, refused)
    assert step.status(first, START + 1, refused._replace(message="port 2")) == first
    assert step.status(first, START + 10, refused._replace(message="port 2")).conditions[-1].message == "port 2"
