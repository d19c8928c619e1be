"""make soak. Exits with 1 on a violation."""

import argparse
import asyncio
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

from tests.soak import guards
from tests.soak.rig import Rig
from tests.soak.run import Soak


async def soak(options, source):
    began = time.monotonic()
    async with Rig(options.nodes, source).running() as rig:
        run = Soak(rig, options.seed, lambda text: print(f"{time.monotonic() - began:4.0f} s  {text}", file=sys.stderr))
        try:
            return await run.run(options.faults, leave_out=options.leave_out)
        finally:
            run.save(options.logs)
            show(run.report)


def show(report):
    for title, counts in (
        ("Faults", report.faults),
        ("Faults that took no effect, and are not counted", report.missed),
        ("Kills in mid-restart", report.mid_restart),
        ("Users' actions", report.actions),
        ("Claims, shares and switches", report.interfaces),
        ("Jobs at rest", report.states),
    ):
        print(f"{title}: {counts.total():,}")
        for kind, count in counts.most_common():
            print(f"  {count:5,}  {kind}")
    print(f"Container starts checked: {report.starts:,}, of which {report.starts_in_gap:,} in kubelet's gap")
    print(f"Generations checked: {report.generations:,}")
    print("Checked for invariants 9 and 10:")
    for kind, count in report.recovery.items():
        print(f"  {count:5,}  {kind}")
    print(f"Quiet spells checked: {len(report.spells):,}, the longest {max(report.spells, default=0):.0f} s")
    print(f"Violations: {len(report.violations):,}", *report.violations, sep="\n  ")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--nodes", type=int, default=5, choices=range(2, 17), metavar="2..16")
    parser.add_argument("--without", choices=guards.GUARDS, help="a guard to take out of a copy of the source")
    parser.add_argument("--leave-out", action="append", default=[], metavar="FAULT", help="a kind, as in the report")
    parser.add_argument("--logs", type=Path, default=Path("build/soak"), help="where the logs are left")
    options = parser.parse_args()
    logging.getLogger("a5_operator.kube.informer").setLevel(logging.ERROR)  # The sandbox's own watches break too.
    with tempfile.TemporaryDirectory() as copy:
        source = guards.source_without(options.without, Path(copy)) if options.without else guards.SOURCE.parent
        report = asyncio.run(soak(options, source))
    return bool(report.violations)


sys.exit(main())
