"""Decides the next step of one NPU between whole and shared. It is never offered both ways.

    whole --WITHDRAW--> withdrawn --ENABLE, DIVIDE--> divided, and OFFER
    whole <--DISABLE, RELEASE-- withdrawn <--MERGE-- divided

An NPU leaves "withdrawn" or "divided" only when it has no holder of the kind that it had before. The scheduler may
bind a pod late, with a claim from before the withdrawal. Its NPU then goes back to "withdrawn" until that pod ends.
"""

from dataclasses import dataclass
from enum import Enum, auto

from a5_operator.agent.config import SharingConfig
from a5_operator.api.reasons import Reason
from a5_operator.errors import listed


class Step(Enum):
    KEEP_WHOLE = auto()
    WITHDRAW = auto()
    """Stop offering the NPU whole."""
    CONFIRM = auto()
    """Ask kubelet and the API server again, because the NPU may have been given out just before it was withdrawn."""
    YIELD = auto()
    """Let the claim that has the NPU be prepared, and wait for its pod."""
    ENABLE = auto()
    """Turn the driver's share mode on, and read it back."""
    DIVIDE = auto()
    OFFER = auto()
    MERGE = auto()
    """Remove the NPU's shares from kubelet's list."""
    DISABLE = auto()
    RELEASE = auto()
    """Offer the NPU whole again."""


@dataclass(frozen=True)
class Wait:
    reason: Reason
    message: str


HOLDERS_UNKNOWN = Wait(Reason.WAITING_FOR_PODS, "The change waits until the agent knows which pods have NPUs.")


@dataclass(frozen=True)
class NpuState:
    wanted: SharingConfig | None
    """How the administrator wants the NPU divided. None stands for whole."""
    withdrawn: bool = False
    divided: SharingConfig | None = None
    """The settings that its present shares were made with."""
    share_mode: bool | Wait = False
    """The driver's share mode, or why it is not known."""
    whole_holders: tuple[str, ...] = ()
    share_holders: tuple[str, ...] = ()
    has_listed_share: bool = False
    """A pod has a share of this very NPU. `share_holders` also has the pods that only may have one."""
    has_claim: bool = False
    """The claim of a bound pod has this very NPU."""
    holders_known: bool = True
    """False until both kubelet and the API server have answered."""
    confirmed: bool = False
    """The holders were read well after the agent stopped offering the NPU."""
    obstacle: Wait | None = None
    """Why the node can offer no shares with the wanted settings."""


def next_step(npu: NpuState) -> Step | Wait:
    if not npu.withdrawn:
        # Shares of an NPU that is not withdrawn are left over from a state file that was lost.
        return Step.WITHDRAW if npu.wanted or npu.has_listed_share else Step.KEEP_WHOLE
    if npu.divided is not None and (npu.divided != npu.wanted or npu.has_claim):
        return _until_free(npu, npu.share_holders) or Step.MERGE
    if npu.wanted is None or npu.has_claim:
        if npu.has_listed_share or not npu.holders_known:
            return waiting_for(npu.share_holders)
        if isinstance(npu.share_mode, Wait):
            return npu.share_mode
        if npu.share_mode:
            return Step.DISABLE
        return Step.YIELD if npu.wanted else Step.RELEASE
    if npu.obstacle:
        return npu.obstacle
    if npu.divided is None and (wait := _until_free(npu, npu.whole_holders + npu.share_holders)):
        return wait
    if isinstance(npu.share_mode, Wait):
        return npu.share_mode
    # A reboot clears the mode of a divided NPU too. Its holders are then waiting for the mode, so they do not count.
    if not npu.share_mode:
        return Step.ENABLE
    return Step.OFFER if npu.divided else Step.DIVIDE


def _until_free(npu: NpuState, holders: tuple[str, ...]) -> Step | Wait | None:
    if holders or not npu.holders_known:
        return waiting_for(holders)
    return None if npu.confirmed else Step.CONFIRM


def waiting_for(holders: tuple[str, ...]) -> Wait:
    if not holders:
        return HOLDERS_UNKNOWN
    return Wait(Reason.WAITING_FOR_PODS, f"The change waits until these pods have ended: {listed(list(holders))}.")
