"""The generated pages in docs/reference."""

import json

import pytest
import yaml

from hack import reference


@pytest.fixture(scope="module")
def pages():
    return {path.stem: (path, text) for path, text in reference.pages().items()}


def rows(text):
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| `")]


def test_the_pages_are_current(pages):
    assert [name for name, (path, text) in pages.items() if path.read_text() != text] == [], "run make generate"


@pytest.mark.parametrize("name", ["commands", "resources"])
def test_every_flag_and_field_is_described(pages, name):
    found = rows(pages[name][1])
    assert len(found) > 50
    assert [row[0] for row in found if not row[-1].partition("[")[0]] == [], "give it a help text or a docstring"


def test_the_page_of_values_gives_back_the_charts_defaults(pages):
    listed = {path.strip("`"): default for path, _, default, _ in rows(pages["values"][1]) if default}

    def check(path, value):
        if path in listed:
            assert listed[path] in (f"`{json.dumps(value)}`", "below"), path
            return
        assert value and isinstance(value, dict), f"{path} is not listed"
        for key, part in value.items():
            check(f"{path}.{key}".lstrip("."), part)

    check("", yaml.safe_load((reference.CHART / "values.yaml").read_text()))
