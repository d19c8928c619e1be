"""The supervisor as process 1 of a restricted container, and what real kubelet does with a pod that is deleted."""

import re

from a5_operator.api import keys
from a5_operator.kube import kinds
from tests.nodes.lab import reader

IN_PLACE = {keys.RESTART: "in-place"}
# The test's orders come as a file, and the child stands for a worker that a launcher has put in a session of its own.
SCRIPT = """\
setsid sleep 9999 &
trap 'exit 0' TERM
echo "attempt $A5_ATTEMPT of generation $(cat ${RANK_TABLE_FILE%/*}/version), $(grep -lx sleep /proc/*/comm | wc -l)"
until test -e /dev/shm/exit-$A5_ATTEMPT; do touch "${A5_PROGRESS_FILE:-/dev/shm/progress}" || exit 9; sleep 0.1; done
exit $(cat /dev/shm/exit-$A5_ATTEMPT)
"""


def trainer(**fields):
    return reader(**fields) | {"command": ["sh", "-c", SCRIPT.replace("$(", "$$(")]}


async def started(lab, attempt):
    """Returns the pods and the generation that they read, once both have started this attempt."""

    async def probe():
        pods = [pod for pod in await lab.pods() if pod.phase == "Running"]
        logs = "".join([await lab.client.text(kinds.POD.path(lab.namespace, pod.name, "log")) for pod in pods])
        found = re.findall(rf"attempt {attempt} of generation (\d+), (\d+)", logs)
        return len(found) == 2 and (pods, found)

    pods, found = await lab.until(probe, f"attempt {attempt}")
    assert all(int(children) <= 1 for _, children in found), "a process of an earlier attempt is left"
    (generation,) = {int(generation) for generation, _ in found}
    return pods, generation


async def order(lab, pod, attempt, code):
    script = f"echo {code} > /dev/shm/order && mv /dev/shm/order /dev/shm/exit-{attempt}"
    await lab.kubectl("exec", pod.name, "--", "sh", "-c", script)


async def test_a_job_restarts_in_place_without_its_agent_its_container_and_a_pod(lab):
    await lab.submit(containers=[trainer()], annotations=IN_PLACE, pod_spec={"restartPolicy": "OnFailure"})
    await interrupt_in_three_ways(lab)


async def interrupt_in_three_ways(lab):
    pods, _ = await started(lab, 0)
    before = await lab.containers()

    async with lab.without_agent(lab.node_of(pods[1])):
        await order(lab, pods[1], 0, 3)
    await started(lab, 1)
    assert await lab.containers() == before

    await lab.crash(pods[0])
    await started(lab, 2)
    await lab.kubectl("delete", "pod", pods[0].name)
    new, generation = await started(lab, 3)
    assert (generation, (await lab.containers())[new[1].uid]) == (2, before[pods[1].uid])

    for pod in new:
        await order(lab, pod, 3, 0)
    status = await lab.table(reason="Finished", words="has succeeded")
    assert [found.cause for found in status.interruptions] == ["Crash", "Crash", "Eviction"]


async def test_a_deleted_pod_that_exits_with_0_completes_no_index(lab):
    await lab.submit(containers=[trainer()], backoffLimit=0)
    old, _ = await started(lab, "")
    await lab.kubectl("delete", "pod", old[1].name)
    await lab.table(generation=2)
    status = (await lab.client.get(kinds.JOB, "train", lab.namespace))["status"]
    assert (status.get("succeeded", 0), status.get("failed", 0)) == (0, 0)


async def test_an_image_without_python_is_told_so(lab):
    await lab.submit(pods=1, containers=[trainer(env=[{"name": "PATH", "value": "/none"}])], annotations=IN_PLACE)
    await lab.until_described("StartError before its command was started", "job", "train")
