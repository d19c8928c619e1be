"""AscendJobs for tests."""

from a5_operator.ascendjob import names
from tests.support import manifests


def role(replicas=1, npus=8, restart=None, pod_spec=None, **container):
    spec = {"containers": [manifests.container(npus, "ascend", **container)], **(pod_spec or {})}
    return {"replicas": replicas, "template": {"spec": spec}} | ({"restartPolicy": restart} if restart else {})


def job(roles=None, name="train", framework="pytorch", labels=None, annotations=None, run=None, **spec):
    metadata = {"name": name, "labels": {"framework": framework, **(labels or {})}, "annotations": annotations or {}}
    roles = {"Master": role(), "Worker": role(2)} if roles is None else roles
    spec |= {"replicaSpecs": roles, "runPolicy": run or {}}
    return {"apiVersion": names.API_VERSION, "kind": "AscendJob", "metadata": metadata, "spec": spec}
