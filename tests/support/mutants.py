"""Good documents with a few values replaced or removed."""

import copy

from hypothesis import strategies as st

GONE = object()
TEXTS = ["", " ", "0", "-1", "1000000000", "9" * 5000, "\u0663", "\u00b2", "1e999999999", "-1e9999999", "NaN", "true"]
TEXTS += ["x" * 2**18, "a/../b", "\x00\x1b[2J", "\u0130\u00df", "0000-01-01T00:00:00Z", "10000-01-01T09:00:00Z"]
NUMBERS = [0, -1, 65, 10**9, 2**31 - 1, 2**63 - 1, -(2**63)]
VALUES = [GONE, None, True, 0.5, 1e308, [], {}, [None], [[]], [{}], {"": None}, *TEXTS, *NUMBERS]
IN_FILES = [*VALUES, "\ud800", 10**30, float("nan"), float("inf")]
"""With what JSON can say and the API server never sends."""


def paths(value, above=()):
    """Of a list, only the first and the last item."""
    if isinstance(value, dict | list) and value:
        for key in value if isinstance(value, dict) else sorted({0, len(value) - 1}):
            yield (*above, key)
            yield from paths(value[key], (*above, key))


def at(document, path):
    for key in path:
        document = document[key]
    return document


def changed(document, path, value):
    """Shares all that is not on the path."""
    key, *rest = path
    result = copy.copy(document)
    if rest:
        result[key] = changed(document[key], rest, value)
    elif value is GONE:
        del result[key]
    else:
        result[key] = copy.deepcopy(value)
    return result


def in_a_file(_path, _old):
    return IN_FILES


def in_a_custom_resource(path, _old):
    """A definition may be a stand-in that takes any field, so only metadata is sure to be checked."""
    return VALUES if path[0] in ("spec", "status") else in_a_built_in(path, _old)


def in_a_built_in(path, old):
    """Types hold. The server itself writes a name, a UID and a time of creation, and leaves out what is empty."""
    if path[0] in ("kind", "apiVersion") or (path[0] == "metadata" and path[1:2] not in _FREE_METADATA):
        return []
    optional = [] if path[-1] in _ALWAYS_SENT else [GONE]
    return optional + {str: TEXTS, int: NUMBERS, bool: [not old]}.get(type(old), [])


_FREE_METADATA = [("labels",), ("annotations",), ("ownerReferences",), ("finalizers",)]
_ALWAYS_SENT = {"spec", "containers", "name", "uid", "kind", "apiVersion", "type", "status", "key", "effect"}


@st.composite
def of(draw, documents, choices):
    """`choices` gives the values that a path may take."""
    document = documents[draw(st.integers(0, len(documents) - 1))]
    for _ in range(draw(st.integers(1, 3))):
        if places := [(path, found) for path in paths(document) if (found := choices(path, at(document, path)))]:
            path, values = places[draw(st.integers(0, len(places) - 1))]
            document = changed(document, path, values[draw(st.integers(0, len(values) - 1))])
    return document
