"""Shortens long node names so that they can still be told apart."""

import re
from collections import Counter
from collections.abc import Iterable

_GAP = ".."
_WORD = re.compile(r"[^-._]*[-._]|[^-._]+")  # A word includes the separator after it.


def shortened(names: Iterable[str], most: int) -> dict[str, str]:
    """Gives each name a different label of at most `most` characters. A name that has no such label stays whole.

    A cloud's names differ at the start, in the middle or at the end, so the words that most names share go first.
    """
    words = {name: list(enumerate(_WORD.findall(name))) for name in names}
    shared = Counter(word for name in words for word in words[name])
    labels = {name: name if len(name) <= most else _label(words[name], shared, most) for name in words}
    uses = Counter(labels.values())
    return {name: label if uses[label] == 1 and label not in words else name for name, label in labels.items()}


def _label(words: list[tuple[int, str]], shared: Counter[tuple[int, str]], most: int) -> str:
    kept = [word for _, word in words]
    label = "".join(kept)
    rarest = min(words, key=shared.__getitem__)[0]
    # Among equally common words, a domain goes from its end and a prefix from its start, which leaves one piece.
    others = [*reversed(words[rarest + 1 :]), *words[:rarest]]
    for place, _ in sorted(others, key=lambda word: -shared[word]):
        kept[place] = "\0"
        label = re.sub(r"[-._]?\0+", _GAP, "".join(kept))
        if len(label) <= most:
            return label
    return _GAP + label.strip(".")[-max(most - len(_GAP), 1) :]
