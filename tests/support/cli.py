import subprocess
import sys


def a5ctl(*arguments, stdin=b"", env=None):
    command = [sys.executable, "-m", "a5_operator", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=env, check=False)
    done.stderr = done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done
