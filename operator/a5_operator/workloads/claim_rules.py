"""The rules for a labelled pod that asks for NPUs through a ResourceClaim."""

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.settings import Placement
from a5_operator.errors import UserError, quoted
from a5_operator.workloads import pod_claims
from a5_operator.workloads.claims import CLAIM, TEMPLATE, Devices, Known
from a5_operator.workloads.outline import asked_for, containers_of


def check(spec: Json, known: Known, placement: Placement) -> None:
    """Raises UserError unless a labelled pod with this spec gets its NPUs in a way that gives them ranks."""
    if not (ours := pod_claims.for_npus(spec, known)):
        return
    if len(ours) > 1:
        raise UserError(
            f"spec.resourceClaims has {len(ours)} claims for NPUs, and a pod's ranks come from one. Put all requests "
            f"into one {TEMPLATE}"
        )
    [(name, source)] = ours.items()
    devices = known[source]
    if source.kind == CLAIM:
        raise UserError(
            f"Claim {quoted(name)} has a resourceClaimName, and kubelet would start a second pod on that claim without "
            f"its rank table. Name a {TEMPLATE} with resourceClaimTemplateName instead"
        )
    if devices.problem:
        raise UserError(f"{source} {devices.problem}")
    if devices.unpredictable and placement is not Placement.OFF:
        raise UserError(
            f"{source} has {devices.unpredictable}, so a5-operator cannot tell on which nodes it fits. Remove that, "
            f'or leave the nodes to the scheduler with the annotation {keys.PLACEMENT}: "off"'
        )
    if any(keys.RESOURCE in asked_for(container.get("resources")) for container in containers_of(spec)):
        raise UserError(
            f"The pod asks for NPUs both with {keys.RESOURCE} and with claim {quoted(name)}, and a node offers them in "
            "only one way. Remove one of the two"
        )
    _check_use(spec, name, devices)


def _check_use(spec: Json, name: str, devices: Devices) -> None:
    users = [container for container in containers_of(spec) if pod_claims.uses_in(container, name, devices)]
    if not users:
        raise UserError(
            f"No container uses the NPUs of claim {quoted(name)}. Add it to resources.claims of the main container"
        )
    if users[1:] or users[0] not in spec["containers"]:
        raise UserError(
            f"Only one of spec.containers, and no init container or sidecar, may use claim {quoted(name)}: the driver "
            "lets one container open an NPU. Remove it from resources.claims of the others"
        )
    used = {use.get("request") or "" for use in pod_claims.uses_in(users[0], name, devices)}
    if "" not in used and (unused := [each for each in devices.names if each not in used]):
        raise UserError(
            f"Container {quoted(users[0].get('name'))} does not use request {quoted(unused[0])} of claim "
            f"{quoted(name)}, so those NPUs would have no rank. Remove the field request from its resources.claims"
        )
