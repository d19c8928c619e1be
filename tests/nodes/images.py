"""The nodes' root file system and their images, kept in the user's cache. No image registry is needed."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from a5_operator import __version__

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "a5-operator/nodes"
BASE = "localhost/base:latest"
"""Stands in for python:3.11-slim-trixie. It is also the pause image, and the one that training pods run."""
PRODUCT = f"docker.io/library/a5-operator:{__version__}"

_WITH_PS = "localhost/with-ps:latest"
_NODE_PACKAGES = "containerd,runc,containernetworking-plugins,iptables,iproute2,mount,tini"
_BASE_PACKAGES = "apt,python3,python3-venv,ca-certificates,libstdc++6"
_SOURCES = ("Dockerfile", "hack/dist.py", "pyproject.toml", "constraints.txt", "operator/**/*", "charts/**/*")


def node_root():
    return _cached("node-trixie", _NODE_PACKAGES.encode(), lambda archive: _debian("trixie", _NODE_PACKAGES, archive))


def base():
    def build(archive):
        _debian("trixie", _BASE_PACKAGES, archive.with_name("root.tar"))
        recipe = 'FROM scratch\nADD root.tar /\nENV PATH=/usr/local/bin:/usr/bin:/usr/sbin\nCMD ["sleep", "infinity"]\n'
        archive.with_name("Dockerfile").write_text(recipe)
        _buildah(BASE, archive, archive.parent)

    return _cached("base", _BASE_PACKAGES.encode(), build)


def product():
    """Built as an offline site would: from `make dist` and a base with ps, in a namespace that has no network."""

    def build(archive):
        dist, with_ps = archive.with_name("dist"), _base_with_ps()
        _run(sys.executable, ROOT / "hack/dist.py", dist, f"--machine={os.uname().machine}", "--python=3.13")
        _buildah(PRODUCT, archive, f"--build-arg=BASE_IMAGE=docker-archive:{with_ps}", dist, offline=True)

    files = sorted(path for pattern in _SOURCES for path in ROOT.glob(pattern) if "__pycache__" not in path.parts)
    content = b"".join(bytes(path.relative_to(ROOT)) + path.read_bytes() for path in files if path.is_file())
    return _cached("a5-operator", bytes(base()) + content, build)


def _base_with_ps():
    """The step that an offline site takes outside. Like the default base, ours has no ps."""

    def build(archive):
        _buildah(_WITH_PS, archive, "--target=base", f"--build-arg=BASE_IMAGE=docker-archive:{base()}", ROOT)

    return _cached("with-ps", bytes(base()) + (ROOT / "Dockerfile").read_bytes(), build)


def _cached(name, recipe, build):
    """Only the newest archive of each name is kept."""
    archive = CACHE / f"{name}-{hashlib.sha256(recipe).hexdigest()[:12]}.tar"
    if not archive.exists():
        print(f"Building {archive}", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            build(Path(scratch) / "built.tar")
            for older in CACHE.glob(f"{name}-*.tar"):
                older.unlink()
            (Path(scratch) / "built.tar").replace(archive)
    return archive


def _debian(suite, packages, archive):
    unwanted = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")]
    _apart("mmdebstrap", "--quiet", "--variant=essential", f"--include={packages}", *unwanted, suite, archive)


def _buildah(tag, archive, *arguments, offline=False):
    storage = (f"--root={archive.with_name('storage')}", f"--runroot={archive.with_name('run')}")
    buildah = ("buildah", *storage, "--storage-driver=vfs")
    network = ["--net"] if offline else []
    _apart(*network, *buildah, "bud", "--isolation=chroot", f"--tag={tag}", *arguments)
    _apart(*buildah, "push", "--quiet", tag, f"docker-archive:{archive}:{tag}")


def _apart(*command):
    """Its mounts end with it, so that none is left below a directory that we delete."""
    _run("unshare", "--mount", *command)


def _run(*command):
    subprocess.run(command, check=True)


if __name__ == "__main__":
    print(node_root(), base(), product(), sep="\n")
