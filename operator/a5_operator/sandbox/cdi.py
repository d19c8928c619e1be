"""The container runtime's side of the Container Device Interface. It is as strict as containerd 2.0."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import pydantic
from pydantic import Field
from pydantic.alias_generators import to_camel

from a5_operator import documents
from a5_operator.errors import UserError

RUNTIME = "containerd://2.0.5"
"""What a simulated Node reports as its containerRuntimeVersion."""
_DIRECTORIES = ("etc/cdi", "var/run/cdi")
"""A name in the second wins over the same name in the first."""
_Path = Annotated[str, Field(min_length=1)]


class CDIError(UserError):
    pass


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, alias_generator=to_camel, defer_build=True)


class _DeviceNode(_Strict):
    path: _Path
    host_path: str = ""
    type: Literal["", "b", "c", "u", "p"] = ""
    major: int = 0
    minor: int = 0
    file_mode: int = 0
    permissions: str = Field("", pattern="^[rwm]*$")
    uid: int = 0
    gid: int = 0


class _Mount(_Strict):
    host_path: _Path
    container_path: _Path
    type: str = ""
    options: list[str] = []


class _ContainerEdits(_Strict):
    """The sandbox runs no hooks, so it takes them for an unknown field."""

    env: list[Annotated[str, Field(pattern="^[^=]+=")]] = []
    device_nodes: list[_DeviceNode] = []
    mounts: list[_Mount] = []


class _Device(_Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9_.:-]*[A-Za-z0-9])?$")
    container_edits: _ContainerEdits


class _Spec(_Strict):
    cdi_version: Literal["0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0"]
    kind: str = Field(pattern=r"^[A-Za-z][A-Za-z0-9_.-]*/[A-Za-z][A-Za-z0-9_.-]*$")
    annotations: dict[str, str] = {}
    container_edits: _ContainerEdits = Field(default_factory=_ContainerEdits)
    devices: list[_Device] = Field(min_length=1)

    def required_version(self) -> str:
        edits = [self.container_edits, *(device.container_edits for device in self.devices)]
        if self.annotations or "." in self.kind.partition("/")[2]:
            return "0.6.0"
        has_host_path = any(node.host_path for each in edits for node in each.device_nodes)
        if has_host_path or any(device.name[0].isdigit() for device in self.devices):
            return "0.5.0"
        return "0.4.0" if any(mount.type for each in edits for mount in each.mounts) else "0.3.0"


@dataclass
class Edits:
    """What the runtime changes in one container."""

    env: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, Path] = field(default_factory=dict)
    """The source of each mount, by its path in the container."""
    device_nodes: list[str] = field(default_factory=list)


def resolve(names: Sequence[str], host: Path) -> Edits:
    """Reads the node's CDI files, as happens each time a container is created. Raises CDIError."""
    edits = Edits()
    if not names:
        return edits
    known, spoiled = _read_devices(host)
    if unknown := [name for name in names if name not in known]:
        # A runtime only logs why it has skipped a file. Here that is part of the error, to save the search.
        raise CDIError(
            "; ".join([f"CDI device injection failed: unresolvable CDI devices {', '.join(unknown)}", *spoiled])
        )
    applied: list[_Spec] = []
    for spec, device in (known[name] for name in dict.fromkeys(names)):
        if spec not in applied:
            applied.append(spec)
            _apply(spec.container_edits, edits, host)
        _apply(device.container_edits, edits, host)
    return edits


def _read_devices(host: Path) -> tuple[dict[str, tuple[_Spec, _Device]], list[str]]:
    """Returns the devices by their qualified names, and what is wrong with the files that define none."""
    known, spoiled = {}, []
    for directory in _DIRECTORIES:
        defined = defaultdict(list)
        for path in _spec_files(host / directory):
            try:
                spec = _parse(path.read_bytes())
            except (UserError, OSError) as error:
                spoiled.append(f"{path.name}: {error}")
                continue
            for device in spec.devices:
                defined[f"{spec.kind}={device.name}"].append((spec, device))
        for name, definitions in defined.items():
            known[name] = definitions[0]
            if len(definitions) > 1:
                del known[name]
                spoiled.append(f"{len(definitions)} files define {name}")
    return known, spoiled


def _spec_files(directory: Path) -> Iterator[Path]:
    # A leading dot does not hide a file from the runtime.
    return (path for path in sorted(directory.glob("*")) if path.name.endswith((".json", ".yaml")))


def _parse(data: bytes) -> _Spec:
    spec = documents.load_one(_Spec, data)
    if spec.cdi_version < spec.required_version():
        raise UserError(f"cdiVersion must be at least {spec.required_version()}")
    if len({device.name for device in spec.devices}) < len(spec.devices):
        raise UserError("two devices have one name")
    for device in spec.devices:
        if not any(device.container_edits.model_dump().values()):
            raise UserError(f"device {device.name} has no edits")
    return spec


def _apply(wanted: _ContainerEdits, edits: Edits, host: Path) -> None:
    for variable in wanted.env:
        name, _, value = variable.partition("=")
        edits.env[name] = value
    for node in wanted.device_nodes:
        if not (node.type and node.major):
            _on_host(node.host_path or node.path, host)
        edits.device_nodes.append(node.path)
    for mount in wanted.mounts:
        if not {"bind", "rbind"} & {mount.type, *mount.options}:
            raise CDIError(f"error mounting {mount.host_path}: the sandbox makes only bind mounts")
        # Unlike the source of a device plugin's mount, this one is not created if it is missing.
        edits.mounts[mount.container_path.rstrip("/")] = _on_host(mount.host_path, host)


def _on_host(path: str, host: Path) -> Path:
    if not (found := host / path.lstrip("/")).exists():
        raise CDIError(f"stat {path}: no such file or directory")
    return found
