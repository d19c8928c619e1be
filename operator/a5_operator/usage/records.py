"""What one job and one pod have used. The operator and the agent export these, and `a5ctl usage` adds them up."""

from collections.abc import Mapping
from dataclasses import dataclass

from a5_operator.api import keys
from a5_operator.api.restarts import Activity, NPUSeconds
from a5_operator.workloads import adapters
from a5_operator.workloads.pods import Pod


@dataclass(frozen=True)
class JobTime:
    """The NPU-seconds of one RankTable. A job that is deleted and created again has two."""

    namespace: str
    job: str
    seconds: Mapping[Activity, float]


@dataclass(frozen=True)
class HeldTime:
    """The NPU-seconds for which some pods of a job held their NPUs."""

    namespace: str
    job: str
    held: float
    measured: float = 0
    """The part of `held` that belongs to pods whose NPUs' utilization is known."""
    busy: float = 0
    """`measured`, times the mean utilization."""


@dataclass(frozen=True)
class Holder:
    """A pod holds its NPUs from the moment kubelet admits it until it is finished or gone."""

    namespace: str
    job: str
    pod: str
    uid: str
    npus: float
    """A share counts as its fraction of an NPU."""
    since: int
    until: float | None
    """None while the pod holds them."""

    @classmethod
    def of(cls, pod: Pod, shares_per_npu: int | None = None) -> "Holder | None":
        """`shares_per_npu` is that of the pod's node. Without it, shares are not counted."""
        npus = pod.npus + (pod.shares / shares_per_npu if shares_per_npu else 0)
        if not npus or pod.started_at is None or pod.rejected:
            return None
        until = max(pod.finished_at or 0, pod.started_at) if pod.finished else None
        return cls(pod.namespace, _job_name(pod), pod.name, pod.uid, npus, pod.started_at, until)

    def held_time(self, now: float, utilization: float | None) -> HeldTime:
        held = self.npus * max((now if self.until is None else self.until) - self.since, 0)
        if utilization is None:
            return HeldTime(self.namespace, self.job, held)
        return HeldTime(self.namespace, self.job, held, held, held * utilization)


def seconds_until(spent: NPUSeconds, now: float) -> dict[Activity, float]:
    """Adds the time of the current activity to the stored sums."""
    seconds: dict[Activity, float] = {activity: getattr(spent, activity.lower()) for activity in Activity}
    if spent.activity is not None:
        seconds[spent.activity] += max(now - spent.since, 0) * spent.npus
    return seconds


def _job_name(pod: Pod) -> str:
    """A pod outside any gang has no RankTable. It goes by its workload, with a slash that no table's name can have."""
    ref = pod.orphan_of or pod.member.ref
    if pod.managed and pod.npus:
        return pod.rank_annotations.get(keys.TABLE) or adapters.table_name(ref)
    workload = pod.owner if pod.owner and ref.is_pods else ref
    return f"{workload.kind.lower()}/{workload.name}"
