"""`a5ctl doctor` against the installed chart."""

import json
import tarfile

import pytest

from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.sandbox import cluster
from tests.cluster.test_sharing import SharingNode
from tests.support import dcmi_node
from tests.support.lab import DRA, UNPLACED, reader

SECRET = "hunter2"


async def doctor(lab, *arguments):
    """With what it finds, less the jobs that earlier tests have left."""
    done = await lab.a5ctl("doctor", "-o", "json", *arguments)
    report = json.loads(done.stdout)
    problems = [found for found in report["findings"] if found["severity"] != "note"]
    assert (done.returncode, report["namespace"], report["skipped"]) == (bool(problems), cluster.NAMESPACE, [])
    return {found["check"]: found for found in problems if found["check"] not in ("jobs", "gates", "workloads")}


async def until_healthy(lab, but_for=frozenset()):
    async def probe():
        return (await doctor(lab)).keys() == but_for

    await lab.until(probe, "a healthy install to pass")


async def test_a_break_is_named_with_its_fix_and_the_bundle_has_no_secret(lab, tmp_path):
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    container = reader(stay=True, env=[{"name": "MINE", "value": SECRET}])
    container["command"].append(SECRET)
    await lab.submit(pods=1, containers=[container], annotations=UNPLACED | {"mine": SECRET})
    ((pod, _),) = await lab.reports(1)  # The pod has printed its environment.
    await until_healthy(lab)

    lab.change(kubelet, faults=({"npu": 3, "code": "8C084E00", "severity": "critical"},))
    await lab.until_described("8C084E00", "npunode", kubelet.name)
    faults = (await doctor(lab, "--bundle", tmp_path / "a.tar.gz"))["faults"]
    assert [found["name"] for found in faults["objects"]] == [f"{kubelet.name} npu-3"]
    assert "a5ctl explain" in faults["fix"]

    with tarfile.open(tmp_path / "a.tar.gz") as archive:
        files = {member.name: archive.extractfile(member).read().decode() for member in archive}
    assert [name for name, text in files.items() if SECRET in text or "PRIVATE KEY" in text] == []
    assert pod.name in files["a5-doctor/objects/labelled-pods.json"]
    assert "Published" in files["a5-doctor/objects/job-events.json"]
    assert any("Registered with kubelet" in text for name, text in files.items() if "/logs/" in name)


@pytest.mark.slow
async def test_dra_nodes_and_shared_npus_pass_until_a_runtime_ignores_cdi(lab, tmp_path):
    sharing = SharingNode(lab, *await dcmi_node.add(lab))
    await sharing.share("0,1")
    await sharing.offers(whole=6, shares=8)
    (kubelet,) = await lab.nodes(Product.POD_950, 1, labels=DRA)
    await lab.submit_on_claims(pods=1, containers=[reader(stay=True)])
    await lab.reports(1)
    await until_healthy(lab, but_for={"super-pods"})  # The two nodes have different stand-ins for the driver.

    status = {"nodeInfo": {"containerRuntimeVersion": "containerd://1.7.27"}}
    await lab.client.patch(kinds.NODE.path(None, kubelet.name, "status"), {"status": status})
    await lab.npu_node(kubelet.name, "InterfaceReady", "RuntimeWithoutCDI")
    findings = await doctor(lab, "--bundle", tmp_path / "a.tar.gz")
    (found,) = (each for check, each in findings.items() if check != "super-pods")
    assert ([each["name"] for each in found["objects"]], found["severity"]) == ([kubelet.name], "error")
    assert "dra.runtimeHasCDI" in found["fix"]
    with tarfile.open(tmp_path / "a.tar.gz") as archive:
        assert any(name.endswith("deviceclasses.json") for name in archive.getnames())
