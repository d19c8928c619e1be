"""Works out by when a gang will have left its nodes, from its workload's deadline and its pods' own."""

from collections.abc import Sequence
from typing import NamedTuple

from a5_operator.api import meta
from a5_operator.api.meta import Json
from a5_operator.workloads.info import WorkloadInfo
from a5_operator.workloads.pods import Pod

_LONGEST_SECONDS = 2**31
"""A longer deadline is as good as none, and its end might not be a date."""


class Lifetime(NamedTuple):
    """The times include the pods' grace period."""

    endless: bool
    """The pods are servers, which run until someone removes them."""
    ends_at: int | None
    """The Unix time, if the workload has a deadline. That also counts the time in the queue."""
    run_seconds: int | None
    """The longest that the pods run, if they have deadlines and are not made again."""


def of(info: WorkloadInfo, pods: Sequence[Pod]) -> Lifetime:
    grace = max(pod.grace_seconds for pod in pods)
    ends_at = run_seconds = None
    if info.deadline and 0 < info.deadline.seconds + grace < _LONGEST_SECONDS:
        # A controller's clock starts no later than it creates the pods.
        ends_at = (info.deadline.since or created_at(pods)) + info.deadline.seconds + grace
    if all(pod.active_seconds and (pod.owner is None or info.fails_with_pod) for pod in pods):
        longest = max(pod.active_seconds or 0 for pod in pods) + grace
        run_seconds = longest if longest < _LONGEST_SECONDS else None
    always_restart = not run_seconds and all(pod.always_restarts for pod in pods)
    return Lifetime(is_server(info, always_restart), ends_at, run_seconds)


def is_server(info: WorkloadInfo, always_restart: bool) -> bool:
    """`always_restart` says that no pod of the gang ends by itself."""
    if info.endless is not None:
        return info.endless
    has_deadline = info.deadline is not None and info.deadline.seconds < _LONGEST_SECONDS
    return always_restart and not has_deadline and not info.ends_with_leader


def always_restarts(spec: Json) -> bool:
    """Whether a pod with this spec never ends by itself."""
    return spec.get("restartPolicy", "Always") == "Always" and not spec.get("activeDeadlineSeconds")


def created_at(pods: Sequence[Pod]) -> int:
    """Returns the Unix time at which the last of the pods was created."""
    return meta.unix_time(max(pod.created for pod in pods))
