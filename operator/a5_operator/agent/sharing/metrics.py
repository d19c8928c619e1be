"""Exports the shares of each NPU, and each pod's memory on it. The driver has no load figure for a process."""

import re
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from a5_operator.agent.sharing import vcann
from a5_operator.agent.sharing.manager import ShareManager
from a5_operator.errors import UserError
from a5_operator.fabric.ids import PhysicalId

# The cgroupfs driver writes a pod's UID with dashes, and the systemd driver with underscores.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
_POD_LABELS = ["id", "namespace", "pod_name"]


class ShareMetrics:
    def __init__(self, manager: ShareManager) -> None:
        self._manager = manager
        self._used: dict[PhysicalId, Counter[str]] = {}
        """The bytes that each pod uses, by its UID, on the NPUs for which that is known."""

    async def measure(self) -> None:
        used = {}
        for device in self._manager.inventory.answering_devices():
            if self._manager.npus.get(device.physical_id):
                processes = await self._manager.driver.process_memory(device.logical_id)
                if processes is not None and (by_pod := self._by_pod(processes)) is not None:
                    used[device.physical_id] = by_pod
        self._used = used

    def collect(self) -> Iterator[Metric]:
        offered = GaugeMetricFamily("a5_npu_shares", "Shares of the NPU that kubelet may give out.", labels=["id"])
        allocated = GaugeMetricFamily("a5_npu_shares_allocated", "Shares of the NPU that pods have.", labels=["id"])
        text = "The memory that the pod's shares of the NPU stand for."
        quota = GaugeMetricFamily("a5_share_memory_quota_bytes", text, labels=_POD_LABELS)
        text = "The memory that the pod's processes use on the shared NPU."
        used = GaugeMetricFamily("a5_share_memory_used_bytes", text, labels=_POD_LABELS)
        held = self._manager.share_holders()
        usable = Counter(share.npu for share, is_usable in self._manager.shares().items() if is_usable)
        for npu in self._manager.npus:
            offered.add_metric([str(npu)], usable[npu])
            allocated.add_metric([str(npu)], sum(holder.npu == npu for holder in held))
        share_bytes = self._share_bytes()
        for (npu, namespace, pod, uid), count in Counter((h.npu, h.namespace, h.pod, h.pod_uid) for h in held).items():
            if share_bytes:
                quota.add_metric([str(npu), namespace, pod], count * share_bytes)
            if npu in self._used:
                used.add_metric([str(npu), namespace, pod], self._used[npu][uid])
        yield from (offered, allocated, quota, used)

    def _share_bytes(self) -> int | None:
        settings, facts = self._manager.settings, self._manager.inventory.facts
        try:
            return vcann.memory_mib(settings, facts.hardware.chip) * 2**20 if settings and facts else None
        except UserError:
            return None

    def _by_pod(self, processes: dict[int, int]) -> Counter[str] | None:
        """Returns None if a process cannot be traced, because its pod would then seem to use too little."""
        used = Counter[str]()
        for pid, size in processes.items():
            try:
                cgroups = self._manager.host.path(f"/proc/{pid}/cgroup").read_text(errors="replace")
            except OSError:
                return None
            if found := _POD_UID.search(cgroups):
                used[found[1].replace("_", "-")] += size
        return used
