"""Reads the commands of a page, with the output that it shows for them. CONTRIBUTING.md explains the marks."""

import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
GETTING_STARTED = ROOT / "docs/getting-started.md"
TASKS = [*sorted(ROOT.glob("docs/users/*.md")), *sorted(ROOT.glob("docs/admins/*.md"))]

_MARK = re.compile(r"<!--\s*(not run|given|exit \d+|output varies|file):\s*(\S.*?)\s*-->\s*", re.DOTALL)
_VOLATILE = {
    "TIME": r"(\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(\.\d+)?Z?",
    "DIGEST": r"\b[0-9a-f]{64}\b",
    "ADDRESS": r"\b\d+\.\d+\.\d+\.\d+\b",
    "VERSION": r"\bv?\d+\.\d+\.\d+\b",
    "DURATION": r"\b(\d+(\.\d+)? ?(ms|s|m|h|d))+\b",
    "-SUFFIX": r"-[bcdfghjklmnpqrstvwxz2456789]{5}\b",  # Kubernetes makes random names from these characters.
}


@dataclass
class Command:
    text: str
    status: int = 0
    shown: list[str] = field(default_factory=list)


@dataclass
class Block:
    line: int
    language: str
    text: str
    marks: list[tuple[str, str]]

    def marked(self, name):
        return [value for mark, value in self.marks if mark == name]

    def commands(self):
        if self.language not in ("sh", "console"):
            return []
        found = []
        lines = iter(self.text.splitlines())
        for line in lines:
            if self.language == "console" and not line.startswith("$ "):
                assert found, f"line {self.line}: a console block starts with `$ `"
                found[-1].shown += [] if self.marked("output varies") else [line]
            elif line.strip() and not line.startswith("#"):
                text = line.removeprefix("$ ")
                while not _is_complete(text):
                    more = next(lines, None)
                    assert more is not None, f"line {self.line}: bash cannot read {text!r}"
                    text += f"\n{more}"
                found.append(Command(text, self._status(text)))
        return found

    def _status(self, text):
        exits = (mark for mark, start in self.marks if mark.startswith("exit") and text.startswith(start))
        return int(next(exits, "exit 0").split()[1])


def blocks(markdown):
    marks = []
    for token in MarkdownIt().parse(markdown):
        if token.type == "html_block" and token.content.lstrip().startswith("<!--"):
            mark = _MARK.fullmatch(token.content.strip())
            assert mark, f"line {token.map[0] + 1}: {token.content.strip()} is not a known mark"
            marks.append((mark[1], mark[2]))
        elif token.type == "fence":
            yield Block(token.map[0] + 1, token.info.strip(), token.content, marks)
            marks = []
        else:
            assert not marks, f"the mark {marks[0]} is not directly before a block"


def first_missing(shown, output):
    """Returns the first of the shown lines that the output lacks in that order, or None if it has them all."""
    printed = iter(map(_stable, output.splitlines()))
    for line in shown:
        pattern = ".*".join(re.escape(part.strip()) for part in _stable(line).split("..."))
        if pattern not in ("", ".*") and not any(re.fullmatch(pattern, other) for other in printed):
            return line
    return None


def _stable(line):
    for name, pattern in _VOLATILE.items():
        line = re.sub(pattern, name, line)
    return " ".join(line.split())


def _is_complete(text):
    # Bash only warns of a here-document without its end.
    parsed = subprocess.run(["bash", "-n", "-c", text], capture_output=True, check=False)
    return not (text.endswith("\\") or parsed.returncode or parsed.stderr)
