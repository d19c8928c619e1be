"""Times the planning of one large job, the planning of many small jobs, and the reading of NPUNodes.

Times are processor time, so a busy machine distorts them less. The garbage collector is left on.
"""

import gc
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import orjson

from a5_operator.api import keys
from a5_operator.api.settings import Settings
from a5_operator.api.snapshot import simulated
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.levels import Network
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.placement import nodeinfo, planner, queue, request
from a5_operator.placement.nodes import parse_npu_node
from a5_operator.placement.request import Plan, PodSetRequest, Request
from a5_operator.placement.snapshot import Snapshot
from a5_operator.workloads.blocks import BlockSizes
from a5_operator.workloads.needs import Needs
from a5_operator.workloads.selectors import HOSTNAME, Requirement
from a5_operator.workloads.terms import SpreadConstraint

PODS, NODES, ROUNDS, JOBS = 1024, 8192, 5, 200
NEEDS = Needs(8, (("cpu", 64_000), ("memory", 2**39)))
NETWORKS = frozenset({Network.MESH, Network.UB, Network.ROCE})


class Layout(NamedTuple):
    """The nodes in a super pod and in a rack, or None if the cluster has none."""

    super_pod: int | None
    rack: int | None


CASES = {
    Layout(128, 8): [Settings(), Settings(super_pod_block=256), Settings(super_pod_block=256, rack_block=32)],
    Layout(1024, 8): [Settings(), Settings(super_pod_block=256, rack_block=32)],
    Layout(1024, None): [Settings()],
    Layout(2, 1): [Settings(), Settings(super_pod_block=16)],
    Layout(None, None): [Settings()],
}


def cluster(nodes: int, layout: Layout, busy: bool = True) -> list[nodeinfo.NodeInfo]:
    """In a busy cluster half of all nodes run a pod, and the share differs for each run of 8 nodes."""
    rng = random.Random(0)
    load = [rng.random() if busy else 0 for _ in range(nodes // 8)]
    found = []
    for index in range(nodes):
        super_pod, rack = (index // size if size else None for size in layout)
        npus = tuple(map(PhysicalId, range(8)))
        hardware = nodeinfo.Hardware(8, (frozenset(npus),), 8, super_pod, rack, networks=NETWORKS, kind=("pod", "1.0"))
        name, allocatable = f"node-{index:05}", {"pods": 110, "cpu": 192_000, "memory": 2**41, keys.RESOURCE: 8}
        labels = {HOSTNAME: name, "rack": str(rack), "super-pod": str(super_pod), "pool": "abc"[index // 8 % 3]}
        node = nodeinfo.Node(name, allocatable, labels)
        pods = [nodeinfo.PodUsage(NEEDS, held=npus)] if rng.random() < load[index // 8] else []
        found.append(nodeinfo.of(node, hardware, pods))
    return found


def milliseconds(node_infos: list[nodeinfo.NodeInfo], asked: Request) -> float:
    """Returns the mean, on a new snapshot each time. A mean includes GC pauses."""
    gc.collect()
    started = time.process_time()
    for _ in range(ROUNDS):
        answer = planner.plan(node_infos, asked)
        assert isinstance(answer, Plan), answer
    return 1000 * (time.process_time() - started) / ROUNDS


def measure(nodes: int, layout: Layout) -> list[float]:
    node_infos = cluster(nodes, layout)
    return [milliseconds(node_infos, Request(PODS, NEEDS, settings)) for settings in CASES[layout]]


def one_large_job() -> None:
    print(f"One job of {PODS:,} pods of 8 NPUs, the mean of {ROUNDS} runs. Sizes are in nodes.")
    print(f"{'super pod':>9}{'rack':>6}{'blocks':>9}{NODES:>10,} nodes{10 * NODES:>10,} nodes{'ratio':>8}")
    for layout, cases in CASES.items():
        times = measure(NODES, layout), measure(10 * NODES, layout)
        for settings, small, large in zip(cases, *times, strict=True):
            blocks = ", ".join(str(size // 8) for size in (settings.super_pod_block, settings.rack_block) if size)
            shape = f"{layout.super_pod or '-':>9}{layout.rack or '-':>6}{blocks or '-':>9}"
            print(f"{shape}{small:>13.1f} ms{large:>13.1f} ms{large / small:>8.1f}", flush=True)


def three_roles(key: str, skew: int, pools: bool) -> Request:
    """The roles differ in their NPUs, their CPUs and their blocks, and the largest is spread."""
    spread = (SpreadConstraint((Requirement("role", "In", ("rollout",)),), key, skew),)
    roles = [
        ("actor", 256, NEEDS, BlockSizes(128, 32)),
        ("rollout", 640, Needs(4, (("cpu", 32_000),), spread=spread), BlockSizes()),
        ("reward", 128, Needs(2, (("cpu", 8_000),)), BlockSizes()),
    ]
    selectors = [(Requirement("pool", "In", (pool,)),) if pools else () for pool in "abc"]
    parts = [
        PodSetRequest(pods, replace(needs, node_selector=selector), blocks, name, {"role": name})
        for (name, pods, needs, blocks), selector in zip(roles, selectors, strict=True)
    ]
    return request.of(parts, "default", Settings())


def with_roles() -> None:
    print(f"\n{PODS:,} pods in three roles, one of them spread, over {NODES:,} nodes. The target is 200 ms.")
    print(f"{'spread over':>12}{'maxSkew':>9}{'any node':>13}{'a pool each':>13}")
    node_infos = cluster(NODES, Layout(128, 8))
    for key, skew in (("super-pod", 1), ("rack", 4), (HOSTNAME, 1)):
        times = [milliseconds(node_infos, three_roles(key, skew, pools)) for pools in (False, True)]
        print(f"{key.rpartition('/')[2]:>12}{skew:>9}" + "".join(f"{each:>10.1f} ms" for each in times), flush=True)


class Scenario(NamedTuple):
    name: str
    shapes: list[Request]
    """The jobs take these in turn."""
    busy: bool = True
    spares: int = 0
    fits: bool = True
    layout: Layout = Layout(128, 8)


SMALL = [Request(1, Needs(1)), Request(1, NEEDS), Request(2, NEEDS), Request(3, NEEDS)]
TOO_LARGE = [
    Request(4096, NEEDS),
    Request(128, NEEDS, Settings(super_pod_block=1024)),
    Request(16, NEEDS, Settings(rack_block=128)),
    Request(1, Needs(8, (("cpu", 500_000),))),
]
SCENARIOS = [
    Scenario("2 pods each, idle cluster", [Request(2, NEEDS)], busy=False),
    Scenario("4 shapes, idle cluster", SMALL, busy=False),
    Scenario("4 shapes, busy cluster", SMALL),
    Scenario("4 shapes, busy, 1 spare per rack", SMALL, spares=1),
    Scenario("4 shapes that do not fit, busy", TOO_LARGE, fits=False),
    Scenario("4 shapes, busy, no super pods", SMALL, layout=Layout(None, None)),
]


def schedule_twice(scenario: Scenario, node_infos: list[nodeinfo.NodeInfo]) -> list[float]:
    """Returns the milliseconds for a new snapshot, and then for the same snapshot after a node has changed."""
    pending = [
        queue.PendingGang(
            queue.QueueKey(0, "", "default", f"job-{index:03}"),
            replace(scenario.shapes[index % len(scenario.shapes)], namespace="default", labels={"job": str(index)}),
        )
        for index in range(JOBS)
    ]
    snapshot, changed, times = Snapshot(node_infos), node_infos[0], []
    for _ in range(2):
        gc.collect()
        started = time.process_time()
        snapshot = snapshot.updated({changed.node.name: changed.with_pods(changed.pods)})
        answers = queue.schedule(snapshot, pending, scenario.spares)
        times.append(1000 * (time.process_time() - started))
        assert all(isinstance(answer, Plan) == scenario.fits for answer in answers.values()), scenario.name
    return times


def many_small_jobs(rounds: int = 7) -> None:
    print(f"\n{JOBS} jobs in one call, the median of {rounds} runs. The target is a ratio of 1.5.")
    print(f"{'':34}{'snapshot':10}{'1,024 nodes':>14}{'4,096 nodes':>14}{'ratio':>8}")
    for scenario in SCENARIOS:
        clusters = [cluster(nodes, scenario.layout, scenario.busy) for nodes in (1024, 4096)]
        # The two sizes alternate, so that both meet the same load on the machine.
        runs = [[schedule_twice(scenario, node_infos) for node_infos in clusters] for _ in range(rounds)]
        for call, name in enumerate(("new", "updated")):
            small, large = (statistics.median(run[size][call] for run in runs) for size in (0, 1))
            ratio = statistics.median(run[1][call] / run[0][call] for run in runs)
            print(
                f"{'' if call else scenario.name:34}{name:10}{small:>11.1f} ms{large:>11.1f} ms{ratio:>8.2f}",
                flush=True,
            )


def decode_and_read(texts: list[bytes]) -> tuple[float, float]:
    """Returns the seconds to decode the NPUNodes, and to decode and read them. The two alternate in small batches."""
    decoding, reading, parsed = 0.0, 0.0, []
    gc.collect()
    for start in range(0, len(texts), 64):
        batch = texts[start : start + 64]
        started = time.process_time()
        all(map(orjson.loads, batch))
        decoded = time.process_time()
        parsed += [parse_npu_node(orjson.loads(text)) for text in batch]
        reading += time.process_time() - decoded
        decoding += decoded - started
    assert not any(info.problem for info in parsed)
    return decoding, reading


def cold_reading(rounds: int = 7) -> None:
    texts = [orjson.dumps(simulated(SimulatedNode(product=Product.POD_950, index=index))[1]) for index in range(1024)]
    # Each run has a new process, in which no cache is filled and no model is built.
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
        runs = [pool.submit(decode_and_read, texts).result() for _ in range(rounds)]
    decoding, reading = (1000 * statistics.median(times) for times in zip(*runs, strict=True))
    ratio = statistics.median(with_reading / alone for alone, with_reading in runs)
    print(f"\n1,024 NPUNodes in a new process, the median of {rounds} runs. The target is a ratio of 3.")
    print(f"decode {decoding:.0f} ms, decode and read {reading:.0f} ms, ratio {ratio:.2f}")


if __name__ == "__main__":
    one_large_job()
    with_roles()
    many_small_jobs()
    cold_reading()
