"""The example TrainJob, and the JobSet that Kubeflow Trainer 2.3 was seen to make of it."""

from a5_operator.kube.kinds import Kind
from tests.support import examples

TRAIN_JOB = Kind("trainer.kubeflow.org/v1alpha1", "trainjobs")
COUNT = "PET_NPROC_PER_NODE"


def runtime():
    (found,) = examples.load_all(examples.DIRECTORY / "trainjob/runtime.yaml")
    return found


def train_job(annotations=None, labels=None, **trainer):
    (found,) = examples.load_all(examples.DIRECTORY / "trainjob/job.yaml")
    found["metadata"] |= {"annotations": annotations or {}, "labels": labels or {}}
    found["spec"]["trainer"] |= trainer
    return found


def job_set(stored, count="1"):
    """`count` is what Trainer has worked out for the processes in a pod."""
    name, trainer = stored["metadata"]["name"], stored["spec"]["trainer"]
    made = examples.child(stored, "JobSet", name, runtime()["spec"]["template"]["spec"])
    job = made["spec"]["replicatedJobs"][0]["template"]["spec"]
    job |= {"parallelism": trainer["numNodes"], "completions": trainer["numNodes"]}
    (container,) = job["template"]["spec"]["containers"]
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    container["command"], container["ports"] = trainer["command"], [{"containerPort": 29500}]
    container["env"] = [
        {"name": "PET_NNODES", "value": str(trainer["numNodes"])},
        {"name": COUNT, "value": count},
        {"name": "PET_NODE_RANK", "valueFrom": index},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    for field, amounts in trainer.get("resourcesPerNode", {}).items():
        container["resources"][field] = container["resources"].get(field, {}) | amounts
    return made | {"apiVersion": "jobset.x-k8s.io/v1alpha2"}


def count_of(pod, container=0):
    (found,) = (each["value"] for each in pod["spec"]["containers"][container]["env"] if each["name"] == COUNT)
    return found
