"""Works out each NPU's faults and health from the observations, the policy and the saved state."""

from collections.abc import Mapping
from dataclasses import dataclass

from a5_operator.api.npunode import Fault
from a5_operator.fabric.faults import CARD_DROPPED, AgentFaultCode, Alarm
from a5_operator.fabric.ids import PhysicalId
from a5_operator.health import agent_faults, grading, history
from a5_operator.health.admin_requests import AdminRequests
from a5_operator.health.context import UB_PORT, NpuContext
from a5_operator.health.observations import Observations
from a5_operator.health.policy import Policy
from a5_operator.health.state import HealthState, NpuRecord

_MAX_FAULTS = 1024


@dataclass(frozen=True)
class HealthInputs:
    observations: Observations
    requests: AdminRequests | None = None
    """The administrator's quarantines and releases. This is None until the Node has been read."""
    allocated: frozenset[PhysicalId] | None = None
    """The NPUs that kubelet has given to pods. This is None until kubelet has answered."""
    resetting: PhysicalId | None = None


@dataclass(frozen=True)
class HealthAssessment:
    state: HealthState
    faults: tuple[Fault, ...] = ()
    unhealthy: frozenset[PhysicalId] = frozenset()
    due: float | None = None
    """The next time at which a poll could change the assessment even if the driver's answer stays the same."""


def assess(state: HealthState, inputs: HealthInputs, policy: Policy, now: float) -> HealthAssessment:
    observations = inputs.observations
    # A chip in reset is expected to drop off the bus and raise codes, so what the driver says about it is ignored.
    alarms = {
        npu: (observations.without(npu) if npu == inputs.resetting else observations).alarms(npu, record)
        for npu, record in state.npus.items()
    }
    all_ports_down = _all_have_a_ub_port_down(alarms, state, inputs.resetting)
    contexts = [
        NpuContext(
            npu,
            observations,
            inputs.requests,
            inputs.allocated,
            npu == inputs.resetting,
            policy,
            now,
            all_ports_down=all_ports_down,
            node_is_resetting=inputs.resetting is not None,
        )
        for npu in state.npus
    ]
    assessed = {context.npu: _assess_npu(context, state.npus[context.npu], alarms[context.npu]) for context in contexts}
    of_node = dict(agent_faults.of_node(observations, len(state.npus)))
    since = agent_faults.start_times(of_node, state.findings, now) if observations.polled_at else state.findings
    found = [agent_faults.fault(None, code, text, since[code]) for code, text in of_node.items()]
    found += [fault for _, own, _ in assessed.values() for fault in own]
    found = sorted(found, key=lambda fault: not fault.disrupts)[:_MAX_FAULTS]
    times = [time for context in contexts for time in history.deadlines(context, assessed[context.npu][0])]
    times += [recent.until for recent in observations.recent_events.values()]
    return HealthAssessment(
        state.model_copy(update={"npus": {npu: record for npu, (record, _, _) in assessed.items()}, "findings": since}),
        tuple(sorted(found, key=lambda fault: (-1 if fault.npu is None else fault.npu, fault.code))),
        frozenset(npu for npu, (_, _, unhealthy) in assessed.items() if unhealthy),
        min((time for time in times if time > observations.polled_at), default=None),
    )


def _all_have_a_ub_port_down(
    alarms: Mapping[PhysicalId, Mapping[int, Alarm]], state: HealthState, resetting: PhysicalId | None
) -> bool:
    """An NPU that is gone or in reset reports no port, so it does not count against the others."""
    up = [
        found
        for npu, found in alarms.items()
        if npu != resetting and CARD_DROPPED not in found and AgentFaultCode.MISSING not in state.npus[npu].findings
    ]
    return len(up) > 1 and all(UB_PORT in found for found in up)


def _assess_npu(
    context: NpuContext, record: NpuRecord, alarms: Mapping[int, Alarm]
) -> tuple[NpuRecord, list[Fault], bool]:
    """Returns the NPU's new record, its faults, and whether it is out of service."""
    record = history.with_alarms(context, history.with_admin_requests(context, record), alarms)
    found = [grading.fault(context, record, alarm) for alarm in record.alarms]
    failing = any(fault.disrupts and not grading.may_be_caused_by_the_job(fault) for fault in found)
    record = history.with_quarantine(context, record, failing)
    record = history.with_processes(context, record)
    own = dict(agent_faults.of_npu(context, record, disrupted=any(fault.disrupts for fault in found)))
    since = agent_faults.start_times(own, record.findings, context.now)
    if not context.observations.vitals:
        # While the driver does not answer, the faults that only it can show may still be there, so keep their start
        # times.
        since |= {code: time for code, time in record.findings.items() if code in agent_faults.OBSERVED}
    # During a validation a quarantine is still recorded and reported, but kubelet may give the NPU out.
    waived = agent_faults.QUARANTINES if context.validation_until else ()
    unhealthy = bool(own.keys() - waived) or any(
        grading.makes_unhealthy(context, record, alarm) for alarm in record.alarms
    )
    found += [agent_faults.fault(context.npu, code, text, since[code]) for code, text in own.items()]
    return record.model_copy(update={"findings": since}), found, unhealthy
