"""Puts a scenario on the sandbox, and asks the operator and kube-scheduler where its pods go."""

import asyncio
import contextlib
import copy
import itertools
import re
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.kube import informer, kinds, parallel
from a5_operator.kube.client import Query
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.kinds import Kind
from a5_operator.sandbox import waiting
from tests.differential import scenario as scenarios
from tests.differential.scenario import HOME

_NAMESPACE = Kind("v1", "namespaces")
_VOLUME, _CLAIM = Kind("v1", "persistentvolumes"), Kind("v1", "persistentvolumeclaims")
_CLASS = Kind("storage.k8s.io/v1", "storageclasses")
_DEVICE_CLASS, _DEVICE_CLAIM = (Kind("resource.k8s.io/v1", plural) for plural in ("deviceclasses", "resourceclaims"))
_NO_DEVICE = "differential-no-device"
_ON_ITS_WAY = (None, "WaitingForPods", "WaitingForGates", "WaitingForScheduler", "WaitingForNPUs", "Published")
_SECONDS = 60
_BIND_SECONDS = 15
_NUDGE_SECONDS = 0.3


class Answer(NamedTuple):
    """What the operator did with a gang."""

    pins: list | None
    """The node that each pod was pinned to, or None if the gang was refused."""
    unbound: list
    """The scheduler's message for each released pod that did not bind."""
    message: str


def _scheduled(pod):
    conditions = pod.get("status", {}).get("conditions", ())
    return next((found for found in conditions if found["type"] == "PodScheduled"), {})


def _is_gated(pod):
    return bool(pod["spec"].get("schedulingGates"))


class Stage:
    """One scenario at a time has the whole cluster, since topology spread and pod affinity see every node."""

    def __init__(self, client):
        self._client = client
        self._changed = asyncio.Event()
        self._numbers = itertools.count()
        self._other_nodes = 0
        self._watches = []
        self._pods, self._tables = self._informer(kinds.POD, HOME), self._informer(kinds.RANK_TABLE, HOME)
        self._volumes, self._claims = self._informer(_VOLUME), self._informer(_CLAIM, HOME)

    def _informer(self, kind, namespace=None):
        made = Informer(Query(kind, namespace), informer.raw, lambda *_: self._changed.set())
        self._watches.append(asyncio.create_task(made.run(self._client)))
        return made

    async def __aenter__(self):
        client = self._client
        for name, labels in scenarios.NAMESPACES.items():
            await client.create(_NAMESPACE, {"metadata": {"name": name, "labels": labels}})
        for name in scenarios.NAMESPACES:
            await waiting.until(lambda name=name: client.get(Kind("v1", "serviceaccounts"), "default", name), name)
        await client.create(_DEVICE_CLASS, {"metadata": {"name": _NO_DEVICE}, "spec": {}})
        devices = {"requests": [{"name": "device", "exactly": {"deviceClassName": _NO_DEVICE}}]}
        metadata = {"name": _NO_DEVICE, "namespace": HOME}
        await client.create(_DEVICE_CLAIM, {"metadata": metadata, "spec": {"devices": devices}})
        self._other_nodes = len(await client.items(Query(kinds.NODE)))
        return self

    async def __aexit__(self, *_):
        for watch in self._watches:
            watch.cancel()
        await self._client.request("DELETE", _DEVICE_CLASS.path(name=_NO_DEVICE))
        for name in scenarios.NAMESPACES:
            await self._client.request("DELETE", _NAMESPACE.path(name=name))

    async def _until(self, condition, seconds):
        """Returns the condition's first true value, or its last one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
        return condition()

    # The cluster

    @contextlib.asynccontextmanager
    async def showing(self, scenario):
        try:
            await parallel.run([self._add_storage(scenario.storage), self._add_nodes_and_pods(scenario)])
            yield
        finally:
            await self._clear(scenario)

    async def _add_nodes_and_pods(self, scenario):
        async def add_npu_node(body):
            created = await self._client.create(kinds.NPU_NODE, body)
            await self._client.update(kinds.NPU_NODE, created | {"status": body["status"]}, "status")

        await parallel.run(map(add_npu_node, scenario.npu_nodes))
        await self._create(kinds.NODE, scenario.nodes)
        await parallel.run(map(self._add_resident, scenario.residents))

    async def _add_resident(self, resident):
        await self._client.create(kinds.POD, resident.pod)
        path = kinds.POD.path(*Key.of(resident.pod))
        # The label comes afterwards. The webhook would gate the pod, and its place would no longer be the seed's.
        if resident.labelled:
            await self._client.patch(path, {"metadata": {"labels": {keys.MANAGED: "true"}}})
        if resident.state == "terminating":
            await self._client.request("DELETE", path)
        elif resident.state == "finished":
            await self._client.patch(f"{path}/status", {"status": {"phase": "Succeeded"}})

    async def _add_storage(self, storage):
        classes, volumes, claims = (
            [body for body in storage if body["kind"] == kind]
            for kind in ("StorageClass", "PersistentVolume", "PersistentVolumeClaim")
        )
        await self._create(_CLASS, classes)
        await self._create(_VOLUME, volumes)
        await self._until_phase(self._volumes, volumes, "Available")
        await self._create(_CLAIM, claims)
        await self._until_phase(self._claims, [body for body in claims if "volumeName" in body["spec"]], "Bound")

    async def _until_phase(self, known, bodies, phase):
        def behind():
            return [key for key in map(Key.of, bodies) if known.get(key, {}).get("status", {}).get("phase") != phase]

        for attempt in range(int(_SECONDS / _NUDGE_SECONDS)):
            if await self._until(lambda: not behind(), _NUDGE_SECONDS):
                return
            # After a conflict, the volume controller looks at an object again only when it changes, or after 15 s.
            for key in behind():
                nudge = {"metadata": {"annotations": {"differential.test/nudge": str(attempt)}}}
                await self._client.patch(known.query.kind.path(*key), nudge)
        raise AssertionError(f"{behind()[0]} did not become {phase}.")

    async def _create(self, kind, bodies):
        async def create(body):
            await self._client.create(kind, body)

        await parallel.run(map(create, bodies))

    async def _delete(self, path, labels=""):
        await self._client.request("DELETE", path, {"gracePeriodSeconds": 0}, {"labelSelector": labels})

    async def _clear(self, scenario):
        namespaces = {HOME, *(each.pod["metadata"]["namespace"] for each in scenario.residents)}
        await parallel.run(self._delete(kinds.POD.path(name)) for name in namespaces)
        labelled = [kinds.NODE, kinds.NPU_NODE, *([_VOLUME, _CLASS] if scenario.storage else [])]
        namespaced = [kinds.RANK_TABLE, *([_CLAIM] if scenario.storage else [])]
        await parallel.run(
            [
                *(self._delete(kind.path(), scenarios.OURS) for kind in labelled),
                *(self._delete(kind.path(HOME)) for kind in namespaced),
            ]
        )

    # The operator

    async def submit(self, scenario, patience=0):
        """Submits the labelled gang, and removes it again. A refusal counts once it has lasted `patience` seconds."""
        gang = scenario.gang

        def pods():
            return [self._pods[Key.of(pod)] for pod in gang]

        def ready():
            conditions = self._tables.get(Key(HOME, scenario.table), {}).get("status", {}).get("conditions", ())
            return next((found for found in conditions if found["type"] == "Ready"), {})

        def is_released():
            return not all(map(_is_gated, pods()))

        def has_ended():
            # Only in a gang can a pod that the scheduler has refused still bind, once another has.
            if len(gang) == 1 and _scheduled(pods()[0]).get("reason") == "Unschedulable":
                return True
            return all(pod["spec"].get("nodeName") for pod in pods()) or ready().get("reason") == "PodsStale"

        for created in await asyncio.gather(*(self._client.create(kinds.POD, pod) for pod in gang)):
            self._pods.put(created)
        answered = await self._until(lambda: is_released() or ready().get("reason") not in _ON_ITS_WAY, _SECONDS)
        assert answered, f"The operator neither released nor refused the gang: {ready()}"
        pins, unbound = None, []
        if await self._until(is_released, patience):
            await self._until(has_ended, _BIND_SECONDS)
            pins = [pod["metadata"].get("annotations", {}).get(keys.PINNED_TO) for pod in pods()]
            unbound = [_scheduled(pod).get("message", "") for pod in pods() if not pod["spec"].get("nodeName")]
        answer = Answer(pins, unbound, f"{ready().get('reason')}: {ready().get('message')}")
        await parallel.run(map(self.remove, gang))
        return answer

    # kube-scheduler

    async def schedule(self, twin, node=None):
        """Creates an unlabelled pod, and returns it with the scheduler's refusal, if any. A refused pod is removed."""
        pod = copy.deepcopy(twin)
        pod["metadata"]["name"] += f"-{next(self._numbers)}"
        if node:
            pod["spec"]["containers"][0]["resources"]["limits"][scenarios.marker(node)] = "1"
        self._pods.put(await self._client.create(kinds.POD, pod))

        def has_verdict():
            found = _scheduled(self._pods[Key.of(pod)])
            return found.get("status") == "True" or found.get("reason") == "Unschedulable"

        assert await self._until(has_verdict, _SECONDS), f"No verdict: {_scheduled(self._pods[Key.of(pod)])}"
        pod = self._pods[Key.of(pod)]
        if pod["spec"].get("nodeName"):
            return pod, None
        await self.remove(pod)
        return pod, _scheduled(pod)["message"]

    async def remove(self, pod):
        await self._delete(kinds.POD.path(*Key.of(pod)))

    async def survey(self, scenario):
        """Returns the scheduler's count of nodes by the filter that rejects the first pod, and changes nothing.

        The pod also claims a device that no node has. That filter runs last, so it gets the nodes that all others pass.
        It is asked again until it knows all of the scenario, so later verdicts need no such care.
        """
        twin = copy.deepcopy(scenario.twins[0])
        twin["spec"]["resourceClaims"] = [{"name": "device", "resourceClaimName": _NO_DEVICE}]

        async def ask():
            _, message = await self.schedule(twin)
            is_behind = re.search("not found|unbound immediate|non-existent", message)
            return message.startswith(f"0/{self._other_nodes + len(scenario.nodes)} ") and not is_behind and message

        return await waiting.until(ask, "the scheduler to see the scenario", _SECONDS)

    def nodes_without_npus(self, scenario):
        return self._other_nodes + len(scenario.nodes) - len(scenario.npu_nodes)
