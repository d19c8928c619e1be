"""Decides what follows from the ResourceClaims of a gang's pods."""

from collections.abc import Iterable

from a5_operator.api import meta
from a5_operator.api.reasons import Reason
from a5_operator.api.settings import Placement
from a5_operator.errors import counted
from a5_operator.fabric.ids import PhysicalId
from a5_operator.lifecycle.state import State
from a5_operator.placement.resource_claims import ResourceClaim
from a5_operator.ranktable.build import Refused
from a5_operator.workloads.pods import Pod
from a5_operator.workloads.quota import CLAIMED_NPUS

_HELD_SECONDS = 30
"""The agent holds kubelet's call for 40 s. The rest allows for a node's clock."""


def obstacle(state: State, pods: Iterable[Pod]) -> Refused | None:
    """Says why a gated pod's claim would not be allocated as planned. The other pods would hold NPUs in vain."""
    found = [(pod, _own_claim(state, pod)) for pod in pods if pod.gated and pod.needs.claim]
    for pod, claim in found:
        if claim and (change := _change(state, pod)):
            return Refused(
                Reason.PODS_STALE,
                f"The ResourceClaimTemplate was replaced after pod {pod.name} was admitted, so its ResourceClaim "
                f"{claim.name} {change}. Delete the {state.gang.kind} and create it again.",
            )
    lacking = [pod for pod, claim in found if claim is None]
    return Refused(Reason.WAITING_FOR_CLAIMS, _describe_missing(state, lacking)) if lacking else None


def _change(state: State, pod: Pod) -> str | None:
    """Says how the pod's claim differs from one with which the webhook would have admitted the same pod."""
    devices = state.claims.devices[pod.uid]
    if devices.problem:
        return devices.problem
    if devices.requests != pod.needs.claim:
        return "asks for other NPUs"
    if devices.unpredictable and state.gang.settings.placement is not Placement.OFF:
        return f"has {devices.unpredictable}, and a5-operator cannot tell on which nodes it fits"
    # A container that names a request which is gone would start with neither NPUs nor table.
    if pod.claim_record and pod.claim_record.names not in ((), devices.names):
        return "has other names for its requests"
    return None


def _describe_missing(state: State, lacking: list[Pod]) -> str:
    if state.claims.problem:
        return _unreadable(state)
    name, others = lacking[0].name, len(lacking) - 1
    subject = f"Pod {name} and {counted(others, 'other pod')} have" if others else f"Pod {name} has"
    return (
        f"{subject} no ResourceClaim yet. If this lasts, `kubectl describe pod {name}` has the cause, such as a "
        f"missing ResourceClaimTemplate or a ResourceQuota on {CLAIMED_NPUS}, which counts the claims of waiting "
        "pods too."
    )


def npus_of(state: State, pod: Pod) -> tuple[PhysicalId, ...] | None:
    """Returns the NPUs that the scheduler has allocated to a bound pod, or None if its claim does not show them."""
    claim = _own_claim(state, pod)
    is_right = claim and claim.node == pod.node and pod.uid in claim.reserved_for and len(claim.npus) == pod.npus
    return claim.npus if claim and is_right else None


def without_npus(state: State, pod: Pod) -> Refused:
    """Says why `npus_of` has no answer. Usually the claim's last change is still on its way."""
    claim = state.claims.by_pod.get(pod.uid)
    if state.claims.problem:
        return Refused(Reason.WAITING_FOR_NPUS, _unreadable(state))
    if claim is None:
        cause = "does not exist"
    elif not claim.belongs_to(pod.uid):
        cause = "belongs to another pod"
    elif claim.node is None:
        cause = "has no NPUs"
    elif claim.node != pod.node:
        cause = f"has NPUs of node {claim.node}"
    elif pod.uid not in claim.reserved_for:
        cause = "is not reserved for it"
    else:
        cause = f"has {counted(len(claim.npus), 'NPU')} in place of {pod.npus}"
    name = f" {pod.resource_claim}" if pod.resource_claim else ""
    message = f"Pod {pod.name} is bound to node {pod.node}, but its ResourceClaim{name} {cause}."
    return Refused(Reason.WAITING_FOR_NPUS, f"{message} If this lasts, delete the pod.")


def slice_deadlines(state: State) -> dict[str, int]:
    """Returns the planned nodes that have no ResourceSlice, each with the Unix time until which the job waits for one.

    Kubelet deletes the slice whenever it restarts, and the agent makes it again, so that is no fault at first.
    """
    plan = state.status.plan
    since = max(state.leading_since, (plan and plan.planned_at) or 0)
    return {node: max(at, since) + state.limits.bind_seconds for node, at in state.claims.nodes_without_slice.items()}


def given_up_on(state: State) -> list[Pod]:
    """Returns the pods whose table became Ready so late that the agent may have failed kubelet's call by then.

    Kubelet would call again only 60 to 90 s later, unless the pod changes.
    """
    ready = state.status.ready
    held = [pod for pod in state.running if pod.phase == "Pending" and pod.uid in state.claims.by_pod]
    if not (held and ready and ready.holds and state.status.digest):
        return []
    cutoff, in_table = meta.unix_time(ready.last_transition_time) - _HELD_SECONDS, state.status.pod_uids
    return [pod for pod in held if pod.uid in in_table and _held_since(pod) <= cutoff]


def _held_since(pod: Pod) -> int:
    return pod.started_at or (pod.pin.since if pod.pin else meta.unix_time(pod.created))


def _own_claim(state: State, pod: Pod) -> ResourceClaim | None:
    claim = state.claims.by_pod.get(pod.uid)
    return claim if claim and claim.belongs_to(pod.uid) else None


def _unreadable(state: State) -> str:
    return f"The operator cannot read the pods' ResourceClaims: {state.claims.problem}"
