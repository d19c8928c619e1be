"""The agent's own metrics. docs/reference/metrics.md lists them."""

import contextlib
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

REGISTRY = CollectorRegistry()

ALLOCATE = Histogram(
    "a5_agent_allocate_seconds",
    "Time to answer kubelet's Allocate.",
    buckets=(0.005, 0.025, 0.1, 0.5, 2.5),
    registry=REGISTRY,
)
ALLOCATE_FAILURES = Counter("a5_agent_allocate_failures", "Allocate calls that failed a pod.", registry=REGISTRY)
HOLD = Histogram(
    "a5_agent_hold_seconds",
    "Time for which one call from kubelet held a container or a claim. After a result of held, kubelet calls again.",
    ["result"],
    buckets=(0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30),
    registry=REGISTRY,
)
STARTED, HELD = HOLD.labels("started"), HOLD.labels("held")
HOLDING = Gauge("a5_agent_held_containers", "Containers that are being held now.", registry=REGISTRY)
DELIVERIES = Counter("a5_agent_table_deliveries", "Tables put in place for a container.", registry=REGISTRY)
FETCH = Histogram(
    "a5_agent_table_fetch_seconds",
    "Time to fetch, unpack and store a table, which is done once for the node.",
    buckets=(0.01, 0.05, 0.25, 1, 5, 20),
    registry=REGISTRY,
)


@contextlib.contextmanager
def holding() -> Iterator[None]:
    """Times one call from kubelet. An exception means that the container is still held."""
    began = time.monotonic()
    try:
        with HOLDING.track_inprogress():
            yield
    except Exception:
        HELD.observe(time.monotonic() - began)
        raise
    STARTED.observe(time.monotonic() - began)
