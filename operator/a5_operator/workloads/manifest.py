"""The parts of a manifest that we read. No API server has checked a file, or a custom resource's pod template."""

import re
from typing import Annotated, Any

import pydantic
from pydantic.alias_generators import to_camel

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import quoted
from a5_operator.workloads import terms
from a5_operator.workloads.needs import RESOLVED_REQUESTS

_QUANTITY = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2}|[numkMGTPE]|[KMGTPE]i)?")


def _quantity(text: str) -> str:
    if not _QUANTITY.fullmatch(text):
        raise ValueError("should be a quantity such as 8, 500m or 64Gi")
    return text


Quantity = Annotated[str, pydantic.AfterValidator(_quantity)]


def one_of(*choices: str) -> pydantic.BeforeValidator:
    def spelt(value: object) -> str:
        for choice in choices:
            if choice.casefold() == str(value).strip().casefold():
                return choice
        raise ValueError("should be one of " + ", ".join(filter(None, choices)))

    return pydantic.BeforeValidator(spelt)


EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")


class Part(documents.Lenient):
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

    def json_object(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class _Owner(Part):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False


class Metadata(Part):
    name: str = ""
    namespace: str | None = None
    uid: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    owner_references: tuple[_Owner, ...] = ()


class _Requirement(Part):
    key: str
    operator: Annotated[str, one_of("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")]
    values: tuple[str, ...] = ()


class Selector(Part):
    match_labels: dict[str, str] | None = None
    match_expressions: tuple[_Requirement, ...] | None = None
    match_fields: tuple[_Requirement, ...] | None = None


class NodeTerms(Part):
    node_selector_terms: tuple[Selector, ...]


class _PreferredNodes(Part):
    weight: int
    preference: Selector


class _NodeAffinity(Part):
    required: NodeTerms | None = pydantic.Field(None, alias=terms.REQUIRED)
    preferred: tuple[_PreferredNodes, ...] | None = pydantic.Field(None, alias=terms.PREFERRED)


class _OverPods(Part):
    topology_key: str
    label_selector: Selector | None = None
    match_label_keys: tuple[str, ...] | None = None


class _PodTerm(_OverPods):
    mismatch_label_keys: tuple[str, ...] | None = None
    namespace_selector: Selector | None = None
    namespaces: tuple[str, ...] = ()


class _PreferredPods(Part):
    weight: int
    pod_affinity_term: _PodTerm


class _PodAffinity(Part):
    required: tuple[_PodTerm, ...] = pydantic.Field((), alias=terms.REQUIRED)
    preferred: tuple[_PreferredPods, ...] | None = pydantic.Field(None, alias=terms.PREFERRED)


class _Affinity(Part):
    node_affinity: _NodeAffinity | None = None
    pod_affinity: _PodAffinity | None = None
    pod_anti_affinity: _PodAffinity | None = None


class _Spread(_OverPods):
    max_skew: int = pydantic.Field(ge=1)
    when_unsatisfiable: Annotated[str, one_of("DoNotSchedule", "ScheduleAnyway")]
    min_domains: int | None = None
    node_affinity_policy: Annotated[str, one_of("Honor", "Ignore")] | None = None
    node_taints_policy: Annotated[str, one_of("Honor", "Ignore")] | None = None


class _Toleration(Part):
    key: str = ""
    operator: Annotated[str, one_of("Equal", "Exists", "Gt", "Lt", "")] = "Equal"
    value: str = ""
    effect: Annotated[str, one_of(*EFFECTS, "")] = ""


class _ClaimUse(Part):
    name: str
    request: str | None = None
    resolved: tuple[tuple[pydantic.PositiveInt, int | None], ...] | None = pydantic.Field(None, alias=RESOLVED_REQUESTS)


class Resources(Part):
    claims: tuple[_ClaimUse, ...] | None = None
    requests: dict[str, Quantity] | None = None
    limits: dict[str, Quantity] | None = None

    @pydantic.field_validator("requests", "limits")
    @classmethod
    def _whole_npus(cls, amounts: dict[str, str]) -> dict[str, str]:
        if not re.fullmatch(r"[0-9]+(\.0*)?", amounts.get(keys.RESOURCE, "0")):
            raise ValueError(f"{keys.RESOURCE} should be a whole number")
        return amounts


class _Port(Part):
    container_port: int = pydantic.Field(ge=1, le=65535)
    host_port: int = pydantic.Field(0, ge=0, le=65535)
    host_ip: str | None = pydantic.Field(None, alias="hostIP")
    protocol: Annotated[str, one_of("TCP", "UDP", "SCTP")] = "TCP"


class _SecurityContext(Part):
    privileged: bool = False


class _Named(Part):
    name: str


class _Mount(Part):
    name: str
    mount_path: pydantic.StrictStr


class _Variable(_Named):
    value: Any = None


class _ClaimSource(Part):
    claim_name: str


class _Volume(Part):
    name: str
    config_map: _Named | None = None
    persistent_volume_claim: _ClaimSource | None = None


class _Container(Part):
    name: str = ""
    command: tuple[str, ...] = ()
    env: tuple[_Variable, ...] = ()
    volume_mounts: tuple[_Mount, ...] = ()
    resources: Resources | None = None
    ports: tuple[_Port, ...] = ()
    restart_policy: str | None = None
    security_context: _SecurityContext | None = None


class _PodClaim(_Named):
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class _PodSpec(Part):
    containers: tuple[_Container, ...]
    init_containers: tuple[_Container, ...] = ()
    node_name: str | None = None
    scheduler_name: str | None = None
    node_selector: dict[str, str] | None = None
    affinity: _Affinity | None = None
    topology_spread_constraints: tuple[_Spread, ...] | None = None
    tolerations: tuple[_Toleration, ...] = ()
    resources: Resources | None = None
    overhead: dict[str, Quantity] | None = None
    host_network: bool = False
    priority_class_name: str | None = None
    restart_policy: str | None = None
    active_deadline_seconds: int | None = None
    volumes: tuple[_Volume, ...] = ()
    resource_claims: tuple[_PodClaim, ...] | None = None


class _PodStatus(Part):
    phase: Annotated[str, one_of("Pending", "Running", "Succeeded", "Failed", "Unknown")] = "Pending"


class Pod(Part):
    """Or a pod template."""

    metadata: Metadata = Metadata()
    spec: _PodSpec
    status: _PodStatus = _PodStatus()


class Condition(Part):
    type: str
    status: Annotated[str, one_of("True", "False", "Unknown")]


class Status(Part):
    conditions: tuple[Condition, ...] = ()

    def outcome(self, succeeded: tuple[str, ...], failed: tuple[str, ...]) -> str | None:
        """The arguments are the types of condition that end a workload."""
        holding = {found.type for found in self.conditions if found.status == "True"}
        return "failed" if holding & set(failed) else "succeeded" if holding & set(succeeded) else None


Count = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
