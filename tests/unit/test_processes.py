"""The number of processes in a pod: what is corrected, and what gets a warning."""

import copy

import pytest

from a5_operator.api import keys
from a5_operator.workloads import admission, pods, processes, trainjob
from tests.support import examples, manifests, trainjobs
from tests.support.trainjobs import COUNT, count_of, train_job


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def made(count, **trainer):
    """A JobSet as the webhook reads it, and the spec of its pods."""
    stored = train_job(**trainer)
    stored["metadata"]["uid"] = "train-job"
    job_set = trainjobs.job_set(stored, count)
    job_set["metadata"]["uid"] = "job-set"
    return trainjob.merged(job_set, stored), next(examples.templates(job_set))["spec"]


def first_pod(job_set):
    (job,) = examples.job_set_jobs(job_set)
    job["metadata"]["uid"] = "job"
    return examples.pod(job, job["spec"]["template"], "train-node-0-0", {})


@pytest.mark.parametrize(
    ("written", "trainer", "result", "warns"),
    [
        ("1", {}, "8", False),
        ("3", {"resourcesPerNode": {"limits": {"cpu": "2500m", keys.RESOURCE: 4}}}, "4", False),
        ("2", {"resourcesPerNode": {"requests": {"cpu": 2}, "limits": {"cpu": 64}}}, "8", False),
        ("1", {"numProcPerNode": 1}, "1", True),
        ("8", {"numProcPerNode": 8}, "8", False),
        ("1", {"env": variables(PET_NPROC_PER_NODE="1")}, "1", True),
        ("4", {}, "4", True),  # It is not the number of CPUs, so somebody has chosen it.
        ("auto", {}, "auto", False),
    ],
)
def test_only_trainers_own_count_is_corrected(written, trainer, result, warns):
    job_set, _ = made(written, **trainer)
    pod, warnings = admission.admit(first_pod(job_set), job_set)
    assert (count_of(pod), bool(warnings)) == (result, warns)
    assert admission.admit(pod, job_set) == (pod, warnings)


def test_the_cpus_are_the_runtimes_and_not_those_of_a_limit_range():
    job_set, spec = made("6")
    spec["containers"][0]["resources"]["limits"]["cpu"] = "6"
    pod = first_pod(job_set)
    pod["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "100m"}
    assert count_of(admission.admit(pod, job_set).pod) == "8"


def test_a_runtime_without_the_torch_policy_keeps_its_own_count():
    job_set, spec = made("1")
    spec["containers"][0]["env"] = variables(PET_NPROC_PER_NODE="1")
    pod, (warning,) = admission.admit(first_pod(job_set), job_set)
    assert count_of(pod) == "1" and warning.endswith(f"set {COUNT} to 8.")


def test_a_sidecar_that_trainer_gave_the_count_is_corrected_too():
    job_set, spec = made("1")
    spec["containers"].append({"name": "check", "env": copy.deepcopy(spec["containers"][0]["env"])})
    assert count_of(admission.admit(first_pod(job_set), job_set).pod, 1) == "8"


@pytest.mark.parametrize(
    ("cpus", "words", "result", "warns"),
    [
        (1, ["full_finetune_single_device"], "1", True),
        (3, ["--rdzv_endpoint=train-node-0-0.train:29500", "full_finetune_distributed"], "8", False),
    ],
)
def test_torchtune_is_corrected_unless_its_recipe_is_for_one_device(cpus, words, result, warns):
    command = ["tune", "run", *words, "--config", "model"]
    job_set, spec = made(str(cpus), command=command, resourcesPerNode={"limits": {"cpu": cpus}})
    del spec["containers"][0]["env"][3:]
    pod, warnings = admission.admit(first_pod(job_set), job_set)
    assert (count_of(pod), ["recipe for one device" in each for each in warnings]) == (result, [True] * warns)


@pytest.mark.parametrize(
    ("script", "env", "words"),
    [
        ("torchrun a.py", {}, None),
        ("torchrun a.py", {COUNT: " 4 "}, f"{COUNT} is 4, so it starts 4 processes"),
        ("torchrun a.py", {COUNT: "auto"}, None),
        ("torchrun a.py", {COUNT: "npu"}, None),
        ("torchrun a.py", {COUNT: "auto", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, "each of the host's CPUs"),
        ("torchrun a.py", {COUNT: "cpu"}, "each of the host's CPUs"),
        ("torchrun --nproc_per_node gpu a.py", {}, "another kind of device"),
        ("torchrun --nproc_per_node=8 a.py", {COUNT: "1"}, None),
        ("torchrun \\\n --nproc-per-node '1' a.py", {}, "--nproc-per-node is 1, so it starts 1 process."),
        ("msrun --local_worker_num=16 a.py", {}, "set --local_worker_num to 8"),
        ("torchrun --nproc_per_node=1 prepare.py; torchrun --nproc_per_node=8 a.py", {}, None),
        ("torchrun --nproc_per_node=$PET_NPROC_PER_NODE a.py", {}, None),
        ("torchrun --nproc_per_node=$(N) a.py", {"N": "2"}, "is 2"),
        ("N=8; torchrun --nproc_per_node=${N} a.py", {"N": "2"}, None),
        ("torchrun --nproc_per_node=$((2 * 4)) a.py", {COUNT: "1"}, None),
    ],
)
def test_a_written_count_that_differs_from_the_npus_gets_a_warning(script, env, words):
    container = manifests.container(command=["sh", "-c"], args=[script], env=variables(**env))
    pod, warnings = admission.admit(manifests.pod_of(manifests.job(containers=[container])))
    assert [words in each for each in warnings] == [True] * bool(words)
    assert pods.parse(pod).process_warning == next(iter(warnings), None)


def test_a_pytorch_job_is_told_its_own_field():
    pod = next(examples.pytorch_pods(examples.load("pytorchjob")))
    pod["spec"]["containers"][0]["env"] = variables(PET_NPROC_PER_NODE="8") + variables(PET_NPROC_PER_NODE="2")
    assert "set spec.nprocPerNode of the PyTorchJob to 8" in pods.parse(pod).process_warning


@pytest.mark.parametrize(
    ("script", "count"),
    [
        ("# torchrun --nproc_per_node=1 debug.py\ntorchrun train.py", "8"),
        ("torchrun --nproc_per_node=1 prepare.py && torchrun train.py", "8"),
        ("export PET_NPROC_PER_NODE=8; torchrun train.py", "1"),
    ],
)
def test_a_script_that_ends_up_with_the_right_count_gets_no_warning(script, count):
    main = manifests.container(8, command=["sh", "-c", script], env=[{"name": "PET_NPROC_PER_NODE", "value": count}])
    assert processes.warning({"containers": [main]}, {}) is None
