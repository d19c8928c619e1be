"""What kopf calls for each new workload."""

import contextlib
from collections.abc import Iterator
from typing import Any

import kopf

from a5_operator.controller import metrics
from a5_operator.controller.claim_templates import ClaimTemplates
from a5_operator.errors import UserError
from a5_operator.kube.client import ApiError
from a5_operator.workloads import admission, retries
from a5_operator.workloads.claims import Known


def register_webhooks(registry: kopf.OperatorRegistry, templates: ClaimTemplates) -> None:
    """A handler's id is its path in the chart's webhook configurations."""

    async def check(body: kopf.Body, **_: Any) -> None:
        known: Known = {}
        with contextlib.suppress(ApiError):  # This check only brings the news sooner. Each pod is checked too.
            known = await templates.read(dict(body))
        with _refusing():
            admission.check_workload(dict(body), known)

    for resource in (("batch/v1", "jobs"), ("apps/v1", "statefulsets"), ("apps/v1", "deployments")):
        kopf.on.validate(*resource, id="check", operations=["CREATE"], registry=registry)(check)

    @kopf.on.mutate("batch/v1", "jobs", id="policy", operations=["CREATE", "UPDATE"], registry=registry)
    async def policy(body: kopf.Body, patch: kopf.Patch, warnings: list[str], **request: Any) -> None:
        wanted, warning = (retries.admit_new if request["operation"] == "CREATE" else retries.admit_update)(dict(body))
        for section, changes in (("metadata", patch.metadata), ("spec", patch.spec)):
            changes.update({key: value for key, value in wanted[section].items() if value != body[section].get(key)})
        warnings += [warning] if warning else []


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        with metrics.admission():
            yield
    except UserError as error:
        raise kopf.AdmissionError(f"{error}.", code=400) from None
