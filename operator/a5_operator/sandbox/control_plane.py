"""etcd, the API server, the controller manager and the scheduler, on loopback."""

import contextlib
import ipaddress
import os
import random
import socket
from collections.abc import Sequence
from pathlib import Path

import orjson

from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.kube.client import Client
from a5_operator.sandbox import waiting
from a5_operator.sandbox.pki import LOOPBACK, Authority
from a5_operator.sandbox.processes import Child

# The node lifecycle controller is left out because our nodes send no heartbeats, and the endpoints controller because
# an endpoint may not be a loopback address.
_CONTROLLERS = (
    "job,deployment,replicaset,daemonset,statefulset,garbagecollector,podgc,namespace,serviceaccount,"
    "ttl-after-finished,clusterrole-aggregation,resourcequota,disruption,persistentvolume-binder,pvc-protection,"
    "pv-protection,ephemeral-volume,resourceclaim-controller"
)
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived", "ResponseStarted"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts:a5-operator"]}],
}
_CLIENT_RATE = ("--kube-api-qps=1000", "--kube-api-burst=2000")


class ControlPlane:
    def __init__(
        self, directory: Path, programs: Path, cleanup: contextlib.AsyncExitStack, feature_gates: Sequence[str] = ()
    ) -> None:
        self.authority = Authority(directory / "pki")
        self.programs = programs
        # Services and pods get loopback addresses too, so that nothing can dial beyond this machine.
        network = ipaddress.IPv4Network(f"127.{random.randrange(16, 255)}.0.0/16")
        self._services, self.pod_network = network.subnets()
        self._directory = directory
        self._cleanup = cleanup
        self._feature_gates = [f"--feature-gates={gate}=true" for gate in feature_gates]
        self._children: dict[str, Child] = {}
        self._arguments: dict[str, tuple[str, ...]] = {}
        self._etcd_port, self._etcd_peer_port, self._port = _free_ports(3)
        self._admin = self.authority.issue("admin", "system:masters")
        self.kubeconfig = directory / "kubeconfig"
        self.audit_log = directory / "audit.jsonl"
        """The audit log has every request that the chart's service accounts make."""
        user = {"client-certificate": str(self._admin.certificate), "client-key": str(self._admin.key)}
        self.write_kubeconfig(self.kubeconfig, user)

    def write_kubeconfig(self, path: Path, user: Json, namespace: str = "default") -> None:
        server = {
            "server": f"https://{LOOPBACK}:{self._port}",
            "certificate-authority": str(self.authority.certificate),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": server}],
            "users": [{"name": "user", "user": user}],
            "contexts": [
                {"name": "sandbox", "context": {"cluster": "sandbox", "user": "user", "namespace": namespace}}
            ],
        }
        path.write_bytes(orjson.dumps(config))

    async def start_api(self, client: Client) -> None:
        server, ca = self.authority.issue("server"), self.authority.certificate
        etcd, peer = (f"https://{LOOPBACK}:{port}" for port in (self._etcd_port, self._etcd_peer_port))
        tls = (f"cert-file={server.certificate}", f"key-file={server.key}", f"trusted-ca-file={ca}", "client-cert-auth")
        self._start(
            "etcd",
            f"--data-dir={self._directory / 'etcd'}",
            *(f"--{flag}={etcd}" for flag in ("listen-client-urls", "advertise-client-urls")),
            *(f"--{flag}={peer}" for flag in ("listen-peer-urls", "initial-advertise-peer-urls")),
            f"--initial-cluster=default={peer}",
            *(f"--{side}{flag}" for side in ("", "peer-") for flag in tls),
            "--unsafe-no-fsync",
            "--election-timeout=500",
        )
        await waiting.until(lambda: self._listening(self._etcd_port), "etcd")
        signer = self.authority.issue("service-accounts")
        (self._directory / "audit.json").write_bytes(orjson.dumps(_AUDIT_POLICY))
        self._start(
            "kube-apiserver",
            *(f"--etcd-servers={etcd}", f"--etcd-cafile={ca}"),
            *(f"--etcd-certfile={server.certificate}", f"--etcd-keyfile={server.key}"),
            *(f"--bind-address={LOOPBACK}", f"--advertise-address={LOOPBACK}", f"--secure-port={self._port}"),
            *(f"--tls-cert-file={server.certificate}", f"--tls-private-key-file={server.key}"),
            f"--client-ca-file={ca}",
            "--anonymous-auth=false",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--disable-admission-plugins=TaintNodesByCondition",
            "--allow-privileged",
            *self._feature_gates,
            *(f"--audit-policy-file={self._directory / 'audit.json'}", f"--audit-log-path={self.audit_log}"),
            "--service-account-issuer=a5-operator-sandbox",
            f"--service-account-key-file={signer.key}",
            f"--service-account-signing-key-file={signer.key}",
            f"--service-cluster-ip-range={self._services}",
            "--endpoint-reconciler-type=none",
            *(f"--kubelet-client-certificate={server.certificate}", f"--kubelet-client-key={server.key}"),
            *(f"--kubelet-certificate-authority={ca}", "--kubelet-preferred-address-types=InternalIP"),
        )
        await self._until_serving(client)

    async def restart_api(self, client: Client) -> None:
        """Restarts everything but etcd.

        Controllers that kept running would back off from the new server for up to a minute.
        """
        for program in ("kube-apiserver", "kube-controller-manager", "kube-scheduler"):
            await self._children.pop(program).stop()
        self._start("kube-apiserver", *self._arguments["kube-apiserver"])
        await self._until_serving(client)
        self.start_controllers()

    async def _until_serving(self, client: Client) -> None:
        async def ready() -> bool:
            self.check()
            return await client.text("/readyz") == "ok"

        await waiting.until(ready, "the API server")

    def start_controllers(self) -> None:
        common = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0", *_CLIENT_RATE]
        common += self._feature_gates
        # Each controller has its own account, as in a real cluster. An administrator would pass every policy of ours.
        accounts = "--use-service-account-credentials"
        self._start("kube-controller-manager", *common, accounts, f"--controllers={_CONTROLLERS}")
        self._start("kube-scheduler", *common)

    async def run(self, program: str, *arguments: str | Path) -> str:
        """Runs helm or kubectl against this cluster, and returns what it printed."""
        log = self._directory / f"{program}-{random.getrandbits(32):x}.log"
        child = Child([self.programs / program, *arguments], log, self._environment)
        try:
            if await child.wait() != 0:
                raise UserError(f"{program} failed:\n{child.tail()}")
            return log.read_text(errors="replace")
        finally:
            await child.stop()

    def check(self) -> None:
        for name, child in self._children.items():
            if not child.running:
                raise UserError(f"the sandbox's {name} has stopped:\n{child.tail()}")

    @property
    def _environment(self) -> dict[str, str]:
        # Nothing is inherited from the user, such as a proxy, a real cluster's kubeconfig or a Helm plugin.
        return {
            "HOME": str(self._directory),
            "KUBECONFIG": str(self.kubeconfig),
            "PATH": os.defpath,
            "ETCD_UNSUPPORTED_ARCH": "arm64",
            "GOGC": "200",  # This trades memory for CPU time, which a sandbox has less of.
        }

    def _start(self, program: str, *arguments: str) -> None:
        child = Child([self.programs / program, *arguments], self._directory / f"{program}.log", self._environment)
        self._children[program], self._arguments[program] = child, arguments
        self._cleanup.push_async_callback(child.stop)

    async def _listening(self, port: int) -> bool:
        self.check()
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
