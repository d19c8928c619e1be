"""A labelled Job gets its NPUs and starts with a checked table."""

import hashlib
import json
import random

import pytest

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from a5_operator.ranktable import check
from tests.support import nodes
from tests.support.lab import reader
from tests.support.side_by_side import side_by_side


async def run_and_check(lab, product, pods, job="train"):
    """Every pod read the published bytes, and they are linked and name the NPUs that kubelet gave it."""
    reports = await lab.reports(pods, job)
    data = (await lab.a5ctl("ranktable", "get", job)).stdout
    ranks = json.loads(data)["rank_list"]
    assert check.check(data, nodes.topology(product)).usable
    for pod, report in reports:
        assert (report["regular"], report["digest"]) == (True, "sha256:" + hashlib.sha256(data).hexdigest())
        env, first = report["env"], int(report["env"]["A5_FIRST_RANK"])
        assert (env["A5_POD_RANK"], env["A5_RANK_COUNT"]) == (str(pod.index), str(len(ranks)))
        granted = sorted(int(name[4:]) for grant in lab.worker(pod).grants.values() for name in grant.ids)
        own = ranks[first : first + pod.npus]
        assert [(rank["server_id"], rank["device_id"]) for rank in own] == [
            (pod.node, npu) for npu in sorted(set(granted))
        ]
    return ranks


LAYERS = {
    Product.POD_950: {"auto": [0, 1, 3], "ubg": [0, 1, 2]},
    Product.SUPER_POD_850: {"roce": [0, 1, 3], "uboe": [0, 1, 2]},
    Product.SERVER_850: {"auto": [0, 3], "uboe": [0, 2]},
}


@pytest.mark.parametrize("product", Product)
@side_by_side
async def test_each_product_and_scale_out_level(lab, product):
    # Two nodes in one super pod and a third in another, so that only the scale-out level joins some pairs.
    await lab.nodes(product, 3, super_pod_nodes=2)
    for scale_out, layers in LAYERS.get(product, {"auto": [0, 3]}).items():
        await lab.submit(scale_out, pods=3, containers=[reader(product.npus)], annotations={keys.SCALE_OUT: scale_out})
        ranks = await run_and_check(lab, product, 3, scale_out)
        found = {tuple(level["net_layer"] for level in rank["level_list"]) for rank in ranks}
        assert (product, len(ranks), found) == (product, 3 * product.npus, {tuple(layers)})
        await lab.table(scale_out, "Finished")


@side_by_side
async def test_pods_that_share_a_node_and_are_admitted_in_shuffled_order(lab):
    (kubelet,) = await lab.nodes(Product.MESHED_350_16, 1)
    async with kubelet.paused() as backlog:
        await lab.submit("pairs", pods=4, containers=[reader(2, stay=True)])
        await lab.submit("fours", pods=2, containers=[reader(4, stay=True)])
        for job in ("pairs", "fours"):
            await lab.table(job, "WaitingForNPUs")

        async def all_arrived():
            return len(backlog) == 6

        await lab.until(all_arrived, "the pods to reach kubelet")
        backlog.sort(key=lambda worker: worker.pod["metadata"]["name"])
        random.Random(3).shuffle(backlog)
    used = []
    for job, pods, size in (("pairs", 4, 2), ("fours", 2, 4)):
        ids = [rank["device_id"] for rank in await run_and_check(lab, Product.MESHED_350_16, pods, job)]
        assert all(len({npu // 4 for npu in ids[first : first + size]}) == 1 for first in range(0, 8, size))
        used += ids
    assert used != sorted(used) == list(range(16))


@side_by_side
async def test_an_init_container_with_npus_does_not_deadlock_the_gang(lab):
    await lab.nodes(Product.MESHED_350_8, 1)
    await lab.submit(containers=[reader(3)], pod_spec={"initContainers": [reader(2, name="first")]})
    await lab.table(reason="Finished")
    for pod in await lab.pods():
        texts = [await lab.kubectl("logs", pod.name, "-c", name) for name in ("first", "train")]
        assert len({json.loads(text)["digest"] for text in texts}) == 1


@pytest.mark.slow
async def test_a_table_over_a_mebibyte_reaches_a_pod_whole(lab):
    # One node runs its pod. The others are objects alone, and whole-node pods need no agent.
    await lab.nodes(Product.POD_950, 1)
    await lab.nodes(Product.POD_950, 127, idle=True)
    await lab.submit(pods=128)
    status = await lab.table()
    ((_, report),) = await lab.reports(1)
    assert status.ranks == 1024
    assert (report["size"], report["digest"]) == (status.size, status.digest)
    assert status.size > 2**20
    requests = map(json.loads, lab.sandbox.control_plane.audit_log.read_text().split("\n")[:-1])
    writes = [request.get("objectRef", {}) for request in requests if request["verb"] not in ("get", "list", "watch")]
    to_pods = [ref["name"] for ref in writes if (ref.get("namespace"), ref["resource"]) == (lab.namespace, "pods")]
    assert sorted(to_pods) == sorted(pod.name for pod in await lab.pods())
    data = (await lab.a5ctl("ranktable", "get", "train")).stdout
    assert check.check(data, nodes.topology(Product.POD_950)).links.by_layer[1] == 1024 * 1023


@side_by_side
async def test_kubectl_tells_the_story(lab):
    (kubelet,) = await lab.nodes(Product.POD_950, 1)
    await lab.submit(pods=1, containers=[reader(4, stay=True)])
    await lab.reports(1)
    header, row = (line.split() for line in (await lab.kubectl("get", "ranktables")).splitlines())
    assert header == [
        "NAME",
        "PHASE",
        "REASON",
        "PODS",
        "RANKS",
        "RACKS",
        "SUPERPODS",
        "SCALE-OUT",
        "GENERATION",
        "AGE",
    ]
    assert row[:-1] == ["train", "Ready", "Published", "1", "4", "1", "1", "RoCE", "1"]
    row = (await lab.kubectl("get", "npunodes", kubelet.name, "--no-headers")).split()
    place = [str(lab.super_pod), str(lab.super_pod * 16)]
    assert row[1:-1] == ["Serving", "950-SuperPod-Atlas-8", "8", "8", "4", *place, "Mesh,UB,UBG,RoCE"]
    await lab.until_described("Generation 1: 4 ranks on 1 node, with Mesh, UB, RoCE.", "job", "train")


@side_by_side
async def test_deleting_the_job_takes_its_table_and_chunks(lab):
    await lab.nodes(Product.POD_950, 2, idle=True)
    await lab.submit()
    await lab.table()
    await lab.kubectl("delete", "job", "train")

    async def gone():
        return not [
            item
            for kind in (kinds.RANK_TABLE, kinds.CHUNK)
            for item in await lab.client.items(Query(kind, lab.namespace))
        ]

    await lab.until(gone, "the garbage collector")
    missing = await lab.a5ctl("ranktable", "get", "train")
    assert (missing.returncode, "has no RankTable train" in missing.stderr) == (1, True)
