"""What was read from the cluster, and what could not be."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from a5_operator import documents
from a5_operator.api import keys, meta, npunode
from a5_operator.api.meta import Json
from a5_operator.api.npunode import NPUNode, NPUNodeStatus
from a5_operator.api.reasons import Reason
from a5_operator.errors import UserError
from a5_operator.fabric.products import Product
from a5_operator.placement import nodeinfo, nodes
from a5_operator.workloads.mistakes import flags_of

NAME = keys.OPERATOR
"""The name of the chart, and of the operator's Deployment and Lease."""
AGENT_NAME = f"{NAME}-agent"
CHART_SELECTOR = f"app.kubernetes.io/name={NAME}"
COMPONENT = "app.kubernetes.io/component"
VERSION = "app.kubernetes.io/version"
NEEDS = "needs the right to "
OPERATOR, AGENT = "operator", "agent"
"""The components, which are also the names of their containers."""


class Source(StrEnum):
    """One list of objects. The value names its file in a bundle."""

    NAMESPACE = "namespace"
    DEFINITIONS = "customresourcedefinitions"
    DEPLOYMENTS = "deployments"
    DAEMON_SETS = "daemonsets"
    OWN_PODS = "pods"
    OWN_EVENTS = "events"
    LEASES = "leases"
    MUTATING = "mutatingwebhookconfigurations"
    VALIDATING = "validatingwebhookconfigurations"
    CERTIFICATES = "certificates"
    """cert-manager's, which are read only if it supplies the webhook's certificate."""
    POLICIES = "validatingadmissionpolicies"
    BINDINGS = "validatingadmissionpolicybindings"
    NODES = "nodes"
    NPU_NODES = "npunodes"
    NETWORK_FAULTS = "networkfaults"
    DEVICE_CLASSES = "deviceclasses"
    RESOURCE_SLICES = "resourceslices"
    """These two are read only if the install has DRA."""
    RANK_TABLES = "ranktables"
    JOB_PODS = "labelled-pods"
    MINDCLUSTER_PLUGINS = "mindcluster-plugins"
    MINDCLUSTER_OPERATORS = "mindcluster-operators"
    WORKLOADS = "workloads"
    """Only those that may have a mistake, and TrainJobs' runtimes."""
    SCHEDULERS = "schedulers"
    """This is not a list of objects. It holds the `name` and `presence` of each one that those workloads name."""
    PING = "ping"
    """This is not a list of objects. It holds `{"error": ...}` if the webhook did not answer."""
    # These are read only for a support bundle.
    CONFIG_MAPS = "configmaps"
    SERVICES = "services"
    JOB_EVENTS = "job-events"
    POD_EVENTS = "labelled-pod-events"


class NodeReport(NamedTuple):
    """A Node that has NPUs according to its agent, resources or labels, with its NPUNode's status."""

    kube_node: nodeinfo.Node
    status: NPUNodeStatus | None
    """None if the node has no readable NPUNode."""
    malformed: str = ""

    @property
    def name(self) -> str:
        return self.kube_node.name

    @property
    def up(self) -> bool:
        return self.kube_node.lost_since is None


@dataclass(frozen=True)
class Facts:
    now: int
    """Unix seconds by the API server's clock, taken before anything was read."""
    kubernetes: str
    namespace: str
    """The namespace of the install, or the one where it would be installed."""
    objects: Mapping[Source, Sequence[Json]]
    gaps: Mapping[Source, str] = field(default_factory=dict)
    """Why each source could not be read. A source that is also in `objects` was read in part."""

    def __getitem__(self, source: Source) -> Sequence[Json]:
        return self.objects.get(source, ())

    def named(self, source: Source, name: str) -> Json | None:
        return next((body for body in self[source] if name_of(body) == name), None)

    @property
    def absent(self) -> bool:
        """Whether a5-operator is known not to be installed. An uninstall keeps the CRDs, so they do not count."""
        parts = (Source.DEPLOYMENTS, Source.DAEMON_SETS, Source.MUTATING)
        return not any(self[part] or part in self.gaps for part in parts)

    @property
    def version(self) -> str | None:
        workloads = (*self[Source.DEPLOYMENTS], *self[Source.DAEMON_SETS])
        return next((labels_of(body).get(VERSION) for body in workloads), None)

    def pods(self, component: str) -> list[Json]:
        """Returns the component's pods that have not ended and are not being deleted."""
        ours = (pod for pod in self[Source.OWN_PODS] if labels_of(pod).get(COMPONENT) == component)
        return [pod for pod in ours if is_live(pod) and "deletionTimestamp" not in pod["metadata"]]

    def last_warning(self, about: Json) -> str:
        events = self._warnings.get(about["metadata"]["uid"], ())
        last: Json = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
        return str(last.get("message", ""))

    @functools.cached_property
    def _warnings(self) -> Mapping[str, list[Json]]:
        by_uid = defaultdict(list)
        for event in self[Source.OWN_EVENTS]:
            if event.get("type") == "Warning":
                by_uid[event["involvedObject"].get("uid")].append(event)
        return by_uid

    @functools.cached_property
    def nodes(self) -> list[NodeReport]:
        reports = {name_of(body): body for body in self[Source.NPU_NODES]}
        found = (_node(body, reports.get(name_of(body))) for body in self[Source.NODES])
        return [node for node in found if _has_npus(node)]

    @functools.cached_property
    def reports(self) -> list[tuple[NodeReport, NPUNodeStatus]]:
        """The nodes whose NPUNode can be up to date, because they are Ready and not paused, each with its status."""
        return [(node, node.status) for node in self.nodes if node.status and node.up and not node.kube_node.is_paused]


def is_injected(configuration: Json) -> bool:
    """Whether cert-manager writes this webhook configuration's caBundle."""
    return keys.INJECT_CA_FROM in configuration["metadata"].get("annotations", {})


def has_dra(deployment: Json) -> bool:
    return "--dra" in flags_of(deployment)


def name_of(body: Json) -> str:
    return str(body["metadata"]["name"])


def full_name(body: Json) -> str:
    return f"{body['metadata']['namespace']}/{name_of(body)}"


def labels_of(body: Json) -> Mapping[str, str]:
    return body["metadata"].get("labels") or {}


def is_live(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")


def condition_of(body: Json, kind: str) -> Json:
    return next((found for found in body.get("status", {}).get("conditions") or () if found["type"] == kind), {})


def _node(body: Json, report: Json | None) -> NodeReport:
    kube_node = nodes.parse_node(body)
    try:
        return NodeReport(kube_node, documents.validate(NPUNode, report).status if report else None)
    except UserError as error:
        return NodeReport(kube_node, None, str(error))


def _has_npus(node: NodeReport) -> bool:
    """An NPUNode alone does not prove it: the agent may run on any node, and reports NoDriver without NPUs."""
    labels = node.kube_node.labels
    ready = node.status and meta.find(node.status.conditions, npunode.READY)
    reported = bool(node.malformed or (ready and ready.reason != Reason.NO_DRIVER))
    return (
        reported or node.kube_node.allocatable.get(keys.RESOURCE, 0) > 0 or labels.get(keys.PRODUCT) in tuple(Product)
    )
