"""What the operator counts and times. docs/reference/metrics.md lists each metric."""

import collections
import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from a5_operator.api import meta, npunode, ranktable
from a5_operator.api.ranktable import Phase, RankTableStatus
from a5_operator.api.restarts import Activity
from a5_operator.controller.cache import Cache
from a5_operator.controller.job_metrics import JobMetrics
from a5_operator.controller.webhook.keyring import Pair
from a5_operator.kube.informer import Key
from a5_operator.kube.workqueue import WorkQueue
from a5_operator.placement.occupancy import RankTableInfo

REGISTRY = CollectorRegistry()

_WORK = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30)
_WAITS = (1, 2.5, 5, 15, 30, 60, 120, 300, 900, 3600, 4 * 3600, 24 * 3600)


def _seconds(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    return Histogram(f"a5_{name}_seconds", text, labels, buckets=buckets, registry=REGISTRY)


QUEUE_WAIT = _seconds("queue_wait", "Time from being due to being taken by a worker.", _WORK)
RECONCILE = _seconds("reconcile", "Time for one step of one job.", _WORK, "result")
PLAN = _seconds("plan", "Time to plan for every job in the queue, once.", _WORK)
PREEMPTION = _seconds("preemption", "Time to look for victims for every job in the queue, once.", _WORK)
BUILD = _seconds("table_build", "Time to build and check a table.", _WORK)
QUEUE_TIME = _seconds("job_line", "Time from joining the queue to having a plan.", _WAITS)
_START = _seconds("job_start", "Time from a job's first pod to its first Ready.", _WAITS)
_REPAIR = _seconds("job_repair", "Time from the decision to repair a job to its next Ready.", _WAITS)
_WEBHOOK = _seconds("webhook", "Time to judge a new pod or workload.", _WORK, "result")
_REPAIRS = Counter("a5_job_repairs", "Restarts of a job to leave a faulty or drained node.", registry=REGISTRY)
PREEMPTIONS = Counter("a5_job_preemptions", "Jobs that gave way to one of higher priority.", registry=REGISTRY)
_REPLANS = Counter("a5_job_replans", "Plans that had to be given up.", registry=REGISTRY)

_QUEUES: weakref.WeakSet[WorkQueue[Key]] = weakref.WeakSet()

# A rate needs the zero before the first failure.
for _result in ("done", "conflict", "failed"):
    RECONCILE.labels(_result)


def work_queue() -> WorkQueue[Key]:
    """A new queue whose depth and runs show in the metrics."""

    def observe(result: str, waited: float, ran: float) -> None:
        QUEUE_WAIT.observe(waited)
        RECONCILE.labels(result).observe(ran)

    _QUEUES.add(queue := WorkQueue[Key](observe))
    return queue


@contextlib.contextmanager
def admission() -> Iterator[None]:
    began, result = time.monotonic(), "refused"
    try:
        yield
        result = "admitted"
    finally:
        _WEBHOOK.labels(result).observe(time.monotonic() - began)


@dataclass
class Stopwatch:
    """Times the start and the repairs of one job. A repair that another leader began is not timed."""

    _repair_began: float | None = None

    def written(self, before: RankTableInfo, new: RankTableStatus) -> None:
        old = before.status
        _REPLANS.inc(max(new.replans - old.replans, 0))
        PREEMPTIONS.inc(max(new.preemptions - old.preemptions, 0))
        if new.repairs > old.repairs:
            _REPAIRS.inc()
            self._repair_began = self._repair_began or time.monotonic()
        if new.phase is Phase.READY and not old.pods:
            _START.observe(max(time.time() - meta.unix_time(before.body["metadata"]["creationTimestamp"]), 0))
        if new.phase is Phase.READY and self._repair_began is not None:
            _REPAIR.observe(time.monotonic() - self._repair_began)
            self._repair_began = None


class NPUTime(Collector):
    """Counts each job's NPUs times the seconds that it spends on an activity, while this replica leads."""

    def __init__(self) -> None:
        self._npus: collections.Counter[tuple[str, Activity]] = collections.Counter()
        self._totals: dict[tuple[str, Activity], float] = {}
        self._counted_until: dict[tuple[str, Activity], float] = {}

    def on_table(self, old: RankTableInfo | None, new: RankTableInfo | None) -> None:
        for table, sign in ((old, -1), (new, 1)):
            if table and (spent := table.status.npu_seconds) and spent.activity:
                namespace = table.body["metadata"]["namespace"]
                for activity in Activity:  # A rate needs the zero before the first second.
                    self._count((namespace, activity))
                self._npus[namespace, spent.activity] += sign * spent.npus

    def stop(self) -> None:
        for series in list(self._totals):
            self._count(series)
        self._npus.clear()

    def collect(self) -> Iterator[Metric]:
        text = "Seconds that jobs have spent on an activity, times their NPUs."
        family = CounterMetricFamily("a5_job_npu_seconds", text, labels=["namespace", "activity"])
        for namespace, activity in sorted(self._totals):
            family.add_metric([namespace, activity.lower()], self._count((namespace, activity)))
        yield family

    def _count(self, series: tuple[str, Activity]) -> float:
        now = time.monotonic()
        seconds, self._counted_until[series] = now - self._counted_until.get(series, now), now
        self._totals[series] = self._totals.get(series, 0) + seconds * self._npus[series]
        return self._totals[series]


NPU_TIME = NPUTime()
REGISTRY.register(NPU_TIME)
JOBS = JobMetrics()
REGISTRY.register(JOBS)


@dataclass(eq=False)
class Gauges(Collector):
    """Read from the cache at each scrape. Only the leader reports the cluster, so that sums are right."""

    cache: Callable[[], Cache | None]
    certificate: Callable[[], Pair | None]

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("a5_operator_leader", "1 on the replica that writes.", self.cache() is not None)
        if pair := self.certificate():
            name = "a5_operator_certificate_expiry_timestamp_seconds"
            yield GaugeMetricFamily(name, "When the webhook's certificate ends.", pair.expires.timestamp())
        if cache := self.cache():
            depth = sum(queue.depth() for queue in _QUEUES)
            yield GaugeMetricFamily("a5_queue_depth", "Jobs that wait for a worker.", depth)
            yield GaugeMetricFamily("a5_network_faults", "NetworkFault objects.", len(cache.network_faults))
            yield _agents_down(cache)
            yield from _jobs([table.status for table in cache.tables.values()])


def _agents_down(cache: Cache) -> Metric:
    counts = collections.Counter(each.agent_down.reason for each in cache.npu_nodes.values() if each.agent_down)
    family = GaugeMetricFamily("a5_agents_down", "Nodes whose agent is down, by the reason.", labels=["reason"])
    for reason in npunode.AGENT_DOWN:
        family.add_metric([reason], counts[reason])
    return family


def _jobs(statuses: list[RankTableStatus]) -> Iterator[Metric]:
    jobs = GaugeMetricFamily("a5_jobs", "RankTables, by phase and the reason of Ready.", labels=["phase", "reason"])
    states = collections.Counter((status.phase.value, _reason(status, ranktable.READY)) for status in statuses)
    for state, count in sorted(states.items()):
        jobs.add_metric(state, count)
    yield jobs
    degraded = GaugeMetricFamily("a5_jobs_degraded", "Unfinished RankTables that are Degraded.", labels=["reason"])
    reasons = (_reason(status, ranktable.DEGRADED) for status in statuses if status.phase is not Phase.FINISHED)
    for reason, count in sorted(collections.Counter(filter(None, reasons)).items()):
        degraded.add_metric([reason], count)
    yield degraded


def _reason(status: RankTableStatus, kind: str) -> str:
    found = meta.find(status.conditions, kind)
    return found.reason if found else ""
