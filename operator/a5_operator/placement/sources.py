"""The files that `a5ctl plan` reads. The API server has not checked them, so these models do."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import pydantic
from pydantic.alias_generators import to_camel

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.errors import UserError, listed, quoted
from a5_operator.placement import nodes, occupancy
from a5_operator.placement.hosts import Host
from a5_operator.placement.request import Request
from a5_operator.workloads import job, needs, pods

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
    def _null_is_absent(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


class _Owner(_Part):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False


class _Metadata(_Part):
    name: str = ""
    namespace: str | None = None
    uid: str = ""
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


class _Port(_Part):
    container_port: int
    host_port: int = 0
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
    completions: int = pydantic.Field(1, ge=1)
    parallelism: int = 1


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
    status: Annotated[Literal["True", "False", "Unknown"], _one_of("True", "False", "Unknown")]


class _NodeStatus(_Part):
    allocatable: dict[str, Quantity] | None = None
    conditions: tuple[_Condition, ...] = ()


class _Node(_Part):
    metadata: _Metadata
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


class _Named(_Part):
    metadata: _Metadata


def _checked(model: type[_Part], item: Json) -> Json:
    try:
        return documents.validate(model, item).model_dump(mode="json", by_alias=True, exclude_none=True)
    except UserError as error:
        name = item["metadata"].get("name") if isinstance(item.get("metadata"), dict) else None
        raise UserError(f"{documents.kind_of(item)} {quoted(name or '')}: {error}") from None


def cluster(items: Iterable[Json]) -> list[Host]:
    """From Nodes and NPUNodes, and any Pods and RankTables that are there too."""
    machines, npu_nodes, found_pods, promises = {}, {}, [], []
    for number, item in enumerate(items):
        match documents.kind_of(item):
            case "node":
                machine = nodes.parse_node(_checked(_Node, item))
                if not machine.name or machine.name in machines:
                    raise UserError(f"each Node needs a metadata.name of its own, found {quoted(machine.name)}")
                machines[machine.name] = machine
            case "npunode":
                view = nodes.parse_npu_node(item | _checked(_Named, item))
                npu_nodes[view.fabric.name] = view
            case "pod":
                pod = _checked(_Pod, item)
                pod["metadata"] = (
                    {"namespace": "default"} | pod["metadata"] | {"uid": pod["metadata"]["uid"] or str(number)}
                )
                found_pods.append(pods.parse(pod))
            case "ranktable":
                promises.append(occupancy.parse_table(item | _checked(_Named, item)).promise)
    if not machines or not npu_nodes:
        raise UserError("needs Nodes and NPUNodes, as `a5ctl simulate` or `kubectl get nodes,npunodes -o json` gives")
    return occupancy.survey(machines.values(), npu_nodes, found_pods, filter(None, promises))


def request(items: Iterable[Json], namespace: str) -> Request:
    """From the one Job in a manifest."""
    found = list(items)
    jobs = [item for item in found if documents.kind_of(item) == "job" and "volcano" not in str(item.get("apiVersion"))]
    if len(jobs) != 1:
        kinds = listed([quoted(item.get("kind")) for item in found]) or "nothing"
        raise UserError(f"should hold one batch/v1 Job, found {kinds}")
    workload = _checked(_Job, jobs[0])
    workload["metadata"].setdefault("namespace", namespace)
    gang, pod = job.gang_of(workload), job.template_pod(workload)
    if gang.problem is not None:
        raise UserError(f"Job {quoted(gang.name)}: {gang.problem}")
    if not pod.npus:
        raise UserError(f"Job {quoted(gang.name)}: no container has huawei.com/npu in resources.limits")
    return Request(gang.size, pod.needs, gang.settings, pod.one_per_node)
