"""The commands that the chart runs."""

import datetime
import gc
from pathlib import Path
from typing import Annotated

import typer

from a5_operator.cli import common, logs
from a5_operator.errors import UserError


def operator(
    certificates: Annotated[
        Path,
        typer.Option(
            exists=True, help="The directory of the webhook's tls.crt and tls.key. With --pod, one to write to."
        ),
    ],
    address: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    webhook_port: Annotated[int, typer.Option(min=1, max=65535, help="The port of the webhook.")] = 9443,
    health_port: Annotated[int, typer.Option(min=1, max=65535, help="The port for probes and metrics.")] = 8080,
    bind_seconds: Annotated[int, typer.Option(min=1, help="How long a pinned pod may take to bind.")] = 60,
    node_lost_seconds: Annotated[int, typer.Option(min=0, help="How long a node may be NotReady.")] = 30,
    max_failed_percent: Annotated[
        int, typer.Option(min=0, max=100, help="Repairs pause when more than this percentage of nodes has failed.")
    ] = 10,
    spare_nodes: Annotated[int, typer.Option(min=0, help="How many nodes in each rack are kept free for repairs.")] = 0,
    reservation_seconds: Annotated[
        int, typer.Option(min=0, max=31_536_000, help="How long nodes are reserved behind a running job. 0 for never.")
    ] = 600,
    preemption: Annotated[bool, typer.Option(help="Let jobs preempt running jobs of lower priority.")] = False,
    probe_seconds: Annotated[float, typer.Option(min=0, help="The period of network probes. 0 for none.")] = 0,
    mindcluster: Annotated[bool, typer.Option(help="Fill MindCluster's rings-config ConfigMaps.")] = False,
    replace_volcano: Annotated[bool, typer.Option(help="Give Volcano's pods to the default scheduler.")] = False,
    ascend_job: Annotated[bool, typer.Option(help="Run AscendJobs.")] = False,
    dra: Annotated[bool, typer.Option(help="Manage pods that ask for NPUs with a ResourceClaim.")] = False,
    pod: Annotated[
        str, typer.Option(help="This replica's pod. Turns on leader election and automatic certificates.")
    ] = "",
    namespace: Annotated[str, typer.Option(help="That pod's namespace.")] = "",
    lease_seconds: Annotated[
        int, typer.Option(min=3, help="How long the Lease lasts if the leader does not renew it.")
    ] = 15,
    certificate_days: Annotated[
        float, typer.Option(min=0.0001, max=3650, help="How many days a certificate is valid.")
    ] = 365,
    certificate_secret: Annotated[
        str, typer.Option(help="With --pod, serve the certificate in this TLS Secret, and issue none.")
    ] = "",
    log_format: logs.FormatOption = common.Format.TEXT,
    log_level: logs.LevelOption = logs.Level.INFO,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
) -> None:
    """Run the operator and its webhook."""
    from a5_operator.cli import running
    from a5_operator.controller import main, manager
    from a5_operator.kube import login
    from a5_operator.kube.client import Client
    from a5_operator.lifecycle.state import Limits

    async def run() -> None:
        async with Client(await login.find(kubeconfig, context)) as client:
            listener = main.Listener(address, webhook_port, health_port, certificates)
            limits = Limits(bind_seconds, node_lost_seconds, max_failed_percent, reservation_seconds)
            options = manager.Options(
                limits, spare_nodes, probe_seconds, mindcluster, replace_volcano, ascend_job, preemption, dra
            )
            life = datetime.timedelta(days=certificate_days)
            replica = main.Replica(namespace, pod, lease_seconds, life, certificate_secret)
            await main.run(client, listener, options, replica if pod else None)

    if bool(pod) != bool(namespace):
        raise UserError("--pod and --namespace go together")
    if certificate_secret and not pod:
        raise UserError("--certificate-secret needs --pod and --namespace")
    logs.start(log_format, log_level, process="operator")
    running.until_signalled(run())


def agent(
    node: Annotated[str, typer.Option(help="The name of this node.")],
    config: Annotated[str, typer.Option(metavar="FILE", help="The settings, as the chart writes them.")],
    host_root: Annotated[Path, typer.Option(exists=True, help="Where the node's root directory is mounted.")],
    device_plugins: Annotated[Path, typer.Option(exists=True, help="Where kubelet's device-plugins is mounted.")],
    pod_resources: Annotated[Path, typer.Option(exists=True, help="Where kubelet's pod-resources is mounted.")],
    state: Annotated[Path, typer.Option(exists=True, help="Where the settings' stateDirectory is mounted.")],
    plugins_registry: Annotated[
        Path | None, typer.Option(exists=True, help="For DRA, where kubelet's plugins_registry is mounted.")
    ] = None,
    cdi: Annotated[Path | None, typer.Option(exists=True, help="For DRA, where the CDI directory is mounted.")] = None,
    address: Annotated[str, typer.Option(help="The address of the settings' metricsPort.")] = "127.0.0.1",
    heartbeat_seconds: Annotated[
        int, typer.Option(min=0, max=3600, help="How often to renew a Lease in the pod's namespace. 0 for never.")
    ] = 0,
    log_format: logs.FormatOption = common.Format.TEXT,
    log_level: logs.LevelOption = logs.Level.INFO,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
) -> None:
    """Run a node's agent: the device plugin, which also delivers tables."""
    gc.disable()  # The modules that are imported next are never freed, so the garbage collector need never scan them.
    from a5_operator import documents
    from a5_operator.agent.config import Config
    from a5_operator.agent.main import Agent, Mounts
    from a5_operator.cli import running
    from a5_operator.kube import login
    from a5_operator.kube.client import Client

    gc.freeze()
    gc.enable()
    with common.about(config):
        settings = documents.load_one(Config, common.read(config))
    if settings.dra and not (plugins_registry and cdi):
        raise UserError(f"{config} turns DRA on, which needs --plugins-registry and --cdi")

    async def run() -> None:
        async with Client(await login.find(kubeconfig, context)) as client:
            mounts = Mounts(host_root, device_plugins, pod_resources, state, plugins_registry, cdi)
            await Agent(node, settings, mounts, client, heartbeat_seconds).run(address)

    logs.start(log_format, log_level, process="agent", node=node)
    running.until_signalled(run())


def await_webhook(
    namespace: Annotated[str, typer.Option(help="The operator's namespace.")],
    seconds: Annotated[int, typer.Option(min=1, help="How long to wait.")] = 240,
    kubeconfig: common.Kubeconfig = None,
    context: common.Context = None,
) -> None:
    """Wait until the API server reaches the webhook."""
    from a5_operator.cli import running
    from a5_operator.kube import login, ping
    from a5_operator.kube.client import Client

    async def run() -> None:
        async with Client(await login.find(kubeconfig, context)) as client:
            await ping.until_answered(client, namespace, seconds)

    running.until_signalled(run())
