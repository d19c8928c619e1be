"""Pods of manifests that were written for MindCluster, and the variables of all pods."""

import pytest

from a5_operator.api import keys
from a5_operator.ascendjob import validation
from a5_operator.errors import UserError
from a5_operator.workloads import admission, kueue, pods
from tests.support import ascendjobs, examples, manifests
from tests.support.manifests import container

RING = {keys.MINDCLUSTER_OPT_IN: "ascend-npu"}
SHARED_FILE = {"name": "ranktable", "hostPath": {"path": "/user/mindx-dl/ranktable/x", "type": "Directory"}}
OLDER = container(0) | {"resources": {"limits": {"huawei.com/Ascend910": "8"}}}


def adopted(on_job=None, on_template=None, replace=False, other_task=None, **spec):
    job = examples.load("volcano-job")
    job["metadata"]["labels"] = on_job or {}
    for task in job["spec"]["tasks"]:
        task["template"] = {"spec": {"containers": [other_task or container()]}}
    job["spec"]["tasks"][0]["template"] = {
        "metadata": {"labels": on_template or {}},
        "spec": {"containers": [container()]} | spec,
    }
    pod = admission.adopt(next(examples.volcano_pods(job)), job, replace)
    assert admission.adopt(pod, job, replace) == pod
    return admission.admit(pod, job).pod


@pytest.mark.parametrize(
    ("options", "managed", "scheduler"),
    [
        ({}, False, "volcano"),
        ({"on_job": RING}, True, "volcano"),
        ({"on_template": RING}, True, "volcano"),
        ({"on_template": RING | {keys.MANAGED: "false"}}, False, "volcano"),
        ({"volumes": [SHARED_FILE]}, True, "volcano"),
        ({"replace": True}, True, "default-scheduler"),
        ({"replace": True, "on_job": RING, "containers": [container(0)]}, False, "default-scheduler"),
        ({"replace": True, "on_job": RING, "containers": [OLDER]}, False, "volcano"),
        ({"replace": True, "containers": [container(0)], "other_task": OLDER}, False, "volcano"),
    ],
)
def test_who_is_adopted(options, managed, scheduler):
    pod = adopted(**options)
    assert (pods.parse(pod).gated, pod["spec"]["schedulerName"]) == (managed, scheduler)


@pytest.mark.parametrize("resource", ["huawei.com/ascend-1980", "huawei.com/ASCEND310P", "huawei.com/NPU-Core"])
def test_an_older_chip_is_known_in_any_letter_case(resource):
    older = container(0) | {"resources": {"limits": {resource: "8"}}}
    for pod in adopted(replace=True, containers=[older]), adopted(replace=True, on_job=RING, other_task=older):
        assert (pods.parse(pod).gated, pod["spec"]["schedulerName"]) == (False, "volcano")
    job = validation.read(ascendjobs.job({"Master": ascendjobs.role(resources=older["resources"])}))
    assert job.for_older_chips and f"it asks for {resource}" in job.problem


def test_the_ranktable_volume_goes_or_becomes_the_config_map():
    def volumes(path, npus=8):
        mounts = [{"name": "ranktable", "mountPath": path}]
        return adopted(containers=[container(npus, volumeMounts=mounts)], volumes=[SHARED_FILE])["spec"]["volumes"]

    config_map = {"name": "ranktable", "configMap": {"name": "rings-config-train", "optional": True}}
    assert volumes(keys.TABLE_DIRECTORY) == []
    assert volumes("/job/table") == volumes(keys.TABLE_DIRECTORY, npus=0) == [config_map]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on_job": {"huawei.com/scheduler.softShareDev.policy": "fixed-share"}}, "Soft sharing"),
        ({"on_template": {"huawei.com/schedule_policy": "chip1-softShareDev"}}, "Soft sharing"),
        ({"on_job": {"huawei.com/schedule_policy": " MultiLevel"}}, "multilevel is not supported"),
        ({"on_job": {"recover-strategy": "retry"}}, "recover-strategy"),
        ({"on_job": {"subHealthyStrategy": "hotSwitch"}}, "hotSwitch"),
        ({"on_job": {"tor-affinity": "large-model-schema"}}, "tor-affinity"),
        ({"volumes": [{"name": "g", "configMap": {"name": "global-ranktable"}}]}, "MindIE"),
    ],
)
def test_what_we_lack_is_refused_by_name(options, words):
    with pytest.raises(UserError, match=words):
        adopted(replace=True, **options)


def test_a_job_with_our_label_may_carry_keys_for_other_tools():
    admission.check_workload(manifests.job(annotations={"recover-strategy": "retry"}))
    assert pods.parse(adopted(on_job=RING | {"tor-affinity": "null", "fault-scheduling": "force"})).gated


def admitted(env=None, workload=None, **spec):
    own = [{"name": name, "value": value} for name, value in (env or {}).items()]
    pod, warnings = admission.admit(
        manifests.pod_of(manifests.job(containers=[container(4, env=own)], pod_spec=spec)), workload
    )
    found = pod["spec"]["containers"][0]["env"]
    assert len({variable["name"] for variable in found}) == len(found)
    values = {v["name"]: v.get("value") or v["valueFrom"]["fieldRef"]["fieldPath"] for v in found}
    return values, pods.parse(pod), warnings


def test_the_users_own_values_are_kept_and_the_service_follows_them():
    env, pod, _ = admitted()
    assert (env["PET_NPROC_PER_NODE"], pod.rendezvous_port, "HCCL_IF_IP" in env) == ("4", 29500, False)
    env, pod, _ = admitted({"PET_MASTER_PORT": "1234", "PET_NPROC_PER_NODE": "auto"})
    assert (env["PET_NPROC_PER_NODE"], pod.rendezvous_port) == ("auto", 1234)
    assert admitted({"PET_MASTER_ADDR": "mine"})[1].rendezvous_port is None
    assert "not a plain port number" in admitted({"PET_MASTER_PORT": "$(PORT)"})[2][0]


def test_on_the_hosts_network_hccl_gets_the_hosts_address_unless_the_user_chose():
    assert admitted(hostNetwork=True)[0]["HCCL_IF_IP"] == "status.hostIP"
    assert admitted({"HCCL_IF_IP": "mine"}, hostNetwork=True)[0]["HCCL_IF_IP"] == "mine"
    assert "HCCL_IF_IP" not in admitted({"HCCL_SOCKET_IFNAME": "eth"}, hostNetwork=True)[0]


def test_settings_on_the_workload_reach_the_pod():
    env, _, _ = admitted(workload={"metadata": {"annotations": {keys.RANK_TABLE: "off"}}})
    assert keys.TABLE_VARIABLE not in env


def test_a_pod_stays_kueues_to_place_after_its_topology_gate_has_gone():
    original = manifests.pod_of(manifests.job(pod_spec={"schedulingGates": [{"name": kueue.TOPOLOGY_GATE}]}))
    pod = admission.admit(original).pod
    pod["spec"]["schedulingGates"] = [{"name": keys.GATE}]
    assert pods.parse(admission.admit(pod).pod).placed_by_another
