"""The kubelet stand-in treats a DRA driver as the real one does. The driver here is a script, on a real socket."""

import copy
import ipaddress
import json
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

import grpc
import pytest

from a5_operator.agent.dra.protocol import dra_pb2, dra_pb2_grpc, pluginregistration_pb2, pluginregistration_pb2_grpc
from a5_operator.agent.kubelet import sockets
from a5_operator.agent.kubelet.protocol import podresources_pb2, podresources_pb2_grpc
from a5_operator.sandbox import launch, plugin_watcher, waiting
from a5_operator.sandbox.kubelet import Kubelet
from a5_operator.sandbox.pod_worker import Runtime

DRIVER = "example.com"
PREPARE, UNPREPARE = ("NodePrepareResources", "claim"), ("NodeUnprepareResources", "claim")


def until(condition, what):
    async def probe():
        return condition()

    return waiting.until(probe, what, 30)


class Node:
    """One kubelet, and the driver and the API server that it talks to."""

    def __init__(self, directory):
        self.statuses, self.wipes, self.registrations = {}, [], []
        self.error, self.versions, self.reserved_for = "", ["v1.DRAPlugin"], ["a", "b"]
        self.events = mock.Mock()
        self.kubelet = Kubelet(
            "node",
            directory / "host",
            Runtime(self, self.events, mock.Mock(), directory / "pods", os.defpath),
            ipaddress.ip_network("127.1.0.0/24").hosts(),
        )
        self.calls = self.kubelet.claims.calls
        self.spec_file = directory / "host/var/run/cdi/claim.json"
        self.spec_file.parent.mkdir(parents=True)
        edits = {"name": "one", "containerEdits": {"env": ["DEVICE=one"]}}
        self.spec_file.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": f"{DRIVER}/device", "devices": [edits]}))
        self.server = None

    async def start_driver(self):
        self.server = grpc.aio.server()
        pluginregistration_pb2_grpc.add_RegistrationServicer_to_server(self, self.server)
        dra_pb2_grpc.add_DRAPluginServicer_to_server(self, self.server)
        self.server.add_insecure_port(f"unix:{launch.below(self.kubelet.host, plugin_watcher.REGISTRY)}/driver.sock")
        self.registrations.clear()
        await self.server.start()
        await until(lambda: self.registrations, "kubelet's answer")

    async def stop_driver(self):
        await self.server.stop(None)
        await until(lambda: not self.kubelet.plugins.is_registered(DRIVER), "the deregistration")

    def add_pod(self, uid):
        container = {"name": "main", "image": "none", "command": ["sh", "-c", "echo $DEVICE; exec sleep 600"]}
        spec = {"restartPolicy": "Always", "serviceAccountName": "default"}
        spec |= {"containers": [container | {"resources": {"claims": [{"name": "devices"}]}}]}
        spec |= {"resourceClaims": [{"name": "devices", "resourceClaimName": "claim"}]}
        self.kubelet.on_pod_change(None, {"metadata": {"namespace": "ns", "name": uid, "uid": uid}, "spec": spec})
        return self.kubelet.workers[uid]

    def change(self, worker, **metadata):
        self.kubelet.on_pod_change(worker.pod, worker.pod | {"metadata": worker.pod["metadata"] | metadata})

    async def until_warned(self, words):
        await until(lambda: any(words in call.args[2] for call in self.events.record.call_args_list), words)

    async def until_phase(self, uid, phase):
        await until(lambda: self.statuses.get(uid, {}).get("phase") == phase, f"pod {uid} to be {phase}")

    async def request(self, method, path, body=None, parameters=None):
        if method == "DELETE":
            self.wipes.append(parameters["fieldSelector"])
        status = {"token": "", "reservedFor": [{"uid": uid} for uid in self.reserved_for]}
        status["allocation"] = {"devices": {"results": [{"driver": DRIVER}]}}
        return {"metadata": {"namespace": "ns", "name": "claim", "uid": "claim-uid"}, "status": status}

    async def patch(self, path, body, content_type):
        self.statuses[body["metadata"]["uid"]] = copy.deepcopy(body["status"])

    async def delete(self, path, uid, **options):
        pass

    async def GetInfo(self, request, context):
        return pluginregistration_pb2.PluginInfo(type="DRAPlugin", name=DRIVER, supported_versions=self.versions)

    async def NotifyRegistrationStatus(self, request, context):
        self.registrations.append(request.plugin_registered)
        return pluginregistration_pb2.RegistrationStatusResponse()

    async def NodePrepareResources(self, request, context):
        device = {"pool_name": "node", "device_name": "one", "cdi_device_ids": [f"{DRIVER}/device=one"]}
        return dra_pb2.PrepareResponse(claims={"claim-uid": {"devices": [device], "error": self.error}})

    async def NodeUnprepareResources(self, request, context):
        return dra_pb2.UnprepareResponse(claims={"claim-uid": {}})


@pytest.fixture
async def node():
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        started = Node(Path(short))
        await started.kubelet.start()
        await started.start_driver()
        yield started
        await started.kubelet.stop()
        await started.server.stop(None)


async def test_a_failed_prepare_is_an_event_and_only_a_change_to_the_pod_brings_the_retry_forward(node):
    node.error = "not yet"
    worker = node.add_pod("a")
    await node.until_warned("NodePrepareResources failed for ResourceClaim claim: not yet")
    assert (node.statuses["a"]["phase"], node.statuses["a"]["podIP"]) == ("Pending", None)

    node.error = ""
    node.change(worker, resourceVersion="2")
    await node.stop_driver()
    await node.start_driver()
    assert node.calls == [PREPARE]
    node.change(worker, annotations={"any": "change"})
    await node.until_phase("a", "Running")
    assert (node.calls, node.statuses["a"]["podIP"]) == ([PREPARE] * 2, worker.ip)


async def test_a_restarted_container_causes_no_call_and_needs_its_cdi_file_again(node):
    worker = node.add_pod("a")
    await node.until_phase("a", "Running")
    await until(lambda: worker.children["main"].tail() == "one", "the first start")
    hidden = node.spec_file.rename(node.spec_file.with_suffix(".hidden"))
    worker.children["main"].send(signal.SIGKILL)
    await node.until_warned("unresolvable CDI devices example.com/device=one")
    hidden.rename(node.spec_file)
    await until(lambda: worker.children["main"].tail() == "one\none", "the second start")
    assert node.calls == [PREPARE]


async def test_a_claim_is_unprepared_after_its_last_pod_which_cannot_end_without_the_driver(node):
    node.kubelet.claims.unprepare_retry_seconds = 0.05
    first = node.add_pod("a")
    await node.until_phase("a", "Running")
    second = node.add_pod("b")
    await node.until_phase("b", "Running")
    async with sockets.channel(node.kubelet.host / "var/lib/kubelet/pod-resources/kubelet.sock") as channel:
        listed = await podresources_pb2_grpc.PodResourcesListerStub(channel).List(podresources_pb2.ListRequest())
    claims = [claim for pod in listed.pods for container in pod.containers for claim in container.dynamic_resources]
    assert [(claim.claim_name, claim.claim_resources[0].device_name) for claim in claims] == [("claim", "one")] * 2

    node.change(first, deletionTimestamp="now")
    await node.until_phase("a", "Failed")
    assert node.calls == [PREPARE]
    await node.stop_driver()
    node.change(second, deletionTimestamp="now")
    await until(lambda: node.calls.count(UNPREPARE) > 1, "a retry")
    assert node.statuses["b"]["phase"] == "Running"
    await node.start_driver()
    await node.until_phase("b", "Failed")


async def test_a_force_deleted_pod_is_unprepared_while_it_runs_and_keeps_its_directory_until_it_ends(node):
    node.kubelet.forced_grace_seconds = 600
    worker = node.add_pod("a")
    worker.pod["spec"]["terminationGracePeriodSeconds"] = 600
    worker.pod["spec"]["containers"][0]["command"] = ["sh", "-c", "trap '' TERM; echo ready; exec sleep 600"]
    await until(lambda: worker.children and worker.children["main"].tail() == "ready", "the start")
    node.kubelet.on_pod_change(worker.pod, None)
    await until(lambda: UNPREPARE in node.calls, "the sweep")
    directory = node.kubelet.host / "var/lib/kubelet/pods/a"
    assert worker.children["main"].running and directory.is_dir()
    worker.children["main"].send(signal.SIGKILL)
    await until(lambda: not directory.exists(), "the directory to go")


async def test_a_pod_that_is_not_in_reserved_for_or_has_no_driver_causes_no_call_and_can_be_deleted(node):
    stranger = node.add_pod("c")
    await node.until_warned("pod c (c) is not allowed to use ResourceClaim claim")
    await node.stop_driver()
    node.versions = ["v1beta1.DRAPlugin"]
    await node.start_driver()
    assert node.registrations[0] is False
    early = node.add_pod("a")
    await node.until_warned("DRA driver example.com is not registered")
    for worker in (stranger, early):
        node.change(worker, deletionTimestamp="now")
        await node.until_phase(worker.uid, "Failed")
    assert node.calls == []


async def test_slices_are_deleted_at_each_start_and_after_the_driver_has_gone(node):
    worker = node.add_pod("a")
    await node.until_phase("a", "Running")
    await node.kubelet.restart()
    await until(lambda: node.kubelet.plugins.registrations == 2, "the second registration")
    assert (node.wipes, node.calls, worker.children["main"].running) == (["spec.nodeName=node"] * 2, [PREPARE], True)

    node.kubelet.plugins.wipe_seconds = 0.1
    await node.stop_driver()
    await until(lambda: node.wipes[2:] == ["spec.nodeName=node,spec.driver=example.com"], "the driver's slices to go")
