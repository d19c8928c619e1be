"""Warns of what will keep a job from running as its user meant, though nothing keeps it from starting."""

import dataclasses

from a5_operator.api.reasons import Reason
from a5_operator.lifecycle.state import Decision, Event, State

_MAX_EVENTS = 4


def add_to(decided: Decision, state: State) -> Decision:
    """The Events go out when pods are released. What the webhook says of a pod reaches only the pod's controller."""
    if not (released := [release.pod for release in decided.release if release.pod.gated]):
        return decided
    messages = sorted({pod.process_warning for pod in released if pod.process_warning})[:_MAX_EVENTS]
    events = [Event(Reason.PROCESS_COUNT_MISMATCH, message) for message in messages]
    if state.gang.info.ignored_settings:
        events.append(Event(Reason.SETTINGS_IGNORED, state.gang.info.ignored_settings))
    return dataclasses.replace(decided, events=(*decided.events, *events))
