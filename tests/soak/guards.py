"""Guards that can be taken out of a copy of the source, to show that the checker misses them."""

import shutil
from pathlib import Path

import a5_operator

SOURCE = Path(a5_operator.__file__).parent

# The file, what is there, and what replaces it.
GUARDS = {
    "hold": (
        "agent/prepare/delivery.py",
        "if reason := obstacle(table, name, pod.uid, npus):",
        'if reason := "no table yet" * (table is None or not table.status.digest):',
    ),
    "promises": ("placement/occupancy.py", "return [self.pods[rank] for rank in ranks]", "return []"),
    "restart": (
        "lifecycle/decision.py",
        "if not state.in_place and (table.digest != old.digest or state.gang.settings.preflight):",
        "if False:",
    ),
    "barrier": (
        "lifecycle/attempts.py",
        "if member.said(attempt.number, *_IDLE) or (report is not None and report.state is SupervisorState.ABSENT):",
        "if True:",
    ),
    "interrupt": (
        "workloads/shields.py",
        "return retries.as_disrupted(failed, now, _INTERRUPTED)",
        "return body",
    ),
    "claim-hold": (
        "agent/dra/preparer.py",
        "table = await self.delivery.fetch_when_ready(record.pod, record.npus, wait, self.tables.watching)",
        "pass",
    ),
    "holders": ("agent/holders.py", "return tuple(sorted(map(str, by_pod.values())))", "return ()"),
}


def source_without(guard, directory):
    """Returns what to put on PYTHONPATH."""
    file, guarded, unguarded = GUARDS[guard]
    copy = shutil.copytree(SOURCE, directory / SOURCE.name, ignore=shutil.ignore_patterns("__pycache__"))
    text = (copy / file).read_text()
    if text.count(guarded) != 1:
        raise LookupError(f"{file} no longer has the line `{guarded}`; update {__file__}")
    (copy / file).write_text(text.replace(guarded, unguarded))
    return directory
