"""Runs the manager and the webhooks under kopf. Every replica serves the webhooks, and the leader does the rest."""

import asyncio
import datetime
import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kopf

from a5_operator.api import keys
from a5_operator.controller import kopf_session, metrics
from a5_operator.controller.manager import Manager, Options
from a5_operator.controller.webhook import server, workloads
from a5_operator.controller.webhook.advice import Advisor
from a5_operator.controller.webhook.certificates import CertRotator, CertSource, CertWatcher
from a5_operator.controller.webhook.pods import PodHooks
from a5_operator.kube import probes
from a5_operator.kube.client import Client
from a5_operator.kube.election import Lease
from a5_operator.kube.informer import Key


@dataclass(frozen=True)
class Listener:
    address: str
    webhook_port: int
    health_port: int
    certificates: Path


@dataclass(frozen=True)
class Replica:
    """An operator in the chart's Deployment. Any other runs alone, and is given its certificate."""

    namespace: str
    pod: str
    lease_seconds: int
    certificate_life: datetime.timedelta
    certificate_secret: str = ""
    """The Secret that cert-manager fills. Without one, the operator issues its own certificates."""


async def run(client: Client, listener: Listener, options: Options, replica: Replica | None) -> None:
    # The caches hold no cycles, and by default the collector would walk them again and again.
    gc.freeze()
    gc.set_threshold(50_000, 10, 100)
    manager = Manager(client, options)
    lease = certs = None
    if replica:
        lease = Lease(client, replica.namespace, keys.OPERATOR, replica.pod, replica.lease_seconds)
        certs = _cert_source(client, replica, listener.certificates)
    hooks = PodHooks(client, manager.workloads, manager.quotas, options.replace_volcano)
    advisor = Advisor(client, manager.workloads.claim_templates, options.mindcluster, options.replace_volcano)
    webhook = server.Server(listener.address, listener.webhook_port, certs or listener.certificates, hooks, advisor)
    metrics.REGISTRY.register(metrics.Gauges(lambda: manager.cache, lambda: certs.serving if certs else None))

    registry = kopf.OperatorRegistry()
    kopf_session.register_login(registry, client.login)
    workloads.register_webhooks(registry, manager.workloads.claim_templates)
    running: list[asyncio.Task[None]] = []

    async def stop(**_: Any) -> None:
        """Hands the Lease over at once. kopf would otherwise wait for our tasks in vain."""
        for task in running:
            task.cancel()
        await asyncio.wait(running)

    def ready() -> str | None:
        return None if webhook.listening else "the webhook is not listening"

    kopf.on.cleanup(registry=registry)(stop)
    serving = probes.serve(listener.address, listener.health_port, metrics.REGISTRY, lambda: None, ready)
    async with serving, asyncio.TaskGroup() as tasks:
        running.append(tasks.create_task(manager.run(lease)))
        if certs:
            running.append(tasks.create_task(certs.run()))
            await certs.ready.wait()
        await kopf.operator(registry=registry, settings=_settings(webhook), standalone=True, clusterwide=True)
        await stop()


def _cert_source(client: Client, replica: Replica, directory: Path) -> CertSource:
    if replica.certificate_secret:
        return CertWatcher(client, Key(replica.namespace, replica.certificate_secret), directory)
    return CertRotator(client, replica.namespace, directory, replica.certificate_life)


def _settings(webhook: kopf.WebhookServer) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.admission.server = webhook
    return settings
