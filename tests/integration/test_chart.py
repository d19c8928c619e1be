"""What the real Helm renders."""

import ast
import re
import shutil
import subprocess

import pytest
import yaml

from a5_operator import documents
from a5_operator.agent.config import Config, SharingConfig
from a5_operator.agent.sharing.store import RUN_DIRECTORY
from a5_operator.api import describe, keys, snapshot
from a5_operator.api.npunode import NPUNode
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.health import policy
from a5_operator.sandbox import programs
from hack import chart
from tests.support import trainjobs


@pytest.fixture(scope="module")
async def helm():
    return await programs.ensure(print) / "helm"


def render(helm, *values, source=chart.CHART, apis=()):
    command = [helm, "template", "a5-operator", source, "-n", "npu", *(f"--set={value}" for value in values)]
    command += [f"--api-versions={api}" for api in apis]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    found = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
    return {(item["kind"], item["metadata"]["name"]): item for item in found}


def pod_specs(objects):
    workloads = (item for (kind, _), item in objects.items() if kind in ("Deployment", "DaemonSet", "Job"))
    return [item["spec"]["template"]["spec"] for item in workloads]


def agent_config(objects):
    return documents.load_one(Config, objects["ConfigMap", "a5-operator-agent"]["data"]["agent.yaml"].encode())


def test_the_schema_and_the_manifests_are_the_charts(helm):
    for path, text in (chart.values_files() | chart.manifests(helm)).items():
        assert path.read_text() == text, f"{path.name}: run make generate"
    subprocess.run([helm, "lint", "--strict", "--quiet", chart.CHART], check=True)
    subprocess.run([helm.with_name("kubectl"), "kustomize", chart.ROOT / "deploy"], check=True, capture_output=True)


def test_rendering_holds_no_key_and_is_the_same_each_time(helm):
    objects = render(helm)
    assert objects == render(helm)
    assert "data" not in objects["Secret", keys.WEBHOOK]
    definitions = [item for (kind, _), item in objects.items() if kind == "CustomResourceDefinition"]
    assert {item["metadata"]["annotations"]["helm.sh/resource-policy"] for item in definitions} == {"keep"}


def test_one_value_moves_every_image(helm):
    specs = pod_specs(render(helm, "image.registry=mirror.example/", "image.tag=7", f"image.digest=sha256:{'0' * 64}"))
    images = [container["image"] for spec in specs for container in spec["containers"]]
    assert images == [f"mirror.example/a5-operator:7@sha256:{'0' * 64}"] * 3


def test_values_of_the_first_release_still_render_as_the_defaults(helm, tmp_path):
    """As in an upgrade with --reuse-values, where the old values stand in for the chart's."""
    values = yaml.safe_load((chart.CHART / "values.yaml").read_text())
    first = {"image": ["repository", "tag", "pullPolicy"], "roce": ["npuNics"]}
    first["operator"] = ["webhookPort", "healthPort", "bindSeconds", "nodeSelector", "tolerations", "resources"]
    first["agent"] = [
        key for key in values["agent"] if key not in ("metricsPort", "maxUnavailable", "heartbeatSeconds")
    ]
    values["agent"]["tolerations"] = [{"key": keys.RESOURCE, "operator": "Exists"}]
    added = ("tools", "version.info", "hccn.conf", "route.conf", "sbin/npu-smi", "libdtu.so*")
    for key in ("driverMounts", "driverLibraries"):
        values["agent"][key] = [path for path in values["agent"][key] if not path.endswith(added)]
    old = shutil.copytree(chart.CHART, tmp_path / "chart")
    (old / "values.yaml").write_text(
        yaml.dump({name: {key: values[name][key] for key in first[name]} for name in first})
    )
    assert render(helm, source=old) == render(helm)


def test_the_agent_tolerates_every_taint_unless_the_administrator_has_a_list(helm):
    def agent_pod(*values):
        return render(helm, *values)["DaemonSet", "a5-operator-agent"]["spec"]["template"]["spec"]

    assert agent_pod()["tolerations"] == [{"operator": "Exists"}]
    own = agent_pod("agent.tolerations[0].key=team", "agent.tolerations[0].operator=Exists", "agent.heartbeatSeconds=5")
    assert own["tolerations"] == [{"key": key, "operator": "Exists"} for key in ("team", keys.VALIDATION)]
    assert "--heartbeat-seconds=5" in own["containers"][0]["args"]


@pytest.mark.parametrize("value", ["enabled=true", "Enabled=Yes", "enabled=false", "attempts=1"])
def test_the_agent_sees_the_hosts_processes_only_for_hot_resets(helm, value):
    objects = render(helm, f"health.hotReset.{value}", *["health.hotReset.enabled=null"] * value.startswith("E"))
    pod = objects["DaemonSet", "a5-operator-agent"]["spec"]["template"]["spec"]
    enabled = policy.load(agent_config(objects).health)[0].hot_reset.enabled
    assert pod.get("hostPID", False) == enabled == value.endswith(("true", "Yes"))


def test_with_an_image_it_makes_the_runtime_of_the_example(helm):
    made = render(helm, "trainer.runtimeImage=my-training-image")["ClusterTrainingRuntime", "torch-npu"]
    assert made["spec"] == trainjobs.runtime()["spec"]
    assert trainjobs.runtime()["metadata"]["labels"].items() <= made["metadata"]["labels"].items()


def test_settings_reach_the_agent(helm):
    objects = render(helm, "simulate.product=950-SuperPod-Atlas-8", "simulate.rackNodes=2", "agent.kubeletRoot=/data/k")
    config = agent_config(objects)
    assert (config.driver, config.simulate.product, config.simulate.rack_nodes) == ("simulated", Product.POD_950, 2)
    volumes = objects["DaemonSet", "a5-operator-agent"]["spec"]["template"]["spec"]["volumes"]
    assert {"/data/k/device-plugins", "/data/k/pod-resources"} < {v.get("hostPath", {}).get("path") for v in volumes}
    assert agent_config(render(helm)).simulate is None


def test_both_namespace_selectors_hold_for_mindclusters_pods(helm):
    values = ["namespaceSelector.matchLabels.team=a", "mindcluster.namespaceSelector.matchLabels.team=b"]
    hooks = render(helm, "mindcluster.enabled=true", *values)["MutatingWebhookConfiguration", keys.WEBHOOK]["webhooks"]
    teams = [[rule["values"] for rule in hook["namespaceSelector"]["matchExpressions"]] for hook in hooks[:2]]
    assert teams == [[["a"], ["b"]], [["a"]]]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["certManager.enabled=true"], "CRDs (cert-manager.io/v1) this cluster lacks"),
        (["operator.replica=3"], "'replica' not allowed"),
        (["operator.replicas=two"], "/operator/replicas"),
        (["simulate.product=910B"], "950-SuperPod-Atlas-8"),
        (["agent.holdSeconds=45"], "/agent/holdSeconds"),
        (["agent.kubeletRoot=kubelet"], "/agent/kubeletRoot"),
        (["operator.healthPort=9443"], "change one of them"),
        (["simulate.product=350-Atlas-8", "agent.driver=dcmi"], "leave one of them out"),
        (["mindcluster.replaceVolcano=true"], "set that to true too"),
    ],
)
def test_a_wrong_value_is_named(helm, values, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        render(helm, *values)


def with_cert_manager(helm, *values):
    return render(helm, "certManager.enabled=true", *values, apis=["cert-manager.io/v1"])


def test_with_cert_manager_the_operator_only_reads_one_secret(helm):
    objects = with_cert_manager(helm)
    secret = objects["Certificate", keys.WEBHOOK]["spec"]["secretName"]
    rules = objects["ClusterRole", keys.OPERATOR]["rules"] + objects["Role", keys.OPERATOR]["rules"]
    found = [rule for rule in rules if re.search("secrets|webhook", str(rule["resources"]))]
    assert [(rule["resourceNames"], rule["verbs"]) for rule in found] == [([secret], ["list", "watch"])]
    annotations = [item["metadata"]["annotations"] for (kind, _), item in objects.items() if "Webhook" in kind]
    assert annotations == [{keys.INJECT_CA_FROM: f"npu/{keys.WEBHOOK}"}] * 2


def test_an_issuer_of_the_administrators_replaces_the_charts(helm):
    objects = with_cert_manager(helm, "certManager.issuerRef.name=corp", "certManager.issuerRef.kind=ClusterIssuer")
    (certificate,) = (item for item in objects.values() if item["apiVersion"] == "cert-manager.io/v1")
    assert certificate["spec"]["issuerRef"] == {"kind": "ClusterIssuer", "name": "corp"}
    with pytest.raises(ValueError, match="issuerRef has no name"):
        with_cert_manager(helm, "certManager.issuerRef.kind=ClusterIssuer")
    with pytest.raises(ValueError, match="less than an hour"):
        with_cert_manager(helm, "operator.certificateDays=0.01")


def test_no_value_removes_a_webhook(helm):
    """Helm's server-side apply would leave the cainjector's half of it, which the API server refuses."""
    both = (render(helm, *values) for values in ([], ["mindcluster.enabled=true", "ascendJob.enabled=true"]))
    fewest, most = ([hook["name"] for item in each.values() for hook in item.get("webhooks", ())] for each in both)
    assert fewest == most


def test_the_policy_allows_exactly_the_keys_that_an_agent_writes(helm):
    variables = render(helm)["ValidatingAdmissionPolicy", "a5-operator-node-keys"]["spec"]["variables"]
    allowed = {variable["name"]: set(ast.literal_eval(variable["expression"])) for variable in variables}
    status = documents.validate(NPUNode, snapshot.simulated(SimulatedNode(product=Product.POD_950, index=0))[1]).status
    written = describe.node_keys(status, {"kubernetes.io/arch": "arm64"}, {})
    assert allowed["labels"] == written.labels.keys()
    assert allowed["annotations"] == {*written.annotations, f"{keys.GROUP}/simulated-index"}


def test_each_host_path_has_its_reason(helm):
    text = (chart.ROOT / "docs/concepts/security.md").read_text()
    volumes = [volume for spec in pod_specs(render(helm)) for volume in spec.get("volumes", ())]
    paths = [volume["hostPath"]["path"] for volume in volumes if "hostPath" in volume]
    assert len(paths) == 5
    assert [path for path in paths if f"`{path}`" not in text] == []


def test_only_limited_shares_give_the_agent_another_host_path(helm):
    def rendered(*values):
        objects = render(helm, *values)
        volumes = objects["DaemonSet", "a5-operator-agent"]["spec"]["template"]["spec"]["volumes"]
        return agent_config(objects).sharing, {"path": RUN_DIRECTORY, "type": "DirectoryOrCreate"} in [
            volume.get("hostPath") for volume in volumes
        ]

    library = "sharing.library=/opt/libvruntime.so"
    assert rendered(library) == (None, False)
    assert rendered("sharing.enabled=true") == (SharingConfig(), False)
    limited = SharingConfig(library="/opt/libvruntime.so", reserved_memory_mib=0)
    assert rendered("sharing.enabled=true", library, "sharing.reservedMemoryMiB=0") == (limited, True)
    with pytest.raises(ValueError, match="sharesPerNpu"):
        render(helm, "sharing.sharesPerNpu=33")


def test_the_policy_on_shares_takes_a_namespace_of_digits_for_a_string(helm):
    objects = render(helm, "dra.enabled=true", "sharing.enabled=true", "dra.templateNamespaces={team,2026}")
    assert re.findall(r"request\.namespace in (\[.*?\])", str(objects)) == ['["team","2026"]']


def test_dra_adds_nothing_until_it_is_enabled(helm):
    off = render(helm)
    assert not re.search(r"resource\.k8s\.io|\bnodes/status|plugins.registry|/cdi|--dra", str(off))
    assert agent_config(off).dra is None
    with pytest.raises(ValueError, match=r"dra\.default has no effect without dra\.enabled"):
        render(helm, "dra.default=true")

    on = render(helm, "dra.enabled=true", "dra.runtimeHasCDI=true", "dra.templateNamespaces={2026}")
    assert agent_config(on).dra.runtime_has_cdi
    assert agent_config(render(helm, "dra.enabled=true", "agent.kubeletRoot=/data/k")).dra.kubelet_root == "/data/k"
    assert on["DeviceClass", keys.DRA_DRIVER]["spec"]["extendedResourceName"] == keys.RESOURCE
    template = on["ResourceClaimTemplate", "npu-2x4"]
    constraints = [{"requests": [name], "matchAttribute": keys.MESH_ATTRIBUTE} for name in ("mesh-0", "mesh-1")]
    assert (template["metadata"]["namespace"], template["spec"]["spec"]["devices"]["constraints"]) == (
        "2026",
        constraints,
    )
