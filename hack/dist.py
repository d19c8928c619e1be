"""`make dist`: writes a directory from which a site without internet access builds the image and installs it."""

import argparse
import asyncio
import email
import hashlib
import itertools
import re
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from a5_operator.errors import UserError
from a5_operator.sandbox import programs

ROOT = Path(__file__).parents[1]
MACHINES = ("x86_64", "aarch64")
PYTHONS = ("3.11", "3.12", "3.13")
_GLIBC_MINOR = 28
"""The image has a newer glibc, but the machine on which an administrator installs a5ctl may not."""


@dataclass(frozen=True)
class Target:
    """CPython of one minor version, on Linux with glibc."""

    machine: str
    python: str

    def __str__(self) -> str:
        return f"Python {self.python} on {self.machine}"

    @property
    def platforms(self) -> list[str]:
        numbered = [f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1)]
        return [f"{name}_{self.machine}" for name in (*numbered, "manylinux2014", "manylinux2010", "manylinux1")]

    def can_install(self, wheel: Path) -> bool:
        version = tuple(map(int, self.python.split(".")))
        abi = f"cp{version[0]}{version[1]}"
        supported = itertools.chain(
            tags.cpython_tags(version, [abi], self.platforms), tags.compatible_tags(version, abi, self.platforms)
        )
        return not parse_wheel_filename(wheel.name)[3].isdisjoint(supported)

    def needs(self, requirement: Requirement, extra: str) -> bool:
        environment = {
            "extra": extra,
            "implementation_name": "cpython",
            "implementation_version": f"{self.python}.0",
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_system": "Linux",
            "python_full_version": f"{self.python}.0",
            "python_version": self.python,
            "sys_platform": "linux",
        }
        return requirement.marker is None or requirement.marker.evaluate(environment)


def missing(project: Path, wheels: Sequence[Path], target: Target) -> set[str]:
    """Returns the requirements, direct or not, of the project's wheel that none of the wheels meets on the target."""
    absent, seen, pending = set(), set(), [(project, "")]
    while pending:
        wheel, extra = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        for requirement in _requirements(wheel):
            if not target.needs(requirement, extra):
                continue
            if found := next((w for w in wheels if _meets(w, requirement) and target.can_install(w)), None):
                pending += [(found, wanted) for wanted in ("", *requirement.extras)]
            else:
                absent.add(f"{requirement.name}{requirement.specifier}")
    return absent


def _requirements(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        metadata = email.message_from_string(archive.read(name).decode())
    return [Requirement(line) for line in metadata.get_all("Requires-Dist", ())]


def _meets(wheel: Path, requirement: Requirement) -> bool:
    name, version, _, _ = parse_wheel_filename(wheel.name)
    return name == canonicalize_name(requirement.name) and requirement.specifier.contains(version, prereleases=True)


def download(project: Path, directory: Path, target: Target) -> None:
    """Follows the dependencies itself, since pip evaluates markers for this machine even with --platform."""
    asked: set[str] = set()
    while wanted := missing(project, sorted(directory.glob("*.whl")), target):
        if again := wanted & asked:
            raise UserError(f"pip gave no wheel of {', '.join(sorted(again))} that {target} can install")
        asked |= wanted
        _run(
            f"the wheels for {target} cannot be downloaded",
            *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", f"--dest={directory}"),
            *(f"--constraint={ROOT / 'constraints.txt'}", "--implementation=cp", f"--python-version={target.python}"),
            *(f"--platform={platform}" for platform in target.platforms),
            *sorted(wanted),
        )


def write_checksums(directory: Path) -> None:
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(directory)}\n" for path in files]
    (directory / "SHA256SUMS").write_text("".join(lines))


def write(directory: Path, targets: Sequence[Target]) -> None:
    """Writes SHA256SUMS last, so a directory that has it is complete."""
    if directory.exists():
        raise UserError(f"{directory} exists already: remove it, or name another directory")
    wheels = directory / "wheels"
    wheels.mkdir(parents=True)
    _say("Building the wheel and packaging the chart")
    _run("the wheel cannot be built", sys.executable, "-m", "build", "-wn", f"--outdir={directory}", ROOT)
    helm = shutil.which("helm") or asyncio.run(programs.ensure(_say)) / "helm"
    _run("the chart cannot be packaged", helm, "package", ROOT / "charts/a5-operator", f"--destination={directory}")
    shutil.copy(ROOT / "Dockerfile", directory)
    (project,) = directory.glob("*.whl")
    for target in targets:
        _say(f"Downloading the dependencies for {target}")
        download(project, wheels, target)
    write_checksums(directory)
    size = sum(path.stat().st_size for path in directory.rglob("*"))
    _say(f"Wrote {directory} ({size / 2**20:.0f} MiB). docs/admins/offline.md has the next steps.")


def _run(problem: str, *command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise UserError(f"{problem}:\n{done.stdout.rstrip()}")


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _python_version(text: str) -> str:
    if not (match := re.fullmatch(r"3\.([0-9]+)", text)) or int(match[1]) < 11:
        raise argparse.ArgumentTypeError(f"{text!r} is not a minor version from 3.11 on, such as 3.13")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--machine", action="append", choices=MACHINES)
    parser.add_argument("--python", action="append", type=_python_version)
    options = parser.parse_args()
    targets = itertools.product(options.machine or MACHINES, options.python or PYTHONS)
    try:
        write(options.directory, list(itertools.starmap(Target, targets)))
    except UserError as error:
        sys.exit(f"dist: {error}")


if __name__ == "__main__":
    main()
