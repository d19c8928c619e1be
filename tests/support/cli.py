import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from a5_operator.sandbox import waiting
from a5_operator.sandbox.processes import Child

_COMMAND = _NEW_INTERPRETER = (sys.executable, "-m", "a5_operator")


def a5ctl(*arguments, stdin=b"", env=None, may_fork=True):
    """Forks share their imports and their hash seed, so a test that depends on either passes `may_fork=False`."""
    command = [*(_COMMAND if may_fork else _NEW_INTERPRETER), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=env, check=False)
    done.stderr = done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextlib.asynccontextmanager
async def forking():
    """Makes `a5ctl` above use a fork server, and yields the command that does so."""
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # A socket's path must be short.
        socket = Path(directory, "socket")
        env = os.environ | {"PYTHONUNBUFFERED": "1"}
        server = Child([sys.executable, "-P", here / "fork_server.py", socket], Path(directory, "log"), env)

        async def listening():
            assert server.running, server.tail()
            return socket.exists()

        try:
            await waiting.until(listening, "the fork server")
            command = [sys.executable, "-I", "-S", str(here / "fork_client.py"), str(socket)]
            with mock.patch(f"{__name__}._COMMAND", command):
                yield command
        finally:
            await server.stop()
