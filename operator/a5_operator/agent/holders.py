"""Knows which pods may still have an NPU. It changes its interface, or between whole and shared, only without them.

Kubelet's list is not enough. It leaves out init containers, pods that are bound but not yet admitted, and pods that
were deleted by force and still run. An agent that has never had DRA or sharing does not load this module.
"""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

import pydantic

from a5_operator.agent.config import DraConfig
from a5_operator.agent.files import write_atomically
from a5_operator.agent.kubelet.allocations import AllocationTracker
from a5_operator.agent.prepare.store import ClaimRecord, Npus, Store
from a5_operator.drivers.host import Host
from a5_operator.fabric.ids import PhysicalId, physical_ids
from a5_operator.kube import kinds
from a5_operator.kube.client import Client, Query
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.notifier import Notifier
from a5_operator.placement import resource_claims
from a5_operator.workloads.pods import Pod

_log = logging.getLogger(__name__)
STATE_FILE = "holders.json"
_LAST_DATE = 253402300799
"""The end of the year 9999. A grace period may be any int64."""
_KILL_SECONDS = 2
"""Kubelet gives a container this long after its preStop hook, even if the grace period is over."""


class Use(StrEnum):
    WHOLE = "whole"
    """The pod has whole NPUs from the device plugin."""
    SHARE = "share"
    CLAIM = "claim"


@dataclass(frozen=True)
class Holder:
    pod: str
    """Its namespace and name."""
    use: Use
    npus: Npus | None
    """None if it may have any of the node's NPUs."""
    uid: str = ""
    grace_seconds: int = 0
    deadline: int = 0
    """The latest Unix time at which kubelet was told to kill it, or 0."""
    is_gone: bool = False
    """It left the API server before it had finished."""

    def __str__(self) -> str:
        if not self.is_gone:
            return self.pod
        until = time.strftime("%FT%TZ", time.gmtime(min(self.deadline, _LAST_DATE)))
        return f"{self.pod} (deleted, but may run until {until})"


_FILE = pydantic.TypeAdapter(list[Holder])


def names(holders: Iterable[Holder], use: Use, npu: PhysicalId | None = None) -> tuple[str, ...]:
    """Names the pods that may use this NPU in this way, or any NPU if none is given."""
    found = (each for each in holders if each.use is use and (npu is None or each.npus is None or npu in each.npus))
    # A pod that has just been deleted may also be in kubelet's last list. It is named once, as deleted.
    by_pod = {each.pod: each for each in sorted(found, key=lambda each: each.is_gone)}
    return tuple(sorted(map(str, by_pod.values())))


def surely_held(holders: Iterable[Holder], use: Use) -> set[PhysicalId]:
    return {npu for each in holders if each.use is use for npu in each.npus or ()}


def of_device_plugins(
    earlier: Collection[Holder], pods: Collection[Pod], listed: Collection[Holder], now: float
) -> list[Holder]:
    """Returns the unfinished pods that ask a device plugin for NPUs or shares, and the deleted ones that may still run.

    `earlier` is the previous result. `listed` has an entry for each NPU and each share in kubelet's list.
    """
    known = {(each.uid, each.use): each for each in earlier}
    listed_npus = defaultdict[tuple[str, Use], list[PhysicalId]](list)
    for each in listed:
        listed_npus[each.pod, each.use] += each.npus or ()
    holders = []
    for pod in pods:
        name = str(Key(pod.namespace, pod.name))
        for use, count in _asked(pod).items():
            before = known.get((pod.uid, use)) or Holder(name, use, None, pod.uid, pod.grace_seconds)
            npus = listed_npus[name, use]
            # After a forced deletion, kubelet's list may lose the pod before the watch does.
            held = tuple(sorted(npus)) if len(npus) >= count else before.npus
            holders.append(replace(before, npus=held, deadline=max(before.deadline, pod.deadline or 0), is_gone=False))
    present = {pod.uid for pod in pods}
    gone = (_as_gone(each, now) for each in earlier if each.uid not in present)
    return holders + [each for each in gone if now < each.deadline]


def _asked(pod: Pod) -> dict[Use, int]:
    has_claim = pod.needs.claim or pod.has_extended_claim
    counts = {Use.WHOLE: 0 if has_claim else max(pod.npus, pod.init_npus), Use.SHARE: max(pod.shares, pod.init_shares)}
    return {use: count for use, count in counts.items() if count and not pod.finished}


def _as_gone(holder: Holder, now: float) -> Holder:
    """An agent that was down cannot tell when the pod was deleted, so the grace period counts from now."""
    if holder.is_gone:
        return holder
    return replace(holder, is_gone=True, deadline=max(holder.deadline, int(now) + holder.grace_seconds) + _KILL_SECONDS)


@dataclass
class Holders:
    node: str
    state: Path
    client: Client
    pods: Informer[Pod]
    tracker: AllocationTracker
    store: Store
    changed: Notifier
    host: Host
    dra: DraConfig | None
    """The agent may read ResourceClaims only while DRA is enabled."""
    _of_plugins: list[Holder] = field(default_factory=list)
    _of_claims: list[Holder] = field(default_factory=list)
    _claimed: Mapping[str, Npus | None] = field(default_factory=dict)
    """The NPUs of each pod's claims, by the pod's UID, once they have been read."""
    _orphaned_since: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        path = self.state / STATE_FILE
        try:
            # No container outlives a reboot.
            if time.time() - path.stat().st_mtime < time.clock_gettime(time.CLOCK_BOOTTIME):
                self._of_plugins = _FILE.validate_json(path.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, pydantic.ValidationError):
            _log.warning("%s cannot be read, so pods that were deleted by force are not waited for.", STATE_FILE)

    @property
    def are_known(self) -> bool:
        """Whether both kubelet and the API server have answered."""
        return self.tracker.allocations is not None and self.pods.has_synced.is_set()

    def admitted(self) -> list[Holder]:
        """Returns those that kubelet lists, or has asked the agent to prepare a claim for."""
        whole = ((each, Use.WHOLE, npu) for npu, each in self.tracker.through_plugin.items())
        shares = ((each, Use.SHARE, share.npu) for share, each in self.tracker.shares.items())
        return [
            *(Holder(f"{each.namespace}/{each.pod}", use, (npu,)) for each, use, npu in (*whole, *shares)),
            *(
                Holder(f"{each.pod.namespace}/{each.pod.name}", Use.CLAIM, each.npus)
                for each in self.store.claims.values()
            ),
        ]

    def possible(self) -> list[Holder]:
        """Returns every pod that has NPUs or may have them."""
        self.update()
        return [*self.admitted(), *self._of_plugins, *self._of_claims]

    def update(self) -> None:
        """Call this after each change of a pod or of kubelet's list, so that no pod's end is missed."""
        # Kubelet deletes a pod just after it has written its last status, so this cannot wait for the next poll.
        with contextlib.suppress(OSError):  # That poll tries again, and reports the error.
            self.release_ended_claims()
        if not self.pods.has_synced.is_set():
            return
        of_plugins = of_device_plugins(self._of_plugins, self.pods.values(), self.admitted(), time.time())
        of_claims = [
            Holder(str(Key(pod.namespace, pod.name)), Use.CLAIM, self._claimed.get(pod.uid))
            for pod in self._with_claims()
        ]
        of_claims = [each for each in of_claims if each.npus != ()]
        if of_plugins != self._of_plugins:
            self._save(of_plugins)
        if (of_plugins, of_claims) != (self._of_plugins, self._of_claims):
            self._of_plugins, self._of_claims = of_plugins, of_claims
            self.changed.notify()

    async def read_claims(self, again: bool = False) -> None:
        """Until its claims have been read, a pod may have any NPU. Raises UserError."""
        known = {} if again else self._claimed
        self._claimed = {
            pod.uid: known[pod.uid] if pod.uid in known else await self._npus_of_claims(pod)
            for pod in self._with_claims()
        }

    async def confirm(self) -> None:
        """Asks the API server and kubelet afresh, for pods that took up an offer just before it was withdrawn.

        Raises UserError or OSError.
        """
        await self.pods.wait_for_list()
        for body in await self.client.items(Query(kinds.POD, fields=f"spec.nodeName={self.node}")):
            self.pods.put(body)
        await self.read_claims(again=True)
        await self.tracker.sync()

    def release(self, claim_uid: str) -> None:
        """Frees the claim's NPUs. Raises OSError."""
        self.store.remove_claim(claim_uid)
        self.tracker.sync_due.notify()

    def release_after_pod(self, claim_uid: str) -> None:
        """Frees the NPUs of a claim that kubelet has unprepared, as soon as its pod cannot run. Raises OSError."""
        claim = self.store.claims.get(claim_uid)
        if claim and claim.prepared:
            deadline = int(time.time()) + claim.grace_seconds + _KILL_SECONDS
            claim = claim.model_copy(update={"prepared": False, "may_run_until": deadline})
        if claim and self._may_still_run(claim):
            # A full disk must not keep the pod from ending.
            self.store.save_claim_if_possible(claim)
        else:
            self.release(claim_uid)

    def release_ended_claims(self) -> None:
        """Frees the NPUs that `release_after_pod` has kept for a pod that has now ended. Raises OSError."""
        for claim in list(self.store.claims.values()):
            if self.dra and claim.may_run_until and not self._may_still_run(claim):
                self.release(claim.uid)

    def orphaned_claims(self, extra_seconds: float) -> list[ClaimRecord]:
        """Returns the prepared claims whose pod has been gone for its grace period and this much longer."""
        now = time.time()
        orphans = [claim for claim in self.store.claims.values() if self._has_no_pod(claim)]
        self._orphaned_since = since = {claim.uid: self._orphaned_since.get(claim.uid, now) for claim in orphans}
        return [claim for claim in orphans if now - since[claim.uid] >= claim.grace_seconds + extra_seconds]

    async def drop_orphaned_claims(self) -> None:
        """This is for an agent without DRA, which kubelet cannot ask to unprepare the claims from before."""
        for claim in self.orphaned_claims(_KILL_SECONDS):
            self.release(claim.uid)

    def _may_still_run(self, claim: ClaimRecord) -> bool:
        """Within a minute of a forced deletion, kubelet unprepares the pod's claims even if its containers still run.

        The call looks like any other, and may come before the watch shows the deletion. So only the pod's last status,
        the end of its grace period or the removal of its directory by kubelet shows that the containers have ended.
        """
        assert self.dra is not None
        pod = self._pod_of(claim)
        if time.time() >= claim.may_run_until or (pod is not None and pod.finished):
            return False
        return self.host.exists(f"{self.dra.kubelet_root}/pods/{claim.pod.uid}")

    def _has_no_pod(self, claim: ClaimRecord) -> bool:
        """Kubelet's list alone will not do, since it is incomplete while kubelet starts."""
        pod = self._pod_of(claim)
        return self.are_known and (pod is None or pod.finished) and claim.key not in self.tracker.listed_claims

    def _pod_of(self, claim: ClaimRecord) -> Pod | None:
        pod = self.pods.get(Key(claim.pod.namespace, claim.pod.name))
        return pod if pod and pod.uid == claim.pod.uid else None

    def _with_claims(self) -> Iterator[Pod]:
        pods = list(self.pods.values()) if self.dra else []
        return (pod for pod in pods if pod.resource_claims and not pod.finished)

    async def _npus_of_claims(self, pod: Pod) -> Npus | None:
        bodies = [await self.client.get(kinds.RESOURCE_CLAIM, name, pod.namespace) for name in pod.resource_claims]
        devices = [each for body in bodies if body for each in resource_claims.devices_of(body)]
        try:
            return physical_ids({each.name for each in devices if each.pool == self.node and not each.admin_access})
        except ValueError:
            return None  # MindCluster's driver has other kinds of device, which also take up an NPU.

    def _save(self, holders: list[Holder]) -> None:
        try:
            write_atomically(self.state / STATE_FILE, [_FILE.dump_json(holders)], mode=0o600)
        except OSError as error:
            _log.warning("If the agent restarts, it will not wait for pods that were deleted by force: %s", error)
