import itertools
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from a5_operator.diagnosis import scan
from a5_operator.preflight import bundle, files, measurement, options, pairs, plan, report, sums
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


def test_the_time_to_measure_is_added_to_the_deadline():
    chosen = options.parse(["--measure", " 600 ", "--timeout=20"], {}, "preflight")
    assert (chosen.measure, chosen.timeout, chosen.buffer_bytes) == (600, 620, 256 * 2**20)
    assert parsed().measure is None


@pytest.mark.parametrize("argument", ["--measure=1m", "--measure=-1", "--measure=", "--buffer-kib=0"])
def test_a_bad_amount_is_named(argument):
    with pytest.raises(BadUsage, match=f"{argument.partition('=')[0]} is .* whole number"):
        options.parse([argument], {}, "preflight")


def test_bandwidth_ignores_the_warm_up_and_one_stall():
    assert measurement.bandwidth(100, [90, 2, 70, 2]) == 50
    assert [measurement.bytes_moved("all-reduce", 80, ranks) for ranks in (2, 8)] == [80, 140]
    assert measurement.bytes_moved("memory", 80, 1) == 160


@pytest.mark.parametrize("group", [[0, 1], [3, 65535], list(range(7))])
def test_measured_sums_differ_by_rank_element_and_phase(group):
    inputs, expected = zip(*(sums.measured(1, group, rank) for rank in group), strict=True)
    assert all(each == list(map(sum, zip(*inputs, strict=True))) for each in expected)
    assert len({each[0] for each in inputs}) == len(group) and len(set(expected[0])) == sums.PERIOD
    assert all(old != new for old, new in zip(sums.measured(0, group, group[0])[1], expected[0], strict=True))


def test_no_partial_sum_of_the_largest_measured_group_overflows():
    group = range(options.MAX_RANKS)
    first, _ = sums.measured(0, group, 0)
    for column in (range(start, start + len(group)) for start in (min(first), max(first))):
        assert -(2**31) < sum(v for v in column if v < 0) < sum(v for v in column if v > 0) < 2**31


NEAR, FAR = pairs.Link(0, 1, 4), pairs.Link(3, 2, 2)


def meshes(ranks, size, between=None):
    links = {(a, b): NEAR if a // size == b // size else between for a, b in pairs.candidates(ranks, 1, 0)}
    return {pair: link for pair, link in links.items() if link}


def partners(pairings):
    return Counter(itertools.chain.from_iterable(itertools.chain.from_iterable(pairings)))


@pytest.mark.parametrize("ranks", range(4, 17))
def test_every_npu_of_a_mesh_gets_three_partners(ranks):
    pairings = pairs.pairings(meshes(ranks, ranks), ranks)
    assert len(pairings) == 3 + ranks % 2 and min(partners(pairings)[rank] for rank in range(ranks)) == 3


@pytest.mark.parametrize(("size", "between", "far"), [(4, None, False), (4, FAR, False), (2, FAR, True)])
def test_far_links_are_used_only_where_near_ones_are_too_few(size, between, far):
    links = meshes(16, size, between)
    pairings = pairs.pairings(links, 16)
    assert min(partners(pairings)[rank] for rank in range(16)) == 3
    assert any(links[pair] == FAR for pairing in pairings for pair in pairing) == far


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(st.sampled_from(pairs.candidates(9, 1, 0)), st.sampled_from([NEAR, FAR])))
def test_pairs_have_a_link_never_repeat_and_can_run_at_once(links):
    pairings = pairs.pairings(links, 9)
    chosen = list(itertools.chain.from_iterable(pairings))
    assert len(chosen) == len(set(chosen)) and set(chosen) <= set(links) and len(pairings) <= pairs.MAX_PAIRINGS
    assert all(set(partners([pairing]).values()) == {1} for pairing in pairings)
    assert pairings == pairs.pairings(dict(reversed(links.items())), 9)


def test_between_pods_each_npu_is_paired_with_its_like():
    assert pairs.candidates(5, 2, 2) == [(0, 2), (1, 3)] and pairs.candidates(5, 2, 3) == [(0, 3), (1, 4)]
    assert pairs.candidates(6, 3, 6) == []
