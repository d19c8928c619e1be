import contextlib

import pytest

from a5_operator.api import keys
from a5_operator.api.settings import Placement, ScaleOut, Settings
from a5_operator.errors import UserError
from a5_operator.workloads import admission, gang, pods
from a5_operator.workloads import settings as job_settings
from a5_operator.workloads.adapters import job
from tests.support import manifests
from tests.support.manifests import container


def pod(**options):
    return manifests.pod_of(manifests.job(**options))


def test_a_pod_is_gated_and_only_its_npu_container_is_equipped():
    original = pod(containers=[container(0, "logs"), container()], pod_spec={"schedulingGates": [{"name": "other"}]})
    admitted, warnings = admission.admit(original)
    logs, train = admitted["spec"]["containers"]
    assert admitted["spec"]["schedulingGates"] == [{"name": "other"}, {"name": keys.GATE}]
    assert [variable["name"] for variable in train["env"]] == [
        "RANK_TABLE_FILE",
        "A5_RANK_TABLE_FILE",
        "A5_POD_RANK",
        "A5_FIRST_RANK",
        "A5_RANK_COUNT",
        *(f"PET_{name}" for name in ("NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "NPROC_PER_NODE")),
        "A5_LEADER_ADDR",
    ]
    assert ("env" in logs, warnings) == (False, [])
    assert admission.admit(admitted) == (admitted, [])


def test_what_would_hide_the_table_or_the_npus_is_dropped_with_a_warning():
    paths = [keys.TABLE_DIRECTORY + "/", keys.TABLE_PATH, "/etc//hccl_rootinfo.json", keys.TABLE_DIRECTORY + "s"]
    mounts = [{"name": "v", "mountPath": path} for path in paths]
    env = [{"name": keys.VISIBLE_DEVICES, "value": "0"}, {"name": keys.TABLE_VARIABLE, "value": "/mine"}]
    admitted, warnings = admission.admit(pod(containers=[container(volumeMounts=mounts, env=env)]))
    (train,) = admitted["spec"]["containers"]
    assert train["volumeMounts"] == mounts[3:]
    assert [variable for variable in train["env"] if variable["name"][:3] not in ("A5_", "PET")] == env[1:]
    assert len(warnings) == 5


def test_a_rank_that_the_pod_brings_is_removed():
    admitted, _ = admission.admit(pod(annotations={keys.POD_RANK: "7", keys.TABLE: "", keys.PINNED_TO: "n"}))
    assert (pods.parse(admitted).rank_annotations, pods.parse(admitted).pin) == ({}, None)


def test_a_node_name_becomes_a_requirement_in_every_affinity_term():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    zone = {"matchExpressions": [{"key": "zone", "operator": "Exists"}]}
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": [zone, {}]}}}
    spec = admission.admit(pod(pod_spec={"nodeName": "n", "affinity": affinity})).pod["spec"]
    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
    assert "nodeName" not in spec
    assert spec["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [zone | pin, {}]


def test_a_pod_without_npus_is_left_alone():
    original = pod(containers=[container(0)])
    assert admission.admit(original) == (original, [])


@pytest.mark.parametrize(
    ("options", "metadata", "words"),
    [
        ({}, {"ownerReferences": [], "annotations": {keys.PODS: "2"}}, "needs the label a5-operator.io/group"),
        ({}, {"annotations": {keys.POD_GROUP: "g"}}, "needs the annotation a5-operator.io/pods"),
        ({"annotations": {keys.PODS: "two"}}, {}, "must be a number of pods above 0, found 'two'"),
        ({"annotations": {keys.SCALE_OUT: "ib"}}, {}, "scale-out must be auto, ubg, uboe or roce, found 'ib'"),
        ({"containers": [container(4), container(4, "second")]}, {}, "Only one of spec.containers"),
        ({"pod_spec": {"initContainers": [container(4, "side", restartPolicy="Always")]}}, {}, "and no sidecar"),
        ({"containers": [container("1k")]}, {}, "asks for 1,000"),
        (
            {"containers": [container(2)], "pod_spec": {"initContainers": [container(4, "warm")]}},
            {},
            "'warm' asks for more",
        ),
    ],
)
def test_refusals(options, metadata, words):
    refused = pod(**options)
    refused["metadata"] |= metadata
    with pytest.raises(UserError, match=words):
        admission.admit(refused)


@pytest.mark.parametrize(
    ("on_template", "on_job", "scale_out"),
    [
        ({}, {}, ScaleOut.AUTO),
        ({keys.SCALE_OUT: " RoCE "}, {"annotations": {keys.SCALE_OUT: "ubg"}}, ScaleOut.ROCE),
        ({}, {"annotations": {keys.SCALE_OUT: "ubg"}, "labels": {"scaleout-type": "roce"}}, ScaleOut.UBG),
        ({}, {"labels": {"scaleout-type": "UBoE"}}, ScaleOut.LAYER_2),
    ],
)
def test_where_the_scale_out_setting_comes_from(on_template, on_job, scale_out):
    workload = manifests.job(annotations=on_template)
    workload["metadata"] |= {"uid": "u", **on_job}
    assert gang.of(job.JOB, workload).settings.scale_out == scale_out


@pytest.mark.parametrize(
    ("annotations", "labels", "settings"),
    [
        ({"sp-block": " 32", "ra-block": "16"}, {}, Settings(super_pod_block=32, rack_block=16)),
        ({"ra-block": "16", keys.RACK_BLOCK: "8"}, {}, Settings(rack_block=8)),
        ({"huawei.com/schedule_ubmemory": "True"}, {}, Settings(one_memory_domain=True)),
        ({}, {"super-pod-affinity": "soft"}, Settings(placement=Placement.PREFERRED)),
        ({keys.PLACEMENT: "OFF", keys.RANK_TABLE: "off"}, {}, Settings(placement=Placement.OFF, rank_table=False)),
    ],
)
def test_placement_settings(annotations, labels, settings):
    assert job_settings.of([{}, {"annotations": annotations, "labels": labels}]) == settings


@pytest.mark.parametrize(
    ("size", "npus", "annotations", "words"),
    [
        (6, 8, {keys.SUPER_POD_BLOCK: "24", keys.RACK_BLOCK: "8"}, None),
        (1, 2, {"sp-block": "2", "ra-block": "8"}, None),
        (1, 1, {"sp-block": "8", "ra-block": "8"}, None),
        (2, 8, {"ra-block": "4"}, None),
        (4, 8, {keys.RACK_BLOCK: "24"}, "divide the job's 32 NPUs. Use one of 8, 16, 32"),
        (3, 8, {keys.RACK_BLOCK: "12"}, "must be whole pods of 8 NPUs"),
        (2, 8, {"sp-block": "32"}, "super-pod-block is 32"),
        (6, 8, {"sp-block": "24", "ra-block": "16"}, "rack-block, 16, must divide super-pod-block, 24"),
        (256, 8, {"huawei.com/schedule_ubmemory": "true"}, "A UB memory domain has 1,024 NPUs"),
        (2, 8, {"sp-block": "0"}, "sp-block must be a number of NPUs above 0"),
        (2, 8, {"sp-block": "9" * 5000}, "sp-block must be a number of NPUs above 0"),
        (2, 8, {keys.PLACEMENT: "tight"}, "must be required, preferred or off"),
    ],
)
def test_blocks_are_judged_at_submission(size, npus, annotations, words):
    workload = manifests.job(pods=size, containers=[container(npus)], annotations=annotations)
    with pytest.raises(UserError, match=words) if words else contextlib.nullcontext():
        admission.check_workload(workload)


def test_the_preflight_goes_once_before_the_command_of_the_container_with_npus():
    containers = [container(0, "logs"), container(command=["run"], args=["it"])]
    admitted, _ = admission.admit(pod(containers=containers, annotations={keys.PREFLIGHT: " True"}))
    logs, train = admission.admit(admitted).pod["spec"]["containers"]
    assert (logs["command"], train["args"]) == (["true"], ["it"])
    assert train["command"] == ["python3", keys.PREFLIGHT_PATH, "--", "run"]


def test_a_pod_that_a_stranger_adopts_joins_no_gang():
    body = manifests.pod_of(manifests.job("mine"))
    body["metadata"] |= {"uid": "pod-uid"}
    body["metadata"]["annotations"][keys.MADE_BY] = "Job/theirs"
    body = admission.admit(body).pod
    (owner,) = body["metadata"]["ownerReferences"]
    owner["uid"] = "a namesake's"
    assert pods.parse(body).member.ref.name == "mine"
    owner["name"] = "theirs"
    assert pods.parse(body).member.ref.kind == "Pod"


IN_PLACE = {keys.RESTART: " In-Place "}


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({keys.RESTART: "inplace"}, "must be recreate or in-place"),
        ({keys.HANG_TIMEOUT: "10m"}, "needs the supervisor"),
        (IN_PLACE | {keys.HANG_TIMEOUT: "600"}, "with their units"),
        (IN_PLACE | {keys.HANG_TIMEOUT: "0s"}, "from 1s to 168h"),
        (IN_PLACE | {keys.MAX_RESTARTS: "-1"}, "whole number from 0"),
        (IN_PLACE | {keys.CHECKPOINT_SIGNAL: "KILL"}, "one of SIGUSR1"),
        (IN_PLACE | {keys.CHECKPOINT_TIMEOUT: "1m"}, "needs a5-operator.io/checkpoint-signal"),
        (IN_PLACE | {keys.RANK_TABLE: "off"}, "needs the rank table"),
    ],
)
def test_a_restart_setting_that_is_wrong_or_would_do_nothing_is_refused(annotations, words):
    with pytest.raises(UserError, match=words):
        admission.check_workload(manifests.job(annotations=annotations))


def test_the_supervisor_goes_ahead_of_the_preflight_once():
    annotations = IN_PLACE | {keys.PREFLIGHT: "true", keys.CHECKPOINT_SIGNAL: "usr1", keys.CHECKPOINT_TIMEOUT: "1M 30s"}
    once = admission.admit(manifests.pod_of(manifests.job(annotations=annotations))).pod
    command = ["python3", "-S", keys.SUPERVISOR_PATH, "--", "python3", keys.PREFLIGHT_PATH, "--", "true"]
    assert (once["spec"]["containers"][0]["command"], once["spec"]["terminationGracePeriodSeconds"]) == (command, 100)
    assert admission.admit(once).pod == once
