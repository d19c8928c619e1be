"""From evidence, policy and memory to each NPU's faults and health."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from a5_operator.api.npunode import Fault
from a5_operator.errors import counted, listed
from a5_operator.fabric import faults
from a5_operator.fabric.faults import Alarm, Finding, Handling, Severity, Vitals, code_text
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.levels import Network
from a5_operator.health.evidence import Evidence
from a5_operator.health.memory import Active, Memory, Quarantine, Record
from a5_operator.health.orders import Orders
from a5_operator.health.policy import Policy, worst

_BY_SEVERITY = {
    Severity.NOTICE: Handling.NOT_HANDLED,
    Severity.MINOR: Handling.SUB_HEALTH,
    Severity.MAJOR: Handling.RESTART,
    Severity.CRITICAL: Handling.SEPARATE,
}
_UB_PORT = faults.PORT_DOWN[Network.UB]
# faultCode.json gives a UB port's level under numbers of its own: for some NPUs of a node, and for all.
_UB_PORT_OF_SOME, _UB_PORT_OF_ALL = 0x020001002, 0x020000002
_PORTS_FALL_SECONDS, _PORTS_RISE_SECONDS = 2, 60
_OBSERVED = (Finding.MISSING, Finding.NO_ANSWER, Finding.BAD_HEALTH, Finding.FOREIGN_PROCESS)
_MAX_FAULTS = 1024
_MAX_MESSAGE = 512
_RELEASE = "`a5ctl npu release` puts it back."


@dataclass(frozen=True)
class Situation:
    evidence: Evidence
    orders: Orders | None = None
    """None until the Node has been read."""
    held: frozenset[PhysicalId] | None = None
    """The NPUs that kubelet has given to pods. None until it has answered."""
    resetting: PhysicalId | None = None


@dataclass(frozen=True)
class Verdict:
    memory: Memory
    faults: tuple[Fault, ...] = ()
    unhealthy: frozenset[PhysicalId] = frozenset()
    due: float | None = None
    """When a new poll could change it though the driver says the same."""


def assess(memory: Memory, situation: Situation, policy: Policy, now: float) -> Verdict:
    evidence = situation.evidence
    # A chip in reset drops off the bus and raises codes, and none of that is news.
    alarms = {
        npu: (evidence.without(npu) if npu == situation.resetting else evidence).alarms(npu, record)
        for npu, record in memory.npus.items()
    }
    all_ports = len(alarms) > 1 and all(_UB_PORT in found for found in alarms.values())
    cases = [_Case(npu, situation, policy, now, all_ports) for npu in memory.npus]
    judged = {case.npu: case.judge(memory.npus[case.npu], alarms[case.npu]) for case in cases}
    of_node = dict(_node_findings(evidence, len(memory.npus)))
    since = _stamped(of_node, memory.findings, now) if evidence.polled_at else memory.findings
    found = [_finding(None, finding, text, since[finding]) for finding, text in of_node.items()]
    found += [fault for _, own, _ in judged.values() for fault in own]
    found = sorted(found, key=lambda fault: not fault.disrupts)[:_MAX_FAULTS]
    times = [time for case in cases for time in case.deadlines(judged[case.npu][0])]
    times += [heard.until for heard in evidence.heard.values()]
    return Verdict(
        memory.model_copy(update={"npus": {npu: record for npu, (record, _, _) in judged.items()}, "findings": since}),
        tuple(sorted(found, key=lambda fault: (-1 if fault.npu is None else fault.npu, fault.code))),
        frozenset(npu for npu, (_, _, unhealthy) in judged.items() if unhealthy),
        min((time for time in times if time > evidence.polled_at), default=None),
    )


def _node_findings(evidence: Evidence, known: int) -> Iterator[tuple[Finding, str]]:
    if evidence.failure:
        yield Finding.DRIVER_ERROR, evidence.failure
    if known < evidence.expected:
        text = f"The driver has never listed {evidence.expected - known} of the node's {evidence.expected} NPUs."
        yield Finding.MISSING, f"{text} Check `npu-smi info` on the node."


def _stamped(findings: Mapping[Finding, str], old: Mapping[Finding, float], now: float) -> dict[Finding, float]:
    return {finding: old.get(finding, now) for finding in findings}


def _finding(npu: PhysicalId | None, finding: Finding, text: str, since: float) -> Fault:
    level = Handling.QUARANTINE if finding in (Finding.QUARANTINED, Finding.FLAPPING) else Handling.OUT_OF_SERVICE
    return Fault(npu=npu, code=finding.value, level=level.value, message=text[:_MAX_MESSAGE], since=int(since))


def within(times: tuple[float, ...], seconds: float, now: float) -> tuple[float, ...]:
    return tuple(time for time in times if now - time < seconds)


@dataclass(frozen=True)
class _Case:
    """Of one NPU."""

    npu: PhysicalId
    situation: Situation
    policy: Policy
    now: float
    all_ports: bool
    """Every NPU of the node has a UB port down, which points at the switch."""

    @property
    def vitals(self) -> Vitals:
        return self.situation.evidence.vitals.get(self.npu, Vitals())

    def judge(self, record: Record, alarms: Mapping[int, Alarm]) -> tuple[Record, list[Fault], bool]:
        """The new record, the faults, and whether the NPU is out of service."""
        record = self._with_alarms(self._with_orders(record), alarms)
        found = [self._fault(record, alarm) for alarm in record.alarms]
        record = self._with_processes(self._with_quarantine(record, any(fault.disrupts for fault in found)))
        findings = dict(self._findings(record))
        since = _stamped(findings, record.findings, self.now)
        if not self.situation.evidence.vitals:
            # Without the driver's word, what only the driver can show has not ended for certain.
            since |= {finding: time for finding, time in record.findings.items() if finding in _OBSERVED}
        unhealthy = bool(findings) or any(self._withholds(record, alarm) for alarm in record.alarms)
        found += [_finding(self.npu, finding, text, since[finding]) for finding, text in findings.items()]
        return record.model_copy(update={"findings": since}), found, unhealthy

    def _with_orders(self, record: Record) -> Record:
        orders = self.situation.orders
        if orders is None:
            return record
        update: dict[str, object] = {"by_hand": orders.quarantines.get(self.npu)}
        if (token := orders.releases.get(self.npu, record.released)) != record.released:
            update |= {"released": token, "quarantine": None, "failures": (), "occurrences": {}, "resets": ()}
        return record.model_copy(update=update)

    def _with_alarms(self, record: Record, alarms: Mapping[int, Alarm]) -> Record:
        old = {alarm.code: alarm for alarm in record.alarms}
        active = []
        for code in sorted({*old, *alarms}):
            rule = None if code in self.policy.overrides else self.policy.durations.get(code)
            if code not in alarms:
                ended = old[code].ended or self.now
                if rule and old[code].counted and self.now < ended + rule.recover_timeout:
                    active.append(old[code].model_copy(update={"ended": ended}))
                continue
            since, was_counted = (old[code].since, old[code].counted) if code in old else (self.now, False)
            # Only a poll can say that a fault has lasted: its recovery event may have been lost.
            seen_at = self.situation.evidence.polled_at if self.vitals.health is not None else since
            counts = was_counted or not rule or max(seen_at, since) >= since + rule.fault_timeout
            severity, name = alarms[code].severity, alarms[code].name
            severity = Severity.CRITICAL if severity is None else severity
            active.append(
                Active(
                    code=code,
                    severity=severity,
                    name=name,
                    since=since,
                    counted=counts,
                    spared_until=self._spared_until(code, old.get(code)),
                )
            )
            if counts and not was_counted:
                record = self._with_occurrence(record, active[-1])
        return record.model_copy(update={"alarms": tuple(active)})

    def _spared_until(self, code: int, old: Active | None) -> float | None:
        """When a switch fails and returns, the ports follow one by one."""
        if code != _UB_PORT or self.all_ports:
            return None
        return self.now + _PORTS_FALL_SECONDS if old is None else old.spared_until or self.now + _PORTS_RISE_SECONDS

    def _is_the_switch(self, alarm: Active) -> bool:
        return alarm.spared_until is None or self.now < alarm.spared_until

    def _with_occurrence(self, record: Record, alarm: Active) -> Record:
        code, quarantine = alarm.code, None
        rules = [rule for rule in self.policy.frequencies if code in rule.event_id]
        if rules and code not in self.policy.overrides:
            longest = max(rule.time_window for rule in rules)
            times = (*within(record.occurrences.get(code, ()), longest, self.now), self.now)
            times = times[-max(rule.times for rule in rules) :]
            record = record.model_copy(update={"occurrences": record.occurrences | {code: times}})
            for rule in rules:
                often = len(within(times, rule.time_window, self.now)) >= rule.times
                if often and rule.fault_handling is Handling.QUARANTINE:
                    why = f"It had fault {code_text(code)} {counted(rule.times, 'time')} in {rule.time_window:,.0f} s."
                    quarantine = Quarantine(why=why, release_seconds=rule.release_time_window, code=code)
        if self._stated(alarm) is Handling.QUARANTINE:
            quarantine = Quarantine(why=f"It had fault {code_text(code)}, whose level is {Handling.QUARANTINE}.")
        return record.model_copy(update={"quarantine": record.quarantine or quarantine})

    def _with_quarantine(self, record: Record, failing: bool) -> Record:
        rule, failures, quarantine = self.policy.flapping, record.failures, record.quarantine
        # A card that is merely slow to start also looks dropped.
        unseen = self.vitals.dropped and self.npu not in self.situation.evidence.answered
        if failing and not record.failing and rule.times and not unseen:
            failures = (*within(failures, rule.window_seconds, self.now), self.now)[-rule.times :]
            if len(failures) == rule.times and quarantine is None:
                why = f"It failed {counted(rule.times, 'time')} in {rule.window_seconds:,.0f} s."
                quarantine = Quarantine(why=why, release_seconds=rule.release_seconds)
        if quarantine and quarantine.release_seconds:
            noisy = failing or any(alarm.code == quarantine.code for alarm in record.alarms)
            quiet_since = None if noisy else quarantine.quiet_since or self.now
            quarantine = quarantine.model_copy(update={"quiet_since": quiet_since})
            if quiet_since and self.now >= quiet_since + quarantine.release_seconds:
                quarantine, failures = None, ()
        return record.model_copy(update={"failing": failing, "failures": failures, "quarantine": quarantine})

    def _with_processes(self, record: Record) -> Record:
        held, processes = self.situation.held, self.vitals.processes
        if processes == () or self.npu in (held or ()):
            return record.model_copy(update={"stray_since": None})
        if processes and held is not None:
            return record.model_copy(update={"stray_since": record.stray_since or self.now})
        return record

    def _stated(self, alarm: Active) -> Handling | None:
        """The level that the administrator's values and files give."""
        if alarm.code in self.policy.overrides:
            return self.policy.overrides[alarm.code]
        if rule := self.policy.durations.get(alarm.code):
            return rule.fault_handling if alarm.counted else Handling.NOT_HANDLED
        port = _UB_PORT_OF_ALL if self._is_the_switch(alarm) else _UB_PORT_OF_SOME
        return self.policy.listed.get(port if alarm.code == _UB_PORT and port in self.policy.listed else alarm.code)

    def _level(self, record: Record, alarm: Active) -> Handling:
        level = self._stated(alarm)
        # A quarantine is a fault of its own, and says nothing of the running job.
        if level is None or level is Handling.QUARANTINE:
            level = _BY_SEVERITY[alarm.severity]
            if alarm.code in faults.NETWORK_OF and level.disrupts:
                # A reset mends no cable.
                level = Handling.SUB_HEALTH if self._is_the_switch(alarm) else Handling.SEPARATE
        times = record.occurrences.get(alarm.code, ()) if alarm.counted else ()
        for rule in self.policy.frequencies:
            often = (
                times and alarm.code in rule.event_id and len(within(times, rule.time_window, times[-1])) >= rule.times
            )
            if often and rule.fault_handling is not Handling.QUARANTINE and alarm.code not in self.policy.overrides:
                level = worst(level, rule.fault_handling)
        return level

    def _is_for_the_planner(self, alarm: Active) -> bool:
        """Most jobs do without a scale-out port, so its fault leaves the NPU in service."""
        return alarm.code in faults.NETWORK_OF and alarm.code != _UB_PORT and alarm.code not in self.policy.overrides

    def _withholds(self, record: Record, alarm: Active) -> bool:
        level = self._level(record, alarm)
        if alarm.code == faults.CARD_DROPPED or self._is_for_the_planner(alarm):
            return alarm.code == faults.CARD_DROPPED
        if level is Handling.PRE_SEPARATE:
            # After a restart, kubelet would fail a pod that holds an unhealthy device.
            return self.situation.held is not None and self.npu not in self.situation.held
        return level.rank > Handling.PRE_SEPARATE.rank

    def _fault(self, record: Record, alarm: Active) -> Fault:
        level, network = self._level(record, alarm), faults.NETWORK_OF.get(alarm.code)
        name = alarm.name or (f"A {network} port is down" if network else "The driver reports a fault")
        state = "recovered, and watched for a while" if alarm.ended else alarm.severity.name.lower()
        return Fault(
            npu=self.npu,
            code=code_text(alarm.code),
            level=level.value,
            disrupts=level.disrupts and alarm.ended is None and not self._is_for_the_planner(alarm),
            network=network,
            message=f"{name} ({state})."[:_MAX_MESSAGE],
            since=int(alarm.since),
        )

    def _findings(self, record: Record) -> Iterator[tuple[Finding, str]]:
        if record.by_hand is not None:
            yield Finding.QUARANTINED, f"By hand: {record.by_hand[:400].rstrip('.') or 'no reason given'}. {_RELEASE}"
        if record.quarantine:
            yield Finding.FLAPPING, f"{record.quarantine.why} {_RELEASE}"
        if self.npu == self.situation.resetting:
            yield Finding.RESETTING, "The agent is resetting it."
            return
        yield from self._observed(record)
        rule = self.policy.hot_reset
        if (
            rule.enabled
            and record.failing
            and len(within(record.resets, rule.window_seconds, self.now)) >= rule.attempts
        ):
            spent = f"{counted(rule.attempts, 'reset')} in {rule.window_seconds:,.0f} s"
            yield Finding.RESETS_SPENT, f"It has had its {spent}. `a5ctl npu release` allows more."

    def _observed(self, record: Record) -> Iterator[tuple[Finding, str]]:
        evidence, vitals = self.situation.evidence, self.vitals
        dropped = any(alarm.code == faults.CARD_DROPPED for alarm in record.alarms)
        if evidence.vitals and self.npu not in evidence.vitals and not dropped:
            yield Finding.MISSING, "The driver no longer lists it. Check `npu-smi info` on the node."
        if vitals.trouble:
            yield Finding.NO_ANSWER, vitals.trouble
        explained = max((alarm.severity for alarm in record.alarms), default=Severity.NOTICE)
        if vitals.health is not None and vitals.health > max(explained, Severity.MINOR):
            yield Finding.BAD_HEALTH, f"The driver rates it {vitals.health.name.lower()}, and gives no code for that."
        # Only a poll after the grace period shows that the process has stayed.
        stayed = record.stray_since and evidence.polled_at >= record.stray_since + self.policy.foreign_process_seconds
        if stayed and (
            Finding.FOREIGN_PROCESS in record.findings or (vitals.processes and self.situation.held is not None)
        ):
            which = f" (host pid {listed(list(map(str, vitals.processes)))})" if vitals.processes else ""
            yield Finding.FOREIGN_PROCESS, f"A process that belongs to no pod is using it{which}. End that process."

    def deadlines(self, record: Record) -> Iterator[float]:
        for alarm in record.alarms:
            if alarm.spared_until:
                yield alarm.spared_until
            if rule := self.policy.durations.get(alarm.code):
                yield alarm.ended + rule.recover_timeout if alarm.ended else alarm.since + rule.fault_timeout
        if record.stray_since:
            yield record.stray_since + self.policy.foreign_process_seconds
        if record.quarantine and record.quarantine.quiet_since:
            yield record.quarantine.quiet_since + record.quarantine.release_seconds
