"""What kopf calls. Handlers record and return nothing: kopf would patch a result into the object's status."""

import asyncio
from typing import Any

import kopf

from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.kube.book import Book
from a5_operator.kube.login import Login
from a5_operator.workloads import admission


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


def register_book(
    registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings, book: Book[Any], relisted: asyncio.Event
) -> None:
    """`relisted` is set when kopf lists again, since it then never reports what was deleted meanwhile."""
    kind = book.query.kind
    if book.query.labels:
        settings.watching.label_selectors[kind.api_version, kind.plural] = book.query.labels

    @kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)
    async def record(event: kopf.RawEvent, **_: Any) -> None:
        body: Json = dict(event["object"])
        book.apply(event["type"], body)
        if event["type"] is None:
            relisted.set()


def register_webhooks(registry: kopf.OperatorRegistry) -> None:
    """A handler's id is its path in the chart's webhook configurations."""

    @kopf.on.validate("batch/v1", "jobs", id="check", operations=["CREATE"], registry=registry)
    async def check(body: kopf.Body, **_: Any) -> None:
        try:
            admission.check_job(dict(body))
        except UserError as error:
            raise kopf.AdmissionError(f"{error}.", code=400) from None

    @kopf.on.mutate("v1", "pods", id="gate", operations=["CREATE"], registry=registry)
    async def gate(body: kopf.Body, patch: kopf.Patch, warnings: list[str], **_: Any) -> None:
        try:
            admitted = admission.admit(dict(body))
        except UserError as error:
            raise kopf.AdmissionError(f"{error}.", code=400) from None
        warnings.extend(admitted.warnings)
        patch.fns.append(lambda pod: pod.update(admitted.pod))  # type: ignore[typeddict-item]
