"""Reads what stands behind a group of pods: its Deployments and StatefulSets, and Volcano's PodGroup."""

from dataclasses import dataclass, field

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import Phase, Workload
from a5_operator.api.reasons import Reason
from a5_operator.controller.cache import Cache
from a5_operator.controller.workloads import Workloads
from a5_operator.errors import quoted
from a5_operator.kube.events import Recorder
from a5_operator.kube.informer import Key
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.workloads import groups, podgroups
from a5_operator.workloads.adapters.apps import REPLICA_SET
from a5_operator.workloads.info import OwnerKind, number
from a5_operator.workloads.pods import Pod

_REVISION = "deployment.kubernetes.io/revision"


@dataclass
class Groups:
    cache: Cache
    workloads: Workloads
    events: Recorder
    replace_volcano: bool
    _reported: dict[Key, list[tuple[Reason, str]]] = field(default_factory=dict)
    """The warnings of each job's last run."""

    async def resolve(
        self, key: Key, name: str, oldest: Json, pods: list[Pod], table: RankTableInfo | None
    ) -> groups.Group:
        """`oldest` is the pod that stands for the group."""
        stored = table.spec if table and table.status.phase is not Phase.FINISHED else None
        known = (stored and stored.members) or ()
        owners = {pod.owner: pod for pod in pods if pod.is_live}
        members, revisions = [], {}
        for workload in {*known, *filter(None, map(groups.workload_of, owners.values()))}:
            if (body := await self._read(key, workload)) and (member := groups.member(name, workload, body)):
                members.append(member)
        for owner in owners:
            if (
                owner
                and owner.kind == REPLICA_SET.kind
                and (body := await self.workloads.named(key, REPLICA_SET, owner.name))
            ):
                revisions[owner.name] = number((body["metadata"].get("annotations") or {}).get(_REVISION, "")) or 0
        stated = number((oldest["metadata"].get("annotations") or {}).get(keys.PODS, "").strip())
        is_released = any(not (pod.gated or pod.finished or pod.deleting) for pod in pods)
        planned_size = stored.pods if stored and table and (table.status.plan or is_released) else None
        volcano = None
        if podgroups.names(oldest["metadata"]).group == name:
            volcano = await self._volcano(key, name, pods, sum(each.replicas for each in members))
        return groups.resolve(groups.Facts(name, pods, members, revisions, stated, known, planned_size, volcano))

    async def report_ignored(self, key: Key, workload: Json, pods: list[Pod], table: RankTableInfo) -> None:
        """Says once which of Volcano's settings have no effect. A new leader does not repeat it for a job that runs."""
        if (pod := next((pod for pod in pods if not pod.placed_by_another), None)) is None:
            return
        pod_group = await self._pod_group(key, pod.volcano.group)
        found = [(Reason.SETTINGS_IGNORED, message) for message in podgroups.ignored_fields(pod_group)]
        if queue := podgroups.ignored_queue(pod.volcano.queue, workload, pod_group):
            message = (
                f"Volcano's queue {quoted(queue)} does not apply, because a5-operator places these pods, by priority "
                "and then by age. For a share of the cluster, use a ResourceQuota or Kueue."
            )
            found.append((Reason.QUEUE_IGNORED, message))
        before = self._reported.get(key, found if table.status.pods else [])
        self._reported[key] = found
        for reason, message in (each for each in found if each not in before):
            owner = groups.workload_of(pod) if workload["kind"] == "Pod" else None
            self.events.record((owner and await self._read(key, owner)) or workload, reason, message, warning=True)

    def forget(self, key: Key) -> None:
        self._reported.pop(key, None)

    async def _read(self, key: Key, workload: Workload) -> Json | None:
        if workload.kind not in ("Deployment", "StatefulSet"):
            return None
        kind = OwnerKind("apps/v1", workload.kind, f"{workload.kind.lower()}s")
        return await self.workloads.named(key, kind, workload.name)

    async def _pod_group(self, key: Key, name: str) -> Json | None:
        """Only with `replaceVolcano` may the operator read PodGroups."""
        return await self.workloads.named(key, podgroups.POD_GROUP, name) if name and self.replace_volcano else None

    async def _volcano(self, key: Key, name: str, pods: list[Pod], replicas: int) -> groups.Volcano:
        minimum, without_npus, outside = podgroups.min_member(await self._pod_group(key, name)), 0, []
        present = sum(pod.is_live for pod in pods)
        if (minimum or 0) > min(present, replicas or present):
            others = await self.workloads.all_of(key, podgroups.OTHER_MEMBERS)
            counting = (body for body in others if (body.get("status") or {}).get("phase") != "Failed")
            metadatas = (body["metadata"] for body in counting if "deletionTimestamp" not in body["metadata"])
            without_npus = sum(podgroups.names(metadata).group == name for metadata in metadatas)
        if present < max(replicas, (minimum or 0) - without_npus):
            alike = (pod for pod in self.cache.pods.values() if pod.volcano.group == name and pod.npus)
            live = (pod for pod in alike if pod.namespace == key.namespace and pod.is_live)
            outside = [pod for pod in live if pod.member.ref[1:3] != ("PodGroup", name)]
        return groups.Volcano(minimum, without_npus, outside)
