"""Writes a table's bytes. The text of a cut is made once, with holes that each pod fills."""

import hashlib
import io
import itertools
import operator
from collections.abc import Sequence

import orjson

from a5_operator.api.ranktable import AddressSummary
from a5_operator.fabric.levels import Network, NodeFabric
from a5_operator.ranktable.parts import Cut, Part, cuts, levels

_HOLE = b"\0"  # JSON holds it only escaped.


class _Template:
    """Fills its holes from one list: a node's addresses, then its instances, its place and the pod's rank ids."""

    def __init__(self, cut: Cut, networks: Sequence[Network]) -> None:
        counter = itertools.count()
        positions = {
            (npu.physical_id, level.network): [next(counter) for _ in level.addresses]
            for npu in cut.layout.npus
            for level in npu.levels
        }
        instances = next(counter)
        place = -len(cut.npus) - 1
        self.addresses: dict[Network, list[int]] = {network: [] for network in networks}
        entries, holes = [], []
        for rank_id, npu in enumerate(cut.npus, start=place + 1):
            holes += [rank_id, place]
            items = []
            for level in levels(npu, networks):
                found = positions[npu.physical_id, level.network]
                self.addresses[level.network] += found
                holes += [instances + int(level.instance), *found]
                items.append(level.entry(orjson.Fragment(_HOLE), [orjson.Fragment(b'"%b"' % _HOLE)] * len(found)))
            entries.append(
                b'{"rank_id":%b,"local_id":%d,"device_id":%d,%b,"level_list":%b}'
                % (_HOLE, npu.local_id, npu.physical_id, _HOLE, orjson.dumps(items))
            )
        self._pick = operator.itemgetter(*holes)
        self._pieces = [b""] * (2 * len(holes) + 1)
        self._pieces[::2] = b",".join(entries).split(_HOLE)

    def fill(self, node: NodeFabric, addresses: list[bytes], rank_ids: range) -> bytes:
        instances = map(orjson.dumps, node.npus.instances)
        self._pieces[1::2] = self._pick([*addresses, *instances, _place(node), *map(b"%d".__mod__, rank_ids)])
        return b"".join(self._pieces)


def _place(node: NodeFabric) -> bytes:
    """HCCL ignores these keys (RT-002). They are for people."""
    place = {"server_id": node.name, "super_pod_id": node.super_pod_id, "rack_id": node.rack_id}
    return orjson.dumps({key: value for key, value in place.items() if value is not None})[1:-1]


def encode(parts: Sequence[Part], ranks: int, networks: Sequence[Network]) -> tuple[bytes, dict[str, AddressSummary]]:
    """The table, and a summary of its addresses on each network that has some."""
    templates = {cut: _Template(cut, networks) for cut in cuts(parts)}
    listed: dict[Network, list[bytes]] = {network: [] for network in networks}
    table = io.BytesIO()
    table.write(b'{"version":"2.0","status":"completed","rank_count":%d,"rank_list":[' % ranks)
    first = 0
    for node, cut in parts:
        template, addresses = templates[cut], node.npus.values.encode().split()
        table.write(b"," if first else b"")
        table.write(template.fill(node, addresses, range(first, first + len(cut.npus))))
        first += len(cut.npus)
        for network, positions in template.addresses.items():
            if positions:
                listed[network].append(b" ".join([addresses[position] for position in positions]))
    table.write(b"]}\n")
    return table.getvalue(), {str(network): _summary(b" ".join(found)) for network, found in listed.items() if found}


def _summary(addresses: bytes) -> AddressSummary:
    return AddressSummary(count=addresses.count(b" ") + 1, digest=hashlib.sha256(addresses).hexdigest()[:16])
