"""Programs from Debian's packages, which are unpacked into the cache. Nothing is installed, so it needs no root."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


def unpacked(package, advice):
    """Returns a directory with the package, and those that it needs and the machine lacks. Skips if apt has none."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "a5-operator/debian"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / package).exists():
            with tempfile.TemporaryDirectory(dir=cache) as work:
                _unpack(package, Path(work), advice).replace(cache / package)
    return cache / package


def _unpack(package, work, advice):
    if not shutil.which("apt-get"):
        pytest.skip(f"there is no apt-get to fetch {package}; {advice}")
    for directory in ("lists/partial", "archives/partial", "root"):
        (work / directory).mkdir(parents=True)
    # The system's lists may be absent or old, and are not ours to change.
    apt = ["apt-get", "-qq", f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}", "-oDebug::NoLocking=1"]
    # Otherwise a mirror that does not answer would look like one without the package.
    subprocess.run([*apt, "-oAPT::Update::Error-Mode=any", "update"], check=True)
    install = [*apt, "install", "--download-only", "--no-install-recommends", package]
    if subprocess.run([*install, "--simulate"], capture_output=True).returncode:
        pytest.skip(f"apt offers no {package}; {advice}")
    subprocess.run(install, check=True)
    commands = [["dpkg-deb", "--extract", file, work / "root"] for file in work.glob("archives/*.deb")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(subprocess.check_call, commands))
    return work / "root"
