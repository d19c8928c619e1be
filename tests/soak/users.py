"""Submits, scales and deletes work, as impatient users would."""

import itertools
from collections import Counter

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Query, ignoring
from a5_operator.kube.kinds import Kind
from tests.soak import recovery, trainer
from tests.soak.holders import CLAIM, PLUGIN, SHARE
from tests.support import claim_templates, manifests

NAMESPACE = "default"
BYSTANDER = "bystander"
WORKLOADS = {
    "Job": kinds.JOB,
    "StatefulSet": Kind("apps/v1", "statefulsets"),
    "Deployment": Kind("apps/v1", "deployments"),
}
_FOR_EVER = 86400
_SIZES = (1, 2, 4, 8)
_POD_FIELDS = {"SOAK_UID": "metadata.uid", "SOAK_NODE": "spec.nodeName"}


def templates():
    """Each size has a template that keeps its NPUs in one mesh, and one without a constraint."""
    for npus in _SIZES:
        for name, constraints in (("mesh", [claim_templates.in_one_mesh("npus")]), ("any", [])):
            body = claim_templates.template(claim_templates.request(npus), constraints=constraints)
            yield body | {"metadata": {"namespace": NAMESPACE, "name": f"{name}-{npus}"}}


def _pod_spec(npus, command, grace_seconds, through, in_mesh):
    env = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in _POD_FIELDS.items()]
    container = manifests.container(npus, command=map(str, command), env=env)
    spec = {"containers": [container], "terminationGracePeriodSeconds": grace_seconds}
    if through == SHARE:
        container["resources"] = {"limits": {keys.SHARED_RESOURCE: "1"}}
    elif through == CLAIM:
        container["resources"] = {"claims": [{"name": "npus"}]}
        template = f"{'mesh' if in_mesh else 'any'}-{npus}"
        spec["resourceClaims"] = [{"name": "npus", "resourceClaimTemplateName": template}]
    return spec


def workload(
    kind,
    name,
    pods,
    npus,
    consent=False,
    command=("sleep", _FOR_EVER),
    settings=None,
    retries=1000,
    through=PLUGIN,
    in_mesh=True,
):
    annotations = {keys.REPAIR: str(consent).lower()} | (settings or {})
    pod_spec = _pod_spec(npus, command, 3 if keys.RESTART in annotations else 1, through, in_mesh)
    if kind == "Job":
        body = manifests.job(name, pods, annotations=annotations, pod_spec=pod_spec, backoffLimit=retries)
        body["spec"]["template"]["metadata"]["labels"]["soak"] = name
    else:
        metadata = {"labels": {keys.MANAGED: "true", "soak": name}, "annotations": annotations | {keys.PODS: str(pods)}}
        template = {"metadata": metadata, "spec": pod_spec}
        spec = {"replicas": pods, "selector": {"matchLabels": {"soak": name}}, "template": template}
        spec |= {"podManagementPolicy": "Parallel"} if kind == "StatefulSet" else {"strategy": {"type": "Recreate"}}
        body = {"apiVersion": "apps/v1", "kind": kind, "spec": spec}
    return body | {"metadata": {"namespace": NAMESPACE, "name": name}}


class Users:
    def __init__(self, rig, random):
        self.done = Counter()
        self._rig = rig
        self._client = rig.client
        self._random = random
        self._most = len(rig.machines) + 2
        self._present = {}
        self._in_place = set()
        self._plain = {PLUGIN: [], CLAIM: [], SHARE: []}
        self._numbers = itertools.count()

    async def act(self):
        crowded = len(self._present) >= self._most
        choices = {self.delete: 4} if crowded else {self.submit: 8, self.delete: 1}
        await self._do_one_of(choices | {self.scale: 2, self.delete_pod: 2})

    async def act_without_label(self):
        await self._do_one_of({self.unlabelled: 1, self.share: 1})

    async def _do_one_of(self, choices):
        (action,) = self._random.choices(list(choices), list(choices.values()))
        try:
            if what := await action():
                self.done[what] += 1
        except ApiError:
            self.done["refused, or lost in an outage"] += 1

    async def submit(self):
        dice = self._random
        (kind,) = dice.choices(list(WORKLOADS), (5, 1, 2))
        pods, npus = dice.choice((1, 2, 2, 3)), dice.choice((1, 1, 1, 2, 2, 2, 4, 4, 8))
        pods = pods if kind == "Job" else max(pods, 2)  # With one, the replicas would be no gang.
        in_place = dice.random() < 0.55
        seconds = dice.choice((2, 4, 8, _FOR_EVER, _FOR_EVER) if in_place else (1, 2, 4, _FOR_EVER, _FOR_EVER))
        settings = self._in_place_settings() if in_place else {}
        consent = dice.random() < (0.85 if in_place else 0.6)
        through = dice.choice((PLUGIN, CLAIM))
        await self.create(kind, pods, npus, consent, settings, through, seconds if kind == "Job" else _FOR_EVER)
        return f"{kind} submitted{', on claims' * (through == CLAIM)}{', in place' * in_place}"

    def _in_place_settings(self):
        settings = {keys.RESTART: "in-place", keys.MAX_RESTARTS: self._random.choice("0155")}
        if self._random.random() < 0.5:
            settings |= {keys.CHECKPOINT_SIGNAL: "SIGUSR1", keys.CHECKPOINT_TIMEOUT: "2s"}
        return settings | ({keys.HANG_TIMEOUT: "3s"} if self._random.random() < 0.6 else {})

    async def create(self, kind, pods, npus, consent, settings, through, seconds=_FOR_EVER):
        # Few names, so that namesakes follow each other closely.
        names = (f"{kind.lower()}-{number}" for number in itertools.count())
        name = next(name for name in names if name not in self._present)
        submission, on_sigterm = f"{name}#{next(self._numbers)}", self._random.choice((0, 0, 143))
        command = ["python", "-S", trainer.__file__, self._rig.journal.directory, submission, seconds, on_sigterm]
        settings, retries = settings | {recovery.SUBMISSION: submission}, self._random.choice((0, 1000, 1000))
        self._present[name] = kind
        if keys.RESTART in settings:
            self._in_place.add(name)
        body = workload(
            kind, name, pods, npus, consent, command, settings, retries, through, self._random.random() < 0.5
        )
        await self._client.create(WORKLOADS[kind], body)

    async def delete(self):
        if not self._present:
            return None
        # A job that restarts in place must live long enough to do so.
        weights = [1 if name in self._in_place else 3 for name in self._present]
        (name,) = self._random.choices(list(self._present), weights)
        self._in_place.discard(name)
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
        label = self._random.choice((keys.MANAGED, keys.MANAGED, f"!{keys.MANAGED}"))
        pods = await self._client.items(Query(kinds.POD, NAMESPACE, f"{label},soak!={BYSTANDER}"))
        if not pods:
            return None
        pod, grace = self._random.choice(pods), self._random.choice((0, 1))
        await self.remove(pod, grace)
        return "pod deleted" if grace else "pod deleted by force"

    async def remove(self, pod, grace):
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        self._rig.account_of(pod).not_ours.add(uid)
        await self._client.delete(kinds.POD.path(NAMESPACE, name), uid, gracePeriodSeconds=grace)

    async def share(self):
        """Several at once, so that NPUs fill up."""
        for _ in range(self._random.randint(1, 3)):
            await self.unlabelled(SHARE)
        return "pods on shares submitted"

    async def unlabelled(self, through=None, node=None):
        dice = self._random
        through = through or dice.choice((PLUGIN, CLAIM))
        present = self._plain[through]
        if len(present) >= (2 * len(self._rig.machines) if through == SHARE else 2):
            with ignoring(404):
                await self._client.request("DELETE", kinds.POD.path(NAMESPACE, present.pop(0)))
        present.append(name := f"plain-{next(self._numbers)}")
        is_server = through != PLUGIN and dice.random() < 0.5
        # It takes its whole grace period to die, also after a forced deletion.
        command = ("sh", "-c", f"trap '' TERM; exec sleep {_FOR_EVER if is_server else dice.choice((2, 5, 20))}")
        spec = _pod_spec(
            1 if node else dice.choice((1, 1, 2, 4)), command, dice.choice((1, 3)), through, dice.random() < 0.5
        )
        spec["restartPolicy"] = "Always" if is_server else "Never"
        if node:
            # Only the scheduler allocates a claim.
            spec |= {"nodeSelector": {"kubernetes.io/hostname": node}} if through == CLAIM else {"nodeName": node}
        metadata = {"namespace": NAMESPACE, "name": name, "labels": {"soak": name}}
        await self._client.create(kinds.POD, {"metadata": metadata, "spec": spec})
        return f"unlabelled pod submitted, through {through}"
