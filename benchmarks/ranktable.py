"""How the cost of building and checking a table grows with its ranks. Every figure is a ratio from one run."""

import gc
import json
import time
from collections.abc import Callable

from a5_operator.fabric import survey, wiring
from a5_operator.fabric.products import Family, Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.ranktable import build, check

TOPOLOGY = wiring.topology_of(Family.POD)


def best_of_three(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        gc.collect()
        gc.disable()
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
        gc.enable()
    return min(times)


def measure(nodes: int) -> dict[str, float]:
    simulated = [SimulatedNode(product=Product.POD_950, index=index) for index in range(nodes)]
    fabrics = [survey.survey(node.hardware(), TOPOLOGY, survey.Site(node.name)) for node in simulated]
    shares = [build.Share(node, tuple(npu.physical_id for npu in node.npus)) for node in fabrics]
    linked = build.build(shares).data

    document = json.loads(linked)
    for rank in document["rank_list"]:
        for level in rank["level_list"]:
            level["net_instance_id"] = str(rank["rank_id"])
    unlinked = json.dumps(document, separators=(",", ":")).encode()
    del document
    assert check.check(linked, TOPOLOGY).usable and not check.check(unlinked, TOPOLOGY).links.by_layer
    return {
        "json.loads": best_of_three(lambda: json.loads(linked)),
        "build": best_of_three(lambda: build.build(shares)),
        "check": best_of_three(lambda: check.check(linked, TOPOLOGY)),
        "check, no pair linked": best_of_three(lambda: check.check(unlinked, TOPOLOGY)),
    }


if __name__ == "__main__":
    small, large = measure(1024), measure(8192)
    print(f"{'':22}{'8,192 ranks':>12}{'x json.loads':>14}{'65,536 ranks':>14}{'growth':>8}")
    for name, seconds in small.items():
        ratio = seconds / small["json.loads"]
        print(f"{name:22}{seconds:10.2f} s{ratio:14.1f}{large[name]:12.2f} s{large[name] / seconds:8.1f}")
