"""The fault codes and levels that the agent itself gives a meaning to, in words."""

from a5_operator.fabric import faults
from a5_operator.fabric.faults import Finding, Handling, code_text
from a5_operator.fabric.levels import Network

_SCALE_OUT = "The NPU stays in service, and jobs that need that network avoid it."
_RESET = "The NPU is out of service, a running job does not survive, and a hot reset may mend it."

CODES: dict[str, str] = {
    code_text(faults.CARD_DROPPED): "The card has dropped: the driver says it is absent, or no longer lists it.",
    code_text(faults.RESET_FINISHED): "A reset has finished. It is no fault.",
    code_text(faults.PORT_DOWN[Network.UB]): "A UB port is down. If all NPUs of a node have it, look at the switch.",
    code_text(faults.PORT_DOWN[Network.UBOE]): f"A UBoE port is down. {_SCALE_OUT}",
    code_text(faults.PORT_DOWN[Network.ROCE]): f"A RoCE link is down. {_SCALE_OUT}",
    Finding.DRIVER_ERROR: "The driver fails, hangs or is not ready. No NPU of the node goes to a new pod.",
    Finding.NO_ANSWER: "The driver's calls for one NPU fail or hang, or its device node is missing.",
    Finding.MISSING: "The driver has listed fewer NPUs than the node should have since the agent started.",
    Finding.BAD_HEALTH: "The driver rates the NPU's health major or critical, and gives no code for that.",
    Finding.FOREIGN_PROCESS: "A process uses an NPU that kubelet has given to no pod. End that process.",
    Finding.QUARANTINED: "An administrator has taken the NPU out of service. `a5ctl npu release` puts it back.",
    Finding.FLAPPING: "The NPU has failed too often, and is quarantined. `a5ctl npu release` puts it back.",
    Finding.RESETTING: "The agent is resetting the NPU.",
    Finding.RESETS_SPENT: "The NPU is still faulty, and has had all its hot resets. `a5ctl npu release` allows more.",
}

LEVELS: dict[str, str] = {
    Handling.NOT_HANDLED: "A notice. The NPU stays in service.",
    Handling.SUB_HEALTH: "A warning. The NPU stays in service.",
    Handling.PRE_SEPARATE: "The pod that has the NPU keeps it, and then it is out of service.",
    Handling.OUT_OF_SERVICE: "The NPU goes to no new pod. Nothing is evicted.",
    Handling.RESTART_REQUEST: f"The request in progress has failed. {_RESET}",
    Handling.RESTART_BUSINESS: f"The job must start again. {_RESET}",
    Handling.FREE_RESTART: f"The chip needs a reset once it is idle. {_RESET}",
    Handling.RESTART: f"The chip needs a reset. {_RESET}",
    Handling.SEPARATE: "The NPU is out of service, a running job does not survive, and no reset is tried.",
    Handling.QUARANTINE: "The NPU is quarantined until it is released. That alone evicts nothing.",
}
