"""Each rule of `a5ctl doctor`, on a healthy install with one thing broken."""

import re
from pathlib import Path

import pytest
import yaml

from a5_operator.api import keys
from a5_operator.doctor import checks, install
from a5_operator.doctor.facts import VERSION, Source
from a5_operator.fabric.products import Product
from tests.support import manifests
from tests.support.installs import Install, ago, ca_bundle, own, own_pod, rank_table

ROOT = Path(__file__).parents[2]
CASES = []


def finds(check, severity, *words):
    """The break gives exactly one finding, whose text has these words."""

    def add(break_it):
        CASES.append(pytest.param(break_it, check, severity, words, id=break_it.__name__))

    return add


def warn(it, about, message):
    it[Source.OWN_EVENTS].append({"type": "Warning", "involvedObject": about["metadata"], "message": message})


def fail(pod, **status):
    pod["status"] = {"containerStatuses": [{"name": pod["spec"]["containers"][0]["name"], **status}]}


def restarted(pod, times, minutes):
    last = {"terminated": {"exitCode": 1, "finishedAt": ago(minutes=minutes)}}
    status = {"name": "operator", "restartCount": times, "state": {"running": {}}, "lastState": last}
    pod["status"]["containerStatuses"] = [status]


def without_agent(it):
    it[Source.OWN_PODS].remove(it.agents[0])
    return it.nodes[0]


def not_ready(it, reason, message=""):
    it.npu_nodes[0]["status"]["conditions"][0] |= {"status": "False", "reason": reason, "message": message}


def fault(it, level, code="8C084E00"):
    it.npu_nodes[1]["status"]["faults"] = [{"npu": 3, "code": code, "level": level, "message": "Hot", "since": 0}]


def gated(it, seconds):
    pod = manifests.pod_of(manifests.job(pod_spec={"schedulingGates": [{"name": keys.GATE}]}))
    pod["metadata"] |= {"namespace": "team", "creationTimestamp": ago(seconds=seconds)}
    it[Source.JOB_PODS].append(pod)


def with_dra(it, nodes=1):
    """Returns the slices of the nodes that now use DRA."""
    it.deployment["spec"]["template"]["spec"]["containers"][0]["args"].append("--dra")
    it[Source.DEVICE_CLASSES].append(own(keys.DRA_DRIVER, spec={}))
    for node, npu_node in zip(it.nodes[:nodes], it.npu_nodes, strict=False):
        node["status"]["allocatable"][keys.RESOURCE] = "0"
        npu_node["status"]["interface"] = "DRA"
        it[Source.RESOURCE_SLICES].append(
            own("slice", spec={"nodeName": node["metadata"]["name"], "devices": [{}] * 8})
        )
    return it[Source.RESOURCE_SLICES]


def offers_nothing(it, reason):
    with_dra(it).clear()
    condition = {"type": "InterfaceReady", "status": "False", "reason": reason, "message": "The agent's words."}
    it.npu_nodes[0]["status"]["interface"] = "None"
    it.npu_nodes[0]["status"]["conditions"].append(condition)


@finds("device-class", "error", "DeviceClass is missing", "dra.enabled")
def missing_device_class(it):
    with_dra(it)
    it[Source.DEVICE_CLASSES].clear()


@finds("device-class", "note", "so a pod that asks for huawei.com/npu waits")
def only_dra_nodes(it):
    with_dra(it, nodes=3)


@finds("device-class", "note", "so a labelled pod that asks for huawei.com/npu waits")
def only_dra_nodes_with_the_mapping(it):
    with_dra(it, nodes=3)
    it[Source.DEVICE_CLASSES][0]["spec"]["extendedResourceName"] = keys.RESOURCE


@finds("slices", "error", "has no ResourceSlice", "node-0000")
def missing_slice(it):
    with_dra(it).clear()


@finds("slices", "warning", "8 devices, 6 healthy and not shared")
def slice_with_shared_npus(it):
    with_dra(it)
    it.npu_nodes[0]["status"]["sharing"] = {"npus": [0, 1], "sharesPerNpu": 4, "level": "Counted"}


@finds("allocatable", "error", "also offers huawei.com/npu")
def both_interfaces(it):
    with_dra(it)
    it.nodes[0]["status"]["allocatable"][keys.RESOURCE] = "8"


@finds("npunodes", "warning", "changing its interface", "The agent's words.")
def switching(it):
    offers_nothing(it, "Switching")


@finds("npunodes", "error", "may ignore CDI", "dra.runtimeHasCDI")
def runtime_without_cdi(it):
    offers_nothing(it, "RuntimeWithoutCDI")


def shares_nothing(it, reason):
    condition = {"type": "SharingReady", "status": "False", "reason": reason, "message": "The agent's words."}
    it.npu_nodes[0]["status"]["conditions"].append(condition)


@finds("npunodes", "warning", "neither whole nor as shares", "or delete them")
def shares_wait_for_pods(it):
    shares_nothing(it, "WaitingForPods")


@finds("npunodes", "warning", "refuses to change the share mode", keys.SHARED_NPUS)
def share_mode_refused(it):
    shares_nothing(it, "ShareModeRefused")


@finds("npunodes", "warning", "vCANN-RT is missing", "sharing.library")
def no_limit_library(it):
    shares_nothing(it, "NoLimitLibrary")


@finds("node-keys", "warning", "'a5-operator.io/interfce'", "the label a5-operator.io/interface.", "node-0000")
def misspelt_node_label(it):
    it.nodes[0]["metadata"]["labels"]["a5-operator.io/interfce"] = "dra"


@finds("node-keys", "warning", "The annotation 'a5-operator.io/interface'", "the label a5-operator.io/interface.")
def interface_as_annotation(it):
    it.nodes[0]["metadata"]["annotations"] = {keys.INTERFACE: "dra"}


@finds("node-keys", "warning", "the annotation a5-operator.io/shared-npus.")
def node_annotation_with_a_misspelt_prefix(it):
    it.nodes[0]["metadata"]["annotations"] = {"a5operator.io/shared-npu": "0"}


@finds("node-keys", "warning", "quarantine-3'", "a5ctl npu quarantine NODE NPU")
def misspelt_quarantine_among_right_and_foreign_keys(it):
    names = ("quarantine-3", "quarantine-npu-2", "release-npu-1", "shared-npus", "stack", "derived-product", "owner")
    it.nodes[0]["metadata"]["annotations"] = {f"{keys.GROUP}/{name}": "x" for name in names} | {"a.io/interface": "x"}
    it.nodes[0]["metadata"]["labels"] |= {keys.SHARED_NPUS: "all", keys.INTERFACE: "device-plugin"}


@finds("node-keys", "warning", "quarantine-npu-0-3'", "a5ctl npu quarantine NODE NPU")
def quarantine_of_a_range(it):
    it.nodes[0]["metadata"]["annotations"] = {f"{keys.GROUP}/quarantine-npu-0-3": "hot"}


@finds("node-keys", "warning", "The label 'a5-operator.io/release-npu-0'", "a5ctl npu release NODE NPU")
def release_as_label(it):
    it.nodes[0]["metadata"]["labels"][f"{keys.GROUP}/release-npu-0"] = "1"


@finds("kubernetes", "error", "v1.29.9 is too old", "1.30")
def old_kubernetes(it):
    it.kubernetes = "v1.29.9"


@finds("install", "error", "ValidatingWebhookConfiguration", "helm upgrade")
def missing_part(it):
    it[Source.VALIDATING].clear()


@finds("crds", "error", "is missing", "networkfaults.a5-operator.io")
def missing_crd(it):
    it[Source.DEFINITIONS].pop(4)


@finds("crds", "error", "older than this a5ctl", "npunodes.a5-operator.io: v1alpha1.status.npus.numaNode")
def old_crd(it):
    status = it[Source.DEFINITIONS][0]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    del status["properties"]["npus"]["items"]["properties"]["numaNode"]


@finds("versions", "warning", "the install is 9.1.0")
def other_version(it):
    it.deployment["metadata"]["labels"][VERSION] = "9.1.0"


@finds("versions", "warning", "a5:0: agent-1", "rollout status")
def unfinished_rollout(it):
    it.agents[1]["spec"]["containers"][0]["image"] = "a5:0"


@finds("operator", "error", "kubectl -n ops scale deployment a5-operator")
def scaled_to_zero(it):
    it.deployment["spec"]["replicas"] = 0


@finds("operator", "warning", "1 of 2 replicas", "exceeded quota")
def refused_replica(it):
    it.deployment["status"] = {
        "readyReplicas": 1,
        "conditions": [{"type": "ReplicaFailure", "message": "exceeded quota"}],
    }


@finds("operator", "error", "keeps crashing", "operator-0: exit code 2", "logs --previous")
def crash_loop(it):
    fail(it.operators[0], state={"waiting": {"reason": "CrashLoopBackOff"}}, lastState={"terminated": {"exitCode": 2}})


@finds("operator", "error", "operator.resources")
def out_of_memory(it):
    fail(it.operators[0], state={"terminated": {"reason": "OOMKilled"}})


@finds("operator", "error", "keeps crashing")
def ready_between_crashes(it):
    restarted(it.operators[0], times=5, minutes=2)


@finds("leader", "error", "operator-1 last renewed it 90 s ago")
def frozen_leader(it):
    it.lease["renewTime"] = ago(seconds=90)


@finds("leader", "error", "no pod of this install")
def stranger_leads(it):
    it.lease["holderIdentity"] = "laptop_1"


@finds("leader", "error", "nobody holds it")
def no_lease(it):
    it[Source.LEASES].clear()


@finds("webhook", "error", "connection refused", "webhookPort")
def silent_webhook(it):
    it[Source.PING].append({"error": "connection refused"})


@finds("certificates", "error", "no usable CA bundle", "pods.a5-operator.io")
def no_ca_bundle(it):
    del it.hook["clientConfig"]["caBundle"]


@finds("certificates", "error", "expired on 2026-12-31")
def expired(it):
    it.hook["clientConfig"]["caBundle"] = ca_bundle(366)


@finds("certificates", "warning", "overdue", "2027-01-31")
def not_renewed(it):
    it.hook["clientConfig"]["caBundle"] = ca_bundle(335)


def issued(it, **status):
    """The CA is near its end, which is its owner's business."""
    it.hook["clientConfig"]["caBundle"] = ca_bundle(335)
    for configuration in it[Source.MUTATING] + it[Source.VALIDATING]:
        configuration["metadata"]["annotations"] = {keys.INJECT_CA_FROM: f"ops/{keys.WEBHOOK}"}
    it[Source.CERTIFICATES].append(own(keys.WEBHOOK, status=status))


@finds("certificates", "error", "has not issued", "no such issuer", "describe certificates")
def not_issued(it):
    issued(it, conditions=[{"type": "Ready", "status": "False", "message": "no such issuer"}])


@finds("certificates", "error", "expired on", "Certificate a5-operator-webhook")
def expired_under_a_valid_ca(it):
    issued(it, notBefore=ago(days=91), notAfter=ago(days=1))


@finds("certificates", "warning", "overdue", "cert-manager")
def not_renewed_by_cert_manager(it):
    issued(it, notBefore=ago(days=80), notAfter=ago(days=-10))


@finds("certificates", "error", "no usable CA bundle", "cainjector", "ca.crt")
def not_injected(it):
    issued(it, notBefore=ago(days=1), notAfter=ago(days=-89))
    del it.hook["clientConfig"]["caBundle"]


@finds("certificates", "error", "Certificate a5-operator-webhook is gone", "helm upgrade")
def certificate_deleted(it):
    issued(it)
    it[Source.CERTIFICATES].clear()


@finds("policies", "error", "a5-operator-own-node: the policy is missing")
def policy_and_binding_deleted(it):
    del it[Source.POLICIES][0], it[Source.BINDINGS][0]


@finds("policies", "error", "no binding that denies")
def binding_only_warns(it):
    it[Source.BINDINGS][0]["spec"]["validationActions"] = ["Warn"]


@finds("policies", "warning", "admissionPolicies.enabled")
def policies_off(it):
    it.objects |= {Source.POLICIES: [], Source.BINDINGS: []}


@finds("pod-security", "error", "level baseline", "label namespace ops pod-security.kubernetes.io/enforce=privileged")
def strict_namespace(it):
    it[Source.NAMESPACE][0]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = "baseline"


@finds("agents", "error", "pods are refused", "enforce=privileged")
def strict_default_of_the_cluster(it):
    it.daemon_set["status"] = {"desiredNumberScheduled": 4, "currentNumberScheduled": 3}
    warn(it, it.daemon_set, 'Error creating: violates PodSecurity "baseline:latest"')


@finds("agents", "error", "image cannot be pulled", "agent-0, agent-1, agent-2: no such host")
def image_pull(it):
    for pod in it.agents:
        fail(pod, state={"waiting": {"reason": "ImagePullBackOff", "message": "no such host"}})


@finds("agents", "error", "agent.kubeletRoot")
def other_kubelet_root(it):
    fail(it.agents[0], state={"waiting": {"reason": "ContainerCreating"}})
    warn(it, it.agents[0], "MountVolume.SetUp failed: hostPath type check failed")


@finds("agents", "error", "fits on no node", "no free ports")
def unbound_agent(it):
    spec = it.agents[0]["spec"]
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [spec.pop("nodeName")]}]}
    spec["affinity"] = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    }
    it.agents[0]["status"] = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no free ports"}]}


@finds("agents", "error", "has no agent", "node-0000")
def missing_agent_on_a_cordoned_node(it):
    tolerated = ("node.kubernetes.io/unschedulable", keys.RESOURCE, keys.VALIDATION)
    taints = [{"key": key, "effect": "NoSchedule"} for key in tolerated]
    without_agent(it)["spec"] = {"unschedulable": True, "taints": taints}


@finds("agents", "error", "node-0000: team", "agent.tolerations")
def tainted(it):
    it[Source.DAEMON_SETS][0]["spec"]["template"]["spec"]["tolerations"] = [
        {"key": keys.RESOURCE, "operator": "Exists"}
    ]
    without_agent(it)["spec"]["taints"] = [{"key": "team", "effect": "NoSchedule"}]
    not_ready(it, "AgentGone")


@finds("agents", "warning", "agent.nodeSelector")
def not_selected(it):
    del without_agent(it)["metadata"]["labels"]["kubernetes.io/os"]


@finds("agents", "warning", "a5-operator.io/paused-")
def paused(it):
    without_agent(it)["metadata"]["labels"][keys.PAUSED] = "true"
    not_ready(it, "AgentPaused")
    it.nodes[0]["status"]["allocatable"][keys.RESOURCE] = "0"


@finds("agents", "warning", "node is not Ready")
def lost_node(it):
    it.nodes[0]["status"]["conditions"][0]["status"] = "Unknown"
    fail(it.agents[0])


@finds("npunodes", "error", "Install the Ascend driver", "node-0000: no libdcmi.so")
def driver_gone(it):
    not_ready(it, "NoDriver", "no libdcmi.so")


@finds("npunodes", "error", "frozen or cannot reach", "delete pod POD", "node-0000: agent-0")
def silent_agent(it):
    not_ready(it, "AgentSilent")


@finds("npunodes", "error", "has a pod and is not running", "describe pod POD")
def stopped_agent(it):
    not_ready(it, "AgentGone")


@finds("npunodes", "error", "workerselector-")
def other_plugin(it):
    not_ready(it, "OtherPlugin")


@finds("npunodes", "error", "says FromTheFuture")
def unknown_reason(it):
    not_ready(it, "FromTheFuture")


@finds("npunodes", "warning", "accelerator-type-")
def wrong_label(it):
    it.npu_nodes[0]["status"]["conditions"][1] |= {"status": "False", "reason": "ProductMismatch"}


@finds("npunodes", "error", "malformed", "status.npus[0].localId")
def malformed(it):
    it.npu_nodes[0]["status"]["npus"][0]["localId"] = 99


@finds("npunodes", "error", "has not reported")
def no_npunode(it):
    it.npu_nodes.pop()


@finds("npunodes", "warning", "No node reports NPUs", "simulate.product")
def no_npus(it):
    it.nodes.clear()


@finds("faults", "warning", "node-0001 npu-3: 8C084E00", "out of service")
def faulty(it):
    fault(it, "SeparateNPU")


@finds("faults", "warning", "a5ctl npu release")
def quarantined(it):
    fault(it, "ManuallySeparateNPU", "Quarantined")


@finds("faults", "note", "stays in service")
def minor_fault(it):
    fault(it, "SubHealthFault")


@finds("allocatable", "warning", "node-0002: 0 allocatable, 8 healthy")
def kubelet_disagrees(it):
    it.nodes[2]["status"]["allocatable"][keys.RESOURCE] = "0"


@finds("super-pods", "warning", "driver version", "node-0000: 1.0, where most")
def mixed_drivers(it):
    it.npu_nodes[0]["status"]["driver"]["version"] = "1.0"


@finds("super-pods", "warning", "topology file", "node-0001: sha256:000")
def mixed_topologies(it):
    it.npu_nodes[1]["status"]["topology"]["digest"] = "sha256:" + "0" * 64


@finds("places", "error", "node-0000, node-0002")
def one_place(it):
    it.npu_nodes[2]["status"] = it.npu_nodes[0]["status"]


@finds("scale-out", "warning", "node-0002", "roce.npuNics")
def cut_off(it):
    it.npu_nodes[2]["status"]["summary"]["networks"] = "Mesh,UB"
    it.npu_nodes[2]["status"]["npus"][0]["levels"][1]["instance"] = "another"


@finds("simulation", "note", "simulated", "node-0000")
def simulated(it):
    it.npu_nodes[0]["status"]["driver"]["source"] = "simulated"


@finds("network", "warning", "uplink: RoCE: rack 3")
def suspect(it):
    it[Source.NETWORK_FAULTS].append(own("uplink", spec={"network": "RoCE", "nodes": ["a"], "suspect": "rack 3"}))


@finds("mindcluster", "note", "device plugin", "node-0000")
def node_left_to_mindcluster(it):
    it[Source.MINDCLUSTER_PLUGINS].append(own_pod("plugin", "plugin", without_agent(it)["metadata"]["name"]))


@finds("mindcluster", "warning", "ops/ascend-operator-manager-1", "--replicas=0")
def rival_operator(it):
    it.deployment["spec"]["template"]["spec"]["containers"][0]["args"].append("--ascend-job")
    it[Source.MINDCLUSTER_OPERATORS].extend([own("ascend-operator-manager-1"), own("another-manager")])


@finds("jobs", "error", "team/train: UnlinkedRanks: Add RoCE.")
def blocked(it):
    it[Source.RANK_TABLES].append(rank_table("train", "Blocked", "UnlinkedRanks", message="Add RoCE."))


@finds("jobs", "warning", "over 15 minutes", "team/train: WaitingForCapacity")
def long_wait(it):
    it[Source.RANK_TABLES].append(rank_table("train", "Waiting", "WaitingForCapacity", minutes=16))


@finds("jobs", "warning", "degraded", "HardwareFault")
def degraded(it):
    it[Source.RANK_TABLES].append(rank_table("train", "Ready", "HardwareFault", kind="Degraded", holds=True))


@finds("gates", "error", "team/train-0", "no RankTable")
def forgotten_pod(it):
    gated(it, seconds=61)


def mislabelled(it, **status):
    job = manifests.job(managed=False) | {"status": status}
    job["metadata"] |= {"namespace": "team", "labels": {keys.MANAGED: "true"}}
    it[Source.WORKLOADS].append(job)


@finds("workloads", "warning", "Job team/train", "in spec.template.metadata.labels")
def label_on_the_workload(it):
    mislabelled(it)


@finds("workloads", "note", "Job team/train")
def mistake_in_a_job_that_has_ended(it):
    mislabelled(it, conditions=[{"type": "Failed", "status": "True"}])


@finds("workloads", "warning", "'second', which does not seem to run")
def absent_scheduler(it):
    it[Source.WORKLOADS].append(manifests.job(pod_spec={"schedulerName": "second"}))
    it[Source.SCHEDULERS].append({"name": "second", "presence": "stalled"})


@pytest.mark.parametrize(("break_it", "check", "severity", "words"), CASES)
def test_a_break_is_named_once_with_its_fix(break_it, check, severity, words):
    it = Install()
    break_it(it)
    report = it.report()
    assert [(finding.check, finding.severity) for finding in report.findings] == [(check, severity)], str(report)
    assert [word for word in words if word not in " ".join(str(report).split())] == [], str(report)
    assert check not in report.passed
    assert report.problems == (severity != "note")

    # A check that read a source without declaring it would pass for a caller who may not read that one.
    (declared,) = (found for found in checks.CHECKS if found.name == check)
    it.objects = {source: it[source] for source in (*declared.needs, *declared.wants)}
    assert list(declared.rule(it.facts()))


def test_every_check_has_a_case_and_is_documented():
    names = {check.name for check in checks.CHECKS}
    assert names == {case.values[1] for case in CASES}
    assert names <= set(re.findall("`([a-z-]+)`", (ROOT / "docs/reference/doctor.md").read_text()))


@pytest.mark.parametrize("product", Product)
def test_a_healthy_install_passes_every_check(product):
    report = Install(product=product).report()
    assert (report.findings, report.skipped) == ((), {})
    assert report.passed == tuple(check.name for check in checks.CHECKS if not check.of_dra)


def test_dra_nodes_and_shared_npus_are_no_finding():
    it = Install()
    with_dra(it)
    it.npu_nodes[1]["status"]["sharing"] = {"npus": [0, 1], "sharesPerNpu": 4, "level": "Counted"}
    it.nodes[1]["status"]["allocatable"][keys.RESOURCE] = "6"
    report = it.report()
    assert (report.findings, report.skipped, len(report.passed)) == ((), {}, len(checks.CHECKS))


def test_what_is_normal_is_no_finding():
    it = Install()
    it[Source.RANK_TABLES].append(rank_table("train", "Waiting", "WaitingForCapacity", minutes=14))
    it[Source.RANK_TABLES].append(rank_table("later", "Waiting", "Suspended", minutes=999))
    gated(it, seconds=600)
    restarted(it.operators[0], times=1, minutes=2)
    restarted(it.operators[1], times=9, minutes=60)
    warn(it, it.daemon_set, "an old refusal")
    # A node without NPUs, and one super pod, which needs no scale-out.
    not_ready(it, "NoDriver")
    it.nodes[0]["metadata"]["labels"], it.nodes[0]["status"]["allocatable"] = {}, {}
    it.npu_nodes[1]["status"]["summary"]["networks"] = "Mesh,UB"
    assert it.report().findings == ()
    it[Source.RANK_TABLES].clear()
    it[Source.JOB_PODS].clear()
    gated(it, seconds=5)
    assert it.report().findings == ()


@pytest.mark.parametrize("source", Source)
def test_a_missing_right_is_no_finding_and_no_pass(source):
    it = Install(nodes=2)
    with_dra(it)
    del it.objects[source]
    it.gaps[source] = "needs the right to list it"
    report = it.report()
    assert report.findings == ()
    known = (found for found in checks.CHECKS if source is not Source.DEPLOYMENTS or not found.of_dra)
    assert report.skipped.keys() == {found.name for found in known if source in (*found.needs, *found.wants)}
    assert report.skipped.keys().isdisjoint(report.passed)


def test_a_list_that_was_read_in_part_gives_findings_and_no_pass():
    it = Install()
    it.gaps[Source.RANK_TABLES] = "needs the right to list ranktables in the whole cluster"
    it[Source.RANK_TABLES].append(rank_table("train", "Blocked", "InvalidIndex"))
    report = it.report()
    assert (report.problems, list(report.skipped)) == (1, ["jobs", "gates"])


def test_no_install_is_one_finding():
    it = Install()
    it.objects = {source: [] for source in Source}
    report = it.report()
    assert [finding.fix.split()[:2] for finding in report.findings] == [["helm", "install"]]
    assert (report.namespace, report.skipped["operator"]) == (None, "there is no install")


def test_many_broken_nodes_make_a_short_report():
    it = Install(nodes=10)
    for number, npu_node in enumerate(it.npu_nodes):
        npu_node["status"]["conditions"][0] |= {"status": "False", "reason": "DriverError", "message": f"No. {number}"}
    (finding,) = it.report().findings
    assert len(finding.json_object()["objects"]) == 10
    assert [line.strip() for line in finding.lines()][3:5] == ["node-0002: No. 2", "and 7 more, which -o json lists"]


def test_the_policies_and_the_oldest_kubernetes_are_the_charts():
    rendered = (
        body for path in (ROOT / "deploy").glob("*.yaml") for body in yaml.load_all(path.read_text(), yaml.CSafeLoader)
    )
    policies = {body["metadata"]["name"] for body in rendered if body and body["kind"] == "ValidatingAdmissionPolicy"}
    assert policies == set(install.POLICIES)
    chart = yaml.safe_load((ROOT / "charts/a5-operator/Chart.yaml").read_text())
    assert chart["kubeVersion"].startswith(">={}.{}.".format(*install.OLDEST_KUBERNETES))
