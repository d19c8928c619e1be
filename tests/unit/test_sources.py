"""What `a5ctl ranktable build` reads."""

import json
import re

import orjson
import pytest
import yaml

from a5_operator import documents
from a5_operator.api import snapshot
from a5_operator.api.settings import ScaleOut
from a5_operator.cli.main import app
from a5_operator.errors import UserError
from a5_operator.fabric import rootinfo
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode
from a5_operator.ranktable import build, check, sources
from tests.support import nodes, reference
from tests.support.upstream import mindcluster_node, older_eid, root_info


def read(*files, topology=None):
    found = sources.Nodes()
    for index, data in enumerate(files):
        found.add(data, f"node-{index:04}")
    return found.fabrics(topology)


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


def with_older_eids(document, change=older_eid):
    return re.sub("[0-9a-f]{32}", lambda found: change(found[0]), json.dumps(document)).encode()


@pytest.mark.parametrize("entity", range(8))
def test_root_info_files_with_older_eids_link_whatever_their_function_entity(entity):
    # Entities 4 and 5 have the bits that mark UBG in today's layout.
    def change(text):
        return older_eid(f"{text[:12]}{entity:02x}{text[14:]}")

    wiring = nodes.topology(Product.POD_950)
    files = [with_older_eids(root_info(nodes.fabric(index=index)), change) for index in range(2)]
    table = nodes.table_of(read(*files, topology=wiring))
    assert check.check(table.data, wiring).links.by_layer == {0: 112, 1: 240, 3: 240}


def test_a_mesh_that_mindcluster_has_misread_from_older_eids_is_refused_for_its_layout():
    misread = re.sub(rb"[01]/[0-9]", b"0/0", with_older_eids(mindcluster_node(Product.POD_950, 0)))
    with pytest.raises(build.Refused, match=r"not in the layout that a5-operator knows.* root-info file"):
        nodes.table_of(read(misread))


def kubectl_node(name, devices=None, chip=None, **capacity):
    node = snapshot.bare_node(name)
    node["metadata"]["annotations"] = {} if devices is None else {"baseDeviceInfos": json.dumps(devices)}
    node["metadata"]["labels"] |= {"node.kubernetes.io/npu.chip.name": chip} if chip else {}
    node["status"]["capacity"] |= {f"huawei.com/{resource}": count for resource, count in capacity.items()}
    return node


OLDER = [
    kubectl_node("a2", {f"Ascend910-{npu}": {"IP": "192.0.2.1", "SuperDeviceID": 0} for npu in range(8)}, "910B3"),
    kubectl_node("a3", {"Ascend910-15": {"IP": "192.0.2.2", "SuperDeviceID": 7, "levelList": None}}),
    kubectl_node("split", {"Ascend310P-4c.3cpu-100-0": {"IP": ""}}),
    kubectl_node("renamed", {"npu-0": {"IP": "192.0.2.3"}}, "910B4"),
    kubectl_node("old-plugin", Ascend910="8"),
    kubectl_node("cloud", **{"ascend-1980": "8"}),
]
OLDER_NAMES = "left out for having older chips than A5: a2, a3, split, renamed, old-plugin, cloud"


def build_command(tmp_path, items):
    (tmp_path / "nodes.yaml").write_text(yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": items}))
    app(["ranktable", "build", str(tmp_path / "nodes.yaml")], standalone_mode=False)


def test_nodes_without_a5_npus_are_left_out_and_named(tmp_path, capfd):
    early = json.loads(json.dumps(mindcluster_node(Product.POD_950, 1)).replace("npu-", "Ascend910-"))
    others = [kubectl_node("cpu"), kubectl_node("emptied", {}, Ascend910="0"), kubectl_node("unlisted", npu="8")]
    build_command(tmp_path, [*others, mindcluster_node(Product.POD_950, 0), *OLDER, early])
    table, said = capfd.readouterr()
    assert [rank["server_id"] for rank in json.loads(table)["rank_list"]] == ["node-0000"] * 8 + ["node-0001"] * 8
    assert said.splitlines()[:3] == [
        "warning: left out for having no NPUs: cpu, emptied",
        "warning: left out for having NPUs that no NPUNode or baseDeviceInfos annotation in the input lists: unlisted",
        f"warning: {OLDER_NAMES}",
    ]


def test_a_dra_node_without_its_npu_node_is_not_said_to_have_no_npus(tmp_path, capfd):
    node, _ = snapshot.simulated(SimulatedNode(product=Product.POD_950, index=1), dra=True)
    build_command(tmp_path, [mindcluster_node(Product.POD_950, 0), node])
    assert "having NPUs that no NPUNode" in capfd.readouterr().err


def test_only_older_nodes_are_an_error_that_names_them(tmp_path):
    with pytest.raises(UserError, match=f"no NPUs for an A5 rank table; {OLDER_NAMES}"):
        build_command(tmp_path, OLDER)


@pytest.mark.parametrize("chip", [None, "Ascend950PR", "950PR"])
def test_a5_cards_without_any_level_are_not_taken_for_older_chips(chip):
    (node,) = read(json.dumps(kubectl_node("cards", {"npu-0": {"DeviceID": 0}}, chip)).encode())
    assert len(node.npus) == 1


@reference.needed
def test_the_listing_of_a_mixed_cluster():
    found = read((reference.DIRECTORY / "cases/files/nodes-with-an-older-chip.yaml").read_bytes())
    assert [rank["server_id"] for rank in nodes.ranks(nodes.table_of(found))] == ["new-1", "new-2"]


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
