"""Runs `pip install` with these arguments, and shows its progress. Pip's own log appears only if it fails."""

import subprocess
import sys
import time
from collections.abc import Sequence


def install(pip: Sequence[str]) -> int:
    started, log = time.monotonic(), []
    _show("Fetching Python packages ")
    with subprocess.Popen(
        pip, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as running:
        for line in running.stdout or ():
            log.append(line)
            if line.startswith("Collecting "):
                _show(".")
            elif line.startswith("Installing collected packages:"):
                _show(f"\nInstalling {line.count(',') + 1} of them into .venv")
            elif "Retrying (" in line:
                # Without this, an index that cannot be reached would look like a hang.
                _show("\nThe package index does not answer, and pip tries again ")
    if running.returncode:
        _show(f"\nPip has failed. This is its log:\n{''.join(log)}")
    else:
        _show(f"\nThe packages are ready after {time.monotonic() - started:.0f} s\n")
    return running.returncode


def _show(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()


if __name__ == "__main__":
    try:
        sys.exit(install([sys.executable, "-m", "pip", "install", "--disable-pip-version-check", *sys.argv[1:]]))
    except KeyboardInterrupt:
        sys.exit(130)
