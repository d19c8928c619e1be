"""What users are told about shares of an NPU, and how the commands show them."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from a5_operator.api import keys
from a5_operator.cli import usage_sources
from a5_operator.errors import UserError
from a5_operator.health import listing
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError
from a5_operator.topology import builder, terminal
from a5_operator.usage.records import Holder
from a5_operator.workloads import admission, mindcluster, mistakes, pods, shares
from tests.support.manifests import container, job, pod_of, with_share
from tests.support.snapshots import Snapshot

SOFT_SHARE = "huawei.com/scheduler.softShareDev."
REFUSED = {
    "two shares": ({"containers": [with_share(2)]}, "'serve' asks for 2 of huawei.com/npu.shared, .* Ask for 1"),
    "two in an init container": ({"containers": [container(0)], "initContainers": [with_share(2)]}, "only one share"),
    "both in two containers": ({"containers": [container(), with_share()]}, "cannot have both .* container 'serve'"),
    "both, one in an init container": ({"containers": [container()], "initContainers": [with_share()]}, "both"),
}


def warnings(body):
    return mistakes.warnings(body, mistakes.Evidence())


@pytest.mark.parametrize(("spec", "words"), REFUSED.values(), ids=REFUSED)
def test_a_request_that_no_node_could_meet_is_refused_with_the_fix(spec, words):
    workload = job(pod_spec=spec)
    with pytest.raises(UserError, match=words):
        admission.check_workload(workload)
    with pytest.raises(UserError, match=words) as refusal:
        admission.admit(pod_of(workload), workload)
    assert warnings(workload) == [f"Job 'train': {refusal.value}."]


def test_a_labelled_pod_with_shares_is_not_gated_and_its_author_is_told():
    workload = job(containers=[with_share(), with_share(name="rerank")])
    admission.check_workload(workload)
    assert admission.admit(pod_of(workload), workload).pod == pod_of(workload)
    assert warnings(workload) == [
        "Job 'train': spec.template.spec asks for huawei.com/npu.shared, and a pod with a share joins no gang and gets "
        "no rank table. Remove the label a5-operator.io/managed, or ask for huawei.com/npu if it needs a table."
    ]
    assert warnings(job(containers=[with_share()], managed=False)) == []


@pytest.mark.parametrize("name", ["huawei.com/npu-shared", "huawei.com/NPU.shared", "huawei.com/npu.share"])
def test_a_misspelt_share_is_not_taken_for_a_whole_npu(name):
    (warning,) = warnings(job(containers=[container(0) | {"resources": {"limits": {name: 1}}}]))
    assert warning.endswith("Did you mean huawei.com/npu.shared?")


_KEYS = st.sampled_from(["containers", "initContainers", "resources", "limits", keys.SHARED_RESOURCE])
_JUNK = st.recursive(
    st.none() | st.integers() | st.text(max_size=3), lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner)
)


@given(_JUNK, _JUNK)
def test_a_malformed_container_hides_no_problem_of_another(junk, amount):
    odd = [junk, {"resources": junk}, {"resources": {"limits": {keys.SHARED_RESOURCE: amount}}}]
    assert "only one share" in shares.problem({"initContainers": junk, "containers": [*odd, with_share(2)]}, False)[0]


def soft_sharing(**labels):
    return mindcluster.unsupported([], {"labels": {SOFT_SHARE + name: value for name, value in labels.items()}})


def test_mindclusters_labels_are_answered_with_the_equivalent_request():
    assert soft_sharing(aicoreQuota="30", hbmQuota="2048", policy="Elastic").endswith(
        "ask for huawei.com/npu.shared: 1 in place of huawei.com/npu, in a Deployment or a Job. That gives as much "
        "where sharing.sharesPerNpu is 3 or less, and sharing.policy is elastic, and a share has at least 2,048 MiB."
    )
    assert soft_sharing(aicoreQuota=" 50 ").endswith("sharing.sharesPerNpu is 2.")
    assert soft_sharing(aicoreQuota="1").endswith("sharing.sharesPerNpu is 32 or less.")
    assert soft_sharing(aicoreQuota="51").endswith(
        "the largest is half. Remove those keys, and ask for huawei.com/npu: 1."
    )
    assert soft_sharing(aicoreQuota="0", hbmQuota="lots", policy="\x1b[2J").endswith("in a Deployment or a Job.")


@pytest.mark.parametrize("quota", ["5", 5])
def test_soft_sharing_without_our_label_gets_a_warning_and_one_for_an_older_chip_none(quota):
    workload = job(containers=[container(5)], annotations={SOFT_SHARE + "aicoreQuota": quota}, managed=False)
    (warning,) = warnings(workload)
    assert mistakes.has_keys(workload)
    assert "gets one whole NPU for each" in warning and "sharing.sharesPerNpu is 20 or less" in warning
    workload["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {"huawei.com/Ascend910": 5}}
    assert warnings(workload) == []


@pytest.fixture
def cluster():
    cluster = Snapshot(2)
    cluster.share(0, {0: ["a", "b", "c"], 1: [], 2: ["d"], 3: []})
    cluster.fault(0, 2)
    cluster.hold(0, "notebook", [3])
    cluster.job("train", [0], range(4, 6))
    return cluster


def test_the_picture_has_shared_npus_and_does_not_count_them_as_free(cluster):
    picture = builder.picture(cluster.items)
    drawn = "\n".join(line.plain for line in terminal.draw(picture, 200))
    for words in ("[ssxoAA..]", "2 shared   10 free", "Shares: 4 of 16 in use", "s shared"):
        assert words in drawn
    totals = picture.json_object()["totals"]
    assert (totals["npus_by_use"]["shared"], totals["shares"], totals["shares_in_use"]) == (2, 16, 4)
    assert picture.nodes[0].npus[2].shares.pods == ("team/d",)


def test_what_no_new_pod_can_get_is_not_shown_as_free(cluster):
    cluster.status(0)["sharing"]["withdrawn"] = [0, 1]
    cluster.status(1)["interface"] = "None"
    picture = builder.picture(cluster.items)
    assert [npu.use for npu in picture.nodes[0].npus[:2]] == ["shared", "unavailable"]
    assert {npu.use for npu in picture.nodes[1].npus} == {"unavailable"}
    assert picture.json_object()["totals"]["shares"] == 3 + 4 + 4
    assert listing.columns(listing.rows(cluster.npu_nodes[0])[1])[3] == "0 of 4 shares (withdrawn)"


def test_a_node_that_shares_all_its_npus_has_no_problem():
    cluster = Snapshot(1)
    cluster.share(0, dict.fromkeys(range(8), ()))
    cluster.nodes[0]["status"]["allocatable"][keys.RESOURCE] = "0"
    (node,) = builder.picture(cluster.items).nodes
    assert ([npu.use for npu in node.npus], node.problems) == (["shared"] * 8, ())


def test_the_list_of_npus_names_the_holders(cluster):
    rows = listing.rows(cluster.npu_nodes[0])
    assert [listing.columns(row)[3] for row in rows[:5]] == [
        "3 of 4 shares (Counted): team/a, team/b and 1 more",
        "0 of 4 shares (Counted)",
        "1 of 4 shares (Counted): team/d",
        "team/notebook",
        "team/train-0",
    ]
    assert rows[0]["shares"] == {
        "total": 4,
        "level": "Counted",
        "pods": ["team/a", "team/b", "team/c"],
        "withdrawn": False,
    }
    assert (rows[0]["pod"], rows[4]["shares"]) == (None, None)


def running(node, *containers):
    body = pod_of(job("embed", containers=containers, pod_spec={"nodeName": node}))
    body["metadata"]["namespace"] = "team"
    return body | {"status": {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"}}


def test_a_share_counts_as_its_fraction_of_an_npu():
    holder = Holder.of(pods.parse(running("node", with_share(), with_share(name="rerank"))), 8)
    assert (holder.job, holder.held_time(holder.since + 3600, None).held) == ("job/embed", 900)


class _Client:
    """It has one pod, by default with a share. An NPUNode is a body, or the HTTP status with which it is refused."""

    def __init__(self, npu_node, pod=None):
        self._npu_node, self._pod = npu_node, pod or running("node", with_share())

    async def items(self, query):
        return []

    async def pages(self, query):
        yield {"items": [self._pod]}

    async def get(self, kind, name):
        assert (kind, name) == (kinds.NPU_NODE, "node")
        if isinstance(self._npu_node, int):
            raise ApiError(self._npu_node, "refused")
        return self._npu_node


@pytest.mark.parametrize("npu_node", [403, None, {"status": {}}], ids=["forbidden", "gone", "shares no more"])
async def test_usage_says_which_shares_it_could_not_count(npu_node):
    found = await usage_sources.from_cluster(_Client(npu_node), "team", None, "")
    assert found.records == [] and "1 pod with a share of unknown size: team/embed-0" in found.warnings[0]


async def test_usage_does_not_take_a_failing_server_for_a_node_without_shares():
    with pytest.raises(UserError, match="refused"):
        await usage_sources.from_cluster(_Client(500), "team", None, "")


async def test_usage_counts_an_unlabelled_pod_on_a_claim_by_its_npunode_or_says_why_not():
    pod = running("node", {"name": "train", "resources": {"claims": [{"name": "npus"}]}})
    pod["metadata"] |= {"uid": "u", "labels": {}}
    pod["spec"]["resourceClaims"] = [{"name": "npus", "resourceClaimTemplateName": "npu-2"}]
    held = {"podUid": pod["metadata"]["uid"], "namespace": "team", "pod": "embed-0", "npus": [2, 3]}
    found = await usage_sources.from_cluster(_Client({"status": {"allocations": [held]}}, pod), "team", None, "")
    (record,) = found.records
    assert record.held == pytest.approx(2 * (time.time() - pods.parse(pod).started_at), abs=600)

    assert await usage_sources.from_cluster(_Client(None, pod), "team", None, "") == ("team", [], [])
    found = await usage_sources.from_cluster(_Client(403, pod), "team", None, "")
    assert found.records == [] and "1 pod with a claim that may be for NPUs: team/embed-0" in found.warnings[0]
