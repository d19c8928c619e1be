"""Records Events in the background, so that `kubectl describe` on a workload says what it is waiting for."""

import asyncio
import collections
import hashlib
import logging
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from a5_operator.api.meta import Json
from a5_operator.kube import kinds
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import ApiError, Client, ignoring, now
from a5_operator.kube.notifier import Notifier

_log = logging.getLogger(__name__)
_MAX_MESSAGE = 1024
_MAX_EVENTS = 20_000
"""So many may wait to be written, and so many written ones are remembered."""
_ATTEMPTS = 4
_SOURCE = "a5-operator"


class _Series(NamedTuple):
    """Events that are equal in all of this are written to one Event object, whose count rises."""

    uid: str
    reason: str
    subject: str


class _Event(NamedTuple):
    series: _Series
    involved_object: Json
    message: str
    warning: bool


class Recorder:
    """An Event is a courtesy: recording one never waits, and a failure to write it is only logged."""

    def __init__(
        self, client: Client, source: str = _SOURCE, shown_on: Callable[[Json], Json] = lambda about: about
    ) -> None:
        """`shown_on` gives the object on which the Events about an object are recorded."""
        self._shown_on = shown_on
        self._client = client
        self._source = source
        self._pending: collections.deque[_Event] = collections.deque(maxlen=_MAX_EVENTS)
        self._progress: dict[tuple[str, str], tuple[_Event, asyncio.TimerHandle]] = {}
        """The latest report of each wait that is not yet due, by object and subject."""
        self._written: dict[_Series, tuple[str, int]] = {}
        """The name and count of each series' Event."""
        self._recorded = Notifier()

    def record(self, about: Json, reason: str, message: str, warning: bool = False) -> None:
        self._enqueue(_event(self._shown_on(about), reason, message, message, warning))

    def record_progress(self, about: Json, subject: str, reason: str, message: str, after: float) -> None:
        """Reports a wait, if it lasts for `after` seconds. Later messages for this reason update the same Event."""
        slot, event = (
            (about["metadata"]["uid"], subject),
            _event(self._shown_on(about), reason, subject, message, False),
        )
        if slot in self._progress and self._progress[slot][0].series == event.series:
            timer = self._progress[slot][1]
        else:
            self.end_progress(about, subject)
            timer = asyncio.get_running_loop().call_later(after, lambda: self._enqueue(self._progress.pop(slot)[0]))
        self._progress[slot] = event, timer

    def end_progress(self, about: Json, subject: str) -> None:
        if waiting := self._progress.pop((about["metadata"]["uid"], subject), None):
            waiting[1].cancel()

    async def run(self) -> None:
        async for _ in self._recorded.changes():
            while self._pending:
                await self._write_with_retries(self._pending.popleft())

    def _enqueue(self, event: _Event) -> None:
        self._pending.append(event)
        self._recorded.notify()

    async def _write_with_retries(self, event: _Event) -> None:
        backoff = Backoff(0.5, 2)
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                return await self._write(event)
            except ApiError as error:
                if not (attempts_left and error.is_transient):
                    return _log.warning("Could not record the Event %s: %s", event.series.reason, error)
            await backoff.wait()

    async def _write(self, event: _Event) -> None:
        namespace = event.involved_object["namespace"]
        name, count = self._written.get(event.series, ("", 0))
        changes = {"message": event.message[:_MAX_MESSAGE], "lastTimestamp": now(), "count": count + 1}
        if name:
            with ignoring(404):  # The API server deletes Events after an hour.
                await self._client.patch(kinds.EVENT.path(namespace, name), changes)
                return self._remember(event.series, name, count + 1)
        # As in client-go, the name ends in the time.
        body = _body(event, f"{time.time_ns():x}{secrets.token_hex(2)}", self._source)
        await self._client.create(kinds.EVENT, body | changes)
        self._remember(event.series, body["metadata"]["name"], count + 1)

    def _remember(self, series: _Series, name: str, count: int) -> None:
        self._written.pop(series, None)
        self._written[series] = name, count
        if len(self._written) > _MAX_EVENTS:
            del self._written[next(iter(self._written))]


async def warn_once(client: Client, about: Json, reason: str, message: str) -> None:
    """For a replica that does not lead. Equal warnings have one name, so the API server stores only the first."""
    event = _event(about, reason, message, message, True)
    body = _body(event, hashlib.sha256(repr(event.series).encode()).hexdigest()[:16], _SOURCE)
    try:
        with ignoring(409):
            await client.create(kinds.EVENT, body | {"message": message[:_MAX_MESSAGE], "lastTimestamp": now()})
    except ApiError as error:
        _log.warning("Could not record the Event %s: %s", reason, error)


def _body(event: _Event, suffix: str, source: str) -> Json:
    about = event.involved_object
    return {
        "metadata": {"namespace": about["namespace"], "name": f"{about['name'][:220].rstrip('.-')}.{suffix}"},
        "involvedObject": about,
        "type": "Warning" if event.warning else "Normal",
        "reason": event.series.reason,
        "source": {"component": source},
        "firstTimestamp": now(),
    }


def _event(about: Json, reason: str, subject: str, message: str, warning: bool) -> _Event:
    identity = {key: about["metadata"][key] for key in ("namespace", "name", "uid")}
    involved_object = {"apiVersion": about["apiVersion"], "kind": about["kind"], **identity}
    return _Event(_Series(identity["uid"], reason, subject), involved_object, message, warning)
