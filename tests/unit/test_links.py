"""The link count against a slow reading of the rules that visits every pair."""

import itertools
import random
from collections import Counter

import orjson
import pytest

from a5_operator.fabric import topology
from a5_operator.ranktable import check

PORTS = ["0/0", "0/1", "0/2", "1/0"]
EIDS = {"UB_CTP": "0" * 32, "UB_TP": "0" * 14 + "80" + "0" * 16}


def random_edges(rng):
    def ports():
        return rng.sample(PORTS, rng.randint(1, 3))

    edges = [
        {"link_type": "PEER2NET", "protocols": [protocol], "local_a": npu, "local_a_ports": ports()}
        for npu in range(4)
        for protocol in rng.sample(["UB_CTP", "UB_TP", "ROCE"], rng.randint(1, 3))
    ]
    for _ in range(rng.randint(0, 7)):
        near, far = rng.sample(range(4), 2)
        ends = {"local_a": near, "local_a_ports": ports(), "local_b": far, "local_b_ports": ports()}
        edges.append({"link_type": "PEER2PEER", "protocols": ["UB_CTP"], **ends})
    return edges


def random_ranks(rng, count):
    def level(layer, instance):
        kinds = {plane: rng.choice([*EIDS.values(), "192.0.2.1", "0.0.0.0"]) for plane in "abc"}
        addresses = [
            {"addr_type": "IPV4" if "." in kinds[plane] else "EID", "addr": kinds[plane], "plane_id": plane}
            | {"ports": rng.sample(PORTS, rng.randint(1, 2))}
            for plane in rng.choices("abc", k=2)
        ]
        net_type = "CLOS" if layer else "TOPO_FILE_DESC"
        return {"net_layer": layer, "net_instance_id": str(instance), "net_type": net_type, "rank_addr_list": addresses}

    instances = rng.choice([1, 2, 9])
    return [
        {"rank_id": rank, "local_id": rank % 4, "device_id": 0}
        | {
            "level_list": [
                level(0, rank // 4),
                *(level(n, rng.randrange(instances)) for n in (1, 3) if rng.random() < 0.9),
            ]
        }
        for rank in range(count)
    ]


def wired(edges, near, far, ours, theirs):
    def serves(level, ports):
        return any(set(address["ports"]) & set(ports) for address in level["rank_addr_list"])

    return any(
        (edge[a], edge[b]) == (near["local_id"], far["local_id"])
        and serves(ours, edge[f"{a}_ports"])
        and serves(theirs, edge[f"{b}_ports"])
        for edge in edges
        if edge["link_type"] == "PEER2PEER"
        for a, b in (("local_a", "local_b"), ("local_b", "local_a"))
    )


def port_counts(edges, rank, level, plane, protocol):
    counts = [
        len(set(address["ports"]) & set(edge["local_a_ports"]))
        for address in level["rank_addr_list"]
        if address["plane_id"] == plane and address["addr"] != "0.0.0.0"
        for edge in edges
        if edge["link_type"] == "PEER2NET" and edge["local_a"] == rank["local_id"]
        if protocol is None or protocol in edge["protocols"]
    ]
    matched = [count for count in counts if count]
    return set(matched[-1:] if level["net_layer"] else matched)


def layers_linking(edges, near, far):
    for ours, theirs in itertools.product(near["level_list"], far["level_list"]):
        layer = ours["net_layer"]
        if (layer, ours["net_instance_id"]) != (theirs["net_layer"], theirs["net_instance_id"]):
            continue
        linked = layer == 0 and wired(edges, near, far, ours, theirs)
        for address in ours["rank_addr_list"]:
            protocol = next((name for name, eid in EIDS.items() if layer and eid == address["addr"]), None)
            ends = (port_counts(edges, *end, address["plane_id"], protocol) for end in ((near, ours), (far, theirs)))
            linked = linked or bool(set.intersection(*ends))
        if linked:
            yield layer


# The larger tables have planes with enough groups to be counted by bit mask.
@pytest.mark.parametrize(("count", "seeds"), [(2, 100), (9, 100), (130, 6)])
def test_the_count_equals_brute_force(count, seeds):
    for seed in range(seeds):
        rng = random.Random(seed)
        edges, ranks = random_edges(rng), random_ranks(rng, count)
        peers = {"peer_count": 4, "peer_list": [{"local_id": npu} for npu in range(4)]}
        wiring = topology.parse(orjson.dumps({"version": "2.0", **peers, "edge_count": len(edges), "edge_list": edges}))
        table = orjson.dumps({"version": "2.0", "rank_count": count, "rank_list": ranks})
        pairs = {
            (a, b): list(layers_linking(edges, ranks[a], ranks[b])) for a, b in itertools.permutations(range(count), 2)
        }
        unlinked = [pair for pair, layers in pairs.items() if not layers]

        links = check.check(table, wiring).links
        assert links.by_layer == Counter(itertools.chain(*pairs.values())), seed
        assert (links.unlinked, links.example) == (len(unlinked), min(unlinked, default=None)), seed
        assert unlinked or check.check(table).usable is None, "without a topology the check may not be harsher"
