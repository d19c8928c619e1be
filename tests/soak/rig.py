"""The sandbox, wired so that our processes go through the proxy and the checker sees all that happens."""

import asyncio
import contextlib
import json
import socket
import sys
import tempfile
import time
from pathlib import Path

from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Query, WatchSilent
from a5_operator.sandbox import cluster
from a5_operator.sandbox.launch import Launch
from a5_operator.sandbox.pki import LOOPBACK
from a5_operator.sandbox.retrying_client import RetryingClient
from tests.soak import checker, quiet, recovery
from tests.soak.journal import Journal
from tests.soak.proxy import Proxy
from tests.soak.users import NAMESPACE, WORKLOADS

LEASE_SECONDS = 4
_SILENCE_SECONDS = 5
_VALUES = [
    *("operator.replicas=2", f"operator.leaseSeconds={LEASE_SECONDS}", "operator.bindSeconds=6"),
    *("operator.nodeLostSeconds=1", "operator.maxFailedPercent=100"),
    *("agent.pollSeconds=2", "agent.holdSeconds=2", "agent.heartbeatSeconds=2", "health.flapping.times=0"),
]


def _wiring(node):
    devices = node.hardware().devices
    addresses = {device.physical_id: frozenset((*device.eids, device.nic_address)) for device in devices}
    return checker.Wiring(node.position.super_pod_id, addresses)


def _npus(grant):
    return tuple(sorted(int(name.removeprefix("npu-")) for name in grant.ids))


def _process_name(pod, container):
    return f"agent {pod['spec']['nodeName']}" if container == "agent" else f"operator {pod['metadata']['name']}"


class Rig:
    def __init__(self, nodes, source):
        made = (SimulatedNode(product=Product.POD_950, index=index, rack_nodes=2) for index in range(nodes))
        self.hardware = {node.name: node for node in made}
        self.broken = {name: set() for name in self.hardware}
        self.history = checker.History({name: _wiring(node) for name, node in self.hardware.items()})
        self.starts = []
        self.violations = []
        self.accounts = {}
        self.outages = []
        self.tables = {}
        """By UID, as the watch has them."""
        self.changes = []
        """Every change that the watches saw, as lines of JSON, to explain a violation with."""
        self._accounts_by_pod = {}
        self.proxy = Proxy(self._on_write)
        self._source = source
        self._token_files = {}

    @contextlib.asynccontextmanager
    async def running(self):
        async with contextlib.AsyncExitStack() as stack:
            self.journal = Journal(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="a5-soak-"))))
            self._listener = stack.enter_context(socket.create_server((LOOPBACK, 0)))
            self._port = self._listener.getsockname()[1]
            self._first_kubeconfig = asyncio.Future()
            stack.callback(asyncio.create_task(self._serve_proxy()).cancel)
            self.sandbox = await stack.enter_async_context(cluster.start(values=_VALUES, on_start=self._on_start))
            self.client = await stack.enter_async_context(RetryingClient(self.sandbox.client.login))
            await self.sandbox.add_nodes(list(self.hardware.values()))
            handlers = {kinds.RANK_TABLE: self._on_table, kinds.JOB: self._on_job, kinds.POD: self._on_pod}
            self._followers = [asyncio.create_task(self._follow(*each)) for each in handlers.items()]
            for follower in self._followers:
                stack.callback(follower.cancel)
            yield self

    def processes(self):
        return {
            _process_name(worker.pod, container): worker
            for worker in self.sandbox.workers()
            for container in worker.children.keys() & {"operator", "agent"}
        }

    def child(self, name):
        return self.processes()[name].children[name.partition(" ")[0]]

    def account_of(self, pod_or_template):
        name = recovery.submission_of(pod_or_template)
        return self.accounts.setdefault(name, recovery.Account(name))

    def give_token(self, name, token):
        """As kubelet does, by rename. From now on the proxy refuses the process's earlier token."""
        file = self._token_files[name]
        file.with_suffix(".new").write_text(token)
        file.with_suffix(".new").replace(file)
        self.proxy.owners = {old: owner for old, owner in self.proxy.owners.items() if owner != name} | {token: name}

    def break_npus(self, node, npus):
        self.broken[node] = npus
        faults = [{"npu": npu, "code": "8C084E00", "severity": "critical"} for npu in npus]
        self.sandbox.kubelets[node].simulate(self.hardware[node].model_copy(update={"faults": faults}))

    async def scene(self):
        for follower in filter(asyncio.Task.done, self._followers):
            follower.result()  # A checker that has stopped must not look like one that finds nothing.

        async def listed(kind, namespace=NAMESPACE):
            return await self.client.items(Query(kind, namespace))

        workloads = [body | {"kind": name} for name, kind in WORKLOADS.items() for body in await listed(kind)]
        pods, tables = await listed(kinds.POD), await listed(kinds.RANK_TABLE)
        npu_nodes = await listed(kinds.NPU_NODE, None)
        digests = {started.uid: started.digest for started in self.starts}
        granted, running = {}, {}
        for worker in self.sandbox.workers():
            if worker.grants and worker.pod["status"]["phase"] in ("Pending", "Running"):
                granted[worker.uid] = (worker.pod["spec"]["nodeName"], _npus(worker.grants["train"]))
            if any(child.running for child in worker.children.values()):
                running[worker.uid] = digests.get(worker.uid)
        commands = self.journal.live()
        return quiet.Scene(workloads, pods, tables, npu_nodes, self.broken, granted, running, time.time(), commands)

    def _on_start(self, start):
        if start.container in ("operator", "agent"):
            return self._as_in_a_pod(start)
        metadata, env = start.pod["metadata"], start.launch.env
        if checker.MANAGED in metadata.get("labels", {}) and start.grant:
            file = Path(env["RANK_TABLE_FILE"])
            table = file.read_bytes() if file.is_file() and not file.is_symlink() else None
            place = (metadata["name"], metadata["uid"], start.pod["spec"]["nodeName"], _npus(start.grant))
            self.starts.append(checker.Started(*place, env, table, not start.plugin_was_asked))
        return start.launch

    def _as_in_a_pod(self, start):
        """With no kubeconfig, but a token file and the address of the proxy."""
        env, name = dict(start.launch.env), _process_name(start.pod, start.container)
        kubeconfig = Path(env.pop("KUBECONFIG"))
        config = json.loads(kubeconfig.read_bytes())
        if name not in self._token_files:
            self._token_files[name] = kubeconfig.with_name("token")
            self.give_token(name, config["users"][0]["user"]["token"])
        server = config["clusters"][0]["cluster"]
        if not self._first_kubeconfig.done():
            self._first_kubeconfig.set_result(server)
        env |= {
            "KUBERNETES_SERVICE_HOST": LOOPBACK,
            "KUBERNETES_SERVICE_PORT": str(self._port),
            "SOAK_TOKEN_FILE": str(self._token_files[name]),
            "SOAK_CA_FILE": server["certificate-authority"],
            "A5_WATCH_SILENCE_SECONDS": str(_SILENCE_SECONDS),
            "PYTHONPATH": str(self._source),
        }
        return Launch(
            [sys.executable, "-P", str(Path(__file__).with_name("in_pod.py")), *start.launch.command[1:]], env
        )

    async def _serve_proxy(self):
        """The sandbox is not up until the operator is, so its address comes from the first pod's kubeconfig."""
        server = await self._first_kubeconfig
        async with self.proxy.serving(self._listener, server["server"], Path(server["certificate-authority"])):
            await asyncio.Future()

    def _on_write(self, process, method, written):
        self.violations += checker.trespass(process, method, written)
        if written.get("kind") == "SupervisorReport":
            self.changes.append(json.dumps({"at": time.monotonic(), "type": method, "object": written}) + "\n")
        # A watch may miss a generation across a restart of the API server.
        if written.get("kind") == "RankTable":
            self.violations += self.history.add(written)

    def _on_table(self, table, tables):
        self.tables = tables
        self.violations += [*self.history.add(table), *checker.overpromised(tables.values())]
        for uid, _, _ in checker.allocations_of(table.get("status", {})):
            if uid in self._accounts_by_pod:
                self._accounts_by_pod[uid].see_table(table)

    def _on_job(self, job, _):
        self.account_of(job["spec"]["template"]).see_job(job)

    def _on_pod(self, pod, _):
        account = self._accounts_by_pod[pod["metadata"]["uid"]] = self.account_of(pod)
        if pod["status"].get("reason") == "UnexpectedAdmissionError":
            account.not_ours.add(pod["metadata"]["uid"])

    async def _follow(self, kind, handle):
        """One watch has all of a kind's changes in order, so each step is a state that the cluster was in."""
        query = Query(kind, NAMESPACE)
        while True:
            with contextlib.suppress(ApiError, WatchSilent):
                listing = await self.client.request("GET", query.path)
                known = {body["metadata"]["uid"]: body for body in listing["items"]}
                for body in known.values():
                    handle(body, known)
                async for event in self.client.watch(query, listing["metadata"]["resourceVersion"]):
                    body = event["object"]
                    body["metadata"].pop("managedFields", None)
                    self.changes.append(json.dumps({"at": time.monotonic()} | event) + "\n")
                    if event["type"] == "DELETED":
                        del known[body["metadata"]["uid"]]
                    elif event["type"] != "BOOKMARK":
                        known[body["metadata"]["uid"]] = body
                        handle(body, known)
            await asyncio.sleep(0.1)
