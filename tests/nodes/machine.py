"""What the nodes share with the machine that runs them: kernel settings and the cgroup tree."""

import contextlib
import errno
import time
from pathlib import Path

DIRECTORY = "A5_NODES_DIRECTORY"
"""The variable that tells the tests where to work, and that they are inside their namespaces."""

KUBELET_SETTINGS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
)
"""Kubelet writes these at start, and they have no namespace."""

_WATCHED = [Path("/proc/sys", name) for name in (*KUBELET_SETTINGS, "net/netfilter/nf_conntrack_max")]
_DRAIN_SECONDS = 30


def settings():
    return {path: path.read_text() for path in _WATCHED if path.exists()}


@contextlib.contextmanager
def unchanged():
    before = settings()
    try:
        yield
    finally:
        assert settings() == before, "the nodes have changed the machine's settings: do not run them here again"


def own_cgroups():
    """This process's directory in each v1 hierarchy, by the hierarchy's controllers."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    found = {names: Path("/sys/fs/cgroup", names.removeprefix("name="), path[1:]) for _, names, path in lines if names}
    return {names: directory for names, directory in found.items() if directory.is_dir()}


def new_cgroup(name):
    """Makes `name` below this process's own cgroups, so that their limits still hold. Returns its directories."""
    made = [parent / name for parent in own_cgroups().values()]
    for directory in made:
        directory.mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if (directory / setting).exists():
                (directory / setting).write_text((directory.parent / setting).read_text())
    return made


@contextlib.contextmanager
def cgroups(name):
    """A parent for the nodes' cgroups. Nothing outside it is ever removed, and nothing that has a process."""
    made = new_cgroup(name)
    try:
        yield
    finally:
        deadline = time.monotonic() + _DRAIN_SECONDS
        for directory in made:
            _remove_when_empty(directory, deadline)


def clear_cgroup(directories):
    """Removes the empty cgroups below one that `new_cgroup` has made."""
    deadline = time.monotonic() + _DRAIN_SECONDS
    for directory in directories:
        for child in filter(Path.is_dir, directory.iterdir()):
            _remove_when_empty(child, deadline)


def _remove_when_empty(directory, deadline):
    for child in filter(Path.is_dir, directory.iterdir()):
        _remove_when_empty(child, deadline)
    while True:
        try:
            return directory.rmdir()
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.1)
