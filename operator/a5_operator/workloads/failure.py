"""How a pod's container last failed, and what is said of a diagnosis."""

from typing import NamedTuple

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import Diagnosis


class Failure(NamedTuple):
    container: str
    restarts: int
    """Before the run that failed."""
    restarted: bool
    """If so, its log is the container's previous one."""
    ended_at: int
    """Unix seconds."""
    exit: str


def latest(status: Json, main: str) -> Failure | None:
    """That of the main container. Another counts only if it has failed the pod."""
    containers = [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]
    for found in sorted(containers, key=lambda found: found["name"] != main):
        current = (found.get("state") or {}).get("terminated")
        ended = current or (found.get("lastState") or {}).get("terminated") or {}
        counts = found["name"] == main or status.get("phase") == "Failed"
        if counts and ended.get("exitCode") and ended.get("finishedAt"):
            when = meta.unix_time(ended["finishedAt"])
            cause = f", {ended['reason']}" if ended.get("reason", "Error") != "Error" else ""
            # The count rises only when the container runs again.
            restarts = found.get("restartCount", 0) - ("running" in (found.get("state") or {}))
            return Failure(found["name"], restarts, not current, when, f"exit code {ended['exitCode']}{cause}")
    return None


def is_news(new: Diagnosis, old: Diagnosis | None) -> bool:
    """More echoes of the same failure are not."""
    fields = ("code", "pod", "generation", "restarts")
    return old is None or any(getattr(new, field) != getattr(old, field) for field in fields)


def why_final(diagnosis: Diagnosis) -> str:
    return f'{diagnosis.code} would end every retry too. To retry all the same, set {keys.RETRY_USER_ERRORS}: "true".'
