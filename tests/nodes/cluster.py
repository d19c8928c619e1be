"""The sandbox's control plane on a bridge, two real nodes, and the chart."""

import asyncio
import contextlib
import socket

from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.kube import kinds, login
from a5_operator.kube.client import Client, Query
from a5_operator.sandbox import programs, waiting
from a5_operator.sandbox.cluster import CHART, NAMESPACE
from a5_operator.sandbox.control_plane import ControlPlane
from tests.nodes import machine
from tests.nodes.node import BRIDGE, GATEWAY, Node, run

RELEASE = "a5-operator"
WITH_DRA = "--set=dra.enabled=true,dra.runtimeHasCDI=true"
_SERVICES, _API_SERVICE = "10.79.0.0/24", "10.79.0.1"


class BridgedControlPlane(ControlPlane):
    """Nodes and pods can reach it, and it runs every controller."""

    @property
    def url(self):
        return f"https://{GATEWAY}:{self._port}"

    def _start(self, program, *arguments):
        # Of two flags with one name, the later counts.
        super()._start(program, *arguments, *self._flags(program))

    def _flags(self, program):
        if program == "kube-controller-manager":
            return ["--controllers=*", f"--root-ca-file={self.authority.certificate}"]
        if program != "kube-apiserver":
            return []
        identity = self.authority.issue("api", addresses=[GATEWAY, _API_SERVICE])
        return [
            *("--bind-address=0.0.0.0", f"--advertise-address={GATEWAY}", "--endpoint-reconciler-type=lease"),
            *(f"--tls-cert-file={identity.certificate}", f"--tls-private-key-file={identity.key}"),
            f"--service-cluster-ip-range={_SERVICES}",
            "--enable-aggregator-routing",  # It has no kube-proxy, so it dials a webhook's pods itself.
        ]


@contextlib.asynccontextmanager
async def start(directory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not a network namespace of our own"
    for step in ("link set lo up", f"link add {BRIDGE} address 02:00:00:00:00:ff up type bridge"):
        await run("ip", *step.split())
    await run("ip", "address", "add", f"{GATEWAY}/24", "dev", BRIDGE)
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.enter_context(machine.unchanged())
        control_plane = BridgedControlPlane(directory, await programs.ensure(print), cleanup)
        client = await cleanup.enter_async_context(Client(await login.find(control_plane.kubeconfig)))
        nodes = [Node(index, directory, control_plane) for index in range(2)]
        await asyncio.gather(control_plane.start_api(client), *(node.install() for node in nodes))
        control_plane.start_controllers()
        for node in nodes:
            cleanup.push_async_callback(node.power_off)
        with machine.unchanged():
            await asyncio.gather(*(node.boot(nodes) for node in nodes))
            cluster = Cluster(control_plane, client, nodes)
            await waiting.until(cluster.nodes_are_ready, "the nodes")
        yield cluster


class Cluster:
    def __init__(self, control_plane, client, nodes):
        self.control_plane, self.client, self.nodes = control_plane, client, nodes

    def only(self, node):
        """The same cluster, for a test that must not wait for the other node."""
        return Cluster(self.control_plane, self.client, [node])

    async def helm(self, verb, *arguments):
        chart = [CHART.resolve()] if verb in ("install", "upgrade") else []
        return await self.control_plane.run("helm", verb, RELEASE, *chart, f"--namespace={NAMESPACE}", *arguments)

    async def has_release(self):
        return RELEASE in (await self.control_plane.run("helm", "list", "--short", "--all-namespaces")).split()

    async def install(self, *arguments):
        """Afresh, and returns as soon as Helm does."""
        if await self.has_release():
            await self.uninstall()
        values = "--set=agent.holdSeconds=2,installCheck.seconds=60"
        await self.helm("install", "--create-namespace", values, *arguments)

    async def uninstall(self):
        async def gone():
            return not await self.ours("agent") + await self.ours("operator")

        await self.helm("uninstall")
        await waiting.until(gone, "the chart's pods to end")

    async def ours(self, component):
        """The pods of the operator or the agent."""
        return await self.client.items(Query(kinds.POD, NAMESPACE, f"app.kubernetes.io/component={component}"))

    async def nodes_are_ready(self):
        self.control_plane.check()
        for node in self.nodes:
            for child in node.children.values():
                assert child.running, child.tail()
        ready = {body["metadata"]["name"] for body in await self.client.items(Query(kinds.NODE)) if is_ready(body)}
        return ready.issuperset(node.name for node in self.nodes)

    async def slices(self, node):
        return await self.client.items(Query(kinds.RESOURCE_SLICE, fields=f"spec.nodeName={node.name}"))

    async def allocatable(self, node, resource=keys.RESOURCE):
        return int((await self.client.get(kinds.NODE, node.name))["status"]["allocatable"].get(resource, 0))

    async def npus(self, node):
        """How many the scheduler sees, through the device plugin and through DRA."""
        in_slices = sum(len(each["spec"].get("devices", ())) for each in await self.slices(node))
        return await self.allocatable(node) + in_slices

    async def agents(self, node):
        return [pod for pod in await self.ours("agent") if pod["spec"].get("nodeName") == node.name]

    async def until_ready(self):
        async def ready():
            agents = [pod for node in self.nodes for pod in await self.agents(node)]
            operators = await self.ours("operator")
            running = len(agents) == len(self.nodes) and operators and all(map(is_ready, agents + operators))
            return await self.nodes_are_ready() and running and all([await self.npus(node) for node in self.nodes])

        try:
            await waiting.until(ready, "the operator and the agents", 60)
        except UserError as error:
            raise UserError(f"{error}\n{await self.story()}") from None

    async def story(self):
        """What to read after a failure."""
        commands = [("get", "pods,npunodes,ranktables", "-A", "-o=wide"), ("get", "events", "-A")]
        commands += [("logs", "-n", NAMESPACE, f"--selector=app.kubernetes.io/name={RELEASE}", "--ignore-errors")]
        answers = (self.control_plane.run("kubectl", *command) for command in commands)
        texts = await asyncio.gather(*answers, return_exceptions=True)
        tails = [child.tail(5) for node in self.nodes for child in node.children.values()]
        return "\n\n".join(str(text)[-8000:] for text in (*texts, *tails))


def is_ready(body):
    conditions = body["status"].get("conditions", ())
    ready = any((found["type"], found["status"]) == ("Ready", "True") for found in conditions)
    return ready and "deletionTimestamp" not in body["metadata"]
