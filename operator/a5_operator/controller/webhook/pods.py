"""The webhooks that are called for each pod, and the ping.

They answer without kopf, whose copying and diffing of a pod cost three times what the answer does.
"""

import base64
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import orjson

from a5_operator import __version__
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.api.reasons import Reason
from a5_operator.api.settings import Settings
from a5_operator.controller import launchers, metrics
from a5_operator.controller.quotas import ResourceQuotas
from a5_operator.controller.webhook import groups
from a5_operator.controller.webhook.claims import ClaimCheck
from a5_operator.controller.webhook.quota import QuotaCheck
from a5_operator.controller.webhook.successes import Successes
from a5_operator.controller.workloads import Workloads
from a5_operator.errors import UserError
from a5_operator.kube import events, kinds
from a5_operator.kube.client import Client, now
from a5_operator.lifecycle import spec
from a5_operator.placement import occupancy
from a5_operator.workloads import adapters, admission, pod_claims, pods, retries, shields, trainjob
from a5_operator.workloads.admission import Admitted
from a5_operator.workloads.claims import Known
from a5_operator.workloads.podgroups import Sharing

PATHS = ("gate", "adopt", "excuse", "interrupt", "succeed", "hold", "ping")
"""As in the chart's webhook configuration."""


@dataclass(frozen=True)
class PodHooks:
    client: Client
    workloads: Workloads
    quotas: ResourceQuotas
    replace_volcano: bool

    @functools.cached_property
    def _successes(self) -> Successes:
        return Successes(self.client, self.workloads)

    @functools.cached_property
    def _quota(self) -> QuotaCheck:
        return QuotaCheck(self.client, self.quotas)

    @functools.cached_property
    def _claims(self) -> ClaimCheck:
        return ClaimCheck(self.client, self.workloads.claim_templates)

    async def answer(self, path: str, review: Json) -> Json:
        pod, response = review["request"]["object"], {"uid": review["request"]["uid"]}
        try:
            with contextlib.nullcontext() if path == "ping" else metrics.admission():
                admitted = await self._admit(path, pod, bool(review["request"].get("dryRun")))
        except UserError as error:
            response |= {"allowed": False, "status": {"code": 400, "message": f"{error}."}}
        else:
            response |= {"allowed": True, "warnings": admitted.warnings}
            if operations := list(json_patch(pod, admitted.pod)):
                response |= {"patchType": "JSONPatch", "patch": base64.b64encode(orjson.dumps(operations)).decode()}
        return {"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}

    async def _admit(self, path: str, pod: Json, dry_run: bool) -> Admitted:
        if path == "ping":  # The install check and `a5ctl doctor` send a RankTableChunk, as a dry run.
            metadata = pod["metadata"] | {"annotations": {keys.PING: __version__}}
            return Admitted(pod | {"metadata": metadata}, [])
        if path == "excuse" and retries.is_rejected(pod["status"]):  # Kubelet does that while the agent is away.
            return Admitted(retries.as_disrupted(pod, now(), {"reason": pod["status"]["reason"]}), [])
        if path in ("excuse", "interrupt"):
            return Admitted(shields.as_interrupted(pod, now()), [])
        if path == "succeed":
            return Admitted(shields.as_interrupted(pod, now()) if await self._successes.is_false(pod) else pod, [])
        if path == "hold":  # This one gets the Job of an MPIJob's launcher.
            return Admitted(await launchers.admit(self.client, self.workloads.claim_templates, pod), [])
        workload = await self.workloads.of_new_pod(pod)
        known, workload = await self._claims.resolve(pod, workload, dry_run)
        if path == "adopt":
            pod = pod_claims.resolved(pod_claims.without_record(pod), known)
            sharing = await groups.sharing(self.client, pod, workload) if self.replace_volcano else Sharing.NONE
            adopted = admission.adopt(pod, workload, self.replace_volcano, sharing)
            return Admitted(pod_claims.unresolved(adopted) if known else adopted, [])
        try:
            admitted = await self._gated(await groups.with_workloads_settings(self.workloads, pod), workload, known)
        except UserError as error:
            # The refusal itself shows only on a Job, two owners below the TrainJob.
            if workload and trainjob.owner_of(workload) and not dry_run:
                message = f"Its pods are refused: {error}."
                await events.warn_once(self.client, trainjob.event_object(workload), Reason.INVALID_WORKLOAD, message)
            raise
        await self._quota.check(admitted.pod, workload, dry_run)
        await self._claims.report_ignored(pod, workload, dry_run)
        return admitted

    async def _gated(self, pod: Json, workload: Json | None, known: Known) -> Admitted:
        try:
            return admission.admit(pod, workload, None, known)
        except UserError:
            if workload is None or (last_good := await self._last_good_settings(pod, workload)) is None:
                raise
            return admission.admit(pod, workload, last_good, known)

    async def _last_good_settings(self, pod: Json, workload: Json) -> Settings | None:
        """A wrong edit of a running job's settings must not keep its pods from being replaced."""
        own, metadata = pods.parse(pods.with_made_by(pod)).member.ref, workload["metadata"]
        refs = [own._replace(part="")]
        if own.kind == "RayCluster":  # Its pod is in its replica's gang, in the cluster's, or in a plain group.
            refs = [own, *refs, own._replace(api_version="v1", kind="PodGroup", part="")]
        for ref in refs:
            body = await self.client.get(kinds.RANK_TABLE, adapters.table_name(ref), metadata["namespace"])
            table = occupancy.parse_table(body) if body else None
            is_ours = table and (ref.is_pods or metadata["uid"] in table.owner_uids)
            if table and is_ours and (found := spec.last_good_settings(table)):
                return found
        return None


def json_patch(old: Json, new: Json) -> Iterator[Json]:
    """Replaces whole fields. No field name at this depth needs escaping."""
    for section in ("metadata", "spec", "status"):
        before, after = old.get(section) or {}, new.get(section) or {}
        for name, value in after.items():
            if value != before.get(name):
                yield {"op": "add", "path": f"/{section}/{name}", "value": value}
        yield from ({"op": "remove", "path": f"/{section}/{name}"} for name in before if name not in after)
