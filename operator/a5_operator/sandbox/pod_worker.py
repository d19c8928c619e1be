"""One pod on a simulated node, from admission to deletion."""

import asyncio
import contextlib
import os
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.kube import events, kinds
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import STRATEGIC_PATCH, ApiError, Client, ignoring, now
from a5_operator.sandbox import cdi, launch
from a5_operator.sandbox.control_plane import ControlPlane
from a5_operator.sandbox.device_manager import DeviceError, DeviceManager, Grant
from a5_operator.sandbox.dra_manager import DRAManager
from a5_operator.sandbox.plugin_watcher import PluginError
from a5_operator.sandbox.processes import Child, Container

_RETRY_SECONDS = 0.4
_PROBE_SECONDS = 0.1
_PROBE_TIMEOUT = aiohttp.ClientTimeout(1)
_RESTARTING = {"waiting": {"reason": "CrashLoopBackOff"}}


@dataclass(frozen=True)
class Start:
    """A container that is about to start."""

    pod: Json
    container: str
    launch: launch.Launch
    grant: Grant | None
    plugin_was_asked: bool


OnStart = Callable[[Start], launch.Launch]
"""A hook that is called at every container start, and returns what to run."""


@dataclass(frozen=True)
class Runtime:
    """What all simulated nodes share."""

    client: Client
    events: events.Recorder
    control_plane: ControlPlane
    pod_directory: Path
    path: str
    """The containers' PATH."""
    on_start: OnStart | None = None

    def log_of(self, uid: str, container: str) -> Path:
        return self.pod_directory / uid / f"{container}.log"


class PodWorker:
    def __init__(
        self, pod: Json, ip: str, host_ip: str, runtime: Runtime, host: Path, devices: DeviceManager, claims: DRAManager
    ) -> None:
        self.pod = pod
        self.ip = ip
        self._host_ip = host_ip
        self.uid: str = pod["metadata"]["uid"]
        self.children: dict[str, Child] = {}
        self.grants: dict[str, Grant] = {}
        self.cdi_edits: dict[str, cdi.Edits] = {}
        """What the runtime added to each container when it last created it."""
        self.forced_grace_seconds = 0
        self._runtime = runtime
        self._claims = claims
        self._has_sandbox = not pod["spec"].get("resourceClaims")
        self._changed = asyncio.Event()
        self._host = host
        self._devices = devices
        self._directory = runtime.pod_directory / self.uid
        self._deleted = asyncio.Event()
        self._vanished = asyncio.Event()
        self._stopping = asyncio.Event()
        self._reporting = asyncio.Lock()
        self._phase = "Pending"
        self._refusal: Json = {}
        self._started_at = now()
        waiting = {"waiting": {"reason": "ContainerCreating"}}
        self._statuses: dict[str, Json] = {
            found["name"]: {"name": found["name"], "image": found["image"], "imageID": "", "restartCount": 0}
            | {"ready": False, "state": waiting}
            for found in (*self._init_containers, *self._containers)
        }

    @property
    def _init_containers(self) -> list[Json]:
        return list(self.pod["spec"].get("initContainers", ()))

    @property
    def _containers(self) -> list[Json]:
        return list(self.pod["spec"]["containers"])

    @property
    def ready(self) -> bool:
        return all(self._statuses[container["name"]]["ready"] for container in self._containers)

    def update(self, pod: Json | None) -> None:
        if pod is None:
            # After a forced deletion the devices are given out again while the processes may still run.
            self._devices.release(self.uid)
            self._vanished.set()
        else:
            if _synced_fields(pod) != _synced_fields(self.pod):
                self._changed.set()
            self.pod = pod
        if pod is None or pod["metadata"].get("deletionTimestamp"):
            self._deleted.set()
            self._changed.set()
            self._stopping.set()

    async def admit(self) -> None:
        try:
            if not self._stopping.is_set():
                self.grants = await self._devices.admit(self.pod)
        except DeviceError as error:
            self._reject(str(error))

    def admit_again(self) -> None:
        """Admits the pod as a restarted kubelet does before plugins register: only running containers keep NPUs."""
        self._changed.set()
        running = {name for name, child in self.children.items() if child.running}
        if self._phase in ("Pending", "Running") and not running.issuperset(self.grants):
            self._reject("no healthy devices present")

    def _reject(self, cause: str) -> None:
        self._refusal = {"reason": "UnexpectedAdmissionError", "message": f"Pod was rejected: {cause}"}
        self._stopping.set()

    async def run(self) -> None:
        on_host = self._host / "var/lib/kubelet/pods" / self.uid
        on_host.mkdir(parents=True, exist_ok=True)
        sweep = asyncio.create_task(self._sweep_claims())
        try:
            succeeded = not self._refusal and await self._prepare_claims() and await self._run_containers()
        finally:
            sweep.cancel()
            for child in self.children.values():
                await child.stop()
        await self._unprepare_claims()
        shutil.rmtree(on_host, ignore_errors=True)
        self._devices.release(self.uid)
        self._phase = "Succeeded" if succeeded else "Failed"
        # Like kubelet, it repeats a last status that is refused, and lets the pod go only once that is stored.
        backoff = Backoff(_RETRY_SECONDS, _RETRY_SECONDS)
        while not await self._try_to_report():
            await backoff.wait()
        await self._deleted.wait()
        with contextlib.suppress(ApiError):
            await self._runtime.client.delete(self._path(), self.uid, gracePeriodSeconds=0)

    async def _prepare_claims(self) -> bool:
        """Returns False if the pod was deleted first. As with kubelet, a deletion waits for a call in progress."""
        if not self._has_sandbox:
            await self._try_to_report()
        while not self._has_sandbox and not self._stopping.is_set():
            self._changed.clear()
            try:
                await self._claims.prepare(self.pod)
                self._has_sandbox = True
            except PluginError as error:
                self._warn("FailedPrepareDynamicResources", f"Failed to prepare dynamic resources: {error}")
                # Kubelet counts this sync as a success, so only the periodic one or a change to the pod follows it.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), self._claims.retry_seconds * random.uniform(1, 1.5))
        return self._has_sandbox

    async def _sweep_claims(self) -> None:
        """Every minute, kubelet unprepares the claims of force-deleted pods that still run. Here it does so at once."""
        await self._vanished.wait()
        if any(child.running for child in self.children.values()):
            with contextlib.suppress(PluginError):
                await self._claims.unprepare(self.uid)

    async def _unprepare_claims(self) -> None:
        """The pod gets no final phase before this is done, so it cannot end while its driver is away."""
        while True:
            with contextlib.suppress(PluginError):
                return await self._claims.unprepare(self.uid)
            await self._try_to_report()
            await asyncio.sleep(self._claims.unprepare_retry_seconds)

    def _warn(self, reason: str, message: str) -> None:
        self._runtime.events.record(self.pod | {"apiVersion": "v1", "kind": "Pod"}, reason, message, warning=True)

    async def _run_containers(self) -> bool:
        self._directory.mkdir(parents=True)
        for container in self._init_containers:
            if not await self._run_container(container, until_success=True):
                return False
        return all(await asyncio.gather(*map(self._run_container, self._containers)))

    async def _run_container(self, container: Json, until_success: bool = False) -> bool:
        status, policy = self._statuses[container["name"]], self.pod["spec"]["restartPolicy"]
        backoff = Backoff(_RETRY_SECONDS, _RETRY_SECONDS)
        while child := await self._start(container):
            if not until_success:
                self._phase = "Running"
            code = await self._supervise(container, child)
            reason = "Error" if code else "Completed"
            status |= {
                "ready": False,
                "state": {"terminated": {"exitCode": code, "reason": reason, "finishedAt": now()}},
            }
            if policy == "Never" or self._stopping.is_set() or (code == 0 and (until_success or policy == "OnFailure")):
                return code == 0
            status |= {"lastState": status["state"], "state": _RESTARTING}
            await self._report()
            await backoff.wait()
        return False

    async def _start(self, container: Json) -> Child | None:
        """Starts the container, or returns None if the pod was deleted or rejected first.

        As with kubelet, a deletion waits for a PreStartContainer call that is in progress.
        """
        name, grant = container["name"], self.grants.get(container["name"])
        backoff = Backoff(_RETRY_SECONDS, _RETRY_SECONDS)
        while not self._stopping.is_set():
            try:
                prepared = await self._prepare(container, grant)
                if self._stopping.is_set():
                    break
                asked = grant is not None and await self._devices.pre_start(grant)
            except (DeviceError, UserError, OSError) as error:
                reason = "CreateContainerError" if isinstance(error, cdi.CDIError) else "CreateContainerConfigError"
                waiting = {"reason": reason, "message": str(error)}
                if self._statuses[name]["state"] != {"waiting": waiting}:
                    self._warn("Failed", f"Error: {error}")
                self._statuses[name]["state"] = {"waiting": waiting}
                await self._report()
                await backoff.wait()
                continue
            if self._runtime.on_start:
                prepared = self._runtime.on_start(Start(self.pod, name, prepared, grant, asked))
            self.children[name] = Container(prepared.command, self._runtime.log_of(self.uid, name), prepared.env)
            return self.children[name]
        return None

    async def _prepare(self, container: Json, grant: Grant | None) -> launch.Launch:
        client, metadata = self._runtime.client, self.pod["metadata"]
        kubeconfig = self._directory / "kubeconfig"
        if not kubeconfig.exists():
            user = {"token": await launch.bound_token(client, self.pod)}
            self._runtime.control_plane.write_kubeconfig(kubeconfig, user, metadata["namespace"])
        env = {"PATH": self._runtime.path, "HOME": str(self._directory), "KUBECONFIG": str(kubeconfig)}
        # No container dials beyond this machine, and loading its authorities costs each a5ctl a tenth of a second.
        env["SSL_CERT_FILE"] = os.devnull
        volumes = await launch.make_volumes(client, self.pod, self._directory, self._host)
        pod = self.pod | {"status": {"podIP": self.ip, "hostIP": self._host_ip}}
        injected = self.cdi_edits[container["name"]] = cdi.resolve(
            self._claims.cdi_names(self.pod, container), self._host
        )
        return launch.launch(pod, container, grant, injected, volumes, self._host, env | {"HOSTNAME": metadata["name"]})

    async def _supervise(self, container: Json, child: Child) -> int:
        status = self._statuses[container["name"]]
        status["state"] = {"running": {"startedAt": now()}}
        status["restartCount"] += "lastState" in status
        while child.running and not self._stopping.is_set() and not await self._answers(container):
            await asyncio.sleep(_PROBE_SECONDS)
        status["ready"] = child.running
        await self._report()
        ends = [asyncio.create_task(child.wait()), asyncio.create_task(self._stopping.wait())]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for end in ends:
                end.cancel()
        return await child.stop(self._grace_seconds())

    def _grace_seconds(self) -> int:
        if not self._deleted.is_set():
            return 0
        after_force = min(self.pod["spec"].get("terminationGracePeriodSeconds", 0), self.forced_grace_seconds)
        return int(self.pod["metadata"].get("deletionGracePeriodSeconds") or after_force)

    async def _answers(self, container: Json) -> bool:
        """Of all probes, only the first success of a TCP or HTTP readiness probe is simulated."""
        probe = container.get("readinessProbe", {})
        if (target := probe.get("tcpSocket") or probe.get("httpGet")) is None:
            return True
        names = {found.get("name"): found["containerPort"] for found in container.get("ports", ())}
        port = names.get(target["port"], target["port"])
        with contextlib.suppress(OSError, aiohttp.ClientError):
            if "tcpSocket" in probe:
                (await asyncio.open_connection(self.ip, port))[1].close()
                return True
            url = f"http://{self.ip}:{port}/{target['path'].lstrip('/')}"
            async with aiohttp.request("GET", url, allow_redirects=False, timeout=_PROBE_TIMEOUT) as response:
                return response.ok
        return False

    async def _try_to_report(self) -> bool:
        with contextlib.suppress(ApiError):
            await self._report()
            return True
        return False

    async def _report(self) -> None:
        async with self._reporting:
            ready = {"type": "Ready", "status": str(self.ready), "lastTransitionTime": now()}
            status = self._refusal | {
                "phase": self._phase,
                "startTime": self._started_at,
                "hostIP": self._host_ip,
                "podIP": self.ip if self._has_sandbox else None,
                "conditions": [ready],
                "initContainerStatuses": [self._statuses[found["name"]] for found in self._init_containers],
                "containerStatuses": [self._statuses[found["name"]] for found in self._containers],
            }
            # 409 and 422 say that another pod has taken the name.
            with ignoring(404, 409, 422):
                patch = {"metadata": {"uid": self.uid}, "status": status}
                await self._runtime.client.patch(self._path("status"), patch, STRATEGIC_PATCH)

    def _path(self, subresource: str | None = None) -> str:
        return kinds.POD.path(self.pod["metadata"]["namespace"], self.pod["metadata"]["name"], subresource)


def _synced_fields(pod: Json) -> object:
    """A change to these makes kubelet sync the pod at once. A change to its status does not."""
    return pod["spec"], pod["metadata"].get("labels"), pod["metadata"].get("annotations")
