"""The files that `a5ctl plan` reads. The API server has not checked them, so these models do."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import pydantic
from pydantic.alias_generators import to_camel

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import RankTable
from a5_operator.api.settings import Placement
from a5_operator.errors import UserError, listed, quoted
from a5_operator.placement import nodes, occupancy
from a5_operator.placement.request import Request
from a5_operator.workloads import gang, job, needs, pods

_QUANTITY = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2}|[numkMGTPE]|[KMGTPE]i)?")


def _quantity(text: str) -> str:
    if not _QUANTITY.fullmatch(text):
        raise ValueError("should be a quantity such as 8, 500m or 64Gi")
    return text


Quantity = Annotated[str, pydantic.AfterValidator(_quantity)]


def _one_of(*choices: str) -> pydantic.BeforeValidator:
    def spelt(value: object) -> str:
        for choice in choices:
            if choice.casefold() == str(value).strip().casefold():
                return choice
        raise ValueError("should be one of " + ", ".join(filter(None, choices)))

    return pydantic.BeforeValidator(spelt)


_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")


class _Part(documents.Lenient):
    model_config = pydantic.ConfigDict(alias_generator=to_camel)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _tidy(cls, value: Any) -> Any:
        """Null is absent. A key in the wrong case would be ignored here, and refused by the API server."""
        if not isinstance(value, dict):
            return value
        known = {(field.alias or name).casefold(): field.alias for name, field in cls.model_fields.items()}
        for key in value:
            if (right := known.get(str(key).strip().casefold(), key)) != key:
                raise ValueError(f"the key {quoted(key)} should be spelt {right}")
        return {key: item for key, item in value.items() if item is not None}


class _Owner(_Part):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False


class _Metadata(_Part):
    name: str = ""
    namespace: str | None = None
    uid: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    owner_references: tuple[_Owner, ...] = ()


class _Requirement(_Part):
    key: str
    operator: Annotated[str, _one_of("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")]
    values: tuple[str, ...] = ()


class _Selector(_Part):
    match_labels: dict[str, str] | None = None
    match_expressions: tuple[_Requirement, ...] | None = None
    match_fields: tuple[_Requirement, ...] | None = None


class _NodeTerms(_Part):
    node_selector_terms: tuple[_Selector, ...]


class _NodeAffinity(_Part):
    required: _NodeTerms | None = pydantic.Field(None, alias=needs.REQUIRED)


class _PodTerm(_Part):
    topology_key: str
    label_selector: _Selector | None = None
    namespace_selector: _Selector | None = None
    namespaces: tuple[str, ...] = ()


class _AntiAffinity(_Part):
    required: tuple[_PodTerm, ...] = pydantic.Field((), alias=needs.REQUIRED)


class _Affinity(_Part):
    node_affinity: _NodeAffinity | None = None
    pod_anti_affinity: _AntiAffinity | None = None


class _Toleration(_Part):
    key: str = ""
    operator: Annotated[str, _one_of("Equal", "Exists", "")] = "Equal"
    value: str = ""
    effect: Annotated[str, _one_of(*_EFFECTS, "")] = ""


class _Resources(_Part):
    requests: dict[str, Quantity] | None = None
    limits: dict[str, Quantity] | None = None

    @pydantic.field_validator("requests", "limits")
    @classmethod
    def _whole_npus(cls, amounts: dict[str, str]) -> dict[str, str]:
        if not re.fullmatch(r"[0-9]+(\.0*)?", amounts.get(keys.RESOURCE, "0")):
            raise ValueError(f"{keys.RESOURCE} should be a whole number")
        return amounts


class _Port(_Part):
    container_port: int = pydantic.Field(ge=1, le=65535)
    host_port: int = pydantic.Field(0, ge=0, le=65535)
    protocol: Annotated[str, _one_of("TCP", "UDP", "SCTP")] = "TCP"


class _SecurityContext(_Part):
    privileged: bool = False


class _Container(_Part):
    resources: _Resources | None = None
    ports: tuple[_Port, ...] = ()
    restart_policy: str | None = None
    security_context: _SecurityContext | None = None


class _PodSpec(_Part):
    containers: tuple[_Container, ...]
    init_containers: tuple[_Container, ...] = ()
    node_name: str | None = None
    scheduler_name: str | None = None
    node_selector: dict[str, str] | None = None
    affinity: _Affinity | None = None
    tolerations: tuple[_Toleration, ...] = ()
    resources: _Resources | None = None
    overhead: dict[str, Quantity] | None = None
    host_network: bool = False


class _PodStatus(_Part):
    phase: Annotated[str, _one_of("Pending", "Running", "Succeeded", "Failed", "Unknown")] = "Pending"


class _Pod(_Part):
    metadata: _Metadata = _Metadata()
    spec: _PodSpec
    status: _PodStatus = _PodStatus()


class _JobSpec(_Part):
    template: _Pod
    completion_mode: Annotated[str, _one_of("Indexed", "NonIndexed")] = "NonIndexed"
    completions: int | None = pydantic.Field(None, ge=1)
    parallelism: int = pydantic.Field(1, ge=1)


class _Job(_Part):
    metadata: _Metadata = _Metadata()
    spec: _JobSpec


class _Taint(_Part):
    key: str
    value: str = ""
    effect: Annotated[str, _one_of(*_EFFECTS)]


class _NodeSpec(_Part):
    unschedulable: bool = False
    taints: tuple[_Taint, ...] = ()


class _Condition(_Part):
    type: Annotated[str, pydantic.AfterValidator(str.capitalize)]
    status: Annotated[str, _one_of("True", "False", "Unknown")]


class _NodeStatus(_Part):
    allocatable: dict[str, Quantity] | None = None
    conditions: tuple[_Condition, ...] = ()


class _Node(_Part):
    metadata: _Metadata
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


class _Named(_Part):
    metadata: _Metadata


def _checked(model: type[pydantic.BaseModel], item: Json) -> Json:
    try:
        return documents.validate(model, item).model_dump(mode="json", by_alias=True, exclude_none=True)
    except UserError as error:
        name = item["metadata"].get("name") if isinstance(item.get("metadata"), dict) else None
        raise UserError(f"{documents.kind_of(item)} {quoted(name or '')}: {error}") from None


def cluster(items: Iterable[Json]) -> occupancy.Cluster:
    """From Nodes and NPUNodes, and any Pods and RankTables that are there too."""
    machines, views, found_pods, tables = {}, [], [], []
    for number, item in enumerate(items):
        match documents.kind_of(item):
            case "node":
                machine = nodes.parse_node(_checked(_Node, item))
                if not machine.name or machine.name in machines:
                    raise UserError(f"each Node needs a metadata.name of its own, found {quoted(machine.name)}")
                machines[machine.name] = machine
            case "npunode":
                views.append(nodes.parse_npu_node(item | _checked(_Named, item)))
            case "pod":
                pod = _checked(_Pod, item)
                pod["metadata"] = {"namespace": "default", "uid": str(number)} | pod["metadata"]
                found_pods.append(pods.parse(pod))
            case "ranktable":
                tables.append(occupancy.parse_table(_checked(RankTable, item) | _checked(_Named, item)))
            case kind if not kind or kind.endswith("list"):
                raise UserError(f"item {number} must be one object with a kind, found kind {quoted(item.get('kind'))}")
    if not machines or not views:
        raise UserError("needs Nodes and NPUNodes, as `a5ctl simulate` or `kubectl get nodes,npunodes -o json` gives")
    return occupancy.cluster(machines.values(), views, found_pods, tables)


class Manifest(NamedTuple):
    request: Request
    """Its blocks are not yet checked, since flags may still change the job's size."""
    unplaced: str | None
    """Why the operator would not place this job."""


def manifest(items: Iterable[Json], namespace: str) -> Manifest:
    """From the one Job in a file."""
    found = list(items)
    jobs = [item for item in found if documents.kind_of(item) == "job" and "volcano" not in str(item.get("apiVersion"))]
    if len(jobs) != 1:
        kinds = listed([quoted(item.get("kind")) for item in found]) or "nothing"
        raise UserError(f"should hold one batch/v1 Job, found {kinds}")
    workload = _checked(_Job, jobs[0])
    metadata, spec = workload["metadata"], workload["spec"]
    metadata.setdefault("namespace", namespace)
    size = spec.get("completions", spec["parallelism"])
    pod, settings = job.template_pod(workload), gang.settings_of([spec["template"]["metadata"], metadata])
    if not pod.npus:
        raise UserError(f"Job {quoted(metadata['name'])}: no container has {keys.RESOURCE} in resources.limits")
    unplaced = job.shape_problem(spec, size)
    if not pod.managed:
        unplaced = f'Its pod template lacks the label {keys.MANAGED}: "true".'
    elif settings.placement is Placement.OFF or pod.scheduler != pods.STOCK_SCHEDULER:
        unplaced = "It has placement off, or another scheduler."
    request = Request(size, pod.needs, settings, pod.one_per_node, namespace=pod.namespace, labels=pod.labels)
    return Manifest(request, unplaced)
