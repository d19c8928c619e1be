"""Writes docs/reference from the CRDs, the chart's values and the command line. `make generate` runs it."""

import inspect
import itertools
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import typer
import yaml

from a5_operator.api import crds, keys
from a5_operator.api.meta import Json
from a5_operator.cli.main import app

ROOT = Path(__file__).parents[1]
CHART = ROOT / "charts/a5-operator"
_MOST_INLINE_CHARACTERS = 60


def pages() -> dict[Path, str]:
    values, schema = ((CHART / name).read_text() for name in ("values.yaml", "values.schema.json"))
    blocks = {
        "commands": _commands(),
        "resources": _resources(),
        "values": _values(values, json.loads(schema)),
    }
    notice = "<!-- Written by `make generate`. Edit the source that the page names. -->"
    return {
        ROOT / f"docs/reference/{name}.md": "\n\n".join([notice, *filter(None, page)]) + "\n"
        for name, page in blocks.items()
    }


def _prose(text: str) -> str:
    """On one line, and with nothing outside code spans that Markdown would take for a tag or emphasis."""
    return re.sub(r"(`[^`]*`)|([<*])", lambda found: found[1] or f"\\{found[2]}", " ".join(text.split()))


def _paragraph(text: str) -> str:
    return textwrap.fill(_prose(text), 120, break_long_words=False, break_on_hyphens=False)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _type(schema: Json) -> str:
    """With its limits."""
    if "enum" in schema:
        return ", ".join(f"`{choice or json.dumps(choice)}`" for choice in schema["enum"])
    kind = schema.get("type", "")
    words: str = kind[0] if isinstance(kind, list) else kind  # The others are ways of writing the first.
    if "items" in schema:
        words = f"list of {_type(schema['items'])}"
    elif isinstance(schema.get("additionalProperties"), dict):
        words = f"map of {_type(schema['additionalProperties'])}"
    if "minimum" in schema:
        words += f" from {schema['minimum']}"
    if "maximum" in schema:
        words += f" to {schema['maximum']}"
    return words + (f" (at most {schema['maxItems']})" if "maxItems" in schema else "")


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield "From the help of `a5ctl`. [Command line](cli.md) has the exit statuses, the input and the JSON."
    found = dict(_leaves(typer.main.get_command(app), "a5ctl"))
    summaries = {name: _prose(command.help.partition("\n\n")[0]) for name, command in found.items()}
    yield _table(["Command", "Does"], ([f"[`{name}`](#{name.replace(' ', '-')})", summaries[name]] for name in found))
    for name, command in found.items():
        yield f"## {name}"
        yield from map(_paragraph, inspect.cleandoc(command.help).split("\n\n"))
        context = typer.Context(command, info_name=name)
        records = [record for parameter in command.params if (record := parameter.get_help_record(context))]
        rows = ([f"`{usage}`", _prose(text)] for usage, text in records)
        yield _table(["Argument", "Meaning"], rows) if records else f"`{name} --help` lists its flags."


def _leaves(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Typer does not export the class of its commands."""
    if isinstance(command, typer.core.TyperGroup):
        for word, part in command.commands.items():
            yield from _leaves(part, f"{name} {word}")
    elif not command.hidden:
        yield name, command


def _resources() -> Iterator[str]:
    yield "# Custom resources"
    yield f"Of `{keys.API_VERSION}`, from the models in `a5_operator.api`. [API](../api.md) has the reasons."
    yield "A field that is not marked as required may be absent."
    for definition in yaml.safe_load_all(crds.render()):
        spec = definition["spec"]
        schema = spec["versions"][0]["schema"]["openAPIV3Schema"]
        yield f"## {spec['names']['kind']}"
        yield _paragraph(f"{schema['description']} Scope: {spec['scope']}.")
        own = {name: part for name, part in schema["properties"].items() if name in ("spec", "status")}
        yield _table(["Field", "Type", "Meaning"], _fields(schema | {"properties": own}, ""))


def _fields(schema: Json, prefix: str) -> Iterator[list[str]]:
    for name, field in schema.get("properties", {}).items():
        path, inner = prefix + name, field
        if "items" in field:
            path, inner = f"{path}[]", field["items"]
        elif "additionalProperties" in field:
            path, inner = f"{path}.*", field["additionalProperties"]
        required = ", required" if name in schema.get("required", ()) else ""
        meaning = field.get("description") or inner.get("description", "")
        yield [f"`{prefix}{name}`", _type(field) + required, _prose(meaning)]
        yield from _fields(inner, f"{path}.")


class _Value(NamedTuple):
    path: str
    schema: Json
    default: object
    """None for a group of values."""
    comment: list[str]
    """Its indented lines are an example."""


def _values(text: str, schema: Json) -> Iterator[str]:
    yield "# Chart values"
    yield "From the chart's `values.yaml` and `values.schema.json`. [Install](../admins/install.md) shows their use."
    found = _walk(yaml.compose(text), schema, text.splitlines(), "")
    for section, members in itertools.groupby(found, lambda value: value.path.partition(".")[0]):
        yield f"## {section}"
        values = list(members)
        yield _table(["Value", "Type", "Default", "Meaning"], map(_value_row, values))
        for value in values:
            if example := "\n".join(line for line in value.comment if line.startswith(" ")):
                yield f"For `{value.path}`:\n\n```\n{textwrap.dedent(example)}\n```"
            if len(json.dumps(value.default)) > _MOST_INLINE_CHARACTERS:
                yield f"The default of `{value.path}`:\n\n```yaml\n{yaml.safe_dump(value.default)}```"


def _value_row(value: _Value) -> list[str]:
    default = "" if value.default is None else f"`{json.dumps(value.default)}`"
    meaning = " ".join(line for line in value.comment if not line.startswith(" "))
    meaning = re.sub(r"docs/([a-z/-]+\.md)", r"[\1](../\1)", _prose(re.sub(":$", ": see below.", meaning)))
    too_long = len(json.dumps(value.default)) > _MOST_INLINE_CHARACTERS
    return [f"`{value.path}`", _type(value.schema), "below" if too_long else default, meaning]


def _walk(mapping: yaml.Node | None, schema: Json, lines: list[str], prefix: str) -> Iterator[_Value]:
    for key, node in mapping.value if isinstance(mapping, yaml.MappingNode) else ():
        path, own = prefix + key.value, schema.get("properties", {}).get(key.value, {})
        above = itertools.takewhile(lambda line: line.lstrip().startswith("#"), lines[: key.start_mark.line][::-1])
        comment = [line.lstrip()[2:] for line in above][::-1]
        parts = list(_walk(node, own, lines, f"{path}."))
        # A map that neither the schema nor a comment looks into is one value, as a node selector is.
        if parts and ("properties" in own or any(part.comment for part in parts)):
            if comment:
                yield _Value(path, {}, None, comment)
            yield from parts
        else:
            default = yaml.safe_load(yaml.serialize(node))
            kind = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}.get(type(default))
            yield _Value(path, own or {"type": kind or "object"}, default, comment)


if __name__ == "__main__":
    for file, content in pages().items():
        file.write_text(content)
