"""Builds the table for a job's NPUs, or says why no right table exists.

`Level` and `Npu` hold HCCL's rules for one entry. The rules across ranks, and the links, are proved here.
"""

import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from a5_operator.api.ranktable import AddressSummary
from a5_operator.api.reasons import Reason
from a5_operator.api.settings import ScaleOut
from a5_operator.errors import counted, listed, quoted
from a5_operator.fabric.addresses import AddressType
from a5_operator.fabric.ids import MAX_RANKS, LocalId, PhysicalId
from a5_operator.fabric.levels import Level, Network, NodeFabric, Npu
from a5_operator.ranktable import check, links
from a5_operator.ranktable.links import Links, Membership, Station


class Share(NamedTuple):
    """The NPUs that one pod holds."""

    node: NodeFabric
    npus: tuple[PhysicalId, ...]


class Refused(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Table:
    data: bytes
    ranks: int
    networks: tuple[Network, ...]
    scale_out: Network | None
    addresses: dict[str, AddressSummary]
    links_checked: bool
    warnings: tuple[str, ...]

    @functools.cached_property
    def digest(self) -> str:
        return "sha256:" + hashlib.sha256(self.data).hexdigest()


class _Rank(NamedTuple):
    node: NodeFabric
    npu: Npu

    def __str__(self) -> str:
        return f"node {self.node.name}, npu-{self.npu.physical_id}"


def build(shares: Sequence[Share], scale_out: ScaleOut = ScaleOut.AUTO) -> Table:
    """Ranks go by share, then by physical id. Raises Refused."""
    ranks = _ranks(shares)
    _check_nodes(ranks)
    scale_up, warnings = _scale_up(ranks)
    chosen, found = _scale_out(ranks, scale_up, scale_out)
    networks = (*scale_up, chosen) if chosen else scale_up
    if found.example is not None:
        gap = _describe_gap(ranks, networks, found)
        if len({rank.node.name for rank in ranks}) > 1:
            raise Refused(Reason.UNLINKED_RANKS, gap)
        warnings.append(f"{gap} The job is on one node, so the table is given anyway.")
    return Table(
        _encode(ranks, networks),
        len(ranks),
        networks,
        chosen,
        {str(network): summary for network in networks if (summary := _summarise(ranks, network)).count},
        all(level.reach for rank in ranks for level in rank.npu.levels),
        tuple(warnings),
    )


def _ranks(shares: Sequence[Share]) -> list[_Rank]:
    total = sum(len(share.npus) for share in shares)
    if not 1 <= total <= MAX_RANKS:
        raise Refused(Reason.INVALID_WORKLOAD, f"HCCL takes 1 to {MAX_RANKS:,} ranks, and there are {total:,} NPUs.")
    ranks = []
    for node, physical_ids in shares:
        known = {npu.physical_id: npu for npu in node.npus}
        for physical_id in sorted(physical_ids):
            if physical_id not in known:
                message = f"Node {node.name} does not report npu-{physical_id}. See its NPUNode's conditions."
                raise Refused(Reason.NODE_NOT_READY, message)
            ranks.append(_Rank(node, known[physical_id]))
    return ranks


def _check_nodes(ranks: list[_Rank]) -> None:
    by_topology = {rank.node.topology_digest: rank.node.name for rank in ranks if rank.node.topology_digest}
    if len(by_topology) > 1:
        raise Refused(
            Reason.MIXED_TOPOLOGIES,
            f"Nodes {listed(list(by_topology.values()))} have different topology files, and each rank applies "
            "its own to all others (TP-002). Keep the job on one product and driver with a node selector.",
        )
    places: dict[tuple[str, LocalId], _Rank] = {}
    for rank in ranks:
        instance = rank.npu.on[Network.MESH].instance
        other = places.setdefault((instance, rank.npu.local_id), rank)
        if other is not rank:
            raise Refused(
                Reason.DUPLICATE_NPU,
                f"{other} and {rank} both have local_id {rank.npu.local_id} in instance {quoted(instance)} "
                "(RT-103). Two nodes report the same super pod id and server index, or one NPU is listed twice.",
            )


def _lack(ranks: list[_Rank], network: Network) -> str | None:
    """The first NPU that keeps `network` out of a table, with the field and the cause."""
    levels = [rank.npu.on.get(network) for rank in ranks]
    members = Counter(level.instance for level in levels if level)
    most: dict[str, int] = defaultdict(int)
    for present in filter(None, levels):
        most[present.instance] = max(most[present.instance], len(present.addresses))

    has_ipv4 = any(level.addresses[0].type is AddressType.IPV4 for level in levels if level and level.addresses)

    def problem(level: Level | None) -> str | None:
        if level is None or not level.addresses:
            # Cards without UB links have an empty layer 0, and a rank alone in its mesh needs none.
            if level and network is Network.MESH and not most[level.instance]:
                return "is empty" if level.missing and members[level.instance] > 1 else None
            return "is empty"
        if len(level.addresses) < most[level.instance]:
            return f"has {len(level.addresses)} of its instance's {most[level.instance]} addresses (RT-053)"
        if has_ipv4 and level.addresses[0].type is AddressType.IPV6:
            return "has an IPv6 address where others have IPv4"
        if network is not Network.MESH and level.reach is not None and not level.reach.planes:
            return "matches no edge of the topology file"
        return None

    lacking = [(rank, level, text) for rank, level in zip(ranks, levels, strict=True) if (text := problem(level))]
    if not lacking:
        return None
    rank, level, text = lacking[0]
    cause = level.missing if level and level.missing else _WHEN_ABSENT[network]
    others = f" So it is with {counted(len(lacking) - 1, 'more NPU')}." if len(lacking) > 1 else ""
    return f"On {rank}, rank_addr_list of layer {network.layer} ({network}) {text}: {cause}.{others}"


_WHEN_ABSENT = {
    Network.MESH: "check the NPU's UB links",
    Network.UB: "check the NPU's links to the super pod",
    Network.UBG: "UBG needs RTP EIDs and a layer 2 edge",
    Network.UBOE: "UBoE needs an Atlas 850 with an IPv4 address on its UBoE interface",
    Network.ROCE: "map the NPU to a host NIC in the chart value roce.npuNics",
}


def _scale_up(ranks: list[_Rank]) -> tuple[tuple[Network, ...], list[str]]:
    if lack := _lack(ranks, Network.MESH):
        raise Refused(Reason.MISSING_ADDRESS, lack)
    in_super_pod = [rank for rank in ranks if Network.UB in rank.npu.on]
    if not in_super_pod:
        return (Network.MESH,), []
    if lack := _lack(in_super_pod, Network.UB):
        servers = {(r.npu.on[Network.UB].instance, r.npu.on[Network.MESH].instance) for r in in_super_pod}
        if len(servers) > len({super_pod for super_pod, _ in servers}):
            # A scale-out level could stand in, but the job would crawl and nobody would know why.
            raise Refused(Reason.MISSING_ADDRESS, lack)
        return (Network.MESH,), [f"{lack} No two nodes share a super pod, so layer 1 is left out."]
    outside = next((rank for rank in ranks if Network.UB not in rank.npu.on), None)
    warnings = [f"On {outside} there is no layer 1, which other NPUs of the job have."] if outside else []
    return (Network.MESH, Network.UB), warnings


def _scale_out(ranks: list[_Rank], scale_up: tuple[Network, ...], asked: ScaleOut) -> tuple[Network | None, Links]:
    lacks: dict[Network, str] = {}
    gapped: tuple[Network, Links] | None = None
    for network in asked.candidates:
        if lack := _lack(ranks, network):
            lacks[network] = lack
            continue
        found = links.count(_stations(ranks, (*scale_up, network)))
        if not found.unlinked:
            return network, found
        gapped = gapped or (network, found)
    if asked is not ScaleOut.AUTO:
        if gapped is None:
            raise Refused(Reason.MISSING_ADDRESS, f"Scale-out {asked} was asked for. {_likeliest(ranks, lacks)}")
        return gapped
    found = links.count(_stations(ranks, scale_up))
    if found.unlinked and lacks and len({rank.node.name for rank in ranks}) > 1:
        gap = _describe_gap(ranks, scale_up, found)
        raise Refused(Reason.MISSING_ADDRESS, f"{gap} No scale-out level closes the gap. {_likeliest(ranks, lacks)}")
    return None, found


def _likeliest(ranks: list[_Rank], lacks: dict[Network, str]) -> str:
    """The lack on the network that most NPUs have is the one that the administrator wants to hear of."""
    return lacks[max(lacks, key=lambda network: sum(rank.npu.has(network) for rank in ranks))]


def _stations(ranks: Sequence[_Rank], networks: tuple[Network, ...]) -> list[Station]:
    stations = []
    for _, npu in ranks:
        mesh, *upper = (
            Membership(level.network.layer, level.instance, level.reach or level.reach_in(None, npu.local_id))
            for level in _levels(npu, networks)
        )
        stations.append(Station(mesh, tuple(upper)))
    return stations


def _levels(npu: Npu, networks: tuple[Network, ...]) -> list[Level]:
    return [npu.on[network] for network in networks if network in npu.on]


def _describe_gap(ranks: list[_Rank], networks: tuple[Network, ...], found: Links) -> str:
    near, far = (ranks[rank] for rank in found.example or ())
    rule, cause = check.why_unlinked(*_stations([near, far], networks))
    causes = [f" On {rank}, {m}." for rank in (near, far) if (m := rank.npu.on[Network.MESH].missing)]
    return (
        f"{counted(found.unlinked, 'ordered pair')} of ranks have no link on {', '.join(networks)}. "
        f"The first is ({near}) to ({far}): {cause} ({rule}).{''.join(causes[:1])}"
    )


def _encode(ranks: list[_Rank], networks: tuple[Network, ...]) -> bytes:
    parts = [b'{"version":"2.0","status":"completed","rank_count":%d,"rank_list":[' % len(ranks)]
    for rank_id, (node, npu) in enumerate(ranks):
        # HCCL ignores the last three keys (RT-002). They are for people.
        head = {
            "rank_id": rank_id,
            "local_id": npu.local_id,
            "device_id": npu.physical_id,
            "server_id": node.name,
        }
        head |= {"super_pod_id": node.super_pod_id, "rack_id": node.rack_id}
        parts.append(b"," if rank_id else b"")
        parts.append(orjson.dumps({key: value for key, value in head.items() if value is not None})[:-1])
        separator = b',"level_list":['
        for level in _levels(npu, networks):
            parts += (separator, level.encoded)
            separator = b","
        parts.append(b"]}")
    parts.append(b"]}\n")
    return b"".join(parts)


def _summarise(ranks: list[_Rank], network: Network) -> AddressSummary:
    levels = (rank.npu.on[network] for rank in ranks if network in rank.npu.on)
    values = [address.value for level in levels for address in level.addresses]
    return AddressSummary(count=len(values), digest=hashlib.sha256(" ".join(values).encode()).hexdigest()[:16])
