"""Works out which pod, node and NPU printed a log, and where the peer that it names is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from a5_operator.diagnosis import codes
from a5_operator.diagnosis.layout import Layout, Place
from a5_operator.diagnosis.verdict import PodLog


class Places:
    """Combines the layout with the logs. A table names no pods, but each log says which rank printed it."""

    def __init__(self, pod_logs: Sequence[PodLog], layout: Layout) -> None:
        self._layout = layout
        self._ranks: dict[int | None, set[Place]] = defaultdict(set)
        self._devices: dict[str | None, set[Place]] = defaultdict(set)
        self._nodes: dict[str | None, set[str | None]] = defaultdict(set)
        for pod_log in pod_logs:
            place = self.own(pod_log)
            self._ranks[place.rank].add(place)
            self._devices[pod_log.evidence.local_device].add(place)
            self._nodes[place.node].add(place.pod)

    def own(self, pod_log: PodLog) -> Place:
        layout, evidence, name = self._layout, pod_log.evidence, pod_log.name
        pod = layout.by_pod(name, evidence.device)
        named = (layout.by_device(evidence.local_device), layout.by_eid(evidence.local_eid))
        indexed = pod if pod and pod.npu is not None else None
        for place in (*named, indexed, layout.by_rank(evidence.rank) if layout.in_order else None):
            # A place from the log is used only if it agrees with the pod that Kubernetes says printed it.
            if place and (pod is None or place.pod == name):
                return replace(place, pod=place.pod or name)
        return pod or Place(pod=name, rank=evidence.rank)

    def far(self, pod_log: PodLog) -> Place | None:
        layout, evidence, finding = self._layout, pod_log.evidence, pod_log.evidence.finding
        if finding is None or finding.category not in (codes.NETWORK, codes.TRANSIENT):
            return None
        place = layout.by_device(finding.peer_device) or layout.by_eid(evidence.remote_eid)
        if place is None and finding.peer_device:
            place = _only(self._devices[finding.peer_device])
        # A smaller communicator has rank numbers of its own, which are not the table's.
        in_world = not (layout.ranks and evidence.group_size) or evidence.group_size == len(layout.ranks)
        if place is None and finding.remote_rank is not None and in_world and layout.in_order:
            place = layout.by_rank(finding.remote_rank) or _only(self._ranks[finding.remote_rank])
        if place is None or place.pod:
            return place
        pods = {known.pod for known in self._ranks[place.rank]} or (self._nodes[place.node] if place.node else set())
        return replace(place, pod=next(iter(pods))) if len(pods) == 1 else place


def _only(places: set[Place]) -> Place | None:
    return next(iter(places)) if len(places) == 1 else None
