import random
import re
from pathlib import Path

import pytest

from a5_operator.diagnosis import fault_fields, faults, glossary
from a5_operator.diagnosis.rules import RULES
from a5_operator.fabric import fault_codes
from a5_operator.fabric.faults import AgentFaultCode, Handling, code_text

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("queries", "meanings"),
    [
        ("hccl_e_network|HCOMM_E_NETWORK| hccl : 19|19|0x13|errNo[0x0000000005010013]|0x5000013", "HCCL:19"),
        ("HCCL_SUCCESS|HCOMM_SUCCESS", "HCCL:0"),
        ("CCU_E_DRV_BUSY|4098|CCU:0x1002", "CCU:4098"),
        ("2306|0x0902|mission:0x9/0x2|0x09/0x02", "MISSION:0x09/0x02"),
        ("5", "HCCL:5 CQE:5 MISSION:0x05 CUSTOM"),
        ("COMM_TOPO_CUSTOM|hcomm_topo_custom|TOPO_FILE_DESC", "CUSTOM"),
        ("-1", "RESERVED"),
        ("ei0002|(EI0002):", "EI0002"),
        ("81b18603|0x81B18603|[0x0000000081b18603]|event_id=0x81B18603|Error Code : 81B18603", "81B18603"),
        ("2175895043|2175895043.0|2.175895043e+09|-2119072253", "81B18603"),
        ("81078008|0x81078008", "81078008"),
        ("80c98011|0X80C98011|2160689169", "80C98011"),
        ("81078011", "81078011"),
        ("a8021004", "A8021004"),
        ("0000a001|fault:a001|fault 0xA001", "0000A001"),
        ("020001002|0x20001002", "20001002"),
        ("83951635|0x05010013", "HCCL:19"),
        ("507054", "ACL:507054"),
        ("20261226|50705400|1700000000|0x07000013|05010013|A001|0xFFFFFFFF|0x181B18603|fault:|-|1.e|9.9e9", ""),
        ("Ascend910_9599|910_9599", "Ascend950PR_9599"),
        ("ascend910_95|910_95", "Ascend950"),
        ("Ascend910_9391", "Ascend910_93"),
        ("preseparatenpu", "PreSeparateNPU"),
        ("foreign process", "ForeignProcess"),
        ("rt-104|RT104", "RT-104"),
        ("ascend950pr_9599|950PR_9599", "Ascend950PR_9599"),
        ("|EI0099|HCCL:77|errNo[0x0000000007000013]|" + "9" * 5000, ""),
    ],
    ids=lambda text: text[:20],
)
def test_every_spelling(queries, meanings):
    for query in queries.split("|"):
        assert [entry.code for entry in glossary.lookup(query)] == meanings.split(), query


def test_every_finding_and_level_is_explained_and_documented():
    manual = (ROOT / "docs/reference/faults.md").read_text()
    assert [
        name for name in (*AgentFaultCode, *Handling) if not glossary.lookup(name) or f"`{name}`" not in manual
    ] == []


def test_every_code_with_a_default_level_is_explained_and_documented():
    rows = (ROOT / "docs/reference/faults.md").read_text().splitlines()
    for code, level in fault_codes.DEFAULT_LEVELS.items():
        (entry,) = glossary.lookup(code_text(code))
        assert entry.level == level and f"default level is {level}. {faults.LEVELS[level]}" in entry.summary
        assert any(row.startswith(f"| `{level}` |") and entry.code in row for row in rows), entry.code


def test_the_part_and_the_event_of_every_code_that_the_driver_rates_are_named():
    for code in fault_codes.SEVERITIES:
        fields = fault_fields.decode(code)
        assert fields.part and fields.what_happened, code_text(code)


@pytest.mark.parametrize(
    ("code", "severity", "level", "words"),
    [
        ("81B38009", "notice", "RestartNPU", "(CCU): a bus access failed"),
        ("8C0E4E00", "minor", "FreeRestartNPU", "slogd: its heartbeat has stopped"),
        ("80E01801", "critical", "SeparateNPU", "HBM: a memory error could not be corrected"),
        ("4C4BA00C", "major", "RestartNPU", "The host reports a fault in the driver's kernel module"),
        ("81B18604", "minor", "SubHealthFault", "a UB port: the port is configured wrongly"),
        ("8FFE0001", "minor", "SubHealthFault", "does not know (node type 0x7FF, sensor type 0x0, event 1)"),
        ("A8021004", None, None, "black box"),
        ("0000A001", None, None, "may be one of the MCU's"),
    ],
)
def test_any_fault_code_is_decoded_as_far_as_it_can_be(code, severity, level, words):
    (entry,) = glossary.lookup(code)
    assert (entry.kind, entry.severity, entry.level) == ("fault", severity, level)
    assert words in entry.summary and "npu-smi info -t health" in entry.advice


def test_every_code_in_the_chips_layout_has_one_meaning():
    chance = random.Random(0)
    for code in (chance.randrange(0x40000000, 0xC0000000) for _ in range(50)):
        assert [(entry.kind, entry.code) for entry in glossary.lookup(hex(code))] == [("fault", code_text(code))]


def test_every_rule_that_is_cited_is_explained():
    files = [*ROOT.glob("operator/**/*.py"), *ROOT.glob("docs/**/*.md")]
    assert {rule for file in files for rule in re.findall(r"\b(?:RT|TP|RI)-\d{3}", file.read_text())} <= set(RULES)
