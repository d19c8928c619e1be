import gzip
import json
import os

import pytest

from tests.support.cli import a5ctl
from tests.support.logs import link_error, timeout, traceback

pytestmark = pytest.mark.usefixtures("forked_a5ctl")


def diagnose(*arguments, stdin=b""):
    done = a5ctl("diagnose", *arguments, "-o", "json", stdin=stdin)
    return done.returncode, json.loads(done.stdout), done.stderr


def test_a_folder_of_plog_trees_and_a_table(tmp_path):
    cluster = a5ctl("simulate", "--product", "950-SuperPod-Atlas-8", "--nodes", 2).stdout
    table = a5ctl("ranktable", "build", "-", stdin=cluster).stdout
    for pod, log in {"w-0": timeout(), "w-1": link_error("0_1/10", "0_0/1")}.items():
        (folder := tmp_path / pod / "debug/plog").mkdir(parents=True)
        (folder / "plog-71_1.log").write_bytes(gzip.compress(log.encode()))
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    status, found, _ = diagnose(tmp_path, "--table", "-", stdin=table)
    assert (status, found["pod"], found["node"], found["npu"], found["peer"]["rank"]) == (1, "w-1", "node-0001", 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_stream_with_prefixes_and_times(encoding):
    lines = [f"[pod/a/main] 2026-08-01T10:30:00Z {timeout()}"]
    lines += [f"[pod/b/main] 2026-08-01T10:00:00Z {line}\r\n" for line in traceback().splitlines()]
    status, found, _ = diagnose("-", stdin="".join(lines).encode(encoding))
    assert (status, found["class"], found["pod"], found["evidence"]) == (1, "none", "b", "KeyError: 'labels'")


def test_one_log_with_no_cann_error():
    status, found, _ = diagnose("-", stdin=traceback().encode())
    assert (status, found["code"], found["class"], found["pod"]) == (0, None, "none", None)


def test_truncated_gzip_is_judged_with_a_warning():
    status, found, warning = diagnose("-", stdin=gzip.compress(timeout().encode() + os.urandom(99999))[:-999])
    assert (status, found["code"]) == (1, "EI0002") and "cut short" in warning


@pytest.mark.parametrize("arguments", [[], ["absent.log"], ["-", "--job", "x"], ["-", "--table", os.devnull]])
def test_bad_usage(arguments):
    assert a5ctl("diagnose", *arguments).returncode == 2


def test_explain():
    assert json.loads(a5ctl("explain", "507054", "-o", "json").stdout)["meanings"][0]["class"] == "hardware"
    assert b"RESERVED" in a5ctl("explain", "-1").stdout
    missed = a5ctl("explain", "HCCL_E_TIMOUT")
    assert missed.returncode == 1 and "HCCL_E_TIMEOUT" in missed.stderr
