"""The sandbox, wired so that our processes go through the proxy and the checker sees all that happens."""

import asyncio
import contextlib
import dataclasses
import json
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Query, WatchSilent
from a5_operator.sandbox import cluster
from a5_operator.sandbox.launch import Launch
from a5_operator.sandbox.pki import LOOPBACK
from a5_operator.sandbox.retrying_client import RetryingClient
from tests.soak import checker, holders, offers, quiet, recovery
from tests.soak.holders import CLAIM, PLUGIN, SHARE
from tests.soak.journal import Journal
from tests.soak.machine import LABELS, Machine, numbers_in
from tests.soak.proxy import Proxy
from tests.soak.users import NAMESPACE, WORKLOADS

LEASE_SECONDS = 4
_SILENCE_SECONDS = 5
_ANSWER_SECONDS = 1
"""How long before a container starts the agent may have looked at the share mode."""
_VALUES = [
    *("operator.replicas=2", f"operator.leaseSeconds={LEASE_SECONDS}", "operator.bindSeconds=6"),
    *("operator.nodeLostSeconds=1", "operator.maxFailedPercent=100"),
    *("agent.pollSeconds=2", "agent.holdSeconds=2", "agent.heartbeatSeconds=2", "health.flapping.times=0"),
    *("dra.enabled=true", "sharing.enabled=true", f"sharing.sharesPerNpu={holders.SHARES_PER_NPU}"),
]


def _wiring(node):
    devices = node.hardware().devices
    addresses = {device.physical_id: frozenset((*device.eids, device.nic_address)) for device in devices}
    return checker.Wiring(node.position.super_pod_id, addresses)


def _npus(devices):
    return tuple(sorted(numbers_in(device)[0] for device in devices))


def _process_name(pod, container):
    return f"agent {pod['spec']['nodeName']}" if container == "agent" else f"operator {pod['metadata']['name']}"


class Rig:
    def __init__(self, nodes, source):
        made = (SimulatedNode(product=Product.POD_950, index=index, rack_nodes=2) for index in range(nodes))
        self.machines = {node.name: Machine(node, (PLUGIN, CLAIM)[node.index % 2]) for node in made}
        self.history = checker.History({name: _wiring(each.hardware) for name, each in self.machines.items()})
        self.counts = Counter()
        """What the run has met of claims, shares and switches."""
        self.npu_nodes = {}
        """By name, as the watch has them."""
        self._interfaces = {}
        self._slices = {}
        self._last_pods = {}
        self.pods_with_one_table = {}
        """The names, by UID, of the started pods that do not restart in place."""
        self._holders = []
        """The containers that may still run, each with its pod's worker."""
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
            await asyncio.gather(*map(self._add, self.machines.values()))
            handlers = {
                Query(kinds.RANK_TABLE, NAMESPACE): self._on_table,
                Query(kinds.JOB, NAMESPACE): self._on_job,
                Query(kinds.POD, NAMESPACE): self._on_pod,
                Query(kinds.RESOURCE_CLAIM, NAMESPACE): lambda *_: None,
                Query(kinds.RESOURCE_SLICE): self._on_slice,
                Query(kinds.NPU_NODE): self._on_npu_node,
            }
            self._followers = [asyncio.create_task(self._follow(*each)) for each in handlers.items()]
            for follower in self._followers:
                stack.callback(follower.cancel)
            yield self

    async def _add(self, machine):
        await self.sandbox.add_nodes([machine.hardware], {keys.INTERFACE: LABELS[machine.chosen]})

    async def choose_interface(self, machine, through):
        machine.chosen = through
        await self._patch_node(machine, {"labels": {keys.INTERFACE: LABELS[through]}})

    async def choose_shared(self, machine, npus):
        machine.to_share = frozenset(npus)
        await self._patch_node(machine, {"annotations": {keys.SHARED_NPUS: ",".join(map(str, sorted(npus))) or None}})

    async def _patch_node(self, machine, metadata):
        self.changes.append(json.dumps({"at": time.monotonic(), "node": machine.name, "chosen": metadata}) + "\n")
        await self.client.patch(kinds.NODE.path(None, machine.name), {"metadata": metadata})

    def slices_of(self, node):
        return [body for body in self._slices.values() if body["spec"]["nodeName"] == node]

    def in_slices(self, node):
        return _npus(device["name"] for body in self.slices_of(node) for device in body["spec"].get("devices") or ())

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

    async def scene(self):
        for follower in filter(asyncio.Task.done, self._followers):
            follower.result()  # A checker that has stopped must not look like one that finds nothing.

        async def listed(kind, namespace=NAMESPACE):
            return await self.client.items(Query(kind, namespace))

        workloads = [body | {"kind": name} for name, kind in WORKLOADS.items() for body in await listed(kind)]
        pods, tables = await listed(kinds.POD), await listed(kinds.RANK_TABLE)
        allocatable = {
            body["metadata"]["name"]: body["status"]["allocatable"] for body in await listed(kinds.NODE, None)
        }
        claims, claimed = {}, {}
        for claim in await listed(kinds.RESOURCE_CLAIM):
            for user in claim["status"].get("reservedFor", ()):
                claims[user["uid"]] = claim["metadata"]["uid"]
                claimed[user["uid"]] = _npus(r["device"] for r in claim["status"]["allocation"]["devices"]["results"])
        nodes = {name: machine.truth(claimed) for name, machine in self.machines.items()}
        shown = {name: self._shown(machine, allocatable[name]) for name, machine in self.machines.items()}
        digests = {started.uid: started.digest for started in self.starts}
        running = {
            worker.uid: digests.get(worker.uid)
            for worker in self.sandbox.workers()
            if any(child.running for child in worker.children.values())
        }
        return quiet.Scene(
            workloads, pods, tables, nodes, running, time.time(), self.journal.live(), shown, claims, self._last_pods
        )

    def _shown(self, machine, allocatable):
        cdi_files = {file.stem.rpartition("_")[2] for file in machine.cdi_files()}
        on_node = (
            machine.in_share_mode(),
            machine.claims_on_record(),
            cdi_files,
            machine.kubelet.devices.node_status(),
        )
        return offers.Shown(self.npu_nodes[machine.name], allocatable, self.in_slices(machine.name), *on_node)

    def _on_start(self, start):
        if start.container in ("operator", "agent"):
            return self._as_in_a_pod(start)
        if start.pod["metadata"]["namespace"] != NAMESPACE:
            return start.launch
        machine, env = self.machines[start.pod["spec"]["nodeName"]], start.launch.env
        holder, in_gap = machine.holder(start), bool(start.grant) and not start.plugin_was_asked
        self._check_holder(machine, holder, start.grant, in_gap)
        if is_labelled := checker.MANAGED in start.pod["metadata"]["labels"]:
            file = Path(env["RANK_TABLE_FILE"])
            table = file.read_bytes() if file.is_file() and not file.is_symlink() else None
            self.starts.append(checker.Started(holder.name, holder.uid, holder.node, holder.npus, env, table, in_gap))
            if not recovery.is_in_place(start.pod):
                self.pods_with_one_table[holder.uid] = holder.name
            if table is None:  # This needs no history, and spares a quiet period that would not come to rest.
                self.violations += self.history.judge(self.starts[-1])
        self.counts[f"{'labelled' if is_labelled else 'unlabelled'} containers started through {holder.through}"] += 1
        return start.launch

    def _check_holder(self, machine, holder, grant, in_gap):
        def as_now(each):
            return dataclasses.replace(each, is_gone=each.uid not in self.machines[each.node].kubelet.workers)

        self._holders = [(each, worker) for each, worker in self._holders if worker.children["train"].running]
        self.violations += holders.clashes(
            as_now(holder), [as_now(each) for each, _ in self._holders], machine.memory_mib
        )
        if grant and _npus(grant.ids) != holder.npus:
            self.violations.append(f"pod {holder.name} sees NPUs {holder.npus}, and kubelet gave it {grant.ids}")
        was_just_cleared = time.monotonic() < machine.mode_cleared_at + _ANSWER_SECONDS
        if not (holder.through == SHARE and (in_gap or was_just_cleared)):
            self.violations += holders.wrong_mode(holder, machine.in_share_mode())
        if worker := machine.kubelet.workers.get(holder.uid):
            self._holders.append((holder, worker))
        self.changes.append(json.dumps({"at": time.monotonic(), "started": dataclasses.asdict(holder)}) + "\n")

    def _as_in_a_pod(self, start):
        """With no kubeconfig, but a token file and the address of the proxy."""
        env, name = dict(start.launch.env), _process_name(start.pod, start.container)
        kubeconfig = Path(env.pop("KUBECONFIG"))
        config = json.loads(kubeconfig.read_bytes())
        if name not in self._token_files:
            self._token_files[name] = kubeconfig.with_name("token")
            kubeconfig.with_name("namespace").write_text(start.pod["metadata"]["namespace"])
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
        if machine := self.machines.get(start.pod["spec"]["nodeName"]):
            machine.attach(self.sandbox.kubelets[machine.name])
            env["SOAK_SHARE_MODE"] = str(machine.share_mode_directory)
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

    def _on_slice(self, _, slices):
        self._slices = slices

    def _on_npu_node(self, npu_node, _):
        name, status = npu_node["metadata"]["name"], npu_node.get("status", {})
        old, self.npu_nodes[name] = self.npu_nodes.get(name, npu_node).get("status", {}), npu_node
        interface = status.get("interface", "DevicePlugin")
        if interface != "None" and self._interfaces.setdefault(name, interface) != interface:
            self._interfaces[name] = interface
            self.counts[f"switches to {interface} finished"] += 1
        before, after = (set(each.get("sharing", {}).get("npus", ())) for each in (old, status))
        self.counts["NPUs withdrawn for sharing"] += len(after - before)
        self.counts["NPUs made whole again"] += len(before - after)

    def _on_job(self, job, _):
        self.account_of(job["spec"]["template"]).see_job(job)

    def _on_pod(self, pod, _):
        account = self._accounts_by_pod[pod["metadata"]["uid"]] = self.account_of(pod)
        if pod["status"].get("reason") == "UnexpectedAdmissionError":
            account.not_ours.add(pod["metadata"]["uid"])
        for job in (owner for owner in pod["metadata"].get("ownerReferences", ()) if owner["kind"] == "Job"):
            last_pods = self._last_pods.setdefault(job["name"], {})
            last_pods[job["uid"]] = max(last_pods.get(job["uid"], ""), pod["metadata"]["creationTimestamp"])

    async def _follow(self, query, handle):
        """One watch has all of a kind's changes in order, so each step is a state that the cluster was in."""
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
