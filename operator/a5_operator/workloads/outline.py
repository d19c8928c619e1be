"""Finds the labels, annotations and pod templates in an object of any kind. The object may be malformed."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import quoted
from a5_operator.workloads import adapters
from a5_operator.workloads.info import group_of
from a5_operator.workloads.needs import RESOLVED_REQUESTS

LABELS, ANNOTATIONS = FIELDS = ("labels", "annotations")
RAY, TRAINER = "ray.io", "trainer.kubeflow.org"
_MAX_DEPTH = 12
"""A pod template in a TrainJob's runtimePatches is the deepest that we know, at 11."""
_PARTIAL_TEMPLATE = re.compile(r"(replicatedJobs\[\d+\]\.template\.spec\.template|podTemplateOverrides\[\d+\])$")


class WorkloadKind(NamedTuple):
    api_version: str
    kind: str
    plural: str


POD = WorkloadKind("v1", "Pod", "pods")
REPLICA_SET = WorkloadKind("apps/v1", "ReplicaSet", "replicasets")
DAEMON_SET = WorkloadKind("apps/v1", "DaemonSet", "daemonsets")
CRON_JOB = WorkloadKind("batch/v1", "CronJob", "cronjobs")
JOB_SET = WorkloadKind("jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets")
VOLCANO_JOB = WorkloadKind("batch.volcano.sh/v1alpha1", "Job", "jobs")
ASCEND_JOB = WorkloadKind("mindxdl.gitee.com/v1", "AscendJob", "ascendjobs")
TRAIN_JOB = WorkloadKind(f"{TRAINER}/v1alpha1", "TrainJob", "trainjobs")
RUNTIME = WorkloadKind(f"{TRAINER}/v1alpha1", "TrainingRuntime", "trainingruntimes")
CLUSTER_RUNTIME = WorkloadKind(f"{TRAINER}/v1alpha1", "ClusterTrainingRuntime", "clustertrainingruntimes")
KINDS = (
    *(POD, REPLICA_SET, DAEMON_SET, CRON_JOB),
    WorkloadKind("batch/v1", "Job", "jobs"),
    WorkloadKind("apps/v1", "Deployment", "deployments"),
    WorkloadKind("apps/v1", "StatefulSet", "statefulsets"),
    WorkloadKind("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "leaderworkersets"),
    WorkloadKind("kubeflow.org/v1", "PyTorchJob", "pytorchjobs"),
    WorkloadKind("kubeflow.org/v2beta1", "MPIJob", "mpijobs"),
    WorkloadKind(f"{RAY}/v1", "RayCluster", "rayclusters"),
    WorkloadKind(f"{RAY}/v1", "RayJob", "rayjobs"),
    WorkloadKind(f"{RAY}/v1", "RayService", "rayservices"),
    *(JOB_SET, VOLCANO_JOB, ASCEND_JOB, TRAIN_JOB, RUNTIME, CLUSTER_RUNTIME),
)
"""The kinds that `a5ctl doctor` lists, and whose updates the chart's webhook sees."""


def mapping(value: object, *path: str) -> Json:
    """The map at this path, or an empty one if something else is there."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def maps(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def kind_of(body: Json) -> WorkloadKind | None:
    """Takes an object or an owner reference. As in `adapters.of_manifest`, a file may lack the apiVersion."""
    kind, group = documents.kind_of(body), group_of(str(body.get("apiVersion", "")).strip().casefold())
    alike = (each for each in KINDS if each.kind.casefold() == kind)
    return next((each for each in alike if group in ("", group_of(each.api_version))), None)


def controller_of(body: Json) -> Json:
    owners = maps(mapping(body, "metadata").get("ownerReferences"))
    return next((owner for owner in owners if owner.get("controller")), {})


def is_copy(body: Json) -> bool:
    """Whether a workload of one of KINDS made this object. That workload is where to fix a mistake."""
    owner = kind_of(controller_of(body))
    # A LeaderWorkerSet's leader controls its workers' StatefulSet. A pod that makes pods is a controller of its own.
    return owner is not None and not (owner is POD and kind_of(body) is POD)


def asked_for(resources: object) -> Iterator[str]:
    for field in ("limits", "requests"):
        yield from (str(name) for name, amount in mapping(resources, field).items() if str(amount).strip() != "0")


def containers_of(spec: Json) -> list[Json]:
    return [*maps(spec.get("containers")), *maps(spec.get("initContainers"))]


def has_npus(spec: Json) -> bool:
    """A claim counts only once `pod_claims.resolved` has found NPUs in it."""
    asked = [mapping(container, "resources") for container in containers_of(spec)]
    is_claimed = any(use.get(RESOLVED_REQUESTS) for each in asked for use in maps(each.get("claims")))
    return is_claimed or any(keys.RESOURCE in asked_for(each) for each in asked)


@dataclass(frozen=True, eq=False)
class Place:
    """One `metadata` in an object."""

    path: str
    """Of the map that has the metadata, with a final dot. It is empty for the object itself."""
    labels: Mapping[str, object]
    annotations: Mapping[str, object]
    spec: Json
    is_pod: bool
    """It is a pod's or a pod template's."""

    def __getitem__(self, field: str) -> Mapping[str, object]:
        return self.labels if field == LABELS else self.annotations

    def field(self, name: str) -> str:
        return f"{self.path}metadata.{name}"

    @functools.cached_property
    def resources(self) -> list[str]:
        containers = containers_of(self.spec)
        return list(dict.fromkeys(name for each in containers for name in asked_for(each.get("resources"))))

    @functools.cached_property
    def has_npus(self) -> bool:
        return has_npus(self.spec)

    @property
    def has_shares(self) -> bool:
        return keys.SHARED_RESOURCE in self.resources

    @property
    def is_labelled(self) -> bool:
        return self.labels.get(keys.MANAGED) == "true"


class Outline:
    def __init__(self, body: Json) -> None:
        self.body = body
        self.kind = kind_of(body)
        self.places = list(self._walk(body, "", {}, 0))
        """Each pod template, after all that encloses it."""
        self.templates = [place for place in self.places if place.is_pod]

    @property
    def name(self) -> str:
        metadata, kind = mapping(self.body, "metadata"), self.body.get("kind") or "Object"
        name = quoted(metadata.get("name") or metadata.get("generateName") or "")
        return f"{self.kind.kind if self.kind else _word(kind)} {name}"

    @property
    def group(self) -> str:
        return group_of(self.kind.api_version) if self.kind else ""

    @property
    def has_adapter(self) -> bool:
        """Whether the operator knows which gang a pod of this kind belongs to."""
        return self.kind is CRON_JOB or self.group in (RAY, TRAINER) or adapters.of_manifest(self.body) is not None

    @functools.cached_property
    def workload(self) -> Place | None:
        """The metadata above the pod templates whose settings count."""
        paths = {CRON_JOB: "spec.jobTemplate.", RUNTIME: "spec.template.", CLUSTER_RUNTIME: "spec.template."}
        path = paths.get(self.kind, "") if self.kind else ""
        return next((place for place in self.places if place.path == path and self.has_adapter), None)

    def _walk(self, value: object, path: str, parent: Json, depth: int) -> Iterator[Place]:
        if depth > _MAX_DEPTH:
            return
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from self._walk(item, f"{path[:-1]}[{index}].", {}, depth + 1)
        if not isinstance(value, dict):
            return
        spec = mapping(value, "spec")
        is_pod = "containers" in spec or (self.group == TRAINER and bool(_PARTIAL_TEMPLATE.search(path[:-1])))
        inner = () if is_pod else value.items() if path else [("spec", spec)]
        below = [place for key, item in inner for place in self._walk(item, f"{path}{_word(key)}.", value, depth + 1)]
        is_holder = not path or path.lower().endswith("template.")
        if is_pod or (is_holder and (below or self.kind is TRAIN_JOB or (self.kind and not path))):
            labels, annotations = (mapping(value, "metadata", field) for field in FIELDS)
            # KubeRay adds a group's own labels to its pods.
            added = mapping(parent, LABELS) if is_pod and self.group == RAY else {}
            yield Place(path, labels | added, annotations, spec, is_pod)
        yield from below


def _word(key: object) -> str:
    return key if isinstance(key, str) and re.fullmatch("[A-Za-z0-9_-]{1,63}", key) else quoted(key)
