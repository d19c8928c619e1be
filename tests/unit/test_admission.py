import pytest

from a5_operator.api import keys
from a5_operator.api.settings import ScaleOut
from a5_operator.errors import UserError
from a5_operator.workloads import admission, job, pods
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
        "A5_POD_RANK",
        "A5_FIRST_RANK",
        "A5_RANK_COUNT",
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
    assert [variable for variable in train["env"] if "value" in variable] == env[1:]
    assert len(warnings) == 5


def test_a_rank_that_the_pod_brings_is_removed():
    admitted, _ = admission.admit(pod(annotations={keys.POD_RANK: "7", keys.TABLE: "another"}))
    assert pods.parse(admitted).stamps == {}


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
        ({}, {"ownerReferences": []}, "this pod has no owner"),
        ({}, {"annotations": {}}, "completionMode must be Indexed"),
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
    assert job.gang_of(workload).scale_out == scale_out
