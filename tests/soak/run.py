"""Rounds of faults and work, each followed by a quiet spell."""

import asyncio
import json
import random
import shutil
import time
from collections import Counter
from dataclasses import asdict, dataclass, field

from a5_operator.sandbox import waiting
from tests.soak import quiet, users
from tests.soak.faults import Faults

_FAULTS_A_SECOND = 3.5
_ACTIONS_A_SECOND = 2
_QUIET_SECONDS = 90
_POLL_SECONDS = 0.5


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    """Only those that took effect."""
    missed: int = 0
    actions: Counter = field(default_factory=Counter)
    starts: int = 0
    starts_in_gap: int = 0
    generations: int = 0
    spells: list = field(default_factory=list)
    """The seconds that each took to come to rest."""
    states: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)


class Soak:
    def __init__(self, rig, seed, say):
        self.report = Report()
        self._rig = rig
        self._say = say
        self._random = random.Random(f"faults {seed}")
        self._users = users.Users(rig.client, random.Random(f"users {seed}"), len(rig.hardware))
        self._faults = Faults(rig, self._users)
        self._scene = None

    async def run(self, count, in_a_round=50, leave_out=()):
        """Stops at the first round with a violation."""
        report, deck = self.report, self._deck(leave_out)
        bystander = users.workload("StatefulSet", users.BYSTANDER, pods=2, npus=1)
        await self._rig.client.create(users.WORKLOADS["StatefulSet"], bystander)

        async def bystander_runs():
            return len(self._rig.starts) == 2

        await waiting.until(bystander_runs, "the first job")
        while report.faults.total() < count and not report.violations:
            await self._storm([next(deck) for _ in range(min(in_a_round, count - report.faults.total() + 2))])
            await self._rest()
            self._judge()
            self._faults.mend()
            self._say(
                f"{report.faults.total()} faults, {report.starts} starts; at rest after {report.spells[-1]:.0f} s"
            )
        return report

    def _deck(self, leave_out):
        """One of each kind comes first, so that a short run meets them all."""
        shares = Counter({kind: share for kind, (share, _) in self._faults.kinds.items() if kind not in leave_out})
        cards = list(shares)
        while True:
            yield from self._random.sample(cards, len(cards))
            cards = list(shares.elements())

    async def _storm(self, kinds):
        async def strike(kind, dice):
            if await self._faults.kinds[kind][1](dice):
                self.report.faults[kind] += 1
            else:
                self.report.missed += 1

        async def work():
            while striking:
                await self._users.act()
                await asyncio.sleep(1 / _ACTIONS_A_SECOND)

        striking = True
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(work())
            for kind in kinds:
                await asyncio.sleep(self._random.expovariate(_FAULTS_A_SECOND))
                task = tasks.create_task(strike(kind, random.Random(self._random.random())))
                if kind == "API server restarted":
                    await task  # Most other faults would find nothing to spoil.
            striking = False

    async def _rest(self):
        began = time.monotonic()
        while True:
            self._scene = await self._rig.scene()
            states, problems = quiet.review(self._scene)
            problems += [f"{name} is not ready" for name, worker in self._rig.processes().items() if not worker.ready]
            if not problems or self._rig.violations or time.monotonic() - began > _QUIET_SECONDS:
                break
            await asyncio.sleep(_POLL_SECONDS)
        self.report.spells.append(time.monotonic() - began)
        self.report.states += states
        if not self._rig.violations:
            self.report.violations += [f"after {_QUIET_SECONDS} s of quiet, {problem}" for problem in problems]

    def _judge(self):
        rig, report = self._rig, self.report
        found = [*rig.violations]
        for started in rig.starts[report.starts :]:
            found += rig.history.judge(started)
        if sum(started.name.startswith(users.BYSTANDER) for started in rig.starts) != 2:
            found.append("a job that nobody touched, and that gave no consent, was restarted")
        report.violations += dict.fromkeys(found)
        report.starts, report.starts_in_gap = len(rig.starts), sum(started.in_gap for started in rig.starts)
        report.generations, report.actions = len(rig.history), self._users.done

    def save(self, directory):
        """The logs and the last scene, which end with the sandbox."""
        directory.mkdir(parents=True, exist_ok=True)
        for name in self._rig.processes():
            shutil.copy(self._rig.child(name).log, directory / f"{name.replace(' ', '-')}.log")
        shutil.copy(self._rig.sandbox.control_plane.audit_log, directory)
        if self._scene is not None:
            (directory / "scene.json").write_text(json.dumps(asdict(self._scene), indent=1, default=list))
