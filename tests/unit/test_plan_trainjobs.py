"""`a5ctl plan -f` answers for a TrainJob as for the JobSet that Trainer would make."""

import pytest

from a5_operator.api import keys
from a5_operator.kube.tables import JobName
from tests.support import examples, trainjobs
from tests.support.manifests import job
from tests.support.trainjobs import runtime, train_job
from tests.unit.test_plan_files import ask, cluster  # noqa: F401

# ruff: noqa: F811


def patch(metadata=None, **pod_spec):
    node = {"name": "node", "template": {"spec": {"template": {"metadata": metadata, "spec": pod_spec}}}}
    return {"manager": "example.com/me", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [node]}}}}


def patched(*patches, **options):
    found = train_job(**options)
    found["spec"]["runtimePatches"] = list(patches)
    return found


def nodes(answer):
    return [pod["node"][-1] for pod in answer["pods"]]


def test_the_example_fits_with_no_warning(ask):
    status, answer, messages = ask(*examples.load_all(examples.DIRECTORY / "trainjob/job.yaml"), runtime())
    assert (status, nodes(answer), messages) == (0, ["0", "1"], "")


def test_the_train_job_overrides_its_runtime(ask):
    small = train_job(numNodes="3", resourcesPerNode={"limits": {keys.RESOURCE: 4}})
    assert nodes(ask(runtime(), small)[1]) == ["0", "0", "1"]
    assert nodes(ask(runtime(), train_job(numNodes=None))[1]) == ["0"]
    assert "rack-block is 24" in ask(runtime(), train_job({keys.RACK_BLOCK: "24"}))[2]
    assert "set spec.trainer.numProcPerNode of the TrainJob to 8" in ask(runtime(), train_job(numProcPerNode=2))[2]


def test_patches_apply_in_order_and_keep_the_rest(ask):
    unlabelled = runtime()
    del next(examples.templates(unlabelled))["metadata"]
    assert "lacks the label" in ask(unlabelled, train_job())[2]
    label = patch({"labels": {keys.MANAGED: "true"}}, containers=[{"name": "node"}])
    places = [patch(nodeSelector={"kubernetes.io/hostname": f"node-000{index}"}) for index in (1, 3)]
    status, answer, messages = ask(unlabelled, patched(label, *places, numNodes=1))
    assert (status, nodes(answer), messages) == (0, ["3"], "")


def test_under_mpi_the_launcher_may_be_one_of_the_nodes(ask):
    mpi = runtime()
    mpi["spec"]["mlPolicy"] = {"mpi": {"runLauncherAsNode": True}}
    jobs = mpi["spec"]["template"]["spec"]["replicatedJobs"]
    jobs[:] = jobs[0] | {"name": "launcher"}, {"name": "node", "template": {"spec": jobs[0]["template"]["spec"]}}
    assert len(ask(mpi, train_job(numNodes=3))[1]["pods"]) == 3


def test_a_missing_runtime_is_named_and_the_rest_answered(ask):
    namespaced = runtime() | {"kind": "TrainingRuntime"}
    status, answer, messages = ask(namespaced, train_job(), job())
    assert (status, [each["fits"] for each in answer["workloads"]]) == (2, [True, None])
    assert "TrainJob 'train': spec.runtimeRef names ClusterTrainingRuntime 'torch-npu', which is not in" in messages
    own = train_job()
    own["spec"]["runtimeRef"]["kind"] = "TrainingRuntime"
    assert ask(namespaced, own)[0] == 0
    namespaced["metadata"]["namespace"] = "other"
    assert "TrainingRuntime 'torch-npu' of namespace default" in ask(namespaced, own)[2]


def test_a_train_job_and_its_job_set_count_once(ask):
    stored = train_job()
    stored["metadata"]["uid"] = "train-job"
    assert ask(runtime(), stored, trainjobs.job_set(stored, "8")) == ask(stored, trainjobs.job_set(stored, "8"))


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ((runtime(), train_job(numNodes="two")), "spec.trainer.numNodes: should be a valid integer"),
        ((runtime() | {"spec": {}}, train_job()), "in ClusterTrainingRuntime 'torch-npu', spec.template is missing"),
        ((runtime(), patched(patch(tolerations="all"))), "with spec.runtimePatches, replicatedJobs[0]"),
        ((runtime(),), "should hold a workload"),
    ],
)
def test_bad_input_names_its_field(ask, items, words):
    status, _, messages = ask(*items)
    assert status == 2 and words in messages, messages


@pytest.mark.parametrize("kind", ["trainjob", "TrainJobs", "trainjob.trainer.kubeflow.org"])
def test_commands_take_its_kind(kind):
    assert JobName.parse(f"{kind}/train") == JobName.parse("jobset/train")
