"""Jobs and pods for tests."""

from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.placement import manifests


def container(npus=8, name="train", command=("true",), **fields):
    resources = {"limits": {keys.RESOURCE: str(npus)}} if npus else {}
    return {"name": name, "image": "none", "command": list(command), "resources": resources, **fields}


def with_share(shares=1, name="serve", **fields):
    return container(0, name, **fields) | {"resources": {"limits": {keys.SHARED_RESOURCE: str(shares)}}}


def job(name="train", pods=2, containers=None, annotations=None, pod_spec=None, managed=True, **spec):
    template = {
        "metadata": {"labels": {keys.MANAGED: "true"} if managed else {}, "annotations": annotations or {}},
        "spec": {"restartPolicy": "Never", "containers": containers or [container()], **(pod_spec or {})},
    }
    defaults = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": defaults | spec}


def pod_of(workload, index=0):
    """As the Job controller would make it."""
    template, metadata = workload["spec"]["template"], workload["metadata"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": metadata["name"], "controller": True}
    annotations = template["metadata"].get("annotations", {}) | {"batch.kubernetes.io/job-completion-index": str(index)}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{metadata['name']}-{index}",
            "labels": dict(template["metadata"]["labels"]),
            "annotations": annotations,
            "ownerReferences": [owner | {"uid": metadata.get("uid", "job-uid")}],
        },
        "spec": dict(template["spec"]),
    }


def to_plan(items):
    """The one workload among the items, as `a5ctl plan -f` reads it."""
    (found,) = manifests.read(items, "default").workloads
    if isinstance(found, manifests.Unanswered):
        raise UserError(str(found))
    return found
