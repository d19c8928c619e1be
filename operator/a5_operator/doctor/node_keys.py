"""Finds the labels and annotations of Nodes that are meant for a5-operator, and that it ignores."""

from collections.abc import Iterator

from a5_operator.api import keys
from a5_operator.doctor.facts import Facts, Source, name_of
from a5_operator.doctor.findings import Severity, Symptom
from a5_operator.errors import quoted
from a5_operator.health.admin_requests import QUARANTINE, RELEASE
from a5_operator.workloads import spelling

_LABEL, _ANNOTATION = "label", "annotation"
_FOLLOWED_BY_AN_ID = (QUARANTINE, RELEASE)
_READ_AS = {
    keys.INTERFACE: (_LABEL,),
    keys.PAUSED: (_LABEL,),
    keys.SHARED_NPUS: (_ANNOTATION, _LABEL),
    **dict.fromkeys((keys.STACK, keys.STACK_POSITION, *_FOLLOWED_BY_AN_ID), (_ANNOTATION,)),
}


def ignored(facts: Facts) -> Iterator[Symptom]:
    for node in facts[Source.NODES]:
        for kind in (_LABEL, _ANNOTATION):
            for written in node["metadata"].get(f"{kind}s") or ():
                if fix := _fix(written, kind):
                    yield Symptom(Severity.WARNING, f"The {kind} {quoted(written)} has no effect.", fix, name_of(node))


def _fix(written: str, kind: str) -> str | None:
    stem = next(filter(written.startswith, _FOLLOWED_BY_AN_ID), written)
    key = spelling.meant(stem, frozenset(_READ_AS))
    if key is None or key not in _READ_AS or (key == stem and kind in _READ_AS[key]):
        return None
    return f"Replace it with the {_READ_AS[key][0]} {key}{'ID' if key in _FOLLOWED_BY_AN_ID else ''}."
