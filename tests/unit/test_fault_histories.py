"""Sequences of polls in which one look alone would mislead."""

from a5_operator.agent.monitor import Monitor
from a5_operator.fabric.faults import Alarm, Severity, Vitals
from a5_operator.fabric.hardware import Device, Hardware
from a5_operator.health.memory import Memory
from a5_operator.health.policy import Policy

SOUND = Vitals((), Severity.NOTICE, ())
PORT_DOWN = Vitals((Alarm(0x81B18603, Severity.MAJOR),), Severity.MAJOR, ())
BROKEN = Vitals((Alarm(1, Severity.CRITICAL),), Severity.CRITICAL, ())


def poll(monitor, now, vitals=None, count=8, mainboard=3):
    devices = tuple(Device(npu, npu, vitals=(vitals or {}).get(npu, SOUND)) for npu in range(count))
    monitor.polled(Hardware(mainboard, devices, 8 if mainboard else count), now)
    return monitor.judge(now)


def disrupted(verdict):
    return [fault.npu for fault in verdict.faults if fault.disrupts]


def started(memory=None):
    return Monitor(Policy(), memory or Memory())


def test_ports_that_follow_their_switch_disrupt_nothing_unless_one_stays_down():
    monitor = started()
    for now, down in ((1, 3), (1.5, 8), (100, 8), (101, 5), (110, 1), (160, 1)):
        assert disrupted(poll(monitor, now, dict.fromkeys(range(down), PORT_DOWN))) == []
    assert disrupted(poll(monitor, 161, {0: PORT_DOWN})) == [0]


def test_a_bare_code_is_no_worse_than_the_health_value():
    monitor = started()
    assert poll(monitor, 1, {3: Vitals((Alarm(1), Alarm(2)), Severity.CRITICAL, ())}).unhealthy == {3}
    assert not poll(monitor, 20, {3: Vitals((Alarm(2),), Severity.NOTICE, ())}).unhealthy


def test_a_failed_poll_does_not_hide_a_dropped_card():
    monitor = started()
    poll(monitor, 1)
    monitor.failed("it crashed", 5)
    assert disrupted(poll(monitor, 10, count=7)) == [7]


def test_slow_starts_are_not_flapping():
    monitor = started()
    for hour in range(1, 5):
        monitor = started(monitor.memory)
        poll(monitor, hour * 3600, dict.fromkeys(range(1, 8), Vitals(dropped=True)))
        assert not poll(monitor, hour * 3600 + 10).unhealthy


def test_a_root_info_file_drops_no_card_and_ends_no_quarantine():
    monitor = started()
    for now in range(1, 7):
        poll(monitor, now * 10, {2: BROKEN} if now % 2 else {})
    unknown = dict.fromkeys(range(8), Vitals())
    poll(monitor, 100, unknown, mainboard=None)
    assert [(f.npu, f.code) for f in poll(monitor, 110, unknown, count=7, mainboard=None).faults] == [(2, "Flapping")]
    assert poll(monitor, 120).unhealthy == {2}
