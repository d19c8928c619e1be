"""Turns a container into a local command. There are no real mounts: paths are rewritten instead."""

import base64
import re
from dataclasses import dataclass
from pathlib import Path

from a5_operator.api.meta import Json
from a5_operator.errors import UserError
from a5_operator.kube.client import Client, ignoring
from a5_operator.kube.kinds import Kind
from a5_operator.sandbox import cdi
from a5_operator.sandbox.device_manager import Grant

_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][A-Za-z0-9_]*)\)")
_KEYED_FIELD = re.compile(r"metadata\.(labels|annotations)\['(.+)'\]")


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str]


async def make_volumes(client: Client, pod: Json, directory: Path, host: Path) -> dict[str, Path]:
    """Creates the pod's volumes, and returns their paths by name.

    A type that is not simulated becomes an empty directory.
    """
    paths = {}
    for volume in pod["spec"].get("volumes", ()):
        if "hostPath" in volume:
            path = paths[volume["name"]] = below(host, volume["hostPath"]["path"])
        else:
            path = paths[volume["name"]] = directory / "volumes" / volume["name"]
        path.mkdir(parents=True, exist_ok=True)
        if "secret" in volume:
            secret = await _required(client, "secrets", volume["secret"]["secretName"], pod)
            files = {name: base64.b64decode(text) for name, text in secret.get("data", {}).items()}
        elif "configMap" in volume:
            config: Json = {}
            with ignoring(*[404] * volume["configMap"].get("optional", False)):
                config = await _required(client, "configmaps", volume["configMap"]["name"], pod)
            files = {name: text.encode() for name, text in config.get("data", {}).items()}
        else:
            files = {}
        for name, data in files.items():
            (path / name).write_bytes(data)
    return paths


async def _required(client: Client, plural: str, name: str, pod: Json) -> Json:
    return await client.request("GET", Kind("v1", plural).path(pod["metadata"]["namespace"], name))


async def bound_token(client: Client, pod: Json) -> str:
    """Returns a token of the pod's service account that is bound to the pod, as kubelet would get it."""
    metadata = pod["metadata"]
    bound_to = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
    path = Kind("v1", "serviceaccounts").path(metadata["namespace"], pod["spec"]["serviceAccountName"], "token")
    request = {"spec": {"boundObjectRef": bound_to, "expirationSeconds": 30 * 24 * 3600}}
    return str((await client.request("POST", path, request))["status"]["token"])


def below(root: Path, path: str) -> Path:
    return root / path.lstrip("/")


def launch(
    pod: Json,
    container: Json,
    grant: Grant | None,
    injected: cdi.Edits,
    volumes: dict[str, Path],
    host: Path,
    base_env: dict[str, str],
) -> Launch:
    own = container.get("volumeMounts", ())
    mounts = {mount["mountPath"].rstrip("/"): volumes[mount["name"]] / mount.get("subPath", "") for mount in own}
    # As under containerd, the plugin's mounts win over the pod's own, and the pod's variables over the plugin's.
    mounts |= {mount.container_path: below(host, mount.host_path) for mount in (grant.edits.mounts if grant else ())}
    env = dict(grant.edits.envs) if grant else {}
    for variable in container.get("env", ()):
        if field := variable.get("valueFrom", {}).get("fieldRef"):
            env[variable["name"]] = _field(pod, field["fieldPath"])
        else:
            env[variable["name"]] = _expand(variable.get("value", ""), env)
    command = [_expand(word, env) for word in (*container.get("command", ()), *container.get("args", ()))]
    if not container.get("command"):
        raise UserError("the sandbox runs no images, so the container needs a command")
    # The runtime applies CDI's edits last. So they win over the pod's own, and `$(NAME)` does not see their variables.
    mounts |= injected.mounts
    env |= injected.env

    def mounted(text: str) -> str:
        flag, equals, value = text.partition("=") if text.startswith("--") else ("", "", text)
        points = [point for point in mounts if value == point or value.startswith(point + "/")]
        point = max(points, key=len, default=None)
        return text if point is None else f"{flag}{equals}{mounts[point]}{value.removeprefix(point)}"

    return Launch([mounted(word) for word in command], base_env | {name: mounted(text) for name, text in env.items()})


def _expand(text: str, env: dict[str, str]) -> str:
    return _REFERENCE.sub(lambda match: env.get(match[1], match[0]) if match[1] else "$", text)


def _field(pod: Json, path: str) -> str:
    if match := _KEYED_FIELD.fullmatch(path):
        return str(pod["metadata"].get(match[1], {}).get(match[2], ""))
    section, _, name = path.partition(".")
    return str(pod[section].get(name, ""))
