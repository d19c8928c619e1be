"""The sandbox: a real control plane, the real chart and our real processes, on simulated nodes."""

import asyncio
import contextlib
import os
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path

import orjson

from a5_operator.agent.dra import slices
from a5_operator.api import keys, meta, npunode, snapshot
from a5_operator.api.meta import Json
from a5_operator.api.npunode import Interface, NPUNodeStatus
from a5_operator.api.reasons import Reason
from a5_operator.errors import UserError
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import events, informer, kinds, login, parallel
from a5_operator.kube.client import Client, Query
from a5_operator.kube.informer import Informer
from a5_operator.sandbox import cdi, network, programs, waiting
from a5_operator.sandbox.control_plane import ControlPlane
from a5_operator.sandbox.kubelet import Kubelet
from a5_operator.sandbox.pki import LOOPBACK
from a5_operator.sandbox.pod_worker import OnStart, PodWorker, Runtime
from a5_operator.sandbox.retrying_client import RetryingClient

CHART = Path(__file__).with_name("chart")
NAMESPACE = "a5-operator"
ROLE = f"sandbox.{keys.GROUP}/role"
_CONTROL_NODE = "control"
_INSTALL_CHECK = "a5-operator-install-check"
# A Unix socket's path has at most 107 bytes, and a node's take 69 of them.
_MAX_DIRECTORY_BYTES = 38


@contextlib.asynccontextmanager
async def start(
    say: Callable[[str], None] = lambda _: None,
    values: Sequence[str] = (),
    on_start: OnStart | None = None,
    chart: Path = CHART,
    feature_gates: Sequence[str] = (),
) -> AsyncIterator["Sandbox"]:
    """Starts a sandbox, and removes it on exit. `values` are settings for the chart, written as for `helm --set`."""
    found = await programs.ensure(say)
    async with contextlib.AsyncExitStack() as cleanup:
        parent = tempfile.gettempdir()
        fits = len(os.fsencode(parent)) + len("/a5-12345678") <= _MAX_DIRECTORY_BYTES
        directory = Path(
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix="a5-", dir=parent if fits else "/tmp"))
        )
        say("Starting etcd and the API server")
        control_plane = ControlPlane(directory, found, cleanup, feature_gates)
        client = await cleanup.enter_async_context(Client(await login.find(control_plane.kubeconfig)))
        await control_plane.start_api(client)
        retrying = await cleanup.enter_async_context(RetryingClient(client.login))
        recorder = events.Recorder(retrying, "kubelet")
        cleanup.callback(asyncio.create_task(recorder.run()).cancel)
        runtime = Runtime(
            retrying, recorder, control_plane, directory / "pods", _container_path(directory / "bin"), on_start
        )
        sandbox = Sandbox(directory, runtime, client, cleanup)
        say("Installing the chart with Helm")
        await sandbox.install(chart, values)
        yield sandbox


class Sandbox:
    def __init__(self, directory: Path, runtime: Runtime, client: Client, cleanup: contextlib.AsyncExitStack) -> None:
        self.control_plane = runtime.control_plane
        self.client = client
        """A client with cluster-admin rights."""
        self.kubelets: dict[str, Kubelet] = {}
        self._directory = directory
        self._cleanup = cleanup
        self._runtime = runtime
        self._pod_ips = self.control_plane.pod_network.hosts()
        self._log_port = 0

    def workers(self) -> Iterator[PodWorker]:
        return (worker for kubelet in self.kubelets.values() for worker in kubelet.workers.values())

    def operators(self) -> list[PodWorker]:
        return [worker for worker in self.kubelets[_CONTROL_NODE].workers.values() if "operator" in worker.children]

    async def install(self, chart: Path, values: Sequence[str]) -> None:
        cleanup = self._cleanup
        logs = network.serve_logs(self.control_plane.authority, self._runtime, self.workers)
        self._log_port = await cleanup.enter_async_context(logs)
        cleanup.push_async_callback(self._stop_kubelets)
        bound_pods = Informer(Query(kinds.POD, fields="spec.nodeName!="), informer.raw, self._on_pod)
        cleanup.callback(asyncio.create_task(bound_pods.run(self.client)).cancel)
        await self._add_kubelet(_CONTROL_NODE, {ROLE: "control"})

        ours = {
            "operator": {"nodeSelector": {ROLE: "control"}},
            "agent": {"driver": "simulated", "nodeSelector": {ROLE: "npu"}},
        }
        (self._directory / "values.json").write_bytes(orjson.dumps(ours))
        proxy = asyncio.create_task(network.Proxy(self.workers).run(self.client))
        cleanup.push_async_callback(asyncio.wait, [proxy])
        cleanup.callback(proxy.cancel)
        arguments = ("--create-namespace", "--values", str(self._directory / "values.json"))
        install = asyncio.create_task(
            self.helm("install", chart.resolve(), *arguments, *(f"--set={v}" for v in values))
        )
        cleanup.push_async_callback(asyncio.wait, [install])
        cleanup.callback(install.cancel)

        async def defined() -> bool:
            return install.done() or bool(await self.client.get(kinds.JOB, _INSTALL_CHECK, NAMESPACE))

        # The controllers start only after the CRDs exist, so that the garbage collector knows our resources from its
        # start.
        await waiting.until(defined, "Helm")
        self.control_plane.start_controllers()
        with self._with_logs_on_error():
            await install

    async def helm(self, command: str, *arguments: str | Path) -> str:
        """Runs a Helm command on the a5-operator release."""
        return await self.control_plane.run("helm", command, "a5-operator", *arguments, "--namespace", NAMESPACE)

    async def add_nodes(self, nodes: Sequence[SimulatedNode], labels: Mapping[str, str] | None = None) -> list[Kubelet]:
        """Adds nodes that each have a kubelet and an agent. Returns when they and the operator are ready for jobs."""
        added = [await self._add_kubelet(node.name, {ROLE: "npu", **(labels or {})}, node) for node in nodes]
        await self.until_ready(added)
        return added

    async def add_idle_nodes(self, nodes: Sequence[SimulatedNode], labels: Mapping[str, str] | None = None) -> None:
        """Adds nodes that exist only as API objects, for clusters too large for a process each.

        Their pods never start. With the label for DRA, they have a ResourceSlice in place of `huawei.com/npu`.
        """

        async def add(simulation: SimulatedNode) -> None:
            node, npu_node = snapshot.simulated(simulation)
            node["metadata"]["labels"] |= {ROLE: "idle", **(labels or {})}
            if uses_dra := node["metadata"]["labels"].get(keys.INTERFACE) == "dra":
                npu_node["status"]["interface"] = Interface.DRA
                del node["status"]["capacity"][keys.RESOURCE], node["status"]["allocatable"][keys.RESOURCE]
            created = await self.client.create(kinds.NPU_NODE, npu_node)
            await self.client.update(kinds.NPU_NODE, created | {"status": npu_node["status"]}, "status")
            node = await self._create_node(node)
            if uses_dra:
                await self._create_slice(node, NPUNodeStatus.model_validate(npu_node["status"]))

        await parallel.run(map(add, nodes))

    async def _create_slice(self, node: Json, status: NPUNodeStatus) -> None:
        name = node["metadata"]["name"]
        metadata = {"name": slices.name_of(name), "ownerReferences": [meta.owner_reference(node)]}
        await self.client.create(kinds.RESOURCE_SLICE, {"metadata": metadata, "spec": slices.spec(name, status)})

    async def remove_node(self, name: str) -> None:
        if kubelet := self.kubelets.pop(name, None):
            await kubelet.stop()
        await self.client.request("DELETE", kinds.NODE.path(name=name))
        # The pod garbage collector would take a minute to end its agent.
        agents = Query(kinds.POD, NAMESPACE, fields=f"spec.nodeName={name}")
        await self.client.request("DELETE", agents.path, {"gracePeriodSeconds": 0}, agents.parameters)

    async def until_ready(self, kubelets: Sequence[Kubelet] = ()) -> None:
        async def ready() -> bool:
            self.control_plane.check()
            has_operator = any(worker.ready for worker in self.operators())
            # These two cost no request.
            if not has_operator or not all(map(_has_plugin, kubelets)):
                return False
            return all([await self._is_serving(kubelet.name) for kubelet in kubelets])

        with self._with_logs_on_error():
            await waiting.until(ready, "the operator and the agents")

    async def _is_serving(self, name: str) -> bool:
        """Checks the objects that the operator reads, so that its first plan has every node to choose from."""
        node, npu_node = await self.client.get(kinds.NODE, name), await self.client.get(kinds.NPU_NODE, name)
        status = (npu_node or {}).get("status", {})
        interface = status.get("interface", Interface.DEVICE_PLUGIN)
        if interface == Interface.DRA:
            advertised = bool(await self.slices(name))
        else:
            advertised = node is not None and node["status"]["allocatable"].get(keys.RESOURCE, "0") != "0"
        if interface == Interface.NONE or not advertised:
            return False
        conditions = (found for found in status.get("conditions", ()) if found["type"] == npunode.READY)
        return any(found["reason"] == Reason.SERVING for found in conditions)

    async def slices(self, node: str) -> list[Json]:
        return await self.client.items(Query(kinds.RESOURCE_SLICE, fields=f"spec.nodeName={node}"))

    @contextlib.contextmanager
    def _with_logs_on_error(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            ours = (worker for worker in self.workers() if worker.pod["metadata"]["namespace"] == NAMESPACE)
            tails = [child.tail() for worker in ours for child in worker.children.values()]
            raise UserError("\n".join([str(error), *tails])) from None

    async def _add_kubelet(self, name: str, labels: dict[str, str], hardware: SimulatedNode | None = None) -> Kubelet:
        kubelet = self.kubelets[name] = Kubelet(name, self._directory / "nodes" / name, self._runtime, self._pod_ips)
        if hardware is not None:
            kubelet.simulate(hardware)
        await kubelet.start()
        node = snapshot.bare_node(name)
        node["metadata"]["labels"] |= labels
        await self._create_node(node)
        return kubelet

    async def _create_node(self, node: Json) -> Json:
        node["status"]["addresses"] = [{"type": "InternalIP", "address": LOOPBACK}]
        node["status"]["nodeInfo"] = {"containerRuntimeVersion": cdi.RUNTIME}
        node["status"]["daemonEndpoints"] = {"kubeletEndpoint": {"Port": self._log_port}}
        return await self.client.create(kinds.NODE, node)

    def _on_pod(self, old: Json | None, new: Json | None) -> None:
        for name in {pod["spec"]["nodeName"] for pod in (old, new) if pod} & self.kubelets.keys():
            self.kubelets[name].on_pod_change(
                *(pod if pod and pod["spec"]["nodeName"] == name else None for pod in (old, new))
            )

    async def _stop_kubelets(self) -> None:
        await asyncio.gather(*(kubelet.stop() for kubelet in self.kubelets.values()))


def _has_plugin(kubelet: Kubelet) -> bool:
    return bool(kubelet.devices.healthy) or kubelet.plugins.is_registered(keys.DRA_DRIVER)


def _container_path(directory: Path) -> str:
    """Returns the containers' PATH.

    The sandbox has no images, so it is this machine's, with our Python and a5ctl first.
    """
    directory.mkdir()
    python = shlex.quote(sys.executable)
    # The containers run the same copy of the package as the sandbox does, however it was installed.
    a5ctl = f"env PYTHONPATH={shlex.quote(str(Path(__file__).parents[2]))} {python} -m a5_operator"
    for name, command in (("python", python), ("python3", python), ("a5ctl", a5ctl)):
        (directory / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (directory / name).chmod(0o755)
    return os.pathsep.join([str(directory), os.environ.get("PATH", os.defpath)])
