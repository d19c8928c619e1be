"""What `a5ctl ranktable build` reads."""

import json

import orjson
import pytest
import yaml

from a5_operator import documents
from a5_operator.api import snapshot
from a5_operator.api.settings import ScaleOut
from a5_operator.errors import UserError
from a5_operator.fabric import rootinfo
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.ranktable import check, sources
from tests.support import nodes


def read(*files, topology=None):
    found = sources.Nodes()
    for index, data in enumerate(files):
        found.add(data, f"node-{index:04}")
    return found.fabrics(topology)


def upstream_levels(npu):
    """As both upstream generators write them: no empty level, no UBG, and UBoE always on port 1/8."""
    for level in npu.levels:
        entry = orjson.loads(level.encoded)
        if level.network == "UBoE":
            entry["rank_addr_list"][0]["ports"] = ["1/8"]
        if level.addresses and level.network != "UBG":
            yield entry


def root_info(node):
    ranks = [
        {"device_id": n.physical_id, "local_id": n.local_id, "level_list": [*upstream_levels(n)]} for n in node.npus
    ]
    return {"version": "2.0", "topo_file_path": "/topo.json", "rank_count": len(ranks), "rank_list": ranks}


def mindcluster_node(product, index):
    node = nodes.fabric(product, index)
    devices = {
        f"npu-{npu.physical_id}": {
            "DeviceID": 7 - npu.physical_id,
            "IP": "",
            "levelList": [{"level": entry["net_layer"], "info": {"UB": entry}} for entry in upstream_levels(npu)],
        }
        for npu in sorted(node.npus, key=lambda npu: str(npu.physical_id))
    }
    annotations = {"baseDeviceInfos": json.dumps(devices), "serverIndex": str(index)}
    annotations["superPodID"] = "-1" if node.super_pod_id is None else str(node.super_pod_id)
    annotations |= {} if node.rack_id is None else {"rackID": str(node.rack_id)}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name, "annotations": annotations}}


@pytest.mark.parametrize("product", Product)
def test_a_snapshot_gives_the_table_that_the_operator_would(product):
    items = [item for index in (1, 0) for item in snapshot.simulated(SimulatedNode(product=product, index=index))]
    table = nodes.table_of(read(orjson.dumps({"kind": "List", "items": items})))
    assert table.links_checked
    assert table.data == nodes.table_of([nodes.fabric(product, 1), nodes.fabric(product, 0)]).data


@pytest.mark.parametrize("product", Product)
def test_root_info_files_give_a_linked_table(product):
    files = [orjson.dumps(root_info(nodes.fabric(product, index))) for index in range(3)]
    table = nodes.table_of(read(*files))
    assert not table.links_checked
    assert check.check(table.data, nodes.topology(product)).usable


@pytest.mark.parametrize("product", sorted(set(Product) - {Product.STACKING_850}))
def test_mindclusters_annotations_give_the_same_table_as_our_agent(product):
    listing = {"kind": "List", "items": [{"kind": "Node", "metadata": {"name": "cpu"}}]}
    listing["items"] += [mindcluster_node(product, index) for index in range(3)]
    table = nodes.table_of(read(yaml.safe_dump(listing).encode(), topology=nodes.topology(product)))
    assert table.data == nodes.table_of([nodes.fabric(product, index) for index in range(3)]).data


def test_upstreams_uboe_port_is_moved_to_the_wired_one():
    product = Product.SERVER_850
    files = [orjson.dumps(root_info(nodes.fabric(product, index))) for index in range(2)]
    table = nodes.table_of(read(*files, topology=nodes.topology(product)), ScaleOut.UBOE)
    assert check.check(table.data, nodes.topology(product)).links.by_layer[2] == 16 * 15


def test_hccls_files_for_stacked_servers_are_joined_and_two_products_are_not():
    def file(server, name):
        text = json.dumps(root_info(nodes.fabric(Product.STACKING_850, server)) | {"topo_file_path": f"/topo/{name}"})
        return text.replace("0_stack_0", f"sp_0_srv_{server}").encode()

    table = nodes.table_of(read(file(0, "atlas_850_2.json"), file(1, "atlas_850_2.json")))
    assert check.check(table.data, nodes.topology(Product.STACKING_850)).links.by_layer[0] == 176
    with pytest.raises(UserError, match="TP-002"):
        read(file(0, "atlas_850_2.json"), file(1, "atlas_950_1.json"))


def test_a_snapshot_without_reach_is_unchecked_and_a_sick_npu_is_named():
    npu_node = snapshot.simulated(SimulatedNode(product=Product.POD_950))[1]
    npu_node["status"]["npus"][3]["health"] = "unhealthy"
    del npu_node["status"]["npus"][0]["levels"][1]["reach"]
    found = sources.Nodes()
    found.add(orjson.dumps(npu_node), "file")
    assert found.warnings == ["NPUNode node-0000 has unhealthy NPUs: npu-3"]
    assert not nodes.table_of(found.fabrics(None)).links_checked


def test_our_own_root_info_file_reads_back():
    node = nodes.fabric()
    (again,) = read(rootinfo.render(node, "/topo.json"), topology=nodes.topology(Product.POD_950))
    assert again.npus == node.npus


CLEAN = json.dumps(root_info(nodes.fabric(Product.SUPER_POD_850, 1, super_pod_nodes=1)), indent=1)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(CLEAN.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(CLEAN.encode("utf-16"), id="UTF-16"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode(), id="CRLF"),
        pytest.param(CLEAN.replace('"IPV4"', '" IPv4"').replace('"EID"', '"eid "').encode(), id="case and spaces"),
        pytest.param(CLEAN.replace('_id": 3', '_id": "3"').replace('"2.0"', "2.0").encode(), id="quotes"),
        pytest.param(yaml.safe_dump(json.loads(CLEAN)).replace("'", "").encode(), id="YAML with 1_0 and EIDs bare"),
    ],
)
def test_an_untidy_file_reads_as_the_clean_one(data):
    assert read(data) == read(CLEAN.encode())


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("", "is empty"),
        ("just words", "should hold JSON or YAML objects"),
        ('{"a": [}', "is neither JSON nor YAML"),
        ("a: !!bool x", "is neither JSON nor YAML"),
        ('{"a": 1}', "is not a snapshot"),
        ('{"version": "1.0", "server_list": []}', "left over from older hardware"),
        (CLEAN.replace('"local_id": 2,', ""), r"rank_list\[2\].local_id is missing"),
        (CLEAN.replace('"device_id": 2', '"device_id": 1'), "each device_id must appear once"),
        (CLEAN.replace('"rank_count": 8', '"rank_count": 9'), "rank_count is 9, but rank_list has 8"),
        (CLEAN.replace('"240.0.0.', '"240.0.00.'), "npu-0: RoCE level: addr must be four decimal octets"),
        (CLEAN.replace('"d2h"', r'"\ud800"'), r"ports\[0\]"),
        (
            '{"kind": "Node", "metadata": {"name": "n", "annotations": {"baseDeviceInfos": "[1]"}}}',
            "Node n: annotation",
        ),
        ('{"kind": "NPUNode", "metadata": {"name": "n"}, "status": {"npus": [{}]}}', r"NPUNode n: status.npus\[0\]"),
        pytest.param("[" * 100_000, "nested deeper", id="deep JSON"),
        pytest.param("- " * 100_000, "nested deeper", id="deep YAML"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_is_named(data, words):
    with pytest.raises(UserError, match=words):
        read(data.encode())


def test_yaml_aliases_work_but_may_not_multiply_the_document():
    assert documents.load("a: &x [b]\nc: *x") == [{"a": ["b"], "c": ["b"]}]
    layers = "".join(f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]\n" for n in range(9))
    with pytest.raises(UserError, match="aliases"):
        documents.load("l0: &l0 [x]\n" + layers)
