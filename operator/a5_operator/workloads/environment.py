"""The variables that the webhook gives to containers."""

import re
from collections.abc import Iterator

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.settings import Restart, Settings
from a5_operator.errors import quoted
from a5_operator.workloads import needs, torchrun
from a5_operator.workloads.info import number
from a5_operator.workloads.ports import RENDEZVOUS_PORT

_LEADER = "A5_LEADER_ADDR"
"""Like PET_MASTER_ADDR, but in pod rank 0 it is the pod's own IP, on which a program can listen."""
_LOG_TO_STDOUT = ("ASCEND_LOG_PRINT_TO_STDOUT", "ASCEND_SLOG_PRINT_TO_STDOUT")
"""CANN 9.2 reads the first, and earlier releases the second."""
# The operator writes these annotations when it releases the pod, which is before any container starts.
_FROM_ANNOTATIONS = {
    "A5_POD_RANK": keys.POD_RANK,
    "A5_FIRST_RANK": keys.FIRST_RANK,
    "A5_RANK_COUNT": keys.RANK_COUNT,
    torchrun.NODES: keys.POD_COUNT,
    torchrun.NODE_RANK: keys.POD_RANK,
    torchrun.ADDRESS: keys.LEADER_ADDRESS,
}
_WITHOUT_RANK = {
    "A5_RANK_COUNT": keys.RANK_COUNT,
    torchrun.NODES: keys.POD_COUNT,
    torchrun.ADDRESS: keys.LEADER_ADDRESS,
    torchrun.PORT: keys.LEADER_PORT,
    torchrun.PROCESSES: keys.LEADER_NPUS,
    _LEADER: keys.LEADER_ADDRESS,
}
_SHARED = frozenset((*_FROM_ANNOTATIONS, *_WITHOUT_RANK))
_OWN_IP = "status.podIP"
_MSRUN = re.compile(r"(?<![\w.-])msrun(?![\w./-])")
_MSRUN_PORT = 8118
_MSRUN_PORT_FLAG = re.compile(r"--master_port[=\s]+[\"']?([0-9]{1,5})\b")


def add_variables(container: Json, job_settings: Settings, host_network: bool, leads: bool = False) -> list[str]:
    """Equips a container that has NPUs with what it does not set itself, and returns warnings.

    `leads` is true if the pod is known to be pod rank 0.
    """
    warnings = []
    own = [variable for variable in container.get("env") or () if variable.get("name") != keys.VISIBLE_DEVICES]
    if len(own) != len(container.get("env") or ()):
        warnings.append(f"dropped {keys.VISIBLE_DEVICES}, which the device plugin sets")
    addresses = _addresses(leads, msrun_port(container) is not None)
    if _has_our_address(container):
        # We are called again after another webhook, which may have given the pod its index.
        own = [addresses[each["name"]] if each in _ADDRESS_FORMS else each for each in own]
    taken = {variable.get("name"): variable for variable in own}
    table = {"name": keys.TABLE_VARIABLE, "value": keys.TABLE_PATH}
    ours: list[Json] = [table] if job_settings.rank_table and job_settings.table_variable else []
    if job_settings.rank_table:
        ours.append({"name": keys.TABLE_PATH_VARIABLE, "value": keys.TABLE_PATH})
    ours += (addresses.get(name) or _from_annotation(name, key) for name, key in _FROM_ANNOTATIONS.items())
    ours.append({"name": torchrun.PORT, "value": str(RENDEZVOUS_PORT)})
    ours.append({"name": torchrun.PROCESSES, "value": str(needs.npus_of(container))})
    if taken.get(torchrun.ADDRESS, addresses[torchrun.ADDRESS]) in (addresses[torchrun.ADDRESS], _SERVICE_ADDRESS):
        ours.append(addresses[_LEADER])
    if job_settings.restart is Restart.IN_PLACE:
        ours.append({"name": keys.SOCKET_VARIABLE, "value": keys.SOCKET_PATH})
    if job_settings.hccl_logs:
        ours += ({"name": variable, "value": "1"} for variable in _LOG_TO_STDOUT)
    # The address would win over the user's choice of interface.
    if host_network and "HCCL_SOCKET_IFNAME" not in taken:
        ours.append(_from_field("HCCL_IF_IP", "status.hostIP"))
    if job_settings.rank_table and taken.get(keys.TABLE_VARIABLE, table) != table:
        warnings.append(f"kept its own {keys.TABLE_VARIABLE}; the checked table is at {keys.TABLE_PATH}")
    if torchrun.PORT in taken and torchrun.ADDRESS not in taken and not _port(taken[torchrun.PORT].get("value", "")):
        warnings.append(
            f"{torchrun.PORT} is not a plain port number, so {torchrun.ADDRESS} leads to port {RENDEZVOUS_PORT} and "
            "the declared ports alone"
        )
    container["env"] = own
    _prepend(container, ours)
    return [f"container {quoted(container.get('name'))}: {warning}" for warning in warnings]


def share_variables(spec: Json) -> list[str]:
    """Gives a gang's pod's other containers the values that the one with the NPUs has, and returns warnings."""
    main = _main(spec)
    shared = {each["name"]: each for each in main.get("env") or () if each.get("name") in _SHARED}
    # What these refer to may not exist in another container.
    left_out = [name for name, variable in shared.items() if "$(" in variable.get("value", "")]
    for container in _containers(spec):
        if not needs.npus_of(container):
            container["env"] = [
                shared.get(e["name"], e) if e in _ADDRESS_FORMS else e for e in container.get("env") or ()
            ]
            _prepend(container, [variable for name, variable in shared.items() if name not in left_out])
    name = quoted(main.get("name"))
    return [
        f"container {name}: its {each} refers to a variable, so other containers do not get it" for each in left_out
    ]


def add_variables_without_rank(spec: Json) -> None:
    """Equips every container of a pod that has no NPUs."""
    for container in _containers(spec):
        _prepend(container, [_from_annotation(name, key) for name, key in _WITHOUT_RANK.items()])


def rendezvous_port(spec: Json) -> int | None:
    """The port of pod rank 0 that the pod expects our address to lead to. None if it has an address of its own."""
    return master_port(spec) if _has_our_address(_main(spec)) else None


def master_port(spec: Json) -> int:
    values = [each.get("value", "") for each in _main(spec).get("env") or () if each.get("name") == torchrun.PORT]
    return (values and _port(values[-1])) or RENDEZVOUS_PORT


def served_ports(spec: Json) -> tuple[tuple[int, str], ...]:
    """The number and protocol of each port that the pod declares, or runs msrun on. The NPUs' container comes first."""
    main = _main(spec)
    sidecars = (each for each in spec.get("initContainers") or () if each.get("restartPolicy") == "Always")
    found = [(port, "TCP")] if (port := msrun_port(main)) else []
    for container in (main, *(spec.get("containers") or ()), *sidecars):
        declared = ((each.get("containerPort"), each.get("protocol") or "TCP") for each in container.get("ports") or ())
        found += (each for each in declared if isinstance(each[0], int) and 0 < each[0] < 2**16)
    return tuple(dict.fromkeys(found))


def msrun_port(container: Json) -> int | None:
    """None unless the container names msrun, or declares its default port as one that runs it from a script must."""
    words = " ".join(map(str, (*(container.get("command") or ()), *(container.get("args") or ()))))
    if "msrun" in words and _MSRUN.search(words):
        return ((flag := _MSRUN_PORT_FLAG.search(words)) and _port(flag[1])) or _MSRUN_PORT
    declares = any(port.get("containerPort") == _MSRUN_PORT for port in container.get("ports") or ())
    return _MSRUN_PORT if declares else None


def runs_msrun_without_own_ip(spec: Json) -> bool:
    """As pod rank 0, such a pod would start no scheduler."""
    main = _main(spec)
    variables = main.get("env") or ()
    if _SERVICE_ADDRESS not in variables or msrun_port(main) is None:
        return False
    return not any(
        ((each.get("valueFrom") or {}).get("fieldRef") or {}).get("fieldPath") == _OWN_IP for each in variables
    )


def _addresses(leads: bool, runs_msrun: bool) -> dict[str, Json]:
    """msrun starts its scheduler only where the address is local. Other programs may expect one value in all pods."""
    local = {_LEADER: leads, torchrun.ADDRESS: leads and runs_msrun}
    return {
        name: _from_field(name, _OWN_IP) if is_local else _from_annotation(name, keys.LEADER_ADDRESS)
        for name, is_local in local.items()
    }


def _has_our_address(container: Json) -> bool:
    return any(each in (_SERVICE_ADDRESS, _OWN_LEADER) for each in container.get("env") or ())


def _main(spec: Json) -> Json:
    return next(filter(needs.npus_of, spec.get("containers") or ()), {})


def _containers(spec: Json) -> Iterator[Json]:
    yield from spec.get("initContainers") or ()
    yield from spec.get("containers") or ()


def _prepend(container: Json, ours: list[Json]) -> None:
    """Ours go first, so that the container's own variables can refer to them."""
    own = container.get("env") or []
    taken = {variable.get("name") for variable in own}
    container["env"] = [variable for variable in ours if variable["name"] not in taken] + own


def _port(text: str) -> int | None:
    port = number(text.strip())
    return port if port and port < 2**16 else None


def _from_annotation(variable: str, key: str) -> Json:
    return _from_field(variable, f"metadata.annotations['{key}']")


def _from_field(variable: str, path: str) -> Json:
    return {"name": variable, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}


_SERVICE_ADDRESS = _from_annotation(torchrun.ADDRESS, keys.LEADER_ADDRESS)
_OWN_LEADER = _from_field(_LEADER, _OWN_IP)
_ADDRESS_FORMS = [*_addresses(False, False).values(), *_addresses(True, True).values()]
