"""What can be checked without a cluster, so also in the blocks that are not run."""

import json
import re
import shlex

import pytest
import typer
import yaml

from a5_operator.cli.main import app
from tests.manual import pages

A5CTL = typer.main.get_command(app)
SCHEMA = json.loads((pages.ROOT / "charts/a5-operator/values.schema.json").read_text())
TARGETS = re.findall(r"^([a-z-]+):", (pages.ROOT / "Makefile").read_text(), re.MULTILINE)
PAGES = [pages.ROOT / "README.md", pages.ROOT / "CONTRIBUTING.md", pages.GETTING_STARTED, *pages.TASKS]


def programs(text):
    """Yields the words of each program in a command line. A here-document's lines are left out."""
    lexer = shlex.shlex(text.replace("\\\n", " ").partition("<<")[0], posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = []
    for word in [*lexer, ";"]:
        if word.strip(lexer.punctuation_chars):
            words.append(word)
        elif words:
            yield words
            words = []


def unknown_arguments(words):
    command, words = A5CTL, [word for word in words if word not in ("--help", "--version")]
    while isinstance(command, typer.core.TyperGroup) and words:
        if (word := words.pop(0)) not in command.commands:
            return [word]
        command = command.commands[word]
    if command.context_settings.get("ignore_unknown_options"):
        return []
    flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    return [word for word in words if re.match(r"--?[a-z]", word) and word.partition("=")[0] not in flags]


def is_chart_value(path):
    schema = SCHEMA
    for key in path:
        if key not in schema.get("properties", {}):
            return schema.get("additionalProperties") is not False
        schema = schema["properties"][key]
    return True


def set_values(words):
    for found in re.findall(r"--set(?:-[a-z]+)?[= ](\S+)", " ".join(words)):
        yield from re.findall(r"(?:^|,)([A-Za-z][\w.]*)[^=,]*=", found)


def paths_of(value, path=()):
    yield path
    for key, part in value.items() if isinstance(value, dict) else ():
        yield from paths_of(part, (*path, key))


def mistakes(markdown):
    for block in pages.blocks(markdown):
        if block.language in ("", "text", "bash", "shell"):
            yield from re.findall(r"^(?:\$ )?(?:kubectl|helm) .*|^\$ a5ctl .*", block.text, re.MULTILINE)
        for document in yaml.safe_load_all(block.text) if block.language == "yaml" else ():
            if isinstance(document, dict) and document.keys() & SCHEMA["properties"].keys():
                yield from (".".join(path) for path in paths_of(document) if not is_chart_value(path))
        for program, *words in (found for command in block.commands() for found in programs(command.text)):
            paths = (word for word in words if re.match(r"(benchmarks|charts|deploy|docs|hack|tests)/", word))
            yield from (path for path in paths if not any(pages.ROOT.glob(path)))
            if program.endswith("a5ctl"):
                yield from unknown_arguments(words)
            elif program == "helm" and any("a5-operator" in word for word in words):
                yield from (name for name in set_values(words) if not is_chart_value(name.split(".")))
            elif program == "make":
                yield from (word for word in words if word[0].islower() and word not in TARGETS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}-{page.stem}")
def test_flags_chart_values_and_paths_exist(page):
    assert list(mistakes(page.read_text())) == []


@pytest.mark.parametrize(
    ("block", "mistake"),
    [
        ("sh\na5ctl queue -o json | a5ctl plan --pod 3 > plan.txt", "--pod"),
        ("console\n$ .venv/bin/a5ctl npu lists", "lists"),
        ("sh\nhelm upgrade a5-operator \\\n --set operator.replicas=1,agent.driverr=x", "agent.driverr"),
        ("sh\nkubectl apply -f deploy/examples/none.yaml  # it's gone", "deploy/examples/none.yaml"),
        ("sh\nmake soak SEED=2 && make tests", "tests"),
        ("yaml\nagent: {nodeSelector: {a: b}, pollSecond: 2}", "agent.pollSecond"),
        ("\nkubectl get pods", "kubectl get pods"),
    ],
)
def test_a_mistake_is_found(block, mistake):
    assert list(mistakes(f"<!-- not run: it is wrong -->\n```{block}\n```\n")) == [mistake]


def test_most_commands_are_run():
    blocks = [block for page in (pages.GETTING_STARTED, *pages.TASKS) for block in pages.blocks(page.read_text())]
    skipped = sum(len(block.commands()) for block in blocks if block.marked("not run"))
    assert 3 * skipped < sum(len(block.commands()) for block in blocks)


def test_a_block_gives_its_commands_with_their_status_and_output():
    lines = ["<!-- exit 1: false -->", "```console", "$ cat <<END", "a", "END", "a", "$ false \\", "-x", "```"]
    (block,) = pages.blocks("\n   ".join(["1. In a list:\n", *lines]))
    assert block.commands() == [pages.Command("cat <<END\na\nEND", 0, ["a"]), pages.Command("false \\\n-x", 1)]


@pytest.mark.parametrize("text", ["<!-- not-run: why -->\n```sh\nls\n```", "<!-- not run: why -->\n\nText"])
def test_a_mark_that_would_be_ignored_is_refused(text):
    with pytest.raises(AssertionError, match="mark"):
        list(pages.blocks(text))


@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        (["NAME  READY  AGE", "train-0-x7k2p   1/1   5s"], None),
        (["...", "train-1-... 0/1 ..."], None),
        (["train-1-x7k2p 1/1 5s"], "train-1-x7k2p 1/1 5s"),
        (["train-0-x7k2p 1/1 5s", "NAME READY AGE"], "NAME READY AGE"),
        (["NAME READY"], "NAME READY"),
    ],
)
def test_only_the_stable_parts_of_output_are_compared(shown, missing):
    assert pages.first_missing(shown, "NAME READY AGE\ntrain-0-bq9zz 1/1 2m3s\ntrain-1-m4wcd 0/1 0s\n") == missing
