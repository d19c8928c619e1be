"""The operator places a labelled pod where kube-scheduler would accept it, and whenever kube-scheduler would.

A5_SEEDS=300 runs that many seeds, and A5_SEEDS=17,40-49 runs those.
"""

import os

import pytest

from tests.differential import compare
from tests.differential.stage import Stage

_ENOUGH_FOR_EVERY_FILTER = 300


def parse_seeds(text):
    if text.isdigit():
        return list(range(int(text)))
    spans = (part.partition("-") for part in text.split(",") if part)
    return [seed for first, _, last in spans for seed in range(int(first), int(last or first) + 1)]


SEEDS = parse_seeds(os.environ.get("A5_SEEDS", "24"))


@pytest.mark.timeout(300 + 10 * len(SEEDS))
@pytest.mark.slow
async def test_the_operator_agrees_with_the_scheduler(lab):
    report = compare.Report()
    try:
        async with Stage(lab.client) as stage:
            for seed in SEEDS:
                await compare.run(stage, seed, report)
    finally:
        print(report)
    assert list(map(str, report.disagreements)) == []
    if len(SEEDS) >= _ENOUGH_FOR_EVERY_FILTER:
        assert min(report.count("placed"), report.count("refused")) >= len(SEEDS) / 5
        assert {name for name, _ in report.decided} == set(compare.FILTERS)
