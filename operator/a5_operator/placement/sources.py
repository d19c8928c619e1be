"""The files that `a5ctl plan` reads. The API server has not checked them, so models do."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

import pydantic

from a5_operator import documents
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.network import NetworkFault
from a5_operator.api.ranktable import RankTable
from a5_operator.api.settings import Placement
from a5_operator.errors import UserError, listed, quoted
from a5_operator.placement import nodes, occupancy, request
from a5_operator.placement.request import Request
from a5_operator.workloads import adapters, affinity, gang, mindcluster, pods, settings
from a5_operator.workloads.manifest import EFFECTS, Metadata, Part, Pod, Quantity, one_of
from a5_operator.workloads.shape import Role


class _Taint(Part):
    key: str
    value: str = ""
    effect: Annotated[str, one_of(*EFFECTS)]


class _NodeSpec(Part):
    unschedulable: bool = False
    taints: tuple[_Taint, ...] = ()


class _Condition(Part):
    type: Annotated[str, pydantic.AfterValidator(str.capitalize)]
    status: Annotated[str, one_of("True", "False", "Unknown")]


class _NodeStatus(Part):
    allocatable: dict[str, Quantity] | None = None
    conditions: tuple[_Condition, ...] = ()


class _Node(Part):
    metadata: Metadata
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


class _Named(Part):
    metadata: Metadata


def _checked(model: type[pydantic.BaseModel], item: Json) -> Json:
    try:
        return documents.validate(model, item).model_dump(mode="json", by_alias=True, exclude_none=True)
    except UserError as error:
        name = item["metadata"].get("name") if isinstance(item.get("metadata"), dict) else None
        raise UserError(f"{documents.kind_of(item)} {quoted(name or '')}: {error}") from None


def cluster(items: Iterable[Json]) -> occupancy.Cluster:
    """From Nodes and NPUNodes, and any Pods, RankTables and NetworkFaults that are there too."""
    machines, views, found_pods, tables, faults = {}, [], [], [], []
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
                pod = _checked(Pod, item)
                pod["metadata"] = {"namespace": "default", "uid": str(number)} | pod["metadata"]
                found_pods.append(pods.parse(pod))
            case "ranktable":
                tables.append(occupancy.parse_table(_checked(RankTable, item) | _checked(_Named, item)))
            case "networkfault":
                faults.append(nodes.parse_network_fault(_checked(NetworkFault, item)))
            case kind if not kind or kind.endswith("list"):
                raise UserError(f"item {number} must be one object with a kind, found kind {quoted(item.get('kind'))}")
    if not machines or not views:
        raise UserError("needs Nodes and NPUNodes, as `a5ctl simulate` or `kubectl get nodes,npunodes -o json` gives")
    return occupancy.cluster(machines.values(), views, found_pods, tables, faults)


class Manifest(NamedTuple):
    request: Request
    """Its blocks are not yet checked, since flags may still change the job's size."""
    unplaced: str | None
    """Why the operator would not place this job."""


def manifest(items: Iterable[Json], namespace: str) -> Manifest:
    """From the one workload in a file. Of one with several gangs, one gang."""
    found = list(items)
    workloads = [(adapter, item) for item in found if (adapter := adapters.of_manifest(item))]
    # Beside the job, a file may hold its helpers. Of a group, any pod will do.
    workloads = [(adapter, item) for adapter, item in workloads if keys.RESOURCE in str(item)] or workloads
    workloads = (
        [(adapter, item) for adapter, item in workloads if adapter.group == "batch"]
        or [(adapter, item) for adapter, item in workloads if adapter.group]
        or workloads[:1]
    )
    if len(workloads) != 1:
        kinds = listed([quoted(item.get("kind")) for item in found]) or "nothing"
        raise UserError(f"should hold one workload, such as a Job or a StatefulSet, found {kinds}")
    ((adapter, workload),) = workloads
    metadata = _checked(_Named, workload | {"metadata": workload.get("metadata") or {}})["metadata"]
    try:
        shape = adapter.shape(workload, None)
        roles = [role for role in shape.roles if role.npus and role.pods]
        if not roles:
            raise UserError(f"no container has {keys.RESOURCE} in resources.limits, or there are no replicas")
        wishes = settings.of([*(role.template["metadata"] for role in roles), metadata])
    except UserError as error:
        raise UserError(f"{adapter.kind} {quoted(metadata['name'])}: {error}") from None
    samples = [_sample(role, metadata.get("namespace", namespace)) for role in roles]
    unplaced = gang.obstacle(shape, metadata)
    if not mindcluster.opts_in(adapter.kind, metadata, shape.roles) and not all(pod.managed for pod in samples):
        unplaced = f'Its pod template lacks the label {keys.MANAGED}: "true".'
    elif wishes.placement is Placement.OFF or any(pod.placed_by_another for pod in samples):
        unplaced = unplaced or "It has placement off, or another scheduler."
    elif not request.plannable(samples):
        unplaced = unplaced or "Its roles select different nodes."
    return Manifest(request.of(samples, sum(role.pods for role in roles), wishes), unplaced)


def _sample(role: Role, namespace: str) -> pods.Pod:
    """A pod as its controller and our webhook would make it."""
    metadata = role.template["metadata"]
    identity = metadata | {"namespace": namespace, "labels": {**role.labels, **metadata.get("labels", {})}}
    return pods.parse({"metadata": identity, "spec": affinity.without_node_name(role.template["spec"])})
