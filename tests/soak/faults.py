"""Each fault is a coroutine that strikes, lasts a while, mends, and says whether it took effect."""

import asyncio
import contextlib
import functools
import json
import resource
import signal
import time
from collections import Counter

import psutil

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, now
from a5_operator.sandbox import launch
from tests.soak import checker, recovery
from tests.soak.holders import CLAIM, PLUGIN, SHARE
from tests.soak.proxy import Trap
from tests.soak.rig import LEASE_SECONDS
from tests.soak.users import BYSTANDER, NAMESPACE

_TRAP_SECONDS = 4
_OTHER = {PLUGIN: CLAIM, CLAIM: PLUGIN}
_MID_RESTART = ("Saving", "Freezing", "Stopping", "Stopped")


async def within(seconds, holds, step=0.05):
    deadline = time.monotonic() + seconds
    while not holds() and time.monotonic() < deadline:
        await asyncio.sleep(step)
    return bool(holds())


def _through(pod):
    if pod["spec"].get("resourceClaims"):
        return CLAIM
    return SHARE if keys.SHARED_RESOURCE in pod["spec"]["containers"][0]["resources"]["limits"] else PLUGIN


def _is_empty(directory):
    with contextlib.suppress(FileNotFoundError):
        return not any(directory.iterdir())
    return False


class Faults:
    def __init__(self, rig, users):
        self._rig = rig
        self._users = users
        self._busy = set()
        self.lasting = None
        """The node whose NPU stays broken through the next quiet spell."""
        self.mid_restart = Counter()
        """The kills in mid-restart, by who was killed and the attempt's state."""
        trap = {kind: functools.partial(self._trap, kind) for kind in _TRAPS}
        self.kinds = {
            # Each kind has its weight.
            "429": (10, trap["429"]),
            "500": (10, trap["500"]),
            "500 after the write": (10, trap["500 after the write"]),
            "no answer to a write": (7, trap["no answer to a write"]),
            "expired watch": (8, trap["expired watch"]),
            "silent watch": (5, trap["silent watch"]),
            "token rotated": (5, self._rotate_token),
            "container killed": (4, self._kill_container),
            "NPU failed": (5, self._fail_npu),
            "node failed": (2, self._fail_node),
            "kubelet restarted": (4, self._restart_kubelet),
            "disk full": (3, self._fill_disk),
            "agent killed": (3, functools.partial(self._kill, "agent")),
            "agent frozen": (2, functools.partial(self._freeze, "agent")),
            "operator killed": (1, functools.partial(self._kill, "operator")),
            "operator frozen": (2, functools.partial(self._freeze, "operator")),
            "API server restarted": (1, self._restart_api),
            "rank crashed": (5, functools.partial(self._order, "crash")),
            "rank hung": (2, functools.partial(self._order, "hang")),
            "pod evicted": (3, self._evict_pod),
            "working pod deleted": (4, self._delete_pod),
            "node drained": (3, self._drain_node),
            "agent killed in mid-restart": (3, functools.partial(self._kill_in_mid_restart, "agent")),
            "operator killed in mid-restart": (2, functools.partial(self._kill_in_mid_restart, "operator")),
            "interface flipped": (4, self._flip_interface),
            "shared NPUs changed": (5, self._change_shared),
            "ResourceSlice deleted": (3, self._delete_slice),
            "CDI directory emptied": (3, self._empty_cdi_directory),
            "share mode cleared": (3, self._clear_share_mode),
        }

    @contextlib.contextmanager
    def _one_of(self, purpose, names, random):
        """One that no fault of the same purpose has now, or None."""
        free = [name for name in sorted(names) if (purpose, name) not in self._busy]
        name = random.choice(free) if free else None
        self._busy.add((purpose, name))
        try:
            yield name
        finally:
            self._busy.discard((purpose, name))

    async def _trap(self, kind, random):
        role = random.choice(("operator", "operator", "agent"))
        # Renewals would otherwise spring most traps.
        leases, reads = random.random() < 0.1, "watch" in kind or random.random() < 0.5

        def wants(process, request):
            is_wanted = (leases or "/leases" not in request.path) and (reads or request.method != "GET")
            return process.startswith(role) and is_wanted

        trap = Trap(kind, wants, random.choice(_TRAPS[kind]))
        self._rig.proxy.traps.append(trap)
        await within(_TRAP_SECONDS, lambda: not trap.times)
        self._rig.proxy.traps.remove(trap)
        return trap.sprung.is_set()

    async def _rotate_token(self, random):
        rig = self._rig
        with self._one_of("token", rig.processes(), random) as name:
            if name is None:
                return False
            token = await launch.bound_token(rig.client, rig.processes()[name].pod)
            rig.give_token(name, token)
            return await within(2 * _TRAP_SECONDS, lambda: token in rig.proxy.used)

    async def _victims(self, role):
        """Of the operator's replicas, the one that writes."""
        names = [name for name in self._rig.processes() if name.startswith(role)]
        lease = await self._rig.client.get(kinds.LEASE, "a5-operator", "a5-operator") if role == "operator" else None
        holder = (lease or {}).get("spec", {}).get("holderIdentity", "").partition("_")[0]
        return [name for name in names if name.endswith(f" {holder}")] or names

    async def _kill(self, role, random):
        return await self._kill_one_of(await self._victims(role), random)

    async def _kill_one_of(self, names, random):
        with self._one_of("signal", names, random) as name:
            child = name and self._rig.child(name)
            return bool(child) and child.running and await child.stop() == 128 + signal.SIGKILL

    async def _freeze(self, role, random):
        names = await self._victims(role)
        with self._one_of("signal", names, random) as name:
            return name is not None and await self._frozen(name, LEASE_SECONDS * random.uniform(0.3, 1.6))

    async def _frozen(self, name, seconds):
        child = self._rig.child(name)
        child.send(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
            return child.running and psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
        finally:
            child.send(signal.SIGCONT)

    async def _restart_api(self, random):
        with self._one_of("server", ["API"], random) as name:
            if name is not None:
                await self._rig.sandbox.control_plane.restart_api(self._rig.client)
            return name is not None

    async def _kill_container(self, random, node=None):
        """Of a kind that kubelet starts again, and so asks the hold again."""
        children = [
            (worker.pod, child)
            for worker in self._rig.sandbox.workers()
            if worker.pod["metadata"]["namespace"] == NAMESPACE and worker.pod["spec"]["restartPolicy"] == "Always"
            if worker.pod["metadata"]["labels"]["soak"] != BYSTANDER and node in (None, worker.pod["spec"]["nodeName"])
            for child in worker.children.values()
            if child.running
        ]
        if not children:
            return False
        pod, child = random.choice(children)
        self._rig.account_of(pod).kills += 1
        return await child.stop() == 128 + signal.SIGKILL

    def _working(self, setting=None):
        """The commands that are at work in a pod with this annotation, each with its pod."""
        pods = {worker.uid: worker.pod for worker in self._rig.sandbox.workers()}
        return [
            (command, pod)
            for command in self._rig.journal.live()
            if (pod := pods.get(command.process.uid)) and not command.marks
            if not pod["metadata"].get("deletionTimestamp") and setting in (None, *pod["metadata"]["annotations"])
            if command.process.attempt is None or self._attempt_of(command)[1] == "Running"
        ]

    def _attempt_of(self, command):
        """The job's RankTable and the state of the command's attempt, while the table lists its pod and attempt."""
        for table in self._rig.tables.values():
            status = table.get("status", {})
            is_listed = any(uid == command.process.uid for uid, _, _ in checker.allocations_of(status))
            if is_listed and (attempt := status.get("attempt")) and attempt["number"] == command.process.attempt:
                return table, attempt["state"]
        return None, None

    async def _pick(self, random, setting=None):
        await within(_TRAP_SECONDS, lambda: self._working(setting), step=0.2)
        return random.choice(self._working(setting) or [(None, None)])

    async def _order(self, what, random):
        command, _ = await self._pick(random, keys.HANG_TIMEOUT if what == "hang" else None)
        if command is None:
            return False
        self._rig.journal.order(command, what)
        return await within(1, lambda: self._rig.journal.has(command, {"crash": "crashed", "hang": "hung"}[what]))

    async def _evict_pod(self, random):
        command, pod = await self._pick(random)
        return command is not None and await self._evict(pod)

    async def _delete_pod(self, random):
        """Unlike an eviction, this sets no condition by which the operator would excuse the pod."""
        command, pod = await self._pick(random)
        if command is None:
            return False
        # Only the exit code of a Job's pod without a supervisor could be taken for a success.
        of_jobs = [each for found, each in self._working() if found.process.attempt is None]
        pod = random.choice([each for each in of_jobs if "job-name" in each["metadata"]["labels"]] or [pod])
        self._rig.account_of(pod).not_ours.add(uid := pod["metadata"]["uid"])
        with contextlib.suppress(ApiError):
            return bool(await self._rig.client.delete(kinds.POD.path(NAMESPACE, pod["metadata"]["name"]), uid))
        return False

    async def _evict(self, pod):
        name, options = pod["metadata"]["name"], {"preconditions": {"uid": pod["metadata"]["uid"]}}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, "deleteOptions": options}
        self._rig.account_of(pod).evicted.add(pod["metadata"]["uid"])
        with contextlib.suppress(ApiError):  # The pod may be gone.
            await self._rig.client.request("POST", kinds.POD.path(NAMESPACE, name, "eviction"), eviction)
            return True
        return False

    async def _drain_node(self, random):
        """It spares the bystander. Commands that restart in place are slow to die, so a replacement may come first."""
        await self._pick(random)
        with self._one_of("drain", {command.process.node for command, _ in self._working()}, random) as node:
            if node is None:
                return False
            path, evicted = kinds.NODE.path(None, node), []
            await self._rig.client.patch(path, {"spec": {"unschedulable": True}})
            for command, pod in self._working():
                if command.process.node == node:
                    if command.process.attempt is not None:
                        self._rig.journal.order(command, "linger")
                    evicted.append(await self._evict(pod))
            await asyncio.sleep(random.uniform(1, 4))
            await self._rig.client.patch(path, {"spec": {"unschedulable": None}})
            return any(evicted)

    async def _kill_in_mid_restart(self, role, random):
        """Interrupts a job that restarts in place, and kills the leader or one of the job's agents as that goes on."""
        command, pod = await self._pick(random, keys.RESTART)
        if command is None:
            return False
        settings = pod["metadata"]["annotations"]
        cause = random.choice(["crash", "eviction", *["hang"] * (keys.HANG_TIMEOUT in settings)])
        if cause == "eviction":
            await self._evict(pod)
        else:
            self._rig.journal.order(command, cause)
        states = _MID_RESTART[-1:] if cause == "eviction" and random.random() < 0.3 else _MID_RESTART
        await within(2 * _TRAP_SECONDS, lambda: self._attempt_of(command)[1] in (None, *states), step=0.02)
        names = await self._victims(role)
        table, state = self._attempt_of(command)
        if state not in _MID_RESTART:
            return False
        if role == "agent":
            names = {f"agent {node}" for _, node, _ in checker.allocations_of(table["status"])}
        if not await self._kill_one_of(names, random):
            return False
        # The watch may have been behind, so the kill counts only if the restart is still not over.
        after = await self._rig.client.get(kinds.RANK_TABLE, table["metadata"]["name"], NAMESPACE) or {}
        attempt = after.get("status", {}).get("attempt") or {}
        in_time = attempt.get("number") == command.process.attempt and attempt["state"] in _MID_RESTART
        self.mid_restart.update([f"{role}, {state}"] * in_time)
        return in_time

    async def _restart_kubelet(self, random):
        with self._one_of("signal", await self._victims("agent"), random) as agent:
            if agent is None:
                return False
            kubelet = self._rig.sandbox.kubelets[agent.removeprefix("agent ")]
            # On a DRA node, only the plugin watcher has a registration to wait for.
            manager = kubelet.devices if kubelet.devices.healthy else kubelet.plugins
            before = manager.registrations
            # The agent is slow to register again, so that a container restarts in kubelet's gap.
            slow = asyncio.create_task(self._frozen(agent, random.uniform(0.3, 1.5)))
            await kubelet.restart()
            await self._kill_container(random, kubelet.name)
            await slow
            return await within(3 * _TRAP_SECONDS, lambda: manager.registrations > before)

    async def _fail_npu(self, random):
        rig = self._rig
        with self._one_of("NPU", rig.machines.keys() - {self.lasting}, random) as node:
            if node is None:
                return False
            machine = rig.machines[node]
            npu = random.choice([*range(8), *sorted(machine.to_share)])

            def is_healthy():
                npus = rig.npu_nodes[node]["status"]["npus"]
                is_offered = npu in {*machine.offered_to_kubelet(), *rig.in_slices(node)}
                return is_offered or any(each["physicalId"] == npu and each["health"] == "Healthy" for each in npus)

            was_healthy, was_shared = is_healthy(), npu in machine.in_share_mode()
            machine.break_npus({npu})
            noticed = await within(_TRAP_SECONDS, lambda: not is_healthy())
            await asyncio.sleep(random.uniform(0, 3))
            if self.lasting is None and random.random() < 0.4:
                self.lasting = node
            else:
                machine.break_npus(set())
            rig.counts["shared NPUs failed"] += was_healthy and noticed and was_shared
            return was_healthy and noticed

    async def mend(self):
        """Also calls off each switch that still waits, so that the next round has nodes to work with."""
        rig = self._rig
        if self.lasting is not None:
            rig.machines[self.lasting].break_npus(set())
        self.lasting = None
        for name, machine in rig.machines.items():
            if self._interface(name) == "None":
                rig.counts["switches that waited for a holder through a quiet period"] += 1
                await rig.choose_interface(machine, _OTHER[machine.chosen])

    def _interface(self, node):
        return self._rig.npu_nodes[node]["status"].get("interface")

    def _pods_on(self, node, through):
        return [
            worker.pod
            for worker in self._rig.machines[node].kubelet.workers.values()
            if worker.pod["metadata"]["namespace"] == NAMESPACE
            and worker.pod["metadata"]["labels"]["soak"] != BYSTANDER
            if worker.pod["status"]["phase"] in ("Pending", "Running") and _through(worker.pod) in through
        ]

    async def _hurry(self, pods, random):
        """An impatient administrator evicts the pods that a change waits for, or deletes them by force."""
        by_force = random.random() < 0.5
        for pod in pods:
            with contextlib.suppress(ApiError):  # The pod may be gone.
                await (self._users.remove(pod, 0) if by_force else self._evict(pod))

    async def _flip_interface(self, random):
        """The node is of the interface that has more, so that both have room for jobs."""
        rig = self._rig
        nodes = Counter(machine.chosen for machine in rig.machines.values())
        spare = [name for name, machine in rig.machines.items() if nodes[machine.chosen] == max(nodes.values())]
        with self._one_of("interface", spare, random) as node:
            if node is None:
                return False
            machine = rig.machines[node]

            def said():
                return checker.condition(rig.npu_nodes[node], "InterfaceReady")

            old, before = machine.chosen, said()
            await rig.choose_interface(machine, _OTHER[old])
            goal = ("through {}.", "changes to {} ")
            words = [each.format("DRA" if old == PLUGIN else "the device plugin") for each in goal]
            noticed = await within(_TRAP_SECONDS, lambda: said() != before and any(w in said()[1] for w in words))
            if random.random() < 0.8:
                await self._hurry(self._pods_on(node, [old]), random)
            return noticed

    async def _change_shared(self, random):
        rig = self._rig
        # At most two nodes share, so that there is room for pods of 8 NPUs.
        sharing = {name for name, machine in rig.machines.items() if machine.to_share}
        with self._one_of("sharing", sharing if len(sharing) > 1 else rig.machines, random) as node:
            if node is None:
                return False
            machine = rig.machines[node]

            def said():
                return checker.condition(rig.npu_nodes[node], "SharingReady")

            count = random.choice((0, 1, 2) if len(sharing) > 1 else (1, 2))
            before = said()
            await rig.choose_shared(
                machine, random.sample([npu for npu in range(8) if {npu} != machine.to_share], count)
            )
            noticed = await within(_TRAP_SECONDS, lambda: said() != before)
            if random.random() < 0.6:
                named = (
                    pod for pod in self._pods_on(node, [PLUGIN, CLAIM, SHARE]) if pod["metadata"]["name"] in said()[1]
                )
                await self._hurry(list(named), random)
            return noticed

    async def _delete_slice(self, random):
        rig = self._rig
        if not (slices := [body for node in rig.machines for body in rig.slices_of(node)]):
            return False
        metadata = random.choice(slices)["metadata"]
        with contextlib.suppress(ApiError):  # Kubelet may have been first.
            return bool(await rig.client.delete(kinds.RESOURCE_SLICE.path(name=metadata["name"]), metadata["uid"]))
        return False

    async def _empty_cdi_directory(self, random):
        """A container then has to restart, which it can only once its file is back."""
        if not (machines := [machine for machine in self._rig.machines.values() if machine.cdi_files()]):
            return False
        machine = random.choice(machines)
        for file in (files := machine.cdi_files()):
            file.unlink(missing_ok=True)
        await self._kill_container(random, machine.name)
        return bool(files)

    async def _clear_share_mode(self, random):
        """A reboot does this. A share then starts, perhaps before the agent's next poll."""
        if not (machines := [machine for machine in self._rig.machines.values() if machine.in_share_mode()]):
            return False
        machine = random.choice(machines)
        machine.mode_cleared_at = time.monotonic()
        for file in (files := list(machine.share_mode_directory.iterdir())):
            file.unlink(missing_ok=True)
        await asyncio.sleep(random.uniform(0, 1.5))
        with contextlib.suppress(ApiError):  # The API server may restart between the write and its answer.
            await self._users.unlabelled(SHARE)
        return bool(files)

    async def _fail_node(self, random):
        with self._one_of("signal", await self._victims("agent"), random) as agent:
            if agent is None:
                return False
            node = agent.removeprefix("agent ")
            with self._rig.sandbox.kubelets[node].cut_off():
                self._rig.outages.append(outage := recovery.Outage(node, time.monotonic()))
                await self._set_ready(node, "Unknown")
                await self._frozen(agent, random.uniform(2, 5))
                await self._set_ready(node, "True")
                outage.ended = time.monotonic()
            return True

    async def _set_ready(self, node, status):
        condition = {"type": "Ready", "status": status, "lastTransitionTime": now()}
        await self._rig.client.patch(kinds.NODE.path(None, node, "status"), {"status": {"conditions": [condition]}})

    async def _fill_disk(self, random):
        """No file of the agent's may grow, so each write fails, with EFBIG where a full disk gives ENOSPC."""
        rig = self._rig
        with self._one_of("disk", await self._victims("agent"), random) as agent:
            if agent is None or not (child := rig.child(agent)).running:
                return False
            node = agent.removeprefix("agent ")
            machine = rig.machines[node]

            def hurt():
                workers = machine.kubelet.workers.items()
                pods = {uid for uid, worker in workers if "File too large" in json.dumps(worker.pod["status"])}
                # The status of a pod on a claim shows nothing, but the agent leaves the claim's directory empty.
                return pods | set(filter(_is_empty, machine.allocation_directories()))

            before, limits = hurt(), resource.prlimit(child.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
            try:
                # So that there is something to write.
                if machine.chosen == CLAIM or not await self._kill_container(random, node):
                    with contextlib.suppress(ApiError):  # The API server may be starting.
                        await self._users.unlabelled(machine.chosen, node)
                await asyncio.sleep(random.uniform(0, 2))
                return await within(_TRAP_SECONDS, lambda: hurt() - before)
            finally:
                if child.running:
                    resource.prlimit(child.pid, resource.RLIMIT_FSIZE, limits)


# How many requests or events in a row one fault may spoil.
_TRAPS = {
    "429": (1, 1, 3),
    "500": (1, 1, 3),
    "500 after the write": (1, 1, 2),
    "no answer to a write": (1,),
    "expired watch": (1,),
    "silent watch": (1,),
}
