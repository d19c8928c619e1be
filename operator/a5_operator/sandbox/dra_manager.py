"""Kubelet's side of Dynamic Resource Allocation: it has a pod's claims prepared, and remembers their CDI names."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from a5_operator.agent.dra.protocol import dra_pb2 as pb
from a5_operator.agent.kubelet.protocol import podresources_pb2 as resources_pb
from a5_operator.api.meta import Json
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Client
from a5_operator.kube.informer import Key
from a5_operator.sandbox.plugin_watcher import PluginError, PluginWatcher
from a5_operator.workloads import needs


@dataclass
class _Claim:
    reference: pb.Claim
    devices: dict[str, list[pb.Device]]
    """What each of its drivers has answered."""
    pods: dict[str, Json] = field(default_factory=dict)
    """The pods that use it, by UID."""
    prepared: bool = False


class DRAManager:
    def __init__(self, plugins: PluginWatcher, client: Client) -> None:
        self.retry_seconds = 60.0
        """After a failed prepare, a pod that does not change waits this long, and up to half as long again."""
        self.unprepare_retry_seconds = 10.0
        self.calls: list[tuple[str, str]] = []
        """Each call to a driver so far, as its method and the name of a claim in it."""
        self._plugins = plugins
        self._client = client
        self._claims: dict[Key, _Claim] = {}

    def restart(self) -> None:
        """Kubelet's checkpoint has the claims and their CDI names, but not whether they are prepared."""
        for claim in self._claims.values():
            claim.prepared = False

    async def prepare(self, pod: Json) -> None:
        """Raises PluginError."""
        # Nothing is remembered before all claims have passed, so that a pod without its driver can be deleted.
        bodies = [await self._read(pod, entry) for entry in pod["spec"].get("resourceClaims", ())]
        unprepared = [claim for claim in (self._remember(pod, body) for body in bodies) if not claim.prepared]
        for driver, claims in _by_driver(unprepared):
            results = await self._call(driver, "NodePrepareResources", claims)
            for claim in claims:
                claim.devices[driver] += results[claim.reference.uid].devices
        for claim in unprepared:
            claim.prepared = True

    async def unprepare(self, uid: str) -> None:
        """Lets go of a pod's claims, also of those whose prepare has failed. Raises PluginError."""
        for claim in self._claims.values():
            if len(claim.pods) > 1:
                claim.pods.pop(uid, None)
        unused = {key: claim for key, claim in self._claims.items() if uid in claim.pods}
        for driver, claims in _by_driver(list(unused.values())):
            await self._call(driver, "NodeUnprepareResources", claims)
        for key in unused:
            self._claims.pop(key, None)

    def cdi_names(self, pod: Json, container: Json) -> list[str]:
        return [
            name
            for claim, request in self._used_by(pod, container)
            for devices in claim.devices.values()
            for device in devices
            if not request or not device.request_names or request in device.request_names
            for name in device.cdi_device_ids
        ]

    def describe(self, listed: resources_pb.PodResources) -> None:
        """Adds a pod's claims to its entry in PodResources. A claim has no devices there until it is prepared."""
        pods = {uid: pod for claim in self._claims.values() for uid, pod in claim.pods.items()}
        for pod in (pod for pod in pods.values() if Key.of(pod) == (listed.namespace, listed.name)):
            for container in needs.lasting_containers(pod["spec"]):
                entry = next((found for found in listed.containers if found.name == container["name"]), None)
                entry = entry or listed.containers.add(name=container["name"])
                for claim in {claim.reference.uid: claim for claim, _ in self._used_by(pod, container)}.values():
                    devices = [
                        {"driver_name": driver, "pool_name": device.pool_name, "device_name": device.device_name}
                        for driver, answered in claim.devices.items()
                        for device in answered
                    ]
                    name, namespace = claim.reference.name, claim.reference.namespace
                    entry.dynamic_resources.add(claim_name=name, claim_namespace=namespace, claim_resources=devices)

    def _used_by(self, pod: Json, container: Json) -> Iterator[tuple[_Claim, str]]:
        """Yields each claim that the container names, with the request that it names or an empty string."""
        entries = {entry["name"]: entry for entry in pod["spec"].get("resourceClaims", ())}
        for used in container.get("resources", {}).get("claims", ()):
            if claim := self._claims.get(Key(pod["metadata"]["namespace"], _claim_name(pod, entries[used["name"]]))):
                yield claim, used.get("request", "")

    async def _read(self, pod: Json, entry: Json) -> Json:
        name, metadata = _claim_name(pod, entry), pod["metadata"]
        try:
            claim = await self._client.request("GET", kinds.RESOURCE_CLAIM.path(metadata["namespace"], name))
        except ApiError as error:
            raise PluginError(f"fetch ResourceClaim {name}: {error}") from None
        owners = [owner["uid"] for owner in claim["metadata"].get("ownerReferences", ()) if owner.get("controller")]
        if "resourceClaimTemplateName" in entry and metadata["uid"] not in owners:
            raise PluginError(f"ResourceClaim {name} was not created for pod {metadata['name']} (pod is not owner)")
        if all(user["uid"] != metadata["uid"] for user in claim.get("status", {}).get("reservedFor", ())):
            raise PluginError(f"pod {metadata['name']} ({metadata['uid']}) is not allowed to use ResourceClaim {name}")
        for driver in _drivers(claim):
            self._plugins.require(driver)
        return claim

    def _remember(self, pod: Json, body: Json) -> _Claim:
        key, uid = Key.of(body), body["metadata"]["uid"]
        reference = pb.Claim(namespace=key.namespace, name=key.name, uid=uid)
        claim = self._claims.setdefault(key, _Claim(reference, {driver: [] for driver in _drivers(body)}))
        if claim.reference.uid != uid:
            raise PluginError(f"old ResourceClaim with same name {key.name} and different UID still exists")
        claim.pods[pod["metadata"]["uid"]] = pod
        return claim

    async def _call(self, driver: str, method: str, claims: list[_Claim]) -> Any:
        """Returns the result for each claim by its UID, unless one of them is an error."""
        names = {claim.reference.uid: claim.reference.name for claim in claims}
        self.calls += [(method, name) for name in names.values()]
        request = pb.ClaimsRequest(claims=[claim.reference for claim in claims])
        results = (await self._plugins.call(driver, method, request)).claims
        for uid, result in results.items():
            if uid not in names:
                raise PluginError(f"{method} returned result for unknown claim UID {uid}")
            if result.error:
                raise PluginError(f"{method} failed for ResourceClaim {names[uid]}: {result.error}")
        if len(results) < len(names):
            raise PluginError(f"{method} skipped {len(names) - len(results)} ResourceClaims")
        return results


def _claim_name(pod: Json, entry: Json) -> str:
    generated = {found["name"]: found for found in pod.get("status", {}).get("resourceClaimStatuses", ())}
    if name := entry.get("resourceClaimName") or generated.get(entry["name"], {}).get("resourceClaimName"):
        return str(name)
    raise PluginError(f"pod {Key.of(pod)}: ResourceClaim not created yet")


def _drivers(claim: Json) -> list[str]:
    return [result["driver"] for result in claim["status"]["allocation"].get("devices", {}).get("results", ())]


def _by_driver(claims: list[_Claim]) -> Iterator[tuple[str, list[_Claim]]]:
    for driver in sorted({driver for claim in claims for driver in claim.devices}):
        yield driver, [claim for claim in claims if driver in claim.devices]
