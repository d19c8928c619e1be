"""What the agent decides for DRA without any I/O."""

import random

import pytest

from a5_operator.agent import offer
from a5_operator.agent.config import DraConfig
from a5_operator.agent.dra import cdi, claims, slices
from a5_operator.agent.prepare.edits import ContainerEdits
from a5_operator.api import keys, snapshot
from a5_operator.api.npunode import Health, Interface, NPUNode
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.sandbox.cdi import resolve
from a5_operator.workloads import pods


def status_of(product):
    return NPUNode.model_validate(snapshot.simulated(SimulatedNode(product=product))[1]).status


@pytest.mark.parametrize(
    ("value", "default", "expected"),
    [
        (None, False, Interface.DEVICE_PLUGIN),
        (None, True, Interface.DRA),
        ("dra", False, Interface.DRA),
        ("DRA", False, Interface.DRA),
        ("device-plugin", True, Interface.DEVICE_PLUGIN),
        ("DevicePlugin", True, Interface.DEVICE_PLUGIN),
        ("", True, None),
        ("None", False, None),
    ],
)
def test_the_label_wins_over_the_chart(value, default, expected):
    assert offer.chosen({} if value is None else {keys.INTERFACE: value}, DraConfig(default=default)) is expected


@pytest.mark.parametrize(
    ("runtime", "has_cdi"),
    [
        ("containerd://2.0.5", True),
        ("containerd://2.1.4-k3s1", True),
        ("containerd://10.0.0", True),
        ("cri-o://1.34.1", True),
        ("containerd://1.7.27", False),
        ("containerd://1.6.20~ds1", False),
        ("docker://28.0.1", False),
        ("iSulad://2.1.5", False),
        ("", False),
    ],
)
def test_only_a_known_runtime_or_the_admins_word_counts_as_cdi(runtime, has_cdi):
    assert (offer.runtime_refusal(runtime, DraConfig()) is None) == has_cdi
    assert offer.runtime_refusal(runtime, DraConfig(runtimeHasCDI=True)) is None


def test_a_switch_names_the_first_few_pods():
    message = offer.switching(Interface.DRA, {f"team/pod-{index}" for index in range(5)}).condition.message
    assert "through the device plugin, have ended: team/pod-0, team/pod-1, team/pod-2 and 2 more." in message


@pytest.mark.parametrize("product", Product)
def test_a_device_does_not_change_when_others_leave_the_slice(product):
    status, chance = status_of(product), random.Random(0)
    whole = slices.spec("node", status)["devices"]
    meshes = [device["attributes"][keys.MESH_ATTRIBUTE]["int"] for device in whole]
    assert (len(whole), meshes) == (product.npus, sorted(meshes))
    assert len({frozenset(device["attributes"]) for device in whole}) == 1
    for _ in range(10):
        broken, shared = (set(chance.sample(range(product.npus), 2)) for _ in range(2))
        npus = [
            npu.model_copy(update={"health": Health.UNHEALTHY}) if npu.physical_id in broken else npu
            for npu in chance.sample(status.npus, len(status.npus))
        ]
        left = slices.spec("node", status.model_copy(update={"npus": npus}), shared).get("devices", [])
        assert left == [device for device in whole if device["attributes"]["physicId"]["int"] not in broken | shared]


def test_a_device_has_mindclusters_attributes_and_minus_one_for_no_place():
    device = slices.spec("node", status_of(Product.MESHED_350_8))["devices"][5]
    values = {name: next(iter(value.values())) for name, value in device["attributes"].items()}
    assert (device["name"], values["deviceType"], values["physicId"]) == ("npu-5", "Ascend910A5", 5)
    assert [values[f"a5-operator.io/{name}"] for name in ("mesh", "superPod", "rack")] == [4, -1, -1]


def test_the_slice_of_a_node_with_the_longest_name_has_a_valid_name():
    name = slices.name_of("a" * 239 + "." + "b" * 13)
    assert len(name) <= 253 and ".-" not in name


def test_a_claim_has_only_our_devices_of_this_node():
    def result(device, pool="node", driver=keys.DRA_DRIVER, **more):
        return {"request": "npus", "driver": driver, "pool": pool, "device": device, **more}

    results = [result("npu-10"), result("npu-2"), result("npu-3", "other"), result("gpu-0", driver="example.com")]
    results += [result("npu-2", adminAccess=True), result("npu-4", adminAccess=True)]
    reserved = [{"resource": "pods", "name": "a", "uid": "1"}, {"apiGroup": "x.io", "resource": "pods", "name": "b"}]
    body = {"metadata": {"namespace": "n", "name": "c", "uid": "u"}}
    assert claims.parse(body, "node").devices == ()
    claim = claims.parse(
        body | {"status": {"allocation": {"devices": {"results": results}}, "reservedFor": reserved}}, "node"
    )
    assert (claim.npus, claim.admin_npus, claim.pods) == ((2, 10), (4,), (("a", "1"),))


def test_a_pod_names_its_own_generated_and_mapped_claims():
    mapped = {"resourceClaimName": "mapped", "requestMappings": [{"resourceName": keys.RESOURCE}]}
    status = {"resourceClaimStatuses": [{"name": "b", "resourceClaimName": "generated"}]}
    spec = {"resourceClaims": [{"name": "a", "resourceClaimName": "own"}, {"name": "b"}]}
    pod = {"spec": spec, "status": status | {"extendedResourceClaimStatus": mapped}}
    assert set(pods.parse(pod | {"metadata": {}}).resource_claims) == {"own", "generated", "mapped"}


def test_a_simulated_npu_has_edits_although_it_has_no_device_node(tmp_path):
    (tmp_path / "etc/cdi").mkdir(parents=True)
    spec = cdi.spec("0-uid", ContainerEdits({keys.VISIBLE_DEVICES: "3"}, {}, ()), {3: None})
    cdi.CdiDirectory(tmp_path / "etc/cdi").write("0-uid", spec)
    assert resolve([cdi.device_id("0-uid", 3)], tmp_path).env == {keys.VISIBLE_DEVICES: "3"}
