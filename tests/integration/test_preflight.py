"""The bundle as a container runs it, on a real Python 3.8, against C stand-ins for CANN."""

import fcntl
import json
import os
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import rattler

from a5_operator.diagnosis import scan
from a5_operator.preflight import bundle, cann, handover
from a5_operator.preflight.measurement import Measurement
from tests.support import fake_cann
from tests.support.cli import a5ctl
from tests.support.fake_cann import Fault

STEPS = [name for name in cann.ARGUMENTS if name not in cann.TEXTS]
MEASURING_STEPS = [name for name in STEPS if re.search("Async|Event|GetLinks|SubComm", name)]


@pytest.fixture(scope="session")
async def python38():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "a5-operator"
    prefix = cache / "python-3.8"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            records = await rattler.solve(
                ["conda-forge"],
                ["python 3.8.* *_cpython"],
                gateway=rattler.Gateway(cache_dir=cache / "packages/index"),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, target_prefix=prefix, cache_dir=cache / "packages", show_progress=False)
            (prefix / "complete").touch()
    return prefix / "bin/python3"


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image")
    (directory / "a5-preflight").write_bytes(bundle.build())
    (directory / "a5-preflight").chmod(0o755)
    return directory / "a5-preflight", fake_cann.build(directory)


class Job:
    """Pods of two NPUs each, unless resized."""

    def __init__(self, python, image, directory):
        self.python, (self.program, self.root), self.directory = python, image, directory
        self.table, self.shared, self.started = directory / "hccl.json", directory / "shared", []
        (directory / "topology.json").write_text("{}")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.resize(1)

    def resize(self, pods, npus=2, layers=(0, 3)):
        def entry(rank):
            node = f"node-{rank // npus}"
            levels = [
                {"net_layer": 0, "net_instance_id": node, "net_type": "TOPO_FILE_DESC"},
                {"net_layer": 3, "net_instance_id": "cluster", "net_type": "CLOS"},
            ]
            levels = [level for level in levels if level["net_layer"] in layers]
            return {"rank_id": rank, "device_id": 4 + rank % npus, "server_id": node, "level_list": levels}

        self.npus, self.ranks = npus, npus * pods
        self.table.write_text(json.dumps({"version": "2.0", "rank_list": list(map(entry, range(self.ranks)))}))

    def environment(self, pod=0, env=None, **faults):
        variables = fake_cann.environment(self.root, self.shared, **faults) | {
            "PATH": f"{self.python.parent}:{os.defpath}",
            "RANK_TABLE_FILE": self.table,
            "HCCL_TOPO_FILE_PATH": self.directory / "topology.json",
            "ASCEND_VISIBLE_DEVICES": ",".join(map(str, range(4, 4 + self.npus))),
            "A5_FIRST_RANK": self.npus * pod,
            "A5_RANK_COUNT": self.ranks,
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": self.port,
        }
        return {name: str(value) for name, value in (variables | (env or {})).items() if value is not None}

    def start(self, *arguments, **options):
        command, pipe = [self.program, "--listen", "127.0.0.1", *arguments], subprocess.PIPE
        process = subprocess.Popen(command, env=self.environment(**options), stdout=pipe, stderr=pipe)
        self.started.append(process)
        return process

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def failure(self, *arguments, **options):
        status, out, _ = self.run("-o", "json", *arguments, **options)
        assert status == 1
        return json.loads(out)["failures"][0]

    def survivors(self):
        return [pid for pid in fake_cann.calls(self.shared) if alive(pid)]

    def entered(self, function):
        return sum(function in calls for calls in fake_cann.calls(self.shared).values())


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def finish(process):
    out, err = (data.decode() for data in process.communicate())
    assert "Traceback" not in out + err, out + err
    return process.returncode, out, err


def until(condition):
    while not condition():
        time.sleep(0.01)


@pytest.fixture
def job(python38, image, tmp_path):
    job = Job(python38, image, tmp_path)
    yield job
    for process in job.started:
        process.kill()
        process.wait()
    assert job.survivors() == []


@pytest.mark.parametrize(("flags", "source"), [([], "rank table"), (["--root-info"], "root info")])
def test_two_pods_pass(job, flags, source):
    job.resize(2)
    for pod, process in [(pod, job.start("-o", "json", *flags, pod=pod)) for pod in (1, 0)]:
        status, out, _ = finish(process)
        found = json.loads(out)
        assert (status, found["source"], found["ranks"]) == (0, source, [2 * pod, 2 * pod + 1]), out
        assert (found["soc"], list(found["skipped"])) == ("Ascend950PR_9599", ["MC2", "topology file"])
    assert job.entered("HcclKfcFreeOpArgs") == job.entered("aclrtResetDevice") == 4
    with socket.socket() as torchrun:  # Even without SO_REUSEADDR.
        torchrun.bind(("127.0.0.1", job.port))


def test_a_pod_asks_again_until_the_leader_answers(job):
    job.resize(2)
    with socket.create_server(("127.0.0.1", job.port)) as service:
        follower = job.start("--root-info", pod=1)
        for reply in (b"", handover.GREETING + b"cut short", b"x" * 9000):
            with service.accept()[0] as connection:
                connection.recv(100)
                connection.sendall(reply)
    assert (job.run("--root-info")[0], finish(follower)[0]) == (0, 0)


def test_a_leader_that_never_comes_is_named(job):
    job.resize(2)
    failure = job.failure("--root-info", "--timeout", "2", pod=1)
    assert failure["step"] == "fetching root info" and f"Port {job.port} of 127.0.0.1" in failure["message"]


def test_a_taken_port_is_named(job):
    job.resize(2)
    with socket.create_server(("127.0.0.1", job.port)):
        assert f"Port {job.port} cannot be opened" in job.failure("--root-info")["message"]


def test_each_steps_error_fails_and_the_command_never_starts(job):
    def check(step):
        kind, code = ("HCCL", 19) if "Hccl" in step else ("ACL", 507054)
        own = fake_cann.environment(job.root, job.directory / step, fail=step, code=code)
        flags = ["--root-info"] * ("RootInfo" in step) + ["--measure", "0"] * (step in MEASURING_STEPS)
        status, out, err = job.run(*flags, "--", "echo", "started", env=own)
        assert (status, out) == (1, ""), step
        assert f"failed at {step}" in err and f"verdict {kind}:{code}," in err
        assert scan.read(err.encode()).finding.code == f"{kind}:{code}"
        assert not any(map(alive, fake_cann.calls(job.directory / step)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, STEPS))


def test_the_operator_reads_canns_message_and_who_printed_it(job):
    job.resize(2)
    job.start(pod=0)
    message = "[PID: 7] 2026-08-01-10:00:00.123.456 Wait(EI0002): Waiting peer rank: 1;"
    _, _, err = job.run("--", "true", pod=1, fail="HcclAllReduce", code=9, device=1, message=message)
    found = scan.read(err.encode())
    assert (found.finding.code, found.finding.remote_rank) == ("EI0002", 1)
    assert "on device 1, rank 3" in err and "The other end is rank 1" in err
    job.started[0].terminate()
    job.started[0].wait()


def test_a_failed_ranks_own_output_is_evidence(job):
    plog = "[ERROR] HCCL(7,python3):2026-08-01-10:00:00.123.456 [a.cc:1] call trace: ccuRet -> 4097"
    _, out, _ = job.run(fail="HcclAllReduce", device=1, print=plog)
    assert "verdict CCU:4097, class hardware" in out


def test_the_scanner_learns_the_device_and_rank(job):
    found = scan.read(job.run(fail="aclrtMalloc", code=507054, device=1)[1].encode())
    assert (found.device, found.rank) == (1, 1)


@pytest.mark.parametrize(
    ("function", "step", "words"),
    [
        ("HcclAllReduce", "sums", "1 of 4096 sums are wrong: element 4095 is 8192, not 8191"),
        ("HcclGetRankSize", "HcclGetRankSize", "answers 3, not 2"),
        ("HcclGetRankId", "HcclGetRankId", "answers 2, not 1"),
        ("HcclRankGraphGetLayers", "layers", "built layer 0 of kind 5 with 2 ranks. The"),
        ("HcclRankGraphGetTopoTypeByLayer", "layers", "built layer 0 of kind 6"),
        ("HcclRankGraphGetRankSizeByLayer", "layers", "built layer 0 of kind 5 with 3"),
    ],
)
def test_a_wrong_answer_fails(job, function, step, words):
    failure = job.failure(wrong=function, device=1)
    assert (failure["step"], failure["rank"]) == (step, 1) and words in failure["message"]


def test_a_hung_rank_is_ended_and_named(job):
    failure = job.failure(hang="HcclCommDestroy", device=1, env={"A5_PREFLIGHT_TIMEOUT": 3})
    assert (failure["step"], failure["rank"]) == ("HcclCommDestroy", 1) and "within" in failure["message"]


def test_a_hung_rank_is_named_beside_the_one_that_gave_up_on_it(job):
    status, out, _ = job.run("--timeout", "3", hang="HcclAllReduce", device=1)
    assert status == 1 and "failed at HcclAllReduce on device 1, rank 1" in out


def test_a_crash_is_named_and_ends_the_ranks_that_wait(job):
    failure = job.failure(crash="HcclCommInitClusterInfo", device=1)
    assert (failure["step"], failure["rank"]) == ("HcclCommInitClusterInfo", 1) and "signal 11" in failure["message"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_leaves_no_process(job, number, status):
    process = job.start("--", "echo", "started", hang="HcclAllReduce")
    until(lambda: job.entered("HcclAllReduce") == 2)
    process.send_signal(number)
    assert finish(process)[:2] == (status, "")
    until(lambda: number == signal.SIGTERM or not job.survivors())


def test_optional_calls_may_be_missing_or_work(job, tmp_path):
    assert list(json.loads(job.run("-o", "json", mc2=1)[1])["skipped"]) == ["topology file"]
    job.root, job.shared = fake_cann.build(tmp_path, optional=False), tmp_path / "again"
    status, out, _ = job.run("-o", "json")
    assert (status, list(json.loads(out)["skipped"])) == (0, ["MC2", "layers", "topology file"])
    status, out, _ = job.run("--measure", "0")
    assert status == 0 and re.search(r"^rank 1, NPU 5: all-reduce with rank 0: (49|50)\.\d GB/s$", out, re.M), out


def test_the_command_starts_as_if_nothing_had_run(job, tmp_path):
    (tmp_path / "own/a5_operator").mkdir(parents=True)
    for name in ("a5_operator/__init__.py", "json.py"):
        (tmp_path / "own" / name).write_text("raise SystemExit('the wrong module')")
    env = {"PYTHONPATH": tmp_path / "own", "ODD": "a=b\nc"}
    process = job.start("--", "cat", "/proc/self/environ", "/proc/self/status", env=env)
    status, out, err = finish(process)
    *variables, facts = out.split("\0")
    facts = dict(line.partition(":")[::2] for line in facts.splitlines())
    assert (status, int(facts["Pid"])) == (0, process.pid)
    assert dict(entry.split("=", 1) for entry in variables) == job.environment(env=env)
    assert not int(facts.get("SigIgn", "0"), 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)
    assert "preflight passed" in err and scan.read(err.encode()).finding is None


def test_only_the_children_get_set_env(job, tmp_path):
    (tmp_path / "toolkit/latest").mkdir(parents=True)
    (tmp_path / "toolkit/latest/lib64").symlink_to(job.root / "lib64")
    (tmp_path / "toolkit/set_env.sh").write_text("shift; echo noise; export FAKE_CANN_MC2=1; false")
    env = {"ASCEND_HOME_PATH": None, "LD_LIBRARY_PATH": tmp_path / "toolkit/latest/lib64"}
    status, out, err = job.run("--", "sh", "-c", "echo ${FAKE_CANN_MC2-unset}; exit 7", env=env)
    assert (status, out, "MC2" in err) == (7, "unset\n", False)


@pytest.mark.parametrize(
    ("arguments", "options", "status", "words"),
    [
        ([], {"env": {"ASCEND_HOME_PATH": None}}, 1, "failed at loading libascendcl.so"),
        ([], {"devices": 1}, 1, "ACL finds 1 NPUs, and ASCEND_VISIBLE_DEVICES lists 2"),
        ([], {"fail": "HcclAllReduce", "code": 5}, 1, "verdict HCCL:5"),
        ([], {"fail": "aclInit", "code": 100002}, 0, "passed"),
        ([], {"env": dict.fromkeys(["RANK_TABLE_FILE", "A5_FIRST_RANK", "A5_RANK_COUNT"])}, 0, "0 to 1 of 2"),
        (["--root-info", "--rank-count", "4"], {"env": {"PET_MASTER_ADDR": ""}}, 2, "PET_MASTER_ADDR is empty"),
        (["--timeout", "soon"], {}, 2, "--timeout is 'soon'"),
        (["--", "no-such-command"], {}, 127, "'no-such-command' cannot be run"),
    ],
)
def test_surroundings(job, arguments, options, status, words):
    found, out, err = job.run(*arguments, **options)
    assert found == status and words in out + err, out + err


def test_a5ctl_takes_the_same_flags(job):
    env = os.environ | job.environment()
    done = a5ctl("preflight", "--root-info", "--", "echo", "-o", "--", "-h", env=env, may_fork=False)
    assert (done.returncode, done.stdout) == (0, b"-o -- -h\n") and "from root info" in done.stderr
    assert b"--root-info" in a5ctl("preflight", "--help").stdout


def measure(job, *faults, seconds=0, flags=(), **options):
    """Runs every pod, and returns the exit statuses, the reports and all measurements."""
    fake_cann.set_faults(job.shared, list(faults))
    arguments = ("--measure", str(seconds), "-o", "json", *flags)
    processes = [job.start(*arguments, pod=pod, **options) for pod in range(job.ranks // job.npus)]
    statuses, outs, _ = zip(*map(finish, processes), strict=True)
    assert all(out.count("\n") == 1 for out in outs)
    reports = [json.loads(out) for out in outs]
    return list(statuses), reports, [Measurement(**each) for found in reports for each in found["measurements"]]


def gigabytes(amount):
    return pytest.approx(amount * 1e9, rel=0.011)


def test_one_pod_measures_memory_then_changing_pairs_then_all_ranks(job):
    job.resize(1, npus=4)
    faults = Fault("slow-memory", "node-0", 5, 0.5), Fault("slow-npu", "node-0", 6, 0.8)
    elsewhere = Fault("slow-link", "node-0", None, 0.1), Fault("wrong-link", "node-0"), Fault("crash", "node-1")
    statuses, _, found = measure(job, *faults, *elsewhere)
    assert statuses == [0] and all(each.correct and each.npu == 4 + each.rank for each in found)
    for rank in range(4):
        memory, *pairs, everyone = (each for each in found if each.rank == rank)
        assert (memory.kind, memory.ranks) == ("memory", [rank])
        assert memory.bytes_per_second == gigabytes(700 if rank == 1 else 1400)
        assert sorted(sum(pair.ranks) - rank for pair in pairs) == [peer for peer in range(4) if peer != rank]
        for pair in pairs:
            assert (pair.kind, pair.layer, pair.link) == ("all-reduce", 0, "UB_CTP")
            assert pair.bytes_per_second == gigabytes(40 if 2 in pair.ranks else 50)
        assert (everyone.ranks, everyone.bytes_per_second) == ([0, 1, 2, 3], gigabytes(120))


def test_two_pods_measure_the_links_between_them_and_keep_in_step_for_the_time(job):
    job.resize(2)
    started = time.monotonic()
    statuses, _, found = measure(job, Fault("slow-link", "node-1", 5, 0.6), seconds=2)
    assert statuses == [0, 0] and time.monotonic() - started >= 2
    pair, everyone = (3, "ROCE, 2 hops"), ([0, 1, 2, 3], gigabytes(12), None, None)
    fast, slow = ([0, 2], gigabytes(20), *pair), ([1, 3], gigabytes(12), *pair)
    assert [(each.ranks, each.bytes_per_second, each.layer, each.link) for each in found] == [
        fast, everyone, slow, everyone,
    ] * 2  # fmt: skip


def test_pairs_single_out_an_npu_even_if_all_its_sums_are_wrong(job):
    job.resize(1, npus=3)
    statuses, (found,), measurements = measure(job, Fault("garbage", "node-0", 6))
    assert statuses == [1] and [(each["step"], each["rank"]) for each in found["failures"]] == [
        ("sums", rank) for rank in range(3)
    ]
    assert len(measurements) == 12
    assert all(each.correct == (each.kind == "memory" or 2 not in each.ranks) for each in measurements)


@pytest.mark.parametrize(("kind", "steps"), [("wrong-memory", ["memory"]), ("stale", ["memory", "sums"])])
def test_one_wrong_copy_and_left_over_results_are_found(job, kind, steps):
    statuses, (found,), measurements = measure(job, Fault(kind, "node-0", 5))
    assert statuses == [1] and [(each["step"], each["rank"]) for each in found["failures"]] == [(s, 1) for s in steps]
    assert [each.correct for each in measurements] == [True, True, False, kind != "stale"]


@pytest.mark.parametrize("kind", ["wrong-link", "wrong-sums"])
def test_two_pods_keep_in_step_though_some_sums_are_wrong(job, kind):
    job.resize(2)
    statuses, reports, found = measure(job, Fault(kind, "node-1", 4))
    assert statuses == [1, 1] and {each["step"] for one in reports for each in one["failures"]} == {"sums"}
    assert len(found) == 8 and all(each.correct == (each.ranks == [1, 3]) for each in found)


@pytest.mark.parametrize("kind", ["garbage", "zeros"])
def test_two_pods_stop_if_every_sum_is_wrong(job, kind):
    job.resize(2, npus=1)
    statuses, reports, found = measure(job, Fault(kind, "node-1"))
    assert (statuses, found) == ([1, 1], [])
    assert [[each["step"] for each in one["failures"]] for one in reports] == [["agreeing", "sums"]] * 2


def test_a_gang_without_a_table_is_measured_too(job):
    job.resize(2, npus=1)
    statuses, _, found = measure(job, flags=["--root-info"])
    assert statuses == [0, 0] and [(each.ranks, each.npu) for each in found] == [([0, 1], None)] * 2


def test_only_pairs_with_a_link_are_measured(job):
    job.resize(1, npus=3, layers=[0])
    statuses, (found,), measurements = measure(job, mesh=2)
    assert (statuses, found["skipped"]["pairs"]) == ([0], "HCCL has no link for 2 of 3 pairs")
    assert [each.ranks for each in measurements if len(each.ranks) == 2] == [[0, 1]] * 2


def test_what_was_measured_before_a_crash_is_reported(job):
    statuses, (found,), measurements = measure(job, crash="HcclCreateSubCommConfig", device=1)
    assert (statuses, found["failures"][0]["step"]) == ([1], "HcclCreateSubCommConfig")
    assert [each.kind for each in measurements] == ["memory"] * 2


def test_an_error_in_a_pair_names_the_gangs_ranks_and_not_the_pairs_own(job):
    job.resize(2)
    other = job.start("--measure", "0", pod=0)
    message = "[PID: 7] 2026-08-01-10:00:00.123.456 Wait(EI0002): Waiting peer rank: 0;"
    faults = {"fail": "aclrtEventElapsedTime", "device": 1, "message": message}
    found = json.loads(job.run("--measure", "0", "-o", "json", pod=1, **faults)[1])
    assert found["remote_rank"] == 1 and "Ranks 1 and 3 were being measured" in found["failures"][0]["message"]
    other.terminate()
    other.wait()


def test_large_buffers_are_checked_to_their_last_element(job):
    job.resize(1, npus=1)
    _, (found,), _ = measure(job, Fault("wrong-memory", "node-0"), flags=["--buffer-kib", "9000"])
    assert f"element {9000 * 256 - 1} is" in found["failures"][0]["message"]
