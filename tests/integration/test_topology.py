"""`a5ctl topology` on a snapshot."""

import json
import os

import pytest

from tests.support.cli import a5ctl
from tests.support.snapshots import Snapshot

pytestmark = pytest.mark.usefixtures("forked_a5ctl")


def topology(*arguments, **variables):
    cluster = Snapshot(3)
    cluster.job("train", [0, 1])
    cluster.fault(1, 3)
    env = {key: value for key, value in os.environ.items() if "COLOR" not in key} | variables
    return a5ctl("topology", "--cluster", "-", *arguments, stdin=cluster.encoded(), env=env)


def test_a_pipe_gets_plain_text_of_the_width_asked_for():
    text = topology(COLUMNS="50").stdout.decode()
    assert "node-0001 [AAAxAAAA]x" in text
    assert all(line.isprintable() and len(line) <= 50 for line in text.splitlines())


def test_both_drawings_say_that_they_are_filtered():
    words = b"Filtered by --job train --faulty: 1 of 3 nodes and 1 of 1 job."
    assert topology("--job", "train", "--faulty", COLUMNS="80").stdout.startswith(words)
    assert words in topology("--job", "train", "--faulty", "--html").stdout


def test_json_has_the_totals_of_what_is_selected():
    found = json.loads(topology("--job", "train", "--faulty", "-o", "json").stdout)
    assert (found["totals"]["nodes"], found["totals"]["npus_by_use"]["job"], found["jobs"][0]["npus"]) == (1, 7, 16)
    held = {"id": 3, "use": "faulty", "job": "team/train", "pod": "team/train-1", "shares": None}
    assert found["nodes"][0]["npus"][3] == held


def test_a_filter_that_matches_nothing_is_a_finding():
    done = topology("--job", "other", "--html")
    assert (done.returncode, done.stdout, "No job or node matches" in done.stderr) == (1, b"", True)
