"""Reads the templates that a new pod names, and refuses the pod while one that may have its NPUs is missing.

A pod's variables and command depend on its NPUs, and cannot be changed later. After refused pods most controllers back
off for up to 1,000 s, so they are woken when the template comes. If this replica ends first, their own retry remains.
"""

import asyncio
import logging

from a5_operator.api.meta import Json
from a5_operator.api.reasons import Reason
from a5_operator.controller import wakeups
from a5_operator.controller.claim_templates import ClaimTemplates
from a5_operator.errors import UserError
from a5_operator.kube import events
from a5_operator.kube.client import ApiError, Client
from a5_operator.kube.informer import Key
from a5_operator.workloads import adapters, pod_claims, pods, settings, trainjob
from a5_operator.workloads.claims import Known, Source
from a5_operator.workloads.info import Ref
from a5_operator.workloads.outline import Outline, has_npus

_log = logging.getLogger(__name__)
_MAX_WAITING = 1024


class ClaimCheck:
    def __init__(self, client: Client, templates: ClaimTemplates) -> None:
        self._client = client
        self._templates = templates
        self._waiting: dict[tuple[Key, Ref], Json] = {}
        """By a missing template and a gang that names it, the identity of the gang's workload."""
        self._wakeups: set[asyncio.Task[None]] = set()
        templates.on_created.append(self._on_created)

    async def resolve(self, pod: Json, workload: Json | None, dry_run: bool) -> tuple[Known, Json | None]:
        """Returns what the pod names, and its workload in resolved form. Raises UserError."""
        if not self._templates.enabled:
            return {}, workload
        try:
            known = {**(await self._templates.read(workload) if workload else {}), **await self._templates.read(pod)}
        except ApiError as error:
            raise UserError(f"The pod's resourceClaims cannot be read: {error}") from None
        workload = workload and pod_claims.resolved(workload, known)
        source = pod_claims.missing(pod_claims.resolved(pod, known), known)
        if (
            source is None
            and workload
            and (pod_claims.is_labelled(pod) or settings.shares_variables([pod["metadata"]]))
        ):
            source = pod_claims.missing_in(workload, known)
        if source is None:
            return known, workload
        message = pod_claims.waiting_message(source, pod["metadata"].get("namespace", ""))
        if workload and not dry_run:
            self._remember(source, pod, workload)
            # The refusal itself shows only on the pod's own controller, such as a Deployment's ReplicaSet.
            about = trainjob.event_object(workload)
            await events.warn_once(self._client, about, Reason.MISSING_CLAIM_TEMPLATE, f"{message}.")
        raise UserError(message)

    async def report_ignored(self, pod: Json, workload: Json | None, dry_run: bool) -> None:
        """With DRA off the operator may not read templates, so it speaks up where only a claim could have NPUs."""
        if self._templates.enabled or dry_run or workload is None or not pod["spec"].get("resourceClaims"):
            return
        if not has_npus(pod["spec"]) and not any(each.has_npus for each in Outline(workload).templates):
            message = f"Its pod template {pod_claims.IGNORED} {pod_claims.TURN_ON}"
            await events.warn_once(self._client, trainjob.event_object(workload), Reason.SETTINGS_IGNORED, message)

    def _remember(self, source: Source, pod: Json, workload: Json) -> None:
        identity = {field: workload["metadata"][field] for field in ("namespace", "name", "uid")}
        ref = adapters.membership(pods.metadata_of(pods.with_made_by(pod)["metadata"])).ref
        self._waiting[Key(identity["namespace"], source.name), ref] = {"metadata": identity}
        if len(self._waiting) > _MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]

    def _on_created(self, template: Key) -> None:
        for _, ref in [each for each in self._waiting if each[0] == template]:
            task = asyncio.create_task(self._wake(ref, self._waiting.pop((template, ref))))
            self._wakeups.add(task)
            task.add_done_callback(self._wakeups.discard)

    async def _wake(self, ref: Ref, workload: Json) -> None:
        try:
            await wakeups.wake(self._client, ref, workload)
        except ApiError as error:
            _log.warning("%s %s waits for its controller's backoff: %s", ref.kind, Key.of(workload), error)
