"""The ports of its node that a pod takes."""

import re
from collections.abc import Iterable, Iterator

from a5_operator.api.meta import Json
from a5_operator.workloads import torchrun

RENDEZVOUS_PORT = 29500
_HCCL_BASE_PORT = 60000
_HCCL_PORTS = 32
_PORT_OR_RANGE = re.compile("([0-9]{1,5})(?:-([0-9]{1,5}))?")

PortRange = tuple[int, int]
"""The first and the last of some TCP ports."""


def declared(containers: Iterable[Json], host_network: bool) -> Iterator[str]:
    """Yields port/protocol, followed by @address for a port that is not bound on all addresses."""
    for container in containers:
        for port in container.get("ports") or ():
            if number := port.get("hostPort") or (host_network and port.get("containerPort")):
                address = "" if port.get("hostIP") in (None, "", "0.0.0.0") else f"@{port['hostIP']}"
                yield f"{number}/{port.get('protocol') or 'TCP'}{address}"


def undeclared(container: Json) -> list[PortRange]:
    """Returns the ports on which the launcher and HCCL listen. On the host's network they are the node's."""
    variables = {variable.get("name"): str(variable.get("value", "")) for variable in container.get("env") or ()}

    def ranges(name: str) -> list[PortRange]:
        found = (_PORT_OR_RANGE.fullmatch(part.strip()) for part in variables.get(name, "").split(","))
        return [(int(match[1]), int(match[2] or match[1])) for match in found if match]

    launcher = ranges(torchrun.PORT) or [(RENDEZVOUS_PORT, RENDEZVOUS_PORT)]
    hccl = ranges("HCCL_HOST_SOCKET_PORT_RANGE")
    if not hccl and variables.get("HCCL_HOST_SOCKET_PORT_RANGE", "").strip() != "auto":
        base = next((first for first, _ in ranges("HCCL_IF_BASE_PORT")), _HCCL_BASE_PORT)
        hccl = [(base, base + _HCCL_PORTS - 1)]
    return sorted({*launcher, *ranges("MASTER_PORT"), *hccl})


def shared(
    ports: frozenset[str], ranges: Iterable[PortRange], other_ports: frozenset[str], other_ranges: Iterable[PortRange]
) -> str | None:
    """Returns a port that two pods would both take."""
    for own in sorted(ports):
        for other in other_ports:
            (port, _, address), (other_port, _, other_address) = own.partition("@"), other.partition("@")
            if port == other_port and (address == other_address or not (address and other_address)):
                return port
    pairs = [(own, other) for own in ranges for other in (*other_ranges, *_as_ranges(other_ports))]
    pairs += [(own, other) for own in _as_ranges(ports) for other in other_ranges]
    overlaps = (max(own[0], other[0]) for own, other in pairs if own[0] <= other[1] and other[0] <= own[1])
    return next((f"{number}/TCP" for number in overlaps), None)


def _as_ranges(ports: frozenset[str]) -> list[PortRange]:
    parts = (port.partition("/") for port in sorted(ports))
    return [(int(number), int(number)) for number, _, rest in parts if rest.startswith("TCP") and number.isdecimal()]
