"""`a5ctl usage --since` against a real Prometheus, which holds two hours of what the real collectors export."""

import asyncio
import datetime
import json
import random
import re
import time
from collections import Counter, defaultdict
from typing import NamedTuple
from unittest import mock

import pytest
import yaml
from aiohttp import test_utils, web

from a5_operator.agent.pod_metrics import PodMetrics
from a5_operator.api.ranktable import Phase, RankTableStatus
from a5_operator.api.restarts import Activity, NPUSeconds
from a5_operator.cli import usage_sources
from a5_operator.cli.prometheus import Prometheus
from a5_operator.controller.job_metrics import JobMetrics
from a5_operator.errors import UserError
from a5_operator.kube import tls
from a5_operator.placement.occupancy import RankTableInfo
from a5_operator.sandbox.pki import Authority
from a5_operator.usage import history
from a5_operator.usage.history import Query
from a5_operator.usage.period import Period
from a5_operator.usage.report import Report
from a5_operator.workloads import pods
from tests.support import cli, manifests, prometheus

pytestmark = pytest.mark.usefixtures("forked_a5ctl")

START = (int(time.time()) // 7200 - 2) * 7200
INTERVAL, END = 30, START + 7170
NO_LEADER, AGENT_RESTART = range(START + 3000, START + 3090), START + 4020
USER, PASSWORD_HASH = "admin:p%40ss%2Fword", "$2b$04$oxUBYKUDYVdgbJt4weAnNuDhrrx3Lesl1nSDBzu1XqASXFbfTXC.S"


def stamp(unix_time):
    return datetime.datetime.fromtimestamp(unix_time, datetime.UTC).isoformat()


class Run(NamedTuple):
    """A job that queues, runs in one pod, and is then deleted at once."""

    uid: str
    namespace: str
    name: str
    npus: int
    created: int
    started: int
    ended: int
    percent: int

    def table(self, now):
        if not self.created <= now < self.ended:
            return None
        spent = NPUSeconds(activity=Activity.QUEUED, since=self.created, npus=self.npus)
        if now >= self.started:
            queued = (self.started - self.created) * self.npus
            spent = NPUSeconds(activity=Activity.RUNNING, since=self.started, npus=self.npus, queued=queued)
        metadata = {"namespace": self.namespace, "name": self.name, "uid": self.uid}
        body = {"metadata": metadata | {"creationTimestamp": stamp(self.created)}}
        return RankTableInfo(body, None, RankTableStatus(phase=Phase.READY, npu_seconds=spent), None)

    def pod(self, now):
        if not self.started <= now < self.ended:
            return None
        body = manifests.pod_of(manifests.job(self.name, containers=[manifests.container(self.npus)]))
        body["metadata"] |= {"namespace": self.namespace, "name": self.uid, "uid": self.uid}
        return pods.parse(body | {"status": {"phase": "Running", "startTime": stamp(self.started)}})


def _runs():
    draw = random.Random(18)
    # The first began before Prometheus' oldest sample, and the second lives between two scrapes.
    yield Run("old", "team-a", "old", 8, START - 90000, START - 80000, END + 900, 50)
    yield Run("blink", "team-b", "blink", 8, START + 1805, START + 1810, START + 1820, 0)
    for number in range(24):
        started = (created := START + draw.randrange(60, 6000)) + draw.randrange(300)
        ended = started + draw.choice([5, 200, 1500, 4000])
        if (
            not {*range(created, ended + 1)} & {*range(NO_LEADER.start - 60, AGENT_RESTART + 60)}
            or ended > START + 4100
        ):
            names = draw.choice(["team-a", "team-b"]), f"train-{number % 5}"
            yield Run(f"u{number}", *names, draw.choice([1, 4, 8]), created, started, ended, draw.randrange(100))


RUNS = list(_runs())


def _scrapes():
    """Yields each scrape's time, its target's labels and its metrics. The operator's labels are not honored."""
    operator = agent = None
    for now in range(START, END + 1):
        changed = [run for run in RUNS if now in (run.created, run.started, run.ended)]
        if not changed and now % INTERVAL:
            continue
        with mock.patch("time.time", return_value=now):
            for run in changed if operator else ():
                operator.on_table(run.table(now - 1), run.table(now))
                agent.on_pod(run.pod(now - 1), run.pod(now))
            if now in (START, NO_LEADER.stop):
                operator, instance = JobMetrics(), f"operator-{now}"
                operator.start(lambda: True)
                for run in RUNS:
                    operator.on_table(None, run.table(now))
            if now in (START, AGENT_RESTART):
                agent = PodMetrics()
                for run in RUNS:
                    agent.on_pod(None, run.pod(now))
            if now % INTERVAL == 0:
                yield now, {}, list(agent.collect({(run.namespace, run.uid): [run.percent] for run in RUNS}))
                if now not in NO_LEADER:
                    yield now, {"instance": instance, "namespace": "a5-operator"}, list(operator.collect())


def _open_metrics(scrapes):
    lines = defaultdict(list)
    for now, target, families in scrapes:
        for sample in (sample for family in families for sample in family.samples):
            labels = {f"exported_{name}" if name in target else name: value for name, value in sample.labels.items()}
            text = ",".join(f'{name}="{value}"' for name, value in (labels | target | {"cluster": "east"}).items())
            lines[sample.name].append(f"{sample.name}{{{text}}} {sample.value} {now}\n")
    return "".join(line for each in lines.values() for line in each) + "# EOF\n"


class Server(NamedTuple):
    address: str
    authority: object

    @property
    def url(self):
        return f"https://{USER}@{self.address}"

    async def read(self, start, end, namespace=None, match=""):
        client = Prometheus(self.url, None, tls.client_context(self.authority.read_bytes()))
        return await usage_sources.from_prometheus(client, Period(start, end), match, namespace)


@pytest.fixture(scope="module")
async def server(tmp_path_factory):
    """It has TLS, basic authentication and a path prefix, and no recording rules."""
    directory = tmp_path_factory.mktemp("prometheus")
    (directory / "samples").write_text(_open_metrics(_scrapes()))
    prometheus.promtool("tsdb", "create-blocks-from", "openmetrics", directory / "samples", directory / "data")
    authority = Authority(directory / "pki")
    certificate, key = map(str, authority.issue("prometheus"))
    config = {
        "tls_server_config": {"cert_file": certificate, "key_file": key},
        "basic_auth_users": {"admin": PASSWORD_HASH},
    }
    (directory / "web.yaml").write_text(yaml.dump(config))
    async with prometheus.server(directory, {}, "--web.config.file=web.yaml") as address:
        yield Server(address, authority.certificate)


def overlap(first, last, start, end):
    return max(min(last, end) - max(first, start), 0)


@pytest.mark.parametrize("seed", range(12))
async def test_any_period_has_the_hours_that_the_jobs_spent_in_it(server, seed):
    start, end = sorted(random.Random(seed).sample(range(START + 1, END), 2))
    if seed < 2:
        start, end = [(START + 1, NO_LEADER.start + 40), (NO_LEADER.start + 40, END)][seed]
    expected, slack = defaultdict(Counter), Counter()
    for run in RUNS:
        held = run.npus * overlap(run.started, run.ended, start, end) / 3600
        queued = run.npus * overlap(run.created, run.started, start, end) / 3600
        expected[run.namespace, run.name].update(held=held, queued=queued)
        # Only a change of activity between the two samples beside an edge is not known exactly.
        if any(abs(change - edge) < 120 for change in (run.started, run.ended) for edge in (start, end)):
            slack[run.namespace, run.name] += run.npus * INTERVAL / 3600

    found = await server.read(start, end)
    jobs = Report.of(found.records).jobs
    assert jobs.keys() >= {key for key, hours in expected.items() if any(hours.values())}
    for key, usage in jobs.items():
        assert (usage.held or 0) == pytest.approx(expected[key]["held"]), key
        assert usage.running == pytest.approx(expected[key]["held"], abs=slack[key] + 1e-6), key
        assert usage.queued == pytest.approx(expected[key]["queued"], abs=slack[key] + 1e-6), key
    assert jobs["team-a", "old"].busy_share == 0.5
    assert [warning for warning in found.warnings if "no samples" in warning] == []


async def test_a_job_that_lived_between_two_scrapes_counts_and_is_not_called_idle(server):
    blink = Report.of((await server.read(START + 1, END)).records).jobs["team-b", "blink"]
    assert (blink.queued * 3600, blink.running * 3600, blink.held * 3600) == pytest.approx((40, 80, 80))
    assert blink.busy_share is None


async def test_an_hour_on_one_of_four_shares_is_a_quarter_of_an_npu_hour(tmp_path):
    body = manifests.pod_of(manifests.job("embed", containers=[manifests.with_share()], managed=False))
    body["metadata"] |= {"namespace": "team", "uid": "embed"}
    agent = PodMetrics(lambda: 4)
    agent.on_pod(None, pods.parse(body | {"status": {"phase": "Running", "startTime": stamp(START)}}))

    def scrapes():
        for now in range(START, END, INTERVAL):
            with mock.patch("time.time", return_value=now):
                yield now, {}, list(agent.collect({}))

    (tmp_path / "samples").write_text(_open_metrics(scrapes()))
    prometheus.promtool("tsdb", "create-blocks-from", "openmetrics", tmp_path / "samples", tmp_path / "data")
    async with prometheus.server(tmp_path, {}) as address:
        client = Prometheus(f"http://{address}", None, tls.client_context(b""))
        found = await usage_sources.from_prometheus(client, Period(START + 600, START + 4200), "", None)
    usage = Report.of(found.records).jobs["team", "job/embed"]
    assert (usage.held, usage.running, usage.busy_share) == (0.25, None, None)


async def test_a_period_that_is_longer_than_the_retention_says_what_is_missing(server):
    found = await server.read(END - 20 * 3600, END)
    (warning,) = found.warnings
    assert f"no samples of the operator from about {usage_sources.local_time(END - 20 * 3600)} to " in warning
    old = Report.of(found.records).jobs["team-a", "old"]
    assert (old.queued, old.running) == (0, pytest.approx(8 * (END - START) / 3600))


async def test_an_hour_without_samples_is_named_in_a_months_report(server):
    (warning,) = (await server.read(END - 30 * 86400, END + 3600)).warnings
    assert f"{usage_sources.local_time(END + 300)} to {usage_sources.local_time(END + 3600)}" in warning


async def test_no_query_reads_more_than_a_day(server):
    with mock.patch.object(Prometheus, "query", autospec=True, side_effect=Prometheus.query) as query:
        await server.read(END - 3 * 86400, END)
    ranges = re.findall(r"\[(\d+)s]", " ".join(call.args[1].expression for call in query.call_args_list))
    assert max(map(int, ranges)) <= 86400 + 300


@pytest.mark.parametrize("cut", [START + 1815, NO_LEADER.start + 40, START + 5000])
async def test_a_period_of_two_days_has_the_same_figures_wherever_the_second_begins(server, cut):
    split = Report.of((await server.read(cut - 86400, END)).records)
    with mock.patch.object(history, "_WINDOW_SECONDS", 2 * 86400):
        whole = Report.of((await server.read(cut - 86400, END)).records)
    assert split.json_object() == whole.json_object()


@pytest.mark.parametrize(("start", "match"), [(START - 86400, ""), (START, '{cluster="west"}')])
async def test_no_samples_at_all_are_an_error_and_not_a_row_of_zeros(server, start, match):
    with pytest.raises(UserError, match="has no usage metrics of a5-operator"):
        await server.read(start, start + 3600, match=match)


async def test_the_command_prints_a_period_by_namespace_and_as_json(server):
    arguments = ["usage", "--since", stamp(START + 1), "--until", stamp(END), "--label", "cluster=east"]
    arguments += ["--prometheus", f" {server.url}/graph?g0.expr=up", "--prometheus-ca-file", server.authority]
    text, as_json = await asyncio.gather(
        asyncio.to_thread(cli.a5ctl, *arguments, "-A", "--by", "Namespace"),
        asyncio.to_thread(cli.a5ctl, *arguments, "-n", "team-b", "-o", "json"),
    )
    header, _, team_b, total = (line.split() for line in text.stdout.decode().splitlines())
    assert header == ["NAMESPACE", "QUEUED", "RUNNING", "LOST", "HELD", "BUSY"]
    held = sum(run.npus * overlap(run.started, run.ended, START, END) for run in RUNS if run.namespace == "team-b")
    assert (team_b[0], team_b[4], total[0]) == ("team-b", f"{held / 3600:.2f}", "TOTAL")
    report = json.loads(as_json.stdout)
    assert report["namespaces"] == [{"namespace": "team-b", **report["total"]}]
    assert report["total"]["npu_hours"]["held"] == pytest.approx(held / 3600)


@pytest.mark.parametrize(
    ("url", "trusts", "words"),
    [
        ("https://admin:secret@{address}", True, "answered 401 Unauthorized. Give --prometheus-token-file"),
        ("https://{user}@{address}/more", True, "answered 404 Not Found. Give the URL of Prometheus' own pages"),
        ("https://{user}@{address}", False, "is not trusted: unable to get local issuer certificate"),
        ("http://{user}@{address}", True, "answered 400 Bad Request"),
        ("admin:secret@{address}", True, "must be a URL with http:// or https://"),
    ],
)
async def test_a_wrong_url_or_login_is_named_without_the_password(server, url, trusts, words):
    context = tls.client_context(server.authority.read_bytes() if trusts else b"")
    with pytest.raises(UserError, match=words) as raised:
        async with Prometheus(url.format(address=server.address, user=USER), None, context) as client:
            await client.query(Query("up", END))
    assert "secret" not in str(raised.value) and "word" not in str(raised.value)


async def test_a_token_is_sent_to_the_given_url_and_follows_no_redirect(tmp_path):
    """Prometheus itself takes no tokens, so this stands for a proxy in front of it."""
    asked = []

    async def redirect(request):
        asked.append((request.path, request.headers["Authorization"]))
        raise web.HTTPFound("/login")

    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfabc.def\r\n")
    async with test_utils.RawTestServer(redirect) as proxy:
        options = ("--prometheus", proxy.make_url("/thanos/"), "--prometheus-token-file", tmp_path / "token")
        done = await asyncio.to_thread(cli.a5ctl, "usage", "-A", "--since=7d", *options)
    assert (done.returncode, asked) == (2, [("/thanos/api/v1/query_range", "Bearer abc.def")])
    assert "It redirects to '/login', which is not followed" in done.stderr
