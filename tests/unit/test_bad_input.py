"""Whatever is changed in a good document, a parser answers or refuses in words. An informer's never refuses."""

import contextlib
import json
from pathlib import Path

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from a5_operator import documents
from a5_operator.agent.config import Config
from a5_operator.api import keys, meta
from a5_operator.api.ranktable import MAX_PODS, PodAllocation, RankTableStatus
from a5_operator.ascendjob import lifecycle, members, names, validation
from a5_operator.diagnosis.layout import Layout
from a5_operator.errors import UserError
from a5_operator.fabric import rootinfo, topology, wiring
from a5_operator.fabric.products import Family
from a5_operator.health import policy
from a5_operator.netfault import record, reports
from a5_operator.placement import cluster, manifests, nodes, occupancy, planner
from a5_operator.placement.request import Request
from a5_operator.ranktable import build, pack
from a5_operator.ranktable import sources as table_sources
from a5_operator.topology import builder, page, terminal
from a5_operator.workloads import adapters, admission, gang, info, needs, pods
from tests.support import ascendjobs, examples, mutants
from tests.support import nodes as simulated
from tests.support.snapshots import Snapshot

TIME = "2026-08-01T10:00:00Z"
STORED = (Path(__file__).parents[1] / "stored/running-job.jsonl").read_text().splitlines()
JOB, TABLE, POD, _ = map(json.loads, STORED)
IDENTITY = {"namespace": "team", "uid": "uid", "generation": 1, "creationTimestamp": TIME}


def stored(body):
    return body | {"metadata": IDENTITY | body["metadata"]}


def a_snapshot():
    found = Snapshot(1)
    found.fault(0, 0)
    found.job("train", [0], npus=[1])
    found.suspect([0])
    del found.status(0)["npus"][2:]
    found.nodes[0]["spec"]["taints"] = [{"key": "a", "value": "b", "effect": "PreferNoSchedule"}]
    return [*found.items, POD | {"kind": "Pod"}]


def some_pods():
    marks = [keys.PODS, keys.INDEX, keys.RACK_BLOCK, keys.SUPER_POD_BLOCK, keys.PINNED_AT, names.SHAPE]
    annotations = POD["metadata"]["annotations"] | dict.fromkeys(marks, "8")
    ended = {"name": "train", "restartCount": 1, "state": {"terminated": {"exitCode": 1, "finishedAt": TIME}}}
    failed = POD | {"metadata": POD["metadata"] | {"annotations": annotations}}
    failed["status"] = POD["status"] | {"phase": "Failed", "containerStatuses": [ended]}
    made = [
        next(examples.pytorch_pods(examples.load("pytorchjob"))),
        *examples.volcano_pods(examples.load("volcano-job")),
    ]
    return [failed, *map(stored, [*made[:2], examples.load_all(examples.DIRECTORY / "pods.yaml")[-1]])]


GOOD_TABLE = simulated.table_of([simulated.fabric()])
PACKED = b"".join(pack.pack(GOOD_TABLE.data))
SNAPSHOT = a_snapshot()
NODE, NPU_NODE, _, NETWORK_FAULT, _ = SNAPSHOT
LOST_NODE = NODE | {"status": {"conditions": [{"type": "Ready", "status": "Unknown", "lastTransitionTime": TIME}]}}
WORKLOADS = [stored(examples.load_all(path)[-1]) for path in sorted(examples.DIRECTORY.glob("*.yaml"))]
CRON_JOB = {"kind": "CronJob", "metadata": {"name": "nightly"}, "spec": {"jobTemplate": {"spec": JOB["spec"]}}}
ASCEND_JOB = ascendjobs.job(
    labels={names.FAULT_RETRIES: "2"},
    annotations={names.RETRIES: "1"},
    run={"backoffLimit": 1, "activeDeadlineSeconds": 60, "ttlSecondsAfterFinished": 60},
)
ASCEND_JOB["spec"]["replicaSpecs"]["Master"] = ascendjobs.role(
    env=[{"name": "A", "value": "b"}], ports=[{"name": names.PORT_NAME, "containerPort": 2222}]
)
ASCEND_JOB["status"] = {
    "startTime": TIME,
    "conditions": [{"type": "Created", "status": "True", "lastUpdateTime": TIME}],
}
PROBE = {
    "metadata": {"name": "node"},
    "spec": {"periodSeconds": 10, "targets": []},
    "status": {
        "observedGeneration": 1,
        "levels": [{"network": "UB", "state": "Probing"}],
        "failing": [{"pair": "UB 0 0 other 0", "symptom": "Dead", "lossPercent": 100}],
    },
}
RULE = {"EventId": ["80E18005"], "FaultHandling": "SeparateNPU"}
HEALTH = {
    "overrides": {"8C084E00": "RestartNPU"},
    "faultCode": {"SeparateNPUCodes": ["80E18005"]},
    "faultCustomization": {
        "FaultFrequency": [RULE | {"TimeWindow": 60, "Times": 2}],
        "FaultDuration": [RULE | {"FaultTimeout": 20}],
    },
    "flapping": {"times": 3},
    "hotReset": {"enabled": True},
    "foreignProcessSeconds": 60,
}
CONFIG = {"driver": "auto", "pollSeconds": 10, "driverMounts": ["/a"], "metricsPort": 1, "health": HEALTH}


def read_pod(body):
    pod = pods.parse(body)
    assert pod.npus >= 0
    assert isinstance(adapters.table_name(pod.member.ref), str)
    assert members.parse(body).uid == pod.uid
    with contextlib.suppress(UserError):
        admission.admit(admission.adopt(body, JOB, replace_volcano=True), JOB)


def read_workload(body):
    found = gang.of(adapters.of_manifest(body), body)
    assert found.problem or found.size <= MAX_PODS
    with contextlib.suppress(UserError):
        admission.check_workload(body)


def read_ascend_job(body):
    job = validation.read(body)
    assert bool(job.problem) != bool(job.roles)
    lifecycle.decide(job, [], 1785578410, None)


def read_npu_node(body):
    view = nodes.parse_npu_node(body)
    hosts = cluster.of([nodes.parse_node(NODE)], [view], [], [], []).node_infos
    assert str(planner.plan(hosts, Request(1, needs.Needs(1))))


def read_table(body):
    cluster.of([nodes.parse_node(NODE)], [], [], [occupancy.parse_table(body)], [])


def draw_snapshot(data):
    picture = builder.picture(documents.objects(data))
    page.render(picture, "").encode()
    list(terminal.draw(picture, 120, True))


def build_table(data):
    found = table_sources.Nodes()
    found.add(data, "node")
    if fabrics := found.fabrics(None):
        with contextlib.suppress(build.Refused):
            simulated.table_of(fabrics)


def in_a_probe(path, old):
    """Its spec is only hashed, and has the types of our own definition."""
    return (mutants.in_a_built_in if path[0] == "spec" else mutants.in_a_custom_resource)(path, old)


FROM_THE_SERVER = {
    "pod": (read_pod, some_pods(), mutants.in_a_built_in),
    "Node": (nodes.parse_node, [NODE, LOST_NODE], mutants.in_a_built_in),
    "workload": (read_workload, WORKLOADS, mutants.in_a_custom_resource),
    "AscendJob": (read_ascend_job, [stored(ASCEND_JOB)], mutants.in_a_custom_resource),
    "NPUNode": (read_npu_node, [NPU_NODE], mutants.in_a_custom_resource),
    "RankTable": (read_table, [TABLE], mutants.in_a_custom_resource),
    "NPUProbe": (reports.parse, [stored(PROBE)], in_a_probe),
    "NetworkFault": (nodes.parse_network_fault, [NETWORK_FAULT], mutants.in_a_custom_resource),
}
FROM_FILES = {
    "manifest": (lambda data: manifests.read(documents.objects(data), "team"), [*WORKLOADS, [CRON_JOB, JOB, POD]]),
    "snapshot to draw": (draw_snapshot, [SNAPSHOT]),
    "snapshot to record": (lambda data: record.export(documents.objects(data), None), [[NODE, NPU_NODE]]),
    "snapshot to build": (build_table, [[NODE, NPU_NODE]]),
    "root info": (build_table, [json.loads(rootinfo.render(simulated.fabric(), "/topology.json"))]),
    "topology": (topology.parse, [json.loads(wiring.topology_file(Family.SERVER))]),
    "rank table": (lambda data: Layout.of(data, ()), [json.loads(GOOD_TABLE.data)]),
    "agent settings": (lambda data: policy.load(documents.load_one(Config, data).health or {}), [CONFIG]),
}


@pytest.mark.parametrize("name", FROM_THE_SERVER)
@settings(max_examples=60)
@given(st.data())
def test_no_object_of_the_api_server_raises(name, data):
    read, good, choices = FROM_THE_SERVER[name]
    read(data.draw(mutants.of(good, choices)))


@pytest.mark.parametrize("name", FROM_FILES)
@settings(max_examples=40)
@given(st.data())
def test_a_file_is_read_or_refused_in_a_short_message(name, data):
    read, good = FROM_FILES[name]
    try:
        read(json.dumps(data.draw(mutants.of(good, mutants.in_a_file))).encode())
    except UserError as error:
        assert 0 < len(str(error)) < 1000


@given(st.lists(st.sampled_from([*"-+.01eEmk_ ", "Gi", "9999999", "9" * 30, "NaN", "Inf", "\u0663"]), max_size=6))
def test_any_text_is_an_amount(parts):
    assert needs.amount("cpu", "".join(parts)) >= 0


@pytest.mark.parametrize(
    ("read", "text", "value"),
    [
        (lambda text: needs.amount("memory", text), "-1e9999999", 0),
        (lambda text: needs.amount("memory", text), "1e9999999", 2**63),
        (meta.unix_time, "0000-01-01T00:00:00Z", 0),
        (meta.unix_time, "1970-01-01T00:01:00Z", 60),
        (info.number, "\u0663", None),
        (info.number, "03", 3),
    ],
)
def test_odd_values(read, text, value):
    assert read(text) == value


def nested(depth):
    return '{"a":[' * (depth // 2) + "]}" * (depth // 2)


def test_an_object_that_is_too_deep_spoils_only_itself():
    tricky = {"name": '"[{\\', "more": [1]}
    deep = json.dumps(stored(ASCEND_JOB)).replace('"image"', f'"deep": {nested(9000)}, "image"')
    first, job, last = documents.from_server(f"[{json.dumps(tricky)}, {deep}, {json.dumps(tricky)}]".encode())
    assert first == last == tricky
    assert validation.read(job).problem == "InvalidSpecs: spec is nested deeper than 100 levels"


def test_the_status_of_a_deep_ascendjob_can_still_be_written():
    job = validation.read(stored(ASCEND_JOB) | {"spec": json.loads(nested(400))})
    assert orjson.loads(orjson.dumps(job.body))["metadata"]["name"] == "train"


@pytest.mark.parametrize("data", [b'{"a": "cut', b"[" * 5000, b"]" * 5000])
def test_a_damaged_answer_is_still_an_error(data):
    with pytest.raises(orjson.JSONDecodeError):
        documents.from_server(data)


def test_a_file_may_nest_100_levels():
    assert documents.load(nested(100))
    with pytest.raises(UserError, match="nested deeper than 100"):
        documents.load(f"[{nested(100)}]")


@pytest.mark.parametrize(
    ("size", "chunks", "words"),
    [
        (2**17, "a", None),
        (2**17 + 1, "a", "status.size is 131,073 bytes, and 8 ranks may have 16 KiB each"),
        (1000, "abc", "status.chunks lists 3 chunks for 1,000 bytes"),
        (1000, "aa", "status.chunks lists a chunk twice"),
    ],
)
def test_a_status_may_claim_no_more_than_its_ranks_could_need(size, chunks, words):
    allocations = [PodAllocation.of("uid", "node", tuple(range(8)))]
    assert RankTableStatus(pods=allocations, size=size, chunks=list(chunks)).overstatement == words


@given(st.integers(0, len(PACKED)), st.integers(0, 8), st.binary(max_size=8))
def test_a_changed_chunk_gives_the_same_table_or_none(start, removed, added):
    chunk = PACKED[:start] + added + PACKED[start + removed :]
    with contextlib.suppress(UserError):
        assert pack.whole([chunk], len(GOOD_TABLE.data), GOOD_TABLE.digest) == GOOD_TABLE.data
