"""Polls the driver, listens to its fault events, and keeps the inventory and each NPU's health up to date.

The rules that decide health are in `a5_operator.health`. This module gives them their inputs, saves their state, and
carries out hot resets.
"""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from a5_operator.agent.config import Config
from a5_operator.agent.hardware.health_file import HealthFile
from a5_operator.agent.hardware.inventory import Inventory
from a5_operator.api.npunode import Fault
from a5_operator.api.reasons import Reason
from a5_operator.drivers.base import Driver, DriverError, Reading
from a5_operator.errors import UserError
from a5_operator.fabric.faults import Event
from a5_operator.fabric.hardware import Hardware
from a5_operator.fabric.ids import PhysicalId
from a5_operator.health import admin_requests, policy, reset
from a5_operator.health.assessment import HealthAssessment, HealthInputs, assess
from a5_operator.health.observations import Observations, update_devices
from a5_operator.health.state import within
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.notifier import Notifier

_log = logging.getLogger(__name__)
# Every event asks for a poll. This pause keeps a flood of events from causing a flood of polls.
_MIN_POLL_GAP_SECONDS = 0.05


class HealthMonitor:
    def __init__(self, config: Config, file: HealthFile, driver: Driver, inventory: Inventory) -> None:
        self.policy, self._bad_values = policy.load(config.health or {})
        self.state = file.load()
        self.inputs = HealthInputs(Observations())
        self.assessment = HealthAssessment(self.state)
        self._file = file
        self._driver = driver
        self._inventory = inventory
        self._poll_seconds = config.poll_seconds
        self._annotations: Mapping[str, str] = {}
        self._idle_since: dict[PhysicalId, float] = {}
        self._polling = asyncio.Lock()
        self._poll_due = Notifier()
        self._assessed = Notifier()
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, sync_allocations: Callable[[], Awaitable[object]]) -> None:
        """Runs until cancelled. `sync_allocations` must either lead to a call of `set_allocated` or raise UserError."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch_events())
                tasks.create_task(self._save_changes())
                if self.policy.hot_reset.enabled:
                    tasks.create_task(self._reset_idle_npus(sync_allocations))
                async for _ in self._poll_due.changes(self._poll_seconds):
                    await self.poll()
                    await asyncio.sleep(_MIN_POLL_GAP_SECONDS)
        finally:
            await self._file.save(self.state)

    def set_annotations(self, annotations: Mapping[str, str], validation_until: float = 0) -> None:
        """Takes the Node's annotations, which carry quarantines and releases, and the end of its validation taint."""
        requests = admin_requests.parse(annotations, validation_until)
        if annotations != self._annotations or requests != self.inputs.requests:
            self._annotations = annotations
            self._update_health(requests=requests)
            self._poll_due.notify()

    def set_allocated(self, allocated: frozenset[PhysicalId]) -> None:
        """Takes the NPUs that kubelet has given to pods."""
        if allocated != self.inputs.allocated:
            self._update_health(allocated=allocated)

    async def poll(self) -> None:
        """Reads the driver once, and updates the inventory."""
        async with self._polling:
            bad_settings = (*self._bad_values, *self._file.problems())
            annotations = self._annotations
            self._inventory.update(await self._read_driver(), annotations, bad_settings)
            # The rule for UB ports reads which NPUs the previous assessment found missing, so a poll needs two.
            self.assess(time.time())
            self._update_health()

    def record_poll(self, hardware: Hardware, began: float) -> Hardware:
        """Returns the hardware together with the NPUs that have disappeared, as they were last seen."""
        known = self.inputs.observations if self.state.mainboard == hardware.mainboard else Observations()
        self._set_inputs(observations=known.polled(hardware, began))
        self.state, complete = update_devices(self.state, self.inputs.observations, hardware)
        return complete

    def record_failure(self, message: str, began: float) -> None:
        self._set_inputs(observations=self.inputs.observations.failed(message, began))

    def record_events(self, events: Iterable[Event], now: float) -> None:
        self._set_inputs(observations=self.inputs.observations.with_events(events, now))

    def assess(self, now: float) -> HealthAssessment:
        """Applies the health rules to what has been recorded, and logs the faults that began or ended."""
        previous, self.assessment = self.assessment, assess(self.state, self.inputs, self.policy, now)
        self.state = self.assessment.state
        _log_changes(_by_name(previous.faults), _by_name(self.assessment.faults))
        return self.assessment

    def _set_inputs(self, **changes: Any) -> None:
        self.inputs = dataclasses.replace(self.inputs, **changes)

    def _update_health(self, **changed_inputs: Any) -> None:
        """Assesses health, passes it to the inventory, and schedules an early poll if a rule's deadline is near."""
        now = time.time()
        self._set_inputs(**changed_inputs)
        self._inventory.set_health(self.assess(now), self.inputs.observations.vitals)
        self._idle_since = reset.idle_since(self._idle_since, self.assessment, self.inputs, now)
        self._assessed.notify()
        if self._timer:
            self._timer.cancel()
        if (due := self.assessment.due) is not None and due - now < self._poll_seconds:
            self._timer = asyncio.get_running_loop().call_later(due - now, self._poll_due.notify)

    async def _read_driver(self) -> Reading | UserError:
        began = time.time()
        try:
            reading = await self._driver.read()
        except UserError as error:
            if isinstance(error, DriverError):
                # A missing driver is not a fault on a node that has never had NPUs.
                is_fault = error.reason is Reason.DRIVER_ERROR or bool(self.state.npus)
                self.record_failure(str(error) if is_fault else "", began)
            return error
        return dataclasses.replace(reading, hardware=self.record_poll(reading.hardware, began))

    async def _watch_events(self) -> None:
        async with contextlib.aclosing(self._driver.events()) as stream:
            async for events in stream:
                self.record_events(events, time.time())
                self._update_health()
                self._poll_due.notify()

    async def _save_changes(self) -> None:
        async for _ in self._assessed.changes():
            await self._file.save(self.state)

    def _npu_to_reset(self) -> PhysicalId | None:
        return reset.choose(self._idle_since, self.assessment, self.policy.hot_reset, time.time())

    async def _reset_idle_npus(self, sync_allocations: Callable[[], Awaitable[object]]) -> None:
        backoff = Backoff(self._poll_seconds, self._poll_seconds)
        async for _ in self._assessed.changes():
            if self._npu_to_reset() is None:
                continue
            try:
                # A reset kills whatever runs on the NPU, so ask the driver and kubelet again just before it.
                await self.poll()
                await sync_allocations()
                if (npu := self._npu_to_reset()) is not None:
                    await self._reset(npu)
            except (UserError, OSError) as error:
                _log.warning("A hot reset did not succeed: %s", error)
                await backoff.wait()

    async def _reset(self, npu: PhysicalId) -> None:
        now = time.time()
        device = next(logical for logical, physical in self.inputs.observations.listed.items() if physical == npu)
        earlier = within(self.state.npus[npu].resets, self.policy.hot_reset.window_seconds, now)
        self.state = self.state.changed(npu, resets=(*earlier, now))
        self._update_health(resetting=npu)
        try:
            # The attempt is saved before it is made, because a reset may take the agent down with it.
            if not await self._file.save(self.state):
                self.state = self.state.changed(npu, resets=earlier)
                raise UserError(self._file.problems()[-1])
            await self._driver.reset(device)
            _log.info("npu-%d has been reset", npu)
            await self.poll()
        finally:
            self._update_health(resetting=None)


def _by_name(faults: Iterable[Fault]) -> dict[str, Fault]:
    return {f"Fault {fault.code}" + ("" if fault.npu is None else f" of npu-{fault.npu}"): fault for fault in faults}


def _log_changes(before: Mapping[str, Fault], after: Mapping[str, Fault]) -> None:
    for name, fault in sorted(after.items()):
        # A change of level is logged too, because a dead UB port begins at a mild level.
        if name not in before or before[name].level != fault.level:
            _log.warning("%s, %s: %s", name, fault.level, fault.message)
    for name in sorted(before.keys() - after.keys()):
        _log.info("%s has ended", name)
