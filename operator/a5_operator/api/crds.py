"""Prints the chart's CustomResourceDefinitions, made from the models. `make generate` runs it."""

import yaml

from a5_operator.api import keys
from a5_operator.api.meta import Json, Model
from a5_operator.api.network import NetworkFault, NetworkFaultSpec, NPUProbe
from a5_operator.api.npunode import NPUNode
from a5_operator.api.ranktable import RankTable, RankTableChunk
from a5_operator.api.supervisors import SupervisorReport


def _column(name: str, path: str, kind: str = "string", wide: bool = False) -> Json:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def _of_condition(kind: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{field}'


_AGE = _column("Age", ".metadata.creationTimestamp", "date")
_NPU_NODE_COLUMNS = [
    _column("Status", _of_condition("Ready", "reason")),
    _column("Product", ".status.product"),
    _column("NPUs", ".status.summary.npus", "integer"),
    _column("Healthy", ".status.summary.healthy", "integer"),
    _column("Used", ".status.summary.allocated", "integer"),
    _column("SuperPod", ".status.superPodId", "integer"),
    _column("Rack", ".status.rackId", "integer"),
    _column("Networks", ".status.summary.networks"),
    _column("Problem", '.status.conditions[?(@.status=="False")].reason'),
    _AGE,
    _column("Chip", ".status.chip.name", wide=True),
    _column("SoC", ".status.chip.soc", wide=True),
    _column("Driver", ".status.driver.version", wide=True),
    _column("Message", '.status.conditions[?(@.status=="False")].message', wide=True),
]
_RANK_TABLE_COLUMNS = [
    _column("Phase", ".status.summary.phase"),
    _column("Reason", ".status.summary.reason"),
    _column("Pods", ".spec.pods", "integer"),
    _column("Ranks", ".status.ranks", "integer"),
    _column("Racks", ".status.plan.racks", "integer"),
    _column("SuperPods", ".status.plan.superPods", "integer"),
    _column("Scale-out", ".status.scaleOut"),
    _column("Generation", ".status.generation", "integer"),
    _AGE,
    _column("Failure", ".status.summary.failure", wide=True),
    _column("Attempt", ".status.attempt.number", "integer", wide=True),
    _column("Bytes", ".status.size", "integer", wide=True),
    _column("Message", _of_condition("Ready", "message"), wide=True),
]
_PROBE_COLUMNS = [_column("Status", ".status.summary"), dict(_AGE)]
_FAULT_COLUMNS = [
    _column("Network", ".spec.network"),
    _column("Scope", ".spec.scope"),
    _column("Suspect", ".spec.suspect"),
    dict(_AGE),
    _column("Message", ".spec.message", wide=True),
]


def _structural(schema: Json, definitions: Json) -> Json:
    """Kubernetes takes no references, and an optional field is absent, not null."""
    own = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "title", "default")}
    if "anyOf" in schema:
        (only,) = (option for option in schema["anyOf"] if option != {"type": "null"})
        return _structural(only, definitions) | own
    if "$ref" in schema:
        return _structural(definitions[schema["$ref"].rpartition("/")[2]], definitions) | own
    if "properties" in own:
        own["properties"] = {name: _structural(part, definitions) for name, part in own["properties"].items()}
    for key in ("items", "additionalProperties"):
        if key in own:
            own[key] = _structural(own[key], definitions)
    if schema.get("items") == {"$ref": "#/$defs/Condition"}:
        own |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    return own


def _definition(model: type[Model], scope: str, columns: list[Json]) -> Json:
    schema = model.model_json_schema()
    schema = _structural(schema, schema.pop("$defs"))
    schema["properties"] |= {"metadata": {"type": "object"}}
    schema["properties"] |= {"apiVersion": {"type": "string"}, "kind": {"type": "string"}}
    version = {"name": keys.VERSION, "served": True, "storage": True, "additionalPrinterColumns": columns}
    if "status" in schema["properties"]:
        version["subresources"] = {"status": {}}
    singular = model.__name__.lower()
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{singular}s.{keys.GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": keys.GROUP,
            "scope": scope,
            "names": {"kind": model.__name__, "singular": singular, "plural": f"{singular}s"},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }


def _network_fault() -> Json:
    """A printer column shows only what is stored, so the API server fills in the scope that an admin leaves out."""
    definition = _definition(NetworkFault, "Cluster", _FAULT_COLUMNS)
    spec = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    spec["properties"]["scope"]["default"] = str(NetworkFaultSpec.model_fields["scope"].default)
    return definition


def render() -> str:
    definitions = [
        _definition(NPUNode, "Cluster", _NPU_NODE_COLUMNS),
        _definition(RankTable, "Namespaced", _RANK_TABLE_COLUMNS),
        _definition(RankTableChunk, "Namespaced", [dict(_AGE)]),
        _definition(NPUProbe, "Cluster", _PROBE_COLUMNS),
        _network_fault(),
        _definition(SupervisorReport, "Cluster", [dict(_AGE)]),
    ]
    header = "# Written by `make generate` from the models in a5_operator.api. Do not edit.\n"
    return header + yaml.safe_dump_all(definitions, sort_keys=False, width=110)


if __name__ == "__main__":
    print(render(), end="")
