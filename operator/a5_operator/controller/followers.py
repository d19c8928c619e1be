"""Gives the gang's variables to the pods without NPUs that have asked for them, and lets those pods start."""

from dataclasses import dataclass

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.api.reasons import Reason
from a5_operator.controller.jobs import Job, Jobs
from a5_operator.controller.services import Services
from a5_operator.errors import listed
from a5_operator.kube import kinds, parallel
from a5_operator.kube.client import STRATEGIC_PATCH, ignoring
from a5_operator.kube.informer import Key
from a5_operator.lifecycle import followers, spec
from a5_operator.lifecycle.state import State
from a5_operator.workloads import adapters
from a5_operator.workloads.pods import Pod

_MAX_TOLD_PODS = 16


@dataclass(frozen=True)
class Followers:
    jobs: Jobs
    services: Services

    async def without_job(self, key: Key) -> None:
        """A workload may make its pods with NPUs only once a follower runs, and the Service needs a RankTable."""
        waiting = [pod for pod in self.jobs.cache.followers_of(key) if pod.gated]
        if not waiting or key in self.jobs.cache.tables:
            return
        ref, owners = waiting[0].member.ref, {pod.owner for pod in waiting if pod.owner}
        if not ref.is_pods and (adapter := adapters.of(ref)):
            workload, lineages = await self.jobs.workloads.of_job(key, ref, owners)
            workload = workload and await self.jobs.workloads.claim_templates.for_job(key, workload)
            gang = spec.gang_of(adapter, workload, ref, key.name, (), None) if workload and lineages else None
            if workload and gang and gang.info.lasting:
                await self.jobs.tables.create(key, spec.of(gang, ref), [meta.owner_reference(workload)])
                return
        message = f"The pod has {keys.VARIABLES}, and waits for {ref.kind} {ref.name} to have its pods with NPUs."
        for pod in waiting[:_MAX_TOLD_PODS]:
            self.jobs.events.record(pod.event_object, Reason.WAITING_FOR_PODS, message)

    async def step(self, job: Job, state: State, address: str | None) -> None:
        """`address` is that of the Service, if the gang's own pods have needed it in this run."""
        pods = self.jobs.cache.followers_of(job.key)
        if not pods or (found := followers.variables(state, pods)) is None:
            return
        if address is None and found.rendezvous:
            address = await self.services.ensure(job.table, found.rendezvous, job.workload)
        changed = [
            pod for pod in pods if pod.gated or not found.annotations.items() <= pod.follower_annotations.items()
        ]
        await parallel.run(self._write(pod, found.annotations, address or "") for pod in changed)
        # An MPIJob's launcher is made again with the gang.
        if (stale := [pod.name for pod in changed if not pod.gated]) and not job.gang.info.restart.launcher:
            message = f"The gang has changed, and running containers keep their variables. Restart {listed(stale)}."
            self.jobs.events.record(job.workload, Reason.PODS_STALE, job.event_message(message), warning=True)

    async def _write(self, pod: Pod, annotations: dict[str, str], address: str) -> None:
        patch: Json = {"metadata": {"uid": pod.uid, "annotations": annotations}}
        if pod.gated:
            patch["metadata"]["annotations"] = annotations | {keys.LEADER_ADDRESS: address}
            patch["spec"] = {"schedulingGates": [{"$patch": "delete", "name": keys.GATE}]}
        with ignoring(404):
            path = kinds.POD.path(pod.namespace, pod.name)
            self.jobs.cache.pods.put(await self.jobs.tables.client.patch(path, patch, STRATEGIC_PATCH))
