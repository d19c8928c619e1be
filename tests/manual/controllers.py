"""Imitates Trainer, KubeRay and LeaderWorkerSet, as far as the manual's examples need them."""

from a5_operator.kube import kinds
from a5_operator.kube.client import Query, ignoring
from a5_operator.kube.kinds import Kind
from a5_operator.sandbox import waiting
from tests.support import examples, kuberay, trainjobs

NAMESPACE = "default"
_DEFINITIONS = Kind("apiextensions.k8s.io/v1", "customresourcedefinitions")
_BODIES = [
    {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "ClusterTrainingRuntime"},
    {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob"},
    {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"},
    {"apiVersion": "ray.io/v1", "kind": "RayJob"},
    {"apiVersion": "ray.io/v1", "kind": "RayCluster"},
    {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"},
]
_RUNTIME, _TRAIN_JOB, _JOB_SET, _RAY_JOB, _RAY_CLUSTER, _LWS = map(examples.kind_of, _BODIES)
WORKLOADS = [_TRAIN_JOB, _JOB_SET, _RAY_JOB, _RAY_CLUSTER, _LWS]


async def install(client):
    for body in _BODIES:
        definition = examples.definition(body)
        if examples.kind_of(body) == _RUNTIME:
            definition["spec"]["scope"] = "Cluster"
        if examples.kind_of(body) == _LWS:
            scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
            definition["spec"]["versions"][0]["subresources"]["scale"] = scale
        await client.create(_DEFINITIONS, definition)
    for kind in (_RUNTIME, *WORKLOADS):
        await waiting.until(lambda kind=kind: client.request("GET", kind.path()), f"the CRD of {kind.plural}")


async def reconcile(client):
    for kind, follow in ((_TRAIN_JOB, _train_job), (_RAY_JOB, _ray_job), (_LWS, _leader_worker_set)):
        for workload in await client.items(Query(kind, NAMESPACE)):
            await follow(client, workload)


async def _create(client, body):
    """Returns None if the object exists."""
    with ignoring(409):
        return await client.create(examples.kind_of(body), body)


async def _train_job(client, train_job):
    if job_set := await _create(client, trainjobs.job_set(train_job)):
        for job in examples.job_set_jobs(job_set):
            await _create(client, job)


async def _ray_job(client, ray_job):
    spec, metadata = ray_job["spec"]["rayClusterSpec"], ray_job["metadata"]
    for template in examples.templates(spec):
        template["spec"]["containers"][0]["command"] = ["ray", "start"]
    body = examples.child(ray_job, "RayCluster", f"{metadata['name']}-x7k2p", spec, None, metadata["annotations"])
    if cluster := await _create(client, body | {"apiVersion": "ray.io/v1"}):
        for group in spec["workerGroupSpecs"]:
            for index in range(group["replicas"]):
                for pod in kuberay.replica(cluster, group, index):
                    await client.create(kinds.POD, pod)


async def _leader_worker_set(client, lws):
    """Makes only the leaders, so it serves groups of one pod."""
    leaders, name, replicas = examples.lws_stateful_set(lws), lws["metadata"]["name"], lws["spec"]["replicas"]
    if not await _create(client, leaders):
        await client.patch(examples.kind_of(leaders).path(NAMESPACE, name), {"spec": {"replicas": replicas}})
    for index in range(replicas):
        labels = {f"{examples.LWS}group-index": str(index)}
        with ignoring(404):
            await client.patch(kinds.POD.path(NAMESPACE, f"{name}-{index}"), {"metadata": {"labels": labels}})
