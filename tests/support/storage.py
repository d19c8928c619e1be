"""Claims, volumes and storage classes for tests."""

from a5_operator.workloads.selectors import HOSTNAME

_ALIKE = {"accessModes": ["ReadWriteOnce"], "storageClassName": "scratch"}


def volume(name, node=None, size="1Gi", labels=None):
    spec = _ALIKE | {"capacity": {"storage": size}, "hostPath": {"path": "/data"}}
    if node:
        terms = [{"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [node]}]}]
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}}
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}


def claim(name, volume_name="", size="1Gi"):
    spec = _ALIKE | {"resources": {"requests": {"storage": size}}, "volumeName": volume_name}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def storage_class(**fields):
    waiting = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
    return (
        {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "scratch"}} | waiting | fields
    )


def mounting(*claims):
    return {"volumes": [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]}
