"""The operator's writes to a job's pods."""

from collections.abc import Iterable
from dataclasses import dataclass

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.controller import launchers
from a5_operator.controller.jobs import Job
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import STRATEGIC_PATCH, Client, ignoring, now
from a5_operator.kube.informer import Informer
from a5_operator.lifecycle.state import Decision, Release
from a5_operator.workloads import adapters, affinity, shields
from a5_operator.workloads.info import SafeRestart
from a5_operator.workloads.pods import Pod


@dataclass(frozen=True)
class PodWriter:
    client: Client
    informer: Informer[Pod]

    async def carry_out(self, job: Job, decided: Decision, leader_address: str | None) -> None:
        """`leader_address` is None for a job that needs no Service."""
        address = keys.NO_SERVICE_ADDRESS if leader_address is None else leader_address
        await parallel.run(self._release(release, address) for release in decided.release)
        await parallel.run(self._patch(pod, {"metadata": shields.untracked(pod)}) for pod in decided.excuse)
        evicted = filter(shields.is_worth_hiding, job.pods)
        await parallel.run(self._patch(pod, {"metadata": shields.hidden(pod)}) for pod in evicted)
        await parallel.run(self._disown(pod, job.gang.info.restart) for pod in decided.disown)
        await self._restart(job, decided)

    async def wake(self, pods: Iterable[Pod], generation: int) -> None:
        annotations = {keys.TABLE_READY: str(generation)}
        await parallel.run(self._patch(pod, {"metadata": {"annotations": annotations}}) for pod in pods)

    async def _release(self, release: Release, address: str) -> None:
        pod = release.pod
        patch: Json = {"metadata": {"annotations": release.annotations}}
        if pod.gated:
            patch["metadata"]["annotations"] = release.annotations | {keys.LEADER_ADDRESS: address}
            patch["spec"] = {"schedulingGates": [{"$patch": "delete", "name": keys.GATE}]}
        if release.annotations[keys.POD_RANK] == "0":
            patch["metadata"]["labels"] = {keys.LEADER: pod.uid}
        if release.node is not None:
            patch["spec"]["affinity"] = {"nodeAffinity": affinity.pinned(pod.node_affinity, release.node)}
        await self._patch(pod, patch)

    async def _disown(self, pod: Pod, restart: SafeRestart) -> None:
        if any((metadata := shields.disowned(pod, restart)).values()):
            await self._patch(pod, {"metadata": metadata})

    async def _restart(self, job: Job, decided: Decision) -> None:
        """Every pod is shielded before the first is deleted, since the others may exit as soon as that one does."""
        forced = {pod.uid for pod in decided.force}
        marked = (pod for pod in job.pods if pod.awaits_deletion)
        leaving = {pod.uid: pod for pod in (*decided.restart, *marked, *decided.force)}
        whole_gang = all(pod.uid in leaving or pod.gated or pod.deleting or pod.finished for pod in job.pods)
        await parallel.run(
            self._patch(pod, shields.before_restart(pod, job.gang.info.restart, whole_gang, now()), "status")
            for pod in leaving.values()
            if shields.is_needed(pod)
        )
        if await self._steer_launcher(job, decided.stop_launcher, bool(leaving)):
            await parallel.run(self._delete(pod, pod.uid in forced) for pod in leaving.values())

    async def _steer_launcher(self, job: Job, stop: bool | None, has_pods_to_delete: bool) -> bool:
        """Returns whether pods may be deleted. Before they are, the launcher's state is not taken from the watch."""
        launcher = job.gang.info.restart.launcher
        if launcher and stop and (has_pods_to_delete or not launcher.stopped):
            return await launchers.stop(self.client, job.key.namespace, launcher)
        if launcher and stop is False:
            await launchers.start(self.client, job.key.namespace, launcher)
        return True

    async def _delete(self, pod: Pod, by_force: bool) -> None:
        if annotations := adapters.shield_of(pod.owner).deletion_annotations:
            await self._patch(pod, {"metadata": {"annotations": dict(annotations)}})
        options = {"gracePeriodSeconds": 0} if by_force else {}
        if deleted := await self.client.delete(kinds.POD.path(pod.namespace, pod.name), pod.uid, **options):
            self.informer.put(deleted)

    async def _patch(self, pod: Pod, patch: Json, subresource: str | None = None) -> None:
        # With the UID in it, the patch cannot land on a later pod of the same name.
        patch["metadata"]["uid"] = pod.uid
        path = kinds.POD.path(pod.namespace, pod.name, subresource)
        with ignoring(404):
            self.informer.put(await self.client.patch(path, patch, STRATEGIC_PATCH))
