"""How many slow nodes `a5ctl validate` finds, and how many sound ones it blames. Nothing here ran on hardware.

A run takes the real rounds, the real reading of the pods' reports and the real judge through simulated gangs. A group
of NPUs runs at its slowest member, and every measurement has normal noise of its own. Each slow node has one of KINDS,
most of which show on one level only. It is found only if it has the status `failed`. A sound node is blamed if it has
the status `failed` or `inconclusive`.
"""

import argparse
import gc
import random
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from a5_operator.fabric.levels import Network
from a5_operator.validation import report, results, selection
from a5_operator.validation.levels import BETWEEN_NODES, Level, Node
from a5_operator.validation.report import Report, Status
from a5_operator.validation.rounds import Gang, Validation
from a5_operator.validation.samples import Outcome

TOLERANCE = 0.1
_GIGABYTES = {Level.MEMORY: 1400, Level.NODE: 50, Level.SCALE_OUT: 20}
_PAIRINGS = (1, 2, 3)
"""Within a node, NPU i meets NPU i xor each of these."""


class Defect(NamedTuple):
    levels: tuple[Level, ...]
    factor: float = 1
    npus: Sequence[int] = range(8)
    wrong: bool = False


KINDS = {
    "memory of one NPU": Defect((Level.MEMORY,), npus=(5,)),
    "memory of all NPUs": Defect((Level.MEMORY,)),
    "one NPU's all-reduce": Defect((Level.NODE, *BETWEEN_NODES), npus=(2,)),
    "the node's mesh": Defect((Level.NODE,)),
    "one NPU's uplink": Defect(BETWEEN_NODES, npus=(6,)),
    "all uplinks": Defect(BETWEEN_NODES),
    "scale-out alone": Defect((Level.SCALE_OUT,)),
}


def cluster(count: int, rack_nodes: int = 8, super_pod_nodes: int = 128) -> list[Node]:
    return [
        Node(f"node-{at:04}", "950", 8, at // super_pod_nodes, at // rack_nodes, has_ub=True, scale_out=Network.ROCE)
        for at in range(count)
    ]


class Hardware:
    def __init__(self, defects: Mapping[str, Defect], noise: float = 0, seed: int = 0) -> None:
        self._defects = defects
        self._noise = noise
        self._chance = random.Random(seed)

    def run(self, level: Level, gang: Gang) -> Outcome:
        ranks = [(node.name, npu) for node in gang for npu in node.physical_ids]
        if len(gang) == 1:
            groups = [(Level.MEMORY, [rank]) for rank in range(len(ranks))]
            groups += [
                (level, [i, i ^ step]) for step in _PAIRINGS for i in range(len(ranks)) if i < i ^ step < len(ranks)
            ]
        else:
            groups = [(level, [i, i + gang[0].npus]) for i in range(gang[0].npus)]
        if len(ranks) > 2:
            groups.append((level, list(range(len(ranks)))))
        printed: dict[str, list[dict[str, object]]] = {node.name: [] for node in gang}
        for measured, members in groups:
            shared = self._measure(measured, [ranks[rank] for rank in members]) | {"ranks": members}
            for rank in members:
                printed[ranks[rank][0]].append(shared | {"npu": ranks[rank][1]})
        reports = {
            name: results.PodReport.model_validate({"measurements": own, "failures": []})
            for name, own in printed.items()
        }
        return results.outcome(level, list(reports), reports)

    def _measure(self, level: Level, members: list[tuple[str, int]]) -> dict[str, object]:
        defects = [d for name, npu in members if (d := self._defects.get(name)) and level in d.levels and npu in d.npus]
        factor = min((defect.factor for defect in defects), default=1) * self._chance.gauss(1, self._noise)
        return {
            "kind": "memory" if level is Level.MEMORY else "all-reduce",
            "bytes_per_second": int(_GIGABYTES.get(level, 40) * 1e9 * factor),
            "correct": not any(defect.wrong for defect in defects),
        }


def validate(nodes: list[Node], hardware: Hardware, selected: list[Node] | None = None) -> Report:
    selected = selected or nodes
    names = {node.name for node in selected}
    partners = selection.partners(selected, [node for node in nodes if node.name not in names])
    run = Validation({node.name: node for node in (*selected, *partners)}, names, nodes, TOLERANCE)
    for current in run.rounds():
        run.record(current, [hardware.run(current.level, gang) for gang in current.gangs])
    return report.of(run)


def trial(nodes: list[Node], seed: int, slow_nodes: int, factor: float = 0.8, noise: float = 0.05) -> Counter[str]:
    chosen = random.Random(seed).sample(nodes, slow_nodes)
    kinds = {node.name: list(KINDS)[index % len(KINDS)] for index, node in enumerate(chosen)}
    defects = {name: KINDS[kind]._replace(factor=factor) for name, kind in kinds.items()}
    result = validate(nodes, Hardware(defects, noise, seed))
    counts = Counter(slow=slow_nodes, sound=len(nodes) - slow_nodes, rounds=result.rounds)
    for each in result.nodes:
        if kind := kinds.get(each.node.name):
            counts.update(["found"] if each.status is Status.FAILED else [f"missed: {kind}"])
        elif each.status is not Status.PASSED:
            counts["blamed" if each.status in (Status.FAILED, Status.INCONCLUSIVE) else "sound but incomplete"] += 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1024)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--slow-share", type=float, default=0.05, help="the share of the nodes that are slow")
    parser.add_argument("--factor", type=float, default=0.8, help="a slow node's bandwidth")
    parser.add_argument("--noise", type=float, default=0.05, help="each measurement's standard deviation")
    given = parser.parse_args()
    gc.disable()  # A run makes millions of small objects, with no cycles for the collector to find.
    nodes, slow = cluster(given.nodes), round(given.nodes * given.slow_share)
    trials = [trial(nodes, seed, slow, given.factor, given.noise) for seed in range(given.seeds)]
    total = sum(trials, Counter[str]())
    found, blamed = total["found"] / total["slow"], total["blamed"] / total["sound"]
    print(f"slow nodes found     {total['found']:,} of {total['slow']:,} = {found:.2%} (target: at least 99%)")
    print(f"sound nodes blamed   {total['blamed']:,} of {total['sound']:,} = {blamed:.3%} (target: at most 0.1%)")
    print(f"most rounds          {max(each['rounds'] for each in trials)}")
    for key in sorted(total.keys() - {"found", "slow", "blamed", "sound", "rounds"}):
        print(f"{key}   {total[key]:,}")
    return 0 if found >= 0.99 and blamed <= 0.001 else 1


if __name__ == "__main__":
    sys.exit(main())
