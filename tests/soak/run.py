"""Rounds of faults and work, each followed by a quiet spell."""

import asyncio
import json
import random
import shutil
import time
from collections import Counter
from dataclasses import asdict, dataclass, field

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.sandbox import waiting
from tests.soak import quiet, recovery, users
from tests.soak.faults import Faults
from tests.soak.holders import CLAIM, PLUGIN

_FAULTS_A_SECOND = 4
_ACTIONS_A_SECOND = 2
_UNLABELLED_A_SECOND = 0.5
_QUIET_SECONDS = 90
_POLL_SECONDS = 0.5
_FIRST_SETTINGS = {keys.RESTART: "in-place", keys.MAX_RESTARTS: "5", keys.HANG_TIMEOUT: "3s"}


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    """Only those that took effect."""
    missed: Counter = field(default_factory=Counter)
    actions: Counter = field(default_factory=Counter)
    interfaces: Counter = field(default_factory=Counter)
    """What the run met of claims, shares and switches."""
    starts: int = 0
    starts_in_gap: int = 0
    generations: int = 0
    mid_restart: Counter = field(default_factory=Counter)
    recovery: dict = field(default_factory=dict)
    """How much evidence invariants 9 and 10 were checked on."""
    spells: list = field(default_factory=list)
    """The seconds that each took to come to rest."""
    states: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)


def _plain(value):
    return value.decode("latin-1") if isinstance(value, bytes) else list(value)


class Soak:
    def __init__(self, rig, seed, say):
        self.report = Report()
        self._rig = rig
        self._say = say
        self._random = random.Random(f"faults {seed}")
        self._users = users.Users(rig, random.Random(f"users {seed}"))
        self._faults = Faults(rig, self._users)
        self._scene = None
        self._first_interfaces = (PLUGIN, CLAIM) if seed % 2 else (CLAIM, PLUGIN)

    async def run(self, count, in_a_round=80, leave_out=()):
        """Stops at the first round with a violation."""
        report, deck = self.report, self._deck(leave_out)
        rig, (of_bystander, of_other) = self._rig, self._first_interfaces
        await asyncio.gather(*(rig.client.create(kinds.RESOURCE_CLAIM_TEMPLATE, each) for each in users.templates()))
        for machine in list(rig.machines.values())[:2]:
            await rig.choose_shared(machine, {7})
        bystander = users.workload("StatefulSet", users.BYSTANDER, pods=2, npus=1, through=of_bystander)
        await rig.client.create(users.WORKLOADS["StatefulSet"], bystander)
        # The first faults need a job that restarts in place.
        await self._users.create("Deployment", pods=2, npus=1, consent=True, settings=_FIRST_SETTINGS, through=of_other)
        await self._users.share()

        async def both_run():
            return len(self._rig.starts) == 4 and len(self._rig.journal.live()) == 2

        await waiting.until(both_run, "the first jobs")
        while report.faults.total() < count and not report.violations:
            # Some faults find nothing to spoil, and another round for them would take long.
            wanted = (count - report.faults.total()) * 5 // 4 + 2
            await self._storm([next(deck) for _ in range(min(in_a_round, wanted))])
            await self._rest()
            self._judge()
            await self._faults.mend()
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
                self.report.missed[kind] += 1

        async def work(act, rate):
            while striking:
                await act()
                await asyncio.sleep(1 / rate)

        striking = True
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(work(self._users.act, _ACTIONS_A_SECOND))
            tasks.create_task(work(self._users.act_without_label, _UNLABELLED_A_SECOND))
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
        found = [*rig.violations, *self._judge_recovery(), *rig.history.changed_under(rig.pods_with_one_table)]
        for started in rig.starts[report.starts :]:
            found += rig.history.judge(started)
        if sum(started.name.startswith(users.BYSTANDER) for started in rig.starts) != 2:
            found.append("a job that nobody touched, and that gave no consent, was restarted")
        report.violations += dict.fromkeys(found)
        report.starts, report.starts_in_gap = len(rig.starts), sum(started.in_gap for started in rig.starts)
        report.generations, report.actions, report.interfaces = len(rig.history), self._users.done, rig.counts

    def _judge_recovery(self):
        rig, commands = self._rig, self._rig.journal.commands()
        overlaps = dict.fromkeys(recovery.overlaps(commands, rig.outages))
        yield from (words for words, is_lost in overlaps if not is_lost)
        yield from recovery.mixed_tables(commands, rig.history, {started.uid: started.npus for started in rig.starts})
        for name, account in rig.accounts.items():
            yield from account.judge([command for command in commands if command.job == name])
        attempts = recovery.attempts_of(commands)
        jobs = [account.job for account in rig.accounts.values() if account.job]
        self.report.mid_restart = self._faults.mid_restart
        self.report.recovery = {
            "attempts": len(attempts),
            "attempts after a job's first": len(attempts) - len({job for job, _ in attempts}),
            "commands in attempts": sum(map(len, attempts.values())),
            "overlaps with a command on a lost node": sum(is_lost for _, is_lost in overlaps),
            "commands that exited with 0 on a signal": sum("saved" in command.marks for command in commands),
            "Jobs": len(jobs),
            "Jobs that got no podFailurePolicy": sum("podFailurePolicy" not in job["spec"] for job in jobs),
            "completed indexes": sum(len(recovery.completed_indexes(job)) for job in jobs),
            "pods that Jobs counted as failed": sum(job.get("status", {}).get("failed", 0) for job in jobs),
            "restarts charged to max-restarts": sum(account.restarts for account in rig.accounts.values()),
        }

    def save(self, directory):
        """The logs and the last scene, which end with the sandbox."""
        directory.mkdir(parents=True, exist_ok=True)
        for name in self._rig.processes():
            shutil.copy(self._rig.child(name).log, directory / f"{name.replace(' ', '-')}.log")
        shutil.copy(self._rig.sandbox.control_plane.audit_log, directory)
        shutil.rmtree(directory / "commands", ignore_errors=True)
        shutil.copytree(self._rig.journal.directory, directory / "commands")
        (directory / "changes.jsonl").write_text("".join(self._rig.changes))
        if self._scene is not None:
            (directory / "scene.json").write_text(json.dumps(asdict(self._scene), indent=1, default=_plain))
