"""Runs one of the agent's steps again and again."""

import logging
from collections.abc import Awaitable, Callable

from a5_operator.errors import UserError
from a5_operator.kube.backoff import Backoff
from a5_operator.kube.client import ApiError
from a5_operator.kube.notifier import Notifier

_log = logging.getLogger(__name__)
_RETRY_SECONDS = (0.5, 1.0)
_CONFLICT_RETRY_SECONDS = (0.05, 0.1)


async def repeat(step: Callable[[], Awaitable[object]], due: Notifier, at_least_every: float | None = None) -> None:
    """Runs `step` whenever `due` fires, and retries it after a failure that may be temporary."""
    last_warning = None
    async for _ in due.changes(at_least_every):
        after_failure, after_conflict = Backoff(*_RETRY_SECONDS), Backoff(*_CONFLICT_RETRY_SECONDS)
        while True:
            try:
                await step()
                last_warning = None
                break
            except (UserError, OSError) as error:
                conflict = isinstance(error, ApiError) and error.status == 409
                if not conflict and last_warning != str(error):
                    last_warning = str(error)
                    _log.warning("%s", last_warning)
                await (after_conflict if conflict else after_failure).wait()
