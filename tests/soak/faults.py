"""Each fault is a coroutine that strikes, lasts a while, mends, and says whether it took effect."""

import asyncio
import contextlib
import functools
import json
import resource
import signal
import time

import psutil

from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, now
from a5_operator.sandbox import launch
from tests.soak.proxy import Trap
from tests.soak.rig import LEASE_SECONDS
from tests.soak.users import BYSTANDER, NAMESPACE

_TRAP_SECONDS = 4


async def within(seconds, holds):
    deadline = time.monotonic() + seconds
    while not holds() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return bool(holds())


class Faults:
    def __init__(self, rig, users):
        self._rig = rig
        self._users = users
        self._busy = set()
        self.lasting = None
        """The node whose NPU stays broken through the next quiet spell."""
        trap = {kind: functools.partial(self._trap, kind) for kind in _TRAPS}
        self.kinds = {
            # With how many of a hundred faults are of the kind.
            "429": (14, trap["429"]),
            "500": (14, trap["500"]),
            "500 after the write": (13, trap["500 after the write"]),
            "no answer to a write": (8, trap["no answer to a write"]),
            "expired watch": (11, trap["expired watch"]),
            "silent watch": (5, trap["silent watch"]),
            "token rotated": (7, self._rotate_token),
            "container killed": (4, self._kill_container),
            "NPU failed": (5, self._fail_npu),
            "node failed": (2, self._fail_node),
            "kubelet restarted": (4, self._restart_kubelet),
            "disk full": (3, self._fill_disk),
            "agent killed": (3, functools.partial(self._kill, "agent")),
            "agent frozen": (2, functools.partial(self._freeze, "agent")),
            "operator killed": (2, functools.partial(self._kill, "operator")),
            "operator frozen": (2, functools.partial(self._freeze, "operator")),
            "API server restarted": (1, self._restart_api),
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
        names = await self._victims(role)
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
            child
            for worker in self._rig.sandbox.workers()
            if worker.pod["metadata"]["namespace"] == NAMESPACE and worker.pod["spec"]["restartPolicy"] == "Always"
            if worker.pod["metadata"]["labels"]["soak"] != BYSTANDER and node in (None, worker.pod["spec"]["nodeName"])
            for child in worker.children.values()
            if child.running
        ]
        return bool(children) and await random.choice(children).stop() == 128 + signal.SIGKILL

    async def _restart_kubelet(self, random):
        with self._one_of("signal", await self._victims("agent"), random) as agent:
            if agent is None:
                return False
            kubelet = self._rig.sandbox.kubelets[agent.removeprefix("agent ")]
            before = kubelet.devices.registrations
            # The agent is slow to register again, so that a container restarts in kubelet's gap.
            slow = asyncio.create_task(self._frozen(agent, random.uniform(0.3, 1.5)))
            await kubelet.restart()
            await self._kill_container(random, kubelet.name)
            await slow
            return await within(3 * _TRAP_SECONDS, lambda: kubelet.devices.registrations > before)

    async def _fail_npu(self, random):
        rig = self._rig
        with self._one_of("NPU", rig.hardware.keys() - {self.lasting}, random) as node:
            if node is None:
                return False
            npu, devices = random.randrange(8), rig.sandbox.kubelets[node].devices
            was_healthy = f"npu-{npu}" in devices.healthy
            rig.break_npus(node, {npu})
            noticed = await within(_TRAP_SECONDS, lambda: devices.healthy and f"npu-{npu}" not in devices.healthy)
            await asyncio.sleep(random.uniform(0, 3))
            if self.lasting is None and random.random() < 0.4:
                self.lasting = node
            else:
                rig.break_npus(node, set())
            return was_healthy and noticed

    def mend(self):
        if self.lasting is not None:
            self._rig.break_npus(self.lasting, set())
        self.lasting = None

    async def _fail_node(self, random):
        with self._one_of("signal", await self._victims("agent"), random) as agent:
            if agent is None:
                return False
            node = agent.removeprefix("agent ")
            with self._rig.sandbox.kubelets[node].cut_off():
                await self._set_ready(node, "Unknown")
                await self._frozen(agent, random.uniform(2, 5))
                await self._set_ready(node, "True")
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
            workers = rig.sandbox.kubelets[node].workers

            def hurt():
                return {uid for uid, worker in workers.items() if "File too large" in json.dumps(worker.pod["status"])}

            before, limits = hurt(), resource.prlimit(child.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
            try:
                # So that there is something to write.
                if not await self._kill_container(random, node):
                    with contextlib.suppress(ApiError):  # The API server may be starting.
                        await self._users.unlabelled(node)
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
