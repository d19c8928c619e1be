"""A real Chromium, driven by Playwright, which needs no browser of its own."""

import contextlib
import os
import shutil

from playwright.async_api import async_playwright

from tests.support import debian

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
    root = debian.unpacked(_PACKAGE, "put Chromium or Chrome on the PATH, or name it in A5_CHROMIUM")
    libraries = [*root.glob("**/lib/*-linux-gnu"), *root.glob("usr/lib/*-linux-gnu/pulseaudio")]
    # Chromium also looks for fonts in the user's data directory, which serves a machine that has none.
    variables = {"LD_LIBRARY_PATH": ":".join(map(str, libraries)), "XDG_DATA_HOME": str(root / "usr/share")}
    return root / "usr/lib/chromium" / _PACKAGE, variables
