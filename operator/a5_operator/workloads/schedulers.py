"""Judges whether a scheduler runs. Kubernetes has no list of them, so this goes by what they leave behind."""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum

from a5_operator.api import meta
from a5_operator.api.meta import Json

STALL_SECONDS = 120
_LEASE_SECONDS = 300
_STOCK_NAME = "kube-scheduler"
"""Every cluster has a Lease of this name, and its scheduler answers to another."""


class Presence(StrEnum):
    RUNS = "runs"
    """Or nothing speaks against it."""
    UNSEEN = "unseen"
    """There is no sign of it, but it may be one that has had no pod yet."""
    STALLED = "stalled"
    """There is no sign of it, and pods wait for it."""


def by_pods(pods: Sequence[Json], now: int) -> Presence:
    """From all the pods that name the scheduler. Those that it once bound stay after it is removed."""
    handled = [_created(pod) for pod in pods if _was_handled(pod)]
    waiting = (pod for pod in pods if not _was_handled(pod) and not pod["spec"].get("schedulingGates"))
    latest = max(handled, default=-1)
    if any(_created(pod) > latest and now - _last_write(pod) > STALL_SECONDS for pod in waiting):
        return Presence.STALLED
    return Presence.RUNS if handled else Presence.UNSEEN


def any_handled(pods: Iterable[Json]) -> bool:
    return any(map(_was_handled, pods))


def is_named_after(scheduler: str, name: str) -> bool:
    """Whether a Lease or Deployment of this name is likely to be the scheduler's, as volcano-scheduler is volcano's."""
    wanted, found = _words(scheduler), _words(name)
    return name != _STOCK_NAME and (wanted == found or ("scheduler" in found and {"scheduler"} != wanted <= found))


def holds_lease(scheduler: str, leases: Iterable[Json], now: int) -> bool:
    """A holder's identity starts with the name of its pod."""
    for lease in leases:
        spec, name = lease.get("spec") or {}, lease["metadata"]["name"]
        names = (name, "" if name == _STOCK_NAME else spec.get("holderIdentity") or "")
        is_fresh = now - meta.unix_time(spec.get("renewTime")) < _LEASE_SECONDS
        if is_fresh and any(is_named_after(scheduler, each) for each in names):
            return True
    return False


def _words(name: str) -> set[str]:
    return set(re.split("[-._]", name))


def _was_handled(pod: Json) -> bool:
    conditions = pod.get("status", {}).get("conditions") or ()
    refused = any(each["type"] == "PodScheduled" and each.get("reason") != "SchedulingGated" for each in conditions)
    return refused or bool(pod["spec"].get("nodeName"))


def _created(pod: Json) -> int:
    return meta.unix_time(pod["metadata"].get("creationTimestamp"))


def _last_write(pod: Json) -> int:
    """A pod may have lost its last gate only now."""
    return max(
        [_created(pod), *(meta.unix_time(each.get("time")) for each in pod["metadata"].get("managedFields", ()))]
    )
