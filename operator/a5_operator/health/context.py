"""Everything that the assessment of one NPU depends on, apart from that NPU's own record."""

from dataclasses import dataclass

from a5_operator.fabric import faults
from a5_operator.fabric.faults import Vitals
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.levels import Network
from a5_operator.health.admin_requests import AdminRequests
from a5_operator.health.observations import Observations
from a5_operator.health.policy import Policy

UB_PORT = faults.PORT_DOWN[Network.UB]
MAX_MESSAGE = 512


@dataclass(frozen=True)
class NpuContext:
    npu: PhysicalId
    observations: Observations
    requests: AdminRequests | None
    allocated: frozenset[PhysicalId] | None
    resetting: bool
    policy: Policy
    now: float
    all_ports_down: bool
    """Every NPU that is up has a UB port down, which points at the switch or at an NPU that is not up."""
    node_is_resetting: bool
    """The agent is resetting one of the node's NPUs."""

    @property
    def validation_until(self) -> float | None:
        """The end of the validation that is running on the node, if there is one."""
        return self.requests.validation_until if self.requests and self.now < self.requests.validation_until else None

    @property
    def vitals(self) -> Vitals:
        return self.observations.vitals.get(self.npu, Vitals())
