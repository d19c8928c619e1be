"""A real kubelet, containerd and kube-proxy, with a root, namespaces and cgroups of their own."""

import asyncio
import os
import shutil
import socket
import stat
from pathlib import Path

import orjson

from a5_operator.agent.kubelet import sockets
from a5_operator.agent.kubelet.protocol import podresources_pb2 as pb
from a5_operator.agent.kubelet.protocol import podresources_pb2_grpc as rpc
from a5_operator.sandbox import waiting
from a5_operator.sandbox.processes import Child
from tests.nodes import images, machine
from tests.support.fake_host import FakeHost, Machine

BRIDGE = "nodes"
GATEWAY = "10.77.0.1"
CDI_DIRECTORY = "/var/run/cdi"
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
_NAMESPACES = {"mount": "mnt", "net": "net", "uts": "uts", "ipc": "ipc", "cgroup": "cgroup", "pid": "pid_for_children"}
# Linux leaves this major number to local use. With no driver behind it, an open that is allowed ends in ENXIO.
_NPU_MAJOR = 60
_CONTAINERD = f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.BASE}"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
enable_cdi = true
"""


async def run(*command):
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE, env=_ENVIRONMENT
    )
    output, errors = await process.communicate()
    assert process.returncode == 0, f"{' '.join(map(str, command))}: {errors.decode()}"
    return output.decode()


class Node:
    def __init__(self, index, directory, control_plane):
        self.name = f"node-{index}"
        self.address, self.pod_network = f"10.77.0.{10 + index}", f"10.78.{index}.0/24"
        self.host = FakeHost(directory / self.name)
        self.children = {}
        self._index = index
        self._control_plane = control_plane
        self._cgroups = machine.new_cgroup(f"{directory.name}/{self.name}")
        self._boots = 0
        self._peers = ()

    async def install(self):
        root = self.host.root
        await run("tar", "--extract", f"--file={images.node_root()}", f"--directory={root}")
        for program in ("kubelet", "kube-proxy"):
            shutil.copy(self._control_plane.programs / program, root / "usr/local/bin")
        (root / "dev/console").unlink()
        (root / "dev/kmsg").symlink_to("null")
        self.host.install_driver(glibc="2.38")
        self.host.plug(Machine(super_pod=(128, 1, self._index, 3, 1), server=self._index))
        self.host.write("/lib/route.conf", self.name)
        self.host.write("/var/lib/a5-operator/stand-in.txt", self.host.description.read_bytes())
        for device in root.glob("dev/davinci*"):
            minor = int(device.read_text() or 255)
            device.unlink()
            os.mknod(device, stat.S_IFCHR, os.makedev(_NPU_MAJOR, minor))
            device.chmod(0o666)
        self._configure()

    async def boot(self, peers):
        self._boots, self._peers = self._boots + 1, peers
        script = (Path(__file__).with_name("boot.sh"), self.host.root)
        lists = (" ".join(machine.own_cgroups()), " ".join(machine.KUBELET_SETTINGS))
        apart = ("unshare", *(f"--{name}" for name in _NAMESPACES), "--kill-child")
        init = self.children["init"] = Child(self._joined(*apart, *script, *lists), self._log("init"), _ENVIRONMENT)

        async def booted():
            assert init.running, init.tail()
            return "booted" in init.tail(1)

        await waiting.until(booted, f"{self.name} to boot")
        await self._check_masks()
        await self._connect(peers)
        self._start("containerd")
        await self.ctr("--connect-timeout=60s", "version")
        if self._boots == 1:
            for archive in (images.base(), images.product()):
                shutil.copy(archive, self.host.root / "tmp/image.tar")
                await self.ctr("images", "import", "/tmp/image.tar")
        self._start("kube-proxy", "--config=/etc/kubernetes/kube-proxy.json")
        self.start_kubelet()

    async def power_off(self):
        # Open sockets keep a network namespace alive, and its link would go on answering for this address.
        if self.name in dict(map(reversed, socket.if_nameindex())):
            await run("ip", "link", "delete", self.name)
        while self.children:
            await self.children.popitem()[1].stop()

        async def empty():
            return not any(file.read_text() for file in self._cgroups[0].rglob("cgroup.procs"))

        await waiting.until(empty, f"the processes of {self.name} to end")

    async def reboot(self):
        await self.power_off()
        machine.clear_cgroup(self._cgroups)  # A real reboot leaves none, and kubelet would look into each one.
        for file in self.share_mode_files():
            file.unlink()
        await self.boot(self._peers)

    def share_mode_files(self):
        """The stand-in driver has one for each NPU that is in share mode."""
        return sorted(self.host.root.glob("var/lib/a5-operator/stand-in.txt.shared-*"))

    def start_kubelet(self):
        files = ("--config=/etc/kubernetes/kubelet.json", "--kubeconfig=/etc/kubernetes/kubelet.conf")
        self._start("kubelet", *files, f"--node-ip={self.address}", "--v=2")

    async def stop_kubelet(self):
        await self.children.pop("kubelet").stop()

    async def ctr(self, *arguments):
        return await self.run("ctr", "--namespace=k8s.io", *arguments)

    async def run(self, *command):
        return await run(*self._inside(*command))

    async def pod_resources(self, namespace):
        """Kubelet's `List`: how many NPUs each container has, by pod."""
        ours = await self._listed(namespace)
        return {pod.name: {found.name: len(found.devices) for found in pod.containers} for pod in ours}

    async def claimed_devices(self, namespace):
        """Kubelet's `List`: the devices of each container's claims, by pod."""

        def devices(container):
            found = (each for claim in container.dynamic_resources for each in claim.claim_resources)
            return sorted(f"{each.driver_name}/{each.pool_name}/{each.device_name}" for each in found)

        ours = await self._listed(namespace)
        return {pod.name: {found.name: devices(found) for found in pod.containers} for pod in ours}

    async def cdi_files(self):
        return (await self.run("find", CDI_DIRECTORY, "-type", "f")).split()

    async def runtime_ids(self, namespace):
        """The sandboxes and containers that containerd has for the pods of a namespace."""
        selector = f'labels."io.kubernetes.pod.namespace"=={namespace}'
        return (await self.ctr("containers", "list", "--quiet", selector)).split()

    async def _listed(self, namespace):
        async with sockets.channel(self.host.root / "var/lib/kubelet/pod-resources" / sockets.KUBELET) as channel:
            answer = await rpc.PodResourcesListerStub(channel).List(pb.ListRequest(), timeout=5)
        return [pod for pod in answer.pods if pod.namespace == namespace]

    def _start(self, program, *arguments):
        self.children[program] = Child(self._inside(program, *arguments), self._log(program), _ENVIRONMENT)

    def _log(self, program):
        return self.host.root.with_name(f"{self.name}-{program}-{self._boots}.log")

    def _inside(self, *command):
        return self._joined("nsenter", *(f"--{flag}={self._namespace(flag)}" for flag in _NAMESPACES), *command)

    def _namespace(self, kind):
        init = self.children["init"]
        assert init.running, init.tail()
        return f"/proc/{init.pid}/ns/{_NAMESPACES[kind]}"

    def _joined(self, *command):
        script = 'while [ "$1" != -- ]; do echo 0 > "$1/cgroup.procs"; shift; done; shift; exec "$@"'
        return ["sh", "-ec", script, "join", *self._cgroups, "--", *command]

    async def _check_masks(self):
        files = [f"/proc/sys/{name}" for name in machine.KUBELET_SETTINGS]
        found = await self.run("stat", "--file-system", "--format=%T", *files)
        assert found.split() == ["tmpfs"] * len(files), "kubelet would change the machine's settings"

    async def _connect(self, peers):
        await run("ip", "link", "add", self.name, "type", "veth", "peer", "eth0", "netns", self._namespace("net"))
        await run("ip", "link", "set", self.name, "master", BRIDGE, "up")
        await run("ip", "route", "replace", self.pod_network, "via", self.address)
        # The same hardware address at each boot keeps the neighbours' caches right.
        steps = [f"link set eth0 address 02:00:00:00:00:{self._index + 1:02x} up", "link set lo up"]
        steps += [f"address add {self.address}/24 dev eth0", f"route add default via {GATEWAY}"]
        steps += [f"route add {peer.pod_network} via {peer.address}" for peer in peers if peer is not self]
        for step in steps:
            await self.run("ip", *step.split())

    def _configure(self):
        authority, write = self._control_plane.authority, self.host.write
        write("/etc/kubernetes/ca.crt", authority.certificate.read_bytes())
        for program, user, group in (
            ("kubelet", f"system:node:{self.name}", "system:nodes"),
            ("kube-proxy", "system:kube-proxy", "proxies"),
        ):
            identity = authority.issue(user, group, [self.address])
            write(f"/etc/kubernetes/{program}.crt", identity.certificate.read_bytes())
            write(f"/etc/kubernetes/{program}.key", identity.key.read_bytes())
            write(f"/etc/kubernetes/{program}.conf", orjson.dumps(self._kubeconfig(program)))
        write("/etc/hosts", "127.0.0.1 localhost\n")
        write("/etc/resolv.conf")
        write("/etc/containerd/config.toml", _CONTAINERD)
        write("/etc/cni/net.d/pods.conflist", orjson.dumps(self._cni()))
        write("/etc/kubernetes/kubelet.json", orjson.dumps(_KUBELET))
        write("/etc/kubernetes/kube-proxy.json", orjson.dumps(_KUBE_PROXY))

    def _kubeconfig(self, program):
        server = {"server": self._control_plane.url, "certificate-authority": "ca.crt"}
        return {
            "current-context": "node",
            "clusters": [{"name": "node", "cluster": server}],
            "users": [
                {"name": "node", "user": {"client-certificate": f"{program}.crt", "client-key": f"{program}.key"}}
            ],
            "contexts": [{"name": "node", "context": {"cluster": "node", "user": "node"}}],
        }

    def _cni(self):
        addresses = {"type": "host-local", "subnet": self.pod_network}
        bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True, "ipam": addresses}
        return {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}


_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"x509": {"clientCAFile": "ca.crt"}},
    "authorization": {"mode": "AlwaysAllow"},
    "tlsCertFile": "kubelet.crt",
    "tlsPrivateKeyFile": "kubelet.key",
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "resolvConf": "",
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "0%"},
    "nodeStatusUpdateFrequency": "2s",
}
# With these zeros kube-proxy sets nothing that is machine-wide.
_KUBE_PROXY = {
    "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
    "kind": "KubeProxyConfiguration",
    "clientConnection": {"kubeconfig": "/etc/kubernetes/kube-proxy.conf"},
    "mode": "iptables",
    "oomScoreAdj": 0,
    "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
}
