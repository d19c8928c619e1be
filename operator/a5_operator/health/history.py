"""Updates an NPU's record: the administrator's requests, alarms, quarantine, and processes that belong to no pod."""

from collections.abc import Iterator, Mapping

from a5_operator.errors import counted
from a5_operator.fabric.faults import Alarm, Handling, Severity, code_text
from a5_operator.health import grading
from a5_operator.health.context import UB_PORT, NpuContext
from a5_operator.health.state import ActiveAlarm, NpuRecord, Quarantine, within

_PORTS_FALL_SECONDS, _PORTS_RISE_SECONDS = 2, 60


def with_admin_requests(context: NpuContext, record: NpuRecord) -> NpuRecord:
    requests = context.requests
    if requests is None:
        return record
    update: dict[str, object] = {"by_hand": requests.quarantines.get(context.npu)}
    if (token := requests.releases.get(context.npu, record.released)) != record.released:
        update |= {"released": token, "quarantine": None, "failures": (), "occurrences": {}, "resets": ()}
    return record.model_copy(update=update)


def with_alarms(context: NpuContext, record: NpuRecord, alarms: Mapping[int, Alarm]) -> NpuRecord:
    old = {alarm.code: alarm for alarm in record.alarms}
    active = []
    for code in sorted({*old, *alarms}):
        rule = None if code in context.policy.overrides else context.policy.durations.get(code)
        if code not in alarms:
            ended = old[code].ended or context.now
            if rule and old[code].counted and context.now < ended + rule.recover_timeout:
                active.append(old[code].model_copy(update={"ended": ended}))
            continue
        since, was_counted = (old[code].since, old[code].counted) if code in old else (context.now, False)
        # Only a poll can say that a fault has lasted: its recovery event may have been lost.
        seen_at = context.observations.polled_at if context.vitals.health is not None else since
        counts = was_counted or not rule or max(seen_at, since) >= since + rule.fault_timeout
        severity, name = alarms[code].severity, alarms[code].name
        severity = Severity.CRITICAL if severity is None else severity
        active.append(
            ActiveAlarm(
                code=code,
                severity=severity,
                name=name,
                estimated=alarms[code].estimated,
                since=since,
                counted=counts,
                spared_until=_spared_until(context, code, old.get(code)),
            )
        )
        if counts and not was_counted:
            record = _with_occurrence(context, record, active[-1])
    return record.model_copy(update={"alarms": tuple(active)})


def _spared_until(context: NpuContext, code: int, old: ActiveAlarm | None) -> float | None:
    """Returns until when a UB port's fault is blamed on the link's other end. None means that no end is set yet.

    When a switch fails or recovers, the ports follow one by one, so they get some time to do so.
    """
    if code != UB_PORT or context.all_ports_down:
        return None
    # A chip in reset takes down the ports that are wired to it. That does not explain a port that had already failed.
    if context.node_is_resetting and (old is None or grading.is_spared(context, old)):
        return None
    return context.now + _PORTS_FALL_SECONDS if old is None else old.spared_until or context.now + _PORTS_RISE_SECONDS


def _with_occurrence(context: NpuContext, record: NpuRecord, alarm: ActiveAlarm) -> NpuRecord:
    code, quarantine = alarm.code, None
    rules = [rule for rule in context.policy.frequencies if code in rule.event_id]
    if rules and code not in context.policy.overrides:
        longest = max(rule.time_window for rule in rules)
        times = (*within(record.occurrences.get(code, ()), longest, context.now), context.now)
        times = times[-max(rule.times for rule in rules) :]
        record = record.model_copy(update={"occurrences": record.occurrences | {code: times}})
        for rule in rules:
            often = len(within(times, rule.time_window, context.now)) >= rule.times
            if often and rule.fault_handling is Handling.QUARANTINE:
                why = f"It had fault {code_text(code)} {counted(rule.times, 'time')} in {rule.time_window:,.0f} s."
                quarantine = Quarantine(why=why, release_seconds=rule.release_time_window, code=code)
    if grading.configured_level(context, alarm) is Handling.QUARANTINE:
        quarantine = Quarantine(why=f"It had fault {code_text(code)}, whose level is {Handling.QUARANTINE}.")
    return record.model_copy(update={"quarantine": record.quarantine or quarantine})


def with_quarantine(context: NpuContext, record: NpuRecord, failing: bool) -> NpuRecord:
    rule, failures, quarantine = context.policy.flapping, record.failures, record.quarantine
    # A card that is merely slow to start also looks dropped.
    unseen = context.vitals.dropped and context.npu not in context.observations.answered
    if failing and not record.failing and rule.times and not unseen:
        failures = (*within(failures, rule.window_seconds, context.now), context.now)[-rule.times :]
        if len(failures) == rule.times and quarantine is None:
            why = f"It failed {counted(rule.times, 'time')} in {rule.window_seconds:,.0f} s."
            quarantine = Quarantine(why=why, release_seconds=rule.release_seconds)
    if quarantine and quarantine.release_seconds:
        faulty = failing or any(alarm.code == quarantine.code for alarm in record.alarms)
        quiet_since = None if faulty else quarantine.quiet_since or context.now
        quarantine = quarantine.model_copy(update={"quiet_since": quiet_since})
        if quiet_since and context.now >= quiet_since + quarantine.release_seconds:
            quarantine, failures = None, ()
    return record.model_copy(update={"failing": failing, "failures": failures, "quarantine": quarantine})


def with_processes(context: NpuContext, record: NpuRecord) -> NpuRecord:
    allocated, processes = context.allocated, context.vitals.processes
    if processes == () or context.npu in (allocated or ()):
        return record.model_copy(update={"stray_since": None})
    if processes and allocated is not None:
        return record.model_copy(update={"stray_since": record.stray_since or context.now})
    return record


def deadlines(context: NpuContext, record: NpuRecord) -> Iterator[float]:
    for alarm in record.alarms:
        if alarm.spared_until:
            yield alarm.spared_until
        if rule := context.policy.durations.get(alarm.code):
            yield alarm.ended + rule.recover_timeout if alarm.ended else alarm.since + rule.fault_timeout
    if context.validation_until:
        yield context.validation_until
    if record.stray_since:
        yield record.stray_since + context.policy.foreign_process_seconds
    if record.quarantine and record.quarantine.quiet_since:
        yield record.quarantine.quiet_since + record.quarantine.release_seconds
