"""The entry point: runs a preflight, prints the report, and then execs the job's command."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from a5_operator.preflight import options, report
from a5_operator.preflight.outcome import BadUsage
from a5_operator.preflight.run import Run

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main(arguments: Sequence[str], program: str) -> int:
    # PID 1 gets no signal that it does not handle. exec resets a handler, and keeps what was ignored.
    for number in _ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_on_signal)
    environment = _environment_at_start()
    try:
        chosen = options.parse(arguments, environment, program)
        outcome = Run(chosen, environment).run()
    except BadUsage as error:
        _write(2, f"{program}: error: {error}\n")
        return 2
    _write(2 if chosen.command else 1, report.as_json(outcome) if chosen.json else report.as_text(outcome))
    if outcome.failures:
        return 1
    return _exec_command(chosen.command, environment, program) if chosen.command else 0


def _exit_on_signal(number: int, _frame: object) -> None:
    for other in _ENDING:
        signal.signal(other, signal.SIG_IGN)  # A second signal must not interrupt the clean-up.
    raise SystemExit(128 + number)


def _environment_at_start() -> dict[str, str]:
    """Reads the original environment from the kernel, since Python may have set LC_CTYPE in its own copy."""
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        return dict(os.environ)
    return {name: value for name, equals, value in (entry.partition("=") for entry in entries) if name and equals}


def _exec_command(command: list[str], environment: dict[str, str], program: str) -> int:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these for itself.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        _write(2, f"{program}: error: {command[0]!r} cannot be run: {why}. Check the container's command.\n")
        return 127 if isinstance(error, FileNotFoundError) else 126


def _write(descriptor: int, text: str) -> None:
    # A closed log is no reason to keep the job from starting.
    with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
        stream.write(text.encode(errors="replace"))
