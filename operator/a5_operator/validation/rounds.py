"""Decides what each round measures, from what the earlier ones found.

The levels are taken in turn, from the inside of a node outwards. All nodes are measured at once, so a level has at most
MAX_ROUNDS rounds whatever the cluster's size. A node that has failed takes no part in later levels.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from a5_operator.errors import UserError
from a5_operator.validation import findings, judge, pairing
from a5_operator.validation.findings import Finding
from a5_operator.validation.judge import Assessment
from a5_operator.validation.levels import BETWEEN_NODES, WITHIN_NODE, Level, Node
from a5_operator.validation.samples import Outcome, Part, Sample

MAX_ROUNDS = 12
_ROUNDS_TO_SETTLE = 6
"""Later rounds are only for nodes that still wait for a partner, as when one super pod is much the largest."""
_ROUNDS_TO_GIVE_UP = 3
"""By then three nodes have been in all their pairs. If none has worked, more rounds will not single anything out."""

Gang = tuple[Node, ...]


class Round(NamedTuple):
    number: int
    level: Level
    gangs: Sequence[Gang]


@dataclass
class Validation:
    """The caller takes each round from `rounds`, and gives its outcomes to `record` before it takes the next."""

    nodes: Mapping[str, Node]
    """The selected nodes that can be measured, and their partners."""
    selected: Collection[str]
    cluster: Collection[Node]
    tolerance: float
    not_tested: dict[str, str] = field(default_factory=dict)
    """Why a node could not be measured, or could no longer be."""
    rounds_run: int = 0
    findings: list[Finding] = field(default_factory=list)
    samples: dict[Level, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    assessed: dict[Level, dict[Part, Assessment]] = field(default_factory=lambda: defaultdict(dict))
    _misses: Counter[str] = field(default_factory=Counter)

    def rounds(self) -> Iterator[Round]:
        chance = random.Random(0)
        for level in (Level.NODE, *BETWEEN_NODES):
            judged = WITHIN_NODE if level is Level.NODE else (level,)
            met: dict[str, list[Node]] = defaultdict(list)
            for count in range(MAX_ROUNDS):
                is_hopeless = count >= _ROUNDS_TO_GIVE_UP and all(sample.error for sample in self.samples[level])
                if is_hopeless or not (gangs := self._gangs(level, judged, count, met, chance)):
                    break
                self.rounds_run += 1
                yield Round(self.rounds_run, level, gangs)
                for gang in gangs:
                    met[gang[0].name].append(gang[-1])
                    met[gang[-1].name].append(gang[0])
                for each in judged:
                    self._judge(each)
            for each in judged:
                self._conclude(each)

    def record(self, done: Round, outcomes: Sequence[Outcome]) -> None:
        """Raises UserError if the first round has measured nothing, which points at the image and not at the nodes."""
        samples = [sample for outcome in outcomes for sample in outcome.samples]
        if done.number == 1 and not any(sample.bytes_per_second for sample in samples):
            reasons = Counter(outcome.not_run or outcome.samples[0].message for outcome in outcomes)
            raise UserError(f"no node could be measured, so none is blamed. {reasons.most_common(1)[0][0]}")
        for sample in samples:
            self.samples[sample.level].append(sample)
        for gang, outcome in zip(done.gangs, outcomes, strict=True):
            for node in gang:
                # Either node may have kept a pair from starting, so each gets another try.
                self._misses[node.name] = self._misses[node.name] + 1 if outcome.not_run else 0
                if self._misses[node.name] >= len(gang):
                    self.not_tested[node.name] = outcome.not_run

    @property
    def failed(self) -> set[str]:
        return {node.name for finding in self.findings if finding.certain for node in finding.nodes}

    def _gangs(
        self,
        level: Level,
        judged: Sequence[Level],
        count: int,
        met: Mapping[str, Sequence[Node]],
        chance: random.Random,
    ) -> Sequence[Gang]:
        out = self.failed | self.not_tested.keys()
        nodes = [node for name, node in self.nodes.items() if name not in out]
        parts = [item for each in judged for item in self.assessed[each].items()]
        unsettled = {part.node for part, assessment in parts if not assessment.settled and count < _ROUNDS_TO_SETTLE}
        unsettled |= {node.name for node in nodes if not self._is_measured(node, level)}
        if level is Level.NODE:
            return [(node,) for node in nodes if node.name in unsettled]
        doubted = {part.node for part, assessment in parts if assessment.problem}
        # Partners are also paired with each other, as the peers that the selected nodes are compared with.
        wanted = {node.peers(level) for node in nodes if node.name in self.selected and node.pool(level) is not None}
        nodes = [node for node in nodes if node.peers(level) in wanted]
        return pairing.pairs(level, nodes, unsettled, doubted, met, chance)

    def _is_measured(self, node: Node, level: Level) -> bool:
        if level is Level.NODE and level not in node.inner_levels:
            return Part(node.name, tuple(node.physical_ids)) in self.assessed[Level.MEMORY]
        return Part(node.name) in self.assessed[level]

    def _judge(self, level: Level) -> None:
        groups: dict[Hashable, list[Sample]] = defaultdict(list)
        for sample in self.samples[level]:
            groups[self.nodes[sample.ends[0].node].peers(level)].append(sample)
        self.assessed[level] = {
            part: found for group in groups.values() for part, found in judge.judge(group, self.tolerance).items()
        }

    def _conclude(self, level: Level) -> None:
        groups: dict[Hashable, dict[Part, Assessment]] = defaultdict(dict)
        for part, assessment in self.assessed[level].items():
            groups[self.nodes[part.node].peers(level)][part] = assessment
        for group in groups.values():
            self.findings += findings.of_level(level, group, self.nodes, self.cluster)
