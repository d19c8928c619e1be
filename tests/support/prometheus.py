"""Scrapes, and the real promtool."""

import subprocess

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from a5_operator.sandbox import programs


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


async def promtool(*arguments, stdin=""):
    """Its exit code and output."""
    command = [await programs.ensure(print, ("prometheus==2.34.0",)) / "promtool", *arguments]
    done = subprocess.run(command, input=stdin, text=True, capture_output=True, check=False)
    return done.returncode, done.stdout + done.stderr


async def lint(scraped):
    code, output = await promtool("check", "metrics", stdin=scraped.text)
    assert code == 0, output
