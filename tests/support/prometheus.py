"""Scrapes, and the real Prometheus and promtool."""

import contextlib
import re
import shutil
import subprocess

import aiohttp
import yaml
from prometheus_client.parser import text_string_to_metric_families

from a5_operator.sandbox import waiting
from a5_operator.sandbox.processes import Child
from tests.support import debian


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


def _program(name):
    return shutil.which(name) or debian.unpacked("prometheus", f"put {name} on the PATH") / "usr/bin" / name


@contextlib.asynccontextmanager
async def server(directory, config, *flags):
    """Runs Prometheus on loopback with its data in `directory`/data, and yields its address once it is ready."""
    (directory / "prometheus.yaml").write_text(yaml.dump(config))
    flags = ("--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0", *flags)
    # Without a URL of its own it would look up this machine's name.
    command = [_program("prometheus"), "--web.external-url=http://127.0.0.1/prometheus", *flags]
    child = Child(command, directory / "prometheus.log", {})

    async def address():
        assert child.running, child.tail()
        log = child.log.read_text()
        return "Server is ready" in log and re.search(r'msg="Listening on".* address=(\S+)', log)

    try:
        yield (await waiting.until(address, "Prometheus"))[1] + "/prometheus"
    finally:
        await child.stop()


async def query(url, expression):
    """The labels and value of each series."""
    async with aiohttp.request("GET", f"{url}/api/v1/query", params={"query": expression}) as response:
        body = await response.json()
    assert body["status"] == "success", (expression, body)
    return [(series["metric"], float(series["value"][1])) for series in body["data"]["result"]]


def promtool(*arguments, stdin=""):
    done = subprocess.run([_program("promtool"), *arguments], input=stdin, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def lint(scraped):
    promtool("check", "metrics", stdin=scraped.text)


def panel_queries(dashboard):
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
