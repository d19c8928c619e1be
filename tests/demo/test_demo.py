"""`a5ctl demo`, as a user runs it. Each test has a sandbox of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

ROOT = Path(__file__).parents[2]


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert (tmp_path / "site/a5_operator/sandbox/chart/templates/_helpers.tpl").is_file()

    site = {"PYTHONPATH": str(tmp_path / "site")}
    result = json.loads(interrupt("stays up until Ctrl-C", signal.SIGINT, 0, "--fault", "-o", "json", **site))
    assert result["succeeded"]
    assert [(pod["node"][-1], pod["rack"]) for pod in result["pods"]] == [("1", 0), ("2", 0), ("3", 1), ("5", 1)]
    expected = [f"ranks {first}-{first + 7} of 32, {result['table']['digest']}" for first in range(0, 32, 8)]
    assert [pod["output"] for pod in result["pods"]] == expected


@pytest.mark.slow
def test_the_demo_runs_on_claims():
    result = json.loads(interrupt("stays up until Ctrl-C", signal.SIGINT, 0, "--dra", "--fault", "-o", "json"))
    expected = [f"ranks {first}-{first + 7} of 32, {result['table']['digest']}" for first in range(0, 32, 8)]
    assert (result["succeeded"], [pod["output"] for pod in result["pods"]]) == (True, expected)


@pytest.mark.parametrize(
    ("moment", "number", "code"),
    [
        ("Installing the chart", signal.SIGINT, 130),
        pytest.param("Starting the operator", signal.SIGKILL, -signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_no_process_outlives_the_demo(moment, number, code):
    assert interrupt(moment, number, code) == ""


def interrupt(moment, number, code, *arguments, **variables):
    """Signals `demo --keep` at this moment, checks that nothing is left, and returns its output."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        command = [sys.executable, "-m", "a5_operator", "demo", "--keep", *arguments]
        env = os.environ | {"TMPDIR": scratch, **variables}
        with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True, env=env, cwd=scratch) as demo:
            try:
                assert any(moment in line for line in demo.stderr)
                children = psutil.Process(demo.pid).children(recursive=True)
                demo.send_signal(number)
                assert "Traceback" not in demo.stderr.read()
                assert demo.wait(60) == code
                output = demo.stdout.read()
            finally:
                demo.kill()
        assert len(children) >= 2

        def has_ended(child):
            try:
                return child.status() == psutil.STATUS_ZOMBIE  # Where nothing reaps orphans.
            except psutil.NoSuchProcess:
                return True

        _, alive = psutil.wait_procs(children, timeout=10)
        assert all(map(has_ended, alive))
        assert number == signal.SIGKILL or not list(Path(scratch).iterdir())
    return output
