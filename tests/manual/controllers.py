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
    async def create(body):
        """Returns None if it exists."""
        with ignoring(409):
            return await client.create(examples.kind_of(body), body)

    for train_job in await client.items(Query(_TRAIN_JOB, NAMESPACE)):
        if job_set := await create(trainjobs.job_set(train_job)):
            for job in examples.job_set_jobs(job_set):
                await create(job)

    for ray_job in await client.items(Query(_RAY_JOB, NAMESPACE)):
        spec, metadata = ray_job["spec"]["rayClusterSpec"], ray_job["metadata"]
        for template in examples.templates(spec):
            template["spec"]["containers"][0]["command"] = ["ray", "start"]
        body = examples.child(ray_job, "RayCluster", f"{metadata['name']}-x7k2p", spec, None, metadata["annotations"])
        if cluster := await create(body | {"apiVersion": "ray.io/v1"}):
            for group in spec["workerGroupSpecs"]:
                for index in range(group["replicas"]):
                    for pod in kuberay.replica(cluster, group, index):
                        await client.create(kinds.POD, pod)

    for lws in await client.items(Query(_LWS, NAMESPACE)):
        leaders, name = examples.lws_stateful_set(lws), lws["metadata"]["name"]
        if not await create(leaders):
            replicas = {"spec": {"replicas": lws["spec"]["replicas"]}}
            await client.patch(examples.kind_of(leaders).path(NAMESPACE, name), replicas)
        for index in range(lws["spec"]["replicas"]):
            with ignoring(404):
                labels = {f"{examples.LWS}group-index": str(index)}
                await client.patch(kinds.POD.path(NAMESPACE, f"{name}-{index}"), {"metadata": {"labels": labels}})
