"""The smallest workload of each kind around a pod template."""

from a5_operator.api import keys
from a5_operator.workloads import outline
from tests.support.manifests import container

LABEL = {keys.MANAGED: "true"}


def template(labels=LABEL, annotations=None, npus=8, **spec):
    metadata = {"labels": {"app": "x", **labels}, "annotations": annotations or {}}
    return {"metadata": metadata, "spec": {"containers": [container(npus)], **spec}}


def _spec(kind, pod):
    job = {"template": pod | {"spec": pod["spec"] | {"restartPolicy": "Never"}}}
    job_set = {"replicatedJobs": [{"name": "node", "template": {"spec": job}}]}
    ray = {"headGroupSpec": {"template": template({}, npus=0)}}
    ray["workerGroupSpecs"] = [{"groupName": "npu", "template": pod}]
    patch = {"name": "node", "template": {"spec": {"template": {"metadata": pod["metadata"]}}}}
    patches = [
        {"manager": "example.com/me", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [patch]}}}}
    ]
    return {
        "Job": {"tasks": [{"name": "a", "replicas": 1, "template": pod}]} if kind is outline.VOLCANO_JOB else job,
        "CronJob": {"schedule": "0 2 * * *", "jobTemplate": {"spec": job}},
        "JobSet": job_set,
        "LeaderWorkerSet": {"leaderWorkerTemplate": {"workerTemplate": pod}},
        "PyTorchJob": {"pytorchReplicaSpecs": {"Worker": {"template": pod}}},
        "MPIJob": {"mpiReplicaSpecs": {"Worker": {"template": pod}}},
        "AscendJob": {"replicaSpecs": {"Worker": {"template": pod}}},
        "RayCluster": ray,
        "RayJob": {"rayClusterSpec": ray},
        "RayService": {"rayClusterConfig": ray},
        "TrainJob": {"runtimeRef": {"name": "torch"}, "runtimePatches": patches},
        "TrainingRuntime": {"template": {"spec": job_set}},
        "ClusterTrainingRuntime": {"template": {"spec": job_set}},
    }.get(kind.kind, {"selector": {"matchLabels": {"app": "x"}}, "template": pod})


def workload(kind, pod=None, labels=None, annotations=None, name="w"):
    """`kind` is a WorkloadKind, or the name of one."""
    if isinstance(kind, str):
        kind = outline.kind_of({"kind": kind}) or outline.WorkloadKind("example.com/v1", kind, "")
    pod = pod or template()
    own = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
    head = {"apiVersion": kind.api_version, "kind": kind.kind}
    if kind is outline.POD:
        return head | pod | {"metadata": own | pod["metadata"]}
    return head | {"metadata": own, "spec": _spec(kind, pod)}


def controlled(body, api_version, kind):
    owner = {"apiVersion": api_version, "kind": kind, "name": "boss", "uid": "boss", "controller": True}
    return body | {"metadata": body["metadata"] | {"ownerReferences": [owner]}}
