"""AscendJobs under our controller, with real processes in their pods."""

import json
import signal

import pytest

from a5_operator.api import keys
from a5_operator.ascendjob import names
from a5_operator.controller.mindcluster.ascendjobs import ASCEND_JOB
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from a5_operator.workloads import pods
from tests.support import ascendjobs, manifests
from tests.support.lab import LAB
from tests.support.side_by_side import side_by_side

# The leader takes a greeting from each worker, at the address and port in the variables that are named.
MEET = """\
import json, os, signal, socket, sys, time
host, port, report = os.environ[sys.argv[1]], int(os.environ[sys.argv[2]]), dict(os.environ)
if os.environ["REPLICA_TYPE"] != "Worker":
    server = socket.create_server((os.environ["POD_IP"], port))
    for _ in range(int(sys.argv[3])):
        server.accept()[0].sendall(b"!")
else:
    def greeted():
        try:
            return socket.create_connection((host, port)).recv(1)
        except OSError:
            return False
    while not greeted():
        time.sleep(0.1)
print(json.dumps(report), flush=True)
if os.environ["REPLICA_TYPE"] == "Scheduler":
    signal.pause()
"""
POD_IP = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}


def role(lab, replicas=1, npus=0, command=("sleep", "600"), **options):
    pod_spec = {"nodeSelector": {LAB: lab.namespace}, "terminationGracePeriodSeconds": 1}
    return ascendjobs.role(replicas, npus, pod_spec=pod_spec, command=command, **options)


async def submit(lab, roles, **options):
    body = ascendjobs.job(roles, **options)
    body["metadata"]["namespace"] = lab.namespace
    return await lab.client.create(ASCEND_JOB, body)


async def reaches(lab, reason, name="train", words=""):
    async def probe():
        body = await lab.client.get(ASCEND_JOB, name, lab.namespace)
        last = body.get("status", {}).get("conditions", [{}])[-1]
        return last.get("reason") == reason and words in last["message"] and body

    return await lab.until(probe, f"AscendJob {name} to be {reason} {words}", 30)


async def pods_of(lab, name="train"):
    found = await lab.client.items(Query(kinds.POD, lab.namespace, labels=f"job-name={name}"))
    return {body["metadata"]["name"].removeprefix(f"{name}-"): pods.parse(body) for body in found}


async def running(lab, count, name="train", besides=()):
    async def probe():
        found = await pods_of(lab, name)
        gone = {pod.uid for pod in besides}
        good = [pod for pod in found.values() if pod.phase == "Running" and not pod.deleting and pod.uid not in gone]
        return len(good) == len(found) == count and found

    return await lab.until(probe, f"{count} pods of {name} to run", 30)


async def gone(lab, kind, name):
    async def probe():
        return await lab.client.get(kind, name, lab.namespace) is None

    await lab.until(probe, f"{name} to go", 30)


async def env_of(lab, pod):
    async def probe():
        return await lab.client.text(kinds.POD.path(lab.namespace, f"train-{pod}", "log"))

    return json.loads(await lab.until(probe, f"{pod} to report"))


def kill(lab, pod):
    lab.worker(pod).children["ascend"].send(signal.SIGKILL)


@side_by_side
async def test_pytorch_workers_reach_the_master_through_its_service(lab):
    await lab.nodes(Product.POD_950, 2)
    meet = {"npus": 8, "command": ["python", "-S", "-c", MEET, "MASTER_ADDR", "MASTER_PORT", "1"], "env": [POD_IP]}
    await submit(lab, {"Master": role(lab, **meet), "Worker": role(lab, **meet)}, schedulerName="volcano")
    status = (await reaches(lab, "JobSucceeded"))["status"]
    assert status["replicaStatuses"] == {"Master": {"succeeded": 1}, "Worker": {"succeeded": 1}}
    address = (await lab.client.get(kinds.SERVICE, "train-master-0", lab.namespace))["spec"]["clusterIP"]
    wanted = {"MASTER_ADDR": address, "PET_MASTER_ADDR": address, "WORLD_SIZE": "16", "RANK": "1", "A5_FIRST_RANK": "8"}
    assert (await env_of(lab, "worker-0")).items() >= wanted.items()
    assert "Succeeded" in await lab.kubectl("get", "acjob", "train")
    await lab.until_described("Normal JobSucceeded", "acjob", "train")


@side_by_side
async def test_a_mindspore_scheduler_takes_no_rank_and_is_cleaned_up(lab):
    await lab.nodes(Product.POD_950, 1)
    meet = {"command": ["python", "-S", "-c", MEET, "MS_SCHED_HOST", "MS_SCHED_PORT", "1"], "env": [POD_IP]}
    roles = {"Scheduler": role(lab, **meet), "Worker": role(lab, npus=8, **meet)}
    await submit(lab, roles, framework="mindspore", successPolicy="AllWorkers", run={"cleanPodPolicy": "Running"})
    await reaches(lab, "JobSucceeded")
    wanted = {"MS_WORKER_NUM": "8", "MS_NODE_RANK": "0", "A5_FIRST_RANK": "0", "A5_RANK_COUNT": "8"}
    assert (await env_of(lab, "worker-0")).items() >= wanted.items()
    for kind in (kinds.POD, kinds.SERVICE):
        await gone(lab, kind, "train-scheduler-0")
    assert list(await pods_of(lab)) == ["worker-0"]


@pytest.mark.slow
async def test_retries_are_counted_across_the_operators_death(lab):
    await lab.nodes(Product.POD_950, 2)
    roles = {name: role(lab, npus=8, restart="ExitCode") for name in ("Master", "Worker")}
    await submit(lab, roles, run={"backoffLimit": 1})
    first = await running(lab, 2)
    async with lab.denying("DELETE", "pods"):
        kill(lab, first["worker-0"])
        await reaches(lab, "JobRestarting", words="(exit code 137). Retry 1 of 1")
        lab.process("control", "operator").send(signal.SIGKILL)
    second = await running(lab, 2, besides=[first["worker-0"]])
    assert second["master-0"].uid == first["master-0"].uid
    assert (await reaches(lab, "JobRunning"))["metadata"]["annotations"][names.RETRIES] == "1"
    kill(lab, second["worker-0"])
    await reaches(lab, "JobFailed", words="No retry is left")


@side_by_side
async def test_a_fault_a_new_size_and_a_new_job_of_the_name_each_start_afresh(lab):
    await lab.nodes(Product.POD_950, 1)
    roles = {"Master": role(lab, npus=8), "Worker": role(lab)}
    await submit(lab, roles, labels={"fault-retry-times": "3"})
    old = await running(lab, 2)
    kill(lab, old["worker-0"])
    old = await running(lab, 2, besides=old.values())
    path = ASCEND_JOB.path(lab.namespace, "train")
    await lab.client.patch(path, {"spec": {"replicaSpecs": {"Worker": {"replicas": -1}}}})
    await lab.until_described("Worker.replicas must be from 0 to", "acjob", "train")
    assert await running(lab, 2) == old
    await lab.client.patch(path, {"spec": {"replicaSpecs": {"Worker": {"replicas": 2}}}})
    old = await running(lab, 3, besides=old.values())
    assert {pod.labels["version"] for pod in old.values()} == {"1"}

    await lab.client.request("DELETE", path)
    uid = (await submit(lab, roles))["metadata"]["uid"]
    new = await running(lab, 2, besides=old.values())
    assert {(pod.owner.uid, pod.labels["version"]) for pod in new.values()} == {(uid, "0")}
    service = await lab.client.get(kinds.SERVICE, "train-master-0", lab.namespace)
    assert service["metadata"]["ownerReferences"][0]["uid"] == uid


@side_by_side
async def test_the_deadline_and_the_ttl_need_no_other_event(lab):
    await lab.nodes(Product.POD_950, 1, idle=True)
    await submit(lab, {"Master": role(lab)}, run={"activeDeadlineSeconds": 2, "ttlSecondsAfterFinished": 2})
    await reaches(lab, "DeadlineExceeded")
    await gone(lab, ASCEND_JOB, "train")


@side_by_side
async def test_bad_jobs_say_why_and_hold_up_no_other(lab):
    await submit(lab, {"Master": role(lab, env="A=b")}, name="malformed")
    await submit(lab, {"Master": role(lab, resources={"limits": {"huawei.com/Ascend910": 8}})}, name="older")
    await submit(lab, {"Master": role(lab, imagePullPolicy="Sometimes")}, name="refused")
    await submit(lab, {"Master": role(lab)})
    await reaches(lab, "JobValidFailed", "malformed", "spec.replicaSpecs.Master.template.spec.containers[0].env")
    await reaches(lab, "JobValidFailed", "older", "huawei.com/Ascend910")
    await reaches(lab, "PodCreateFailed", "refused", 'imagePullPolicy: Unsupported value: "Sometimes"')
    await reaches(lab, "JobCreated")
    mended = {"spec": {"replicaSpecs": {"Master": role(lab)}}}
    await lab.client.patch(ASCEND_JOB.path(lab.namespace, "refused"), mended)
    await reaches(lab, "JobCreated", "refused")


async def test_mindclusters_operator_is_not_fought_and_its_jobs_are_taken_over(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    idle = manifests.container(0, command=["sleep", "600"])
    await lab.plain_pod("ascend-operator-manager-1", kubelet.name, idle, labels={"app": "controller-manager"})

    async def stood_down():
        return f"{lab.namespace}/ascend-operator-manager-1" in lab.process("control", "operator").log.read_text()

    await lab.until(stood_down, "the operator to stand down")
    job = await submit(lab, {"Master": role(lab, npus=8)})
    await lab.until_described("leaves AscendJobs to MindCluster's operator", "acjob", "train")
    assert await pods_of(lab) == {}
    assert "status" not in await lab.client.get(ASCEND_JOB, "train", lab.namespace)

    # A pod that MindCluster made before our webhook was there, which is why it gets its owner afterwards.
    labels = {names.OPERATOR: names.OPERATOR_NAME, names.JOB_NAME: "train", names.ROLE: "master", "job-name": "train"}
    owner = {"apiVersion": names.API_VERSION, "kind": "AscendJob", "name": "train", "uid": job["metadata"]["uid"]}
    container = manifests.container(8, "ascend", ["sleep", "600"])
    await lab.plain_pod("train-master-0", kubelet.name, container, labels=labels)
    owned = {"metadata": {"ownerReferences": [owner | {"controller": True}]}}
    await lab.client.patch(kinds.POD.path(lab.namespace, "train-master-0"), owned)
    theirs = await running(lab, 1)
    await lab.kubectl("delete", "pod", "ascend-operator-manager-1")
    await reaches(lab, "JobRunning")
    assert await pods_of(lab) == theirs
    await lab.kubectl("delete", "pod", "train-master-0", "--wait=false")
    assert (await running(lab, 1, besides=theirs.values()))["master-0"].labels[keys.MANAGED] == "true"
