"""Has a workload's controller try again at once when its gang's turn under a ResourceQuota has come.

After refused pods a Job's controller backs off for up to a minute, and most others for up to 1,000 s. None watches
quotas, but each looks again when its object changes.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import ApiError, Client, Query, ignoring, now
from a5_operator.kube.informer import Key
from a5_operator.kube.kinds import Kind
from a5_operator.workloads import adapters
from a5_operator.workloads.info import Owner, Ref

_log = logging.getLogger(__name__)
_MAKE_PODS = (kinds.JOB, Kind("apps/v1", "replicasets"), Kind("apps/v1", "statefulsets"))
_PYTORCH_JOB = Kind("kubeflow.org/v1", "pytorchjobs")
_FIRST_SECONDS = 2
_PATIENT_SECONDS = 8
"""A gang that has not waited is usually still getting its pods."""


class _Due(NamedTuple):
    at: float
    pause: float
    missing: int


@dataclass
class Wakeups:
    client: Client
    enqueue: Callable[[Key, float], None]
    _waited: set[Key] = field(default_factory=set)
    _due: dict[Key, _Due] = field(default_factory=dict)

    async def step(self, key: Key, ref: Ref, workload: Json, is_refused: bool, missing: int) -> None:
        """`is_refused` is true while the stored status has the webhook refuse the gang's pods.

        The quota controller may give quota back a moment later, so this is repeated, ever less often.
        """
        if is_refused:
            self._due.pop(key, None)
            return self._waited.add(key)
        clock, due = time.monotonic(), self._due.get(key)
        if key in self._waited:
            self._waited.discard(key)
            due = _Due(clock, _FIRST_SECONDS, missing)
        elif not missing:
            return self.forget(key)
        elif due is None or missing < due.missing:
            due = _Due(clock + _PATIENT_SECONDS, 2 * _PATIENT_SECONDS, missing)
        if clock >= due.at:
            due = _Due(clock + due.pause, 2 * due.pause, missing)
            try:
                await wake(self.client, ref, workload)
            except ApiError as error:
                _log.warning("%s waits for its controller's backoff: %s", key, error)
        self._due[key] = due
        self.enqueue(key, due.at - clock)

    def forget(self, key: Key) -> None:
        self._waited.discard(key)
        self._due.pop(key, None)


async def wake(client: Client, ref: Ref, workload: Json) -> None:
    """Changes the objects that make the workload's pods, so that their controllers look at them again."""
    if (adapter := adapters.of(ref)) is None or ref.is_pods:
        return
    metadata, own = workload["metadata"], Kind(ref.api_version, adapter.plural)
    if own == _PYTORCH_JOB:
        path = own.path(metadata["namespace"], metadata["name"], "status")
        await client.patch(path, {"status": {"lastReconcileTime": now()}})
    elif own in _MAKE_PODS:
        await _touch(client, own, metadata)
    for kind in {Kind(owner.api_version, owner.plural) for owner in adapter.owners}.intersection(_MAKE_PODS):
        found = await client.items(Query(kind, metadata["namespace"], metadata_only=True))
        below = (each["metadata"] for each in found if _makes_pods_for(ref, metadata["uid"], each["metadata"]))
        await parallel.run(_touch(client, kind, each) for each in below)


async def _touch(client: Client, kind: Kind, metadata: Json) -> None:
    # The status takes an annotation too, and gives no right to change a pod template.
    path = kind.path(metadata["namespace"], metadata["name"], None if kind == kinds.JOB else "status")
    with ignoring(404):
        await client.patch(path, {"metadata": {"annotations": {keys.QUOTA_TURN: f"{time.time():.3f}"}}})


def _makes_pods_for(ref: Ref, uid: str, metadata: Json) -> bool:
    """The workers of a LeaderWorkerSet's group have a StatefulSet that belongs to their leader, and has its name."""
    owner = Owner.of(metadata)
    return owner is not None and (owner.uid == uid or (owner.kind, owner.name) == ("Pod", f"{ref.name}-{ref.part}"))
