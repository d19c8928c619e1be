"""Runs one preflight under one deadline: checks the files, counts the NPUs in a child, then starts a child for each."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from a5_operator.preflight import files, handover, plan
from a5_operator.preflight.child import Child
from a5_operator.preflight.measurement import Measurement
from a5_operator.preflight.options import Options
from a5_operator.preflight.outcome import Failure, Outcome

_GRACE_SECONDS = 0.25  # The first failure to arrive may have been caused by one that arrives just after it.
_REAP_SECONDS = 10.0


class Run:
    def __init__(self, options: Options, environment: Mapping[str, str]) -> None:
        self._options = options
        self._environment = environment
        self._deadline = time.monotonic() + options.timeout
        self._outcome = Outcome("rank table" if options.table else "root info")
        self._measurements: list[Measurement] = []
        self._wrong: dict[tuple[Child, str], Failure] = {}
        self._addends: list[list[int]] = []
        self._events: queue.SimpleQueue[tuple[Child, str, Any]] = queue.SimpleQueue()
        self._children: list[Child] = []
        self._reported: dict[Child, list[str]] = {}
        self._devices = 0
        self._offer_at: tuple[str, int] | None = None
        self._offer: handover.Offer | None = None
        self._fetch: handover.Fetch | None = None

    def run(self) -> Outcome:
        """Runs the preflight. Its child processes are always killed before it returns or raises."""
        try:
            self._check()
        except Failure as failure:
            self._outcome.failures.append(failure)
        finally:
            self._stop()
        # Wrong data is added only now, because a failure ends the other ranks and the measurements must go on.
        self._outcome.failures += sorted(self._wrong.values(), key=lambda failure: failure.rank or 0)
        if self._options.measure is not None:
            self._outcome.measurements = sorted(self._measurements, key=lambda measurement: measurement.rank)
        return self._outcome

    def _check(self) -> None:
        options, outcome = self._options, self._outcome
        table = files.read_table(Path(options.table)) if options.table else None
        if not files.check_topology():
            outcome.skipped["topology file"] = f"there is no {files.ROOT_INFO}, so HCCL looks in driver/topo"
        self._start(None)
        self._supervise()
        if outcome.failures:
            return
        own, count = plan.ranks(options, table, self._devices)
        outcome.ranks, outcome.rank_count = list(own), count
        rendezvous = options.rendezvous() if not table and count > len(own) else None
        layers = plan.layers(table, own) if table else None
        # Unlike monotonic() in older Pythons, this clock is promised to be the same in every process.
        deadline = time.clock_gettime(time.CLOCK_MONOTONIC) + self._deadline - time.monotonic()
        shared = {"ranks": count, "table": options.table, "deadline": deadline}
        shared.update(devices=len(own), measure=options.measure, buffer_bytes=options.buffer_bytes)
        for device, rank in enumerate(own):
            npu = {"device": device, "rank": rank, "npu": table[rank].npu if table else None}
            self._start({**shared, **npu, "layers": layers[device] if layers else None})
        if 0 in own:
            self._offer_at = rendezvous
        elif rendezvous:
            self._fetch = handover.Fetch(*rendezvous)
            threading.Thread(target=self._ask, args=(self._fetch, self._children[0]), daemon=True).start()
        self._supervise()

    def _start(self, assignment: dict[str, Any] | None) -> None:
        self._children.append(Child(self._environment, assignment, lambda *event: self._events.put(event)))

    def _ask(self, fetch: handover.Fetch, child: Child) -> None:
        root = fetch.run(self._deadline)
        if root:
            self._events.put((child, "root", root.hex()))

    def _supervise(self) -> None:
        deadline = self._deadline
        while self._children:
            try:
                # The wait is split into short ones, because a signal that another thread receives does not wake this
                # thread.
                child, kind, value = self._events.get(timeout=min(0.2, max(0, deadline - time.monotonic())))
            except queue.Empty:
                if time.monotonic() < deadline:
                    continue
                self._outcome.failures += self._unfinished()
                return
            if kind == "ended":
                self._handle_exit(child)
            else:
                self._handle_message(child, kind, value)
            if self._outcome.failures:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)

    def _handle_message(self, child: Child, kind: str, value: Any) -> None:
        if kind == "step":
            child.step = value
        elif kind == "pair":
            child.pair = value
        elif kind == "devices":
            self._devices = value
        elif kind == "soc":
            self._outcome.soc = value
        elif kind == "skipped":
            child.skipped_a_step = True
            self._outcome.skipped[value[0]] = value[1]
        elif kind == "root":
            self._share(value)
        elif kind == "joined" and child.rank == 0 and self._offer:
            self._offer.close()  # Every rank has joined, and other pods may soon start torchrun on this port.
        elif kind in ("passed", "failed"):
            self._reported[child] = value or []
        elif kind == "measured":
            self._measurements.append(Measurement(*value))
        elif kind == "wrong":
            step, message = value
            self._wrong.setdefault((child, step), Failure(step, message, device=child.device, rank=child.rank))
        elif kind == "add":
            self._add(value)

    def _add(self, values: list[int]) -> None:
        """Collects a list of numbers from every child, and then sends all of them the sums."""
        self._addends.append(values)
        if len(self._addends) == len(self._outcome.ranks):
            totals = [sum(column) for column in zip(*self._addends)]
            self._addends = []
            for child in self._children:
                child.send(totals)

    def _share(self, root: str) -> None:
        self._fetch = None
        if self._offer_at:
            self._offer = handover.Offer(bytes.fromhex(root), *self._offer_at, self._options.listen)
        for child in self._children:
            child.send(root)

    def _handle_exit(self, child: Child) -> None:
        gone = child.reap(time.monotonic() + _REAP_SECONDS)
        self._children.remove(child)
        report = self._reported.get(child)
        if report:
            self._outcome.failures.append(child.failure(*report))
        elif not gone:
            message = "The process is stuck in the driver and still holds its NPU. Check the node's kernel log."
            self._outcome.failures.append(child.failure(child.step, message))
        elif report is None:
            message = f"The process {child.ending()}. Check the pod's memory limit, and that CANN suits the driver."
            self._outcome.failures.append(child.failure(child.step, message))

    def _unfinished(self) -> list[Failure]:
        late = f"No answer within the preflight's {self._options.timeout:g} s."
        fix = "Check that every pod of the job has started and read their logs, or raise A5_PREFLIGHT_TIMEOUT."
        # Unfinished ranks are still reported, since the failed rank may have waited for one.
        if self._outcome.failures:
            late, fix = "It was still at this step when another rank failed,", "and was ended."
        elif self._fetch:
            leader, port = self._fetch.address
            return [Failure("fetching root info", f"{late} Port {port} of {leader}: {self._fetch.obstacle}. {fix}")]
        # A rank that is alone in its step is the likelier cause: the others wait for it together.
        steps = [child.step for child in self._children]
        return [
            child.failure(*(self._reported.get(child) or [child.step, f"{late} {fix}"]))
            for child in sorted(self._children, key=lambda child: steps.count(child.step))
        ]

    def _stop(self) -> None:
        if self._offer:
            self._offer.close()
        for child in self._children:
            child.kill()
        deadline = time.monotonic() + _REAP_SECONDS
        for child in self._children:
            child.reap(deadline)
