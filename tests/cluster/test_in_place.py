"""Restart in place, with the real supervisor, agents and operator."""

import json
import re
import signal

import pytest

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError
from tests.support import manifests
from tests.support.side_by_side import side_by_side

IN_PLACE = {keys.RESTART: "in-place"}
# Takes its orders from a file that the test writes: one for each attempt and pod rank.
PROGRAM = """\
import hashlib, os, pathlib, signal, sys, time
attempt, rank = os.environ["A5_ATTEMPT"], os.environ["A5_POD_RANK"]
signal.signal(signal.SIGUSR1, lambda *_: (print("saved", attempt, flush=True), sys.exit(0)))
print("table", attempt, hashlib.sha256(open(os.environ["RANK_TABLE_FILE"], "rb").read()).hexdigest(), flush=True)
order = pathlib.Path(sys.argv[1], f"{attempt}-{rank}")
while not order.exists():
    pathlib.Path(os.environ["A5_PROGRESS_FILE"]).touch()
    time.sleep(0.05)
if order.read_text() == "load":
    signal.pause()
if order.read_text() == "wait":
    signal.pause()
if order.read_text() == "misuse":
    sys.exit("[ERROR] HCCL Invalid_Argument(EI0003): In [HcomAllReduce], value [0] for parameter [count] is invalid.")
sys.exit(int(order.read_text()))
"""


class Job:
    def __init__(self, lab, directory, pods, on_claims=False):
        self._submit = lab.submit_on_claims if on_claims else lab.submit
        self.lab, self.directory, self.count = lab, directory, pods

    async def submit(self, **annotations):
        (self.directory / "train.py").write_text(PROGRAM)
        command = ["python", "-S", str(self.directory / "train.py"), str(self.directory)]
        containers, spec = [manifests.container(command=command)], {"terminationGracePeriodSeconds": 5}
        await self._submit(
            "train", spec, containers, pods=self.count, annotations=IN_PLACE | annotations, backoffLimit=0
        )

    def order(self, attempt, *orders):
        for rank, text in enumerate(orders):
            if text is not None:
                (self.directory / "order").write_text(str(text))
                (self.directory / "order").replace(self.directory / f"{attempt}-{rank}")

    async def log(self, pod):
        return await self.lab.client.text(kinds.POD.path(self.lab.namespace, pod.name, "log"))

    async def attempt(self, number):
        """Returns the pods once all have read the published table in this attempt."""

        async def started():
            pods = [pod for pod in await self.lab.pods() if pod.phase == "Running"]
            digests = [re.findall(f"table {number} (.*)", await self.log(pod)) for pod in pods]
            return len(pods) == self.count and all(digests) and (pods, digests)

        pods, digests = await self.lab.until(started, f"attempt {number}")
        assert digests == [[(await self.lab.table()).digest.removeprefix("sha256:")]] * self.count
        return pods


def uids(pods):
    return [pod.uid for pod in pods]


@side_by_side
async def test_a_fault_a_drain_a_crash_and_a_hang_leave_the_healthy_pods(lab, tmp_path):
    kubelets = {kubelet.name: kubelet for kubelet in await lab.nodes(Product.POD_950, 4)}
    job = Job(lab, tmp_path, 3)
    await job.submit(**{keys.CHECKPOINT_SIGNAL: "SIGUSR1", keys.HANG_TIMEOUT: "3s"})
    first = await job.attempt(0)

    lab.change(kubelets[first[0].node], faults=[{"npu": 3, "code": "80E01801"}])
    second = await job.attempt(1)
    assert (uids(second)[1:], second[0].node in {pod.node for pod in first}) == (uids(first)[1:], False)
    lab.change(kubelets[first[0].node], faults=[])

    await lab.kubectl("drain", second[1].node, "--ignore-daemonsets")
    third = await job.attempt(2)
    assert (uids(third)[::2], third[1].node) == (uids(second)[::2], first[0].node)
    assert "saved 1" in await job.log(third[0])

    job.order(2, 0, 5)
    assert uids(await job.attempt(3)) == uids(third)

    job.order(3, "wait", "wait", "load")
    assert uids(await job.attempt(4)) == uids(third)
    status = await lab.table()
    assert [found.cause for found in status.interruptions] == ["HardwareFault", "Eviction", "Crash", "Hang"]
    line = PROGRAM.splitlines().index('if order.read_text() == "load":') + 2
    suspect = f'(pod {third[2].name}, node {third[2].node}) is at File "{tmp_path}/train.py", line {line} in'
    assert (suspect in status.interruptions[-1].message, status.attempt.restarts) == (True, 2), status.interruptions

    verdict = json.loads((await lab.a5ctl("diagnose", "--job", "train", "-o", "json")).stdout)
    assert (verdict["pod"], verdict["summary"]) == (third[2].name, "the gang hung")

    job.order(4, 0, 0, 0)
    await lab.table(reason="Finished", words="has succeeded")


@side_by_side
async def test_a_failure_waits_for_a_dead_agent_and_an_error_that_would_repeat_ends_the_job(lab, tmp_path):
    await lab.nodes(Product.POD_950, 2)
    job = Job(lab, tmp_path, 2)
    await job.submit()
    pods = await job.attempt(0)
    lab.process(pods[1].node, "agent").send(signal.SIGKILL)
    job.order(0, None, 1)
    assert uids(await job.attempt(1)) == uids(pods)

    await lab.kubectl("delete", "pod", pods[1].name)
    assert uids(await job.attempt(2))[0] == pods[0].uid, "with backoffLimit: 0, the deletion was free"

    pods = await lab.pods()
    job.order(2, None, "misuse")
    status = await lab.table(reason="Finished", words="has failed")
    assert (status.attempt.number, status.diagnosis.code, status.diagnosis.pod) == (2, "EI0003", pods[1].name)
    verdict = json.loads((await lab.a5ctl("diagnose", "--job", "train", "-o", "json")).stdout)
    assert (verdict["code"], verdict["pod"]) == ("EI0003", pods[1].name)


@side_by_side
async def test_a_container_without_a_command_or_without_python_is_told_so(lab):
    await lab.nodes(Product.POD_950, 1)
    with pytest.raises(ApiError, match="in-place runs ahead of a command, and container 'train' has none"):
        await lab.submit(pods=1, containers=[manifests.container(command=[])], annotations=IN_PLACE)
    container = manifests.container(env=[{"name": "PATH", "value": "/nonexistent"}])
    await lab.submit(pods=1, containers=[container], annotations=IN_PLACE, backoffLimit=0)
    await lab.until_described("in-place needs python3, 3.8 or later, on the image's PATH", "job", "train")
