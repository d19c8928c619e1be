import json

import pytest

from a5_operator.diagnosis import scan
from a5_operator.preflight import bundle, files, options, plan, report, sums
from a5_operator.preflight.outcome import BadUsage, Failure, Outcome


def parsed(**environment):
    return options.parse([], environment, "preflight")


def test_the_bundle_has_the_same_bytes_each_time():
    assert bundle.build() == bundle.build() and bundle.build().startswith(b"#!/usr/bin/env python3\n")


@pytest.mark.parametrize("ranks", [1, 2, 7, 64])
def test_expected_sums(ranks):
    columns = zip(*(sums.inputs(rank, ranks) for rank in range(ranks)), strict=True)
    assert list(map(sum, columns)) == sums.expected(ranks) and sums.UNWRITTEN not in sums.expected(ranks)


def test_no_partial_sum_of_the_largest_job_overflows():
    first = sums.inputs(0, options.MAX_RANKS)
    for start in (first[0], first[-1]):
        column = range(start, start + options.MAX_RANKS)
        assert -(2**31) < sum(v for v in column if v < 0) < sum(v for v in column if v > 0) < 2**31


def test_the_default_deadline_outlasts_hccls_own():
    assert [parsed(HCCL_CONNECT_TIMEOUT=text).timeout for text in ("", "5", "600", "x")] == [300, 300, 1260, 300]


@pytest.mark.parametrize(
    ("environment", "devices", "words"),
    [
        ({}, 0, "no NPU"),
        ({}, 2, "Say which"),
        ({"A5_RANK_COUNT": "8"}, 2, "table has 4 ranks, and the job 8"),
        ({"A5_FIRST_RANK": "3"}, 2, "ranks 3 to 4, in a job of 4"),
        ({"A5_FIRST_RANK": "1"}, 2, "several nodes"),
    ],
)
def test_ranks_that_do_not_fit(environment, devices, words):
    with pytest.raises((Failure, BadUsage), match=words):
        plan.ranks(parsed(**environment), [plan.Entry(node, ()) for node in "aabb"], devices)


@pytest.mark.parametrize("text", ["", "[]", '{"rank_list": []}', '{"rank_list": [{"rank_id": 1, "level_list": []}]}'])
def test_what_is_no_table(tmp_path, text):
    (tmp_path / "table").write_text(text)
    with pytest.raises(Failure, match="not a table"):
        files.read_table(tmp_path / "table")


def test_the_table_is_a_regular_file_though_a_parent_may_be_a_link(tmp_path):
    (tmp_path / "table").write_text('{"rank_list": [{"rank_id": 0, "level_list": []}]}')
    (tmp_path / "link").symlink_to("table")
    (tmp_path / "data").symlink_to(".")
    assert len(files.read_table(tmp_path / "data/table")) == 1
    for name, words in (("link", "symbolic link"), ("absent", "No such file"), (".", "Not a regular file")):
        with pytest.raises(Failure, match=words):
            files.read_table(tmp_path / name)


def test_the_root_info_file_decides_the_topology_file(tmp_path, monkeypatch):
    root_info = tmp_path / "rootinfo"
    monkeypatch.setenv("HCCL_TOPO_FILE_PATH", str(tmp_path / "topology"))
    (tmp_path / "topology").write_text("{}")
    assert not files.check_topology(root_info), "CANN never reads that variable"
    root_info.write_text(json.dumps({"topo_file_path": str(tmp_path / "topology")}))
    assert files.check_topology(root_info)
    for document, words in (({}, "with a topo_file_path"), ({"topo_file_path": "/absent"}, "/absent, which")):
        root_info.write_text(json.dumps(document))
        with pytest.raises(Failure, match=words):
            files.check_topology(root_info)


@pytest.mark.parametrize(
    "log",
    [
        "",
        *(f"HCCL function error: f, error code is {number}" for number in (1, 4, 9, 19, 24)),
        *(f"Title(EI{number:04}): text" for number in range(1, 21)),
    ],
)
def test_our_own_words_change_no_verdict(log):
    outcome = Outcome("root info", failures=[Failure("step", "It failed.", log, 0, 0, 1)])
    assert scan.read(report.as_text(outcome).encode()).finding == scan.read(log.encode()).finding


def test_the_table_is_proved_without_its_usual_variable_unless_that_is_set_to_nothing():
    assert parsed(A5_RANK_TABLE_FILE="/ours").table == "/ours"
    assert parsed(A5_RANK_TABLE_FILE="/ours", RANK_TABLE_FILE="/own").table == "/own"
    assert parsed(A5_RANK_TABLE_FILE="/ours", RANK_TABLE_FILE="").table is None
