"""Keeps an edit of `rank-table` between `on` and `file` from mixing the two in one gang.

Ranks with RANK_TABLE_FILE and ranks without it would wait for each other in different ways. The edit itself restarts
nothing: that happens only once a new pod has the new value.
"""

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.reasons import Reason
from a5_operator.errors import counted
from a5_operator.lifecycle.state import Decision, State, not_ready
from a5_operator.workloads.adapters import ray
from a5_operator.workloads.pods import Pod


def step(state: State, pods: list[Pod]) -> Decision | None:
    new = [pod for pod in pods if pod.gated]
    if not new or not state.status.pods or state.gang.ignored_edit:
        return None
    # An edit replaces the pods of other plain groups anyway, but KubeRay leaves those that run.
    if pods[0].member.ref.is_pods and not all(ray.is_cluster(pod.owner) for pod in pods):
        return None
    # Roles may differ on purpose. Those whose templates say nothing have the workload's value, as their new pods show.
    # A plain group has no template, only the oldest pod that stands for one.
    templates = {role.name: role.template["metadata"] for role in state.gang.roles if not pods[0].member.ref.is_pods}
    own = {
        role: _is_file(found) for role, found in templates.items() if keys.RANK_TABLE in found.get("annotations", {})
    }
    inherited = next((_is_file(pod.settings) for pod in new if pod.member.role not in own), None)

    def is_outdated(pod: Pod) -> bool:
        return own.get(pod.member.role, inherited) not in (None, _is_file(pod.settings))

    in_table = state.status.pod_uids
    outdated = [pod for pod in pods if pod.uid in in_table and is_outdated(pod)]
    if not outdated or any(map(is_outdated, new)):
        return None
    message = f"The annotation {keys.RANK_TABLE} has changed, so {counted(len(outdated), 'pod')} must be made again."
    return Decision(not_ready(state.status, Reason.RESTARTING, message), restart=outdated)


def _is_file(metadata: Json) -> bool:
    return bool(metadata["annotations"].get(keys.RANK_TABLE, "").strip().lower() == "file")
