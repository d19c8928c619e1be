"""Finds the labels and annotations of Nodes that are meant for a5-operator, and that it ignores."""

from collections.abc import Iterator

from a5_operator.api import keys
from a5_operator.doctor.facts import Facts, Source, name_of
from a5_operator.doctor.findings import Severity, Symptom
from a5_operator.errors import quoted
from a5_operator.health import admin_requests
from a5_operator.workloads import spelling

_LABEL, _ANNOTATION = "label", "annotation"
_COMMANDS = {admin_requests.QUARANTINE: "quarantine", admin_requests.RELEASE: "release"}
"""By the prefix of the annotations that each one writes."""
_READ_AS = {
    keys.INTERFACE: (_LABEL,),
    keys.PAUSED: (_LABEL,),
    keys.SHARED_NPUS: (_ANNOTATION, _LABEL),
    **dict.fromkeys((keys.STACK, keys.STACK_POSITION, *_COMMANDS), (_ANNOTATION,)),
}


def ignored(facts: Facts) -> Iterator[Symptom]:
    for node in facts[Source.NODES]:
        for kind in (_LABEL, _ANNOTATION):
            for written in node["metadata"].get(f"{kind}s") or ():
                if fix := _fix(written, kind):
                    yield Symptom(Severity.WARNING, f"The {kind} {quoted(written)} has no effect.", fix, name_of(node))


def _fix(written: str, kind: str) -> str | None:
    if kind == _ANNOTATION and admin_requests.parse({written: ""}) != admin_requests.AdminRequests():
        return None
    key = next(filter(written.startswith, _COMMANDS), None) or spelling.meant(written, frozenset(_READ_AS))
    if key in _COMMANDS:
        return f"Remove it, and run: a5ctl npu {_COMMANDS[key]} NODE NPU"
    if key not in _READ_AS or (key == written and kind in _READ_AS[key]):
        return None
    return f"Replace it with the {_READ_AS[key][0]} {key}."
