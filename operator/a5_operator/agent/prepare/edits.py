"""Everything that a plain containerd must add to a container for it to use NPUs."""

import posixpath
from dataclasses import dataclass

from a5_operator.agent.config import Config
from a5_operator.agent.hardware.inventory import Facts
from a5_operator.agent.prepare import store
from a5_operator.api import keys
from a5_operator.drivers import libraries
from a5_operator.drivers.host import Host, device_node
from a5_operator.errors import UserError
from a5_operator.fabric import rootinfo

_MANAGER = "/dev/davinci_manager"
_SHARED_DEVICES = ("/dev/hisi_hdc", "/dev/devmm_svm", "/dev/dvpp_cmdlist", "/dev/uburma/*", "/dev/ummu/*")

# A plugin can only replace LD_LIBRARY_PATH, which would lose the image's own. So each library also goes where
# the loader looks by itself: /usr/lib on Debian and Ubuntu, /usr/lib64 on openEuler and Red Hat.
_LOADER_DIRECTORIES = ("/usr/lib", "/usr/lib64")


@dataclass(frozen=True)
class ContainerEdits:
    env: dict[str, str]
    mounts: dict[str, str]
    """The host path to mount read-only at each container path. A directory comes before the files inside it."""
    device_nodes: tuple[str, ...]
    """The container may read and write these, at the same paths as on the host."""
    writable: frozenset[str] = frozenset()
    """The container paths of the mounts that are not read-only. Only shares have any."""


def for_container(
    npus: store.Npus, device_numbers: list[int], facts: Facts, config: Config, host: Host
) -> ContainerEdits:
    directory = f"{config.state_directory}/{store.relative_path(npus)}"
    mounts = {
        keys.TABLE_DIRECTORY: f"{directory}/{store.CONFIG}",
        rootinfo.PATH: f"{directory}/{store.ROOT_INFO}",
        keys.PREFLIGHT_PATH: f"{directory}/{store.PREFLIGHT}",
        keys.SUPERVISOR_PATH: f"{directory}/{store.SUPERVISOR}",
        facts.topology_path: f"{directory}/{store.TOPOLOGY}",
    }
    return with_driver(mounts, device_numbers, facts, config, host)


def with_driver(
    mounts: dict[str, str], device_numbers: list[int], facts: Facts, config: Config, host: Host
) -> ContainerEdits:
    """Adds the device nodes, the driver's files and the variables to the caller's own mounts."""
    devices = []
    if facts.source != "simulated":
        mounts = _driver_mounts(facts, config, host) | mounts
        devices = [*map(device_node, device_numbers), *_shared_device_nodes(host)]
    # Where Ascend Docker Runtime is installed, it adds /dev/davinciN for each N of this variable.
    visible_devices = ",".join(map(str, device_numbers))
    env = {keys.VISIBLE_DEVICES: visible_devices, "HCCL_TOPO_FILE_PATH": facts.topology_path}
    return ContainerEdits(env, dict(sorted(mounts.items())), tuple(devices))


def _shared_device_nodes(host: Host) -> list[str]:
    if not host.exists(_MANAGER):
        raise UserError(f"{_MANAGER} does not exist on the node; check that the Ascend kernel modules are loaded")
    return [_MANAGER, *(path for path in host.glob(*_SHARED_DEVICES) if not host.path(path).is_dir())]


def _driver_mounts(facts: Facts, config: Config, host: Host) -> dict[str, str]:
    """The host path to mount at each path in the container."""
    install_root = host.install_root()

    def present(patterns: tuple[str, ...]) -> list[str]:
        return host.glob(*(posixpath.join(install_root, pattern) for pattern in patterns))

    mounts = {path: path for path in present(config.driver_mounts)}
    # With no driverLibraries, the administrator has left all libraries to the pods.
    sources = present(config.driver_libraries + facts.host_libraries) if config.driver_libraries else []
    # liburma looks for its providers beside the path from which it was loaded.
    sources += host.glob(*dict.fromkeys(filter(None, map(libraries.provider_directory, sources))))
    for source in sources:
        for directory in _LOADER_DIRECTORIES:
            mounts.setdefault(f"{directory}/{posixpath.basename(source)}", source)
    return mounts
