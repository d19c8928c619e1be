"""Decides the variables of a gang's followers: its workload's pods without NPUs that have asked for them.

A follower waits for neither the gang's nodes nor its pods, since the workload may make those only once it runs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from a5_operator.api import keys
from a5_operator.api.ranktable import Phase
from a5_operator.lifecycle.state import Rendezvous, State
from a5_operator.workloads import environment
from a5_operator.workloads.pods import Pod


class Variables(NamedTuple):
    annotations: dict[str, str]
    """All but the address, which the Service gives."""
    rendezvous: Rendezvous | None
    """None once the gang has ended."""


def variables(state: State, followers: Sequence[Pod]) -> Variables | None:
    """None while the values are not known."""
    gang = state.gang
    if gang.problem or not gang.size:
        return None
    released = [pod for pod in state.pods if pod.table_uid == state.table_uid and not pod.deleting]
    leaders = (pod for pod in released if pod.rank_annotations.get(keys.POD_RANK) == "0")
    leader = max(leaders, key=lambda pod: (not pod.finished, pod.created), default=None)
    # A group has no templates that would say what all its pods ask for.
    if not followers[0].member.ref.is_pods and all(role.npus for role in gang.roles):
        spec = gang.roles[0].template["spec"]
        ranks, npus = str(sum(role.pods * role.npus for role in gang.roles)), gang.roles[0].npus
        port, ports = environment.master_port(spec), environment.served_ports(spec)
    elif leader:
        ranks, npus, port, ports = leader.rank_annotations[keys.RANK_COUNT], leader.npus, leader.master_port, ()
    else:
        return None
    if leader:
        port, ports = leader.master_port, leader.ports
    annotations = {keys.RANK_COUNT: ranks, keys.POD_COUNT: str(gang.size)}
    annotations |= {keys.LEADER_PORT: str(port), keys.LEADER_NPUS: str(npus)}
    if state.status.phase is Phase.FINISHED:
        return Variables(annotations, None)
    known = (pod.leader_address for pod in (*released, *followers))
    address = next((each for each in known if each not in ("", keys.NO_SERVICE_ADDRESS)), "")
    # No pod has the RankTable's UID, so until there is a leader the Service leads nowhere.
    return Variables(annotations, Rendezvous(leader.uid if leader else state.table_uid, port, address, ports))
