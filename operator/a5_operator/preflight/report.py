"""Formats the outcome. A diagnosis that scans this text must reach the same verdict that the text states."""

from __future__ import annotations

import json
from typing import Any

from a5_operator.diagnosis import codes, scan
from a5_operator.diagnosis.evidence import LoggedError
from a5_operator.preflight.measurement import MEMORY, Measurement
from a5_operator.preflight.outcome import Failure, Outcome


def as_text(outcome: Outcome) -> str:
    if not outcome.failures:
        lines = [
            f"preflight passed: ranks {outcome.ranks[0]} to {outcome.ranks[-1]} of {outcome.rank_count} "
            f"on {outcome.soc or 'an unnamed chip'}, from {outcome.source}; every sum is right",
            *(f"preflight skipped {step}: {why}" for step, why in sorted(outcome.skipped.items())),
        ]
    else:
        lines = [_failure_text(failure) for failure in outcome.failures]
        verdict = _verdict(outcome)
        if verdict["code"]:
            peer = "" if verdict["remote_rank"] is None else f" The other end is rank {verdict['remote_rank']}."
            # With a colon after the code, the log scanner would read this line as an error. The next two lines use
            # CANN's headings, which tell the scanner that they are advice.
            lines.append(f"preflight verdict {verdict['code']}, class {verdict['class']}.{peer}")
            lines += [f"  Possible Cause: {verdict['summary']}.", f"  Solution: {verdict['advice']}"]
    text = "\n".join([*map(_measurement_text, outcome.measurements or ()), *lines])
    return "".join(char if char.isprintable() or char in "\n\t" else " " for char in text) + "\n"


def as_json(outcome: Outcome) -> str:
    document = {
        "passed": not outcome.failures,
        "source": outcome.source,
        "soc": outcome.soc,
        "ranks": outcome.ranks,
        "rank_count": outcome.rank_count,
        "skipped": dict(sorted(outcome.skipped.items())),
        "failures": [
            {name: getattr(failure, name) for name in ("step", "device", "rank", "message", "log")}
            for failure in outcome.failures
        ],
        **_verdict(outcome),
    }
    if outcome.measurements is None:
        return json.dumps(document, indent=2) + "\n"
    # One line, so that a program can pick it out of the pod's log.
    return json.dumps({**document, "measurements": [each._asdict() for each in outcome.measurements]}) + "\n"


def _measurement_text(measurement: Measurement) -> str:
    if measurement.kind == MEMORY:
        what = "memory copy"
    elif len(measurement.ranks) == 2:
        what = f"all-reduce with rank {sum(measurement.ranks) - measurement.rank}"
    else:
        what = f"all-reduce of all {len(measurement.ranks)} ranks"
    npu = "" if measurement.npu is None else f", NPU {measurement.npu}"
    link = "" if measurement.link is None else f" on layer {measurement.layer} ({measurement.link})"
    result = f"{measurement.bytes_per_second / 1e9:.1f} GB/s{'' if measurement.correct else ', with wrong data'}"
    return f"rank {measurement.rank}{npu}: {what}{link}: {result}"


def _failure_text(failure: Failure) -> str:
    where = "" if failure.rank is None else f" on device {failure.device}, rank {failure.rank}"
    lines = [f"[ERROR] preflight failed at {failure.step}{where}. {failure.message}"]
    if failure.log:
        lines.append(failure.log)
    if failure.log and failure.rank is not None:
        lines.append(f"[ERROR] (PID:{failure.pid}, Device:{failure.device}, RankID:{failure.rank}) ERR02200 preflight")
    return "\n".join(lines)


def _finding(failures: list[Failure]) -> LoggedError | None:
    return scan.read("\n".join(map(_failure_text, failures)).encode(errors="replace")).finding


def _verdict(outcome: Outcome) -> dict[str, Any]:
    finding = _finding(outcome.failures)
    if finding is None:
        return dict.fromkeys(("code", "class", "remote_rank", "peer_device", "summary", "advice"))
    meaning = codes.describe(finding.cause)
    pair = next((each.pair for each in outcome.failures if each.pair and _finding([each]) == finding), None)
    peer = finding.remote_rank
    return {
        "code": finding.code,
        "class": finding.category,
        "remote_rank": pair[peer] if pair and peer is not None and peer < len(pair) else peer,
        "peer_device": finding.peer_device,
        "summary": meaning.summary,
        "advice": meaning.advice,
    }
