"""The picture as one HTML page. Its policy lets it run its own script and style, and load nothing."""

import base64
import hashlib
import string
from importlib import resources

import orjson

from a5_operator.topology import names, selection
from a5_operator.topology.picture import PROBLEM_MARKS, PROBLEM_WORDS, USE_WORDS, Picture, ProblemKind

_MOST_LABEL_CHARACTERS = 20


def render(picture: Picture, source: str, filtered: str = "") -> str:
    """Returns the page. `source` says which cluster was read, and when, and `filtered` which filters were used."""
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{ending}").read_text("utf-8") for ending in ("html", "css", "js")
    )
    data = picture.json_object() | {
        "source": source,
        "filtered": filtered,
        "labels": list(names.shortened((node.name for node in picture.nodes), _MOST_LABEL_CHARACTERS).items()),
        "job_names": [(job.id, selection.job_names(job)) for job in picture.jobs],
        "problems": [{"problem": problem, "nodes": nodes} for problem, nodes in picture.problems()],
        "uses": USE_WORDS,
        "troubles": {kind: {"words": PROBLEM_WORDS[kind], "mark": PROBLEM_MARKS[kind]} for kind in ProblemKind},
    }
    # Only a < can end a script element, and in JSON it occurs only in strings.
    inert = orjson.dumps(data, option=orjson.OPT_NON_STR_KEYS).decode().replace("<", "\\u003c")
    policy = (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    return string.Template(template).substitute(policy=policy, style=style, script=script, data=inert)


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
