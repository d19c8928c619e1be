"""A real Chromium, driven by Playwright, which needs no browser of its own."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.async_api import async_playwright

_PACKAGE = "chromium-headless-shell"
_NAMES = (_PACKAGE, "chromium", "google-chrome", "chromium-browser")
# Playwright itself turns off updates, sync and other background traffic. With this, no name resolves either.
_OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextlib.asynccontextmanager
async def chromium():
    program, variables = _find()
    async with async_playwright() as playwright:
        launching = playwright.chromium.launch(executable_path=program, args=_OFFLINE, env=os.environ | variables)
        async with await launching as browser:
            yield browser


def _find():
    """Returns the program and its variables: A5_CHROMIUM, one on the PATH, or else Debian's, unpacked in the cache."""
    if found := os.environ.get("A5_CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None):
        return found, {}
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "a5-operator/chromium"
    if not root.exists():
        _unpack(root)
    libraries = [*root.glob("**/lib/*-linux-gnu"), *root.glob("usr/lib/*-linux-gnu/pulseaudio")]
    # Chromium also looks for fonts in the user's data directory, which serves a machine that has none.
    variables = {"LD_LIBRARY_PATH": ":".join(map(str, libraries)), "XDG_DATA_HOME": str(root / "usr/share")}
    return root / "usr/lib/chromium" / _PACKAGE, variables


def _unpack(root):
    """Unpacks the package, and those that it needs and the machine lacks. It installs nothing, and needs no root."""
    advice = "put Chromium or Chrome on the PATH, or name it in A5_CHROMIUM"
    if not shutil.which("apt-get"):
        pytest.skip(f"there is no browser, and no apt-get to fetch one; {advice}")
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as name:
        work = Path(name)
        for directory in ("lists/partial", "archives/partial", "root"):
            (work / directory).mkdir(parents=True)
        # The system's lists may be absent or old, and are not ours to change.
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}", "-oDebug::NoLocking=1"]
        subprocess.run([*apt, "update"], check=True)
        install = [*apt, "install", "--download-only", "--no-install-recommends", _PACKAGE]
        if subprocess.run([*install, "--simulate"], capture_output=True).returncode:
            pytest.skip(f"there is no browser, and apt offers no {_PACKAGE}; {advice}")
        subprocess.run(install, check=True)
        commands = [["dpkg-deb", "--extract", package, work / "root"] for package in work.glob("archives/*.deb")]
        with ThreadPoolExecutor() as pool:
            list(pool.map(subprocess.check_call, commands))
        (work / "root").replace(root)
