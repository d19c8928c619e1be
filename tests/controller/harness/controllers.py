"""Small versions of kube-controller-manager's controllers. Each pass looks at all objects."""

import hashlib
import time
from collections import defaultdict

import orjson

from a5_operator.api import meta
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, ignoring, now
from tests.controller.harness.apiserver import has_ended
from tests.controller.harness.resources import DEPLOYMENT, MAX_NAME, REPLICA_SET, copied, kind_of

INDEX = "batch.kubernetes.io/job-completion-index"
_TRACKING = "batch.kubernetes.io/job-tracking"
_REVISION = "deployment.kubernetes.io/revision"


def is_deleting(body):
    return "deletionTimestamp" in body["metadata"]


def index_of(pod):
    return int(pod["metadata"].get("annotations", {}).get(INDEX, 0))


class Controllers:
    def __init__(self, api, create_pod):
        self._api = api
        self._create_pod = create_pod
        self.backoff_seconds = 0
        """After a refused pod, its controller makes no other for this long, unless its own object changes."""
        self._refused = {}

    async def jobs(self):
        """Indexed Jobs only. True if a pod was refused, so that the pass must be repeated."""
        owned, missing = self._by_owner(kinds.POD), []
        for job in self._api.items(kinds.JOB):
            pods = [pod for pod in owned.pop(job["metadata"]["uid"], []) if not self._release(pod)]
            if not is_deleting(job) and "managedBy" not in job["spec"]:
                missing += [_indexed_pod(job, index) for index in self._sync_job(job, pods)]
        for pods in owned.values():
            for pod in pods:
                self._drop_finalizer(pod, _TRACKING)
        return await self._create(missing)

    def _release(self, pod):
        """Whether the Job lets go of the pod, because its selector no longer matches."""
        if "batch.kubernetes.io/controller-uid" in pod["metadata"]["labels"]:
            return False
        self._api.change(pod, {"metadata": {"ownerReferences": None}})
        return True

    def _sync_job(self, job, pods):
        """Returns the indexes that need a pod."""
        spec, status = job["spec"], job["status"]
        if status.get("conditions") or spec.get("suspend"):
            for pod in pods:
                self._drop_finalizer(pod, _TRACKING)
                if not has_ended(pod):
                    with ignoring(404):
                        self._api.delete(pod)
            return []
        done = {int(index) for index in status.get("completedIndexes", "").split(",") if index}
        failed, present = status.get("failed", 0), set()
        for pod in pods:
            if not has_ended(pod) and (not is_deleting(pod) or spec.get("podReplacementPolicy") == "Failed"):
                present.add(index_of(pod))
            elif self._drop_finalizer(pod, _TRACKING):
                disrupted = any(found["type"] == "DisruptionTarget" for found in pod["status"].get("conditions", ()))
                if pod["status"]["phase"] == "Succeeded":
                    done.add(index_of(pod))
                elif not (disrupted and spec.get("podFailurePolicy")):
                    failed += 1
        new = {"active": len(present), "failed": failed, "completedIndexes": ",".join(map(str, sorted(done)))}
        if failed > spec.get("backoffLimit", 6) or len(done) == spec["completions"]:
            outcome = "Complete" if len(done) == spec["completions"] else "Failed"
            new["conditions"] = [{"type": outcome, "status": "True", "lastTransitionTime": now()}]
        if new != status:
            self._api.change(job, {"status": new}, "status")
        return [] if "conditions" in new else sorted(set(range(spec["completions"])) - done - present)

    async def deployments(self):
        """True if a pod was refused."""
        sets = self._by_owner(REPLICA_SET)
        for deployment in self._api.items(DEPLOYMENT):
            if is_deleting(deployment):
                continue
            found = sets[deployment["metadata"]["uid"]]
            if found and "strategy" in deployment["spec"]:
                self._roll(deployment, found)
            elif found:
                self._api.change(found[0], {"spec": {"replicas": deployment["spec"]["replicas"]}})
                pods = self._by_owner(kinds.POD)[found[0]["metadata"]["uid"]]
                self._api.change(deployment, {"status": {"replicas": sum(map(_is_live, pods))}}, "status")
            else:
                self._api.create(REPLICA_SET, _replica_set(deployment))
        owned, missing = self._by_owner(kinds.POD), []
        for found in self._api.items(REPLICA_SET):
            live = [pod for pod in owned[found["metadata"]["uid"]] if _is_live(pod)]
            live.sort(key=lambda pod: "nodeName" not in pod["spec"])
            replicas = len(live) if is_deleting(found) else found["spec"]["replicas"]
            missing += [_pod(found, f"{found['metadata']['name']}-") for _ in range(replicas - len(live))]
            for pod in live[replicas:]:
                self._api.delete(pod)
        return await self._create(missing)

    def _roll(self, deployment, sets):
        """One step of a rollout, for a Deployment that states its strategy. The surge is 1, and none is unavailable."""
        wanted, replicas, pods = _replica_set(deployment), deployment["spec"]["replicas"], self._by_owner(kinds.POD)
        old = [each for each in sets if each["metadata"]["name"] != wanted["metadata"]["name"]]
        revision = str(max(map(_revision, old), default=0) + 1)
        wanted["metadata"]["annotations"], wanted["spec"]["replicas"] = {_REVISION: revision}, 0
        new = next((each for each in sets if each not in old), None) or self._api.create(REPLICA_SET, wanted)
        if deployment["spec"]["strategy"]["type"] == "Recreate":
            kept, made = 0, 0 if any(pods[each["metadata"]["uid"]] for each in old) else replicas
        else:
            ready = sum(_is_live(pod) and pod["status"]["phase"] == "Running" for pod in pods[new["metadata"]["uid"]])
            kept = min(sum(each["spec"]["replicas"] for each in old), max(replicas - ready, 0))
            made = min(replicas, replicas + 1 - kept)
        self._api.change(new, {"metadata": {"annotations": {_REVISION: revision}}, "spec": {"replicas": made}})
        for each in old:
            self._api.change(each, {"spec": {"replicas": (own := min(kept, each["spec"]["replicas"]))}})
            kept -= own

    async def collect_garbage(self):
        everything = self._api.everything()
        present = {body["metadata"]["uid"] for body in everything}
        orphaning = {b["metadata"]["uid"]: b for b in everything if "orphan" in b["metadata"].get("finalizers", ())}
        for body in everything:
            owners = body["metadata"].get("ownerReferences", ())
            if any(owner["uid"] in orphaning for owner in owners):
                kept = [owner for owner in owners if owner["uid"] not in orphaning]
                self._api.change(body, {"metadata": {"ownerReferences": kept}})
            elif owners and not any(owner["uid"] in present for owner in owners):
                self._api.delete(body)
            elif body["kind"] == "Pod" and is_deleting(body) and "nodeName" not in body["spec"]:
                self._api.change(body, {"status": {"phase": "Failed"}}, "status")  # No kubelet will say so.
        for owner in orphaning.values():
            self._drop_finalizer(owner, "orphan")

    async def _create(self, pods):
        refused = False
        for pod in pods:
            owner = self._owner_version(pod)
            if time.monotonic() < self._refused.get(owner, float("-inf")):
                refused = True
                continue
            try:
                await self._create_pod(pod)
            except ApiError:
                refused, self._refused[owner] = True, time.monotonic() + self.backoff_seconds
        return refused

    def _owner_version(self, pod):
        (link,) = pod["metadata"]["ownerReferences"]
        owner = self._api.get(kind_of(link), link["name"], pod["metadata"]["namespace"])
        return owner and owner["metadata"]["resourceVersion"]

    def _by_owner(self, kind):
        owned = defaultdict(list)
        for body in self._api.items(kind):
            owned[body["metadata"].get("ownerReferences", [{}])[0].get("uid")].append(body)
        return owned

    def _drop_finalizer(self, body, finalizer):
        """Whether the object had it."""
        if finalizer not in (finalizers := body["metadata"].get("finalizers", ())):
            return False
        self._api.change(body, {"metadata": {"finalizers": [found for found in finalizers if found != finalizer]}})
        return True


def _is_live(pod):
    return not is_deleting(pod) and not has_ended(pod)


def _revision(replica_set):
    return int((replica_set["metadata"].get("annotations") or {}).get(_REVISION, 0))


def _below(owner):
    return {"namespace": owner["metadata"]["namespace"], "ownerReferences": [meta.owner_reference(owner)]}


def _pod(owner, prefix):
    pod = copied(owner["spec"]["template"]) | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"] = {"labels": {}, "annotations": {}} | pod["metadata"] | _below(owner) | {"generateName": prefix}
    return pod


def _indexed_pod(job, index):
    name, uid, suffix = job["metadata"]["name"], job["metadata"]["uid"], f"-{index}-"
    pod = _pod(job, name[: 58 - len(suffix)] + suffix)
    pod["metadata"]["finalizers"] = [_TRACKING]
    pod["metadata"]["annotations"][INDEX] = pod["metadata"]["labels"][INDEX] = str(index)
    for prefix in ("", "batch.kubernetes.io/"):
        pod["metadata"]["labels"] |= {f"{prefix}job-name": name, f"{prefix}controller-uid": uid}
    return pod


def _replica_set(deployment):
    metadata, template = deployment["metadata"], copied(deployment["spec"]["template"])
    revision = hashlib.sha256(orjson.dumps(template)).hexdigest()[:10]
    labels = template["metadata"]["labels"] = template["metadata"]["labels"] | {"pod-template-hash": revision}
    # Kubernetes cuts the Deployment's name short, so that the hash fits.
    name = f"{metadata['name'][: MAX_NAME - len(revision) - 1]}-{revision}"
    return {
        "metadata": _below(deployment) | {"name": name, "labels": labels, "annotations": metadata.get("annotations")},
        "spec": {"replicas": deployment["spec"]["replicas"], "selector": {"matchLabels": labels}, "template": template},
    }
