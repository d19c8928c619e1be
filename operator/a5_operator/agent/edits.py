"""Everything that a plain containerd must add to a container for it to use NPUs."""

import posixpath

from a5_operator.agent import store
from a5_operator.agent.config import Config
from a5_operator.agent.inventory import Facts
from a5_operator.agent.protocol import deviceplugin_pb2 as pb
from a5_operator.api import keys
from a5_operator.drivers.host import Host, device_node
from a5_operator.errors import UserError
from a5_operator.fabric import rootinfo

_MANAGER = "/dev/davinci_manager"
_SHARED_DEVICES = ("/dev/hisi_hdc", "/dev/devmm_svm", "/dev/dvpp_cmdlist", "/dev/uburma/*", "/dev/ummu/*")

# A plugin can only replace LD_LIBRARY_PATH, which would lose the image's own. So each library also goes where
# the loader looks by itself: /usr/lib on Debian and Ubuntu, /usr/lib64 on openEuler and Red Hat.
_LOADER_DIRECTORIES = ("/usr/lib", "/usr/lib64")


def for_container(npus: store.Npus, facts: Facts, config: Config, host: Host) -> pb.ContainerEdits:
    directory = f"{config.state_directory}/{store.relative_path(npus)}"
    mounts = {
        keys.TABLE_DIRECTORY: f"{directory}/{store.CONFIG}",
        rootinfo.PATH: f"{directory}/{store.ROOT_INFO}",
        keys.PREFLIGHT_PATH: f"{directory}/{store.PREFLIGHT}",
        facts.topology_path: f"{directory}/{store.TOPOLOGY}",
    }
    devices = []
    if facts.source != "simulated":
        mounts = _driver_mounts(config, host) | mounts
        devices = _device_nodes([*map(device_node, facts.logical_ids(npus)), _MANAGER], host)
    return pb.ContainerEdits(
        envs={keys.VISIBLE_DEVICES: facts.visible_devices(npus), "HCCL_TOPO_FILE_PATH": facts.topology_path},
        # Sorted, so that a directory is mounted before a file inside it.
        mounts=[pb.Mount(container_path=path, host_path=mounts[path], read_only=True) for path in sorted(mounts)],
        devices=[pb.DeviceSpec(container_path=path, host_path=path, permissions="rw") for path in devices],
    )


def _device_nodes(required: list[str], host: Host) -> list[str]:
    for path in required:
        if not host.exists(path):
            raise UserError(f"{path} does not exist on the node; check that the Ascend kernel modules are loaded")
    return required + [path for path in host.glob(*_SHARED_DEVICES) if not host.path(path).is_dir()]


def _driver_mounts(config: Config, host: Host) -> dict[str, str]:
    install_root = host.install_root()

    def present(patterns: tuple[str, ...]) -> list[str]:
        return host.glob(*(posixpath.join(install_root, pattern) for pattern in patterns))

    mounts = {path: path for path in present(config.driver_mounts)}
    for library in present(config.driver_libraries):
        name = library.rpartition("/")[2]
        for directory in _LOADER_DIRECTORIES:
            mounts.setdefault(f"{directory}/{name}", library)
    return mounts
