"""Exports when each pod of the node took and returned its NPUs, which `a5ctl usage` reads back for a period.

The times are those of the pod's own status, so they do not depend on when the agent started or is scraped.
"""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from a5_operator.usage.ended import RecentlyEnded
from a5_operator.usage.records import Holder
from a5_operator.workloads.pods import Pod

MAX_ENDED_PODS = 64
_LABELS = ["namespace", "job_name", "pod_name", "uid"]


class PodMetrics:
    def __init__(
        self, shares_per_npu: Callable[[], int | None] = lambda: None, claimed_by: Callable[[str], int] = lambda _: 0
    ) -> None:
        """A pod with shares counts as their fraction of an NPU.

        `claimed_by` counts the NPUs of a pod's prepared claims, which the spec of an unlabelled pod does not tell.
        """
        self._shares_per_npu = shares_per_npu
        self._claimed_by = claimed_by
        self._holding: dict[str, Holder] = {}
        self._ended = RecentlyEnded[Holder](MAX_ENDED_PODS)

    def on_claims(self, pods: Iterable[Pod]) -> None:
        """Counts the claims that have been prepared since these pods last changed."""
        for pod in pods:
            if not pod.npus and self._claimed_by(pod.uid):
                self.on_pod(pod, pod)

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        now = time.time()
        before = self._holding.pop(old.uid, None) if old else None
        if new and not (new.npus or new.shares):
            # Kubelet unprepares a claim before it writes the pod's last status.
            new = dataclasses.replace(
                new, npus=self._claimed_by(new.uid) or (int(before.npus) if before and before.uid == new.uid else 0)
            )
        if before and (new is None or new.uid != before.uid):
            self._ended.add(before.uid, dataclasses.replace(before, until=now), now, now)
        if new is None or (holder := Holder.of(new, self._shares_per_npu())) is None:
            return
        if holder.until is None:
            self._holding[new.uid] = holder
        elif new.finished_at is None:
            # The status has no time. An agent that did not see the end leaves it to the samples that Prometheus has.
            if before and before.uid == new.uid:
                self._ended.add(new.uid, dataclasses.replace(holder, until=now), now, now)
        elif old is None or old.uid != new.uid or not old.finished:
            self._ended.add(new.uid, holder, holder.until, now)

    def collect(self, percents: Mapping[tuple[str, str], Sequence[float]]) -> Iterator[Metric]:
        """`percents` has the AI core use of each pod's NPUs, by its namespace and name."""
        now = time.time()
        npus = GaugeMetricFamily("a5_pod_npus", "NPUs that the pod holds, or held.", labels=[*_LABELS, "state"])
        since = GaugeMetricFamily("a5_pod_held_since_timestamp_seconds", "When it took its NPUs.", labels=_LABELS)
        text = "When it returned its NPUs, or else the present time."
        until = GaugeMetricFamily("a5_pod_held_until_timestamp_seconds", text, labels=_LABELS)
        text = "The mean AI core use of its NPUs, from 0 to 1."
        utilization = GaugeMetricFamily("a5_pod_npu_utilization_ratio", text, labels=_LABELS)
        for holder in (self._ended.by_uid(now) | self._holding).values():
            labels = [holder.namespace, holder.job, holder.pod, holder.uid]
            npus.add_metric([*labels, "holding" if holder.until is None else "ended"], holder.npus)
            since.add_metric(labels, holder.since)
            until.add_metric(labels, holder.until or now)
            if holder.until is None and (measured := percents.get((holder.namespace, holder.pod))):
                utilization.add_metric(labels, sum(measured) / len(measured) / 100)
        yield from (npus, since, until, utilization)
