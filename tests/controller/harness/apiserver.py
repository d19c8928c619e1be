"""The API server's storage. Tests and the other components call it directly, and the operator through a client."""

import asyncio
import contextlib
import itertools
import random
import time
import uuid
from typing import NamedTuple

from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, now
from tests.controller.harness import resources
from tests.controller.harness.resources import SERVED, copied

_OWN_METADATA = ("creationTimestamp", "generation", "deletionTimestamp", "deletionGracePeriodSeconds")


class Change(NamedTuple):
    version: int
    at: float
    kind: kinds.Kind
    old: dict | None
    new: dict | None


class ApiServer:
    """A stored object is replaced and never changed, so callers must not change what they get either."""

    def __init__(self):
        self.version = 100
        self.history = []
        self.listeners = []
        self.watch_delays = {}
        """By kind, the seconds that a change takes to reach a watch."""
        self._oldest_version = self.version
        self._objects = {kind: {} for kind in SERVED}
        self._watches = []
        self._random = random.Random(0)
        self._addresses = (f"10.96.{number // 250}.{number % 250 + 2}" for number in itertools.count())

    def get(self, kind, name, namespace=None):
        return self._objects[kind].get((namespace, name))

    def existing(self, kind, name, namespace=None):
        if (found := self.get(kind, name, namespace)) is None:
            raise ApiError(404, f'{kind.plural} "{name}" not found')
        return found

    def items(self, kind, namespace=None, labels="", fields=""):
        selects = resources.selector(kind, namespace, labels, fields)
        return [body for _, body in sorted(self._objects[kind].items()) if selects(body)]

    def everything(self):
        return [body for objects in self._objects.values() for body in objects.values()]

    def generated_name(self, prefix):
        return prefix[:58] + "".join(self._random.choices("bcdfghjklmnpqrstvwxz2456789", k=5))

    def create(self, kind, body):
        body = copied(body) | {"apiVersion": kind.api_version, "kind": SERVED[kind].kind}
        metadata = body["metadata"]
        if metadata.get("resourceVersion"):
            raise ApiError(500, "resourceVersion should not be set on objects to be created")
        metadata["name"] = metadata.get("name") or self.generated_name(metadata["generateName"])
        metadata["uid"] = str(uuid.UUID(int=self._random.getrandbits(128), version=4))
        metadata |= {"creationTimestamp": now(), "generation": 1}
        if SERVED[kind].has_status and kind != kinds.NODE:
            body.pop("status", None)
            if not resources.is_custom(kind):
                body["status"] = {"phase": "Pending"} if kind == kinds.POD else {}
        resources.validate(kind, _without_empty_fields(body))
        if kind == kinds.SERVICE:
            self._allocate_address(body["spec"])
        if _key(body) in self._objects[kind]:
            raise ApiError(409, f'{kind.plural} "{metadata["name"]}" already exists')
        return self._commit(kind, None, body)

    def update(self, kind, body, subresource=None):
        metadata = body["metadata"]
        old = self.existing(kind, metadata["name"], metadata.get("namespace"))
        if resources.is_custom(kind) and not metadata.get("resourceVersion"):
            raise ApiError(422, "metadata.resourceVersion: must be specified for an update")
        _check_preconditions(old, {"uid": metadata.get("uid")})
        return self._replace(kind, old, body, subresource)

    def patch(self, kind, name, namespace, patch, subresource=None, strategic=False):
        if strategic and resources.is_custom(kind):
            raise ApiError(415, "a custom resource takes no strategic merge patch")
        old = self.existing(kind, name, namespace)
        return self._replace(kind, old, resources.patched(old, patch, strategic), subresource)

    def change(self, body, patch, subresource=None):
        """A merge patch of an object that the caller has at hand."""
        namespace, name = _key(body)
        return self.patch(resources.kind_of(body), name, namespace, patch, subresource)

    def bind(self, pod, node):
        old = self.existing(kinds.POD, *reversed(_key(pod)))
        scheduled = {"conditions": [{"type": "PodScheduled", "status": "True"}]}
        self._commit(kinds.POD, old, resources.patched(old, {"spec": {"nodeName": node}, "status": scheduled}, True))

    def delete(self, body, **options):
        """Takes the fields of DeleteOptions. The object stays while it has finalizers or a grace period."""
        kind = resources.kind_of(body)
        old = self.existing(kind, *reversed(_key(body)))
        _check_preconditions(old, options.get("preconditions", {}))
        metadata, grace = dict(old["metadata"]), 0
        if kind == kinds.POD and old["spec"].get("nodeName") and not has_ended(old):
            grace = options.get("gracePeriodSeconds", old["spec"].get("terminationGracePeriodSeconds", 30))
        if options.get("propagationPolicy") == "Orphan":
            metadata["finalizers"] = [*metadata.get("finalizers", ()), "orphan"]
        if not grace and not metadata.get("finalizers"):
            return self._commit(kind, old, None)
        if grace >= metadata.get("deletionGracePeriodSeconds", grace + 1):
            return old
        metadata["generation"] += "deletionTimestamp" not in metadata
        deadline = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + grace))
        metadata |= {"deletionTimestamp": deadline, "deletionGracePeriodSeconds": grace}
        return self._commit(kind, old, old | {"metadata": metadata})

    @contextlib.contextmanager
    def watch(self, kind, since):
        """A queue of the kind's changes. It gets an ApiError when the connection is cut."""
        if since < self._oldest_version:
            raise ApiError(410, f"too old resource version: {since} ({self._oldest_version})")
        watch = (kind, since, asyncio.Queue())
        for change in self.history:
            _offer(watch, change)
        self._watches.append(watch)
        try:
            yield watch[2]
        finally:
            self._watches.remove(watch)

    def cut_watches(self):
        for _, _, queue in self._watches:
            while not queue.empty():
                queue.get_nowait()
            queue.put_nowait(ApiError(0, "the connection was reset"))

    def compact(self):
        """A watch from an earlier version now gets 410."""
        self._oldest_version = self.version

    def snapshot(self):
        return self.version, {kind: dict(objects) for kind, objects in self._objects.items()}

    def restore(self, snapshot):
        """As after an etcd restore: objects and versions go back, with no event."""
        self.version, objects = snapshot
        self._objects = {kind: dict(found) for kind, found in objects.items()}
        self.history = [change for change in self.history if change.version <= self.version]
        self.compact()
        self.cut_watches()
        for listener, kind in itertools.product(self.listeners, SERVED):
            listener(kind)

    def _allocate_address(self, spec):
        taken = {service["spec"]["clusterIP"] for service in self._objects[kinds.SERVICE].values()}
        if spec.get("clusterIP") in taken:
            raise ApiError(422, f"failed to allocate IP {spec['clusterIP']}: provided IP is already allocated")
        spec["clusterIP"] = spec.get("clusterIP") or next(found for found in self._addresses if found not in taken)
        spec["clusterIPs"] = [spec["clusterIP"]]

    def _replace(self, kind, old, body, subresource):
        _check_preconditions(old, {"resourceVersion": body["metadata"].get("resourceVersion")})
        if subresource and (subresource != "status" or not SERVED[kind].has_status):
            raise ApiError(404, "the server could not find the requested resource")
        new = copied(old if subresource else body) | {"apiVersion": old["apiVersion"], "kind": old["kind"]}
        if SERVED[kind].has_status:
            new.pop("status", None)
            if (status := (body if subresource else old).get("status")) is not None:
                new["status"] = copied(status)
        metadata = new["metadata"]
        if subresource and not resources.is_custom(
            kind
        ):  # Only a custom resource's status keeps all of the old metadata.
            metadata |= {
                field: copied(body["metadata"].get(field)) for field in ("labels", "annotations", "finalizers")
            }
        for field in _OWN_METADATA:
            metadata.pop(field, None)
        metadata |= {key: value for key, value in old["metadata"].items() if key in (*_OWN_METADATA, "resourceVersion")}
        metadata["uid"] = body["metadata"].get("uid") or old["metadata"]["uid"]
        if kind == kinds.SERVICE:
            new["spec"] = {field: old["spec"][field] for field in ("clusterIP", "clusterIPs")} | new["spec"]
        resources.validate(kind, _without_empty_fields(new), old)
        if new == old:
            return old
        metadata["generation"] += new.get("spec") != old.get("spec")
        is_released = metadata.get("deletionGracePeriodSeconds") == 0 and not metadata.get("finalizers")
        if is_released:
            self._commit(kind, old, None)
            return new
        return self._commit(kind, old, new)

    def _commit(self, kind, old, new):
        self.version += 1
        stamped = with_version(new or old, self.version)
        if new is None:
            del self._objects[kind][_key(old)]
        else:
            self._objects[kind][_key(new)] = stamped
        self.history.append(Change(self.version, time.monotonic(), kind, old, new and stamped))
        for watch in self._watches:
            _offer(watch, self.history[-1])
        for listener in self.listeners:
            listener(kind)
        return stamped


def has_ended(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def with_version(body, version):
    return body | {"metadata": body["metadata"] | {"resourceVersion": str(version)}}


def _offer(watch, change):
    kind, since, queue = watch
    if change.kind == kind and change.version > since:
        queue.put_nowait(change)


def _key(body):
    return body["metadata"].get("namespace"), body["metadata"]["name"]


def _check_preconditions(stored, preconditions):
    for field, value in preconditions.items():
        if value and value != stored["metadata"][field]:
            raise ApiError(409, f"{stored['kind']} {stored['metadata']['name']} has another {field} than {value}")


def _without_empty_fields(body):
    """Go's omitempty, for the fields that we empty."""
    for field in ("labels", "annotations", "finalizers", "ownerReferences"):
        if not body["metadata"].get(field):
            body["metadata"].pop(field, None)
    if body["kind"] == "Pod" and not body["spec"].get("schedulingGates"):
        body["spec"].pop("schedulingGates", None)
    return body
