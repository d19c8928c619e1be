"""What a gang takes of its namespace's ResourceQuotas, as a RankTable stores it."""

from pydantic import Field

from a5_operator.api.meta import MAX_MESSAGE, Model

MAX_QUOTA_POD_SETS = 64


class QuotaPodSet(Model):
    """Pods of one role, as a ResourceQuota counts them."""

    name: str
    """The role, or main for a workload that has none."""
    count: int = Field(ge=0)
    """How many pods."""
    usage: dict[str, int] = Field(default_factory=dict)
    """What each pod takes, by a ResourceQuota's names, with cpu in millicores."""
    scopes: dict[str, str] = Field(default_factory=dict)
    """The quota scopes that the pods are in. PriorityClass has the class's name as its value."""
    template: str = ""
    """A digest of what the template asks for. The figures, which are an admitted pod's, last while it stays."""


class QuotaDemand(Model):
    """What the whole gang takes of a ResourceQuota. It is known even while the gang has no pod."""

    priority: int = 0
    """The pods' priority."""
    pod_sets: tuple[QuotaPodSet, ...] = Field((), max_length=MAX_QUOTA_POD_SETS)
    """The gang's pods."""
    endless: bool | None = None
    """True if the pods are servers, behind which no quota is reserved."""
    obstacle: str | None = Field(None, max_length=MAX_MESSAGE)
    """Why the gang could not start even with its quota. It then goes last, and reserves nothing."""
