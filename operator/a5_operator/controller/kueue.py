"""Reads Kueue's Workloads, and evicts one as Kueue does when a node fails. They are not watched."""

import logging
import time
from dataclasses import dataclass, field

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.controller.claim_templates import ClaimTemplates
from a5_operator.errors import quoted
from a5_operator.kube import kinds
from a5_operator.kube.client import Client, now
from a5_operator.kube.informer import Key
from a5_operator.kube.kinds import Kind
from a5_operator.lifecycle.state import Requeue
from a5_operator.workloads import kueue, pods

_log = logging.getLogger(__name__)
WORKLOAD = Kind("kueue.x-k8s.io/v1beta2", "workloads")
_NODE_FAILURES = "NodeFailures"
"""For this reason Kueue queues a Workload again at once, in its old place and with no backoff."""
PAUSE_SECONDS = 30
"""Should Kueue choose the same node again, its Workload is evicted no more often than this."""


@dataclass
class GroupSizes:
    """Kueue's count of a pod group includes the pods without NPUs, which only its Workload tells apart."""

    client: Client
    templates: ClaimTemplates
    _known: dict[Key, tuple[str, int]] = field(default_factory=dict)
    """By job, the UID of the pod that stands for the group, and the size."""

    async def with_size(self, key: Key, pod: Json) -> Json:
        """The pod that stands for a group, as if its user had stated how many of the group's pods have NPUs."""
        own = pods.metadata_of(pod["metadata"])
        if kueue.ROLE_HASH not in own.annotations or not kueue.counts_all_pods(own):
            return pod
        if key not in self._known or self._known[key][0] != own.uid:
            workload = await self.client.get(WORKLOAD, own.text(kueue.WORKLOAD) or own.text(kueue.GROUP), key.namespace)
            if workload is None or not (size := kueue.pods_with_npus(await self.templates.resolved(workload))):
                return pod
            # Until the pod is admitted, the Workload may be that of an earlier group of this name.
            self._known[key] = "" if kueue.ADMISSION_GATE in pods.parse(pod).other_gates else own.uid, size
        annotations = {**own.annotations, keys.PODS: str(self._known[key][1])}
        return pod | {"metadata": pod["metadata"] | {"annotations": annotations}}

    def forget(self, key: Key) -> None:
        self._known.pop(key, None)


async def evict(client: Client, owner: Json, requeue: Requeue) -> str | None:
    """`owner` is the job's own object. Returns the problem with a Workload that is missing, or is not the job's."""
    pod = requeue.pod
    workload = await client.get(WORKLOAD, requeue.workload, pod.namespace)
    if workload is None:
        return f"{WORKLOAD.api_version} has no Workload {quoted(requeue.workload)}"
    # The name comes from an annotation, which any user can write.
    ours = {pod.uid, pod.owner and pod.owner.uid, owner["metadata"]["uid"], *_owner_uids(owner)}
    if ours.isdisjoint(_owner_uids(workload)):
        return f"Workload {requeue.workload} belongs to another job"
    status = workload.get("status") or {}
    holding = {each["type"]: each for each in status.get("conditions") or () if each["status"] == "True"}
    if "Admitted" not in holding or "Evicted" in holding or "Finished" in holding:
        return None
    admitted_at = meta.unix_time(holding["Admitted"]["lastTransitionTime"])
    if requeue.admitted_by is not None and admitted_at > requeue.admitted_by:
        return None
    if holding.get("Requeued", {}).get("reason") == _NODE_FAILURES and time.time() - admitted_at < PAUSE_SECONDS:
        return None
    # Kueue admits a Workload again only once its pods are deleted. So a pod that is still there is of this admission.
    live = await client.get(kinds.POD, pod.name, pod.namespace)
    if live is None or live["metadata"]["uid"] != pod.uid or "deletionTimestamp" in live["metadata"]:
        return None
    # A patch keeps the fields that we do not know. With the version in it, it is as conditional as an update.
    version = {"resourceVersion": workload["metadata"]["resourceVersion"]}
    patch = {"metadata": version, "status": _evicted(workload, f"a5-operator: {requeue.message}")}
    await client.patch(WORKLOAD.path(pod.namespace, requeue.workload, "status"), patch)
    _log.info("%s/%s: evicted from Kueue: %s", pod.namespace, requeue.workload, requeue.message)
    return None


def _owner_uids(body: Json) -> list[str]:
    return [each.get("uid", "") for each in body["metadata"].get("ownerReferences") or ()]


def _evicted(workload: Json, message: str) -> Json:
    status, changed = workload["status"], {"lastTransitionTime": now(), "message": message}
    condition = {"type": "Evicted", "status": "True", "reason": _NODE_FAILURES} | changed
    condition["observedGeneration"] = workload["metadata"]["generation"]
    others = [each for each in status["conditions"] if each["type"] != "Evicted"]
    checks = [each | changed | {"state": "Pending"} for each in status.get("admissionChecks") or ()]
    return {"conditions": [*others, condition], "admissionChecks": checks or None, "unhealthyNodes": None}
