"""Names the pods that have an NPU, whole or in part."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from a5_operator.agent.deviceplugin.allocations import Container
from a5_operator.agent.prepare.store import Npus, PodRef
from a5_operator.api.npunode import ShareHolder
from a5_operator.fabric.ids import PhysicalId, Share
from a5_operator.workloads.pods import Pod

_DELETED = "a deleted pod that kubelet still lists"


@dataclass(frozen=True)
class Holders:
    """Kubelet's list, and the node's pods in the API server.

    The list leaves out init containers, and is incomplete while kubelet starts. So a pod that asks for more than the
    list shows may have any NPU.
    """

    whole: Mapping[PodRef, Npus]
    unclaimed: Iterable[Npus]
    shares: Mapping[Share, Container]
    pods: Iterable[Pod]

    def of_whole(self, npu: PhysicalId) -> tuple[str, ...]:
        names = {f"{owner.namespace}/{owner.name}" for owner, npus in self.whole.items() if npu in npus}
        names |= {_DELETED for npus in self.unclaimed if npu in npus}
        counts = {owner.uid: len(npus) for owner, npus in self.whole.items()}
        names |= {_name(pod) for pod in self._unfinished() if max(pod.npus, pod.init_npus) > counts.get(pod.uid, 0)}
        return tuple(sorted(names))

    def of_shares(self, npu: PhysicalId) -> tuple[str, ...]:
        listed = [(share.npu, f"{holder.namespace}/{holder.pod}") for share, holder in self.shares.items()]
        every = [name for _, name in listed]
        names = {name for held, name in listed if held == npu}
        names |= {
            _name(pod) for pod in self._unfinished() if max(pod.shares, pod.init_shares) > every.count(_name(pod))
        }
        return tuple(sorted(names))

    def status(self) -> tuple[ShareHolder, ...]:
        uids = {(pod.namespace, pod.name): pod.uid for pod in self.pods}
        return tuple(
            ShareHolder(pod_uid=uid, namespace=holder.namespace, pod=holder.pod, npu=share.npu, slot=share.slot)
            for share, holder in sorted(self.shares.items())
            if (uid := uids.get((holder.namespace, holder.pod)))
        )

    def _unfinished(self) -> list[Pod]:
        return [pod for pod in self.pods if not pod.finished]


def _name(pod: Pod) -> str:
    return f"{pod.namespace}/{pod.name}"
