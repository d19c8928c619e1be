"""The types of the parts of a pod template that we read. The API server checks the rest when a pod is made."""

from typing import Generic, TypeVar

import pydantic
from pydantic.alias_generators import to_camel

from a5_operator.api.meta import Json

T = TypeVar("T")


class _Part(pydantic.BaseModel):
    # Strict, because pods are made from the template as it is written.
    model_config = pydantic.ConfigDict(strict=True, alias_generator=to_camel)


class _Named(_Part):
    name: str


class _Port(_Part):
    container_port: int = pydantic.Field(ge=1, le=65535)
    name: str = ""
    protocol: str = ""


class _Mount(_Named):
    mount_path: str


class _Resources(_Part):
    limits: Json = {}
    requests: Json = {}


class _Container(_Named):
    image: str = ""
    env: list[_Named] = []
    ports: list[_Port] = []
    volume_mounts: list[_Mount] = []
    resources: _Resources = _Resources()
    security_context: Json = {}


class _Requirement(_Part):
    key: str
    operator: str
    values: list[str] = []


class _Selector(_Part):
    match_labels: dict[str, str] = {}
    match_expressions: list[_Requirement] = []
    match_fields: list[_Requirement] = []


class _NodeTerms(_Part):
    node_selector_terms: list[_Selector] = []


class _PodTerm(_Part):
    label_selector: _Selector | None = None
    namespaces: list[str] = []


class _Rules(_Part, Generic[T]):
    required_during_scheduling_ignored_during_execution: T | None = None


class _Affinity(_Part):
    node_affinity: _Rules[_NodeTerms] | None = None
    pod_anti_affinity: _Rules[list[_PodTerm]] | None = None


class _PodSpec(_Part):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    volumes: list[_Named] = []
    scheduling_gates: list[_Named] = []
    affinity: _Affinity | None = None
    node_selector: dict[str, str] = {}
    tolerations: list[Json] = []
    resources: _Resources = _Resources()
    overhead: Json = {}
    host_network: bool = False
    scheduler_name: str = ""


class _Metadata(_Part):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Template(_Part):
    metadata: _Metadata | None = None
    spec: _PodSpec


class _Replica(_Part):
    template: _Template


class _Spec(_Part):
    replica_specs: dict[str, _Replica] = {}


class Templates(_Part):
    """A whole job, so that an error has the field's whole path."""

    spec: _Spec
