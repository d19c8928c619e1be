"""The support archive, with secrets planted wherever a user could have left one."""

import io
import json
import tarfile

import pytest

from a5_operator.api import keys
from a5_operator.diagnosis.verdict import Verdict
from a5_operator.doctor import bundle, redaction
from a5_operator.doctor.facts import Source
from a5_operator.errors import UserError
from tests.support import manifests
from tests.support.installs import Install, own_pod, rank_table

SECRET = "hunter2"


def packed(it, logs=None):
    stream = io.BytesIO()
    bundle.write(stream, it.facts(), it.report(), logs or {})
    with tarfile.open(fileobj=io.BytesIO(stream.getvalue())) as archive:
        return {member.name: archive.extractfile(member).read().decode() for member in archive}


def leaky_pod():
    words = {"command": [SECRET], "args": [SECRET], "workingDir": SECRET, "env": [{"name": "KEY", "value": SECRET}]}
    words |= {"livenessProbe": {"exec": {"command": [SECRET]}}, "lifecycle": {"postStart": SECRET}, "future": SECRET}
    container = manifests.container(name="operator") | words
    spec = {"initContainers": [container], "ephemeralContainers": [container]}
    spec["volumes"] = [{"name": "data", "csi": {"volumeAttributes": {"pass": SECRET}}}]
    pod = manifests.pod_of(manifests.job(containers=[container], pod_spec=spec, annotations={keys.RACK_BLOCK: "16"}))
    pod["metadata"] |= {"namespace": "team", "uid": "leaky"}
    state = {"waiting": {"reason": "RunContainerError", "message": SECRET}, "terminated": {"message": SECRET}}
    pod["status"] = {"message": SECRET, "conditions": [{"type": "Mine", "message": SECRET}]}
    pod["status"]["containerStatuses"] = [{"name": "operator", "state": state, "lastState": state}]
    return pod


def test_no_planted_secret_is_saved_and_what_support_needs_is():
    it, verdict = Install(), str(Verdict(code="EI0002", reporter="train-0", evidence=f"it was {SECRET}"))
    table = rank_table("train", "Ready", "Published", holds=True)
    table["status"]["diagnosis"] = {"code": "EI0002", "message": verdict, "peerDevice": SECRET}
    table["status"]["plan"] = {"nodes": ["node-0000"], "labels": {"key": SECRET}}
    it[Source.RANK_TABLES].append(table)
    it[Source.JOB_PODS].append(leaky_pod())
    containers = it.deployment["spec"]["template"]["spec"]["containers"]
    containers[0] |= {"args": ["--bind-seconds=6"], "env": [{"name": "HTTPS_PROXY", "value": SECRET}]}
    containers.append({"name": "sidecar", "args": [SECRET]})
    for body in (body for bodies in it.objects.values() for body in bodies):
        body["metadata"].setdefault("labels", {})["mine"] = SECRET
        body["metadata"].setdefault("annotations", {})["kubectl.kubernetes.io/last-applied-configuration"] = SECRET
        body["metadata"]["managedFields"] = [SECRET]
    about = {"kind": "Pod", "name": "a5-operator-lookalike", "uid": "leaky"}
    for source in (Source.OWN_EVENTS, Source.JOB_EVENTS, Source.POD_EVENTS):
        it[source].extend(
            {"involvedObject": about, "reason": why, "message": SECRET} for why in ("Diagnosed", "Failed")
        )
    it[Source.JOB_EVENTS].append({"involvedObject": about, "reason": "Replanning", "message": "did not bind"})

    files = packed(it, {"operator-0.log": f"AscendJob a/b: Failed: {verdict}\nnext line\n"})

    assert [name for name, text in files.items() if SECRET in text] == []
    wanted = {
        "objects/labelled-pods.json": ['"a5-operator.io/rack-block": "16"', '"KEY"', "RunContainerError", '"csi"'],
        "objects/deployments.json": ["--bind-seconds=6"],
        "objects/ranktables.json": ["EI0002", "node-0000"],
        "objects/job-events.json": ["Diagnosed", "did not bind"],
        "objects/nodes.json": [Install().nodes[0]["metadata"]["labels"][keys.PRODUCT]],
        "logs/operator-0.log": ["EI0002", "\nnext line"],
    }
    assert [word for name, words in wanted.items() for word in words if word not in files[f"a5-doctor/{name}"]] == []
    saved = json.loads(files["a5-doctor/objects/npunodes.json"])["items"]
    assert [body["status"] for body in saved] == [body["status"] for body in it.npu_nodes]


@pytest.mark.parametrize(
    "text",
    [
        f"Authorization: Bearer {SECRET}{SECRET}",
        f"proxy http://me:{SECRET}@proxy:3128 refused",
        f"GET /x?access_token={SECRET}",
        f'body {{"password": "{SECRET}"}}',
        f"got eyJhbGci.{SECRET}.c2ln",
        f'spec.containers[0].env[0].name: Invalid value: "{SECRET}"',
        f'admission webhook "theirs" denied the request: env has {SECRET}',
        f"The log says: {SECRET}",
        f"-----BEGIN EC PRIVATE KEY-----\n{SECRET}\n-----END EC PRIVATE KEY-----",
    ],
)
def test_logs_lose_credentials_and_quotes_and_keep_their_form(text):
    assert SECRET not in redaction.scrubbed_log(text)
    record = json.loads(redaction.scrubbed_log(json.dumps({"message": text, "level": "INFO"})))
    assert (SECRET in record["message"], redaction.OMITTED in record["message"], record["level"]) == (
        False,
        True,
        "INFO",
    )


def test_a_name_cannot_leave_its_directory():
    assert "a5-doctor/logs/..%2F..%2Fx.log" in packed(Install(), {"../../x.log": ""})


def test_logs_are_bounded_and_start_with_the_troubled():
    it = Install()
    it[Source.OWN_PODS].extend(own_pod(f"a-{number}", "agent", f"other-{number}") for number in range(50))
    it.nodes[2]["status"]["allocatable"][keys.RESOURCE] = "0"
    names = [pod["metadata"]["name"] for pod in bundle.logged_pods(it.facts(), it.report())]
    assert (names[:3], len(names)) == (["operator-0", "operator-1", "agent-2"], bundle.MAX_LOGGED_PODS)


def test_the_file_is_private_and_new_and_is_not_left_after_a_failure(tmp_path):
    path, link = tmp_path / "a.tar.gz", tmp_path / "link"
    link.symlink_to(path)
    with pytest.raises(UserError, match="no cluster"), bundle.created(path):
        raise UserError("no cluster")
    with pytest.raises(UserError, match="exists"), bundle.created(link):
        pass
    with bundle.created(path) as stream:
        stream.write(b"first")
    with pytest.raises(UserError, match="exists"), bundle.created(path):
        pass
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"first", 0o600)
