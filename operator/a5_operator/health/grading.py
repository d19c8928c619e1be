"""The level of a code that the driver has reported, and whether it takes the NPU out of service."""

from a5_operator.api.npunode import Fault
from a5_operator.fabric import faults
from a5_operator.fabric.faults import Handling, Severity, code_text
from a5_operator.health.case import MAX_MESSAGE, UB_PORT, Case
from a5_operator.health.memory import Active, Record, within
from a5_operator.health.policy import worst

_BY_SEVERITY = {
    Severity.NOTICE: Handling.NOT_HANDLED,
    Severity.MINOR: Handling.SUB_HEALTH,
    Severity.MAJOR: Handling.RESTART,
    Severity.CRITICAL: Handling.SEPARATE,
}
# faultCode.json gives a UB port's level under numbers of its own: for some NPUs of a node, and for all.
_UB_PORT_OF_SOME, _UB_PORT_OF_ALL = 0x020001002, 0x020000002


def stated(case: Case, alarm: Active) -> Handling | None:
    """The level that the administrator's values and files give."""
    if alarm.code in case.policy.overrides:
        return case.policy.overrides[alarm.code]
    if rule := case.policy.durations.get(alarm.code):
        return rule.fault_handling if alarm.counted else Handling.NOT_HANDLED
    port = _UB_PORT_OF_ALL if _is_the_switch(case, alarm) else _UB_PORT_OF_SOME
    return case.policy.listed.get(port if alarm.code == UB_PORT and port in case.policy.listed else alarm.code)


def _level(case: Case, record: Record, alarm: Active) -> Handling:
    level = stated(case, alarm)
    # A quarantine is a fault of its own, and says nothing of the running job.
    if level is None or level is Handling.QUARANTINE:
        level = _BY_SEVERITY[alarm.severity]
        if alarm.code in faults.NETWORK_OF and level.disrupts:
            # A reset mends no cable.
            level = Handling.SUB_HEALTH if _is_the_switch(case, alarm) else Handling.SEPARATE
    times = record.occurrences.get(alarm.code, ()) if alarm.counted else ()
    for rule in case.policy.frequencies:
        often = times and alarm.code in rule.event_id and len(within(times, rule.time_window, times[-1])) >= rule.times
        if often and rule.fault_handling is not Handling.QUARANTINE and alarm.code not in case.policy.overrides:
            level = worst(level, rule.fault_handling)
    return level


def _is_the_switch(case: Case, alarm: Active) -> bool:
    return alarm.spared_until is None or case.now < alarm.spared_until


def _is_for_the_planner(case: Case, alarm: Active) -> bool:
    """Most jobs do without a scale-out port, so its fault leaves the NPU in service."""
    return alarm.code in faults.NETWORK_OF and alarm.code != UB_PORT and alarm.code not in case.policy.overrides


def withholds(case: Case, record: Record, alarm: Active) -> bool:
    level = _level(case, record, alarm)
    if alarm.code == faults.CARD_DROPPED or _is_for_the_planner(case, alarm):
        return alarm.code == faults.CARD_DROPPED
    if level is Handling.PRE_SEPARATE:
        # After a restart, kubelet would fail a pod that holds an unhealthy device.
        return case.held is not None and case.npu not in case.held
    return level.rank > Handling.PRE_SEPARATE.rank


def fault(case: Case, record: Record, alarm: Active) -> Fault:
    level, network = _level(case, record, alarm), faults.NETWORK_OF.get(alarm.code)
    name = alarm.name or (f"A {network} port is down" if network else "The driver reports a fault")
    state = "recovered, and watched for a while" if alarm.ended else alarm.severity.name.lower()
    return Fault(
        npu=case.npu,
        code=code_text(alarm.code),
        level=level.value,
        disrupts=level.disrupts and alarm.ended is None and not _is_for_the_planner(case, alarm),
        network=network,
        message=f"{name} ({state})."[:MAX_MESSAGE],
        since=int(alarm.since),
    )
