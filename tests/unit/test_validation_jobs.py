"""What `a5ctl validate` asks of the cluster: its flags, its Jobs, its taint, and the nodes that it leaves alone."""

import dataclasses

import pytest
from typer.testing import CliRunner

from a5_operator.api import keys
from a5_operator.api.npunode import Fault
from a5_operator.api.ranktable import Phase, RankTableStatus
from a5_operator.api.validation import ValidationTaint, taint_patch
from a5_operator.cli import main
from a5_operator.errors import UserError
from a5_operator.fabric.levels import Network, NodeFabric
from a5_operator.placement import fit, nodeinfo, occupancy, planner
from a5_operator.placement.nodeinfo import CORDONED, PodUsage, Unfit
from a5_operator.placement.nodes import NPUNodeInfo
from a5_operator.placement.request import Plan, Request
from a5_operator.placement.snapshot import Snapshot
from a5_operator.validation import jobs, selection
from a5_operator.validation.levels import Level, Node
from a5_operator.workloads import pods
from a5_operator.workloads.needs import Needs, Taint
from tests.support import manifests, node_infos

OPTIONS = jobs.Options("cann", seconds=1, timeout=2, start_timeout=3)
IDLE = node_infos.node("a", 0, 0)


def changed(info=IDLE, hardware=None, **node):
    return nodeinfo.of(dataclasses.replace(info.node, **node), dataclasses.replace(info.hardware, **hardware or {}))


def test_a_gang_may_use_reserved_spares_and_suspects_but_no_other_nodes_and_preempts_nobody():
    taints = (Taint(keys.VALIDATION, "run.1", "NoSchedule"), Taint("team", "a", "NoExecute"), fit.CORDON)
    infos = [node_infos.node("c", 0, 0), node_infos.node("d", 0, 0)]
    for name, suspects in ("a", {Network.UB: "probes are lost"}), ("z", {}):
        info = changed(node_infos.node(name, 0, 0, suspects=suspects), taints=taints, unfit=name == "a" and CORDONED)
        infos.append(occupancy.node_info(info.node, NPUNodeInfo(NodeFabric(name, ()), info.hardware), (), (), {}))
    gang = (Node("a", "950", 8, has_ub=True), Node("z", "950", 8, has_ub=True))
    pod = pods.parse(manifests.pod_of(jobs.manifest(OPTIONS, "run", "default", "job", Level.RACK, gang)))
    plan = planner.plan(Snapshot(infos), Request(2, pod.needs), spares=1)
    assert isinstance(plan, Plan), plan
    assert (sorted(each.node for each in plan.assignments), pod.preempts) == (["a", "z"], False)


SEVEN = {"meshes": (frozenset(range(7)),)}


@pytest.mark.parametrize(
    ("info", "faults", "words"),
    [
        (changed(unfit=CORDONED, taints=(Taint("team", "a", "NoExecute"),)), [], None),
        (changed(hardware=SEVEN), [("Quarantined", "ManuallySeparateNPU")], None),
        (changed(hardware=SEVEN), [("Quarantined", "ManuallySeparateNPU"), ("A1", "RestartNPU")], "npu-7 is unhealthy"),
        (IDLE.with_pods([PodUsage(Needs(0))]), [], None),
        (IDLE.with_pods([PodUsage(Needs(1))]), [], "in use"),
        (IDLE.with_pods([PodUsage(Needs(8), reserved=True)]), [], "planned onto it"),
        (changed(unfit=Unfit("not ready")), [], "The Node is not ready."),
        (changed(allocatable={keys.RESOURCE: 0}), [], "Check that the agent runs"),
        (changed(hardware={"unfit": Unfit("without an NPUNode")}), [], "without an NPUNode"),
    ],
)
def test_what_keeps_a_node_from_being_validated(info, faults, words):
    found = selection.obstacle(info, [Fault(npu=7, code=code, level=level, since=0) for code, level in faults])
    assert found is None if words is None else words in found


def test_a_partner_is_in_service_and_has_no_taint_of_its_own():
    team = Taint("team", "a", "NoSchedule")
    assert selection.can_be_partner(changed(taints=(team,)), {team})
    suspect = changed(hardware={"suspects": {Network.UB: "lost"}})
    for info in changed(taints=(team,)), changed(unfit=CORDONED), changed(hardware=SEVEN), suspect:
        assert not selection.can_be_partner(info, set())


@pytest.mark.parametrize(
    ("status", "phase", "patience", "words"),
    [
        ({"waiting": {"reason": "InvalidImageName", "message": "bad name"}}, Phase.READY, 0, "bad name"),
        ({"waiting": {"reason": "ImagePullBackOff", "message": "Back-off"}}, Phase.READY, 60, "On a, ImagePullBackOff"),
        ({"waiting": {"reason": "ContainerCreating"}}, Phase.READY, None, "pulling the image"),
        ({}, Phase.BLOCKED, 0, "operator"),
        ({}, None, None, "no RankTable"),
    ],
)
def test_a_gang_that_cannot_start_is_given_up_early(status, phase, patience, words):
    body = {"metadata": {"name": "p", "labels": {}}, "spec": {"nodeName": "a"}}
    pod = jobs.parse_pod(body | {"status": {"containerStatuses": [{"state": status}]}})
    wait = jobs.why_not_started([pod], phase and RankTableStatus(phase=phase))
    assert (wait.patience, words in wait.message) == (patience, True)


def test_the_taint_is_replaced_beside_others_and_one_that_cannot_be_read_has_expired():
    other = {"key": "team", "effect": "NoSchedule"}
    node = {"metadata": {"resourceVersion": "7"}, "spec": {"taints": [other, other | {"key": keys.VALIDATION}]}}
    assert ValidationTaint.of(node).until == 0
    tainted = taint_patch(node, ValidationTaint("run1", 99))
    assert (ValidationTaint.of(tainted), len(tainted["spec"]["taints"])) == (("run1", 99), 2)
    assert taint_patch(tainted, None) == node | {"spec": {"taints": [other]}}


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--image", " ", "must be an image's name"),
        ("--node", "", "is empty"),
        ("--rack", "r1", "must be a whole number"),
        ("--env", "HCCL_BUFFSIZE", "must be NAME=VALUE"),
        ("--user", "0", "must be a numeric UID other than 0"),
        ("--user", "HwHiAiUser", "must be a numeric UID"),
        ("--scale-out", "ib", "must be auto"),
    ],
)
def test_a_wrong_flag_is_named_before_the_cluster_is_touched(flag, value, words, tmp_path):
    arguments = ["validate", "--image=cann", flag, value, f"--kubeconfig={tmp_path / 'none'}"]
    with pytest.raises(UserError, match=f"{flag} {words}"):
        CliRunner().invoke(main.app, arguments, catch_exceptions=False)
