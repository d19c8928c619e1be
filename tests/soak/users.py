"""Submits, scales and deletes work, as impatient users would."""

import itertools
from collections import Counter

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Query, ignoring
from a5_operator.kube.kinds import Kind
from tests.support import manifests

NAMESPACE = "default"
BYSTANDER = "bystander"
WORKLOADS = {
    "Job": kinds.JOB,
    "StatefulSet": Kind("apps/v1", "statefulsets"),
    "Deployment": Kind("apps/v1", "deployments"),
}
_FOR_EVER = 86400


def _pod_spec(npus, seconds):
    container = manifests.container(npus, command=["sleep", str(seconds)])
    return {"containers": [container], "terminationGracePeriodSeconds": 1}


def workload(kind, name, pods, npus, consent=False, seconds=_FOR_EVER):
    annotations = {keys.REPAIR: str(consent).lower()}
    if kind == "Job":
        body = manifests.job(name, pods, annotations=annotations, pod_spec=_pod_spec(npus, seconds), backoffLimit=1000)
        body["spec"]["template"]["metadata"]["labels"]["soak"] = name
    else:
        metadata = {"labels": {keys.MANAGED: "true", "soak": name}, "annotations": annotations | {keys.PODS: str(pods)}}
        template = {"metadata": metadata, "spec": _pod_spec(npus, _FOR_EVER)}
        spec = {"replicas": pods, "selector": {"matchLabels": {"soak": name}}, "template": template}
        spec |= {"podManagementPolicy": "Parallel"} if kind == "StatefulSet" else {"strategy": {"type": "Recreate"}}
        body = {"apiVersion": "apps/v1", "kind": kind, "spec": spec}
    return body | {"metadata": {"namespace": NAMESPACE, "name": name}}


class Users:
    def __init__(self, client, random, nodes):
        self.done = Counter()
        self._client = client
        self._random = random
        self._most = nodes + 1
        self._present = {}
        self._plain = []
        self._numbers = itertools.count()

    async def act(self):
        crowded = len(self._present) >= self._most
        choices = {self.delete: 4} if crowded else {self.submit: 8, self.delete: 1}
        choices |= {self.scale: 2, self.delete_pod: 2, self.unlabelled: 1}
        (action,) = self._random.choices(list(choices), list(choices.values()))
        try:
            if what := await action():
                self.done[what] += 1
        except ApiError:
            self.done["refused, or lost in an outage"] += 1

    async def submit(self):
        (kind,) = self._random.choices(list(WORKLOADS), (2, 1, 1))
        # Few names, so that namesakes follow each other closely.
        names = (f"{kind.lower()}-{number}" for number in itertools.count())
        name = next(name for name in names if name not in self._present)
        pods, npus = self._random.choice((1, 2, 2, 3)), self._random.choice((1, 2, 2, 4, 4, 8, 8))
        pods = pods if kind == "Job" else max(pods, 2)  # With one, the replicas would be no gang.
        body = workload(kind, name, pods, npus, self._random.random() < 0.6, self._random.choice((1, 2, 4, _FOR_EVER)))
        self._present[name] = kind
        await self._client.create(WORKLOADS[kind], body)
        return f"{kind} submitted"

    async def delete(self):
        if not self._present:
            return None
        name = self._random.choice(list(self._present))
        path = WORKLOADS[self._present.pop(name)].path(NAMESPACE, name)
        await self._client.request("DELETE", path, {"propagationPolicy": "Background"})
        return "workload deleted"

    async def scale(self):
        if not (names := [name for name, kind in self._present.items() if kind != "Job"]):
            return None
        name = self._random.choice(names)
        path = WORKLOADS[self._present[name]].path(NAMESPACE, name)
        await self._client.patch(path, {"spec": {"replicas": self._random.randint(1, 4)}})
        return "gang scaled"

    async def delete_pod(self):
        pods = await self._client.items(Query(kinds.POD, NAMESPACE, f"{keys.MANAGED},soak!={BYSTANDER}"))
        # A Job would count it, and back off for longer than a quiet spell.
        if not (pods := [pod["metadata"] for pod in pods if "job-name" not in pod["metadata"]["labels"]]):
            return None
        pod, grace = self._random.choice(pods), self._random.choice((0, 1))
        await self._client.delete(kinds.POD.path(NAMESPACE, pod["name"]), pod["uid"], gracePeriodSeconds=grace)
        return "pod deleted" if grace else "pod deleted by force"

    async def unlabelled(self, node=None):
        if len(self._plain) >= 2:
            with ignoring(404):
                await self._client.request("DELETE", kinds.POD.path(NAMESPACE, self._plain.pop(0)))
        self._plain.append(name := f"plain-{next(self._numbers)}")
        spec = _pod_spec(1 if node else self._random.choice((1, 2, 4)), self._random.choice((2, 5, 20)))
        spec |= {"restartPolicy": "Never", "nodeName": node}
        metadata = {"namespace": NAMESPACE, "name": name, "labels": {"soak": name}}
        await self._client.create(kinds.POD, {"metadata": metadata, "spec": spec})
        return "unlabelled pod submitted"
