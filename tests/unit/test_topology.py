"""The picture of a cluster, and its two drawings."""

import base64
import hashlib
import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from a5_operator.api import keys, snapshot
from a5_operator.fabric.products import Product
from a5_operator.topology import builder, names, page, terminal
from a5_operator.topology.picture import PROBLEM_WORDS, Picture
from a5_operator.topology.selection import Selection
from tests.support.snapshots import Snapshot

MARKUP = "</script><!--<b>$data [bold]\x1b[2J\r\n"


@pytest.fixture(scope="module")
def busy():
    cluster = Snapshot(6, rack_nodes=3)
    cluster.job("llama", [0, 1])
    cluster.job("eval", [2], range(4), namespace="other")
    cluster.job("next", [3], range(4), bound=False)
    cluster.job("big")
    cluster.hold(2, "notebook", [6, 7])
    cluster.fault(1, 3)
    cluster.suspect([3, 4])
    cluster.quarantine(4, 5)
    cluster.cordon(5)
    return builder.picture(cluster.items)


def drawn(picture, width=80, detail=False):
    return [line.plain for line in terminal.draw(picture, width, detail)]


def uses(node):
    return [npu.use for npu in node.npus]


def test_the_totals_have_every_count_even_if_it_is_zero(busy):
    size, npus, nodes = drawn(busy, 200)[:3]
    assert size == "1 super pod, 2 racks, 6 nodes, 48 NPUs"
    assert (
        npus == "  NPUs:  19 in jobs   4 planned   2 in other pods   13 free   8 unavailable   1 quarantined   1 faulty"
    )
    counts = {"faulty": 1, "quarantined": 1, "cordoned": 1, "network suspect": 2}
    assert nodes == "  Nodes: " + "   ".join(f"{counts.get(words, 0)} {words}" for words in PROBLEM_WORDS.values())
    assert drawn(Picture((), ()), 200)[1].count("0 ") == 7


def test_a_small_cluster_shows_every_npu(busy):
    assert "\n".join(drawn(busy)).partition("\n\n")[2] == (
        """\
Super pod 0  2 racks, 6 nodes, 48 NPUs, 13 free
  rack 0  node-0000 [AAAAAAAA]  node-0001 [AAAxAAAA]x node-0002 [BBBB..oo]
  rack 1  node-0003 [++++....]~ node-0004 [.....q..]q node-0005 [--------]=

A mark is an NPU, or after ] the node:
  A a job below   # another job   + planned   o other pod   . free
  - unavailable   x faulty   q quarantined   = cordoned   ~ network suspect

  JOB          NPUS  PLANNED  NODES  RACKS  STATE
A team/llama     16        0      2      1  Ready
B other/eval      4        0      1      1  Ready
+ team/next       0        4      1      1  WaitingForScheduler
  team/big        0        0      0      -  WaitingForCapacity

  PROBLEMS
x node-0001: npu-3: 8C084E00 (SeparateNPU) Memory error.
q node-0004: npu-5: Quarantined (ManuallySeparateNPU) Loud fan.
= node-0005: The Node takes no new pods.
~ node-0003, node-0004: UB: Probes are lost"""
    )


@pytest.mark.parametrize("width", [40, 80, 200])
def test_a_large_cluster_has_a_mark_for_each_node_within_the_width(busy, width):
    nodes = (
        replace(busy.nodes[index % 6], name=f"node-{index}", super_pod=index // 128, rack=index // 8)
        for index in range(1024)
    )
    large = Picture(tuple(nodes), busy.jobs)
    lines = drawn(large, width)
    racks = re.findall(r"([0-9]+)\[(.{8})\]", "\n".join(lines))
    assert [int(rack) for rack, _ in racks] == list(range(128))
    assert "".join(marks for _, marks in racks) == ("Ax:~q=" * 171)[:1024]
    assert max(map(len, lines)) <= width
    assert len(lines) < 8000 / width + 30
    assert "".join(drawn(large, width, detail=True)).count("[BBBB..oo]") == 171


@pytest.mark.parametrize(
    ("change", "kind", "words", "npus"),
    [
        (lambda c: c.lose(0), "lost", "not Ready", ["unavailable"] * 8),
        (lambda c: c.agent_down(0), "agent_down", "AgentGone: The agent is not running", ["unavailable"] * 8),
        (lambda c: c.disconnect(0), "agent_down", "Kubelet offers none of its NPUs", ["unavailable"] * 8),
        (lambda c: c.stop_serving(0), "not_ready", "Kubelet does not answer", ["unavailable"] * 8),
        (lambda c: c.npu_nodes.pop(0), "not_ready", "no NPUNode", []),
        (lambda c: c.status(0)["npus"][0].pop("levels"), "malformed", "levels is missing", ["unavailable"] * 8),
        (lambda c: c.status(0).update(npus=3), "malformed", "status.npus", []),
        (lambda c: c.status(0)["npus"].pop(0), "faulty", "missing: npu-0", ["faulty"] + ["free"] * 7),
        (lambda c: c.fault(0, 1, "SubHealthFault", healthy=True), "warning", "npu-1: 8C084E00", ["free"] * 8),
    ],
)
def test_a_troubled_node_stays_in_its_rack_and_says_why(change, kind, words, npus):
    cluster = Snapshot(2)
    change(cluster)
    troubled, sound = builder.picture(cluster.items).nodes
    (problem,) = troubled.problems
    assert (problem.kind, troubled.super_pod, troubled.rack, uses(troubled)) == (kind, 0, 0, npus)
    assert words in problem.message
    assert (sound.problems, uses(sound)) == ((), ["free"] * 8)


def test_a_plan_counts_only_until_its_pod_has_the_npus():
    cluster = Snapshot(2)
    cluster.job("train", [0, 1], range(4), bound=False)
    cluster.hold(0, "train-0", range(4, 8))
    cluster.pod("train-0", "train")
    picture = builder.picture(cluster.items)
    assert list(map(uses, picture.nodes)) == [["free"] * 4 + ["job"] * 4, ["planned"] * 4 + ["free"] * 4]
    assert [(job.npus, job.planned_npus) for job in picture.jobs] == [(4, 4)]


@pytest.mark.parametrize(("constraint", "first"), [({}, 2), ({"meshGroup": 0}, 4)])
def test_a_plan_on_a_dra_node_shows_the_schedulers_first_fit(constraint, first):
    cluster = Snapshot(1, Product.MESHED_350_8)
    cluster.status(0)["interface"] = "DRA"
    del cluster.nodes[0]["status"]["allocatable"]["huawei.com/npu"]
    cluster.hold(0, "other", range(2))
    plan = cluster.job("train", [0], range(4), bound=False)["status"]["plan"]
    plan["podSets"] = [{"count": 1, "needs": {"npus": 4, "claim": [{"count": 4} | constraint]}}]
    (node,) = builder.picture(cluster.items).nodes
    assert [npu for npu, use in enumerate(uses(node)) if use == "planned"] == list(range(first, first + 4))
    assert node.problems == ()


def test_finished_jobs_and_nodes_without_npus_are_left_out():
    cluster = Snapshot(1, Product.PLAIN_350_16)
    cluster.nodes.append(snapshot.bare_node("control-plane"))
    cluster.job("done")["status"]["phase"] = "Finished"
    picture = builder.picture(cluster.items)
    assert (picture.jobs, drawn(picture)[0]) == ((), "1 node, 16 NPUs")
    assert drawn(picture)[drawn(picture).index("") + 1 :][:2] == [
        "In no super pod  1 node, 16 NPUs, 16 free",
        "  node-0000 [................]",
    ]


@pytest.mark.parametrize(
    ("selection", "nodes", "jobs"),
    [
        (Selection(job=" Job/LLAMA"), [0, 1], ["llama"]),
        (Selection(job="team/next"), [3], ["next"]),
        (Selection(job="big"), [], ["big"]),
        (Selection(job="eval", namespace="team"), [], []),
        (Selection(namespace="other"), range(6), ["eval"]),
        (Selection(super_pod=0, rack=1), [3, 4, 5], ["next"]),
        (Selection(super_pod=1), [], []),
        (Selection(node="*-000[02]"), [0, 2], ["llama", "eval"]),
        (Selection(faulty=True, job="llama"), [1], ["llama"]),
    ],
)
def test_filters(busy, selection, nodes, jobs):
    found = selection.of(busy)
    assert found.nodes == tuple(busy.nodes[index] for index in nodes)
    assert [job.workload for job in found.jobs] == jobs


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("team/train", ["team/train", "team/train.jobset"]),
        ("team/train.jobset", ["team/train.jobset"]),
        ("Job/train", ["team/train"]),
        ("train", ["team/train", "team/train.jobset"]),
        ("TrainJob/train", ["team/train.jobset"]),
        ("train-2", ["team/train-2"]),
        ("train-1", []),
    ],
)
def test_a_job_is_found_by_its_own_names_only(name, ids):
    cluster = Snapshot(3)
    cluster.job("train", [0, 0, 0], range(2))
    cluster.job("train-2", [1])
    cluster.job("train.jobset", [2], range(1))["spec"]["workload"] = {"kind": "JobSet", "name": "train"}
    assert sorted(job.id for job in Selection(job=name).of(builder.picture(cluster.items)).jobs) == ids


@pytest.mark.parametrize(
    ("selection", "text"),
    [
        (Selection(), ""),
        (Selection(super_pod=0, node="*1"), "Filtered by --super-pod 0 --node '*1': 1 of 6 nodes and 1 of 4 jobs."),
        (Selection(faulty=True), "Filtered by --faulty: 4 of 6 nodes and 2 of 4 jobs."),
        (Selection(namespace="other"), "Filtered by --namespace other: 6 of 6 nodes and 1 of 4 jobs."),
    ],
)
def test_a_selection_says_what_it_leaves_out(busy, selection, text):
    assert selection.describe(selection.of(busy), busy) == text


CLOUD_NAMES = {
    "ip-10-0-3-{}.cn-north-4.compute.internal": "ip-10-0-3-17.cn..",
    "gke-production-ascend-large-3f9a1c2e-x{}k": "..3f9a1c2e-x17k",
    "cce-production-ascend-pool-{}.cn-north-4.compute.internal": "..ascend-pool-17..",
    "productionascendworkerinthenorth{}": "..workerinthenorth17",
}


@pytest.mark.parametrize(("pattern", "label"), CLOUD_NAMES.items())
def test_a_long_name_keeps_the_part_that_differs(pattern, label):
    assert names.shortened(map(pattern.format, range(30)), 20)[pattern.format(17)] == label


def test_names_of_several_kinds_in_one_cluster_all_fit():
    labels = names.shortened([pattern.format(index) for pattern in CLOUD_NAMES for index in range(256)], 20)
    assert len({label for label in labels.values() if len(label) <= 20}) == 1024


@given(st.sets(st.text("ab-.", max_size=12)), st.integers(0, 12))
def test_no_two_names_get_the_same_label(given_names, most):
    labels = names.shortened(sorted(given_names), most)
    assert len(set(labels.values())) == len(given_names)
    assert all(label == name or len(label) <= max(most, 3) < len(name) + 3 for name, label in labels.items())


@pytest.mark.parametrize("width", [40, 80])
def test_the_terminal_cuts_no_two_names_to_the_same_text(width):
    cluster = Snapshot(2)
    cluster.rename("cce-production-ascend-large-pool-in-the-north-{}.cn-north-4.compute.example.internal")
    for index in range(2):
        cluster.job(f"{'long-' * 11}{index}", [index], namespace="a-team-with-quite-a-long-name")
    cluster.quarantine(1, 0, "风扇" * 30)
    lines = list(terminal.draw(builder.picture(cluster.items), width))
    text = "".join(line.plain for line in lines).replace(" ", "")
    assert max(line.cell_len for line in lines) <= width
    assert re.findall(r"north-([01])[^[:]*\[", text) == ["0", "1"]
    assert all(whole in text for whole in (cluster.name(1), "long-0", "long-1", "风扇" * 30))


@pytest.fixture(scope="module")
def marked_up():
    cluster = Snapshot(1)
    for item in cluster.items:
        item["metadata"]["name"] = f"{MARKUP}node"
    cluster.status(0).pop("product")
    cluster.nodes[0]["metadata"]["labels"][keys.PRODUCT] = MARKUP
    cluster.job(f"{MARKUP}job", [0])["status"]["conditions"][0]["reason"] = f"{MARKUP}reason"
    cluster.quarantine(0, 1, f"{MARKUP}fault")
    return builder.picture(cluster.items)


def test_the_clusters_text_does_not_steer_the_terminal(marked_up):
    text = " ".join(drawn(marked_up, 400))
    assert text.isprintable()
    for where in ("node", "job", "reason", "fault"):
        assert rf"</script><!--<b>$data [bold]\x1b[2J\r\n{where}" in text


class Elements(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append({"tag": tag, "text": ""} | dict(attributes))

    def handle_data(self, data):
        if self.found and self.cdata_elem:
            self.found[-1]["text"] += data


def test_the_clusters_text_adds_nothing_to_the_page(busy, marked_up):
    plain, found = (Elements(page.render(picture, MARKUP)).found for picture in (busy, marked_up))
    (data,) = (element for element in found if element not in plain)
    assert (len(found), data["type"], "<" in data["text"]) == (len(plain), "application/json", False)
    assert json.loads(data["text"])["nodes"][0]["name"] == f"{MARKUP}node"


def test_the_pages_policy_allows_its_own_code_and_nothing_else(busy):
    found = Elements(page.render(busy, "")).found
    (policy,) = (element["content"] for element in found if element.get("http-equiv") == "Content-Security-Policy")
    rules = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert (rules["default-src"], rules["require-trusted-types-for"]) == ("'none'", "'script'")
    for tag in ("script", "style"):
        (code,) = (element["text"] for element in found if element["tag"] == tag and "type" not in element)
        assert rules[f"{tag}-src"] == f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
    assert {element.get("src") or element.get("href") for element in found} == {None, "data:,"}


def test_npus_with_the_same_fault_share_a_line():
    cluster = Snapshot(1)
    for npu in range(8):
        cluster.quarantine(0, npu)
    (problem,) = builder.picture(cluster.items).nodes[0].problems
    assert problem.message.startswith("npu-0, npu-1, npu-2, npu-3, npu-4, npu-5, npu-6, npu-7: Quarantined")


@pytest.mark.parametrize(("phase", "use", "jobs"), [("Ready", "job", 1), ("Finished", "unavailable", 0)])
def test_an_agent_that_is_down_does_not_keep_a_finished_job_in_the_picture(phase, use, jobs):
    cluster = Snapshot(1)
    cluster.job("train", [0])
    cluster.agent_down(0)
    next(item for item in cluster.items if item["kind"] == "RankTable")["status"].update(phase=phase, plan=None)
    picture = builder.picture(cluster.items)
    assert (uses(picture.nodes[0]), len(picture.jobs)) == ([use] * 8, jobs)
