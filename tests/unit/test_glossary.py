import re
from pathlib import Path

import pytest

from a5_operator.diagnosis import glossary
from a5_operator.diagnosis.rules import RULES
from a5_operator.fabric.faults import Finding, Handling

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
        ("81b18603|0x81B18603", "81B18603"),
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
    manual = (ROOT / "docs/health.md").read_text()
    assert [name for name in (*Finding, *Handling) if not glossary.lookup(name) or f"`{name}`" not in manual] == []


def test_every_rule_that_is_cited_is_explained():
    files = [*ROOT.glob("operator/**/*.py"), *ROOT.glob("docs/*.md")]
    assert {rule for file in files for rule in re.findall(r"\b(?:RT|TP|RI)-\d{3}", file.read_text())} <= set(RULES)
