"""Keeps the Service through which a job's pods find pod rank 0.

A cluster IP is known before the pod's own address, outlives the pod, and needs no DNS.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.api.reasons import Reason
from a5_operator.errors import listed
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Client, Query, ignoring
from a5_operator.kube.events import Recorder
from a5_operator.kube.informer import Informer, Key
from a5_operator.lifecycle.state import Rendezvous
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.workloads.info import Owner

MAX_PORTS = 64
"""Each port costs rules on every node, and an EndpointSlice takes 100."""


class _Service(NamedTuple):
    job: Key | None
    leader_uid: str | None
    ports: list[tuple[int, str]]
    address: str

    @classmethod
    def parse(cls, body: Json) -> "_Service":
        spec, owner = body["spec"], Owner.of(body["metadata"])
        job = owner and Key(body["metadata"]["namespace"], owner.name)
        ports = [(port["port"], port.get("protocol", "TCP")) for port in spec.get("ports") or ()]
        return cls(job, (spec.get("selector") or {}).get(keys.LEADER), ports, spec.get("clusterIP", ""))


class Services:
    def __init__(self, client: Client, events: Recorder, enqueue: Callable[[Key], None]) -> None:
        self.informer = Informer(Query(kinds.SERVICE, labels=keys.TABLE_UID), _Service.parse, self._on_service)
        self._client = client
        self._events = events
        self._enqueue = enqueue

    async def ensure(self, table: RankTableInfo, wanted: Rendezvous, workload: Json) -> str:
        """Returns the Service's address, which is empty if the API server refuses it."""
        known = self.informer.get(_key(table))
        if known and (known.leader_uid, known.ports) == (wanted.leader_uid, _ports(wanted)[:MAX_PORTS]):
            return known.address
        if left_out := [f"{port}/{protocol}" for port, protocol in _ports(wanted)[MAX_PORTS:]]:
            message = (
                f"PET_MASTER_ADDR leads to {MAX_PORTS} ports at most, and so not to {listed(left_out)}. "
                "Declare first the ports that other pods must reach."
            )
            self._events.record(workload, Reason.PORTS_NOT_FORWARDED, message, warning=True)
        try:
            stored = await self._write(table, wanted, exists=known is not None, workload=workload)
        except ApiError as error:
            # The API server has no reason or status of its own for a full range of cluster IPs.
            if error.status not in (400, 403, 422) and "range is full" not in str(error):
                raise
            # Many jobs never use the address, and a quota on Services must not stop those.
            effect = "leads nowhere" if wanted.address else "is empty"
            message = f"PET_MASTER_ADDR {effect}, since no Service could be made for pod rank 0: {error}"
            self._events.record(workload, Reason.NO_LEADER_ADDRESS, message, warning=True)
            return ""
        self.informer.put(stored)
        return str(stored["spec"]["clusterIP"])

    def exists(self, table: RankTableInfo) -> bool:
        return _key(table) in self.informer

    async def delete(self, table: RankTableInfo) -> None:
        with ignoring(404):
            await self._client.request("DELETE", kinds.SERVICE.path(*_key(table)))
        self.informer.remove(_key(table))

    async def _write(self, table: RankTableInfo, wanted: Rendezvous, exists: bool, workload: Json) -> Json:
        key, service = _key(table), _service(table, wanted)
        patch = {"metadata": {"labels": service["metadata"]["labels"]}, "spec": service["spec"]}
        # A Service from an earlier release has no label, so the informer does not have it.
        if exists or wanted.address:
            with ignoring(404):
                return await self._client.patch(kinds.SERVICE.path(*key), patch)
        if wanted.address:
            with ignoring(422):  # Running pods cannot be given another address.
                same = service | {"spec": service["spec"] | {"clusterIP": wanted.address}}
                return await self._client.create(kinds.SERVICE, same)
            message = (
                f"Service {key.name} was deleted, and its address {wanted.address} is taken. Restart the job's pods."
            )
            self._events.record(workload, Reason.NO_LEADER_ADDRESS, message, warning=True)
        with ignoring(409):
            return await self._client.create(kinds.SERVICE, service)
        return await self._client.patch(kinds.SERVICE.path(*key), patch)

    def _on_service(self, old: _Service | None, _new: _Service | None) -> None:
        if old and old.job:
            self._enqueue(old.job)


def _key(table: RankTableInfo) -> Key:
    namespace, name = Key.of(table.body)
    return Key(namespace, "-".join(["a5", *re.findall("[a-z0-9]+", name[:45]), table.uid[:8]]))


def _ports(wanted: Rendezvous) -> list[tuple[int, str]]:
    return list(dict.fromkeys([(wanted.port, "TCP"), *wanted.others]))


def _service(table: RankTableInfo, wanted: Rendezvous) -> Json:
    key = _key(table)
    return {
        "metadata": {
            "namespace": key.namespace,
            "name": key.name,
            "labels": {keys.TABLE_UID: table.uid},
            "ownerReferences": [meta.owner_reference(table.body)],
        },
        "spec": {
            "selector": {keys.LEADER: wanted.leader_uid},
            "ports": [
                {
                    "name": f"{protocol.lower()}-{port}" if index else "rendezvous",
                    "port": port,
                    "targetPort": port,
                    "protocol": protocol,
                }
                for index, (port, protocol) in enumerate(_ports(wanted)[:MAX_PORTS])
            ],
            # The leader cannot become ready before the others have reached it.
            "publishNotReadyAddresses": True,
        },
    }
