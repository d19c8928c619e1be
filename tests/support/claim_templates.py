"""ResourceClaimTemplates, and workloads that name them."""

import copy

from a5_operator.api import keys
from a5_operator.workloads import claims
from tests.support import examples, manifests


def request(count=8, name="npus", device_class=keys.DRA_DRIVER, **fields):
    return {"name": name, "exactly": {"deviceClassName": device_class, "count": count, **fields}}


def in_one_mesh(*names):
    return {"matchAttribute": keys.MESH_ATTRIBUTE, "requests": list(names)}


def template(*requests, name="npu-8", constraints=()):
    devices = {"requests": list(requests or [request()]), "constraints": list(constraints)}
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": claims.TEMPLATE}
    return kind | {"metadata": {"name": name}, "spec": {"spec": {"devices": devices}}}


def rdma():
    return template(request(1, "nic", "rdma.example.com"), name="rdma")


def known(*templates):
    return {claims.Source(claims.TEMPLATE, each["metadata"]["name"]): claims.parse_template(each) for each in templates}


def on_claims(workload):
    """A copy in which each request for N of huawei.com/npu has become a claim from the template npu-N."""
    workload = copy.deepcopy(workload)
    for each in examples.templates(workload):
        for container in each["spec"]["containers"]:
            resources = container.get("resources", {})
            resources.get("requests", {}).pop(keys.RESOURCE, None)
            if count := resources.get("limits", {}).pop(keys.RESOURCE, None):
                resources["claims"] = [{"name": "npus"}]
                each["spec"]["resourceClaims"] = [{"name": "npus", "resourceClaimTemplateName": f"npu-{count}"}]
    return workload


def job(*args, **options):
    return on_claims(manifests.job(*args, **options))
