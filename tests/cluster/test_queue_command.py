"""`a5ctl queue`, with the real API server's priorities and RBAC."""

import asyncio
import json

from a5_operator.kube.kinds import Kind
from tests.support import cli
from tests.support.side_by_side import side_by_side


@side_by_side
async def test_a_viewer_of_one_namespace_sees_its_queue(lab, tmp_path):
    classes = Kind("scheduling.k8s.io/v1", "priorityclasses")
    await lab.client.create(classes, {"metadata": {"name": lab.namespace}, "value": 9})
    await lab.kubectl("create", "rolebinding", "viewer", "--clusterrole=view", f"--user={lab.namespace}")
    for name, pod_spec in (("older", {}), ("urgent", {"priorityClassName": lab.namespace})):
        await lab.submit(name, pod_spec=pod_spec)
        await lab.table(name, "WaitingForCapacity")
    plane = lab.sandbox.control_plane
    certificate, key = plane.authority.issue(lab.namespace)
    user = {"client-certificate": str(certificate), "client-key": str(key)}
    plane.write_kubeconfig(tmp_path / "config", user, lab.namespace)

    done = await asyncio.to_thread(cli.a5ctl, "queue", "-o", "json", "--kubeconfig", tmp_path / "config")
    jobs = [(job["position"], job["job"], job["priority"], job["npus"]) for job in json.loads(done.stdout)["jobs"]]
    assert jobs == [(1, "urgent", 9, 16), (2, "older", 0, 16)]
    assert f"positions count only jobs in {lab.namespace}" in done.stderr
