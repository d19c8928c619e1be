"""The commands that need no cluster, as real processes."""

import json
import os

import pytest

from a5_operator.fabric import rootinfo, wiring
from a5_operator.fabric.products import Family
from tests.support import nodes
from tests.support.cli import a5ctl

pytestmark = pytest.mark.usefixtures("forked_a5ctl")


@pytest.fixture
def topology(tmp_path):
    path = tmp_path / "topology.json"
    path.write_bytes(wiring.topology_file(Family.POD))
    return path


def test_simulate_build_and_check_in_a_pipe(topology):
    simulated = a5ctl(
        "simulate", "--product", " 950-superpod-atlas-8", "--nodes", 4, "--super-pod-nodes", 2, "-o", "json"
    )
    assert [item["kind"] for item in json.loads(simulated.stdout)["items"]] == ["Node", "NPUNode"] * 4
    built = a5ctl("ranktable", "build", "-", "--scale-out", "UBG", stdin=simulated.stdout)
    assert (built.returncode, built.stderr) == (0, "")
    checked = a5ctl("ranktable", "check", "-", "--topology", topology, "-o", "json", stdin=built.stdout)
    assert (checked.returncode, json.loads(checked.stdout)) == (
        0,
        {"hccl": "accept", "usable": True, "ranks": 32, "findings": []}
        | {"topology_kinds_by_layer": {"0": "CUSTOM", "1": "CLOS", "2": "CLOS"}}
        | {"unlinked_pairs": 0, "linked_pairs_by_layer": {"0": 224, "1": 480, "2": 992}},
    )


def test_the_seed_decides_the_snapshot():
    simulate = ("simulate", "--product", "350-Atlas-4p-8", "--nodes", 1)
    first, again, other = (a5ctl(*simulate, "--seed", n, may_fork=False).stdout for n in (1, 1, 2))
    assert first == again != other


def test_root_info_files_of_one_name_are_told_apart_by_their_directories(tmp_path, topology):
    files = [tmp_path / name / "hccl_rootinfo.json" for name in ("west", "east")]
    for index, file in enumerate(files):
        file.parent.mkdir()
        file.write_bytes(rootinfo.render(nodes.fabric(index=index), "/topology.json"))
    unchecked = a5ctl("ranktable", "build", *files)
    assert "links are unchecked" in unchecked.stderr
    assert [rank["server_id"] for rank in json.loads(unchecked.stdout)["rank_list"]] == ["west"] * 8 + ["east"] * 8
    checked = a5ctl("ranktable", "build", *files, "--topology", topology, may_fork=False)
    assert (checked.stderr, checked.stdout) == ("", unchecked.stdout)
    refused = a5ctl("ranktable", "build", *files, "--scale-out", "uboe")
    assert (refused.returncode, refused.stdout) == (1, b"")
    assert "node west, npu-0" in refused.stderr


def test_malformed_json_is_a_finding():
    done = a5ctl("ranktable", "check", "-", "-o", "json", stdin=b'{"version": "2.0",}')
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["hccl"], answer["usable"], answer["findings"][0]["rule"]) == (
        1,
        "reject",
        False,
        "RT-001",
    )


def test_text_from_a_file_does_not_reach_the_terminal_raw():
    done = a5ctl("ranktable", "check", "-", stdin=rb'{"version": "\u001b[2J"}')
    assert rb"found '\x1b[2J' (RT-010)" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("ranktable check absent.json", "absent.json: cannot be read"),
        ("ranktable check - --topology pyproject.toml", "pyproject.toml: is not a topology file"),
        ("ranktable build pyproject.toml", "pyproject.toml: is neither JSON nor YAML"),
        ("ranktable build - --scale-out ib", "--scale-out must be auto, ubg, uboe or roce"),
        ("ranktable get train --kubeconfig absent", "there is no kubeconfig at absent"),
        ("ranktable get train --kubeconfig LICENSE", "kubeconfig LICENSE cannot be used"),
        ("ranktable get ../secrets", "is not a Kubernetes name"),
        ("plan", "give --pods, or a manifest"),
        ("plan --pods 4 --rack-block 24 --cluster -", "Use one of 8, 16, 32"),
        ("plan --pods 1 --cluster deploy/examples/indexed-job.yaml", "needs Nodes and NPUNodes"),
        ("simulate --product 910B --nodes 1", "'910B' is not an A5 product; use one of 950-SuperPod-Atlas-8"),
        ("simulate --product 350-Atlas-8 --nodes 99999", "at most 16,384"),
    ],
)
def test_bad_usage_exits_with_2(arguments, words):
    done = a5ctl(*arguments.split())
    assert (done.returncode, done.stdout) == (2, b"")
    assert words in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "ranktable check -",
        "ranktable build -",
        "plan --pods 1 --cluster -",
        "simulate --product 350-Atlas-8 --nodes 1",
    ],
)
def test_offline_commands_load_no_cluster_library(arguments):
    imports = a5ctl(*arguments.split(), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, may_fork=False).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"kopf", "kubernetes", "grpc", "aiohttp"}


@pytest.fixture(scope="module")
def cluster():
    return a5ctl(
        "simulate", "--product", "950-SuperPod-Atlas-8", "--nodes", 12, "--rack-nodes", 4, "--super-pod-nodes", 8
    ).stdout


def test_plan_draws_the_racks(cluster):
    done = a5ctl("plan", "--pods", 6, "--rack-block", 16, "--cluster", "-", stdin=cluster)
    assert (done.returncode, done.stdout.decode().splitlines()[:5]) == (
        0,
        [
            "It fits: 6 pods on 6 nodes in 2 racks in 1 super pod.",
            "",
            "Super pod 0",
            "  rack 0     [####]  pods 0-3, ranks 0-31",
            "  rack 1     [##..]  pods 4-5, ranks 32-47",
        ],
    )


def test_plan_gives_one_answer_from_flags_and_from_a_manifest(cluster):
    example = ("-f", "deploy/examples/indexed-job.yaml")
    flags, manifest = (
        a5ctl("plan", *how, "--cluster", "-", "-o", "json", stdin=cluster, may_fork=False)
        for how in (("--pods", 4), example)
    )
    assert flags.stdout == manifest.stdout
    assert json.loads(flags.stdout)["pods"] == [
        {"node": f"node-{n:04}", "super_pod": 1, "rack": 2} for n in range(8, 12)
    ]


def test_a_job_that_does_not_fit_is_a_finding(cluster):
    done = a5ctl("plan", "--pods", 12, "--super-pod-block", 48, "--cluster", "-", "-o", "json", stdin=cluster)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["fits"], answer["pods"], answer["best_fit"]) == (1, False, [], 6)
    assert answer["reason"].startswith(
        "Needs 12 pods of 8 NPUs in super pod blocks of 48 NPUs; the best fit is 6 pods."
    )


@pytest.mark.parametrize("text", ["", "[" * 5000], ids=["empty", "deep"])
def test_a_kubeconfig_of_the_wrong_shape_is_named(tmp_path, text):
    (tmp_path / "config").write_text(text)
    done = a5ctl("npu", "list", "--kubeconfig", tmp_path / "config")
    assert (done.returncode, "config cannot be used" in done.stderr) == (2, True)
