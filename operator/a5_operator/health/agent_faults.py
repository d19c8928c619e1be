"""The faults that the agent detects by itself, without a code from the driver. Each takes the NPU out of service."""

from collections.abc import Iterator, Mapping

from a5_operator.api.npunode import Fault
from a5_operator.errors import counted, listed
from a5_operator.fabric import faults
from a5_operator.fabric.faults import AgentFaultCode, Handling, Severity
from a5_operator.fabric.ids import PhysicalId
from a5_operator.health.context import MAX_MESSAGE, NpuContext
from a5_operator.health.observations import Observations
from a5_operator.health.state import NpuRecord, within

OBSERVED = (AgentFaultCode.MISSING, AgentFaultCode.NO_ANSWER, AgentFaultCode.BAD_HEALTH, AgentFaultCode.FOREIGN_PROCESS)
"""Only a poll of the driver can show that these faults have begun or ended."""
QUARANTINES = (AgentFaultCode.QUARANTINED, AgentFaultCode.FLAPPING)
_RELEASE = "`a5ctl npu release` puts the NPU back in service."


def of_node(observations: Observations, known: int) -> Iterator[tuple[AgentFaultCode, str]]:
    if observations.failure:
        yield AgentFaultCode.DRIVER_ERROR, observations.failure
    if known < observations.expected:
        text = (
            f"The driver has never listed {observations.expected - known} of the node's {observations.expected} NPUs."
        )
        yield AgentFaultCode.MISSING, f"{text} Check `npu-smi info` on the node."


def start_times(
    findings: Mapping[AgentFaultCode, str], old: Mapping[AgentFaultCode, float], now: float
) -> dict[AgentFaultCode, float]:
    return {code: old.get(code, now) for code in findings}


def fault(npu: PhysicalId | None, code: AgentFaultCode, text: str, since: float) -> Fault:
    level = Handling.QUARANTINE if code in QUARANTINES else Handling.OUT_OF_SERVICE
    return Fault(npu=npu, code=code.value, level=level.value, message=text[:MAX_MESSAGE], since=int(since))


def of_npu(context: NpuContext, record: NpuRecord, disrupted: bool) -> Iterator[tuple[AgentFaultCode, str]]:
    if record.by_hand is not None:
        yield (
            AgentFaultCode.QUARANTINED,
            f"By an administrator: {record.by_hand[:400].rstrip('.') or 'no reason given'}. {_RELEASE}",
        )
    if record.quarantine:
        yield AgentFaultCode.FLAPPING, f"{record.quarantine.why} {_RELEASE}"
    if context.resetting:
        yield AgentFaultCode.RESETTING, "The agent is resetting the NPU."
        return
    yield from _observed(context, record)
    rule = context.policy.hot_reset
    if rule.enabled and disrupted and len(within(record.resets, rule.window_seconds, context.now)) >= rule.attempts:
        spent = f"{counted(rule.attempts, 'reset')} in {rule.window_seconds:,.0f} s"
        yield AgentFaultCode.RESETS_SPENT, f"The NPU has used its {spent}. `a5ctl npu release` allows more."


def _observed(context: NpuContext, record: NpuRecord) -> Iterator[tuple[AgentFaultCode, str]]:
    observations, vitals = context.observations, context.vitals
    dropped = any(alarm.code == faults.CARD_DROPPED for alarm in record.alarms)
    if observations.vitals and context.npu not in observations.vitals and not dropped:
        yield AgentFaultCode.MISSING, "The driver no longer lists the NPU. Check `npu-smi info` on the node."
    if vitals.trouble:
        yield AgentFaultCode.NO_ANSWER, vitals.trouble
    explained = max((alarm.severity for alarm in record.alarms), default=Severity.NOTICE)
    if vitals.health is not None and vitals.health > max(explained, Severity.MINOR):
        yield (
            AgentFaultCode.BAD_HEALTH,
            f"The driver rates the NPU's health {vitals.health.name.lower()}, but lists no fault.",
        )
    # Only a poll after the grace period shows that the process has stayed.
    stayed = (
        record.stray_since and observations.polled_at >= record.stray_since + context.policy.foreign_process_seconds
    )
    if stayed and (
        AgentFaultCode.FOREIGN_PROCESS in record.findings or (vitals.processes and context.allocated is not None)
    ):
        which = f" (host pid {listed(list(map(str, vitals.processes)))})" if vitals.processes else ""
        yield (
            AgentFaultCode.FOREIGN_PROCESS,
            f"A process that belongs to no pod is using the NPU{which}. End that process.",
        )
