"""The sandbox's runtime refuses the CDI files that a real one refuses."""

import json

import pytest

from a5_operator.sandbox import cdi, launch

KIND = "example.com/device"
DEVICE = {"name": "one", "containerEdits": {"env": ["ONE=1"]}}
MOUNT = {"hostPath": "/table", "containerPath": "/config", "options": ["rbind", "ro"]}


def write(host, path="var/run/cdi/a.json", **fields):
    (host / path).parent.mkdir(parents=True, exist_ok=True)
    (host / path).write_text(json.dumps({"cdiVersion": "0.5.0", "kind": KIND, "devices": [DEVICE]} | fields))


def test_edits_come_last_and_only_from_the_devices_that_are_named(tmp_path):
    (tmp_path / "table").mkdir()
    other = {"name": "two", "containerEdits": {"env": ["TWO=2"]}}
    write(tmp_path, devices=[DEVICE, other], containerEdits={"env": ["ONE=0", "TOP=a=b"], "mounts": [MOUNT]})
    container = {
        "command": ["cat", "/config/hccl.json", "$(TOP)"],
        "env": [{"name": "ONE", "value": "the pod's"}],
        "volumeMounts": [{"name": "own", "mountPath": "/config"}],
    }
    edits = cdi.resolve([f"{KIND}=one"], tmp_path)
    started = launch.launch({}, container, None, edits, {"own": tmp_path / "own"}, tmp_path, {})
    assert started == launch.Launch(["cat", f"{tmp_path}/table/hccl.json", "$(TOP)"], {"ONE": "1", "TOP": "a=b"})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"cdiVersion": "1.0.0"}, "cdiVersion"),
        ({"owner": "us"}, "owner"),
        ({"devices": [DEVICE, {"name": "two", "containerEdits": {"env": []}}]}, "device two has no edits"),
        ({"devices": [DEVICE, DEVICE]}, "two devices have one name"),
        ({"devices": [DEVICE, DEVICE | {"name": "2"}], "cdiVersion": "0.4.0"}, "at least 0.5.0"),
        ({"annotations": {"a": "b"}}, "at least 0.6.0"),
        ({"containerEdits": {"env": ["NAME"]}}, r"env\[0\]"),
        ({"containerEdits": {"mounts": [MOUNT]}}, "stat /table: no such file"),
        ({"containerEdits": {"mounts": [MOUNT | {"options": ["ro"]}]}}, "only bind mounts"),
        ({"containerEdits": {"deviceNodes": [{"path": "/dev/davinci0"}]}}, "stat /dev/davinci0"),
    ],
)
def test_one_flaw_fails_the_container(tmp_path, fields, words):
    write(tmp_path, **fields)
    with pytest.raises(cdi.CDIError, match=words):
        cdi.resolve([f"{KIND}=one"], tmp_path)


def test_the_second_directory_wins_and_a_name_in_two_of_its_files_is_in_neither(tmp_path):
    write(tmp_path, "etc/cdi/a.json", containerEdits={"env": ["FROM=etc"]})
    write(tmp_path, "var/run/cdi/a.json.new")
    assert cdi.resolve([f"{KIND}=one"], tmp_path).env == {"FROM": "etc", "ONE": "1"}
    write(tmp_path)
    assert cdi.resolve([f"{KIND}=one"], tmp_path).env == {"ONE": "1"}
    write(tmp_path, "var/run/cdi/.temporary.json")
    with pytest.raises(cdi.CDIError, match=f"unresolvable CDI devices {KIND}=one; 2 files"):
        cdi.resolve([f"{KIND}=one"], tmp_path)
