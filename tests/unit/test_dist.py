"""What `make dist` finds missing for each target, and the version that it releases."""

import re
import subprocess
import zipfile

import pytest
import yaml

from a5_operator import __version__
from a5_operator.errors import UserError
from hack import dist
from hack.dist import Target


@pytest.fixture
def wheel(tmp_path):
    def write(name, *requirements, tag="py3-none-any"):
        path = tmp_path / f"{name}-{tag}.whl"
        project, version = name.split("-")
        lines = ["Metadata-Version: 2.1", f"Name: {project}", f"Version: {version}"]
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(
                f"{name}.dist-info/METADATA", "\n".join(lines + [f"Requires-Dist: {r}" for r in requirements])
            )
            archive.writestr(f"{name}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
        return path

    return write


@pytest.mark.parametrize(
    ("target", "absent"),
    [
        (Target("x86_64", "3.11"), {"old"}),
        (Target("x86_64", "3.13"), {"native"}),
        (Target("aarch64", "3.13"), {"native", "stable", "arm>=2"}),
    ],
)
def test_markers_and_tags_are_those_of_the_target(wheel, target, absent):
    conditional = ["old; python_version < '3.12'", "arm>=2; platform_machine == 'aarch64'", "win; os_name == 'nt'"]
    wheels = [
        wheel("pure_lib-1", *conditional),
        wheel("arm-1"),
        wheel("native-1", tag="cp311-cp311-manylinux_2_28_x86_64"),
        wheel("stable-1", tag="cp39-abi3-manylinux2014_x86_64"),
    ]
    assert dist.missing(wheel("app-1", "Pure.Lib", "native", "stable"), wheels, target) == absent


def test_only_the_extras_that_are_asked_for_count_and_a_cycle_ends(wheel):
    wheels = [wheel("lib-1", "lib", "fast; extra == 'speed'", "sphinx; extra == 'docs'")]
    project = wheel("app-1", "lib[speed]", "pytest; extra == 'dev'")
    assert dist.missing(project, wheels, Target("x86_64", "3.11")) == {"fast"}


def test_pip_fetches_what_only_another_machine_needs_and_names_what_has_no_wheel(wheel, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    needed = wheel("arm-1", "intel", tag="cp313-cp313-manylinux_2_17_aarch64")
    wheel("intel-1", tag="cp313-cp313-manylinux_2_17_x86_64")
    with pytest.raises(UserError, match=r"(?s)Python 3\.13 on aarch64 cannot be downloaded.*intel"):
        dist.download(wheel("app-1", "arm; python_version > '3.12'"), tmp_path / "out", Target("aarch64", "3.13"))
    assert [path.name for path in (tmp_path / "out").iterdir()] == [needed.name]


def test_sha256sum_verifies_every_file(tmp_path):
    (tmp_path / "wheels").mkdir()
    for name in ("Dockerfile", "wheels/a.whl"):
        (tmp_path / name).write_text(name)
    dist.write_checksums(tmp_path)
    (tmp_path / "wheels/a.whl").write_text("cut off")
    checked = subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=tmp_path, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout.count(": "), checked.stdout.count(": OK")) == (1, 2, 1)


def test_the_archive_the_changelog_and_the_install_pages_have_the_packages_version():
    chart = yaml.safe_load((dist.ROOT / "charts/a5-operator/Chart.yaml").read_text())
    newest = re.findall(r"^## (?!Unreleased)(\S+)", (dist.ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0]
    pages = "".join((dist.ROOT / "docs/admins" / name).read_text() for name in ("install.md", "offline.md"))
    assert {chart["version"], newest, *re.findall(r"a5[-_]operator[-:](\d+\.\d+\.\d+)", pages)} == {__version__}
