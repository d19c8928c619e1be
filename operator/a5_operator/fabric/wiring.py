"""Topology files for simulated nodes, written from how each product is wired.

They have the real products' links and ports. Which port leads to which peer is our own choice.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import orjson

from a5_operator.fabric import topology
from a5_operator.fabric.addresses import HOST_PORT
from a5_operator.fabric.products import Family

Edge = dict[str, Any]
_UB = ["UB_CTP", "UB_MEM"]


def _ports(die: int, *numbers: int) -> list[str]:
    return [f"{die}/{number}" for number in numbers]


def _wire(near: int, near_port: str, far: int, far_port: str) -> Edge:
    ends = {"local_a": near, "local_a_ports": [near_port], "local_b": far, "local_b_ports": [far_port]}
    return {"net_layer": 0, "link_type": "PEER2PEER", "topo_type": "1DMESH", "protocols": _UB, **ends}


def _uplinks(npus: int, layer: int, protocols: list[str], ports: Callable[[int], list[str]]) -> Iterator[Edge]:
    position = "HOST" if protocols == ["ROCE"] else "DEVICE"
    kind = {"net_layer": layer, "link_type": "PEER2NET", "protocols": protocols, "position": position}
    return ({**kind, "local_a": npu, "local_a_ports": ports(npu)} for npu in range(npus))


def _meshes(npus: int, size: int, ports: Callable[[int], Sequence[str]]) -> Iterator[Edge]:
    for first in range(0, npus, size):
        for near, far in itertools.combinations(range(size), 2):
            yield _wire(first + near, ports(near)[far - 1], first + far, ports(far)[near])


def _pod() -> Iterator[Edge]:
    def fabric(npu: int) -> list[str]:
        if npu % 8 < 4:
            return _ports(0, 1, 2) + _ports(1, 0, 1, 2, 3, 5, 6)
        return _ports(0, 0, 1, 2, 3, 4, 5) + _ports(1, 1, 2)

    yield from _meshes(64, 8, lambda place: _ports(place // 4, 0, 3, 4, 5, 6, 7, 8))
    yield from _uplinks(64, 1, _UB, fabric)
    yield from _uplinks(64, 2, ["UB_TP"], lambda _: _ports(0, 1, 2) + _ports(1, 1, 2))


def _server() -> Iterator[Edge]:
    yield from _meshes(8, 8, lambda _: _ports(1, *range(1, 8)))
    yield from _uplinks(8, 1, _UB, lambda _: _ports(0, *range(1, 9)))
    yield from _uplinks(8, 2, ["UB_TP"], lambda npu: ["1/8" if npu < 2 else "0/8"])


def _stacked_servers() -> Iterator[Edge]:
    yield from _meshes(16, 8, lambda _: _ports(1, 0, 1, 2, 3, 4, 7, 8))
    # Two wires join each NPU to each NPU of the same parity in the other server.
    for near, far, lane in itertools.product(range(8), range(8), (1, 2)):
        if near % 2 == far % 2:
            yield _wire(near, f"0/{far // 2 * 2 + lane}", 8 + far, f"0/{near // 2 * 2 + lane}")


_WIRING: dict[Family, tuple[int, Callable[[], Iterator[Edge]]]] = {
    Family.POD: (64, _pod),
    Family.SERVER: (8, _server),
    Family.STACKED_SERVER: (16, _stacked_servers),
    Family.MESHED_CARDS: (16, lambda: _meshes(16, 4, lambda _: _ports(0, 4, 5, 6))),
    Family.PLAIN_CARDS: (16, lambda: _uplinks(16, 0, ["PCIE"], lambda _: [HOST_PORT])),
}
FAMILIES = tuple(_WIRING)


@functools.cache
def topology_file(family: Family) -> bytes:
    npus, wire = _WIRING[family]
    edges = [*wire(), *_uplinks(npus, 3, ["ROCE"], lambda _: [HOST_PORT])]
    peers = [{"local_id": npu} for npu in range(npus)]
    return orjson.dumps(
        {
            "version": "2.0",
            "peer_count": npus,
            "peer_list": peers,
            "edge_count": len(edges),
            "edge_list": edges,
        }
    )


@functools.cache
def topology_of(family: Family) -> topology.Topology:
    return topology.parse(topology_file(family))
