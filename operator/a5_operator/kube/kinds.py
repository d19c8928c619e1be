"""The resources that we read and write."""

from typing import NamedTuple
from urllib.parse import quote

from a5_operator.api import keys


class Kind(NamedTuple):
    api_version: str
    plural: str

    @property
    def group_path(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"

    def path(self, namespace: str | None = None, name: str | None = None, subresource: str | None = None) -> str:
        parts = [*(("namespaces", namespace) if namespace else ()), self.plural, name, subresource]
        return "/".join([self.group_path, *(quote(part, safe="") for part in parts if part)])


POD = Kind("v1", "pods")
NODE = Kind("v1", "nodes")
EVENT = Kind("v1", "events")
SERVICE = Kind("v1", "services")
CONFIG_MAP = Kind("v1", "configmaps")
SECRET = Kind("v1", "secrets")
NAMESPACE = Kind("v1", "namespaces")
CLAIM = Kind("v1", "persistentvolumeclaims")
VOLUME = Kind("v1", "persistentvolumes")
STORAGE_CLASS = Kind("storage.k8s.io/v1", "storageclasses")
RESOURCE_QUOTA = Kind("v1", "resourcequotas")
JOB = Kind("batch/v1", "jobs")
DISRUPTION_BUDGET = Kind("policy/v1", "poddisruptionbudgets")
LEASE = Kind("coordination.k8s.io/v1", "leases")
MUTATING_WEBHOOKS = Kind("admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations")
VALIDATING_WEBHOOKS = Kind("admissionregistration.k8s.io/v1", "validatingwebhookconfigurations")
NPU_NODE = Kind(keys.API_VERSION, "npunodes")
RANK_TABLE = Kind(keys.API_VERSION, "ranktables")
RESOURCE_CLAIM = Kind("resource.k8s.io/v1", "resourceclaims")
RESOURCE_CLAIM_TEMPLATE = Kind("resource.k8s.io/v1", "resourceclaimtemplates")
RESOURCE_SLICE = Kind("resource.k8s.io/v1", "resourceslices")
NETWORK_FAULT = Kind(keys.API_VERSION, "networkfaults")
CHUNK = Kind(keys.API_VERSION, "ranktablechunks")
SUPERVISOR_REPORT = Kind(keys.API_VERSION, "supervisorreports")
