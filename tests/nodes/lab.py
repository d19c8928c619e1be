"""One test's namespace on the real nodes. It enforces the `restricted` Pod Security level."""

import contextlib
import json

from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.kube import kinds
from a5_operator.kube.client import Query
from tests.nodes import images
from tests.nodes.cluster import is_ready
from tests.support import manifests
from tests.support.lab import NAMESPACES, Lab

USER = 1000
_RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": USER,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
_OPENING = f"""\
try:
    table = open("{keys.TABLE_DIRECTORY}/{keys.TABLE_FILE_NAME}").read()
except FileNotFoundError:
    table = None
"""
_REPORT = """\
import ctypes, errno, glob, json, os, signal, stat, sys

def outcome(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return errno.errorcode.get(error.errno, str(error))
    return "ok"

paths = [os.environ.get("RANK_TABLE_FILE", ""), "/etc/hccl_rootinfo.json", "%s"]
print(json.dumps({
    "table": table,
    "user": os.getuid(),
    "env": dict(os.environ),
    "modes": {path: stat.filemode(os.lstat(path).st_mode) for path in paths if os.path.lexists(path)},
    "devices": {path: outcome(os.open, path, os.O_RDWR) for path in glob.glob("/dev/davinci*")},
    "minors": sorted(os.minor(os.stat(path).st_rdev) for path in glob.glob("/dev/davinci[0-9]*")),
    "urma_init": ctypes.CDLL("liburma.so.0").urma_init(None) if os.path.exists("/usr/lib/liburma.so.0") else None,
    "routes": os.path.exists("/lib/route.conf") and open("/lib/route.conf").read(),
    "library": outcome(ctypes.CDLL, "libdcmi.so"),
    "write": outcome(open, paths[-1] + "/mine", "w"),
}), flush=True)
if "stubborn" not in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
if "stay" in sys.argv:
    signal.pause()
"""


def reader(npus=8, name="train", manner=("stay",), **fields):
    """Reads the table in its first instruction, and reports all that it was given."""
    command = ["python3", "-S", "-c", _OPENING + _REPORT % keys.TABLE_DIRECTORY, *manner]
    fields |= {"image": images.BASE, "imagePullPolicy": "Never", "securityContext": _RESTRICTED}
    return manifests.container(npus, name, command, **fields)


class NodeLab(Lab):
    @property
    def node(self):
        """The node of a test that runs side by side with another."""
        (node,) = self.sandbox.nodes
        return node

    @property
    def node_selector(self):
        return {"kubernetes.io/hostname": self.node.name} if len(self.sandbox.nodes) == 1 else {}

    async def __aenter__(self):
        await super().__aenter__()
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        await self.client.patch(NAMESPACES.path(name=self.namespace), {"metadata": {"labels": labels}})
        return self

    async def __aexit__(self, *_):
        await self.kubectl("delete", "deployments,jobs,pods", "--all", "--grace-period=1", "--wait=false")

        async def gone():
            return not await self.client.items(Query(kinds.POD, self.namespace))

        await self.until(gone, "the test's pods to end")

    async def until(self, probe, what, seconds=60):
        try:
            return await super().until(probe, what, seconds)
        except UserError as error:
            pods = await self.client.items(Query(kinds.POD, self.namespace))
            statuses = [f"{pod['metadata']['name']}: {json.dumps(pod['status'])}" for pod in pods]
            raise UserError("\n".join([str(error), *statuses])) from None

    async def submit(self, name="train", pod_spec=None, containers=None, **options):
        pod_spec = {"nodeSelector": self.node_selector, **(pod_spec or {})}
        return await super().submit(name, pod_spec, containers or [reader()], **options)

    async def scheduled(self, name, *containers, **spec):
        """An unlabelled pod that goes through the scheduler, which alone allocates claims."""
        spec = {"containers": containers, "terminationGracePeriodSeconds": 1, **spec}
        metadata = {"namespace": self.namespace, "name": name}
        await self.client.create(kinds.POD, {"metadata": metadata, "spec": {"nodeSelector": self.node_selector} | spec})

    async def unlabelled(self, name, node, *containers, **spec):
        spec = {"nodeName": node.name, "containers": containers, "terminationGracePeriodSeconds": 1, **spec}
        await self.client.create(kinds.POD, {"metadata": {"namespace": self.namespace, "name": name}, "spec": spec})

    async def status(self, name):
        return (await self.client.get(kinds.POD, name, self.namespace))["status"]

    async def until_status(self, name, *words):
        """Waits until the pod's status has all these words."""

        async def probe():
            status = await self.status(name)
            return all(word in json.dumps(status) for word in words) and status

        return await self.until(probe, f"pod {name} to show {words}")

    async def report(self, name, container="train", restarts=0, seconds=60):
        async def probe():
            status = await self.status(name)
            found = status.get("containerStatuses", []) + status.get("initContainerStatuses", [])
            if any(
                (c["name"], c["restartCount"]) == (container, restarts) and "waiting" not in c["state"] for c in found
            ):
                log = self.client.stream(kinds.POD.path(self.namespace, name, "log"), {"container": container})
                text = b"".join([data async for data in log])
                return text.endswith(b"\n") and json.loads(text)
            return None

        return await self.until(probe, f"container {container} of pod {name} to report", seconds)

    async def containers(self, job="train"):
        """What changes if any pod or container of the job starts again."""
        statuses = {pod.uid: await self.status(pod.name) for pod in await self.pods(job)}
        return {
            uid: [(found.get("containerID"), found["state"]) for found in status["containerStatuses"]]
            for uid, status in statuses.items()
        }

    async def table_now(self, pod):
        return await self.kubectl("exec", pod.name, "--", "sh", "-c", 'cat "$RANK_TABLE_FILE"')

    def node_of(self, pod):
        return next(node for node in self.sandbox.nodes if node.name == pod.node)

    async def container_id(self, name):
        return (await self.status(name))["containerStatuses"][0]["containerID"].removeprefix("containerd://")

    async def crash(self, pod):
        await self.kill(self.node_of(pod), pod.name)

    async def kill(self, node, name):
        await node.ctr("tasks", "kill", "--signal=KILL", await self.container_id(name))

    async def event(self, name, reason, words=""):
        """Waits for an Event of this pod."""

        async def probe():
            query = Query(kinds.EVENT, self.namespace, fields=f"involvedObject.name={name},reason={reason}")
            return next((event for event in await self.client.items(query) if words in event["message"]), None)

        return await self.until(probe, f"pod {name} to have the Event {reason} {words}", 90)

    async def until_gone(self, name, seconds=60):
        async def probe():
            return await self.client.get(kinds.POD, name, self.namespace) is None

        await self.until(probe, f"pod {name} to go", seconds)

    async def until_npus(self, node, count):
        async def probe():
            return await self.sandbox.npus(node) == count

        await self.until(probe, f"{node.name} to offer {count} NPUs")

    async def restart_kubelet(self, node):
        """Returns once the new one has admitted its pods again, which a pod without NPUs shows by starting."""
        await node.stop_kubelet()
        node.start_kubelet()
        await self.unlabelled("witness", node, reader(0))
        await self.report("witness")
        await self.kubectl("delete", "pod", "witness")

    @contextlib.asynccontextmanager
    async def without_agent(self, node):
        """A node's ResourceSlice outlasts its agent for a while, so only the device plugin's offer is waited for."""

        async def gone():
            return not await self.sandbox.agents(node) and not await self.sandbox.allocatable(node)

        async def back():
            return any(map(is_ready, await self.sandbox.agents(node)))

        await self.kubectl("label", "node", node.name, f"{keys.GROUP}/paused=true")
        try:
            await self.until(gone, "the agent to stop")
            yield
        finally:
            await self.kubectl("label", "node", node.name, f"{keys.GROUP}/paused-")
        await self.until(back, "the agent to return")
        await self.until_npus(node, 8)
