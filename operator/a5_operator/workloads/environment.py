"""The variables of a container that has NPUs."""

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.settings import Restart, Settings
from a5_operator.errors import quoted
from a5_operator.workloads import needs
from a5_operator.workloads.info import number
from a5_operator.workloads.ports import RENDEZVOUS_PORT

_ADDRESS = "PET_MASTER_ADDR"
_PORT = "PET_MASTER_PORT"
_LOG_TO_STDOUT = ("ASCEND_LOG_PRINT_TO_STDOUT", "ASCEND_SLOG_PRINT_TO_STDOUT")
"""CANN 9.2 reads the first, and earlier releases the second."""
# The operator writes these annotations when it releases the pod, which is before any container starts.
_FROM_ANNOTATIONS = {
    "A5_POD_RANK": keys.POD_RANK,
    "A5_FIRST_RANK": keys.FIRST_RANK,
    "A5_RANK_COUNT": keys.RANK_COUNT,
    "PET_NNODES": keys.POD_COUNT,
    "PET_NODE_RANK": keys.POD_RANK,
    _ADDRESS: keys.LEADER_ADDRESS,
}


def add_variables(container: Json, job_settings: Settings, host_network: bool) -> list[str]:
    """Adds what the container does not set itself, and returns warnings."""
    warnings = []
    own = [variable for variable in container.get("env") or () if variable.get("name") != keys.VISIBLE_DEVICES]
    if len(own) != len(container.get("env") or ()):
        warnings.append(f"dropped {keys.VISIBLE_DEVICES}, which the device plugin sets")
    taken = {variable.get("name"): variable for variable in own}
    table = {"name": keys.TABLE_VARIABLE, "value": keys.TABLE_PATH}
    ours: list[Json] = [table] if job_settings.rank_table and job_settings.table_variable else []
    ours += (_from_annotation(variable) for variable in _FROM_ANNOTATIONS)
    ours.append({"name": _PORT, "value": str(RENDEZVOUS_PORT)})
    ours.append({"name": "PET_NPROC_PER_NODE", "value": str(needs.npus_of(container))})
    if job_settings.restart is Restart.IN_PLACE:
        ours.append({"name": keys.SOCKET_VARIABLE, "value": keys.SOCKET_PATH})
    if job_settings.hccl_logs:
        ours += ({"name": variable, "value": "1"} for variable in _LOG_TO_STDOUT)
    # The address would win over the user's choice of interface.
    if host_network and "HCCL_SOCKET_IFNAME" not in taken:
        ours.append(_from_field("HCCL_IF_IP", "status.hostIP"))
    if job_settings.rank_table and taken.get(keys.TABLE_VARIABLE, table) != table:
        warnings.append(f"kept its own {keys.TABLE_VARIABLE}; the checked table is at {keys.TABLE_PATH}")
    if _PORT in taken and _ADDRESS not in taken and not _port(taken[_PORT]):
        warnings.append(f"{_PORT} is not a plain port number, so {_ADDRESS} leads to port {RENDEZVOUS_PORT} alone")
    # Ours go first, so that the container's own variables can refer to them.
    container["env"] = [variable for variable in ours if variable["name"] not in taken] + own
    return [f"container {quoted(container.get('name'))}: {warning}" for warning in warnings]


def rendezvous_port(spec: Json) -> int | None:
    """The port of pod rank 0 that the pod expects our address to lead to. None if it has an address of its own."""
    for container in spec.get("containers") or ():
        if _from_annotation(_ADDRESS) in (variables := container.get("env") or ()):
            ports = [_port(variable) for variable in variables if variable.get("name") == _PORT]
            return (ports and ports[-1]) or RENDEZVOUS_PORT
    return None


def _port(variable: Json) -> int | None:
    port = number(variable.get("value", "").strip())
    return port if port and port < 2**16 else None


def _from_annotation(variable: str) -> Json:
    return _from_field(variable, f"metadata.annotations['{_FROM_ANNOTATIONS[variable]}']")


def _from_field(variable: str, path: str) -> Json:
    return {"name": variable, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}
