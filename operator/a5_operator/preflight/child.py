"""Starts and supervises a child process that loads CANN."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from a5_operator.preflight import toolkit
from a5_operator.preflight.outcome import Failure

_START = "import sys; sys.path.append(sys.argv[1]); from a5_operator.preflight import rank; rank.main(int(sys.argv[2]))"
_KEPT_LINES, _LINE_BYTES = 100, 4096


class Child:
    """A thread calls `post(child, kind, value)` for each message of the child, and finally with the kind `ended`."""

    def __init__(
        self, environment: Mapping[str, str], assignment: dict[str, Any] | None, post: Callable[[Child, str, Any], None]
    ) -> None:
        self.device: int | None = assignment["device"] if assignment else None
        self.rank: int | None = assignment["rank"] if assignment else None
        self.step = "starting"
        self.pair: list[int] | None = None
        self.skipped_a_step = False
        self._gone = False
        self._output: collections.deque[bytes] = collections.deque(maxlen=_KEPT_LINES)
        prefix, own = toolkit.prepare(environment)
        self._socket, theirs = socket.socketpair()
        home = Path(__file__).absolute().parents[2]  # The bundle, or the directory that holds the package.
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [*prefix, sys.executable, "-I", "-S", "-c", _START, str(home), str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=own,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                raise Failure(self.step, f"No process can be started: {error}. Check the pod's limits.") from None
        self.send(assignment)
        self._collector = threading.Thread(target=self._collect, daemon=True)
        self._collector.start()
        threading.Thread(target=self._listen, args=(post,), daemon=True).start()

    def send(self, value: object) -> None:
        with contextlib.suppress(OSError):  # If the child has exited, the listener thread reports that.
            self._socket.sendall(json.dumps(value).encode() + b"\n")

    def _listen(self, post: Callable[[Child, str, Any], None]) -> None:
        with contextlib.suppress(OSError, ValueError):
            for line in self._socket.makefile("rb"):
                kind, value = json.loads(line)
                post(self, kind, value)
        post(self, "ended", None)

    def _collect(self) -> None:
        # The output is kept and not printed. CANN also logs errors for a skipped step, and a later diagnosis of the job
        # would blame those.
        stream = self._process.stdout
        assert stream is not None
        for line in iter(lambda: stream.readline(_LINE_BYTES), b""):
            self._output.append(line)

    def kill(self) -> None:
        if not self._gone:  # Until the child is reaped, no other process group can have its id.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def reap(self, deadline: float) -> bool:
        """Kills the child and waits for it. Returns False if it is stuck in the kernel and has survived the kill."""
        self.kill()
        try:
            self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return False
        self._gone = True
        with contextlib.suppress(ChildProcessError):  # As PID 1 we inherit whatever it started.
            while time.monotonic() < deadline:
                if not os.waitpid(-self._process.pid, os.WNOHANG)[0]:
                    time.sleep(0.01)
        self._collector.join(0.1)
        return True

    def ending(self) -> str:
        status = self._process.returncode or 0
        return f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"

    def failure(self, step: str, message: str, log: str = "") -> Failure:
        output = "" if self.skipped_a_step else b"".join(self._output.copy()).decode(errors="replace")
        if self.pair:
            message += " Ranks {} and {} were being measured as a pair.".format(*self.pair)
        log = f"{output.strip()}\n{log}".strip()
        return Failure(step, message, log, self.device, self.rank, self._process.pid, self.pair)
