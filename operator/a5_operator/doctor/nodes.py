"""Checks of the nodes that have NPUs, and of the fabric between them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from a5_operator.api import keys, npunode
from a5_operator.api.meta import Condition, Json
from a5_operator.api.npunode import NPUNodeStatus
from a5_operator.api.reasons import Reason
from a5_operator.api.settings import Settings
from a5_operator.doctor import install
from a5_operator.doctor.facts import AGENT, AGENT_NAME, NAME, Facts, NodeReport, Source, full_name, is_live, name_of
from a5_operator.doctor.findings import Severity, Symptom
from a5_operator.errors import listed
from a5_operator.fabric.faults import Handling
from a5_operator.fabric.levels import SCALE_OUT, Network
from a5_operator.placement import fit, nodes
from a5_operator.placement.nodeinfo import Hardware
from a5_operator.placement.request import Request
from a5_operator.workloads import needs
from a5_operator.workloads.mistakes import flags_of

_MINDCLUSTER_OPERATOR = "ascend-operator-manager"
_CONDITIONS: dict[str, tuple[str, str]] = {
    Reason.NO_DRIVER: ("The agent finds no driver.", "Install the Ascend driver. The agent needs no restart."),
    Reason.DRIVER_ERROR: ("The driver fails.", "Run `npu-smi info` on the node, and reload the driver or reboot."),
    Reason.UNSUPPORTED_HARDWARE: ("The hardware is not supported.", "Leave the node out with agent.nodeSelector."),
    Reason.BAD_TOPOLOGY_FILE: ("The topology file is unusable.", "Install the Ascend driver package again."),
    Reason.BAD_ROOT_INFO: ("/etc/hccl_rootinfo.json is unusable.", "Generate it again, or delete it."),
    Reason.BAD_SETTING: ("A setting is wrong, and is ignored.", "Correct the file, annotation or value named."),
    Reason.OTHER_PLUGIN: ("MindCluster's device plugin has the NPUs.", "kubectl label node NODE workerselector-"),
    Reason.NOT_REGISTERED: (
        "The agent is not registered with kubelet.",
        "Check kubelet, and the value agent.kubeletRoot.",
    ),
    Reason.SWITCHING: (
        "The node is changing its interface, and takes no new pod with NPUs.",
        "Wait until the pods named have ended, or drain the node.",
    ),
    Reason.RUNTIME_WITHOUT_CDI: (
        "The container runtime may ignore CDI, so the node offers no NPUs through DRA.",
        "Use containerd 2 or CRI-O, or turn CDI on and set the chart value dra.runtimeHasCDI.",
    ),
    Reason.SLICE_REFUSED: (
        "The API server refuses the node's ResourceSlice.",
        "Run `helm upgrade` to restore the agent's rights, and exempt it from the policy named.",
    ),
    Reason.WAITING_FOR_PODS: (
        "A change to sharing waits for pods, so some NPUs are offered neither whole nor as shares.",
        "Wait until the pods named have ended, or delete them.",
    ),
    Reason.SHARE_MODE_REFUSED: (
        "The driver refuses to change the share mode, so some NPUs are offered neither whole nor as shares.",
        f"Do what the message says. If the driver has no share mode, take the NPUs out of {keys.SHARED_NPUS}.",
    ),
    Reason.NO_LIMIT_LIBRARY: (
        "vCANN-RT is missing, so some NPUs are offered neither whole nor as shares.",
        "Install it on the node, or correct the chart value sharing.library.",
    ),
    Reason.UNKNOWN_PRODUCT: ("The product label names no product.", f"kubectl label node NODE {keys.PRODUCT}-"),
    Reason.PRODUCT_MISMATCH: ("The product label is not the hardware's.", f"kubectl label node NODE {keys.PRODUCT}-"),
    Reason.MISSING_ADDRESS: ("An NPU lacks an address.", "Bring up the port or NIC named, and give it an address."),
}


def agents(facts: Facts) -> Iterator[Symptom]:
    if (daemon_set := facts.named(Source.DAEMON_SETS, AGENT_NAME)) is None:
        return
    pods = {_node_of(pod): pod for pod in facts.pods(AGENT)}
    theirs = {pod["spec"].get("nodeName") for pod in facts[Source.MINDCLUSTER_PLUGINS] if is_live(pod)}
    for node in facts.nodes:
        if node.kube_node.is_paused:
            fix = f"When its driver is in place: kubectl label node NODE {keys.PAUSED}-"
            yield Symptom(Severity.WARNING, "The agent is paused.", fix, node.name)
        elif not node.up:
            yield Symptom(Severity.WARNING, "The node is not Ready.", "kubectl describe node NODE", node.name)
        elif node.name not in pods and node.name not in theirs:
            yield _why_no_agent(facts, daemon_set, node)
    # If an agent has never run, nothing shows whether its node has NPUs. So every agent's pod is checked.
    up = {kube_node.name for kube_node in map(nodes.parse_node, facts[Source.NODES]) if kube_node.lost_since is None}
    for name in pods.keys() & up:
        yield from install.pod_problems(facts, pods[name], AGENT)
    status = daemon_set.get("status", {})
    if status.get("currentNumberScheduled", 0) < status.get("desiredNumberScheduled", 0):
        yield from _refusal(facts, daemon_set)


def _node_of(pod: Json) -> str:
    """Until it is bound, a DaemonSet's pod names its node in its affinity."""
    terms = needs.of(pod["spec"], "").node_terms or ()
    pins = (name for term in terms for requirement in term.fields for name in requirement.values)
    return str(pod["spec"].get("nodeName") or next(pins, ""))


def _why_no_agent(facts: Facts, daemon_set: Json, node: NodeReport) -> Symptom:
    # Kubernetes lets every DaemonSet tolerate its own taints, and the chart adds that of `a5ctl validate`.
    tolerated = ("node.kubernetes.io/", keys.VALIDATION)
    taints = tuple(taint for taint in node.kube_node.taints if not taint.key.startswith(tolerated))
    request = Request(1, needs.of(daemon_set["spec"]["template"]["spec"], facts.namespace), Settings())
    unfit = fit.filter_node(replace(node.kube_node, taints=taints, unfit=None), Hardware(), request)
    if unfit is None:
        fix = f"kubectl -n {facts.namespace} describe daemonset {AGENT_NAME}"
        return Symptom(Severity.ERROR, "A node with NPUs has no agent.", fix, node.name)
    if unfit.detail:
        fix = "Add the taint to the chart value agent.tolerations, or set that to its default, [{operator: Exists}]."
        return Symptom(Severity.ERROR, "A taint keeps the agent off a node with NPUs.", fix, node.name, unfit.detail)
    fix = (
        "Label the node to match the chart value agent.nodeSelector, or widen that. "
        "If it is left out on purpose: kubectl delete npunode NODE --ignore-not-found"
    )
    return Symptom(Severity.WARNING, "The agent's node selector leaves out a node with NPUs.", fix, node.name)


def _refusal(facts: Facts, daemon_set: Json) -> Iterator[Symptom]:
    if message := facts.last_warning(daemon_set):
        fix = install.allow_privileged(facts) if "PodSecurity" in message else "Exempt them from that quota or policy."
        yield Symptom(Severity.ERROR, "The agent's pods are refused.", fix, f"DaemonSet {AGENT_NAME}", message)


def conditions(facts: Facts) -> Iterator[Symptom]:
    if not facts.nodes:
        fix = "Install the Ascend driver on nodes that the agent runs on. To try without NPUs, set simulate.product."
        yield Symptom(Severity.WARNING, "No node reports NPUs.", fix)
    served = {_node_of(pod): pod for pod in facts.pods(AGENT)}
    logs = f"Read its agent's log: kubectl -n {facts.namespace} logs POD"
    for node in facts.nodes:
        if node.malformed:
            fix = "Delete it, and the agent writes it again: kubectl delete npunode NODE"
            yield Symptom(Severity.ERROR, "The NPUNode is malformed.", fix, node.name, node.malformed)
        elif node.name in served and not (node.status and node.status.conditions):
            yield Symptom(Severity.ERROR, "The agent has not reported.", logs, node.name)
    for node, status in facts.reports:
        for failed in (condition for condition in status.conditions if not condition.holds):
            if failed.type == npunode.HAS_HEALTHY_NPUS:
                continue  # The check `faults` names each NPU.
            if failed.reason in npunode.AGENT_DOWN:
                yield from _agent_down(facts, node, failed, served.get(node.name))
                continue
            problem, fix = _CONDITIONS.get(failed.reason, (f"The NPUNode says {failed.reason}.", logs))
            if failed.type == npunode.INTERFACE_READY and failed.reason == Reason.OTHER_PLUGIN:
                problem, fix = "Another driver has the NPUs.", "Remove it from the node."
            is_refused = failed.type == npunode.INTERFACE_READY and status.interface is npunode.Interface.NONE
            is_error = failed.type == npunode.READY or (is_refused and failed.reason != Reason.SWITCHING)
            yield Symptom(Severity.ERROR if is_error else Severity.WARNING, problem, fix, node.name, failed.message)


def _agent_down(facts: Facts, node: NodeReport, mark: Condition, pod: Json | None) -> Iterator[Symptom]:
    if pod is None:
        # The check `agents` says why there is no pod, provided that it could read these.
        if not (facts.named(Source.DAEMON_SETS, AGENT_NAME) and Source.OWN_PODS in facts.objects):
            yield Symptom(Severity.ERROR, f"The NPUNode says {mark.reason}.", mark.message, node.name)
    elif mark.reason == Reason.AGENT_SILENT:
        problem = "The agent is frozen or cannot reach the API server, so the node gets no new job."
        fix = f"Read its log, and then restart it: kubectl -n {facts.namespace} delete pod POD"
        yield Symptom(Severity.ERROR, problem, fix, node.name, name_of(pod))
    else:
        problem = "The agent has a pod and is not running, so the node gets no new job."
        yield Symptom(
            Severity.ERROR, problem, f"kubectl -n {facts.namespace} describe pod POD", node.name, name_of(pod)
        )


def faults(facts: Facts) -> Iterator[Symptom]:
    for node, status in facts.reports:
        for fault in status.faults:
            subject = node.name if fault.npu is None else f"{node.name} npu-{fault.npu}"
            detail = f"{fault.code}: {fault.message}"
            explain = "Repair what `a5ctl explain CODE` describes. The NPU then returns to service by itself."
            if fault.level == Handling.QUARANTINE:
                fix = "Once it is repaired: a5ctl npu release NODE NPU"
                yield Symptom(Severity.WARNING, "An NPU is quarantined.", fix, subject, detail)
            elif fault.level in (Handling.NOT_HANDLED, Handling.SUB_HEALTH):
                yield Symptom(Severity.NOTE, "An NPU has a fault, and stays in service.", explain, subject, detail)
            else:
                yield Symptom(Severity.WARNING, "A fault takes an NPU out of service.", explain, subject, detail)


def allocatable(facts: Facts) -> Iterator[Symptom]:
    fix = "If this lasts a minute while the node's agent runs, delete its pod. Failing that, restart kubelet."
    for node, status in facts.reports:
        offered = node.kube_node.allocatable.get(keys.RESOURCE, 0)
        if status.interface is npunode.Interface.DRA and offered:
            problem = f"A DRA node also offers {keys.RESOURCE}, so the scheduler may give an NPU to two pods."
            yield Symptom(Severity.ERROR, problem, "Stop the other device plugin that runs there.", node.name)
        uses_plugin = status.interface in (None, npunode.Interface.DEVICE_PLUGIN)
        if uses_plugin and status.problem is None and offered != status.usable_npus:
            detail = f"{offered} allocatable, {status.usable_npus} healthy{' and not shared' if status.sharing else ''}"
            yield Symptom(Severity.WARNING, "The Node and its NPUNode count different NPUs.", fix, node.name, detail)


def super_pods(facts: Facts) -> Iterator[Symptom]:
    members = defaultdict(list)
    for node, status in facts.reports:
        if status.super_pod_id is not None:
            members[status.super_pod_id].append((node.name, status))
    traits: dict[str, Callable[[NPUNodeStatus], str | None]] = {
        "driver version": lambda status: status.driver.version if status.driver else None,
        "topology file": lambda status: status.topology.digest[:19] if status.topology else None,
    }
    for noun, trait in traits.items():
        problem = f"A super pod has more than one {noun}, and a job's nodes must agree on it."
        for number, reports in members.items():
            found = {name: value for name, status in reports if (value := trait(status))}
            for usual, _ in Counter(sorted(found.values())).most_common(1):
                for name in (name for name, value in found.items() if value != usual):
                    detail = f"{found[name]}, where most of super pod {number} has {usual}"
                    yield Symptom(Severity.WARNING, problem, "Give these nodes the others' driver.", name, detail)


def places(facts: Facts) -> Iterator[Symptom]:
    holders = defaultdict(set)
    for node, status in facts.reports:
        for npu in status.npus:
            for mesh in (level for level in npu.levels if level.network is Network.MESH):
                holders[mesh.instance, npu.local_id].add(node.name)
    fix = f"Give each its own super pod id and server index, or correct {keys.STACK_POSITION} on stacked servers."
    for (instance, _), names in holders.items():
        if len(names) > 1:
            problem = "Nodes report the same position in a mesh, so no job can use both."
            yield Symptom(Severity.ERROR, problem, fix, listed(sorted(names)), f"mesh {instance}")


def scale_out(facts: Facts) -> Iterator[Symptom]:
    serving = [(node, status) for node, status in facts.reports if status.npus and status.problem is None]
    if len({_scale_up_domain(status) for _, status in serving}) < 2:
        return
    problem = "A node has no scale-out level, so its jobs cannot leave its super pod or server."
    for node, status in serving:
        if set(status.summary.networks.split(",")).isdisjoint(SCALE_OUT):
            yield Symptom(Severity.WARNING, problem, "Name its NICs in the chart value roce.npuNics.", node.name)


def _scale_up_domain(status: NPUNodeStatus) -> str | None:
    """Returns the super pod or server that the node reaches without a scale-out level."""
    instances = {level.network: level.instance for level in status.npus[0].levels}
    return instances.get(Network.UB) or instances.get(Network.MESH)


def simulation(facts: Facts) -> Iterator[Symptom]:
    fix = "For real NPUs, clear the chart value simulate.product and set agent.driver to auto."
    for node, status in facts.reports:
        if status.driver and status.driver.source == "simulated":
            yield Symptom(Severity.NOTE, "The NPUs are simulated.", fix, node.name)


def network(facts: Facts) -> Iterator[Symptom]:
    fix = "Check its cables and switch ports. The operator deletes its own NetworkFaults when probes pass again."
    for body in facts[Source.NETWORK_FAULTS]:
        if spec := nodes.parse_network_fault(body):
            detail = f"{spec.network}: {spec.suspect or listed(list(spec.nodes))}"
            yield Symptom(
                Severity.WARNING, "New jobs avoid a part of the network that may be faulty.", fix, name_of(body), detail
            )


def mindcluster(facts: Facts) -> Iterator[Symptom]:
    # If both device plugins run on one node, its NPUNode reports that, and the `npunodes` check shows it.
    fix = "To move a node over, drain it and then: kubectl label node NODE workerselector-"
    for pod in filter(is_live, facts[Source.MINDCLUSTER_PLUGINS]):
        if node := pod["spec"].get("nodeName"):
            yield Symptom(Severity.NOTE, "MindCluster's device plugin runs here.", fix, node)
    deployment = facts.named(Source.DEPLOYMENTS, NAME)
    wanted = deployment is not None and "--ascend-job" in flags_of(deployment)
    for pod in facts[Source.MINDCLUSTER_OPERATORS]:
        if is_live(pod) and name_of(pod).startswith(_MINDCLUSTER_OPERATOR):
            scale = f"kubectl -n {pod['metadata']['namespace']} scale deployment {_MINDCLUSTER_OPERATOR} --replicas=0"
            yield Symptom(
                Severity.WARNING if wanted else Severity.NOTE,
                "MindCluster's operator runs, so AscendJobs are left to it.",
                f"To hand them over, with ascendJob.enabled set: {scale}",
                full_name(pod),
            )
