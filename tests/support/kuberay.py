"""RayClusters, and the pods that KubeRay 1.7 makes of them."""

import itertools

from a5_operator.api import keys
from tests.support import examples, manifests

GROUP, INDEX, HOST = "ray.io/group", "ray.io/worker-group-replica-index", "ray.io/replica-host-index"
REPLICA = "ray.io/worker-group-replica-name"
_suffixes = itertools.count(99_999, -1)
"""They count down, so that neither a pod's name nor its age gives its rank."""


def template(npus, annotations=None):
    container = manifests.container(npus)
    metadata = {"labels": {keys.MANAGED: "true"} if npus else {}, "annotations": annotations or {}}
    return {"metadata": metadata, "spec": {"containers": [container], "terminationGracePeriodSeconds": 1}}


def group(name="npu", replicas=1, minimum=0, hosts=1, npus=8, annotations=None):
    sizes = {"replicas": replicas, "minReplicas": minimum, "maxReplicas": 99, "numOfHosts": hosts}
    return {"groupName": name, "template": template(npus, annotations)} | sizes


def cluster(*groups, name="ray", head_npus=0, annotations=None):
    spec = {"headGroupSpec": {"template": template(head_npus)}, "workerGroupSpecs": list(groups)}
    metadata = {"name": name, "annotations": annotations or {}}
    return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": spec}


def head(ray_cluster):
    return _pod(ray_cluster, ray_cluster["spec"]["headGroupSpec"], {"ray.io/node-type": "head", GROUP: "headgroup"})


def replica(ray_cluster, workers, index):
    labels = {"ray.io/node-type": "worker", GROUP: workers["groupName"], INDEX: str(index)}
    if (hosts := workers.get("numOfHosts", 1)) == 1:
        return [_pod(ray_cluster, workers, labels)]
    labels[REPLICA] = f"{workers['groupName']}-{next(_suffixes)}"
    return [_pod(ray_cluster, workers, labels | {HOST: str(host)}) for host in range(hosts)]


def _pod(ray_cluster, spec, labels):
    name = ray_cluster["metadata"]["name"]
    labels = labels | {"ray.io/cluster": name}
    return examples.pod(ray_cluster, spec["template"], f"{name}-{labels['ray.io/node-type']}-{next(_suffixes)}", labels)
