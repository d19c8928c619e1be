"""One node as the soak sees it: its hardware, its kubelet, its disk, and what the administrator has chosen for it."""

import contextlib
import json

from a5_operator.api import keys
from tests.soak import holders, offers
from tests.soak.holders import CLAIM, PLUGIN, SHARE

LABELS = {PLUGIN: "device-plugin", CLAIM: "dra"}


def numbers_in(device):
    """Returns the NPU of npu-3, or the NPU and slot of npu-3-1."""
    return tuple(map(int, device.split("-")[1:]))


class Machine:
    def __init__(self, hardware, chosen):
        self.name = hardware.name
        self.hardware = hardware
        self.chosen = chosen
        self.to_share = frozenset()
        self.broken = frozenset()
        self.mode_cleared_at = 0
        self.kubelet = None
        self._physical = {device.logical_id: device.physical_id for device in hardware.hardware().devices}
        self.memory_mib = hardware.hardware().chip.memory_mib

    def attach(self, kubelet):
        """Shortens kubelet's long waits, as the soak does with the product's."""
        self.kubelet = kubelet
        kubelet.claims.retry_seconds, kubelet.claims.unprepare_retry_seconds = 2, 0.5
        kubelet.plugins.wipe_seconds, kubelet.forget_seconds = 3, 5
        kubelet.forced_grace_seconds = 3  # No user's pod has a longer grace period.

    def break_npus(self, npus):
        self.broken = frozenset(npus)
        faults = [{"npu": npu, "code": "8C084E00", "severity": "critical"} for npu in npus]
        self.kubelet.simulate(self.hardware.model_copy(update={"faults": faults}))

    @property
    def share_mode_directory(self):
        (directory := self.kubelet.host / "share-mode").mkdir(exist_ok=True)
        return directory

    def in_share_mode(self):
        return {self._physical[int(file.name)] for file in self.share_mode_directory.iterdir()}

    def cdi_files(self):
        return list((self.kubelet.host / "var/run/cdi").glob("*.json"))

    def allocation_directories(self):
        return list((self.kubelet.host / "var/lib/a5-operator/allocations").glob("*"))

    def claims_on_record(self):
        found = set()
        for directory in self.allocation_directories():
            with contextlib.suppress(FileNotFoundError):
                found.add(json.loads((directory / "claim.json").read_bytes())["uid"])
        return found

    def offered_to_kubelet(self):
        endpoints = self.kubelet.devices.endpoints.values()
        return {numbers_in(device)[0] for endpoint in endpoints for device in endpoint.healthy}

    def holder(self, start):
        """On a claim, only the CDI edits say which NPUs the container has."""
        metadata, env = start.pod["metadata"], start.launch.env
        visible = sorted(self._physical[int(each)] for each in env.get(keys.VISIBLE_DEVICES, "").split(",") if each)
        through, slot = PLUGIN if start.grant else CLAIM, None
        if start.grant and keys.SHARED_RESOURCE in start.grant.devices:
            through, slot = SHARE, numbers_in(start.grant.ids[0])[1]
        place = (metadata["name"], metadata["uid"], self.name, through, tuple(visible), slot)
        return holders.Holder(*place, int(env.get(keys.MEMORY_VARIABLE, 0)))

    def truth(self, claimed):
        """`claimed` has the NPUs that the scheduler has allocated, by the UID of each claim's pod."""
        from_plugin, from_claims, shares = {}, {}, {}
        for uid, worker in self.kubelet.workers.items():
            if worker.pod["status"]["phase"] not in ("Pending", "Running"):
                continue
            if uid in claimed:
                from_claims[uid] = claimed[uid]
            for grant in worker.grants.values():
                if keys.SHARED_RESOURCE in grant.devices:
                    shares[uid] = numbers_in(grant.ids[0])
                else:
                    from_plugin[uid] = tuple(sorted(numbers_in(device)[0] for device in grant.ids))
        return offers.Node(self.chosen, self.to_share, self.broken, from_plugin, from_claims, shares)
