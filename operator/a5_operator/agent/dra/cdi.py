"""The CDI file of each prepared claim, from which the container runtime adds devices, mounts and variables."""

import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import orjson

from a5_operator.agent.files import write_atomically
from a5_operator.agent.prepare.edits import ContainerEdits
from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.fabric.ids import PhysicalId, device_name

# The oldest version that lets a name start with a digit, as a UID may. containerd 1.7.2 reads no newer one.
_VERSION = "0.5.0"
_MOUNT_OPTIONS = ("rbind", "rprivate", "ro")


def device_id(claim_uid: str, npu: PhysicalId) -> str:
    return f"{keys.CDI_KIND}={_name(claim_uid, npu)}"


def spec(claim_uid: str, edits: ContainerEdits, own_nodes: Mapping[PhysicalId, str | None]) -> Json:
    """`own_nodes` has each NPU's /dev/davinciN, or None for a simulated NPU.

    All else goes into the file's top edits, because the runtime does not merge the variables of several devices.
    """
    env = [f"{name}={value}" for name, value in edits.env.items()]
    mounts = [
        {"hostPath": source, "containerPath": path, "type": "bind", "options": _MOUNT_OPTIONS}
        for path, source in edits.mounts.items()
    ]
    common_nodes = [_device_node(path) for path in edits.device_nodes if path not in own_nodes.values()]
    # A device without edits would spoil the file, so a simulated one repeats the variables.
    devices = [
        {
            "name": _name(claim_uid, npu),
            "containerEdits": {"deviceNodes": [_device_node(path)]} if path else {"env": env},
        }
        for npu, path in sorted(own_nodes.items())
    ]
    return {
        "cdiVersion": _VERSION,
        "kind": keys.CDI_KIND,
        "containerEdits": {"env": env, "deviceNodes": common_nodes, "mounts": mounts},
        "devices": devices,
    }


def _name(claim_uid: str, npu: PhysicalId) -> str:
    """The claim's UID keeps a container of an earlier claim from resolving to this one's files."""
    return f"{claim_uid}-{device_name(npu)}"


def _device_node(path: str) -> Json:
    return {"path": path, "permissions": "rw"}


@dataclass(frozen=True)
class CdiDirectory:
    root: Path

    def write(self, claim_uid: str, content: Json) -> None:
        path, data = self._path(claim_uid), orjson.dumps(content, option=orjson.OPT_INDENT_2)
        # The runtime reads the whole directory again after each change.
        if not path.exists() or path.read_bytes() != data:
            write_atomically(path, [data])

    def has(self, claim_uid: str) -> bool:
        return self._path(claim_uid).exists()

    def remove(self, claim_uid: str) -> None:
        self._path(claim_uid).unlink(missing_ok=True)

    def _path(self, claim_uid: str) -> Path:
        return self.root / f"{keys.CDI_KIND.replace('/', '-')}_{urllib.parse.quote(claim_uid, safe='')}.json"
