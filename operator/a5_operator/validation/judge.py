"""Judges each part on one level, from the samples of nodes that should be equally fast.

A pair runs at its slower end, and has wrong sums if either end is faulty. So a good sample speaks for both ends, and a
bad one counts against an end only if the other end has done well with a third part.
"""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from a5_operator.validation.samples import Part, Problem, Sample

MIN_SAMPLES = 2
_SAMPLES_TO_BLAME = 3
_FAST_QUANTILE = 0.9


class Assessment(NamedTuple):
    problem: Problem | None = None
    certain: bool = True
    """False if the problem may as well be a partner's, or may have been an accident."""
    settled: bool = True
    """False while further samples could change the assessment."""
    ratio: float | None = None
    """The part's bandwidth as a share of its peers'."""
    compared: bool = False
    """Some peer was measured without this part's node."""
    message: str = ""


class _Rating(NamedTuple):
    partner: Part | None
    ratio: float


def judge(samples: Sequence[Sample], tolerance: float) -> dict[Part, Assessment]:
    """A part is slow if it is more than `tolerance`, a fraction, below its peers."""
    clean = [sample for sample in samples if sample.error is None]
    found = _speeds(clean, tolerance)
    for problem in (Problem.FAILED, Problem.WRONG):
        found |= _errors([sample for sample in samples if sample.error is problem], clean, problem)
    return found


def usual_speed(samples: Sequence[Sample], tolerance: float) -> float:
    """The median of the samples that are not slow. A plain median would be slow itself if half of the nodes were."""
    best: dict[Part, float] = defaultdict(float)
    for sample in samples:
        for part in sample.ends:
            best[part] = max(best[part], sample.bytes_per_second)
    fast = sorted(best.values())[round(_FAST_QUANTILE * (len(best) - 1))]
    lowest = fast * (1 - 1.5 * tolerance)
    return statistics.median(sample.bytes_per_second for sample in samples if sample.bytes_per_second >= lowest)


def _sides(sample: Sample) -> Iterator[tuple[Part, Part | None]]:
    """Yields each end with its partner."""
    if len(sample.ends) == 1:
        yield sample.ends[0], None
    else:
        yield sample.ends[0], sample.ends[1]
        yield sample.ends[1], sample.ends[0]


def _speeds(samples: Sequence[Sample], tolerance: float) -> dict[Part, Assessment]:
    groups: dict[Hashable, list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[sample.link, len(sample.ends[0].npus)].append(sample)
    ratings: dict[Part, list[_Rating]] = defaultdict(list)
    compared = set()
    for group in groups.values():
        usual = usual_speed(group, tolerance) or 1
        in_every_sample = set.intersection(*({part.node for part in sample.ends} for sample in group))
        for sample in group:
            for part, partner in _sides(sample):
                ratings[part].append(_Rating(partner, sample.bytes_per_second / usual))
                if part.node not in in_every_sample:
                    compared.add(part)
    good_with = {part: {partner for partner, ratio in own if ratio >= 1 - tolerance} for part, own in ratings.items()}
    return {part: _speed(part, own, good_with, tolerance, part in compared) for part, own in ratings.items()}


def _speed(
    part: Part, own: list[_Rating], good_with: Mapping[Part, set[Part | None]], tolerance: float, compared: bool
) -> Assessment:
    floor = 1 - tolerance
    telling = [each for each in own if each.partner is None or each.ratio >= floor or good_with[each.partner] - {part}]
    ratio = statistics.median([each.ratio for each in telling or own])
    if not telling:
        return Assessment(Problem.SLOW, certain=False, settled=False, ratio=ratio, compared=compared)
    # The lower bound keeps one very slow link from pulling down the mean of a sound NPU.
    score = sum([max(each.ratio, 1 - 2.5 * tolerance) for each in telling]) / len(telling)
    is_clear = abs(score - floor) >= tolerance / 2
    if score >= floor and (is_clear or len(telling) >= MIN_SAMPLES or len(telling) == len(own)):
        return Assessment(None, settled=is_clear and len(telling) >= MIN_SAMPLES, ratio=ratio, compared=compared)
    partners = {each.partner for each in telling}
    certain = len(telling) >= _SAMPLES_TO_BLAME and (None in partners or len(partners) > 1)
    return Assessment(Problem.SLOW, certain, certain and is_clear, ratio, compared)


def _errors(bad: Sequence[Sample], clean: Sequence[Sample], problem: Problem) -> dict[Part, Assessment]:
    """No error is put down to noise: each one either has a part to blame, or leaves its ends in doubt."""
    if not bad:
        return {}
    works = {part for sample in clean for part in sample.ends}
    partners: dict[Part, list[Part | None]] = defaultdict(list)
    messages = {}
    for sample in bad:
        for part, partner in _sides(sample):
            partners[part].append(partner)
            messages[part] = sample.message
    # A gang may fail by accident, but a wrong sum is no accident. If nothing works, the image is the likelier cause.
    needed = 1 if problem is Problem.WRONG else 2
    blamed = {part for part, own in partners.items() if works and own.count(None) >= needed}
    for part in sorted(partners, key=lambda part: (part in works, -len(set(partners[part])), part)):
        if len(works.intersection(partners[part]) - blamed) > 1:
            blamed.add(part)
    doubted = {part for sample in bad if blamed.isdisjoint(sample.ends) for part in sample.ends}
    return {
        part: Assessment(problem, certain=part in blamed, settled=part in blamed, message=messages[part])
        for part in blamed | doubted
    }
