"""The pure side of health, on a clock of our own."""

import dataclasses
import json

import pytest

from a5_operator.fabric import fault_codes
from a5_operator.fabric.faults import Alarm, Assertion, Event, Severity
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.health import admin_requests, policy, reset
from tests.support.health import monitor_without_driver

START = 1_000_000
NODE = SimulatedNode(product=Product.SUPER_POD_850)
UB, UBOE = "81B18603", "81078607"


class Story:
    def __init__(self, **values):
        self.policy, problems = policy.load(values)
        assert problems == ()
        self.values = values
        self.monitor = monitor_without_driver(**values)
        self.set(allocated=frozenset())

    def set(self, **news):
        self.monitor.inputs = dataclasses.replace(self.monitor.inputs, **news)

    def poll(self, at, *codes, npus=(3,), **fields):
        """Each code is CODE or CODE:SEVERITY."""
        parts = [code.partition(":") for code in codes]
        faults = [{"npu": npu, "code": code, "severity": how or "major"} for npu in npus for code, _, how in parts]
        self.monitor.record_poll(NODE.model_copy(update={"faults": faults, **fields}).hardware(), START + at)
        return self.told(at)

    def record_events(self, at, code, assertion):
        device = NODE.hardware().devices[3].logical_id
        self.monitor.record_events([Event(device, Alarm(int(code, 16), Severity.CRITICAL), assertion)], START + at)
        return self.told(at)

    def told(self, at):
        """The levels of npu-3's faults, or their codes if they are words; ! if it disrupts; and whether it is out."""
        assessment = self.monitor.assess(START + at)
        own = [fault for fault in assessment.faults if fault.npu == 3]
        words = [(fault.code if fault.code.isalpha() else fault.level) + "!" * fault.disrupts for fault in own]
        return " ".join([*words, *["out"] * (3 in assessment.unhealthy)])

    def restart(self):
        self.monitor = monitor_without_driver(self.monitor.state, **self.values)


@pytest.mark.parametrize(
    ("values", "codes", "told"),
    [
        ({}, "A1:notice", "NotHandleFault"),
        ({}, "A1:minor", "SubHealthFault"),
        ({}, "A1:major", "RestartNPU! out"),
        ({}, "A1:critical", "SeparateNPU! out"),
        ({}, UB, "SeparateNPU! out"),
        ({}, f"{UB}:minor", "SeparateNPU! out"),
        ({"overrides": {UB: "SubHealthFault"}}, f"{UB}:minor", "SubHealthFault"),
        ({"overrides": {"020001002": "PreSeparateNPU"}}, f"{UB}:minor", "PreSeparateNPU out"),
        ({"overrides": {"8C084E00": "ManuallySeparateNPU"}}, "8C084E00:minor", "FreeRestartNPU! Flapping out"),
        ({"faultCode": {"NotHandleFaultCodes": [UB]}}, f"{UB}:minor", "NotHandleFault"),
        ({"faultCode": {"RestartNPUCodes": ["81A44E00"]}}, "81A44E00", "RestartNPU! out"),
        ({"faultCode": {"RestartNPUCodes": ["A1"]}}, "80818C00:minor", "SeparateNPU! out"),
        ({}, f"{UBOE}:critical", "SubHealthFault"),
        ({"overrides": {UBOE: "SeparateNPU"}}, UBOE, "SeparateNPU! out"),
        ({"overrides": {" 0xa1": "nothandlefault "}}, "A1:critical", "NotHandleFault"),
        ({"overrides": {"2349354496": "SubHealthFault"}}, "8C084E00", "SubHealthFault"),
        ({"overrides": {"A1": "ManuallySeparateNPU"}}, "A1:minor", "SubHealthFault Flapping out"),
        ({"faultCode": {"NotHandleFaultCodes": ["A1"]}}, "A1 A2:critical", "NotHandleFault SeparateNPU! out"),
        ({"faultCode": {"SeparateNPUCodes": ["A1"], "NotHandleFaultCodes": ["a1"]}}, "A1:minor", "SeparateNPU! out"),
        ({"faultCode": {"SeparateNPUCodes": ["A1"]}, "overrides": {"A1": "SubHealthFault"}}, "A1", "SubHealthFault"),
        ({"faultCode": {"NotHandleFaultCodes": [UB], "SeparateNPUCodes": ["020001002"]}}, UB, "SeparateNPU! out"),
    ],
)
def test_levels(values, codes, told):
    story = Story(**values)
    story.poll(0, *codes.split())
    assert story.poll(2, *codes.split()) == told


@pytest.mark.parametrize(
    ("codes", "severity", "told"),
    [
        ("81B18603 80818C00", "minor", "SeparateNPU! out"),
        ("81AF8004", "minor", "RestartNPU! out"),
        ("81B38009", "notice", "RestartNPU! out"),
        ("40F84E00", "critical", "RestartNPU! out"),
        ("8C084E00 8C0E4E00 8C0A4E00 8C104E00 8C0C4E00 8C124E00", "minor", "FreeRestartNPU! out"),
        ("8C044E00 8C064E00 8C464E00 8C17A005 8C1DA005 8C19A005", "minor", "FreeRestartNPU! out"),
        ("80C98008 80C98002 80C98003 80C98009 80CB8008 80CB8002 80CB8009", "minor", "RestartRequest! out"),
        ("81318008 80D58000 80D58009 80D98008 80DD8000 80DD8003", "minor", "RestartRequest! out"),
        ("80E20207", "major", "SubHealthFault"),
        ("80F7860C 81A44E00 81B78009 81B58004 81078008", "major", "NotHandleFault"),
    ],
)
def test_default_levels_with_the_drivers_own_severities(codes, severity, told):
    for code in codes.split():
        assert fault_codes.severity(int(code, 16)).name.lower() == severity, code
        story = Story()
        story.poll(0, f"{code}:{severity}")
        assert story.poll(2, f"{code}:{severity}") == told, code


@pytest.mark.parametrize(
    ("npus", "fields", "told"),
    [
        (range(8), {}, "SubHealthFault"),
        (range(7), {}, "SeparateNPU! out"),
        (range(7), {"dropped": [7]}, "SubHealthFault"),
        (range(7), {"missing": [7]}, "SubHealthFault"),
        ((2, 3), {"dropped": [7]}, "SeparateNPU! out"),
    ],
)
def test_a_ub_port_down_on_every_npu_that_is_up_is_not_their_fault(npus, fields, told):
    story = Story()
    story.poll(0)
    assert [story.poll(at, f"{UB}:minor", npus=npus, **fields) for at in (1, 100)] == ["SubHealthFault", told]


def test_a_hot_reset_excuses_the_ports_that_it_takes_down_and_no_others():
    story = Story()
    story.set(resetting=0)
    assert [story.poll(at, f"{UB}:minor", npus=(1, 2, 3)) for at in (0, 100)] == ["SubHealthFault"] * 2
    story.set(resetting=None)
    assert [story.poll(at, f"{UB}:minor") for at in (101, 161)] == ["SubHealthFault", "SeparateNPU! out"]
    story.set(resetting=0)
    assert story.poll(200, f"{UB}:minor") == "SeparateNPU! out"


@pytest.mark.parametrize(("code", "after"), [("80CB8009", ""), ("80CB8008", "Flapping out")])
def test_a_jobs_bad_addresses_quarantine_no_npu_but_ecc_errors_do(code, after):
    story = Story()
    for at in (0, 100, 200):
        assert story.poll(at, f"{code}:minor").startswith("RestartRequest!")
        story.poll(at + 1)
    assert story.told(300) == after


def test_no_override_puts_a_dropped_card_in_service():
    assert Story(overrides={"40F84E00": "NotHandleFault"}).poll(0, dropped=[3]) == "NotHandleFault out"


def test_pre_separation_waits_for_the_pod():
    story = Story(overrides={"A1": "PreSeparateNPU"})
    story.set(allocated={3})
    assert story.poll(0, "A1") == "PreSeparateNPU"
    story.set(allocated=set())
    assert story.told(1) == "PreSeparateNPU out"


def test_a_list_that_lags_behind_the_events_is_one_failure():
    story = Story(flapping={"times": 2})
    story.poll(0)
    assert story.record_events(1, "A1", Assertion.RAISED) == story.poll(1.1) == "SeparateNPU! out"
    story.poll(3, "A1:critical")
    assert story.record_events(4, "A1", Assertion.RECOVERED) == story.poll(4.1, "A1:critical") == "SeparateNPU! out"
    assert story.poll(5.1) == ""


def test_a_one_off_fault_passes():
    story = Story()
    story.poll(0)
    assert [story.record_events(1, "A1", Assertion.ONCE), story.poll(9), story.poll(12)] == [
        *["SeparateNPU! out"] * 2,
        "",
    ]


def test_flapping_counts_within_its_window_and_may_end_by_itself():
    story = Story(flapping={"times": 2, "windowSeconds": 100, "releaseSeconds": 50})
    assert [story.poll(0, "A1"), story.poll(1), story.poll(200, "A1"), story.poll(201)][-1] == ""
    assert story.poll(210, "A2") == "RestartNPU! Flapping out"
    assert [story.poll(at) for at in (300, 349, 350)] == ["Flapping out", "Flapping out", ""]


def test_a_validation_offers_quarantined_npus_until_its_deadline_and_keeps_their_record():
    story = Story(flapping={"times": 1})
    story.set(requests=admin_requests.AdminRequests({3: "fan"}, validation_until=START + 100))
    assert [story.poll(0, "A1"), story.poll(1)] == ["RestartNPU! Flapping Quarantined out", "Flapping Quarantined"]
    assert story.monitor.assessment.due == START + 100
    assert [story.told(99), story.told(100)] == ["Flapping Quarantined", "Flapping Quarantined out"]
    story.restart()  # Until it has read the Node, a new agent knows of no validation.
    assert story.poll(50) == "Flapping Quarantined out"


def test_a_release_works_once():
    story = Story(flapping={"times": 1})
    story.poll(0, "A1")
    story.set(requests=admin_requests.AdminRequests(releases={3: "monday"}))
    assert [story.told(1), story.poll(2)] == ["RestartNPU! out", ""]
    story.poll(3, "A1")
    story.restart()
    story.set(requests=admin_requests.AdminRequests(releases={3: "monday"}))
    assert story.poll(4) == "Flapping out"


@pytest.mark.parametrize(
    ("handling", "second", "after"),
    [("ManuallySeparateNPU", "SubHealthFault Flapping out", "Flapping out"), ("SeparateNPU", "SeparateNPU! out", "")],
)
def test_fault_frequency(handling, second, after):
    rule = {"EventId": ["A1"], "TimeWindow": 60, "Times": 2, "FaultHandling": handling, "ReleaseTimeWindow": 500}
    story = Story(faultCustomization={"FaultFrequency": [rule]})
    assert [story.poll(0, "A1:minor"), story.poll(1)] == ["SubHealthFault", ""]
    story.restart()
    assert [story.poll(2, "A1:minor"), story.poll(100, "A1:minor")] == [second] * 2
    assert [story.poll(101), story.poll(601)] == [after, ""]


def test_fault_duration():
    rule = {"EventId": ["A1"], "FaultTimeout": 20, "RecoverTimeout": 60, "FaultHandling": "SeparateNPU"}
    story = Story(faultCustomization={"FaultDuration": [rule]})
    assert [story.poll(0, "A1"), story.poll(10), story.poll(11, "A1")] == ["NotHandleFault", "", "NotHandleFault"]
    assert story.monitor.assessment.due == START + 31
    assert story.poll(40, hung=[3]) == "NotHandleFault NoAnswer out"
    assert story.poll(41, "A1") == "SeparateNPU! out"
    assert [story.poll(at) for at in (50, 109, 110)] == ["SeparateNPU out", "SeparateNPU out", ""]


def test_a_process_is_foreign_only_without_a_pod_and_after_its_grace():
    story, busy = Story(), {"processes": {3: [7]}}
    story.set(allocated={3})
    assert [story.poll(0, **busy), story.poll(100, **busy)] == ["", ""]
    story.set(allocated=set())
    assert [story.told(101), story.told(200), story.poll(201, **busy)] == ["", "", "ForeignProcess out"]
    story.restart()
    story.told(250)
    assert (story.poll(300, **busy), story.monitor.assessment.faults[0].since) == ("ForeignProcess out", START + 201)
    assert story.poll(301) == ""


@pytest.mark.parametrize(
    ("codes", "fields", "news", "chosen"),
    [
        (["A1"], {}, {}, 3),
        ([], {"dropped": [3]}, {}, 3),
        (["A1:minor"], {}, {}, None),
        (["81B38009:notice"], {}, {}, 3),
        (["81A44E00"], {}, {}, None),
        (["A1", "A2:critical"], {}, {}, None),
        ([UB], {}, {}, None),
        (["A1"], {"processes": {3: [7]}}, {}, None),
        (["A1"], {}, {"allocated": {3}}, None),
        (["A1"], {}, {"allocated": None}, None),
        (["A1"], {}, {"requests": admin_requests.AdminRequests({3: ""})}, None),
    ],
)
def test_what_is_reset(codes, fields, news, chosen):
    story = Story(hotReset={"enabled": "true"})
    story.set(**news)
    story.poll(0, *codes, **fields)
    assessment, rule = story.monitor.assessment, story.policy.hot_reset
    idle = reset.idle_since({}, assessment, story.monitor.inputs, START)
    assert [reset.choose(idle, assessment, rule, START + at) for at in (59, 60)] == [None, chosen]
    assert reset.choose(idle, assessment, policy.HotReset(), START + 60) is None


def test_files_read_the_same_however_they_were_saved():
    rule = {"EventId": ["80E18005"], "TimeWindow": 60, "Times": 2, "FaultHandling": "SeparateNPU"}
    codes = {"RestartNPUCodes": ["80E18005"], "PreSeparateNPUCodes": []}
    tidy = {"faultCode": codes, "faultCustomization": {"GraceTolerance": {"Wait": 1}, "FaultFrequency": [rule]}}
    saved = {
        name: "\ufeff"
        + json.dumps(file, indent="\t").lower().replace("\n", "\r\n").replace('"80', '" 0x80').replace("60", '"60"')
        for name, file in tidy.items()
    }
    assert policy.load(saved) == policy.load(tidy) == (policy.load(tidy)[0], ())


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"faultCode": "faultCode.json"}, "faultCode: should be the file's content, given with --set-file"),
        ({"faultCode": '{"RestartNPUCodes": ["A1", "xyz"]}'}, "RestartNPUCodes[1]: should be a fault code"),
        ({"faultCode": '{"FaultFrequency": []}'}, "'FaultFrequency' should be a level followed by Codes"),
        ({"faultCustomization": '{"FaultDuration": [{"EventId": []}]}'}, "FaultDuration[0].FaultHandling is missing"),
        ({"overrides": {"A1": "Ignore"}}, "overrides['A1']: level: should be one of NotHandleFault"),
        ({"overrides": {"8e+210": "SeparateNPU"}}, "in quotes"),
        ({"overrides": ["A1"]}, "should map codes to levels"),
        ({"hotReset": {"enable": True}}, "hotReset: enable"),
        ({"flaping": 1}, "flaping: is not a known setting"),
    ],
)
def test_a_wrong_value_is_named_and_the_others_count(values, words):
    found, (problem,) = policy.load(values | {"foreignProcessSeconds": "5"})
    assert (words in problem, found) == (True, policy.Policy(foreign_process_seconds=5)), problem
