"""What kopf calls to log in, and for each admission request."""

import contextlib
from collections.abc import Iterator
from typing import Any

import kopf

from a5_operator import __version__
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.controller import metrics
from a5_operator.controller.owners import Owners
from a5_operator.errors import UserError
from a5_operator.kube import kinds
from a5_operator.kube.client import now
from a5_operator.kube.login import Login
from a5_operator.workloads import admission, retries


def register_login(registry: kopf.OperatorRegistry, login: Login) -> None:
    @kopf.on.login(registry=registry)
    async def connect(**_: Any) -> kopf.ConnectionInfo:
        found = login.configuration
        scheme, _space, token = (await login.authorization() or "").partition(" ")
        return kopf.ConnectionInfo(
            server=found.host,
            ca_path=found.ssl_ca_cert,
            insecure=not found.verify_ssl,
            scheme=scheme or None,
            token=token or None,
            certificate_path=found.cert_file,
            private_key_path=found.key_file,
        )


def register_webhooks(registry: kopf.OperatorRegistry, owners: Owners, replace_volcano: bool) -> None:
    """A handler's id is its path in the chart's webhook configurations."""

    async def check(body: kopf.Body, **_: Any) -> None:
        with _refusing():
            admission.check_workload(dict(body))

    for resource in (("batch/v1", "jobs"), ("apps/v1", "statefulsets"), ("apps/v1", "deployments")):
        kopf.on.validate(*resource, id="check", operations=["CREATE"], registry=registry)(check)

    @kopf.on.mutate("batch/v1", "jobs", id="policy", operations=["CREATE"], registry=registry)
    async def policy(body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
        _become(patch, retries.with_policy(dict(body)))

    @kopf.on.mutate("v1", "pods", subresource="status", id="excuse", operations=["UPDATE"], registry=registry)
    async def excuse(body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
        _become(patch, retries.as_disrupted(dict(body), now()))

    @kopf.on.mutate("v1", "pods", id="adopt", operations=["CREATE"], registry=registry)
    async def adopt(body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
        with _refusing():
            adopted = admission.adopt(dict(body), await owners.of_new_pod(dict(body)), replace_volcano)
        _become(patch, adopted)

    @kopf.on.mutate("v1", "pods", id="gate", operations=["CREATE"], registry=registry)
    async def gate(body: kopf.Body, patch: kopf.Patch, warnings: list[str], **_: Any) -> None:
        with _refusing():
            admitted = admission.admit(dict(body), await owners.of_new_pod(dict(body)))
        warnings.extend(admitted.warnings)
        _become(patch, admitted.pod)

    @kopf.on.mutate(*kinds.CHUNK, id="ping", operations=["CREATE"], registry=registry)
    async def ping(patch: kopf.Patch, **_: Any) -> None:
        patch.metadata.annotations[keys.PING] = __version__


def _become(patch: kopf.Patch, wanted: Json) -> None:
    patch.fns.append(lambda body: body.update(wanted))  # type: ignore[typeddict-item]


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        with metrics.admission():
            yield
    except UserError as error:
        raise kopf.AdmissionError(f"{error}.", code=400) from None
