"""What an AscendJob is refused for, and the pods and Service of one that is not."""

import copy
from pathlib import Path

import pytest
import yaml

from a5_operator.api import keys
from a5_operator.api.ranktable import MAX_PODS
from a5_operator.ascendjob import objects, validation
from a5_operator.ascendjob.variables import Address
from tests.support.ascendjobs import job, role

EXAMPLE = Path(__file__).parents[2] / "deploy/examples/ascendjob.yaml"
OWN_IP = {"fieldRef": {"fieldPath": "status.podIP"}}


def read(body):
    body["metadata"] |= {"namespace": "ns", "uid": "uid"}
    return validation.read(body)


def pods_of(body):
    parsed = read(body)
    assert parsed.problem == ""
    return [objects.pod(parsed, slot, 3, parsed.leader and Address("10.0.0.1", 2222)) for slot in parsed.slots()]


def env(pod):
    listed = pod["spec"]["containers"][0]["env"]
    found = {variable["name"]: variable.get("value", variable.get("valueFrom")) for variable in listed}
    assert len(found) == len(listed)
    return found


def master(**options):
    return job({"Master": role(**options)})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (job(labels={"scaleout-type": "ib"}), "InvalidScaleOutConfig: label scaleout-type must be roce, uboe or ubg"),
        (job({}), "InvalidSpecs: spec.replicaSpecs is missing"),
        (job() | {"spec": None}, "InvalidSpecs: spec.replicaSpecs is missing"),
        (job(successPolicy="Any"), "InvalidSuccessPolicy: spec.successPolicy must be AllWorkers or empty, found 'Any'"),
        (job(framework=""), "InvalidFramework: label framework must be pytorch, mindspore or tensorflow, found none"),
        (job(framework="mindspore"), "InvalidReplicaType: a mindspore role in spec.replicaSpecs must be Scheduler or"),
        (job({"master": role()}), "must be Master or Worker, found 'master'"),
        (job({"Worker": role()}), "InvalidReplicaType: spec.replicaSpecs.Master is missing"),
        (job({"Worker": role(2, 1)}, framework="mindspore"), "InvalidReplicaSpec: spec.replicaSpecs.Scheduler is"),
        (master(replicas=2), "InvalidReplicaSpec: spec.replicaSpecs.Master.replicas must be 1, found 2"),
        (job({"Master": role(), "Worker": role(MAX_PODS + 1)}), "Worker.replicas must be from 0 to 8,192"),
        (master(restart="never"), "Master.restartPolicy must be Never, OnFailure, Always or ExitCode"),
        (master(pod_spec={"containers": []}), "InvalidReplicaSpec: spec.replicaSpecs.Master.template.spec.containers"),
        (master(pod_spec={"containers": [{"name": "main", "image": "x"}]}), "containers has none named ascend"),
        (master(image=""), "container ascend needs an image"),
        (master(env={"A": "b"}), "InvalidSpecs: spec.replicaSpecs.Master.template.spec.containers[0].env: should be"),
        (job({"Master": {}}), "InvalidSpecs: spec.replicaSpecs.Master.template is missing"),
        (job(run={"cleanPodPolicy": "all"}), "cleanPodPolicy must be None, Running or All"),
        (job(run={"activeDeadlineSeconds": 0}), "activeDeadlineSeconds must be 1 or more"),
        (job(labels={"fault-retry-times": "many"}), "label fault-retry-times must be a whole number"),
        (job(name="a" * 55), "metadata.name must have at most 54 characters"),
        (job(name="a.b"), "and no dot"),
        (job(annotations={"sp-block": "16"}), "Unsupported: super-pod-block is 16"),
        (job(annotations={"recover-strategy": "retry"}), "Unsupported: Recovery within a process (recover-strategy)"),
        (master(npus=10**9), "Unsupported: "),
        (master(resources={"limits": {"huawei.com/Ascend910": 8}}), "Unsupported: it asks for huawei.com/Ascend910"),
    ],
)
def test_a_refusal_names_the_field(body, words):
    assert words in read(body).problem


def test_a_value_of_any_type_in_any_place_is_refused_by_name_or_makes_pods():
    term = {"matchExpressions": [{"key": "a", "operator": "In", "values": ["b"]}]}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity = {
        "nodeAffinity": {required: {"nodeSelectorTerms": [term]}},
        "podAntiAffinity": {required: [{"labelSelector": term, "topologyKey": "kubernetes.io/hostname"}]},
    }
    pod_spec = {"affinity": affinity, "tolerations": [{"key": "a"}], "nodeSelector": {"a": "b"}, "hostNetwork": True}
    pod_spec |= {"volumes": [{"name": "ranktable", "configMap": {"name": "a"}}], "schedulerName": "volcano"}
    pod_spec |= {"priority": 1, "nodeName": "a", "schedulingGates": [{"name": "a"}]}
    container = {"env": [{"name": "A", "value": "b"}], "ports": [{"containerPort": 1, "name": "a", "hostPort": 1}]}
    container |= {"volumeMounts": [{"name": "ranktable", "mountPath": "/a", "subPath": "a"}], "securityContext": {}}
    whole = job({"Master": role(pod_spec=pod_spec, **container)}, run={"schedulingPolicy": {"priorityClass": "a"}})
    whole["spec"]["replicaSpecs"]["Master"]["template"]["metadata"] = {"labels": {"a": "b"}, "annotations": {"a": "b"}}

    def spoiled(value):
        yield from (None, 7, "x", True, [], [None], ["x"], {}, {"x": []})
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for part in spoiled(value[key]):
                changed = copy.copy(value)
                changed[key] = part
                yield changed

    for spec in spoiled(whole["spec"]):
        parsed = read(whole | {"spec": spec})
        assert "malformed template" not in parsed.problem, spec
        if not parsed.problem:
            objects.pod(parsed, next(parsed.slots()), 0, Address("10.0.0.1", 1))
            objects.service(parsed, parsed.leader)


def test_the_example_and_loosely_written_labels_are_valid():
    assert len(pods_of(yaml.safe_load(EXAMPLE.read_text()))) == 4
    assert len(pods_of(job(framework=" PyTorch", labels={"scaleout-type": "UBG"}))) == 3


def test_pods_have_mindclusters_names_and_labels():
    body = job({"Worker": role(2, restart="ExitCode"), "Master": role(restart="OnFailure")}, schedulerName="volcano")
    before = copy.deepcopy(body["spec"])
    leader, _, last = pods = pods_of(body)
    assert [pod["metadata"]["name"] for pod in pods] == ["train-master-0", "train-worker-0", "train-worker-1"]
    identity = {"job-name": "train", "replica-type": "worker", "replica-index": "1"}
    assert last["metadata"]["labels"] == identity | {f"training.kubeflow.org/{k}": v for k, v in identity.items()} | {
        "training.kubeflow.org/operator-name": "ascendjob-controller",
        "group-name": "mindxdl.gitee.com",
        "version": "3",
        keys.MANAGED: "true",
    }
    assert leader["metadata"]["labels"]["training.kubeflow.org/job-role"] == "master"
    assert [pod["spec"]["restartPolicy"] for pod in pods] == ["OnFailure", "Never", "Never"]
    assert "schedulerName" not in last["spec"]
    assert body["spec"] == before


def test_a_templates_scheduler_and_priority_win_over_the_jobs():
    options = {"schedulerName": "other", "run": {"schedulingPolicy": {"priorityClass": "high", "queue": "none"}}}
    assert {pod["spec"]["schedulerName"] for pod in pods_of(job(**options))} == {"other"}
    own = role(pod_spec={"schedulerName": "own", "priorityClassName": "low"})
    specs = [pod["spec"] for pod in pods_of(job({"Master": own, "Worker": role()}, **options))]
    assert [(spec.get("schedulerName"), spec["priorityClassName"]) for spec in specs] == [
        ("own", "low"),
        (None, "high"),
    ]


def test_pytorch_counts_npus_for_the_world_and_pods_for_the_rank():
    own = [{"name": "RANK", "value": "9"}, {"name": "PET_MASTER_PORT", "value": "1"}]
    *_, last = pods_of(job({"Master": role(npus=8), "Worker": role(2, npus=4, env=own)}))
    assert env(last) == {
        "MINDX_TASK_ID": "uid",
        "MINDX_SERVER_IP": "clusterd-grpc-svc.mindx-dl.svc.cluster.local",
        "MINDX_SERVER_DOMAIN": "clusterd-grpc-svc.mindx-dl.svc.cluster.local",
        "HostNetwork": "false",
        "REPLICA_TYPE": "Worker",
        "MASTER_ADDR": "10.0.0.1",
        "MASTER_PORT": "2222",
        "WORLD_SIZE": "16",
        "RANK": "2",
        "LOCAL_WORLD_SIZE": "4",
        "LOCAL_RANK": "0,1,2,3",
        "PET_MASTER_ADDR": "10.0.0.1",
        "PET_MASTER_PORT": "1",
    }


def test_a_scheduler_without_npus_takes_no_rank():
    scheduler, first, _ = pods_of(job({"Scheduler": role(npus=0), "Worker": role(2)}, framework="mindspore"))
    shared = {"MS_WORKER_NUM": "16", "MS_LOCAL_WORKER": "8", "MS_NODE_RANK": "0", "MS_SCHED_PORT": "2222"}
    assert env(scheduler).items() >= (shared | {"MS_ROLE": "MS_SCHED", "NPU_POD": "false"}).items()
    assert env(first).items() >= (shared | {"MS_ROLE": "MS_WORKER", "NPU_POD": "true"}).items()
    assert (env(scheduler)["MS_SCHED_HOST"], env(first)["MS_SCHED_HOST"]) == (OWN_IP, "10.0.0.1")
    assert "PET_MASTER_ADDR" not in env(first)
    assert keys.MANAGED not in scheduler["metadata"]["labels"]
    assert scheduler["metadata"]["annotations"]["hccl/rankIndex"] == "0"


def test_tensorflow_and_the_jobs_that_get_less():
    chief, worker = map(env, pods_of(job({"Chief": role(), "Worker": role()}, framework="tensorflow")))
    assert (chief["CM_CHIEF_IP"], worker["CM_CHIEF_IP"], worker["CM_WORKER_IP"]) == (OWN_IP, "10.0.0.1", OWN_IP)
    assert (worker["CM_RANK"], worker["CM_WORKER_SIZE"], worker["CM_LOCAL_WORKER"]) == ("1", "16", "8")
    assert env(*pods_of(job({"Worker": role(npus=1)}, framework="mindspore"))) == {}
    assert "MASTER_ADDR" not in env(*pods_of(master(npus=0)))
    mindie = env(pods_of(job(labels={"jobID": "llm", "app": "server"}))[0])
    assert (mindie["MINDX_TASK_ID"], mindie["APP_TYPE"], "RANK" in mindie) == ("llm", "server", False)


@pytest.mark.parametrize(
    ("ports", "served"),
    [
        ([], {"ascendjob-port": 2222}),
        ([{"containerPort": 80}, {"containerPort": 9, "name": "ascendjob-port"}], {"ascendjob-port": 9, "tcp-80": 80}),
        ([{"containerPort": 2222, "name": "ssh"}], {"ascendjob-port": 2222}),
    ],
)
def test_the_service_has_each_port_of_the_leader_once(ports, served):
    parsed = read(master(ports=ports))
    spec = objects.service(parsed, parsed.leader)["spec"]
    assert {port["name"]: port["port"] for port in spec["ports"]} == served
    (pod,) = pods_of(parsed.body)
    assert spec["selector"].items() <= pod["metadata"]["labels"].items()
    assert sorted(port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]) == sorted(served.values())
