"""Keeps the pods of a gang from taking quota before its turn. In a namespace without a quota it makes no request."""

import logging
import time
from dataclasses import dataclass, field

from a5_operator.api import meta
from a5_operator.api.meta import Json
from a5_operator.controller import ranktables
from a5_operator.controller.quotas import ResourceQuotas
from a5_operator.errors import UserError
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Client, ignoring
from a5_operator.kube.informer import Key
from a5_operator.lifecycle import quota_queue, quota_requests, spec
from a5_operator.lifecycle.quota_requests import CountedPod
from a5_operator.placement import occupancy
from a5_operator.workloads import adapters, pods
from a5_operator.workloads.adapters import apps
from a5_operator.workloads.info import Ref

_log = logging.getLogger(__name__)
_BURST_SECONDS = 0.5
"""The pods that pass within this time share one read of their RankTable. A refusal is never remembered."""


@dataclass
class QuotaCheck:
    client: Client
    quotas: ResourceQuotas
    _passed: dict[Key, float] = field(default_factory=dict)

    async def check(self, pod: Json, workload: Json | None, dry_run: bool) -> None:
        """Takes a pod that has its gate. Raises UserError while its gang waits for quota."""
        namespace = pod["metadata"].get("namespace", "")
        if not self.quotas.limits(namespace) or not (holder := quota_requests.parse_pod(pod)).removable:
            return None
        ref = adapters.membership(pods.metadata_of(pod["metadata"])).ref
        if ref.part and adapters.of(ref) is apps.DEPLOYMENT:
            ref = ref._replace(part=apps.NEXT_REPLICA)
        key, now = Key(namespace, adapters.table_name(ref)), time.monotonic()
        self._passed = {other: until for other, until in self._passed.items() if until > now}
        if key in self._passed:
            return None
        try:
            body = await self.client.get(kinds.RANK_TABLE, key.name, namespace)
            if body is None and workload is not None and not dry_run:
                await self._enter_queue(key, ref, holder, workload)
        except ApiError as error:
            # If the pod is too early, the leader removes it.
            return _log.warning("%s: a pod passes without regard to its turn under the quota: %s", key, error)
        table = occupancy.parse_table(body) if body else None
        if table and table.status.ready and table.status.has_reason(*quota_queue.REASONS):
            is_own = workload is None or workload["metadata"]["uid"] in table.owner_uids
            if is_own:
                raise UserError(table.status.ready_message.rstrip("."))
        self._passed[key] = now + _BURST_SECONDS

    async def _enter_queue(self, key: Key, ref: Ref, holder: CountedPod, workload: Json) -> None:
        """A full quota refuses even the first pod, and the leader would never hear of the gang.

        The RankTable has no status, so the leader is still the only writer of that.
        """
        ref = ref._replace(name=workload["metadata"]["name"])
        if (adapter := adapters.of(ref)) is None or workload["kind"] != ref.kind:
            return
        gang = spec.gang_of(adapter, workload, ref, key.name, (), None)
        demand = quota_requests.demand_of(gang, [holder], None)
        if demand and any(role.labelled for role in gang.roles) and "deletionTimestamp" not in workload["metadata"]:
            body = ranktables.new_body(key, spec.of(gang, ref, None, demand), [meta.owner_reference(workload)])
            with ignoring(409):
                await self.client.create(kinds.RANK_TABLE, body)
