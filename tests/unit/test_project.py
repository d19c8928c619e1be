"""Files that must agree with the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from a5_operator import __version__
from a5_operator.api import crds
from a5_operator.api.reasons import Reason

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/a5-operator"


def test_the_charts_crds_are_the_models():
    assert (CHART / "templates/crds.yaml").read_text() == crds.render(), "run make generate"


def test_the_grpc_code_is_the_proto_files(tmp_path):
    source = ROOT / "operator"
    protos = [str(path.relative_to(source)) for path in source.rglob("*.proto")]
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *protos], cwd=source, check=True)
    generated = list(tmp_path.rglob("*.py*"))
    assert len(generated) == 3 * len(protos) > 0
    for path in generated:
        assert path.read_text() == (source / path.relative_to(tmp_path)).read_text(), "run make generate"


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_every_reason_is_documented():
    text = (ROOT / "docs/api.md").read_text()
    assert [reason for reason in Reason if f"`{reason}`" not in text] == []


def test_links_between_the_docs_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")):
        for path, anchor in re.findall(r'(?:\]\(|<img src=")(?!http)([^)#"]*)#?([^)"]*)', page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_manuals_index_lists_every_page():
    index = ROOT / "docs/README.md"
    pages = [path.relative_to(index.parent) for path in index.parent.rglob("*.md") if path != index]
    assert [page for page in pages if f"]({page})" not in index.read_text()] == []


@pytest.mark.parametrize(("status", "shows_log"), [(0, False), (3, True)])
def test_make_shows_pips_log_only_if_it_fails(tmp_path, status, shows_log):
    log = "Collecting a\nCollecting b\nInstalling collected packages: a, b\n"
    (tmp_path / "pip.py").write_text(f"import sys; print({log!r}); print('No space', file=sys.stderr); exit({status})")
    done = subprocess.run(
        [sys.executable, ROOT / "hack/install.py"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.startswith("Fetching Python packages ..\nInstalling 2 of them into .venv\n")
    assert (log in done.stderr, "No space" in done.stderr) == (shows_log, shows_log)
