"""Scrapes, and the real promtool."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        self.names = {sample.name for sample in self.samples}

    def all(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def value(self, name, **labels):
        """Summed over the series that have these labels."""
        return sum(sample.value for sample in self.all(name, **labels))


async def get(url):
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return response.status, await response.text()


async def scrape(address, port):
    status, text = await get(f"http://{address}:{port}/metrics")
    assert status == 200, text
    return Scrape(text)


@functools.cache
def _promtool():
    """From the PATH, or else out of Debian's package, which is unpacked and not installed."""
    unpacked = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "a5-operator/promtool"
    if (found := shutil.which("promtool")) or unpacked.exists():
        return found or unpacked
    if not shutil.which("apt-get"):
        pytest.skip("promtool is not on the PATH")
    unpacked.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=unpacked.parent) as name:
        work, run = Path(name), functools.partial(subprocess.run, cwd=name)
        if run(["apt-get", "download", "prometheus"]).returncode:
            # The system's lists are absent or old, and are not ours to change.
            (work / "lists/partial").mkdir(parents=True)
            apt = ["apt-get", f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}"]
            run([*apt, "update"], check=True)
            run([*apt, "download", "prometheus"], check=True)
        run(["dpkg-deb", "--extract", *work.glob("*.deb"), "."], check=True)
        if not (work / "usr/bin/promtool").exists():
            pytest.skip("promtool is not on the PATH; install the package of that name")
        return (work / "usr/bin/promtool").replace(unpacked)


def promtool(*arguments, stdin=""):
    done = subprocess.run([_promtool(), *arguments], input=stdin, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def lint(scraped):
    promtool("check", "metrics", stdin=scraped.text)


def panel_queries(dashboard):
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
