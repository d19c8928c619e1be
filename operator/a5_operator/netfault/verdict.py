"""Which NetworkFaults there should be, given the schedule and the agents' reports."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from a5_operator.api.network import NetworkFaultSpec
from a5_operator.fabric.ids import PhysicalId
from a5_operator.fabric.levels import Network
from a5_operator.netfault import locate
from a5_operator.netfault.locate import Evidence, Place
from a5_operator.netfault.pairs import Pair
from a5_operator.netfault.reports import Report
from a5_operator.netfault.schedule import Duty

_NO_REPORT = Report()


@dataclass(frozen=True)
class Picture:
    duties: Mapping[str, Duty]
    places: Mapping[str, Place]
    healthy: Mapping[str, frozenset[PhysicalId]]
    """An NPU that is out of service is no news, and must not cost its node the rest."""
    reports: Mapping[str, Report]
    """Only of live agents, on the present schedule."""


@dataclass(frozen=True)
class Verdict:
    suspects: dict[str, NetworkFaultSpec]
    """By name."""
    cleared: dict[str, tuple[str, str]]
    """The standing faults that are over, each with a reason and its words. Any other lacks evidence, and stays."""
    blackouts: frozenset[Network]


def gather(picture: Picture) -> dict[Network, Evidence]:
    found = {network: Evidence() for network in Network}
    for node, duty in picture.duties.items():
        report = picture.reports.get(node, _NO_REPORT)
        for pair in duty.targets:
            if pair.npu in picture.healthy[node] and pair.peer_npu in picture.healthy[pair.peer_node]:
                state, evidence = report.state(pair), found[pair.network]
                if state.finding:
                    evidence.failing[pair] = state.finding
                else:
                    (evidence.passing if state.known else evidence.unproven).append(pair)
    return found


def decide(picture: Picture, standing: Mapping[str, NetworkFaultSpec]) -> Verdict:
    suspects: dict[str, NetworkFaultSpec] = {}
    cleared: dict[str, tuple[str, str]] = {}
    gathered = gather(picture)
    for network, evidence in gathered.items():
        for part, pairs in locate.locate(evidence, picture.places).items():
            suspects[part.name] = locate.describe(part, pairs, evidence, picture.places)
        doubted = {name: spec for name, spec in standing.items() if spec.network is network and name not in suspects}
        if doubted and not evidence.is_blackout:
            cleared |= _cleared(doubted, evidence, picture.places)
    return Verdict(suspects, cleared, frozenset(network for network in gathered if gathered[network].is_blackout))


def _cleared(
    doubted: Mapping[str, NetworkFaultSpec], evidence: Evidence, places: Mapping[str, Place]
) -> dict[str, tuple[str, str]]:
    nodes = {node for spec in doubted.values() for node in spec.nodes}

    def through(pairs: list[Pair]) -> dict[str, int]:
        counts: dict[str, int] = defaultdict(int)
        for pair in pairs:
            if pair.node in nodes or pair.peer_node in nodes:
                for part in locate.parts_of(pair, places):
                    counts[part.name] += 1
        return counts

    passing, failing, unproven = map(through, (evidence.passing, list(evidence.failing), evidence.unproven))
    cleared = {}
    for name in doubted:
        if unproven[name] and not passing[name]:
            continue
        if failing[name]:
            cleared[name] = ("Superseded", "the probes that still fail point elsewhere")
        elif passing[name]:
            cleared[name] = ("Recovered", "its probes pass again")
        else:
            cleared[name] = ("Withdrawn", "it is gone or out of service, and no longer probed")
    return cleared
