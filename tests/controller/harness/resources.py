"""What the API server knows about each resource, and its rules for selectors, patches and valid objects."""

import functools
import re
from typing import NamedTuple

import orjson

from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError
from a5_operator.kube.kinds import Kind

DEPLOYMENT = Kind("apps/v1", "deployments")
REPLICA_SET = Kind("apps/v1", "replicasets")
MAX_NAME = 253


class Resource(NamedTuple):
    kind: str
    namespaced: bool = True
    has_status: bool = True
    fields: tuple[str, ...] = ()
    """Those that a field selector may name, besides the name and the namespace."""


SERVED = {
    kinds.POD: Resource("Pod", fields=("spec.nodeName", "status.phase")),
    kinds.NODE: Resource("Node", namespaced=False),
    kinds.EVENT: Resource("Event", has_status=False, fields=("involvedObject.uid", "involvedObject.name", "reason")),
    kinds.SERVICE: Resource("Service"),
    kinds.CONFIG_MAP: Resource("ConfigMap", has_status=False),
    kinds.NAMESPACE: Resource("Namespace", namespaced=False),
    kinds.CLAIM: Resource("PersistentVolumeClaim"),
    kinds.VOLUME: Resource("PersistentVolume", namespaced=False),
    kinds.STORAGE_CLASS: Resource("StorageClass", namespaced=False, has_status=False),
    kinds.RESOURCE_QUOTA: Resource("ResourceQuota"),
    kinds.RESOURCE_CLAIM: Resource("ResourceClaim"),
    kinds.RESOURCE_CLAIM_TEMPLATE: Resource("ResourceClaimTemplate", has_status=False),
    kinds.RESOURCE_SLICE: Resource("ResourceSlice", namespaced=False, has_status=False, fields=("spec.driver",)),
    kinds.JOB: Resource("Job"),
    kinds.DISRUPTION_BUDGET: Resource("PodDisruptionBudget"),
    kinds.LEASE: Resource("Lease", has_status=False),
    DEPLOYMENT: Resource("Deployment"),
    REPLICA_SET: Resource("ReplicaSet"),
    Kind("apps/v1", "statefulsets"): Resource("StatefulSet"),
    Kind("jobset.x-k8s.io/v1alpha2", "jobsets"): Resource("JobSet"),
    Kind("trainer.kubeflow.org/v1alpha1", "trainjobs"): Resource("TrainJob"),
    Kind("kubeflow.org/v1", "pytorchjobs"): Resource("PyTorchJob"),
    Kind("kubeflow.org/v2beta1", "mpijobs"): Resource("MPIJob"),
    Kind("batch.volcano.sh/v1alpha1", "jobs"): Resource("Job"),
    Kind("ray.io/v1", "rayclusters"): Resource("RayCluster"),
    Kind("ray.io/v1", "rayjobs"): Resource("RayJob"),
    Kind("scheduling.volcano.sh/v1beta1", "podgroups"): Resource("PodGroup"),
    Kind("kueue.x-k8s.io/v1beta2", "workloads"): Resource("Workload"),
    kinds.NPU_NODE: Resource("NPUNode", namespaced=False),
    kinds.RANK_TABLE: Resource("RankTable"),
    kinds.CHUNK: Resource("RankTableChunk", has_status=False),
    kinds.NETWORK_FAULT: Resource("NetworkFault", namespaced=False, has_status=False),
    kinds.SUPERVISOR_REPORT: Resource("SupervisorReport", namespaced=False, has_status=False),
}


def is_custom(kind):
    return "." in kind.api_version and ".k8s.io/" not in kind.api_version


def kind_of(body):
    alike = [kind for kind, resource in SERVED.items() if resource.kind == body["kind"]]
    return next((kind for kind in alike if kind.api_version == body.get("apiVersion")), alike[0])


def copied(value):
    return orjson.loads(orjson.dumps(value))


@functools.cache
def selector(kind, namespace=None, labels="", fields=""):
    """A function that says whether an object is selected."""
    tests = [_label_test(term.strip()) for term in re.findall(r"(?:\([^)]*\)|[^,])+", labels)]
    tests += [_field_test(kind, term) for term in re.findall(r"(?:\\.|[^,])+", fields)]
    return lambda body: namespace in (None, body["metadata"].get("namespace")) and all(test(body) for test in tests)


def _label_test(term):
    found = re.fullmatch(r"(!?)([\w./-]+)(?:\s*(==?|!=| in | notin )\s*\(?([\w.,\s-]*)\)?)?", term)
    if found is None:
        raise ApiError(400, f"unable to parse requirement: {term}")
    absent, key, operator, values = found.groups()
    if operator is None:
        return lambda body: (key in body["metadata"].get("labels", {})) != bool(absent)
    values, negated = {value.strip() for value in values.split(",")}, operator in ("!=", " notin ")
    return lambda body: (body["metadata"].get("labels", {}).get(key) in values) != negated


def _field_test(kind, term):
    path, operator, value = re.split("(!=|==?)", term, maxsplit=1)
    if path not in ("metadata.name", "metadata.namespace", *SERVED[kind].fields):
        raise ApiError(400, f"field label not supported: {path}")
    value, parts = re.sub(r"\\(.)", r"\1", value), path.split(".")

    def test(body):
        found = functools.reduce(lambda above, part: (above or {}).get(part), parts, body)
        return ((found or "") == value) != (operator == "!=")

    return test


_MERGE_KEYS = {"schedulingGates": "name", "conditions": "type", "ownerReferences": "uid", "ports": "port"}


def patched(old, patch, strategic=False):
    """Applies a JSON merge patch, or a strategic one."""
    if not isinstance(patch, dict):
        return patch
    new = dict(old) if isinstance(old, dict) else {}
    for key, value in patch.items():
        if strategic and key.startswith("$"):
            directive, _, field = key.partition("/")
            assert directive == "$deleteFromPrimitiveList", f"the harness does not know the directive {key}"
            new[field] = [item for item in new.get(field, ()) if item not in value]
        elif value is None:
            new.pop(key, None)
        elif strategic and key in _MERGE_KEYS:
            new[key] = _merged_list(new.get(key, ()), value, _MERGE_KEYS[key])
        elif strategic and key == "finalizers":
            new[key] = list(dict.fromkeys([*new.get(key, ()), *value]))
        else:
            new[key] = patched(new.get(key), value, strategic)
    return new


def _merged_list(old, patch, key):
    items = {item[key]: item for item in old}
    for item in patch:
        if item.get("$patch") == "delete":
            items.pop(item[key], None)
        else:
            items[item[key]] = patched(items.get(item[key]), item, strategic=True)
    return list(items.values())


_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?")


def validate(kind, new, old=None):
    if problem := next(_problems(kind, new, old), None):
        raise ApiError(422, f'{new["kind"]} "{new["metadata"]["name"]}" is invalid: {problem}')


def _problems(kind, new, old):
    metadata = new["metadata"]
    if not _NAME.fullmatch(metadata["name"]) or len(metadata["name"]) > (63 if kind == kinds.SERVICE else MAX_NAME):
        yield "metadata.name: Invalid value"
    for key, value in metadata.get("labels", {}).items():
        if not _LABEL_VALUE.fullmatch(value):
            yield f"metadata.labels: Invalid value of {key}"
    if old is None:
        return
    if metadata["uid"] != old["metadata"]["uid"]:
        yield "metadata.uid: field is immutable"
    added = set(metadata.get("finalizers", ())) - set(old["metadata"].get("finalizers", ()))
    if added and "deletionTimestamp" in metadata:
        yield "metadata.finalizers: no new finalizers can be added if the object is being deleted"
    if kind == kinds.CHUNK and new["spec"] != old["spec"]:
        yield "a chunk cannot be changed"
    if kind == kinds.SERVICE and new["spec"]["clusterIP"] != old["spec"]["clusterIP"]:
        yield "spec.clusterIP: may not change once set"
    if kind == kinds.POD:
        yield from _pod_problems(new["spec"], old["spec"])


def _pod_problems(new, old):
    gates = old.get("schedulingGates", ())
    if any(gate not in gates for gate in new.get("schedulingGates", ())):
        yield "spec.schedulingGates: only deletion is allowed"
    mutable = {"schedulingGates", "tolerations", *(("affinity", "nodeSelector") if gates else ())}
    for field in (new.keys() | old.keys()) - mutable:
        if new.get(field) != old.get(field):
            yield f"spec.{field}: pod updates may not change this field"
