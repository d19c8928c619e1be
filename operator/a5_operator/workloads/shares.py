"""The rules for a pod that asks for a share of an NPU. Such a pod joins no gang, and gets no rank table."""

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.errors import UserError, quoted
from a5_operator.workloads import needs, outline


def of_container(container: Json) -> int:
    """The container may be malformed, since the API server validates it only after the webhook."""
    asked = outline.mapping(container, "resources", "limits") | outline.mapping(container, "resources", "requests")
    return needs.amount(keys.SHARED_RESOURCE, asked.get(keys.SHARED_RESOURCE, 0))


def lasting(spec: Json) -> int:
    """Returns the number of shares that the pod keeps for its whole life."""
    return sum(map(of_container, needs.lasting_containers(spec)))


def problem(spec: Json, has_whole_npus: bool) -> tuple[str, str] | None:
    """Returns what is wrong with the shares that a pod asks for, and the fix. The chart's policy has the same rules."""
    for container in (*outline.maps(spec.get("initContainers")), *outline.maps(spec.get("containers"))):
        count = of_container(container)
        if count and has_whole_npus:
            return (
                f"A pod cannot have both whole NPUs and {keys.SHARED_RESOURCE}.",
                f"Ask for whole NPUs only, or move the share of container {quoted(container.get('name'))} to a pod "
                "of its own.",
            )
        if count > 1:
            return (
                f"Container {quoted(container.get('name'))} asks for {count:,} of {keys.SHARED_RESOURCE}, and a "
                "container can have only one share, since several could lie on different NPUs.",
                f"Ask for 1, or for a whole NPU with {keys.RESOURCE}.",
            )
    return None


def check(spec: Json) -> None:
    """Raises UserError for a pod whose shares no node could give."""
    if found := problem(spec, bool(needs.npu_containers(spec))):
        raise UserError(" ".join(found).rstrip("."))
