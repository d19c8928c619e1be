"""Keeps a RankTable within etcd's 1.5 MiB. It names each pod's node twice, in its plan and in its list of pods."""

from collections.abc import Sequence

import orjson

from a5_operator.api.ranktable import PodSetSpec, RankTableStatus
from a5_operator.api.reasons import Reason
from a5_operator.ranktable.build import Refused

MAX_LIST_BYTES = 1440 * 1024
"""That leaves 96 KiB for metadata, conditions, faults, the diagnosis and the chunks' names."""
_ALLOCATION_BYTES = len(orjson.dumps({"uid": "", "node": "", "npus": ""}) + b",")
_UID_BYTES = 36
_POD_SET_BYTES = 16 * 1024
"""Pod sets of up to this size come out of the 96 KiB."""


def check(old: RankTableStatus, new: RankTableStatus, pod_sets: Sequence[PodSetSpec] = ()) -> None:
    """Raises Refused. A plan also pays for the list of pods, so no pod is bound for a table that cannot follow."""
    planned = new.plan.nodes if new.plan else ()
    if new.pods == old.pods and (not planned or (old.plan and planned == old.plan.nodes)):
        return
    names = sum(map(len, planned))
    npus = len(",".join(map(str, range(new.plan.npus_per_pod)))) if new.plan else 0
    in_table = sum(
        _ALLOCATION_BYTES + len(allocation.uid) + len(allocation.node) + len(allocation.npus) for allocation in new.pods
    )
    size = (
        names
        + len(planned) * len('"",')
        + max(in_table, names + len(planned) * (_ALLOCATION_BYTES + _UID_BYTES + npus))
    )
    in_spec = sum(len(each.model_dump_json(exclude_defaults=True)) for each in pod_sets)
    in_plan = sum(len(each.model_dump_json()) for each in (new.plan and new.plan.pod_sets) or ())
    size += max(in_spec + in_plan - _POD_SET_BYTES, 0)
    if size > MAX_LIST_BYTES:
        nodes = planned or [allocation.node for allocation in new.pods]
        raise Refused(
            Reason.INVALID_WORKLOAD,
            f"A RankTable has {MAX_LIST_BYTES:,} bytes to list its pods, and these {len(nodes):,} need {size:,}, with "
            f"node names of up to {max(map(len, nodes))} characters. Use fewer pods, or nodes with shorter names.",
        )
