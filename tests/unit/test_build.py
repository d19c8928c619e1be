import dataclasses
import hashlib
import random

import orjson
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from a5_operator.api.reasons import Reason
from a5_operator.api.settings import ScaleOut
from a5_operator.errors import UserError
from a5_operator.fabric import addresses
from a5_operator.fabric.levels import Network
from a5_operator.fabric.products import Product
from a5_operator.ranktable import build, check, pack
from a5_operator.ranktable.build import Share
from tests.support import nodes

MESH, UB, UBG, UBOE, ROCE = Network
NO_ROCE = dict.fromkeys(range(16), (ROCE,))


def refusal(shares, scale_out=ScaleOut.AUTO):
    with pytest.raises(build.Refused) as caught:
        build.build(shares, scale_out)
    return caught.value.reason, str(caught.value)


@pytest.mark.parametrize(
    ("product", "networks"),
    [
        (Product.POD_950, [MESH, UB, UBG, ROCE]),
        (Product.SUPER_POD_850, [MESH, UB, UBOE, ROCE]),
        (Product.SERVER_850, [MESH, UBOE, ROCE]),
        (Product.STACKING_850, [MESH, ROCE]),
        (Product.MESHED_350_8, [MESH, ROCE]),
        (Product.MESHED_350_16, [MESH, ROCE]),
        (Product.PLAIN_350_8, [ROCE]),
        (Product.PLAIN_350_16, [ROCE]),
    ],
)
def test_a_simulated_node_has_every_level_of_its_product(product, networks):
    node = nodes.fabric(product)
    assert len(node.npus) == product.npus
    for npu in node.npus:
        assert [network for network in Network if npu.has(network)] == networks
        assert not any(level.missing for level in npu.levels)


def test_ranks_go_by_pod_then_by_physical_id_and_pods_may_differ_in_size():
    first, second = (nodes.fabric(Product.MESHED_350_16, index) for index in range(2))
    table = build.build([Share(second, (10, 2, 9)), Share(first, (7,)), Share(second, (0, 1))])
    assert [(rank["rank_id"], rank["server_id"][-1], rank["device_id"]) for rank in nodes.ranks(table)] == [
        (0, "1", 2), (1, "1", 9), (2, "1", 10), (3, "0", 7), (4, "1", 0), (5, "1", 1),
    ]  # fmt: skip


def test_a_950_rank_has_its_place_and_planes_named_by_size():
    rank = nodes.ranks(nodes.table_of([nodes.fabric(index=21, super_pod_nodes=12, rack_nodes=8)]))[5]
    assert (rank["local_id"], rank["device_id"], rank["super_pod_id"], rank["rack_id"]) == (13, 5, 1, 3)
    mesh, fabric, roce = rank["level_list"]
    assert [level["net_instance_id"] for level in (mesh, fabric, roce)] == ["1_9", "1", "CLUSTER1"]
    assert [(address["plane_id"], address["ports"]) for address in fabric["rank_addr_list"]] == [
        ("0", ["0/0", "0/1", "0/2", "0/3", "0/4", "0/5"]),
        ("1", ["1/1", "1/2"]),
    ]


def test_stacked_servers_are_one_mesh_with_88_of_120_pairs_wired():
    table = nodes.table_of([nodes.fabric(Product.STACKING_850, index) for index in (2, 3)])
    assert [rank["local_id"] for rank in nodes.ranks(table)] == list(range(16))
    assert check.check(table.data, nodes.topology(Product.STACKING_850)).links.by_layer == {0: 176, 3: 240}


def test_an_annotation_pairs_stacked_servers_otherwise():
    pair = [nodes.fabric(Product.STACKING_850, 1 + i, site={"stack": "a", "stack_position": i}) for i in range(2)]
    ranks = nodes.ranks(nodes.table_of(pair))
    assert [(r["level_list"][0]["net_instance_id"], r["local_id"]) for r in ranks] == [
        ("stack_a", n) for n in range(16)
    ]


@pytest.mark.parametrize(
    ("product", "without", "asked", "chosen"),
    [
        (Product.POD_950, {}, ScaleOut.AUTO, ROCE),
        (Product.POD_950, {3: (ROCE,)}, ScaleOut.AUTO, UBG),
        (Product.POD_950, {3: (ROCE, UBG)}, ScaleOut.AUTO, None),
        (Product.POD_950, {}, ScaleOut.UBG, UBG),
        (Product.POD_950, {}, ScaleOut.LAYER_2, UBG),
        (Product.SERVER_850, NO_ROCE, ScaleOut.AUTO, UBOE),
        (Product.SUPER_POD_850, {}, ScaleOut.UBOE, UBOE),
    ],
)
def test_the_choice_of_scale_out(product, without, asked, chosen):
    table = nodes.table_of([nodes.fabric(product), nodes.fabric(product, 1, without=without)], asked)
    assert table.scale_out == chosen
    assert check.check(table.data, nodes.topology(product)).usable


@pytest.mark.parametrize(
    ("product", "without", "asked", "words"),
    [
        (Product.POD_950, (MESH,), ScaleOut.AUTO, "layer 0 (Mesh) is empty: no EID serves port 0/0, 0/3"),
        (Product.POD_950, (UB,), ScaleOut.AUTO, "layer 1 (UB) is empty: no EID serves port 0/1, 0/2, 1/0"),
        (Product.POD_950, (ROCE,), ScaleOut.ROCE, "layer 3 (RoCE) is empty: map the NPU to a host NIC"),
        (Product.SERVER_850, (UBOE,), ScaleOut.UBOE, "layer 2 (UBoE) is empty: its UBoE interface has no IPv4"),
        (Product.PLAIN_350_8, (ROCE,), ScaleOut.AUTO, "layer 3 (RoCE) is empty"),
    ],
)
def test_a_needed_address_that_is_missing_names_node_npu_and_field(product, without, asked, words):
    shares = [nodes.whole(nodes.fabric(product)), nodes.whole(nodes.fabric(product, 1, without={3: without}))]
    reason, message = refusal(shares, asked)
    assert reason == Reason.MISSING_ADDRESS
    assert f"On node node-0001, npu-3, rank_addr_list of {words}" in message


def test_an_address_that_the_job_does_not_need_may_be_missing():
    node = nodes.fabric(without={3: (UB,), 5: (MESH,)})
    table = build.build([Share(node, (0, 1, 2, 3))])
    assert table.networks == (MESH, ROCE)
    assert "layer 1 is left out" in table.warnings[0]


def test_only_a_one_node_job_may_lack_links():
    first, second = (nodes.fabric(Product.PLAIN_350_8, index, without=NO_ROCE) for index in range(2))
    table = nodes.table_of([first])
    assert "56 ordered pairs of ranks have no link" in table.warnings[0]
    assert check.check(table.data, nodes.topology(Product.PLAIN_350_8)).accepted
    assert "No scale-out level closes the gap" in refusal([Share(first, (0,)), Share(second, (0,))])[1]


def test_ipv4_and_ipv6_do_not_link():
    first, second = (nodes.fabric(Product.PLAIN_350_8, index) for index in range(2))
    npu = second.npus[0]
    npu = npu.with_level(dataclasses.replace(npu.on[ROCE], addresses=(addresses.ip_address("2001:db8::1", ("d2h",)),)))
    shares = [Share(first, (0,)), Share(dataclasses.replace(second, npus=(npu,)), (0,))]
    assert "has an IPv6 address where others have IPv4" in refusal(shares)[1]


def test_two_products_do_not_mix():
    shares = [nodes.whole(nodes.fabric(Product.POD_950)), nodes.whole(nodes.fabric(Product.SERVER_850, 1))]
    assert refusal(shares)[0] == Reason.MIXED_TOPOLOGIES


def test_two_nodes_that_claim_one_place_are_refused():
    node = nodes.fabric()
    reason, message = refusal([nodes.whole(node), nodes.whole(dataclasses.replace(node, name="twin"))])
    assert reason == Reason.DUPLICATE_NPU
    assert "node node-0000, npu-0 and node twin, npu-0" in message


@given(st.sampled_from(Product), st.sampled_from(ScaleOut), st.integers(0, 2**32))
def test_whatever_is_built_passes_the_checker(product, scale_out, seed):
    rng = random.Random(seed)
    shares = []
    for index in rng.sample(range(6), rng.randint(1, 3)):
        without = {rng.randrange(8): (rng.choice(list(Network)),) for _ in range(rng.randint(0, 2))}
        node = nodes.fabric(product, index, super_pod_nodes=4, without=without)
        shares.append(Share(node, tuple(rng.sample(range(product.npus), rng.randint(1, product.npus)))))
    try:
        table = build.build(shares, scale_out)
    except build.Refused as refused:
        assert "npu-" in str(refused)
        return
    report = check.check(table.data, nodes.topology(product))
    assert report.accepted
    assert report.usable or (len(shares) == 1 and table.warnings)
    assert table.data == build.build([Share(node, npus[::-1]) for node, npus in shares], scale_out).data


class TestPack:
    data = random.Random(0).randbytes(3 * pack.CHUNK_BYTES)
    digest = build.Table(data, 0, (), None, {}, True, ()).digest

    def test_chunks_are_bounded_and_come_back_whole(self):
        chunks = pack.pack(self.data)
        assert [len(chunk) for chunk in chunks[:-1]] == [pack.CHUNK_BYTES] * 3
        assert b"".join(pack.unpack(chunks, len(self.data), self.digest)) == self.data

    @pytest.mark.parametrize(
        "damage", [lambda c: c[:-1], lambda c: c[::-1], lambda c: [c[0], c[2], c[1], c[3]], lambda c: []]
    )
    def test_damage_is_noticed(self, damage):
        with pytest.raises(UserError, match="the chunks"):
            list(pack.unpack(damage(pack.pack(self.data)), len(self.data), self.digest))

    def test_unpacking_stops_at_the_declared_size(self):
        with pytest.raises(UserError, match="more than the table's 10 bytes"):
            next(pack.unpack([zstandard.compress(bytes(50_000_000))], 10, self.digest))


@pytest.mark.parametrize("held", [tuple(range(8)), (1, 6), (7,)])
def test_a_template_gives_each_rank_its_own_levels_whatever_their_text(held):
    def with_odd_text(npu):
        mesh = npu.on[MESH]
        odd = tuple(address._replace(plane='%b\0"') for address in mesh.addresses)
        return npu.with_level(dataclasses.replace(mesh, instance=f"%d\0é{mesh.instance}", addresses=odd))

    fabrics = [nodes.fabric(index=index) for index in (0, 8)]
    fabrics = [dataclasses.replace(node, npus=map(with_odd_text, node.npus)) for node in fabrics]
    table = build.build([Share(node, held) for node in fabrics])
    npus = [node.npus[physical_id] for node in fabrics for physical_id in held]
    expected = [[orjson.loads(npu.on[network].encoded) for network in table.networks] for npu in npus]
    assert [rank["level_list"] for rank in nodes.ranks(table)] == expected
    for network, summary in table.addresses.items():
        values = [address.value for npu in npus for address in npu.on[network].addresses]
        assert summary.count == len(values)
        assert summary.digest == hashlib.sha256(" ".join(values).encode()).hexdigest()[:16]
