"""What a pod needs of a node, as a RankTable stores it."""

from pydantic import Field

from a5_operator.api.meta import Model


class Requirement(Model):
    """One expression of a selector."""

    key: str
    """The label or field."""
    operator: str
    """In, NotIn, Exists, DoesNotExist, Gt or Lt."""
    values: tuple[str, ...] = ()
    """What the operator compares with."""


class NodeSelectorTerm(Model):
    """One term of a required node affinity."""

    match_expressions: tuple[Requirement, ...] = ()
    """The requirements on the node's labels."""
    match_fields: tuple[Requirement, ...] = ()
    """The requirements on the node's name."""


class Toleration(Model):
    """A taint that the pod tolerates."""

    key: str = ""
    """Absent for any key."""
    value: str | None = None
    """Absent for any value."""
    effect: str = ""
    """Absent for any effect."""


class AntiAffinityTerm(Model):
    """The pod shares no topology domain with pods that match."""

    selector: tuple[Requirement, ...] = ()
    """The requirements on those pods' labels."""
    namespaces: tuple[str, ...] | None = None
    """Their namespaces. Absent for any."""
    topology_key: str = "kubernetes.io/hostname"
    """The node label whose values are the domains."""
    namespace_selector: tuple[Requirement, ...] = ()
    """The namespaces that match these count too."""


class PortRange(Model):
    """Some TCP ports."""

    first: int
    """The first of them."""
    last: int
    """The last of them."""


class ClaimRequest(Model):
    """One request of a ResourceClaim for NPUs."""

    count: int = Field(ge=1)
    """How many NPUs."""
    mesh_group: int | None = None
    """The NPUs of all requests with this number must lie in one mesh. Absent for a request with no constraint."""


class PodNeeds(Model):
    """What each pod needs of its node. Pod affinity, topology spread and volumes are read from the pods alone."""

    npus: int = Field(ge=0)
    """How many NPUs."""
    resources: dict[str, int] = Field(default_factory=dict)
    """Its other requests, with cpu in millicores."""
    host_ports: tuple[str, ...] = ()
    """Its host ports, written port/protocol, and with @address where the pod names one."""
    node_selector: tuple[Requirement, ...] = ()
    """Its nodeSelector."""
    node_affinity: tuple[NodeSelectorTerm, ...] | None = None
    """Its required node affinity, of which one term must match."""
    tolerations: tuple[Toleration, ...] = ()
    """Its tolerations."""
    anti_affinity: tuple[AntiAffinityTerm, ...] = ()
    """Its required anti-affinity."""
    privileged: bool = False
    """A privileged pod sees every NPU, so it needs the whole node."""
    job_ports: tuple[PortRange, ...] = ()
    """On the host's network, the ports of its launcher and of HCCL. No other job on the node may take them."""
    claim: tuple[ClaimRequest, ...] | None = None
    """The requests of the ResourceClaim through which it gets its NPUs. Absent if it asks for huawei.com/npu."""
